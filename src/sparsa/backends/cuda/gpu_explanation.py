"""What the compiler made of a program for a GPU, for people to read."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from sparsa.backends.cuda.gpu_program import Program
from sparsa.backends.cuda.kernel_planning import Kernel
from sparsa.backends.llvm.nvptx import emit_kernels, kernels_to_llvm, to_ptx
from sparsa.compiler.explanation import Explanation, KernelExplanation
from sparsa.compiler.graph.graph_printer import format_node, format_operand
from sparsa.compiler.graph.passes.split_conversions import is_conversion
from sparsa.compiler.loop.loop_printer import format_function
from sparsa.compiler.schedule.nest_printer import format_plan
from sparsa.storage.pattern import Pattern


def _describe(kernel: Kernel) -> str:
    lines: list[str] = []
    for stage in kernel.stages:
        details = [f"result {format_operand(stage.node.result)}"]
        for schedule, plan in zip(stage.schedules, stage.plans):
            details += f"schedule {schedule}", format_plan(plan.plan)
        lines += format_node(stage.node), textwrap.indent("\n".join(details), "    ")
    team = max((plan.team for stage in kernel.stages for plan in stage.plans), key=lambda team: team.threads)
    if kernel.alternative:
        lines += (
            "or, if one row is too much work:",
            *(textwrap.indent(_describe(other), "    ") for other in kernel.alternative),
        )
    return f"kernel, in blocks of {team.groups} x {team.lanes} threads\n" + textwrap.indent("\n".join(lines), "    ")


def _explain(kernel: Kernel) -> KernelExplanation:
    loops = [loop for stage in kernel.stages for plan in stage.plans for loop in plan.plan.stage.loops]
    return KernelExplanation(
        "; ".join(format_node(stage.node) for stage in kernel.stages),
        kernel.stages[-1].schedules[0],
        is_vectorized=any(loop.vectorized for loop in loops),
        is_parallel=any(loop.binding for loop in loops),
        text=_describe(kernel),
    )


class DeviceExplanation(Explanation):
    """Its `assembly` is PTX."""

    def __init__(self, program: Program, patterns: Sequence[tuple[str, Pattern]] = ()) -> None:
        self._program, self._patterns = program, patterns
        self.kernels = [_explain(item) for item in program.work if isinstance(item, Kernel)]
        self.conversions = [
            f"{format_node(node)}  # at each call" for node in program.graph.nodes if is_conversion(node)
        ]
        self._lines = [f"target {program.target.cpu}", *(f"input {format_operand(o)}" for _, o in program.graph.inputs)]
        self._lines += (f"{format_node(node)}  # once for each pattern" for node in program.boundary.lookups)
        self._lines += (
            _describe(item)
            if isinstance(item, Kernel)
            else format_node(item) + "  # at each call" * is_conversion(item)
            for item in program.work
        )

    @property
    def loops(self) -> str:
        return "\n\n".join(map(format_function, self._program.module.functions))

    @property
    def llvm(self) -> str:
        return kernels_to_llvm(emit_kernels(self._program.module, self._program.target), self._program.target)

    @property
    def assembly(self) -> str:
        return to_ptx(emit_kernels(self._program.module, self._program.target), self._program.target)
