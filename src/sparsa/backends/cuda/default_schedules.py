"""Default schedules for a GPU, from the same analysis of a stage as those for a CPU.

The rules give each *row*, the outermost axis of the result, to a group of threads, and choose the axis along which
those threads read consecutive memory. A result with no long axis shares a reduction among blocks instead.
"""

from __future__ import annotations

from collections.abc import Iterator

from sparsa import heuristics
from sparsa.backends.cuda.device_plan import DevicePlan, plan_device, power_of_two_from
from sparsa.backends.cuda.matrix_plans import are_halves, matrix_factors
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.device import MATRIX_COLUMNS, MATRIX_DEPTH, MATRIX_ROWS, WARP
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.schedule.legality import carried_axes, level_iterators
from sparsa.compiler.schedule.nest import MATRIX_PRODUCT, Stage
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule, apply_steps
from sparsa.compiler.schedule.stage_analysis import StageAnalysis, names
from sparsa.errors import ScheduleError

Planned = tuple[Schedule, DevicePlan]


def choose_schedule(analysis: StageAnalysis, lanes: int | None = None) -> Planned:
    """With `lanes`, rows go to groups of that many threads, so that stages can share a kernel."""
    stage, is_balanced = analysis.stage, analysis.choose("balanced", False, bool(analysis.held))
    if found := _balanced(analysis) if is_balanced else _first_legal(stage, _candidates(analysis, lanes)):
        return found
    raise ScheduleError(
        f"{show(stage.target)} = {show(stage.value, casts=False)} has no GPU schedule: none of its long loops can be "
        'shared among threads. Give it a schedule, or move its operands with to("cpu").'
    )


def balanced_schedule(stage: Stage, target: Target) -> Planned | None:
    """Equal runs of entries for every group, however they are spread over the rows."""
    return _balanced(StageAnalysis(stage, target))


