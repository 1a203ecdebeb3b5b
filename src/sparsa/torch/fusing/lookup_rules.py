"""PyTorch's lookups, bags, gathers and scatters, in Sparsa's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import sparsa as sa
from sparsa.torch.fusing.fx_values import UnsupportedError, Value, promoted
from sparsa.torch.fusing.translation import Role, rule
from sparsa.torch.maxima import find_winners, gather_winners, with_gradient_of

_SINGLE_INDEX = "an index with no dimensions gives a view"


def _table_objection(weight: Any, max_norm: Any, scale_grad_by_freq: bool, sparse: bool, **_: Any) -> str | None:
    if max_norm is not None:
        return "max_norm changes the table"
    if weight.requires_grad and (sparse or scale_grad_by_freq):
        return f"{'sparse' if sparse else 'scale_grad_by_freq'}=True asks for another kind of gradient"
    return None


def _padding(weight: Value, padding_idx: int | None) -> Any:
    return weight.shape[0] + padding_idx if padding_idx is not None and padding_idx < 0 else padding_idx


@rule(Role.LOOKUP, unless=_table_objection)
def _embedding(
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    rows = sa.take(weight.array, _ids(input))
    if padding_idx is None:
        return rows
    return sa.where((input.array == _padding(weight, padding_idx))[..., None], sa.stop_gradient(rows), rows)


@rule(Role.LOOKUP, unless=_table_objection)
def _embedding_bag(
    input: Value,
    weight: Value,
    offsets: Value | None = None,
    max_norm: None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    bounds: Any = offsets and offsets.array
    if offsets and not include_last_offset:
        bounds = sa.concatenate([bounds, sa.full((1,), input.shape[0], offsets.dtype)])
    weights, padding = per_sample_weights and per_sample_weights.array, _padding(weight, padding_idx)
    pooled = sa.embedding_bag(weight.array, _ids(input), bounds, mode=mode, weights=weights, padding_id=padding)
    if mode != "max":
        return pooled
    bags = weight.array, weights, input.array, bounds, padding
    return with_gradient_of(pooled, gather_winners(find_winners(pooled, *bags), *bags))


def _ids(index: Value) -> Any:
    if index.dtype not in (torch.int32, torch.int64):
        raise UnsupportedError(f"an index of {index.dtype}")
    return index.array


@rule(Role.LOOKUP)
def _index_select(input: Value, dim: int, index: Value) -> Any:
    return sa.take(input.array, _ids(index) if index.ndim else _ids(index)[None], dim)


def _key_objection(key: Any, **_: Any) -> str | None:
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8) for item in items):
        return "the size of the result depends on a mask"
    if any(isinstance(item, torch.Tensor) and not item.ndim for item in items):
        return _SINGLE_INDEX
    if not all(item is None or item is ... or isinstance(item, torch.Tensor | slice) for item in items):
        return "the index has a number or a list beside its tensors"
    return None


@rule(Role.LOOKUP, unless=_key_objection)
def _index(input: Value, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    if any(isinstance(item, Value) and not item.ndim for item in items):  # in a call that is unlike the example
        raise UnsupportedError(_SINGLE_INDEX)
    return input.array[tuple(_ids(item) if isinstance(item, Value) else item for item in items)]


def _varying(index: Value) -> tuple[list[int], Any]:
    """The dimensions along which an index was not expanded, and its ids along those."""
    _ids(index)
    if index.stretched is None:
        return list(range(index.ndim)), index.base
    axes = [axis for axis, size in enumerate(index.base.shape) if size != 1]
    return axes, index.base[tuple(slice(None) if axis in axes else 0 for axis in range(index.ndim))]


def _subscripts(rank: int, dim: int, axes: Sequence[int]) -> tuple[str, str]:
    """Index notation for an element, and for the one that `ids` send it to along `dim`."""
    plain = [f"i{axis}" for axis in range(rank)]
    looked_up = f"ids[{','.join(plain[axis] for axis in axes)}]" if axes else "ids[0]"
    return ",".join(plain), ",".join([*plain[:dim], looked_up, *plain[dim + 1 :]])


@rule(
    Role.LOOKUP, unless=lambda sparse_grad, **_: "sparse_grad=True asks for a sparse gradient" if sparse_grad else None
)
def _gather(input: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Any:
    axes, ids = _varying(index)
    plain, moved = _subscripts(input.ndim, input.axis(dim), axes)
    return sa.compute(f"y[{plain}] = x[{moved}]", x=input.array, ids=ids if axes else ids[None], shape=index.shape)


def _summed(input: Value, dim: int, axes: Sequence[int], ids: Any, source: Any) -> Any:
    """Zeros like the input, to which the source is added."""
    plain, moved = _subscripts(input.ndim, dim, axes)
    return sa.compute(f"y[{moved}] += x[{plain}]", x=source, ids=ids if axes else ids[None], shape=input.shape)


def _fold(input: Value, dim: int, axes: list[int], ids: Any, source: Any, reduce: str, include_self: bool) -> Any:
    if source.dtype != input.base.dtype:
        raise UnsupportedError("the source has another dtype")
    dim = input.axis(dim)

    def counts() -> Any:
        kept = sorted({*axes, dim})
        ones = sa.ones([source.shape[axis] for axis in kept], "int32")
        like = Value(ones, tuple(input.shape[axis] for axis in kept))
        counted = _summed(like, kept.index(dim), [*map(kept.index, axes)], ids, ones)
        return counted[tuple(slice(None) if axis in kept else None for axis in range(input.ndim))]

    if reduce in ("amax", "amin"):
        if not axes == [dim] == [0]:
            raise UnsupportedError(f"{reduce} of anything but whole rows")
        return _extreme(input.array, ids, source, counts() == 0, reduce, include_self)
    folded = _summed(input, dim, axes, ids, source)
    folded = folded + input.array if include_self and not input.is_zero else folded
    if reduce == "mean":
        folded = folded / sa.maximum(counts() + int(include_self), 1).astype(folded.dtype)
    return folded if include_self or input.is_zero else sa.where(counts() > 0, folded, input.array)


def _extreme(own: Any, ids: Any, source: Any, is_empty: Any, reduce: str, include_self: bool) -> Any:
    """Ties share the gradient. PyTorch counts the `own` value among them even if it is not included."""
    sign, better = (sa.positive, sa.maximum) if reduce == "amax" else (sa.negative, sa.minimum)
    count = own.shape[0]
    best = sign(sa.segment_max(sign(source), ids, count))
    best = sa.where(is_empty, own, better(best, own) if include_self else best)
    wins, keeps = (source == sa.take(best, ids)).astype(own.dtype), (own == best).astype(own.dtype)
    kept = own * keeps if include_self else sa.where(is_empty, own * keeps, 0)
    ties = sa.segment_sum(wins, ids, count) + keeps
    return with_gradient_of(best, (sa.segment_sum(source * wins, ids, count) + kept) / ties)


def _reduction_objection(input: Any, reduce: str, **_: Any) -> str | None:
    is_known = reduce == "sum" or (reduce in ("mean", "amax", "amin") and input.is_floating_point())
    return None if is_known else f"a scatter that takes the {reduce} of {input.dtype}"


@rule(Role.LOOKUP, unless=_reduction_objection)
def _scatter_reduce(input: Value, dim: int, index: Value, src: Value, reduce: str, *, include_self: bool = True) -> Any:
    return _fold(input, dim, *_varying(index), sa.full(index.shape, src.array), reduce, include_self)


@rule(Role.LOOKUP)
def _scatter_add(input: Value, dim: int, index: Value, src: Value) -> Any:
    return _scatter_reduce(input, dim, index, src, "sum")


@rule(Role.LOOKUP, unless=_reduction_objection)
def _index_reduce(
    input: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Any:
    return _fold(input, dim, [input.axis(dim)], _ids(index), source.array, reduce, include_self)


@rule(Role.LOOKUP)
def _index_add(input: Value, dim: int, index: Value, source: Value, *, alpha: Any = 1) -> Any:
    scaled = source if type(alpha) is int and alpha == 1 else Value(sa.multiply(*promoted(source, alpha)))
    return _index_reduce(input, dim, index, scaled, "sum")


def _put_objection(indices: Any, accumulate: bool, **_: Any) -> str | None:
    if not accumulate:
        return "which of two writes to one place wins is PyTorch's choice"
    return _key_objection(tuple(indices)) if len(indices) == 1 and indices[0].ndim == 1 else "it has several indices"


@rule(Role.LOOKUP, unless=_put_objection)
def _index_put(input: Value, indices: Sequence[Value], values: Value, accumulate: bool = False) -> Any:
    return _index_add(input, 0, indices[0], Value(sa.full((*indices[0].shape, *input.shape[1:]), values.array)))
