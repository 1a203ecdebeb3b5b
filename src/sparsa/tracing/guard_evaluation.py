"""Works out, before a program runs, a number that depends only on its numeric arguments and its shapes.

Whether `A > 2 * t` is sparse depends on such a number, so the guard of each call must know it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.notation.expressions import Access, Apply, Cast, Expression, Extent, Number
from sparsa.compiler.notation.sizes import Size
from sparsa.storage.handle import SHAPE

# Gives the number from a call's flat arguments, or from None for the call that is being traced.
Evaluator = Callable[[Sequence[Any] | None], Any]

# What an evaluator raises on arguments of other kinds than the traced ones. The entry would decline those too.
MISFITS = ArithmeticError, AttributeError, LookupError, TypeError, ValueError

SIZE_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "minimum": min,
    "maximum": max,
}


def fixed(value: Any) -> Evaluator:
    return lambda flat: value


def argument(place: int, example: Any) -> Evaluator:
    return lambda flat: example if flat is None else flat[place]


class _Combined:
    """A function of other evaluators. A loop can chain thousands, so each is evaluated once, without recursion."""

    def __init__(self, function: Callable[..., Any], parts: Sequence[Evaluator]) -> None:
        self.function, self.parts = function, parts

    @functools.cached_property
    def _order(self) -> list[Evaluator]:
        done: dict[Evaluator, None] = {}
        pending: list[Evaluator] = list(self.parts)
        while pending:
            if missing := [part for part in getattr(pending[-1], "parts", ()) if part not in done]:
                pending += missing
            else:
                done[pending.pop()] = None
        return list(done)

    def __call__(self, flat: Sequence[Any] | None) -> Any:
        known: dict[Evaluator, Any] = {}
        for step in self._order:
            known[step] = step.function(*map(known.get, step.parts)) if type(step) is _Combined else step(flat)
        return self.function(*map(known.get, self.parts))


def combined(function: Callable[..., Any], parts: Sequence[Evaluator | None]) -> Evaluator | None:
    known = [part for part in parts if part]
    return _Combined(function, known) if len(known) == len(parts) else None


def evaluator(graphs: Sequence[Graph], expression: Expression) -> Evaluator | None:
    """`graphs` are the program's and then those of the loops around the expression. None if it depends on data."""
    match expression:
        case Number(dtype, value):
            return fixed(dtype.type(value))
        case Extent(size):
            return size_evaluator(graphs[0], size)
        case Cast(dtype, inner):
            return combined(lambda value: np.asarray(value).astype(dtype)[()], [evaluator(graphs, inner)])
        case Apply(_, function, operands) if hasattr(np, function.name):
            return combined(getattr(np, function.name), [evaluator(graphs, operand) for operand in operands])
        case Access(operand, ()) if operand.by_value:
            place = next(place for place, given in graphs[0].inputs if given is operand)
            return combined(operand.dtype.type, [argument(place, graphs[0].example_numbers[place])])
        case Access(operand, ()):
            makers = (node for graph in graphs for node in graph.nodes if operand in node.results)
            return evaluator(graphs, maker.value) if isinstance(maker := next(makers, None), Compute) else None
    return None


def size_evaluator(graph: Graph, size: Size) -> Evaluator | None:
    known: dict[Size, Evaluator | None] = {}
    for place, operand in graph.inputs:
        for axis, given in enumerate(operand.shape):
            known.setdefault(given.root, _dimension(place, axis, operand.structure is not None, given.example))
    known |= {given.root: argument(place, given.example) for place, given in graph.size_arguments}

    def of(size: Size) -> Evaluator | None:
        return known.get(size.root) if size.constant is None else fixed(size.constant)

    for ruled, operation, operands in graph.size_rules if of(size) is None else ():
        if isinstance(operands, tuple) and known.get(ruled.root) is None:
            known[ruled.root] = combined(SIZE_OPERATIONS[operation], [*map(of, operands)])
    return of(size)


def _dimension(place: int, axis: int, has_pattern: bool, example: int) -> Evaluator:
    def dimension(flat: Sequence[Any] | None) -> int:
        if flat is None:
            return example
        is_handle = has_pattern and type(flat[place]) is np.ndarray  # a GPU's program takes the pattern itself
        return int(flat[place][SHAPE + axis] if is_handle else flat[place].shape[axis])

    return dimension
