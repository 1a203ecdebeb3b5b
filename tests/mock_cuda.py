"""Stands in for `cuda.bindings.driver` and for CuPy, and runs each launch in the simulator.

Parameters are decoded by the types that the PTX declares. Streams run nothing until something waits for them, so work
that was queued without the ordering that it needs reads memory that nothing has written.
"""

import contextlib
import ctypes
import enum
import itertools
import re
import sys
import types

import numpy as np
from simulated_memory import Pointer, Region
from simulator import simulate

import sparsa as sa
from sparsa.backends.cuda import dlpack, driver, executable
from sparsa.compiler.loop.types import dtype_of

Result = enum.IntEnum(
    "Result",
    {
        "CUDA_SUCCESS": 0,
        "CUDA_ERROR_INVALID_VALUE": 1,
        "CUDA_ERROR_OUT_OF_MEMORY": 2,
        "CUDA_ERROR_NO_DEVICE": 100,
        "CUDA_ERROR_INVALID_PTX": 218,
        "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": 701,
    },
)
OK = Result.CUDA_SUCCESS
ATTRIBUTES = {"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": 75, "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": 76}
SPACING = 1 << 32  # between allocations, none of whose addresses the process can read


class Driver:
    CUdevice_attribute = enum.IntEnum("CUdevice_attribute", ATTRIBUTES)
    CUmemPool_attribute = enum.IntEnum("CUmemPool_attribute", {"CU_MEMPOOL_ATTR_RELEASE_THRESHOLD": 4})
    CUjit_option = enum.IntEnum("CUjit_option", {"CU_JIT_ERROR_LOG_BUFFER": 5, "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES": 6})
    CUresult, cuuint64_t = Result, int

    def __init__(self):
        self.capability, self.room, self.most_threads, self.most_blocks = (8, 0), 1 << 30, 1024, None
        self.model, self.clock, self.stamps = b"Simulated", 0.0, {}
        self.milliseconds = lambda kernel: 5.0  # what a launch adds to the clock
        self.kernels = {}  # by PTX
        self.allocations, self.count = {}, 1 << 20
        self.contexts, self.queues, self.events = [], {}, {}
        self.launches, self.grids, self.uploads, self.sizes, self.waits = [], [], [], [], 0
        self.threshold, self.complaint, self.handles = 0, b"", itertools.count(1000)
        self.elapsed_time = driver._ELAPSED_TIME(self._elapsed_time)

    def cuInit(self, flags):
        return (OK,)

    def cuDeviceGetCount(self):
        return OK, 2

    def cuDeviceGet(self, ordinal):
        return OK, ordinal

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, self.capability[attribute - 75]

    def cuDeviceGetName(self, length, device):
        return OK, self.model.ljust(length, b"\0")

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, device

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuDeviceTotalMem(self, device):
        return OK, self.room

    def cuDeviceGetMemPool(self, device):
        return OK, device

    def cuMemPoolGetAttribute(self, pool, attribute):
        return OK, self.threshold

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        self.threshold = int(value)
        return (OK,)

    def cuStreamCreate(self, flags):
        assert self.contexts
        return OK, next(self.handles)

    def cuModuleLoadDataEx(self, image, count, options, values):
        assert self.contexts and image.endswith(b"\0") and count == len(options) and values[1] == len(values[0])
        values[0][: len(self.complaint)] = self.complaint
        return Result.CUDA_ERROR_INVALID_PTX if self.complaint else OK, image[:-1].decode()

    def cuModuleGetFunction(self, ptx, name):
        declared = re.search(rf"\.entry {name.decode()}\((.*?)\)", ptx, re.DOTALL)[1]
        widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared)]
        return OK, (self.kernels[ptx][name.decode()], widths)

    def allocate(self, size):
        self.count += 1
        self.sizes.append(size)
        self.allocations[self.count] = np.zeros(size, np.uint8), np.zeros(size, bool)
        return self.count * SPACING

    def cuMemAllocAsync(self, size, stream):
        assert self.contexts and size > 0
        return (Result.CUDA_ERROR_OUT_OF_MEMORY, 0) if size > self.room else (OK, self.allocate(size))

    def cuMemFreeAsync(self, address, stream):
        return self.queue(stream, lambda: self.allocations.pop(address // SPACING))

    def bytes_at(self, address, size):
        return [part[address % SPACING :][:size] for part in self.allocations[address // SPACING]]

    def write(self, address, content):
        data, defined = self.bytes_at(address, len(content))
        data[:], defined[:] = np.frombuffer(content, np.uint8), True

    def cuMemcpyHtoDAsync(self, address, source, size, stream):
        self.uploads.append(size)
        return self.queue(stream, lambda: self.write(address, ctypes.string_at(source, size)))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        return self.queue(stream, lambda: self.write(target, self.bytes_at(source, size)[0].tobytes()))

    def cuMemsetD8Async(self, address, byte, size, stream):
        return self.queue(stream, lambda: self.write(address, bytes([byte]) * size))

    def cuMemcpyDtoHAsync(self, target, address, size, stream):
        return self.queue(stream, lambda: ctypes.memmove(target, self.bytes_at(address, size)[0].tobytes(), size))

    def queue(self, stream, work):
        self.queues.setdefault(max(stream, 1), []).append(work)
        return (OK,)

    def drain(self, stream, until=None):
        queue = self.queues.setdefault(max(stream, 1), [])
        while queue and (until is None or until in queue):
            queue.pop(0)()

    def cuStreamSynchronize(self, stream):
        self.waits += 1
        self.drain(stream)
        return (OK,)

    def cuCtxSynchronize(self):
        self.waits += 1
        for stream in list(self.queues):
            self.drain(stream)
        return (OK,)

    def cuEventCreate(self, flags):
        return OK, next(self.handles)

    def cuEventRecord(self, event, stream):
        self.events[event] = stream, lambda: self.stamps.update({event: self.clock})
        return self.queue(*self.events[event])

    def cuStreamWaitEvent(self, stream, event, flags):
        recorded = self.events[event]
        return self.queue(stream, lambda: self.drain(*recorded))

    def cuEventSynchronize(self, event):
        self.drain(*self.events[event])
        return (OK,)

    def cuGetProcAddress(self, name, version, flags):
        assert name == b"cuEventElapsedTime" and version < 12080
        return OK, ctypes.cast(self.elapsed_time, ctypes.c_void_p).value, 0

    def _elapsed_time(self, milliseconds, start, stop):
        milliseconds[0] = self.stamps[stop] - self.stamps[start]
        return OK

    def cuEventDestroy(self, event):
        del self.events[event]
        return (OK,)

    def cuLaunchKernel(self, function, x, y, z, threads, height, depth, shared, stream, parameters, extra):
        kernel, widths = function
        assert self.contexts and (y, z, height, depth, shared, extra) == (1, 1, 1, 1, 0, 0)
        assert 0 < x < 2**31 and threads == kernel.threads and len(widths) == len(kernel.parameters)
        if threads > self.most_threads:
            return (Result.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
        places = (ctypes.c_uint64 * len(widths)).from_address(parameters)
        given = [ctypes.string_at(place, width) for place, width in zip(places, widths)]
        self.launches.append((kernel, stream))
        self.grids.append(x)
        return self.queue(stream, lambda: self.run(kernel, min(x, self.most_blocks or x), given))

    def run(self, kernel, blocks, given):
        arguments, regions = [], {}
        for symbol, content in zip(kernel.parameters, given):
            if symbol.type.kind != "pointer":
                arguments.append(np.frombuffer(content, dtype_of(symbol.type)).item())
                continue
            (number, start), dtype = divmod(int.from_bytes(content, "little"), SPACING), dtype_of(symbol.type.element)
            data, defined = self.allocations[number] if number else (np.zeros(0, np.uint8), np.zeros(0, bool))
            whole = len(data) // dtype.itemsize * dtype.itemsize
            region = Region(symbol.name, data[:whole].view(dtype), defined[: whole : dtype.itemsize])
            arguments.append(Pointer(regions.setdefault(number, region), len(region.data), start // dtype.itemsize))
        simulate(kernel, blocks, arguments)
        self.clock += self.milliseconds(kernel)


def make_cupy(mock):
    """As much of CuPy as Sparsa uses, and `asarray` and `get` for tests."""
    cupy = types.ModuleType("cupy")
    cupy.stream = cupy.ordinal = 0

    class Allocation:
        def __init__(self, size):
            self.address, self.stream = mock.allocate(size), cupy.stream

        def __del__(self):
            mock.cuMemFreeAsync(self.address, self.stream)

    class ndarray:
        """`like` is a NumPy view with this array's shape, strides and offset."""

        def __init__(self, owner, base, layout, ordinal):
            self.owner, self.base, self.like, self.ordinal = owner, base, layout, ordinal
            self.shape, self.dtype = layout.shape, layout.dtype
            self.data = types.SimpleNamespace(
                ptr=owner.address + (layout.ctypes.data - base.ctypes.data) * bool(layout.size)
            )

        def viewed(self, change):
            return ndarray(self.owner, self.base, change(self.like), self.ordinal)

        def reshape(self, shape):
            return self.viewed(lambda layout: layout.reshape(shape))

        def __getitem__(self, key):
            return self.viewed(lambda layout: layout[key])

        def __dlpack_device__(self):
            return 2, self.ordinal

        def __dlpack__(self, stream=None):
            strides = tuple(stride // self.dtype.itemsize for stride in self.like.strides)
            return dlpack.write_capsule(dlpack.View(self.data.ptr, self.dtype, self.shape, strides, self), self.ordinal)

        def get(self):
            mock.drain(cupy.stream)
            data, defined = mock.bytes_at(self.owner.address, self.base.nbytes)
            assert defined[:: self.dtype.itemsize].all()
            self.base[:] = data.view(self.dtype)
            return self.like.copy()

    def empty(count, dtype):
        base = np.empty(count, dtype)
        return ndarray(Allocation(base.nbytes), base, base, cupy.ordinal)

    def asarray(source):
        array, content = empty(source.size, source.dtype).reshape(source.shape), source.tobytes()
        mock.queue(cupy.stream, lambda address=array.data.ptr: mock.write(address, content))
        return array

    @contextlib.contextmanager
    def device(ordinal):
        before, cupy.ordinal = cupy.ordinal, ordinal
        try:
            yield
        finally:
            cupy.ordinal = before

    def as_strided(array, shape, strides):
        return array.viewed(lambda layout: np.lib.stride_tricks.as_strided(layout, shape, strides))

    cupy.ndarray, cupy.empty, cupy.asarray = ndarray, empty, asarray
    cupy.lib = types.SimpleNamespace(stride_tricks=types.SimpleNamespace(as_strided=as_strided))
    cupy.cuda = types.SimpleNamespace(
        Device=device, get_current_stream=lambda ordinal: types.SimpleNamespace(ptr=cupy.stream)
    )
    return cupy


def install(monkeypatch):
    mock, compile = Driver(), executable.compiled_ptx

    def remembering(module, target):
        mock.kernels[ptx := compile(module, target)] = {kernel.name: kernel for kernel in module.functions}
        return ptx

    monkeypatch.setattr(executable, "compiled_ptx", remembering)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", mock)
    monkeypatch.setitem(sys.modules, "cupy", make_cupy(mock))
    forget_devices()
    return mock


def forget_devices():
    driver.open_device.cache_clear()
    driver._bindings.cache_clear()


def to_gpu(value):
    return sa.asarray(value).to("cuda") if isinstance(value, np.ndarray | sa.Tensor) else value


def to_numpy(result):
    return result.to("cpu").to_numpy()
