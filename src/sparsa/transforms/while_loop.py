"""Loops that run until a condition holds. They keep no history, so each brings its own derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sparsa.compiler.graph.nodes import Scan
from sparsa.compiler.graph.views import densified, set_outputs
from sparsa.compiler.notation.expressions import array_operand
from sparsa.tracing.body_trace import BodyTrace
from sparsa.tracing.trace import CURRENT
from sparsa.tracing.tracer import TensorTracer
from sparsa.transforms.scan_node import carried

_ENDLESS = 2**62


def repeat_until(
    step: Callable[..., Sequence[Any]], is_done: Any, *carries: Any, node: Callable[..., Scan] = Scan
) -> list[Any]:
    """Traces `while not is_done: is_done, *carries = step(*carries)`, and gives the last carries.

    `node` makes the loop's node, which may be of a kind that has a gradient rule.
    """
    trace = CURRENT.get()
    assert trace is not None
    graph = trace.graph
    links = [carried(graph, trace.tensor_of(value).operand) for value in (is_done, *carries)]
    links[0] = links[0]._replace(stops=True)
    with BodyTrace(trace).active() as inner:
        returned = step(*(TensorTracer(inner, link.inner) for link in links[1:]))
        outputs = [densified(inner.graph, inner.tensor_of(value).operand) for value in returned]
    for link, output in zip(links, outputs, strict=True):
        assert link.inner.dtype == output.dtype
        for size, other in zip(output.shape, link.inner.shape, strict=True):
            size.unify(other)
    set_outputs(inner.graph, outputs)
    results = tuple(array_operand(graph.fresh_name(), link.outer.dtype, link.outer.shape) for link in links)
    steps = trace.lift(_ENDLESS).as_size("steps")
    graph.nodes.append(node(inner.graph, tuple(links), (), results, steps, False))
    return [TensorTracer(trace, result) for result in results[1:]]
