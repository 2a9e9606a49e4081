import json
import math
import shutil
import statistics
from pathlib import Path

import pytest

import rollick
from rollick.cli import main
from rollick.training import Run, Status, compare, sweep
from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.experiments.spaces import Choices, search_space
from rollick.training.experiments.study import Study
from rollick.training.results.evaluation import Evaluation
from rollick.training.runs.config import changed_settings, make_settings
from tests.training.experiments.tasks import ENV, TINY, Here, in_this_process
from tests.training.short_runs import every_file, results

pytestmark = pytest.mark.filterwarnings("ignore:With fewer than 5")

FIXTURES = Path(__file__).parents[2] / "fixtures" / "experiments-v1"
SPACE = {"learning_rate": {"low": 1e-5, "high": 0.3, "log": True}}
POOR = TINY | {"learning_rate": 1e-6, "total_frames": 96, "epochs": 4, "eval_episodes": 2, "eval_every": 32}
SEARCH = POOR | {"space": SPACE, "finalists": 2, "final_seeds": 2, "jobs": 2}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with in_this_process(), pytest.warns(UserWarning, match="fewer than 5 final seeds"):
        return sweep("ppo", ENV, 10, out=tmp_path_factory.mktemp("sweep"), **SEARCH)


def test_from_a_poor_learning_rate_it_finds_a_config_that_learns(found, tmp_path):
    assert found.trials[0].values == {"learning_rate": 1e-6}
    run = rollick.train("ppo", ENV, config=found.path / "best.toml", out=tmp_path, eval_episodes=10)
    assert run.settings.learning_rate == found.best.trial.values["learning_rate"]
    assert run.summary["eval_return_mean"] > 0.85
    assert (found.path / "trials.png").read_bytes().startswith(b"\x89PNG")


def test_the_score_that_it_reports_is_from_fresh_seeds(found):
    searched = {Run(path).settings.seed for path in (found.path / "trials").iterdir()}
    assert len(searched) == 10 and not searched & set(found.best.returns)
    with pytest.warns(UserWarning, match="Too few seeds"):
        again = compare(found.path)
    for finalist in found.finalists:
        assert again[f"trial{finalist.trial.number}"].returns == finalist.returns
        assert finalist.mean.value == pytest.approx(statistics.fmean(finalist.returns.values()))
    assert found.best.mean.value >= found.finalists[1].mean.value
    assert f"with a mean return of {found.best.mean.value:.3}" in str(found)


def test_trials_that_fall_behind_are_pruned_and_none_keeps_a_checkpoint(found):
    pruned = [trial for trial in found.trials if trial.state == "pruned"]
    assert pruned and all(trial.evaluations[-1][0] < 96 and trial.seen >= 4 for trial in pruned)
    assert not list(found.path.glob("trials/*/checkpoints/*"))


@in_this_process()
def test_neither_a_kill_nor_the_order_in_which_runs_end_changes_it(found, tmp_path, monkeypatch):
    monkeypatch.setattr(Here, "turn", -1)
    monkeypatch.setattr(Here, "allowed", 3)
    with pytest.raises(SystemExit):
        sweep("ppo", ENV, 10, out=tmp_path, **SEARCH)
    first = every_file(tmp_path / "trials" / "trial0")
    monkeypatch.setattr(Here, "allowed", math.inf)
    again = sweep("ppo", ENV, 10, out=tmp_path, **SEARCH)
    assert (again.trials, again.finalists) == (found.trials, found.finalists)
    assert every_file(tmp_path / "trials" / "trial0") == first
    assert (tmp_path / "best.toml").read_text() == (found.path / "best.toml").read_text()


def test_the_command_runs_trials_that_equal_their_own_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text("N-Steps = { choices = [99] }\n[gamma]\nlow = 0.5\nhigh = 0.6\n")
    line = "sweep dqn CartPole-v1 --trials 2 --space space.toml --final-seeds 1 --out s --total-frames 64 --n-steps 1"
    line += " --steps-per-batch 16 --warmup-frames 16 --hidden-sizes 4 --eval-episodes 2 --no-capture"
    assert main(line.split()) == 0
    out, err = capsys.readouterr()
    assert "Trials: 1 complete, 1 failed" in out and "trial1: failed. ValueError: n_steps is 99" in err
    alone = rollick.train("dqn", "CartPole-v1", config="s/trials/trial0/config.toml")
    assert results(alone.path) == results(Path("s/trials/trial0"))


def test_optuna_moves_towards_what_scores_well_and_away_from_what_fails(tmp_path):
    start = make_settings("ppo", "any", {"hidden_sizes": [8]})
    space = search_space(
        SPACE | {"hidden_sizes": {"choices": [[8], [8, 8]]}, "epochs": {"low": 1, "high": 9}}, start
    )
    study = Study(tmp_path / "study.json", space, start)
    for number in range(30):
        trial = study.add_trial(seen=number)
        trial.state = "complete" if trial.values["hidden_sizes"] == [8, 8] else "failed"
        trial.evaluations = [(1, -abs(math.log10(trial.values["learning_rate"]) + 2))]
    late = study.trials[20:]
    assert sum(trial.state == "failed" for trial in late) <= 3
    assert statistics.median(trial.score for trial in late) > -0.5


