"""Schedule steps. Each rewrites a stage; `plan.make_plan` then decides whether the outcome is legal."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

from sparsa.errors import ScheduleError
from sparsa.notation.expressions import Access, Expression, accesses
from sparsa.notation.matching import find_subexpression
from sparsa.notation.presence import atoms, footprint, requires
from sparsa.notation.printer import show
from sparsa.schedule import nest
from sparsa.schedule.intrinsics import INTRINSICS
from sparsa.schedule.nest import Loop, Stage
from sparsa.schedule.provenance import Axis, Cut, Fusion, Positions, Provenance, Relation, Variable

STEPS: dict[str, type[Step]] = {}
_LARGEST_NUMBER = 2**31


@dataclass(frozen=True)
class Step:
    name: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.name = cls.__name__.lower()
        STEPS[cls.name] = cls

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            for item in value if isinstance(value, tuple) and "tuple" in str(field.type) else (value,):
                if "str" in str(field.type):
                    if not isinstance(item, str) or not item:
                        raise ScheduleError(f"{self.name}: {field.name} must be a name, not {item!r}")
                elif item is not None or "None" not in str(field.type):
                    if isinstance(item, bool) or not hasattr(item, "__index__") or not 0 < item <= _LARGEST_NUMBER:
                        raise ScheduleError(
                            f"{self.name}: {field.name} must be an integer from 1 to 2**31, not {item!r}"
                        )
                    object.__setattr__(self, field.name, int(item))

    @property
    def arguments(self) -> tuple[Any, ...]:
        values = (getattr(self, field.name) for field in fields(self))
        return tuple(item for v in values for item in (v if isinstance(v, tuple) else (v,)) if item is not None)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(json.dumps(argument, ensure_ascii=False) for argument in self.arguments)})"

    def apply(self, stage: Stage) -> Stage:
        raise NotImplementedError


def _place(stage: Stage, name: str) -> int:
    names = [loop.name for loop in stage.loops]
    if name not in names:
        raise ScheduleError(f"there is no loop {name!r}. The loops are {', '.join(map(repr, names)) or 'none'}.")
    return names.index(name)


def _take(stage: Stage, name: str) -> Variable:
    """The variable of a loop that is about to be replaced."""
    loop = stage.loops[_place(stage, name)]
    if not loop.is_plain:
        raise ScheduleError(f"an earlier step marked {name!r}. Split, fuse and pos first, then mark the new loops.")
    return loop.variable


def _replace_loops(stage: Stage, old: list[str], new: list[Variable], relation: Relation) -> Stage:
    start = _place(stage, old[0])
    loops = (*stage.loops[:start], *(Loop(v.name, v) for v in new), *stage.loops[start + len(old) :])
    return _checked_names(replace(stage, loops=loops, provenance=stage.provenance.with_relation(relation)))


def _checked_names(stage: Stage) -> Stage:
    names = [loop.name for loop in stage.loops]
    for name in names:
        if names.count(name) > 1:
            raise ScheduleError(f"two loops would be called {name!r}. Choose another name.")
    return stage


def _mark(stage: Stage, name: str, /, **marks: Any) -> Stage:
    place = _place(stage, name)
    return replace(stage, loops=(*stage.loops[:place], replace(stage.loops[place], **marks), *stage.loops[place + 1 :]))


def _accesses_to(operand: str, among: list[Access]) -> list[Access]:
    found = [access for access in among if access.operand.name == operand and access.subscripts]
    if not found:
        names = dict.fromkeys(repr(access.operand.name) for access in among if access.subscripts)
        raise ScheduleError(f"the loops read no tensor {operand!r}. They read {', '.join(names) or 'none'}.")
    return found


def _with_temporaries(stage: Stage, at: str, expressions: list[Expression]) -> Stage:
    held = stage.loops[_place(stage, at)].temporaries
    return _mark(stage, at, temporaries=tuple(dict.fromkeys((*held, *expressions))))


@dataclass(frozen=True)
class Split(Step):
    """Before:  for v in range(n): ...
    After:   for outer in range(ceil(n / size)): for inner in range(size): v = outer * size + inner; ...

    The last tile may be short. On a sparse level, a tile's entries are found by search.
    """

    v: str
    outer: str
    inner: str
    size: int

    def apply(self, stage: Stage) -> Stage:
        outer, inner = Variable(self.outer), Variable(self.inner)
        return _replace_loops(stage, [self.v], [outer, inner], Cut(_take(stage, self.v), outer, inner, self.size))


@dataclass(frozen=True)
class Divide(Step):
    """As `Split`, but the number of tiles is given, and their size follows at run time."""

    v: str
    outer: str
    inner: str
    parts: int

    def apply(self, stage: Stage) -> Stage:
        outer, inner = Variable(self.outer), Variable(self.inner)
        return _replace_loops(
            stage, [self.v], [outer, inner], Cut(_take(stage, self.v), outer, inner, parts=self.parts)
        )


@dataclass(frozen=True)
class Fuse(Step):
    """Before:  for a in range(m): for b in range(n): ...
    After:   for fused in range(m * n): a, b = divmod(fused, n); ...

    `b` must be directly inside `a`.
    """

    a: str
    b: str
    fused: str

    def apply(self, stage: Stage) -> Stage:
        first, second, fused = _take(stage, self.a), _take(stage, self.b), Variable(self.fused)
        if _place(stage, self.b) != _place(stage, self.a) + 1:
            raise ScheduleError(f"{self.b!r} is not directly inside {self.a!r}. Reorder the loops so that it is.")
        return _replace_loops(stage, [self.a, self.b], [fused], Fusion(first, second, fused))


@dataclass(frozen=True)
class Reorder(Step):
    """Puts the named loops in this order, in the places that they hold now.

    A sparse level must stay inside the levels above it.
    """

    vs: tuple[str, ...]

    def apply(self, stage: Stage) -> Stage:
        places = [_place(stage, name) for name in self.vs]
        if len(set(places)) < len(places):
            raise ScheduleError("a loop is named twice. Name each once.")
        loops = list(stage.loops)
        for new, old in zip(sorted(places), places):
            loops[new] = stage.loops[old]
        return replace(stage, loops=tuple(loops))


@dataclass(frozen=True)
class Pos(Step):
    """Before:  for j in range(n): if A has (i, j): ...
    After:   for p in positions(A, i): j = coordinate(A, p); ...

    The loop must be one level of the operand, or consecutive ones fused, and the body must vanish
    wherever the operand is absent.
    """

    v: str
    new: str
    operand: str

    def apply(self, stage: Stage) -> Stage:
        variable, provenance = _take(stage, self.v), stage.provenance
        if not all(
            isinstance(v, Axis) or isinstance(provenance.maker[v], Fusion) for v in provenance.ancestry(variable)
        ):
            raise ScheduleError(f"{self.v!r} is not made of whole levels. Take pos first, and split the positions.")
        wanted = [axis.coordinate for axis in provenance.axes(variable)]
        matches = [
            (access, range(depth, depth + len(wanted)))
            for access in _accesses_to(self.operand, stage.walked)
            for chain in [stage.space.chain(access)]
            for depth in range(len(chain))
            if [track.coordinate for track in chain[depth : depth + len(wanted)]] == wanted and access.operand.is_sparse
        ]
        if not matches:
            raise ScheduleError(
                f"{self.v!r} is not a level of a sparse {self.operand}, or a fusion of consecutive ones in storage "
                f'order. Use split("{self.v}", ...) to tile its coordinates instead.'
            )
        access, depths = next((match for match in matches if requires(stage.formula, match[0])), matches[0])
        self._check(stage, access, depths)
        position = Variable(self.new)
        return _replace_loops(stage, [self.v], [position], Positions(variable, position, access, depths))

    def _check(self, stage: Stage, access: Access, depths: range) -> None:
        if not requires(stage.formula, access):
            others = dict.fromkeys(a.operand.name for a in atoms(stage.formula) if footprint(a) != footprint(access))
            raise ScheduleError(
                f"it would skip {'entries of ' + ', '.join(others) if others else 'elements'}: "
                f"{show(stage.term, casts=False)} also contributes where {show(access)} is absent. "
                f'Use split("{self.v}", ...) to tile the coordinates instead.'
            )
        chain = stage.space.chain(access)
        covered = [chain[depth].coordinate for depth in depths]
        for track in stage.space.tracks(stage.walked):
            if track not in chain and not track.level.is_unique and track.coordinate in covered:
                raise ScheduleError(
                    f"{track.operand.name} may repeat a coordinate, so it cannot be searched, and must lead the loop. "
                    f"Take pos of {track.operand.name} instead."
                )
        if stage.space.leader not in (None, access.operand.structure):
            raise ScheduleError(f"the parts of a composite lead these loops. Take pos of {stage.target.operand.name}.")
        if len(depths) > 1 and not all(chain[depth].level.is_contiguous for depth in depths):
            raise ScheduleError(
                f"the rows of {self.operand} are interleaved, so its positions do not run across them. "
                "Take pos of the inner loop alone."
            )
        if any(stage.space.axis_at[chain[d].coordinate] in stage.space.axes_for(chain[d].parent) for d in depths):
            raise ScheduleError(
                f"{show(access)} repeats an index, so that level is searched. Leave {self.v!r} as it is."
            )


@dataclass(frozen=True)
class Coord(Step):
    """Undoes `Pos`: the loop runs over coordinates again. It must be the very loop that `Pos` made."""

    v: str
    new: str

    def apply(self, stage: Stage) -> Stage:
        provenance = stage.provenance
        relation = provenance.maker.get(_take(stage, self.v))
        if not isinstance(relation, Positions):
            raise ScheduleError(
                f"{self.v!r} was not made by pos. Apply coord to the loop that pos made, before any split."
            )
        restored = Provenance(tuple(r for r in provenance.relations if r is not relation), provenance.bounds)
        renamed = _mark(stage, self.v, name=self.new, variable=relation.coordinate)
        return _checked_names(replace(renamed, provenance=restored))


@dataclass(frozen=True)
class Unroll(Step):
    """Copies the body `factor` times, or for every iteration, which needs a constant extent.

    A reduction gets a separate accumulator for each copy. On a vectorized loop, the copies are vectors.
    """

    v: str
    factor: int | None = None

    def apply(self, stage: Stage) -> Stage:
        return _mark(stage, self.v, unroll=self.factor or nest.WHOLLY)


@dataclass(frozen=True)
class Vectorize(Step):
    """Runs a loop a vector at a time, with a masked tail. Only the loops of a reduction can lie inside it."""

    v: str

    def apply(self, stage: Stage) -> Stage:
        return _mark(stage, self.v, vectorized=True)


@dataclass(frozen=True)
class Parallel(Step):
    """Shares a loop among threads, if there is enough work. A reduction is privatised, and combined in order."""

    v: str

    def apply(self, stage: Stage) -> Stage:
        return _mark(stage, self.v, parallel=True)


@dataclass(frozen=True)
class Prefetch(Step):
    """Fetches what a dense operand will be read at `distance` iterations on, if it outgrows the cache."""

    operand: str
    v: str
    distance: int

    def apply(self, stage: Stage) -> Stage:
        loop = stage.loops[_place(stage, self.v)]
        moved = set(stage.provenance.axes(loop.variable))
        found = [
            nest.Prefetch(access, self.distance)
            for access in _accesses_to(self.operand, accesses(stage.term, stage.target))
            if access.operand.structure is None and moved & stage.space.axes_of(access)
        ]
        if not found:
            raise ScheduleError(
                f"{self.operand} is not a plain array whose place changes with {self.v!r}. "
                "Prefetch a dense operand at a loop that indexes it."
            )
        return _mark(stage, self.v, prefetches=(*loop.prefetches, *found))


@dataclass(frozen=True)
class Cache(Step):
    """Packs what the loops inside `at` read of an input into a temporary, laid out in their order.

    For the result, those loops sum into a temporary, which is written out once for each iteration of `at`.
    """

    operand: str
    at: str

    def apply(self, stage: Stage) -> Stage:
        if self.operand == stage.target.operand.name:
            return _mark(stage, self.at, accumulates=True)
        return _with_temporaries(stage, self.at, [*_accesses_to(self.operand, accesses(stage.term))])


@dataclass(frozen=True)
class Precompute(Step):
    """As `Cache`, for a subexpression: it is computed once for each iteration of `at`."""

    expr: str
    at: str

    def apply(self, stage: Stage) -> Stage:
        found = find_subexpression(stage.term, self.expr)
        if found is None:
            raise ScheduleError(f"{self.expr!r} is not a part of {show(stage.term, casts=False)}. Keep its grouping.")
        return _with_temporaries(stage, self.at, [found])


@dataclass(frozen=True)
class Tensorize(Step):
    """Runs loop `v` and those inside it as an intrinsic, whose definition they must match."""

    v: str
    intrinsic: str

    def apply(self, stage: Stage) -> Stage:
        if self.intrinsic == nest.MATRIX_PRODUCT:
            for loop in stage.loops[_place(stage, self.v) :]:
                stage = _bind(stage, loop.name, nest.MATRIX_PRODUCT)
            return stage
        if self.intrinsic not in INTRINSICS:
            names = ", ".join(map(repr, [*INTRINSICS, nest.MATRIX_PRODUCT]))
            raise ScheduleError(f"there is no such intrinsic. They are {names}.")
        place = _place(stage, self.v)
        return replace(
            stage, loops=(*stage.loops[:place], *INTRINSICS[self.intrinsic].mark(stage, stage.loops[place:]))
        )


@dataclass(frozen=True)
class Bind(Step):
    """Before:  for v in range(n): ...
    After:   for v in range(this unit, n, units): ...

    The units are a GPU's blocks, a block's warps or a warp's threads. They may share the terms of a reduction,
    which are then combined in a fixed order.
    """

    v: str
    gpu_axis: str

    def apply(self, stage: Stage) -> Stage:
        if self.gpu_axis not in nest.GPU_AXES:
            raise ScheduleError(f"there is no such GPU axis. They are {', '.join(map(repr, nest.GPU_AXES))}.")
        return _bind(stage, self.v, self.gpu_axis)


def _bind(stage: Stage, name: str, binding: str) -> Stage:
    if earlier := stage.loops[_place(stage, name)].binding:
        raise ScheduleError(f"an earlier step gave {name!r} to {earlier!r}. Split it, and use a piece for each.")
    return _mark(stage, name, binding=binding)


@dataclass(frozen=True)
class Bound(Step):
    """Promises that a loop has at most `extent` iterations, so that it can be unrolled or held in registers.

    Each call checks the promise before it writes anything.
    """

    v: str
    extent: int

    def apply(self, stage: Stage) -> Stage:
        provenance, variable = stage.provenance, stage.loops[_place(stage, self.v)].variable
        if provenance.positions(variable):
            raise ScheduleError(
                f"the extent of {self.v!r} depends on the pattern, so it cannot be checked beforehand. "
                f'Use split("{self.v}", ...), whose inner piece has a constant extent.'
            )
        return replace(
            stage, provenance=Provenance(provenance.relations, (*provenance.bounds, (variable, self.extent)))
        )
