"""Bags of ids that offsets mark out, as a pattern with an entry at (bag, place) for each place of an id."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sparsa.backends.cpu.runtime.failures import BAD_OFFSETS
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.graph.nodes import CustomOp
from sparsa.compiler.loop.loop_expressions import NULL, ZERO, as_index, equal, not_equal, select
from sparsa.compiler.loop.types import INDEX, type_of
from sparsa.compiler.lower.frame import Buffer, Frame, Positions
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView


@dataclass(frozen=True, eq=False)
class Bags(CustomOp):
    """Checks the offsets while it widens them, so kernels walk a copy that no other thread can change."""

    result: Operand
    offsets: Operand

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.offsets,)

    def describe(self, name: Callable[[Any], str]) -> str:
        return f"{name(self.result)} = check the offsets in {name(self.offsets)}"

    def lower(self, frame: Frame) -> None:
        builder, given, (bags, count) = frame.builder, frame.buffers[self.offsets], frame.shape(self.result)
        element = type_of(part_format(self.result, 0).levels[1].index_dtype)
        offsets, places = frame.allocate(INDEX, [bags + 1], "offsets"), Positions(element.pointer)
        levels = LevelView(bags, ZERO, NULL, NULL, NULL, bags), LevelView(count, ZERO, offsets, NULL, places, count)
        frame.buffers[self.result] = Buffer(None, (), (PartView(levels, {}),))
        with frame.kernel():
            before = builder.variable(0, "before")
            with builder.loop(0, bags + 1) as bag:
                offset = builder.let(as_index(given.data[bag * given.strides[0]]), "offset")
                is_bad = (offset < before) | (offset > select(equal(bag, 0), 0, count))
                with builder.when(is_bad | (equal(bag, bags) & not_equal(offset, count))):
                    frame.status.fail(BAD_OFFSETS, bag, offset, before, count, int(self.offsets.dtype.kind == "u"))
                    builder.finish()
                builder.store(offsets, bag, offset)
                builder.assign(before, offset)
