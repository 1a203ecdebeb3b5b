"""How an exported function's arguments and results are nested and named."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.exporting.schema import cannot_store, named, require, typed
from sparsa.tracing import pytrees

_PLAIN = type(None), bool, int, float, str


class Outputs(dict[Any, Any]):
    """Stands in for a model's own class of results. Its items are also attributes, and are also found by position."""

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return tuple(self.values())[key] if is_position else super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the outputs are {', '.join(map(str, self))}, and none is {name}")
        return self[name]


_CONTAINERS: dict[str, type] = {"tuple": tuple, "list": list, "named_tuple": tuple, "dict": dict, "outputs": Outputs}


def _plain(value: Any, what: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in _PLAIN or (type(value) is float and not np.isfinite(value)):
        raise cannot_store(f"the {what} {value!r}", "it stores None, booleans, finite numbers and strings")
    return value


def write_tree(shape: pytrees.Shape) -> Any:
    if pytrees.is_leaf(shape):
        return "value"
    kind, keys, parts = shape
    if kind == "static":
        return {"static": _plain(parts, "static value")}
    if keys is None and not hasattr(kind, "_fields"):
        return {"list" if issubclass(kind, list) else "tuple": [*map(write_tree, parts)]}
    name, keys = ("named_tuple", kind._fields) if keys is None else ("outputs" if kind is Outputs else "dict", keys)
    return {name: [[_plain(key, "key"), write_tree(part)] for key, part in zip(keys, parts)]}


def _named_tuple(fields: Sequence[str]) -> type:
    """No module has this class, so its instances are pickled as plain tuples."""
    base = collections.namedtuple("Outputs", fields, rename=True)  # type: ignore[misc]
    return type("Outputs", (base,), {"__slots__": (), "__reduce__": lambda self: (tuple, (tuple(self),))})


def read_tree(tree: Any, depth: int = 0) -> pytrees.Shape:
    if tree == "value":
        return pytrees.flatten(0, [])
    require(depth <= pytrees.DEEPEST, "the arguments or results nest too deep")
    ((name, parts),) = typed(tree, dict).items()
    if name == "static":
        require(type(parts) in _PLAIN, "a static value is not plain")
        return pytrees.static(parts)
    kind, keys = named(_CONTAINERS, name, "kind of container"), None
    if name not in ("tuple", "list"):
        keys, parts = tuple(key for key, _ in parts), [part for _, part in parts]
        require(all(type(key) in _PLAIN for key in keys) and len(set(keys)) == len(keys), "a dict has bad keys")
        if name == "named_tuple":
            kind, keys = _named_tuple(keys), None
    return kind, keys, tuple(read_tree(part, depth + 1) for part in typed(parts, list))


def _is_static(shape: pytrees.Shape) -> bool:
    return not pytrees.is_leaf(shape) and shape[0] == "static"


def leaf_count(shape: pytrees.Shape) -> int:
    return 1 if pytrees.is_leaf(shape) else 0 if _is_static(shape) else sum(map(leaf_count, shape[2]))


def _leaves_like(tree: Any, shape: pytrees.Shape, name: str) -> Iterator[Any]:
    if pytrees.is_leaf(shape):
        yield tree
        return
    kind, keys, parts = shape
    if kind == "static":
        if type(tree := tree.item() if isinstance(tree, np.generic) else tree) is not type(parts) or tree != parts:
            raise SparsaValueError(f"{name} was exported as the fixed value {parts!r}, and is {tree!r:.60}")
    elif keys is not None:
        if not isinstance(tree, Mapping) or set(tree) != set(keys):
            raise SparsaTypeError(f"{name} must be a dict with the keys {list(keys)}")
        for key, part in zip(keys, parts):
            yield from _leaves_like(tree[key], part, f"{name}[{key!r}]")
    elif not isinstance(tree, tuple | list) or len(tree) != len(parts):
        raise SparsaTypeError(f"{name} must be a {'list' if kind is list else 'tuple'} of {len(parts)} items")
    else:
        for number, part in enumerate(parts):
            yield from _leaves_like(tree[number], part, f"{name}[{number}]")


class Parameters:
    """The nesting of each argument, and the keywords of the first so many."""

    def __init__(self, description: Any) -> None:
        kind, _, self.trees = read_tree(description["arguments"])
        self._keywords = [typed(keyword, str) for keyword in typed(description.get("keywords", []), list)]
        require(kind is tuple and len(set(self._keywords)) == len(self._keywords), "the arguments have bad names")
        require(len(self._keywords) <= len(self.trees), "there are more keywords than arguments")
        self._names = [*self._keywords, *(f"arguments[{n}]" for n in range(len(self._keywords), len(self.trees)))]

    def leaves(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Iterator[Any]:
        """Of a call's arguments, which must be nested as the example's were. One that is static may be left out."""
        given = dict(enumerate(arguments))
        for keyword, value in keywords.items():
            if keyword not in self._keywords:
                raise self._misfit(f"has no keyword {keyword!r}")
            if self._keywords.index(keyword) in given:
                raise self._misfit(f"was given {keyword} twice")
            given[self._keywords.index(keyword)] = value
        if len(arguments) > len(self.trees):
            raise self._misfit(f"was given {len(arguments)}")
        for number, (name, tree) in enumerate(zip(self._names, self.trees)):
            if number in given:
                yield from _leaves_like(given[number], tree, name)
            elif not _is_static(tree):
                raise self._misfit(f"was not given {name}")

    def _misfit(self, cause: str) -> SparsaTypeError:
        count, listed = len(self.trees), f" ({', '.join(self._keywords)})" if self._keywords else ""
        return SparsaTypeError(f"the loaded function takes {count} argument{'s' * (count != 1)}{listed}, and {cause}")
