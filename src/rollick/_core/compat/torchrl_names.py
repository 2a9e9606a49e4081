"""TorchRL's module paths and older names, and what to say about a name that rollick lacks.

TorchRL has a module for each part, such as ``objectives.sac``. Here each such path is a view of the public names of
its package and of the packages below it, so a new public name needs no entry.
"""

import difflib
import dis
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

PATHS = {
    "trainers": "helpers helpers.models",
    "record": "loggers loggers.common loggers.csv loggers.mlflow loggers.tensorboard loggers.utils loggers.wandb "
    "recorder",
    "collectors": "collectors distributed distributed.ray utils",
    "objectives": "a2c bc common cql crossq ddpg dqn iql multiagent multiagent.qmixer ppo redq reinforce sac td3 "
    "td3_bc tqc utils value value.advantages value.functional value.utils",
    "envs": "batched_envs common env_creator gym_like libs libs.dm_control libs.envpool libs.gym libs.pettingzoo "
    "libs.vmas transforms transforms.gym_transforms transforms.transforms transforms.vecnorm utils vec_envs",
    "modules": "distributions distributions.continuous distributions.discrete distributions.truncated_normal "
    "models models.batchrenorm "
    "models.exploration models.models models.multiagent tensordict_module tensordict_module.actors "
    "tensordict_module.common tensordict_module.exploration tensordict_module.probabilistic tensordict_module.rnn "
    "tensordict_module.sequence utils utils.utils",
    "data": "datasets datasets.d4rl datasets.minari_data postprocs postprocs.postprocs replay_buffers "
    "replay_buffers.replay_buffers replay_buffers.samplers replay_buffers.storages replay_buffers.writers "
    "tensor_specs",
}
"""The paths in each package, parents first. The packages are in the order in which they import one another."""

_ALSO_PUBLIC = {
    "objectives": ["objectives.utils", "objectives.value", "objectives.value.functional"],
    "envs": ["envs.utils"],
    "modules": ["modules.distributions"],
    "data": ["data.replay_buffers", "data.datasets"],
}
"""The modules whose ``__all__`` has more of a package's names."""

OTHER_NAMES = {
    "collectors": {
        "RandomPolicy": "modules.RandomPolicy",
        "DataCollectorBase": "collectors.BaseCollector",
        "aSyncDataCollector": "collectors.AsyncCollector",
    },
    "objectives": {
        "TD0Estimate": "objectives.value.TD0Estimator",
        "TD1Estimate": "objectives.value.TD1Estimator",
        "TDLambdaEstimate": "objectives.value.TDLambdaEstimator",
    },
    "envs": {
        "RandomPolicy": "modules.RandomPolicy",
        "_apply_to_composite": "envs.transforms._apply_to_composite",
    },
    "modules": {
        "ExplorationType": "_core.exploration.ExplorationType",
        "exploration_type": "_core.exploration.exploration_type",
    },
    "data": {
        "BinaryDiscreteTensorSpec": "data.Binary",
        "BoundedTensorSpec": "data.Bounded",
        "CompositeSpec": "data.Composite",
        "DiscreteTensorSpec": "data.Categorical",
        "MultiDiscreteTensorSpec": "data.MultiCategorical",
        "MultiOneHotDiscreteTensorSpec": "data.MultiOneHot",
        "NonTensorSpec": "data.NonTensor",
        "OneHotDiscreteTensorSpec": "data.OneHot",
        "UnboundedContinuousTensorSpec": "data.UnboundedContinuous",
        "UnboundedDiscreteTensorSpec": "data.UnboundedDiscrete",
    },
}
"""The names that TorchRL once had, or that it offers from another package than we do."""

