"""The CUDA driver, through `cuda-bindings`, which is imported when a GPU is first used."""

from __future__ import annotations

import ctypes
import functools
import importlib
import struct
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.backends.llvm.nvptx import PROCESSORS, device_target
from sparsa.errors import MissingExtraError, SparsaError, SparsaMemoryError, SparsaValueError

Array = np.ndarray[Any, Any]
DEFAULT_STREAM = 0
_PAST_LIMITS = "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "CUDA_ERROR_INVALID_VALUE"
_LONGEST_NAME = 256
_LONGEST_LOG = 1 << 14
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_CUDA_12 = 12000
_ELAPSED_TIME = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)


class DeviceError(SparsaError, RuntimeError):
    """A GPU cannot be used, or its driver refused something."""


class NoDeviceError(DeviceError):
    """This machine has no NVIDIA GPU, or no driver for one."""


@functools.cache
def _bindings() -> Any:
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise MissingExtraError(
            'running on a GPU needs cuda-bindings; in a clone of Sparsa, run: pip install ".[cuda]"'
        ) from None
    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise NoDeviceError(f"no NVIDIA driver was found, so nothing can run on a GPU: {error}") from None
    if status:
        kind = NoDeviceError if status.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY") else DeviceError
        raise kind(f"the NVIDIA driver found no GPU that it can use: {status.name}")
    return api


def _check(name: str, status: Any, *arguments: Any) -> None:
    if status and status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        size = f" for {arguments[0]:,} bytes" if name == "cuMemAllocAsync" else ""
        raise SparsaMemoryError(f"the GPU has no room{size}")
    if status:
        raise DeviceError(f"{name} failed with {status.name}")


def _call(api: Any, name: str, *arguments: Any) -> Any:
    status, *results = getattr(api, name)(*arguments)
    if status:
        _check(name, status, *arguments)
    return results[0] if results else None


@functools.cache
def open_device(ordinal: int) -> Device:
    if ordinal >= (count := _call(_bindings(), "cuDeviceGetCount")):
        raise SparsaValueError(f"there is no cuda:{ordinal}; this machine has {count} GPU{'s' * (count != 1)}")
    return Device(ordinal)


