"""Operations as PyTorch's own: `sparsa::call` for graphs, and an autograd function for `torch.func`."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sparsa.array import interop
from sparsa.errors import SparsaTypeError, SparsaValueError, StaleOperandError
from sparsa.storage.values import checked_dtype
from sparsa.torch.recorded_operations import Operation, Outline


@dataclass
class Entry:
    """An operation that a graph names. A backward pass also has its forward one, and that one's number of arrays."""

    operation: Operation
    forward: tuple[Entry, int] | None = None
    outline: Outline | None = None  # which PyTorch has planned by
    derived: dict[Any, str] = field(default_factory=dict)


_ENTRIES: dict[str, Entry] = {}


def register(operation: Operation, forward: tuple[Entry, int] | None = None) -> str:
    """The key is random, so that a graph from another process never finds another's operation."""
    _ENTRIES[key := uuid.uuid4().hex] = Entry(operation, forward)
    return key


def entry_of(key: str) -> Entry:
    if key not in _ENTRIES:
        raise SparsaValueError("a graph with Sparsa's operators runs only in the process that made it")
    return _ENTRIES[key]


def _as_tensors(arrays: Sequence[Any]) -> list[torch.Tensor]:
    return [
        a.contiguous() if interop.is_torch(a) else interop.to_dense_torch(np.require(a, requirements="C"))
        for a in arrays
    ]


def _gpu_among(tensors: Sequence[torch.Tensor]) -> torch.device | None:
    return next((tensor.device for tensor in tensors if tensor.is_cuda), None)


