"""The Python state that a recording has frozen, as far as it can be found, and a quick test that it stands.

The search starts at the function. It takes modules whole, and of globals and other objects the names that
the code on the way there mentions. What it misses is left to the recordings that are made again as checks.
"""

import dis
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

from tensordict import TensorDict
from torch import Generator, Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rollick._core.compat.dispatch import dict_version, tables_of
from rollick._core.compat.tensordict import entries

Place = tuple[int, Any]
"""The id of a dict, a closure's cell or an object with slots, and a key."""

_PLAIN = (int, float, complex, str, bytes, type(None))
_LIBRARIES = ("torch", "tensordict", "numpy", "gymnasium", "logging", "threading")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")  # a constant may be a dict's key
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", *_CONSTANTS)
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", *_CONSTANTS)
_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
_MOST_ENTRIES = 256
_DEEPEST = 4
_MISSING = object()


class _Cell:
    """A variable of a closure, read like a dict."""

    def __init__(self, cell: types.CellType) -> None:
        self.cell = cell

    def get(self, _: Any, default: Any) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return default


class _Slots:
    """An object's slots, read like a dict."""

    def __init__(self, owner: object) -> None:
        self.get = functools.partial(getattr, owner)


class Search:
    """Finds the dicts, variables, optimisers, schedulers and generators that ``roots`` can reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.whole: dict[int, dict[Any, Any]] = {}
        self.single: dict[Place, Any] = {}
        self.optimizers: list[Optimizer] = []
        self.schedulers: list[LRScheduler] = []
        self.generators: list[Generator] = []
        self.has_lazy_modules = False
        self._seen: dict[tuple[int, Any], Any] = {}
        function, *arguments = roots
        self._visit(function, frozenset(["__call__"]), 0)
        names = frozenset(name for value in self._seen.values() for name in _names_in(value))
        for argument in arguments:
            self._visit(argument, names | {"__call__"}, 0)

    def reads_of(self, name: Any) -> int:
        """Count the places in users' code, among all that was found, that load something of this name."""
        found = [x for value in self._seen.values() for x in (value, *vars(type(value)).values())]
        return _uses(found, _LOADS).count(name)

    def may_branch_on(self, name: Any, value: Any) -> bool:
        """Tell whether this is a plain value, and users' code that the function can run loads its name."""
        return isinstance(value, _PLAIN) and name in _uses(self._seen.values(), _LOADS)

    def may_store(self, name: Any) -> bool:
        """Tell whether users' code that the function can run assigns to this name."""
        return name in _uses(self._seen.values(), _STORES)

    def _visit(self, value: Any, names: frozenset[str] | None, depth: int) -> None:
        """``names`` are the attributes to follow, or None for all."""
        if isinstance(value, (*_PLAIN, Tensor, type)) or depth > _DEEPEST:
            return
        if isinstance(value, nn.Module):
            self._visit_methods(type(value), names or ())
        is_whole = isinstance(value, nn.Module | types.FunctionType | Optimizer | LRScheduler)
        key = id(value), None if is_whole else names
        if key in self._seen:
            return
        self._seen[key] = value
        if isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, Optimizer):
            self.optimizers.append(value)
        elif isinstance(value, LRScheduler):
            self.schedulers.append(value)
            self._visit(value.optimizer, None, depth)
        elif isinstance(value, Generator):
            self.generators.append(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, types.MethodType):
            self._visit(value.__func__, None, depth)
            self._visit(value.__self__, _names_in(value.__func__), depth)
        elif isinstance(value, functools.partial):
            self._visit(value.func, names, depth)
            self._visit_all([*value.args, *value.keywords.values()], _names_in(value.func), depth)
        elif isinstance(value, list | tuple):
            self._visit_all(value[:_MOST_ENTRIES], names, depth)
        elif isinstance(value, dict) or type(value) is TensorDict:
            table: Any = value if isinstance(value, dict) else entries(value)
            self._visit_keys(table, list(itertools.islice(table, _MOST_ENTRIES)), names, depth)
        elif not _is_library(
            value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
        ):
            self._visit_object(value, names, depth + 1)

    def _visit_all(self, values: Iterable[Any], names: frozenset[str] | None, depth: int) -> None:
        for value in values:
            self._visit(value, names, depth)

    def _visit_keys(self, table: Any, keys: Iterable[Any], names: frozenset[str] | None, depth: int) -> None:
        for key in keys:
            if key in table:
                self.single[id(table), key] = table
                self._visit(table[key], names, depth)

    def _visit_module(self, module: nn.Module) -> None:
        self.whole.update({id(table): table for table in tables_of(module)})
        self.has_lazy_modules |= isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
        self._visit_methods(type(module), ["forward"])
        self._visit(type(module).forward, None, 0)
        self._visit_all(module.children(), None, 0)
        for name, value in list(vars(module).items()):
            # A private attribute that is no module is a cache or a table of torch's.
            if isinstance(value, nn.Module) or not name.startswith("_"):
                self._visit(value, None, _DEEPEST - 1)

    def _visit_methods(self, kind: type, names: Iterable[str]) -> None:
        """Visit the methods of these names that users gave a module, and those that they call in turn."""
        for name in names:
            method = _class_attribute(kind, name)
            is_new = isinstance(method, types.FunctionType) and (id(method), None) not in self._seen
            if is_new and _is_users(inspect.unwrap(method)):
                self._visit(method, None, 0)
                self._visit_methods(kind, _names_in(method))

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        names = _names_in(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.single[id(cell), name] = variable = _Cell(cell)
            self._visit(variable.get(name, None), names, depth)
        self._visit_all(function.__defaults__ or (), names, depth)
        if _is_users(function):
            self._visit_keys(function.__globals__, _uses([function], _GLOBALS), names, depth)

    def _visit_object(self, value: Any, names: frozenset[str] | None, depth: int) -> None:
        table = getattr(value, "__dict__", None)
        if type(value).__module__.startswith("rollick._capture."):
            self._visit(table and table.get("function"), names, depth - 1)
            return
        is_users = not type(value).__module__.startswith("rollick.")
        if isinstance(table, dict):
            self._visit_keys(table, list(table) if names is None else names, names, depth)
        elif not is_users:
            return
        for name in getattr(type(value), "__slots__", ()) if names is None else names:
            member = _class_attribute(type(value), name)
            if isinstance(member, types.FunctionType):
                self._visit(member, None, depth)
                self._visit(value, _names_in(member), depth - 1)
            elif is_users and isinstance(member, types.MemberDescriptorType):
                self.single[id(value), name] = _Slots(value)
                self._visit(getattr(value, name, None), names, depth)
            elif is_users and isinstance(member, _PLAIN) and isinstance(table, dict):
                self.single[id(table), name] = table  # a default, which the object may yet override


class Watch:
    """The values that a search's places hold now."""

    def __init__(self, search: Search, ignored: set[Place]) -> None:
        self.ignored = ignored
        self._tables = list(search.whole.values())
        self._copies = [dict(table) for table in self._tables]
        self._versions = list(map(dict_version, self._tables))
        self._places = list(search.single)
        self._getters = [table.get for table in search.single.values()]
        self._keys = [key for _, key in self._places]
        self._values = self._read()

    def stands(self) -> bool:
        """Tell whether every place holds what it did."""
        versions = list(map(dict_version, self._tables))
        if versions == self._versions and all(map(operator.is_, self._read(), self._values)):
            return True
        if any(self.changes()):
            return False
        self._versions = versions
        return True

    def changes(self) -> Iterator[tuple[Place, Any]]:
        """Yield each place that holds something else, with what it held."""
        for place, old, new in zip(self._places, self._values, self._read(), strict=True):
            if not _same(old, new) and place not in self.ignored:
                yield place, old
        for table, copy, version in zip(self._tables, self._copies, self._versions, strict=True):
            if dict_version(table) != version:
                for key in [*copy, *(key for key in table if key not in copy)]:
                    old = copy.get(key, _MISSING)
                    if not _same(old, table.get(key, _MISSING)) and (id(table), key) not in self.ignored:
                        yield (id(table), key), old

    def _read(self) -> list[Any]:
        return list(map(operator.call, self._getters, self._keys, itertools.repeat(_MISSING)))


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and old == new)


