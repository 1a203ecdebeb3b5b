"""A loop as a node of a graph, and its backward pass.

The backward pass is another loop, over an extension of the body's graph, so it can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from sparsa.compiler.formats.format import parts_of, plain_format
from sparsa.compiler.formats.levels import Dense
from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Backward, Graph, Link, Scan
from sparsa.compiler.graph.views import copy, densified, on_pattern, reshaped, set_outputs
from sparsa.compiler.notation.expressions import Access, Operand, Structure, apply, array_operand, everywhere
from sparsa.compiler.notation.presence import masked
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.notation.sizes import Size
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import stored_values_of
from sparsa.tracing.tracer import TensorTracer

_UNCOUNTED = 1_000_033  # stands for a number of steps that only the loop finds


class CountedScan(Scan):
    """A loop whose gradient goes back through the steps that it took."""

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        graph, wanted = backward.graph, [*map(backward.wants, self.operands)]
        for operand, part in zip(self.operands, _backward(self, graph, cotangents, wanted)):
            if part is not None:
                backward.add(operand, on_pattern_of(graph, part, operand))


def open_steps() -> Size:
    """The `steps` of a loop that a carry stops."""
    return Size(_UNCOUNTED)


def fresh_like(graph: Graph, value: Operand) -> Operand:
    """An operand of the same type and format. If it is sparse, it may have any pattern."""
    if value.structure is None:
        return array_operand(graph.fresh_name(), value.dtype, value.shape)
    return Operand(graph.fresh_name(), value.dtype, value.shape, value.format, Structure(value.structure.density))


def carried(graph: Graph, value: Operand) -> Link:
    """A sparse value must be as `Link` says."""
    value = value if value.is_sparse else densified(graph, value)
    return Link(value, fresh_like(graph, value))


def sliced(graph: Graph, value: Operand) -> Link:
    """A sparse value must be as `Link` says, and its first level dense and for its first dimension."""
    if not value.is_sparse:
        return Link(densified(graph, value), array_operand(graph.fresh_name(), value.dtype, value.shape[1:]))
    format = plain_format([dimension - 1 for dimension in value.order[1:]], parts_of(value.format)[0].levels[1:])
    return Link(value, replace(fresh_like(graph, value), shape=value.shape[1:], format=format))


def add_loop(
    graph: Graph,
    body: Graph,
    carries: Sequence[Link],
    slices: Sequence[Link],
    steps: Size,
    reverse: bool,
    node: Callable[..., Scan] = CountedScan,
) -> tuple[Operand, ...]:
    """Gives the last carries, then the stacked outputs."""
    last = [fresh_like(graph, link.outer) for link in carries]
    stacks = [_stack_of(graph, output, steps) for output in body.outputs[len(carries) :]]
    own = {link.inner for link in (*carries, *slices)}.union(*(inner.results for inner in body.all_nodes()))
    if any(link.stops for link in carries) or not own.isdisjoint(graph.measured):
        graph.measured += stacks  # their sizes may be ones that only the loop finds
    graph.nodes.append(node(body, tuple(carries), tuple(slices), (*last, *stacks), steps, reverse))
    return (*last, *stacks)


def _stack_of(graph: Graph, output: Operand, steps: Size) -> Operand:
    order, levels = [0, *(dimension + 1 for dimension in output.order)], parts_of(output.format)[0].levels
    return replace(
        fresh_like(graph, output), shape=(steps, *output.shape), format=plain_format(order, [Dense(), *levels])
    )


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
    graph.measured += (stack for stack, link in zip(history, loop.carries) if link.stops)  # it counts the steps
    graph.nodes[place] = replace(current, body=body, outputs=(*current.results, *history))
    return [Link(stack, link.inner) for stack, link in zip(history, loop.carries)]


def _backward(
    loop: Scan, graph: Graph, cotangents: Sequence[Operand | None], wanted: Sequence[bool]
) -> list[Operand | None]:
    """Goes back through the steps. It carries the carries' cotangents, and a running sum for each borrowed operand."""
    count, links, body = len(loop.carries), loop.carries + loop.slices, graph.nested(loop.body)
    carries: list[Link] = []
    slices = [*_record_carries(graph, loop), *loop.slices]
    seeds = {}
    for number, (end, result, given) in enumerate(zip(body.outputs, loop.results, cotangents)):
        if number < count and is_inexact(end.dtype):
            carries.append(link := carried(graph, on_pattern_of(graph, given, result)))
        elif given:
            slices.append(link := sliced(graph, on_pattern_of(graph, given, result)))
        else:
            continue
        seeds[end] = on_pattern_of(body, link.inner, end)

    inputs = [*(link.inner for link in links), *loop.borrowed]
    chosen = [number for number in range(count) if is_inexact(inputs[number].dtype)]
    chosen += [number for number in (*range(len(links), len(inputs)), *range(count, len(links))) if wanted[number]]
    found = dict(zip(chosen, backpropagate(body, 0, seeds, [inputs[number] for number in chosen])))
    chosen = [number for number in chosen if number < count or found[number]]
    outputs = []
    for number in chosen:
        part = on_pattern_of(body, found[number], inputs[number])
        if number >= len(links):
            zero = as_array(graph, on_pattern_of(graph, None, inputs[number]))
            part = reshaped(body, part, zero.shape) if part.is_sparse else part
            indices = everywhere(part)
            carries.append(Link(zero, array_operand(graph.fresh_name(), part.dtype, part.shape)))
            part = define(body, indices, apply("add", Access(carries[-1].inner, indices), Access(part, indices)))
        outputs.append(part)
    set_outputs(body, outputs)

    parts: list[Operand | None] = [None] * len(inputs)
    for number, part in zip(chosen, add_loop(graph, body, carries, slices, loop.steps, not loop.reverse)):
        primal = loop.operands[number]
        parts[number] = on_pattern(graph, part, primal) if primal.is_sparse and not part.is_sparse else part
    return parts


def on_pattern_of(graph: Graph, cotangent: Operand | None, primal: Operand) -> Operand:
    """A cotangent, or zeros, as a packed array, or with the very structure and format of a sparse primal."""
    if cotangent is None or not primal.is_sparse:
        cotangent = cotangent or in_form_of(Trace(graph), None, primal)
        return cotangent if primal.is_sparse else densified(graph, cotangent)
    if (cotangent.structure, cotangent.format, cotangent.has_values) == (primal.structure, primal.format, True):
        return cotangent
    indices = everywhere(primal)
    return define(graph, indices, masked(Access(primal, indices), Access(cotangent, indices)))


def as_array(graph: Graph, operand: Operand) -> Operand:
    """A sparse operand's stored values, and any other as it is."""
    return stored_values_of(TensorTracer(Trace(graph), operand)).operand if operand.is_sparse else operand
