"""`scan`: a differentiable loop whose body is compiled once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.formats.format import plain_format
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.views import densified, set_outputs
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing import pytrees
from sparsa.tracing.nesting import nested
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import TensorTracer
from sparsa.transforms.carries import Values, appendable_format, in_format, trace_loop, with_traced_bools
from sparsa.transforms.jit import run_traced
from sparsa.transforms.scan_node import add_loop, sliced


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
        It returns the next carry, with the shapes and dtypes of `init`, and an output or None.
    init
        The first carry: an array, a number or a sparse tensor, or a tree of them. A pattern may change at each step.
    xs
        An array, a sparse tensor or a tree of them, sliced along the first dimension. Without it, `x` is None.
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
    trace, init = CURRENT.get(), with_traced_bools(init)
    if trace is None:
        return run_traced(lambda init, xs, length: scan(f, init, xs, length, reverse), init, xs, length)
    return _scan(trace, f, init, xs, length, bool(reverse))


@nested("scan")
def _scan(trace: Trace, f: Callable[..., Any], init: PyTree, xs: PyTree, length: Any, reverse: bool) -> PyTree:
    carries, labels, leaves, output_shapes = list[Any](), list[str](), list[Any](), []
    carry_shape, slice_shape = pytrees.flatten(init, carries, labels, "carry"), pytrees.flatten(xs, leaves)

    def body(carry: Values, x: Values) -> tuple[Sequence[Any], Sequence[Any]]:
        returned = f(pytrees.unflatten(carry_shape, iter(carry)), pytrees.unflatten(slice_shape, iter(x)))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise SparsaTypeError("scan's function must return a pair: the next carry, and an output or None")
        next_carry: list[Any] = []
        outputs: list[Any] = []
        if not pytrees.flatten_like(with_traced_bools(returned[0]), carry_shape, next_carry):
            raise SparsaTypeError("scan's function must return a carry that is nested as init is")
        output_shapes.append(pytrees.flatten(returned[1], outputs))
        return next_carry, outputs

    sequences = [trace.tensor_of(leaf) for leaf in leaves]
    steps = _count_steps(trace, sequences, length)
    slices = [sliced(trace.graph, by_rows(trace.graph, sequence.operand)) for sequence in sequences]
    inner, forms, links, ends, outputs = trace_loop(trace, "scan", body, carries, labels, slices)
    set_outputs(inner.graph, [*ends, *(stackable(inner.graph, inner.tensor_of(value).operand) for value in outputs)])
    made = add_loop(trace.graph, inner.graph, links, slices, steps, reverse)
    last = (form.result(trace, result) for form, result in zip(forms, made))
    stacked = (TensorTracer(trace, result) for result in made[len(forms) :])
    return pytrees.unflatten(carry_shape, last), pytrees.unflatten(output_shapes[-1], stacked)


def by_rows(graph: Graph, sequence: Operand) -> Operand:
    """With a dense first level, under which each slice lies in one piece."""
    if not sequence.is_sparse or len(sequence.shape) == 1:
        return densified(graph, sequence)
    rank = len(sequence.shape)
    return in_format(graph, sequence, plain_format(range(rank), [Dense(), *[Compressed()] * (rank - 1)]))


def stackable(graph: Graph, output: Operand) -> Operand:
    return in_format(graph, output, appendable_format(graph, output)) if output.is_sparse else densified(graph, output)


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
