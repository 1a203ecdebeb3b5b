"""The formulas that `torch.export` gives for sizes and guards: as numbers in a call, and as sizes in a trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import sympy

from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.tracing.guard_evaluation import SIZE_OPERATIONS
from sparsa.tracing.number_tracers import SizeTracer, derived_size
from sparsa.tracing.trace import Trace

Formula = Any  # SymPy's, over positive integers
Shape = tuple[Formula, ...]
ONE = sympy.Integer(1)

_ARITHMETIC = {"Add": "add", "Mul": "multiply", "Min": "minimum", "Max": "maximum"}
_ARITHMETIC |= dict.fromkeys(["FloorDiv", "CleanDiv"], "floor_divide")
_REMAINDERS = "Mod", "PythonMod"
# With each comparison, the differences of its sides up to which its answer is another than beyond.
_COMPARISONS = {
    "Equality": (operator.eq, (-1, 0)),
    "Unequality": (operator.ne, (-1, 0)),
    "LessThan": (operator.le, (0,)),
    "StrictLessThan": (operator.lt, (-1,)),
    "GreaterThan": (operator.ge, (-1,)),
    "StrictGreaterThan": (operator.gt, (0,)),
}
_FUNCTIONS = {name: SIZE_OPERATIONS[operation] for name, operation in _ARITHMETIC.items()}
_FUNCTIONS |= {name: function for name, (function, _) in _COMPARISONS.items()}
_FUNCTIONS |= dict.fromkeys(_REMAINDERS, operator.mod) | {"Pow": operator.pow, "And": operator.and_, "Or": operator.or_}


def evaluate(formula: Formula, symbols: Mapping[Formula, int]) -> int:
    if formula.is_Integer:
        return int(formula.p)
    if formula.is_Symbol and formula in symbols:
        return symbols[formula]
    if (function := _FUNCTIONS.get(type(formula).__name__)) is None:
        raise UnsupportedError("it depends on a number that does not follow from the sizes of its arguments")
    return functools.reduce(function, [evaluate(part, symbols) for part in formula.args])


def quotient(size: Formula, divisor: Formula) -> Formula | None:
    """None unless it is sure to be whole."""
    if size == divisor or divisor == 0:
        return ONE if size == divisor else None
    ratio = size / divisor
    ratio = sympy.cancel(ratio) if not ratio.is_integer and ratio.has(sympy.Add) else ratio
    return ratio if ratio.is_integer else None


class TracedSizes:
    """The size that each formula has in a trace. The symbols that are `fixed` stand for those numbers."""

    def __init__(self, trace: Trace, symbols: Mapping[Formula, Size], fixed: Mapping[Formula, Formula]) -> None:
        self.trace, self._known, self._fixed = trace, dict(symbols), fixed

    def simplified(self, formula: Formula) -> Formula:
        return formula.xreplace(self._fixed) if self._fixed else formula

    def single(self) -> Any:
        """The number 1 as a size that is not fixed, if there is one, and otherwise as it is."""
        return next((SizeTracer(self.trace, self._known[symbol]) for symbol in self._fixed), 1)

    def size(self, formula: Formula) -> Size:
        if formula.is_Integer:
            return constant_size(int(formula))
        if formula not in self._known:
            self._known[formula] = self._derived(type(formula).__name__, [*map(self.size, formula.args)])
        return self._known[formula]

    def unify(self, formula: Formula, size: Size) -> None:
        """They differ only for fixed symbols that the graph does not hold for, as in `x[:, :3]` of one token."""
        if (own := self.size(formula)).example != size.example:
            raise UnsupportedError("its graph does not hold for these sizes")
        own.unify(size)

    def _derived(self, name: str, parts: list[Size]) -> Size:
        derive = functools.partial(derived_size, self.trace)
        if name == "Pow" and parts[1].constant:
            name, parts = "Mul", parts[:1] * parts[1].constant
        if name not in (*_ARITHMETIC, *_REMAINDERS):
            raise UnsupportedError("a size does not follow from those of the arguments")
        if _ARITHMETIC.get(name, "floor_divide") == "floor_divide" and self.trace.graph.is_at_most(parts[1], 0):
            raise UnsupportedError("a size is divided by a negative one")
        if name in _REMAINDERS:
            return derive("subtract", parts[0], derive("multiply", derive("floor_divide", *parts), parts[1]))
        return functools.reduce(functools.partial(derive, _ARITHMETIC[name]), parts)

    def number(self, value: Any) -> Any:
        """A formula as Sparsa's operators take it, and anything else as it is."""
        if not isinstance(value, sympy.Basic):
            return value
        return int(value) if value.is_Integer else SizeTracer(self.trace, self.size(value))

    def numbers(self, formulas: Iterable[Formula]) -> tuple[Any, ...]:
        return tuple(map(self.number, formulas))

    def require(self, guard: Formula) -> None:
        """Makes the program decline the calls in which a guard, which holds in this one, might not."""
        if (name := type(guard).__name__) in _COMPARISONS:
            gap = derived_size(self.trace, "subtract", *map(self.size, guard.args))
            for limit in _COMPARISONS[name][1]:
                self.trace.graph.is_at_most(gap, limit)
        else:
            for part in guard.args:
                self.require(part)
