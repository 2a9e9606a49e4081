"""From a run's settings to a batch of its envs, with their keywords and wrappers."""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rollick import envs
from rollick._core.compat.python import get_signature
from rollick._core.errors import import_extra
from rollick._core.workers.processes import safe_start_method
from rollick.envs import EnvBase
from rollick.envs.libs.pettingzoo import make_game
from rollick.training.envs.atari import is_atari, make_atari, require_one_skip
from rollick.training.envs.games import Game, adapt_game, make_world
from rollick.training.envs.names import (
    GYMNASIUM_TWINS,
    control_task,
    family_of,
    gymnasium_spec,
    require_known,
)
from rollick.training.envs.teams import Team
from rollick.training.settings.common import Settings
from rollick.training.settings.messages import noting, suggestion
from rollick.training.settings.references import resolve

Simulator = gymnasium.Env | VectorEnv | EnvBase | Game
"""An env as its maker returns it."""

MOST_SINGLE_ENVS = 65_536
OWN_TIME_LIMIT = "the env has a time limit of its own"


def make_batch(settings: Settings, num_envs: int, processes: int = 0) -> EnvBase:
    """Return ``num_envs`` of the run's env as one batch, unseeded."""
    env = open_batch(settings, num_envs, processes)
    if env.batch_size[0] != num_envs:
        env.close()
        raise ValueError(
            f"{settings.env} is a batch of {env.batch_size[0]} envs, but num_envs is {num_envs}. Add "
            f"--num-envs {env.batch_size[0]}, or give the factory a num_envs parameter."
        )
    return env


def open_batch(settings: Settings, num_envs: int, processes: int = 0) -> EnvBase:
    """As `make_batch`, but a user's env that comes as a batch keeps its own size."""
    # One is made here in any case, so that a mistake is reported by this process and not by a worker.
    first = make_env(settings, num_envs)
    if first.batch_size:
        _require_plain_batch(settings.env, first, processes)
        return first
    if num_envs == 1 and not processes:
        return envs.SerialEnv(1, lambda: first)
    first.close()
    if num_envs > MOST_SINGLE_ENVS:
        raise ValueError(
            f"num_envs is {num_envs:,}, and the limit is {MOST_SINGLE_ENVS:,} for an env that is stepped one by one."
        )
    single = functools.partial(make_env, settings, 1)
    if not processes:
        return envs.SerialEnv(num_envs, single)
    timeout, max_restarts = getattr(settings, "timeout", 0), getattr(settings, "max_restarts", 0)
    return envs.ParallelEnv(
        num_envs,
        single,
        processes=processes,
        timeout=timeout or None,
        max_restarts=max_restarts,
        mp_start_method=safe_start_method(),  # a forked worker would take over this program's state
    )


def make_env(settings: Settings, num_envs: int = 1) -> EnvBase:
    """Return one env, or a batch if it does its own batching."""
    return adapt(make_simulator(settings, num_envs), settings)


def make_simulator(settings: Settings, num_envs: int = 1, draws: bool = False) -> Simulator:
    """Return the env that ``settings`` name, before any wrapper. If it ``draws``, it is asked to render."""
    name, kwargs = settings.env, copy.deepcopy(settings.env_kwargs)
    family, task = family_of(name), name.partition("/")[2]
    render_kwargs = {"render_mode": "rgb_array"} if draws else {}
    if family == "py":
        return _users_simulator(name, kwargs, num_envs, draws)
    if family == "dm_control":
        return _called(functools.partial(envs.DMControlEnv, *control_task(name)), kwargs, name)
    if family == "vmas":
        return _called(functools.partial(make_world, task, num_envs), kwargs, name)
    if family == "pettingzoo":
        return _called(functools.partial(make_game, task), kwargs | render_kwargs, name)
    if family == "native":
        require_known(name, GYMNASIUM_TWINS)
        if not draws:
            native = getattr(importlib.import_module("rollick.envs.native"), task)
            return _called(functools.partial(native, num_envs), kwargs, name)
    if family == "envpool":
        require_known(
            name, [f"envpool/{known}" for known in import_extra("envpool", "envpool").list_all_envs()]
        )
        pool = envs.MultiThreadedEnv(
            num_envs, task, create_env_kwargs=kwargs | render_kwargs, categorical_action_encoding=True
        )
        if not draws or _has_renderer(pool):
            return pool
        pool.close()
        if task not in gymnasium.registry:
            raise ValueError(
                f"Cannot record a video of {name}: neither EnvPool nor Gymnasium renders {task!r}."
            )
    # Native envs and some EnvPool tasks have no renderer, and have the dynamics of Gymnasium's.
    spec = gymnasium_spec(GYMNASIUM_TWINS.get(name, name.removeprefix("envpool/")))
    kwargs = {"disable_env_checker": True, **kwargs, **render_kwargs}
    make = (
        functools.partial(make_atari, spec, settings)
        if is_atari(spec)
        else functools.partial(gymnasium.make, spec.id)
    )
    return _called(make, kwargs, name)


