"""A loop as a node of a graph: how it runs, and its backward pass.

The backward pass is two more loops, over extensions of the body's graph, so it can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sparsa.driver.compile import compile_graph
from sparsa.driver.executable import Executable
from sparsa.frontend.dispatch import add_value
from sparsa.frontend.entries import slots_of, with_slots
from sparsa.frontend.gradients import in_form_of
from sparsa.frontend.traced import TracedTensor
from sparsa.frontend.tracing import Trace
from sparsa.graph.autodiff import backpropagate
from sparsa.graph.define import define
from sparsa.graph.nodes import Graph, Host
from sparsa.graph.views import densified, everywhere, set_outputs
from sparsa.notation.expressions import Access, Extent, Operand, apply, array_operand
from sparsa.notation.promotion import is_inexact
from sparsa.notation.sizes import Size, constant_size
from sparsa.runtime.settings import require_memory
from sparsa.storage.pattern import Pattern

Role = Literal["carry", "slice", "constant", "number"]


class Link(NamedTuple):
    """An argument of the body, and the value outside that it starts as, is a slice of, or is."""

    role: Role
    outer: Operand
    inner: Operand | None  # a number has one for each type that it is used as, and no gradient


@dataclass(frozen=True)
class Loop:
    """`links` are in the order of the body's arguments. Its outputs are the next carries, then what is stacked."""

    body: Graph
    links: Sequence[Link]
    steps: Size
    reverse: bool

    @property
    def carries(self) -> list[Link]:
        return [link for link in self.links if link.role == "carry"]

    def add_to(self, graph: Graph) -> list[Operand]:
        """The last carries, then the stacked outputs."""
        outside: dict[Size, Size] = {}
        for link in self.links:
            if link.inner is not None:
                outside.update(zip((size.root for size in link.inner.shape[::-1]), link.outer.shape[::-1]))
        results = [array_operand(graph.fresh_name(), link.outer.dtype, link.outer.shape) for link in self.carries]
        for output in self.body.outputs[len(results) :]:
            shape = [outside.get(size.root) or self._unrelated_size(graph, size) for size in output.shape]
            results.append(array_operand(graph.fresh_name(), output.dtype, (self.steps, *shape)))
        # With no steps, the shapes of the empty outputs have to come from outside.
        extents = [define(graph, (), Extent(size)) for size in self._sizes_to_pass(graph, results)]
        compiled = self.body.fork()
        runner = _Runner(compile_graph(compiled), [link.role for link in self.links], self.reverse, results)

        def backward(
            graph: Graph, cotangents: Sequence[Operand | None], wanted: Sequence[bool]
        ) -> list[Operand | None]:
            return [*self._backward(graph, results, cotangents, wanted), *[None] * len(extents)]

        operands = (*(link.outer for link in self.links), *extents)
        graph.nodes.append(Host("scan", tuple(results), operands, runner, backward, compiled))
        return results

    def _unrelated_size(self, graph: Graph, size: Size) -> Size:
        """A size that the body works out, which it cannot do if it never runs. The program is then specialised."""
        if size.constant is not None:
            return constant_size(size.constant)
        if not graph.is_at_most(self.steps, 0):
            return Size(size.example)
        for other in (
            *(s for _, operand in graph.inputs for s in operand.shape),
            *(s for _, s in graph.size_arguments),
        ):
            other.pin()
        return constant_size(size.example)

    def _sizes_to_pass(self, graph: Graph, results: Sequence[Operand]) -> list[Size]:
        stacks = results[len(self.carries) :]
        is_empty = bool(stacks) and graph.is_at_most(self.steps, 0)
        return [self.steps, *(size for stack in stacks for size in stack.shape[1:] if is_empty)]

    def _backward(
        self, graph: Graph, results: Sequence[Operand], cotangents: Sequence[Operand | None], wanted: Sequence[bool]
    ) -> list[Operand | None]:
        """Runs the loop again to record each step's carry, then goes back through the steps."""
        count, recording, body = len(self.carries), self.body.fork(), self.body.fork()
        set_outputs(recording, [*self.body.outputs[:count], *(link.inner for link in self.carries if link.inner)])
        history = iter(replace(self, body=recording).add_to(graph)[count:])
        links = [Link("slice", next(history), link.inner) if link.role == "carry" else link for link in self.links]
        outer, inner = Trace(graph), Trace(body)

        def add_argument(role: Role, value: Operand, like: Operand) -> Operand:
            argument = inner.add_input(array_operand(body.fresh_name(), like.dtype, like.shape))
            links.append(Link(role, densified(graph, value), argument))
            return argument

        seeds = {
            end: add_argument("carry" if number < count else "slice", in_form_of(outer, given, result), end)
            for number, (end, result, given) in enumerate(zip(self.body.outputs, results, cotangents))
            if (is_inexact(end.dtype) if number < count else given)
        }
        # The new carries are the old ones' cotangents and then the constants' running sums.
        chosen = [
            (number, link.role, link.inner)
            for role in ("carry", "constant", "slice")
            for number, link in enumerate(self.links)
            if link.role == role
            and link.inner
            and (is_inexact(link.inner.dtype) if role == "carry" else wanted[number])
        ]
        found = backpropagate(body, 0, seeds, [argument for *_, argument in chosen])
        outputs = []
        for (number, role, argument), cotangent in zip(chosen, found):
            part = _as_array(inner, in_form_of(inner, cotangent, argument))
            if role == "constant":
                zero, indices = _as_array(outer, in_form_of(outer, None, self.links[number].outer)), everywhere(part)
                before = Access(add_argument("carry", zero, part), indices)
                part = define(body, indices, apply("add", before, Access(part, indices)))
            outputs.append(part)
        set_outputs(body, outputs)

        parts: list[Operand | None] = [None] * len(self.links)
        for (number, *_), part in zip(chosen, Loop(body, links, self.steps, not self.reverse).add_to(graph)):
            primal = TracedTensor(outer, self.links[number].outer)
            parts[number] = with_slots(primal, TracedTensor(outer, part)).operand if primal.is_sparse else part
        return parts