_ADVICE = {
    r"^rollick\.(trainers|checkpoint)": "Use rollick.train, or the command 'rollick train'.",
    r"llm|LLM": "rollick has no parts for language models.",
    r"DMControlWrapper$": "Use DMControlEnv.",
    r"(AsyncEnvPool|AsyncBatchedCollector)$": "Use MultiAsyncCollector.",
    r"collectors\..*(RPC|Distributed|rpc|generic|sync)": "Use RayCollector.",
    r"WeightUpdater|[wW]eight_?[uU]pdate|SyncScheme": "Use collector.update_policy_weights_().",
    r"(Gaussian|Greedy|Process)Wrapper$": "Put the exploration module after the policy, in a TensorDictSequential.",
    r"exploration_mode$": "Use set_exploration_type.",
    r"envs\.libs\.|envs\..*(Env|Wrapper)$": "Use GymWrapper or PettingZooWrapper, or subclass EnvBase.",
    r"envs\.transforms\.|Transform$": "Subclass Transform, or append a function of a TensorDict.",
    r"objectives\..*Loss$": "Subclass LossModule.",
    r"datasets\.": "Use MinariExperienceReplay, or extend a ReplayBuffer with your own steps.",
    r"record\..*(Logger|trackio)$": "Use get_logger, or subclass Logger.",
}


def with_torchrl_paths(package: str) -> Callable[[str], Any]:
    """Make a package's `PATHS` importable, and return its own ``__getattr__``. Call this as the last thing in it."""
    for path in PATHS[package.removeprefix("rollick.")].split():
        name = f"{package}.{path}"
        parent_name, _, last = name.rpartition(".")
        parent = sys.modules[parent_name]
        vars(parent).setdefault("__path__", [])  # only a package may have modules below it
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            view = sys.modules[name] = importlib.util.module_from_spec(
                ModuleSpec(name, None, is_package=True)
            )
            setattr(parent, last, view)
        vars(importlib.import_module(name))["__getattr__"] = attributes_of(name)
    return attributes_of(package)


def attributes_of(module: str) -> Callable[[str], Any]:
    """Return the ``__getattr__`` of one of rollick's modules."""

    def find(name: str) -> Any:
        if name == "__all__":
            return [*_public(module.split(".")[1])]
        for package in () if name.startswith("__") else _packages_seen_from(module):
            if name in (public := _public(package)):
                return getattr(public[name], name)
            if name in OTHER_NAMES.get(package, ()):
                home, _, ours = OTHER_NAMES[package][name].rpartition(".")
                return getattr(importlib.import_module(f"rollick.{home}"), ours)
        raise absence_of(module, name, sys._getframe(1))

    return find


def absence_of(module: str, name: str, caller: FrameType) -> Exception:
    """Return the error for a name that ``caller`` asked a module for in vain."""
    if name.startswith("__") or f"{module}.{name}" in sys.modules:
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    # hasattr needs an AttributeError, but an import statement would replace that one's message with its own.
    is_import = caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
    return (ImportError if is_import else AttributeError)(
        f"{module} has no {name}. {advice_on(f'{module}.{name}')}"
    )


def advice_on(path: str) -> str:
    """Return what to use in place of something that rollick lacks."""
    name = path.rpartition(".")[2]
    homes = {known: module.__name__ for package in PATHS for known, module in _public(package).items()}
    if name in homes:
        return f"Import it from {homes[name]}."
    names = {known.lower(): known for known in homes}
    advice = [
        f"Did you mean {names[close]}?" for close in difflib.get_close_matches(name.lower(), names, 1, 0.9)
    ]
    advice += [text for pattern, text in _ADVICE.items() if re.search(pattern, path)][:1]
    return " ".join([*advice, "See docs/porting.md, 'What rollick lacks'."])


def _packages_seen_from(module: str) -> list[str]:
    _, package, *deeper = module.split(".")
    return list(PATHS)[list(PATHS).index(package) :] if deeper and package != "trainers" else [package]


def _public(package: str) -> dict[str, ModuleType]:
    """Return the module that has each public name of a package. One that is not imported has none."""
    modules = [sys.modules.get(f"rollick.{path}") for path in (package, *_ALSO_PUBLIC.get(package, ()))]
    return {
        name: module for module in reversed(modules) if module for name in vars(module).get("__all__", ())
    }
