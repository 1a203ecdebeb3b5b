"""Tensors from other arrays, and from index arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from sparsa.array import interop, sparse_interop
from sparsa.array.base import ArrayBase
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor, frozen
from sparsa.array.torch_values import TorchValues, following, is_learned, untaped
from sparsa.array.type_aliases import DTypeLike, ShapeLike, TensorLike
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.format import AnyFormat, Format, as_format, conversion_target, keeps_repeats
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_indices, checked_shape, integer_array
from sparsa.storage.compressed_rows import copied_values, pack_rows
from sparsa.storage.conversion import dense_pattern
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Pattern
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.structure import default_format
from sparsa.storage.values import Values, checked_dtype, suits_kernels

Duplicates = Literal["sum", "keep"]
_MULTIGRAPH, _ELL = Format("(i, j) -> (i: dense, j: compressed(nonunique))"), Format("ell")


def asarray(
    obj: TensorLike, format: str | AnyFormat | None = None, dtype: DTypeLike | None = None, *, copy: bool | None = None
) -> Tensor:
    """A tensor from a SciPy, NumPy or PyTorch array, nested lists, or another tensor.

    Indices are checked and copied. Gradients flow back to a PyTorch tensor that requires them. A dense CUDA tensor
    stays on its GPU. A traced value is cast and converted inside its program, where a dense one cannot become sparse.

    Parameters
    ----------
    obj
        The source. Repeated entries of a SciPy or PyTorch array are summed.
    format
        By default the source's own, so a NumPy array gives a `dense` tensor. Going from a dense source to a sparse
        format drops its zeros.
    dtype
        By default the source's own.
    copy
        True always copies the values. False shares them, unless they have to be sorted, merged or cast. None does the
        same, but copies those of a SciPy matrix, which SciPy rearranges in place.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.asarray(np.array([[1.0, 0, 2], [0, 3, 0]]), "csr")
    Tensor(shape=(2, 3), nnz=3, dtype=float64, format='csr')
    """
    if format is not None and (format in np.sctypeDict if type(format) is str else isinstance(format, type | np.dtype)):
        raise (SparsaValueError if isinstance(format, str) else SparsaTypeError)(
            f"asarray's second argument is a format; write dtype={getattr(format, '__name__', format)!r}"
        )
    dtype = optional_dtype(dtype)
    source: Any = obj
    if isinstance(source, Tensor):
        tensor = source if dtype is None else source.astype(dtype, copy=False)
    elif _is_traced(source):
        if dtype is None and not source.ndim:  # a Python number gets a dtype of its own, as outside a trace
            dtype = source.dtype
        tensor = source if dtype is None else source.astype(dtype, copy=False)
    elif interop.is_scipy(source):
        pattern, values = sparse_interop.from_scipy(source, dtype)
        if copy is None and values is not None and (values.base is not None or values is getattr(source, "data", None)):
            values = copied_values(values)
        tensor = _sharing(pattern, values)
    elif interop.is_sparse_torch(source):
        tensor = _from_sparse_torch(source, dtype)
    elif interop.is_torch(source) and source.is_cuda:
        tensor = Tensor._sharing(dense_pattern(tuple(source.shape)), TorchValues(_in_dtype(source, dtype)))
    elif interop.is_torch(source) and (is_learned(source) or (source.is_contiguous() and dtype is None)):
        tensor = _following(
            ValuePermutation(dense_pattern(tuple(source.shape))),
            interop.value_array(source, "the array", dtype),
            source,
        )
    else:
        array = interop.value_array(source, "the array", dtype)
        if not array.flags.c_contiguous:
            require_memory(f"a copy of an array of shape {array.shape}", array.nbytes)
        tensor = _sharing(dense_pattern(array.shape), array.reshape(-1))
    converted = tensor if format is None else tensor.asformat(format)
    return converted.copy() if copy else converted


def _is_traced(obj: Any) -> bool:
    return isinstance(obj, ArrayBase) and not isinstance(obj, Tensor | ParameterBase)


def _from_sparse_torch(source: Any, dtype: np.dtype[Any] | None) -> Tensor:
    if not (is_learned(source) and is_inexact(dtype or checked_dtype(interop.numpy_dtype(source.dtype)))):
        return _sharing(*sparse_interop.from_sparse_torch(source, dtype))
    listed = source.detach().coalesce() if source.is_sparse else source.detach()
    numbers = np.arange(listed.values().numel()).reshape(listed.values().shape)
    pattern, order = sparse_interop.from_sparse_torch(listed, None, numbers)
    assert order is not None
    if pattern.value_count != numbers.size:
        raise sparse_interop.repeated_indices()
    permutation = ValuePermutation(pattern, None if np.array_equal(order, numbers.reshape(-1)) else order)
    return Tensor._sharing(pattern, following(_in_dtype(source, dtype), permutation))


def _in_dtype(source: Any, dtype: np.dtype[Any] | None) -> Any:
    return source if dtype is None else source.to(getattr(interop.torch(), dtype.name))


def detached(obj: Any) -> Tensor:
    """As `asarray`, but outside PyTorch's graph, and sharing even a SciPy matrix's values."""
    if _is_traced(obj):
        obj = np.asarray(obj)  # callers need the contents, so this raises the tracer's error, with the user's line
    return asarray(obj.detach() if getattr(obj, "requires_grad", False) else obj, copy=False)


def constant(x: TensorLike) -> Tensor:
    """A frozen private copy of anything that `asarray` takes, whose packed forms may be cached.

    Conversions of a constant, and whatever a program computes from constants alone, are done once and kept.

    Parameters
    ----------
    x
        A dense array gives a tensor in the `dense` format, which computes as the array would.

    Returns
    -------
    Tensor
        Its values are read-only.

    Examples
    --------
    >>> sa.constant(sa.eye(2))
    Tensor(shape=(2, 2), nnz=2, dtype=float64, format='csr', constant)
    """
    tensor = detached(x)
    return tensor if tensor._values.is_constant else frozen(tensor._pattern, tensor._stored_values())


def from_coo(
    coords: TensorLike | Sequence[TensorLike],
    values: TensorLike | None = None,
    *,
    shape: ShapeLike,
    format: str | AnyFormat | None = None,
    duplicates: Duplicates = "sum",
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A tensor from the coordinates and values of its entries, in any order.

    Parameters
    ----------
    coords
        Integers of shape (ndim, nnz), or one array for each dimension.
    values
        One for each entry. None means all ones, and stores nothing.
    shape
        The size of each dimension.
    format
        By default `csr` at rank 2, and otherwise `csf`.
    duplicates
        "sum" adds up the entries whose coordinates repeat. "keep" leaves them apart, in a non-unique level.
    dtype
        By default that of `values`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.from_coo([[1, 0, 1], [2, 0, 2]], [1.0, 2.0, 3.0], shape=(2, 3)).to_numpy()
    array([[2., 0., 0.],
           [0., 0., 4.]])
    """
    listed = interop.from_dense_torch(coords)
    sizes, keep, dtype = checked_shape(shape), keeps_duplicates(duplicates), optional_dtype(dtype)
    target = coordinates_format(format, len(sizes), keep)
    coords = listed if isinstance(listed, list | tuple) else np.asarray(listed)
    if isinstance(coords, np.ndarray) and coords.ndim != 2:
        raise SparsaValueError(f"coords must have shape (ndim, nnz), not {np.shape(coords)}")
    if len(coords) != len(sizes) and not (isinstance(coords, list | tuple) and not coords):
        raise SparsaValueError(
            f"coords has {len(coords)} rows, and the shape {sizes} has {len(sizes)} dimensions; coords is ndim x nnz"
        )
    rows = [_integers(coords[axis] if len(coords) else (), f"coords[{axis}]", 1) for axis in range(len(sizes))]
    count = len(rows[0]) if rows else np.shape(coords)[-1]
    for axis, row in enumerate(rows):
        if len(row) != count:
            raise SparsaValueError(f"coords[{axis}] has {len(row)} entries, and coords[0] has {count}")
    indices = tuple(checked_indices(row, f"coords[{axis}]", sizes[axis], axis) for axis, row in enumerate(rows))
    given = _values(values, (count,), "coords", dtype)
    value_bytes = 8 if given is None else given.itemsize
    listed, target = Entries(indices, None, count), conversion_target(None, target)
    permutation = pack(listed, sizes, target, sum_repeats=not keep, value_bytes=value_bytes)
    return _following(replace(permutation, pattern=permutation.pattern.without_idle_mask()), given, values)


