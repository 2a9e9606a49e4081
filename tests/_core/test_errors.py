import re
import sys
import tomllib
from pathlib import Path

import pytest

from rollick.envs import GymEnv
from rollick.record.video import check_video_file

ROOT = Path(__file__).parents[2]
SOURCES = {path: path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py")}


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("mujoco", "mujoco", lambda: GymEnv("Hopper-v5")),
        ("ale_py", "atari", lambda: GymEnv("ALE/Pong-v5")),
        ("imageio_ffmpeg", "video", lambda: check_video_file(Path("film.mp4"))),
    ],
)
def test_a_missing_extra_says_how_to_install_it(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError) as caught:
        use()
    assert f"pip install '.[{extra}]'" in str(caught.value)
    assert f"pip install 'rollick[{extra}] @ git+URL'" in str(caught.value)


def test_one_function_says_how_to_install_and_every_extra_that_it_is_given_exists():
    assert [path.name for path, text in SOURCES.items() if "pip install" in text] == ["errors.py"]
    named = set(re.findall(r'import_extra\([^,()]+, "([\w-]+)"\)', "".join(SOURCES.values())))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert named == declared.keys() - {"dev"}
