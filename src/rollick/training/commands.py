"""`train` and `resume`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollick._core.saving.disk import format_bytes
from rollick._core.saving.files import PathLike
from rollick._core.saving.generators import own_generators
from rollick.data.replay_buffers.storages.memory import CapacityError
from rollick.training.algorithms import algorithm_name
from rollick.training.building import built_loop, start_from, warn_of_idle_settings, warn_of_lost_frames
from rollick.training.callbacks import Callback, Status
from rollick.training.envs.info import require_info_keys
from rollick.training.envs.making import registered_id
from rollick.training.envs.names import family_of
from rollick.training.progress import ProgressDisplay
from rollick.training.results.exporting import warn_unless_exportable
from rollick.training.results.rebuilding import require_rebuildable
from rollick.training.runs import folder
from rollick.training.runs.checkpoints import open_checkpoint
from rollick.training.runs.config import given_settings, has_preset, with_presets
from rollick.training.runs.folder import Run
from rollick.training.runs.migrations import migrate_checkpoint
from rollick.training.runs.policy_file import read_policy
from rollick.training.runs.trust import NEEDED_TO_PLAY, require_trust_to_connect
from rollick.training.session import Session
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import changeable_settings
from rollick.training.settings.references import CODE_SETTINGS, is_unnamed

OnProgress = Callable[[Status], object]
"""A function that is told how far a run has come. What it returns is ignored."""
# Stable-Baselines3's, which a ported callback may still have.
_SB3_HOOKS = [
    f"{start}on_{event}"
    for start in ("_", "")
    for event in ("step", "training_start", "training_end", "rollout_start", "rollout_end")
]


def train(
    algorithm: Any,
    env: Any,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    on_progress: OnProgress | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Train an agent, evaluate it, and keep it in a run's folder. This is ``rollick train``.

    Every setting is a keyword. To find them, run ``rollick train ppo CartPole-v1 --help`` with your algorithm and
    env: it lists each setting with its meaning and the value that applies, and a flag such as ``--learning-rate`` is
    the keyword ``learning_rate``. The reference lists them under each algorithm's settings class, such as
    `rollick.training.algorithms.PPOSettings`. Afterwards, ``run.settings`` holds the values that were used.

    A keyword overrides the config file, which overrides the env's preset, which overrides the algorithm's default.

    Args:
        algorithm: A name such as ``"ppo"``, ``"dqn"`` or ``"sac"``, or a subclass of `Algorithm`. ``rollick list``
            shows the names.
        env: A name such as ``"CartPole-v1"``; or a Gymnasium or rollick env, its class, or a function that
            makes one.
        out: The run's folder, which must be new or empty. By default, a new one in ``runs/``.
        config: A TOML file of settings, such as another run's ``config.toml``.
        on_progress: A function that is called with a `Status` before the first batch and after each one.
        callbacks: Instances of `Callback`, which may log values or stop the run.
        progress: Show the run's progress on standard error, or in the notebook. By default nothing is printed.
        **settings: Any of the algorithm's settings, such as ``seed=1``, ``total_frames=50_000`` or
            ``learning_rate=1e-3``.

    Returns:
        The finished `Run`. Its ``summary`` has the last evaluation, and its ``metrics`` the learning curves.

    Example:
        >>> import rollick
        >>> run = rollick.train("ppo", "CartPole-v1", total_frames=512, eval_episodes=2, out="first")
        >>> run
        <Run 'first': ppo on CartPole-v1, mean return ...>
        >>> run.summary["frames"], run.settings.eval_episodes
        (512, 2)
    """
    chosen = given_settings(algorithm_name(algorithm), env, settings, config)
    made = with_presets(with_built_envs_preset(chosen))
    path = None if out is None else Path(out).expanduser()
    if path is not None:
        folder.require_unused(path)
    preset = made.preset or made.env
    display = ProgressDisplay(preset if has_preset(made.algorithm, preset) else "") if progress else None
    callbacks, observers = checked_callbacks(callbacks), _observers(on_progress, display)
    with built_loop(made) as loop:
        warn_of_idle_settings(loop, chosen)
        require_info_keys(made)
        warn_of_lost_frames(made)
        folder.warn_of_unnamed_code(made)
        if made.init_from:
            start_from(loop, made.init_from)
        if made.encoder:
            require_rebuildable(loop.agent)
            warn_unless_exportable(loop.agent)
        with folder.new_run(made, path) as run:
            Session(run, loop, callbacks, observers).finish()
    return run


