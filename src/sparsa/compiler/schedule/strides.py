"""How an access moves through memory along an axis."""

from __future__ import annotations

from sparsa.compiler.formats.coordinates import Coordinate
from sparsa.compiler.notation.expressions import Access, free_indices, stride_of
from sparsa.compiler.notation.internal_functions import unclamped
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.space import Space


def steps_by_one(space: Space, access: Access, axis: Axis) -> bool:
    """Whether consecutive values of the axis reach consecutive elements, within a block if there are any."""
    operand = access.operand
    if not access.subscripts:
        return False
    if operand.structure is None:
        subscripts = [access.subscripts[dimension] for dimension in operand.order]
        moved = [index for index in free_indices(subscripts[-1]) if axis in space.axes_of(index)]
        if operand.strides == "any" or axis in space.axes_of(*subscripts[:-1]):
            return False
        if not moved or any(stride_of(unclamped(subscripts[-1]), index) != 1 for index in moved):
            return False
        return axis.coordinate.divisor == 1 and not axis.coordinate.base.permuted
    last = space.chain(access)[-1]
    if not operand.is_sparse and last.coordinate.modulus and last.coordinate.divisor == 1:
        return axis.coordinate in (last.coordinate, Coordinate(last.coordinate.base))
    return axis in space.axes_for(last) - space.axes_for(last.parent)


def is_strided(space: Space, access: Access, axis: Axis) -> bool:
    return axis in space.axes_of(access) and not steps_by_one(space, access, axis)
