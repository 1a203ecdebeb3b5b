"""The tangents and cotangents that users give, and those that only stand in for them."""

from typing import Any

from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.views import copy
from sparsa.compiler.notation.expressions import Operand
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import with_dtype
from sparsa.transforms.scan_node import on_pattern_of


def placeholder(graph: Graph, like: Operand) -> Operand:
    """Zeros that are distinct from every other operand, to trace a linear function on."""
    return copy(graph, on_pattern_of(graph, None, like), name=graph.fresh_name())


def checked_tangent(trace: Trace, value: Any, like: Operand, what: str, whose: str) -> Operand:
    """A user's tangent or cotangent, with the dtype and the layout of a `placeholder`."""
    given = trace.tensor_of(trace.lift(value, what))
    if given.example_shape != (shape := tuple(size.example for size in like.shape)):
        raise SparsaValueError(f"a {what} has shape {given.example_shape}, and its {whose} has {shape}")
    if given.dtype.kind == "c":
        raise SparsaTypeError(f"a {what} must be real, not {given.dtype}")
    for size, other in zip(given.sizes, like.shape):
        size.unify(other)
    given = given if given.dtype == like.dtype else trace.tensor_of(with_dtype(trace, like.dtype, given))
    return on_pattern_of(trace.graph, given.operand, like)
