"""Reads a program's arguments in its entry, and checks that they are what it was compiled for."""

from sparsa.backends.cpu.runtime import interpreter
from sparsa.backends.cpu.runtime.entry import ArrayArgument, Entry
from sparsa.compiler.loop.loop_expressions import ONE, Expression, all_of, as_index, cast, equal, not_equal
from sparsa.compiler.loop.types import INDEX, INT64, UINT64, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.size_rules import bind_size
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Operand, Structure
from sparsa.compiler.notation.sizes import Size
from sparsa.storage import handle


class Arguments:
    def __init__(self, entry: Entry, frame: Frame) -> None:
        self.entry, self.frame, self.builder = entry, frame, entry.builder
        self.objects: dict[Operand, Expression] = {}
        self._identities: dict[Structure, Expression] = {}

    def bind_size(self, size: Size, value: Expression) -> None:
        bind_size(self.entry, self.frame, size, value)

    def read_size(self, place: int, size: Size) -> None:
        value = self.entry.scalar(place, INDEX, "size")
        self.bind_size(size, value)

    def read(self, place: int, operand: Operand, is_written: bool = False, is_users: bool = True) -> None:
        if operand.by_value:
            self.frame.buffers[operand] = Buffer(self._scalar(place, operand))
        elif operand.structure is None:
            self.frame.buffers[operand] = self._array(place, operand, interpreter.WRITEABLE * is_written)
        else:
            self.frame.buffers[operand] = self._tensor(place, operand, operand.structure, is_users)

    def _scalar(self, place: int, operand: Operand) -> Expression:
        type = type_of(operand.dtype)
        if not type.is_integer:
            return self.builder.let(cast(self.entry.scalar(place, type, operand.name), arithmetic_type(type)))
        if type == UINT64:
            return self.entry.scalar(place, type, operand.name)
        wide = self.entry.scalar(place, INT64)
        self.entry.require(equal(cast(cast(wide, type), INT64), wide) & ((wide >= 0) | type.is_signed))
        return self.builder.let(cast(wide, type), operand.name)

    def _array(self, place: int, operand: Operand, flags: int) -> Buffer:
        entry, rank, itemsize = self.entry, len(operand.shape), operand.dtype.itemsize
        is_plain = operand.strides == "packed" and operand.order == tuple(range(rank))
        array = entry.array(place, operand.dtype, rank, flags | interpreter.C_CONTIGUOUS * is_plain, operand.name)
        self.objects[operand] = array.object
        for size, value in zip(operand.shape, array.shape):
            self.bind_size(size, value)
        if is_plain:
            return Buffer(array.data, self.frame.packed_strides(operand))
        # A slower variant must not take the calls that a faster one could serve.
        entry.require(equal(array.flags & interpreter.C_CONTIGUOUS, 0))
        if operand.strides == "packed":
            strides = self.frame.packed_strides(operand)
            entry.require(all_of(_has_stride(array, axis, strides[axis] * itemsize) for axis in range(rank)))
            return Buffer(array.data, strides)
        entry.require(equal(array.flags & interpreter.F_CONTIGUOUS, 0))
        entry.require(all_of(equal(stride % itemsize, 0) for stride in array.byte_strides))
        steps = [self.builder.let(stride // itemsize, "stride") for stride in array.byte_strides]
        if operand.strides == "unit":
            entry.require(equal(steps[operand.order[-1]], 1))
            steps[operand.order[-1]] = ONE
        else:
            entry.require(all_of(not_equal(step, 1) | (size <= 1) for step, size in zip(steps, array.shape)))
        return Buffer(array.data, tuple(steps))

    def _tensor(self, place: int, operand: Operand, structure: Structure, is_users: bool) -> Buffer:
        entry = self.entry
        words = entry.array(place, INDEX_DTYPE, 1, interpreter.C_CONTIGUOUS)
        entry.require(words.shape[0] > handle.IDENTITY)
        data = self.builder.let(cast(words.data, INDEX.pointer), "handle")
        entry.require(equal(data[handle.SIGNATURE], handle.signature(operand.format)))
        if is_users:
            identity = self.builder.let(data[handle.IDENTITY], "identity")
            for other, known in self._identities.items():
                entry.require((equal if other is structure else not_equal)(identity, known))
            self._identities.setdefault(structure, identity)
        for axis, size in enumerate(operand.shape):
            self.bind_size(size, self.builder.let(data[handle.SHAPE + axis], "size"))
        parts = handle.read_handle(self.builder, data, operand.format, self.frame.shape(operand), operand.name)
        if not operand.has_values:
            entry.require_none(place + 1)
            return Buffer(None, (), parts)
        values = entry.array(place + 1, operand.dtype, 1, interpreter.C_CONTIGUOUS, operand.name)
        entry.require(equal(values.shape[0], sum((part.slots for part in parts), as_index(0))))
        return Buffer(values.data, (), parts)


def _has_stride(array: ArrayArgument, axis: int, byte_stride: Expression) -> Expression:
    return (array.shape[axis] <= 1) | equal(array.byte_strides[axis], byte_stride)
