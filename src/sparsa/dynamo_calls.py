"""What Dynamo traces for a call of Sparsa's when it may not break its graph.

A call becomes a *recipe*, of constants alone, and a list of PyTorch's tensors. Dense results come from one
`sparsa::call`. A sparse result stays a recipe, which the calls that use it take in, so its size is never needed.
This module lies outside the packages that Dynamo is told to skip.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

import sparsa as sa
from sparsa.array.dynamo import FUNCTIONS
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues
from sparsa.compiler.formats.format import is_dense
from sparsa.dispatch.programs import Programs
from sparsa.errors import SparsaTypeError
from sparsa.torch import library
from sparsa.torch.recorded_operations import Operation
from sparsa.tracing.number_tracers import SizeTracer
from sparsa.tracing.traced_entries import with_stored_values
from sparsa.tracing.tracer import TensorTracer, Tracer

Recipe = tuple[Any, ...]
_OBJECTS: list[Any] = []  # which recipes name by number; Dynamo guards each by its identity
_NUMBERS: dict[int, int] = {}
F = TypeVar("F")
_constant: Callable[[F], F] = torch.compiler.assume_constant_result  # Dynamo runs such a function while it traces
_PRODUCTS = ("function.matmul", "function.einsum", "method.__matmul__", "method.__rmatmul__", "operator.matmul")
_OPERATORS = re.compile("add|sub|mul|truediv|floordiv|mod|pow|matmul|and_|or_|xor|lt|le|gt|ge|eq|ne")
_PLAIN = (bool, str, type(None), type(...), complex)


class Deferred(Tensor):
    """A sparse result inside a graph. One that leaves the graph is computed when it is first used."""

    __slots__ = ()  # so that it can become a Tensor; until then it keeps other things in the same slots
    _recipe: Any = vars(Tensor)["_pattern"]
    _tensors: Any = vars(Tensor)["_values"]

    def __init__(self, recipe: Recipe, tensors: list[torch.Tensor]) -> None:
        self._recipe, self._tensors = recipe, tensors

    def _computed(self: Any) -> Any:
        with torch.enable_grad():  # the copies that it holds require a gradient only if the graph was recorded
            made = _follow(self._recipe, iter(self._tensors))
        self.__class__ = Tensor
        self._pattern, self._values = made._pattern, made._values
        return self

    _pattern: Any = property(lambda self: self._computed()._pattern)
    _values: Any = property(lambda self: self._computed()._values)


for _name in dir(Tensor):  # on an object that the graph made, Dynamo does not look for a property's stand-in
    if _stand_in := getattr(getattr(getattr(Tensor, _name), "fget", None), "_torchdynamo_inline", None):
        setattr(Deferred, _name, property(_stand_in))


def record(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if name == "method.__torch_function__":  # by which Dynamo also applies Python's operators to a tensor
        _, function, _, operands, *options = arguments
        name, is_reflected = _operator_for(function)
        if not name or len(operands) != 2 or any(options) or keywords:
            return NotImplemented
        arguments = operands[::-1] if is_reflected else operands
    tensors: list[torch.Tensor] = []
    kinds: list[str] = []
    recipe = "call", name, _recipe_of(arguments, tensors, kinds), _recipe_of(keywords, tensors, kinds)
    gpus = [tensor.device.type for tensor in tensors if tensor.device.type != "cpu"]
    key, device = _register(recipe, bool(gpus)), gpus[0] if gpus else "cpu"
    results = torch.ops.sparsa.call(key, tensors, None, torch.is_grad_enabled())
    if name in _PRODUCTS and torch.is_autocast_enabled(device):  # as `interop.autocast`, which Dynamo may not trace
        results = [r.to(torch.get_autocast_dtype(device)) if r.dtype == torch.float32 else r for r in results]
    return _result(_note_of(key), results, recipe, tensors, "torch" in kinds)


def _recipe_of(value: Any, tensors: list[torch.Tensor], kinds: list[str]) -> Recipe:
    if isinstance(value, torch.Tensor | np.ndarray):
        kinds.append("torch" if isinstance(value, torch.Tensor) else "numpy")
        tensors.append(value if isinstance(value, torch.Tensor) else torch.from_numpy(value))
        return ("array",)
    if isinstance(value, Deferred):
        kinds.append("torch")
        tensors.extend(value._tensors)
        return tuple(value._recipe)
    if isinstance(value, _PLAIN):
        return "plain", value
    if isinstance(value, int) and not has_static_value(value):
        tensors.append(torch.empty(value, 0))
        return ("size",)
    if isinstance(value, int | float):
        return "plain", guard_scalar(value)
    if isinstance(value, slice):
        return "slice", *[_recipe_of(part, tensors, kinds) for part in (value.start, value.stop, value.step)]
    if isinstance(value, tuple | list):
        return "list" if isinstance(value, list) else "tuple", *[_recipe_of(item, tensors, kinds) for item in value]
    if isinstance(value, dict):
        return "dict", *[_recipe_of(item, tensors, kinds) for item in value.items()]
    if isinstance(value, Tensor) and _has_torch_values(value):
        kinds.append("torch")
        tensors.append(value._values.source[0])
        return "values", _number_of(value)
    return "object", _number_of(value)


def _result(note: Recipe, results: Any, recipe: Recipe, tensors: list[torch.Tensor], is_torch: bool) -> Any:
    kind, *parts = note
    if kind == "array":
        return results[parts[0]] if is_torch else results[parts[0]].numpy()
    if kind == "size":
        return results[parts[0]].shape[0]
    if kind == "sparse":  # copies, since the graph may go on to change the tensors in place
        return Deferred(("item", recipe, *parts), [tensor.clone() for tensor in tensors])
    if kind in ("plain", "object"):
        return parts[0] if kind == "plain" else _object(parts[0])
    items = [_result(part, results, recipe, tensors, is_torch) for part in parts]
    return items if kind == "list" else dict(items) if kind == "dict" else tuple(items)


@_constant
def _operator_for(function: Any) -> tuple[str, bool]:
    """Its name in Python's `operator` module, if it has one, and whether it takes its operands the other way round."""
    is_reflected = function.__name__.startswith("__r") and function.__name__ != "__rshift__"
    name = "mm" if function is torch.sparse.mm else function.__name__.strip("_")[is_reflected:]
    name = {"mm": "matmul", "div": "truediv", "remainder": "mod", "and": "and_", "or": "or_"}.get(name, name)
    is_in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
    return f"operator.{name}" if _OPERATORS.fullmatch(name) and not is_in_place else "", is_reflected


