"""The command line's grammar. Settings stay text here, and are read as those of a config file are."""

import argparse
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import rollick
from rollick.training.algorithms import ALGORITHMS, known_algorithm, settings_class
from rollick.training.runs.config import preset_values
from rollick.training.settings.common import Settings
from rollick.training.settings.families import OffPolicySettings
from rollick.training.settings.fields import changeable_settings, declared_settings, defaults_of
from rollick.training.settings.messages import suggestion
from rollick.training.settings.references import CodeName
from rollick.training.settings.values import allowed_values, in_words

_COMMANDS = {
    "train": "Train an agent, and evaluate it.",
    "resume": "Continue a run, or a group of seeds, from its latest checkpoint.",
    "eval": "Measure a run's policy, and record a video of it.",
    "plot": "Draw learning curves, with seeds grouped.",
    "compare": "Compare groups of seeds, with confidence intervals.",
    "sweep": "Search for good settings, and check the best on fresh seeds.",
    "export": "Write a run's policy as a file that runs without rollick.",
    "record": "Save episodes of a run's policy as a Minari dataset.",
    "check": "Test an env, and say what an agent makes of it.",
    "run": "Run a Python script with 'import torchrl' giving rollick.",
    "list": "Show the algorithms, their presets, and the ways to name an env.",
}
_USAGES = {  # where argparse would list every setting, or could not know what follows
    "train": "ALGO ENV [--seeds 0-4] [--config FILE] [--out DIR] [--any-setting VALUE]",
    "sweep": "ALGO ENV --trials N [--space FILE] [--out DIR] [--any-setting VALUE]",
    "resume": "RUN [--total-frames N] [--trust] [--setting VALUE]",
    "run": "SCRIPT [ARG...]",
}
_TRAINING = ("train", "sweep")  # the commands that take an algorithm, an env and its settings
_ENV_HELP = (
    "A Gymnasium id, native/CartPole, vmas/balance, py:module:factory, or another form in 'rollick list'."
)
_ONE_VALUE: dict[Any, str] = {int: "N", float: "X", str: "TEXT", CodeName: "NAME"}
_SETTING = "setting:"  # marks the entries of the namespace that are settings


