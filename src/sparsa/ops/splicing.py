"""Selects and joins `csr` and `csc` matrices natively, at once or inside a program."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.array import sparse_interop
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import as_format
from sparsa.compiler.graph.format_changes import decide_widths
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.grouping import compress, group_by
from sparsa.compiler.graph.indirect import checked_subscript
from sparsa.compiler.graph.splices import Splice
from sparsa.compiler.graph.views import copy, densified, pattern_of
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Access, Number, Operand, Structure, apply, everywhere
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.sizes import Size
from sparsa.dispatch.dispatcher import call
from sparsa.ops.placement import needs_program
from sparsa.ops.restructuring import gathered_values
from sparsa.storage import compressed_rows
from sparsa.storage.selection import Selection
from sparsa.tracing.number_tracers import derived_size
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.traced_entries import level_coordinates_of
from sparsa.tracing.tracer import TensorTracer, Tracer


def repays_compiling(kind: str, entries: int) -> bool:
    """For a call at once. One that is made while tracing would be recorded instead."""
    return not CURRENT.get() and compressed_rows.repays_compiling(kind, entries)


def can_splice(pieces: Sequence[Any]) -> bool:
    """Whether these tensors or traced values are all `csr`, or all `csc`."""
    formats = {
        public_format(piece.operand) if isinstance(piece, TensorTracer) else getattr(piece, "format", None)
        for piece in pieces
    }
    return formats in ({sparse_interop.CSR}, {sparse_interop.CSC})


def _major_axis(x: TensorTracer) -> int:
    return int(public_format(x.operand) == sparse_interop.CSC)


def _spliced(
    trace: Trace, pieces: Sequence[TensorTracer], shape: Sequence[Size], is_direct: bool, **how: Any
) -> Tracer:
    """If it `is_direct`, the pieces have one dtype. If not, values follow by a look-up, which has a gradient."""
    graph, has_values = trace.graph, any(piece.operand.has_values for piece in pieces)
    if is_direct and has_values:
        dtype = pieces[0].dtype
        sources = [piece.operand if piece.operand.has_values else copy(graph, piece.operand) for piece in pieces]
    else:
        dtype, sources = INDEX_DTYPE if has_values else pieces[0].dtype, [pattern_of(graph, p.operand) for p in pieces]
    format, structure = public_format(pieces[0].operand), pieces[0].operand.structure
    assert structure is not None
    sized = decide_widths(graph, format, shape)
    result = Operand(graph.fresh_name(), dtype, tuple(shape), sized, Structure(structure.density), has_values)
    graph.nodes.append(Splice(result, tuple(sources), has_values and not is_direct, **how))
    if not has_values:
        return TensorTracer(trace, result, None)
    return TensorTracer(trace, result) if is_direct else gathered_values(trace, result, pieces)


def join(trace: Trace, axis: int, is_direct: bool, *pieces: Any) -> Tracer:
    shape = list(pieces[0].sizes)
    shape[axis] = functools.reduce(functools.partial(derived_size, trace, "add"), (p.sizes[axis] for p in pieces))
    for piece in pieces:
        shape[1 - axis].unify(piece.sizes[1 - axis])
    return _spliced(trace, pieces, shape, is_direct, is_side_by_side=axis != _major_axis(pieces[0]))


def take(trace: Trace, axes: tuple[int, ...], is_direct: bool, x: Any, *selectors: Tracer) -> Tracer:
    """There is a vector of ids for each of the axes."""
    graph, shape, how = trace.graph, list(x.sizes), dict[str, Operand | None]()
    for axis, selector in zip(axes, selectors):
        ids = densified(graph, trace.tensor_of(selector).operand)
        checked_subscript(graph, Access(ids, everywhere(ids)), x.sizes[axis])
        shape[axis] = ids.shape[0]
        if axis == _major_axis(x):
            how["rows"] = ids
        else:
            how["columns"] = compress(graph, group_by(graph, [ids], [x.sizes[axis]])).members
    return _spliced(trace, [x], shape, is_direct, **how)


def can_take_columns(trace: Trace, x: TensorTracer) -> bool:
    """There is an offset for each old column, and a word holds an old and a new one."""
    return trace.graph.is_at_most(x.sizes[1 - _major_axis(x)], heuristics.MOST_DENSE_ROWS)


def places_where(trace: Trace, mask: Tracer) -> Tracer:
    """The places at which a vector of booleans holds. The program learns how many there are."""
    graph, (place,) = trace.graph, everywhere(trace.tensor_of(mask).operand)
    keys = define(graph, [place], apply("where", mask.at([place]).expression, place, Number(INDEX_DTYPE, -1)))
    pattern = compress(graph, group_by(graph, [keys], mask.sizes), as_format("row_sparse", 1)).pattern
    assert pattern is not None
    return level_coordinates_of(trace, TensorTracer(trace, pattern), 0)


def selected(x: Tensor, selection: Selection) -> Tensor | None:
    """`x[key]` at once. None unless the key chooses rows and columns apart, and there is enough to do."""
    selectors, origins, shape = selection
    if len(shape) != 2 or not can_splice([x]) or any(kind == "new" for kind, _ in origins):
        return None
    axes, vectors, major = [], [], int(x.format == sparse_interop.CSC)
    for axis, (selector, (kind, number)) in enumerate(zip(selectors, origins)):
        if isinstance(selector, range):
            if (kind, number) != ("range", axis):
                return None
            if selector == range(x.shape[axis]):
                continue
        elif kind != "array" or not selector.size == selector.shape[number] == shape[axis]:
            return None
        axes.append(axis)
        vectors.append(selector)
    is_section = axes == [major] and isinstance(vectors[0], range) and vectors[0].step == 1
    if not axes or is_section or (1 - major in axes and x.shape[1 - major] > heuristics.MOST_DENSE_ROWS):
        return None
    if not repays_compiling(f"take {axes}", x._pattern.value_count * shape[major] // max(x.shape[major], 1) * 8):
        return None
    ids = (np.arange(own.start, own.stop, own.step) if isinstance(own, range) else own.reshape(-1) for own in vectors)
    result: Tensor = call(take, (tuple(axes), not needs_program(x)), (x, *ids))
    return result
