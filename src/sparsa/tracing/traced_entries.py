"""A traced tensor's entries: `values`, `with_values`, `pattern`, `coords` and `nnz`."""

from __future__ import annotations

import contextvars
from typing import Any, Literal

from sparsa.array.operands import add_value
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.compiler.formats.format import as_format, conversion_target, dense_format, parts_of
from sparsa.compiler.graph.callbacks import ListEntries
from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.indirect import scatter
from sparsa.compiler.graph.nodes import SizeRule
from sparsa.compiler.graph.places import coordinates, position_count
from sparsa.compiler.graph.views import densified, on_pattern, pattern_of, reshaped, set_outputs
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Operand,
    array_operand,
    cast,
    everywhere,
    indices_for,
)
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.presence import deciding_depth, pattern_root
from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.compiler.pipeline import link, optimize
from sparsa.errors import SparsaValueError
from sparsa.storage.pattern import Pattern, Stored
from sparsa.tracing.body_trace import BodyTrace
from sparsa.tracing.number_tracers import derived_size
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer

_UNKNOWN = 1_000_003  # stands for the count of a pattern that is built inside a loop's body


def _unknown_size(trace: Trace) -> Size:
    return Size(_UNKNOWN + len(trace.graph.known))


def _example_pattern(trace: Trace, operand: Operand) -> Pattern | None:
    """The pattern in the traced call. If the program builds it, the program so far is run to see it."""
    graph = trace.graph
    assert operand.structure is not None
    example = graph.examples.get(operand.structure)
    if example is not None and len(example.shape) == len(operand.shape):
        return example
    if isinstance(trace, BodyTrace):
        root = pattern_root(Access(operand, everywhere(operand))).operand
        is_own = root in trace.given or any(root in node.results for node in graph.nodes)
        return None if is_own or len(root.shape) != len(operand.shape) else _example_pattern(trace.outer, root)
    backend = CpuBackend() if trace.is_on_cpu else trace.device_backend
    if graph.example_arguments is None or backend is None:
        return None
    flat: list[Any] = []
    patterns: list[Pattern] = []
    for value in graph.example_arguments:
        add_value(value, flat, patterns)
    start = graph.fork()
    start.nodes = [node for node in start.nodes if not node.writes]
    set_outputs(start, [pattern_of(start, operand)])
    optimize(start, backend, specialize=lambda _: None)
    executable = link(start, backend)
    with trace.untaped():
        made = contextvars.Context().run(executable.run, flat, patterns)  # its Python steps are not to be traced
    if made is None or not isinstance(made[0], Stored):
        return None
    graph.examples.setdefault(operand.structure, made[0].pattern)
    return made[0].pattern


def count_positions(pattern: Pattern) -> int:
    """The positions at the last level that decides which entries are stored."""
    return sum(part.levels[deciding_depth(own) - 1].size for part, own in zip(pattern.parts, parts_of(pattern.format)))


def _value_count(trace: Trace, operand: Operand) -> Size:
    structure, graph, (format, *_) = operand.structure, trace.graph, parts_of(operand.format)
    assert structure is not None
    if not operand.is_sparse:
        raise SparsaValueError(f"{operand.name} has a dense format; use asformat('dense') and reshape instead")
    if (key := ("positions", structure)) not in graph.known:
        example = graph.examples.get(structure) or _example_pattern(trace, operand)
        graph.known[key] = Size(count_positions(example)) if example else _unknown_size(trace)
        graph.size_rules.append(SizeRule(graph.known[key], "positions", structure))
        graph.measured.append(pattern_root(Access(operand, everywhere(operand))).operand)
    size: Size = graph.known[key]
    for coordinate in format.coordinates[deciding_depth(format) :]:
        size = derived_size(trace, "multiply", size, operand.shape[coordinate.base.dimension])
    return size


def stored_values_of(x: TensorTracer) -> TensorTracer:
    """Every position's value, padding included."""
    return TensorTracer(x._trace, reshaped(x._trace.graph, x.operand, [_value_count(x._trace, x.operand)]), x.kind)


def with_stored_values(x: TensorTracer, stored: TensorTracer) -> TensorTracer:
    stored.sizes[0].unify(_value_count(x._trace, x.operand))
    return TensorTracer(
        x._trace, on_pattern(x._trace.graph, densified(x._trace.graph, stored.operand), x.operand), stored.kind
    )


def _may_be_padded(operand: Operand) -> bool:
    """Padding, or dense levels at the end that may reach outside the shape."""
    for part in parts_of(operand.format):
        overhangs = not part.levels[-1].stores_coordinates and not all(c.is_plain for c in part.coordinates)
        if overhangs or any(level.has_padding for level in part.levels):
            return True
    return False