def from_csr(
    indptr: TensorLike,
    indices: TensorLike,
    values: TensorLike | None = None,
    *,
    shape: ShapeLike,
    duplicates: Duplicates = "sum",
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A `csr` matrix whose row `i` has the columns `indices[indptr[i]:indptr[i + 1]]`, in any order.

    Parameters
    ----------
    indptr
        Where each row starts in `indices`, and then where the last one ends. Any integer type will do.
    indices
        The column of each entry.
    values
        One for each entry. None means all ones, and stores nothing.
    shape
        The numbers of rows and columns.
    duplicates
        "sum" adds up a row's repeated columns. "keep" leaves them apart, in a non-unique level.
    dtype
        By default that of `values`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.from_csr([0, 2, 3], [0, 2, 1], [1.0, 2.0, 3.0], shape=(2, 3)).to_numpy()
    array([[1., 0., 2.],
           [0., 3., 0.]])
    """
    sizes, keep = _matrix_shape(shape), keeps_duplicates(duplicates)
    indptr, indices = _integers(indptr, "indptr", 1), _integers(indices, "indices", 1)
    permutation = pack_rows(
        indptr, indices, sizes, _MULTIGRAPH if keep else sparse_interop.CSR, ("indptr", "indices"), not keep
    )
    return _following(permutation, _values(values, indices.shape, "indices", optional_dtype(dtype)), values)


def from_padded(
    indices: TensorLike, values: TensorLike | None = None, *, shape: ShapeLike, dtype: DTypeLike | None = None
) -> Tensor:
    """An `ell` matrix whose row `i` has the columns `indices[i]`, where -1 is padding, anywhere in the row.

    Parameters
    ----------
    indices
        A matrix of integers. Repeated columns stay apart, as in a bag of ids.
    values
        In the shape of `indices`. None means all ones, and stores nothing.
    shape
        The numbers of rows and columns.
    dtype
        By default that of `values`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.from_padded([[2, -1, 0], [1, -1, -1]], shape=(2, 3)).to_numpy()
    array([[1., 0., 1.],
           [0., 1., 0.]])
    """
    sizes, ids = _matrix_shape(shape), _integers(indices, "indices", 2)
    if len(ids) != sizes[0]:
        raise SparsaValueError(f"indices has {len(ids)} rows, and the shape {sizes} has {sizes[0]}")
    columns = checked_indices(ids, "indices", sizes[1], 1, least=-1).ravel()
    given = _values(values, ids.shape, "indices", optional_dtype(dtype))
    used = np.flatnonzero(columns >= 0)
    entries = Entries((used // max(ids.shape[1], 1), columns[used]), None if len(used) == ids.size else used, len(used))
    return _following(pack(entries, sizes, _ELL), None if given is None else given.reshape(-1), values)


def optional_dtype(dtype: Any) -> np.dtype[Any] | None:
    return None if dtype is None else checked_dtype(interop.numpy_dtype(dtype))


def coordinates_format(format: str | AnyFormat | None, rank: int, keep: bool) -> AnyFormat:
    target = default_format(rank, keep) if format is None else as_format(format, rank)
    if keep and not keeps_repeats(target):
        raise SparsaValueError(
            f'duplicates="keep" needs a format that ends in a non-unique level, and {target.name or target} does '
            f"not; use coo or {default_format(rank, True)}"
        )
    return target


def keeps_duplicates(duplicates: str) -> bool:
    if duplicates not in ("sum", "keep"):
        raise SparsaValueError(f'duplicates must be "sum" or "keep", not {duplicates!r}')
    return duplicates == "keep"


def _matrix_shape(shape: Any) -> tuple[int, ...]:
    sizes = checked_shape(shape)
    if len(sizes) != 2:
        raise SparsaValueError(f"shape must have 2 dimensions, not {sizes}")
    return sizes


def _integers(source: Any, name: str, ndim: int) -> Array:
    return integer_array(source if type(source) is np.ndarray else interop.from_dense_torch(source), name, ndim)


def _values(values: Any, shape: tuple[int, ...], beside: str, dtype: np.dtype[Any] | None) -> Array | None:
    if values is None:
        return None if dtype is None else np.ones(shape, dtype)
    with untaped() if is_learned(values) else contextlib.nullcontext():  # those are followed, and not read
        given = values.detach() if isinstance(values, Tensor) else interop.outline_of(values)
        array = interop.value_array(given, "values", dtype)
    if array.shape != shape:
        raise SparsaValueError(f"values has shape {array.shape}, and {beside} needs {shape}")
    return array


def _sharing(pattern: Pattern, stored_values: Array | None) -> Tensor:
    """A tensor of values that may still be the caller's strided or byte-swapped array."""
    if stored_values is None or suits_kernels(stored_values):
        return Tensor._of(pattern, stored_values)
    entries = stored_values if pattern.entry_positions is None else stored_values[pattern.entry_positions]
    return Tensor._sharing(pattern, Values.of_entries(pattern, entries))


def _following(permutation: ValuePermutation, values: Array | None, source: Any) -> Tensor:
    """`source` is what the caller gave as the values."""
    if isinstance(source, Tensor) and source.requires_grad:
        source = source.to_torch(copy=False)
    if values is not None and interop.is_torch(source):
        is_shared = permutation.sources is permutation.runs is permutation.targets is None and source.is_contiguous()
        if is_shared or (is_learned(source) and is_inexact(values.dtype)):
            return Tensor._sharing(permutation.pattern, following(_in_dtype(source, values.dtype), permutation))
    tensor = _sharing(permutation.pattern, moved := permutation.apply(values))
    tensor._values.adopts = values is None and moved is not None
    return tensor
