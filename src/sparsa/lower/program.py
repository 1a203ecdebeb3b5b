"""Lowers a run of kernels into one entry: check the arguments, allocate, launch, and wrap the results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from sparsa.codegen.target import Target
from sparsa.formats.levels import LevelView
from sparsa.loop.expressions import NULL, ZERO, Expression, as_index
from sparsa.loop.statements import Module
from sparsa.loop.types import type_of
from sparsa.lower.arguments import Arguments, Rule
from sparsa.lower.assemble import assemble
from sparsa.lower.frame import Buffer, Frame
from sparsa.lower.picked import picked_operands
from sparsa.lower.require import RangeCheck, check_range
from sparsa.lower.rows import write_by_rows
from sparsa.lower.write import check_bounds, fill, write
from sparsa.notation.expressions import INDEX_DTYPE, Access, Operand, accesses
from sparsa.notation.presence import deciding_depth
from sparsa.notation.sizes import Size
from sparsa.runtime.entry import Entry, build_entry
from sparsa.schedule.plan import Plan
from sparsa.schedule.schedule import Schedule
from sparsa.schedule.space import part_format
from sparsa.storage.handle import PartView


@dataclass(frozen=True)
class Result:
    """The plans that write one result: one, or one for each part of a composite. `source` lends its pattern."""

    plans: tuple[Plan, ...]
    schedules: tuple[Schedule, ...]
    source: Access | None
    is_default: bool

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
        return {self.source, *(self.operand.lender or ())[:1]}


@dataclass(frozen=True)
class Custom:
    """A step that lowers itself. If it `is_ordered`, it runs after all the steps before it."""

    lower: Callable[[Frame], None]
    reads: set[Operand]
    is_ordered: bool = False


Launch = Kernel | Alias | RangeCheck | Custom


@dataclass(frozen=True)
class Interface:
    """`inputs` are the user's arguments, and `received` the results of earlier steps, each with its place.

    For each output, the entry returns a plain array; or else the shape, the values, and then, if the
    pattern is new, the offsets and coordinates of each compressed level.
    """

    argument_count: int
    inputs: Sequence[tuple[int, Operand]]
    received: Sequence[tuple[int, Operand]]
    sizes: Sequence[tuple[int, Size]]
    rules: Sequence[Rule]
    limits: Sequence[tuple[Size, int, int]]
    destinations: Mapping[Operand, Operand]
    outputs: Sequence[Operand]
    written: Collection[Operand]  # arguments that are updated in place


def lower_program(interface: Interface, launches: Sequence[Launch], target: Target) -> Module:
    return build_entry(interface.argument_count, lambda entry: _lower(entry, interface, launches, target))


def _lower(entry: Entry, interface: Interface, launches: Sequence[Launch], target: Target) -> None:
    frame = Frame(entry.status, target)
    arguments = Arguments(entry, frame)
    for place, size in interface.sizes:
        arguments.read_size(place, size)
    for place, operand in interface.inputs:
        arguments.read(place, operand, is_written=operand in (*interface.destinations.values(), *interface.written))
    for place, operand in interface.received:
        arguments.read(place, operand, is_users=False)
    arguments.derive_sizes(interface.rules)
    arguments.check_limits(interface.limits)
    results = [result for launch in launches if isinstance(launch, Kernel) for result in launch.results]
    for plan in (plan for result in results for plan in result.plans):
        check_bounds(frame, plan)

    dense_results = [result.operand for result in results if result.operand.structure is None]
    with entry.working(sum(map(frame.slots, [*frame.buffers, *dense_results]), ZERO)):
        for number, launch in enumerate(launches):
            if isinstance(launch, Kernel):
                _launch(frame, launch, interface.destinations)
            elif isinstance(launch, Alias):
                _alias(frame, launch)
            elif isinstance(launch, Custom):
                launch.lower(frame)
            else:
                check_range(frame, launch)
            _release_unread(frame, set(interface.outputs).union(*(later.reads for later in launches[number + 1 :])))
    entry.raise_if_failed(frame.owned)

    built = {result.operand for result in results if result.plans[0].assembly}
    returned: list[Expression] = []
    for operand in interface.outputs:
        if operand in interface.destinations:
            returned.append(entry.new_reference(arguments.objects[interface.destinations[operand]]))
        else:
            returned += _wrap(entry, frame, operand, operand in built)
    entry.finish(returned)


def _release_unread(frame: Frame, needed: set[Operand]) -> None:
    """Gives buffers back as soon as they are dead, so that the next kernel gets them while they are warm."""
    live = {id(frame.buffers[operand].values) for operand in needed if operand in frame.buffers}
    dead = {id(buffer.values) for buffer in frame.buffers.values()} - live
    for buffer in [buffer for buffer in frame.owned if id(buffer) in dead]:
        frame.release(buffer)


def _alias(frame: Frame, alias: Alias) -> None:
    operand = alias.operand
    values = frame.buffers[alias.source].values if operand.has_values else None
    if operand.lender is None:
        frame.buffers[operand] = Buffer(values, frame.packed_strides(operand))
    else:
        frame.buffers[operand] = Buffer(values, (), _shared_parts(frame, operand, *operand.lender))


def _launch(frame: Frame, kernel: Kernel, destinations: Mapping[Operand, Operand]) -> None:
    plans = [plan for result in kernel.results for plan in result.plans]
    if plans[0].assembly:
        assemble(frame, plans[0], plans[0].assembly)
        return
    for result in kernel.results:
        operand, source = result.operand, result.source
        if operand in destinations:
            frame.buffers[operand] = frame.buffers[destinations[operand]]
            continue
        if source is None:
            buffer, shape = Buffer(None, frame.packed_strides(operand)), frame.shape(operand)
        else:
            own = result.plans[0].stage.target.indices
            dimensions = [own.index(index) if index in own else -1 for index in source.indices]
            buffer = Buffer(None, (), _shared_parts(frame, operand, source.operand, dimensions))
            shape = (sum((part.slots for part in buffer.parts), ZERO),)
        values = NULL if operand in kernel.private else frame.allocate(type_of(operand.dtype), shape, operand.name)
        frame.buffers[operand] = buffer._replace(values=values)
    written = {result.operand for result in kernel.results}
    with frame.kernel(), ExitStack() as stack:
        for plan in plans:
            stack.enter_context(picked_operands(frame, plan, written))
        if len(kernel.results) > 1:
            write_by_rows(frame, plans, kernel.private)
            return
        if any(plan.needs_fill for plan in plans):
            fill(frame, plans[0])
        for plan in plans:
            write(frame, plan)


def _shared_parts(frame: Frame, operand: Operand, lender: Operand, dimensions: Sequence[int]) -> tuple[PartView, ...]:
    """The lender's deciding levels, then the operand's own dense ones. `dimensions` maps the lender's to its own."""
    parts, shape = [], frame.shape(operand)
    for number, view in enumerate(frame.buffers[lender].parts):
        format = part_format(operand, number)
        levels = list(view.levels[: deciding_depth(format)])
        for coordinate in format.coordinates[len(levels) :]:
            extent = as_index(coordinate.extent(shape))
            levels.append(LevelView(levels[-1].size * extent, ZERO, NULL, NULL, NULL, extent))
        parts.append(PartView(tuple(levels), {dimensions[d]: order for d, order in view.orders.items()}))
    return tuple(parts)


def _wrap(entry: Entry, frame: Frame, operand: Operand, is_built: bool) -> list[Expression]:
    buffer, shape = frame.buffers[operand], frame.shape(operand)
    if operand.structure is None:
        return [entry.wrap(buffer.data, operand.dtype, shape)]
    results = [*map(entry.integer, shape), entry.wrap(buffer.data, operand.dtype, [frame.slots(operand)])]
    parents = as_index(1)
    for level, view in zip(part_format(operand, 0).levels, buffer.parts[0].levels) if is_built else ():
        if level.stores_coordinates:
            results.append(entry.wrap(view.offsets, INDEX_DTYPE, [parents + 1]))
            results.append(entry.wrap(view.coordinates, level.index_dtype, [view.size]))
        parents = view.size
    return results
