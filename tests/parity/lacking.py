"""What TorchRL has and rollick lacks, as the page docs/lacking.md. ``python -m tests.parity.lacking`` writes it."""

import ast
import functools
import importlib
import inspect
import textwrap
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.remote import TORCHRL_DIRECTORY, Library, Remote

PAGE = Path(__file__).parents[2] / "docs" / "lacking.md"
PACKAGES = [
    "collectors",
    "data",
    "data.datasets",
    "envs",
    "modules",
    "objectives",
    "objectives.value",
    "record",
]
PACKAGES += ["envs.transforms", "objectives.value.functional", "record.loggers"]
HEAD = """# What TorchRL has and rollick lacks

This is the whole list for the building blocks of TorchRL 0.15.
The [porting page](porting.md#what-rollick-lacks) says what to use instead.
A test compares the list with both libraries, and `python -m tests.parity.lacking` writes it again.
"""
INHERITED = "What a class inherits in TorchRL is listed under its base class. `name=` is a keyword.\n"


def keywords(functions):
    """Return the parameters of a function, and of those after it for as long as ``**kwargs`` passes them on."""
    names = set()
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        names |= {
            each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }
        names |= set(getattr(function, "older_keywords", ()))
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            break
    return {name for name in names if name not in ("self", "cls") and name[0] != "_"}


def members(kind, library):
    """Return ``keyword=``, ``name`` and ``method(keyword=)`` for all that a class offers beyond torch's ``Module``."""
    own = [base for base in kind.__mro__ if base.__module__.startswith((library, "tensordict"))]

    def chain(name):
        # Not getattr, which would run class properties. One of TorchRL's asks a server for its datasets.
        found = [vars(base)[name] for base in own if name in vars(base)]
        found = [each.__func__ if isinstance(each, (classmethod, staticmethod)) else each for each in found]
        return filter(inspect.isfunction, found)

    found = {f"{keyword}=" for keyword in keywords(chain("__init__"))}
    for name in dir(kind):
        if name[0] != "_" and not name.isupper() and not hasattr(torch.nn.Module, name):
            found |= {name, *(f"{name}({keyword}=)" for keyword in keywords(chain(name)))}
    if library == "rollick":  # a property there may be a plain attribute here
        for base in own:
            if base.__module__.startswith(library):
                found |= attributes_set_in(base)
    return found


@functools.cache
def attributes_set_in(kind):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stored = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    return stored | set(inspect.get_annotations(kind))


def public_names(lib):
    """Return the classes and functions that each package exports."""
    found = {}
    for package in PACKAGES:
        module = importlib.import_module(f"{lib.__name__}.{package}")
        names = getattr(module, "__all__", ())
        found[package] = [name for name in names if callable(getattr(module, name, None))]
    return found


def offered(lib, names):
    """Return the `members` or keywords of each of these that the library has."""
    found = {}
    for package, name in names:
        value = getattr(importlib.import_module(f"{lib.__name__}.{package}"), name, None)
        if inspect.isclass(value):
            found[name] = members(value, lib.__name__)
        elif callable(value):
            found[name] = {f"{keyword}=" for keyword in keywords([value])}
    return found


def ancestors(lib, names):
    """Return the names of each class's bases."""
    found = {
        name: getattr(importlib.import_module(f"{lib.__name__}.{package}"), name) for package, name in names
    }
    return {
        name: [base.__name__ for base in getattr(value, "__mro__", ())[1:]] for name, value in found.items()
    }


def page(ask_torchrl):
    """Return the page's text. ``ask_torchrl(program, *args)`` runs a program on TorchRL."""
    homes = {}
    for package, names in ask_torchrl(public_names).items():
        for name in names:
            homes[name] = package  # the deepest, since those come later
    wanted = [(package, name) for name, package in homes.items()]
    # In TorchRL's process, so that both inherit from the same version of tensordict.
    ours = ask_torchrl(lambda _, names: offered(Library("rollick"), names), wanted)
    shared = [(package, name) for package, name in wanted if name in ours]
    theirs, bases = ask_torchrl(offered, shared), ask_torchrl(ancestors, shared)
    missing = {name: theirs[name] - ours[name] for name in ours}

    absent, owners, rows = defaultdict(list), defaultdict(list), defaultdict(list)
    for name in sorted(homes.keys() - ours.keys()):
        absent[homes[name]].append(name)
    for name in sorted(ours):
        for member in missing[name].difference(*(missing.get(base, ()) for base in bases[name])):
            if "(" not in member or member.partition("(")[0] in ours[name]:
                owners[member].append(name)
    for member in sorted(owners):
        rows[tuple(owners[member])].append(member)

    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    lines = [HEAD, "## Classes and functions\n", "| Package | Not here |", "| --- | --- |"]
    lines += [f"| `{package}` | {listed(absent[package])} |" for package in sorted(absent)]
    lines += [
        "\n## Keywords, methods and properties of shared names\n",
        INHERITED,
        "| Of | Not here |",
        "| --- | --- |",
    ]
    lines += [f"| {listed(names)} | {listed(rows[names])} |" for names in sorted(rows)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    from tests.parity import lacking  # under its own name, by which the other process imports it

    remote = Remote(source=TORCHRL_DIRECTORY)
    PAGE.write_text(lacking.page(lambda program, *args: remote.call(program, Library("torchrl"), *args)))
    remote.close()
