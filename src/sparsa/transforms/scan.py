"""`scan`: a differentiable loop whose body is compiled once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.graph.nodes import Link
from sparsa.compiler.graph.views import densified, set_outputs
from sparsa.compiler.notation.promotion import promote
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing import pytrees
from sparsa.tracing.body_trace import BodyTrace
from sparsa.tracing.nesting import nested
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import TensorTracer
from sparsa.transforms.jit import run_traced
from sparsa.transforms.scan_node import add_loop, carried, sliced

Values = list[TensorTracer]
Body = Callable[[Values, Values], tuple[Sequence[Any], Sequence[Any]]]  # (carries, slices) -> (carries, outputs)


def scan(
    f: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree = None,
    length: SupportsIndex | None = None,
    reverse: bool = False,
) -> PyTree:
    """Runs `carry, y = f(carry, x)` for each slice `x` of `xs`, or `length` times.

    The body is compiled once, whatever the length, and the loop can be differentiated.

    Parameters
    ----------
    f
        It returns the next carry, with the shapes and dtypes of `init`, and an output or None. It may use sparse
        tensors from outside.
    init
        The first carry: a dense array, or a tree of them.
    xs
        A dense array or a tree of them, sliced along the first dimension. Without it, `x` is None.
    length
        The number of steps; by default the length of `xs`.
    reverse
        Whether to run from the last slice to the first.

    Returns
    -------
    tuple
        The last carry, and the outputs, stacked along a new first dimension.

    Examples
    --------
    >>> total, before = sa.scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2, 3]))
    >>> print(total, before)
    6.0 [0. 1. 3.]
    """
    if not callable(f):
        raise SparsaTypeError(f"scan takes a function, not {type(f).__name__}")
    trace = CURRENT.get()
    if trace is None:
        return run_traced(lambda init, xs, length: scan(f, init, xs, length, reverse), init, xs, length)
    carries: list[Any] = []
    slices: list[Any] = []
    carry_shape, slice_shape, output_shapes = pytrees.flatten(init, carries), pytrees.flatten(xs, slices), []

    def body(carry: Values, x: Values) -> tuple[Sequence[Any], Sequence[Any]]:
        returned = f(pytrees.unflatten(carry_shape, iter(carry)), pytrees.unflatten(slice_shape, iter(x)))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise SparsaTypeError("scan's function must return a pair: the next carry, and an output or None")
        next_carry: list[Any] = []
        outputs: list[Any] = []
        if not pytrees.flatten_like(returned[0], carry_shape, next_carry):
            raise SparsaTypeError("scan's function must return a carry that is nested as init is")
        output_shapes.append(pytrees.flatten(returned[1], outputs))
        return next_carry, outputs

    sequences = [_dense(trace, leaf, "xs") for leaf in slices]
    steps = _count_steps(trace, sequences, length)
    last, stacked = _scan(
        trace, body, [_dense(trace, leaf, "init") for leaf in carries], sequences, steps, bool(reverse)
    )
    return pytrees.unflatten(carry_shape, iter(last)), pytrees.unflatten(output_shapes[-1], iter(stacked))


def _dense(trace: Trace, value: Any, what: str) -> TensorTracer:
    tensor = trace.tensor_of(value)
    if tensor.is_sparse:
        raise SparsaTypeError(f"scan's {what} must be dense; carry a sparse tensor's values, and use with_values")
    return TensorTracer(trace, densified(trace.graph, tensor.operand), tensor.kind)


def _count_steps(trace: Trace, sequences: Values, length: Any) -> Size:
    if not all(sequence.ndim for sequence in sequences):
        raise SparsaValueError("each array in scan's xs needs a first dimension to run over")
    sizes = [sequence.sizes[0] for sequence in sequences] + (
        [] if length is None else [trace.lift(length).as_size("length")]
    )
    if len({size.example for size in sizes}) != 1:
        raise SparsaValueError(f"scan needs one length, from xs or length=, and has {[size.example for size in sizes]}")
    for size in sizes:
        size.unify(sizes[0])
    return sizes[0]


@nested("scan")
def _trace_body(
    trace: Trace, body: Body, carries: Values, slices: Sequence[Link]
) -> tuple[Trace, list[Link], Values, Values]:
    links = [carried(trace.graph, carry.operand) for carry in carries]
    random_state = trace.random_state()
    with BodyTrace(trace).active() as inner:
        given = [TensorTracer(inner, link.inner, carry.kind) for link, carry in zip(links, carries)]
        returned, outputs = body(given, [TensorTracer(inner, link.inner) for link in slices])
        if trace.random_state() != random_state:
            raise SparsaValueError(
                "scan's body draws random numbers in Python, which runs only once, so every step would get the same "
                "ones. Draw them beforehand, and pass them as xs."
            )
        next_carries = []
        for before, value in zip(given, returned):
            after = _dense(inner, value, "carry")
            if after.example_shape != before.example_shape:
                raise SparsaValueError(f"scan's carry has shape {before.example_shape}, and then {after.example_shape}")
            for size, other in zip(after.sizes, before.sizes):
                size.unify(other)
            is_weak = isinstance(after.kind, type) and promote(after.kind, before.dtype) == before.dtype
            next_carries.append(inner.define((), typed(after.at(()).as_type(before.dtype))) if is_weak else after)
        return inner, links, next_carries, [_dense(inner, output, "output") for output in outputs]


def _scan(
    trace: Trace, body: Body, carries: Values, sequences: Values, steps: Size, reverse: bool
) -> tuple[Values, Values]:
    slices = [sliced(trace.graph, sequence.operand) for sequence in sequences]
    inner, links, returned, outputs = _trace_body(trace, body, carries, slices)
    if any(isinstance(carry.kind, type) for carry in carries):  # a Python number takes the type that the body gives it
        carries = [
            trace.define((), typed(carry.at(()).as_type(after.dtype))) if isinstance(carry.kind, type) else carry
            for carry, after in zip(carries, returned)
        ]
        inner, links, returned, outputs = _trace_body(trace, body, carries, slices)
    for before, after in zip(carries, returned):
        if before.dtype != after.dtype:
            raise SparsaTypeError(f"scan's carry is {before.dtype}, and then {after.dtype}; cast one with astype")
    set_outputs(inner.graph, [value.operand for value in (*returned, *outputs)])
    made = add_loop(trace.graph, inner.graph, links, slices, steps, reverse)
    results = [TensorTracer(trace, result) for result in made]
    return results[: len(carries)], results[len(carries) :]
