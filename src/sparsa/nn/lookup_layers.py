"""Layers that look up rows in a table, which takes memory only where it has been used."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.type_aliases import ArrayResult, DTypeLike, TensorLike
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Number, apply, cast, indices_for
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import reductions, ufuncs
from sparsa.ops.lookups import embedding_bag, row_element, take
from sparsa.ops.products import einsum
from sparsa.optim.parameter import Parameter
from sparsa.storage.checks import checked_integer
from sparsa.tracing.terms import typed
from sparsa.transforms.grad import stop_gradient
from sparsa.transforms.jit import jit

_PADDING = -1
_SEEDS = itertools.count()


def _table(rows: Any, width: Any, std: float, seed: int | None, dtype: Any, weight: Any) -> Parameter:
    shape = checked_integer(rows, "the number of rows"), checked_integer(width, "width")
    if weight is None:
        return Parameter.normal(shape, std, next(_SEEDS) if seed is None else seed, dtype)
    table = weight if isinstance(weight, Parameter) else Parameter(weight)
    if table.shape != shape:
        raise SparsaValueError(f"weight has shape {table.shape}, and the layer needs {shape}")
    return table


def _require_batch(table: Any, batch: Any, *unused: Any) -> None:
    if any(argument is not None for argument in unused):
        raise SparsaTypeError("a sparse batch carries its own rows and values, so it takes no other argument")
    if batch.ndim != 2 or batch.example_shape[1] != table.example_shape[0]:
        raise SparsaValueError(
            f"the batch has shape {batch.example_shape}, and must have a column for each of the table's "
            f"{table.example_shape[0]} rows"
        )


@jit
def _look_up(table: Any, ids: Any) -> Any:
    if ids.is_sparse:
        _require_batch(table, ids)
        return einsum("ij,jk->ijk", ids, table)
    if ids.dtype.kind not in "iu":
        raise SparsaTypeError(f"ids must be integers, not {ids.dtype}")
    if ids.dtype.kind == "u":  # it has no -1, though its largest would be cast to that
        return take(table, ids)
    *places, column = indices_for([*ids.sizes, table.sizes[1]])
    id = cast(ids.at(places).expression, INDEX_DTYPE)
    is_padding = apply("equal", id, Number(INDEX_DTYPE, _PADDING))
    value = apply("where", is_padding, Number(table.dtype, 0), row_element(table, id, is_padding, [column]))
    return ids._trace.define([*places, column], typed(value))


@jit
def _pool(table: Any, ids: Any, offsets: Any, weights: Any, mode: str) -> Any:
    if not ids.is_sparse:
        padding = None if ids.dtype.kind == "u" else _PADDING
        return embedding_bag(table, ids, offsets, mode=mode, weights=weights, padding_id=padding)
    _require_batch(table, ids, offsets, weights)
    if mode == "max":
        return reductions.max(einsum("ij,jk->ijk", ids, table), axis=1, stored=True).to_numpy()
    total = ids @ table
    if mode == "sum":
        return total
    # A batch of bare ids holds a two where an id came twice.
    counts = reductions.sum(ids if ids.kind is None else ids.pattern, axis=1, keepdims=True).to_numpy()
    return total / ufuncs.maximum(counts, 1).astype(total.dtype)


@jit
def _affine(table: Any, bias: Any, batch: Any, values: Any) -> Any:
    if batch.is_sparse or batch.dtype.kind not in "iu":
        _require_batch(table, batch, values)
        total = (batch if batch.kind is None else stop_gradient(batch)) @ table
    else:
        total = _pool(table, batch, None, stop_gradient(values), "sum")
    return total if bias is None else total + bias


class _Layer:
    """Keeps an assignment to `weight` or `bias` from parting the layer from the optimizer that trains it."""

    weight: Parameter

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("weight", "bias") or name not in vars(self) or value is vars(self)[name]:
            super().__setattr__(name, value)
            return
        old = vars(self)[name]
        if value is None and name == "weight":
            raise SparsaTypeError("a layer's weight cannot be None")
        shape = self.weight.shape[name == "bias" :]
        if value is not None and (given := tuple(np.shape(value))) != shape:
            raise SparsaValueError(f"{name} has shape {given}, and the layer needs {shape}")
        if old is not None and value is not None and not isinstance(value, Parameter):
            old[...] = value
        elif (self.weight if old is None else old)._optimizers:
            raise SparsaValueError(
                f"an optimizer trains this layer, and would not follow a new {name}; "
                f"set it before making the optimizer, or copy values with layer.{name}[...] = values"
            )
        else:
            super().__setattr__(name, value if value is None or isinstance(value, Parameter) else Parameter(value))


class Embedding(_Layer):
    """A lookup table with a row of `width` numbers for each id. Call it with ids in any shape, where -1 gives zeros.

    Parameters
    ----------
    rows, width
        The table's shape. A row takes memory when it is first used.
    std
        The standard deviation of the normal numbers that the table starts as.
    seed
        Without one, each new layer takes the next of a sequence that every process repeats.
    dtype
        A real float type.
    weight
        The table to use instead of a new one: a `Parameter`, or an array to share, such as a `np.memmap`.

    Examples
    --------
    >>> table = np.array([[1.0, 2], [3, 4], [5, 6]])
    >>> sa.nn.Embedding(3, 2, weight=table)([2, -1])
    array([[5., 6.],
           [0., 0.]])
    """

    def __init__(
        self,
        rows: int,
        width: int,
        *,
        std: float = 1.0,
        seed: int | None = None,
        dtype: DTypeLike = np.float32,
        weight: TensorLike | None = None,
    ) -> None:
        self.weight = _table(rows, width, std, seed, dtype, weight)

    def parameters(self) -> list[Parameter]:
        """The table."""
        return [self.weight]

    def __call__(self, ids: TensorLike) -> ArrayResult:
        """The row for each id, in any shape, and zeros for -1. A sparse batch gives a row at each of its entries."""
        return _look_up(self.weight, _as_operand(ids))

    def __repr__(self) -> str:
        return f"Embedding{self.weight.shape}"


class EmbeddingBag(_Layer):
    """As `Embedding`, but gives the sum, mean or maximum of the rows in each bag. An empty bag gives zeros.

    A bag is a row of a sparse batch, a row of ids padded with -1, or `ids[offsets[b]:offsets[b + 1]]`.

    Parameters
    ----------
    rows, width, std, seed, dtype, weight
        As for `Embedding`.
    mode
        "sum", "mean" or "max".

    Examples
    --------
    >>> table = np.array([[1.0, 2], [3, 4], [5, 6]])
    >>> sa.nn.EmbeddingBag(3, 2, weight=table)([[0, 2], [1, -1]])
    array([[6., 8.],
           [3., 4.]])
    """

    def __init__(
        self,
        rows: int,
        width: int,
        mode: str = "sum",
        *,
        std: float = 1.0,
        seed: int | None = None,
        dtype: DTypeLike = np.float32,
        weight: TensorLike | None = None,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise SparsaValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        self.weight, self.mode = _table(rows, width, std, seed, dtype, weight), mode

    def parameters(self) -> list[Parameter]:
        """The table."""
        return [self.weight]

    def __call__(
        self, ids: TensorLike, offsets: TensorLike | None = None, weights: TensorLike | None = None
    ) -> ArrayResult:
        """A bag is a row of a sparse batch, a row of ids padded with -1, or `ids[offsets[b]:offsets[b + 1]]`.

        The batch's values, or `weights` in the shape of `ids`, scale the rows.
        """
        return _pool(self.weight, *map(_as_operand, (ids, offsets, weights)), self.mode)

    def __repr__(self) -> str:
        return f"EmbeddingBag{(*self.weight.shape, self.mode)}"


class SparseInputLinear(_Layer):
    """`batch @ weight + bias`, where `weight` is features x width. No gradient goes to the batch.

    Call it with a matrix that has a column for each feature; or with ids padded with -1, and perhaps their `values`.

    Parameters
    ----------
    features, width
        The numbers of inputs and outputs.
    bias
        Whether it has a bias, which starts at zero.
    std
        The standard deviation of the first weights. By default it is zero for one output, and 0.01 for several, which
        tells them apart.
    seed, dtype, weight
        As for `Embedding`.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> table = np.array([[1.0, 2], [3, 4], [5, 6]])
    >>> sa.nn.SparseInputLinear(3, 2, weight=table)(A)
    array([[11., 14.],
           [ 9., 12.]])
    """

    def __init__(
        self,
        features: int,
        width: int,
        bias: bool = True,
        *,
        std: float | None = None,
        seed: int | None = None,
        dtype: DTypeLike = np.float32,
        weight: TensorLike | None = None,
    ) -> None:
        std = 0.01 * (checked_integer(width, "width") > 1) if std is None else std
        self.weight = _table(features, width, std, seed, dtype, weight)
        zeros = Parameter.zeros(self.weight.shape[1], self.weight.dtype) if bias else None
        self.bias = zeros if zeros is None or self.weight.device == "cpu" else zeros.to(self.weight.device)

    def parameters(self) -> list[Parameter]:
        """The weight, and then the bias if there is one."""
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def __call__(self, batch: TensorLike, values: TensorLike | None = None) -> ArrayResult:
        """The batch is a matrix with a column for each feature; or ids padded with -1, and their `values` or ones."""
        return _affine(self.weight, self.bias, _as_operand(batch), _as_operand(values))

    def __repr__(self) -> str:
        return f"SparseInputLinear({self.weight.shape[0]}, {self.weight.shape[1]}, bias={self.bias is not None})"


def _as_operand(value: Any) -> Any:
    """`jit` would take a list for many arguments."""
    return interop.value_array(value, "the batch") if isinstance(value, list | tuple) else value
