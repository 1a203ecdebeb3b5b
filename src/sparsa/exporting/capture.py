"""Traces a function on its example, and parts what it depends on into inputs, constants and fixed numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.array import interop
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.promotion import promote
from sparsa.dispatch.programs import TracedCall, flat_places, trace_call
from sparsa.errors import SparsaTypeError
from sparsa.exporting.encoding import Encoder
from sparsa.exporting.nested_values import write_tree
from sparsa.exporting.schema import cannot_store, label, number_text
from sparsa.exporting.signature import as_input
from sparsa.storage.pattern import Stored
from sparsa.tracing.captures import NumberCapture
from sparsa.tracing.terms import literal
from sparsa.tracing.trace import CURRENT
from sparsa.transforms.jit import Jitted


class Captured(NamedTuple):
    description: dict[str, Any]  # without its constants
    constants: list[Array | Stored]
    names: list[str]  # the constants', for messages and `explain`
    example: list[Any]  # the inputs


class _Watched:
    """An input, to the Python that a call would run before the program. A size that is looked at becomes fixed."""

    def __init__(self, operand: Operand) -> None:
        self._operand, self.shape = operand, self

    def __getitem__(self, axis: int) -> int:
        return self._operand.shape[axis].specialize()


class _Watcher:
    """The flat arguments, to that same Python. A file cannot hold it, so what it reads is fixed at the example."""

    def __init__(self, traced: TracedCall, graph: Graph, end: int) -> None:
        self._flat, self._end, self.read = traced.flat, end, set[int]()
        self._arrays = {place: operand for place, operand in graph.inputs if not operand.by_value}

    def __getitem__(self, place: int) -> Any:
        if place < self._end and place in self._arrays:
            return _Watched(self._arrays[place])
        self.read.add(place)
        return self._flat[place]


def _fixed_numbers(traced: TracedCall, graph: Graph, end: int) -> set[int]:
    """The places of the numbers that Python decides on or computes with. The inputs' places are those before `end`."""
    watcher: Any = _Watcher(traced, graph, end)
    for condition in graph.conditions:
        condition(watcher)
    for capture in traced.trace.captures:
        if isinstance(capture, NumberCapture):
            capture.fetch(watcher, ())
    return set(watcher.read)


def capture(f: Jitted, example: Sequence[Any]) -> Captured:
    if CURRENT.get() is not None:
        raise SparsaTypeError("export cannot be called while a function is traced")
    operator, static, leaves, names = f._as_call(example, {})
    if any(getattr(leaf, "device", "cpu") != "cpu" for leaf in leaves if isinstance(leaf, Tensor)):
        raise cannot_store("a program for a GPU", "give it arguments on the CPU")
    leaves = [
        as_input(leaf.detach() if interop.is_torch(leaf) else leaf, name, None) for leaf, name in zip(leaves, names)
    ]
    traced = trace_call(operator, static, leaves, names)
    if traced.written:
        raise cannot_store(f"a function that changes its argument {names[traced.written[0]]} in place")
    graph = traced.trace.graph.fork()
    graph.drop_dead_nodes()
    places = [*flat_places(traced.values), graph.argument_count]
    fixed, numbered = _fixed_numbers(traced, graph, end := places[len(leaves)]), dict(zip(places, range(len(places))))

    values: dict[Operand, int] = {}
    numbers: dict[Operand, Any] = {}
    constants: list[Array | Stored] = []
    for place, operand in graph.inputs:
        value, dtype = traced.values[numbered[place]], operand.dtype
        if not operand.by_value:
            values[operand] = numbered[place] if place < end else len(leaves) + len(constants)
            if place >= end:
                constants.append(Stored(value._pattern, traced.flat[place + 1]) if isinstance(value, Tensor) else value)
                for size in operand.shape:
                    size.specialize()
        elif place < end and place not in fixed:
            numbers[operand] = ["argument", dtype.name, numbered[place]]
        else:
            numbers[operand] = ["number", dtype.name, number_text(literal(value).as_type(dtype).value, dtype)]  # type: ignore[union-attr]
    for place, size in graph.size_arguments:
        if place >= end or place in fixed:
            size.specialize()

    encoder, operands = Encoder(graph, values, numbers, len(leaves) + len(constants)), {n: o for o, n in values.items()}
    inputs = []
    for number, (name, value) in enumerate(zip(names, leaves)):
        if operand := operands.get(number):  # type: ignore[assignment]
            record = {"dtype": operand.dtype.name, "shape": [*map(encoder.bind, operand.shape)], "example": value.shape}
            if operand.structure is not None:
                record |= {"format": str(public_format(operand)), "values": operand.has_values}
        else:
            dtype = value.dtype if isinstance(value, np.generic) else promote(type(value))
            record = {"dtype": dtype.name, "shape": [], "example": [int(value)] if dtype.kind in "iu" else []}
            if places[number] in fixed:
                record["fixed"] = number_text(value, dtype)
        inputs.append({"name": label(name), **record})
    sizes = [
        {"op": "argument_size", "of": numbered[place], "size": encoder.bind(size)}
        for place, size in graph.size_arguments
        if place < end and place not in fixed
    ]
    program = encoder.program(graph)
    trees = {"arguments": write_tree((tuple, None, static[1])), "results": write_tree(traced.shape)}
    description: dict[str, Any] = {"inputs": inputs, "keywords": f._names[: len(example)], **trees}
    description["program"] = program | {"steps": sizes + program["steps"]}
    constant_names = [label(operands[len(leaves) + number].name) for number in range(len(constants))]
    return Captured(description, constants, constant_names, leaves)
