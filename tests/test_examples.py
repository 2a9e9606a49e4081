from functools import partial

import pytest

import rollick
from benchmarks import own_code
from tests.example_runs import FOLDER, GOALS, run_example


def test_the_example_of_auto_reset_counts_down_and_starts_again():
    assert run_example(rollick, "auto_reset", 7).nan_to_num(0).tolist()[:4] == [
        [3, 2],
        [2, 1],
        [1, 0],
        [3, 2],
    ]


@pytest.mark.parametrize("name", sorted({path.stem for path in FOLDER.glob("*.py")} - {"auto_reset"}))
def test_an_example_reaches_its_score(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    # An update that could not be recorded would still run, and only slowly.
    monkeypatch.setattr(rollick, "capture", partial(rollick.capture, strict=True))
    size, score = GOALS[name]
    assert run_example(rollick, name, size) > score


@pytest.mark.parametrize("name", sorted(path.stem for path in own_code.FOLDER.glob("*.py")))
def test_the_commands_of_an_example_run(name, tmp_path, capsys):
    run = own_code.run_commands(name, tmp_path, ["--total-frames", "2048", "--eval-episodes", "2"])
    assert "arning" not in capsys.readouterr().err.replace("learning", "")  # such as that it runs uncaptured
    assert (
        run.finished and len([path for path in tmp_path.iterdir() if path.suffix in (".pt2", ".onnx")]) == 1
    )
    if name == "warehouse":
        assert run.summary["eval_info_cost"] > 0 and 0 <= run.metrics[-1]["success_rate"] <= 1
