"""The batching rule of a loop whose items all take the same steps."""

from __future__ import annotations

from dataclasses import replace

from sparsa.compiler.graph.batch_rules import Batch, Batched, NoBatchingRule
from sparsa.compiler.graph.extraction import depending_on
from sparsa.compiler.graph.nodes import Link, Scan
from sparsa.compiler.graph.views import densified, set_outputs
from sparsa.compiler.notation.expressions import array_operand
from sparsa.transforms.scan_node import carried, sliced


def batch_loop(batch: Batch, loop: Scan) -> list[Batched | None]:
    """The items are the last axis of whatever the loop carries, slices and stacks, so its SpMVs become SpMMs."""
    graph, links, count = batch.graph, loop.carries + loop.slices, len(loop.carries)
    varying = {*batch.mapped, *(link.inner for link in links if link.outer in batch.mapped)}
    while True:  # a carry may come to vary through another
        varying = depending_on(loop.body.nodes, varying)
        if not (more := {link.inner for link, end in zip(loop.carries, loop.body.outputs) if end in varying} - varying):
            break
        varying |= more
    flags = [link.inner in varying for link in loop.carries] + [end in varying for end in loop.body.outputs[count:]]
    is_uneven = any(link.inner.is_sparse or (link.stops and link.inner in varying) for link in links)
    if is_uneven or any(result.is_sparse or result in graph.measured for result in loop.results):
        raise NoBatchingRule

    relinked = {
        link: (carried if link in loop.carries else sliced)(graph, batch.whole(link.outer))
        for link in links
        if link.inner in varying
    }
    inner = Batch(graph.nested(), batch.item, dict(batch.mapped))
    for old, new in relinked.items():
        inner.add_zeros(old.inner)
        inner.mapped[old.inner] = Batched(new.inner, len(old.inner.shape))
    inner.add(loop.body.nodes)
    ends = (inner.whole(end) if varies else end for end, varies in zip(loop.body.outputs, flags))
    set_outputs(inner.graph, [densified(inner.graph, end) for end in ends])

    found: list[Batched | None] = []
    for result, varies in zip(loop.results, flags):
        whole = array_operand(graph.fresh_name(), result.dtype, (*result.shape, batch.item.extent))
        found.append(Batched(whole, len(result.shape)) if varies else None)
        if varies:
            batch.add_zeros(result)

    def renewed(own: tuple[Link, ...]) -> tuple[Link, ...]:
        return tuple(relinked.get(link, link) for link in own)

    outputs = tuple(own.operand if own else result for own, result in zip(found, loop.results))
    graph.nodes.append(
        replace(loop, body=inner.graph, carries=renewed(loop.carries), slices=renewed(loop.slices), outputs=outputs)
    )
    return found
