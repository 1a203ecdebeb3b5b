"""Traces an optimizer's array code into a `Rule`: one scalar formula for each number in a row."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from sparsa.compiler.graph.gather_analysis import value_at
from sparsa.compiler.graph.nodes import Compute
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    DType,
    Expression,
    Extent,
    Index,
    On,
    Operand,
    Previous,
    Reduce,
    cast,
    map_children,
    symbol,
)
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.optim.hyperparameters import is_variable, numbers_of
from sparsa.optim.idle_steps import IdleStep, NoCatchUpError, derive_idle_step
from sparsa.optim.update_rules import FLOAT64, Rule, Variable
from sparsa.tracing import pytrees
from sparsa.tracing.number_tracers import ArgumentTracer
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer

_ROWS, _WIDTH = 3, 5  # of the tracers
_RESERVED = ("weight", "gradient", "step", "stamps", "rows")


class PerRow(NamedTuple):
    """A piece of an optimizer's state that is one number for each row, and starts as `initial`.

    Parameters
    ----------
    initial
        The number that each row starts with.

    Examples
    --------
    >>> class RowScaled(sa.optim.Optimizer):
    ...     def initial_state(self, options):
    ...         return {"largest": sa.optim.PerRow(0.0)}
    ...     def update(self, weight, gradient, state, options, step):
    ...         largest = sa.maximum(state["largest"], sa.max(abs(gradient), axis=1, keepdims=True))
    ...         return weight - options.lr * gradient / largest, {"largest": largest}
    >>> w = sa.Parameter(np.ones((1, 2)))
    >>> RowScaled([w], {"lr": 1.0}).step([np.array([[2.0, 4]])])
    >>> w.to_numpy()
    array([[0.5, 0. ]])
    """

    initial: float = 0.0


class Derivation(NamedTuple):
    """A rule and its idle step; or else the `obstacle` to catching rows up."""

    rule: Rule
    idle_step: IdleStep | None
    obstacle: str | None


_DERIVED: dict[str, Derivation] = {}  # equal rules are one object, so that they share their programs


class _Option(ArgumentTracer):
    """An option that may change between steps. One that is zero is a plain number, so `if` can tell them apart."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return True


def derive(
    label: str, update: Callable[..., Any], state: Mapping[str, Any], options: Mapping[str, Any], dtype: DType
) -> Derivation:
    rule = contextvars.Context().run(_trace, label, update, _variables(label, state, dtype), options)
    if rule.title not in _DERIVED:
        try:
            _DERIVED[rule.title] = Derivation(rule, derive_idle_step(rule), None)
        except NoCatchUpError as error:
            _DERIVED[rule.title] = Derivation(rule, None, str(error))
    return _DERIVED[rule.title]


def _variables(label: str, state: Mapping[str, Any], dtype: DType) -> list[Variable]:
    variables = [Variable("weight", symbol("weight", dtype))]
    for name, initial in state.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in _RESERVED:
            raise SparsaValueError(f"{label} cannot call a piece of its state {name!r}")
        per_row = isinstance(initial, PerRow)
        variables.append(Variable(name, symbol(name, dtype), per_row, float(initial.initial if per_row else initial)))
    return variables


