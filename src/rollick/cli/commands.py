"""Each command: a call into `rollick.training`, which imports torch only then, and its result in words."""

from __future__ import annotations

import gc
import importlib
import io
import os
import shlex
import signal
import sys
import textwrap
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollick import training
from rollick._core.compat.python import freeze_heap
from rollick.cli.arguments import parse
from rollick.cli.running import run_as_torchrl
from rollick.cli.terminal import error_message, say, show_warning, tell
from rollick.training.algorithms import ALGORITHMS, presets_of, settings_class
from rollick.training.callbacks import Status
from rollick.training.envs.names import ENV_FORMS, family_of
from rollick.training.progress import number
from rollick.training.runs.config import given_settings, make_settings, saved_values, with_presets
from rollick.training.runs.folder import CONFIG, Run
from rollick.training.runs.groups import RunGroup, is_group, seeds_of
from rollick.training.runs.trust import needs_trust

_CLOSED_PIPE = 141  # as if SIGPIPE had ended it


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for a narrow code page
    arguments = None
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            arguments = parse(argv)
            _COMMANDS[arguments.command](arguments)
    except KeyboardInterrupt as interrupt:
        tell("\n".join([str(interrupt) or "Stopped.", *getattr(interrupt, "__notes__", [])]))
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    except BrokenPipeError:
        for stream in (sys.stdout, sys.stderr):  # or Python fails again, when it flushes them at its exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _CLOSED_PIPE
    except Exception as error:
        if "--traceback" in argv:
            raise
        tell(error_message(error))
        return 2 if arguments is None else 1
    return 0


def _train(arguments: Namespace) -> None:
    options = _training_options(arguments)
    if arguments.seeds is not None:
        seeds = seeds_of(" ".join(arguments.seeds))
        _import_trainer()
        _say_seeds(
            training.train_seeds(arguments.algorithm, arguments.env, seeds, **_many(arguments), **options)
        )
        return
    _require_one_run(arguments, "Add --seeds, as in --seeds 0-4.")
    _follow(lambda **watching: training.train(arguments.algorithm, arguments.env, **watching, **options))


def _resume(arguments: Namespace) -> None:
    if is_group(arguments.run):
        _import_trainer()
        options = _many(arguments) | arguments.settings
        _say_seeds(training.resume_seeds(arguments.run, trust=arguments.trust, **options))
        return
    run = Run(arguments.run)
    _require_one_run(arguments, "Give the folder of a group of seeds.")
    _follow(lambda **watching: training.resume(run, trust=arguments.trust, **watching, **arguments.settings))


def _sweep(arguments: Namespace) -> None:
    options = _training_options(arguments) | _many(arguments)
    options |= {name: getattr(arguments, name) for name in ("space", "finalists", "final_seeds")}
    _import_trainer()
    found = training.sweep(arguments.algorithm, arguments.env, arguments.trials, **options)
    say(f"{found}\nWrote {found.path / 'best.toml'}, for --config, and {found.path / 'trials.png'}")


def _compare(arguments: Namespace) -> None:
    say(str(training.compare(arguments.runs, arguments.out, target=arguments.target)))
    if arguments.out:
        say(f"\nWrote {arguments.out}")


def _training_options(arguments: Namespace) -> dict[str, Any]:
    # A slip is reported before the seconds that torch takes. A user's env has to be built to know its preset.
    with warnings.catch_warnings(action="ignore"):  # the trainer reads them again, and warns then
        given = given_settings(arguments.algorithm, arguments.env, arguments.settings, arguments.config)
    if family_of(arguments.env) != "py":
        with_presets(given)
    return {"out": arguments.out, "config": arguments.config, **arguments.settings}


def _many(arguments: Namespace) -> dict[str, Any]:
    return {"jobs": arguments.jobs, "cluster": arguments.cluster, "progress": True}


def _require_one_run(arguments: Namespace, advice: str) -> None:
    for name in ("jobs", "cluster"):
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name} is for several runs, and this is one. {advice}")


def _import_trainer() -> None:
    if "torch" not in sys.modules:
        # Importing torch makes a million objects that stay. Looking through them for garbage only takes time.
        gc.disable()
        importlib.import_module("rollick.training.commands")
        freeze_heap()
        gc.enable()


def _follow(work: Callable[..., Run]) -> None:
    latest: deque[Status] = deque(maxlen=1)
    _import_trainer()
    try:
        run = work(progress=True, on_progress=latest.append)
    except KeyboardInterrupt as interrupt:
        for status in latest:
            trust = " --trust" if needs_trust(saved_values(status.path / CONFIG)) else ""
            interrupt.add_note(f"To continue: rollick resume {shlex.quote(str(status.path))}{trust}")
        raise
    summary = run.summary
    if not latest:
        tell("This run had already finished. A larger --total-frames would extend it.")
    say(
        f"Trained {summary['frames']:,} frames in {summary['train_seconds']:,.1f} s. The run is in {run.path}"
    )
    _say_evaluation(summary)


