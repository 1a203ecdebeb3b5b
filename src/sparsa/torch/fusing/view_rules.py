"""PyTorch's views, casts, filled tensors and questions about shapes, in Sparsa's operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

import sparsa as sa
from sparsa.torch.fusing.fx_values import Value, common_dtype, is_literal, sizes
from sparsa.torch.fusing.translation import Role, rule


@rule(Role.VIEW, unless=lambda key, **_: None if _is_basic(key) else "the index has a list or a bool")
def _getitem(input: Value, key: Any) -> Any:
    return input.array[key]


def _is_basic(key: Any) -> bool:
    return all(map(_is_basic, key)) if type(key) is tuple else not isinstance(key, list | bool)


@rule(Role.VIEW)
def _unsqueeze(input: Value, dim: int) -> Any:
    return input.array[(*[slice(None)] * input.axis(dim, extra=1), None)]


@rule(Role.VIEW, unless=lambda dim, **_: None if type(dim) is int else "it has several dimensions")
def _squeeze(input: Value, dim: int) -> Any:
    return input.array[(*[slice(None)] * input.axis(dim), 0)] if input.shape[dim] == 1 else input


@rule(Role.VIEW, "view", "reshape", unless=lambda shape, **_: "it changes the dtype" if _has_dtype(shape) else None)
def _reshape(input: Value, *shape: Any) -> Any:
    wanted = sizes(shape)
    if input.ndim == 1 and [is_literal(size, -1) for size in wanted if not is_literal(size, 1)] == [True]:
        return input.array[tuple(None if size == 1 else slice(None) for size in wanted)]  # unlike a reshape, it fuses
    return input.array.reshape(wanted)


def _has_dtype(arguments: tuple[Any, ...]) -> bool:
    return any(isinstance(argument, torch.dtype) for argument in arguments)


@rule(Role.VIEW)
def _flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Any:
    start, end = input.axis(start_dim), input.axis(end_dim)
    return input.array.reshape((*input.shape[:start], -1, *input.shape[end + 1 :]))


@rule(Role.VIEW, "expand", "broadcast_to")
def _expand(input: Value, *shape: Any) -> Value:
    added = len(wanted := sizes(shape)) - input.ndim
    stretched = tuple(input.shape[n - added] if is_literal(size, -1) else size for n, size in enumerate(wanted))
    expanded = Value(input.base[(*[None] * added, ...)], stretched, input.is_zero)
    sa.full(stretched, input.array)  # checks the shapes, also for those who read only the base
    return expanded


@rule(Role.VIEW)
def _expand_as(input: Value, other: Value) -> Value:
    return _expand(input, other.shape)


@rule(Role.VIEW)
def _transpose(input: Value, dim0: int, dim1: int) -> Any:
    axes = list(range(input.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return sa.transpose(input.array, axes)


@rule(Role.VIEW)
def _t(input: Value) -> Any:
    return sa.transpose(input.array)


@rule(Role.VIEW)
def _permute(input: Value, *dims: Any) -> Any:
    return sa.transpose(input.array, sizes(dims))


@rule(Role.VIEW)
def _contiguous(input: Value) -> Value:
    return input


@rule(Role.VIEW, unless=lambda p, training, **_: "it draws PyTorch's random numbers" if training and p != 0 else None)
def _dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    return input


@rule(Role.VIEW)
def _detach(input: Value) -> Any:
    return sa.stop_gradient(input.array)


@rule(Role.VIEW, "to", "type_as")
def _to(input: Value, *targets: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    dtypes = [t.dtype if isinstance(t, Value) else t for t in targets if isinstance(t, Value | torch.dtype)]
    return input.to(dtype or next(iter(dtypes), input.dtype))


def _cast(dtype: torch.dtype) -> Callable[[Value], Any]:
    return lambda input: input.to(dtype)


for _name in "bool", "int", "long", "half", "bfloat16", "float", "double":
    rule(Role.VIEW, f"Tensor.{_name}")(_cast(getattr(torch, _name)))


@rule(Role.CREATION)
def _full(size: Any, fill_value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Value:
    element = sa.full((1,) * len(size), fill_value, dtype or common_dtype(fill_value))
    return Value(element, tuple(size), is_literal(fill_value, 0))


def _define_filled(name: str, number: int) -> None:
    def plain(*shape: Any, size: Any = None, dtype: torch.dtype | None = None, device: Any = None) -> Value:
        return _full(sizes(shape) if size is None else size, number, dtype=dtype or torch.get_default_dtype())

    def new(input: Value, *shape: Any, size: Any = None, dtype: torch.dtype | None = None, device: Any = None) -> Value:
        return plain(*shape, size=size, dtype=dtype or input.dtype)

    def like(input: Value, *, dtype: torch.dtype | None = None, device: Any = None) -> Value:
        return new(input, input.shape, dtype=dtype)

    rule(Role.CREATION, name)(plain)
    rule(Role.CREATION, f"new_{name}")(new)
    rule(Role.CREATION, f"{name}_like")(like)


_define_filled("zeros", 0)
_define_filled("ones", 1)


@rule(Role.CREATION)
def _new_full(input: Value, size: Any, fill_value: Any, *, dtype: torch.dtype | None = None) -> Value:
    return _full(size, fill_value, dtype=dtype or input.dtype)


def _range_objection(start: Any, end: Any, dtype: Any, **_: Any) -> str | None:
    are_integers = all(isinstance(bound, int | torch.SymInt | None) for bound in (start, end))
    return None if are_integers and dtype in (None, torch.int64) else "it is not a range of integers"


@rule(Role.CREATION, unless=_range_objection)
def _arange(start: Any, end: Any = None, *, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    if end is None or is_literal(start, 0):
        return sa.arange(start if end is None else end)
    return sa.arange(end - start) + start


def _repeat_objection(input: Any, counts: Any) -> str | None:
    pairs = zip(reversed(input.shape), reversed(sizes(counts)))
    return None if all(is_literal(size, 1) or is_literal(count, 1) for size, count in pairs) else "it tiles a dimension"


@rule(Role.ARITHMETIC, unless=_repeat_objection)
def _repeat(input: Value, *counts: Any) -> Any:
    own = (*[1] * (len(wanted := sizes(counts)) - input.ndim), *input.shape)
    return sa.full([size if is_literal(count, 1) else count for size, count in zip(own, wanted)], input.array)


def _join_objection(tensors: Any, **_: Any) -> str | None:
    return None if len({tensor.ndim for tensor in tensors}) == 1 else "its tensors differ in their dimensions"


@rule(Role.ARITHMETIC, "cat", "concat", "concatenate", unless=_join_objection)
def _cat(tensors: Sequence[Value], dim: int = 0) -> Any:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return sa.concatenate([tensor.to(dtype) for tensor in tensors], dim)


@rule(Role.ARITHMETIC)
def _stack(tensors: Sequence[Value], dim: int = 0) -> Any:
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return sa.stack([tensor.to(dtype) for tensor in tensors], dim)


@rule(Role.QUERY, "size.Size")
def _shape(sizes: Sequence[Any]) -> Any:
    return tuple(sizes)


@rule(Role.QUERY)
def _size(input: Value, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


@rule(Role.QUERY, unless=lambda name, **_: None if name in ("shape", "ndim", "dtype", "device") else "unknown")
def _getattr(input: Value, name: str) -> Any:
    return "cpu" if name == "device" else getattr(input, name)


def _on_sizes(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda left, right: function(left, right)


for _name in "getitem", "add", "sub", "mul", "floordiv":
    rule(Role.QUERY, f"size.{_name}")(_on_sizes(getattr(operator, _name)))
