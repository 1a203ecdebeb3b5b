"""What the compiler asks of a backend. `backends/cpu/backend.py` and `backends/cuda/backend.py` are the two."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

from sparsa.backends.llvm.target import Target
from sparsa.compiler.boundary import Interface
from sparsa.compiler.graph.nodes import Compute, Graph, Node
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.notation.expressions import Operand, Structure
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.provenance import Axis
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.sequence import Nest, Scheduled
from sparsa.compiler.schedule.stage_analysis import StageAnalysis
from sparsa.storage.profile import Profile


class Backend(Protocol):
    """Its methods are in the order that the pipeline calls them."""

    target: Target
    processor: str  # as tuning records name it
    builds_patterns: bool  # in kernels; if not, formats are not tuned, and no temporary is made sparse

    @property
    def threads(self) -> int: ...

    def scatters_directly(self, node: Compute) -> bool:
        """Whether a scatter by id adds straight into its result. If not, its ids are grouped first."""

    def prepare(self, graph: Graph) -> None:
        """Its own rewrites of a fused graph, before the graph's tuning tasks are found."""

    def require(self, node: Node) -> None:
        """Raises `ScheduleError` if the node cannot run here."""

    def choose_schedule(self, analysis: StageAnalysis) -> Schedule:
        """The default schedule, or the variation that the analysis's knobs ask for."""

    def plan(self, stage: Stage) -> Plan:
        """Raises `ScheduleError` if the stage's loops are not legal here."""

    def schedule_alone(self, node: Compute, scheduled: Scheduled) -> tuple[Nest, ...]:
        """A better form than the default for a stage that shares no row loop, if there is one."""

    def shared_axis(self, plan: Plan) -> Axis | None:
        """The axis that the plan's outermost loops share out whole among threads."""

    def share_rows(self, stages: Sequence[Scheduled]) -> Sequence[Scheduled] | None:
        """The stages as they run under one row loop; None if they are better apart."""

    def plan_memory(self, nest: Nest, unread: Sequence[Operand]) -> Nest:
        """Decides what is kept private, prefetched, streamed and realigned.

        No later step reads the `unread` results.
        """

    def heading(self, nest: Nest) -> str:
        """What `explain` adds to the word "kernel"."""

    def lower(self, interface: Interface, steps: Sequence[Nest | Node]) -> Module: ...

    def code(self, module: Module, level: Literal["loops", "llvm", "assembly"]) -> str: ...

    def load(self, program: Any) -> Any:
        """Compiles a `Program`, or finds its code in a cache. What it gives has `run(flat, patterns)`."""

    def estimate(self, plan: Plan, sizes: Sequence[int], profiles: Mapping[Structure, Profile]) -> float:
        """The seconds that a plan should take, by which the tuner orders its trials."""

    def time(self, queue: Callable[[], object]) -> float:
        """The seconds that the work which a function starts takes."""

    def to_host(self, result: Any) -> Any:
        """A program's result, in NumPy's memory."""