def _from_pattern(
    trace: Trace, x: TensorTracer, label: Literal["coords", "entry positions"], shape: tuple[Size, ...]
) -> Operand:
    """An array that is worked out once for each pattern."""

    source = pattern_of(trace.graph, x.operand)
    if (key := (label, source)) not in trace.graph.known:
        trace.graph.known[key] = array_operand(f"{x.name}.{label}", INDEX_DTYPE, shape)
        trace.graph.nodes.append(ListEntries((trace.graph.known[key],), (source,), label))
    result: Operand = trace.graph.known[key]
    return result


def _entry_positions(trace: Trace, x: TensorTracer) -> Operand:
    example = _example_pattern(trace, x.operand)
    stored = _from_pattern(trace, x, "entry positions", (Size(example.nnz) if example else _unknown_size(trace),))
    trace.graph.measured.append(stored)
    return stored


def entry_count(trace: Trace, x: TensorTracer) -> Size:
    return _entry_positions(trace, x).shape[0] if _may_be_padded(x.operand) else _value_count(trace, x.operand)


def level_coordinates_of(trace: Trace, x: TensorTracer, depth: int) -> TensorTracer:
    """One coordinate of each entry, listed natively. The pattern must be one that `has_places`."""
    count, places = entry_count(trace, x), position_count(trace.graph, x.operand)
    places.example = count.example
    count.unify(places)
    return TensorTracer(trace, coordinates(trace.graph, x.operand, depth))


def values_of(trace: Trace, x: TensorTracer) -> Tracer:
    if not x.has_pattern:
        return x.reshape(-1)  # type: ignore[no-any-return]
    if not _may_be_padded(x.operand):
        return stored_values_of(x)
    indices = everywhere(stored := _entry_positions(trace, x))
    return trace.define(indices, stored_values_of(x).at([Access(stored, indices)]))


def with_entry_values(trace: Trace, x: TensorTracer, values: Tracer) -> Tracer:
    if not x.has_pattern:
        return values.reshape(x.shape)  # type: ignore[no-any-return]
    count = entry_count(trace, x)
    if values.example_shape != (count.example,):
        is_known = x.operand.structure in trace.graph.examples
        stored = f"{count.example} entries" if is_known else "a pattern that the loop builds; build it outside"
        raise SparsaValueError(f"values has shape {values.example_shape}, and the tensor stores {stored}")
    count.unify(values.sizes[0])
    values = trace.tensor_of(values)
    if not _may_be_padded(x.operand):
        return with_stored_values(x, values)
    indices = everywhere(stored_values := _entry_positions(trace, x))
    shape = [_value_count(trace, x.operand)]
    spread = scatter(trace.graph, shape, [Access(stored_values, indices)], indices, Access(values.operand, indices))
    return with_stored_values(x, TensorTracer(trace, spread))


def ones_on(trace: Trace, x: TensorTracer) -> Tracer:
    if not x.has_pattern:  # a dense tensor may be traced as a plain array, and stores every element
        return trace.dense_pattern(x.sizes)
    owner = pattern_root(Access(x.operand, everywhere(x.operand))).operand
    return TensorTracer(trace, on_pattern(trace.graph, owner, x.operand, has_values=False), None)


def coords_of(trace: Trace, x: TensorTracer) -> Tracer:
    coords = _from_pattern(trace, x, "coords", (constant_size(x.ndim), entry_count(trace, x)))
    # The cached array is never handed out: as an output this is a copy, and otherwise it is fused away.
    return trace.define(indices := everywhere(coords), typed(Access(coords, indices)))


def converted(trace: Trace, format: Any, fill: bool, x: TensorTracer) -> Tracer:
    wanted, indices = as_format(format, x.ndim), indices_for(x.sizes)
    if wanted == dense_format(range(x.ndim)):
        return trace.define(indices, x.at(indices), format=wanted)
    if not x.is_sparse:
        raise SparsaValueError(
            "under a trace, a dense value cannot become sparse, since its pattern would depend on its values; "
            "use sa.keep(x, x != 0), or sa.on with a sparse tensor that has the pattern"
        )
    if (wanted := conversion_target(public_format(x.operand), wanted, fill)) == public_format(x.operand):
        return x
    return TensorTracer(trace, convert(trace.graph, x.operand, wanted), x.kind)


def with_dtype(trace: Trace, dtype: Any, x: Tracer) -> Tracer:
    indices = indices_for(x.sizes)
    return trace.define(indices, typed(cast(x.at(indices).expression, dtype)))
