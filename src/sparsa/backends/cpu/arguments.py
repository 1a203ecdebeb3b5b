"""Reads a program's arguments, and checks that they are what it was compiled for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from sparsa.backends.cpu.runtime.calling_convention import Caller
from sparsa.compiler.loop.loop_expressions import Expression, all_of, cast, equal, not_equal, product
from sparsa.compiler.loop.types import INDEX, INT64, UINT64, Type, arithmetic_type, type_of
from sparsa.compiler.lower.binding import Binder
from sparsa.compiler.lower.frame import Buffer
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Operand, Structure
from sparsa.storage import handle


class Arguments:
    def __init__(self, caller: Caller, binder: Binder) -> None:
        self.caller, self.binder, self.frame, self.builder = caller, binder, binder.frame, caller.builder
        self._identities: dict[Structure, Expression] = {}

    def read(self, place: int, operand: Operand, is_written: bool = False, is_users: bool = True) -> None:
        if operand.by_value:
            self.frame.buffers[operand] = Buffer(self._scalar(place, operand))
        elif operand.structure is None:
            self._array(place, operand, is_written)
        else:
            self._tensor(place, operand, operand.structure, is_users)

    def _scalar(self, place: int, operand: Operand) -> Expression:
        type = type_of(operand.dtype)
        if not type.is_integer:
            return self.builder.let(cast(self.caller.scalar(place, type, operand.name), arithmetic_type(type)))
        if type == UINT64:
            return self.caller.scalar(place, type, operand.name)
        wide = self.caller.scalar(place, INT64)
        self.caller.require(equal(cast(cast(wide, type), INT64), wide) & ((wide >= 0) | type.is_signed))
        return self.builder.let(cast(wide, type), operand.name)

    def _array(self, place: int, operand: Operand, is_written: bool) -> None:
        caller, rank, itemsize = self.caller, len(operand.shape), operand.dtype.itemsize
        is_plain = operand.strides == "packed" and operand.order == tuple(range(rank))
        data, shape, byte_strides = caller.array(place, operand.dtype, rank, operand.name, not is_plain, is_written)
        steps = [self.builder.let(stride // itemsize, "stride") for stride in byte_strides]
        self.binder.bind_array(operand, data, shape, steps)
        if is_plain:
            return

        def has_strides(wanted: Sequence[Expression]) -> Expression:
            return all_of((size <= 1) | equal(step, other) for size, step, other in zip(shape, steps, wanted))

        caller.require(all_of(equal(stride % itemsize, 0) for stride in byte_strides))
        if operand.strides == "packed":
            caller.require(has_strides(self.frame.packed_strides(operand)))
            return
        # A slower variant must not take the calls that a faster one could serve.
        caller.require(~has_strides([product(shape[:axis]) for axis in range(rank)]))
        if operand.strides == "unit":
            caller.require(equal(steps[operand.order[-1]], 1))
        else:
            caller.require(all_of(not_equal(step, 1) | (size <= 1) for step, size in zip(steps, shape)))

    def _tensor(self, place: int, operand: Operand, structure: Structure, is_users: bool) -> None:
        caller, builder = self.caller, self.builder
        words = caller.array(place, INDEX_DTYPE, 1, "handle")
        caller.require(words.shape[0] > handle.IDENTITY)
        data, places = builder.let(cast(words.data, INDEX.pointer), "handle"), itertools.count(handle.SHAPE)
        caller.require(equal(data[handle.SIGNATURE], handle.signature(operand.format)))
        if is_users:
            identity = builder.let(data[handle.IDENTITY], "identity")
            for other, known in self._identities.items():
                caller.require((equal if other is structure else not_equal)(identity, known))
            self._identities.setdefault(structure, identity)

        def read(label: str, type: Type) -> Expression:
            return builder.let(cast(data[next(places)], type), f"{operand.name}_{label}")

        values = caller.array(place + 1, operand.dtype, 1, operand.name) if operand.has_values else None
        self.binder.bind_tensor(operand, values.data if values else None, read)
        caller.require(equal(values.shape[0], self.frame.value_count(operand)) if values else caller.is_none(place + 1))
