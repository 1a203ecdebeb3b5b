"""Takes arguments and results apart into their tensors and an outline of all the rest, and puts them together again."""

from __future__ import annotations

import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

Outline = tuple[Any, ...]  # it starts with one of the four marks below, or with the class of a container
_TENSOR, _FIXED, _AGAIN, _OPAQUE = "tensor", "fixed", "again", "opaque"
_IMMUTABLE = type(None), int, float, str, bytes, type, FunctionType, enum.Enum, torch.dtype, torch.device
_BASES = OrderedDict, dict, list, SimpleNamespace, object
_WRITTEN_IN_PYTHON = 1 << 9  # among the flags of a class


@functools.lru_cache(256)
def _base_of(kind: type) -> Any:
    """The built-in class that holds an object's contents. None if it has any that only its own code can reach."""
    if issubclass(kind, _IMMUTABLE):
        return _FIXED
    if issubclass(kind, torch.Tensor | tuple):
        return tuple if issubclass(kind, tuple) else _TENSOR
    base = next(base for base in _BASES if issubclass(kind, base))
    added = [own for own in kind.__mro__ if own not in base.__mro__]
    is_plain = all(own.__flags__ & _WRITTEN_IN_PYTHON and not vars(own).get("__slots__") for own in added)
    is_plain &= kind.__new__ is base.__new__ and not hasattr(kind, "__del__")
    return base if is_plain and kind is not object and not issubclass(kind, torch.nn.Module) else None


class _Opaque:
    """Equal to no other, since its value may have changed unseen."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Outliner:
    """Numbers the `tensors` and the mutable `objects` that it meets. `opaque` has what it could not look into."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.objects: list[Any] = []
        self.opaque: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._met: set[int] = set()

    def again(self) -> Outliner:
        """For another look at the same objects, which keep their numbers."""
        self._met.clear()
        return self

    def _number(self, value: Any, known: list[Any]) -> int:
        if (number := self._numbers.setdefault(id(value), len(known))) == len(known):
            known.append(value)
        return number

    def outline(self, value: Any) -> Outline:
        base = _base_of(kind := type(value))  # type: ignore[arg-type]
        if base is _TENSOR:
            return _TENSOR, self._number(value, self.tensors)
        if base is _FIXED:
            return _FIXED, kind, value
        if base is tuple:
            return kind, None, (*map(self.outline, value),), ()
        if base is None:
            self.opaque.append(value)
            return _OPAQUE, _Opaque(value)
        if (number := self._number(value, self.objects)) in self._met:
            return _AGAIN, number
        self._met.add(number)
        if base is list:
            items = (*map(self.outline, list.__iter__(value)),)
        else:
            items = self._pairs(base.items(value)) if issubclass(base, dict) else ()
        return kind, number, items, self._pairs(getattr(value, "__dict__", {}).items())

    def _pairs(self, pairs: Iterable[tuple[Any, Any]]) -> Outline:
        return tuple([(key, self.outline(value)) for key, value in pairs])


def filled(outline: Outline, tensors: Sequence[Any], objects: dict[int, Any]) -> Any:
    """Those of the `objects` that are there already get their contents in place, and the others are added."""
    kind = outline[0]
    if type(kind) is str:
        if kind in (_TENSOR, _AGAIN):
            return (tensors if kind == _TENSOR else objects)[outline[1]]
        return outline[2] if kind == _FIXED else outline[1].value
    _, number, items, attributes = outline
    if (base := _base_of(kind)) is tuple:
        contents = [filled(item, tensors, objects) for item in items]
        return kind(*contents) if hasattr(kind, "_fields") else kind(contents)
    if number not in objects:
        objects[number] = base.__new__(kind)
    value = objects[number]
    if base is list:
        list.__setitem__(value, slice(None), [filled(item, tensors, objects) for item in items])
    elif issubclass(base, dict):
        base.clear(value)
        for key, item in items:
            base.__setitem__(value, key, filled(item, tensors, objects))
    if hasattr(value, "__dict__"):
        vars(value).clear()
        vars(value).update({name: filled(item, tensors, objects) for name, item in attributes})
    return value


def copied(value: Any, copy: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor.detach().clone()) -> Any:
    """For a function that may change its arguments."""
    outline = (outliner := Outliner()).outline(value)
    return filled(outline, [*map(copy, outliner.tensors)], {})
