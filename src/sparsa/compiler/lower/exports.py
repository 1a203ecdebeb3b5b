"""Gives Python what a program has made: its results, and the operands of the steps that it calls back for."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparsa.compiler.loop.loop_expressions import ONE, Expression
from sparsa.compiler.lower.arguments import Arguments
from sparsa.compiler.lower.frame import Positions
from sparsa.compiler.notation.expressions import INDEX_DTYPE, DType, Operand
from sparsa.compiler.schedule.space import part_format


@dataclass(frozen=True)
class Callback:
    """Python gets its number, then each array and each tensor's shape, or else the pattern that it `adopts`."""

    text: str
    results: Sequence[Operand]
    operands: Sequence[Operand]
    adopts: bool

    @property
    def reads(self) -> set[Operand]:
        return set(self.operands)


class Exports:
    def __init__(self, arguments: Arguments, callback_place: int) -> None:
        self._entry, self._frame, self._objects = arguments.entry, arguments.frame, arguments.objects
        self._callback_place, self._callbacks = callback_place, 0

    def _give(self, buffer: Expression, dtype: DType, shape: Sequence[Expression]) -> Expression:
        assert any(buffer is owned for owned in self._frame.owned)
        self._frame.disown(buffer)
        return self._entry.wrap(buffer, dtype, shape)

    def _shape(self, operand: Operand) -> Expression:
        return self._entry.pack([*map(self._entry.integer, self._frame.shape(operand))])

    def values(self, operand: Operand) -> list[Expression]:
        frame, values = self._frame, self._frame.buffers[operand].values
        if values is None:
            return [self._shape(operand), self._entry.none()]
        if operand.structure is None:
            return [self._give(values, operand.dtype, frame.shape(operand))]
        return [self._shape(operand), self._give(values, operand.dtype, [frame.slots(operand)])]

    def pattern(self, operand: Operand) -> list[Expression]:
        """The shape, then the offsets and coordinates of each compressed level. None stands for `Positions`."""
        pieces, parents = [self._shape(operand)], ONE
        for level, view in zip(part_format(operand, 0).levels, self._frame.buffers[operand].parts[0].levels):
            if level.stores_coordinates:
                pieces.append(self._give(view.offsets, INDEX_DTYPE, [parents + 1]))
                is_stored = not isinstance(view.coordinates, Positions)
                pieces.append(
                    self._give(view.coordinates, level.index_dtype, [view.size]) if is_stored else self._entry.none()
                )
            parents = view.size
        return pieces

    def _lend(self, operand: Operand) -> Expression:
        """Python may keep what it is given, in a traceback if nowhere else, so it gets copies of temporaries."""
        if operand.structure is not None:
            return self._shape(operand)
        if operand in self._objects:
            return self._entry.new_reference(self._objects[operand])
        return self._entry.copy_of(self._frame.buffers[operand].data, operand.dtype, self._frame.shape(operand))

    def call_back(self, step: Callback) -> None:
        entry, frame = self._entry, self._frame
        entry.raise_if_failed()
        with entry.in_python():
            given = [entry.integer(self._callbacks)]
            given += self.pattern(step.operands[0]) if step.adopts else map(self._lend, step.operands)
            widths = [1 if result.structure is None else 2 for result in step.results]
            returned = Arguments(entry.call_back(self._callback_place, given, sum(widths)), frame)
            for number, result in enumerate(step.results):
                returned.read(sum(widths[:number]), result, is_users=False)
        self._callbacks += 1
