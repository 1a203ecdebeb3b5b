"""What the system says about the processor: its name, cores, caches and features."""

import contextlib
import ctypes
import os
import re
import struct
import sys
from pathlib import Path

from sparsa.system.control_groups import core_limits
from sparsa.system.shared_libraries import system_library

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
# Each feature's entry and bit in Linux's auxiliary vector, and its name in macOS.
_ARM_FEATURES = {"dotprod": (16, 20, "FEAT_DotProd"), "i8mm": (26, 13, "FEAT_I8MM")}
_WINDOWS_RELATION = struct.Struct("<8xI4xB3xII4x")  # its kind; for a cache, the level, the bytes and the contents
_CACHE_RELATION, _INSTRUCTION_CACHE = 2, 1


def _sysctl(name: str) -> bytes:
    """A setting of macOS. It is empty if this release or machine lacks it."""
    value, length = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = system_library().sysctlbyname(name.encode(), value, ctypes.pointer(length), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: length.value]


def _sysctl_number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def model_name() -> str:
    """The maker's name for it. It is empty where the system has none, as on most Arm servers."""
    name = ""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
        elif sys.platform == "darwin":
            name = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
        elif match := re.search(r"model name\s*:(.+)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return " ".join(name.split())


def usable_cores() -> int:
    """The cores that affinity and the CPU quota leave to this process."""
    cores = os.cpu_count() or 1
    if sys.platform == "win32":
        own, every, this_process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
        system_library().GetProcessAffinityMask(this_process, ctypes.byref(own), ctypes.byref(every))
        if own.value != every.value:  # a mask has room for only 64 cores
            cores = own.value.bit_count()
    elif sys.platform == "linux":
        cores = len(os.sched_getaffinity(0))
    return max(1, min([cores, *core_limits()]))


def arm_features() -> dict[str, bool]:
    """Whether an Arm processor has each of the dot products, which LLVM does not report."""
    if sys.platform == "darwin":
        return {name: bool(_sysctl_number(f"hw.optional.arm.{own}")) for name, (_, _, own) in _ARM_FEATURES.items()}
    read = system_library().getauxval
    read.argtypes, read.restype = [ctypes.c_ulong], ctypes.c_ulong
    return {name: bool(read(entry) >> bit & 1) for name, (entry, bit, _) in _ARM_FEATURES.items()}


def cache_bytes() -> dict[int, int]:
    """The size of each level of data cache that the system reports, for the first core or the fastest kind."""
    sizes = {"win32": _windows_caches, "darwin": _macos_caches}.get(sys.platform, _linux_caches)()
    return {level: size for level, size in sizes.items() if size}


def _linux_caches() -> dict[int, int]:
    sizes = {}
    for cache in _CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = ((cache / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes


def _macos_caches() -> dict[int, int]:
    def read(name: str) -> int:
        return _sysctl_number(f"hw.perflevel0.{name}") or _sysctl_number(f"hw.{name}")

    # Apple's own processors have no third level. A cluster of cores shares the second.
    second = read("l2cachesize")
    return {1: read("l1dcachesize"), 2: second // (read("cpusperl2") or 1), 3: read("l3cachesize") or second}


def _windows_caches() -> dict[int, int]:
    describe, length = system_library().GetLogicalProcessorInformation, ctypes.c_uint32(0)
    describe(None, ctypes.byref(length))
    if not describe(relations := ctypes.create_string_buffer(length.value), ctypes.byref(length)):
        return {}
    sizes: dict[int, int] = {}
    for relation, level, size, contents in _WINDOWS_RELATION.iter_unpack(relations.raw):
        if relation == _CACHE_RELATION and contents != _INSTRUCTION_CACHE:
            sizes.setdefault(level, size)
    return sizes
