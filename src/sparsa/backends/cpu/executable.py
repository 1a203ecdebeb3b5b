"""Runs a compiled graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparsa.compiler.boundary import Boundary, Origin
from sparsa.compiler.formats.coordinates import Coordinate
from sparsa.compiler.formats.format import AnyFormat, Format, parts_of, with_levels
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.result_formats import shared_format
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.errors import SparsaError
from sparsa.storage import handle
from sparsa.storage.pattern import Part, Pattern, Stored

Result = Array | Stored
# In one call: each operand's pattern; under `(operand,)` what Python made; and by number, what a call back lends.
Held = dict[Operand | tuple[Operand] | int, Any]


class Executable:
    """Call `run`; or `entry`, if there is one, which takes the flat arguments and gives the one result.

    That is a dense array, or a tuple that ends in the values for the pattern of tensor argument `pattern_owner`.

    Both give None if the arguments are not those that the graph was traced for.
    """

    def __init__(self, graph: Graph, boundary: Boundary, entry: Callable[..., Any]) -> None:
        self._entry, self._outputs, self._conditions = entry, graph.outputs, graph.conditions
        self._argument_count, self._built = graph.argument_count, boundary.interface.patterns
        self._lookups, self._callbacks, self._origins = boundary.lookups, boundary.callbacks, boundary.origins
        self._tensors = [(place, operand) for place, operand in graph.inputs if operand.structure is not None]
        self._signatures = [(place, handle.signature(operand.format)) for place, operand in self._tensors]
        self._is_plain = not (graph.conditions or self._lookups or self._callbacks)
        self._hosted, self._entry_count = boundary.hosted, boundary.interface.argument_count
        self.gives_arrays = all(output.structure is None and output not in self._hosted for output in graph.outputs)
        is_single = self._is_plain and len(graph.outputs) == 1
        self.pattern_owner = _owning_argument(graph.outputs[0], self._tensors) if is_single else None
        self.entry = entry if is_single and (self.gives_arrays or self.pattern_owner is not None) else None

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Sequence[Result] | None:
        """`patterns` are those whose handles are among the flat arguments, in order."""
        held: Held = {}
        if not (self._is_plain and self.gives_arrays):
            if len(patterns) != len(self._tensors) or len(flat) != self._argument_count:
                return None
            for (place, operand), pattern in zip(self._tensors, patterns):
                if flat[place] is not pattern.handle:
                    return None
                held[operand] = pattern
            if not self._is_plain:
                if not self._holds(flat):
                    return None
                try:
                    flat = self._with_lookups(flat, held)
                except SparsaError:  # it counts only if this is the program for these arguments
                    if self._entry(*flat, *[None] * (self._entry_count - len(flat))) is None:
                        return None
                    raise
        returned = self._entry(*flat)
        if returned is None:
            return None
        if self.gives_arrays:
            return returned if type(returned) is tuple else (returned,)
        pieces = iter(returned if type(returned) is tuple else (returned,))
        for root in self._built:
            held[root] = built_pattern(root, pieces)
        results: list[Result] = []
        for output in self._outputs:
            if output in self._hosted:
                results.append(held[output,])
            elif output.structure is None:
                results.append(next(pieces))
            else:
                results.append(Stored(pattern_of(output, next(pieces), held, self._origins), next(pieces)))
        return results

    def _holds(self, flat: Sequence[Any]) -> bool:
        """The part of the guard that the entry cannot check, or that look-ups rely on before it does."""
        for place, signature in self._signatures:
            if flat[place].item(handle.SIGNATURE) != signature:
                return False
        return not self._conditions or all(condition(flat) for condition in self._conditions)

    def _with_lookups(self, flat: Sequence[Any], held: Held) -> list[Any]:
        arguments = list(flat)
        for lookup in self._lookups:
            made = lookup.run(Stored(pattern_of(lookup.operands[0], None, held, self._origins), None))
            _lend(lookup.results, made, arguments, held)
        if self._callbacks:
            arguments.append(functools.partial(self._call_back, held))
        return arguments

    def _call_back(self, held: Held, given: tuple[Any, ...]) -> tuple[Any, ...]:
        pieces = iter(given)
        host = self._callbacks[number := next(pieces)]
        if host.adopts:
            held[number] = held[host.operands[0]] = built_pattern(host.operands[0], pieces)
            return ()
        values = [
            next(pieces)
            if operand.structure is None
            else Stored(pattern_of(operand, next(pieces), held, self._origins), None)
            for operand in host.operands
        ]
        arguments: list[Any] = []
        _lend(host.results, made := host.run(*values), arguments, held)
        held[number] = made
        return tuple(arguments)


def pattern_of(
    operand: Operand, shape: tuple[int, ...] | None, held: Held, origins: Mapping[Operand, Origin]
) -> Pattern:
    """Follows the chain of sharing back to a pattern that is at hand. Without a shape, new sizes are constants."""
    if operand not in origins:
        pattern: Pattern = held[operand]
        return pattern
    owner, dimensions = origins[operand]
    if owner in origins:  # only its deciding levels are wanted, so the other sizes do not matter
        pattern = pattern_of(owner, shape and tuple(1 if d < 0 else shape[d] for d in dimensions), held, origins)
    else:
        pattern = held[owner]
    if (axes := _transposition(dimensions, len(operand.shape))) is not None:
        same = pattern.transposed(axes) if axes else pattern
        if shape is None or shape == same.shape:
            return same
    if shape is None:
        shape = tuple(
            pattern.shape[dimensions.index(axis)] if axis in dimensions else size.example
            for axis, size in enumerate(operand.shape)
        )
    return _with_other_blocks(pattern, dimensions, shape)


@functools.cache
def _transposition(dimensions: tuple[int, ...], rank: int) -> tuple[int, ...] | None:
    """The axes that turn an owner's pattern into its sharer's: none if equal, and None if dimensions come or go."""
    if sorted(dimensions) != list(range(rank)):
        return None
    return () if dimensions == tuple(range(rank)) else tuple(map(dimensions.index, range(rank)))


def _lend(operands: Sequence[Operand], values: Sequence[Any], arguments: list[Any], held: Held) -> None:
    for operand, value in zip(operands, values):
        held[operand,] = value
        if operand.structure is None:
            arguments.append(value)
        else:
            held[operand] = value.pattern
            arguments += value.pattern.handle, value.values


def _with_other_blocks(pattern: Pattern, dimensions: tuple[int, ...], shape: tuple[int, ...]) -> Pattern:
    """The same deciding levels, then other dense ones. The last one made is kept, along with its own conversions."""
    known: Pattern | None = pattern.derived.get(key := ("blocks", dimensions, len(shape)))
    if known is None or known.shape != shape:
        (format,), (part,) = parts_of(shared_format(pattern.format, dimensions, range(len(shape)))), pattern.parts
        levels = list(part.levels[: deciding_depth(format)])
        for coordinate in format.coordinates[len(levels) :]:
            levels.append(LevelArrays(levels[-1].size * coordinate.extent(shape)))
        orders = {dimensions[dimension]: order for dimension, order in part.orders.items()}
        known = pattern.derived[key] = Pattern(format, shape, (Part(tuple(levels), orders),), pattern.identity)
    return known


def _owning_argument(result: Operand, tensors: Sequence[tuple[int, Operand]]) -> int | None:
    same = tuple(range(len(result.shape)))
    return next((number for number, (_, tensor) in enumerate(tensors) if result.pattern_owner == (tensor, same)), None)


def built_pattern(operand: Operand, pieces: Iterator[Any]) -> Pattern:
    (format, kinds), shape = _built_levels(operand.format), next(pieces)
    levels, size = [], 1
    for coordinate, index_dtype in kinds:
        if index_dtype is None:
            levels.append(LevelArrays(size := size * coordinate.extent(shape)))
            continue
        offsets, coordinates = next(pieces), next(pieces)
        if coordinates is None:
            coordinates = np.arange(offsets[-1], dtype=index_dtype)
        if offsets is not None:
            offsets.setflags(write=False)
        coordinates.setflags(write=False)
        levels.append(LevelArrays(size := len(coordinates), 0, offsets, None, coordinates))
    return Pattern(format, shape, (Part(tuple(levels), {}),))


@functools.lru_cache(maxsize=1024)
def _built_levels(sized: AnyFormat) -> tuple[Format, list[tuple[Coordinate, np.dtype[Any] | None]]]:
    """The format as users see it, and each level's coordinate, with its dtype if the level stores it."""
    (part,), (format,) = parts_of(sized), parts_of(with_levels(sized, lambda _, level: type(level)()))
    dtypes = [level.index_dtype if level.stores_coordinates else None for level in part.levels]
    return format, list(zip(format.coordinates, dtypes))
