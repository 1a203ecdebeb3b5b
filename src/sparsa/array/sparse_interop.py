"""SciPy's and PyTorch's sparse arrays, to and from patterns and values. Either is imported only to convert to it."""

from __future__ import annotations

import importlib
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from sparsa.array.interop import from_dense_torch, to_dense_torch, torch, value_array
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.format import (
    AnyFormat,
    Format,
    as_format,
    is_dense,
    is_masked,
    may_repeat,
    parts_of,
    with_fill,
    with_levels,
)
from sparsa.compiler.formats.levels import Array, Compressed, Level, LevelArrays
from sparsa.compiler.loop.types import is_bfloat16
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_indices, checked_shape, integer_array
from sparsa.storage.compressed_rows import pack_rows
from sparsa.storage.conversion import convert, to_array
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Part, Pattern, frozen_part
from sparsa.storage.structure import default_format
from sparsa.storage.values import suits_kernels

Stored = tuple[Pattern, Array | None]  # a pattern, and one value a position; on the way in they may be strided
CSR, CSC, DIA = Format("csr"), Format("csc"), Format("dia")


def _require_shape(values: Array, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise SparsaValueError(f"the sparse array's values have shape {values.shape}, and its indices need {shape}")


def _native(values: Array) -> Array:
    return values if suits_kernels(values) else np.array(values, values.dtype.newbyteorder("="), order="C")


def _from_rows(indptr: Any, indices: Any, values: Array, shape: tuple[int, ...], format: Format) -> Stored:
    """CSR or CSC; or, if the values are blocks, BSR or BSC."""
    indptr, indices = integer_array(indptr, "indptr", 1), integer_array(indices, "indices", 1)
    if len(indptr) and 0 <= (count := int(indptr[-1])) < len(indices):  # SciPy allows spare room at the end
        indices, values = indices[:count], values[:count]
    if values.ndim != 3:
        _require_shape(values, indices.shape)
        permutation = pack_rows(indptr, indices, shape, format, ("indptr", "indices"), True)
        return permutation.pattern, permutation.apply(values)
    _, height, width = values.shape
    _require_shape(values, (len(indices), height, width))
    if not (height and width) or shape[0] % height or shape[1] % width:
        raise SparsaValueError(f"blocks of {height} x {width} do not tile the shape {shape}")
    permutation = pack_rows(
        indptr, indices, (shape[0] // height, shape[1] // width), format, ("indptr", "indices"), True
    )
    outer = (f"i // {height}", f"j // {width}")[:: 1 if format == CSR else -1]
    blocked = Format(f"(i, j) -> ({outer[0]}: dense, {outer[1]}: compressed, i % {height}: dense, j % {width}: dense)")
    levels = permutation.pattern.extended([size for size in (height, width) if size > 1]).parts[0].levels
    blocks = permutation.apply(values)
    assert blocks is not None
    return Pattern(blocked, shape, (Part(levels),)), blocks.reshape(-1)


def _from_coordinates(coordinates: Any, values: Array, shape: tuple[int, ...], format: AnyFormat) -> Stored:
    """The values may have further axes, which become dense dimensions."""
    arrays = [integer_array(array, f"coords[{axis}]", 1) for axis, array in enumerate(coordinates)]
    for array in arrays:
        _require_shape(values, (len(array), *shape[len(arrays) :]))
    indices = tuple(checked_indices(array, f"coords[{axis}]", shape[axis], axis) for axis, array in enumerate(arrays))
    permutation = pack(Entries(indices, None, len(values)), shape[: len(arrays)], format, sum_repeats=True)
    moved = permutation.apply(values)
    assert moved is not None
    return permutation.pattern.extended(shape[len(arrays) :]), moved.reshape(-1)


def from_diagonals(offsets: Any, data: Array, shape: tuple[int, ...]) -> Stored:
    """SciPy's layout: `data[k, j]` is in column `j` of diagonal `offsets[k]`."""
    (rows, columns), offsets = shape, integer_array(offsets, "offsets", 1)
    if data.ndim != 2 or len(data) != len(offsets):
        raise SparsaValueError(f"there are {len(offsets)} offsets, but the diagonals have shape {data.shape}")
    inside = np.flatnonzero((offsets > -rows) & (offsets < columns) & bool(rows and columns))
    extent = DIA.coordinates[0].extent(shape)
    shifted = offsets[inside].astype(np.int64) + (rows - 1)
    stored = None if len(inside) == len(offsets) else inside
    permutation = pack(Entries((shifted,), stored, len(inside)), (extent,), as_format("csf", 1))
    diagonals, moved = permutation.pattern.parts[0].levels[0], permutation.apply(data)
    assert moved is not None
    if moved.shape[1] != columns:
        require_memory(f"{diagonals.size} diagonals of {columns} columns", diagonals.size * columns * data.itemsize)
        moved, given = np.zeros((diagonals.size, columns), data.dtype), moved[:, :columns]
        moved[:, : given.shape[1]] = given
    return Pattern(DIA, shape, (frozen_part([diagonals, LevelArrays(moved.size)]),)), _native(moved.reshape(-1))


def from_scipy(source: Any, dtype: Any) -> Stored:
    """SciPy's flags for sortedness go stale when its arrays are edited, so everything is checked."""
    shape, kind = checked_shape(source.shape), source.format
    if kind not in ("csr", "csc", "bsr", "dia", "coo"):
        source = source.tocoo()
    values = value_array(source.data, "the SciPy array", dtype)
    if kind == "dia":
        return from_diagonals(source.offsets, values, shape)
    if kind not in ("csr", "csc", "bsr"):
        format = as_format("coo", len(shape)) if kind == "coo" else default_format(len(shape))
        return _from_coordinates(source.coords, values, shape, format)
    if len(shape) == 1:
        count = int(source.indptr[-1])
        return _from_coordinates([source.indices[:count]], values[:count], shape, default_format(1))
    return _from_rows(source.indptr, source.indices, values, shape, CSC if kind == "csc" else CSR)


def repeated_indices() -> SparsaValueError:
    return SparsaValueError("the PyTorch tensor has repeated or unused indices")


def from_sparse_torch(source: Any, dtype: Any, stand_ins: Array | None = None) -> Stored:
    """`stand_ins` take the place of its values."""
    source, shape, layout = source.detach(), tuple(source.shape), str(source.layout).removeprefix("torch.sparse_")
    if layout == "coo":
        values = value_array(source._values(), "the PyTorch tensor", dtype) if stand_ins is None else stand_ins
        return _from_coordinates(
            from_dense_torch(source._indices()), values, shape, as_format("coo", source.sparse_dim())
        )
    if layout not in ("csr", "csc", "bsr", "bsc"):
        raise SparsaTypeError(f"the PyTorch layout {source.layout} is not supported; call to_dense() or to_sparse()")
    by_rows = layout.endswith("r")
    arrays = (source.crow_indices(), source.col_indices()) if by_rows else (source.ccol_indices(), source.row_indices())
    indptr, indices = map(from_dense_torch, arrays)
    values = value_array(source.values(), "the PyTorch tensor", dtype) if stand_ins is None else stand_ins
    if len(shape) == 2:
        return _from_rows(indptr, indices, values, shape, CSR if by_rows else CSC)
    # Batches and dense dimensions: find where each value lies in its matrix, and list the entries.
    batch, blocks = indptr.shape[:-1], layout.startswith("b")
    matrix, trailing = shape[len(batch) : len(batch) + 2], shape[len(batch) + 2 :]
    layout_shape = values.shape[len(batch) : len(batch) + (3 if blocks else 1)]
    count = int(np.prod(layout_shape))
    coordinates = np.zeros((len(batch) + 2, *batch, count), np.int64)
    for place in np.ndindex(batch):
        numbers = np.arange(count).reshape(layout_shape)
        pattern, moved = _from_rows(indptr[place], indices[place], numbers, matrix, CSR if by_rows else CSC)
        if pattern.value_count != count:
            raise repeated_indices()
        for axis, index in enumerate((*place, *pattern.entries().indices)):
            coordinates[(axis, *place, moved)] = index
    flat = coordinates.reshape(len(coordinates), coordinates[0].size)
    return _from_coordinates(flat, values.reshape(flat.shape[1], *trailing), shape, default_format(len(flat)))


def _without_options(level: Level) -> Level:
    return Compressed() if isinstance(level, Compressed) else replace(level, index=None)


def _layout(pattern: Pattern) -> tuple[str | None, tuple[int, ...]]:
    """The name that SciPy and PyTorch have for a pattern's arrays, if any; and its block shape, if it has one."""
    format = with_levels(pattern.format, lambda _, level: _without_options(level))
    name = (format.name or "").partition("(")[0]
    if name != "bsr":
        return (name if name in ("csr", "csc", "dia") else None), ()
    block = tuple(coordinate.divisor for coordinate in parts_of(format)[0].coordinates[:2])
    return (None, ()) if any(size % side for size, side in zip(pattern.shape, block)) else (name, block)


def exported_format(pattern: Pattern, names: tuple[str, ...]) -> AnyFormat:
    """Other libraries' blocks and diagonals have no holes, so the layouts of these `names` get zeros there."""
    filled = with_fill(pattern.format)
    is_filled = is_masked(pattern.format) and _layout(replace(pattern, format=filled))[0] in names
    return filled if is_filled else pattern.format


def _copied(pattern: Pattern, values: Array | None) -> Array:
    return np.ones(pattern.value_count) if values is None else values.copy()


def _row_arrays(pattern: Pattern, dtype: Any) -> tuple[Array, Array]:
    level = pattern.parts[0].levels[1]
    assert level.offsets is not None and level.coordinates is not None
    return level.offsets.astype(dtype), level.coordinates[: level.size].astype(dtype)


def _listed(pattern: Pattern, values: Array | None) -> tuple[Array, Array]:
    entries = pattern.entries()
    data = np.ones(entries.size) if values is None else values[entries.position_numbers()]
    return entries.stacked(), data


def to_scipy(pattern: Pattern, values: Array | None) -> Any:
    """A copy, since SciPy sorts and prunes its arrays in place. 16-bit floats, which it lacks, become float32."""
    sparse, shape = importlib.import_module("scipy.sparse"), pattern.shape
    if not shape:
        raise SparsaValueError("SciPy has no 0-dimensional sparse arrays; call to_numpy()")
    if values is not None and (values.dtype == np.float16 or is_bfloat16(values.dtype)):
        values = values.astype(np.float32)
    if is_dense(pattern.format):
        pattern, values = convert(pattern, values, default_format(len(shape)))
    name, block = _layout(pattern)
    if name == "dia" and not may_repeat(pattern.format):
        diagonals = pattern.parts[0].levels[0].coordinates
        assert diagonals is not None
        data = _copied(pattern, values).reshape(len(diagonals), shape[1])
        return sparse.dia_array((data, diagonals.astype(np.int64) - (shape[0] - 1)), shape=shape)
    if name in (None, "dia"):
        # CSR has an offset for every row, which a hypersparse matrix cannot afford.
        if len(shape) != 2 or pattern.format == "coo" or shape[0] > max(1 << 24, 16 * pattern.value_count):
            coordinates, data = _listed(pattern, values)
            return sparse.coo_array((data, tuple(coordinates)), shape=shape)
        name, (pattern, values) = "csr", convert(pattern, values, default_format(2, may_repeat(pattern.format)))
    indptr, indices = _row_arrays(pattern, np.int32 if max(*shape, pattern.value_count) < 2**31 else np.int64)
    data = _copied(pattern, values).reshape(len(indices), *block)
    return getattr(sparse, f"{name}_array")((data, indices, indptr), shape=shape)


def to_torch(pattern: Pattern, values: Array | None, copy: bool = True) -> Any:
    if is_dense(pattern.format):
        array = to_array(pattern, values)
        return to_dense_torch(array.copy() if copy else array)
    return sparse_torch(pattern, to_dense_torch(_copied(pattern, values) if copy or values is None else values), copy)


def sparse_torch(pattern: Pattern, stored: Any, coalesces: bool) -> Any:
    """A sparse PyTorch tensor on the values in a flat one. Unless it `coalesces`, entries stay in their order."""
    name, block = _layout(pattern)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .*")  # that the layout is in beta, and its checks are off
        if name not in (None, "dia") and not may_repeat(pattern.format):  # compressed layouts must not repeat
            indptr, indices = (to_dense_torch(array).to(stored.device) for array in _row_arrays(pattern, np.int64))
            arrays = indptr, indices, stored.reshape(len(indices), *block)
            return getattr(torch(), f"sparse_{name}_tensor")(*arrays, pattern.shape, check_invariants=False)
        coordinates = pattern.entries().stacked()
        if pattern.entry_positions is not None:
            stored = stored[to_dense_torch(pattern.entry_positions.astype(np.int64))]
        is_sorted = _is_ascending(coordinates)
        indices = to_dense_torch(coordinates).to(stored.device)
        listed = torch().sparse_coo_tensor(
            indices, stored, pattern.shape, check_invariants=False, is_coalesced=is_sorted
        )
        return listed.coalesce() if coalesces and not is_sorted else listed


def _is_ascending(coordinates: Array) -> bool:
    """Whether each column comes strictly after the one before it."""
    is_after = np.zeros(max(coordinates.shape[1] - 1, 0), bool)
    for row in coordinates[::-1]:
        is_after = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & is_after)
    return bool(is_after.all())
