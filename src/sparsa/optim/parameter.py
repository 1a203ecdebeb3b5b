"""`Parameter`: an array that an optimizer changes in place, and whose rows are brought up to date as they are read."""

from __future__ import annotations

import contextlib
import contextvars
import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from sparsa.array import interop
from sparsa.array.devices import gpu_of, parse_device
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.scipy_operands import answer_to_scipy
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import DeviceLike, DTypeLike, ShapeLike, TensorLike
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaError, SparsaIndexError, SparsaTypeError, SparsaValueError
from sparsa.ops.dense_indexing import expanded_key
from sparsa.ops.indexing import getitem
from sparsa.ops.numpy_functions import UFUNCS
from sparsa.optim import table_programs
from sparsa.optim.host_memory import HostMemory
from sparsa.optim.shared_memory import PrivateMemory, SharedMemory, count_holders, shared_memory
from sparsa.optim.table_layout import LAZY_INIT_WORDS, SCALE, SEED, SETTLED, SPARSE_STEPS, STD, Layout
from sparsa.storage.checks import checked_integer, checked_shape
from sparsa.storage.pages import Pages
from sparsa.storage.values import checked_dtype
from sparsa.tracing.trace import CURRENT
from sparsa.tracing.tracer import misuse

_BLOCK_ELEMENTS = 1 << 22
_LARGE_TABLE = 1 << 22  # elements; past this, a pass over the table takes far longer than a batch
_PASSES_BEFORE_WARNING = 20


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


def half_loaded() -> SparsaValueError:
    return SparsaValueError("a load was cut short, and left part of the old state and part of the new; load again")


class _HalfLoadedArrays(list[Array]):
    """Every program that reads a parameter spreads out its arrays, so this one place refuses them all."""

    def __iter__(self) -> NoReturn:
        raise half_loaded()


def _in_place(name: str) -> Callable[[Parameter, Any], Parameter]:
    return lambda self, other: self._apply_in_place(name, other)


