import itertools
import json
import os
import time

import psutil
import pytest

from benchmarks import compare, contender, pages, report, runner
from benchmarks.harness import GeometricMean, Measure, Miss, Row, Skip
from benchmarks.remote import Remote, RemoteError
from benchmarks.rows import load_areas, training


class InProcess:
    def __init__(self, *_):
        pass

    def call(self, function, *args, timeout=None):
        try:
            return function(*args)
        except Exception as error:
            raise RemoteError(f"{type(error).__module__}.{type(error).__name__}: {error}") from error


@pytest.fixture
def run(monkeypatch):
    def run(row):
        monkeypatch.setattr(contender, "_row", lambda area, name: row)
        monkeypatch.setattr(runner, "Remote", InProcess)
        return row, runner.Runner("area").run(row)

    return run


def costing(costs, targets, name="row", **options):
    """Return a row whose contenders give these costs, over and over."""
    contenders = {who: itertools.cycle(values).__next__ for who, values in costs.items()}
    return Measure(name, contenders, targets, unit="s", **options)


def test_a_wrong_result_fails_its_contender_alone_and_all_are_cleaned_up(run):
    cleaned = []

    def answering(value):
        yield lambda: value
        cleaned.append(value)

    contenders = {"rollick": lambda: answering(1), "peer": lambda: answering(2)}
    row, record = run(Row("row", contenders, check=lambda result: result == 1, seconds=0.001))
    assert record["contenders"]["rollick"]["median"] > 0
    assert "median" not in record["contenders"]["peer"]
    assert report.verdict(row, record) == "failed"
    assert sorted(cleaned) == [1, 2]


def test_a_target_is_held_against_the_fastest_form_of_a_peer(run):
    costs = {"rollick": [1], "peer:loop": [20], "peer:vec": [4]}
    assert report.verdict(*run(costing(costs, {"peer": 4}))) == "met"
    assert report.verdict(*run(costing(costs, {"peer": 5}))) == "missed"
    assert report.verdict(*run(costing(costs, {}, at_most=0.5))) == "missed"


def test_ratios_are_taken_turn_by_turn_so_that_drift_cancels(run):
    drifting = {"rollick": [1, 2, 3], "peer": [4, 8, 12]}
    assert report.verdict(*run(costing(drifting, {"peer": 3.9}, repeats=3))) == "met"
    unsteady = {"rollick": [1], "peer": [3, 5, 4.5]}
    assert report.verdict(*run(costing(unsteady, {"peer": 3.9}, repeats=3))) == "undecided"


@pytest.mark.parametrize(("kind", "word"), [(Skip, "skipped"), (Miss, "missed")])
def test_a_skip_or_a_miss_gives_its_reason(run, kind, word):
    def give_up():
        raise kind("the reason")

    entry = run(Measure("row", {"rollick": give_up}, unit="s"))
    assert report.cells(*entry)[1] == f"{word}: the reason"
    assert report.verdict(*entry) == word


def test_a_partial_run_changes_only_its_rows_and_its_part_of_the_page(run, monkeypatch, tmp_path):
    monkeypatch.setattr(pages, "RESULTS", tmp_path / "speed.json")
    rows = [costing({"rollick": [1], "peer": costs}, {}, f"row[{costs[0]}]") for costs in ([2], [1, 8], [3])]
    areas = {"area": [*rows, GeometricMean("mean", ["row[*]"], "peer", 3)]}
    for row in (rows[1], rows[0], rows[1]):
        pages.save(row.name, run(row)[1], areas)
    page = tmp_path / "page.md"
    page.write_text("Before\n\n<!-- results: start -->\nstale\n<!-- results: end -->\n\nAfter\n")
    report.write_between_markers(page, pages.full_tables(areas, json.loads(pages.RESULTS.read_text())))
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("\n\nAfter\n") and "stale" not in text
    assert "| `mean` | 4 × (against peer, over 2 rows) |" in text
    assert "4 rows: 1 met, 2 reported, 1 not yet measured." in text


