"""`cond`: a differentiable branch on a computed condition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array.type_aliases import PyTree
from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.nodes import Backward, Cond, Graph
from sparsa.compiler.graph.views import densified, on_pattern, reshaped, set_outputs
from sparsa.compiler.notation.expressions import Access, Operand, everywhere
from sparsa.compiler.notation.presence import pattern_root
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing import pytrees
from sparsa.tracing.body_trace import BodyTrace
from sparsa.tracing.nesting import nested
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import Tracer
from sparsa.transforms.carries import Form, appendable_format, shape_text, with_traced_bools
from sparsa.transforms.jit import run_traced
from sparsa.transforms.scan_node import as_array, fresh_like, on_pattern_of


def cond(p: Any, f: Callable[..., PyTree], g: Callable[..., PyTree], *operands: PyTree) -> PyTree:
    """Gives `f(*operands)` if `p` holds, and else `g(*operands)`. Both are traced, and only one runs.

    It can be differentiated, and the branch that does not run has no part in the gradient.

    Parameters
    ----------
    p
        One boolean, or a number that counts as true unless it is zero.
    f, g
        They return the same shapes and dtypes, nested alike. Sparse results may have different patterns.
    *operands
        Arrays, numbers and sparse tensors, or trees of them.

    Returns
    -------
    object
        What the chosen function returns. A result that is dense in either branch is dense.

    Examples
    --------
    >>> clipped = sa.jit(lambda x: sa.cond(sa.norm(x) > 1, lambda x: x / sa.norm(x), lambda x: x, x))
    >>> clipped(np.array([3.0, 4]))
    array([0.6, 0.8])
    """
    if wrong := [function for function in (f, g) if not callable(function)]:
        raise SparsaTypeError(f"cond's branches must be functions, not {type(wrong[0]).__name__}")
    if p is None or isinstance(p, tuple | list | dict | str):
        raise SparsaTypeError(f"cond's predicate must be one boolean, not {type(p).__name__}")
    trace = CURRENT.get()
    if trace is None:
        return run_traced(lambda p, operands: cond(p, f, g, *operands), with_traced_bools(p), operands)
    return _cond(trace, trace.tensor_of(p), (f, g), operands)


@nested("cond")
def _cond(trace: Trace, p: Any, functions: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> PyTree:
    if p.ndim:
        raise SparsaTypeError(
            f"cond's predicate must be one boolean, and has shape {p.example_shape}; sa.where chooses by element"
        )
    predicate = densified(trace.graph, p.operand, np.dtype(bool))
    inners, sides, labels, shape = [BodyTrace(trace), BodyTrace(trace)], list[list[Tracer]](), list[str](), None
    for inner, function in zip(inners, functions):
        with inner.active():
            returned, leaves = with_traced_bools(function(*pytrees.tree_map(inner.lift, operands))), list[Any]()
            if shape is None:
                shape = pytrees.flatten(returned, leaves, labels, "result")
            elif not pytrees.flatten_like(returned, shape, leaves):
                raise SparsaTypeError("cond's branches must return results that are nested alike")
            sides.append([inner.lift(leaf) for leaf in leaves])
    forms = [_joined(trace.graph, *triple) for triple in zip(labels, *sides)]
    own = {result for inner in inners for node in inner.graph.nodes for result in node.results}
    for number, (_, like, format) in enumerate(forms):
        if like and not format and pattern_root(Access(like, everywhere(like))).operand in own:  # each converts it
            forms[number] = forms[number]._replace(format=appendable_format(trace.graph, like))
    for inner, side in zip(inners, sides):
        set_outputs(inner.graph, [form.held(inner, value) for form, value in zip(forms, side)])
    made = add_cond(trace.graph, predicate, [inner.graph for inner in inners])
    return pytrees.unflatten(shape, (form.result(trace, result) for form, result in zip(forms, made)))


def _joined(graph: Graph, label: str, first: Tracer, second: Tracer) -> Form:
    if first.example_shape != second.example_shape:
        raise SparsaValueError(
            f"cond's {label} has shape {shape_text(first)} in one branch, and {shape_text(second)} in the other"
        )
    for size, other in zip(first.sizes, second.sizes):
        size.unify(other)
    form = Form.of(first).joined(graph, second)
    if not form.takes(second.kind):
        raise SparsaTypeError(
            f"cond's {label} has the dtype {first.dtype} in one branch, and {second.dtype} in the other; "
            "cast one with astype"
        )
    return form


class Branch(Cond):
    """Its gradient is another branch on the same predicate, over extensions of its two graphs."""

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        graph, inputs = backward.graph, [*filter(backward.wants, self.borrowed)]
        shapes = [as_array(graph, operand).shape for operand in inputs]
        branches, found = [*map(graph.nested, self.branches)], []
        for branch in branches:
            ends = zip(branch.outputs, cotangents)
            seeds = {end: on_pattern_of(branch, given, end) for end, given in ends if given}
            found.append(backpropagate(branch, 0, seeds, inputs))
        reached = [number for number, parts in enumerate(zip(*found)) if any(parts)]
        for branch, parts in zip(branches, found):
            own = {number: on_pattern_of(branch, parts[number], inputs[number]) for number in reached}
            set_outputs(branch, [reshaped(branch, p, shapes[n]) if p.is_sparse else p for n, p in own.items()])
        for number, part in zip(reached, add_cond(graph, self.predicate, branches)):
            operand = inputs[number]
            backward.add(operand, on_pattern(graph, part, operand) if operand.is_sparse else part)


def add_cond(graph: Graph, predicate: Operand, branches: Sequence[Graph]) -> tuple[Operand, ...]:
    results = tuple(fresh_like(graph, output) for output in branches[0].outputs)
    if any(result in graph.measured for branch in branches for node in branch.all_nodes() for result in node.results):
        graph.measured += results  # their sizes may be ones that only a branch finds
    graph.nodes.append(Branch(predicate, tuple(branches), results))
    return results
