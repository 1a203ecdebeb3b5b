"""Default schedules, from rules that read a stage's accesses, formats and target.

The rules pick the axis to vectorize along, by which accesses it steps through one element at a time,
and then arrange tiles, packing, prefetching and threads around that choice.
"""

from __future__ import annotations

from sparsa.codegen.target import Target
from sparsa.notation.expressions import Access, Index, accesses, evaluated, free_indices, stride_of
from sparsa.notation.presence import deciding_indices
from sparsa.notation.promotion import accumulator_dtype
from sparsa.schedule.legality import carried_axes, colliding_axes, is_driven_by, is_gathering, walkers
from sparsa.schedule.nest import Stage
from sparsa.schedule.provenance import Axis
from sparsa.schedule.schedule import Schedule
from sparsa.schedule.space import level_coordinates, part_format

_PREFETCH_BYTES = 4096  # in flight ahead of a loop
_ROWS_AHEAD = 4
_SMALL_BLOCK = 16  # the largest constant extent that is unrolled whole
_MOST_UNROLLED = 64
_STREAMED_TILE = 1024
_PANEL_DEPTH = 1024  # of a packed panel, along the reduction
_ROW_TILES_PER_BLOCK = 48  # that share one packed panel


def default_schedule(stage: Stage, target: Target) -> Schedule:
    return _Rules(stage, target).schedule()


