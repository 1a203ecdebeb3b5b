"""The backward pass of a program, derived from the graph that was traced for its forward pass.

The user's function is not run again, so nothing that has changed since can give the two passes different meanings.
It starts from the operands alone, and is itself a program with a source, which gives higher derivatives. Where the
forward pass has values that are worth keeping, `training.py` gives first derivatives instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from sparsa.array.dynamo import shielded
from sparsa.array.operands import add_value
from sparsa.array.tensor import Tensor
from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.copying import with_own_sizes
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import Access, Operand, apply, cast
from sparsa.compiler.notation.sizes import Size
from sparsa.dispatch.programs import Program, Programs, TracedCall, flat_places, named
from sparsa.errors import CompilerError, SparsaError, SparsaTypeError
from sparsa.storage.pattern import Pattern
from sparsa.tracing import guard_evaluation
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import count_positions, stored_values_of, with_stored_values
from sparsa.tracing.tracer import TensorTracer, Tracer

Shapes = Mapping[int, tuple[int, ...]]  # of the dense operands whose values a backward pass does not get


class Backward:
    """Operands are numbered as the forward program takes them: its arguments, and then its captures."""

    _places = staticmethod(flat_places)

    def __init__(self, source: Graph | str) -> None:
        self._source, self._programs = source, Programs()
        self._unread: dict[tuple[int, ...], list[int]] = {}

    def unread(self, values: Sequence[Any], wanted: tuple[int, ...], outputs: Mapping[int, Any]) -> list[int]:
        """The dense operands whose values these gradients do not depend on. Those need not be kept."""
        if wanted not in self._unread:
            try:
                graph = shielded(self._trace)(values, {}, wanted, outputs).trace.graph
            except SparsaError:  # it matters only if there is a backward pass, which raises it again
                self._unread[wanted] = []
            else:
                graph.drop_dead_nodes()
                read, places = {*graph.reads(), *graph.measured}, self._places(values)
                unread = {p for p, o in graph.inputs if o.structure is None and not o.by_value and o not in read}
                self._unread[wanted] = [number for number, place in enumerate(places) if place in unread]
        return self._unread[wanted]

    def run(
        self, values: Sequence[Any], unread: Shapes, wanted: tuple[int, ...], cotangents: Mapping[int, Any]
    ) -> tuple[Any, list[Any], Sequence[Any]]:
        """The program, all its operands, and its outputs. `cotangents` are by the number of a forward output."""
        operands = [*values, *cotangents.values(), *(size for shape in unread.values() for size in shape)]
        trace = functools.partial(self._trace, values, unread, wanted, cotangents)
        program, gradients = self._call(operands, (wanted, tuple(cotangents)), trace)
        return program, operands, gradients

    def _call(self, operands: Sequence[Any], key: Hashable, trace: Callable[[], TracedCall]) -> tuple[Any, Any]:
        flat, patterns = list[Any](), list[Pattern]()
        for value in operands:
            add_value(value, flat, patterns)
        return self._first_to_run(key, lambda: Program(trace()), flat, patterns)

    def _first_to_run(self, key: Hashable, compile: Callable[[], Any], *arguments: Any) -> tuple[Any, Any]:
        """A known program that takes the arguments, or else a new one; and its outputs."""
        for program in self._programs.get(key, ()):
            if (gradients := program.run(*arguments)) is not None:
                return program, gradients
        if (gradients := (program := shielded(compile)()).run(*arguments)) is None:
            raise CompilerError("a backward pass refused the operands that it was compiled for")
        self._programs.add(key, program)
        return program, gradients

    def _resume(self, graph: Graph, values: Sequence[Any]) -> Trace:
        """A trace that goes on from the end of the forward graph."""
        graph.example_arguments = list(values)
        return Trace(graph)

    def _trace(
        self, values: Sequence[Any], unread: Shapes, wanted: tuple[int, ...], cotangents: Mapping[int, Any]
    ) -> TracedCall:
        if isinstance(self._source, str):
            raise SparsaTypeError(self._source)
        graph, sizes = with_own_sizes(self._source)
        # The forward call held the conditions, and brought the rows that it read up to date.
        graph.conditions, graph.nodes = [], [node for node in graph.nodes if not node.writes]
        trace = self._resume(graph, values)
        places, at_place = self._places(values), dict[int, list[Operand]]()
        for place, operand in graph.inputs:
            at_place.setdefault(place, []).append(operand)
        inputs = [at_place.get(place, []) for place in places]  # a number has one for each dtype that it is used as
        graph.example_numbers = {place: value for place, value in zip(places, values) if place in graph.example_numbers}
        pairs = [(operand, value) for own, value in zip(inputs, values) for operand in own]
        pairs += [(graph.outputs[number], value) for number, value in cotangents.items()]
        for operand, value in pairs:
            if isinstance(value, Tensor) and operand.structure:
                trace.structures.setdefault(value._pattern.identity, operand.structure)
                graph.examples.setdefault(operand.structure, value._pattern)
        shapes = [(operand, value.shape) for operand, value in pairs if hasattr(value, "shape")]
        shapes += [(inputs[number][0], shape) for number, shape in unread.items()]
        _set_examples(graph, sizes, shapes, dict(zip(places, values)))

        dropped = [inputs[number][0] for number in unread]
        graph.inputs = [(place, operand) for place, operand in graph.inputs if operand not in dropped]
        lengths = [size for shape in unread.values() for size in shape]
        static = [inputs[number] for number in wanted], [graph.outputs[number] for number in cotangents], dropped
        return TracedCall(trace, _pull_back, static, named([*cotangents.values(), *lengths], _COTANGENT_NAMES))


_COTANGENT_NAMES = [f"cotangent{number}" for number in range(8)]


def _set_examples(
    graph: Graph, sizes: Sequence[Size], shapes: Sequence[tuple[Operand, Sequence[int]]], at_place: Mapping[int, Any]
) -> None:
    """Tracing decides on example sizes, and the forward pass may have been traced for another call than this one."""
    known = {size.root: length for operand, shape in shapes for size, length in zip(operand.shape, shape)}
    known |= {size.root: int(at_place[place]) for place, size in graph.size_arguments}
    for size, operation, operands in graph.size_rules:
        if isinstance(operands, tuple):
            sides = (known.get(side.root, side.example) for side in operands)
            known.setdefault(size.root, guard_evaluation.SIZE_OPERATIONS[operation](*sides))
        elif operands in graph.examples:
            known.setdefault(size.root, count_positions(graph.examples[operands]))
    for size in sizes:
        size.example = known.get(size.root, size.example)


def _pull_back(
    trace: Trace,
    inputs: Sequence[Sequence[Operand]],
    outputs: Sequence[Operand],
    dropped: Sequence[Operand],
    *traced: Tracer,
) -> list[TensorTracer | None]:
    """Takes the outputs' cotangents, and then the sizes of the `dropped` inputs."""
    graph, seeds = trace.graph, {}
    for size, length in zip((size for operand in dropped for size in operand.shape), traced[len(outputs) :]):
        size.unify(length.as_size("a size"))
    for output, given in zip(outputs, traced):
        seed = trace.tensor_of(given)
        if output.is_sparse and seed.operand.structure is not output.structure:
            seed = with_stored_values(TensorTracer(trace, output), stored_values_of(seed))
        for size, other in zip(output.shape, seed.sizes):
            size.unify(other)
        seeds[output] = seed.operand
    operands = [operand for own in inputs for operand in own]
    found = dict(zip(operands, backpropagate(graph, 0, seeds, operands)))
    gradients: list[TensorTracer | None] = []
    for own in inputs:
        parts = [in_form_of(trace, found[operand], operand) for operand in own if found[operand]]
        if len(parts) > 1:
            widest = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
            terms = [cast(Access(part, ()), widest) for part in parts]
            parts = [define(graph, (), functools.reduce(functools.partial(apply, "add"), terms))]
        gradients.append(TensorTracer(trace, parts[0]) if parts else None)
    return gradients
