"""What neither a processor's features nor the system tell is measured, once, and kept in the disk cache.

A measurement can come out either way on a busy machine, so it may only choose between codes that give the same bits.
"""

from __future__ import annotations

import functools
import operator
import time

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import disk_cache
from sparsa.backends.cpu.runtime.linker import fully_optimizing
from sparsa.backends.cpu.runtime.routine import Array, Routine
from sparsa.backends.llvm.machine import host_target
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.folds import fold_halves
from sparsa.compiler.loop.loop_expressions import Expression, minimum

_ROW, _ENTRIES, _PASSES, _TRIES = 8, 1024, 64, 10  # the arrays stay in the nearest cache
_LANES = _ROW // 2


@Routine
def _sum_rows(builder: Builder, gathers: Expression, columns: Array, values: Array, sums: Array) -> None:
    """The inner loop of an SpMV, with masked gathers or with scalar loads."""

    def term(place: Expression) -> Expression:
        return values.data[place] * values.data[columns.data[place]]

    def by_gathers() -> None:
        totals = builder.local(values.data.type.element, _LANES, "totals")
        with builder.lanes(_LANES, 0, minimum(columns.length - first, _LANES)) as lane:
            builder.store(totals, lane, term(first + lane) + term(first + _LANES + lane), spills=True)
        builder.store(sums.data, first, fold_halves([totals[lane] for lane in range(_LANES)], operator.add))

    def by_loads() -> None:
        builder.store(sums.data, first, fold_halves([term(first + n) for n in range(_ROW)], operator.add))

    with builder.loop(0, _PASSES), builder.loop(0, columns.length, _ROW) as first:
        builder.branch(gathers > 0, by_gathers, by_loads)


def _gather_slowdown() -> float:
    """The time with gathers over that with scalar loads. The least of several tries is the one least disturbed."""
    arrays = (np.arange(_ENTRIES, dtype=np.int32) * 389) % _ENTRIES, np.ones(_ENTRIES), np.zeros(_ENTRIES)
    seconds: tuple[list[float], list[float]] = [], []
    with fully_optimizing():
        _sum_rows(0, *arrays)
    for gathers in (0, 1) * _TRIES:
        start = time.perf_counter()
        _sum_rows(gathers, *arrays)
        seconds[gathers].append(time.perf_counter() - start)
    return min(seconds[1]) / min(seconds[0])


@functools.cache
def gathers_fast(target: Target) -> bool:
    """Whether masked gathers keep up with scalar loads. That differs between makers, and even with the microcode."""
    if not target.masked_memory or target != host_target():
        return False
    if (answer := disk_cache.load(key := "probe of gathers")) is None:
        disk_cache.store(key, answer := bytes([_gather_slowdown() < heuristics.MOST_GATHER_SLOWDOWN]))
    return bool(answer[0])