def for_operation(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """What kernels read of each, whatever follows it. One with no elements may only stand for a size."""
    if (gpu := _gpu_among(tensors)) is None:
        return [*map(interop.memory_of, tensors)]
    with torch._C._DisableFuncTorch():
        plain = [torch.func.debug_unwrap(tensor).detach() for tensor in tensors]
        return [tensor if tensor.numel() else tensor.new_empty(tensor.shape, device=gpu) for tensor in plain]


def _require_unchanged(operation: Operation, arrays: Sequence[Any], stamp: int) -> None:
    if operation.stamp(arrays) != stamp:
        raise StaleOperandError(
            "an array or variable that is needed for a gradient has changed since the forward pass, or the function "
            "draws random numbers; call backward() first, and pass in what is drawn"
        )


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


@torch.library.custom_op("sparsa::call", mutates_args=())
def call(key: str, tensors: list[torch.Tensor], stamp: torch.Tensor | None, stamps: bool) -> list[torch.Tensor]:
    """The operation's results, and then its stamp if it `stamps`, or else zero. A backward pass checks that `stamp`."""
    entry, arrays = entry_of(key), for_operation(tensors)
    if entry.forward and stamp is not None:
        _require_unchanged(entry.forward[0].operation, arrays[: entry.forward[1]], int(stamp))
    planned = entry.outline and entry.outline.shapes([array.shape for array in arrays])
    results = [] if planned == [] else entry.operation.run(arrays)
    for result, shape, dtype in zip(results, planned or (), entry.outline.dtypes if entry.outline else ()):
        fits = len(shape) == result.ndim and all(size in (None, found) for size, found in zip(shape, result.shape))
        if checked_dtype(interop.numpy_dtype(result.dtype)) != dtype or not fits:
            raise SparsaTypeError("a result of Sparsa's has another shape or dtype than when PyTorch made its graph")
    return [*_as_tensors(results), torch.tensor(entry.operation.stamp(arrays) if stamps else 0)]


@call.register_fake
def _(key: str, tensors: list[torch.Tensor], stamp: torch.Tensor | None, stamps: bool) -> list[torch.Tensor]:
    entry = entry_of(key)
    entry.outline = outline = entry.operation.outline([*map(interop.zeros_like, tensors)])
    known = outline.shapes([tensor.shape for tensor in tensors])
    shapes = [[torch.library.get_ctx().new_dynamic_size() if size is None else size for size in own] for own in known]
    dtypes, gpu = [getattr(torch, dtype.name) for dtype in outline.dtypes], _gpu_among(tensors)
    results = [torch.empty(shape, dtype=dtype, device=gpu) for shape, dtype in zip(shapes, dtypes)]
    return [*results, torch.empty((), dtype=torch.int64)]


def _derived(key: str, how: Any, operation: Operation, count: int | None = None) -> str:
    entry = entry_of(key)
    if how not in entry.derived:
        entry.derived[how] = register(operation, None if count is None else (entry, count))
    return entry.derived[how]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ctx.key, ctx.stamps, ctx.inexact = inputs[0], inputs[3], [*map(_is_inexact, output)]
    ctx.save_for_backward(*inputs[1], output[-1])


def _gradients(
    ctx: Any, tensors: Sequence[Any], needs: Sequence[bool], cotangents: Sequence[Any], pull: Callable[..., Any]
) -> list[Any]:
    """`pull(wanted, given)` takes the numbers of the tensors that need a gradient, and the backward pass's operands."""
    wanted = tuple(number for number, is_wanted in enumerate(needs) if is_wanted)
    given = [*tensors, *(cotangent for cotangent, is_inexact in zip(cotangents, ctx.inexact) if is_inexact)]
    return [*map(dict(zip(wanted, pull(wanted, given))).get, range(len(tensors)))]


def _backward(ctx: Any, cotangents: list[torch.Tensor]) -> tuple[Any, ...]:
    *tensors, stamp = ctx.saved_tensors

    def pull(wanted: tuple[int, ...], given: list[torch.Tensor]) -> Any:
        pulled = entry_of(ctx.key).operation.pulled_back(len(tensors), wanted)
        key = _derived(ctx.key, ("gradient", wanted), pulled, len(tensors))
        return call(key, given, stamp if ctx.stamps else None, torch.is_grad_enabled())

    return None, _gradients(ctx, tensors, ctx.needs_input_grad[1], cotangents, pull), None, None


call.register_autograd(_backward, setup_context=_keep)


@call.register_vmap
def _(info: Any, axes: Any, key: str, tensors: list[torch.Tensor], stamp: Any, stamps: bool) -> tuple[Any, Any]:
    batched = _derived(key, ("batch", *axes[1]), entry_of(key).operation.batched(tuple(axes[1])))
    results = call(batched, tensors, None, stamps)
    return results, [*[0] * (len(results) - 1), None]


class Transformable(torch.autograd.Function):
    """PyTorch's custom operators have no forward mode, and `torch.func.grad` does not take their backward rule."""

    @staticmethod
    def forward(operation: Operation, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_as_tensors(operation.run(for_operation(tensors))))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.operation, *tensors = inputs
        ctx.inexact, ctx.stamp = [*map(_is_inexact, output)], ctx.operation.stamp([*map(interop.zeros_like, tensors)])
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        _require_unchanged(ctx.operation, [*map(interop.zeros_like, tensors)], ctx.stamp)

        def pull(wanted: tuple[int, ...], given: list[torch.Tensor]) -> Any:
            return transformable(ctx.operation.pulled_back(len(tensors), wanted), given)

        return None, *_gradients(ctx, tensors, ctx.needs_input_grad[1:], cotangents, pull)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        _require_unchanged(ctx.operation, [*map(interop.zeros_like, tensors)], ctx.stamp)
        moving = tuple(number for number, tensor in enumerate(tensors) if _is_inexact(tensor))
        pushed = ctx.operation.pushed_forward(len(tensors), moving)
        found = iter(transformable(pushed, [*tensors, *(tangents[number] for number in moving)]))
        return tuple(next(found) if is_inexact else None for is_inexact in ctx.inexact)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], operation: Operation, *tensors: torch.Tensor) -> tuple[Any, int]:
        return transformable(operation.batched(tuple(axes[1:])), tensors), 0


def transformable(operation: Operation, tensors: Sequence[torch.Tensor]) -> Any:
    return Transformable.apply(operation, *tensors)  # type: ignore[no-untyped-call]
