"""Makes a Linux process generate and load macOS's objects, with its own C library standing in for the system's.

Code for this machine's architecture can then be run, since both systems pass arguments alike.
"""

import ctypes
import platform
import struct

import llvmlite.binding as llvm

from sparsa.backends.cpu.runtime import linker
from sparsa.backends.llvm import machine
from sparsa.backends.llvm.operations import LIBRARY_FUNCTIONS
from sparsa.system import processors, system_calls

# What macOS exports, of all that the runtime may call. It has no `sched_getaffinity`, for one.
LIBSYSTEM = {
    *("malloc", "free", "memcpy", "memmove", "memset", "memcmp", "bzero", "__bzero", "getenv", "strtoll", "sysconf"),
    *("clock_gettime", "sched_yield", "dispatch_once_f", "pthread_atfork", "pthread_create", "pthread_attr_init"),
    *("pthread_attr_setstacksize", "pthread_mutex_init", "pthread_mutex_lock", "pthread_mutex_unlock"),
    *("pthread_cond_init", "pthread_cond_wait", "pthread_cond_broadcast"),
    *(form.format(name) for name in LIBRARY_FUNCTIONS for form in ("{}", "{}f", "c{}")),
}
ARM64 = 0x100000C  # a type of processor
_MAGIC, _SYMBOL_TABLE, _UNDEFINED = 0xFEEDFACF, 2, 1

loaded, builds, _defined = [], {}, set()
_add_symbol, _from_data, load = llvm.add_symbol, llvm.ObjectFileRef.from_data, linker._load


def read_object(code):
    """A Mach-O object's type of processor, and the names that it needs, without their underscores."""
    magic, processor, commands = struct.unpack_from("<II8xI", code)
    assert magic == _MAGIC
    place, names = 32, set()
    for _ in range(commands):
        kind, size, symbols, count, strings = struct.unpack_from("<5I", code, place)
        place += size
        if kind == _SYMBOL_TABLE:
            for start, type in struct.iter_unpack("<IB11x", code[symbols : symbols + 16 * count]):
                if type == _UNDEFINED:
                    names.add(code[strings + start + 1 : code.index(0, strings + start)].decode())
    return processor, names


def _define(name, address):
    _defined.add(name)
    _add_symbol(f"_{name}", address)


def _check_and_read(code):
    processor, names = read_object(code)
    assert names - _defined <= LIBSYSTEM, names - _defined - LIBSYSTEM
    for name in names - _defined:
        _define(name, ctypes.cast(ctypes.CDLL(None)[name.lstrip("_")], ctypes.c_void_p).value)
    loaded.append(processor)
    return _from_data(code)


def _note_and_load(key, build, is_light):
    builds[key] = build
    return load(key, build, is_light)


def become(architecture):
    """This machine's own architecture, or Arm."""
    llvm.get_process_triple = lambda: f"{architecture.replace('aarch64', 'arm64')}-apple-darwin24.1.0"
    if architecture != platform.machine():
        llvm.get_host_cpu_name = lambda: "apple-m2"
        llvm.get_host_cpu_features = llvm.targets.FeatureMap
        processors.arm_features = lambda: {"dotprod": True, "i8mm": True}
    llvm.add_symbol, llvm.ObjectFileRef.from_data, linker._load = _define, _check_and_read, _note_and_load
    system_calls._MacOS.CLOCK = system_calls._Linux.CLOCK
    machine.host_target.cache_clear()
