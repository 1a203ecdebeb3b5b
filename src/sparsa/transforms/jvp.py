"""`jvp`: the product of a function's Jacobian with a vector."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError
from sparsa.tracing import pytrees
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.nesting import nested
from sparsa.tracing.trace import CURRENT
from sparsa.tracing.tracer import TensorTracer
from sparsa.transforms.forward_mode import push_forward
from sparsa.transforms.grad import call_watching, split_aux, under_trace
from sparsa.transforms.tangents import checked_tangent


def jvp(
    f: Callable[..., PyTree], primals: Sequence[PyTree], tangents: Sequence[PyTree], has_aux: bool = False
) -> tuple[PyTree, ...]:
    """The value of `f` at `primals`, and its derivative in the direction of `tangents`, by forward mode.

    Parameters
    ----------
    f
        A function of Sparsa's operators, that returns an array or a tree of them.
    primals
        A tuple or list of its arguments.
    tangents
        Nested and shaped as `primals`. A sparse primal's tangent is read at its entries, and an integer's is ignored.
    has_aux
        Whether `f` returns a pair, whose second item is passed through.

    Returns
    -------
    tuple
        `(value, tangent)`; with `has_aux`, `(value, tangent, aux)`. A sparse value's tangent has its pattern.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.jvp(lambda x: A @ (x * x), (np.array([1.0, 2, 3]),), (np.array([1.0, 0, 1]),))
    (array([19., 12.]), array([14.,  0.]))
    """
    if not callable(f):
        raise SparsaTypeError(f"jvp takes a function, not {type(f).__name__}")
    for name, given in ("primals", primals), ("tangents", tangents):
        if not isinstance(given, tuple | list):
            raise SparsaTypeError(f"{name} must be a tuple or a list, with an item for each argument of the function")
    result: tuple[PyTree, ...] = under_trace(functools.partial(_jvp, f, has_aux), (primals, tangents), ())
    return result


@nested("grad")
def _jvp(f: Callable[..., Any], has_aux: bool, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, ...]:
    trace, leaves, directions = CURRENT.get(), list[Any](), list[Any]()
    assert trace is not None
    if not pytrees.flatten_like(tangents, pytrees.flatten(primals, leaves), directions):
        raise SparsaTypeError("tangents must be nested as primals are")
    checked = {
        number: checked_tangent(trace, direction, primal.operand, "tangent", "primal")
        for number, (primal, direction) in enumerate(zip(map(trace.tensor_of, leaves), directions))
        if is_inexact(primal.dtype) and primal.dtype.kind != "c"
    }
    if leaves and not checked:
        raise SparsaTypeError("derivatives are taken with respect to real floats, and primals holds none")
    returned, points, start = call_watching(trace, f, primals, range(len(primals)), takes_integers=True)
    (value, aux), inputs, outputs = split_aux(returned, has_aux), list[TensorTracer](), list[Any]()
    pytrees.flatten(points, inputs)
    shape = pytrees.flatten(value, outputs)
    operands = [trace.tensor_of(output).operand for output in outputs]
    found = push_forward(trace.graph, start, {inputs[n].operand: tangent for n, tangent in checked.items()}, operands)
    pushed = (TensorTracer(trace, in_form_of(trace, found.get(operand), operand)) for operand in operands)
    return value, pytrees.unflatten(shape, pushed), *aux
