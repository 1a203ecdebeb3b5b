"""Finds what a function reads from outside: the variables, attributes and items that its code names.

It follows the names in the user's bytecode, through the functions and objects that they lead to. Libraries' code
is not read. A name may belong to a branch that never runs, so this finds more than is used, and never runs any code.
"""

from __future__ import annotations

import collections
import dis
import functools
import os
import random
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from sparsa.array import interop
from sparsa.array.base import ArrayBase
from sparsa.array.tensor import Tensor
from sparsa.tracing.consumers import ATTRIBUTE_LOADS, Consumer, consumer_of, instructions_of

MISSING = object()
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype, range)

_INSTALLED = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_LIBRARIES = sys.stdlib_module_names | {"sparsa", "numpy", "scipy", "torch", "keras"}
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_METADATA = frozenset({"shape", "ndim", "size", "dtype", "nnz", "format", "pattern", "coords", "with_values"})
_READING_BUILTINS = frozenset({"sum", "min", "max", "any", "all", "int", "float", "bool", "range", "set", "sorted"})
_RECORDERS = frozenset({"append", "add", "extend", "write"})  # calls that put something into a log
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where a PyTorch module keeps its attributes
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LISTINGS = {
    "vars",
    "__dict__",
    "asdict",
    "astuple",
    "parameters",
    "named_parameters",
    "buffers",
    "children",
    "modules",
}
# The special methods that a function is not taken to call on an object that exists already.
_UNCALLED = {"__init__", "__post_init__", "__new__", "__del__", "__repr__", "__str__", "__eq__", "__hash__"}
_UNCALLED |= {"__getstate__", "__setstate__", "__reduce__", "__setattr__"}


@dataclass
class Uses:
    """How some code uses each name. `reads` leaves out what cannot see an array's or a container's contents."""

    variables: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)  # strings count, since they may be keys
    loads: collections.Counter[str] = field(default_factory=collections.Counter)
    reads: collections.Counter[str] = field(default_factory=collections.Counter)
    places: set[tuple[str, CodeType, int]] = field(default_factory=set)  # of each read of a `name` or `.attribute`
    codes: set[CodeType] = field(default_factory=set)
    measured: set[str] = field(default_factory=set)  # by `len`
    numbers: set[Any] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    builds_names: bool = False

    def add(self, other: Uses) -> None:
        """Two functions that both read `self.weight` mostly mean two arrays, so their reads are not summed."""
        self.attributes |= other.attributes
        self.variables |= other.variables
        self.measured |= other.measured
        self.numbers |= other.numbers
        self.imports |= other.imports
        self.loads += other.loads
        self.places |= other.places
        self.codes |= other.codes
        self.reads |= other.reads
        self.builds_names |= other.builds_names


def _is_key(instructions: list[dis.Instruction]) -> bool:
    """Whether they begin with `["key"]` or `.get("key"`."""
    first, second = instructions[:2]
    if first.opname in ATTRIBUTE_LOADS:
        return first.argval == "get" and second.opname == "LOAD_CONST" and isinstance(second.argval, str)
    is_subscript = second.opname.endswith("_SUBSCR") or second.argrepr == "[]"
    return first.opname == "LOAD_CONST" and isinstance(first.argval, str) and is_subscript