def resume(
    run: PathLike,
    *,
    trust: bool = False,
    on_progress: OnProgress | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    **changes: Any,
) -> Run:
    """Continue a run from its latest undamaged checkpoint, and evaluate it at the end. This is ``rollick resume``.

    For most envs, the result is the same as if the run had never stopped. Where it cannot be, this warns. A finished
    run is left as it is, unless you give it more ``total_frames`` or a higher ``stop_at_return``, or it has lost a
    file that can be made again from the checkpoint.

    Args:
        run: The run's folder, or the `Run` that `train` returned.
        trust: Allow the run to import the modules that its config names, to contact its saved tracker or Ray
            cluster, and to write through links in its folder.
        on_progress: As in `train`.
        callbacks: As in `train`. A callback that has a ``state_dict`` gets its saved state back.
        progress: As in `train`.
        **changes: New values for ``total_frames``, and for the settings that do not decide what is learned, such
            as ``eval_every``. ``rollick resume --help`` lists them. Also pass again any ``env``, ``wrappers``,
            ``encoder`` or ``algorithm`` that cannot be imported by name, such as a lambda.

    Returns:
        The finished `Run`.

    Example:
        >>> from rollick.training import resume, train
        >>> run = train("ppo", "CartPole-v1", total_frames=256, eval_episodes=2, out="first")
        >>> resume("first", total_frames=512).summary["frames"]  # warns that the schedules stretch
        512
    """
    opened = Run(run)
    callbacks, observers = (
        checked_callbacks(callbacks),
        _observers(on_progress, ProgressDisplay() if progress else None),
    )
    folder.require_no_links(opened.path, trust)
    with folder.locked(opened.path):
        settings = opened._settings(trust, (), changes)
        saved = opened._settings(trust, (), _code_among(changes))
        _require_same_learning(dataclasses.asdict(saved), settings)
        if is_complete(opened, saved, settings):
            for name, value in dataclasses.asdict(settings).items():
                if value != getattr(saved, name):
                    warnings.warn(f"{name} has no effect here: the run has finished.", stacklevel=2)
            return opened
        opened._settings(trust, NEEDED_TO_PLAY, _code_among(changes))
        require_trust_to_connect(dataclasses.asdict(settings), changes, trust or opened._is_trusted)
        with built_loop(settings) as loop:
            warn_of_idle_settings(loop, changes)
            if settings.info_keys != saved.info_keys:
                require_info_keys(settings)
            session = Session(opened, loop, callbacks, observers)
            try:
                state = open_checkpoint(opened.path / folder.CHECKPOINTS, loop.buffer)
            except CapacityError as error:
                raise ValueError(
                    f"The run's replay buffer needs {format_bytes(error.needed_bytes)}, which does not fit in "
                    "memory here. Put it on disk with --buffer-storage memmap."
                ) from error
            if state is not None:
                state = migrate_checkpoint(state, loop.agent)
                _check_continuation(state, settings, has_buffer=loop.buffer is not None)
                session.restore(state)
            else:
                _require_nothing_to_lose(opened)
                if settings.init_from:
                    start_from(loop, settings.init_from)
            (opened.path / folder.SUMMARY).unlink(missing_ok=True)
            folder.write_config(opened.path, settings)
            opened._trained_with = settings
            session.finish()
    return opened


def with_built_envs_preset(chosen: dict[str, Any]) -> dict[str, Any]:
    """Let the Gymnasium id of a user's env choose the preset, as if that had been named."""
    if chosen.get("preset") or family_of(chosen["env"]) != "py" or chosen.get("revision") == 1:
        return chosen
    with own_generators(0):
        env_id = registered_id(chosen["env"], chosen.get("env_kwargs", {}))
    return chosen | {"preset": env_id} if has_preset(chosen["algorithm"], env_id) else chosen


