"""`FindNeighbours`: the work on patterns behind a stencil, which is done once for each pattern."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.formats.format import AnyFormat
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.storage.neighbours import Formula, Neighbourhood, Probe, cells_of, rows_of
from sparsa.storage.pattern import Pattern, Stored


class Wanted(NamedTuple):
    """The domain's coordinates along index `number`; or what the method of `Neighbourhood` gives for that probe."""

    kind: Literal["domain", "coordinates", "table", "reached", "pairs"]
    number: int = 0
    format: AnyFormat | None = None


class Question(NamedTuple):
    """The domain has `rank` indices. It is where the `formula` holds, or if that is None, the cells of probe zero."""

    probes: tuple[Probe, ...]
    formula: Formula | None
    rank: int
    wanted: tuple[Wanted, ...]


class _Answer(NamedTuple):
    results: list[Any]
    bytes: int
    anchors: list[weakref.ref[Array]]  # of the patterns that it was last given for


_ROOM = heuristics.BYTES_OF_KEPT_PRELUDES
_ANSWERS: dict[Hashable, _Answer] = {}  # the most recently used last


@dataclass(frozen=True, eq=False)
class FindNeighbours(HostCallback):
    """Its inputs are so many `sources`, the indices' extents, and the arrays that the subscripts read.

    All programs share the answers, as do all tensors with equal cells, whatever their channels.
    """

    label = "find neighbours"

    sources: int
    question: Question

    def run(self, *given: Any) -> Sequence[Any]:
        patterns, arrays = [source.pattern for source in given[: self.sources]], given[self.sources :]
        contents = ((array.shape, array.tobytes()) for array in arrays)
        digests = (_digest(patterns[probe.source], len(probe.subscripts)) for probe in self.question.probes)
        key = self.question, *digests, *contents
        anchors = [weakref.ref(_anchor(pattern), _forget_old_answers) for pattern in patterns]
        if (known := _ANSWERS.pop(key, None)) is not None:
            _ANSWERS[key] = known._replace(anchors=anchors)
            return known.results
        results = _find(self.question, patterns, arrays[0].tolist(), arrays[1:])
        _ANSWERS[key] = _Answer(results, sum(map(_bytes, results)), anchors)
        _forget_old_answers()
        return results


def _find(question: Question, patterns: Sequence[Pattern], extents: list[int], arrays: Sequence[Array]) -> list[Any]:
    around, results = Neighbourhood(question.probes, patterns, extents, arrays), list[Any]()
    if question.formula is None:
        domain = around.cells(question.probes[0])
    else:
        assert question.wanted[0].format is not None
        results.append(Stored(around.domain(question.formula, question.rank, question.wanted[0].format), None))
        domain = cells_of(results[0].pattern, question.rank)
    tables: dict[int, Array] = {}
    for kind, number, format in question.wanted[len(results) :]:
        if kind == "coordinates":
            results.append(domain[number].copy())
            continue
        probe = question.probes[number]
        table = tables[number] = tables[number] if number in tables else around.table(probe, domain)
        if format is not None:
            results.append(Stored(around.pairs(probe, table, format), None))
        else:
            results.append(table if kind == "table" else around.reached(probe, table))
    return results


def _digest(pattern: Pattern, depth: int) -> bytes:
    """Of its cells. A loop that adds tensors builds a new pattern at each step, which is mostly equal to the last."""
    if (key := ("digest", depth)) not in pattern.derived:
        levels = pattern.parts[0].levels[:depth]
        arrays = [array for level in levels for array in level[2:] if array is not None]
        layout = [(level.size, level.offsets is None) for level in levels], [(a.dtype.str, len(a)) for a in arrays]
        digest = hashlib.sha256(repr(layout).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        pattern.derived[key] = digest.digest()
    found: bytes = pattern.derived[key]
    return found


def _anchor(pattern: Pattern) -> Array:
    """An array that lives as long as any pattern of this identity."""
    return next(level.coordinates for level in pattern.parts[0].levels if level.coordinates is not None)


def _bytes(result: Array | Stored) -> int:
    if not isinstance(result, Stored):
        return result.nbytes
    return sum(array.nbytes for level in result.pattern.parts[0].levels for array in level[2:] if array is not None)


def _forget_old_answers(_: object = None) -> None:
    """A few outlive their patterns, in case equal ones follow. A shift that keeps changing must not fill the memory."""
    answers = [*_ANSWERS.copy().items()]
    largest = max((answer.bytes for _, answer in answers), default=0)
    room, spare_room, orphans = max(_ROOM, heuristics.MOST_LARGE_NEIGHBOUR_MAPS * largest), _ROOM, 0
    for number, (key, answer) in enumerate(reversed(answers)):
        is_orphan = any(anchor() is None for anchor in answer.anchors)
        is_spare = is_orphan and (orphans >= heuristics.MOST_LARGE_NEIGHBOUR_MAPS // 2 or answer.bytes > spare_room)
        if is_spare or answer.bytes > room or number >= heuristics.MOST_KEPT_PRELUDES:
            _ANSWERS.pop(key, None)
        else:
            room, spare_room, orphans = room - answer.bytes, spare_room - answer.bytes * is_orphan, orphans + is_orphan


@dataclass(frozen=True, eq=False)
class ListRows(HostCallback):
    """A pattern with a row for each of another's cells, which are the positions of its first `depth` levels."""

    is_cached, label = True, "rows"

    depth: int

    def run(self, *given: Stored) -> Sequence[Any]:
        pattern, format = given[0].pattern, self.outputs[0].format
        if (key := ("rows", self.depth)) not in pattern.derived:
            pattern.derived[key] = [Stored(rows_of(pattern, self.depth, format), None)]
        rows: list[Stored] = pattern.derived[key]
        return rows
