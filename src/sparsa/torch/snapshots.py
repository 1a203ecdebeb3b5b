"""Notices changes to what a traced `forward` may have read from its modules, or stored in them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from sparsa.torch.fusing.values import UnsupportedError


@contextlib.contextmanager
def unchanged(root: nn.Module) -> Iterator[None]:
    """Undoes, and refuses, what a `forward` stores in its modules: a graph would not store it."""
    tables = [table for m in root.modules() for table in (vars(m), *vars(m).values()) if type(table) in (dict, list)]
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


class Snapshot:
    """The modes, attributes, children and hooks of the modules whose code is in a graph. It `called` the others.

    Parameters and buffers are read at each call, so of those only an absent one matters.
    """

    def __init__(self, root: nn.Module, called: Collection[nn.Module]) -> None:
        self._tables: list[Any] = []
        self._absent: list[tuple[dict[str, Any], str]] = []
        for module in _traced_through(root, called):
            settings = (_contents(value) for name, value in vars(module).items() if name not in _OF_EVERY_MODULE)
            self._tables += vars(module), module._modules, *(table for table in settings if table is not None)
            if module is not root:
                self._tables += module._forward_hooks, module._forward_pre_hooks
            for table in module._parameters, module._buffers:
                self._absent += [(table, name) for name, tensor in table.items() if tensor is None]
        self._saved = [list(table) if isinstance(table, list) else dict(table) for table in self._tables]

    def is_current(self) -> bool:
        for table, name in self._absent:
            if table.get(name) is not None:
                return False
        try:
            return self._tables == self._saved
        except (RuntimeError, ValueError):  # an attribute is another tensor or array than it was
            return False


_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
