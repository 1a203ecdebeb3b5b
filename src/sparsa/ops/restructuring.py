"""Structural operations on sparse tensors under a trace.

Python applies the operation to tensors whose values number their own positions. That gives the new
pattern, and where each of its values comes from. The values then move by a look-up, which fuses and
differentiates like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from sparsa import heuristics
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import AnyFormat, is_plain, may_repeat, parts_of, stores_only_entries
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.format_changes import decide_widths, patterns_at_hand
from sparsa.compiler.graph.views import densified, pattern_of
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Access, Operand, Structure, everywhere
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.sizes import Size
from sparsa.ops import dense_indexing
from sparsa.ops.placement import as_program, needs_program
from sparsa.storage.conversion import dense_pattern
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.structure import default_format
from sparsa.tracing.number_tracers import LiteralTracer
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.traced_entries import stored_values_of, with_stored_values
from sparsa.tracing.tracer import TensorTracer, Tracer


def _is_listed(format: AnyFormat) -> bool:
    """Whether every position is an entry, whatever the pattern."""
    has_padding = any(level.has_padding for level in parts_of(format)[0].levels)
    return is_plain(format) and stores_only_entries(format) and not has_padding


@dataclass(frozen=True, eq=False)
class Restructure(HostCallback):
    """Its inputs are so many `sources`, and then the arguments, unless those are `written` in the program.

    Unless the arguments are arrays, it keeps its last answer for each pattern.
    """

    name: str
    operation: Callable[..., Any]
    format: AnyFormat
    sources: int
    written: tuple[Any, ...] | None

    @property
    def label(self) -> str:
        return self.name

    @property
    def is_cached(self) -> bool:
        return self.written is not None

    @functools.cached_property
    def _known(self) -> WeakKeyDictionary[Pattern, tuple[object, list[Stored]]]:
        return WeakKeyDictionary()

    def run(self, *given: Any) -> list[Stored]:
        sources, arguments = given[: self.sources], [*given[self.sources :], *map(np.asarray, self.written or ())]
        if any(argument.ndim for argument in arguments):
            return self._apply(sources, arguments)
        patterns = [source.pattern for source in sources if isinstance(source, Stored)]
        question = (
            [(pattern.identity, pattern.format, pattern.shape) for pattern in patterns[1:]],
            [source.shape for source in sources if not isinstance(source, Stored)],
            [argument.item() for argument in arguments],
        )
        asked, answer = self._known.get(patterns[0], (None, []))
        if asked != question:
            answer = self._apply(sources, arguments)
            if answer[0].pattern is not patterns[0]:  # which would never be freed
                self._known[patterns[0]] = question, answer
        return answer

    def _apply(self, sources: Sequence[Any], arguments: Sequence[Any]) -> list[Stored]:
        numbered, first = [], 0
        for source in sources:
            pattern = source.pattern if isinstance(source, Stored) else dense_pattern(source.shape)
            tensor = Tensor._of(pattern, np.arange(first, first := first + pattern.value_count))
            listed = default_format(tensor.ndim, may_repeat(pattern.format), dense_rows=False)
            numbered.append(tensor if pattern.format == self.format or pattern.is_array else tensor.asformat(listed))
        result = self.operation(*numbered, *arguments).asformat(self.format)
        return [Stored(result._pattern, result._stored_values())]


def restructured_format(trace: Trace, sources: Sequence[TensorTracer], shape: Sequence[Size]) -> AnyFormat:
    format = public_format(sources[0].operand)
    if len(sources) == 1 and format.ndim == len(shape) and _is_listed(format):
        return format
    repeats = any(may_repeat(source.operand.format) for source in sources)
    return default_format(len(shape), repeats, trace.graph.is_at_most(shape[0], heuristics.MOST_DENSE_ROWS))


def is_looked_up(trace: Trace, x: TensorTracer, arguments: Sequence[Tracer]) -> bool:
    """Whether Python would restructure it only once for each pattern, and before the call."""
    at_hand = patterns_at_hand(trace.root.graph)
    return x.operand.structure in at_hand and all(isinstance(argument, LiteralTracer) for argument in arguments)


def restructure(
    trace: Trace,
    label: str,
    operation: Callable[..., Any],
    tensors: Sequence[Tracer],
    shape: Sequence[Size],
    arguments: Sequence[Tracer] = (),
) -> Tracer:
    """`operation(*tensors, *arguments)` takes the arguments as NumPy arrays, and gives a tensor of this shape."""
    graph = trace.graph
    sources = [t if isinstance(t, TensorTracer) and t.is_sparse else dense_indexing.as_array(trace, t) for t in tensors]
    format = restructured_format(trace, sources, shape)
    numbers = Operand(graph.fresh_name(), INDEX_DTYPE, tuple(shape), decide_widths(graph, format, shape), Structure())

    read = [pattern_of(graph, s.operand) if s.is_sparse else densified(graph, s.operand) for s in sources]
    written = None
    if len(sources) == 1 and all(isinstance(argument, LiteralTracer) for argument in arguments):
        written = tuple(argument.example for argument in arguments if isinstance(argument, LiteralTracer))
    else:
        read += (densified(graph, trace.tensor_of(argument).operand) for argument in arguments)
    graph.nodes.append(Restructure((numbers,), tuple(read), label, operation, format, len(sources), written))
    return gathered_values(trace, numbers, sources)


def gathered_values(trace: Trace, numbers: Operand, sources: Sequence[TensorTracer]) -> Tracer:
    """The tensor whose values are the sources', end to end, at the positions that `numbers` holds."""
    flat = [stored_values_of(source) if source.is_sparse else source.reshape(-1) for source in sources]
    values = flat[0] if len(flat) == 1 else dense_indexing.concatenate(trace, flat, 0)
    places = stored_values_of(TensorTracer(trace, numbers)).operand
    moved = trace.define(indices := everywhere(places), values.at([Access(places, indices)]))
    return with_stored_values(TensorTracer(trace, numbers), moved)


def structural(move: Callable[..., ValuePermutation]) -> Callable[..., Any]:
    """Makes a method of sparse tensors from a function that takes a pattern and integers, and keeps the shape.

    The method works at once, under a trace, in autograd and on a GPU.
    """

    @functools.wraps(move)
    def method(x: Any, *numbers: Any) -> Any:
        if trace := CURRENT.get():
            x = trace.lift(x)
            return restructure(trace, move.__name__, method, [x], x.sizes, [trace.lift(number) for number in numbers])
        if needs_program(x):
            return as_program(method, [x], *numbers)
        return x._moved(move(x._pattern, *map(int, numbers)))

    return method