@functools.lru_cache(maxsize=4096)
def _uses_in(code: CodeType) -> Uses:
    uses, is_measured = Uses(codes={code}), False
    instructions = list(instructions_of(code))
    instructions += instructions[-1:] * 3
    for place, instruction in enumerate(instructions[:-3]):
        kind, name, after = instruction.opname, instruction.argval, instructions[place + 1 : place + 4]
        if kind.startswith(_VARIABLE_LOADS):
            is_measured = instructions[place - 1].argval == "len"
            name = name[-1] if isinstance(name, tuple) else name  # newer Pythons load two locals at once
            uses.variables.add(name)
        elif kind in ATTRIBUTE_LOADS or (kind == "LOAD_CONST" and isinstance(name, str)):
            uses.attributes.add(name)
            after = after[1:] if _is_key(instructions[place:]) and kind == "LOAD_CONST" else after
        else:
            constants = name if isinstance(name, tuple) else (name,)
            if kind in ("LOAD_CONST", "LOAD_SMALL_INT"):
                uses.numbers.update(number for number in constants if isinstance(number, int | float))
                uses.attributes.update(text for text in constants if isinstance(text, str))
            elif kind == "IMPORT_NAME":
                uses.imports.add(name)
            uses.builds_names |= kind == "BUILD_STRING" and "getattr" in code.co_names
            continue
        method = after[0].argval if after[0].opname in ATTRIBUTE_LOADS else None
        if method in _RECORDERS:
            continue
        uses.loads[name] += 2 if method in ("pop", "popleft") else 1  # it changes the container and reads it
        if is_measured and after[0].opname in ("CALL", "PRECALL"):
            uses.measured.add(name)
        elif not (method in _METADATA or _is_key(after) or "NONE" in after[0].opname or after[1].opname == "IS_OP"):
            uses.reads[name] += 1
            uses.places.add((name if kind.startswith(_VARIABLE_LOADS) else f".{name}", code, place))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            reads = uses.reads + _uses_in(inner).reads
            uses.add(_uses_in(inner))
            uses.reads = reads
    return uses


class Binding(NamedTuple):
    """A variable, an attribute or an item. `read(key, MISSING)` gives its present value."""

    read: Callable[[Any, Any], Any]
    key: Any
    name: str