def _evaluate(arguments: Namespace) -> None:
    run = RunGroup(arguments.run) if is_group(arguments.run) else Run(arguments.run)
    evaluate: Any = training.evaluate_seeds if isinstance(run, RunGroup) else training.evaluate
    result = evaluate(
        run,
        episodes=arguments.episodes,
        seed=arguments.seed,
        max_steps=arguments.max_steps,
        video=arguments.video,
        trust=arguments.trust,
        best=arguments.best,
        stochastic=arguments.stochastic,
        env=arguments.env,
        **arguments.settings,
    )
    if isinstance(run, RunGroup):
        _say_returns({seed: evaluation.mean for seed, evaluation in result.items()})
        return
    _say_evaluation(result.summary())
    if arguments.video:
        say(f"Wrote {arguments.video}")


def _say_evaluation(summary: Mapping[str, Any]) -> None:
    episodes, interval = summary["eval_episodes"], summary["eval_return_ci95"]
    text = (
        f"Mean return {number(summary['eval_return_mean'])} over {episodes:,} episode{'s' * (episodes > 1)}"
    )
    say(
        f"{text} (95% confidence interval {number(interval[0])} to {number(interval[1])})"
        if interval
        else text
    )
    if "eval_success_rate" in summary:
        say(f"Success rate {summary['eval_success_rate']:.0%}")
    for name, mean in summary.items():
        if name.startswith("eval_info_"):
            say(f"Mean {name.removeprefix('eval_info_')} {number(mean)}")
        if name.startswith("eval_return_of_"):
            say(f"  {name.removeprefix('eval_return_of_')}: {number(mean)}")
    if summary["eval_episodes_cut"]:
        say(
            f"Episodes were capped at {summary['eval_max_steps']:,} steps, which cut "
            f"{summary['eval_episodes_cut']:,}."
        )


def _say_seeds(group: RunGroup) -> None:
    say(f"The runs are in {group.path}")
    _say_returns({seed: run.summary["eval_return_mean"] for seed, run in group.runs.items() if run.finished})


def _say_returns(returns: Mapping[int, float]) -> None:
    from rollick.training.experiments.tables import Table
    from rollick.training.results.statistics import FEWEST_SEEDS, estimate

    say(
        Table(
            "", ["Seed", "Mean return"], [[str(seed), number(mean)] for seed, mean in returns.items()]
        ).text()
    )
    if len(returns) > 1:
        mean, low, high = map(number, estimate(list(returns.values())))
        is_enough = len(returns) >= FEWEST_SEEDS
        remark = f"95% confidence interval {low} to {high}" if is_enough else "too few for an interval"
        say(f"Mean return {mean} over {len(returns)} seeds ({remark})")


def _plot(arguments: Namespace) -> None:
    path = training.plot(arguments.runs, arguments.out, arguments.metric, diagnostics=arguments.diagnostics)
    say(f"Wrote {path}")


def _export(arguments: Namespace) -> None:
    run = Run(arguments.run)
    signature = training.export(run, arguments.file, best=arguments.best, trust=arguments.trust)
    say(f"Wrote {Path(arguments.file)}\n{signature}")


def _record(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("episodes", "seed", "best", "stochastic", "trust")}
    dataset = training.record(Run(arguments.run), arguments.dataset, **options)
    mean = sum(float(episode.rewards.sum()) for episode in dataset) / dataset.total_episodes
    say(
        f"Recorded {dataset.total_episodes:,} episodes of {dataset.total_steps:,} steps in all, with a mean return of "
        f"{number(mean)}, in {Path(dataset.storage.data_path).parent}"
    )
    say(f"To learn from them, add --dataset {arguments.dataset}")


def _check(arguments: Namespace) -> None:
    from rollick.training.checking import check_env

    for line in check_env(make_settings("ppo", arguments.env, arguments.settings)):
        say(line)


def _list(arguments: Namespace) -> None:
    say("Algorithms")
    for name in ALGORITHMS:
        say(f"  {name:<11}{(settings_class(name).__doc__ or '').splitlines()[0]}")
        envs = dict.fromkeys(env for preset in presets_of(name) for env in preset["envs"] if env != "*")
        if envs:
            indents: dict[str, Any] = {"initial_indent": " " * 13, "subsequent_indent": " " * 13}
            say(textwrap.fill(f"Presets for {', '.join(envs)}", 100, break_on_hyphens=False, **indents))
    say("\nEnvironments")
    for example, meaning in ENV_FORMS.items():
        say(f"  {example:<24}{meaning}")


_COMMANDS: dict[str, Callable[[Namespace], None]] = {
    "train": _train,
    "resume": _resume,
    "eval": _evaluate,
    "plot": _plot,
    "compare": _compare,
    "sweep": _sweep,
    "export": _export,
    "record": _record,
    "check": _check,
    "run": lambda arguments: run_as_torchrl(arguments.words),
    "list": _list,
}
