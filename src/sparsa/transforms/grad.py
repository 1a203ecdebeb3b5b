"""`grad`, `value_and_grad` and `stop_gradient`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.gather_analysis import hoist_lookups
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.row_gradients import RowTerm, row_sparse_gradient
from sparsa.compiler.graph.views import copy
from sparsa.compiler.notation.expressions import Number, Operand
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing import pytrees
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.nesting import nested
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import TensorTracer
from sparsa.transforms.jit import numbers_of, run_traced


def grad(
    f: Callable[..., PyTree], argnums: int | Sequence[int] = 0, has_aux: bool = False, sparse: bool = False
) -> Callable[..., PyTree]:
    """The function that gives the gradient of `f`'s scalar result with respect to the arguments at `argnums`.

    Parameters
    ----------
    f
        A function of Sparsa's operators that returns a real scalar.
    argnums
        The position of the argument to differentiate, or several positions. Each holds real floats, or a tree of them.
    has_aux
        Whether `f` returns a pair, whose second item is passed through.
    sparse
        If True, a table that is only read by rows gets a `row_sparse` gradient.

    Returns
    -------
    callable
        It takes the arguments of `f`, and gives the gradient, or a tuple of them for a sequence of positions; with
        `has_aux`, `(gradient, aux)`. A sparse argument's gradient has its pattern.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.grad(lambda A: sa.sum(A * A))(A).to_numpy()
    array([[2., 0., 4.],
           [0., 6., 0.]])
    """
    both = value_and_grad(f, argnums, has_aux, sparse)

    @functools.wraps(f, updated=())
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        def without_value(*traced: Any) -> Any:
            value, gradients = both(*traced, **keywords)
            return (gradients, value[1]) if has_aux else gradients

        return under_trace(without_value, arguments, argnums)

    return gradient


def value_and_grad(
    f: Callable[..., PyTree], argnums: int | Sequence[int] = 0, has_aux: bool = False, sparse: bool = False
) -> Callable[..., PyTree]:
    """As `grad`, but the function gives the value of `f` too.

    Parameters
    ----------
    f, argnums, has_aux, sparse
        As for `grad`.

    Returns
    -------
    callable
        It gives `(value, gradient)`; with `has_aux`, `((value, aux), gradient)`.

    Examples
    --------
    >>> value, gradient = sa.value_and_grad(lambda x: sa.sum(x * x))(np.array([1.0, 2]))
    >>> print(value, gradient)
    5.0 [2. 4.]
    """
    if not callable(f):
        raise SparsaTypeError(f"grad takes a function, not {type(f).__name__}")
    numbers = numbers_of(argnums, "argnums")

    @functools.wraps(f, updated=())
    def both(*arguments: Any, **keywords: Any) -> Any:
        def differentiate(*traced: Any) -> Any:
            value, gradients = _differentiate(functools.partial(f, **keywords), traced, numbers, has_aux, bool(sparse))
            return value, gradients if isinstance(argnums, tuple | list | range) else gradients[0]

        return under_trace(differentiate, arguments, argnums)

    return both


def under_trace(function: Callable[..., Any], arguments: Sequence[Any], argnums: Any) -> Any:
    """Outside a trace, Python integers and objects that are not differentiated stay as they are."""
    if CURRENT.get():
        return function(*arguments)
    numbers = {number % max(len(arguments), 1) for number in numbers_of(argnums, "argnums")}
    is_traced = [n in numbers or not (type(a) is int or callable(a)) for n, a in enumerate(arguments)]

    def with_kept(*traced: Any) -> Any:
        remaining = iter(traced)
        return function(*(next(remaining) if chosen else kept for chosen, kept in zip(is_traced, arguments)))

    return run_traced(with_kept, *(argument for chosen, argument in zip(is_traced, arguments) if chosen))


def watched(trace: Trace, value: Any) -> TensorTracer:
    """A copy to differentiate with respect to, so that other uses of the original do not count."""
    tensor = trace.tensor_of(value)
    return TensorTracer(trace, copy(trace.graph, tensor.operand), tensor.kind)


def call_watching(
    trace: Trace, f: Callable[..., Any], arguments: Sequence[Any], numbers: Iterable[int], takes_integers: bool = False
) -> tuple[Any, dict[int, Any], int]:
    """Calls `f` with `watched` copies of some arguments. Gives its result, those copies, and its first node's place."""
    given, watching = list(arguments), trace.watching
    copies: dict[Operand, TensorTracer] = {}

    def watch(number: int, leaf: Any) -> TensorTracer:
        own = watched(trace, original := trace.tensor_of(leaf))
        copies.setdefault(original.operand, own)
        if own.dtype.kind == "c" or not (takes_integers or is_inexact(own.dtype)):
            raise SparsaTypeError(
                f"gradients are taken with respect to real floats, and argument {number} holds {own.dtype}"
            )
        return own

    points: dict[int, Any] = dict.fromkeys(numbers)
    for number in points:
        points[number] = pytrees.tree_map(functools.partial(watch, number), given[number])
        given[number] = pytrees.tree_map(TensorTracer.fork, points[number])  # which `f` may change in place
    start, trace.watching = len(trace.graph.nodes), watching | copies
    try:
        return f(*given), points, start
    finally:
        trace.watching = watching


