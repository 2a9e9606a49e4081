"""The API reference has a place for all that is public. `make docs` builds it, which takes too long for a test."""

import importlib
import re
from pathlib import Path

import griffe
import pytest

from docs.api import ExamplesAsCode, Reference, lineage, real_object
from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.runs.config import preset_values
from rollick.training.settings.fields import declared_settings
from tests.public_api import PACKAGES, is_ours

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def reference():
    extensions = griffe.load_extensions(ExamplesAsCode)
    return Reference(griffe.load("rollick", search_paths=[ROOT / "src"], extensions=extensions))


@pytest.fixture(scope="module")
def pages(reference):
    return reference.pages()


@pytest.fixture(scope="module")
def entries(pages):
    """The text of each object's entry, by where the source defines that."""
    found = [entry.split("\n", 1) for page in pages.values() for entry in page.split("\n::: ")[1:]]
    assert len(found) == len(dict(found)), "An object is shown twice."
    return dict(found)


def entry_of(name, entries):
    (text,) = [text for path, text in entries.items() if path.endswith(f".{name}")]
    return text


def shows(entry, member):
    return f"'{member}'" in entry or f"[`{member}`]" in entry


def test_each_public_name_has_a_place(pages, entries):
    text = "".join(pages.values())
    for module in map(importlib.import_module, PACKAGES.split()):
        for name in module.__all__:
            value = getattr(module, name)
            if is_ours(value) and callable(value):
                assert f"{value.__module__}.{value.__name__}" in entries
            assert re.search(rf"[`']{name}[`']", text), name


def test_each_type_of_ours_in_a_signature_has_a_place(reference, entries):
    annotations = []
    for path, entry in entries.items():
        shown = reference.find(path)
        inherited = shown.all_members
        members = [member for name, member in inherited.items() if shows(entry, name)]
        if "merge_init_into_class: True" in entry:
            members.append(inherited["__init__"])
        for function in (each for each in [shown, *members] if each.is_function):
            annotations += [function.returns, *(parameter.annotation for parameter in function.parameters)]
    parts = [part for each in annotations if isinstance(each, griffe.Expr) for part in each.iterate()]
    paths = {part.canonical_path for part in parts if isinstance(part, griffe.ExprName)}
    used = [each for each in map(reference.find, paths) if each is not None]
    types = {each.path for each in used if each.is_class or each.is_attribute}
    assert {"rollick._core.keys.Key", "rollick.training.results.evaluation.Evaluation"} <= types
    assert not {path for path in types - entries.keys() if reference.is_type(reference.find(path))}


def test_a_class_shows_what_it_inherits_from_us_and_nothing_internal(entries):
    assert shows(entry_of("Captured", entries), "for_each")
    assert shows(entry_of("GymEnv", entries), "rollout")
    assert shows(entry_of("SACLoss", entries), "make_value_estimator")
    assert shows(entry_of("Transform", entries), "_apply_transform")
    assert not shows(entry_of("SACLoss", entries), "register_buffer")
    assert not shows(entry_of("LazyTensorStorage", entries), "read_steps")


def test_each_class_has_the_bases_that_python_gives_it(reference, entries):
    for shown in (each for each in map(reference.find, entries) if each.is_class):
        bases = [base.__name__ for base in real_object(shown).__mro__ if is_ours(base)]
        assert [base.name for base in lineage(shown)] == bases


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_setting_is_shown_with_its_help(algorithm, entries):
    declared = settings_class(algorithm)
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*)", entry_of(declared.__name__, entries), re.M))
    assert all(rule.help in rows[name] for name, (_, rule) in declared_settings(declared).items())
    required = {"algorithm": algorithm, "env": "Any-v0"} | (
        {"dataset": "any-v0"} if "dataset" in rows else {}
    )
    applied = declared(**preset_values(algorithm, ""), **required)
    assert all(rows[name].startswith(f"{getattr(applied, name)} |") for name in ("num_envs", "learning_rate"))


def test_each_page_is_in_the_menu(pages):
    assert sorted(re.findall(r"reference/\S+\.md", (ROOT / "mkdocs.yml").read_text())) == sorted(pages)
