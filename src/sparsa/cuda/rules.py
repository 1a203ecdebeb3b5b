"""Default schedules for a GPU, from the same traits of a stage as those for a CPU.

The rules give each *row*, the outermost axis of the result, to a group of threads, and pick the axis along which
those threads read consecutive memory. A result with no long axis shares a reduction among blocks instead.
"""

from __future__ import annotations

from collections.abc import Iterator

from sparsa.codegen.target import Target
from sparsa.cuda.matrix_plans import half_factors
from sparsa.cuda.plans import USUAL_THREADS, DevicePlan, plan_device, power_of_two_from
from sparsa.errors import ScheduleError
from sparsa.loop.device import MATRIX_COLUMNS, MATRIX_DEPTH, MATRIX_ROWS, WARP
from sparsa.notation.printer import show
from sparsa.schedule.legality import carried_axes, walkers
from sparsa.schedule.nest import MATRIX_PRODUCT, Stage
from sparsa.schedule.provenance import Axis
from sparsa.schedule.schedule import Schedule, apply_steps
from sparsa.schedule.traits import Picks, Traits, names

CHUNK = 256  # entries that a group takes, when they are balanced
_LANES_FOR_ENTRIES = 8  # the rows of most graphs would leave most of a whole warp idle
_MOST_TURNS = 4  # vectors of the result that a thread holds at once
_MOST_COPIES = 4  # of a block's rows, unrolled
_WIDEST_PRIVATE_DOT = 64
_TERMS_FOR_A_BLOCK = 4096
_SHORT = 64  # an axis that one thread may walk alone

Scheduled = tuple[Schedule, DevicePlan]


def default_schedule(stage: Stage, target: Target, lanes: int | None = None) -> Scheduled:
    """With `lanes`, rows go to groups of that many threads, so that stages can share a kernel."""
    if found := _first_legal(stage, _candidates(Traits(stage, target), lanes)):
        return found
    raise ScheduleError(
        f"{show(stage.target)} = {show(stage.value, casts=False)} has no GPU schedule: none of its long loops can be "
        'shared among threads. Give it a schedule, or move its operands with to("cpu").'
    )


def varied_schedules(stage: Stage, target: Target, picks: Picks) -> Iterator[tuple[Picks, Schedule]]:
    """The legal schedules that differ from these picks in one choice."""

    def build(picks: Picks) -> tuple[Traits, Scheduled | None]:
        traits = Traits(stage, target)
        traits.picks = picks
        is_balanced = traits.choose("balanced", False, bool(traits.held))
        return traits, _balanced(traits) if is_balanced else _first_legal(stage, _candidates(traits, None))

    for name, others in build(picks)[0].offered.items():
        for changed in ({**picks, name: other} for other in others):
            if found := build(changed)[1]:
                yield changed, found[0]


def balanced_schedule(stage: Stage, target: Target) -> Scheduled | None:
    """Equal runs of entries for every group, however they are spread over the rows."""
    return _balanced(Traits(stage, target))


