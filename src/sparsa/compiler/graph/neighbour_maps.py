"""`FindNeighbours`: the work on patterns behind a stencil, which is done once for each pattern."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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
    watchers: list[weakref.ref[Array]]  # each drops this answer when a pattern that it is about goes


_ANSWERS: dict[Hashable, _Answer] = {}  # the most recently used last


@dataclass(frozen=True, eq=False)
class FindNeighbours(HostCallback):
    """Its inputs are so many `sources`, the indices' extents, and the arrays that the subscripts read.

    All programs share the answers, as do all tensors with the same index arrays, whatever their channels.
    """

    label = "find neighbours"

    sources: int
    question: Question

    def run(self, *given: Any) -> Sequence[Any]:
        patterns, arrays = [source.pattern for source in given[: self.sources]], given[self.sources :]
        contents = ((array.shape, array.tobytes()) for array in arrays)
        key = self.question, *(pattern.identity for pattern in patterns), *contents
        if (answer := _ANSWERS.pop(key, None)) is None:
            results = _find(self.question, patterns, arrays[0].tolist(), arrays[1:])
            watchers = [weakref.ref(_anchor(pattern), lambda _: _ANSWERS.pop(key, None)) for pattern in patterns]
            _make_room(answer := _Answer(results, sum(map(_bytes, results)), watchers))
        _ANSWERS[key] = answer
        return answer.results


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


def _anchor(pattern: Pattern) -> Array:
    """An array that lives as long as any pattern of this identity."""
    return next(level.coordinates for level in pattern.parts[0].levels if level.coordinates is not None)


def _bytes(result: Array | Stored) -> int:
    if not isinstance(result, Stored):
        return result.nbytes
    return sum(array.nbytes for level in result.pattern.parts[0].levels for array in level[2:] if array is not None)


def _make_room(new: _Answer) -> None:
    """A shift that keeps changing would otherwise leave a map for each of its values."""
    answers = list(_ANSWERS.copy().items())
    sizes = [answer.bytes for _, answer in answers] + [new.bytes]
    excess = sum(sizes) - max(heuristics.BYTES_OF_KEPT_PRELUDES, heuristics.MOST_LARGE_NEIGHBOUR_MAPS * max(sizes))
    for number, (key, answer) in enumerate(answers):
        if excess > 0 or len(answers) - number >= heuristics.MOST_KEPT_PRELUDES:
            _ANSWERS.pop(key, None)
            excess -= answer.bytes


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
