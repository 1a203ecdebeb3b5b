"""Values that may come from one of two places: a loop's carries, and the results of a branch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.formats.format import AnyFormat, plain_format, stores_only_entries, with_levels
from sparsa.compiler.formats.levels import Compressed, Dense
from sparsa.compiler.graph.format_changes import convert, decide_widths, storage_order
from sparsa.compiler.graph.nodes import Graph, Link
from sparsa.compiler.graph.result_formats import is_buildable
from sparsa.compiler.graph.views import copy, densified, on_pattern
from sparsa.compiler.notation.expressions import Access, Operand, everywhere, indices_for
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.promotion import Kind, promote
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing import pytrees
from sparsa.tracing.body_trace import BodyTrace
from sparsa.tracing.guard_evaluation import size_evaluator
from sparsa.tracing.terms import Term
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import stored_values_of
from sparsa.tracing.tracer import TensorTracer, Tracer
from sparsa.transforms.scan_node import carried

Values = list[TensorTracer]
Body = Callable[[Values, Values], tuple[Sequence[Any], Sequence[Any]]]  # (carries, slices) -> (carries, outputs)


def with_traced_bools(tree: Any) -> Any:
    """Python's bools are static in a tree, and NumPy's are values."""

    def swapped(shape: pytrees.Shape) -> pytrees.Shape:
        if pytrees.is_leaf(shape):
            return shape
        kind, keys, parts = shape
        if kind == "static":
            return pytrees.static(np.bool_(parts)) if keys is bool else shape
        return kind, keys, tuple(map(swapped, parts))

    leaves: list[Any] = []
    return pytrees.unflatten(swapped(pytrees.flatten(tree, leaves)), iter(leaves))


def _unsized(format: AnyFormat) -> AnyFormat:
    return with_levels(format, lambda _, level: replace(level, index=None) if level.stores_coordinates else level)


def appendable_format(graph: Graph, operand: Operand, keeps_blocks: bool = True) -> AnyFormat:
    """A format that kernels append to, and that holds the same entries: its own if that will do."""
    format, indices = _unsized(operand.format), everywhere(operand)
    if is_buildable(format) and (keeps_blocks or stores_only_entries(format)):
        return format
    order = [*map(indices.index, storage_order(Access(operand, indices)))]
    has_rows = len(order) == 2 and graph.is_at_most(operand.shape[order[0]], heuristics.MOST_DENSE_ROWS)
    return plain_format(order, [Dense() if has_rows else Compressed(), *[Compressed()] * (len(order) - 1)])


def in_format(graph: Graph, operand: Operand, format: AnyFormat) -> Operand:
    """With values, even if it is a pattern."""
    if operand.format != decide_widths(graph, format, operand.shape):
        operand = convert(graph, operand, format)
    return operand if operand.has_values else copy(graph, operand)


class Form(NamedTuple):
    """How such a value is held. It is a dense array; or the values on the pattern of `like`, which never changes; or,
    with a `format`, a whole tensor. Its `kind` is that of a `Term`, so a Python number stays weak.
    """

    kind: Kind | None
    like: Operand | None = None
    format: AnyFormat | None = None

    @staticmethod
    def of(value: Tracer) -> Form:
        return Form(value.kind, value.operand if isinstance(value, TensorTracer) and value.is_sparse else None)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64) if self.kind is None else promote(self.kind)

    def joined(self, graph: Graph, other: Tracer) -> Form:
        """The form that holds another value too, if it `takes` its kind. Dense with sparse is dense."""
        kind, theirs = self.kind, Form.of(other)
        if not isinstance(kind, np.dtype) and theirs.kind is not None and theirs.takes(kind):
            kind = theirs.kind
        if self.like is None or (operand := theirs.like) is None:
            return Form(kind)
        if self.format is None and (operand.structure, operand.format) == (self.like.structure, self.like.format):
            return Form(kind, self.like)
        if self.format is not None and (stores_only_entries(self.format) or self.format == _unsized(operand.format)):
            return Form(kind, self.like, self.format)
        return Form(kind, self.like, appendable_format(graph, operand, operand.format == self.like.format))

    def takes(self, kind: Kind | None) -> bool:
        """Whether a value of that kind has this dtype, or is a Python number or a pattern that adopts it."""
        if kind is None or self.kind is None:
            return kind is None
        return promote(kind, self.dtype) == self.dtype if isinstance(kind, type) else kind == self.dtype

    def held(self, trace: Trace, value: Tracer) -> Operand:
        """What stands for a value in a node."""
        graph = trace.graph
        if not (isinstance(value, TensorTracer) and value.dtype == self.dtype):
            indices = indices_for(value.sizes)
            value = trace.define(indices, Term(self.dtype, value.at(indices).as_type))
        if self.like is None:
            return densified(graph, value.operand)
        if self.format is not None:
            return in_format(graph, value.operand, self.format)
        return stored_values_of(value).operand

    def value(self, trace: Trace, held: Operand) -> TensorTracer:
        is_values = self.like is not None and self.format is None
        operand = on_pattern(trace.graph, held, self.like) if self.like and is_values else held
        return TensorTracer(trace, operand, self.kind)

    def result(self, trace: Trace, held: Operand) -> TensorTracer:
        """As `value`, and back in the format that it came in, unless that has blocks, or is a vector's."""
        if self.like and self.format and held.format != (format := self.like.format):
            if stores_only_entries(format) and len(held.shape) > 1:
                held = convert(trace.graph, held, public_format(self.like))
        return self.value(trace, held)


