"""An algorithm is one folder, which uses only what a user's own could."""

import ast
import importlib
from pathlib import Path

import pytest

import rollick
from rollick.training import algorithms
from rollick.training.algorithms import ALGORITHMS, presets_of
from rollick.training.runs.config import make_settings
from tests.training.short_runs import OFFLINE

PACKAGE = Path(rollick.__file__).parent
FOLDER = Path(algorithms.__file__).parent


def test_the_registry_lists_every_folder():
    assert {path.parent.name for path in FOLDER.glob("*/recipe.py")} == set(ALGORITHMS)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_folder_uses_only_public_names(algorithm):
    files = list((FOLDER / algorithm).glob("*.py"))
    assert {file.name for file in files} == {"__init__.py", "recipe.py", "settings.py"}
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        assert not isinstance(node, ast.Import)
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("rollick")):
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)
        if isinstance(node, ast.Attribute):
            assert node.attr.startswith("__") or not node.attr.startswith("_")


def test_nothing_outside_the_registry_knows_a_folder():
    inside = set(FOLDER.glob("*/*.py"))
    for file in set(PACKAGE.rglob("*.py")) - inside:
        assert not any(f"algorithms.{name}" in file.read_text() for name in ALGORITHMS), file


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_preset_is_valid_and_applies(algorithm):
    needed = {"dataset": "any-v0"} if algorithm in OFFLINE else {}
    assert presets_of(algorithm)
    for preset in presets_of(algorithm):
        for pattern in preset["envs"]:
            settings = make_settings(algorithm, pattern.replace("*", "1"), needed)
            for name in preset.keys() - {"envs"}:
                assert getattr(settings, name) in (
                    preset[name],
                    tuple(preset[name]) if name == "hidden_sizes" else None,
                )
