"""Identity, banded and random tensors, as in `scipy.sparse`."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from sparsa.array import interop, sparse_interop
from sparsa.array.constructors import from_coo, optional_dtype
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import following, is_learned, untaped
from sparsa.array.type_aliases import DTypeLike, ShapeLike, TensorLike
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.format import AnyFormat, as_format
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.promotion import is_inexact, promote
from sparsa.errors import SparsaValueError
from sparsa.storage.checks import LARGEST_SIZE, checked_integer, checked_shape, integer_array
from sparsa.storage.permutation import ValuePermutation


def _diagonal(shape: tuple[int, ...], offset: int) -> tuple[int, int, int]:
    """A diagonal's first row, first column and length."""
    row, column = max(-offset, 0), max(offset, 0)
    return row, column, max(0, min(shape[0] - row, shape[1] - column))


def eye(
    m: SupportsIndex,
    n: SupportsIndex | None = None,
    k: SupportsIndex = 0,
    dtype: DTypeLike | None = np.float64,
    format: str | AnyFormat | None = None,
) -> Tensor:
    """An m x n matrix with ones on diagonal `k`, by default in `csr`.

    Parameters
    ----------
    m
        The number of rows.
    n
        The number of columns; by default `m`.
    k
        0 is the main diagonal, and positive ones lie above it.
    dtype
        The type of the values.
    format
        By default `csr`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.eye(2, 3, k=1).to_numpy()
    array([[0., 1., 0.],
           [0., 0., 1.]])
    """
    shape = checked_shape((m, m if n is None else n))
    row, column, length = _diagonal(shape, checked_integer(k, "k"))
    require_memory(f"a diagonal of {length} entries", 32 * length)
    coords = np.arange(length) + np.array([[row], [column]] if length else [[0], [0]])
    return from_coo(coords, shape=shape, format=format, dtype=np.float64 if dtype is None else dtype)


