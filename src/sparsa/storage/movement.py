"""How values follow a change of pattern."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsa.formats.levels import Array
from sparsa.runtime.settings import require_memory
from sparsa.storage.pattern import Pattern


@dataclass(frozen=True, eq=False)
class Movement:
    """A new pattern, and the linear map from the old slots to its own: gather, sum runs, scatter into zeros.

    It depends on patterns alone, so it can be applied to any number of value arrays. A step that is None
    does nothing.
    """

    pattern: Pattern
    sources: Array | slice | None = None  # the old slot of each gathered value
    runs: Array | None = None  # where each run of gathered values starts
    gathered: int = 0  # how many values the runs cover
    targets: Array | None = None  # the new slot of each sum

    def apply(self, values: Array | None, dtype: Any = np.float64) -> Array | None:
        """The new slots' values, which share the old ones' memory where nothing moves.

        None stands for all ones. It stays None unless sums or stored zeros need real values, of type `dtype`.
        Axes of `values` after the first move along with it.
        """
        if values is None:
            if self.runs is None and (self.targets is None or len(self.targets) == self.pattern.nnz):
                return None
            values = np.ones(1, dtype) if self.runs is None else _sum_runs(np.ones(self.gathered, dtype), self.runs)
        else:
            if self.sources is not None:
                values = values[self.sources] if isinstance(self.sources, slice) else values.take(self.sources, 0)
            if self.runs is not None:
                values = _sum_runs(values, self.runs)
        if self.targets is None:
            return values
        require_memory(f"the values of a tensor of shape {self.pattern.shape}", self.pattern.slots * values.itemsize)
        slots = np.zeros((self.pattern.slots, *values.shape[1:]), values.dtype)
        slots[self.targets] = values
        return slots


def _sum_runs(values: Array, runs: Array) -> Array:
    is_half = values.itemsize == 2 and values.dtype.kind not in "iu"
    with np.errstate(all="ignore"):  # as in kernels, an overflow or inf - inf is a value and not a warning
        sums: Array = np.add.reduceat(values, runs, axis=0, dtype=np.float32 if is_half else values.dtype.type)
        return sums.astype(values.dtype, copy=False)
