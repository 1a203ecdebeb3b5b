"""Evaluates index expressions at a point."""

from __future__ import annotations

from collections.abc import Mapping

from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.loop.loop_expressions import TRUE, ZERO, Constant, Expression, Load, as_index, binary, cast, select
from sparsa.compiler.loop.types import INDEX, INT64, UINT64, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.iterate.cursors import Cursors
from sparsa.compiler.lower.iterate.point import Point
from sparsa.compiler.notation import expressions as notation
from sparsa.compiler.notation.expressions import Access
from sparsa.compiler.notation.internal_functions import WINDOW
from sparsa.compiler.notation.presence import presence


class Evaluator:
    """Gives values in their arithmetic types, and zero for what is absent.

    An absent term is dropped by selection, never by multiplying, since zero times infinity is NaN.
    """

    def __init__(
        self,
        frame: Frame,
        cursors: Cursors,
        point: Point,
        given: Mapping[notation.Expression, Expression] | None = None,
        target: Access | None = None,
    ) -> None:
        self.frame, self.cursors, self.point, self.target = frame, cursors, point, target
        self._values = dict(given or {})

    def value(self, expression: notation.Expression) -> Expression:
        if expression not in self._values:
            name = expression.operand.name if isinstance(expression, Access) else "value"
            self._values[expression] = self.frame.builder.let(self._compute(expression), name)
        return self._values[expression]

    def subscript(self, expression: notation.Expression) -> Expression:
        if isinstance(expression, notation.Index):
            return self.point.indices[self.cursors.space.indices.index(expression)]
        if isinstance(expression, notation.Number):
            return as_index(expression.value)
        if isinstance(expression, notation.Extent):
            return self.frame.size(expression.size)
        # As index arithmetic, so that the vectorizer can see consecutive elements.
        if isinstance(expression, notation.Apply) and not any(a.subscripts for a in notation.accesses(expression)):
            if expression.function is WINDOW:
                return WINDOW.emit(self.frame.builder, *map(self.subscript, expression.operands))
            if expression.function.name in ("add", "subtract", "multiply"):
                return binary(expression.function.name, *map(self.subscript, expression.operands))
        return cast(self.value(expression), INDEX)

    def place(self, access: Access) -> tuple[Expression, Expression]:
        """The pointer and offset of an element."""
        buffer, space = self.frame.buffers[access.operand], self.cursors.space
        if access.operand.structure is None:
            terms = (self.subscript(subscript) * stride for subscript, stride in zip(access.subscripts, buffer.strides))
            return buffer.data, sum(terms, as_index(0))
        earlier = buffer.parts[: space.part] if len(buffer.parts) > 1 else ()
        chain = space.chain(access)
        position = self.point.cursors[chain[-1]].position if chain else ZERO
        return buffer.data, sum((part.value_count for part in earlier), position)

    def _present(self, expression: notation.Expression) -> Expression:
        return self.cursors.holds(presence(expression), self.point)

    def _compute(self, expression: notation.Expression) -> Expression:
        stored = type_of(expression.dtype)
        type = arithmetic_type(stored)
        packed = self.point.temporaries.get(expression)
        if packed and all(variable in self.point.values for variable, _ in packed.layout):
            place = self.point.offset_in(packed.layout)
            return cast(Load(packed.data.type.element, packed.data, place, self._present(expression)), type)
        match expression:
            case notation.Index():
                return cast(self.subscript(expression), INT64)
            case notation.Extent(size):
                return cast(self.frame.size(size), INT64)
            case notation.Number(_, value):
                return Constant(type, value)
            case Access(operand):
                values = self.frame.buffers[operand].values
                if values is None:
                    return select(self._present(expression), Constant(type, 1), 0)
                return cast(
                    values if operand.by_value else Load(stored, *self.place(expression), self._present(expression)),
                    type,
                )
            case notation.Cast(_, inner):
                return cast(cast(self.value(inner), stored), type)
            case notation.On(_, inner):
                return select(self._present(expression), self.value(inner), 0)
            case notation.Apply(_, function, operands):
                result = function.emit(self.frame.builder, *map(self.value, operands))
                return select(self._present(expression) if function.absence in ("any", "first") else TRUE, result, 0)
            case notation.Previous(_, index):
                assert self.target is not None
                pointer, place = self.place(self.target)
                stride = self.frame.buffers[self.target.operand].strides[self.target.subscripts.index(index)]
                return cast(
                    Load(stored, pointer, place - stride, self.point.simplified(self.subscript(index) > 0)), type
                )
        raise AssertionError(f"{expression} has no value at a point")


def checked_id(evaluator: Evaluator, check: BoundsCheck) -> tuple[Expression, Expression]:
    """The id at the evaluator's point, and whether it is out of range."""
    id = evaluator.frame.builder.let(evaluator.subscript(check.subscript), "id")
    is_bad = cast(id, UINT64) >= cast(evaluator.frame.size(check.size), UINT64)
    return id, is_bad if check.exemption is None else is_bad & ~evaluator.value(check.exemption)
