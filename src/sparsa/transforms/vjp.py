"""`vjp`: a function's value, and the function that multiplies a vector by its Jacobian from the left."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.copying import Copier, Subgraph
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.views import copy, densified
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.notation.sizes import Size
from sparsa.dispatch.dispatcher import call
from sparsa.dispatch.programs import Programs
from sparsa.errors import SparsaTypeError
from sparsa.tracing import pytrees
from sparsa.tracing.cotangents import in_form_of
from sparsa.tracing.nesting import nested
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.traced_entries import ones_on
from sparsa.tracing.tracer import TensorTracer, Tracer
from sparsa.transforms.grad import call_watching, split_aux
from sparsa.transforms.jit import run_traced
from sparsa.transforms.tangents import checked_tangent, placeholder


def vjp(f: Callable[..., PyTree], *primals: PyTree, has_aux: bool = False) -> tuple[Any, ...]:
    """The value of `f` at `primals`, and the function that takes a cotangent of that value back to theirs.

    Parameters
    ----------
    f
        A function of Sparsa's operators, that returns an array or a tree of them.
    *primals
        Its arguments.
    has_aux
        Whether `f` returns a pair, whose second item is passed through.

    Returns
    -------
    tuple
        `(value, pull_back)`; with `has_aux`, `(value, pull_back, aux)`. `pull_back` takes one cotangent, nested and
        shaped as the value, and gives a tuple with one for each primal. A sparse primal's has its pattern, and an
        integer's is zero.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> value, pull_back = sa.vjp(lambda x: A @ x, np.array([1.0, 2, 3]))
    >>> pull_back(np.array([1.0, 10]))
    (array([ 1., 30.,  2.]),)
    """
    if not callable(f):
        raise SparsaTypeError(f"vjp takes a function, not {type(f).__name__}")
    if trace := CURRENT.get():
        value, backward, aux = _linearized(trace, f, primals, has_aux)
        return value, functools.partial(_pull_back_traced, backward, TensorTracer(trace, backward.anchor)), *aux
    recordings: list[_Recording] = []

    def record(*traced: Any) -> Any:
        trace = CURRENT.get()
        assert trace is not None
        value, backward, aux = _linearized(trace, f, traced, has_aux)
        recordings.append(_Recording(trace.graph, backward))
        return value, aux, [_saved(TensorTracer(trace, operand)) for operand in recordings[-1].inputs]

    value, aux, saved = run_traced(record, *primals)
    return value, _PullBack(recordings[-1], saved), *aux


class _Backward(NamedTuple):
    """`linear` takes the cotangents of the outputs, and gives those of the primals. `anchor` is any traced operand."""

    linear: Subgraph
    value_shape: pytrees.Shape
    primal_shape: pytrees.Shape
    anchor: Operand

    def leaves(self, cotangent: Any) -> list[Any]:
        if not pytrees.flatten_like(cotangent, self.value_shape, leaves := list[Any]()):
            raise SparsaTypeError("the cotangent must be nested as the function's value is")
        return leaves

    def apply(self, trace: Trace, leaves: Sequence[Any]) -> Any:
        given = [
            checked_tangent(trace, leaf, like, "cotangent", "value") if is_inexact(like.dtype) else like
            for leaf, like in zip(leaves, self.linear.inputs)
        ]
        found = self.linear.inline(trace.graph, given)
        return pytrees.unflatten(self.primal_shape, (TensorTracer(trace, operand) for operand in found))


def transposed(trace: Trace, start: int, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> Subgraph:
    """The backward pass of the nodes from `start` on, as a function of the outputs' cotangents."""
    graph = trace.graph
    seeds = {copy(graph, output): placeholder(graph, output) for output in outputs}
    middle, real = len(graph.nodes), [operand for operand in inputs if is_inexact(operand.dtype)]
    found = dict(zip(real, backpropagate(graph, start, seeds, real)))
    cotangents = [in_form_of(trace, found.get(operand), operand) for operand in inputs]
    return Subgraph.between([*seeds.values()], graph.nodes[middle:], cotangents)


