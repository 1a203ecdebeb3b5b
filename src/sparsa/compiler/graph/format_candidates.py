"""The formats that are worth trying for a task's operands, by general rules on its indices and its patterns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime.settings import memory_limit, thread_count
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.format import (
    AnyFormat,
    Format,
    dense_format,
    extended,
    is_dense,
    may_repeat,
    parse_format,
    parts_of,
    plain_format,
    shape_fault,
    sized_for,
    stores_only_entries,
    transposed,
)
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.nodes import Compute
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.notation.expressions import (
    Access,
    Cast,
    Index,
    Operand,
    accesses,
    evaluated,
    factors_of,
    outer_reductions,
)
from sparsa.compiler.notation.presence import deciding_dimensions, footprint
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.storage.profile import Profile

_BLOCKS = (2, 2), (3, 3), (4, 4), (6, 6), (8, 8), (2, 1), (4, 1), (8, 1), (16, 1), (1, 4), (1, 8)
_PARTS = (4, 1), (8, 1), (4, 4)  # the blocks of a composite, whose rows share each load
_DOT_BLOCKS = (1, 4), (1, 2)
# Rows by length within windows, so that threads do not write to the same lines, and a band stays a band.
_SORTED = "permuted(i, window=512)"


def convertible(task: Task, operand: Operand) -> Access | None:
    """The one access through which a reduction reads an operand, if it could read it in another format."""
    node = task.node
    found = [part for part in evaluated(node.value) if isinstance(part, Access) and part.operand is operand]
    found = [node.target] if operand is node.result else found
    if (
        len(found) != 1
        or found[0].is_scatter
        or not operand.shape
        or node.assembles
        or not outer_reductions(node.value)
    ):
        return None
    if operand.structure is None:
        return found[0]
    is_lent = node.source is not None and node.source.operand.structure is operand.structure
    merges_safely = is_factor(node, found[0]) and operand.dtype.itemsize >= 4
    return found[0] if operand.is_sparse and not is_lent and (merges_safely or not may_repeat(operand.format)) else None


def is_factor(node: Compute, access: Access) -> bool:
    """Whether the node is a sum of products of this and dense operands, where a stored zero would add nothing."""
    (reduction,) = outer_reductions(node.value)
    factors = [factor.value if isinstance(factor, Cast) else factor for factor in factors_of(reduction.body)]
    others = accesses(*(factor for factor in factors_of(reduction.body) if access not in accesses(factor)))
    is_alone = all(a == access for a in accesses(node.value) if a.operand.is_sparse) and access not in others
    uses = sum(access in accesses(factor) for factor in factors)
    return reduction.is_sum and uses == 1 and access in factors and is_alone and node.source is None


def row_dimension(task: Task, access: Access) -> int:
    """The sparse dimension to iterate over first: one that the result has too, so that nothing is scattered."""
    dimensions = deciding_dimensions(access.operand.format)
    return next((d for d in dimensions if access.subscripts[d] in task.node.target.subscripts), dimensions[0])


def is_affordable(task: Task, access: Access, format: AnyFormat, profile: Profile) -> bool:
    """Whether a sparse operand's stored entries may stand in this format, and would not drown in its padding."""
    if format.ndim != len(profile.shape) or shape_fault(format, profile.shape):
        return False
    if not (stores_only_entries(format) or _only_extends(access, format) or is_factor(task.node, access)):
        return False
    stored = profile.value_count(format) if isinstance(format, Format) else profile.count
    index_size = max(max(profile.level_sizes(part)[:-1], default=0) for part in parts_of(format))
    allowed = (heuristics.MOST_DENSE_PADDING if is_dense(format) else heuristics.MOST_PADDING) * profile.count + 1024
    fits = stored * (access.dtype.itemsize + 24) < memory_limit() / 4
    return (
        fits
        and stored <= allowed
        and index_size <= allowed + max(profile.shape[profile.row], 1) * (profile.shape[profile.row] < 1 << 24)
    )


def _only_extends(access: Access, format: AnyFormat) -> bool:
    """Whether its dense levels at the end are those that the operand has already."""
    is_plain = all(c.divisor == 1 and not c.modulus and c.base.other is None for c in parts_of(format)[0].coordinates)
    return is_plain and set(deciding_dimensions(format)) == set(deciding_dimensions(access.operand.format))


