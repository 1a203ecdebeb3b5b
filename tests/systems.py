"""Marks for tests of what only some systems have."""

import ctypes
import os
import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
IS_QEMU = "QEMU_CPU" in os.environ

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads or sets what only Linux has")
only_posix = pytest.mark.skipif(IS_WINDOWS, reason="Windows has no forks, FIFOs, alarms, modes or resource limits")
only_unprivileged = pytest.mark.skipif(IS_WINDOWS or os.geteuid() == 0, reason="modes must bind this user")
not_under_wine = pytest.mark.skipif(
    IS_WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version"),
    reason="there PyTorch crashes after some of its own exceptions, with or without Sparsa",
)
overcommits = pytest.mark.skipif(IS_WINDOWS, reason="Windows refuses a table that is larger than its paging file")
limits_address_space = pytest.mark.skipif(
    sys.platform != "linux" or IS_QEMU, reason="only Linux enforces RLIMIT_AS, and QEMU ignores it"
)
counts_page_faults = pytest.mark.skipif(IS_QEMU, reason="QEMU touches a record for each page that is mapped")
