"""Emits a program's steps in order, for any backend, and gives each buffer back as soon as it is dead."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.graph.nodes import Node
from sparsa.compiler.graph.passes.renumbering import OrderOf
from sparsa.compiler.graph.passes.split_conversions import PermuteValues
from sparsa.compiler.graph.views import Concatenate, View
from sparsa.compiler.loop.loop_expressions import NULL, ZERO, Expression, as_index
from sparsa.compiler.lower.binding import Binder
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.permutations import concatenate, permute_values
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.schedule.sequence import Nest, Scheduled
from sparsa.compiler.schedule.space import part_format
from sparsa.compiler.scheduling import Step
from sparsa.storage.handle import PartView

N = TypeVar("N", bound=Node)


class Lowerings:
    """A backend's lowering for each kind of node. Its `name` is that of the module with a `lowered_in` node's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._by_kind: dict[type, Callable[[Any, Any], None]] = {
            View: _view,
            OrderOf: _order_of,
            PermuteValues: permute_values,
            Concatenate: concatenate,
        }

    def register(self, kind: type[N], lower: Callable[[Any, N], None]) -> None:
        """`lower(frame, node)` does the work, and gives each of the node's results a buffer."""
        self._by_kind[kind] = lower

    def find(self, node: Node) -> Callable[[Any, Any], None] | None:
        if node.lowered_in:
            importlib.import_module(f"{node.lowered_in}.{self.name}")
        return next((self._by_kind[kind] for kind in type(node).__mro__ if kind in self._by_kind), None)


class StepEmitter(Binder):
    lowerings: Lowerings

    def launch(self, nest: Nest) -> None:
        raise NotImplementedError

    def emit(self, node: Node) -> None:
        lower = self.lowerings.find(node)
        assert lower is not None
        lower(self.frame, node)

    def run(self, steps: Sequence[Step], outputs: Sequence[Operand]) -> None:
        outside = list(self.frame.owned)
        last = {operand: number for number, step in enumerate(steps) for operand in step.operands}
        for number, step in enumerate(steps):
            if isinstance(step, Nest):
                self.launch(step)
            else:
                self.emit(step)
            self.derive_sizes()
            _release_unread(self.frame, {*outputs, *(operand for operand in last if last[operand] > number)}, outside)


def _release_unread(frame: Frame, needed: set[Operand], outside: Sequence[Expression]) -> None:
    """The next kernel then gets them while they are warm."""
    live = {id(array) for operand in needed if operand in frame.buffers for array in frame.buffers[operand].arrays}
    live.update(map(id, outside))
    for owned in [owned for owned in frame.owned if id(owned) not in live]:
        if any(array is owned for buffer in reversed(frame.buffers.values()) for array in buffer.arrays):
            frame.release(owned)


def _view(frame: Frame, step: View) -> None:
    operand = step.result
    values = frame.buffers[step.source].values if operand.has_values else None
    if operand.pattern_owner is None:
        frame.buffers[operand] = Buffer(values, frame.packed_strides(operand))
    else:
        frame.buffers[operand] = Buffer(values, (), _shared_parts(frame, operand, *operand.pattern_owner))


def _order_of(frame: Frame, step: OrderOf) -> None:
    array = frame.part(step.source, 0).orders[step.dimension][step.is_inverse]
    frame.buffers[step.result] = Buffer(array, frame.packed_strides(step.result))


def result_layout(frame: Frame, stage: Scheduled) -> tuple[Buffer, tuple[Expression, ...]]:
    """A result's buffer without its values, and their shape."""
    operand, source = stage.result, stage.source
    if source is None:
        return Buffer(None, frame.packed_strides(operand)), frame.shape(operand)
    own = stage.initial.target.indices
    dimensions = [own.index(index) if index in own else -1 for index in source.indices]
    parts = _shared_parts(frame, operand, source.operand, dimensions)
    return Buffer(None, (), parts), (sum((part.value_count for part in parts), ZERO),)


def _shared_parts(frame: Frame, operand: Operand, owner: Operand, dimensions: Sequence[int]) -> tuple[PartView, ...]:
    """The owner's deciding levels, then the operand's own dense ones. `dimensions` maps the owner's to its own."""
    parts, shape = [], frame.shape(operand)
    for number, view in enumerate(frame.buffers[owner].parts):
        format = part_format(operand, number)
        levels = list(view.levels[: deciding_depth(format)])
        for coordinate in format.coordinates[len(levels) :]:
            extent = as_index(coordinate.extent(shape))
            levels.append(LevelView(levels[-1].size * extent, ZERO, NULL, NULL, NULL, extent))
        parts.append(PartView(tuple(levels), {dimensions[d]: order for d, order in view.orders.items()}))
    return tuple(parts)
