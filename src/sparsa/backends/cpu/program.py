"""Lowers a program for a CPU into one function: check the arguments, run the steps, and give the results."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from sparsa.backends.cpu import group_by, id_checks, splice_rows, substitute_rows
from sparsa.backends.cpu.arguments import Arguments
from sparsa.backends.cpu.fused_rows import write_by_rows
from sparsa.backends.cpu.realign import realigned
from sparsa.backends.cpu.repeated_nests import RepeatedNests
from sparsa.backends.cpu.rolled_loop import run_rolled
from sparsa.backends.cpu.runtime.calling_convention import ARGUMENT, INTEGER, NOTHING, Caller, Words
from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Interface
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.callbacks import Adopt, HostCallback
from sparsa.compiler.graph.grouping import Bags, Compress, GroupBy, Offsets
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Cond, Node, Scan
from sparsa.compiler.graph.passes.carry_updates import Overwrite
from sparsa.compiler.graph.passes.rolling import Rolled
from sparsa.compiler.graph.passes.slicing import Reserve
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.graph.splices import Splice
from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.loop.loop_expressions import NULL, ONE, ZERO, Expression, offset, product
from sparsa.compiler.loop.types import INDEX, type_of
from sparsa.compiler.lower.control_flow import branch, repeat
from sparsa.compiler.lower.frame import Buffer, Frame, Positions
from sparsa.compiler.lower.output.dense_output import check_bounds, fill, write
from sparsa.compiler.lower.output.sparse_output import assemble
from sparsa.compiler.lower.output.streaming import footprint
from sparsa.compiler.lower.prefetch import check_prefetch_rules
from sparsa.compiler.lower.step_emitter import Lowerings, StepEmitter, result_layout
from sparsa.compiler.notation.expressions import INDEX_DTYPE, DType, Operand
from sparsa.compiler.schedule.sequence import Nest
from sparsa.compiler.schedule.space import part_format
from sparsa.compiler.scheduling import ScheduledFlow, Step

LOWERINGS = Lowerings("cpu")
LOWERINGS.register(BoundsCheck, id_checks.check_range)
LOWERINGS.register(Bags, id_checks.check_offsets)
LOWERINGS.register(Assert, id_checks.check_convergence)
LOWERINGS.register(GroupBy, group_by.sort)
LOWERINGS.register(Compress, group_by.compress)
LOWERINGS.register(Offsets, group_by.find_offsets)
LOWERINGS.register(Splice, splice_rows.splice)
LOWERINGS.register(Substitute, substitute_rows.substitute)
LOWERINGS.register(Coordinates, group_by.expand)


class CpuEmitter(StepEmitter):
    lowerings = LOWERINGS

    def __init__(self, caller: Caller, interface: Interface, target: Target) -> None:
        super().__init__(Frame(caller.status, target), interface)
        self.caller, self._callbacks = caller, 0
        self._updates: set[Operand] = set()  # the results that start as the old values in their memory
        self._slices: set[Operand] = set()  # the results that have their place in a concatenation
        self._places = {operand: place for place, operand in interface.inputs}
        self._repeated = RepeatedNests(self.frame)
        caller.owned = lambda: self.frame.owned

    def require(self, condition: Expression) -> None:
        self.caller.require(condition)

    def leave_if_failed(self) -> None:
        self.caller.leave_if_failed()

    def emit_program(self, steps: Sequence[Step]) -> None:
        caller, interface, frame, arguments = self.caller, self.interface, self.frame, Arguments(self.caller, self)
        for place, size in interface.sizes:
            self.bind_size(size, caller.scalar(place, INDEX, "size"))
        for place, operand in interface.inputs:
            is_written = operand in (*interface.destinations.values(), *interface.written)
            arguments.read(place, operand, is_written, is_users=operand not in interface.supplied)
        self.derive_sizes(after_work=False)
        if interface.received:
            with caller.builder.when(caller.is_none(interface.received[0][0])):
                caller.finish([])
        for place, operand in interface.received:
            arguments.read(place, operand, is_users=False)
        self.derive_sizes(after_work=False)
        caller.begin(sum(map(frame.value_count, frame.buffers), self._elements(steps)), self._dense_terms(steps))
        self.run(steps, interface.outputs)
        self.leave_if_failed()
        results = [value for operand in interface.patterns for value in self._pattern(operand)]
        caller.finish([*results, *(value for operand in interface.outputs for value in self._values(operand))])

    def _elements(self, steps: Sequence[Step]) -> Expression:
        """About how many the steps write."""
        results = (result for step in steps if isinstance(step, Nest) for result in step.results)
        bodies = (body for step in steps if isinstance(step, ScheduledFlow) for body in step.bodies)
        counts = (self.frame.value_count(r) for r in results if r.structure is None and self.frame.knows(*r.shape))
        return sum((*counts, *map(self._elements, bodies)), ZERO)

    def _dense_terms(self, steps: Sequence[Step]) -> Expression:
        """Of the sums over dense operands, which may far outnumber the elements."""
        stages = (stage for step in steps if isinstance(step, Nest) for stage in step.stages)
        sums = (stage.initial for stage in stages if stage.initial.reduction and not stage.structures)
        spaces = ([index.extent for index in own.space.indices] for own in sums)
        return sum((product(map(self.frame.size, sizes)) for sizes in spaces if self.frame.knows(*sizes)), ZERO)

    def emit(self, node: Node) -> None:
        if isinstance(node, HostCallback):
            self._call_back(node)
        elif isinstance(node, ScheduledFlow):
            self._control_flow(node)
        elif isinstance(node, Reserve):
            self._reserve(node)
        elif isinstance(node, Overwrite):
            self.frame.places[node.target] = self.frame.buffers[node.old].data
            self._updates.add(node.target)
        else:
            super().emit(node)

    def _reserve(self, node: Reserve) -> None:
        frame, start = self.frame, ZERO
        values, strides = frame.allocate_array(node.whole), frame.packed_strides(node.whole)
        for piece in node.slices:
            frame.buffers[piece] = Buffer(frame.builder.let(offset(values, start * strides[node.axis])), strides)
            start = frame.builder.let(start + frame.size(piece.shape[node.axis]), "start")
        self._slices.update(node.slices)

    def _control_flow(self, flow: ScheduledFlow) -> None:
        frame, node, steps = self.frame, flow.node, flow.bodies[0]

        def run_body(number: int = 0) -> None:
            self.run(flow.bodies[number], node.bodies[number].outputs)

        if isinstance(node, Rolled):
            run_rolled(self, node, run_body)
            return
        if isinstance(node, Cond):
            branch(self, node, run_body)
            return
        assert isinstance(node, Scan)
        work = sum((frame.value_count(operand) for operand in node.borrowed), self._elements(steps))
        repeat(self, node, steps, run_body, self.caller, work)

    def launch(self, nest: Nest) -> None:
        frame, plans = self.frame, nest.plans
        for plan in plans:
            check_bounds(frame, plan)
        if plans[0].assembly:
            self._repeated.lower(nest, functools.partial(assemble, frame, plans[0], plans[0].assembly))
            return
        for stage in nest.stages:
            if (operand := stage.result) in self.interface.destinations:
                frame.buffers[operand] = frame.buffers[self.interface.destinations[operand]]
                continue
            if operand in self._slices:
                continue
            buffer, shape = result_layout(frame, stage)
            values = NULL if operand in nest.private else frame.places.get(operand)
            if values is None:
                values = frame.allocate(type_of(operand.dtype), shape, operand.name)
            frame.buffers[operand] = buffer._replace(values=values)
        frame.footprint = footprint(frame, [plan.stage for plan in plans], nest.private)
        is_update = nest.stages[0].result in self._updates
        self._updates.discard(nest.stages[0].result)
        self._repeated.lower(nest, functools.partial(self._write, nest, is_update), is_update)

    def _write(self, nest: Nest, is_update: bool) -> None:
        frame, plans = self.frame, nest.plans
        with frame.kernel(), realigned(frame, nest.realigned):
            for plan in plans:
                check_prefetch_rules(frame, plan)
            if len(nest.stages) > 1:
                write_by_rows(frame, nest)
                return
            if any(plan.needs_fill for plan in plans) and not is_update:
                fill(frame, plans[0])
            for plan in plans:
                write(frame, plan)

    def _give(self, buffer: Expression, dtype: DType, shape: Sequence[Expression]) -> Words:
        """Hands a buffer over to the caller. One that the program does not own is lent, and so copied."""
        is_owned = any(buffer is owned for owned in self.frame.owned)
        self.frame.disown(buffer)
        return self.caller.result(buffer, dtype, shape, is_owned)

    def _values(self, operand: Operand) -> list[Words]:
        frame, values = self.frame, self.frame.buffers[operand].values
        if operand in self.interface.destinations:
            return [(ARGUMENT, 0, self._places[self.interface.destinations[operand]])]
        if values is None:
            return [self.caller.sizes(frame.shape(operand)), (NOTHING,)]
        if operand.structure is None:
            return [self._give(values, operand.dtype, frame.shape(operand))]
        return [
            self.caller.sizes(frame.shape(operand)),
            self._give(values, operand.dtype, [frame.value_count(operand)]),
        ]

    def _pattern(self, operand: Operand) -> list[Words]:
        """The shape, then the offsets and coordinates of each sparse level. Nothing stands for what no array holds."""
        values, parents = [self.caller.sizes(self.frame.shape(operand))], ONE
        for level, view in zip(part_format(operand, 0).levels, self.frame.buffers[operand].parts[0].levels):
            if level.stores_coordinates:
                values.append((NOTHING,) if level.is_single else self._give(view.offsets, INDEX_DTYPE, [parents + 1]))
                is_stored = not isinstance(view.coordinates, Positions)
                values.append(self._give(view.coordinates, level.index_dtype, [view.size]) if is_stored else (NOTHING,))
            parents = view.size
        return values

    def _lend(self, operand: Operand) -> Words:
        frame = self.frame
        if operand.structure is not None:
            return self.caller.sizes(frame.shape(operand))
        if operand in self._places:
            return ARGUMENT, 0, self._places[operand]
        return self.caller.result(frame.buffers[operand].data, operand.dtype, frame.shape(operand), False)

    def _call_back(self, node: HostCallback) -> None:
        """Python gets the callback's number, then each array and each tensor's shape, or the pattern that it adopts."""
        self.leave_if_failed()
        given = self._pattern(node.inputs[0]) if isinstance(node, Adopt) else [*map(self._lend, node.inputs)]
        widths, last = (
            [1 if result.structure is None else 2 for result in node.results],
            self.interface.argument_count - 1,
        )
        returned = Arguments(self.caller.call_back(last, [(INTEGER, 0, self._callbacks), *given], sum(widths)), self)
        for number, result in enumerate(node.results):
            returned.read(sum(widths[:number]), result, is_users=False)
        self._callbacks += 1