def _balanced(analysis: StageAnalysis) -> Planned | None:
    if (
        len(analysis.held) != 2
        or analysis.held[0] not in analysis.free
        or not analysis.iterates_alone(analysis.held[1])
    ):
        return None
    rows, columns = analysis.held
    nest = _Nest(analysis, analysis.held)
    nest.schedule = nest.schedule.fuse(rows.name, columns.name, "pairs").pos(
        "pairs", "entry", _owner(analysis, columns)
    )
    nest.replace(rows.name, "entry")
    nest.replace(columns.name)
    chunk, inside = nest.split(
        "entry",
        "chunk",
        "member",
        analysis.choose("chunk", heuristics.GPU_CHUNK, heuristics.GPU_CHUNK // 4, heuristics.GPU_CHUNK * 4),
    )
    if (axis := _thread_axis(analysis, rows)) in analysis.movable and axis:
        nest.outside = inside
        lanes = nest.along_elements(axis, None)
    else:
        nest.bindings[inside], lanes = "thread", WARP
    nest.map_rows(chunk, lanes)
    return _first_legal(analysis.stage, iter([nest.finished()]))


def shared_terms_schedule(stage: Stage, target: Target, term: Axis) -> Planned | None:
    """For a result too small to keep the GPU busy."""
    return _first_legal(stage, iter([_by_terms(StageAnalysis(stage, target), term, is_threaded=True)]))


def _first_legal(stage: Stage, schedules: Iterator[Schedule]) -> Planned | None:
    for schedule in schedules:
        try:
            return schedule, apply_steps(schedule, stage, plan_device)
        except ScheduleError:
            continue
    return None


def _candidates(analysis: StageAnalysis, lanes: int | None) -> Iterator[Schedule]:
    """From the best down."""
    if lanes is None and (schedule := _on_tensor_cores(analysis)) and analysis.choose("tensor cores", True, False):
        yield schedule
    order = [*analysis.held, *analysis.result_order(analysis.movable)]
    outermost = [
        axis for axis in order if axis in (*order[:1], *analysis.movable) and axis not in carried_axes(analysis.stage)
    ]
    long = [axis for axis in outermost if axis.extent is None]
    row = next((axis for axis in [*long, *outermost] if axis in analysis.free), None)
    term = next((axis for axis in long if axis not in analysis.free), None) if analysis.stage.reduction else None
    for is_threaded in True, False:
        if term and row not in long:
            yield _by_terms(analysis, term, is_threaded)
        if row:
            yield _by_rows(analysis, row, lanes, is_threaded)
    if outermost and analysis.stage.reduction:
        yield from (_by_terms(analysis, outermost[0], is_threaded) for is_threaded in (True, False))
    if all(axis.extent is not None and axis.extent <= heuristics.GPU_SHORT_AXIS for axis in analysis.axes):
        yield Schedule()


class _Nest:
    """A schedule under construction, and the order that its loops will have."""

    def __init__(self, analysis: StageAnalysis, first: list[Axis]) -> None:
        rest = [axis for axis in (*analysis.held, *analysis.result_order(analysis.movable)) if axis not in first]
        self.analysis, self.order = analysis, names([*first, *rest])
        self.schedule = Schedule() if self.order == names(analysis.axes) else Schedule().reorder(*self.order)
        self.bindings: dict[str, str] = {}
        self.vector: str | None = None
        self.outside: str | None = None  # a loop across rows or terms, which the tiles of a dense axis enclose

    def replace(self, name: str, *new: str) -> None:
        place = self.order.index(name)
        self.order[place : place + 1] = new

    def move(self, name: str, before: str | None = None) -> None:
        self.order.remove(name)
        self.order.insert(len(self.order) if before is None else self.order.index(before), name)

    def split(self, name: str, outer: str, inner: str, size: int) -> tuple[str, str]:
        stems = (axis.name for axis in self.analysis.axes if f"{name}_".startswith(f"{axis.name}_"))
        stem = max(stems, key=len, default="entry")
        pieces = f"{stem}_{outer}", f"{stem}_{inner}"
        self.schedule = self.schedule.split(name, *pieces, size)
        self.replace(name, *pieces)
        return pieces

    def counted(self, axis: Axis) -> str:
        """A loop over the axis whose iterations can be counted off: its entries, if it is a sparse level."""
        if not self.analysis.is_iterated(axis):
            return axis.name
        if not self.analysis.iterates_alone(axis):  # each coordinate is searched for
            return self.split(axis.name, "each", "found", 1)[0]
        self.schedule = self.schedule.pos(axis.name, f"{axis.name}_entry", _owner(self.analysis, axis))
        self.replace(axis.name, f"{axis.name}_entry")
        return f"{axis.name}_entry"

    def map_rows(self, name: str, lanes: int) -> None:
        threads = self.analysis.choose(
            "threads", heuristics.GPU_THREADS, heuristics.GPU_THREADS // 2, heuristics.GPU_THREADS * 2
        )
        block, warp = self.split(name, "block", "warp", threads // lanes)
        self.bindings |= {block: "block", warp: "warp"}

    def in_vectors(self, axis: Axis) -> tuple[str, int | None]:
        """Makes the axis innermost, in vectors if they divide it. Gives the loop over those, and its extent."""
        self.move(axis.name)
        width = self.analysis.lanes
        if axis.extent is None or axis.extent % width or width == 1 or self.analysis.merit(axis) <= 0:
            return axis.name, axis.extent
        vectors, self.vector = self.split(axis.name, "vector", "lane", width)
        return vectors, axis.extent // width

    def along_elements(self, axis: Axis, lanes: int | None) -> int:
        """Threads take consecutive vectors of a dense axis. Gives how many threads."""
        name, extent = self.in_vectors(axis)
        is_free = axis in self.analysis.free
        size = min(power_of_two_from(extent or 2 * WARP), WARP * (heuristics.GPU_MOST_TURNS if is_free else 1))
        size = self.analysis.choose("width", size, *(size // n for n in (2, 4) if size // n >= 4))
        tile, thread = self.split(name, "tile", "thread", max(size, lanes or 1))
        if is_free:  # totals stay in registers while the whole reduction runs
            self.move(tile, before=self.first_reducing() or thread)
        self.bindings[thread] = "thread"
        return min(max(size, lanes or 1), WARP)

    def along_entries(self, axis: Axis, lanes: int) -> int:
        self.bindings[self.split(self.counted(axis), "step", "thread", lanes)[1]] = "thread"
        return lanes

    def first_reducing(self) -> str | None:
        """Of the loops that a thread runs in turn, the outermost that moves along the terms."""
        stems = tuple(f"{axis.name}_" for axis in self.analysis.reducing)
        own = (name for name in self.order if self.bindings.get(name) not in ("block", "warp"))
        return next((name for name in own if name == self.outside or f"{name}_".startswith(stems)), None)

    def finished(self) -> Schedule:
        """Totals stay in registers only at constant places, so their loops are unrolled or leave the reduction."""
        analysis, first, copies, unrolled = self.analysis, self.first_reducing(), 1, list[str]()
        for axis in (axis for axis in analysis.movable if axis in analysis.free and axis.name in self.order):
            if first and axis.name not in self.bindings and self.order.index(axis.name) > self.order.index(first):
                if axis.extent and copies * axis.extent <= heuristics.GPU_MOST_UNROLLED_ROWS:
                    copies, unrolled = copies * axis.extent, [*unrolled, axis.name]
                else:
                    self.move(axis.name, before=first)
        schedule = self.schedule.reorder(*self.order) if len(self.order) > 1 else self.schedule
        for name in unrolled:
            schedule = schedule.unroll(name)
        for name in self.order:
            schedule = schedule.bind(name, self.bindings[name]) if name in self.bindings else schedule
        return schedule.vectorize(self.vector) if self.vector else schedule


def _owner(analysis: StageAnalysis, axis: Axis) -> str:
    return level_iterators(analysis.space, analysis.iterators, axis)[0].operand.name


def _entry_axis(analysis: StageAnalysis, taken: Axis | None = None) -> Axis | None:
    """The last sparse level, if it has many entries under each parent."""
    axis = analysis.held[-1] if analysis.held else None
    if axis is None or axis is taken or not analysis.iterates_alone(axis):
        return None
    return None if level_iterators(analysis.space, analysis.iterators, axis)[0].level.is_single else axis


def _dense_axis(analysis: StageAnalysis, taken: Axis) -> Axis | None:
    usable = (
        axis for axis in analysis.movable[::-1] if axis is not taken and axis.extent != 1 and analysis.merit(axis) > -10
    )
    return max(usable, key=analysis.merit, default=None)


def _thread_axis(analysis: StageAnalysis, taken: Axis) -> Axis | None:
    """A short dot product for each entry is best left to one thread, which needs no shuffles."""
    dense, entries = _dense_axis(analysis, taken), _entry_axis(analysis, taken)
    if entries and dense and dense in analysis.reducing and dense.extent:
        return (
            entries
            if analysis.choose("private dots", dense.extent <= heuristics.GPU_WIDEST_PRIVATE_DOT, True, False)
            else dense
        )
    return dense or entries


def _by_rows(analysis: StageAnalysis, row: Axis, lanes: int | None, is_threaded: bool) -> Schedule:
    nest, cached = _Nest(analysis, [row]), []
    name, axis, dense = (
        nest.counted(row),
        _thread_axis(analysis, row) if is_threaded else None,
        _dense_axis(analysis, row),
    )
    if axis and dense and row in analysis.movable and analysis.merit(row) > max(analysis.merit(dense), 0):
        axis = None  # neighbouring rows are what lie together in memory
    if axis is None:
        lanes = lanes or 1
    elif axis is dense:
        lanes = nest.along_elements(axis, lanes)
    else:
        lanes = nest.along_entries(
            axis, lanes or analysis.choose("lanes", heuristics.GPU_LANES_FOR_ENTRIES, 2, 4, 16, WARP)
        )
        if dense:
            nest.in_vectors(dense)
            # Every thread reads all of such an operand's row, so the group loads it once.
            same = (a for a in analysis.inputs if not a.operand.is_sparse and analysis.space.axes_of(a) == {row, dense})
            once = [access.operand.name for access in analysis.inputs]
            cached = [access.operand.name for access in same if once.count(access.operand.name) == 1]
    nest.map_rows(name, lanes)
    schedule = nest.finished()
    is_cached = bool(cached) and analysis.choose("cache", True, False)
    for operand in cached if is_cached else ():
        schedule = schedule.cache(operand, nest.order[1])
    return schedule


def _by_terms(analysis: StageAnalysis, term: Axis, is_threaded: bool) -> Schedule:
    """Each block reduces runs of the terms into its own copy of the result."""
    nest = _Nest(analysis, [term])
    axis = _thread_axis(analysis, term) if is_threaded else None
    is_alone = is_threaded and axis is None and not analysis.free
    block, rest = nest.split(
        nest.counted(term), "block", "term", heuristics.GPU_TERMS_FOR_A_BLOCK if is_alone else heuristics.GPU_SHORT_AXIS
    )
    nest.bindings[block], nest.outside = "block", rest
    if is_alone:
        rest, thread = nest.split(rest, "warp", "thread", WARP)
        nest.bindings[thread] = "thread"
    elif axis in analysis.movable and axis:
        nest.along_elements(axis, None)
    elif axis:
        nest.along_entries(axis, heuristics.GPU_LANES_FOR_ENTRIES)
    if other := next(
        (a for a in analysis.movable if a in analysis.free and a not in (axis, term) and is_threaded), None
    ):
        nest.move(other.name, before=nest.order[1])
        nest.bindings[other.name] = "warp"
    elif is_threaded and not analysis.free:
        nest.bindings[rest] = "warp"
    schedule = nest.finished()
    return (
        schedule.cache(analysis.stage.target.operand.name, nest.order[nest.order.index(rest) - 1])
        if analysis.free
        else schedule
    )


def _on_tensor_cores(analysis: StageAnalysis) -> Schedule | None:
    """A warp takes a tile of the result, if three dense axes of the product are long enough to fill fragments.

    Other factors than 16-bit floats take up to six instructions in place of one, and so only do where there are blocks.
    """
    if (factors := matrix_factors(analysis.stage)) is None or not (are_halves(*factors) or analysis.held):
        return None
    used = [*map(analysis.space.axes_of, factors)]

    def find(uses: tuple[bool, bool], among: list[Axis], least: int) -> Axis | None:
        fitting = (axis for axis in analysis.movable[::-1] if axis in among and (axis.extent or least) >= least)
        return next((axis for axis in fitting if tuple(axis in own for own in used) == uses), None)

    depth = find((True, True), analysis.reducing, MATRIX_DEPTH)
    for uses in (True, False), (False, True):
        rows, columns = find(uses, analysis.free, MATRIX_ROWS), find(uses[::-1], analysis.free, MATRIX_COLUMNS)
        if rows and columns and depth:
            break
    else:
        return None
    nest, tiles = _Nest(analysis, []), []
    width = min(-(-(columns.extent or WARP) // MATRIX_COLUMNS) * MATRIX_COLUMNS, WARP)
    for axis, size in (rows, MATRIX_ROWS), (columns, width), (depth, MATRIX_DEPTH):
        tiles.append(nest.split(axis.name, "tile", "fragment", size))
        nest.move(tiles[-1][1])
    first = nest.first_reducing()
    for name in [name for name in nest.order[:-3] if name in (tiles[0][0], tiles[1][0], *names(analysis.free))]:
        if name not in names(analysis.held):
            nest.move(name, before=first)
    outer = nest.order[: nest.order.index(str(first))]
    if not outer or (analysis.held and analysis.held[0].name not in outer):
        return None
    block = nest.counted(analysis.held[0]) if analysis.held else outer[0]
    if (columns.extent or 2 * width) > width:
        nest.bindings |= {block: "block", tiles[1][0]: "warp"}
    elif (entries := _entry_axis(analysis, *analysis.held[:1])) and entries in analysis.free:
        nest.bindings |= {block: "block", nest.counted(entries): "warp"}
    else:
        nest.map_rows(block, WARP)
    totals_at = nest.order[nest.order.index(str(first)) - 1]
    return nest.finished().cache(analysis.stage.target.operand.name, totals_at).tensorize(tiles[0][1], MATRIX_PRODUCT)
