from pathlib import Path

import numpy as np
import pytest

import rollick
from rollick.training import plot
from rollick.training.results.plots import band, curves_of
from rollick.training.results.statistics import estimate
from rollick.training.runs.config import make_settings
from rollick.training.runs.folder import write_config


def written_run(path, rows, env="CartPole-v1", column="episode_return", **settings):
    write_config(path, make_settings("ppo", env, settings))
    (path / "metrics.csv").write_text("".join(f"{a},{b}\n" for a, b in [("frames", column), *rows]))
    return path


def test_runs_that_differ_only_by_seed_are_one_curve(tmp_path):
    runs = [
        written_run(tmp_path / "a", [(10, 1), (20, ""), (30, 5)], seed=0),
        written_run(tmp_path / "b", [(10, 2), (20, 4)], seed=1, threads=2),
        written_run(tmp_path / "c", [(10, 7)], gamma=0.5),
    ]
    _, (seeds, other) = curves_of([*runs, runs[0]], None)
    assert (seeds.label, other.label) == ("PPO gamma=0.98", "PPO gamma=0.5")
    assert seeds.frames.tolist() == [10, 20, 30]
    np.testing.assert_array_equal(seeds.values, [[1, 3, 5], [2, 4, np.nan]])


def test_a_long_curve_is_averaged_in_bins(tmp_path):
    _, (curve,) = curves_of([written_run(tmp_path, [(frames, frames % 2) for frames in range(9901)])], None)
    np.testing.assert_allclose(curve.values, np.full((1, 100), 0.5), atol=0.01)


def test_names_stay_text(tmp_path):
    run = written_run(tmp_path, [(1, 1), (2, 2)], env=r"$\nosuch{$ <b>" + "\x1b")
    assert rb"$\nosuch{$ &lt;b&gt;\x1b" in plot(run, tmp_path / "curve.svg").read_bytes()


def test_the_return_is_the_default_and_a_missing_metric_is_named(tmp_path):
    run = written_run(tmp_path, [(1, 1)], column="eval_return")
    assert curves_of([run], None)[0] == "eval_return"
    with pytest.raises(ValueError, match="Did you mean 'eval_return'"):
        plot(run, tmp_path / "curve.png", "eval_retrun")
    with pytest.raises(ValueError, match=r"ends in one of \.png"):
        plot(run, tmp_path / "curve.txt")


def test_the_band_is_the_interval_over_the_runs_that_reach_each_point():
    values = np.array(
        [[1, 1, 7], [2, 5, np.nan], [3, np.nan, np.nan], [4, np.nan, np.nan], [9, np.nan, np.nan]]
    )
    low, high = band(values)
    assert (low[0], high[0]) == pytest.approx(estimate(values[:, 0])[1:], abs=0.7)
    np.testing.assert_array_equal([low[1:], high[1:]], [[1, np.nan], [5, np.nan]])


def test_the_legend_is_short_and_covers_no_curve(tmp_path):
    rates = [0.00031622776601683794, 0.0012345678901234567]
    runs = [
        written_run(tmp_path / f"{at}-{seed}", [(1, seed), (2, 2)], seed=seed, learning_rate=rate)
        for at, rate in enumerate(rates)
        for seed in range(5)
    ]
    figure = rollick.plot(runs)
    [legend], [panel] = figure.legends, figure.axes
    expected = ["PPO learning_rate=0.000316 (5 seeds)", "PPO learning_rate=0.00123 (5 seeds)"]
    assert [text.get_text() for text in legend.get_texts()] == expected
    assert figure._repr_png_().startswith(b"\x89PNG")  # what a notebook shows
    assert legend.get_window_extent().y1 < panel.get_tightbbox().y0


def test_a_sheet_has_a_panel_for_each_column_and_only_a_path_is_written_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = written_run(tmp_path / "run", [])
    names = "episode_return success_rate entropy kl_approx explained_variance mean_q loss_entropy"
    names += " grad_norm learning_rate mine"
    (run / "metrics.csv").write_text(
        f"frames,episodes,{','.join(sorted(names.split()))}\n" + ",".join("1" * 12) + "\n"
    )
    assert [panel.get_title() for panel in rollick.plot(run, diagnostics=True).axes] == names.split()
    assert list(tmp_path.iterdir()) == [run]
    assert plot(run) == Path("learning.png") and (tmp_path / "learning.png").exists()
