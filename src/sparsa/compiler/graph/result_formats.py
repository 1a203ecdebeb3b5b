"""Whether a result is dense, shares a pattern or gets a new one, and in what format."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import (
    AnyFormat,
    Composite,
    Format,
    is_plain,
    make_format,
    parts_of,
    transposed,
    with_levels,
)
from sparsa.compiler.formats.levels import Compressed, Dense, Level
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Reduce,
    accesses,
    free_indices,
    sparse_accesses,
)
from sparsa.compiler.notation.presence import (
    ALWAYS,
    Presence,
    atoms,
    deciding_depth,
    deciding_indices,
    distinct_footprints,
    follows,
    presence,
    requires,
)
from sparsa.compiler.schedule.space import level_coordinates


def pattern_source(formula: Presence, indices: Sequence[Index]) -> Access | None:
    """The operand whose very pattern a result with this presence has, if there is one."""
    for access in atoms(formula):
        if len(set(access.indices)) < len(access.indices) or not follows(formula, access):
            continue
        if isinstance(access.operand.format, Composite):
            if set(access.indices) == set(indices):
                return access
        elif set(deciding_indices(access)) <= set(indices):
            return access
    return None


def shared_format(format: AnyFormat, source: Sequence[Hashable], indices: Sequence[Hashable]) -> AnyFormat:
    """The format of a result that shares a pattern: its deciding levels, then a dense one for each other index."""
    if set(source) == set(indices):
        return transposed(format, [source.index(index) for index in indices])
    (part,) = parts_of(format)
    numbers = {dimension: indices.index(index) for dimension, index in enumerate(source) if index in indices}
    kept = [(c, level) for c, level in zip(part.coordinates, part.levels) if set(c.base.dimensions) <= set(numbers)]
    added = [Coordinate(Base(number)) for number, index in enumerate(indices) if index not in source]
    coordinates = [*(coordinate.renumbered(numbers) for coordinate, _ in kept), *added]
    return make_format(coordinates, [*(level for _, level in kept), *[Dense()] * len(added)])


def is_sparse_sum(reduction: Reduce) -> bool:
    """Inside an expression only a sum can be kept sparse, since what is absent reads as zero, which is its identity."""
    return reduction.is_sum and has_sparse_result(reduction)


def has_sparse_result(reduction: Reduce) -> bool:
    """Whether a fold is best kept sparse. Sparse times dense is dense, and so are the sums of a matrix's rows."""
    formula, free = presence(reduction.body), free_indices(reduction)
    if formula == ALWAYS or not free:
        return False
    sparse = distinct_footprints(atoms(formula))
    if any(
        requires(formula, access) and set(deciding_indices(access)) <= set(free) <= set(access.indices)
        for access in sparse
    ):
        return True  # masked
    if pattern_source(formula, free):
        return True
    decided = {index for access in sparse for index in deciding_indices(access)} & set(free)
    if all(access.operand.is_sparse or not access.subscripts for access in accesses(reduction.body)):
        return len(decided) > 1 or (len(sparse) > 1 and bool(decided) and any(len(a.indices) == 1 for a in sparse))
    return len(sparse) > 1 and len(free) > 1 and decided == set(free) and _are_connected(sparse)


def _are_connected(sparse: Sequence[Access]) -> bool:
    reached = set(sparse[0].indices)
    for _ in sparse:
        reached = reached.union(*(access.indices for access in sparse if reached & set(access.indices)))
    return all(reached & set(access.indices) for access in sparse)


def built_indices(formula: Presence, indices: Sequence[Index], wanted: AnyFormat | None) -> tuple[Index, ...]:
    """The result indices that are not left to dense levels at the end."""
    if is_buildable(wanted):
        assert isinstance(wanted, Format)
        return tuple(indices[c.base.dimension] for c in wanted.coordinates[: deciding_depth(wanted)])
    decided = {index for access in atoms(formula) for index in deciding_indices(access)}
    return tuple(index for index in indices if index in decided) or tuple(indices)


def is_buildable(format: AnyFormat | None) -> bool:
    """Whether kernels append to it directly: dense levels, then plain compressed ones, then dense ones."""
    if not isinstance(format, Format) or not is_plain(format):
        return False
    levels = list(format.levels[: deciding_depth(format)])
    return bool(levels) and all(level == Compressed() for level in levels[levels.count(Dense()) :])


def would_fill(format: AnyFormat | None, value: Expression, indices: Sequence[Index]) -> bool:
    """Whether appending to the format would fill a dense level along which the value is sparse."""
    if not (isinstance(format, Format) and is_buildable(format)):
        return False
    decided = {index for access in sparse_accesses(value) for index in deciding_indices(access)}
    return any(indices[c.base.dimension] in decided for c in format.coordinates[deciding_depth(format) :])


def built_format(
    value: Expression,
    indices: Sequence[Index],
    numbered: Sequence[Index],
    order: Sequence[Coordinate],
    built: Sequence[Index],
    wanted: AnyFormat | None,
) -> Format:
    """The format that follows the loop order. Its top levels are dense where an operand's are."""
    numbers = {numbered.index(index): dimension for dimension, index in enumerate(indices)}
    sparse = sparse_accesses(value)
    if mapped := next((access for access in sparse if not is_plain(access.operand.format)), None):
        format = shared_format(mapped.operand.format, mapped.indices, indices)
        return parts_of(with_levels(format, lambda _, level: type(level)()))[0]
    stored = [c for c in order if c.base.dimension in numbers]
    stored.sort(key=lambda coordinate: numbered[coordinate.base.dimension] not in built)
    coordinates = tuple(coordinate.renumbered(numbers) for coordinate in stored)
    if isinstance(wanted, Format) and is_buildable(wanted):
        if wanted.coordinates[: len(built)] == coordinates[: len(built)]:
            return wanted
    levels: list[Level] = []
    for depth in range(len(built) - 1):
        if not any(_starts_dense(access, numbered, stored[: depth + 1]) for access in sparse):
            break
        levels.append(Dense())
    levels += [Compressed()] * (len(built) - len(levels))
    return make_format(coordinates, [*levels, *[Dense()] * (len(indices) - len(built))])


def _starts_dense(access: Access, numbered: Sequence[Index], top: Sequence[Coordinate]) -> bool:
    levels = parts_of(access.operand.format)[0].levels[: len(top)]
    return level_coordinates(access, numbered)[: len(top)] == list(top) and not any(
        level.stores_coordinates for level in levels
    )
