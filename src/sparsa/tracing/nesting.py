"""Limits on how deep `jit`, `grad`, loops and branches may lie inside themselves."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from sparsa.errors import NestingError

# Each gradient of a gradient is several times as large as the last.
DEEPEST = {"jit": 64, "grad": 8, "scan": 16, "while_loop": 16, "cond": 32}
_OPEN: ContextVar[tuple[str, ...]] = ContextVar("sparsa_nesting", default=())
P = ParamSpec("P")
R = TypeVar("R")


def nested(kind: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates an operator that traces a user's function.

    The wrapper is a plain function: a context manager in its closure would be one more object for guards to check.
    """

    def decorate(operator: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(operator)
        def counted(*arguments: P.args, **keywords: P.kwargs) -> R:
            if _OPEN.get().count(kind) >= DEEPEST[kind]:
                raise NestingError(f"{kind} is nested more than {DEEPEST[kind]} deep")
            token = _OPEN.set((*_OPEN.get(), kind))
            try:
                return operator(*arguments, **keywords)
            finally:
                _OPEN.reset(token)

        return counted

    return decorate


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