class _Rules:
    def __init__(self, stage: Stage, target: Target) -> None:
        self.stage, self.space, self.target = stage, stage.space, target
        self.axes = list(self.space.axes)
        self.tracks = self.space.tracks(stage.walked)
        self.inputs = [part for part in evaluated(stage.term) if isinstance(part, Access) and part.subscripts]
        self.lanes = target.lanes(accumulator_dtype(stage.term.dtype).itemsize)
        plain = {self.space.indices.index(s) for s in stage.target.subscripts if isinstance(s, Index)}
        self.free = [axis for axis in self.axes if set(axis.coordinate.base.dimensions) <= plain]
        self.reducing = [axis for axis in self.axes if axis not in self.space.axes_of(stage.target)]
        # Storage fixes the order of sparse levels and of those above them. The other axes can go anywhere.
        held = set(carried_axes(stage)).union(*(self.space.axes_for(t) for t in self.tracks if t.is_sparse))
        if stage.assembles:
            levels = part_format(stage.target.operand, 0).levels
            last = max(depth for depth, level in enumerate(levels) if level.stores_coordinates)
            held |= {self.space.axis_at[c] for c in level_coordinates(stage.target, self.space.indices)[: last + 1]}
        self.held = [axis for axis in self.axes if axis in held]
        self.movable = [axis for axis in self.axes if axis not in held]

    def schedule(self) -> Schedule:
        if not self.axes:
            return Schedule()
        if self.stage.assembles:
            return self.assembly()
        if not self.held and self.stage.reduction and (pair := self.reuse_pair()):
            return self.outer_product_tiles(*pair)
        vector = max(reversed(self.movable), key=self.merit, default=None)
        if vector is not None and vector in self.free and self.reducing and self.merit(vector) > -10:
            return self.row_tiles(vector)
        return self.plain_order(vector if vector is not None and self.merit(vector) > -10 else None)

    def steps_by_one(self, access: Access, axis: Axis) -> bool:
        """Whether consecutive values of the axis reach consecutive elements."""
        operand, space = access.operand, self.space
        if operand.structure is None:
            subscripts = [access.subscripts[dimension] for dimension in operand.order]
            moved = [index for index in free_indices(subscripts[-1]) if axis in space.axes_of(index)]
            if operand.strides == "any" or axis in space.axes_of(*subscripts[:-1]):
                return False
            if any(stride_of(subscripts[-1], index) != 1 for index in moved):
                return False
            return (
                axis in space.axes_of(subscripts[-1])
                and axis.coordinate.divisor == 1
                and not axis.coordinate.base.permuted
            )
        last = space.chain(access)[-1]
        return axis in space.axes_for(last) - space.axes_for(last.parent)

    def uses(self, access: Access, axis: Axis) -> bool:
        return axis in self.space.axes_of(access)

    def is_strided(self, access: Access, axis: Axis) -> bool:
        return self.uses(access, axis) and not self.steps_by_one(access, axis)

    def merit(self, axis: Axis) -> float:
        """How well an axis vectorizes. A very short one leaves most lanes idle."""
        weighted = [(access, 2) for access in self.inputs] + [(self.stage.target, 1 if self.reducing else 3)]
        score = sum(weight * (-1 if self.is_strided(a, axis) else 1) for a, weight in weighted if self.uses(a, axis))
        is_short = axis.extent is not None and axis.extent <= max(1, self.lanes // 8)
        return -20 if is_short or axis in colliding_axes(self.stage) else max(score, -9)

    def result_order(self, axes: list[Axis]) -> list[Axis]:
        """Axes in the order that the target stores them, and then the others."""
        target = self.stage.target
        stored = [target.subscripts[d] for d in target.operand.order] if target.operand.structure is None else []
        return sorted(
            axes, key=lambda a: next((n for n, s in enumerate(stored) if a in self.space.axes_of(s)), len(stored))
        )

    def unroll_blocks(self, schedule: Schedule, axes: list[Axis], copies: int = 1) -> Schedule:
        """Unrolls small dense blocks, such as those of a blocked format, from the inside out."""
        for axis in reversed(axes):
            if axis not in self.movable or not axis.extent or axis.extent > _SMALL_BLOCK:
                break
            copies *= axis.extent
            if copies > _MOST_UNROLLED:
                break
            schedule = schedule.unroll(axis.name)
        return schedule

    def prefetch(self, schedule: Schedule, inner: Axis) -> Schedule:
        """Rows that a sparse level or an id picks out of a dense operand are beyond the hardware's guessing."""
        ids = [s for access in self.inputs for s in access.subscripts if any(a.subscripts for a in accesses(s))]
        looking_up = [axis for axis in self.movable if axis in self.space.axes_of(*ids) and axis is not inner]
        picker = next(reversed([*filter(self.walks_alone, self.held), *looking_up]), None)
        row = max(1, inner.extent or 64) * self.stage.term.dtype.itemsize
        picked = [a for a in self.inputs if picker and a.operand.structure is None and self.uses(a, picker)]
        picked = [a for a in picked if picker not in looking_up or a.is_scatter]
        for name in dict.fromkeys(access.operand.name for access in picked if self.steps_by_one(access, inner)):
            assert picker is not None
            schedule = schedule.prefetch(name, picker.name, max(8, min(32, _PREFETCH_BYTES // row)))
        # Among so many scattered reads, the hardware also falls behind on the rows that are read in order.
        for access in self.inputs if picked and self.held and self.held[0] is not picker else ():
            is_streamed = access not in picked and access.operand.structure is None and self.uses(access, self.held[0])
            if is_streamed and self.steps_by_one(access, inner):
                schedule = schedule.prefetch(access.operand.name, self.held[0].name, _ROWS_AHEAD)
        return schedule

    def walks_alone(self, axis: Axis) -> bool:
        found = walkers(self.space, self.tracks, axis)
        return len(found) == 1 and is_driven_by(self.space, self.stage.formula, found)

    def assembly(self) -> Schedule:
        schedule, first, last = Schedule(), self.axes[0], self.axes[-1]
        compressed = [level.stores_coordinates for level in part_format(self.stage.target.operand, 0).levels]
        stored = [self.space.axis_at[c] for c in level_coordinates(self.stage.target, self.space.indices)]
        if first is stored[0]:
            schedule = schedule.parallel(first.name)
        ends = max(depth for depth, is_compressed in enumerate(compressed) if is_compressed) + 1
        in_block = self.axes[:ends] == stored[:ends]
        return schedule.vectorize(last.name) if in_block and last in self.movable else schedule

    def plain_order(self, vector: Axis | None) -> Schedule:
        """One vectorized loop inside the others: elementwise work, dot products, and walks with nothing dense."""
        others = self.result_order([axis for axis in self.movable if axis is not vector])
        if vector is None and not self.held:
            order = others
        else:
            outer = [axis for axis in others if axis in self.free and not self.tracks]
            order = [*outer, *self.held, *(axis for axis in others if axis not in outer), *([vector] if vector else [])]
        schedule = Schedule() if order == self.axes else Schedule().reorder(*(axis.name for axis in order))
        innermost = order[-1]
        if vector:
            schedule = self.prefetch(schedule.vectorize(vector.name), vector)
            vectors = None if vector.extent is None else -(-vector.extent // self.lanes)
            if vector in self.reducing and (vectors is None or vectors >= 8):
                schedule = schedule.unroll(vector.name, 4 if vectors is None or vectors >= 32 else 2)
            schedule = self.unroll_blocks(schedule, order[1:-1], vectors or 4)
        elif innermost in self.movable:
            schedule = self.unroll_blocks(schedule, order[1:])
        elif self.walks_alone(innermost):
            schedule = self.sparse_innermost(schedule, innermost)
        shared = next((axis for axis in order if axis not in carried_axes(self.stage) and axis.extent != 1), None)
        return (
            schedule
            if shared is None or (shared is not order[0] and order[0].extent != 1)
            else schedule.parallel(shared.name)
        )

    def sparse_innermost(self, schedule: Schedule, axis: Axis) -> Schedule:
        (track,) = walkers(self.space, self.tracks, axis)
        if track.level.keyword == "singleton":
            return schedule
        if axis in self.reducing:  # a gather costs as much as its scalar loads, and a masked one more
            is_consecutive = track.level.is_contiguous and not is_gathering(self.stage, axis)
            return schedule.vectorize(axis.name) if is_consecutive else schedule.unroll(axis.name, 4)
        return (
            schedule.vectorize(axis.name) if track in self.stage.own_tracks and track.level.is_contiguous else schedule
        )

    def row_tiles(self, vector: Axis) -> Schedule:
        """A run of the result along the vector axis stays in registers while the reduction goes by."""
        stage, name = self.stage, vector.name
        others = [*self.held, *self.result_order([axis for axis in self.movable if axis is not vector])]
        blocks = [
            a
            for a in others
            if a in self.movable and a in self.free and a.extent and a.extent <= _SMALL_BLOCK and self.held
        ]
        outer = [
            a for a in others if a not in self.reducing and a not in blocks and (a in self.movable or self.leads(a))
        ]
        inner = [axis for axis in others if axis not in outer]
        scatters = any(axis not in self.reducing and axis not in blocks for axis in inner)
        strided = [a.operand.name for a in self.inputs if a.operand.structure is None and self.is_strided(a, vector)]
        packs = bool(self.held) and bool(strided or (scatters and self.is_strided(stage.target, vector)))
        if scatters and not packs:
            return self.plain_order(vector)

        rows = 1
        for axis in blocks:
            rows *= axis.extent or 1
        tile, tiles = self.tile_width(vector, rows, narrow=packs)
        tile_outer, tile_inner = f"{name}_tile", f"{name}_lane"
        inside = [*(axis.name for axis in inner), tile_inner]
        schedule = Schedule().split(name, tile_outer, tile_inner, tile)
        if packs:  # packing is worth it only if all the sparse work reuses it
            schedule = schedule.reorder(tile_outer, *(axis.name for axis in outer), *inside)
            for operand in dict.fromkeys(strided):
                schedule = schedule.cache(operand, tile_outer)
            holds_result = scatters and all(axis in self.reducing or axis in self.free for axis in others)
            if holds_result and not self.tracks_result():
                schedule = schedule.cache(stage.target.operand.name, tile_outer)
            shared = outer[0].name if outer and vector.extent is not None and not scatters else tile_outer
        else:
            schedule = self.prefetch(schedule.reorder(*(axis.name for axis in outer), tile_outer, *inside), vector)
            shared = outer[0].name if outer else tile_outer if tiles != 1 else inner[0].name
            if tiles is not None and 1 < tiles <= 4 and (vector.extent or 0) % tile and shared != tile_outer:
                schedule = schedule.unroll(tile_outer)  # so that the last, shorter tile has constant masks
        return self.unroll_blocks(schedule.vectorize(tile_inner), inner, tile // self.lanes or 1).parallel(shared)

    def tracks_result(self) -> bool:
        return bool(self.stage.own_tracks) or self.stage.shares_target

    def leads(self, axis: Axis) -> bool:
        """Whether a held axis comes before every held reduction."""
        return not any(earlier in self.reducing for earlier in self.held[: self.held.index(axis)])

    def tile_width(self, vector: Axis, rows: int, narrow: bool) -> tuple[int, int | None]:
        """The width of a register tile, and how many there are if that is known."""
        if (
            any(vector in self.space.axes_of(*deciding_indices(a)) for a in self.inputs if a.operand.is_sparse)
            and not vector.extent
        ):
            # Each step of the reduction reads another long run, such as a diagonal. Memory streams only long pieces.
            return _STREAMED_TILE, None
        most = max(1, (self.target.vector_registers - 3) // rows)
        usual = max(1, min(most, 2 if narrow else 8))
        if vector.extent is None:
            return usual * self.lanes, None
        vectors = max(1, -(-vector.extent // self.lanes))
        tiles = -(-vectors // (usual if narrow or (vectors > most and vectors % usual == 0) else most))
        return -(-vectors // tiles) * self.lanes, tiles

    def reuse_pair(self) -> tuple[Axis, Axis] | None:
        """Two result axes such that a tile over both reuses every load: the rows, and the columns."""
        free = [axis for axis in self.result_order(self.free) if self.merit(axis) > -20]
        if len(free) < 2 or not self.reducing or len(self.free) + len(self.reducing) < len(self.axes):
            return None
        columns = free[-1]
        for rows in reversed(free[:-1]):
            kinds = {(self.uses(access, rows), self.uses(access, columns)) for access in self.inputs}
            if (True, True) not in kinds and (True, False) in kinds and (False, True) in kinds:
                return rows, columns
        return None

    def outer_product_tiles(self, rows: Axis, columns: Axis) -> Schedule:
        """Goto and van de Geijn's scheme: a register tile, fed from a packed panel that fits the core's cache."""
        registers, m, n = self.target.vector_registers, rows.name, columns.name
        vectors = 2 if registers <= 16 else 4
        if columns.extent is not None:
            vectors = min(vectors, -(-columns.extent // self.lanes))
        height, width = min(12, (registers - vectors - 2) // vectors), vectors * self.lanes
        *slower, depth = self.reducing
        panel = self.target.cache_bytes // 2 // self.target.vector_bytes // vectors // _PANEL_DEPTH
        batch = [axis.name for axis in self.result_order(self.free) if axis not in (rows, columns)]
        k = depth.name
        schedule = (
            Schedule()
            .split(m, f"{m}_tiles", f"{m}_row", height)
            .split(f"{m}_tiles", f"{m}_block", f"{m}_tile", _ROW_TILES_PER_BLOCK)
            .split(n, f"{n}_tiles", f"{n}_lane", width)
            .split(f"{n}_tiles", f"{n}_block", f"{n}_tile", max(1, panel))
            .split(k, f"{k}_block", f"{k}_step", _PANEL_DEPTH)
            .reorder(
                *(*batch, f"{m}_block", f"{n}_block", f"{k}_block", f"{m}_tile", f"{n}_tile"),
                *(*(axis.name for axis in slower), f"{k}_step", f"{m}_row", f"{n}_lane"),
            )
        )
        blocks = f"{n}_block"
        for name in reversed([*batch, f"{m}_block"]):
            schedule, blocks = schedule.fuse(name, blocks, f"{name}_and_{blocks}"), f"{name}_and_{blocks}"
        for name in dict.fromkeys(a.operand.name for a in self.inputs if self.uses(a, columns) and self.uses(a, depth)):
            schedule = schedule.cache(name, f"{k}_block")
        return schedule.unroll(f"{m}_row").vectorize(f"{n}_lane").parallel(blocks)
