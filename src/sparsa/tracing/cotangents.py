"""Cotangents and tangents in the form that users get and give them."""

from typing import Any

from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.views import copy, densified
from sparsa.compiler.notation.expressions import Access, Number, Operand, cast, everywhere
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.presence import masked, presence
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing.trace import Trace


def in_form_of(trace: Trace, cotangent: Operand | None, primal: Operand) -> Operand:
    """A cotangent as users get it: dense for an array, and on the pattern of a tensor."""
    graph, indices = trace.graph, everywhere(primal)
    if cotangent is None:
        return define(graph, indices, masked(presence(Access(primal, indices)), Number(primal.dtype, 0)))
    if primal.is_sparse:
        return cotangent
    dense = densified(graph, cotangent)
    return dense if primal.structure is None else convert(graph, dense, public_format(primal))


def placeholder(trace: Trace, like: Operand) -> Operand:
    """Zeros that are distinct from every other operand, to trace a linear function on."""
    return copy(trace.graph, in_form_of(trace, None, like), name=trace.graph.fresh_name())


def conformed(trace: Trace, given: Operand, like: Operand) -> Operand:
    """The same values, laid out as a `placeholder` is: in the dtype of `like`, and packed or on its pattern."""
    if not like.is_sparse:
        return densified(trace.graph, given, like.dtype)
    indices = everywhere(like)
    return define(trace.graph, indices, masked(Access(like, indices), cast(Access(given, indices), like.dtype)))


def checked_tangent(trace: Trace, value: Any, like: Operand, what: str, whose: str) -> Operand:
    """A user's tangent or cotangent, `conformed`."""
    given = trace.tensor_of(trace.lift(value, what))
    if given.example_shape != (shape := tuple(size.example for size in like.shape)):
        raise SparsaValueError(f"a {what} has shape {given.example_shape}, and its {whose} has {shape}")
    if given.dtype.kind == "c":
        raise SparsaTypeError(f"a {what} must be real, not {given.dtype}")
    for size, other in zip(given.sizes, like.shape):
        size.unify(other)
    return conformed(trace, given.operand, like)