def _read_cell(cell: Any, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


class References:
    """All that can be reached from `root`. Each container and array comes with the name that led to it, if one did."""

    def __init__(self, root: Any) -> None:
        self.uses = Uses()
        self.bindings: dict[tuple[int, Any], Binding] = {}
        self.containers: dict[int, tuple[Any, str | None]] = {}
        self.arrays: dict[int, tuple[Any, str | None]] = {}
        self.floats: dict[int, Any] = {}
        self.generators: list[Any] = []
        self.has_iterator = False
        self._seen: dict[tuple[int, str | None], Any] = {}
        self._followed: set[CodeType] = set()
        self._package: str | None = None
        self._spellings: dict[int, set[str]] = collections.defaultdict(set)  # of each value, as in `Uses.places`
        self._readers = set(_READING_BUILTINS)  # and the names of NumPy, SciPy and their functions
        self._scopes: list[Any] = []  # the globals and the cells of the user's functions
        self._owners: list[tuple[Any, str | None]] = []
        self._pending: list[tuple[Any, str | None]] = [(root, None)]
        while self._pending:  # new code brings new names, which the objects found so far may have too
            while self._pending:
                self._visit(*self._pending.pop())
            for owner, name in self._owners if self._followed else ():
                self._look_into(owner, name)

    @property
    def has_users_code(self) -> bool:
        return bool(self._followed)

    def consumers(self, array: Any) -> list[Consumer]:
        """What takes the array wherever the code reads it. One with no site stands for reads under other names."""
        spellings, loads = self._spellings[id(array)], self.uses.loads
        found = [consumer_of(code, place) for spelling, code, place in self.uses.places if spelling in spellings]
        found = [
            own._replace(inspects=True) if own.callee in self._readers or own.subscripts == array.ndim > 0 else own
            for own in found
        ]
        return found if all(loads[spelling.lstrip(".")] for spelling in spellings) else [*found, Consumer(None, False)]

    def present_values(self) -> Iterator[Any]:
        """All that now stands in the scopes, objects and containers that were found, under whatever name."""
        for holder in *self._scopes, *(owner for owner, _ in self._owners):
            table = {} if isinstance(holder, ModuleType) else _table_of(holder)
            for place in holder, table, *(table.get(key) for key in _MODULE_TABLES):
                if isinstance(place, dict | list | tuple | collections.deque):
                    for item in list(place.values() if isinstance(place, dict) else place):
                        yield _read_cell(item, None) if type(item) is CellType else item

    def _is_users(self, module_name: str | None) -> bool:
        package = str(module_name).partition(".")[0]
        module = _table_of(sys.modules.get(str(module_name)))
        if package in _LIBRARIES:
            return False
        if package == (self._package or package) or not str(module.get("__file__")).startswith(_INSTALLED):
            return True
        names = (v.__name__ if isinstance(v, ModuleType) else v.__module__ for v in module.values() if _is_code(v))
        return any(str(name).partition(".")[0] == "sparsa" for name in names)

    def _bind(self, owner: Any, read: Callable[[Any, Any], Any], key: Any, name: str, prefix: str = ".") -> None:
        self._spellings[id(value := read(key, MISSING))].add(prefix + name)
        if not prefix and _is_numerical_code(value):
            self._readers.add(name)
        if (id(owner), name) not in self.bindings:
            self.bindings[id(owner), name] = Binding(read, key, name)
            self._pending.append((read(key, MISSING), name))

    def _visit(self, value: Any, name: str | None) -> None:
        if isinstance(value, SCALARS):
            if isinstance(value, float | np.floating) and name is not None:
                self.floats[id(value)] = value
            elif isinstance(value, str) and value.isidentifier():
                self.uses.attributes.add(value)
            return
        if name is None:
            self._spellings[id(value)].add("")
        if (id(value), name) in self._seen:
            return
        self._seen[id(value), name] = value
        if isinstance(value, np.ndarray | Tensor) or interop.is_scipy(value):
            self.arrays.setdefault(id(value), (value, name))
        elif isinstance(value, ArrayBase) or interop.is_torch(value) or value is MISSING:
            return
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._pending += (value.__func__, None), (value.__self__, None)
        elif isinstance(value, functools.partial):
            self._pending += [(part, None) for part in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            self._pending += [(getattr(value, part, None), None) for part in ("__func__", "fget", "func")]
        elif isinstance(value, random.Random) or type(value).__module__.startswith("numpy.random"):
            self.generators.append(value)
        else:
            if isinstance(value, tuple | frozenset):
                self._pending += [(item, None) for item in value]
            self.has_iterator |= isinstance(value, Iterator)
            self._pending.append((_table_of(value).get("__wrapped__"), None))
            self._owners.append((value, name))

    def _visit_function(self, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if not self._is_users(function.__globals__.get("__name__")):  # a wrapper may hold the user's function
            self._pending += [(_read_cell(cell, None), None) for cell in cells]
            return
        uses = _uses_in(code)
        self._package = self._package or str(function.__globals__.get("__name__")).partition(".")[0]
        if code not in self._followed:
            self._followed.add(code)
            self.uses.add(uses)
        for cell, name in zip(cells, code.co_freevars):
            if uses.loads[name]:
                self._bind(cell, _read_cell, cell, name, prefix="")
        for name in uses.variables.difference(code.co_varnames, code.co_freevars) & function.__globals__.keys():
            if uses.loads[name]:
                self._bind(function.__globals__, function.__globals__.get, name, name, prefix="")
        self._pending += [(sys.modules.get(module), None) for module in uses.imports]
        self._scopes += function.__globals__, cells
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
        for name, value in *defaults, *(function.__kwdefaults__ or {}).items():
            self._spellings[id(value)].add(name)
            self._pending.append((value, name))

    def _watch_whole(self, container: Any, name: str | None) -> None:
        if id(container) not in self.containers:
            self.containers[id(container)] = container, name
            self._pending += [
                (item, None) for item in (container.values() if isinstance(container, dict) else container)
            ]

    def _watch_named(self, table: Mapping[str, Any]) -> None:
        uses = self.uses
        for name in uses.attributes if "hasattr" in uses.variables or "getattr" in uses.variables else ():
            self._bind(table, table.get, name, name)
        for name in uses.attributes & table.keys():
            if uses.loads[name] or name not in uses.loads:
                self._bind(table, table.get, name, name)

    def _look_into(self, owner: Any, name: str | None) -> None:
        uses, table = self.uses, _table_of(owner)
        if isinstance(owner, dict | list | set | collections.deque):
            if name is None or uses.reads[name] or name in uses.measured or not uses.loads[name]:
                self._watch_whole(owner, name)
            elif isinstance(owner, dict):  # `owner.get("key")` must see the key when it comes
                for key in uses.attributes if "get" in uses.attributes else uses.attributes & owner.keys():
                    self._bind(owner, functools.partial(dict.get, owner), key, key)
        elif isinstance(owner, Mapping):  # its code may not be read, so all that it holds counts
            for part in (part for part in table.values() if isinstance(part, dict | list)):
                self._watch_whole(part, None)
        elif isinstance(owner, threading.local):
            for key in uses.attributes.intersection(vars(owner)):
                self._bind(owner, functools.partial(getattr, owner), key, key)
        if isinstance(owner, ModuleType):
            if self._is_users(owner.__name__):
                self._watch_named(table)
            elif owner is os and not uses.attributes.isdisjoint(("environ", "getenv")):
                self._look_into(os.environ, None)
            return
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        own_classes = [kind for kind in classes if self._is_users(_module_of(kind))]
        is_layer = callable(owner) and not own_classes  # its code is not read, so any setting may count
        is_listed = uses.builds_names or not _LISTINGS.isdisjoint(uses.attributes | uses.variables)
        if not isinstance(owner, type):
            self._watch_named(table)
            is_record = own_classes or is_dataclass(owner) or type(owner).__name__.endswith("Namespace")
            for key in table if is_layer or (is_listed and is_record) else ():
                if not key.startswith("_"):
                    self._bind(table, table.get, key, key)
            for inner in (table[key] for key in _MODULE_TABLES if isinstance(table.get(key), dict)):
                if is_layer or is_listed or hasattr(type(owner), "__iter__"):
                    self._watch_whole(inner, None)
                else:
                    self._watch_named(inner)
            for hooks in (table[key] for key in _HOOK_TABLES if isinstance(table.get(key), dict)):
                self._watch_whole(hooks, None)
        for kind in own_classes:
            self._look_into_class(owner, kind)

    def _look_into_class(self, owner: Any, kind: type) -> None:
        members, is_class = vars(kind), isinstance(owner, type)
        for key, member in members.items():
            if key in self.uses.attributes and isinstance(member, MemberDescriptorType) and not is_class:
                self._bind(owner, functools.partial(getattr, owner), key, key)
            elif key in self.uses.attributes or (key == "forward" and "_modules" in _table_of(owner)):
                self._bind(kind, members.get, key, key)
                if not is_class and type(table := _table_of(owner)) is dict:  # the object's own would hide the class's
                    self._bind(table, table.get, key, key)
            elif key.startswith("__") and isinstance(member, FunctionType) and (is_class or key not in _UNCALLED):
                if (id(member), None) not in self._seen:
                    self._pending.append((member, None))


def _module_of(kind: type) -> str | None:
    """A class that `exec` defined outside any module claims to be built in."""
    return None if vars(kind).get("__module__") == "builtins" else kind.__module__


def _is_code(value: Any) -> bool:
    return isinstance(value, ModuleType | FunctionType)


def _is_numerical_code(value: Any) -> bool:
    """Whether it is a module or a function of NumPy or SciPy."""
    if isinstance(value, ModuleType):
        home = value.__name__
    else:
        home = (value if isinstance(value, FunctionType) else type(value)).__module__ if callable(value) else ""
    return str(home).partition(".")[0] in ("numpy", "scipy")


def _table_of(owner: Any) -> Mapping[str, Any]:
    """An object's own attributes, found without running its `__getattr__`."""
    try:
        table: Mapping[str, Any] = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return _NO_TABLE
    return table


_NO_TABLE: Mapping[str, Any] = type(vars(type))({})
