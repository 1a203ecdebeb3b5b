"""The rows of a table that a batch looks up, and loops over those lookups."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparsa.compiler.loop.loop_expressions import (
    ONE,
    ZERO,
    Constant,
    Expression,
    cast,
    known,
    maximum,
    minimum,
    product,
)
from sparsa.compiler.loop.types import INDEX, arithmetic_type, type_of
from sparsa.compiler.lower.evaluation import Evaluator
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.lower.iterate.ranges import Range
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.expressions import (
    Access,
    Index,
    On,
    Operand,
    accesses,
    map_children,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.notation_printer import anonymous, show
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.notation.update_rules import symbol
from sparsa.compiler.schedule.space import Space, part_format

MOST_LINES_PER_ROW = 8
Given = Mapping[Any, Expression]  # the values of some subexpressions


def evaluator(frame: Frame, given: Given, indices: Mapping[Index, Expression] | None = None) -> Evaluator:
    """For expressions that read no sparse operand, outside any scheduled stage."""
    indices = indices or {}
    point = Point(indices=dict(enumerate(indices.values())))
    return Evaluator(frame, Cursors(frame, Space(tuple(indices), ()), ()), point, given)


@dataclass(frozen=True)
class RowLookup:
    """The row `id`, for each entry of a pattern with one or two sparse levels, or else each point of the indices.

    A negative id lookups nothing, and is possible only if the lookup `is_padded`.
    """

    id: notation.Expression
    indices: tuple[Index, ...]
    pattern: Access | None = None
    is_padded: bool = False

    @property
    def key(self) -> Hashable:
        """Equal for lookups whose entries come in the same order, with the same ids."""
        return anonymous(self.id, self.indices), self.pattern and self.pattern.operand.structure

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(access.operand for access in accesses(self.id, *([self.pattern] if self.pattern else [])))

    def describe(self, name: Callable[[Any], str]) -> str:
        over = show(self.pattern, name) if self.pattern else f"[{','.join(map(name, self.indices))}]"
        return f"{show(self.id, name)} over {over}"


@dataclass(frozen=True)
class Contribution:
    """What each entry of a lookup adds to its row's gradient, at the element `columns`."""

    lookup: RowLookup
    columns: tuple[Index, ...]
    term: notation.Expression

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (*self.lookup.operands, *(access.operand for access in accesses(unmasked(self.term))))

    def describe(self, name: Callable[[Any], str]) -> str:
        columns = "".join(f",{name(column)}" for column in self.columns)
        return f"gradient[{show(self.lookup.id, name)}{columns}] += {show(unmasked(self.term), name)}"


def unmasked(expression: notation.Expression) -> notation.Expression:
    """The same value, where every sparse operand is known to be present."""
    return unmasked(expression.value) if isinstance(expression, On) else map_children(expression, unmasked)


class Walk:
    """A lookup's entries lie in slots, which are cut into runs: the rows of a pattern, or of the array of ids."""

    def __init__(self, frame: Frame, lookup: RowLookup) -> None:
        self.frame, self.builder, self.lookup = frame, frame.builder, lookup
        self._levels: Sequence[Any] = ()
        extents = [frame.size(index.extent) for index in lookup.indices]
        if lookup.pattern is None:
            self._length = extents[-1] if extents else ONE
            self.runs = product(extents[:-1])
            self.slots = self.runs * self._length
        else:
            levels = part_format(lookup.pattern.operand, 0).levels[: len(lookup.indices)]
            self._levels = list(zip(levels, frame.part(lookup.pattern.operand, 0).levels))
            self.runs = self._levels[0][0].end_position(self._levels[0][1], ZERO) if len(levels) > 1 else ONE
            self.slots = self._levels[-1][1].size

    def first_position(self, run: Expression) -> Expression:
        return self._levels[-1][0].first_position(self._levels[-1][1], run) if self._levels else run * self._length

    def end_position(self, run: Expression) -> Expression:
        return self._levels[-1][0].end_position(self._levels[-1][1], run) if self._levels else (run + 1) * self._length

    def indices_at(self, run: Expression, slot: Expression) -> dict[Index, Expression]:
        indices = self.lookup.indices
        if self._levels:
            places = [(ZERO, run), (run, slot)][-len(indices) :]
            found = [level.coordinate(view, *place) for (level, view), place in zip(self._levels, places)]
        else:
            found = [slot - self.first_position(run)]
            for index in reversed(indices[1:-1]):
                found.insert(0, run % self.frame.size(index.extent))
                run //= self.frame.size(index.extent)
            found = [run, *found][-len(indices) :]
        return {index: self.builder.let(value, index.name) for index, value in zip(indices, found)}

    def id_at(self, run: Expression, slot: Expression) -> Expression:
        found = evaluator(self.frame, {}, self.indices_at(run, slot)).subscript(self.lookup.id)
        return self.builder.let(cast(found, INDEX), "id")

    def each_run(self, start: Expression, stop: Expression, visit: Callable[[Expression, Range], None]) -> None:
        """Visits each run that has entries in a range of slots, with those entries' slots."""
        builder = self.builder
        first = builder.first_where(0, self.runs, lambda run: self.end_position(run) > start)
        with builder.loop(first, self.runs, name="run") as run:
            low = builder.let(maximum(self.first_position(run), start), "low")
            builder.leave(low >= stop)
            visit(run, Range((low,), (builder.let(maximum(low, minimum(self.end_position(run), stop)), "high"),)))

    def _place(self, access: Access, slot: Expression, indices: Mapping[Index, Expression]) -> Expression:
        format, place = part_format(access.operand, 0), slot
        for coordinate in format.coordinates[deciding_depth(format) :]:
            index = access.indices[coordinate.base.dimension]
            place = place * self.frame.size(index.extent) + indices[index]
        return place

    def fetch(self, part: Contribution, run: Expression, slot: Expression) -> None:
        """Asks for what the term reads for this entry alone. Entries come by id, so those reads are scattered."""
        indices = self.indices_at(run, slot) | dict.fromkeys(part.columns, ZERO)
        for access in accesses(unmasked(part.term)):
            operand, own = access.operand, [index for index in part.columns if index in access.subscripts]
            if not operand.has_values or not all(isinstance(subscript, Index) for subscript in access.subscripts):
                continue
            if operand.is_sparse:
                data, place = self.frame.buffers[operand].data, self._place(access, slot, indices)
            elif access.subscripts and not part.lookup.pattern and set(part.lookup.indices) <= set(access.subscripts):
                data, place = evaluator(self.frame, {}, indices).place(access)
            else:
                continue
            per_line = self.frame.target.line_bytes // operand.dtype.itemsize
            reach = known(product(self.frame.size(index.extent) for index in own)) or 1
            for element in range(0, min(reach, MOST_LINES_PER_ROW * per_line), per_line):
                self.builder.prefetch(data, place + element)

    def term_at(
        self, term: notation.Expression, slot: Expression, indices: Mapping[Index, Expression], given: Given
    ) -> Expression:
        """The term's sparse operands all have the lookup's pattern, so they are read at its slot."""
        term, given = unmasked(term), dict(given)
        for access in sparse_accesses(term):
            values, type = self.frame.buffers[access.operand].values, arithmetic_type(type_of(access.dtype))
            place = self._place(access, slot, indices)
            stand_in = symbol(access.operand.name, access.dtype)
            given[stand_in] = Constant(type, 1) if values is None else self.builder.let(cast(values[place], type))
            term = substitute(term, {access: stand_in})
        return evaluator(self.frame, given, indices).value(term)
