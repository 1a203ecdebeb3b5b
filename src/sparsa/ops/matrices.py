"""NumPy's and SciPy's matrix functions. Each is an `einsum`, with slices or a reshape around it."""

from __future__ import annotations

import functools
import string
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from sparsa.array.constructors import asarray, optional_dtype
from sparsa.array.type_aliases import ArrayResult, AxisLike, DTypeLike, TensorLike
from sparsa.compiler.formats.format import AnyFormat
from sparsa.compiler.notation.promotion import sum_dtype
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaValueError
from sparsa.ops import creation, structural, ufuncs
from sparsa.ops.assembling import from_coo
from sparsa.ops.placement import as_program
from sparsa.ops.products import einsum, matmul
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axis
from sparsa.tracing.number_tracers import NumberTracer, SizeTracer, derived_size
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import Tracer

_LETTERS = string.ascii_letters


def conjugated(x: Any) -> Any:
    """Unlike `conj`, this leaves bools as they are."""
    return ufuncs.conj(x) if "complex" in str(x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype) else x


def dot(a: TensorLike, b: TensorLike) -> ArrayResult:
    """NumPy's `dot`, at any rank: the sum over the last dimension of `a` and the last but one of `b`.

    Parameters
    ----------
    a, b
        Dense or sparse arrays, or numbers. For vectors and matrices this is `a @ b`, and for a number `a * b`.

    Returns
    -------
    ndarray or Tensor
        As for `tensordot`.

    Examples
    --------
    >>> sa.dot(sa.eye(2), np.ones((4, 2, 3))).shape
    (2, 4, 3)
    """
    ranks = np.ndim(a), np.ndim(b)  # type: ignore[arg-type]
    if not all(ranks):
        return ufuncs.multiply(a, b)
    return matmul(a, b) if max(ranks) <= 2 else tensordot(a, b, (-1, -min(2, ranks[1])))


def tensordot(a: TensorLike, b: TensorLike, axes: SupportsIndex | Sequence[AxisLike] = 2) -> ArrayResult:
    """The sum of products over pairs of dimensions, as in NumPy.

    Parameters
    ----------
    a, b
        Dense or sparse arrays.
    axes
        The dimensions of `a` and those of `b` that are summed; or how many, of the last of `a` and the first of `b`.

    Returns
    -------
    ndarray or Tensor
        It has the other dimensions of `a`, then those of `b`. As in SciPy, a sum with a dense operand is dense;
        `einsum` keeps such a result sparse where it can.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.tensordot(A, A, (1, 1)).to_numpy()
    array([[5., 0.],
           [0., 9.]])
    """
    if np.iterable(axes):
        sides = [tuple(checked_integer(n, "axis") for n in (own if np.iterable(own) else [own])) for own in axes]
    elif (count := checked_integer(axes, "axes")) >= 0:
        sides = [tuple(range(-count, 0)), tuple(range(count))]
    else:
        sides = []
    if len(sides) != 2 or len(sides[0]) != len(sides[1]):
        raise SparsaValueError(f"the two axes lists/tuples must be of the same length, or axes a count; not {axes!r}")
    return call(_tensordot, tuple(sides), (a, b), "ab")


def _tensordot(trace: Trace, left: Sequence[int], right: Sequence[int], a: Tracer, b: Tracer) -> Any:
    left, right = ([checked_axis(axis, x.ndim) for axis in own] for own, x in ((left, a), (right, b)))
    if len(set(left)) + len(set(right)) < 2 * len(left):
        raise SparsaValueError(f"the axes {left} and {right} name a dimension twice")
    first, second = _LETTERS[: a.ndim], list(_LETTERS[a.ndim : a.ndim + b.ndim])
    for one, other in zip(left, right):
        if a.example_shape[one] != b.example_shape[other]:  # einsum would stretch a size of one
            raise SparsaValueError(
                f"the shapes {a.example_shape} and {b.example_shape} are not aligned for n-D dot: the sizes of the "
                f"corresponding axes must match, and axis {one} differs from axis {other}"
            )
        second[other] = first[one]
    kept = "".join(letter for letter in [*first, *second] if (letter in first) != (letter in second))
    stays_sparse = not left or (a.is_sparse and b.is_sparse)
    return einsum(f"{first},{''.join(second)}->{kept}", a, b, format=None if stays_sparse else "dense")


def kron(a: TensorLike, b: TensorLike, format: str | AnyFormat | None = None) -> ArrayResult:
    """The Kronecker product, at any rank: each element of `a` becomes a block, which is that element times `b`.

    Parameters
    ----------
    a, b
        Dense or sparse arrays.
    format
        The result's. By default a sparse matrix is `csr`.

    Returns
    -------
    ndarray or Tensor
        Sparse if either operand is, with an entry for each pair of their stored entries.

    Examples
    --------
    >>> sa.kron(sa.eye(2), [[1.0, 2.0]]).to_numpy()
    array([[1., 2., 0., 0.],
           [0., 0., 1., 2.]])
    """
    result = as_program(_kron, [a, b])
    if format is None:
        return result
    return (result if isinstance(result, Tracer) else asarray(result)).asformat(format)


def _kron(a: Any, b: Any) -> Any:
    rank = max(a.ndim, b.ndim)
    outer, inner = _LETTERS[rank - a.ndim : rank], _LETTERS[2 * rank - b.ndim : 2 * rank]
    order = "".join(c for pair in zip(_LETTERS[:rank], _LETTERS[rank:]) for c in pair if c in outer + inner)
    sizes = ((*[1] * (rank - x.ndim), *x.shape) for x in (a, b))
    return structural.reshape(einsum(f"{outer},{inner}->{order}", a, b), [m * n for m, n in zip(*sizes)])


