"""Limits on how deep `jit`, `grad` and `scan` may lie inside themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sparsa.errors import NestingError

# Each gradient of a gradient is several times as large as the last.
DEEPEST = {"jit": 64, "grad": 8, "scan": 16}
_OPEN: ContextVar[tuple[str, ...]] = ContextVar("sparsa_nesting", default=())


@contextmanager
def nested(kind: str) -> Iterator[None]:
    """A block that traces a user's function."""
    if _OPEN.get().count(kind) >= DEEPEST[kind]:
        raise NestingError(f"{kind} is nested more than {DEEPEST[kind]} deep")
    token = _OPEN.set((*_OPEN.get(), kind))
    try:
        yield
    finally:
        _OPEN.reset(token)


@contextmanager
def within_the_stack() -> Iterator[None]:
    """The passes recurse, so Python's stack bounds whatever has no limit of its own."""
    try:
        yield
    except RecursionError as error:
        if isinstance(error, NestingError):
            raise
        raise NestingError(
            "the function, or its expressions or loops, nest deeper than Python's recursion limit allows"
        ) from error
