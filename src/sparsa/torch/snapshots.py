"""Notices changes to what a traced `forward` may have read from its modules and its surroundings, or stored there."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from sparsa.torch.dict_versions import DictVersions, versioned
from sparsa.torch.fusing.fx_values import UnsupportedError

Code = dict[CodeType, dict[str, Any]]  # the functions that ran, each with its globals
_TRUSTED = "torch", "sparsa", "numpy"  # their own globals and classes hold no settings of a model
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


@contextlib.contextmanager
def recorded_code() -> Iterator[Code]:
    """Collects the model's own functions as they run, and those of the standard library that they call."""
    code: Code = {}

    def note(frame: FrameType, event: str, argument: Any) -> None:
        package, caller = _package(frame.f_globals.get("__name__")), frame.f_back
        is_standard = package in sys.stdlib_module_names or package.startswith("namedtuple_")
        if package not in _TRUSTED and (not is_standard or (caller and caller.f_code in code)):
            code[frame.f_code] = frame.f_globals

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        yield code
    finally:
        sys.settrace(previous)


@contextlib.contextmanager
def unchanged(root: nn.Module) -> Iterator[None]:
    """Undoes, and refuses, what a `forward` stores in its modules: a graph would not store it."""
    tables = [table for m in root.modules() for table in (vars(m), *vars(m).values()) if type(table) in (dict, list)]
    tables += [table for m in root.modules() for table in (m._parameters, m._buffers) if isinstance(table, dict)]
    saved = [table.copy() for table in tables]
    is_changed = False
    try:
        yield
    finally:
        for table, old in zip(tables, saved):
            now, before = (t.values() if isinstance(t, dict) else t for t in (table, old))
            if len(now) != len(before) or any(a is not b for a, b in zip(now, before)):
                is_changed = True
                table.clear()
                (table.update if isinstance(table, dict) else table.extend)(old)
    if is_changed:
        raise UnsupportedError("it stores something in its module")


def _traced_through(module: nn.Module, called: Collection[nn.Module]) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child not in called:
            yield from _traced_through(child, called)


def _contents(value: Any) -> Any:
    """The list or dict in which an attribute, such as a model's configuration, keeps its own settings."""
    if isinstance(value, dict | list):
        return value
    is_plain = not (callable(value) or isinstance(value, torch.Tensor))
    return getattr(value, "__dict__", None) if is_plain else None


def _description(table: dict[str, Any], name: str) -> Any:
    return None if (tensor := table.get(name)) is None else (tensor.shape, tensor.dtype, tensor.device)


def _cell_contents(cell: Any) -> Any:
    with contextlib.suppress(ValueError):  # it is empty
        return cell.cell_contents


def _has_values(table: Mapping[str, Any], names: list[str], values: list[Any]) -> bool:
    return [*map(table.get, names)] == values


