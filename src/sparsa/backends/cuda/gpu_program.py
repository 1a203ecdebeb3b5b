"""Lowers a whole graph for a GPU: its kernels, and the steps that launch them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sparsa.backends.cuda.default_schedules import CHUNK
from sparsa.backends.cuda.id_checks import check_offsets, check_range
from sparsa.backends.cuda.kernel_output import fill, write
from sparsa.backends.cuda.kernel_planning import Kernel, Work, plan_kernels
from sparsa.backends.cuda.launch_frame import Allocate, Bound, Branch, DeviceFrame, Fetch
from sparsa.backends.cuda.merge_sort import Selection
from sparsa.backends.cuda.scatter_to_gather import gather_results
from sparsa.backends.cuda.sorted_groups import sort_lookups, sum_rows
from sparsa.backends.cuda.table_kernels import catch_up, read_rows, update
from sparsa.backends.cuda.tuned_schedules import Choose, apply_choice
from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Boundary
from sparsa.compiler.formats.format import parts_of
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.graph.bags import Bags
from sparsa.compiler.graph.graph_verifier import verify
from sparsa.compiler.graph.nodes import BoundsCheck, Graph, HostCallback, View
from sparsa.compiler.graph.passes.split_conversions import PermuteValues, split_conversions
from sparsa.compiler.graph.table_nodes import CatchUp, PartitionIds, ReadRows, RowSums, Update
from sparsa.compiler.graph.tasks import find_tasks
from sparsa.compiler.graph.views import copy
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    ZERO,
    Expression,
    Operation,
    Symbol,
    as_index,
    children,
    equal,
    maximum,
)
from sparsa.compiler.loop.statements import Function, Module, expressions_of, walk
from sparsa.compiler.loop.types import INDEX, Type, arithmetic_type, type_of
from sparsa.compiler.lower.entry_point import Alias, alias, layout, release_unread
from sparsa.compiler.lower.frame import Buffer
from sparsa.compiler.lower.iterate.ranges import Ranges
from sparsa.compiler.lower.size_rules import derived_size
from sparsa.compiler.notation.expressions import Index, Operand, Structure
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import ScheduleError
from sparsa.storage.handle import PartView

_LONG_ROW = 4 * CHUNK
_GROUPS_AT_ONCE = 2048  # roughly, on a large GPU


class Program:
    """What a call must supply is listed by operand, in `words`: see `device_cache.words_of`.

    `guard` must hold of those. The `unaligned` operands are the ones whose address may not suit a vector.
    """

    def __init__(
        self, graph: Graph, target: Target, unaligned: Collection[Operand], choose: Choose | None = None
    ) -> None:
        gather_results(graph)
        graph.drop_dead_nodes()
        self.tasks = [task for task in find_tasks(graph, ()) if task.original in graph.nodes]
        self.tuned = sum(apply_choice(graph, task, choose(task)) for task in self.tasks) if choose else 0
        split_conversions(graph)
        hosted = {result for node in graph.nodes if isinstance(node, HostCallback) for result in node.results}
        graph.outputs = [copy(graph, o) if o in hosted and o.has_values else o for o in graph.outputs]
        verify(graph)
        self.graph, self.target, self.boundary, self.frame = graph, target, Boundary(graph), DeviceFrame(target)
        self.words: dict[Operand | Size, list[Symbol]] = {}
        self.guard: list[Expression] = []
        self._longest: dict[Structure | None, Symbol] = {}
        self._rules = list(graph.size_rules)
        interface = self.boundary.interface
        for _, size in interface.sizes:
            self.words[size] = [Symbol(INDEX, "size")]
            self._bind(size, self.words[size][0])
        for _, operand in (*interface.inputs, *interface.received):
            self._receive(operand, operand not in unaligned)
        self.work = plan_kernels(self.boundary.nodes, set(self._longest), target)
        self._lower(self.work, interface.outputs)
        for size, low, high in dict.fromkeys(graph.limits):
            self.guard += (
                [(self.frame.size(size) >= low) & (self.frame.size(size) <= high)] if self.frame.knows(size) else []
            )
        if not {step.word for step in self.frame.steps if isinstance(step, Fetch)}.isdisjoint(parts_in(self.guard)):
            raise ScheduleError(
                "a program that depends on how many rows a sparse gradient has, as by slicing its values, has no GPU "
                "schedule. Return the gradient first."
            )
        self.module = Module(tuple(self.frame.kernels))
        for kernel in self.module.functions:
            _require_instructions(kernel)

    def _bind(self, size: Size, value: Expression) -> None:
        if self.frame.knows(size):
            self.guard.append(equal(value, self.frame.size(size)))
        else:
            self.frame.sizes[size.root] = value

    def _receive(self, operand: Operand, is_aligned: bool) -> None:
        frame, words, stored = self.frame, self.words.setdefault(operand, []), type_of(operand.dtype)

        def word(label: str, type: Type = INDEX) -> Symbol:
            words.append(Symbol(type, f"{operand.name}_{label}" if label else operand.name))
            return words[-1]

        if operand.by_value:
            frame.buffers[operand] = Buffer(word("", arithmetic_type(stored)))
            return
        values = word("", stored.pointer)
        frame.aligned.update([values] * is_aligned)
        for size in operand.shape:
            self._bind(size, word("size"))
        if operand.structure is None:
            strides: list[Expression] = [word("stride") for _ in operand.shape]
            if operand.strides == "unit":
                strides[operand.order[-1]] = ONE
            frame.buffers[operand] = Buffer(
                values, frame.packed_strides(operand) if operand.strides == "packed" else tuple(strides)
            )
            return
        self._longest.setdefault(operand.structure, word("longest"))
        parts = []
        for part in parts_of(operand.format):
            levels = tuple(
                LevelView(
                    word(f"size{depth}"),
                    word(f"width{depth}"),
                    word(f"offsets{depth}", INDEX.pointer),
                    word(f"lengths{depth}", INDEX.pointer),
                    word(f"coordinates{depth}", type_of(level.index_dtype).pointer),
                    as_index(coordinate.extent(frame.shape(operand))),
                )
                for depth, (coordinate, level) in enumerate(zip(part.coordinates, part.levels))
            )
            permuted = sorted(
                {coordinate.base.dimension for coordinate in part.coordinates if coordinate.base.permuted}
            )
            parts.append(
                PartView(levels, {d: (word("order", INDEX.pointer), word("places", INDEX.pointer)) for d in permuted})
            )
        frame.buffers[operand] = Buffer(values if operand.has_values else None, (), tuple(parts))

    def _derive_sizes(self) -> None:
        frame = self.frame
        while True:
            owners = {operand.structure: operand for operand in frame.buffers}
            ready = [r for r in self._rules if (r[2] in owners if isinstance(r[2], Structure) else frame.knows(*r[2]))]
            if not ready:
                return
            self._rules = [rule for rule in self._rules if rule not in ready]
            for size, operation, operands in ready:
                if isinstance(operands, Structure):
                    depths = (deciding_depth(format) - 1 for format in parts_of(owners[operands].format))
                    parts = frame.buffers[owners[operands]].parts
                    self._bind(size, sum((part.levels[depth].size for part, depth in zip(parts, depths)), ZERO))
                else:
                    self._bind(size, derived_size(operation, *map(frame.size, operands)))

    def _lower(self, work: Sequence[Work], outputs: Sequence[Operand]) -> None:
        frame, updates = self.frame, list[int]()
        self._derive_sizes()
        for number, item in enumerate(work):
            updates += [len(frame.steps)] * isinstance(item, Update)
            if isinstance(item, Kernel):
                self._launch(item)
            else:
                _LOWERINGS[type(item)](frame, item)
            self._derive_sizes()
            release_unread(frame, set(outputs).union(*(later.operands for later in work[number + 1 :])), ())
        for first in updates[:1]:  # so that a step that runs out of memory changes nothing
            frame.steps[first:] = sorted(frame.steps[first:], key=lambda step: not isinstance(step, Allocate))

    def _launch(self, kernel: Kernel) -> None:
        frame = self.frame
        for stage in kernel.stages:
            for plan in stage.plans:
                for variable, bound in plan.plan.stage.provenance.bounds:
                    frame.steps.append(Bound(Ranges(frame, plan.plan.stage).extent(variable, None), bound))
            if (operand := stage.node.result) not in frame.buffers:
                buffer, shape = layout(frame, stage.result)
                frame.buffers[operand] = buffer._replace(
                    values=frame.allocate(type_of(operand.dtype), shape, operand.name)
                )
        if kernel.alternative:
            other = frame.recorded(lambda: self._launch_all(kernel.alternative))
            usual = frame.recorded(lambda: self._launch(replace(kernel, alternative=())))
            frame.steps.append(Branch(self._needs_alternative(kernel), other, usual))
        elif len(kernel.stages) > 1:
            write(frame, [stage.plans[0] for stage in kernel.stages])
        else:
            if any(plan.plan.needs_fill for plan in kernel.stages[0].plans):
                fill(frame, kernel.stages[0].plans[0].plan.stage)
            for plan in kernel.stages[0].plans:
                write(frame, [plan])

    def _needs_alternative(self, kernel: Kernel) -> Expression:
        """Whether one group would still be at its row long after the GPU had finished the rest."""
        frame = self.frame
        if isinstance(kernel.cause, Index):
            rows = frame.shape(kernel.stages[0].node.result)[0]
            return (frame.size(kernel.cause.extent) > _LONG_ROW) & (rows < _GROUPS_AT_ONCE)
        leader = next(operand for operand in kernel.operands if operand.structure is kernel.cause)
        entries = frame.buffers[leader].parts[0].levels[1].size
        return self._longest[kernel.cause] > maximum(entries // _GROUPS_AT_ONCE, _LONG_ROW)

    def _launch_all(self, kernels: Sequence[Kernel]) -> None:
        """Whatever they allocate is theirs alone."""
        before = len(self.frame.owned)
        for kernel in kernels:
            self._launch(kernel)
        for buffer in self.frame.owned[before:]:
            self.frame.release(buffer)


def _move(frame: DeviceFrame, move: PermuteValues) -> None:
    builder, stored, slots = frame.builder, type_of(move.result.dtype), frame.slots(move.pattern)
    values = frame.allocate(stored, [slots], move.result.name) if move.result.has_values else None
    frame.buffers[move.result] = Buffer(values, (), frame.buffers[move.pattern].parts)
    if values is not None:
        with frame.each("move", slots) as place:
            builder.store(values, place, move.value_at(frame, place))


_LOWERINGS: dict[type, Callable[[DeviceFrame, Any], None]] = {
    View: lambda frame, view: alias(frame, Alias(view.result, view.source)),
    BoundsCheck: check_range,
    Bags: check_offsets,
    PermuteValues: _move,
    Selection: lambda frame, selection: selection.lower(frame),
    PartitionIds: lambda frame, node: sort_lookups(frame, node.buckets),
    RowSums: sum_rows,
    Update: update,
    CatchUp: catch_up,
    ReadRows: read_rows,
}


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