def test_the_summary_page_leaves_no_row_out():
    names = [row.name for rows in load_areas().values() for row in rows]
    runs = [name.replace("_frame", "_run") for name in pages.LOOPS]
    patterns = [
        *pages.LOOPS,
        *runs,
        *pages.COMMANDS,
        *pages.LANDINGS,
        *itertools.chain(*pages.FAMILIES.values()),
    ]
    assert [name for name in names if not report.matches(name, patterns)] == []
    assert [
        pattern for pattern in patterns if not any(report.matches(name, [pattern]) for name in names)
    ] == []


def test_a_trainer_does_one_stretch_for_each_call_and_is_then_ended():
    seen = []

    def train(report):
        try:
            for frames in itertools.count(0, 4):
                seen.append(frames)
                report(frames)
        finally:
            seen.append("ended")

    stretches = training.in_stretches(train, warm_up=100, stretch=8)
    advance = next(stretches)
    assert (advance(), advance(), seen[-1]) == (8, 8, 132)
    assert next(stretches, None) is None and seen[-1] == "ended"
    with pytest.raises(ZeroDivisionError):
        next(training.in_stretches(lambda report: 1 / 0, 0, 8))


class Side:
    """A process in which a call costs this much, or fails."""

    def __init__(self, cost):
        self.cost = cost

    def call(self, function, *args, timeout=None):
        if self.cost is None and function is contender.prepare:
            raise RemoteError("AttributeError: no such name")
        return self.cost


def test_the_comparison_counts_changes_and_lists_what_the_base_cannot_run():
    costs = {
        "same": (1, 1.01),
        "faster": (1, 0.5),
        "slower": (1, 1.25),
        "new": (None, 1),
        "broken": (1, None),
    }
    comparisons = [compare.Comparison("area", Row(name, {}, check=bool, per_call=1000)) for name in costs]
    for comparison in comparisons:
        while comparison.verdict == "noisy":
            comparison.take_pair(*map(Side, costs[comparison.row.name]))
    text = compare.markdown("main", comparisons, "a machine.")
    assert "5 rows. **Improved: 1. Worsened: 1.** The rest: 1 failed, 1 new, 1 unchanged." in text
    assert "| `slower` | 1.25 ms | 1.25 ms/call | 800 | 1,000 | **-20.0%** | worsened |" in text
    assert "| `new` | 1 ms | 1 ms/call | 1,000 |  |  | new |" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["HEAD", "--quick", "simple", "simpel"], "No row or area fits 'simpel'"),
        (["HEAD", "simple", "ppo_cartpole_run"], "only rows of the suite 'long'"),
        (["no-such-commit", "simple"], "no commit 'no-such-commit'"),
    ],
)
def test_the_comparison_refuses_what_it_cannot_find(arguments, words, monkeypatch):
    monkeypatch.setattr("sys.argv", ["compare", *arguments])
    with pytest.raises(SystemExit, match=words):
        compare.main()


def test_a_remote_can_be_pinned_frozen_and_given_another_source(tmp_path):
    (tmp_path / "rollick.py").write_text("__version__ = 'older'")
    remote = Remote(pinned=True, source=tmp_path)
    assert len(remote.call(os.sched_getaffinity, 0)) == 1
    remote.freeze()
    os.waitid(os.P_PID, remote.process.pid, os.WSTOPPED)
    assert psutil.Process(remote.process.pid).status() == "stopped"
    assert remote.call(eval, "__import__('rollick').__version__") == "older"
    remote.freeze()
    assert remote.close() == 0


def test_a_remote_recovers_from_a_hang_and_from_a_crash():
    remote = Remote()
    with pytest.raises(RemoteError, match="No answer"):
        remote.call(time.sleep, 60, timeout=0.1)
    with pytest.raises(RemoteError, match="died"):
        remote.call(os._exit, 3)
    assert remote.call(abs, -2) == 2
    assert remote.close() == 0