def split_aux(returned: Any, has_aux: bool) -> tuple[Any, tuple[Any, ...]]:
    """What is differentiated, and a tuple of whatever is passed through."""
    if not has_aux:
        return returned, ()
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        raise SparsaTypeError("with has_aux=True, the function must return a pair: its value, and anything else")
    return returned[0], (returned[1],)


@nested("grad")
def _differentiate(
    f: Callable[..., Any], arguments: Sequence[Any], numbers: Sequence[int], has_aux: bool, by_rows: bool
) -> tuple[Any, tuple[Any, ...]]:
    trace = CURRENT.get()
    assert trace is not None
    if any(not -len(arguments) <= number < len(arguments) for number in numbers):
        raise SparsaValueError(f"argnums is {numbers}, and the call has {len(arguments)} positional arguments")
    numbers, inputs = [number % len(arguments) for number in numbers], list[TensorTracer]()
    returned, points, start = call_watching(trace, f, arguments, numbers)
    pytrees.flatten(points, inputs)
    loss, operands = scalar_loss(trace, returned, has_aux), [tensor.operand for tensor in inputs]
    tables = {operand: list[RowTerm]() for operand in operands if by_rows and operand.structure is None}
    if tables:
        hoist_lookups(trace.graph, tables, start)
    seed = define(trace.graph, (), Number(loss.dtype, 1.0))
    found = dict(zip(operands, backpropagate(trace.graph, start, {loss.operand: seed}, operands, tables)))

    def gradient_of(leaf: TensorTracer) -> TensorTracer:
        if leaf.operand in tables:
            return TensorTracer(trace, row_sparse_gradient(trace.graph, leaf.operand, tables[leaf.operand]))
        return TensorTracer(trace, in_form_of(trace, found[leaf.operand], leaf.operand))

    return returned, tuple(pytrees.tree_map(gradient_of, points[number]) for number in numbers)


def scalar_loss(trace: Trace, returned: Any, has_aux: bool) -> TensorTracer:
    value = split_aux(returned, has_aux)[0]
    if isinstance(value, tuple | list | dict | None):
        raise SparsaTypeError("the function must return one number; to return more, pass has_aux=True")
    loss = trace.tensor_of(value)
    if loss.ndim or not is_inexact(loss.dtype) or loss.dtype.kind == "c":
        raise SparsaTypeError(
            f"the function must return a real scalar, not {loss.dtype} of shape {loss.example_shape}; use sa.sum"
        )
    return loss


def stop_gradient(x: PyTree) -> PyTree:
    """The same values, or tree of them, through which no gradient flows.

    Parameters
    ----------
    x
        An array, or nested tuples, lists and dicts of them.

    Returns
    -------
    array or tree
        Nested as `x` is. Outside a trace, PyTorch's tensors are detached.

    Examples
    --------
    >>> sa.grad(lambda x: sa.sum(x * sa.stop_gradient(x)))(np.array([1.0, 2]))
    array([1., 2.])
    """
    trace = CURRENT.get()
    if trace is None:
        return pytrees.tree_map(lambda leaf: leaf.detach() if getattr(leaf, "requires_grad", False) else leaf, x)

    def stopped(leaf: Any) -> TensorTracer:
        tensor = trace.tensor_of(leaf)
        return TensorTracer(trace, copy(trace.graph, tensor.operand, differentiable=False), tensor.kind)

    return pytrees.tree_map(stopped, x)
