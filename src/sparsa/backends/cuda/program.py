"""Lowers a program for a GPU: its kernels, and the steps that launch them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sparsa import heuristics
from sparsa.backends.cuda import group_by, id_checks
from sparsa.backends.cuda.device_plan import DevicePlan
from sparsa.backends.cuda.kernel_output import fill, write
from sparsa.backends.cuda.launch_frame import Allocate, Bound, Branch, DeviceFrame, Fetch
from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Interface
from sparsa.compiler.graph.grouping import Bags, Compress, GroupBy
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.loop.loop_expressions import Expression, Operation, Symbol, children, maximum
from sparsa.compiler.loop.statements import Function, Module, expressions_of, walk
from sparsa.compiler.loop.types import INDEX, Type, arithmetic_type, type_of
from sparsa.compiler.lower.frame import Buffer
from sparsa.compiler.lower.iterate.ranges import Ranges
from sparsa.compiler.lower.step_emitter import Lowerings, StepEmitter, result_layout
from sparsa.compiler.notation.expressions import Index, Operand, Structure
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.sequence import Nest
from sparsa.compiler.scheduling import Step
from sparsa.errors import ScheduleError

LOWERINGS = Lowerings("cuda")
LOWERINGS.register(BoundsCheck, id_checks.check_range)
LOWERINGS.register(Bags, id_checks.check_offsets)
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
        self._guard: list[Expression] = []
        self._longest: dict[Structure | None, Symbol] = {}

    def require(self, condition: Expression) -> None:
        self._guard.append(condition)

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
        if (first := frame.first_change) is not None:  # so that a step that runs out of memory changes nothing
            frame.steps[first:] = sorted(frame.steps[first:], key=lambda step: not isinstance(step, Allocate))
        if not {step.word for step in frame.steps if isinstance(step, Fetch)}.isdisjoint(parts_in(self._guard)):
            raise ScheduleError(
                "a program that depends on how many rows a sparse gradient has, as by slicing its values, has no GPU "
                "schedule. Return the gradient first."
            )
        for kernel in frame.kernels:
            _require_instructions(kernel)
        return DeviceModule(tuple(frame.kernels), frame=frame, words=self._words, guard=self._guard)

    def _receive(self, operand: Operand, is_aligned: bool) -> None:
        words, stored = self._words.setdefault(operand, []), type_of(operand.dtype)

        def word(label: str, type: Type = INDEX) -> Symbol:
            words.append(Symbol(type, f"{operand.name}_{label}" if label else operand.name))
            return words[-1]

        if operand.by_value:
            self.frame.buffers[operand] = Buffer(word("", arithmetic_type(stored)))
            return
        values = word("", stored.pointer)
        self.frame.aligned.update([values] * is_aligned)
        if operand.structure is None:
            self.bind_array(operand, values, *([word(label) for _ in operand.shape] for label in ("size", "stride")))
        else:
            self._longest.setdefault(operand.structure, word("longest"))
            self.bind_tensor(operand, values if operand.has_values else None, word)

    def launch(self, nest: Nest) -> None:
        frame, plans = self.frame, [plan for plan in nest.plans if isinstance(plan, DevicePlan)]
        for plan in plans:
            for variable, bound in plan.stage.provenance.bounds:
                frame.steps.append(Bound(Ranges(frame, plan.stage).extent(variable, None), bound))
        for stage in (stage for stage in nest.stages if stage.result not in frame.buffers):
            buffer, shape = result_layout(frame, stage)
            values = frame.allocate(type_of(stage.result.dtype), shape, stage.result.name)
            frame.buffers[stage.result] = buffer._replace(values=values)
        if nest.alternative:
            other = frame.recorded(lambda: self._launch_all(nest.alternative))
            usual = frame.recorded(lambda: self.launch(replace(nest, alternative=())))
            frame.steps.append(Branch(self._needs_alternative(nest), other, usual))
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

    def _launch_all(self, nests: Sequence[Nest]) -> None:
        """Whatever they allocate is theirs alone."""
        before = len(self.frame.owned)
        for nest in nests:
            self.launch(nest)
        for buffer in self.frame.owned[before:]:
            self.frame.release(buffer)


def parts_in(expressions: Iterable[Expression]) -> Iterator[Expression]:
    pending = list(expressions)
    while pending:
        yield (expression := pending.pop())
        pending += children(expression)


def _require_instructions(kernel: Function) -> None:
    """A driver brings no mathematical library."""
    for part in parts_in(expression for statement in walk(kernel.body) for expression in expressions_of(statement)):
        name = part.name if isinstance(part, Operation) else ""
        if (
            part.type.kind == "complex"
            or name.startswith("library_")
            or (name, part.type.kind) == ("remainder", "float")
        ):
            what = (
                "complex arithmetic"
                if part.type.kind == "complex"
                else f"{name.removeprefix('library_')} of {part.type.scalar}"
            )
            raise ScheduleError(f'{what} has no GPU schedule. Compute that part after to("cpu").')
