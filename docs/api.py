"""Writes the pages of the API reference, as Markdown with a block for mkdocstrings for each object.

What is public comes from ``tests/public_api.py``. The objects are griffe's, read from the source.
"""

import functools
import importlib
import inspect
import re

import griffe

from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.runs.config import preset_values
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import declared_settings, defaults_of
from rollick.training.settings.values import allowed_values, in_words
from tests.public_api import PACKAGES, is_internal, is_ours

# A name goes on the page of the deepest of these packages that offers it.
PAGES = """
    rollick rollick.training rollick.training.algorithms rollick.envs rollick.envs.native rollick.envs.transforms
    rollick.collectors rollick.modules rollick.modules.distributions rollick.data rollick.data.replay_buffers
    rollick.data.datasets rollick.objectives rollick.objectives.value rollick.record rollick._utils
""".split()  # noqa: SIM905
# Private by their names, but a subclass is meant to define them.
HOOKS = re.compile("_(reset|step|set_seed|call|inv_call|apply_transform|inv_apply_transform)")
TYPES = """# Other types

The public functions take or return these types, or a public class has its arguments from one. You need not import them,
and the modules that define them may change.
"""


class Reference:
    """Which objects the reference shows, and on which page."""

    def __init__(self, package):
        self.package = package
        self.names = {page: {} for page in PAGES}  # on each page, the value of each public dotted name
        for exporter in sorted(PACKAGES.split(), key=len):
            module = importlib.import_module(exporter)
            page = max((page for page in PAGES if f"{exporter}.".startswith(f"{page}.")), key=len)
            for name in module.__all__:
                # The source does not show the names that a package imports lazily, and a base class may be one.
                if name not in self.find(exporter).members and (path := path_of(getattr(module, name))):
                    self.find(exporter).set_member(name, griffe.Alias(name, path))
                if not any(known.endswith(f".{name}") for known in self.names[page]):
                    self.names[page][f"{exporter}.{name}"] = getattr(module, name)
        self.homes = {}  # for each public object's path in the source, the name under which it is shown
        for page in sorted(PAGES, key=lambda page: page.count(".")):
            for name, value in sorted(self.names[page].items(), key=is_own_name):
                if path := path_of(value):
                    self.homes[path] = name
        self.constructed, self.types = set(self.homes), set()
        waiting = list(self.homes)
        while waiting:
            for path in set(self._needed_by(self.find(waiting.pop()))) - self.types - self.homes.keys():
                self.types.add(path)
                waiting.append(path)

    def find(self, path):
        """Return the object at a path, or None if it is another library's."""
        try:
            found = self.package.modules_collection[path]
            return found.final_target if found.is_alias else found
        except (KeyError, griffe.AliasResolutionError):
            return None

    @staticmethod
    def is_type(found):
        """Tell a class or an alias from a module, a class's member or a type variable."""
        is_alias = found.is_attribute and "TypeVar" not in str(found.value)
        return (found.is_class or is_alias) and found.parent.is_module

    def pages(self):
        """Return the Markdown of each page, by its file's name."""
        types = [self.find(path) for path in sorted(self.types, key=lambda path: path.rpartition(".")[2])]
        pages = {page.removeprefix("rollick.").lstrip("_"): self._page(page) for page in PAGES}
        pages["types"] = "\n".join([TYPES, *(self._entry(each, each.name) for each in types)])
        return {f"reference/{name}.md": text for name, text in pages.items()}

    def _constructor(self, kind):
        real = real_object(kind)
        if kind.path not in self.constructed or is_internal(real, "__init__") or settings_of(real):
            return None
        return next((base.members["__init__"] for base in lineage(kind) if "__init__" in base.members), None)

    def _needed_by(self, shown):
        """Yield the path of each type of ours in an object's signatures."""
        parts = [shown, *(shown.overloads or [] if shown.is_function else [])]
        if shown.is_class:
            constructor = self._constructor(shown)
            described = shown.docstring.value if shown.docstring else ""
            parts = [*members_of(shown).values(), *filter(None, [constructor])]
            parts += [each for name, each in shown.attributes.items() if f"\n    {name}:" in described]
            if constructor and constructor.parent is not shown and "Args:" not in described:
                self.constructed.add(constructor.parent.path)
                yield constructor.parent.path
        for part in parts:
            if part.is_function:
                expressions = [part.returns, *(parameter.annotation for parameter in part.parameters)]
            elif part.is_attribute:
                expressions = [part.value if part is shown else part.annotation]
            else:
                continue
            for path in (path for expression in expressions for path in paths_in(expression)):
                if (found := self.find(path)) is not None and self.is_type(found):
                    yield found.path

    def _page(self, page):
        entries, elsewhere = [], []
        names = list(self.names[page].items())
        if page == "rollick.training":  # most users want `train`, and not the classes that extend it
            names.sort(key=lambda item: (isinstance(item[1], type), not item[0].endswith(".train")))
        for name, value in names:
            path, short = path_of(value), name.rpartition(".")[2]
            if path and self.homes[path] == name:
                entries.append(self._entry(self.find(path), name))
            elif path:
                is_renamed = short != value.__name__
                elsewhere.append(f"`{short}` (which is {link(path)})" if is_renamed else link(path))
            else:
                origin = getattr(value, "__module__", "").partition(".")[0]
                elsewhere.append(
                    f"`{short}` (from {origin})" if origin not in ("", "rollick") else f"`{short}`"
                )
        also = [f"This package also offers {', '.join(elsewhere)}.\n"] if elsewhere else []
        return "\n".join(
            [f"# `{page}`\n", f"{inspect.getdoc(importlib.import_module(page))}\n", *also, *entries]
        )

    def _entry(self, shown, heading):
        """A member that a base class shows already is a link to that. Others, inherited or not, are shown whole."""
        options = {"heading": heading, "toc_label": heading.rpartition(".")[2]}
        notes = []
        if shown.is_class:
            own, constructor = members_of(shown), self._constructor(shown)
            if (
                constructor
                and constructor.parent is not shown
                and constructor.parent.path in self.constructed
            ):
                notes.append(f"Its arguments are those of {link(constructor.parent.path)}.")
            for base in reversed(lineage(shown)[1:]):
                if base.path in self.homes or base.path in self.types:
                    same = [name for name, member in members_of(base).items() if own.get(name) is member]
                    if same:
                        links = ", ".join(link(f"{base.path}.{name}") for name in sorted(same))
                        notes.append(f"Inherited from {link(base.path)}: {links}.")
                    own = {name: member for name, member in own.items() if name not in same}
            for name, member in own.items():
                nearest = next(base.members[name] for base in lineage(shown) if name in base.members)
                nearest.docstring = member.docstring or property_docstring(shown, member)
            options |= {
                "members": list(own),
                "inherited_members": [name for name in own if name not in shown.members],
                "merge_init_into_class": constructor is not None,
            }
            notes.insert(0, settings_table(real_object(shown)))
        lines = [f"::: {shown.path}", "    options:", *(f"      {key}: {x!r}" for key, x in options.items())]
        return "\n\n".join(["\n".join(lines), *filter(None, notes)]) + "\n"