def _balanced(traits: Traits) -> Scheduled | None:
    if len(traits.held) != 2 or traits.held[0] not in traits.free or not traits.walks_alone(traits.held[1]):
        return None
    rows, columns = traits.held
    nest = _Nest(traits, traits.held)
    nest.schedule = nest.schedule.fuse(rows.name, columns.name, "pairs").pos("pairs", "entry", _owner(traits, columns))
    nest.replace(rows.name, "entry")
    nest.replace(columns.name)
    chunk, inside = nest.split("entry", "chunk", "member", traits.choose("chunk", CHUNK, CHUNK // 4, CHUNK * 4))
    if (axis := _thread_axis(traits, rows)) in traits.movable and axis:
        nest.outside = inside
        lanes = nest.along_elements(axis, None)
    else:
        nest.bindings[inside], lanes = "thread", WARP
    nest.deal_rows(chunk, lanes)
    return _first_legal(traits.stage, iter([nest.finished()]))


def shared_terms_schedule(stage: Stage, target: Target, term: Axis) -> Scheduled | None:
    """For a result too small to keep the GPU busy."""
    return _first_legal(stage, iter([_by_terms(Traits(stage, target), term, is_threaded=True)]))


def _first_legal(stage: Stage, schedules: Iterator[Schedule]) -> Scheduled | None:
    for schedule in schedules:
        try:
            return schedule, apply_steps(schedule, stage, plan_device)
        except ScheduleError:
            continue
    return None


def _candidates(traits: Traits, lanes: int | None) -> Iterator[Schedule]:
    """From the best down."""
    if lanes is None and (schedule := _on_tensor_cores(traits)) and traits.choose("tensor cores", True, False):
        yield schedule
    order = [*traits.held, *traits.result_order(traits.movable)]
    outermost = [
        axis for axis in order if axis in (*order[:1], *traits.movable) and axis not in carried_axes(traits.stage)
    ]
    long = [axis for axis in outermost if axis.extent is None]
    row = next((axis for axis in [*long, *outermost] if axis in traits.free), None)
    term = next((axis for axis in long if axis not in traits.free), None) if traits.stage.reduction else None
    for is_threaded in True, False:
        if term and row not in long:
            yield _by_terms(traits, term, is_threaded)
        if row:
            yield _by_rows(traits, row, lanes, is_threaded)
    if outermost and traits.stage.reduction:
        yield from (_by_terms(traits, outermost[0], is_threaded) for is_threaded in (True, False))
    if all(axis.extent is not None and axis.extent <= _SHORT for axis in traits.axes):
        yield Schedule()


class _Nest:
    """A schedule under construction, and the order that its loops will have."""

    def __init__(self, traits: Traits, first: list[Axis]) -> None:
        rest = [axis for axis in (*traits.held, *traits.result_order(traits.movable)) if axis not in first]
        self.traits, self.order = traits, names([*first, *rest])
        self.schedule = Schedule() if self.order == names(traits.axes) else Schedule().reorder(*self.order)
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
        stems = (axis.name for axis in self.traits.axes if f"{name}_".startswith(f"{axis.name}_"))
        stem = max(stems, key=len, default="entry")
        pieces = f"{stem}_{outer}", f"{stem}_{inner}"
        self.schedule = self.schedule.split(name, *pieces, size)
        self.replace(name, *pieces)
        return pieces

    def counted(self, axis: Axis) -> str:
        """A loop over the axis whose iterations can be counted off: its entries, if it is a sparse level."""
        if not self.traits.is_walked(axis):
            return axis.name
        if not self.traits.walks_alone(axis):  # each coordinate is searched for
            return self.split(axis.name, "each", "found", 1)[0]
        self.schedule = self.schedule.pos(axis.name, f"{axis.name}_entry", _owner(self.traits, axis))
        self.replace(axis.name, f"{axis.name}_entry")
        return f"{axis.name}_entry"

    def deal_rows(self, name: str, lanes: int) -> None:
        threads = self.traits.choose("threads", USUAL_THREADS, USUAL_THREADS // 2, USUAL_THREADS * 2)
        block, warp = self.split(name, "block", "warp", threads // lanes)
        self.bindings |= {block: "block", warp: "warp"}

    def in_vectors(self, axis: Axis) -> tuple[str, int | None]:
        """Makes the axis innermost, in vectors if they divide it. Gives the loop over those, and its extent."""
        self.move(axis.name)
        width = self.traits.lanes
        if axis.extent is None or axis.extent % width or width == 1 or self.traits.merit(axis) <= 0:
            return axis.name, axis.extent
        vectors, self.vector = self.split(axis.name, "vector", "lane", width)
        return vectors, axis.extent // width

    def along_elements(self, axis: Axis, lanes: int | None) -> int:
        """Threads take consecutive vectors of a dense axis. Gives how many threads."""
        name, extent = self.in_vectors(axis)
        is_free = axis in self.traits.free
        size = min(power_of_two_from(extent or 2 * WARP), WARP * (_MOST_TURNS if is_free else 1))
        size = self.traits.choose("width", size, *(size // n for n in (2, 4) if size // n >= 4))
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
        stems = tuple(f"{axis.name}_" for axis in self.traits.reducing)
        own = (name for name in self.order if self.bindings.get(name) not in ("block", "warp"))
        return next((name for name in own if name == self.outside or f"{name}_".startswith(stems)), None)

    def finished(self) -> Schedule:
        """Totals stay in registers only at constant places, so their loops are unrolled or leave the reduction."""
        traits, first, copies, unrolled = self.traits, self.first_reducing(), 1, list[str]()
        for axis in (axis for axis in traits.movable if axis in traits.free and axis.name in self.order):
            if first and axis.name not in self.bindings and self.order.index(axis.name) > self.order.index(first):
                if axis.extent and copies * axis.extent <= _MOST_COPIES:
                    copies, unrolled = copies * axis.extent, [*unrolled, axis.name]
                else:
                    self.move(axis.name, before=first)
        schedule = self.schedule.reorder(*self.order) if len(self.order) > 1 else self.schedule
        for name in unrolled:
            schedule = schedule.unroll(name)
        for name in self.order:
            schedule = schedule.bind(name, self.bindings[name]) if name in self.bindings else schedule
        return schedule.vectorize(self.vector) if self.vector else schedule


def _owner(traits: Traits, axis: Axis) -> str:
    return walkers(traits.space, traits.tracks, axis)[0].operand.name


def _entry_axis(traits: Traits, taken: Axis | None = None) -> Axis | None:
    """The last sparse level, if it has many entries under each parent."""
    axis = traits.held[-1] if traits.held else None
    if axis is None or axis is taken or not traits.walks_alone(axis):
        return None
    return None if walkers(traits.space, traits.tracks, axis)[0].level.is_single else axis


def _dense_axis(traits: Traits, taken: Axis) -> Axis | None:
    usable = (
        axis for axis in traits.movable[::-1] if axis is not taken and axis.extent != 1 and traits.merit(axis) > -10
    )
    return max(usable, key=traits.merit, default=None)


def _thread_axis(traits: Traits, taken: Axis) -> Axis | None:
    """A short dot product for each entry is best left to one thread, which needs no shuffles."""
    dense, entries = _dense_axis(traits, taken), _entry_axis(traits, taken)
    if entries and dense and dense in traits.reducing and dense.extent:
        return entries if traits.choose("private dots", dense.extent <= _WIDEST_PRIVATE_DOT, True, False) else dense
    return dense or entries


def _by_rows(traits: Traits, row: Axis, lanes: int | None, is_threaded: bool) -> Schedule:
    nest, cached = _Nest(traits, [row]), []
    name, axis, dense = nest.counted(row), _thread_axis(traits, row) if is_threaded else None, _dense_axis(traits, row)
    if axis and dense and row in traits.movable and traits.merit(row) > max(traits.merit(dense), 0):
        axis = None  # neighbouring rows are what lie together in memory
    if axis is None:
        lanes = lanes or 1
    elif axis is dense:
        lanes = nest.along_elements(axis, lanes)
    else:
        lanes = nest.along_entries(axis, lanes or traits.choose("lanes", _LANES_FOR_ENTRIES, 2, 4, 16, WARP))
        if dense:
            nest.in_vectors(dense)
            # Every thread reads all of such an operand's row, so the group loads it once.
            same = (a for a in traits.inputs if not a.operand.is_sparse and traits.space.axes_of(a) == {row, dense})
            once = [access.operand.name for access in traits.inputs]
            cached = [access.operand.name for access in same if once.count(access.operand.name) == 1]
    nest.deal_rows(name, lanes)
    schedule = nest.finished()
    is_cached = bool(cached) and traits.choose("cache", True, False)
    for operand in cached if is_cached else ():
        schedule = schedule.cache(operand, nest.order[1])
    return schedule


def _by_terms(traits: Traits, term: Axis, is_threaded: bool) -> Schedule:
    """Each block reduces runs of the terms into its own copy of the result."""
    nest = _Nest(traits, [term])
    axis = _thread_axis(traits, term) if is_threaded else None
    is_alone = is_threaded and axis is None and not traits.free
    block, rest = nest.split(nest.counted(term), "block", "term", _TERMS_FOR_A_BLOCK if is_alone else _SHORT)
    nest.bindings[block], nest.outside = "block", rest
    if is_alone:
        rest, thread = nest.split(rest, "warp", "thread", WARP)
        nest.bindings[thread] = "thread"
    elif axis in traits.movable and axis:
        nest.along_elements(axis, None)
    elif axis:
        nest.along_entries(axis, _LANES_FOR_ENTRIES)
    if other := next((a for a in traits.movable if a in traits.free and a not in (axis, term) and is_threaded), None):
        nest.move(other.name, before=nest.order[1])
        nest.bindings[other.name] = "warp"
    elif is_threaded and not traits.free:
        nest.bindings[rest] = "warp"
    schedule = nest.finished()
    return (
        schedule.cache(traits.stage.target.operand.name, nest.order[nest.order.index(rest) - 1])
        if traits.free
        else schedule
    )


def _on_tensor_cores(traits: Traits) -> Schedule | None:
    """A warp takes a tile of the result, if three dense axes of the product are long enough to fill fragments."""
    if (factors := half_factors(traits.stage)) is None:
        return None

    def find(uses: tuple[bool, bool], among: list[Axis], least: int) -> Axis | None:
        fitting = (axis for axis in traits.movable[::-1] if axis in among and (axis.extent or least) >= least)
        return next((axis for axis in fitting if tuple(traits.uses(f, axis) for f in factors) == uses), None)

    depth = find((True, True), traits.reducing, MATRIX_DEPTH)
    for uses in (True, False), (False, True):
        rows, columns = find(uses, traits.free, MATRIX_ROWS), find(uses[::-1], traits.free, MATRIX_COLUMNS)
        if rows and columns and depth:
            break
    else:
        return None
    nest, tiles = _Nest(traits, []), []
    width = min(-(-(columns.extent or WARP) // MATRIX_COLUMNS) * MATRIX_COLUMNS, WARP)
    for axis, size in (rows, MATRIX_ROWS), (columns, width), (depth, MATRIX_DEPTH):
        tiles.append(nest.split(axis.name, "tile", "fragment", size))
        nest.move(tiles[-1][1])
    first = nest.first_reducing()
    for name in [name for name in nest.order[:-3] if name in (tiles[0][0], tiles[1][0], *names(traits.free))]:
        if name not in names(traits.held):
            nest.move(name, before=first)
    outer = nest.order[: nest.order.index(str(first))]
    if not outer or (traits.held and traits.held[0].name not in outer):
        return None
    block = nest.counted(traits.held[0]) if traits.held else outer[0]
    if (columns.extent or 2 * width) > width:
        nest.bindings |= {block: "block", tiles[1][0]: "warp"}
    elif (entries := _entry_axis(traits, *traits.held[:1])) and entries in traits.free:
        nest.bindings |= {block: "block", nest.counted(entries): "warp"}
    else:
        nest.deal_rows(block, WARP)
    totals_at = nest.order[nest.order.index(str(first)) - 1]
    return nest.finished().cache(traits.stage.target.operand.name, totals_at).tensorize(tiles[0][1], MATRIX_PRODUCT)
