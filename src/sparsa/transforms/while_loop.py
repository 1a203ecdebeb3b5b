"""`while_loop`: a loop that runs for as long as a computed condition holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.graph.nodes import Scan
from sparsa.compiler.graph.views import densified, set_outputs
from sparsa.compiler.notation.expressions import Operand, apply
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing import pytrees
from sparsa.tracing.nesting import nested
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.transforms.carries import Values, trace_loop, with_traced_bools
from sparsa.transforms.jit import run_traced
from sparsa.transforms.scan_node import CountedScan, add_loop, carried, open_steps


def while_loop(condition: Callable[[PyTree], Any], body: Callable[[PyTree], PyTree], init: PyTree) -> PyTree:
    """Runs `carry = body(carry)` for as long as `condition(carry)` holds, as one native loop. Ctrl-C ends it.

    It can be differentiated, and then keeps the carry of every step.

    Parameters
    ----------
    condition
        It returns one boolean.
    body
        It returns the next carry, with the shapes and dtypes of `init`.
    init
        The first carry: an array, a number or a sparse tensor, or a tree of them. A pattern may change at each step.

    Returns
    -------
    object
        The first carry for which the condition does not hold.

    Examples
    --------
    >>> x, halvings = sa.while_loop(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (20.0, 0))
    >>> print(x, halvings)
    0.625 5
    """
    if wrong := [function for function in (condition, body) if not callable(function)]:
        raise SparsaTypeError(f"while_loop's condition and body must be functions, not {type(wrong[0]).__name__}")
    trace, init = CURRENT.get(), with_traced_bools(init)
    if trace is None:
        return run_traced(lambda init: while_loop(condition, body, init), init)
    return _while_loop(trace, condition, body, init)


@nested("while_loop")
def _while_loop(trace: Trace, condition: Callable[..., Any], body: Callable[..., Any], init: PyTree) -> PyTree:
    leaves, labels = list[Any](), list[str]()
    shape = pytrees.flatten(init, leaves, labels, "carry")

    def step(carry: Values, _: Values) -> tuple[Sequence[Any], Sequence[Any]]:
        returned: list[Any] = []
        if not pytrees.flatten_like(with_traced_bools(body(pytrees.unflatten(shape, iter(carry)))), shape, returned):
            raise SparsaTypeError("while_loop's body must return a carry that is nested as init is")
        return returned, ()

    inner, forms, links, ends, _ = trace_loop(trace, "while_loop", step, leaves, labels)

    def is_done(where: Trace, held: Sequence[Operand]) -> Operand:
        answer = condition(pytrees.unflatten(shape, (form.value(where, own) for form, own in zip(forms, held))))
        holds = None if answer is None or isinstance(answer, tuple | list | dict | str) else where.lift(answer)
        if holds is None or holds.ndim or holds.dtype != np.bool_:
            got = type(answer).__name__ if holds is None else f"{holds.dtype} of shape {holds.example_shape}"
            raise SparsaTypeError(f"while_loop's condition must return one boolean, not {got}")
        return densified(where.graph, where.define((), typed(apply("logical_not", holds.at(()).expression))).operand)

    random_state = trace.random_state()
    stop = carried(trace.graph, is_done(trace, [link.outer for link in links]))._replace(stops=True)
    if trace.random_state() != random_state:
        raise SparsaValueError("while_loop's condition draws random numbers in Python, which does not run at each step")
    with inner.active():
        set_outputs(inner.graph, [is_done(inner, ends), *ends])
    _, *last = add_loop(trace.graph, inner.graph, [stop, *links], (), open_steps(), False)
    return pytrees.unflatten(shape, (form.result(trace, result) for form, result in zip(forms, last)))


def repeat_until(
    step: Callable[..., Sequence[Any]], is_done: Any, *carries: Any, node: Callable[..., Scan] = CountedScan
) -> list[Any]:
    """Traces `while not is_done: is_done, *carries = step(*carries)`, and gives the last carries.

    `node` makes the loop's node, which may be of a kind that has its own gradient rule.
    """
    trace = CURRENT.get()
    assert trace is not None
    labels = ["carry"] * (1 + len(carries))
    loop = trace_loop(trace, "a loop", lambda given, _: (step(*given[1:]), ()), [is_done, *carries], labels)
    set_outputs(loop.inner.graph, loop.ends)
    links = [loop.links[0]._replace(stops=True), *loop.links[1:]]
    made = add_loop(trace.graph, loop.inner.graph, links, (), open_steps(), False, node)
    return [form.result(trace, result) for form, result in zip(loop.forms, made)][1:]
