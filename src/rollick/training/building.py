"""From settings to a loop that is ready to train."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from rollick._core.errors import import_extra
from rollick._core.saving.generators import own_generators
from rollick._core.workers.cores import usable_cores
from rollick.training.algorithms import algorithm_class
from rollick.training.algorithms.base import make_agent
from rollick.training.envs.making import OWN_TIME_LIMIT, has_time_limit
from rollick.training.envs.reading import read_specs
from rollick.training.loops.base import Loop
from rollick.training.results.loading import first_difference
from rollick.training.runs.checkpoints import open_checkpoint
from rollick.training.runs.config import preset_values
from rollick.training.runs.folder import CHECKPOINTS, Run
from rollick.training.runs.migrations import migrate_checkpoint
from rollick.training.settings.common import Settings
from rollick.training.settings.families import OffPolicySettings
from rollick.training.settings.fields import defaults_of

# Below this size, handing a layer to several threads costs more than it saves.
_WEIGHTS_WORTH_THREADS = 500_000
_MOST_THREADS = 8


@contextlib.contextmanager
def built_loop(settings: Settings) -> Iterator[Loop]:
    """Yield a new loop. The caller's generators, thread count and cuDNN's setting are put back afterwards."""
    _require_device(settings.device)
    if settings.tensorboard:
        import_extra("tensorboard", "tensorboard")
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(own_generators(settings.seed))
        torch.set_num_threads(settings.threads or 1)
        stack.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
        torch.backends.cudnn.deterministic = True  # or else a run on CUDA would not repeat
        agent = make_agent(settings, read_specs(settings))
        loop = algorithm_class(settings.algorithm)(settings).make_loop(agent)
        if not isinstance(loop, Loop):
            raise TypeError(
                f"{settings.algorithm}.make_loop returned a {type(loop).__name__}. It must return a loop."
            )
        stack.callback(loop.close)
        if not settings.threads and sum(map(torch.numel, agent.parameters())) >= _WEIGHTS_WORTH_THREADS:
            torch.set_num_threads(min(usable_cores(), _MOST_THREADS))
        yield loop


def warn_of_idle_settings(loop: Loop, chosen: Mapping[str, Any]) -> None:
    """Say which of the settings that the user has ``chosen`` change nothing in this run."""
    settings = loop.learner.settings
    usual = defaults_of(type(settings)) | preset_values(settings.algorithm, settings.preset or settings.env)
    idle = settings.without_effect() | loop.agent._without_effect()
    idle |= algorithm_class(settings.algorithm).without_effect(loop.agent)
    if has_time_limit(settings):
        idle["eval_max_steps"] = OWN_TIME_LIMIT
    for name, reason in idle.items():
        if name in chosen and getattr(settings, name) != usual[name]:
            warnings.warn(f"{name} has no effect here: {reason}.", stacklevel=3)


def warn_of_lost_frames(settings: Settings) -> None:
    """Say so if the replay buffer cannot hold even one batch."""
    if isinstance(settings, OffPolicySettings) and settings.buffer_size < settings.frames_per_batch:
        warnings.warn(
            f"buffer_size is {settings.buffer_size:,} and one batch has {settings.frames_per_batch:,} frames, so "
            "some are never learned from. Raise buffer_size, or lower num_envs or steps_per_batch.",
            stacklevel=3,
        )


def start_from(loop: Loop, source: str) -> None:
    """Give a new loop the networks and the normaliser in another run's latest checkpoint."""
    try:
        settings, run = loop.learner.settings, Run(source)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"init_from: {error}") from None
    state = open_checkpoint(run.path / CHECKPOINTS, None, resuming=False)
    if state is None:
        raise FileNotFoundError(f"init_from needs a checkpoint, and {run.path} has none.")
    state["trainer"].pop("collection", None)
    state = migrate_checkpoint(state, loop.agent)
    for name in ("revision", "activation"):  # the same weights would mean something else
        if state["settings"][name] != getattr(settings, name):
            raise ValueError(
                f"init_from: {run.path} has {name} = {state['settings'][name]!r}. Give this run the same."
            )
    saved, loss = state["trainer"], loop.learner.loss
    ours = loss.state_dict()
    # Of the loss, only the networks and the temperature: its coefficients are this run's own.
    learned = [
        name for name in ours if "network" in name.partition(".")[0] or name in dict(loss.named_parameters())
    ]
    shared = {name: saved["learner"]["loss"][name] for name in learned if name in saved["learner"]["loss"]}
    difference = first_difference(loop.agent.state_dict(), saved["agent"])
    if difference := difference or first_difference({name: ours[name] for name in shared}, shared):
        raise ValueError(f"init_from: the networks of {run.path} do not fit this run's: {difference}.")
    loss.load_state_dict(ours | shared)
    for name in {"agent", "observations"} & saved.keys():
        loop._parts[name].load_state_dict(saved[name])
    if loop.learner.targets is not None:
        loop.learner.targets.init_()


def _require_device(name: str) -> None:
    try:
        torch.empty(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"Torch cannot use the device {name!r} here: {reason}. Try --device cpu.") from None
