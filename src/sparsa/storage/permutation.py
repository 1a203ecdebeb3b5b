"""How values follow a change of pattern."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.compensated import double_precision
from sparsa.compiler.loop.loop_expressions import as_index, cast, minimum, select
from sparsa.compiler.loop.types import is_bfloat16
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import suits_kernels


@dataclass(frozen=True, eq=False)
class ValuePermutation:
    """A new pattern, and the linear map from the old positions to its own: gather, sum runs, scatter into zeros.

    It depends on patterns alone, so it can be applied to any number of value arrays. A step that is None
    does nothing.
    """

    pattern: Pattern
    sources: Array | slice | None = None  # the old position of each gathered value
    runs: Array | None = None  # where each run of gathered values starts
    gathered: int = 0  # how many values the runs cover
    targets: Array | None = None  # the new position of each sum

    def apply(self, values: Array | None, dtype: Any = np.float64) -> Array | None:
        """The new positions' values, which share the old ones' memory where nothing moves.

        None stands for all ones. It stays None unless sums or stored zeros need real values, of type `dtype`.
        Axes of `values` after the first move along with it.
        """
        if values is None:
            if self.runs is None and (self.targets is None or len(self.targets) == self.pattern.nnz):
                return None
            values = np.ones(1, dtype) if self.runs is None else _run_lengths(self.runs, self.gathered, dtype)
        else:
            if self.sources is not None:
                values = values[self.sources] if isinstance(self.sources, slice) else values.take(self.sources, 0)
            if self.runs is not None:
                values = _sum_runs(values, self.runs)
        if self.targets is None:
            return values
        require_memory(
            f"the values of a tensor of shape {self.pattern.shape}", self.pattern.value_count * values.itemsize
        )
        stored = np.zeros((self.pattern.value_count, *values.shape[1:]), values.dtype)
        stored[self.targets] = values
        return stored


def _run_lengths(runs: Array, total: int, dtype: Any) -> Array:
    lengths = np.empty(len(runs), dtype)
    np.subtract(runs[1:], runs[:-1], out=lengths[:-1], casting="unsafe")
    lengths[-1:] = total - runs[-1:]
    return lengths


@Routine
def _add_runs(builder: Builder, values: routine.Array, runs: routine.Array, sums: routine.Array) -> None:
    stored = sums.data.type.element
    wide = double_precision(stored)
    with builder.loop(0, runs.length) as run:
        start, following = builder.let(as_index(runs.data[run])), minimum(run + 1, runs.length - 1)
        total = builder.variable(cast(values.data[start], wide), "total")
        with builder.loop(start + 1, select(run < following, as_index(runs.data[following]), values.length)) as place:
            builder.assign(total, total + cast(values.data[place], wide))
        builder.store(sums.data, run, cast(total, stored))


def _sum_runs(values: Array, runs: Array) -> Array:
    """Floats accumulate in double precision, since a run may be of any length."""
    if values.ndim == 1 and len(runs) >= heuristics.FEWEST_FOR_NATIVE and suits_kernels(values):
        _add_runs(values, runs, result := np.empty(len(runs), values.dtype))
        return result
    is_inexact = values.dtype.kind in "fc" or is_bfloat16(values.dtype)
    wide = (np.complex128 if values.dtype.kind == "c" else np.float64) if is_inexact else values.dtype.type
    with np.errstate(all="ignore"):  # as in kernels, an overflow or inf - inf is a value and not a warning
        sums: Array = np.add.reduceat(values, runs, axis=0, dtype=wide)
        return sums.astype(values.dtype, copy=False)