class Snapshot:
    """The modes, attributes, children and hooks of the modules whose code is in a graph. It `called` the others.

    It also has all that the `code` can reach by the names in it: globals, closures, and attributes at any depth.
    Parameters and buffers are read at each call, so of those only an absent one matters, or one that was `inspected`
    for its shape or type. `tensors` has the others that were reached, whose values it does not watch.
    """

    def __init__(
        self, root: nn.Module, called: Collection[nn.Module], code: Code, inspected: Collection[int] = ()
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self._tables: list[tuple[Any, Any]] = []  # each with a copy
        self._whole: set[int] = set()  # the ids of the tables
        self._readers: list[Callable[[], Any]] = []
        self._read: list[Any] = []
        # The names that are read in each namespace, by the id of its owner, and their values.
        self._named: dict[int, tuple[Mapping[str, Any], list[str], list[Any]]] = {}
        self._code, self._seen, self._waiting = code, dict[int, Any](), list[Any](root.modules())
        self._names = {
            name for own in code for name in (own.co_name, *own.co_names, *own.co_consts) if type(name) is str
        }
        traced = list(_traced_through(root, called))
        for module in traced:
            settings = (_contents(value) for name, value in vars(module).items() if name not in _OF_EVERY_MODULE)
            hooks = () if module is root else (module._forward_hooks, module._forward_pre_hooks)
            for table in vars(module), module._modules, *hooks, *(table for table in settings if table is not None):
                self._add_table(table)
        for module in root.modules():
            for table in module._parameters, module._buffers:
                for name, tensor in table.items():
                    if id(tensor) in inspected or (tensor is None and module in traced):
                        self._add_reader(_description, table, name)
        for own, namespace in code.items():
            for name in namespace.keys() & own.co_names:
                self._add_name(id(namespace), namespace, name)
            self._waiting += filter(None, map(sys.modules.get, own.co_names))  # which it may import
        self._explore()

    def add_tables(self, *tables: dict[Any, Any]) -> None:
        for table in tables:
            self._add_table(table)
            self._waiting += (value for value in table.values() if isinstance(value, torch.Tensor))
        self._explore()

    def is_current(self) -> bool:
        try:
            checks = *self._unversioned, *map(self._versioned.__getitem__, self._versions.changed())
            return all(map(operator.call, checks)) and [*map(operator.call, self._readers)] == self._read
        except (RuntimeError, ValueError):  # an attribute is another tensor or array than it was
            return False

    def _add_table(self, table: Any) -> None:
        if id(table) in self._whole:
            return
        self._whole.add(id(table))
        self._tables.append((table, next(kind(table) for kind in (dict, list, set, deque) if isinstance(table, kind))))

    def _add_name(self, owner: int, table: Mapping[str, Any], name: str) -> None:
        _, names, values = self._named.setdefault(owner, (table, [], []))
        if name not in names:
            names.append(name)
            values.append(table.get(name))
            self._waiting.append(values[-1])

    def _add_reader(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._readers.append(functools.partial(function, *arguments))
        self._read.append(value := function(*arguments))
        self._waiting.append(value)

    def _explore(self) -> None:
        while self._waiting:
            if id(value := self._waiting.pop()) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value)
        checks = [functools.partial(operator.eq, *pair) for pair in self._tables]
        checks += (functools.partial(_has_values, *own) for own in self._named.values())
        self._versioned = [check for check in checks if versioned(check.args[0]) is not None]
        self._unversioned = [check for check in checks if versioned(check.args[0]) is None]
        self._versions = DictVersions([own for check in checks if (own := versioned(check.args[0])) is not None])

    def _visit(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray):
            self._add_reader(value.tobytes)
        elif isinstance(value, FunctionType):
            if value.__code__ in self._code:
                self._waiting += value.__defaults__, value.__kwdefaults__
                for cell in value.__closure__ or ():
                    self._add_reader(_cell_contents, cell)
        elif value is sys.modules:  # it grows with each import, and leads to everything
            pass
        elif type(value) in _WRAPPED:
            self._waiting += (getattr(value, name) for name in _WRAPPED[type(value)])
        else:
            if isinstance(value, dict | list | set | deque):
                self._add_table(value)
            if isinstance(value, dict | list | tuple | deque):
                self._waiting += value.values() if isinstance(value, dict) else value
            self._visit_attributes(value)

    def _visit_attributes(self, value: Any) -> None:
        kind = value if isinstance(value, type) else type(value)
        package = _package(value.__name__ if isinstance(value, ModuleType) else kind.__module__)
        if package in (*_TRUSTED, "builtins") and not isinstance(value, nn.Module):
            return
        classes = [base for base in kind.__mro__ if _package(base.__module__) not in (*_TRUSTED, "builtins")]
        tables = {id(owner): getattr(owner, "__dict__", {}) for owner in (value, *classes)}
        tables = {owner: table for owner, table in tables.items() if isinstance(table, Mapping)}
        for name in self._names.intersection(name for table in tables.values() for name in table):
            for owner, table in tables.items():  # a name may come to be hidden, and `super()` reaches a hidden one
                if id(table) in self._whole:
                    self._waiting.append(table.get(name))
                else:
                    self._add_name(owner, table, name)
                if isinstance(table.get(name), MemberDescriptorType) and value is not kind:
                    self._add_reader(getattr, value, name, None)
