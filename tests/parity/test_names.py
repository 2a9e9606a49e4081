"""TorchRL's names against ours: each module path has them, and what we lack is on one list."""

import importlib
import re

import rollick
from rollick._core.compat.torchrl_names import PATHS
from tests.parity import lacking

PORTING = lacking.PAGE.with_name("porting.md")


def names_by_path(lib, names):
    """Return which of ``names`` each public module defines, or has at all if it is one of our paths."""
    import inspect
    import sys

    paths = {f"{package}.{path}" for package in PATHS for path in PATHS[package].split()}
    paths = {path for path in paths | PATHS.keys() if not path.startswith("trainers")}
    found = {path: names & vars(importlib.import_module(f"torchrl.{path}")).keys() for path in paths}
    for path, module in sys.modules.copy().items():
        if path.startswith("torchrl.") and "._" not in path and path[8:] not in paths:
            defined = {
                name
                for name in names & vars(module).keys()
                if (inspect.isclass(value := vars(module)[name]) or inspect.isfunction(value))
                and value.__module__ == path
            }
            found |= {path[8:]: defined} if defined and path.split(".")[1] in PATHS else {}
    return found


def test_each_public_name_is_under_each_path_that_has_it_in_torchrl(oracle):
    names = {name for package in lacking.public_names(rollick).values() for name in package}
    found = oracle(names_by_path, names)
    missing = [
        (path, name)
        for path in found
        for name in found[path]
        if not hasattr(importlib.import_module(f"rollick.{path}"), name)
    ]
    assert sum(map(len, found.values())) > 600 and not missing


def test_all_that_we_lack_is_listed(oracle):
    assert lacking.page(oracle) == lacking.PAGE.read_text(), "Run: python -m tests.parity.lacking"


def test_the_porting_page_agrees_with_the_list():
    listed = lacking.PAGE.read_text()
    absent = set(re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\|.*\|(.*)\|$", listed))))
    rows = re.findall(r"(?m)^\|.*\|(.*)\|(.*)\|$", PORTING.read_text().partition("## What rollick lacks")[2])
    not_here, instead = (set(re.findall(r"`([^`]+)`", "".join(column))) for column in zip(*rows, strict=True))
    assert len(not_here) > 30 and not_here <= absent
    ours = {name for package in lacking.public_names(rollick).values() for name in package}
    assert {name for name in instead if name[0].isupper()} <= ours
