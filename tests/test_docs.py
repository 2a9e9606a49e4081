"""Every ``python`` block of the README and the manual runs, in order within its page. ``py`` blocks do not."""

import re
import shlex
from pathlib import Path

import pytest

from rollick.cli.arguments import parse
from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.settings.fields import declared_settings

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        lines_before = block.string[: block.start(1)].count("\n")
        exec(compile("\n" * lines_before + block[1], str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_the_commands_parse():
    scripts = [
        text for page in PAGES for text in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S)
    ]
    # Parsing would import a user's own algorithm, and --help would exit.
    lines = re.findall(r"^rollick (?!train py:)(?!.*--help)(.*)", "".join(scripts).replace("\\\n", " "), re.M)
    commands = {parse(shlex.split(line, comments=True)).command for line in lines}
    assert commands >= {"train", "resume", "eval", "plot", "export", "check", "sweep"}


def test_the_settings_named_for_users_of_stable_baselines3_exist():
    page = (ROOT / "docs" / "from-sb3.md").read_text().partition("## Settings")[2]
    cells = [line.split("|")[2] for line in page.splitlines() if line.startswith("|")]
    known = {name for algorithm in ALGORITHMS for name in declared_settings(settings_class(algorithm))}
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) - known == {"train_freq", "n_envs", "eval_freq"}