@_constant
def _has_torch_values(tensor: Tensor) -> bool:
    return type(tensor._values) is TorchValues


@_constant
def _number_of(value: Any) -> int:
    if id(value) not in _NUMBERS:
        _NUMBERS[id(value)] = len(_OBJECTS)
        _OBJECTS.append(value)
    return _NUMBERS[id(value)]


@_constant
def _object(number: int) -> Any:
    return _OBJECTS[number]


@_constant
def _register(recipe: Recipe, is_on_gpu: bool) -> str:
    return library.register(Operation((_dense_results, recipe, _functions_in(recipe)), (), Programs(), is_on_gpu))


@_constant
def _note_of(key: str) -> Any:
    outline = library.entry_of(key).outline
    return outline and outline.note


def _functions_in(recipe: Any) -> tuple[Any, ...]:
    """A trace guards the variables that they read, and finds them only among an operation's static arguments."""
    if not isinstance(recipe, tuple):
        return ()
    if recipe[:1] == ("object",):
        return (found,) if callable(found := _OBJECTS[recipe[1]]) else ()
    return tuple(function for part in recipe for function in _functions_in(part))


def _follow(recipe: Recipe, arrays: Iterator[Any]) -> Any:
    """The value that a recipe stands for, on traced arrays or on PyTorch's."""
    match recipe:
        case ("array",):
            return next(arrays)
        case ("size",):
            return next(arrays).shape[0]
        case ("plain", value):
            return value
        case ("object", number):
            return _OBJECTS[number]
        case ("values", number):
            return _on_pattern(_OBJECTS[number], next(arrays))
        case ("call", name, arguments, keywords):
            return _call(name, _follow(arguments, arrays), _follow(keywords, arrays))
        case ("item", whole, *path):
            return functools.reduce(operator.getitem, path, _follow(whole, arrays))
    items = [_follow(part, arrays) for part in recipe[1:]]
    return slice(*items) if recipe[0] == "slice" else {"list": list, "tuple": tuple, "dict": dict}[recipe[0]](items)


def _call(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """A member is found by its name, since a traced tensor has its own."""
    kind, _, word = name.partition(".")
    if kind in ("function", "operator"):
        return (FUNCTIONS.get(name) or getattr(operator, word))(*arguments, **keywords)
    member = getattr(arguments[0], word)
    return member if kind == "property" else member(*arguments[1:], **keywords)


def _on_pattern(tensor: Tensor, source: Any) -> Any:
    """The tensor, with these values in the place of the PyTorch tensor that it follows."""
    moves = tensor._values.source[1]
    if not isinstance(source, Tracer):
        return Tensor._sharing(tensor._pattern, TorchValues(source, moves))
    if is_dense(tensor.format):
        raise SparsaTypeError("in one graph, pass a dense tensor as PyTorch's own")
    values: Any = source.reshape(-1)
    if moves and moves.sources is not None:
        values = values[moves.sources]
    if moves and moves.runs is not None:
        groups = np.repeat(np.arange(len(moves.runs)), np.diff(moves.runs, append=moves.gathered))
        values = sa.segment_sum(values, groups, len(moves.runs))
    if moves and moves.targets is not None:
        values = sa.segment_sum(values, moves.targets, tensor._pattern.value_count)
    return with_stored_values(source._trace.tensor_of(source._trace.lift(tensor.pattern)), values)


def _dense_results(recipe: Recipe, _: Any, constants: Any, arrays: Sequence[Any]) -> tuple[Any, Recipe]:
    results: list[Any] = []

    def note(value: Any, path: tuple[Any, ...]) -> Recipe:
        if isinstance(value, tuple | list):
            return "list" if isinstance(value, list) else "tuple", *(note(v, (*path, n)) for n, v in enumerate(value))
        if isinstance(value, dict):
            return "dict", *(("tuple", ("plain", key), note(item, (*path, key))) for key, item in value.items())
        if type(value) is SizeTracer:
            results.append(sa.zeros((value, 0)))
            return "size", len(results) - 1
        if type(value) in (*_PLAIN, int, float):
            return "plain", value
        if not isinstance(value, Tracer | Tensor | np.ndarray | np.generic):
            return "object", _number_of(value)
        if isinstance(value, Tensor | TensorTracer) and not is_dense(value.format):
            return "sparse", *path
        results.append(value)
        return "array", len(results) - 1

    return results, note(_follow(recipe, iter(arrays)), ())
