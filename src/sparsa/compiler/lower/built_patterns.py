"""What the backends share in building patterns from ids and offsets, and in listing a pattern's coordinates."""

from __future__ import annotations

from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.graph.grouping import Bags
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.loop.loop_expressions import NULL, ONE, ZERO, Expression, cast, product
from sparsa.compiler.loop.types import INDEX, type_of
from sparsa.compiler.lower.frame import Buffer, Frame, Positions
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView


def dense_level(extent: Expression) -> LevelView:
    return LevelView(extent, ZERO, NULL, NULL, NULL, extent)


def sparse_level(size: Expression, offsets: Expression, coordinates: Expression, extent: Expression) -> LevelView:
    return LevelView(size, ZERO, offsets, NULL, coordinates, extent)


def set_levels(frame: Frame, pattern: Operand, *levels: LevelView) -> None:
    frame.buffers[pattern] = Buffer(None, (), (PartView(levels, {}),))


def allocate_bags(frame: Frame, node: Bags) -> Expression:
    """Gives the offsets to fill in."""
    (*extents, count), dtype = frame.shape(node.result), part_format(node.result, 0).levels[-1].index_dtype
    upper = [dense_level(own)._replace(size=product(extents[: depth + 1])) for depth, own in enumerate(extents)]
    offsets = frame.allocate(INDEX, [upper[-1].size + 1], "offsets")
    set_levels(frame, node.result, *upper, sparse_level(count, offsets, Positions(type_of(dtype).pointer), count))
    return offsets


class Expansion:
    """The level whose coordinates a `Coordinates` node lists. If its own array `is_ready`, nothing has to run."""

    def __init__(self, frame: Frame, node: Coordinates) -> None:
        format = part_format(node.pattern, 0)
        levels = list(zip(format.levels, frame.part(node.pattern, 0).levels))[node.depth : deciding_depth(format)]
        (self._level, self.view), self._below = levels[0], levels[1:]
        self.is_ready = not self._below and not isinstance(self.view.coordinates, Positions)
        if self.is_ready:
            frame.buffers[node.result] = Buffer(self.view.coordinates, (ONE,))
        else:
            self.values = frame.allocate_array(node.result)

    def first_place(self, position: Expression) -> Expression:
        for level, view in self._below:
            position = level.first_position(view, position)
        return position

    def coordinate(self, position: Expression) -> Expression:
        own = self.view.coordinates[position] if self._level.stores_coordinates else position % self.view.extent
        return cast(own, self.values.type.element)