def diags(
    diagonals: TensorLike | Sequence[TensorLike],
    offsets: int | Sequence[int] | Array = 0,
    shape: ShapeLike | None = None,
    format: str | AnyFormat | None = None,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A matrix from its diagonals, by default in `dia`.

    Parameters
    ----------
    diagonals
        One for each offset; with a single offset, that diagonal. A scalar fills its whole diagonal.
    offsets
        0 is the main diagonal, and positive ones lie above it.
    shape
        By default the square that the first diagonal fits.
    format
        By default `dia`.
    dtype
        By default the diagonals' common type.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(3, 3)).to_numpy()
    array([[-2.,  1.,  0.],
           [ 1., -2.,  1.],
           [ 0.,  1., -2.]])
    """
    listed: Any = diagonals
    if is_single := np.ndim(offsets) == 0:
        is_nested = isinstance(listed, list | tuple) and len(listed) == 1 and np.ndim(listed[0]) == 1
        listed = listed if is_nested else [listed]
    numbers: list[int] = integer_array([offsets] if is_single else offsets, "offsets", 1).tolist()
    if not hasattr(listed, "__len__") or len(listed) != len(numbers):
        raise SparsaValueError(f"there are {len(numbers)} offsets, so diagonals must be a sequence of as many")
    if len(set(numbers)) != len(numbers):
        raise SparsaValueError(f"offsets {numbers} has a repeat")
    dtype = optional_dtype(dtype)
    listed = [d.to_torch(copy=False) if isinstance(d, Tensor) and d.requires_grad else d for d in listed]
    if any(map(is_learned, listed)) and (dtype is None or is_inexact(dtype)):
        return _learned_diagonals(listed, numbers, shape, format, dtype)
    given = [np.atleast_1d(interop.value_array(d, f"diagonals[{n}]", dtype)) for n, d in enumerate(listed)]
    if shape is None and not given:
        raise SparsaValueError("with no diagonals, shape must be given")
    sizes = checked_shape([len(given[0]) + abs(numbers[0])] * 2 if shape is None else shape)
    if len(sizes) != 2:
        raise SparsaValueError(f"shape must have 2 dimensions, not {sizes}")
    dtype = np.result_type(*given) if given else np.dtype(dtype)
    require_memory(f"{len(given)} diagonals of {sizes[1]} columns", len(given) * sizes[1] * dtype.itemsize)
    data = np.zeros((len(given), sizes[1]), dtype)
    for number, (diagonal, offset) in enumerate(zip(given, numbers)):
        if not -sizes[0] <= offset <= sizes[1]:
            raise SparsaValueError(f"offsets[{number}] = {offset} lies outside the shape {sizes}")
        _, column, length = _diagonal(sizes, offset)
        if diagonal.ndim != 1 or (len(diagonal) != 1 and len(diagonal) < length):
            raise SparsaValueError(
                f"diagonals[{number}] has shape {diagonal.shape}, and offset {offset} of {sizes} has {length} entries"
            )
        data[number, column : column + length] = diagonal[:length]
    return Tensor._of(*sparse_interop.from_diagonals(numbers, data, sizes)).asformat(format or "dia")


def _learned_diagonals(
    diagonals: list[Any], offsets: list[int], shape: Any, format: str | AnyFormat | None, dtype: np.dtype[Any] | None
) -> Tensor:
    """The same matrix, made of the elements' numbers, tells where each value comes from. Zero stands for none."""
    torch = interop.torch()
    with untaped():
        outlines = map(interop.outline_of, diagonals)
        arrays = [np.atleast_1d(interop.value_array(d, f"diagonals[{n}]")) for n, d in enumerate(outlines)]
    starts = np.cumsum([1, *(array.size for array in arrays)])
    elements = [np.arange(array.size).reshape(array.shape) + start for array, start in zip(arrays, starts)]
    numbered = contextvars.Context().run(diags, elements, offsets, shape, format)  # not to be traced
    numbers = numbered._stored_values()
    assert numbers is not None
    targets = np.flatnonzero(numbers)
    # As in PyTorch, a Python number takes the type of the tensors.
    kinds = [type(d) if type(d) in (int, float, complex) else array.dtype for d, array in zip(diagonals, arrays)]
    own = getattr(torch, (dtype or promote(*kinds)).name)
    pieces = [(d if interop.is_torch(d) else interop.to_dense_torch(a)).to(own) for d, a in zip(diagonals, arrays)]
    source = pieces[0] if len(pieces) == 1 else torch.cat([piece.reshape(-1) for piece in pieces])
    is_in_order = np.array_equal(numbers, np.arange(1, starts[-1]))
    pattern = numbered._pattern
    permutation = (
        ValuePermutation(pattern) if is_in_order else ValuePermutation(pattern, numbers[targets] - 1, targets=targets)
    )
    return Tensor._sharing(pattern, following(source, permutation))


def random(
    m: ShapeLike,
    n: SupportsIndex | None = None,
    density: float = 0.01,
    format: str | AnyFormat | None = None,
    dtype: DTypeLike | None = None,
    rng: int | np.random.Generator | None = None,
    data_rvs: Callable[[int], TensorLike] | None = None,
    *,
    random_state: int | np.random.Generator | None = None,
) -> Tensor:
    """An m x n matrix, or a tensor of shape `m`, with `round(density * size)` entries at uniformly random places.

    Parameters
    ----------
    m
        The number of rows, or a whole shape.
    n
        The number of columns; by default `m`.
    density
        The share of the elements that are stored, from 0 to 1.
    format
        By default `csr` at rank 2, and otherwise `csf`.
    dtype
        By default float64, or the type that `data_rvs` gives.
    rng
        A seed or a NumPy generator.
    data_rvs
        `data_rvs(count)` gives the values. By default floats are uniform on [0, 1), and integers over their type.
    random_state
        SciPy's older name for `rng`.

    Returns
    -------
    Tensor

    Examples
    --------
    >>> sa.random(100, 50, density=0.1, rng=0)
    Tensor(shape=(100, 50), nnz=500, dtype=float64, format='csr')
    """
    shape = checked_shape(m if n is None and np.iterable(m) else (m, m if n is None else n))
    if np.asarray(density).dtype.kind not in "iuf" or np.ndim(density) or not 0 <= density <= 1:
        raise SparsaValueError(f"density must be from 0 to 1, not {density!r}")
    format = None if format is None else as_format(format, len(shape))
    try:
        generator = np.random.default_rng(seed := random_state if rng is None else rng)
    except (TypeError, ValueError):
        raise SparsaValueError(f"rng must be a non-negative seed or a NumPy generator, not {seed!r}") from None
    dtype, size = optional_dtype(dtype), math.prod(shape)
    count = min(size, round(float(density) * size))
    require_memory(f"{count} random entries", 8 * count * (len(shape) + 2))
    if size <= LARGEST_SIZE:
        places = np.sort(generator.choice(size, count, replace=False, shuffle=False))
        coords = np.array(np.unravel_index(places, shape)) if count and shape else np.zeros((len(shape), count), int)
    else:
        coords = np.zeros((len(shape), 0), np.int64)
        while (missing := count - coords.shape[1]) > 0:
            drawn = np.array([generator.integers(extent, size=missing) for extent in shape])
            coords = np.unique(np.hstack([coords, drawn]), axis=1)
    values = _random_values(generator, count, np.dtype(dtype)) if data_rvs is None else data_rvs(count)
    return from_coo(coords, values, shape=shape, format=format, dtype=dtype)


def _random_values(generator: np.random.Generator, count: int, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return np.ones(count, dtype)
    if dtype.kind in "iu":
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, count, dtype, endpoint=True)
    return generator.random(count) + 1j * generator.random(count) if dtype.kind == "c" else generator.random(count)