class Parameter(ParameterBase):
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

    _layout: Layout
    __slots__ = (
        "__weakref__",
        "_is_half_loaded",
        "_lazy_init",
        "_memory",
        "_optimizers",
        "_pages",
        "_passes",
        "_shared",
        "_trainer",
    )
    _shared: SharedMemory

    def __init__(self, array: TensorLike) -> None:
        holders, self._memory = count_holders(array), _memory_on(gpu_of(array))
        weights = self._memory.shared_weights(array)
        require_float(weights.dtype)
        self._start(array, weights.reshape(weights.shape or (1,)), not weights.shape)
        if self.device == "cpu":
            is_shared = isinstance(array, np.ndarray) or weights.base is not None  # or it is a copy, as of a list
        else:
            is_shared, weights = weights is not array, None  # whose references would count as this parameter's
        if is_shared:
            own = count_holders(array) - holders
            self._shared = shared_memory(self, array, own)

    def _start(self, source: Any, weights: Array, is_scalar: bool) -> None:
        self._weights, self._is_scalar, self._is_half_loaded = weights, is_scalar, False
        self._shared = PrivateMemory()
        self._passes = 0  # steps in a row that have had to catch up every row
        self._changes, self._torch_tensor = 0, _torch_tensor_under(source)
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pages: Pages | None = None  # if the memory is its own
        self._lazy_init: Array | None = None
        self._attach(None, Layout(), ())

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

    def _set_lazy_init(self, seed: int | None, std: float = 0.0, scale: float = 1.0) -> None:
        words = self._memory.words(np.zeros(LAZY_INIT_WORDS, np.int64))
        words.view(np.uint64)[SEED] = (seed or 0) % 2**64
        words.view(np.float64)[[STD, SCALE]] = std, scale
        self._lazy_init = None if seed is None else words
        self._attach(None, Layout(), ())

    def _attach(self, trainer: Any, layout: Layout, arrays: Sequence[Array]) -> None:
        """Reads need an optimizer's arrays only if its rule moves the idle rows."""
        lazy_init = [] if self._lazy_init is None else [self._lazy_init]
        # A new object even if it is empty, since programs that captured this parameter tell by its identity.
        own = (_HalfLoadedArrays if self._is_half_loaded else list)([*lazy_init, *(arrays if layout.idle_step else ())])
        # The last call comes first, so that Ctrl-C cannot land between these three.
        self._layout = (layout if layout.idle_step else Layout())._replace(is_lazy=bool(lazy_init))
        self._trainer = trainer if layout.idle_step else None
        self._arrays = own

    def _set_half_loaded(self, is_half_loaded: bool) -> None:
        own = (_HalfLoadedArrays if is_half_loaded else list)(self._arrays[:])
        self._is_half_loaded, self._arrays = is_half_loaded, own

    def _require_loaded(self) -> None:
        if self._is_half_loaded:
            raise half_loaded()

    @property
    def _is_behind(self) -> bool:
        trainer = self._trainer
        return trainer is not None and trainer.clock.item(SETTLED) < trainer.clock.item(SPARSE_STEPS)

    @property
    def _lags(self) -> bool:
        """Whether memory that is shared differs from the values."""
        return not self._shared.is_private and (self._is_behind or self._lazy_init is not None)

    def _protect_shared_memory(self) -> None:
        """After a step or a load, which may have left rows behind."""
        if not self._lags:
            self._shared.unlock()
        elif not self._shared.is_exposed():
            self._passes = 0
            self._shared.lock()
        else:
            self._settle()
            self._passes += 1
            if self._passes == _PASSES_BEFORE_WARNING and self.size > _LARGE_TABLE:
                warnings.warn(
                    f"each step updates all of a table of shape {self.shape}, since something else holds its memory, "
                    "such as the tensor it was made from, a view or a state_dict; for steps that cost only their "
                    "batch, delete that or keep a copy",
                    stacklevel=2,
                )

    def _settle(self, initializes: bool = False) -> None:
        """Catches up every row.

        Those that are yet to be initialized stay so, unless it `initializes` or the array is shared.
        """
        if not self._is_half_loaded:
            initializes = self._lazy_init is not None and (initializes or self._pages is None)
            if self._is_behind or initializes:  # in a context of its own, or it would join a trace that is under way
                contextvars.Context().run(
                    call, table_programs.settle, (self._layout, initializes), (self._weights, *self._arrays)
                )
            if initializes and self._lazy_init is not None:  # so that a zero that is written into the array stays one
                self._lazy_init, self._layout, self._arrays = (
                    None,
                    self._layout._replace(is_lazy=False),
                    self._arrays[1:],
                )
        self._shared.unlock()
        self._memory.wait()

    def _read(self, rows: Array, layout: Layout, arrays: Sequence[Array], numbers: tuple[int, ...]) -> list[Array]:
        """Some of the layout's variables for these rows, which must be in range."""
        found = call(table_programs.read, (layout, numbers), (self._memory.placed(rows), self._weights, *arrays))
        return [*map(self._memory.fetched, found)]

    def _blocks(self) -> Iterator[tuple[int, int]]:
        rows = len(self._weights)
        height = max(1, _BLOCK_ELEMENTS // max(1, math.prod(self._weights.shape[1:])))
        return ((start, min(start + height, rows)) for start in range(0, rows, height))

    def _clear(self) -> None:
        """A block that is zero already is not written, since it may be a hole in a file."""
        if self._pages is not None:
            self._pages.clear()
            return
        for start, stop in self._blocks():
            if self.device != "cpu" or (block := self._weights[start:stop]).view(f"i{block.itemsize}").any():
                self._weights[start:stop] = 0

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

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return () if self._is_scalar else self._weights.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._weights.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return np.dtype(self._weights.dtype)

    @property
    def device(self) -> str:
        """Where the weights are: "cpu", or a GPU such as "cuda:0"."""
        return self._memory.name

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
        weights = np.empty(shape, self.dtype) if ordinal is None else _memory_on(ordinal).zeros(shape, self.dtype)[0]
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

    def _copy_into(self, result: Array) -> None:
        self._require_loaded()
        for start, stop in self._blocks():
            if self._is_behind or self._layout.is_lazy:
                (result[start:stop],) = self._read(np.arange(start, stop), self._layout, self._arrays, (0,))
            else:
                result[start:stop] = self._weights[start:stop]

    def _whole(self) -> Any:
        return self.to_numpy() if self.device == "cpu" else self[...]

    def __getitem__(self, key: Any) -> Any:
        """A copy, for which only the rows named are read. As in a lookup, a negative id in an array is an error."""
        if CURRENT.get() or self.device != "cpu":
            return getitem(self, key)
        with _checked_by_numpy(self.shape):
            return self._picked(key)

    def _picked(self, key: Any) -> Any:
        self._require_loaded()
        items = expanded_key(key, self.ndim)
        if self._is_scalar or not starts_with_rows(items):
            return self.to_numpy()[key]
        rows = self._rows(items[0])
        if self._is_behind or self._layout.is_lazy:
            (picked,) = self._read(np.ascontiguousarray(rows.reshape(-1)), self._layout, self._arrays, (0,))
        else:
            picked = self._weights[rows.reshape(-1)]
        return picked[(_places(items[0], rows), *items[1:])]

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

    def _catch_up(self, rows: Array) -> None:
        if self._is_behind or self._layout.is_lazy:
            call(table_programs.touch, (), (self, self._memory.placed(rows)))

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


def _memory_on(ordinal: int | None) -> HostMemory:
    if ordinal is None:
        return HostMemory()
    from sparsa.optim.device_memory import DeviceMemory  # which `import sparsa` should not wait for

    return DeviceMemory.of(ordinal)


def _torch_tensor_under(source: Any) -> Any:
    """An alias that shares the version counter of the tensor that `source` is or views, if there is one."""
    tensor = interop.tensor_under(source)
    return None if tensor is None or tensor.is_inference() else tensor.detach()


def require_float(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if not is_inexact(dtype) or dtype.kind == "c":
        raise SparsaTypeError(f"a parameter holds real floats, not {dtype}")
    return dtype


def starts_with_rows(items: Sequence[Any]) -> bool:
    return items[0] is not None and not (np.ndim(items[0]) > 1 and np.asarray(items[0]).dtype == bool)


def _places(item: Any, rows: Array) -> Any:
    """What indexes the rows that were read as `item` would have indexed the table."""
    return slice(None) if isinstance(item, slice) else np.arange(rows.size).reshape(rows.shape)
