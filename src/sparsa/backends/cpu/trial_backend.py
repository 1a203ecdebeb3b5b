"""Compiles the tuner's candidates: several at once, and without the code that the operands at hand never reach."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from sparsa.backends.cpu.backend import CpuBackend
from sparsa.backends.cpu.executable import Executable
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cpu.runtime.linker import load_together
from sparsa.backends.cpu.runtime.support import ensure_support, load_program
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.schedule.summation import BLOCK
from sparsa.compiler.scheduled_program import Program
from sparsa.storage.pattern import Pattern


def _longest_row(patterns: Iterable[Pattern]) -> int:
    """The most positions under one parent, in any sparse level. It is rounded up, so that patterns share code."""
    levels = [level for pattern in patterns for part in pattern.parts for level in part.levels]
    lengths = [np.diff(level.offsets) for level in levels if level.offsets is not None]
    lengths += [level.lengths for level in levels if level.lengths is not None]
    longest = max([BLOCK, *(level.width for level in levels), *(int(own.max(initial=0)) for own in lengths)])
    return 1 << (longest - 1).bit_length()


class TrialBackend(CpuBackend):
    """For programs that run only on these patterns. Each is compiled by `compile_together`, before it first runs."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        super().__init__()
        self.longest_row = _longest_row(patterns)
        self.builds: dict[str, Callable[[], Module]] = {}

    def load(self, program: Program) -> Executable:
        key = f"{program.key} for rows of up to {self.longest_row}"
        self.builds[key] = program.lower
        entry = functools.cache(lambda: load_program(key, program.lower)[0])

        def enter(*flat: Any) -> Any:
            return entry()(*flat)

        return Executable(program.graph, program.boundary, enter, self._load_body)


def compile_together(backends: Iterable[TrialBackend]) -> None:
    ensure_support()
    COUNTERS["compiles"] += load_together({key: own for backend in backends for key, own in backend.builds.items()})
