"""The ways to name an env, and whether a name is known. Nothing here builds one, or imports torch."""

import contextlib
import importlib
from collections.abc import Collection
from typing import Any

from rollick._core.errors import import_extra
from rollick.training.settings.messages import suggestion
from rollick.training.settings.references import import_from_working_directory

GYMNASIUM_TWINS = {
    "native/CartPole": "CartPole-v1",
    "native/Pendulum": "Pendulum-v1",
    "native/Acrobot": "Acrobot-v1",
    "native/MountainCar": "MountainCar-v0",
    "native/MountainCarContinuous": "MountainCarContinuous-v0",
}
ENV_FORMS = {
    "CartPole-v1": "Any Gymnasium id, such as Hopper-v5 or ALE/Pong-v5.",
    "native/CartPole": "Compiled: "
    + ", ".join(name.removeprefix("native/") for name in GYMNASIUM_TWINS)
    + ".",
    "dm_control/cheetah-run": "A domain and a task of the DeepMind Control Suite.",
    "envpool/Pong-v5": "Any EnvPool task.",
    "pettingzoo/pursuit_v6": "A parallel game of PettingZoo's or mpe2's, for a team.",
    "vmas/balance": "A scenario of VMAS's, for a team.",
    "py:module:factory": "Your own: a function in the working directory that returns an env.",
}


def family_of(name: str) -> str:
    """Return ``py``, ``native``, ``dm_control``, ``envpool``, ``pettingzoo``, ``vmas`` or ``gymnasium``."""
    if name.startswith("py:"):
        return "py"
    family, slash, _ = name.partition("/")
    return (
        family
        if slash and family in ("native", "dm_control", "envpool", "pettingzoo", "vmas")
        else "gymnasium"
    )


def gymnasium_spec(name: str) -> Any:
    """Return the registered spec of a Gymnasium id, which may start with a module to import."""
    import gymnasium

    module, _, env_id = name.rpartition(":")
    is_factory = module and hasattr(import_from_working_directory(module, name), env_id)
    if is_factory and env_id not in gymnasium.registry:
        raise ValueError(f"There is no env {name!r}. Did you mean 'py:{name}'?")
    if env_id.startswith("ALE/"):
        import_extra("ale_py", "atari")
    elif env_id.startswith(("MiniGrid-", "BabyAI-")):
        import_extra("minigrid", "minigrid")
    # These register ids with no prefix of their own, such as PongNoFrameskip-v4, parking-v0 and FetchReach-v4.
    for package in ("ale_py", "highway_env", "gymnasium_robotics"):
        if env_id not in gymnasium.registry:
            with contextlib.suppress(ImportError):
                importlib.import_module(package)
    if env_id not in gymnasium.registry:
        # The newest version comes last, so that "cartpole" finds CartPole-v1.
        ids = sorted(gymnasium.registry.items())
        newest = {spec.name.lower(): known for known, spec in ids if not spec.namespace}
        if env_id.lower() in newest:
            raise ValueError(f"There is no env {name!r}. Did you mean {newest[env_id.lower()]!r}?")
    require_known(env_id, gymnasium.registry, also=[*GYMNASIUM_TWINS, *ENV_FORMS])
    return gymnasium.registry[env_id]


def control_task(name: str) -> tuple[str, str]:
    """Return the domain and the task in ``dm_control/DOMAIN-TASK``."""
    suite = import_extra("dm_control.suite", "dm-control")
    tasks = {f"dm_control/{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    require_known(name, tasks)
    return tasks[name]


def require_known(name: str, known: Collection[str], also: Collection[str] = ()) -> None:
    """Raise unless ``name`` is among ``known``, and offer the nearest of those and of ``also``."""
    if name not in known:
        advice = suggestion(name, [*known, *also], "'rollick list' shows the ways to name one.")
        raise ValueError(f"There is no env {name!r}. {advice}")
