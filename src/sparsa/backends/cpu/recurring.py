"""A pattern that keeps coming back earns faster index arrays, and a variant of the program that reads them.

Both are made by another thread, once they cost only a share of the time already spent on the pattern. A variant gives
the same bits, so nothing but the time shows when it takes over.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.backends.cpu.executable import Executable, Result
from sparsa.backends.cpu.runtime.linker import fully_optimizing
from sparsa.backends.cpu.runtime.settings import memory_limit
from sparsa.compiler import reindexing
from sparsa.compiler.formats.format import Format
from sparsa.compiler.formats.levels import running_total
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.split_conversions import ConvertPattern
from sparsa.compiler.pipeline import link
from sparsa.errors import SparsaError
from sparsa.storage.compressed_rows import rows_pattern
from sparsa.storage.pattern import Pattern, Stored

_BYTES_FOR_AN_ENTRY = 64  # at most, while its pattern is converted


@dataclass
class _Account:
    """Kept by the first watched pattern, for the `identities` of them all."""

    identities: list[int]
    seconds: float = 0.0
    is_settled: bool = False
    has_earned: bool = False


class Recurring:
    """Stands in for an `Executable`, and times it on the patterns with the `watched` numbers.

    The variant takes those patterns in another `format`; or if there is none, it looks up their transposes.
    """

    def __init__(self, plain: Executable, graph: Graph, watched: Sequence[int], format: Format | None) -> None:
        self._plain, self._graph, self._watched, self._format = plain, graph, watched, format
        self._inputs = [(place, operand) for place, operand in graph.inputs if operand.structure is not None]
        self._variant: Executable | None = None
        self._conversions: list[ConvertPattern] = []
        self._key, self._least = object(), _fewest_entries(format)
        self._is_free = threading.Lock()  # never waited for, since a forked child may find it held
        self.pattern_owner = plain.pattern_owner
        self.entry = plain.entry and self._entry_if_small(plain.entry, self._inputs[watched[0]][0] + 1)

    def _entry_if_small(self, entry: Callable[..., Any], place: int) -> Callable[..., Any]:
        """It declines a call with many values at this place, which then comes to `run`."""
        least = self._least
        return lambda *flat: entry(*flat) if len(flat) > place and getattr(flat[place], "size", least) < least else None

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Sequence[Result] | None:
        if len(patterns) != len(self._inputs) or (first := patterns[self._watched[0]]).value_count < self._least:
            return self._plain.run(flat, patterns)
        identities = [patterns[number].identity for number in self._watched]
        if (account := first.derived.get(self._key)) is None or account.identities != identities:
            account = first.derived[self._key] = _Account(identities)
        if account.has_earned and (results := self._run_variant(flat, patterns)) is not None:
            return results
        start = time.perf_counter()
        if (results := self._plain.run(flat, patterns)) is not None and not account.is_settled:
            account.seconds += time.perf_counter() - start
            if account.seconds * heuristics.SHARE_TO_INVEST > self._cost(patterns) and self._is_free.acquire(False):
                account.is_settled = True
                worker = threading.Thread(None, self._invest, "sparsa recurring patterns", (account, [*patterns]))
                with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is ending
                    worker.start()
        return results

    def _cost(self, patterns: Sequence[Pattern]) -> float:
        compiling = 0 if self._variant else len(self._graph.nodes) * heuristics.SECONDS_TO_COMPILE_A_NODE
        return compiling + sum(patterns[n].value_count for n in self._watched) * heuristics.SECONDS_TO_REINDEX_AN_ENTRY

    def _invest(self, account: _Account, patterns: Sequence[Pattern]) -> None:
        """It reads only patterns, which nobody can change."""
        try:
            if all(self._suits(patterns[number]) for number in self._watched) and (self._variant or self._compile()):
                self._convert(patterns)
                account.has_earned = True
        except (SparsaError, MemoryError):
            pass  # the plain program goes on
        finally:
            self._is_free.release()

    def _suits(self, pattern: Pattern) -> bool:
        is_small = pattern.value_count * _BYTES_FOR_AN_ENTRY < memory_limit() * heuristics.SHARE_TO_INVEST
        if self._format is None:
            return is_small and max(pattern.shape) <= heuristics.MOST_DENSE_ROWS
        rows, columns = (pattern.shape[coordinate.base.dimension] for coordinate in self._format.coordinates)
        fits = columns - 1 <= np.iinfo(self._format.levels[1].index_dtype).max
        return is_small and fits and rows <= pattern.value_count

    def _compile(self) -> bool:
        backend, operand = CpuBackend(is_counted=False), self._inputs[self._watched[0]][1]
        if self._format is None:
            graph = reindexing.with_transposes(self._graph, backend)
        else:
            graph = reindexing.reindexed(self._graph, operand, self._format, backend)
        if graph is None:
            self.entry, self._least = self._plain.entry, 1 << 63
            return False
        with fully_optimizing():
            variant = link(graph, backend)
        self._conversions = [node for node in graph.nodes if isinstance(node, ConvertPattern)]
        self._variant = variant
        return True

    def _convert(self, patterns: Sequence[Pattern]) -> None:
        """Leaves each conversion where a call will look for it."""
        for pattern in (patterns[number] for number in self._watched):
            if self._format is not None and (key := ("reindexed", self._format)) not in pattern.derived:
                pattern.derived[key] = _reindexed(pattern, self._format)
        given = {operand: pattern for (_, operand), pattern in zip(self._inputs, patterns)}
        for node in self._conversions:
            read = node.inputs[0]
            owner, axes = (read, (0, 1)) if read in given or not read.pattern_owner else read.pattern_owner
            if owner in given and len(read.shape) == len(owner.shape) == 2:
                node.run(Stored(given[owner].transposed(axes), None))

    def _run_variant(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Sequence[Result] | None:
        assert self._variant is not None
        if self._format is None:
            return self._variant.run(flat, patterns)
        flat, changed, originals = [*flat], [*patterns], {}
        for number in self._watched:
            place, pattern = self._inputs[number][0], patterns[number]
            if (new := pattern.derived.get(("reindexed", self._format))) is None or len(flat) <= place:
                return None
            if flat[place] is not pattern.handle:
                return None
            flat[place], changed[number], originals[new] = new.handle, new, pattern
        if (results := self._variant.run(flat, changed)) is None:
            return None
        return [Stored(originals.get(r.pattern, r.pattern), r.values) if type(r) is Stored else r for r in results]


def _reindexed(pattern: Pattern, format: Format) -> Pattern:
    """With offsets for its rows, and coordinates of the format's width. Every entry keeps its position."""
    rows, entries = pattern.parts[0].levels
    assert entries.coordinates is not None
    offsets, count = entries.offsets, format.coordinates[0].extent(pattern.shape)
    if offsets is None:
        assert rows.coordinates is not None
        offsets = running_total(np.bincount(rows.coordinates, minlength=count))
    coordinates = entries.coordinates.astype(format.levels[1].index_dtype, copy=False)
    return replace(rows_pattern(format, pattern.shape, offsets, coordinates), identity=pattern.identity)


