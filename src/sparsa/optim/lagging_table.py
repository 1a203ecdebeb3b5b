"""The memory of a parameter, whose rows may lag behind its optimizer, and how they catch up."""

from __future__ import annotations

import contextvars
import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from sparsa import heuristics
from sparsa.array import interop
from sparsa.array.devices import gpu_of
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.type_aliases import TensorLike
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.optim import table_programs
from sparsa.optim.host_memory import HostMemory
from sparsa.optim.shared_memory import PrivateMemory, SharedMemory, count_holders, shared_memory
from sparsa.optim.table_layout import LAZY_INIT_WORDS, SCALE, SEED, SETTLED, SPARSE_STEPS, STD, Layout
from sparsa.storage.pages import Pages

_LARGE_TABLE = 1 << 22  # elements; past this, a pass over the table takes far longer than a batch
_PASSES_BEFORE_WARNING = 20


def half_loaded() -> SparsaValueError:
    return SparsaValueError("a load was cut short, and left part of the old state and part of the new; load again")


class _HalfLoadedArrays(list[Array]):
    """Every program that reads a parameter spreads out its arrays, so this one place refuses them all."""

    def __iter__(self) -> NoReturn:
        raise half_loaded()


class LaggingTable(ParameterBase):
    """The base of `Parameter`, which adds NumPy's indexing and operators."""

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
        holders, self._memory = count_holders(array), memory_on(gpu_of(array))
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
                    "such as the tensor or array it was made from, a view or a state_dict; for steps that cost only "
                    "their batch, delete that or keep a copy, and clone what torch.from_numpy gives",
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
        height = max(1, heuristics.TABLE_BLOCK_ELEMENTS // max(1, math.prod(self._weights.shape[1:])))
        return ((start, min(start + height, rows)) for start in range(0, rows, height))

    def _clear(self) -> None:
        """A block that is zero already is not written, since it may be a hole in a file."""
        if self._pages is not None:
            self._pages.clear()
            return
        for start, stop in self._blocks():
            if self.device != "cpu" or (block := self._weights[start:stop]).view(f"i{block.itemsize}").any():
                self._weights[start:stop] = 0

    def _copy_into(self, result: Array) -> None:
        self._require_loaded()
        for start, stop in self._blocks():
            if self._is_behind or self._layout.is_lazy:
                (result[start:stop],) = self._read(np.arange(start, stop), self._layout, self._arrays, (0,))
            else:
                result[start:stop] = self._weights[start:stop]

    def _catch_up(self, rows: Array) -> None:
        if self._is_behind or self._layout.is_lazy:
            call(table_programs.touch, (), (self, self._memory.placed(rows)))


def memory_on(ordinal: int | None) -> HostMemory:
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