def _as_array(trace: Trace, operand: Operand) -> Operand:
    return densified(trace.graph, slots_of(TracedTensor(trace, operand)).operand if operand.is_sparse else operand)


class _Runner:
    """Takes the links' values, the number of steps, and if that is zero, the sizes of what would be stacked."""

    def __init__(self, body: Executable, roles: Sequence[Role], reverse: bool, results: Sequence[Operand]) -> None:
        self._body, self._roles, self._reverse = body, roles, reverse
        self._stacks = results[roles.count("carry") :]

    def __call__(self, *values: Any) -> list[Any] | None:
        count, *sizes = map(int, values[len(self._roles) :])
        flat: list[Any] = []
        patterns: list[Pattern] = []
        carried, sliced = [], []
        for role, value in zip(self._roles, values):
            if role == "carry":
                carried.append(len(flat))
            elif role == "slice":
                sliced.append((len(flat), value))
            add_value(value.item() if role == "number" else value, flat, patterns)
        if not count:
            remaining = iter(sizes)
            empty = (np.empty((0, *(next(remaining) for _ in stack.shape[1:])), stack.dtype) for stack in self._stacks)
            return [*(flat[place].copy() for place in carried), *empty]
        stacks: list[Any] = []
        for step in range(count)[:: -1 if self._reverse else 1]:
            for place, array in sliced:
                flat[place] = array[step, ...]
            made: Any = self._body.run(flat, patterns)
            if made is None:
                return None
            for place, value in zip(carried, made):
                flat[place] = value
            if self._stacks and not stacks:
                require_memory("the outputs of a scan", count * sum(y.nbytes for y in made[len(carried) :]))
                stacks = [np.empty((count, *y.shape), y.dtype) for y in made[len(carried) :]]
            for stack, y in zip(stacks, made[len(carried) :]):
                stack[step] = y
        return [*(flat[place] for place in carried), *stacks]
