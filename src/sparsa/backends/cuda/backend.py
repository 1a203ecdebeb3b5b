"""A GPU as a `Backend`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sparsa.backends.cuda.arrays import Session
from sparsa.backends.cuda.default_schedules import Planned, balanced_schedule, choose_schedule, shared_terms_schedule
from sparsa.backends.cuda.device_conversions import convert_by_sorting
from sparsa.backends.cuda.device_plan import DevicePlan, Team, plan_device
from sparsa.backends.cuda.executable import DeviceExecutable
from sparsa.backends.cuda.program import LOWERINGS, CudaEmitter, DeviceModule
from sparsa.backends.cuda.scatter_to_gather import gather_results
from sparsa.backends.llvm.nvptx import emit_kernels, kernels_to_llvm, to_ptx
from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Interface
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.nodes import Compute, ControlFlow, Graph, Node
from sparsa.compiler.loop.loop_printer import format_function
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.notation.expressions import Operand, Structure
from sparsa.compiler.row_fusion import row_index
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.provenance import Axis, Cut
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.sequence import Nest, Scheduled
from sparsa.compiler.schedule.stage_analysis import StageAnalysis
from sparsa.compiler.scheduled_program import Program
from sparsa.compiler.scheduling import Step, has_epilogue, initial_stage, schedule_computation, separate_epilogue
from sparsa.errors import ScheduleError
from sparsa.storage.pattern import Stored
from sparsa.storage.profile import Profile


class CudaBackend:
    """Without a session, nothing can run. The `unaligned` operands are those whose address may not suit a vector."""

    builds_patterns, threads = False, 1

    def __init__(self, target: Target, session: Session | None, unaligned: Collection[Operand]) -> None:
        self.target, self._session, self._unaligned = target, session, unaligned
        self.processor = session.device.processor if session else target.cpu

    @property
    def session(self) -> Session:
        assert self._session is not None
        return self._session

    def scatters_directly(self, node: Compute) -> bool:
        """No float is ever added atomically, so that results are the same on every run."""
        return False

    def prepare(self, graph: Graph) -> None:
        gather_results(graph)
        convert_by_sorting(graph)
        graph.drop_dead_nodes()

    def require(self, node: Node) -> None:
        if isinstance(node, Compute):
            reason = "it builds a new pattern" * node.assembles
        elif isinstance(node, HostCallback):
            reads_values = any(operand.structure is None for operand in node.inputs)
            reason = "Python would have to read values that are on the device" * reads_values
        else:
            reason = "" if isinstance(node, ControlFlow) or LOWERINGS.find(node) else "it runs only on a CPU"
        if reason:
            raise ScheduleError(f'{node.describe()} has no GPU schedule: {reason}. Run it after to("cpu").')

    def choose_schedule(self, analysis: StageAnalysis) -> Schedule:
        return choose_schedule(analysis)[0]

    def plan(self, stage: Stage) -> DevicePlan:
        return plan_device(stage)

    def schedule_alone(self, node: Compute, scheduled: Scheduled) -> tuple[Nest, ...]:
        """The same nest, with an alternative for rows that would share the work badly."""
        stage, target = scheduled.initial, self.target
        if row_index(scheduled, self) is None:
            return ()
        space, own = stage.space, stage.space.axes_of(stage.target)
        sparse = [iterator for iterator in space.iterators(stage.iterated) if iterator.is_sparse]
        if len(sparse) == 1 and (sparse[0].depth, sparse[0].level.keyword) == (1, "compressed"):
            if (pattern := sparse[0].operand.structure) and not pattern.is_bags:
                other = self._rescheduled(node, lambda stage: balanced_schedule(stage, target))
                return (Nest((scheduled,), alternative=other, cause=pattern),)
        elif not sparse and (terms := [n for n, axis in enumerate(space.axes) if axis not in own and not axis.extent]):
            other = self._rescheduled(node, lambda s: shared_terms_schedule(s, target, s.space.axes[terms[0]]))
            return (
                Nest(
                    (scheduled,), alternative=other, cause=space.indices[space.axes[terms[0]].coordinate.base.dimension]
                ),
            )
        return ()

    def _rescheduled(self, node: Compute, rule: Callable[[Stage], Planned | None]) -> tuple[Nest, ...]:
        stage = initial_stage(node)
        found, rest = rule(stage), list[Compute]()
        if found and found[1].scatters and has_epilogue(stage):
            node, *rest = separate_epilogue(node, stage)
            found = rule(stage := initial_stage(node))
        if found is None:
            return ()
        later = (scheduled for piece in rest for scheduled in schedule_computation(piece, self))
        return tuple(Nest((own,)) for own in (Scheduled(stage, node.source, found[:1], found[1:]), *later))

    def shared_axis(self, plan: Plan) -> Axis | None:
        assert isinstance(plan, DevicePlan)
        is_mapped = [plan.bound.get(axis) for axis in ("block", "warp")] == list(plan.loops[:2]) and not plan.matrix
        cut = plan.stage.provenance.maker.get(plan.loops[0].variable) if is_mapped else None
        return cut.whole if isinstance(cut, Cut) and isinstance(cut.whole, Axis) else None

    def share_rows(self, stages: Sequence[Scheduled]) -> Sequence[Scheduled] | None:
        """Work on one pattern is joined, if one group of threads suits every stage.

        A tuned stage keeps its schedule.
        """
        patterns = [{operand.structure for operand in stage.operands if operand.is_sparse} for stage in stages]
        reads = any(stage.result in stages[-1].operands for stage in stages)
        if not (reads and set.intersection(*patterns)) or any(stage.is_tuned for stage in stages):
            return None
        lanes = max(_team(stage.plans[0]).lanes for stage in stages)
        again = [choose_schedule(StageAnalysis(stage.initial, self.target), lanes) for stage in stages]
        joined = [replace(stage, schedules=found[:1], plans=found[1:]) for stage, found in zip(stages, again)]
        teams = {plan.team for _, plan in again}
        agree = len({team.groups for team in teams}) == 1 and {team.lanes for team in teams} <= {1, lanes}
        is_idle = any(plan.team.lanes < lanes and plan.temporaries for _, plan in again)
        return joined if agree and not is_idle and all(row_index(stage, self) for stage in joined) else None

    def plan_memory(self, nest: Nest, unread: Sequence[Operand]) -> Nest:
        return nest

    def heading(self, nest: Nest) -> str:
        team = max(map(_team, nest.plans), key=lambda team: team.threads)
        return f"in blocks of {team.groups} x {team.lanes} threads"

    def lower(self, interface: Interface, steps: Sequence[Step]) -> DeviceModule:
        return CudaEmitter(interface, self.target).emit_program(steps, self._unaligned)

    def code(self, module: Module, level: str) -> str:
        if level == "loops":
            return "\n\n".join(map(format_function, module.functions))
        return (kernels_to_llvm if level == "llvm" else to_ptx)(emit_kernels(module, self.target), self.target)

    def load(self, program: Program) -> DeviceExecutable:
        return DeviceExecutable(program, self.session)

    def estimate(self, plan: Plan, sizes: Sequence[int], profiles: Mapping[Structure, Profile]) -> float:
        """There is no cost model for a GPU, so the tuner goes by its measurements alone."""
        return 0.0

    def time(self, queue: Callable[[], object]) -> float:
        return self.session.device.time(queue, self.session.stream)

    def to_host(self, result: Any) -> Any:
        if isinstance(result, Stored):
            return result._replace(values=None if result.values is None else self.to_host(result.values))
        return self.session.download(self.session.view(result, "a result"))


def _team(plan: Plan) -> Team:
    assert isinstance(plan, DevicePlan)
    return plan.team
