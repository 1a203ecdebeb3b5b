"""Nested tuples, lists and dicts of operands."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sparsa.errors import NestingError, SparsaTypeError

Shape = Any  # hashable: the nesting and the static values, with the leaves left out
DEEPEST = 100
_LEAF = "leaf"
_SEQUENCES, _STATIC = (tuple, list), (bool, str, np.dtype, type)


def static(value: Any) -> Shape:
    try:
        hash(value)
    except TypeError:
        raise SparsaTypeError(f"a static argument must be hashable, and a {type(value).__name__} is not") from None
    return "static", _exactly(value), value


def _exactly(value: Any) -> Any:
    """Tells apart values that are equal and yet compute differently: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_exactly, value)
    return (type(value), repr(value)) if isinstance(value, float | complex | np.inexact) else type(value)


def flatten(tree: Any, leaves: list[Any], names: list[str] | None = None, name: str = "", depth: int = 0) -> Shape:
    """Appends the leaves, and their names. Python bools, strings, dtypes and None are static."""
    kind: Any = type(tree)
    if kind is np.ndarray and names is None:  # the warm path
        leaves.append(tree)
        return _LEAF
    if isinstance(tree, _SEQUENCES):
        items: Any = enumerate(tree)
        keys = None
    elif isinstance(tree, dict):
        items, keys = tree.items(), tuple(tree)
        if isinstance(tree, collections.defaultdict):
            kind = collections.defaultdict, tree.default_factory
    elif tree is None or isinstance(tree, _STATIC):
        return static(tree)
    else:
        leaves.append(tree)
        if names is not None:
            names.append(name)
        return _LEAF
    if depth >= DEEPEST:
        raise NestingError(f"tuples, lists and dicts are nested more than {DEEPEST} deep, or contain themselves")
    return kind, keys, tuple([flatten(item, leaves, names, name and f"{name}.{key}", depth + 1) for key, item in items])


def unflatten(shape: Any, leaves: Iterator[Any]) -> Any:
    if shape == _LEAF:
        return next(leaves)
    kind, keys, parts = shape
    if kind == "static":
        return parts
    items = [next(leaves) if part is _LEAF else unflatten(part, leaves) for part in parts]
    if kind is tuple:
        return tuple(items)
    if keys is not None:
        mapping = dict(zip(keys, items))
        return mapping if kind is dict else _as_subclass(kind, mapping)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _as_subclass(kind: Any, mapping: dict[Any, Any]) -> Any:
    if isinstance(kind, tuple):
        return collections.defaultdict(kind[1], mapping)
    base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    rebuilt = base.__new__(kind)  # its own constructor may take anything
    for key, item in mapping.items():
        base.__setitem__(rebuilt, key, item)
    return rebuilt


def flatten_like(tree: Any, shape: Any, leaves: list[Any]) -> bool:
    """Appends the leaves in the order of `shape`, if the tree is nested like it. A list may stand for a tuple."""
    if shape == _LEAF or shape[0] == "static":
        return bool(flatten(tree, leaves) == shape)
    _, keys, parts = shape
    if keys is None:
        items = list(tree) if isinstance(tree, tuple | list) else None
    else:
        items = [tree[key] for key in keys] if isinstance(tree, dict) and set(tree) == set(keys) else None
    if items is None or len(items) != len(parts):
        return False
    return all(flatten_like(item, part, leaves) for item, part in zip(items, parts))


def is_leaf(shape: Shape) -> bool:
    return shape is _LEAF


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves: list[Any] = []
    shape = flatten(tree, leaves)
    return unflatten(shape, map(function, leaves))
