"""Cotangents in the form that users get them."""

from sparsa.frontend.tracing import Trace
from sparsa.graph.conversion import convert
from sparsa.graph.define import define
from sparsa.graph.printer import public_format
from sparsa.graph.views import densified, everywhere
from sparsa.notation.expressions import Access, Number, Operand
from sparsa.notation.presence import masked, presence


def in_form_of(trace: Trace, cotangent: Operand | None, primal: Operand) -> Operand:
    """A cotangent as users get it: dense for an array, and on the pattern of a tensor."""
    graph, indices = trace.graph, everywhere(primal)
    if cotangent is None:
        return define(graph, indices, masked(presence(Access(primal, indices)), Number(primal.dtype, 0)))
    if primal.is_sparse:
        return cotangent
    dense = densified(graph, cotangent)
    return dense if primal.structure is None else convert(graph, dense, public_format(primal))
