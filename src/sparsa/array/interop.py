"""Adapters for NumPy, SciPy and PyTorch arrays. Either library is imported only to convert to it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sparsa.array.base import CURRENT_TRACE
from sparsa.array.dynamo import hide_from_dynamo
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.backends.cpu.runtime.support import share_threads_with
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
from sparsa.compiler.loop.types import bfloat16_dtype, is_bfloat16
from sparsa.errors import MissingExtraError, SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_indices, checked_shape, integer_array
from sparsa.storage.compressed_rows import pack_rows
from sparsa.storage.conversion import convert, to_array
from sparsa.storage.entries import Entries
from sparsa.storage.packing import pack
from sparsa.storage.pattern import Part, Pattern, frozen_part
from sparsa.storage.structure import default_format
from sparsa.storage.values import checked_dtype, memory_owner, suits_kernels

Stored = tuple[Pattern, Array | None]  # a pattern, and one value a position; on the way in they may be strided
CSR, CSC, DIA = Format("csr"), Format("csc"), Format("dia")


class _Thread(threading.local):
    is_inside = False  # of `unrecorded`


_THREAD = _Thread()


def is_scipy(source: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and module.issparse(source)


def is_torch(source: object) -> bool:
    if (module := sys.modules.get("torch")) is None:
        return False
    hide_from_dynamo()
    return isinstance(source, module.Tensor)


@functools.cache
def torch() -> Any:
    """PyTorch, once its tensors pass in or out. From then on, kernels run on its threads.

    Merely loading it is not enough: its team takes microseconds longer to start a job than Sparsa's own.
    """
    try:
        module = importlib.import_module("torch")
    except ImportError:
        raise MissingExtraError('this needs PyTorch; in a clone of Sparsa, run: pip install ".[torch]"') from None
    share_threads_with(module._C.__file__)
    return module


def recorder() -> str | None:
    """What is following PyTorch's operators just now, other than its backward pass. It would not see Sparsa's."""
    module = sys.modules["torch"]
    if CURRENT_TRACE.get() is not None:
        return "a traced function's tape"
    if _THREAD.is_inside:
        return None
    if module._C._is_tracing():
        return "torch.jit.trace"
    if module._C._are_functorch_transforms_active():
        return "torch.func"
    if module.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "torch.export" if module.compiler.is_exporting() else None


def wants_gradient(source: Any) -> bool:
    """Whether this is a PyTorch tensor that expects a gradient of whatever is now computed from it."""
    return is_torch(source) and ((source.requires_grad and torch().is_grad_enabled()) or is_recorded())


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For the inside of an operator that PyTorch records as a whole. Captured tensors are read as they are."""
    was_inside, _THREAD.is_inside = _THREAD.is_inside, True
    try:
        with torch().utils._python_dispatch._disable_current_modes(), torch()._C._DisableFuncTorch():
            yield
    finally:
        _THREAD.is_inside = was_inside


def is_recorded() -> bool:
    """Whether PyTorch follows its tensors' values, which NumPy must then not read."""
    return CURRENT_TRACE.get() is None and recorder() is not None


def captured_while_recording() -> SparsaTypeError:
    return SparsaTypeError(
        "PyTorch cannot record a tensor that a traced function uses without being given it; pass it as an argument "
        "of a jitted function"
    )


def is_batched(tensor: Any) -> bool:
    functorch = torch()._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return bool(functorch.is_batchedtensor(tensor))


def autocast(result: Any) -> Any:
    """A dense product in the dtype that PyTorch's own would have. It was summed in float32."""
    module = torch()
    if module.is_autocast_enabled("cpu") and isinstance(result, module.Tensor) and result.dtype == module.float32:
        return result.to(module.get_autocast_dtype("cpu"))
    return result


def is_sparse_torch(source: Any) -> bool:
    return is_torch(source) and source.layout != sys.modules["torch"].strided


def numpy_dtype(dtype: Any) -> Any:
    """A PyTorch dtype's name, and anything else as it is."""
    return str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype


def from_dense_torch(source: Any) -> Any:
    """A NumPy array that shares a dense PyTorch tensor's memory, and anything else as it is."""
    if not is_torch(source):
        return source
    if not is_recorded():
        if _THREAD.is_inside and (torch()._C._functorch.is_functorch_wrapped_tensor(source) or source._python_dispatch):
            raise captured_while_recording()
        return _memory_of(source)
    is_ids = not (source.is_floating_point() or source.is_complex() or is_batched(source))
    if is_ids and recorder() not in ("torch.export", "torch.jit.trace"):  # they have no derivative
        return memory_of(source)
    raise SparsaTypeError(f"{recorder()} cannot follow a tensor through this function; call it inside sa.jit")


