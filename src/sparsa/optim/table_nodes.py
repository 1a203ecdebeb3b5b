"""The nodes that read or change a table's rows in place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from sparsa.compiler.graph.gather_analysis import RowLookup
from sparsa.compiler.graph.grouping import group_by
from sparsa.compiler.graph.nodes import Graph, Node
from sparsa.compiler.graph.places import Places
from sparsa.compiler.graph.row_gradients import Contribution
from sparsa.compiler.graph.views import concatenated
from sparsa.compiler.notation.expressions import Expression, Index, Operand, substitute
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.simplification import simplified
from sparsa.optim.table_layout import Table


class Rows(NamedTuple):
    """Distinct ids in any order; or with the `order` of their places, what `GroupBy` made of a batch's ids."""

    ids: Operand
    order: Operand | None = None


def grouped_rows(graph: Graph, table: Table, lookups: Sequence[RowLookup]) -> Rows:
    """The places of the lookups are numbered end to end. Equally long tables that the same ids read share a sort."""
    ids = [lookup.ids(graph) for lookup in {lookup.key: lookup for lookup in lookups}.values()]
    if (key := ("concatenated", *ids)) not in graph.known:
        graph.known[key] = concatenated(graph, ids)
    rows = table.weight.shape[0]
    # Later calls whose tables are not equally long are traced again.
    graph.known.setdefault(("table length", graph.known[key], rows.example), rows).unify(rows)
    groups = group_by(graph, [graph.known[key]], [rows])
    return Rows(groups.sorted_keys[0], groups.order)


class EntryTerm(NamedTuple):
    """What the entry at a `place` adds to the gradient of its `row`, at the element `columns`."""

    place: Index
    row: Index
    columns: tuple[Index, ...]
    term: Expression

    @staticmethod
    def of(graph: Graph, table: Table, part: Contribution) -> EntryTerm:
        places, row = Places(graph, part.lookup.indices, part.lookup.pattern), Index("row", table.weight.shape[0])
        term = places.at_place(substitute(simplified(part.term), {part.lookup.id: row}))
        return EntryTerm(places.place, row, part.columns, term)


@dataclass(frozen=True, eq=False)
class TableNode(Node):
    """Without `rows`, it is for all of them."""

    makes: ClassVar[tuple[str, ...]] = ()
    lowered_in, skips_copies = "sparsa.optim.kernels", False

    table: Table
    rows: Rows | None

    @property
    def writes(self) -> tuple[Operand, ...]:
        return self.table.operands

    @property
    def subject(self) -> str:
        is_seeded, rule, idle_step = self.table.layout
        notes = ["seeded"] * is_seeded + [str(own) for own in (rule, idle_step) if own]
        rows = "every row" if self.rows is None else f"the rows in {self.rows.ids.name}"
        return f"{rows} of {self.table.weight.name} ({', '.join(notes)})"


@dataclass(frozen=True, eq=False)
class CatchUp(TableNode):
    """Brings rows up to date. Unless it `initializes`, those that are yet to be initialized stay so."""

    initializes: bool = True

    def describe(self) -> str:
        return f"{'catch up' if self.initializes else 'catch up, if initialized,'} {self.subject}"


@dataclass(frozen=True, eq=False)
class ReadRows(TableNode):
    """Gives the rule's variables with these `numbers`, for the rows as they are now. No row changes."""

    makes = ("outputs",)

    numbers: tuple[int, ...]
    outputs: tuple[Operand, ...]

    def describe(self) -> str:
        return f"read {list(self.numbers)} in {self.subject}"


@dataclass(frozen=True, eq=False)
class Update(TableNode):
    """One step of the table's rule, for rows that are up to date. `parts` has a term for each lookup."""

    parts: tuple[EntryTerm, ...]

    def describe(self) -> str:
        assert self.table.layout.rule is not None
        terms = (f"gradient[{','.join(i.name for i in (p.row, *p.columns))}] += {show(p.term)}" for p in self.parts)
        return "\n    ".join([f"update {self.subject}", *terms, *self.table.layout.rule.formulas()])