class Device:
    """One GPU, in the primary context that PyTorch and CuPy use too. Its methods are called in a `with` of it."""

    def __init__(self, ordinal: int) -> None:
        self.api, self.call = _bindings(), functools.partial(_call, _bindings())
        handle, attributes = self.call("cuDeviceGet", ordinal), _bindings().CUdevice_attribute
        major, minor = (
            self.call(
                "cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"), handle
            )
            for part in ("MAJOR", "MINOR")
        )
        usable = [name for name in PROCESSORS if int(name[3:]) <= 10 * major + minor]
        if not usable:
            raise DeviceError(f"cuda:{ordinal} has compute capability {major}.{minor}, and Sparsa needs 8.0 or later")
        self.ordinal, self.name, self.target = ordinal, f"cuda:{ordinal}", device_target(usable[-1])
        self._context = self.call("cuDevicePrimaryCtxRetain", handle)
        model = self.call("cuDeviceGetName", _LONGEST_NAME, handle).partition(b"\0")[0].decode(errors="replace")
        self.processor = f"{self.target.cpu} {model}"  # as tuning records name it
        self._modules: dict[str, Any] = {}
        self.table_lock = threading.RLock()  # threads may read one table, and a row must not be caught up twice
        self.streams_in_use: list[int] = []  # by calls that are queueing work just now, other than the default one
        with self:
            self._keep_freed_memory(handle)
            # It waits for each other stream that has run a call, so what it frees is no longer in use.
            self.joining_stream = int(self.call("cuStreamCreate", _NON_BLOCKING))

    def _keep_freed_memory(self, handle: Any) -> None:
        """By default, the driver's pool returns all free memory to the system at each wait."""
        pool, size = self.call("cuDeviceGetMemPool", handle), self.call("cuDeviceTotalMem", handle)
        threshold = self.api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        if int(self.call("cuMemPoolGetAttribute", pool, threshold)) < (kept := size // heuristics.GPU_POOL_PARTS):
            self.call("cuMemPoolSetAttribute", pool, threshold, self.api.cuuint64_t(kept))

    def __enter__(self) -> None:
        if self.api.cuCtxPushCurrent(self._context)[0]:
            raise DeviceError(f"the context of {self.name} has been destroyed")

    def __exit__(self, *exception: object) -> None:
        self.api.cuCtxPopCurrent()

    def function(self, ptx: str, name: str) -> Any:
        if ptx not in self._modules:
            self._modules[ptx] = self._load(ptx)
        return self.call("cuModuleGetFunction", self._modules[ptx], name.encode())

    def _load(self, ptx: str) -> Any:
        log, kinds = bytearray(_LONGEST_LOG), self.api.CUjit_option
        options = [kinds.CU_JIT_ERROR_LOG_BUFFER, kinds.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            return self.call("cuModuleLoadDataEx", ptx.encode() + b"\0", len(options), options, [log, len(log)])
        except DeviceError as error:
            said = log.partition(b"\0")[0].decode(errors="replace")
            raise DeviceError(f"{error}\n{said}".rstrip()) from None

    def download(self, address: int, array: Array, stream: int) -> None:
        """Waits for the stream."""
        if array.nbytes:
            self.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
        self.wait(stream)

    def upload(self, array: Array) -> Memory:
        memory = Memory(self, array.nbytes)
        self.write(memory.address, array)
        return memory

    def write(self, address: int, array: Array) -> None:
        """It is complete when this returns, so any stream may read it."""
        array = np.ascontiguousarray(array)
        if array.nbytes:
            self.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, DEFAULT_STREAM)
        self.wait(DEFAULT_STREAM)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        if size:
            self.call("cuMemcpyDtoDAsync", target, source, size, stream)

    def zeros(self, size: int) -> Memory:
        """They are written on the default stream."""
        memory = Memory(self, size)
        self.call("cuMemsetD8Async", memory.address, 0, max(size, 1), DEFAULT_STREAM)
        return memory

    def wait(self, stream: int | None = None) -> None:
        """For one stream, or for all."""
        if stream is None:
            self.call("cuCtxSynchronize")
        else:
            self.call("cuStreamSynchronize", stream)

    def time(self, queue: Callable[[], object], stream: int) -> float:
        """The seconds that the GPU takes over what a function queues."""
        start, stop = self.call("cuEventCreate", 0), self.call("cuEventCreate", 0)
        try:
            self.call("cuEventRecord", start, stream)
            queue()
            self.call("cuEventRecord", stop, stream)
            self.call("cuEventSynchronize", stop)
            # The bindings call a version of this function that drivers before 12.8 lack.
            elapsed_time = _ELAPSED_TIME(self.call("cuGetProcAddress", b"cuEventElapsedTime", _CUDA_12, 0))
            milliseconds = ctypes.c_float()
            _check("cuEventElapsedTime", self.api.CUresult(elapsed_time(milliseconds, int(start), int(stop))))
            return milliseconds.value / 1e3
        finally:
            self.call("cuEventDestroy", start)
            self.call("cuEventDestroy", stop)

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for what is queued on another. Python does not wait."""
        event = self.call("cuEventCreate", _NO_TIMING)
        try:
            self.call("cuEventRecord", event, earlier)
            self.call("cuStreamWaitEvent", later, event, 0)
        finally:
            self.call("cuEventDestroy", event)


class Launcher:
    """Launches one kernel. `packer` gives each parameter eight bytes."""

    def __init__(self, device: Device, function: Any, threads: int, packer: struct.Struct) -> None:
        self._device, self._function, self._threads, self._packer = device, function, threads, packer
        self._rooms: list[tuple[Any, int]] = []  # that no thread is using

    def _new_room(self) -> tuple[Any, int]:
        """Words for the parameters and then for their addresses, and where the latter begin."""
        count = self._packer.size // 8
        words = (ctypes.c_uint64 * (2 * count + 1))()
        start = ctypes.addressof(words)
        words[count:-1] = range(start, start + 8 * count, 8)  # type: ignore[call-overload]
        return words, start + 8 * count

    def launch(self, blocks: int, stream: int, *parameters: float) -> None:
        """The driver copies the parameters before it returns."""
        try:
            room = self._rooms.pop()
        except IndexError:
            room = self._new_room()
        self._packer.pack_into(room[0], 0, *parameters)
        api, threads = self._device.api, self._threads
        (status,) = api.cuLaunchKernel(self._function, blocks, 1, 1, threads, 1, 1, 0, stream, room[1], 0)
        self._rooms.append(room)
        if status and status.name in _PAST_LIMITS:
            raise DeviceError(
                f"a launch of {blocks} blocks of {threads} threads is past the limits of {self._device.name}: "
                f"cuLaunchKernel failed with {status.name}. Bind shorter loops, or use smaller tiles."
            )
        _check("cuLaunchKernel", status)


class Memory:
    """Bytes that are allocated and freed in the order of the default stream."""

    def __init__(self, device: Device, size: int) -> None:
        if size >= 2**63:
            raise SparsaMemoryError(f"the GPU has no room for {size:,} bytes")
        self.device, self.address = device, int(device.call("cuMemAllocAsync", max(size, 1), DEFAULT_STREAM))
        self.changes_in_place = False  # so each use must wait for the earlier ones, on any stream
        self._uses: set[str] = set()
        weakref.finalize(self, _free, device, self.address, self._uses).atexit = False

    def lend(self) -> None:
        """Notes that calls on other streams may use it. It is then freed after their work, and Python does not wait."""
        self._uses.add("lent")

    def export(self) -> None:
        """Notes that another library has it, on streams that are unknown. Freeing it then waits for the whole GPU."""
        self._uses.add("exported")


def _free(device: Device, address: int, uses: set[str]) -> None:
    with suppress(DeviceError), device:  # a context that has failed keeps nothing
        if "exported" in uses:
            device.wait()
        elif uses:
            for stream in {DEFAULT_STREAM, *device.streams_in_use}:
                device.order(stream, device.joining_stream)
        device.call("cuMemFreeAsync", address, device.joining_stream if uses == {"lent"} else DEFAULT_STREAM)