def block_diag(
    blocks: Iterable[TensorLike], format: str | AnyFormat | None = None, dtype: DTypeLike | None = None
) -> ArrayResult:
    """A sparse matrix with the blocks along its diagonal, as for a batch of graphs.

    Parameters
    ----------
    blocks
        Dense or sparse matrices. A vector or a number is one row. Every element of a dense block is stored.
    format
        By default `csr`.
    dtype
        By default the blocks' common one.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.block_diag([sa.eye(2), [[3.0, 4.0]]]).to_numpy()
    array([[1., 0., 0., 0.],
           [0., 1., 0., 0.],
           [0., 0., 3., 4.]])
    """
    if not np.iterable(blocks) or not (blocks := list(blocks)):
        raise SparsaValueError("block_diag takes a sequence of at least one block")
    trace, height, width, rows, columns, values = CURRENT.get(), 0, 0, [], [], []
    for number, given in enumerate(blocks):
        block: Any = trace.lift(given) if trace else asarray(given, copy=False)
        if block.ndim > 2:
            raise SparsaValueError(f"block {number} has {block.ndim} dimensions, and must have at most 2")
        block = block if block.ndim == 2 else block.reshape(1, -1)
        if trace and not block.is_sparse:
            places = divmod(creation.arange(block.size), ufuncs.maximum(block.shape[1], 1))
            values.append(block.reshape(-1))
        else:
            places = block.coords
            values.append(block.values)
        rows.append(places[0] + height)
        columns.append(places[1] + width)
        height, width = height + block.shape[0], width + block.shape[1]
    row, column, value = map(structural.concatenate, (rows, columns, values))
    return from_coo([row, column], value, shape=(height, width), format=format, dtype=dtype)


def diagonal(
    x: TensorLike, offset: SupportsIndex = 0, axis1: SupportsIndex = 0, axis2: SupportsIndex = 1
) -> ArrayResult:
    """The elements `x[i, i + offset]`, as in NumPy and SciPy.

    Parameters
    ----------
    x
        A dense or sparse array of at least two dimensions.
    offset
        0 is the main diagonal, and positive ones lie above it.
    axis1, axis2
        The dimensions of the rows and of the columns. The diagonal takes their place, after any others.

    Returns
    -------
    ndarray
        A dense copy.

    Examples
    --------
    >>> sa.diagonal(sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr"))
    array([1., 3.])
    """
    return _along_diagonal(x, offset, axis1, axis2, False, None)


def trace(
    x: TensorLike,
    offset: SupportsIndex = 0,
    axis1: SupportsIndex = 0,
    axis2: SupportsIndex = 1,
    dtype: DTypeLike | None = None,
) -> ArrayResult:
    """The sum of a diagonal, as in NumPy and SciPy.

    Parameters
    ----------
    x, offset, axis1, axis2
        As for `diagonal`.
    dtype
        As for `sum`.

    Returns
    -------
    ndarray
        A NumPy scalar for a matrix.

    Examples
    --------
    >>> sa.trace(sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr"))
    np.float64(4.0)
    """
    return _along_diagonal(x, offset, axis1, axis2, True, optional_dtype(dtype))


def _along_diagonal(x: Any, offset: Any, axis1: Any, axis2: Any, is_summed: bool, dtype: Any) -> Any:
    axes = checked_integer(axis1, "axis1"), checked_integer(axis2, "axis2")
    offset = offset if isinstance(offset, Tracer) else checked_integer(offset, "offset")
    is_main = not isinstance(offset, Tracer) and not offset
    return call(_diagonal, (axes, is_main, is_summed, dtype), (x, offset), ("x", "offset"))


def _diagonal(
    trace: Trace, axes: Sequence[int], is_main: bool, is_summed: bool, dtype: Any, x: Any, offset: Any
) -> Any:
    if x.ndim < 2:
        raise SparsaValueError(f"a diagonal requires two dimensions, and there are {x.ndim}")
    row, column = (checked_axis(axis, x.ndim) for axis in axes)
    if row == column:
        raise SparsaValueError(f"axis1 and axis2 are both dimension {row}")
    if not (isinstance(offset, NumberTracer) and offset.is_integer):
        offset.as_size("offset")  # raises, with the cause
    x = x.transpose([*(axis for axis in range(x.ndim) if axis not in (row, column)), row, column])
    x = x.astype(dtype or sum_dtype(x.dtype)) if is_summed else x
    (height, width), kept = x.shape[-2:], "" if is_summed else "i"
    if is_main and height == width:
        return einsum(f"...ii->...{kept}", x, format="dense")
    if height > width:
        x, height, width, offset = x.mT, width, height, -offset
    derive = functools.partial(derived_size, trace)
    lift: Any = trace.lift
    first, room = lift(-offset), lift(width - offset)
    top: Any = SizeTracer(trace, derive("maximum", first.symbol(), 0))
    end: Any = SizeTracer(trace, derive("maximum", derive("minimum", height.symbol(), room.symbol()), 0))
    if x.is_sparse:  # one pass over the entries, where a slice would copy them
        is_on = creation.arange(width) - creation.arange(height)[:, None] == offset
        sums = einsum(f"...ij->...{kept}", ufuncs.where(is_on, x, False), format="dense")
        return sums if is_summed else sums[..., top:end].copy()
    rows = creation.arange(top, end)
    return einsum(f"...i->...{kept}", x[..., rows, rows + offset])
