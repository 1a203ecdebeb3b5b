"""The tensor that users hold."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.formats.format import AnyFormat, is_dense
from sparsa.formats.levels import Array
from sparsa.formats.parser import as_format
from sparsa.frontend import foreign
from sparsa.frontend.arithmetic import CURRENT_TRACE, OPERATORS, Arithmetic, is_asked_by_scipy
from sparsa.storage import selection, structure
from sparsa.storage.convert import convert, dense_pattern, to_array
from sparsa.storage.movement import Movement
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import Values, aligned_empty, checked_dtype

_FLOAT64 = np.dtype(np.float64)


class Tensor(Arithmetic):
    """A shape, a format, the entries that are stored, and their values.

    Make one with `asarray`, `from_coo`, `from_csr`, `from_padded` or `read`. Its pattern never changes.
    Its values may be updated in place, through `values`.
    """

    __slots__ = ("__weakref__", "_pattern", "_values")
    _pattern: Pattern
    _values: Values

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise SparsaTypeError("make a Tensor with sparsa.asarray, from_coo, from_csr, from_padded or read")

    @staticmethod
    def _sharing(pattern: Pattern, values: Values) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._pattern, tensor._values = pattern, values
        return tensor

    @staticmethod
    def _of(pattern: Pattern, slot_values: Array | None) -> Tensor:
        """Checks nothing: the values are as `_slot_values` promises."""
        tensor = object.__new__(Tensor)
        tensor._pattern, tensor._values = pattern, Values(slot_values)
        return tensor

    def _slot_values(self) -> Array | None:
        """What kernels read: a plain, aligned, contiguous, native array of one value a slot. None for all ones."""
        values = self._values
        return values.slots if values.entries is None else values.refreshed(self._pattern)

    def _as_array(self) -> Array:
        """The values of a tensor in a plain, dense format: the caller's own array, even if that is strided."""
        values = self._values
        if values.entries is not None:
            return to_array(self._pattern, values.entries)
        is_constant = values.is_constant and values.slots is not None
        return values.constant_array(self._pattern, self.to_numpy) if is_constant else self.to_numpy()

    def _is_captured(self) -> bool:
        """Whether a traced function is using it. What copies its values must then be traced, or they would go stale."""
        is_fixed = self._values.is_constant or self._values.slots is None
        return CURRENT_TRACE.get() is not None and not is_fixed and not is_dense(self.format)

    def _moved(self, movement: Movement) -> Tensor:
        if movement.pattern is self._pattern:
            return self
        return Tensor._of(movement.pattern, movement.apply(self._slot_values()))

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return self._pattern.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._pattern.shape)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return math.prod(self._pattern.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values; float64 if none are stored."""
        return _FLOAT64 if self._values.slots is None else self._values.slots.dtype

    @property
    def format(self) -> AnyFormat:
        """How the entries are stored."""
        return self._pattern.format

    @property
    def nnz(self) -> int:
        """The number of stored entries, counting stored zeros and each repeat, but not padding."""
        return self._pattern.nnz

    @property
    def coords(self) -> Array:
        """The indices of the stored entries, in storage order: a new int64 array of shape (ndim, nnz)."""
        return self._pattern.entries().stacked()

    @property
    def values(self) -> Array:
        """One value for each column of `coords`. Updating it in place changes the tensor.

        It is read-only for a constant, and for a tensor that stores no values.
        """
        return self._values.lend(self._pattern)

    @values.setter
    def values(self, values: Any) -> None:
        # `A.values *= 2` updates the array in place, and then assigns it back.
        if values is not self._values.entries and values is not self._values.slots:
            raise SparsaTypeError("values cannot be replaced: write A.values[:] = v, or use A.with_values(v)")

    @property
    def pattern(self) -> Tensor:
        """The same entries, all ones. It stores no values, and takes the other operand's dtype."""
        return Tensor._of(self._pattern, None)

    @property
    def T(self) -> Tensor:
        """The tensor with its dimensions reversed. Nothing is copied."""
        return Tensor._sharing(self._pattern.transposed(range(self.ndim - 1, -1, -1)), self._values)

    def transpose(self, *axes: Any) -> Tensor:
        """The dimensions in another order, by default reversed. Nothing is copied: `csr` becomes `csc`."""
        order = axes[0] if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])) else axes or None
        return Tensor._sharing(self._pattern.transposed(structure.checked_axes(order, self.ndim)), self._values)

    def reshape(self, *shape: Any) -> Tensor:
        """The same entries in another shape, in C order. One size may be -1."""
        if self._is_captured():
            return OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape)  # type: ignore[no-any-return]
        sizes = structure.resolved_shape(shape[0] if len(shape) == 1 else shape, self.shape)
        if sizes != self.shape and is_dense(self.format):
            return Tensor._of(dense_pattern(sizes), self.to_numpy().ravel())
        return self._moved(structure.reshape(self._pattern, sizes))

    def asformat(self, format: str | AnyFormat) -> Tensor:
        """The tensor in another format, or itself if it is in that format already.

        Stored zeros stay stored, except from a dense format to a sparse one. Repeated entries stay if the
        format can hold them, and are summed otherwise.
        """
        target = as_format(format, self.ndim)
        if self._is_captured() and target != self.format:
            return OPERATORS["asformat"](self, format)  # type: ignore[no-any-return]
        return self if target == self.format else Tensor._of(*convert(self._pattern, self._slot_values(), target))

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """The same pattern, with the values cast as NumPy casts them."""
        dtype, values = checked_dtype(foreign.numpy_dtype(dtype)), self._slot_values()
        if self._is_captured():
            return OPERATORS["astype"](self, dtype)  # type: ignore[no-any-return]
        if values is None:
            return Tensor._of(self._pattern, np.ones(self._pattern.slots, dtype))
        return self if dtype == values.dtype and not copy else Tensor._of(self._pattern, values.astype(dtype))

    def with_values(self, values: Any) -> Tensor:
        """The same pattern with other values, one for each column of `coords`. They are shared, not copied."""
        if values is None:
            return self.pattern
        if isinstance(values, Arithmetic) and not isinstance(values, Tensor):  # it is being traced
            return OPERATORS["with_values"](self, values)  # type: ignore[no-any-return]
        array = foreign.value_array(values, "values")
        if array.shape != (self.nnz,):
            raise SparsaValueError(f"values has shape {array.shape}, and the tensor stores {self.nnz} entries")
        if foreign.wants_gradient(values):
            return OPERATORS["with_values" if CURRENT_TRACE.get() else "track_values"](self, values)  # type: ignore[no-any-return]
        return Tensor._sharing(self._pattern, Values.of_entries(self._pattern, array))

    def copy(self) -> Tensor:
        """A tensor with values of its own. The pattern is immutable, so it is shared."""
        values = self._slot_values()
        return Tensor._of(self._pattern, None if values is None else values.copy())

    @property
    def device(self) -> str:
        """Where the values are: "cpu", or a GPU such as "cuda:0"."""
        return "cpu"

    def to(self, device: Any) -> Tensor:
        """The tensor on "cpu", "cuda" or "cuda:N", or itself if it is there. A pattern goes to each GPU only once."""
        from sparsa.frontend.device_tensor import moved  # which `import sparsa` should not wait for

        return moved(self, device)

    def to_numpy(self) -> Array:
        """A dense array, with zero for each absent entry. That of a `dense` tensor shares its values."""
        values = self._values
        is_shared = self._pattern.is_array and values.entries is not None and values.entries.dtype.isnative
        return to_array(self._pattern, values.entries if is_shared else self._slot_values())

    def to_scipy(self) -> Any:
        """A copy as a SciPy sparse array: in the same format if SciPy has it, or else as CSR or COO."""
        return foreign.to_scipy(self._pattern, self._slot_values())

    def to_torch(self, *, copy: bool = True) -> Any:
        """A copy as a PyTorch tensor: in the same layout if PyTorch has it, or else as sparse COO.

        With `copy=False` it shares the values, unless they are padded or constant.
        """
        return foreign.to_torch(self._pattern, self._slot_values(), copy)

    def matvec(self, x: Any) -> Any:
        """`self @ x`. By this and `rmatvec`, SciPy's solvers take a matrix as a linear operator."""
        return self @ x

    def rmatvec(self, x: Any) -> Any:
        """The conjugate transpose times `x`."""
        return (self.T @ x.conj()).conj() if self.dtype.kind == "c" else self.T @ x

    matmat, rmatmat = matvec, rmatvec

    def __getitem__(self, key: Any) -> Any:
        """Indexes as NumPy does. A single element is a NumPy scalar, and part of a dense tensor a NumPy array."""
        given = key if isinstance(key, tuple) else (key,)
        has_traced_ids = any(isinstance(item, Arithmetic) and not isinstance(item, Tensor) for item in given)
        if has_traced_ids or (self._is_captured() and not any(map(_is_mask, given))):
            return OPERATORS["getitem"](self, key)
        if self._is_captured():
            return OPERATORS["select_by_mask"](
                self, lambda: selection.parse_key([*map(_index_item, given)], self.shape)
            )
        items = tuple(map(_index_item, given))
        chosen = selection.parse_key(items, self.shape)
        if is_dense(self.format):
            pieces = (item.indices if isinstance(item, selection.Mask) else (item,) for item in items)
            return self.to_numpy()[tuple(itertools.chain(*pieces))]
        result = self._moved(selection.select(self._pattern, chosen))
        return result if result.ndim else result.to_numpy()[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        raise SparsaTypeError("a tensor's pattern is fixed: update A.values in place, or build a new tensor")

    def __len__(self) -> int:
        if not self.shape:
            raise SparsaTypeError("a 0-dimensional tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise SparsaValueError(f"the truth value of a tensor of shape {self.shape} is ambiguous")
        return bool(self.to_numpy().item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not is_dense(self.format):
            if is_asked_by_scipy():
                return np.array(None)  # SciPy's operators defer to ours only if they get an opaque object
            raise SparsaTypeError("a sparse tensor is never made dense implicitly; call its to_numpy() or to_scipy()")
        return np.array(self.to_numpy(), dtype, copy=copy)

    def __repr__(self) -> str:
        values = "no values" if self._values.slots is None else f"dtype={self.dtype}"
        constant = ", constant" if self._values.is_constant else ""
        format = self.format.name or str(self.format)
        return f"Tensor(shape={self.shape}, nnz={self.nnz}, {values}, format={format!r}{constant})"

    def __copy__(self) -> Tensor:
        return Tensor._sharing(self._pattern, self._values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.__copy__() if self._values.is_constant else self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._pattern, self._slot_values(), self._values.is_constant)


def _is_mask(item: Any) -> bool:
    return foreign.is_scipy(item) or isinstance(item, Tensor) or getattr(item, "dtype", None) == np.dtype(bool)


def _index_item(item: Any) -> Any:
    if foreign.is_scipy(item):
        item = Tensor._of(*foreign.from_scipy(item, None))
    if not isinstance(item, Tensor):
        return foreign.from_dense_torch(item)
    if is_dense(item.format):
        return item.to_numpy()
    if (values := item._slot_values()) is None or values.dtype != bool:
        raise selection.BadIndexError(f"a sparse index must be a mask of booleans, not of {item.dtype}")
    return selection.sparse_mask(item._pattern, values)


def frozen(pattern: Pattern, slot_values: Array | None) -> Tensor:
    """A constant with its own copy of the values."""
    if slot_values is not None:
        copy = aligned_empty(len(slot_values), slot_values.dtype)
        copy[:] = slot_values
        # NumPy refuses to make a view of a read-only array writeable again.
        for array in copy, copy.base:
            cast(Array, array).setflags(write=False)
        slot_values = copy
    return Tensor._sharing(pattern, Values(slot_values, is_constant=True))


def _restore(pattern: Pattern, values: Array | None, is_constant: bool) -> Tensor:
    if values is not None:
        if values.shape != (pattern.slots,):
            raise SparsaValueError(f"the pickled tensor is damaged: it has {values.size} values, not {pattern.slots}")
        values = np.require(np.asarray(values), checked_dtype(values.dtype), ("C", "A", "W"))
    return frozen(pattern, values) if is_constant else Tensor._of(pattern, values)