def zeros_like(tensor: Any) -> Any:
    """An array to trace with, in place of a PyTorch tensor whose sizes may be symbols. Its pages are never touched."""
    shape = [size.node.hint or 2 if isinstance(size, torch().SymInt) else int(size) for size in tensor.shape]
    return np.zeros(shape, checked_dtype(numpy_dtype(tensor.dtype)))


def outline_of(source: Any) -> Any:
    """Zeros for a recorded tensor, by which to check its shape and dtype. Anything else stays as it is."""
    return zeros_like(source) if is_torch(source) and is_recorded() else source


def memory_of(source: Any) -> Any:
    """A dense PyTorch tensor's, whatever follows the tensor."""
    if not torch()._C._are_functorch_transforms_active():
        return _memory_of(source)
    with torch()._C._DisableFuncTorch():
        return _memory_of(torch().func.debug_unwrap(source))


def _memory_of(source: Any) -> Any:
    if source.device.type != "cpu" or source.layout != torch().strided:
        raise SparsaTypeError(f"expected a dense tensor on the CPU, not one of {source.layout} on {source.device}")
    checked_dtype(numpy_dtype(source.dtype), "the PyTorch tensor's dtype")
    source = source.detach().resolve_conj().resolve_neg()
    is_brain_float = source.dtype == torch().bfloat16
    return source.view(torch().int16).numpy().view(bfloat16_dtype()) if is_brain_float else source.numpy()


def to_dense_torch(array: Array) -> Any:
    """A PyTorch tensor that shares an array's memory if it can."""
    flags = array.flags
    if not (flags.carray and array.size > 1) and (not flags.writeable or min(array.strides, default=0) < 0):
        array = array.copy()
    try:
        return torch().from_numpy(array)
    except TypeError:
        if not is_bfloat16(array.dtype):
            raise
    return torch().from_numpy(array.view(np.int16)).view(torch().bfloat16)


def clone_with_strides(tensor: Any) -> Any:
    """A copy that autograd records, and that the programs compiled for the PyTorch tensor's layout also take."""
    if 0 in tensor.stride():
        return tensor[tuple(slice(None if step else 1) for step in tensor.stride())].clone().expand(tensor.shape)
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def tensor_under(array: Any) -> Any:
    """The PyTorch tensor whose memory a NumPy array views, if there is one."""
    return owner if is_torch(owner := memory_owner(array)) else None


def value_array(source: Any, name: str, dtype: Any = None) -> Array:
    """A plain array of a type that tensors store. It shares the source's memory unless it is cast."""
    hide_from_dynamo()
    if type(source) is not np.ndarray:
        if isinstance(source, np.ma.MaskedArray):
            raise SparsaTypeError(f"{name} is a masked array, whose mask would be lost; call its filled(0)")
        source = from_dense_torch(source)
        try:
            source = np.asarray(source)
        except RuntimeError as error:  # PyTorch's, for a tensor in a list
            raise SparsaTypeError(
                f"{name} holds tensors that require a gradient; join them with torch.stack"
            ) from error
        except ValueError:
            raise SparsaValueError(f"{name} has rows of different lengths") from None
    array: Array = source
    if dtype is not None and (array.dtype.kind in "biufc" or is_bfloat16(array.dtype)):
        return array.astype(dtype, copy=False)
    checked_dtype(array.dtype, f"the dtype of {name}")
    return array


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
            indptr, indices = map(to_dense_torch, _row_arrays(pattern, np.int64))
            arrays = indptr, indices, stored.reshape(len(indices), *block)
            return getattr(torch(), f"sparse_{name}_tensor")(*arrays, pattern.shape, check_invariants=False)
        coordinates = pattern.entries().stacked()
        if pattern.entry_positions is not None:
            stored = stored[to_dense_torch(pattern.entry_positions.astype(np.int64))]
        is_sorted = _is_ascending(coordinates)
        listed = torch().sparse_coo_tensor(
            to_dense_torch(coordinates), stored, pattern.shape, check_invariants=False, is_coalesced=is_sorted
        )
        return listed.coalesce() if coalesces and not is_sorted else listed


def _is_ascending(coordinates: Array) -> bool:
    """Whether each column comes strictly after the one before it."""
    is_after = np.zeros(max(coordinates.shape[1] - 1, 0), bool)
    for row in coordinates[::-1]:
        is_after = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & is_after)
    return bool(is_after.all())
