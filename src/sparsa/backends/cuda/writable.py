"""The arrays that training changes in place: those on a GPU, and the few words that stay in Python's memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from sparsa.backends.cuda.dlpack import CUDA, View, packed_strides
from sparsa.backends.cuda.driver import DEFAULT_STREAM, Array, Device, Memory
from sparsa.errors import SparsaTypeError

_BLOCK_BYTES = 1 << 24


class HostWords(np.ndarray[Any, Any]):
    """An operand of a GPU's program that its launches read and write, and its kernels never do."""


@dataclass(eq=False)
class WritableArray(View):
    """It is packed. Indexing it, by rows and then by a slice, copies to or from the CPU and waits for the whole GPU.

    `source` is the array whose memory it shares, and `stream` is the one that used it last.
    """

    device: Device
    source: Any = None
    stream: int = DEFAULT_STREAM

    @staticmethod
    def zeros(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> WritableArray:
        with device:
            memory = device.zeros(math.prod(shape) * dtype.itemsize)
        return WritableArray(memory.address, dtype, shape, packed_strides(shape), memory, device)

    def use_on(self, stream: int) -> None:
        """A change of stream waits, since the last one may be gone by now and cannot be given an event."""
        if stream != self.stream:
            self.device.wait()
            self.stream = stream
            if isinstance(self.owner, Memory):
                self.owner.lend()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, shape: tuple[int, ...]) -> WritableArray:
        return replace(self, shape=shape, strides=packed_strides(shape))

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device.ordinal

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise SparsaTypeError(
            f'the parameter is on {self.device.name}, and this needs its values on the CPU; call its to("cpu")'
        )

    def _blocks(self, rows: Array) -> Iterator[tuple[Array, Array, int, Array]]:
        """The blocks that hold these rows: which of the rows, their places in it, its address and a copy of it."""
        row_bytes = math.prod(self.shape[1:]) * self.itemsize
        numbers = rows // max(1, _BLOCK_BYTES // max(row_bytes, 1))
        order = np.argsort(numbers, kind="stable")
        self.device.wait()
        for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(rows) else ():
            first, last = int(rows[own].min()), int(rows[own].max())
            block = np.empty((last + 1 - first, *self.shape[1:]), self.dtype)
            self.device.download(self.address + first * row_bytes, block, DEFAULT_STREAM)
            yield own, rows[own] - first, self.address + first * row_bytes, block

    def _split(self, key: Any) -> tuple[Array, list[Any], tuple[int, ...]]:
        """The rows, the rest of the key, and the shape of what it selects."""
        rows, *rest = key if isinstance(key, tuple) else (key,)
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        return rows, rest, (len(rows), *np.broadcast_to(0, self.shape[1:])[tuple(rest)].shape)

    def __getitem__(self, key: Any) -> Array:
        rows, rest, shape = self._split(key)
        result = np.empty(shape, self.dtype)
        with self.device:
            for own, places, _, block in self._blocks(rows):
                result[own] = block[(places, *rest)]
        return result

    def __setitem__(self, key: Any, values: Any) -> None:
        rows, rest, shape = self._split(key)
        values = np.broadcast_to(values, shape)
        # The rows in between are written back too, so no reader may catch one up meanwhile.
        with self.device.table_lock, self.device:
            for own, places, address, block in self._blocks(rows):
                block[(places, *rest)] = values[own]
                self.device.write(address, block)
