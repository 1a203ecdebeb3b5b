"""Lowers a program into its one entry: check the arguments, allocate, launch, and wrap the results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sparsa.backends.cpu.runtime.entry import Entry, build_entry
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.loop_expressions import NULL, ZERO, Expression, as_index
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.types import type_of
from sparsa.compiler.lower.arguments import Arguments
from sparsa.compiler.lower.bounds_checks import RangeCheck, check_range
from sparsa.compiler.lower.exports import Callback, Exports
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.lower.fused_rows import write_by_rows
from sparsa.compiler.lower.output.dense_output import check_bounds, fill, write
from sparsa.compiler.lower.output.sparse_output import assemble
from sparsa.compiler.lower.output.streaming import footprint
from sparsa.compiler.lower.prefetch_policy import decide_prefetching
from sparsa.compiler.lower.realign import realigned
from sparsa.compiler.lower.scan_loop import Repeat, Temporary, repeat
from sparsa.compiler.lower.size_rules import Limit, Rule, Sizes
from sparsa.compiler.notation.expressions import Access, Operand, accesses
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.space import part_format
from sparsa.storage.handle import PartView


@dataclass(frozen=True)
class Result:
    """The plans that write one result: one, or one for each part of a composite. `source` owns its pattern."""

    plans: tuple[Plan, ...]
    schedules: tuple[Schedule, ...]
    source: Access | None
    is_default: bool
    alone: Result | None = None  # a better form, if it shares no row loop

    @property
    def operand(self) -> Operand:
        return self.plans[0].stage.target.operand

    @property
    def reads(self) -> set[Operand]:
        stage = self.plans[0].stage
        read = accesses(stage.value, *stage.target.subscripts, *([self.source] if self.source else []))
        return {access.operand for access in read}


@dataclass(frozen=True, eq=False)
class Kernel:
    """One result, or several that share a row loop. The `private` ones are never stored whole."""

    results: tuple[Result, ...]
    private: tuple[Operand, ...] = ()

    @property
    def reads(self) -> set[Operand]:
        return set().union(*(result.reads for result in self.results))


@dataclass(frozen=True)
class Alias:
    operand: Operand
    source: Operand

    @property
    def reads(self) -> set[Operand]:
        return {self.source, *(self.operand.pattern_owner or ())[:1]}


@dataclass(frozen=True)
class Custom:
    """A step that lowers itself. If it `is_ordered`, it runs after all the steps before it."""

    text: str
    lower: Callable[[Frame], None]
    reads: set[Operand]
    is_ordered: bool = False


Launch = Kernel | Alias | RangeCheck | Custom | Callback | Repeat


@dataclass(frozen=True)
class Interface:
    """`inputs` are the user's arguments, and `received` what was looked up for them, each with its place.

    With None for what was looked up, the entry only checks the inputs. If the program calls back, the last
    argument is what it calls.

    The entry returns the shape and the index
    arrays of each of the `patterns` that it built; and then for each output, a plain array, or a shape and values.
    """

    argument_count: int
    inputs: Sequence[tuple[int, Operand]]
    supplied: Collection[Operand]  # inputs that another program made
    received: Sequence[tuple[int, Operand]]
    sizes: Sequence[tuple[int, Size]]
    rules: Sequence[Rule]
    limits: Sequence[Limit]
    destinations: Mapping[Operand, Operand]
    written: Collection[Operand]  # arguments that are updated in place
    patterns: Sequence[Operand]
    outputs: Sequence[Operand]


def lower_program(interface: Interface, launches: Sequence[Launch], target: Target) -> Module:
    return build_entry(interface.argument_count, lambda entry: _Program(entry, interface, target).lower(launches))


class _Program:
    def __init__(self, entry: Entry, interface: Interface, target: Target) -> None:
        self.entry, self.interface, self.frame = entry, interface, Frame(entry.status, target)
        self.arguments = Arguments(entry, self.frame)
        self.sizes = Sizes(entry, self.frame, interface.rules, interface.limits)
        self.exports = Exports(self.arguments, interface.argument_count - 1)
        entry.owned = lambda: self.frame.owned

    def lower(self, launches: Sequence[Launch]) -> None:
        entry, interface, frame, arguments = self.entry, self.interface, self.frame, self.arguments
        for place, size in interface.sizes:
            arguments.read_size(place, size)
        for place, operand in interface.inputs:
            is_written = operand in (*interface.destinations.values(), *interface.written)
            arguments.read(place, operand, is_written, is_users=operand not in interface.supplied)
        self.sizes.derive(after_work=False)
        if interface.received:
            with entry.builder.when(entry.is_none(interface.received[0][0])):
                entry.finish([])
        for place, operand in interface.received:
            arguments.read(place, operand, is_users=False)
        self.sizes.derive(after_work=False)

        with entry.working(sum(map(frame.slots, frame.buffers), self._elements(launches))):
            self._run(launches, interface.outputs)
        entry.raise_if_failed()

        returned = [piece for operand in interface.patterns for piece in self.exports.pattern(operand)]
        for operand in interface.outputs:
            if operand in interface.destinations:
                returned.append(entry.new_reference(arguments.objects[interface.destinations[operand]]))
            else:
                returned += self.exports.values(operand)
        for buffer in frame.owned:
            frame.release(buffer)
        entry.finish(returned)

    def _elements(self, launches: Sequence[Launch]) -> Expression:
        """About how many the launches write."""
        results = (result.operand for launch in launches if isinstance(launch, Kernel) for result in launch.results)
        return sum((self.frame.slots(o) for o in results if o.structure is None and self.frame.knows(*o.shape)), ZERO)

    def _run(self, launches: Sequence[Launch], outputs: Sequence[Operand]) -> None:
        frame, outside = self.frame, list(self.frame.owned)
        last = {operand: number for number, launch in enumerate(launches) for operand in launch.reads}
        for number, launch in enumerate(launches):
            if isinstance(launch, Kernel):
                _launch(frame, launch, self.interface.destinations)
            elif isinstance(launch, Alias):
                alias(frame, launch)
            elif isinstance(launch, RangeCheck):
                check_range(frame, launch)
            elif isinstance(launch, Callback):
                self.exports.call_back(launch)
            elif isinstance(launch, Repeat):
                self._repeat(launch)
            else:
                launch.lower(frame)
            self.sizes.derive()
            release_unread(frame, {*outputs, *(operand for operand in last if last[operand] > number)}, outside)

    def _repeat(self, loop: Repeat) -> None:
        frame, launches = self.frame, loop.launches
        work = sum((frame.slots(operand) for operand in loop.borrowed), self._elements(launches))
        temporaries = [
            temporary for temporary in _temporaries(frame, launches) if temporary.operand not in loop.outputs
        ]
        repeat(self.entry, frame, self.sizes, loop, temporaries, work, lambda: self._run(launches, loop.outputs))


def _temporaries(frame: Frame, launches: Sequence[Launch]) -> Iterator[Temporary]:
    """The results of a loop's body whose sizes are known before the loop."""
    last: dict[Operand, int] = {}
    for number, launch in reversed(list(enumerate(launches))):
        until = last.get(launch.operand, number) if isinstance(launch, Alias) else number
        last.update({operand: max(until, last.get(operand, 0)) for operand in launch.reads})
    for number, launch in enumerate(launches):
        for result in launch.results if isinstance(launch, Kernel) else ():
            operand, is_shared = result.operand, result.source and result.source.operand in frame.buffers
            if (operand.structure is None or is_shared) and frame.knows(*operand.shape):
                if isinstance(launch, Kernel) and operand not in launch.private:
                    yield Temporary(operand, layout(frame, result)[1], number, last.get(operand, number))


