"""Lowers a run of kernels into one entry: check the arguments, allocate, launch, and wrap the results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sparsa.codegen.target import Target
from sparsa.formats.levels import LevelView
from sparsa.loop.expressions import NULL, ZERO, Expression, as_index
from sparsa.loop.statements import Module
from sparsa.loop.types import type_of
from sparsa.lower.arguments import Arguments
from sparsa.lower.assemble import assemble
from sparsa.lower.frame import Buffer, Frame
from sparsa.lower.picked import picked_operands
from sparsa.lower.write import check_bounds, fill, write
from sparsa.notation.expressions import INDEX_DTYPE, Access, Operand, accesses
from sparsa.notation.presence import deciding_depth
from sparsa.notation.sizes import Size
from sparsa.runtime.entry import Entry, build_entry
from sparsa.schedule.plan import Plan
from sparsa.schedule.space import part_format
from sparsa.storage.handle import PartView


@dataclass(frozen=True)
class Kernel:
    """The plans that write one result: one, or one for each part of a composite. `source` lends its pattern."""

    plans: tuple[Plan, ...]
    source: Access | None

    @property
    def target(self) -> Access:
        return self.plans[0].stage.target

    @property
    def operands(self) -> set[Operand]:
        return {access.operand for access in accesses(self.plans[0].stage.value, self.target)}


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
    limits: Sequence[tuple[Size, int, int]]
    destinations: Mapping[Operand, Operand]
    outputs: Sequence[Operand]


def lower_program(interface: Interface, kernels: Sequence[Kernel], target: Target) -> Module:
    return build_entry(interface.argument_count, lambda entry: _lower(entry, interface, kernels, target))


def _lower(entry: Entry, interface: Interface, kernels: Sequence[Kernel], target: Target) -> None:
    frame = Frame(entry.status, target)
    arguments = Arguments(entry, frame)
    for place, size in interface.sizes:
        arguments.read_size(place, size)
    for place, operand in interface.inputs:
        arguments.read(place, operand, is_written=operand in interface.destinations.values())
    for place, operand in interface.received:
        arguments.read(place, operand, is_users=False)
    arguments.check_limits(interface.limits)
    for kernel in kernels:
        for plan in kernel.plans:
            check_bounds(frame, plan)

    dense_results = [kernel.target.operand for kernel in kernels if kernel.target.operand.structure is None]
    with entry.working(sum(map(frame.slots, [*frame.buffers, *dense_results]), as_index(0))):
        for number, kernel in enumerate(kernels):
            _launch(frame, kernel, interface.destinations)
            needed = set(interface.outputs).union(*(later.operands for later in kernels[number + 1 :]))
            for operand in (earlier.target.operand for earlier in kernels[: number + 1]):
                if operand not in needed and any(buffer is frame.buffers[operand].values for buffer in frame.owned):
                    frame.release(frame.buffers[operand].data)
    entry.raise_if_failed(frame.owned)

    built = {kernel.target.operand for kernel in kernels if kernel.plans[0].assembly}
    results: list[Expression] = []
    for operand in interface.outputs:
        if operand in interface.destinations:
            results.append(entry.new_reference(arguments.objects[interface.destinations[operand]]))
        else:
            results += _wrap(entry, frame, operand, operand in built)
    entry.finish(results)


def _launch(frame: Frame, kernel: Kernel, destinations: Mapping[Operand, Operand]) -> None:
    first, operand = kernel.plans[0], kernel.target.operand
    if first.assembly:
        assemble(frame, first, first.assembly)
        return
    element = type_of(operand.dtype)
    if operand in destinations:
        frame.buffers[operand] = frame.buffers[destinations[operand]]
    elif kernel.source is None:
        values = frame.allocate(element, frame.shape(operand), operand.name)
        frame.buffers[operand] = Buffer(values, frame.packed_strides(operand))
    else:
        parts = _shared_parts(frame, kernel.source, kernel.target)
        values = frame.allocate(element, [sum((part.slots for part in parts), as_index(0))], operand.name)
        frame.buffers[operand] = Buffer(values, (), parts)
    with frame.kernel():
        if any(plan.needs_fill for plan in kernel.plans):
            fill(frame, first)
        for plan in kernel.plans:
            with picked_operands(frame, plan):
                write(frame, plan)


def _shared_parts(frame: Frame, source: Access, target: Access) -> tuple[PartView, ...]:
    """The source's deciding levels, and then the target's own dense ones."""
    parts, shape = [], frame.shape(target.operand)
    for number, view in enumerate(frame.buffers[source.operand].parts):
        format = part_format(target.operand, number)
        levels = list(view.levels[: deciding_depth(format)])
        for coordinate in format.coordinates[len(levels) :]:
            extent = as_index(coordinate.extent(shape))
            levels.append(LevelView(levels[-1].size * extent, ZERO, NULL, NULL, NULL, extent))
        orders = {target.indices.index(source.indices[dimension]): order for dimension, order in view.orders.items()}
        parts.append(PartView(tuple(levels), orders))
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