def adds_zeros(access: Access, format: AnyFormat) -> bool:
    return access.operand.is_sparse and not (stores_only_entries(format) or _only_extends(access, format))


def formats_for(
    task: Task, access: Access, sizes: Mapping[Index, int], profile: Profile | None, target: Target, is_chained: bool
) -> list[AnyFormat]:
    """A sparse operand's need its pattern's profile."""
    operand, rules = access.operand, _Rules(task, access, sizes, target, is_chained)
    if not operand.is_sparse and math.prod(rules.shape) * operand.dtype.itemsize > memory_limit() / 16:
        return []
    if not operand.is_sparse:
        found = [*rules.turned(), *(rules.packed() if operand is not task.node.result else ())]
    elif profile is None:
        return []
    else:
        found = [format for format in rules.sparse(profile) if is_affordable(task, access, format, profile)]
    return [format for format in dict.fromkeys(found) if sized_for(format, rules.shape) != operand.format]


def twins(task: Task, access: Access) -> list[Access]:
    """The accesses that are present wherever this one is. They change format together, to be iterated as one."""
    same = (a for a in accesses(task.node.value) if a.operand.is_sparse and footprint(a) == footprint(access))
    return list(same) if access.operand.is_sparse else []


class _Rules:
    def __init__(self, task: Task, access: Access, sizes: Mapping[Index, int], target: Target, is_chained: bool):
        self.task, self.node, self.access, self.target, self.is_chained = task, task.node, access, target, is_chained
        self.shape = [sizes[index] for index in access.indices]
        (reduction,) = outer_reductions(self.node.value)
        self.summed, self.dtype = reduction.indices, reduction.dtype
        self.lanes = target.lanes(accumulator_dtype(self.dtype).itemsize)
        self.is_bytes = self.dtype == np.int32 and all(a.dtype.itemsize == 1 for a in accesses(reduction.body))
        sparse = {i for a in accesses(reduction.body) if a.operand.is_sparse for i in a.indices}
        # The dense indices of a sparse kernel, which its vectors run along.
        self.wide = [index for index in self.node.indices if sparse and index not in sparse]
        self.width = math.prod(sizes[index] for index in self.wide)

    def turned(self) -> Iterator[Format]:
        """An array with a dense index of a sparse kernel last."""
        order = list(self.access.operand.order) if self.access.operand.structure is None else []
        for dimension in order[:-1]:
            if self.access.subscripts[dimension] in self.wide and self.access.subscripts[order[-1]] not in self.wide:
                yield dense_format([*(other for other in order if other != dimension), dimension])

    def packed(self) -> Iterator[AnyFormat]:
        """A matrix of weights, in the order that register tiles read it."""
        indices, own = self.access.indices, self.node.target.subscripts
        if len(indices) != 2 or not own or own[-1] not in indices or not set(indices) & set(self.summed):
            return
        if any(a.operand.is_sparse for a in accesses(self.node.value) if a != self.access):
            return
        names = ["nc16n4c", "nc16n2c"] if self.is_bytes else []
        for width in () if self.is_bytes else (2 * self.lanes, 4 * self.lanes):
            names.append(f"(n, c) -> (n // {width}: dense, c: dense, n % {width}: dense)")
        for name in names:
            yield transposed(parse_format(name), (0, 1) if indices[0] is own[-1] else (1, 0))

    def sparse(self, profile: Profile) -> Iterator[AnyFormat]:
        deciding, rank = sorted(set(deciding_dimensions(self.access.operand.format))), len(self.shape)
        if len(deciding) != 2:
            yield from self._orders(deciding)
            return
        (column,) = set(deciding) - {profile.row}
        dimensions = [profile.row, column, *(d for d in range(rank) if d not in deciding)]
        for text in self._matrix_formats(profile, self.shape[profile.row], self.shape[column]):
            format = parse_format(text)
            if rank == 2 or (isinstance(format, Format) and len(format.levels) == 2 and stores_only_entries(format)):
                yield transposed(
                    extended(format, rank - 2) if isinstance(format, Format) else format,
                    np.argsort(dimensions).tolist(),
                )
        if rank == 2:
            yield from self._blocks(profile, dimensions)
            yield from (dense_format(dimensions), *self.packed())

    def _orders(self, deciding: list[int]) -> Iterator[Format]:
        """Each order of the sparse dimensions that starts with one of the result's, with narrow indices."""
        rest = [dimension for dimension in range(len(self.shape)) if dimension not in deciding]
        for order in itertools.islice(itertools.permutations(deciding), 24):
            if len(order) == 1 or self.access.subscripts[order[0]] in self.node.target.subscripts:
                levels = [Compressed(16 if self.shape[d] <= 1 << 16 else None) for d in order]
                yield plain_format([*order, *rest], [*levels, *[Dense()] * len(rest)])

    def _matrix_formats(self, profile: Profile, rows: int, columns: int) -> Iterator[str]:
        """As text over a row index and a column index."""
        narrow = _narrow(columns)
        for top in "i: dense", f"{_SORTED}: dense", *(["i: compressed"] * (len(profile.lengths) < rows / 2)):
            yield f"(i, j) -> ({top}, j: compressed({narrow}))"
        if self.width < self.lanes:  # there is no dense index for vectors to run along, so they can take a row a lane
            for top in "i", _SORTED, "permuted(i)":
                yield f"(i, j) -> ({top}: dense, j: fixed(slice={self.lanes}, {narrow}))"
            yield "(i, j) -> (j - i: compressed, i: dense)"
            for height in self.lanes, 4 * self.lanes:  # each slice of rows lists the diagonals that it meets
                diagonals = f"j - i: compressed({_narrow(rows + columns)})"
                yield f"(i, j) -> (i // {height}: dense, {diagonals}, i % {height}: dense)"
        if profile.count:
            short, long = (int(length) for length in np.quantile(profile.lengths, (0.5, 0.95)))
            yield f"hyb({short})"
            yield f"bucketed({short},{max(long, short + 1)})"
        row_bytes = min(self.width, 4 * self.lanes) * self.dtype.itemsize
        for room in (
            self.target.nearest_cache_bytes // 2,
            self.target.nearest_cache_bytes,
            self.target.cache_bytes // 4,
            self.target.cache_bytes // 2,
        ):
            panel = 1 << max(0, (room // max(row_bytes, 1)).bit_length() - 1)
            if 32 <= panel < columns * 0.7 and profile.count > 2 * rows * (columns / panel):
                top, within = f"j // {panel}: dense", f"j % {panel}"
                yield f"(i, j) -> ({top}, i: dense, {within}: compressed({_narrow(panel)}))"
                if self.wide and profile.count > 0.15 * rows * columns and room == self.target.nearest_cache_bytes:
                    top, within = f"j // {2 * panel}: dense", f"j % {2 * panel}: grouped({_narrow(2 * panel)})"
                    yield f"(i, j) -> ({top}, i // 3: dense, {within}, i % 3: compressed(index=8))"
        if len(self.wide) == 1:
            weights = (rows, columns), profile.count / max(rows * columns, 1), self.access.dtype
            tall = _tall_panels(*weights, tiles=self.width // (4 * self.lanes))
            yield from filter(None, [panel_format(*weights), *tall])
        if self.wide and profile.reuse > heuristics.LEAST_PANEL_REUSE:
            yield from _row_panels("i", narrow)
        if self._may_cluster(profile, rows, columns):
            # The order of the rows brings the reuse. Only a chain repays that of the columns, which fills cache lines.
            for column in ("j", "clustered(j)")[: 1 + self.is_chained]:
                yield f"(i, j) -> (clustered(i): dense, {column}: compressed({narrow}))"
            shared = [own.share_in_blocks(4, 1, 2) for own in (profile, profile.clustered)]
            if self.wide and shared[1] > max(shared[0], heuristics.LEAST_PANEL_REUSE):
                yield from _row_panels("clustered(i)", narrow)
        if self.wide and len(self.shape) == 2:
            yield from self._dense_parts(profile, columns)

    def _may_cluster(self, profile: Profile, rows: int, columns: int) -> bool:
        """Whether what the entries gather outgrows the nearest cache, and is gathered more than once."""
        gathered = columns * self.width * self.dtype.itemsize
        is_large = min(rows, columns) >= heuristics.FEWEST_CLUSTERED and gathered > self.target.nearest_cache_bytes
        return len(self.shape) == 2 and is_large and profile.count > max(rows, columns)

    def _dense_parts(self, profile: Profile, columns: int) -> Iterator[str]:
        """Blocks for the dense parts, and rows for the rest. Ones get only full blocks, which need no values either."""
        for height, width in _PARTS:
            fewest = height * width * (5 if self.access.operand.has_values else 8) // 8
            if heuristics.LEAST_SHARE_IN_BLOCKS <= profile.share_in_blocks(height, width, fewest) < 1:
                top = f"i // {height}: compressed, j // {width}: compressed({_narrow(-(-columns // width))})"
                blocks = f"(i, j) -> ({top}, i % {height}: dense, j % {width}: dense)"
                rest = f"(i, j) -> (i: compressed, j: compressed({_narrow(columns)}))"
                yield f"{blocks} + {rest} by blocks({height}, {width}, {fewest})"

    def _blocks(self, profile: Profile, dimensions: list[int]) -> Iterator[AnyFormat]:
        for height, width in _DOT_BLOCKS if self.is_bytes else _BLOCKS:
            top = f"i // {height}: dense, j // {width}: compressed({_narrow(-(-self.shape[dimensions[1]] // width))})"
            inner = [f"i % {height}: dense", f"j % {width}: dense"]
            # With no dense index, a block's columns are the vectors.
            order = inner if self.wide or self.is_bytes else inner[::-1]
            format = transposed(parse_format(f"(i, j) -> ({top}, {', '.join(order)})"), dimensions)
            assert isinstance(format, Format)
            if self.is_bytes or profile.value_count(format) <= heuristics.MOST_BLOCK_PADDING * profile.count:
                yield format


def panel_format(shape: Sequence[int], density: float, dtype: np.dtype[Any]) -> str | None:
    """Blocks of rows for threads to share, each in panels of columns. None if a panel's rows would be too short."""
    return _in_panels(shape, density, _panel_width(density, dtype), heuristics.MOST_PANEL_ROWS, max(thread_count(), 2))


def _tall_panels(shape: Sequence[int], density: float, dtype: np.dtype[Any], tiles: int) -> Iterator[str | None]:
    """Each block packs the dense rows again, so these have as few as keep the threads busy on so many `tiles`."""
    usual, threads = _panel_width(density, dtype), -(-thread_count() // max(tiles, 1))
    for width in usual // 2, usual, 2 * usual:
        yield _in_panels(shape, density, width, heuristics.TALLEST_PANEL, threads)


def _panel_width(density: float, dtype: np.dtype[Any]) -> int:
    width = heuristics.WEIGHT_PANEL_BYTES // (1 if dtype.itemsize == 1 else max(dtype.itemsize, 4))
    while density * width < heuristics.PANEL_ROW_ENTRIES and 2 * width <= heuristics.LONGEST_PANEL:
        width *= 2
    return width


def _in_panels(shape: Sequence[int], density: float, width: int, most_rows: int, threads: int) -> str | None:
    rows, columns = shape
    width = min(width, heuristics.LONGEST_PANEL, 1 << max(columns - 1, 1).bit_length())
    if density * min(width, columns) < heuristics.PANEL_ROW_ENTRIES / 4:
        return None
    blocks = threads * -(-rows // (threads * most_rows))
    height = max(-(-rows // (16 * blocks)) * 16, heuristics.FEWEST_PANEL_ROWS)  # whole vectors, to be transposed
    within = f"j % {width}: compressed({_narrow(width)})"
    return f"(i, j) -> (i // {height}: dense, j // {width}: dense, i % {height}: dense, {within})"


def _row_panels(row: str, narrow: str) -> Iterator[str]:
    for height in 2, 3, 4:
        yield f"(i, j) -> ({row} // {height}: dense, j: grouped({narrow}), {row} % {height}: compressed(index=8))"


def _narrow(extent: int) -> str:
    return "index=8" if extent <= 1 << 8 else "index=16" if extent <= 1 << 16 else ""
