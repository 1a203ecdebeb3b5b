"""Schedule steps. Each rewrites a stage; `plan.make_plan` then decides whether the outcome is legal."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from sparsa.compiler.notation.expressions import Access, Expression, accesses
from sparsa.compiler.notation.matching import find_subexpression
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.notation.presence import atoms, footprint, requires
from sparsa.compiler.schedule import nest
from sparsa.compiler.schedule.intrinsics import INTRINSICS
from sparsa.compiler.schedule.nest import Loop, Stage
from sparsa.compiler.schedule.provenance import Axis, Cut, Fusion, Positions, Provenance, Relation, Variable
from sparsa.compiler.schedule.recording import step
from sparsa.errors import ScheduleError


class Steps:
    """The steps of a `Schedule`. On a schedule, each is called without the stage, and gives a longer schedule."""

    @step
    @staticmethod
    def split(stage: Stage, v: str, outer: str, inner: str, size: int) -> Stage:
        """Cuts loop `v` into tiles of `size` iterations.

        Before:  for v in range(n): ...
        After:   for outer in range(ceil(n / size)): for inner in range(size): v = outer * size + inner; ...

        The last tile may be short. On a sparse level, a tile's entries are found by search.

        Parameters
        ----------
        v
            The loop to cut.
        outer, inner
            Names for the loop over the tiles, and for the loop within one.
        size
            The number of iterations in a tile.
        """
        pieces = Variable(outer), Variable(inner)
        return _replace_loops(stage, [v], [*pieces], Cut(_take(stage, v), *pieces, size))

    @step
    @staticmethod
    def divide(stage: Stage, v: str, outer: str, inner: str, parts: int) -> Stage:
        """Cuts loop `v` into `parts` tiles.

        Their size follows at run time.

        Parameters
        ----------
        v
            The loop to cut.
        outer, inner
            Names for the loop over the tiles, and for the loop within one.
        parts
            The number of tiles.
        """
        pieces = Variable(outer), Variable(inner)
        return _replace_loops(stage, [v], [*pieces], Cut(_take(stage, v), *pieces, parts=parts))

    @step
    @staticmethod
    def fuse(stage: Stage, a: str, b: str, fused: str) -> Stage:
        """Makes one loop of `a` and the loop `b` directly inside it.

        Before:  for a in range(m): for b in range(n): ...
        After:   for fused in range(m * n): a, b = divmod(fused, n); ...

        Parameters
        ----------
        a, b
            The outer loop and the inner one.
        fused
            A name for the new loop.
        """
        first, second, both = _take(stage, a), _take(stage, b), Variable(fused)
        if _place(stage, b) != _place(stage, a) + 1:
            raise ScheduleError(f"{b!r} is not directly inside {a!r}. Reorder the loops so that it is.")
        return _replace_loops(stage, [a, b], [both], Fusion(first, second, both))

    @step
    @staticmethod
    def reorder(stage: Stage, *vs: str) -> Stage:
        """Puts the named loops in this order, outermost first.

        They take the places that they hold now. A sparse level must stay inside the levels above it.

        Parameters
        ----------
        *vs
            The loops to move.
        """
        places = [_place(stage, name) for name in vs]
        if len(set(places)) < len(places):
            raise ScheduleError("a loop is named twice. Name each once.")
        loops = list(stage.loops)
        for new, old in zip(sorted(places), places):
            loops[new] = stage.loops[old]
        return replace(stage, loops=tuple(loops))

    @step
    @staticmethod
    def pos(stage: Stage, v: str, new: str, operand: str) -> Stage:
        """Runs loop `v` over an operand's stored entries, not over coordinates.

        Before:  for j in range(n): if A has (i, j): ...
        After:   for p in positions(A, i): j = coordinate(A, p); ...

        The loop must be one level of the operand, or consecutive ones fused, and the body must vanish
        wherever the operand is absent.

        Parameters
        ----------
        v
            The loop over coordinates.
        new
            A name for the loop over positions.
        operand
            The name of a sparse operand.
        """
        variable, provenance = _take(stage, v), stage.provenance
        if not all(
            isinstance(one, Axis) or isinstance(provenance.maker[one], Fusion) for one in provenance.ancestry(variable)
        ):
            raise ScheduleError(f"{v!r} is not made of whole levels. Take pos first, and split the positions.")
        wanted = [axis.coordinate for axis in provenance.axes(variable)]
        matches = [
            (access, range(depth, depth + len(wanted)))
            for access in _accesses_to(operand, stage.iterated)
            for chain in [stage.space.chain(access)]
            for depth in range(len(chain))
            if [iterator.coordinate for iterator in chain[depth : depth + len(wanted)]] == wanted
            and access.operand.is_sparse
        ]
        if not matches:
            raise ScheduleError(
                f"{v!r} is not a level of a sparse {operand}, or a fusion of consecutive ones in storage "
                f'order. Use split("{v}", ...) to tile its coordinates instead.'
            )
        access, depths = next((match for match in matches if requires(stage.formula, match[0])), matches[0])
        _check_positions(stage, v, operand, access, depths)
        position = Variable(new)
        return _replace_loops(stage, [v], [position], Positions(variable, position, access, depths))

    @step
    @staticmethod
    def coord(stage: Stage, v: str, new: str) -> Stage:
        """Undoes `pos`.

        It must be the very loop that `pos` made.

        Parameters
        ----------
        v
            The loop over positions.
        new
            A name for the loop over coordinates.
        """
        provenance = stage.provenance
        relation = provenance.maker.get(_take(stage, v))
        if not isinstance(relation, Positions):
            raise ScheduleError(f"{v!r} was not made by pos. Apply coord to the loop that pos made, before any split.")
        restored = Provenance(tuple(r for r in provenance.relations if r is not relation), provenance.bounds)
        renamed = _mark(stage, v, name=new, variable=relation.coordinate)
        return _checked_names(replace(renamed, provenance=restored))

    @step
    @staticmethod
    def unroll(stage: Stage, v: str, factor: int | None = None) -> Stage:
        """Copies the body of loop `v`, `factor` times or for every iteration.

        A whole unrolling needs a constant extent. A reduction gets an accumulator for each copy. On a vectorized
        loop, the copies are vectors.

        Parameters
        ----------
        v
            The loop to unroll.
        factor
            The number of copies; by default one for each iteration.
        """
        return _mark(stage, v, unroll=factor or nest.WHOLLY)

    @step
    @staticmethod
    def vectorize(stage: Stage, v: str) -> Stage:
        """Runs loop `v` a vector at a time. It is the innermost, or has only a reduction inside it.

        Parameters
        ----------
        v
            The loop whose iterations become the lanes. Its tail is masked.
        """
        return _mark(stage, v, vectorized=True)

    @step
    @staticmethod
    def parallel(stage: Stage, v: str) -> Stage:
        """Shares loop `v` among threads.

        Small work stays on one thread. A reduction is privatised, and combined in order.

        Parameters
        ----------
        v
            The loop to share. A kernel has at most one.
        """
        return _mark(stage, v, parallel=True)

    @step
    @staticmethod
    def prefetch(stage: Stage, operand: str, v: str, distance: int) -> Stage:
        """Fetches a dense operand `distance` iterations of `v` ahead, if it outgrows the cache.

        Parameters
        ----------
        operand
            The name of a dense operand.
        v
            A loop that indexes it.
        distance
            How many iterations ahead to fetch.
        """
        loop = stage.loops[_place(stage, v)]
        moved = set(stage.provenance.axes(loop.variable))
        found = [
            nest.Prefetch(access, distance)
            for access in _accesses_to(operand, accesses(stage.term, stage.target))
            if access.operand.structure is None and moved & stage.space.axes_of(access)
        ]
        found = [own for own in found if own.access != stage.target] or found  # a copy may keep its source's name
        if not found:
            raise ScheduleError(
                f"{operand} is not a plain array whose place changes with {v!r}. "
                "Prefetch a dense operand at a loop that indexes it."
            )
        return _mark(stage, v, prefetches=(*loop.prefetches, *found))

    @step
    @staticmethod
    def cache(stage: Stage, operand: str, at: str) -> Stage:
        """Holds the part of an input, or of the result, that one iteration of `at` uses in a temporary.

        An input is packed in the order of the loops inside `at`. The result is summed there, and written out once.

        Parameters
        ----------
        operand
            The name of an input, or of the result.
        at
            The loop in whose body the temporary lives.
        """
        if operand == stage.target.operand.name:
            return _mark(stage, at, accumulates=True)
        return _with_temporaries(stage, at, [*_accesses_to(operand, accesses(stage.term))])

    @step
    @staticmethod
    def precompute(stage: Stage, expr: str, at: str) -> Stage:
        """Computes a subexpression into a temporary, once for each iteration of `at`.

        Parameters
        ----------
        expr
            A part of the expression, as text.
        at
            The loop in whose body the temporary lives.
        """
        found = find_subexpression(stage.term, expr)
        if found is None:
            raise ScheduleError(f"{expr!r} is not a part of {show(stage.term, casts=False)}. Keep its grouping.")
        return _with_temporaries(stage, at, [found])

    @step
    @staticmethod
    def bound(stage: Stage, v: str, extent: int) -> Stage:
        """Promises that loop `v` has at most `extent` iterations. Each call checks it.

        The loop can then be unrolled, or held in registers.

        Parameters
        ----------
        v
            A loop whose extent does not depend on a pattern.
        extent
            The most iterations that it may have.
        """
        provenance, variable = stage.provenance, stage.loops[_place(stage, v)].variable
        if provenance.positions(variable):
            raise ScheduleError(
                f"the extent of {v!r} depends on the pattern, so it cannot be checked beforehand. "
                f'Use split("{v}", ...), whose inner piece has a constant extent.'
            )
        return replace(stage, provenance=Provenance(provenance.relations, (*provenance.bounds, (variable, extent))))

    @step
    @staticmethod
    def tensorize(stage: Stage, v: str, intrinsic: str) -> Stage:
        """Runs loop `v` and those inside it as the intrinsic of that name.

        The loops must match its definition. "register_tile" and the dot products run on any processor, and "mma" on
        a GPU.

        Parameters
        ----------
        v
            The outermost of the loops to replace.
        intrinsic
            "register_tile", "dot_uint8_int8", "dot_int16", "gathered_dot" or "mma".
        """
        if intrinsic == nest.MATRIX_PRODUCT:
            for loop in stage.loops[_place(stage, v) :]:
                stage = _bind(stage, loop.name, nest.MATRIX_PRODUCT)
            return stage
        if intrinsic not in INTRINSICS:
            names = ", ".join(map(repr, [*INTRINSICS, nest.MATRIX_PRODUCT]))
            raise ScheduleError(f"there is no such intrinsic. They are {names}.")
        place = _place(stage, v)
        return replace(stage, loops=(*stage.loops[:place], *INTRINSICS[intrinsic].mark(stage, stage.loops[place:])))

    @step
    @staticmethod
    def bind(stage: Stage, v: str, gpu_axis: str) -> Stage:
        """Maps the iterations of loop `v` onto each "block", "warp" or "thread" of a GPU.

        Before:  for v in range(n): ...
        After:   for v in range(this unit, n, units): ...

        The units are a GPU's blocks, a block's warps or a warp's threads. They may share the terms of a reduction,
        which are then combined in a fixed order.

        Parameters
        ----------
        v
            The loop to map.
        gpu_axis
            "block", "warp" or "thread".
        """
        if gpu_axis not in nest.GPU_AXES:
            raise ScheduleError(f"there is no such GPU axis. They are {', '.join(map(repr, nest.GPU_AXES))}.")
        return _bind(stage, v, gpu_axis)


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


def _check_positions(stage: Stage, v: str, operand: str, access: Access, depths: range) -> None:
    if not requires(stage.formula, access):
        others = dict.fromkeys(a.operand.name for a in atoms(stage.formula) if footprint(a) != footprint(access))
        raise ScheduleError(
            f"it would skip {'entries of ' + ', '.join(others) if others else 'elements'}: "
            f"{show(stage.term, casts=False)} also contributes where {show(access)} is absent. "
            f'Use split("{v}", ...) to tile the coordinates instead.'
        )
    chain = stage.space.chain(access)
    covered = [chain[depth].coordinate for depth in depths]
    for iterator in stage.space.iterators(stage.iterated):
        if iterator not in chain and not iterator.level.is_unique and iterator.coordinate in covered:
            raise ScheduleError(
                f"{iterator.operand.name} may repeat a coordinate, so it cannot be searched, and must lead the loop. "
                f"Take pos of {iterator.operand.name} instead."
            )
    if stage.space.leader not in (None, access.operand.structure):
        raise ScheduleError(f"the parts of a composite lead these loops. Take pos of {stage.target.operand.name}.")
    if len(depths) > 1 and not all(chain[depth].level.is_contiguous for depth in depths):
        raise ScheduleError(
            f"the rows of {operand} are interleaved, so its positions do not run across them. "
            "Take pos of the inner loop alone."
        )
    if any(stage.space.axis_at[chain[d].coordinate] in stage.space.axes_for(chain[d].parent) for d in depths):
        raise ScheduleError(f"{show(access)} repeats an index, so that level is searched. Leave {v!r} as it is.")


def _bind(stage: Stage, name: str, binding: str) -> Stage:
    if earlier := stage.loops[_place(stage, name)].binding:
        raise ScheduleError(f"an earlier step gave {name!r} to {earlier!r}. Split it, and use a piece for each.")
    return _mark(stage, name, binding=binding)