def is_own_name(item):
    return item[0].rpartition(".")[2] == getattr(item[1], "__name__", None)


def path_of(value):
    """Return where the source defines a class or a function of ours, or None for anything else."""
    is_defined = is_ours(value) and hasattr(value, "__qualname__")
    return f"{value.__module__}.{value.__qualname__}" if is_defined else None


def real_object(shown):
    return getattr(importlib.import_module(shown.module.path), shown.name)


@functools.cache
def lineage(kind):
    return [kind, *kind.mro()]


@functools.cache
def members_of(kind):
    """Return the members of a class that users may rely on, also the inherited ones that are ours."""
    real, found = real_object(kind), {}
    described = set(re.findall(r"^ {4}(\w+):", kind.docstring.value if kind.docstring else "", re.M))
    for name in dict.fromkeys(name for base in lineage(kind) for name in base.members):
        member = defining(kind, name)
        is_special = name.startswith("__") and member.docstring and not name.endswith("init__")
        is_public = not name.startswith("_") or is_special or (HOOKS.fullmatch(name) and member.docstring)
        is_plain_data = member.is_attribute and not member.docstring
        is_left_out = is_plain_data and (name in described or not hasattr(real, name))
        if is_public and not (is_left_out or is_internal(real, name) or name in settings_of(real)):
            found[name] = member
    return found


def defining(kind, name):
    """Return the nearest form of a member that has a docstring, since an override may leave its base's to stand."""
    forms = [base.members[name] for base in lineage(kind) if name in base.members]
    return next((form for form in forms if form.docstring), forms[-1])


def property_docstring(kind, member):
    """A property that a function makes has a docstring that the source does not show."""
    real = inspect.getattr_static(real_object(kind), member.name, None)
    text = real.__doc__ if isinstance(real, property) else None
    return griffe.Docstring(text, parent=member, parser="google") if text else None


def paths_in(expression):
    parts = expression.iterate(flat=True) if isinstance(expression, griffe.Expr) else ()
    return [part.canonical_path for part in parts if isinstance(part, griffe.ExprName)]


def link(path):
    return f"[`{path.rpartition('.')[2]}`][{path}]"


@functools.cache
def settings_of(kind):
    return declared_settings(kind) if issubclass(kind, Settings) else {}


def settings_table(kind):
    """Return a row for each setting, with those that the class adds or changes first."""
    if not (declared := settings_of(kind)):
        return ""
    defaults, rows = defaults_of(kind), ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for algorithm in ALGORITHMS:
        if settings_class(algorithm) is kind:
            defaults = defaults | preset_values(algorithm, "")  # the preset that applies to every env
    names = [name for base in kind.__mro__ for name in inspect.get_annotations(base) if name in declared]
    for name in dict.fromkeys(names):
        rule = declared[name][1]
        limits = f" It is {allowed_values(rule)}." if allowed_values(rule) else ""
        default = in_words(defaults[name]) if name in defaults else "required"
        rows.append(f"| `{name}` | {default} | {rule.help}{limits} |")
    return "\n".join(rows)


class ExamplesAsCode(griffe.Extension):
    """griffe takes a section for doctests only if its title is a plural."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub("^Example:$", "Examples:", obj.docstring.value, flags=re.M)
