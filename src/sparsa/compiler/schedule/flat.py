"""Stages that need no coordinates but those stored beside each value.

They run as one loop over the stored values, however short their rows are.
"""

from __future__ import annotations

from collections.abc import Sequence

from sparsa.compiler.formats.format import Composite
from sparsa.compiler.formats.levels import Compressed, Singleton
from sparsa.compiler.notation.expressions import Access, Index, Previous, accesses, evaluated, substitute
from sparsa.compiler.notation.presence import requires
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.space import LevelIterator


def listing_levels(chain: Sequence[LevelIterator]) -> Sequence[LevelIterator]:
    """The last levels of a pattern, as far as they store one coordinate for each value."""
    count = 1
    while count < len(chain) and type(chain[-count].level) is Singleton:
        count += 1
    return [iterator for iterator in chain[-count:] if type(iterator.level) in (Compressed, Singleton)]


def flat_access(stage: Stage) -> Access | None:
    """If every operand holds its values in the order of the axes, with no gaps: one of them."""
    space, read = stage.space, [part for part in evaluated(stage.value) if isinstance(part, Access)]
    touched = [access for access in (*read, stage.target) if access.subscripts]
    if stage.assembles or not touched or not all(axis.coordinate.is_plain for axis in space.axes):
        return None
    rest = evaluated(substitute(stage.value, {access: Access(access.operand, ()) for access in accesses(stage.value)}))
    if any(isinstance(part, Index | Previous) for part in rest):
        return None
    order = [space.indices[axis.coordinate.base.dimension] for axis in space.axes]
    if (own := stage.own_iterators) and not stage.reduction:
        listed = {space.axis_at.get(iterator.coordinate) for iterator in listing_levels(own)}
        touched = [a for a in touched if a.operand.structure or not space.axes_of(a) <= listed]
    first, chain = touched[0], space.chain(touched[0])
    if not chain:
        is_flat = not space.iterators(stage.iterated) and all(
            access.operand.strides == "packed" and [access.subscripts[d] for d in access.operand.order] == order
            for access in touched
        )
    else:
        is_flat = (
            first.operand.is_sparse
            and not isinstance(first.operand.format, Composite)
            and requires(stage.formula, first)
            and [iterator.coordinate for iterator in chain] == [axis.coordinate for axis in space.axes]
            and not any(iterator.level.has_padding for iterator in chain)
            and all(iterator.level.is_contiguous for iterator in chain)
            and all(space.chain(access) == chain for access in touched)
            and space.iterators(stage.iterated) == chain
        )
    return first if is_flat else None


def runs_flat(stage: Stage) -> bool:
    """Whether its schedule has fused all of its loops into one over those values."""
    if len(stage.loops) != 1 or len(stage.space.axes) < 2:
        return False
    loop, provenance = stage.loops[0], stage.provenance
    if loop.temporaries or loop.prefetches or loop.accumulates or loop.binding or provenance.bounds:
        return False
    access, positions = flat_access(stage), provenance.positions(loop.variable)
    is_whole = len(provenance.relations) == len(stage.space.axes) - 1 + len(positions)
    if access is None or not is_whole or provenance.axes(loop.variable) != stage.space.axes:
        return False
    return [relation.position for relation in positions] == [loop.variable] * access.operand.is_sparse
