"""Gives a batch of bare ids a count of one for each, so that its step also serves a batch that repeats an id."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import numpy as np

from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import AnyFormat, is_dense, may_repeat
from sparsa.compiler.graph.places import has_places
from sparsa.storage.compressed_rows import prepare_for_repeats
from sparsa.storage.values import Values


@functools.lru_cache
def _counts_repeats(format: AnyFormat) -> bool:
    """Whether a repeated id becomes a count in this format. Such formats have no padding, so positions are entries."""
    return has_places(format) and not (is_dense(format) or may_repeat(format))


class BatchCounts:
    """Ones that are kept from step to step."""

    def __init__(self) -> None:
        self._ones = np.ones(0)

    def given_to(self, batch: Any, table_lengths: Container[int]) -> Any:
        """A batch has a column for each row of a table. Anything else, such as a graph, is left as it is."""
        if type(batch) is not Tensor or type(batch._values) is not Values or batch._values.has_values:
            return batch
        pattern = batch._pattern
        if not _counts_repeats(pattern.format) or pattern.shape[-1] not in table_lengths:
            return batch
        count = pattern.value_count
        if len(self._ones) < count:
            self._ones = np.ones(count + count // 4)
            self._ones.setflags(write=False)
            prepare_for_repeats(count, pattern.shape[-1])
        counted = Tensor._of(pattern, self._ones[:count])
        counted._values.adopts = True
        return counted