@nested("grad")
def _linearized(
    trace: Trace, f: Callable[..., Any], primals: Sequence[Any], has_aux: bool
) -> tuple[Any, _Backward, tuple[Any, ...]]:
    returned, points, start = call_watching(trace, f, primals, range(len(primals)), takes_integers=True)
    (value, aux), inputs, outputs = split_aux(returned, has_aux), list[TensorTracer](), list[Any]()
    shapes = pytrees.flatten(value, outputs), pytrees.flatten(tuple(points.values()), inputs)
    if not any(is_inexact(own.dtype) for own in inputs):
        raise SparsaTypeError("derivatives are taken with respect to real floats, and primals holds none")
    operands = [trace.tensor_of(output).operand for output in outputs]
    linear = transposed(trace, start, [own.operand for own in inputs], operands)
    return value, _Backward(linear, *shapes, inputs[0].operand), aux


def _pull_back_traced(backward: _Backward, anchor: Tracer, cotangent: PyTree) -> PyTree:
    trace = CURRENT.get() or Trace()
    trace.lift(anchor)  # raises if the function that called `vjp` has returned
    return backward.apply(trace, backward.leaves(cotangent))


def _saved(tensor: TensorTracer) -> Tracer:
    """As an output, it is a copy."""
    return tensor if tensor.operand.has_values else ones_on(tensor._trace, tensor)


class _Recording:
    """What a backward pass needs of a forward one that was not under a trace: the nodes, and the `inputs` they read.

    `sizes` are those that the call was given, by a shape or as a number.
    """

    def __init__(self, traced: Graph, backward: _Backward) -> None:
        self.graph = graph = traced.fork()
        self.backward, graph.outputs = backward, [*backward.linear.inputs, *backward.linear.borrowed]
        graph.drop_dead_nodes()
        read = {*graph.reads(), *graph.measured}
        self.inputs = [operand for _, operand in graph.inputs if operand in read or operand.structure]
        self.sizes = [*(size for _, o in graph.inputs for size in o.shape), *(size for _, size in graph.size_arguments)]
        graph.example_arguments, graph.examples = None, {}


class _PullBack:
    """It runs the recorded nodes again, on copies of all that they read, so later changes do not reach it."""

    def __init__(self, recording: _Recording, saved: Sequence[Any]) -> None:
        self._recording, self._programs = recording, Programs()
        self._given = *saved, *(size.example for size in recording.sizes)

    def __call__(self, cotangent: PyTree) -> PyTree:
        leaves = self._recording.backward.leaves(cotangent)
        return call(_replay, (self._recording,), (*self._given, *leaves), (), self._programs)


def _replay(trace: Trace, recording: _Recording, *given: Tracer) -> Any:
    graph, old, count = trace.graph, recording.graph, len(recording.inputs)
    replaced: list[tuple[Any, Any]] = []
    for operand, value in zip(recording.inputs, given):
        new = trace.tensor_of(value).operand
        replaced += [(operand, new if new.structure else densified(graph, new, operand.dtype))]
        replaced += [(operand.structure, new.structure)] if operand.structure else []
    copier = Copier(replaced, graph, renews_sizes=True)
    lengths: list[Size] = [length.as_size("a size") for length in given[count : count + len(recording.sizes)]]
    for size, length in zip(recording.sizes, lengths):
        copier(size).unify(length)
    for operand in recording.inputs:
        for size, length in zip(operand.shape, copier(operand).shape):
            copier(size).unify(length)
    copier.add(old.nodes)
    graph.size_rules += copier(old.size_rules)
    graph.limits += copier(old.limits)
    graph.measured += copier(old.measured)
    backward: _Backward = recording.backward._replace(linear=copier(recording.backward.linear))
    return backward.apply(trace, given[count + len(lengths) :])