def _has_renderer(pool: envs.MultiThreadedEnv) -> bool:
    pool.reset()
    try:
        pool.render()
    except RuntimeError:
        return False
    return True


def adapt(simulator: Simulator, settings: Settings) -> EnvBase:
    """Return a simulator as one of our envs, in the run's wrappers."""
    env: Any = simulator
    if isinstance(env, EnvBase):
        env = _skipping(env, settings)
    for wrapper in settings.wrappers:
        env = _wrapped(env, wrapper, settings)
    env = _as_ours(env, settings)
    is_team = any(not isinstance(key, str) for key in env.action_keys) and isinstance(
        getattr(env, "group_map", None), Mapping
    )
    return envs.TransformedEnv(env, Team(env)) if is_team else env


def _skipping(env: EnvBase, settings: Settings) -> EnvBase:
    if settings.frame_skip < 2:
        return env
    if env.batch_size:
        raise ValueError(
            f"{settings.env} steps its own batch, whose rows cannot repeat actions. Drop frame_skip."
        )
    return envs.TransformedEnv(env, envs.FrameSkipTransform(settings.frame_skip))


def registered_id(name: str, kwargs: dict[str, Any]) -> str:
    """Return the Gymnasium id that a user's env is made from, or nothing."""
    simulator = _users_simulator(name, copy.deepcopy(kwargs), 1, draws=False)
    found = getattr(getattr(simulator, "spec", None), "id", "")
    if hasattr(simulator, "close"):  # VMAS has nothing to close
        simulator.close()
    return found


def has_time_limit(settings: Settings) -> bool:
    """Tell whether every episode of the env is known to end."""
    if family_of(settings.env) not in ("native", "gymnasium") or settings.wrappers:
        return False
    spec = gymnasium_spec(GYMNASIUM_TWINS.get(settings.env, settings.env))
    return (settings.env_kwargs.get("max_episode_steps", spec.max_episode_steps) or 0) > 0


def _users_simulator(name: str, kwargs: dict[str, Any], num_envs: int, draws: bool) -> Simulator:
    source = resolve(name, "env")
    if isinstance(source, Simulator):
        if kwargs:
            raise ValueError("env_kwargs are for an id, a class or a function, and this env is made already.")
        try:
            return copy.deepcopy(source)
        except Exception as error:
            raise ValueError(
                f"Training needs several copies of the env, and this one cannot be copied ({error}). "
                "Give a function that makes it."
            ) from error
    parameters = get_signature(source).parameters if callable(source) else {}
    offered = {"num_envs": num_envs, **({"render_mode": "rgb_array"} if draws else {})}
    made = _called(source, kwargs | {key: value for key, value in offered.items() if key in parameters}, name)
    if not isinstance(made, Simulator):
        raise ValueError(
            f"{name} returned a {type(made).__name__}. It must return a rollick, Gymnasium, PettingZoo or VMAS env."
        )
    return made


