"""Lookups in PyTorch's autograd, whose tables get row-sparse gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import sparsa as sa
from sparsa.array import interop
from sparsa.array.interop import as_torch, for_kernels, to_dense_torch
from sparsa.backends.cpu.runtime.settings import thread_count
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.lookups import pool_bags
from sparsa.torch.maxima import find_winners, gather_winners
from sparsa.torch.sparse_gradients import add_by_id, sparse_rows, to_sparse_rows
from sparsa.torch.tables import raw, readable

_ROWS, _BAGS = sa.Format("csr"), sa.Format("(i, j) -> (i: dense, j: compressed(nonunique))")

# Given a lookup's node and the arguments of `pulled` after the table, it says whether it took the table's gradient.
Deferral = Callable[[Any, tuple[Any, ...]], bool]


def _pooled(table: Any, weights: Any, ids: Any, offsets: Any, padding: Any, mode: str, blocks: Any) -> Any:
    return pool_bags(table, ids, mode, offsets=offsets, weights=weights, padding_id=padding, blocks=blocks)


def pulled(
    table: Any, weights: Any, ids: Any, offsets: Any, winners: Any, padding: Any, mode: str, cotangent: Any
) -> Any:
    bags, blocks = (table, weights, ids, offsets, padding), cotangent.shape[1] if cotangent.ndim == 3 else None
    return sa.sum((gather_winners(winners, *bags) if mode == "max" else _pooled(*bags, mode, blocks)) * cotangent)


_table_gradient = sa.jit(sa.grad(pulled, 0, sparse=True))
_weights_gradient = sa.jit(sa.grad(pulled, 1))
_dense_gradient = sa.jit(sa.grad(pulled, 0))
_find_winners = sa.jit(find_winners)
_threads = functools.cache(thread_count)


def _in_layout(rows: sa.Tensor, is_sparse: bool) -> torch.Tensor:
    gradient = to_sparse_rows(rows)
    return gradient if is_sparse else gradient.to_dense()


class _Spread(torch.autograd.Function):
    """A table's gradient from its distinct rows. PyTorch's own sparse tensors would drop higher derivatives."""

    @staticmethod
    def forward(context: Any, values: torch.Tensor, ids: torch.Tensor, shape: Sequence[int], is_sparse: bool) -> Any:
        context.save_for_backward(ids)
        gradient = sparse_rows(ids.to(torch.int64, copy=True), values.clone(), shape)
        return gradient if is_sparse else gradient.to_dense()

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        return look_up(cotangent.to_dense(), context.saved_tensors[0], None, False), None, None, None


_spread: Any = _Spread.apply


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: torch.Tensor, ids: torch.Tensor, padding: int | None, is_sparse: bool) -> Any:
        context.save_for_backward(ids)
        context.settings = tuple(table.shape), padding, is_sparse
        rows = sa.take(readable(table), ids.reshape(-1) if ids.is_cuda else ids.reshape(-1).numpy())
        return as_torch(rows.reshape(*ids.shape, table.shape[1]))

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        (shape, padding, is_sparse), ids = context.settings, context.saved_tensors[0].reshape(-1)
        cotangent = cotangent.reshape(len(ids), shape[1])
        if padding is not None:
            ids, cotangent = ids[kept := ids.long() != padding], cotangent[kept]
        if torch.is_grad_enabled():  # with `create_graph`
            distinct, places = ids.unique(return_inverse=True)
            rows = sa.segment_sum(cotangent, places, len(distinct))
            return _spread(rows, distinct, shape, is_sparse), None, None, None
        return _in_layout(add_by_id(ids, cotangent.contiguous(), shape), is_sparse), None, None, None


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        table: torch.Tensor,
        weights: Any,
        ids: Any,
        offsets: Any,
        padding: Any,
        mode: str,
        is_sparse: bool,
        is_recorded: bool,
        deferral: Deferral | None,
        blocks: int | None,
    ) -> Any:
        # Only the weights' gradient reads the table's values, so only then must they stay as they are.
        context.save_for_backward(weights, ids, offsets, table if context.needs_input_grad[1] else None)
        bags, values = (
            (for_kernels(weights), for_kernels(ids), for_kernels(offsets), padding),
            raw(table),
        )
        pooled = _pooled(readable(table), *bags, mode, blocks)  # which brings these rows of `values` up to date
        winners = _find_winners(pooled, for_kernels(values), *bags) if mode == "max" and is_recorded else None
        context.settings, context.deferral = (values, winners, padding, mode, is_sparse), deferral
        return as_torch(pooled)

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        if torch.is_grad_enabled():  # with `create_graph`
            return *_recorded_gradients(context, cotangent), *[None] * 8
        table, winners, padding, mode, is_sparse = context.settings
        arrays = map(for_kernels, (table, *context.saved_tensors[:3]))
        arguments = *arrays, winners, padding, mode, for_kernels(cotangent.contiguous())
        is_stored = context.needs_input_grad[0] and not (context.deferral and context.deferral(context, arguments[1:]))
        return (
            _in_layout(_table_gradient(*arguments), is_sparse) if is_stored else None,
            as_torch(_weights_gradient(*arguments)) if context.needs_input_grad[1] else None,
            *[None] * 8,
        )


def _recorded_gradients(context: Any, cotangent: torch.Tensor) -> tuple[Any, Any]:
    """They are taken on a table of a padding row and the rows in use, so the table's derivatives keep their layout."""
    (values, winners, padding, mode, is_sparse), (weights, ids, offsets, table) = (
        context.settings,
        context.saved_tensors,
    )
    is_kept = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids.long() != padding
    distinct, inverse = ids[is_kept].unique(return_inverse=True)
    places = torch.zeros_like(ids, dtype=torch.int64).masked_scatter(is_kept, inverse + 1)
    rows = look_up(values if table is None else table, distinct, None, is_sparse)
    arguments = torch.nn.functional.pad(rows, (0, 0, 1, 0)), weights, places, offsets, winners, 0, mode, cotangent
    wants_table, wants_weights = context.needs_input_grad[:2]
    return (
        _spread(_dense_gradient(*arguments)[1:], distinct, values.shape, is_sparse) if wants_table else None,
        _weights_gradient(*arguments) if wants_weights else None,
    )


