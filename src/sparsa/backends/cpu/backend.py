"""The CPU as a `Backend`."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparsa import heuristics
from sparsa.backends.cpu.costly_epilogues import with_epilogue_apart
from sparsa.backends.cpu.default_schedules import choose_schedule, flat_schedule
from sparsa.backends.cpu.executable import Executable
from sparsa.backends.cpu.memory_planning import plan_memory
from sparsa.backends.cpu.program import CpuEmitter
from sparsa.backends.cpu.runtime.calling_convention import PROGRAM, Caller, build_program
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cpu.runtime.linker import is_loaded
from sparsa.backends.cpu.runtime.settings import thread_count
from sparsa.backends.cpu.runtime.support import load_program
from sparsa.backends.llvm.machine import host_target, to_assembly, to_llvm
from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Interface
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.loop.loop_printer import format_function
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.vectorize import vectorize
from sparsa.compiler.notation.expressions import Index, Operand, Structure
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.records.cost_model import kernel_estimate
from sparsa.compiler.records.record import processor_name
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.plan import Plan, make_plan
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule, apply_steps
from sparsa.compiler.schedule.sequence import Nest, Scheduled
from sparsa.compiler.schedule.stage_analysis import StageAnalysis
from sparsa.compiler.scheduled_program import Program
from sparsa.compiler.scheduling import Step
from sparsa.errors import ScheduleError
from sparsa.storage.profile import Profile


def _is_small(graph: Graph) -> bool:
    """Whether the call that was traced has little work, as far as its sizes and densities tell."""

    def count(sizes: Iterable[Size], operands: Iterable[Operand]) -> float:
        structures = {operand.structure for operand in operands if operand.structure}
        return math.prod(float(size.example) for size in sizes) * math.prod(own.density for own in structures)

    nodes = [node for node in graph.all_nodes() if isinstance(node, Compute)]
    operands = [*(operand for _, operand in graph.inputs), *(n.result for n in nodes if n.result.structure is None)]
    terms = sum(count((index.extent for index in node.indices), node.operands) for node in nodes)
    work = sum(count(own.shape, [own]) for own in operands) + terms / heuristics.TERMS_FOR_AN_ELEMENT
    is_short = len(nodes) <= heuristics.SHORT_PROGRAM
    return work < (heuristics.SMALL_WORK if is_short else heuristics.SMALL_WORK_OF_A_LONG_PROGRAM)


class CpuBackend:
    """For the host, or for another processor whose code is only shown."""

    builds_patterns = True
    longest_row = math.inf  # that its programs are compiled for

    def __init__(self, target: Target | None = None, is_counted: bool = True) -> None:
        """Only what a call waits for `is_counted` among the compiles."""
        self.is_counted = is_counted
        self.target = target or host_target()
        self.processor = processor_name(self.target)

    @functools.cached_property
    def threads(self) -> int:
        return thread_count()

    def scatters_directly(self, node: Compute) -> bool:
        """Sorting a short row's id would take longer than adding the row."""
        columns = [subscript for subscript in node.target.subscripts if isinstance(subscript, Index)]
        row = math.prod(index.extent.constant or heuristics.USUAL_ROW_ELEMENTS for index in columns)
        return row * node.result.dtype.itemsize < heuristics.ROW_BYTES_TO_GROUP

    def prepare(self, graph: Graph) -> None:
        pass

    def require(self, node: Node) -> None:
        pass

    def choose_schedule(self, analysis: StageAnalysis) -> Schedule:
        return choose_schedule(analysis)

    def plan(self, stage: Stage) -> Plan:
        if bound := next((loop for loop in stage.loops if loop.binding), None):
            raise ScheduleError(
                f"only a GPU has a {bound.binding!r} for {bound.name!r}, and the operands are on the CPU. "
                'Move them with to("cuda"), or use parallel and vectorize.'
            )
        return make_plan(stage)

    def schedule_alone(self, node: Compute, scheduled: Scheduled) -> tuple[Nest, ...]:
        if (flat := flat_schedule(scheduled.initial, self.target)) is None:
            return with_epilogue_apart(node, scheduled, self)
        return (
            Nest((replace(scheduled, schedules=(flat,), plans=(apply_steps(flat, scheduled.initial, self.plan),)),)),
        )

    def shared_axis(self, plan: Plan) -> Axis | None:
        first = plan.loops[0]
        return first.axis if first.opens_tasks and first.origin.variable is first.axis else None

    def share_rows(self, stages: Sequence[Scheduled]) -> Sequence[Scheduled]:
        return stages

    def plan_memory(self, nest: Nest, unread: Sequence[Operand]) -> Nest:
        return plan_memory(nest, unread, self.target)

    def heading(self, nest: Nest) -> str:
        pieces = f", online: {heuristics.ONLINE_TILES} tiles at a time" * bool(nest.online)
        return "by blocks of rows" * (len(nest.stages) > 1) + pieces

    def lower(self, interface: Interface, steps: Sequence[Step]) -> Module:
        def emit(caller: Caller) -> None:
            emitter = CpuEmitter(caller, interface, self.target)
            emitter.frame.longest_row = self.longest_row
            emitter.emit_program(steps)

        return build_program(interface.argument_count, emit)

    def code(self, module: Module, level: str) -> str:
        if level == "loops":
            return "\n\n".join(format_function(own) for own in vectorize(module).functions if own.name != PROGRAM)
        return (to_llvm if level == "llvm" else to_assembly)(module, self.target)

    def load(self, program: Program) -> Executable:
        is_new = self.is_counted and not is_loaded(program.key)
        entry, library = load_program(program.key, program.lower, _is_small(program.graph))
        COUNTERS["compiles" if library.compiled else "cache_hits"] += is_new
        return Executable(program.graph, program.boundary, entry, self._load_body)

    def _load_body(self, body: Graph) -> Executable:
        return self.load(Program(body, self))

    def estimate(self, plan: Plan, sizes: Sequence[int], profiles: Mapping[Structure, Profile]) -> float:
        return kernel_estimate(plan, sizes, profiles, self.target, self.threads)

    def time(self, queue: Callable[[], object]) -> float:
        start = time.perf_counter()
        queue()
        return time.perf_counter() - start

    def to_host(self, result: Any) -> Any:
        return result
