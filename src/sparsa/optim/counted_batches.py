"""Gives a batch of bare ids a count of one for each, so that its step also serves a batch that repeats an id."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import may_repeat
from sparsa.storage.compressed_rows import prepare_for_repeats
from sparsa.storage.values import Values


class Counter:
    """It keeps the ones from step to step."""

    def __init__(self) -> None:
        self._ones = np.ones(0)

    def counted(self, batch: Any, table_lengths: Container[int]) -> Any:
        """A batch has a column for each row of a table. Anything else, such as a graph, is left as it is."""
        if type(batch) is not Tensor or type(batch._values) is not Values or batch._values.has_values:
            return batch
        pattern = batch._pattern
        if pattern.is_array or pattern.shape[-1] not in table_lengths or may_repeat(pattern.format):
            return batch
        if (count := pattern.value_count) != pattern.nnz:  # only a conversion pads, and no constructor of batches
            return batch
        if len(self._ones) < count:
            self._ones = np.ones(count + count // 4)
            self._ones.setflags(write=False)
            prepare_for_repeats(count, pattern.shape[-1])
        counted = Tensor._of(pattern, self._ones[:count])
        counted._values.adopts = True
        return counted
