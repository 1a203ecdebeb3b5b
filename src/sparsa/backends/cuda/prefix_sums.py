"""Running sums along a vector, in two kernels. Their order of addition depends only on the vector's length."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sparsa import heuristics
from sparsa.backends.cuda.launch_frame import ELEMENT_THREADS, DeviceFrame
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.graph.views import densified
from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.device import WARP
from sparsa.compiler.loop.loop_expressions import (
    ZERO,
    Constant,
    Expression,
    ceiling_divide,
    equal,
    maximum,
    minimum,
    select,
)
from sparsa.compiler.notation.expressions import Apply, Operand, Previous

_WARPS = ELEMENT_THREADS // WARP  # in a block


@dataclass(frozen=True, eq=False)
class PrefixSums(Node):
    """Both are packed vectors of one dtype."""

    result: Operand
    terms: Operand

    def describe(self) -> str:
        return f"{self.result.name} = running sums of {self.terms.name}"


def as_prefix_sums(graph: Graph, node: Compute) -> Node:
    """A running sum has no other loop for threads to share, if it is along a vector."""
    match node.value:
        case Apply(_, function, (Previous(), term)) if function.name == "add" and len(node.indices) == 1:
            return PrefixSums(node.result, densified(graph, define(graph, node.indices, term), node.result.dtype))
    return node


def lower_prefix_sums(frame: DeviceFrame, node: PrefixSums) -> None:
    terms = frame.buffers[node.terms].data
    prefix_sums(frame, frame.allocate_array(node.result), frame.value_count(node.result), lambda place: terms[place])


def prefix_sums(
    frame: DeviceFrame, sums: Expression, count: Expression, term_at: Callable[[Expression], Expression]
) -> None:
    """Each sum includes its own term. A warp takes a chunk: it sums that, and later starts from the earlier totals."""
    builder, zero = frame.builder, Constant(sums.type.element, 0)
    length = builder.let(maximum(ceiling_divide(count, heuristics.GPU_GROUPS_AT_ONCE), heuristics.GPU_CHUNK), "length")
    chunks = builder.let(ceiling_divide(count, length), "chunks")
    totals = frame.allocate(zero.type, [chunks], "totals")

    @contextmanager
    def each_chunk(name: str) -> Iterator[tuple[Expression, Expression, Expression]]:
        with frame.launch(name, ceiling_divide(chunks, _WARPS), ELEMENT_THREADS):
            lane = builder.let(device.THREAD & WARP - 1, "lane")
            with builder.loop(device.BLOCK * _WARPS + device.THREAD // WARP, chunks, device.BLOCKS * _WARPS) as chunk:
                yield chunk, lane, builder.let(minimum(chunk * length + length, count), "stop")

    def total(
        start: Expression, stop: Expression, lane: Expression, at: Callable[[Expression], Expression]
    ) -> Expression:
        part = builder.variable(zero, "part")
        with builder.loop(start + lane, stop, WARP, "place") as place:
            builder.assign(part, part + at(place))
        return _across_warp(builder, part, lane)[1]

    with each_chunk("chunk_totals") as (chunk, lane, stop):
        whole = total(chunk * length, stop, lane, term_at)
        with builder.when(equal(lane, 0)):
            builder.store(totals, chunk, whole)
    with each_chunk("prefix_sums") as (chunk, lane, stop):
        before = builder.variable(total(ZERO, chunk, lane, lambda earlier: totals[earlier]), "before")
        with builder.loop(chunk * length, stop, WARP, "first") as first:
            place, term = builder.let(first + lane, "place"), builder.variable(zero, "term")
            with builder.when(place < stop):
                builder.assign(term, term_at(place))
            own, whole = _across_warp(builder, term, lane)
            with builder.when(place < stop):
                builder.store(sums, place, before + own)
            builder.assign(before, before + whole)
    frame.release(totals)


def _across_warp(builder: Builder, term: Expression, lane: Expression) -> tuple[Expression, Expression]:
    """The sum of the terms up to this thread's, and of them all."""
    own = whole = builder.let(term, "term")
    for distance in (1 << step for step in range(WARP.bit_length() - 1)):
        other = builder.let(device.exchange(whole, distance, WARP), "other")
        own = builder.let(select(equal(lane & distance, 0), own, own + other), "own")
        whole = builder.let(whole + other, "whole")
    return own, whole