def _fewest_entries(format: Format | None) -> int:
    is_narrow = format is not None and format.levels[1].index == reindexing.NARROW_BITS
    return heuristics.FEWEST_NARROWED_ENTRIES if is_narrow else heuristics.FEWEST_WATCHED_ENTRIES


def watching(graph: Graph, patterns: Sequence[Pattern]) -> Callable[[Executable], Executable | Recurring]:
    """What to put around the graph's executable. `patterns` are the first call's: a small SpMV is left unwatched."""
    operands = [operand for _, operand in graph.inputs if operand.structure is not None]
    scattering = {matrix.operand.structure for matrix in map(reindexing.scattering_matrix, graph.nodes) if matrix}
    structures, format = scattering & {operand.structure for operand in operands}, None
    for operand, pattern in () if structures else zip(operands, patterns):
        format = reindexing.format_with_offsets(operand)
        if format is None and pattern.value_count >= heuristics.FEWEST_NARROWED_ENTRIES:
            format = reindexing.narrow_format(graph, operand)
        if format is not None:
            structures = {operand.structure}
            break
    if not (watched := [number for number, operand in enumerate(operands) if operand.structure in structures]):
        return lambda plain: plain
    return functools.partial(Recurring, graph=graph.fork(), watched=watched, format=format)
