"""Indirect indexing: computed subscripts, on the right of an assignment or on its left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.graph_builder import define, store
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Expression,
    Index,
    Operand,
    Reduce,
    accesses,
    array_operand,
    cast,
    children,
    everywhere,
    free_indices,
    outer_reductions,
    substitute,
)
from sparsa.compiler.notation.internal_functions import PADDED
from sparsa.compiler.notation.monoids import SUM, Monoid
from sparsa.compiler.notation.notation_printer import anonymous, show
from sparsa.compiler.notation.presence import presence
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaTypeError


@dataclass(frozen=True, eq=False)
class BoundsCheck(Node):
    """Fails unless a subscript lies in `range(size)` at every point of its indices."""

    makes = ()

    subscript: Expression
    size: Size
    indices: tuple[Index, ...]

    @property
    def is_needed(self) -> bool:
        return True

    @property
    def exemption(self) -> Expression | None:
        """Where it does not apply. Padding stands for row zero, which passes in any table but one with no rows."""
        is_padded = isinstance(self.subscript, Apply) and self.subscript.function is PADDED
        return children(self.subscript)[1] if is_padded and self.size.constant == 0 else None

    def describe(self) -> str:
        return f"check the range of {show(self.subscript, casts=False)}"


def checked_subscript(graph: Graph, subscript: Expression, size: Size) -> Expression:
    """A subscript whose every value is checked once, before any kernel uses it."""
    if subscript.dtype.kind not in "iu":
        raise SparsaTypeError(f"ids must be integers, not {subscript.dtype}")
    indices = tuple(free_indices(subscript))
    if outer_reductions(subscript) or any(access.operand.structure for access in accesses(subscript)):
        subscript = Access(define(graph, indices, subscript, format=dense_format(range(len(indices)))), indices)
    subscript = cast(subscript, INDEX_DTYPE)
    if (key := ("bounds check", anonymous(subscript, indices), size.root)) not in graph.known:
        graph.known[key] = None
        graph.nodes.append(BoundsCheck(subscript, size, indices))
    return subscript


def scatter(
    graph: Graph,
    shape: Sequence[Size],
    subscripts: Sequence[Expression],
    indices: Sequence[Index],
    value: Expression,
    monoid: Monoid = SUM,
    name: str | None = None,
) -> Operand:
    """The dense array into which `value` is folded at `subscripts`, for every point of the indices."""
    for reduction in outer_reductions(value):
        value = substitute(value, {reduction: store(graph, reduction, presence(value))})
    dtype, wide = value.dtype, accumulator_dtype(value.dtype)
    folded = Reduce(monoid, (), cast(value, wide))
    plain = tuple(subscript for subscript in subscripts if isinstance(subscript, Index))
    arranged, orders = arrange(graph, Problem(tuple(indices), plain, folded, presence(value)))
    result = array_operand(name or graph.fresh_name(), wide, tuple(shape))
    graph.nodes.append(Compute(Access(result, tuple(subscripts)), arranged, tuple(indices), orders))
    if wide == dtype:
        return result
    return define(graph, own := everywhere(result), cast(Access(result, own), dtype))
