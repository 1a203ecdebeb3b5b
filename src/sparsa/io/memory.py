"""Refuses a file that outgrows the memory that this process can still get."""

import contextlib
from collections.abc import Iterator

from sparsa.backends.cpu.runtime.settings import describe_bytes, require_memory
from sparsa.errors import SparsaError, SparsaMemoryError
from sparsa.system.virtual_memory import address_space_left

_NEGLIGIBLE_BYTES = 1 << 24


def require_room(what: str, count: int, advice: str = "", held: int = 0) -> None:
    """Refuses work that takes `count` bytes at its peak, of which `held` are allocated already."""
    require_memory(what, count, advice)
    if count - held > _NEGLIGIBLE_BYTES and (left := address_space_left()) is not None and count - held > left:
        room = f"this process's memory limit leaves {describe_bytes(max(0, left) + held)}"
        raise SparsaMemoryError(f"{what} would take {describe_bytes(count)}, and {room}" + (advice and f"; {advice}"))


@contextlib.contextmanager
def naming_memory_errors(name: str) -> Iterator[None]:
    """Gives the file's name to an allocation that fails although the estimates allowed it."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, SparsaError):
            raise
        raise SparsaMemoryError(f"{name}: reading it takes more memory than this process can get") from None
