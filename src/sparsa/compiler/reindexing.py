"""Variants of a program that run faster on other index arrays for its patterns, and give exactly the same bits.

A scatter of wide rows becomes an SpMM with the transpose. A list of coordinates gets offsets for its rows. An SpMV gets
16-bit columns. Each variant is kept only if its plans add the same terms in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.formats.format import AnyFormat, Format, is_plain, make_format, may_repeat
from sparsa.compiler.formats.levels import Compressed, Dense, Singleton
from sparsa.compiler.graph.copying import Copier
from sparsa.compiler.graph.format_changes import in_order, storage_order
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.views import View
from sparsa.compiler.notation.expressions import (
    Access,
    Operand,
    evaluated,
    outer_reductions,
    sparse_accesses,
    substitute,
)
from sparsa.compiler.notation.presence import presence
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.summation import scattered_rows, summed_loops
from sparsa.compiler.scheduling import schedule_computation

NARROW_BITS = 16


def _levels(format: AnyFormat) -> list[type]:
    """The kinds of a plain matrix's levels."""
    if not (isinstance(format, Format) and format.ndim == 2 and is_plain(format)):
        return []
    return [type(level) for level in format.levels]


def _summed_matrix(node: Node) -> Access | None:
    """The one matrix along whose rows or columns a node sums floats into an array."""
    if not isinstance(node, Compute) or node.schedule is not None or node.result.structure or node.target.is_scatter:
        return None
    found, reductions = sparse_accesses(node.value), outer_reductions(node.value)
    if len({(a.operand.structure, a.operand.format, a.subscripts) for a in found}) != 1 or not reductions:
        return None
    matrix, (reduction,) = found[0], reductions
    is_sum = reduction.is_sum and reduction.dtype.kind == "f" and reduction.dtype == node.result.dtype
    is_along = len(reduction.indices) == 1 and matrix.subscripts.count(reduction.indices[0]) == 1
    is_plain_matrix = _levels(matrix.operand.format) == [Dense, Compressed] and not may_repeat(matrix.operand.format)
    return matrix if is_sum and is_along and is_plain_matrix else None


def scattering_matrix(node: Node) -> Access | None:
    """The matrix of a product such as `A.T @ X`, whose columns are the result's rows."""
    if not (isinstance(node, Compute) and len(node.indices) > 2 and (matrix := _summed_matrix(node))):
        return None
    summed = storage_order(matrix)[0]
    return matrix if summed not in node.target.subscripts and summed.extent.constant is None else None


def _plan(node: Compute, backend: Backend) -> Plan:
    return next(schedule_computation(node, backend)).plans[0]


def with_transposes(graph: Graph, backend: Backend) -> Graph | None:
    """Both a scatter whose threads each own some rows and an SpMM with one total add a row's terms one by one."""
    variant = graph.fork()
    variant.nodes = []
    for node in graph.nodes:
        if isinstance(node, Compute) and (matrix := scattering_matrix(node)):
            scatter = _plan(node, backend)
            if scatter.ranged and scatter.inner == len(scatter.loops) and scattered_rows(scatter):
                gathering = _transposed(variant, node, matrix)
                plan = _plan(gathering, backend)
                is_in_order = [(loop.unroll, loop.vectorized) for loop in summed_loops(plan)] == [(1, False)]
                node = gathering if is_in_order and not (plan.scatters or plan.rounds or plan.sums_by_rows) else node
        variant.nodes.append(node)
    variant.drop_dead_nodes()
    return None if variant.nodes == graph.nodes else variant


def _transposed(graph: Graph, node: Compute, matrix: Access) -> Compute:
    """What only masks the terms need not have its values moved."""
    found, order = sparse_accesses(node.value), storage_order(matrix)[::-1]
    read = [access for access in found if access in evaluated(node.value)] or [matrix]
    turned = {access: in_order(graph, access if access in read else read[0], order) for access in found}
    value = substitute(node.value, {**turned})
    formula = presence(outer_reductions(value)[0].body)
    value, orders = arrange(graph, Problem(node.indices, node.target.indices, value, formula))
    return replace(node, value=value, orders=orders)


def format_with_offsets(operand: Operand) -> Format | None:
    """For a matrix that lists both coordinates of each entry."""
    format = operand.format
    if _levels(format) != [Compressed, Singleton] or not isinstance(format, Format):
        return None
    return make_format(format.coordinates, [Dense(), Compressed(format.levels[1].index, nonunique=True)])


def narrow_format(graph: Graph, operand: Operand) -> Format | None:
    """For the matrix of an SpMV, which reads hardly anything but its indices and values."""
    products = (_summed_matrix(node) for node in graph.nodes if isinstance(node, Compute) and len(node.indices) == 2)
    if not any(matrix and matrix.operand is operand for matrix in products) or not isinstance(operand.format, Format):
        return None
    is_wide = operand.format.levels[1].index_dtype.itemsize * 8 > NARROW_BITS
    return make_format(operand.format.coordinates, [Dense(), Compressed(NARROW_BITS)]) if is_wide else None


def reindexed(graph: Graph, operand: Operand, format: Format, backend: Backend) -> Graph | None:
    """The graph with another format for all that lies on an input's pattern. Every value keeps its position."""
    nodes = [n for n in graph.nodes if any(o.structure is operand.structure for o in (*n.operands, *n.results))]
    touched = [*(own for node in nodes for own in (*node.operands, *node.results)), *(own for _, own in graph.inputs)]
    replaced: dict[Operand, Operand] = {}

    def changed(own: Operand) -> Operand:
        owner = own.pattern_owner and (changed(own.pattern_owner[0]), own.pattern_owner[1])
        return replaced.setdefault(own, replace(own, format=format, pattern_owner=owner))

    for own in touched:
        if own.structure is operand.structure:
            changed(own)
    if any(own.format != operand.format for own in replaced):
        return None
    copier: Callable[..., Graph] = Copier(replaced.items())
    variant = copier(replace(graph, known={}, examples={}))
    pairs = [(old, new) for old, new in zip(graph.nodes, variant.nodes) if old in nodes and not isinstance(old, View)]
    return variant if all(_adds_alike(pair, operand, backend) for pair in pairs) else None


def _adds_alike(pair: Sequence[Node], operand: Operand, backend: Backend) -> bool:
    """A list of coordinates must be taken a whole row at a time, with the schedule that offsets get."""
    old, new = pair
    if not (isinstance(old, Compute) and isinstance(new, Compute)) or old.assembles or old.schedule is not None:
        return False
    if any(own.structure not in (None, operand.structure) for own in (*old.operands, old.result)):
        return False
    if not any(reduction.dtype.kind in "fc" for reduction in outer_reductions(old.value)):
        return True
    before, after = (next(schedule_computation(node, backend)) for node in (old, new))
    if _levels(operand.format) == [Compressed, Singleton]:
        (plan,), reduction = before.plans, outer_reductions(old.value)[0]
        is_by_rows = plan.runs and not plan.privatised and plan.runs[0].axes <= plan.stage.space.axes_of(old.target)
        if not (is_by_rows and before.result.dtype == reduction.dtype == old.result.dtype):
            return False
    return str(before.schedules[0]) == str(after.schedules[0])
