"""Nest: loops over tensor accesses, with scoped temporaries."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from sparsa.compiler.formats.format import Composite
from sparsa.compiler.notation.expressions import Access, Expression, Reduce, accesses, outer_reductions
from sparsa.compiler.notation.presence import ALWAYS, Presence, both, presence
from sparsa.compiler.schedule.provenance import Provenance, Variable
from sparsa.compiler.schedule.space import LevelIterator, Space

WHOLLY = 0  # as an unrolling factor
GPU_AXES = "block", "warp", "thread"  # from the outermost in
MATRIX_PRODUCT = "mma"


@dataclass(frozen=True)
class Prefetch:
    access: Access
    distance: int


@dataclass(frozen=True)
class Loop:
    name: str
    variable: Variable
    parallel: bool = False
    vectorized: bool = False
    unroll: int = 1
    prefetches: tuple[Prefetch, ...] = ()
    # Computed at the top of each iteration, for all the loops inside, into temporaries.
    temporaries: tuple[Expression, ...] = ()
    accumulates: bool = False  # whether the result is summed in a temporary, and written once an iteration
    intrinsic: Any = None  # the `DotProduct` that runs this loop and the one inside it
    binding: str | None = None  # the GPU axis that its iterations are mapped onto, or MATRIX_PRODUCT

    @property
    def is_plain(self) -> bool:
        return self == Loop(self.name, self.variable)


@dataclass(frozen=True, eq=False)
class Stage:
    """`target = value` under a band of loops. The value holds at most one reduction.

    If the stage `assembles`, the target's pattern is built by it. Otherwise the target is dense or
    shares a pattern that exists.
    """

    target: Access
    value: Expression
    space: Space
    loops: tuple[Loop, ...]
    provenance: Provenance = field(default_factory=Provenance)
    assembles: bool = False
    pads: bool = False  # whether an operand stores zeros that the user's does not, so that NaN must be reported

    @functools.cached_property
    def reduction(self) -> Reduce | None:
        return next(iter(outer_reductions(self.value)), None)

    @property
    def identity(self) -> complex:
        """What an element holds before anything is written to it."""
        return self.reduction.monoid.identity(self.reduction.dtype) if self.reduction else 0

    @property
    def term(self) -> Expression:
        """What the innermost loop evaluates."""
        return self.reduction.body if self.reduction else self.value

    @property
    def coverage(self) -> Presence:
        """Where the target has entries that must be written."""
        return ALWAYS if self.assembles else presence(self.target)

    @functools.cached_property
    def formula(self) -> Presence:
        """Where the innermost loop has something to do."""
        return both(self.coverage, presence(self.term))

    @functools.cached_property
    def iterated(self) -> list[Access]:
        """The accesses whose levels the loops go through."""
        return accesses(self.value) if self.assembles else accesses(self.value, self.target)

    @functools.cached_property
    def own_iterators(self) -> tuple[LevelIterator, ...]:
        """The levels of the pattern that the target shares."""
        return () if self.assembles else self.space.chain(self.target)

    @property
    def is_bound(self) -> bool:
        """Whether its loops are mapped onto a GPU's threads."""
        return any(loop.binding for loop in self.loops)

    @property
    def shares_target(self) -> bool:
        """Whether the stages for a composite's other parts fold into the same elements."""
        composites = [isinstance(access.operand.format, Composite) for access in self.iterated]
        return any(composites) and not isinstance(self.target.operand.format, Composite)