def _wrapped(env: Simulator, wrapper: Mapping[str, Any], settings: Settings) -> Simulator:
    name, kwargs = wrapper["name"], copy.deepcopy(wrapper["kwargs"])
    maker = resolve(name, "wrappers")
    if isinstance(maker, envs.Transform):
        return envs.TransformedEnv(_as_ours(env, settings), maker.clone())
    if isinstance(maker, type) and issubclass(maker, envs.Transform):
        return envs.TransformedEnv(_as_ours(env, settings), _called(maker, kwargs, name, "wrappers"))
    if not callable(maker) or isinstance(maker, Simulator):
        raise ValueError(
            f"wrappers holds a {type(maker).__name__} that is made already, and each env needs its own. Give its "
            "class, a pair of its class and keywords, or a function from an env to an env."
        )
    if (
        isinstance(maker, type)
        and issubclass(maker, gymnasium.Wrapper)
        and not isinstance(env, gymnasium.Env)
    ):
        raise ValueError(
            f"The wrapper {name} takes a single Gymnasium env, and here it would get a {type(env).__name__}. "
            "List Gymnasium's wrappers before any transform, and use them on a Gymnasium env."
        )
    with noting(f"Raised by the wrapper {name}."):
        wrapped = _called(functools.partial(maker, env), kwargs, name, "wrappers")
    if not isinstance(wrapped, Simulator):
        raise ValueError(f"The wrapper {name} returned a {type(wrapped).__name__}. It must return an env.")
    return wrapped


def _as_ours(env: Simulator, settings: Settings) -> EnvBase:
    if isinstance(env, EnvBase):
        return env
    if isinstance(env, Game):
        return _skipping(adapt_game(env), settings)
    is_minigrid = type(env.unwrapped).__module__.startswith("minigrid.")
    if isinstance(env, gymnasium.Env) and is_minigrid and "mission" in _entries(env):
        env = gymnasium.wrappers.FilterObservation(env, [key for key in _entries(env) if key != "mission"])
    skips_itself = family_of(settings.env) == "gymnasium" and is_atari(gymnasium_spec(settings.env))
    if skips_itself:
        require_one_skip(env)
    frame_skip = 1 if skips_itself else settings.frame_skip or 1
    return envs.GymWrapper(env, True, frame_skip=frame_skip, action_mask=not settings.rules.ignores_env_masks)


def _called(
    function: Callable[..., Any], kwargs: dict[str, Any], name: str, setting: str = "env_kwargs"
) -> Any:
    """Call a user's or a simulator's function, and name the setting if it does not take the keywords."""
    try:
        return function(**_with_tuples(function, kwargs))
    except TypeError as error:
        message = str(error).partition(" was raised from")[0]  # Gymnasium adds every keyword
        unknown = [key for key in kwargs if f"unexpected keyword argument '{key}'" in message]
        if not unknown and "required" not in message:
            raise
        parameters = get_signature(function).parameters.values()
        known = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
        advice = suggestion(unknown[0], known, " ") if unknown else ""
        raise ValueError(f"{name} does not take these {setting}: {message}. {advice}".strip()) from error


def _with_tuples(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A config holds only lists. Give a tuple where a parameter's annotation or default asks for one."""
    lists = {key for key, value in kwargs.items() if isinstance(value, list)}
    parameters = get_signature(function).parameters.values() if lists else ()
    return kwargs | {
        parameter.name: tuple(kwargs[parameter.name])
        for parameter in parameters
        if parameter.name in lists and _takes_tuple(parameter)
    }


def _takes_tuple(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation).lower()
    return isinstance(parameter.default, tuple) or ("tuple" in annotation and "list" not in annotation)


def _entries(env: gymnasium.Env) -> list[str]:
    space = env.observation_space
    return list(space) if isinstance(space, gymnasium.spaces.Dict) else []


def _require_plain_batch(name: str, env: EnvBase, processes: int) -> None:
    if len(env.batch_size) != 1:
        env.close()
        raise ValueError(
            f"{name} has the batch size {list(env.batch_size)}, and training needs one dimension."
        )
    if processes:
        env.close()
        raise ValueError(
            f"{name} steps its own batch, so --processes cannot split it. Drop that, or use --collector "
            "processes."
        )