def look_up(table: torch.Tensor, ids: torch.Tensor, padding: int | None, is_sparse: bool) -> torch.Tensor:
    """The row `padding` is read like any other, but gets no gradient."""
    rows: torch.Tensor = _LookUp.apply(table, ids, padding, is_sparse)  # type: ignore[no-untyped-call]
    return rows


def pool(
    table: torch.Tensor,
    ids: Any,
    offsets: Any,
    weights: Any,
    padding: int | None,
    mode: str,
    is_sparse: bool,
    deferral: Deferral | None = None,
    blocks: int | None = None,
) -> torch.Tensor:
    """As `sa.embedding_bag`, except that the first of tied maxima gets all of the gradient.

    With a number of `blocks` of equally many bags, bag `b` of block `t` goes to `result[b, t]`.
    """
    if blocks and (blocks < _threads() or mode == "max"):  # threads take whole blocks; winners go by a bag's number
        flat = pool(table, ids, offsets, weights, padding, mode, is_sparse, deferral)
        return flat.view(blocks, len(flat) // blocks, flat.shape[1]).transpose(0, 1)
    weights = None if weights is None else weights.to(table.dtype)
    is_recorded = interop.wants_gradient(table) or interop.wants_gradient(weights)
    options = padding, mode, is_sparse, is_recorded, deferral, blocks
    bags: torch.Tensor = _Pool.apply(table, weights, ids, offsets, *options)  # type: ignore[no-untyped-call]
    return bags


def is_sparse_batch(batch: Any) -> bool:
    return isinstance(batch, sa.Tensor) or interop.is_scipy(batch) or interop.is_sparse_torch(batch)


def as_bags(batch: Any) -> Any:
    """A checked SciPy CSR matrix, in which a tensor's repeated ids are still apart, as a mean or a maximum needs."""
    tensor = (batch if isinstance(batch, sa.Tensor) else sa.asarray(batch)).to("cpu")
    matrix = (tensor if tensor.format == _ROWS else tensor.asformat(_BAGS)).to_scipy().tocsr()
    if not tensor._values.adopts:
        return matrix
    counts = matrix.data.astype(np.int64)  # it was made of bare ids, and holds a two where one came twice
    starts = np.concatenate([[0], counts.cumsum()])[matrix.indptr]
    return type(matrix)((np.ones(starts[-1]), matrix.indices.repeat(counts), starts), matrix.shape)


def _beside(tensor: torch.Tensor, table: torch.Tensor | None) -> torch.Tensor:
    return tensor if table is None else tensor.to(table.device)


def bags_of(batch: Any, rows: int, table: torch.Tensor | None = None) -> tuple[Any, Any, Any]:
    """The ids, offsets and weights of a sparse matrix with a column for each row of a table.

    They are put on the `table`'s device, unless the matrix is PyTorch's.
    """
    if len(batch.shape) != 2 or batch.shape[1] != rows:
        raise SparsaValueError(
            f"the batch has shape {tuple(batch.shape)}, and must have a column for each of the table's {rows} rows"
        )
    if isinstance(batch, torch.Tensor):
        batch = batch if batch.layout == torch.sparse_csr else batch.to_sparse().coalesce().to_sparse_csr()
        return batch.col_indices(), batch.crow_indices(), batch.values()
    if getattr(batch, "requires_grad", False):
        places, ids = to_dense_torch(batch.coords)
        places, order = places.sort(stable=True)
        bags = ids[order], torch.searchsorted(places, torch.arange(len(batch) + 1)), batch.values[order]
    else:
        matrix = as_bags(batch)
        bags = to_dense_torch(matrix.indices), to_dense_torch(matrix.indptr), to_dense_torch(matrix.data)
    return _beside(bags[0], table), _beside(bags[1], table), _beside(bags[2], table)


def checked_ids(ids: Any, name: str = "the ids", table: torch.Tensor | None = None) -> torch.Tensor:
    """An array is copied, to the `table`'s device, since autograd would not notice a later change to it."""
    if not isinstance(ids, torch.Tensor):
        ids = _beside(to_dense_torch(interop.value_array(ids, name).copy()), table)
    if ids.layout != torch.strided or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise SparsaTypeError(f"{name} must be dense integers, not {ids.dtype} of {ids.layout}")
    checked: torch.Tensor = ids
    return checked


def checked_bags(
    input: Any,
    offsets: Any,
    weights: Any,
    rows: int,
    mode: str,
    has_last_offset: bool,
    table: torch.Tensor | None = None,
) -> tuple[Any, Any, Any]:
    """The arguments of PyTorch's `EmbeddingBag`, or a sparse batch, as the ids, offsets and weights of `pool`."""
    if is_sparse_batch(input):
        if offsets is not None or weights is not None:
            raise SparsaTypeError("a sparse batch carries its own offsets and weights, so it takes no other argument")
        return bags_of(input, rows, table)
    if weights is not None and mode != "sum":
        raise SparsaValueError(f"per_sample_weights needs mode='sum', not {mode!r}")
    if isinstance(input, torch.Tensor) and input.is_nested:
        jagged: Any = input
        return checked_ids(jagged.values()), jagged.offsets(), None if weights is None else weights.values()
    ids = checked_ids(input, table=table)
    if ids.ndim != (2 if offsets is None else 1):
        raise SparsaValueError(
            f"the ids must be 1-D with offsets, or 2-D without, and have shape {tuple(ids.shape)} "
            f"{'without' if offsets is None else 'with'} them"
        )
    if offsets is None:
        return ids, None, weights
    if (offsets := checked_ids(offsets, "offsets", table)).ndim != 1:
        raise SparsaValueError(f"offsets must be 1-D, and has shape {tuple(offsets.shape)}")
    if not has_last_offset:
        offsets = torch.cat([offsets.long(), offsets.new_full((1,), len(ids), dtype=torch.int64)])
    return ids, offsets, weights