def release_unread(frame: Frame, needed: set[Operand], outside: Sequence[Expression]) -> None:
    """Gives buffers back as soon as they are dead, so that the next kernel gets them while they are warm."""
    live = {id(array) for operand in needed if operand in frame.buffers for array in frame.buffers[operand].arrays}
    live.update(map(id, outside))
    for owned in [owned for owned in frame.owned if id(owned) not in live]:
        if any(array is owned for buffer in reversed(frame.buffers.values()) for array in buffer.arrays):
            frame.release(owned)


def alias(frame: Frame, step: Alias) -> None:
    operand = step.operand
    values = frame.buffers[step.source].values if operand.has_values else None
    if operand.pattern_owner is None:
        frame.buffers[operand] = Buffer(values, frame.packed_strides(operand))
    else:
        frame.buffers[operand] = Buffer(values, (), _shared_parts(frame, operand, *operand.pattern_owner))


def _launch(frame: Frame, kernel: Kernel, destinations: Mapping[Operand, Operand]) -> None:
    plans = [plan for result in kernel.results for plan in result.plans]
    for plan in plans:
        check_bounds(frame, plan)
    if plans[0].assembly:
        assemble(frame, plans[0], plans[0].assembly)
        return
    for result in kernel.results:
        operand = result.operand
        if operand in destinations:
            frame.buffers[operand] = frame.buffers[destinations[operand]]
            continue
        buffer, shape = layout(frame, result)
        values = NULL if operand in kernel.private else frame.places.get(operand)
        if values is None:
            values = frame.allocate(type_of(operand.dtype), shape, operand.name)
        frame.buffers[operand] = buffer._replace(values=values)
    frame.footprint = footprint(frame, [plan.stage for plan in plans], kernel.private)
    with frame.kernel(), realigned(frame, plans, [result.operand for result in kernel.results]):
        for plan in plans:
            decide_prefetching(frame, plan)
        if len(kernel.results) > 1:
            write_by_rows(frame, plans, kernel.private)
            return
        if any(plan.needs_fill for plan in plans):
            fill(frame, plans[0])
        for plan in plans:
            write(frame, plan)


def layout(frame: Frame, result: Result) -> tuple[Buffer, tuple[Expression, ...]]:
    """A result's buffer without its values, and their shape."""
    operand, source = result.operand, result.source
    if source is None:
        return Buffer(None, frame.packed_strides(operand)), frame.shape(operand)
    own = result.plans[0].stage.target.indices
    dimensions = [own.index(index) if index in own else -1 for index in source.indices]
    parts = _shared_parts(frame, operand, source.operand, dimensions)
    return Buffer(None, (), parts), (sum((part.slots for part in parts), ZERO),)


def _shared_parts(frame: Frame, operand: Operand, owner: Operand, dimensions: Sequence[int]) -> tuple[PartView, ...]:
    """The owner's deciding levels, then the operand's own dense ones. `dimensions` maps the owner's to its own."""
    parts, shape = [], frame.shape(operand)
    for number, view in enumerate(frame.buffers[owner].parts):
        format = part_format(operand, number)
        levels = list(view.levels[: deciding_depth(format)])
        for coordinate in format.coordinates[len(levels) :]:
            extent = as_index(coordinate.extent(shape))
            levels.append(LevelView(levels[-1].size * extent, ZERO, NULL, NULL, NULL, extent))
        parts.append(PartView(tuple(levels), {dimensions[d]: order for d, order in view.orders.items()}))
    return tuple(parts)
