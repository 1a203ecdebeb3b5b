"""The nodes that group ids, and that read or change a table's rows in place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsa.compiler.graph.nodes import CustomOp, Graph
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.training.catch_up import catch_up, read_rows
from sparsa.compiler.lower.training.group_by import Buckets, partition_ids
from sparsa.compiler.lower.training.row_lookups import Contribution, RowLookup
from sparsa.compiler.lower.training.row_sums import sum_rows
from sparsa.compiler.lower.training.table_layout import Rows, Table, operands_of
from sparsa.compiler.lower.training.update import update
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Operand, array_operand
from sparsa.compiler.notation.sizes import Size

Name = Callable[[Any], str]


def _distinct(*groups: Sequence[Operand]) -> tuple[Operand, ...]:
    return tuple(dict.fromkeys(operand for group in groups for operand in group))


def _rows_text(rows: Rows, name: Name) -> str:
    if rows is None:
        return "every row"
    return f"the rows in {name(rows.ids)}" if isinstance(rows, Buckets) else f"the rows {rows.describe(name)}"


def _table_text(table: Table, name: Name) -> str:
    draws, rule, rest = table.layout
    notes = ["seeded"] * draws + ([rule.title] if rule else []) + ["exact"] * bool(rest)
    return f"{name(table.weight)} ({', '.join(notes)})"


@dataclass(frozen=True, eq=False)
class PartitionIds(CustomOp):
    """Partitions a batch's lookups by table row, so that each row's gradient is summed once."""

    buckets: Buckets

    @property
    def results(self) -> tuple[Operand, ...]:
        return self.buckets.operands

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _distinct(*(lookup.operands for lookup in self.buckets.lookups))

    def describe(self, name: Name) -> str:
        return (
            f"{name(self.buckets.ids)} = group({', '.join(lookup.describe(name) for lookup in self.buckets.lookups)})"
        )

    def lower(self, frame: Frame) -> None:
        partition_ids(frame, self.buckets)


def buckets_for(graph: Graph, lookups: Sequence[RowLookup], rows: Size) -> Buckets:
    """Tables that are read through the same lookups share their buckets."""
    distinct = {lookup.key: lookup for lookup in lookups}
    dtype = np.dtype(np.int32 if graph.is_at_most(rows, 2**31 - 1) else np.int64)
    if (key := ("buckets", frozenset(distinct), dtype)) not in graph.known:
        name = graph.fresh_name()
        arrays = (name, dtype), (f"{name}.places", INDEX_DTYPE), (f"{name}.starts", np.dtype(np.int32))
        buckets = Buckets(tuple(distinct.values()), *(array_operand(label, type, (Size(0),)) for label, type in arrays))
        graph.known[key] = buckets
        graph.nodes.append(PartitionIds(buckets))
    found: Buckets = graph.known[key]
    return found


@dataclass(frozen=True, eq=False)
class CatchUp(CustomOp):
    """Brings some rows up to date in place. Unless it `draws`, those that are yet to be drawn stay so."""

    table: Table
    rows: Rows
    draws: bool = True

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _distinct(self.table.operands, operands_of(self.rows))

    @property
    def writes(self) -> tuple[Operand, ...]:
        return self.table.operands

    def describe(self, name: Name) -> str:
        action = "catch up" if self.draws else "catch up, if drawn,"
        return f"{action} {_rows_text(self.rows, name)} of {_table_text(self.table, name)}"

    def lower(self, frame: Frame) -> None:
        catch_up(frame, self.table, self.rows, self.draws)


@dataclass(frozen=True, eq=False)
class ReadRows(CustomOp):
    """Gives some of the rule's variables, by number, for the looked-up rows as they are now. No row changes."""

    table: Table
    rows: RowLookup
    variables: Mapping[int, Operand]

    @property
    def results(self) -> tuple[Operand, ...]:
        return tuple(self.variables.values())

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _distinct(self.table.operands, self.rows.operands)

    def describe(self, name: Name) -> str:
        return f"read {list(self.variables)} in {_rows_text(self.rows, name)} of {_table_text(self.table, name)}"

    def lower(self, frame: Frame) -> None:
        read_rows(frame, self.table, self.rows, self.variables)


@dataclass(frozen=True, eq=False)
class Update(CustomOp):
    """One step of the table's rule, for rows that are up to date. `parts` has the contribution of each lookup."""

    table: Table
    rows: Rows
    parts: tuple[Contribution, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _distinct(self.table.operands, operands_of(self.rows), *(part.operands for part in self.parts))

    @property
    def writes(self) -> tuple[Operand, ...]:
        return self.table.operands

    def describe(self, name: Name) -> str:
        assert self.table.layout.rule is not None
        lines = [*(part.describe(name) for part in self.parts), *self.table.layout.rule.formulas()]
        return "\n    ".join([f"update {_rows_text(self.rows, name)} of {_table_text(self.table, name)}", *lines])

    def lower(self, frame: Frame) -> None:
        update(frame, self.table, self.rows, self.parts)


@dataclass(frozen=True, eq=False)
class RowSums(CustomOp):
    """A `row_sparse` gradient. `expand` adds ordinary nodes that give the same, for differentiating it again."""

    result: Operand
    buckets: Buckets
    parts: tuple[Contribution, ...]
    expand: Callable[[Graph], Operand]

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return _distinct(operands_of(self.buckets), *(part.operands for part in self.parts))

    def describe(self, name: Name) -> str:
        head = f"{name(self.result)} = the gradient of {_rows_text(self.buckets, name)}"
        return "\n    ".join([head, *(part.describe(name) for part in self.parts)])

    def lower(self, frame: Frame) -> None:
        sum_rows(frame, self.result, self.buckets, self.parts)
