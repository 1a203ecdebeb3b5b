"""Identity, banded and random tensors, as in `scipy.sparse`."""

import contextvars
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.constructors import from_coo, optional_dtype
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import following, is_learned, untaped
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


def eye(m: Any, n: Any = None, k: Any = 0, dtype: Any = np.float64, format: str | AnyFormat | None = None) -> Tensor:
    """An m x n matrix with ones on diagonal `k`, by default in `csr`."""
    shape = checked_shape((m, m if n is None else n))
    row, column, length = _diagonal(shape, checked_integer(k, "k"))
    require_memory(f"a diagonal of {length} entries", 32 * length)
    coords = np.arange(length) + np.array([[row], [column]] if length else [[0], [0]])
    return from_coo(coords, shape=shape, format=format, dtype=np.float64 if dtype is None else dtype)


def diags(
    diagonals: Any, offsets: Any = 0, shape: Any = None, format: str | AnyFormat | None = None, dtype: Any = None
) -> Tensor:
    """A matrix from its diagonals, by default in `dia`. Offset 0 is the main one, and positive ones lie above it.

    With one offset, `diagonals` is that diagonal. A scalar fills its whole diagonal. Without `shape`, the matrix
    is the square that the first diagonal fits.
    """
    if np.ndim(offsets) == 0:
        is_nested = isinstance(diagonals, list | tuple) and len(diagonals) == 1 and np.ndim(diagonals[0]) == 1
        diagonals, offsets = diagonals if is_nested else [diagonals], [offsets]
    numbers: list[int] = integer_array(offsets, "offsets", 1).tolist()
    if not hasattr(diagonals, "__len__") or len(diagonals) != len(numbers):
        raise SparsaValueError(f"there are {len(numbers)} offsets, so diagonals must be a sequence of as many")
    if len(set(numbers)) != len(numbers):
        raise SparsaValueError(f"offsets {numbers} has a repeat")
    dtype = optional_dtype(dtype)
    diagonals = [d.to_torch(copy=False) if isinstance(d, Tensor) and d.requires_grad else d for d in diagonals]
    if any(map(is_learned, diagonals)) and (dtype is None or is_inexact(dtype)):
        return _learned_diagonals(diagonals, numbers, shape, format, dtype)
    given = [np.atleast_1d(interop.value_array(d, f"diagonals[{n}]", dtype)) for n, d in enumerate(diagonals)]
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
    return Tensor._of(*interop.from_diagonals(numbers, data, sizes)).asformat(format or "dia")


def _learned_diagonals(
    diagonals: list[Any], offsets: list[int], shape: Any, format: str | AnyFormat | None, dtype: np.dtype[Any] | None
) -> Tensor:
    """The same matrix, made of the elements' numbers, tells where each value comes from. Zero stands for none."""
    torch = interop.torch()
    with untaped():
        arrays = [np.atleast_1d(interop.value_array(d, f"diagonals[{n}]")) for n, d in enumerate(diagonals)]
    starts = np.cumsum([1, *(array.size for array in arrays)])
    elements = [np.arange(array.size).reshape(array.shape) + start for array, start in zip(arrays, starts)]
    numbered = contextvars.Context().run(diags, elements, offsets, shape, format)  # not to be traced
    numbers = numbered._slot_values()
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
    m: Any,
    n: Any = None,
    density: float = 0.01,
    format: str | AnyFormat | None = None,
    dtype: Any = None,
    rng: Any = None,
    data_rvs: Callable[[int], Any] | None = None,
    *,
    random_state: Any = None,
) -> Tensor:
    """An m x n matrix, or a tensor of shape `m`, with `round(density * size)` entries at uniformly random places.

    `rng` (or `random_state`) is a seed or a NumPy generator. `data_rvs(count)` gives the values; by default
    floats are uniform on [0, 1), and integers over their type. The default format is that of `from_coo`.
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
