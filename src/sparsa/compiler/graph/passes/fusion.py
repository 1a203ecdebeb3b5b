"""Fuses nodes by substituting a producer's value into its consumers.

Elementwise work goes into whatever reads it, unless that would repeat costly work. A reduction takes
the elementwise work after it as its epilogue. Stages that share a row loop are grouped later, once they
have schedules.
"""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.passes.keep_fusion import fuse_selections
from sparsa.compiler.graph.passes.masking import with_mask
from sparsa.compiler.graph.tasks import with_index_names
from sparsa.compiler.notation.expressions import (
    Access,
    Apply,
    Expression,
    Index,
    Operand,
    Previous,
    accesses,
    children,
    evaluated,
    free_indices,
    map_children,
    outer_reductions,
    sparse_accesses,
    subexpressions,
    substitute,
)
from sparsa.compiler.notation.internal_functions import WINDOW
from sparsa.compiler.notation.presence import ALWAYS, both, deciding_indices, footprint, presence
from sparsa.compiler.notation.simplification import simplified

_DEEPEST_EXPRESSION = 64  # the passes recurse, with several of Python's frames for each level
_CHEAP = frozenset(
    {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "negative", "positive", "square", "abs"}
    | {"relu", "leaky_relu", "maximum", "minimum", "where", "padded", "window", "quotient"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
)


def fuse(graph: Graph, kept: Collection[Operand] = ()) -> None:
    """The `kept` results stay stored."""
    readers = collections.defaultdict[Operand, list[int]](list)  # fusion adds readers only to earlier results
    for place, node in enumerate(graph.nodes):
        for operand in dict.fromkeys(node.operands):
            readers[operand].append(place)
    barriers = [*(place for place, node in enumerate(graph.nodes) if node.writes), len(graph.nodes)]
    computed = {result for node in graph.nodes if isinstance(node, Compute) for result in node.results}
    for place, producer in enumerate(graph.nodes):
        if isinstance(producer, Compute) and producer.schedule is None and producer.result not in kept:
            producer = graph.nodes[place] = replace(producer, value=simplified(producer.value))
            if _can_move(producer):
                _offer(graph, producer, readers[producer.result], barriers[bisect.bisect(barriers, place)], computed)
            elif producer.assembles:
                graph.nodes[place] = with_mask(graph, producer) or producer
    graph.drop_dead_nodes()
    fuse_selections(graph, kept, is_manageable)
    graph.nodes = [_with_distinct_names(node) if isinstance(node, Compute) else node for node in graph.nodes]


def is_manageable(expression: Expression, largest: int = heuristics.LARGEST_FUSED_EXPRESSION) -> bool:
    level = [expression]
    for _ in range(_DEEPEST_EXPRESSION):
        largest -= len(level)
        if largest < 0 or not (level := [child for part in level for child in children(part)]):
            return largest >= 0
    return False


def _with_distinct_names(node: Compute) -> Compute:
    """Indices from different operators may have one name, which would make the loops unreadable."""
    names = [index.name for index in node.indices]
    spare = (name for name in (*"jklmnpqr", *(f"i{number}" for number in range(len(names)))) if name not in names)
    if len(set(names)) == len(names) or node.schedule is not None:
        return node
    return with_index_names(node, [next(spare) if name in names[:n] else name for n, name in enumerate(names)])


def _can_move(node: Compute) -> bool:
    is_plain = node.target.subscripts == node.indices[: len(node.target.subscripts)] and not node.target.is_scatter
    has_order = any(isinstance(part, Previous) for part in subexpressions(node.value))
    own = footprint(node.source) if node.source else None
    has_others = not outer_reductions(node.value) and any(footprint(a) != own for a in sparse_accesses(node.value))
    return is_plain and node.schedule is None and not (node.assembles or has_order or has_others)


def _offer(graph: Graph, producer: Compute, places: Sequence[int], barrier: int, computed: Collection[Operand]) -> None:
    readers = [place for place in places if producer.result in graph.nodes[place].operands]
    is_only_use = len(readers) == 1 and producer.result not in graph.outputs
    for number in (reader for reader in readers if reader <= barrier):
        consumer = graph.nodes[number]
        if not outer_reductions(producer.value):
            graph.nodes[number] = _inline(producer, consumer, is_only_use, computed) or consumer
        elif is_only_use and isinstance(consumer, Compute):
            graph.nodes[number] = _as_epilogue(producer, consumer) or consumer


def _value_at(producer: Compute, access: Access) -> Expression:
    return substitute(producer.value, dict(zip(producer.target.subscripts, access.subscripts)))


def _with_value(producer: Compute, expression: Expression) -> Expression:
    expression = map_children(expression, lambda child: _with_value(producer, child))
    is_read = isinstance(expression, Access) and expression.operand is producer.result
    return _value_at(producer, expression) if is_read and isinstance(expression, Access) else expression


def _inline(producer: Compute, consumer: Node, is_only_use: bool, computed: Collection[Operand]) -> Node | None:
    if not isinstance(consumer, Compute | BoundsCheck):
        return _skip_copy(producer, consumer)
    read = [consumer.subscript] if isinstance(consumer, BoundsCheck) else [consumer.value, *consumer.target.subscripts]
    uses = [access for access in accesses(*read) if access.operand is producer.result]
    if isinstance(consumer, Compute) and (consumer.schedule is not None or (consumer.source in uses)):
        return _skip_copy(producer, consumer)
    if not _is_worth_inlining(producer, consumer.indices, uses, is_only_use, computed):
        return None
    value, *subscripts = (simplified(_with_value(producer, expression)) for expression in read)
    if not all(map(is_manageable, (value, *subscripts))):
        return None
    if isinstance(consumer, BoundsCheck):
        return replace(consumer, subscript=value)
    return replace(consumer, value=value, target=Access(consumer.result, tuple(subscripts)))


def _is_worth_inlining(
    producer: Compute, loops: tuple[Index, ...], uses: list[Access], is_only_use: bool, computed: Collection[Operand]
) -> bool:
    parts = evaluated(producer.value)
    reads = [part for part in parts if isinstance(part, Access)]
    for read in reads:
        is_direct = all(isinstance(subscript, Index) for use in uses for subscript in use.subscripts)
        if read.operand.structure is not None and not is_direct:
            return False
    in_subscripts = {part for read in reads for subscript in read.subscripts for part in subexpressions(subscript)}
    work = [part for part in parts if isinstance(part, Apply) and part not in in_subscripts]
    if not work or not producer.indices:
        return True  # a copy, gather or cast; or one number, which is hoisted out of the loops
    is_cheap = are_cheap(work)
    # A result that is larger than all of its operands costs more to store than to compute again.
    expands = not any(set(producer.indices) <= _spanned(read) for read in reads)
    is_per_entry = producer.source is not None and set(deciding_indices(producer.source)) == set(producer.indices)
    if producer.source is None and any(accesses(*read.subscripts) for read in reads):  # a few values for each id
        is_per_entry = math.prod(index.extent.example for index in producer.indices[1:]) <= heuristics.MOST_HEADS
    is_looked_up = any(not isinstance(subscript, Index) for use in uses for subscript in use.subscripts)
    # Inlining into a lookup spares a pass over a table. A temporary gets that pass anyway, as its producer's epilogue.
    is_whole = any(read.operand in computed and set(producer.indices) <= _spanned(read) for read in reads)
    if is_whole and any(accesses(*use.subscripts) for use in uses):
        return False
    if is_looked_up or any(not set(loops) <= set(free_indices(use)) for use in uses):  # each element is read often
        return is_cheap and (expands or (is_only_use and (is_looked_up or producer.source is not None)))
    # Cheap work on one array is done again for no more traffic than reading its stored result would take.
    is_unary = is_cheap and len(reads) == 1
    return (is_only_use and len(uses) == 1) or is_unary or (expands and (is_cheap or not is_per_entry))


def are_cheap(work: Sequence[Apply]) -> bool:
    """Whether these operations take about as long as loading their result would."""
    return len(work) <= heuristics.MOST_REPEATED_OPERATIONS and all(part.function.name in _CHEAP for part in work)


def _spanned(read: Access) -> set[Expression]:
    """The indices along which an operand is about as long as the result. Pieces that are joined count as the whole."""
    windows = (part for part in read.subscripts if isinstance(part, Apply) and part.function is WINDOW)
    return {*read.subscripts, *free_indices(*windows)}


def _skip_copy(producer: Compute, consumer: Node) -> Node | None:
    """Whatever reads an exact copy can read the original."""
    copied, result = producer.value, producer.result
    if not isinstance(copied, Access) or copied.subscripts != producer.target.subscripts:
        return None
    original = copied.operand
    if (original.format, original.strides, original.has_values, original.by_value) != (
        result.format,
        "packed",
        True,
        False,
    ):
        return None

    if isinstance(consumer, Compute):
        if original.name != result.name or (consumer.source and consumer.source.operand is result):
            return None
        return replace(consumer, value=_with_value(producer, consumer.value))
    return consumer.reading(original, result) if consumer.skips_copies else None


def _as_epilogue(producer: Compute, consumer: Compute) -> Compute | None:
    uses = [access for access in accesses(consumer.value) if access.operand is producer.result]
    if len(uses) != 1 or not _can_move(consumer) or outer_reductions(consumer.value) or uses[0] == consumer.source:
        return None
    subscripts = uses[0].subscripts
    if len(subscripts) != len(consumer.indices) or set(subscripts) != set(consumer.indices):
        return None
    if producer.source is None and consumer.source is not None and sparse_accesses(producer.value):
        return None  # a dense product is sampled instead, but a sparse one has its own order
    if any(uses[0] in subexpressions(s) for access in accesses(consumer.value) for s in access.subscripts):
        return None
    value = _with_value(producer, consumer.value)
    (reduction,) = outer_reductions(value)
    indices, formula = (
        (*consumer.indices, *reduction.indices),
        both(consumer.source or ALWAYS, presence(reduction.body)),
    )
    scratch = Graph()
    value, orders = arrange(scratch, Problem(indices, consumer.indices, value, formula, consumer.source))
    is_small = is_manageable(value)
    return replace(consumer, value=value, indices=indices, orders=orders) if is_small and not scratch.nodes else None
