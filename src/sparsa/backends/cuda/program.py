"""Lowers a program for a GPU: its kernels, and the steps that launch them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparsa import heuristics
from sparsa.backends.cuda import group_by, id_checks
from sparsa.backends.cuda.device_plan import DevicePlan
from sparsa.backends.cuda.kernel_output import fill, write
from sparsa.backends.cuda.launch_frame import CallBack, DeviceFrame
from sparsa.backends.cuda.prefix_sums import PrefixSums, lower_prefix_sums
from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Interface
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.callbacks import Adopt, HostCallback
from sparsa.compiler.graph.grouping import Bags, Compress, GroupBy
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Cond, Node, Scan
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    Call,
    Expression,
    Symbol,
    children,
    make_complex,
    maximum,
)
from sparsa.compiler.loop.statements import Let, Module, defined_by, walk
from sparsa.compiler.loop.types import INDEX, Type, arithmetic_type, type_of
from sparsa.compiler.lower.control_flow import branch, repeat
from sparsa.compiler.lower.frame import Buffer, Positions
from sparsa.compiler.lower.output.dense_output import check_bounds
from sparsa.compiler.lower.step_emitter import Lowerings, StepEmitter, result_layout
from sparsa.compiler.notation.expressions import Index, Operand, Structure
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.sequence import Nest
from sparsa.compiler.scheduling import ScheduledFlow, Step
from sparsa.errors import ScheduleError

LOWERINGS = Lowerings("cuda")
LOWERINGS.register(BoundsCheck, id_checks.check_range)
LOWERINGS.register(Bags, id_checks.check_offsets)
LOWERINGS.register(Assert, id_checks.check_convergence)
LOWERINGS.register(Substitute, id_checks.substitute)
LOWERINGS.register(PrefixSums, lower_prefix_sums)
LOWERINGS.register(GroupBy, group_by.sort)
LOWERINGS.register(Compress, group_by.compress)
LOWERINGS.register(Coordinates, group_by.expand)


@dataclass(frozen=True, kw_only=True)
class DeviceModule(Module):
    """The kernels, with the `frame` that has their launches.

    `words` lists what a call must supply for each operand and size, and the `guard` must hold of those.
    """

    frame: DeviceFrame
    words: Mapping[Operand | Size, Sequence[Symbol]]
    guard: Sequence[Expression]


class CudaEmitter(StepEmitter):
    lowerings = LOWERINGS
    frame: DeviceFrame

    def __init__(self, interface: Interface, target: Target) -> None:
        super().__init__(DeviceFrame(target), interface)
        self._words: dict[Operand | Size, list[Symbol]] = {}
        self._before: set[Operand | Size] = {size for _, size in interface.sizes}  # what is given before any step
        self._before.update(operand for _, operand in (*interface.inputs, *interface.received))
        self._callbacks = 0
        self._guard: list[Expression] = []
        self._longest: dict[Structure | None, Symbol] = {}

    def require(self, condition: Expression) -> None:
        """A condition on a size that only the GPU finds is checked where that is found."""
        given = {word for operand in self._before for word in self._words.get(operand, ())}
        if given.issuperset(part for part in parts_in([condition]) if isinstance(part, Symbol)):
            self._guard.append(condition)
        elif self.frame.first_change is None:
            with self.frame.builder.when(~condition):
                self.frame.builder.finish()
        else:
            raise ScheduleError("a size that is found after a parameter has changed has no GPU schedule.")

    def named(self, size: Expression) -> Expression:
        """Python works sizes out, so they are no statements of a kernel."""
        return size

    def emit_program(self, steps: Sequence[Step], unaligned: Collection[Operand]) -> DeviceModule:
        """The `unaligned` operands are those whose address may not suit a vector."""
        frame, interface = self.frame, self.interface
        for _, size in interface.sizes:
            self._words[size] = [Symbol(INDEX, "size")]
            self.bind_size(size, self._words[size][0])
        for _, operand in (*interface.inputs, *interface.received):
            self._receive(operand, operand not in unaligned)
        self.derive_sizes()
        self.run(steps, interface.outputs)
        if (first := frame.first_change) is not None:
            frame.steps[first:] = _allocating_first(frame.steps[first:])
        return DeviceModule(tuple(frame.kernels), frame=frame, words=self._words, guard=self._guard)

    def _receive(self, operand: Operand, is_aligned: bool) -> None:
        words, stored = self._words.setdefault(operand, []), type_of(operand.dtype)

        def word(label: str, type: Type = INDEX) -> Symbol:
            words.append(Symbol(type, f"{operand.name}_{label}" if label else operand.name))
            return words[-1]

        if operand.by_value:
            parts = [word(part, stored.part) for part in ("real", "imaginary") if stored.kind == "complex"]
            self.frame.buffers[operand] = Buffer(make_complex(*parts) if parts else word("", arithmetic_type(stored)))
            return
        values = word("", stored.pointer)
        self.frame.aligned.update([values] * is_aligned)
        if operand.structure is None:
            self.bind_array(operand, values, *([word(label) for _ in operand.shape] for label in ("size", "stride")))
        else:
            longest = word("longest")
            if operand in self._before:  # a callback in a branch or a loop may never run
                self._longest.setdefault(operand.structure, longest)
            self.bind_tensor(operand, values if operand.has_values else None, word)

    def emit(self, node: Node) -> None:
        if isinstance(node, ScheduledFlow):
            self._control_flow(node)
        elif isinstance(node, HostCallback):
            self._call_back(node)
        else:
            super().emit(node)

    def _control_flow(self, flow: ScheduledFlow) -> None:
        frame, node, start, change = self.frame, flow.node, len(self.frame.steps), self.frame.first_change

        def run_body(number: int = 0) -> None:
            self.run(flow.bodies[number], node.bodies[number].outputs)

        if isinstance(node, Cond):
            branch(self, node, run_body)
        else:
            assert isinstance(node, Scan)
            repeat(self, node, flow.bodies[0], run_body)
        if change is None and frame.first_change is not None:
            frame.first_change = start

    def _call_back(self, node: HostCallback) -> None:
        """Python gets the words of a pattern that it adopts, or else each tensor's shape."""
        frame, step = self.frame, len(self.frame.steps)
        shapes = [size for operand in node.inputs for size in frame.shape(operand)]
        given = pattern_words(frame, node.inputs[0]) if isinstance(node, Adopt) else shapes
        for result in node.results:
            self._words[result] = []
            self._receive(result, True)
        words = (word for result in node.results for word in self._words[result])
        frame.steps.insert(step, CallBack(self._callbacks, tuple(given), tuple(words)))
        self._callbacks += 1

    def launch(self, nest: Nest, allocated: Collection[Operand] = ()) -> None:
        frame, plans = self.frame, [plan for plan in nest.plans if isinstance(plan, DevicePlan)]
        for plan in plans:
            check_bounds(frame, plan)
        for stage in (stage for stage in nest.stages if stage.result not in allocated):
            buffer, shape = result_layout(frame, stage)
            if (values := frame.places.get(stage.result)) is None:
                values = frame.allocate(type_of(stage.result.dtype), shape, stage.result.name)
            frame.buffers[stage.result] = buffer._replace(values=values)
        if nest.alternative:
            frame.builder.branch(
                self._needs_alternative(nest),
                lambda: self._launch_all(nest.alternative, nest.results),
                lambda: self.launch(replace(nest, alternative=()), nest.results),
            )
        elif len(nest.stages) > 1:
            write(frame, plans)
        else:
            if any(plan.needs_fill for plan in plans):
                fill(frame, plans[0].stage)
            for plan in plans:
                write(frame, [plan])

    def _needs_alternative(self, nest: Nest) -> Expression:
        """Whether one group would still be at its row long after the GPU had finished the rest."""
        frame, long_row, groups = self.frame, heuristics.GPU_LONG_ROW, heuristics.GPU_GROUPS_AT_ONCE
        if isinstance(nest.cause, Index):
            return (frame.size(nest.cause.extent) > long_row) & (frame.shape(nest.results[0])[0] < groups)
        leader = next(operand for operand in nest.operands if operand.structure is nest.cause)
        entries = frame.buffers[leader].parts[0].levels[1].size
        # Python does not know the rows of a pattern that was built on the GPU, so one may hold every entry.
        return self._longest.get(nest.cause, entries) > maximum(entries // groups, long_row)

    def _launch_all(self, nests: Sequence[Nest], allocated: Collection[Operand]) -> None:
        """Whatever else they allocate is theirs alone."""
        before = len(self.frame.owned)
        for nest in nests:
            self.launch(nest, allocated)
        for buffer in self.frame.owned[before:]:
            self.frame.release(buffer)


def pattern_words(frame: DeviceFrame, pattern: Operand) -> list[Expression]:
    """Of one that the program built: the shape, and each level's size, offsets and coordinates. Null is no array."""
    levels = frame.buffers[pattern].parts[0].levels
    words = (word for level in levels for word in (level.size, level.offsets, level.coordinates))
    return [*frame.shape(pattern), *(NULL if isinstance(word, Positions) else word for word in words)]


def _allocating_first(steps: Sequence[Any]) -> list[Any]:
    """So that a step that runs out of memory changes nothing. An allocation still follows what gives its size."""
    late: set[Expression | None] = {*map(defined_by, walk(tuple(steps)))}
    late.update(word for step in steps if isinstance(step, CallBack) for word in step.words)

    def may_move(step: Any) -> bool:
        return isinstance(step, Let) and isinstance(step.value, Call) and late.isdisjoint(parts_in([step.value]))

    return sorted(steps, key=may_move, reverse=True)


def parts_in(expressions: Iterable[Expression]) -> Iterator[Expression]:
    pending = list(expressions)
    while pending:
        yield (expression := pending.pop())
        pending += children(expression)
