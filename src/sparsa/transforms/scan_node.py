"""A loop as a node of a graph, and its backward pass.

The backward pass is another loop, over an extension of the body's graph, so it can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Backward, Graph, Link, Scan
from sparsa.compiler.graph.views import copy, densified, set_outputs
from sparsa.compiler.notation.expressions import Access, Operand, apply, array_operand, everywhere
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.notation.sizes import Size
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import stored_values_of, with_stored_values
from sparsa.tracing.tracer import TensorTracer


class CountedScan(Scan):
    """A loop of so many steps, whose gradient goes back through them."""

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        graph, wanted = backward.graph, [*map(backward.wants, self.operands)]
        plain = [given and densified(graph, given) for given in cotangents]
        for operand, part in zip(self.operands, _backward(self, graph, plain, wanted)):
            if part is not None:
                backward.add(operand, part)


def carried(graph: Graph, value: Operand) -> Link:
    return Link(densified(graph, value), array_operand(graph.fresh_name(), value.dtype, value.shape))


def sliced(graph: Graph, value: Operand) -> Link:
    return Link(densified(graph, value), array_operand(graph.fresh_name(), value.dtype, value.shape[1:]))


def add_loop(
    graph: Graph, body: Graph, carries: Sequence[Link], slices: Sequence[Link], steps: Size, reverse: bool
) -> tuple[Operand, ...]:
    """Gives the last carries, then the stacked outputs."""
    last = [array_operand(graph.fresh_name(), link.outer.dtype, link.outer.shape) for link in carries]
    stacks = [_stack_of(graph, output, steps) for output in body.outputs[len(carries) :]]
    if any(result in graph.measured for node in body.all_nodes() for result in node.results):
        graph.measured += stacks  # their sizes may be ones that only the loop finds
    graph.nodes.append(CountedScan(body, tuple(carries), tuple(slices), (*last, *stacks), steps, reverse))
    return (*last, *stacks)


def _stack_of(graph: Graph, output: Operand, steps: Size) -> Operand:
    return array_operand(graph.fresh_name(), output.dtype, (steps, *output.shape))


def _record_carries(graph: Graph, loop: Scan) -> list[Link]:
    """Makes the loop stack the carries that each step starts with, for a later one to slice."""
    place = next(
        n for n, node in enumerate(graph.nodes) if isinstance(node, Scan) and node.results[:1] == loop.results[:1]
    )
    current = graph.nodes[place]
    assert isinstance(current, Scan)
    body = graph.nested(current.body)
    body.outputs += [copy(body, link.inner) for link in loop.carries]
    history = [_stack_of(graph, link.outer, loop.steps) for link in loop.carries]
    graph.nodes[place] = replace(current, body=body, outputs=(*current.results, *history))
    return [Link(stack, link.inner) for stack, link in zip(history, loop.carries)]


def _backward(
    loop: Scan, graph: Graph, cotangents: Sequence[Operand | None], wanted: Sequence[bool]
) -> list[Operand | None]:
    """Goes back through the steps. It carries the carries' cotangents, and a running sum for each borrowed operand."""
    count, links, body = len(loop.carries), loop.carries + loop.slices, graph.nested(loop.body)
    outer, inner = Trace(graph), Trace(body)
    carries: list[Link] = []
    slices = [*_record_carries(graph, loop), *loop.slices]
    seeds = {}
    for number, (end, result, given) in enumerate(zip(body.outputs, loop.results, cotangents)):
        if number < count and is_inexact(end.dtype):
            carries.append(carried(graph, in_form_of(outer, given, result)))
            seeds[end] = carries[-1].inner
        elif given:
            slices.append(sliced(graph, in_form_of(outer, given, result)))
            seeds[end] = slices[-1].inner

    inputs = [*(link.inner for link in links), *loop.borrowed]
    chosen = [number for number in range(count) if is_inexact(inputs[number].dtype)]
    chosen += [number for number in (*range(len(links), len(inputs)), *range(count, len(links))) if wanted[number]]
    found = dict(zip(chosen, backpropagate(body, 0, seeds, [inputs[number] for number in chosen])))
    chosen = [number for number in chosen if number < count or found[number]]
    outputs = []
    for number in chosen:
        part = _as_array(inner, in_form_of(inner, found[number], inputs[number]))
        if number >= len(links):
            zero, indices = _as_array(outer, in_form_of(outer, None, inputs[number])), everywhere(part)
            carries.append(Link(zero, array_operand(graph.fresh_name(), part.dtype, part.shape)))
            part = define(body, indices, apply("add", Access(carries[-1].inner, indices), Access(part, indices)))
        outputs.append(part)
    set_outputs(body, outputs)

    parts: list[Operand | None] = [None] * len(inputs)
    for number, part in zip(chosen, add_loop(graph, body, carries, slices, loop.steps, not loop.reverse)):
        primal = TensorTracer(outer, loop.operands[number])
        parts[number] = with_stored_values(primal, TensorTracer(outer, part)).operand if primal.is_sparse else part
    return parts


def _as_array(trace: Trace, operand: Operand) -> Operand:
    return densified(
        trace.graph, stored_values_of(TensorTracer(trace, operand)).operand if operand.is_sparse else operand
    )
