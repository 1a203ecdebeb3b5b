"""A linear recurrence along a matrix's rows, each of which reads the results of those before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsa.compiler.graph.batch_rules import RULES, Batch, Batched, NoBatchingRule
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.graph.nodes import Backward, Graph, Node
from sparsa.compiler.graph.views import densified, reshaped
from sparsa.compiler.notation.expressions import Access, Number, Operand, apply, array_operand, indices_for, total
from sparsa.compiler.notation.presence import masked, presence


@dataclass(frozen=True, eq=False)
class Substitute(Node):
    """Solves for a packed vector or matrix `b` with one triangle of a matrix, or with that triangle's transpose.

    The matrix has the dtype of `b`, and is `csr`, `csc` or a packed array. It fails at a zero on the diagonal.
    """

    result: Operand
    matrix: Operand
    b: Operand
    is_lower: bool
    has_unit_diagonal: bool
    is_transposed: bool = False

    def on(self, graph: Graph, b: Operand) -> Operand:
        """Adds the same step for another right-hand side."""
        result = array_operand(graph.fresh_name(), b.dtype, b.shape)
        graph.nodes.append(replace(self, result=result, b=densified(graph, b)))
        return result

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        """With `y` solving the transposed system for the cotangent, `b` gets `y`, and the triangle gets `-y @ x.T`."""
        graph, x = backward.graph, self.result
        y = replace(self, is_transposed=not self.is_transposed).on(graph, cotangents[0] or x)
        backward.add(self.b, y)
        if backward.wants(self.matrix):
            i, j, *columns = indices_for([*self.matrix.shape, *x.shape[1:]])
            entry, (row, column) = Access(self.matrix, (i, j)), (j, i) if self.is_transposed else (i, j)
            product = total(
                tuple(columns), apply("multiply", Access(y, (row, *columns)), Access(x, (column, *columns)))
            )
            is_read = apply("less" if self.has_unit_diagonal else "less_equal", *((j, i) if self.is_lower else (i, j)))
            product = store(graph, masked(presence(entry), product))
            backward.contribute(entry, apply("where", is_read, apply("negative", product), Number(x.dtype, 0)), (i, j))

    def describe(self) -> str:
        triangle = f"{'unit ' * self.has_unit_diagonal}{'lower' if self.is_lower else 'upper'}({self.matrix.name})"
        return f"{self.result.name} = substitute({triangle}{'.T' * self.is_transposed}, {self.b.name})"


def _as_columns(batch: Batch, node: Substitute) -> list[Batched]:
    if node.matrix in batch.mapped:
        raise NoBatchingRule
    graph, rank = batch.graph, len(node.b.shape)
    b = batch.whole(node.b)
    batch.add_zeros(node.result)
    x = node.on(graph, reshaped(graph, b, (b.shape[0], graph.product(b.shape[1:]))))
    return [Batched(reshaped(graph, x, b.shape), rank)]


RULES[Substitute] = _as_columns
