"""Finds a step's inputs that lie in the memory that it changes, so that it can read them before any row moves."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from sparsa import heuristics
from sparsa.array.operands import add_value
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.optim.table_layout import Table


def sharing_inputs(graph: Graph, tables: Sequence[Table], changed: Sequence[Operand]) -> set[Operand]:
    """Those, given or held, that overlap the `changed` weights. A later call in which another does is traced again.

    An optimizer's own `tables` are known to lie apart.
    """
    example: list[Any] = []
    for value in graph.example_arguments or ():
        add_value(value, example, [])
    places = {operand: place + (operand.structure is not None) for place, operand in graph.inputs}
    written = [places[weight] for weight in changed]
    own = {operand for table in tables for operand in table.operands}
    read = {operand: place for operand, place in places.items() if operand not in own and is_inexact(operand.dtype)}
    sharing = {operand for operand, place in read.items() if _overlap(example, written, [place])}
    if written and (apart := [place for operand, place in read.items() if operand not in sharing]):
        graph.conditions.append(lambda flat: not _overlap(flat, written, apart))
    return sharing


def shares_memory(first: Array, second: Array) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return bool(np.shares_memory(first, second))
    return _spans_meet(_spans([first], [0]), _spans([second], [0]))


def _overlap(flat: Sequence[Any], written: Sequence[int], read: Sequence[int]) -> bool:
    """It runs before the arguments' types are checked, and on every step."""
    are_many = len(written) * len(read) > heuristics.MOST_COMPARED_PAIRS
    if are_many or (written and not isinstance(flat[written[0]], np.ndarray)):
        return _spans_meet(_spans(flat, written), _spans(flat, read))
    for place in read:
        if isinstance(array := flat[place], np.ndarray):
            for other in written:
                if np.may_share_memory(array, flat[other]):
                    return True
    return False


def _spans(flat: Sequence[Any], places: Sequence[int]) -> list[tuple[int, int]]:
    """A GPU's arrays know their own. Its addresses are distinct from the CPU's."""
    arrays = [flat[place] for place in places]
    on_gpu = [array.byte_bounds for array in arrays if hasattr(array, "byte_bounds")]
    return sorted([*on_gpu, *(byte_bounds(array) for array in arrays if isinstance(array, np.ndarray))])


def _spans_meet(written: Sequence[tuple[int, int]], read: Sequence[tuple[int, int]]) -> bool:
    starts, reaches = [low for low, _ in written], [0, *itertools.accumulate((high for _, high in written), max)]
    return any(low < reaches[bisect.bisect_left(starts, high)] for low, high in read)