def test_the_pruner_goes_by_the_median_of_the_trials_seen(tmp_path):
    start = make_settings("ppo", "any", {"total_frames": 50, "eval_every": 10})
    study = Study(tmp_path / "study.json", search_space(SPACE, start), start)
    for mean in (1, 2, 4, 9, 1000):
        study.add_trial(seen=0).evaluations = [(frames, mean) for frames in (12, 24, 36)]

    def stops(*means):
        pruner, stopped = study.pruner(study.add_trial(seen=4), start), []
        control = type("Control", (), {"stop": lambda _: stopped.append(True)})()
        for step, mean in enumerate(means, start=1):
            pruner.on_evaluation(
                Status(tmp_path, 10 * step, 50, 0, None, Evaluation((mean,), (1,), None, 0), control)
            )
        return bool(stopped)

    assert [stops(0), stops(0, 2.9), stops(0, 3), stops(3, 0, 0)] == [False, True, False, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "learning_rat = { low = 1e-4, high = 1e-2 }",
            "no setting 'learning_rat'. Did you mean 'learning_rate'?",
        ),
        ("gamma = { low = 0.9, high = 0.9 }", "gamma has an empty range"),
        ("gamma = { low = 0.99, high = 0.9 }", "gamma has an empty range"),
        ("gamma = { choices = [] }", "needs a list of 1 to"),
        ("gamma = { low = 0.9, high = 2 }", "gamma's high must be between 0 and 1"),
        ("gamma = { low = 0, high = 1, log = true }", "low must be above 0"),
        ("gamma = [0.9, 0.99]", "neither a range nor choices"),
        ("gamma = { min = 0.9, max = 0.99 }", "unknown key 'min'"),
        ("gamma = { low = 0.9 }", "either low and high"),
        ("epochs = { low = 1.5, high = 3 }", "a whole number"),
        ("activation = { choices = ['rleu'] }", "Did you mean 'relu'?"),
        ("hidden_sizes = { low = 8, high = 64 }", "Give it choices"),
        ("seed = { low = 0, high = 9 }", "seed cannot be searched"),
        ("threads = { choices = [1, 2] }", "does not decide what is learned"),
        ("", "no setting to search"),
    ],
)
def test_a_bad_space_is_refused_before_any_trial(text, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("space.toml").write_text(text)
    assert main(["sweep", "ppo", "CartPole-v1", "--trials", "2", "--space", "space.toml"]) == 1
    assert message in capsys.readouterr().err.partition("error: In space.toml: ")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["space.toml"]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_algorithm_has_a_default_space_whose_ends_it_takes(algorithm):
    start = make_settings(
        algorithm, "any", {"dataset": "any"} if hasattr(settings_class(algorithm), "dataset") else {}
    )
    space = search_space(None, start)
    assert "learning_rate" in space
    for name, dimension in space.items():
        for value in dimension.choices if isinstance(dimension, Choices) else (dimension.low, dimension.high):
            assert getattr(changed_settings(start, {name: value}), name) == value


def test_a_folder_continues_only_its_own_sweep(found, tmp_path):
    path = shutil.copytree(found.path, tmp_path / "copy")
    with pytest.raises(FileExistsError, match="another space"):
        sweep("ppo", ENV, 10, out=path, **SEARCH | {"space": {"gamma": {"low": 0.5, "high": 0.9}}})
    with pytest.raises(FileExistsError, match="seed = 0, not 1"):
        sweep("ppo", ENV, 10, out=path, seed=1, **SEARCH)
    study = json.loads((path / "study.json").read_text())
    study["trials"][3]["values"]["encoder"] = "py:planted:make"
    (path / "study.json").write_text(json.dumps(study))
    with pytest.raises(ValueError, match=r"study\.json is damaged.*trial 3"):
        sweep("ppo", ENV, 10, out=path, **SEARCH)


@in_this_process()
def test_a_saved_sweep_opens_and_goes_on(tmp_path):
    path = shutil.copytree(FIXTURES / "sweep", tmp_path / "sweep")
    saved = json.loads((path / "study.json").read_text())
    options = {"config": path / "settings.toml", "space": saved["space"], "finalists": 1, "final_seeds": 1}
    trials = sweep("ppo", "CartPole-v1", 3, out=path, **options).trials
    assert [trial.values for trial in trials[:2]] == [trial["values"] for trial in saved["trials"]]
    assert [trial.score for trial in trials[:2]] == [trial["evaluations"][-1][1] for trial in saved["trials"]]
    assert [trial.state for trial in trials] == ["complete"] * 3