class _OnProgress(Callback):
    def __init__(self, function: OnProgress) -> None:
        self.function = function

    def on_start(self, status: Status) -> None:
        self.function(status)

    on_batch = on_start


def _observers(on_progress: OnProgress | None, display: Callback | None) -> list[Callback]:
    return [
        *([] if on_progress is None else [_OnProgress(on_progress)]),
        *([] if display is None else [display]),
    ]


def checked_callbacks(callbacks: Sequence[Callback]) -> list[Callback]:
    """Return the user's callbacks as a list, or say what is wrong with one."""
    listed = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise TypeError(
                f"A callback is an instance of a subclass of rollick.training.Callback, not {callback!r}."
            )
        for name in _SB3_HOOKS:
            if hasattr(callback, name):
                raise TypeError(
                    f"The callback {type(callback).__name__} has {name}, which would never be called. Callbacks "
                    "have on_start, on_batch, on_evaluation and on_end, and finish a run with status.stop()."
                )
        if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
            raise TypeError(
                f"The callback {type(callback).__name__} needs both state_dict and load_state_dict, or neither."
            )
    return listed


def _code_among(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the objects that a caller hands over again. A name given as text is a change like any other."""
    return {
        name: value for name, value in changes.items() if name in CODE_SETTINGS and not isinstance(value, str)
    }


def is_complete(run: Run, saved: Settings, settings: Settings) -> bool:
    """Tell whether a run has all its files, and ``settings`` ask for no more than it has done."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        read_policy(run.path / folder.POLICY)
        summary = run.summary
        aims_higher = (
            settings.stop_at_return > saved.stop_at_return and summary["frames"] < summary["total_frames"]
        )
        has_metrics = (run.path / folder.METRICS).is_file()
        return summary["total_frames"] == settings.total_frames and has_metrics and not aims_higher
    return False


def _require_nothing_to_lose(run: Run) -> None:
    """A run with no checkpoint starts again only if it was killed before its first."""
    has_policy = (run.path / folder.POLICY).exists()
    with contextlib.suppress(FileNotFoundError, ValueError):
        if read_policy(run.path / folder.POLICY).version == 1:  # it was also saved before the run had begun
            has_policy = bool(run.metrics)
    if has_policy or run.finished:
        raise FileNotFoundError(
            f"{run.path} cannot go on: its checkpoints are gone, and starting again would replace what it has learned. "
            f"Put them back, or train anew with --config {run.path / folder.CONFIG}."
        )


def _check_continuation(state: dict[str, Any], settings: Settings, has_buffer: bool) -> None:
    _require_same_learning(state["settings"], settings)
    earlier_total, total = state["settings"]["total_frames"], settings.total_frames
    if total < min(earlier_total, state["frames"]):
        raise ValueError(f"total_frames is {total:,}, but the run has already done {state['frames']:,}.")
    if total != earlier_total:
        warnings.warn(
            f"total_frames goes from {earlier_total:,} to {total:,}, and the schedules "
            f"{'stretch' if total > earlier_total else 'shrink'} to fit. The result is not that of a run "
            f"that had {total:,} from the start.",
            stacklevel=3,
        )
    if has_buffer and not state["has_buffer"] and state["frames"] < total:
        warnings.warn(
            "This checkpoint has no replay buffer (save_buffer was off), so the run continues with an "
            "empty one, and not exactly as it would have.",
            stacklevel=3,
        )


def _require_same_learning(earlier: Mapping[str, Any], settings: Settings) -> None:
    changeable = changeable_settings(type(settings)) | {"total_frames"}
    for name, value in dataclasses.asdict(settings).items():
        before = earlier.get(name, value)
        # An object with no name is whatever the caller says that it was.
        if name not in changeable and before != value and not is_unnamed(str(before)):
            raise ValueError(
                f"This run was trained with {name} = {before!r}, and cannot go on with {value!r}. "
                "Put it back, or start a new run."
            )
