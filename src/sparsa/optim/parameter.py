"""`Parameter`: an array that an optimizer changes in place, with NumPy's ways to read and write it."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.devices import gpu_of, parse_device
from sparsa.array.scipy_operands import answer_to_scipy
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import DeviceLike, DTypeLike, ShapeLike
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaError, SparsaIndexError, SparsaTypeError, SparsaValueError
from sparsa.ops.dense_indexing import expanded_key
from sparsa.ops.indexing import getitem
from sparsa.ops.numpy_functions import UFUNCS
from sparsa.optim.lagging_table import LaggingTable, memory_on, require_float
from sparsa.optim.shared_memory import PrivateMemory
from sparsa.optim.table_layout import SCALE
from sparsa.storage.checks import checked_integer, checked_shape
from sparsa.storage.pages import Pages
from sparsa.storage.values import checked_dtype
from sparsa.tracing.trace import CURRENT
from sparsa.tracing.tracer import misuse


@contextlib.contextmanager
def _checked_by_numpy(shape: tuple[int, ...]) -> Iterator[None]:
    """Keys, shapes and values mean what they do to NumPy, so it is NumPy that finds the bad ones."""
    try:
        yield
    except SparsaError:
        raise
    except (IndexError, TypeError, ValueError) as error:
        kind = next(
            own for own in (SparsaIndexError, SparsaTypeError, SparsaValueError) if isinstance(error, own.__bases__)
        )
        raise kind(f"a parameter of shape {shape}: {error}") from None


def _in_place(name: str) -> Callable[[Parameter, Any], Parameter]:
    return lambda self, other: self._apply_in_place(name, other)


class Parameter(LaggingTable):
    """A trainable array, which shares the memory of `array`. Use it wherever an array is taken.

    Every read through it is up to date.

    Parameters
    ----------
    array
        Real floats, which may be in a `np.memmap`. A NumPy array is read-only while rows lag in it, which they do from
        an exact row-sparse step until the optimizer is flushed or dropped.

    Examples
    --------
    >>> w = sa.Parameter(np.ones(2))
    >>> sa.optim.SGD([w], lr=0.5).step([np.array([1.0, 2])])
    >>> w.to_numpy()
    array([0.5, 0. ])
    """

    __module__ = "sparsa"  # so that a pickle names it there, wherever a later release defines it
    __slots__ = ()

    @classmethod
    def zeros(cls, shape: ShapeLike, dtype: DTypeLike = np.float32) -> Parameter:
        """A parameter of zeros, whose rows take memory when they are first changed.

        Parameters
        ----------
        shape
            The size of each dimension.
        dtype
            A real float type.

        Returns
        -------
        Parameter

        Examples
        --------
        >>> sa.Parameter.zeros((1_000_000, 2))[7]
        array([0., 0.], dtype=float32)
        """
        sizes = checked_shape(shape if np.iterable(shape) else (shape,))
        pages = Pages(sizes or (1,), require_float(checked_dtype(interop.numpy_dtype(dtype))))
        parameter = cls(pages.array.reshape(sizes))
        parameter._pages, parameter._shared = pages, PrivateMemory()
        return parameter

    @classmethod
    def normal(cls, shape: ShapeLike, std: float = 1.0, seed: int = 0, dtype: DTypeLike = np.float32) -> Parameter:
        """A parameter of normal numbers, whose rows take memory and their values when they are first used.

        Parameters
        ----------
        shape
            The size of each dimension.
        std
            The standard deviation. The mean is zero.
        seed
            An element depends only on the seed, its row and its place in the row.
        dtype
            A real float type.

        Returns
        -------
        Parameter
        """
        std = std[()] if isinstance(std, np.ndarray) else std
        if not isinstance(std, numbers.Real):
            raise SparsaTypeError(f"std must be a number, not {type(std).__name__}")
        if not 0 <= float(std) < math.inf:
            raise SparsaValueError(f"std must be finite and not negative, not {std}")
        parameter, seed = cls.zeros(shape, dtype), checked_integer(seed, "seed")
        if std and parameter.size:
            parameter._set_lazy_init(seed, float(std))
        return parameter

    def _rows(self, item: Any) -> Array:
        """The rows that the first item of a key names, in the shape that it gives them."""
        count = len(self._weights)
        with _checked_by_numpy(self.shape):
            if isinstance(item, slice):
                return np.arange(*item.indices(count))
            ids = np.asarray(interop.from_dense_torch(item))
        if ids.dtype == bool and ids.shape == (count,):
            return np.flatnonzero(ids)
        if ids.dtype.kind not in "iu" and ids.size:
            raise SparsaTypeError(f"ids must be integers, or a mask with one entry a row, not {ids.dtype}")
        if (is_bad := (ids >= count) | (ids < (0 if ids.ndim else -count))).any():
            raise SparsaIndexError(f"id {ids[is_bad].flat[0]} is out of range for a dimension of size {count}")
        return np.asarray(ids.astype(np.int64) % max(count, 1))

    def to(self, device: DeviceLike) -> Parameter:
        """A new parameter with these weights on a device, or this one if it is there.

        Parameters
        ----------
        device
            "cpu", "cuda" or "cuda:N".

        Returns
        -------
        Parameter
        """
        if (ordinal := parse_device(device, gpu_of(self) or 0)) == gpu_of(self):
            return self
        if ordinal is None:
            require_memory(f"a copy of {self!r}", self.size * self.dtype.itemsize, "copy some of its rows instead")
        shape = self._weights.shape
        weights = np.empty(shape, self.dtype) if ordinal is None else memory_on(ordinal).zeros(shape, self.dtype)[0]
        self._copy_into(weights)
        return Parameter(weights.reshape(self.shape))

    def to_numpy(self) -> Array:
        """An up-to-date copy."""
        if trace := CURRENT.get():
            return trace.lift(self)  # type: ignore[return-value]
        if self.device != "cpu":
            return np.asarray(self._weights)  # which raises
        require_memory(f"a copy of a parameter of shape {self.shape}", self._weights.nbytes, "index it by rows instead")
        self._copy_into(result := np.empty(self._weights.shape, self.dtype))
        return result.reshape(self.shape)

    def _whole(self) -> Any:
        return self.to_numpy() if self.device == "cpu" else self[...]

    def __getitem__(self, key: Any) -> Any:
        """A copy, for which only the rows named are read. As in a lookup, a negative id in an array is an error."""
        if CURRENT.get() or self.device != "cpu":
            return getitem(self, key)
        with _checked_by_numpy(self.shape):
            return self._looked_up(key)

    def _looked_up(self, key: Any) -> Any:
        self._require_loaded()
        items = expanded_key(key, self.ndim)
        if self._is_scalar or not starts_with_rows(items):
            return self.to_numpy()[key]
        rows = self._rows(items[0])
        if self._is_behind or self._layout.is_lazy:
            (gathered,) = self._read(np.ascontiguousarray(rows.reshape(-1)), self._layout, self._arrays, (0,))
        else:
            gathered = self._weights[rows.reshape(-1)]
        return gathered[(_places(items[0], rows), *items[1:])]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Assigns as NumPy does. The optimizer's state for those rows stays as it is."""
        if CURRENT.get():
            raise misuse("this assigns into a traced value", "Assign to a parameter outside the traced function.")
        key = tuple(map(self._memory.fetched, key if isinstance(key, tuple) else (key,)))
        if (value := interop.value_array(self._memory.fetched(value), "the value")).dtype.kind == "c":
            raise SparsaTypeError(f"a parameter holds real floats, not {value.dtype}")
        self._require_loaded()
        self._mark_changed()
        with _checked_by_numpy(self.shape):
            self._assign(key, value)

    def _require_writeable(self) -> None:
        if not self._weights.flags.writeable:
            raise SparsaValueError("the parameter's array is read-only")

    def _assign(self, key: Any, value: Array) -> None:
        if self.device != "cpu":
            self._assign_through_copy(key, value)
            return
        self._require_writeable()
        items = [0] if self._is_scalar else expanded_key(key, self.ndim)
        rows = self._rows(items[0] if starts_with_rows(items) else slice(None)).reshape(-1)
        self._catch_up(rows)
        self._weights.reshape(self.shape)[key] = value
        if self._lazy_init is not None:  # no bit set would mean that the row is yet to be initialized
            first = self._weights.T[(0,) * (self._weights.ndim - 1)]
            first[rows[first[rows] == 0]] = -0.0

    def _assign_through_copy(self, key: Any, value: Any) -> None:
        """NumPy cannot index a GPU's memory, so the rows come to the CPU and go back."""
        items = [None] if self._is_scalar else expanded_key(key, self.ndim)
        rows = self._rows(items[0] if starts_with_rows(items) else slice(None))
        if not starts_with_rows(items):
            shape = self.shape
        elif isinstance(items[0], slice):
            shape, key = (len(rows), *self.shape[1:]), (slice(None), *items[1:])
        else:
            given, (rows, places) = rows.shape, np.unique(rows, return_inverse=True)
            shape, key = (len(rows), *self.shape[1:]), (places.reshape(given), *items[1:])
        self._catch_up(rows)
        block = self._weights[rows]
        block.reshape(shape)[key] = value
        self._weights[rows] = block

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "subtract", "multiply", "divide"))
    __ifloordiv__, __imod__, __ipow__, __imatmul__ = map(_in_place, ("floor_divide", "remainder", "power", "matmul"))

    def _apply_in_place(self, name: str, other: Any) -> Parameter:
        if CURRENT.get():
            raise misuse("this changes a parameter in place", "Change a parameter outside the traced function.")
        other = other.detach() if interop.is_torch(other) else other
        other = other[()] if isinstance(other, np.ndarray) and not other.ndim else other
        if isinstance(other, numbers.Real) and name != "matmul" and self.device == "cpu":
            self._apply_number(getattr(np, name), other)
            return self
        result = UFUNCS[name](self, other)
        if tuple(result.shape) != self.shape:
            raise SparsaValueError(f"a parameter of shape {self.shape} cannot hold a result of {tuple(result.shape)}")
        self[...] = result.asformat("dense") if isinstance(result, Tensor) else result
        return self

    def _apply_number(self, ufunc: np.ufunc, number: Any) -> None:
        """It needs no copy of the table, and scaling leaves the rows that were never used without memory."""
        self._require_writeable()
        self._require_loaded()
        with np.errstate(all="ignore"):
            of_zero, of_one = ufunc(np.array([0.0, 1.0]), number)
        scales = ufunc in (np.multiply, np.divide) and of_zero == 0 and math.isfinite(of_one)
        if self._pages is not None and not scales:
            require_memory(f"changing every row of {self!r}", self._weights.nbytes, "assign to some rows instead")
        self._mark_changed()
        if self._trainer is not None:
            self._trainer.release()
        self._settle(initializes=not scales)
        if self._pages is None or not scales:
            ufunc(self._weights, number, out=self._weights, casting="unsafe")
            return
        for start, stop in self._blocks():
            rows = self._pages.touched_rows(start, stop)
            block = self._weights[slice(start, stop) if rows is None else rows]
            is_used = block.reshape(len(block), block[:1].size).view(f"i{block.itemsize}").any(axis=1)
            rows = (np.arange(start, stop) if rows is None else rows)[is_used]
            self._assign(rows, ufunc(block[is_used], number))
        if self._lazy_init is not None:
            self._lazy_init.view(np.float64)[SCALE] *= of_one

    def __bool__(self) -> bool:
        if self.size != 1:
            raise SparsaValueError(f"the truth value of a parameter of shape {self.shape} is ambiguous")
        return bool(float(self))

    def __float__(self) -> float:
        if self.size != 1:
            raise SparsaTypeError(f"only a parameter of one element is a number, and this has shape {self.shape}")
        return float(self._whole().item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if (answer := answer_to_scipy()) is not None:
            return answer
        if CURRENT.get():
            raise misuse("this gives NumPy a parameter", "Use Sparsa's operators, so that later calls see its changes.")
        if copy is False:
            raise SparsaValueError("a parameter is always copied, since its own array may be out of date")
        return np.asarray(self.to_numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parameter, (self.to_numpy(),)

    def __repr__(self) -> str:
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return f"Parameter(shape={self.shape}, dtype={self.dtype}{device})"


def starts_with_rows(items: Sequence[Any]) -> bool:
    return items[0] is not None and not (np.ndim(items[0]) > 1 and np.asarray(items[0]).dtype == bool)


def _places(item: Any, rows: Array) -> Any:
    """What indexes the rows that were read as `item` would have indexed the table."""
    return slice(None) if isinstance(item, slice) else np.arange(rows.size).reshape(rows.shape)
