"""Runs a compiled graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from sparsa.backends.cpu.prelude_cache import CachedPrelude
from sparsa.compiler.boundary import Boundary
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.callbacks import Adopt
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.prelude import Prelude
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.pattern_recovery import Held, built_pattern, recover_pattern
from sparsa.errors import CompilerError, SparsaError
from sparsa.storage import handle
from sparsa.storage.pattern import Pattern, Stored

Result = Array | Stored


class Executable:
    """Call `run`; or `entry`, if there is one, which takes the flat arguments and gives the one result.

    That is a dense array, or a tuple that ends in the values for the pattern of tensor argument `pattern_owner`.

    Both give None if the arguments are not those that the graph was traced for.
    """

    def __init__(
        self, graph: Graph, boundary: Boundary, entry: Callable[..., Any], load: Callable[[Graph], Executable]
    ) -> None:
        places = {operand: place for place, operand in graph.inputs}
        self._preludes = {
            node: CachedPrelude(node, [places[operand] for operand in node.inputs], load(node.body).run)
            for node in boundary.lookups
            if isinstance(node, Prelude)
        }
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
                if self._preludes and not self._accepts(flat):
                    return None
                try:
                    flat = self._with_lookups(flat, held)
                except SparsaError:  # it counts only if this is the program for these arguments
                    if not self._accepts(flat):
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
                results.append(Stored(recover_pattern(output, next(pieces), held, self._origins), next(pieces)))
        return results

    def _accepts(self, flat: Sequence[Any]) -> bool:
        return self._entry(*flat, *[None] * (self._entry_count - len(flat))) is not None

    def _holds(self, flat: Sequence[Any]) -> bool:
        """The part of the guard that the entry cannot check, or that look-ups rely on before it does."""
        for place, signature in self._signatures:
            if flat[place].item(handle.SIGNATURE) != signature:
                return False
        return not self._conditions or all(condition(flat) for condition in self._conditions)

    def _with_lookups(self, flat: Sequence[Any], held: Held) -> list[Any]:
        arguments = list(flat)
        made: Sequence[Any] | None
        for lookup in self._lookups:
            if not isinstance(lookup, Prelude):
                made = lookup.run(Stored(recover_pattern(lookup.inputs[0], None, held, self._origins), None))
            elif (made := self._preludes[lookup].results(flat, held)) is None:
                raise CompilerError("a prelude refused the arguments that its program accepted")
            _lend(lookup.results, made, arguments, held)
        if self._callbacks:
            arguments.append(functools.partial(self._call_back, held))
        return arguments

    def _call_back(self, held: Held, given: tuple[Any, ...]) -> tuple[Any, ...]:
        pieces = iter(given)
        host = self._callbacks[number := next(pieces)]
        if isinstance(host, Adopt):
            held[number] = held[host.inputs[0]] = built_pattern(host.inputs[0], pieces)
            return ()
        values = [
            next(pieces)
            if operand.structure is None
            else Stored(recover_pattern(operand, next(pieces), held, self._origins), None)
            for operand in host.inputs
        ]
        arguments: list[Any] = []
        _lend(host.results, made := host.run(*values), arguments, held)
        held[number] = made
        return tuple(arguments)


def _lend(operands: Sequence[Operand], values: Sequence[Any], arguments: list[Any], held: Held) -> None:
    for operand, value in zip(operands, values):
        held[operand,] = value
        if operand.structure is None:
            arguments.append(value)
        else:
            held[operand] = value.pattern
            arguments += value.pattern.handle, value.values


def _owning_argument(result: Operand, tensors: Sequence[tuple[int, Operand]]) -> int | None:
    same = tuple(range(len(result.shape)))
    return next((number for number, (_, tensor) in enumerate(tensors) if result.pattern_owner == (tensor, same)), None)
