"""Cotangents in the form that users get them."""

from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import Access, Number, Operand, everywhere
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.presence import masked, presence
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