def _class_attribute(kind: type, name: str) -> Any:
    """Return what a class or its bases define under this name: of a property, its getter."""
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)
    return found.fget if isinstance(found, property) else found


def _is_library(module: str) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_users(function: types.FunctionType) -> bool:
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return not _is_library(module) and not module.startswith("rollick.")


def _names_in(function: Any) -> frozenset[str]:
    """Return the globals and attributes that a function mentions, and any that it wraps."""
    if not isinstance(function, types.FunctionType):
        return frozenset()
    return _names_in_code(function.__code__) | _names_in(getattr(function, "__wrapped__", None))


@functools.lru_cache(maxsize=1024)
def _names_in_code(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for each in _codes_in(code) for name in each.co_names)


def _uses(values: Iterable[Any], opnames: Container[str]) -> list[Any]:
    """Return the name in each instruction of these kinds, in those of ``values`` that are users' functions."""
    codes = dict.fromkeys(x.__code__ for x in values if isinstance(x, types.FunctionType) and _is_users(x))
    return [name for code in codes for opname, name in _instructions(code) if opname in opnames]


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """Leave out the look-up of a method to call, so that ``optimizer.step()`` is no use of a number ``step``."""
    found = [x for each in _codes_in(code) for x in dis.get_instructions(each)]
    return [(x.opname, x.argval) for x in found if x.opname != "LOAD_ATTR" or "NULL|self" not in x.argrepr]


def _codes_in(code: types.CodeType) -> list[types.CodeType]:
    """Return ``code``, and that of the functions and comprehensions inside it."""
    return [
        code,
        *(x for each in code.co_consts if isinstance(each, types.CodeType) for x in _codes_in(each)),
    ]
