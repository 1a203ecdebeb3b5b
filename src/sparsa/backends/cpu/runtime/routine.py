"""Native helper routines, such as checks and sorts, written with the Loop builder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime.calling_convention import INTEGER, Caller, build_program
from sparsa.backends.cpu.runtime.support import load_program
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import ZERO, Expression, Value, as_index
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.types import INDEX
from sparsa.errors import CompilerError


class Array(NamedTuple):
    """A routine's view of a contiguous, one-dimensional array."""

    data: Expression
    length: Expression


class Routine:
    """Decorates `body(builder, *parameters)`, which is compiled once for each combination of dtypes.

    An array argument reaches the body as an `Array`, an integer as an index, and None as None. The
    call returns the integer that the body returns. Arrays that the body writes must not overlap others.
    """

    def __init__(self, body: Callable[..., Value | None]) -> None:
        self._body = body
        self._entries: dict[tuple[Any, ...], Callable[..., int | None]] = {}

    def __call__(self, *arguments: np.ndarray[Any, Any] | int | None) -> int:
        kinds = tuple([a.dtype if isinstance(a, np.ndarray) else None if a is None else "int" for a in arguments])
        # As a dictionary key a dtype is told from None and text by its hash, which `==` alone would not do.
        entry = self._entries.get(kinds)
        if entry is None:
            key = f"{self._body.__module__}.{self._body.__qualname__}{kinds}"
            elements = sum(a.size for a in arguments if isinstance(a, np.ndarray))
            entry, _ = load_program(key, lambda: self.module(kinds), elements < heuristics.SMALL_WORK)
            self._entries[kinds] = entry
        result = entry(*[a if a is None or isinstance(a, np.ndarray) else int(a) for a in arguments])
        if result is None:
            raise CompilerError(f"{self._body.__name__} takes plain, contiguous, one-dimensional arrays")
        return result

    def module(self, kinds: tuple[Any, ...]) -> Module:
        return build_program(len(kinds), lambda caller: self._build(caller, kinds))

    def _build(self, caller: Caller, kinds: tuple[Any, ...]) -> None:
        builder: Builder = caller.builder
        parameters: list[Array | Expression | None] = []
        for position, kind in enumerate(kinds):
            if isinstance(kind, np.dtype):
                array = caller.array(position, kind, 1, "array")
                parameters.append(Array(array.data, array.shape[0]))
            else:
                parameters.append(None if kind is None else caller.scalar(position, INDEX))
        caller.begin(sum((array.length for array in parameters if isinstance(array, Array)), ZERO))
        result = builder.local(INDEX, 1, "result")
        with builder.kernel("routine"):
            returned = self._body(builder, *parameters)
            builder.store(result, 0, as_index(0 if returned is None else returned))
        caller.finish([(INTEGER, 0, result[0])])
