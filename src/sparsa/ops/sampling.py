"""`on`: an elementwise function, evaluated only at a tensor's entries."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.notation.expressions import Index, Reduce, apply, cast, product_of
from sparsa.compiler.notation.presence import both, masked, presence
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError
from sparsa.ops.elementwise import Element
from sparsa.ops.stencils import sampled
from sparsa.tracing.terms import Term, apply_terms, typed
from sparsa.tracing.trace import Trace, broadcast
from sparsa.tracing.tracer import Tracer

# Each step is a function's name and the numbers of its operands, counting the arguments and then the steps.
_Steps = tuple[tuple[str, tuple[int, ...]], ...]


def on(tensor: TensorLike, function: Callable[..., TensorLike], *operands: TensorLike) -> ArrayResult:
    """`function(*operands)`, elementwise with broadcasting, evaluated only at the tensor's entries.

    Parameters
    ----------
    tensor
        It gives the pattern. Its values are read only if it is among `operands` too.
    function
        Written with Sparsa's elementwise operators. It cannot branch on its arguments: use `where`.
    *operands
        Arrays or numbers that broadcast with `tensor`.

    Returns
    -------
    ndarray or Tensor
        It has the tensor's pattern.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> rows, columns = np.array([[10.0], [20]]), np.array([1.0, 2, 3])
    >>> sa.on(A, lambda s, t: s + t, rows, columns).to_numpy()
    array([[11.,  0., 13.],
           [ 0., 22.,  0.]])
    """
    if not callable(function):
        raise SparsaTypeError(
            f"on takes a tensor, a function and its operands, and {type(function).__name__} is no function"
        )
    arguments = [tensor]
    steps: list[tuple[str, tuple[int, ...]]] = []
    numbers: dict[int, int] = {}

    def number(value: Any) -> int:
        """Arguments count upward and steps downward. What the function captured becomes one more argument."""
        if isinstance(value, Element):
            return numbers[id(value)]
        arguments.append(value)
        return len(arguments) - 1

    result = function(*(Element(None, (operand,)) for operand in operands))
    pending = [result] if isinstance(result, Element) else []
    while pending:
        if missing := [o for o in pending[-1].operands if isinstance(o, Element) and id(o) not in numbers]:
            pending.append(missing[0])
        elif (element := pending.pop()).function is None:
            numbers[id(element)] = number(element.operands[0])
        else:
            steps.append((element.function, tuple(map(number, element.operands))))
            numbers[id(element)] = -len(steps)
    last = number(result)
    return call(_on, (tuple(steps), last), arguments)


def with_presence(trace: Trace, tensor: Tracer, element: Term, indices: Sequence[Index]) -> Term:
    """A broadcast element that can still be absent, even if it is the tensor's only one and so was read as a sum."""
    value = element.expression
    if not (tensor.is_sparse and isinstance(value, Reduce)):
        return element
    ones = product_of([cast(apply("equal", index, index), value.dtype) for index in indices])
    spread = replace(value, body=product_of([value.body, ones]))
    return typed(store(trace.graph, spread, is_sparse=True), element.kind is None)


def _on(trace: Trace, steps: _Steps, last: int, *arguments: Tracer) -> Tracer:
    indices, terms = broadcast(arguments)
    stored = with_presence(trace, arguments[0], terms[0], indices).expression
    for number, (argument, term) in enumerate(zip(arguments, terms)):
        if argument.is_sparse and (element := sampled(trace.graph, term.expression, stored)) != term.expression:
            terms[number] = typed(element, term.kind is None)
    values: dict[int, Term] = dict(enumerate(terms))
    operations = dict.fromkeys(values, 0)
    for number, (name, operands) in enumerate(steps, 1):
        value = apply_terms(name, [values[operand] for operand in operands])
        count = 1 + sum(operations[operand] for operand in operands)
        if count > heuristics.MOST_SAMPLED_OPERATIONS and isinstance(value.kind, np.dtype):
            wanted = both(presence(stored), presence(value.expression))
            value, count = trace.define(indices, typed(masked(wanted, value.expression))).at(indices), 0
        values[-number], operations[-number] = value, count
    return trace.define(indices, typed(masked(presence(stored), values[last].expression)))
