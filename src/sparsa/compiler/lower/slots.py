"""Operands whose arrays are decided at run time: a branch's results, and a loop's sparse carries and growing stacks.

Each is a packed array, or has dense and plain compressed levels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.loop_expressions import NULL, ONE, ZERO, Constant, Expression, as_index, cast, offset, product
from sparsa.compiler.loop.types import INDEX, Type, type_of
from sparsa.compiler.lower.frame import Buffer, Frame, Positions
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView


def _elements(operand: Operand) -> list[Type]:
    """The types in its arrays: the offsets and the coordinates of each compressed level, and then the values."""
    sparse = [level for level in part_format(operand, 0).levels if level.stores_coordinates]
    return [*(own for level in sparse for own in (INDEX, type_of(level.index_dtype))), type_of(operand.dtype)]


def _arrays(frame: Frame, operand: Operand) -> Iterator[tuple[Expression, Expression]]:
    """Those arrays, each with its length."""
    buffer, parents = frame.buffers[operand], ONE
    for level, view in zip(part_format(operand, 0).levels, buffer.parts[0].levels if buffer.parts else ()):
        if level.stores_coordinates:
            yield from ((view.offsets, parents + 1), (view.coordinates, view.size))
        parents = view.size
    yield buffer.data, frame.value_count(operand)


def _copy(frame: Frame, target: Expression, source: Expression, start: Expression, count: Expression) -> None:
    if isinstance(source, Positions):
        with frame.each("place", count) as place:
            frame.builder.store(target, place, cast(start + place, target.type.element))
    else:
        frame.copy(target, frame.builder.let(offset(source, start), "source"), count)


def _copy_of(frame: Frame, source: Expression, start: Expression, count: Expression) -> Expression:
    _copy(frame, target := frame.allocate(source.type.element, [count], "copy"), source, start, count)
    return target


class Slot:
    """Variables that hold an operand's arrays and their lengths. The frame owns whatever is in them."""

    def __init__(self, frame: Frame, like: Operand) -> None:
        self.frame, builder = frame, frame.builder
        self.arrays = [builder.variable(Constant(element.pointer, 0), like.name) for element in _elements(like)]
        self.lengths = [builder.variable(0, "length") for _ in self.arrays]
        frame.owned += self.arrays

    def read(self, operand: Operand, takes: bool = False) -> None:
        """Gives an operand the arrays as they are now. If it `takes` them, the variables are not used again."""
        frame, builder = self.frame, self.frame.builder
        arrays, views, size = [builder.let(array, operand.name) for array in self.arrays], [], ONE
        if takes:
            for variable in self.arrays:
                frame.disown(variable)
            frame.owned += arrays
        if operand.structure is None:
            frame.buffers[operand] = Buffer(arrays[-1], frame.packed_strides(operand))
            return
        format, sparse = part_format(operand, 0), zip(arrays[::2], arrays[1::2], self.lengths[1::2])
        for level, coordinate in zip(format.levels, format.coordinates):
            extent = as_index(coordinate.extent(frame.shape(operand)))
            offsets, coordinates, length = next(sparse) if level.stores_coordinates else (NULL, NULL, size * extent)
            views.append(LevelView(size := builder.let(length, "size"), ZERO, offsets, NULL, coordinates, extent))
        frame.buffers[operand] = Buffer(arrays[-1], (), (PartView(tuple(views), {}),))


def hand_over(frame: Frame, slots: Sequence[Slot], operands: Sequence[Operand], outside: Sequence[Expression]) -> None:
    """Puts operands into slots, and releases what those held. Arrays move, unless they are `outside` or shared."""
    moves = []
    for slot, operand in zip(slots, operands, strict=True):
        for variable, counter, (array, length) in zip(slot.arrays, slot.lengths, _arrays(frame, operand), strict=True):
            length = frame.builder.let(length, "length")
            if any(array is other for other in outside) or not any(array is own for own in frame.owned):
                array = _copy_of(frame, array, ZERO, length)
            frame.disown(array)
            moves.append((variable, array, counter, length))
    for variable, array, counter, length in moves:  # only now, as one slot's new arrays may be copies of another's old
        frame.status.release(variable)
        frame.builder.assign(variable, array)
        frame.builder.assign(counter, length)


class GrowingStack(Slot):
    """A stack whose size is not known beforehand. Each of its arrays doubles when it is full."""

    def __init__(self, frame: Frame, result: Operand) -> None:
        super().__init__(frame, result)
        self._rooms = [frame.builder.variable(0, "room") for _ in self.arrays]
        for number in range(len(self.arrays)):
            if self._holds_offsets(number):
                first = self._extend(number, ONE)
                with frame.kernel():
                    frame.builder.store(first, 0, 0)
            else:
                self._extend(number, ZERO)

    def _holds_offsets(self, number: int) -> bool:
        return number % 2 == 0 and number + 1 < len(self.arrays)

    def _extend(self, number: int, count: Expression) -> Expression:
        """Lengthens an array, and gives where the new elements go."""
        frame, builder = self.frame, self.frame.builder
        array, length, room = self.arrays[number], self.lengths[number], self._rooms[number]
        old = builder.let(length, "length")
        builder.assign(length, old + count)
        with builder.when(length >= room):
            builder.assign(room, length * 2 + 1)
            larger = frame.allocate(array.type.element, [room], "larger")
            frame.copy(larger, builder.let(array, "stack"), old)
            frame.disown(larger)
            frame.status.release(array)
            builder.assign(array, larger)
        return builder.let(offset(array, old), "end")

    def append(self, operand: Operand) -> None:
        frame = self.frame
        for number, (array, length) in enumerate(_arrays(frame, operand)):
            if not self._holds_offsets(number):
                _copy(frame, self._extend(number, length), array, ZERO, length)
                continue
            before, end = frame.builder.let(self.lengths[number + 1], "before"), self._extend(number, length - 1)
            with frame.each("parent", length - 1) as parent:
                frame.builder.store(end, parent, array[parent + 1] + before)


def read_slice(frame: Frame, stack: Operand, row: Expression, operand: Operand) -> None:
    """Gives an operand one row of a stack. Only offsets are copied, since they must start at zero."""
    builder, buffer = frame.builder, frame.buffers[stack]
    if operand.structure is None:
        values = builder.let(offset(buffer.data, row * product(frame.shape(operand))), "slice")
        frame.buffers[operand] = Buffer(values, frame.packed_strides(operand))
        return
    low, high, views = row, row + 1, []
    for level, view in zip(part_format(operand, 0).levels, buffer.parts[0].levels[1:]):
        if level.stores_coordinates:
            offsets, first = frame.allocate(INDEX, [high - low + 1], "offsets"), builder.let(view.offsets[low], "first")
            with frame.each("parent", high - low + 1) as parent:
                builder.store(offsets, parent, view.offsets[low + parent] - first)
            low, high, all_coordinates = first, builder.let(view.offsets[high], "end"), view.coordinates
            if isinstance(all_coordinates, Positions):
                coordinates = _copy_of(frame, all_coordinates, low, high - low)
            else:
                coordinates = builder.let(offset(all_coordinates, low), "coordinates")
            view = view._replace(offsets=offsets, coordinates=coordinates)
        else:
            low, high = builder.let(low * view.extent, "first"), builder.let(high * view.extent, "end")
        views.append(view._replace(size=builder.let(high - low, "size")))
    frame.buffers[operand] = Buffer(builder.let(offset(buffer.data, low), "slice"), (), (PartView(tuple(views), {}),))