class _Parser(argparse.ArgumentParser):
    """A parser that raises its errors, and knows its flags in order to suggest one."""

    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # before Python 3.14, -1e3 is taken for a flag

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        self.flags += [name for name in names if name.startswith("--")]
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message[0].upper()}{message[1:]}. See '{self.prog} --help'.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the command, its arguments, and in ``settings`` those that were given as flags."""
    if len(argv) > 1 and argv[0] == "run" and argv[1] not in ("-h", "--help"):
        return argparse.Namespace(command="run", words=list(argv[1:]))  # the script's flags are not ours
    argv = [_with_hyphens(word) for word in argv] or ["--help"]
    if not argv[0].startswith("-") and argv[0] not in _COMMANDS:
        raise ValueError(f"There is no command {argv[0]!r}. {suggestion(argv[0], _COMMANDS)}")
    root, parsers = _parsers(*(_algorithm_and_env(argv[1:]) if argv[0] in _TRAINING else [None]))
    arguments, unknown = root.parse_known_args(argv)
    if arguments.command in _TRAINING:
        known_algorithm(arguments.algorithm)  # with a misspelt one, its flags are unknown too
    if unknown:
        parser, word = parsers[arguments.command], unknown[0].partition("=")[0]
        advice = suggestion(word, parser.flags, f"See '{parser.prog} --help'.")
        raise ValueError(f"'{parser.prog}' does not take {word!r}. {advice}")
    arguments.settings = {
        name.removeprefix(_SETTING): value
        for name, value in vars(arguments).items()
        if name.startswith(_SETTING) and value is not None
    }
    return arguments


def _algorithm_and_env(words: list[str]) -> tuple[str | None, str]:
    """Find them before the line is parsed, since the algorithm decides which flags there are."""
    if words and words[0].startswith("py:"):
        at = 0
    else:
        at = next((at for at, word in enumerate(words) if word.lower() in ALGORITHMS), -1)
    if at < 0:
        return None, ""
    at_env = words.index("--preset") if "--preset" in words else at
    env = "".join(words[at_env + 1 : at_env + 2])
    return known_algorithm(words[at]), "" if env.startswith("-") else env


def _with_hyphens(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _parsers(algorithm: str | None, env: str = "") -> tuple[_Parser, dict[str, _Parser]]:
    root = _Parser(
        prog="rollick",
        description="Train, resume, evaluate and export reinforcement-learning agents.",
        epilog="Try: rollick train ppo CartPole-v1",
    )
    root.add_argument("--version", action="version", version=f"rollick {rollick.__version__}")
    commands = root.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {
        name: commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()
    }

    for name, usage in _USAGES.items():
        parsers[name].usage = f"rollick {name} {usage}"
    _add_experiment_options(parsers)
    for name in _TRAINING:
        _add_training_arguments(parsers[name], name, algorithm, env)

    for name in ("resume", "eval", "export", "record"):
        folder = (
            "A run's folder."
            if name in ("export", "record")
            else "The folder of a run, or of a group of seeds."
        )
        parsers[name].add_argument("run", metavar="RUN", help=folder)
        trust = "Import the modules that the run names, such as its own env. That executes their code."
        if name == "resume":
            trust += " Also use its saved tracker and Ray cluster."
        parsers[name].add_argument("--trust", action="store_true", help=trust)
    for name in ("eval", "export", "record"):
        parsers[name].add_argument("--best", action="store_true", help="The best policy, and not the latest.")
    _add_settings(
        parsers["resume"], OffPolicySettings, changeable_settings(OffPolicySettings) | {"total_frames"}
    )

    evaluate = parsers["eval"]
    evaluate.add_argument("--episodes", metavar="N", help="How many; by default, the run's eval_episodes.")
    evaluate.add_argument("--max-steps", metavar="N", help="Where to cut an episode that has no time limit.")
    evaluate.add_argument("--video", metavar="FILE", help="Also record one episode, as a .gif or .mp4 file.")
    for name in ("eval", "record"):
        parsers[name].add_argument("--seed", metavar="N", help="Another seed gives other episodes.")
        parsers[name].add_argument("--stochastic", action="store_true", help="Sample the actions.")
    evaluate.add_argument("--env", metavar="ENV", help="Another env with the same observations and actions.")
    _add_settings(evaluate, Settings, {"env_kwargs", "wrappers"})

    parsers["record"].add_argument(
        "dataset", metavar="DATASET_ID", help="A new id, such as pendulum/expert-v0."
    )
    parsers["record"].add_argument("--episodes", metavar="N", default="100", help="How many; by default 100.")

    plot = parsers["plot"]
    plot.add_argument("runs", metavar="RUN", nargs="+", help="Folders of runs, or of groups of seeds.")
    plot.add_argument("--out", metavar="FILE", default="learning.png", help="By default, learning.png.")
    plot.add_argument("--metric", metavar="NAME", help="A column of metrics.csv; by default, the return.")
    plot.add_argument("--diagnostics", action="store_true", help="Draw every column, as one sheet.")

    parsers["export"].add_argument("file", metavar="FILE", help="Ends in .pt2 (torch.export) or .onnx.")
    parsers["check"].add_argument("env", metavar="ENV", help=_ENV_HELP)
    _add_settings(parsers["check"], Settings, {"env_kwargs", "wrappers", "frame_skip"})
    parsers["run"].add_argument(
        "words", metavar="SCRIPT", help="Or whatever else follows 'python', such as -m MODULE."
    )
    for name in parsers.keys() - {"run"}:
        parsers[name].add_argument("--traceback", action="store_true", help="Show where an error came from.")
    return root, parsers


def _add_training_arguments(parser: _Parser, command: str, algorithm: str | None, env: str) -> None:
    parser.add_argument(
        "algorithm", metavar="ALGO", help=f"One of {', '.join(ALGORITHMS)}; or py:module:Class."
    )
    parser.add_argument("env", metavar="ENV", help=_ENV_HELP)
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. Flags override it.")
    parser.add_argument("--out", metavar="DIR", help="The folder to make; by default, one in runs/.")
    if algorithm is None:
        parser.epilog = (
            f"'rollick {command} ALGO ENV --help' adds that algorithm's settings, with the values that apply."
        )
        _add_settings(parser, Settings, declared_settings(Settings).keys() - {"algorithm", "env"})
    else:
        parser.prog += f" {algorithm}"
        parser.epilog = (
            f"These defaults include the presets for {env}."
            if env
            else "These defaults are for an env with no preset. Name the env before --help to see its own."
        )
        if env.startswith("py:"):
            parser.epilog += (
                " If it is made from a Gymnasium id, that id's preset applies: name it to see those."
            )
        declared = settings_class(algorithm)
        defaults = defaults_of(declared) | preset_values(algorithm, env)
        _add_settings(parser, declared, declared_settings(declared).keys() - {"algorithm", "env"}, defaults)


def _add_experiment_options(parsers: Mapping[str, _Parser]) -> None:
    seeds = "Train each of these, as in 0-4 or 1,2,3, in DIR/seed0 and so on. Given again, it finishes what is left."
    parsers["train"].add_argument("--seeds", nargs="+", metavar="SEEDS", help=seeds)

    sweep = parsers["sweep"]
    sweep.add_argument(
        "--trials",
        metavar="N",
        required=True,
        help="How many combinations of settings to try, with one run each.",
    )
    sweep.add_argument(
        "--space", metavar="FILE", help="A TOML file of what to search; by default, the algorithm's."
    )
    sweep.add_argument(
        "--finalists", metavar="N", default="3", help="The best trials to run again; by default 3."
    )
    sweep.add_argument(
        "--final-seeds", metavar="N", default="5", help="On how many fresh seeds; by default 5."
    )

    for name in ("train", "resume", "sweep"):
        jobs = "With several runs, how many go at once; by default one, or as many as a cluster has CPUs."
        parsers[name].add_argument("--jobs", metavar="N", help=jobs)
        cluster = "Make each of several runs a task on this Ray cluster: HEAD:6379, auto or local."
        parsers[name].add_argument("--cluster", metavar="ADDRESS", help=cluster)

    compare = parsers["compare"]
    compare.add_argument(
        "runs", metavar="DIR", nargs="+", help="Groups of seeds, or runs to group by their settings."
    )
    compare.add_argument(
        "--target", metavar="RETURN", help="Also give the frames and the seconds to this return."
    )
    compare.add_argument("--out", metavar="FILE", help="Also write it to a .md or .csv file.")


def _add_settings(
    parser: _Parser,
    declared: type[Settings],
    names: Collection[str],
    defaults: Mapping[str, Any] | None = None,
) -> None:
    for name, (kind, rule) in declared_settings(declared).items():
        if name not in names:
            continue
        flag = name.replace("_", "-")
        notes = [allowed_values(rule), f"default {in_words(defaults[name])}" if defaults else ""]
        described = f"{rule.help} ({'; '.join(filter(None, notes))})".removesuffix(" ()").replace("%", "%%")
        options: dict[str, Any] = {"dest": _SETTING + name, "help": described}
        if kind is bool:
            parser.add_argument(f"--{flag}", nargs="?", const="true", metavar="BOOL", **options)
            is_on = (defaults or defaults_of(declared))[name]
            off = f"The same as --{flag} false." if is_on else argparse.SUPPRESS
            parser.add_argument(
                f"--no-{flag}", action="store_const", const="false", **options | {"help": off}
            )
        elif kind in _ONE_VALUE:
            parser.add_argument(f"--{flag}", metavar=_ONE_VALUE[kind], **options)
        elif kind == tuple[int, ...]:
            parser.add_argument(f"--{flag}", nargs="*", metavar="N", **options)
        else:
            parser.add_argument(f"--{flag}", nargs="*", action="extend", metavar="ITEM", **options)
