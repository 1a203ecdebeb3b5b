"""Runs a compiled graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.driver.segments import Segment
from sparsa.formats.format import AnyFormat, parts_of, with_levels
from sparsa.formats.levels import Array, LevelArrays
from sparsa.graph.nodes import Compute, Convert, Graph, Host, View
from sparsa.graph.results import shared_format
from sparsa.notation.expressions import Operand
from sparsa.notation.presence import deciding_depth
from sparsa.storage.convert import convert_cached, dense_pattern
from sparsa.storage.pattern import Part, Pattern, Stored, frozen_part


class NativeStep(NamedTuple):
    segment: Segment
    entry: Callable[..., Any]


Result = Array | Stored


class Executable:
    """Call `run`; or `entry`, if there is one, which takes the flat arguments and gives the one result.

    That is a dense array, or a tuple that ends in the values for the pattern of tensor argument `lender`.

    Both give None if the arguments are not those that the graph was traced for.
    """

    def __init__(self, graph: Graph, steps: Sequence[NativeStep | Convert | Host]) -> None:
        self._steps, self._outputs, self._argument_count = steps, graph.outputs, graph.argument_count
        self._tensors = [(place, operand) for place, operand in graph.inputs if operand.structure is not None]
        self._makers = {node.result: node for node in graph.nodes if isinstance(node, Compute | View)}
        read = {operand for step in steps if not isinstance(step, NativeStep) for operand in step.operands}
        self._plain = [
            (place, operand) for place, operand in graph.inputs if operand.structure is None and operand in read
        ]
        first, self._conditions = steps[0], graph.conditions
        is_single = len(steps) == len(graph.outputs) == 1
        self.lender = _lending_argument(graph.outputs[0], self._tensors) if is_single else None
        is_direct = is_single and (graph.outputs[0].structure is None or self.lender is not None)
        self.entry = first.entry if is_direct and not graph.conditions and isinstance(first, NativeStep) else None

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> list[Result] | None:
        """`patterns` are those whose handles are among the flat arguments, in order."""
        if len(patterns) != len(self._tensors) or len(flat) != self._argument_count:
            return None
        if self._conditions and not all(condition(flat) for condition in self._conditions):
            return None
        held: dict[Operand, Any] = {operand: flat[place] for place, operand in self._plain} if self._plain else {}
        for (place, operand), pattern in zip(self._tensors, patterns):
            if flat[place] is not pattern.handle or pattern.sized_format != operand.format:
                return None
            held[operand] = Stored(pattern, flat[place + 1])
        for step in self._steps:
            if isinstance(step, Convert):
                held[step.result] = _convert(step, held[step.source])
                continue
            if isinstance(step, Host):
                if (made := step.run(*(held[operand] for operand in step.operands))) is None:
                    return None
                held.update(zip(step.results, made))
                continue
            interface, arguments = step.segment.interface, list(flat)
            for _, operand in interface.received:
                value = held[operand]
                arguments += (value,) if operand.structure is None else (value.pattern.handle, value.values)
            returned = step.entry(*arguments)
            if returned is None:
                return None
            pieces = iter(returned if isinstance(returned, tuple) else (returned,))
            for operand in interface.outputs:
                held[operand] = next(pieces) if operand.structure is None else self._rebuild(operand, pieces, held)
        return [held[operand] for operand in self._outputs]

    def _rebuild(self, operand: Operand, pieces: Iterator[Any], held: dict[Operand, Any]) -> Stored:
        shape, values = tuple([next(pieces) for _ in operand.shape]), next(pieces)
        if isinstance(maker := self._makers[operand], Compute) and maker.assembles:
            return Stored(_built_pattern(operand, shape, pieces), values)
        return Stored(self._shared_pattern(operand, shape, held), values)

    def _shared_pattern(self, operand: Operand, shape: tuple[int, ...], held: dict[Operand, Any]) -> Pattern:
        """Follows the chain of sharing back to an operand whose pattern is at hand."""
        node = self._makers[operand]
        own: tuple[Hashable, ...]
        indices: tuple[Hashable, ...]
        if operand.lender:
            own, (source, indices) = tuple(range(len(shape))), operand.lender
        else:
            assert isinstance(node, Compute) and node.source is not None
            own, indices, source = node.target.indices, node.source.indices, node.source.operand
        if source in held:
            pattern: Pattern = held[source].pattern
        else:  # only its deciding levels are wanted, so the other sizes do not matter
            pattern = self._shared_pattern(source, tuple(shape[own.index(i)] if i in own else 1 for i in indices), held)
        if indices == own and shape == pattern.shape:
            return pattern
        if set(indices) == set(own) and shape == tuple(pattern.shape[indices.index(index)] for index in own):
            return pattern.transposed([indices.index(index) for index in own])
        (format,), (part,) = parts_of(shared_format(pattern.format, indices, own)), pattern.parts
        levels = list(part.levels[: deciding_depth(format)])
        for coordinate in format.coordinates[len(levels) :]:
            levels.append(LevelArrays(levels[-1].size * coordinate.extent(shape)))
        orders = {own.index(indices[dimension]): order for dimension, order in part.orders.items()}
        return Pattern(format, shape, (Part(tuple(levels), orders),), pattern.identity)


def _lending_argument(result: Operand, tensors: Sequence[tuple[int, Operand]]) -> int | None:
    same = tuple(range(len(result.shape)))
    return next((number for number, (_, tensor) in enumerate(tensors) if result.lender == (tensor, same)), None)


def _built_pattern(operand: Operand, shape: tuple[int, ...], pieces: Iterator[Any]) -> Pattern:
    (format,) = parts_of(_unsized(operand.format))
    levels, size = [], 1
    for coordinate, level in zip(format.coordinates, format.levels):
        if level.stores_coordinates:
            offsets, coordinates = next(pieces), next(pieces)
            levels.append(LevelArrays(size := len(coordinates), offsets=offsets, coordinates=coordinates))
        else:
            levels.append(LevelArrays(size := size * coordinate.extent(shape)))
    return Pattern(format, shape, (frozen_part(levels),))


@functools.lru_cache(maxsize=1024)
def _unsized(format: AnyFormat) -> AnyFormat:
    return with_levels(format, lambda _, level: type(level)())


def _convert(node: Convert, source: Result) -> Stored:
    if isinstance(source, np.ndarray):
        source = Stored(dense_pattern(source.shape), source.reshape(-1))
    pattern, values = convert_cached(source.pattern, source.values, node.format, node.result.dtype)
    if values is None and node.result.has_values:
        values = np.ones(pattern.slots, node.result.dtype)
    return Stored(pattern, values)
