import csv
import html
import json
import math
import warnings

import markdown
import pytest

from rollick.training import compare
from rollick.training.experiments.comparison import frames_to_return
from rollick.training.results.statistics import estimate, interquartile_mean
from rollick.training.runs.config import make_settings
from rollick.training.runs.folder import write_config
from rollick.training.runs.groups import write_index

HIGH, LOW = [500, 480, 300, 470, 490], [100, 480, 200, 50, 310]


def written_run(path, seed, score, total_frames=1000, frames=None, **settings):
    """A run that takes 10 s, and whose evaluations rise evenly to ``score``."""
    write_config(
        path, make_settings("ppo", "CartPole-v1", {"seed": seed, "total_frames": total_frames, **settings})
    )
    rows = "".join(f"{250 * step},{score * step / 4}\n" for step in range(1, 5))
    (path / "metrics.csv").write_text("frames,eval_return\n" + rows)
    summary = {
        "seed": seed,
        "frames": frames or total_frames,
        "total_frames": total_frames,
        "train_seconds": 10,
    }
    (path / "summary.json").write_text(json.dumps(summary | {"eval_return_mean": score}))
    return path


def written_group(path, scores, **settings):
    write_index(path / "seeds.json", {"seeds": list(range(len(scores)))})
    for seed, score in enumerate(scores):
        written_run(path / f"seed{seed}", seed, score, **settings)
    return path


def test_it_gives_each_groups_statistics_in_every_form(tmp_path):
    folders = [written_group(tmp_path / "low", LOW), written_group(tmp_path / "high", HIGH, gamma=0.9)]
    with warnings.catch_warnings(action="error"):
        found = compare(folders, tmp_path / "table.csv", target=355)
    low, high = found
    assert (high.mean, high.iqm) == (estimate(HIGH), estimate(HIGH, interquartile_mean))
    assert (high.mean.value, high.iqm.value, high.description) == (448, 480, "PPO gamma=0.9")
    assert found.probability("high", "low") == 21.5 / 25
    assert (high.reached, high.frames_to_target, high.seconds_to_target) == (4, 750, 7.5)
    assert (low.reached, low.frames_to_target) == (1, None)
    lines = [" ".join(line.split()) for line in str(found).splitlines()]
    assert lines[3].startswith("high 5 1,000 448.0 (") and lines[3].endswith("4 of 5 750 7.50")
    assert lines[6].startswith("high low 0.86 0.0")
    row = list(csv.DictReader((tmp_path / "table.csv").open()))[1]
    assert (row["group"], float(row["iqm_low"]), row["beats low"], row["beats high"]) == (
        "high",
        high.iqm.low,
        "0.86",
        "",
    )


def test_folders_are_groups_and_loose_runs_go_by_their_settings(tmp_path):
    same = [written_group(tmp_path / version / "ppo", HIGH) for version in ("before", "after")]
    assert [group.name for group in compare(same)] == [str(path) for path in same]
    for seed, score in enumerate(HIGH + LOW):
        written_run(
            tmp_path / "loose" / str(seed), seed, score, learning_rate=[1 / 3e3, 0.00033334][seed // 5]
        )
    found = {group.name: group.mean.value for group in compare(tmp_path / "loose")}
    assert found == {"PPO learning_rate=0.00033333": 448, "PPO learning_rate=0.00033334": 228}


def test_folders_as_a_shell_names_them_lose_no_run(tmp_path):
    group = written_group(tmp_path / "group", HIGH)
    for named in (sorted(group.glob("seed*")), [group, group / "seed0"], [group / "seed0", group]):
        assert [len(each.returns) for each in compare(named)] == [5]
    written_group(tmp_path / "sweep" / "finalists" / "trial3", LOW)
    (tmp_path / "sweep" / "trials").mkdir()
    write_index(tmp_path / "sweep" / "study.json", {})
    assert [each.name for each in compare(tmp_path)] == ["group", "trial3"]


def test_it_warns_of_whatever_makes_it_unsound(tmp_path):
    short, long = (
        written_group(tmp_path / "short", LOW),
        written_group(tmp_path / "long", HIGH, total_frames=2000),
    )
    (short / "seed4" / "summary.json").unlink()
    written_run(long / "seed1", 1, 480, total_frames=2000, frames=500)
    copies = [written_run(tmp_path / name, 0, 7) for name in ("one", "again")]
    with pytest.warns(UserWarning) as caught:
        found = compare([short, long, *copies], tmp_path / "table.md")
    said = " ".join(str(each.message) for each in caught)
    for words in (
        "seed4. If they failed",
        "short has 4, PPO",
        "short has 1,000, long has 2,000",
        "1 of the runs of long",
        "no new evidence",
    ):
        assert words in said and words in html.unescape((tmp_path / "table.md").read_text())
    assert [len(group.returns) for group in found] == [4, 5, 1]


def test_one_lucky_episode_does_not_reach_the_target():
    returns = [(1, 500), (20, 10), (30, 400), (40, 420), (60, 100)]
    rows = [{"frames": 10 * ended, "episodes": ended, "episode_return": mean} for ended, mean in returns]
    assert frames_to_return(rows, 410, by_evaluation=False) == 400
    assert frames_to_return(rows, 411, by_evaluation=False) == math.inf


@pytest.mark.parametrize(
    "name", ["=1+1", "@SUM(A1)", 'a|b,"c";=d', "<b>x&amp;", "![a](b) *c* _d_ `e` $f$", "a\x1b[2J\nb"]
)
def test_names_stay_text(name, tmp_path):
    found = compare([written_group(tmp_path / name, HIGH), written_group(tmp_path / "other", LOW)])
    shown = name.replace("\x1b", r"\x1b").replace("\n", r"\n")
    assert f"\n{shown}  " in str(found)
    page = markdown.markdown(found.save(tmp_path / "table.md").read_text(), extensions=["tables"])
    cell = page.partition("<td>")[2].partition("</td>")[0]
    assert "<" not in cell and html.unescape(cell) == shown
    header, row, _ = csv.reader(found.save(tmp_path / "table.csv").open())
    assert (row[0], len(row)) == ("'" * (name[0] in "=@") + shown, len(header))


def test_bad_input_is_named(tmp_path):
    group = written_group(tmp_path / "group", HIGH)
    with pytest.raises(ValueError, match=r"ends in \.md or \.csv"):
        compare(group, "table.xlsx")
    with pytest.raises(ValueError, match="target must be a finite number"):
        compare(group, target="high")
    with pytest.raises(KeyError, match="Did you mean 'group'"):
        compare(group)["gruop"]
    (group / "seed0" / "summary.json").write_text('{"seed": 0}')
    with pytest.raises(ValueError, match=r"summary\.json is damaged: its frames"):
        compare(group)