def _trace(label: str, update: Callable[..., Any], variables: list[Variable], options: Mapping[str, Any]) -> Rule:
    dtype = variables[0].symbol.dtype
    with Trace().active() as trace:
        arrays = [
            trace.argument(variable.name, np.empty((_ROWS, 1 if variable.per_row else _WIDTH), dtype))
            for variable in (*variables, variables[0]._replace(name="gradient"))
        ]
        for array in arrays:
            for size, other in zip(array.sizes, arrays[0].sizes):
                if size.example == other.example:
                    size.unify(other)
        names = ["step", *(name for name, value in numbers_of(options).items() if is_variable(name, value))]
        numbers = {name: _Option(trace, name, trace._take_places(1), float, 0.5) for name in names}
        given = {
            name: tuple(numbers.get(f"{name}.{n}", item) for n, item in enumerate(value))
            if isinstance(value, tuple)
            else numbers.get(name, value)
            for name, value in options.items()
        }
        state = {variable.name: array for variable, array in zip(variables[1:], arrays[1:])}
        weight, gradient, pieces = pytrees.tree_map(TensorTracer.fork, (arrays[0], arrays[-1], state))
        returned = update(weight, gradient, pieces, SimpleNamespace(**given), numbers["step"])
        if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], Mapping)):
            raise SparsaTypeError(f"{label}.update must return a pair: the new weights, and a dict of the new state")
        if stray := next((name for name in returned[1] if name not in state), None):
            raise SparsaValueError(f"{label}.update returns the state {stray!r}, which initial_state does not have")
        changed = {name: pieces[name] for name in state if name in pieces}  # in place
        results = [trace.lift(value) for value in (returned[0], *{**state, **changed, **returned[1]}.values())]
        scalars = {name: symbol(name, FLOAT64) for name in ("step", "row.width", *names[1:])}
        gradient_symbol = symbol("gradient", dtype)
        leaves = dict(zip(arrays, [*(variable.symbol for variable in variables), gradient_symbol]))
        reader = _Reader(label, trace, leaves, scalars, *arrays[0].sizes)
        values = tuple(map(reader.formula, variables, results))
    return Rule(label, tuple(variables), gradient_symbol, tuple(scalars.values()), values)


class _Reader:
    """Follows the traced nodes back to the rule's inputs."""

    def __init__(
        self,
        label: str,
        trace: Trace,
        arrays: Mapping[Tracer, Access],
        scalars: Mapping[str, Access],
        rows: Size,
        width: Size,
    ) -> None:
        self.label, self.trace, self.scalars = label, trace, scalars
        self.row, self.column = Index("row", rows), Index("column", width)
        self.arrays: dict[Operand, Access] = {trace.tensor_of(array).operand: leaf for array, leaf in arrays.items()}

    def formula(self, variable: Variable, result: Tracer) -> Expression:
        sizes = (_ROWS, 1 if variable.per_row else _WIDTH)
        if result.ndim and (result.ndim != 2 or result.example_shape not in (sizes, (_ROWS, 1))):
            shape = "(rows, 1)" if variable.per_row else "(rows, width)"
            raise SparsaValueError(f"{self.label}.update must return {variable.name} in the shape {shape}")
        element = result.broadcast_at((self.row, self.column)[: result.ndim]).expression
        return cast(self.read(element, self.column), variable.symbol.dtype)

    def read(self, expression: Expression, column: Index) -> Expression:
        if isinstance(expression, Access):
            return self.element(expression, column)
        if isinstance(expression, Extent) and expression.size.root is column.extent.root:
            return cast(self.scalars["row.width"], INDEX_DTYPE)
        if isinstance(expression, Reduce) and [i.extent.root for i in expression.indices] == [column.extent.root]:
            return Reduce(expression.monoid, (self.column,), self.read(expression.body, expression.indices[0]))
        if isinstance(expression, Index | Extent | Reduce | On | Previous):
            raise self.refusal()
        return map_children(expression, lambda child: self.read(child, column))

    def element(self, access: Access, column: Index) -> Expression:
        operand = access.operand
        if operand.by_value:
            return cast(self.scalars[operand.name], operand.dtype)
        if operand in self.arrays:
            if access.subscripts[0] is not self.row or (
                operand.shape[1].example > 1 and access.subscripts[1] is not column
            ):
                raise self.refusal()
            return self.arrays[operand]
        producer = next((node for node in self.trace.graph.nodes if operand in node.results), None)
        if not isinstance(producer, Compute) or producer.target.is_scatter:
            raise self.refusal()
        return self.read(value_at(producer, access), column)

    def refusal(self) -> SparsaValueError:
        return SparsaValueError(
            f"{self.label}.update must treat each row by itself, and use no other array: it may use elementwise "
            "operators, and reductions with axis=1 and keepdims=True"
        )
