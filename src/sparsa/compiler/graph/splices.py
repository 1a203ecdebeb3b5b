"""Selects and joins the rows of compressed matrices. Of a `csc` matrix, the columns are the rows here."""

from __future__ import annotations

from dataclasses import dataclass

from sparsa.compiler.graph.nodes import Node, names_of
from sparsa.compiler.notation.expressions import Operand


@dataclass(frozen=True, eq=False)
class Splice(Node):
    """The `pieces` one after another, or side by side; or of one piece, the `rows` with these ids and some columns.

    `columns` is a pattern with a row for each old column, which lists the new ones that it becomes. If the result
    `holds_positions`, its values say where each entry lies among the pieces', end to end. No gradient passes through
    it.
    """

    result: Operand
    pieces: tuple[Operand, ...]
    holds_positions: bool
    is_side_by_side: bool = False
    rows: Operand | None = None
    columns: Operand | None = None

    def describe(self) -> str:
        chosen = [f"{name} {own.name}" for name, own in (("rows", self.rows), ("columns", self.columns)) if own]
        how = " and ".join(chosen) + " of" if chosen else "side by side" if self.is_side_by_side else "in turn"
        return f"{self.result.name} = splice {how} {names_of(self.pieces)}"