class TracedLoop(NamedTuple):
    """`inner` is the trace of the body, which gives the next carries, `ends`, and the `outputs`."""

    inner: Trace
    forms: list[Form]
    links: list[Link]
    ends: list[Operand]
    outputs: Sequence[Any]


def trace_loop(
    trace: Trace, name: str, body: Body, init: Sequence[Any], labels: Sequence[str], slices: Sequence[Link] = ()
) -> TracedLoop:
    """Traces the body again until the carries' forms hold what it gives. `labels` name the carries in errors."""
    starts = [trace.lift(value) for value in init]
    forms = [*map(Form.of, starts)]
    while True:
        links = [carried(trace.graph, form.held(trace, start)) for form, start in zip(forms, starts)]
        random_state = trace.random_state()
        with BodyTrace(trace, [link.inner for link in (*links, *slices)]).active() as inner:
            given = [form.value(inner, link.inner) for form, link in zip(forms, links)]
            returned, outputs = body(given, [TensorTracer(inner, link.inner) for link in slices])
            afters = [inner.lift(value) for value in returned]
        if trace.random_state() != random_state:
            raise SparsaValueError(
                f"{name}'s body draws random numbers in Python, which runs only once, so every step would get the "
                "same ones. Draw them beforehand, and pass them as scan's xs."
            )
        for start, after, label in zip(starts, afters, labels):
            _require_same_shape(f"{name}'s {label}", start, after)
        joined = [form.joined(trace.graph, after) for form, after in zip(forms, afters)]
        if all(new.kind is old.kind and new == old for new, old in zip(joined, forms)):  # to NumPy, float64 == float
            break
        forms = joined
    for form, after, label in zip(forms, afters, labels):
        if not form.takes(after.kind):
            raise SparsaTypeError(
                f"{name}'s {label} is {form.dtype}, and then {after.dtype}. Its dtype cannot change: cast with astype"
            )
    ends = [form.held(inner, after) for form, after in zip(forms, afters)]
    for end, link in zip(ends, links):  # the counts of stored values
        for size, other in zip(end.shape, link.inner.shape):
            size.unify(other)
    return TracedLoop(inner, forms, links, ends, outputs)


def shape_text(value: Tracer) -> str:
    """A size that only the program finds, such as an entry count, has no example to show."""
    graph = value._trace.root.graph
    sizes = [str(size.example) if size_evaluator(graph, size) else "?" for size in value.sizes]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def _require_same_shape(what: str, start: Tracer, after: Tracer) -> None:
    if after.example_shape != start.example_shape:
        raise SparsaValueError(
            f"{what} has shape {shape_text(start)}, and then {shape_text(after)}. Its shape cannot change"
        )
    if start.is_sparse and not after.is_sparse:
        raise SparsaTypeError(
            f"{what} is sparse, and then dense. Start it dense, with to_numpy(), or keep it sparse, with sa.on"
        )
    for size, other in zip(after.sizes, start.sizes):
        size.unify(other)
