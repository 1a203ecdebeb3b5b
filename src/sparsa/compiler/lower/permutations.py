"""Lowers the nodes that only move values: each element of the result is worked out from its own position."""

from __future__ import annotations

from sparsa.compiler.graph.passes.split_conversions import PermuteValues
from sparsa.compiler.graph.views import Concatenate
from sparsa.compiler.loop.compensated import double_precision
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Constant,
    Expression,
    Load,
    as_index,
    cast,
    maximum,
    offset,
    product,
    select,
)
from sparsa.compiler.loop.types import BOOL, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Buffer, Frame


def permute_values(frame: Frame, node: PermuteValues) -> None:
    count, stored = frame.value_count(node.pattern), type_of(node.result.dtype)
    values = frame.allocate(stored, [count], node.result.name) if node.result.has_values else None
    frame.buffers[node.result] = Buffer(values, (), frame.buffers[node.pattern].parts)
    if values is not None:
        with frame.each("permute", count) as place:
            frame.builder.store(values, place, _value_at(frame, node, place))


def _value_at(frame: Frame, node: PermuteValues, place: Expression) -> Expression:
    builder, stored, old = frame.builder, type_of(node.result.dtype), frame.buffers[node.source].values
    if node.tables[0].is_sparse:  # a row for each position, which lists those that are summed there
        members = frame.part(node.tables[0], 0).levels[1]
        sources, runs = members.coordinates, [members.offsets, offset(members.offsets, 1)]
    else:
        sources, *runs = (frame.buffers[table].data for table in node.tables)
    wide = double_precision(stored) if runs else arithmetic_type(stored)

    def element(position: Expression, is_stored: Expression) -> Expression:
        return (
            select(is_stored, Constant(wide, 1), 0)
            if old is None
            else cast(Load(stored, old, position, is_stored), wide)
        )

    if not runs:
        position = builder.let(as_index(sources[place]), "position")
        return cast(element(position, position >= 0), stored)
    total = builder.variable(Constant(wide, 0), "total")
    with builder.loop(runs[0][place], runs[1][place]) as member:
        term = element(as_index(sources[member]), TRUE)
        builder.assign(total, total | term if wide == BOOL else total + term)
    return cast(total, stored)


def concatenate(frame: Frame, node: Concatenate) -> None:
    values, start, builder = frame.allocate_array(node.result), ZERO, frame.builder
    pitch = product(frame.shape(node.result)[node.axis :])
    for piece in node.pieces:
        data, run = frame.buffers[piece].data, product(frame.shape(piece)[node.axis :])
        if not node.axis:
            frame.copy(offset(values, start), data, run)
        else:
            with frame.each("concatenate", frame.value_count(piece)) as place:
                builder.store(values, start + place + place // maximum(run, 1) * (pitch - run), data[place])
        start += run
