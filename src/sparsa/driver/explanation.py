"""What the compiler made of a program, for people to read."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from sparsa.codegen.machine import to_assembly, to_llvm
from sparsa.codegen.target import Target
from sparsa.driver.kernels import schedule_nodes
from sparsa.driver.segments import Segment
from sparsa.graph.nodes import Convert, Graph
from sparsa.graph.printer import format_node, format_operand
from sparsa.loop.printer import format_function
from sparsa.loop.statements import Module
from sparsa.loop.vectorize import vectorize
from sparsa.lower.program import Kernel, lower_program
from sparsa.notation.printer import show
from sparsa.runtime.entry import ENTRY
from sparsa.schedule.printer import format_plan
from sparsa.schedule.schedule import Schedule


@dataclass(frozen=True)
class KernelExplanation:
    """One kernel. For a composite operand, `schedule` is that of its first part."""

    expression: str
    schedule: Schedule
    is_vectorized: bool
    is_parallel: bool
    text: str

    def __str__(self) -> str:
        return self.text


def _explain_kernel(schedules: Sequence[Schedule], kernel: Kernel) -> KernelExplanation:
    stage, loops = kernel.plans[0].stage, [loop for plan in kernel.plans for loop in plan.stage.loops]
    expression = f"{show(stage.target)} = {show(stage.value, casts=False)}"
    lines = [f"result {format_operand(stage.target.operand)}"]
    for schedule, plan in zip(schedules, kernel.plans):
        lines += [f"schedule {schedule}", format_plan(plan)]
    text = f"kernel {expression}\n{textwrap.indent(chr(10).join(lines), '    ')}"
    is_vectorized, is_parallel = any(loop.vectorized for loop in loops), any(loop.parallel for loop in loops)
    return KernelExplanation(expression, schedules[0], is_vectorized, is_parallel, text)


class Explanation:
    """Prints as the program's formats, conversions, schedules and loops.

    `kernels` lists the kernels, and `conversions` the conversions. `loops`, `llvm` and `assembly` are
    the generated code as text, at three depths.
    """

    def __init__(self, graph: Graph, steps: Sequence[Segment | Convert], target: Target) -> None:
        self._target = target
        self._programs = []
        self.kernels: list[KernelExplanation] = []
        self.conversions: list[str] = []
        self._lines = [f"target {target.cpu}", *(f"input {format_operand(operand)}" for _, operand in graph.inputs)]
        for step in steps:
            if isinstance(step, Convert):
                self.conversions.append(format_node(step))
                self._lines.append(f"{format_node(step)}  # the pattern once, the values on each call")
                continue
            scheduled = list(schedule_nodes(step.nodes, target))
            self._programs.append((step.interface, [kernel for _, kernel in scheduled]))
            explained = [_explain_kernel(*pair) for pair in scheduled]
            self.kernels += explained
            self._lines += map(str, explained)

    @functools.cached_property
    def _modules(self) -> list[Module]:
        return [lower_program(interface, kernels, self._target) for interface, kernels in self._programs]

    @property
    def loops(self) -> str:
        functions = (function for module in self._modules for function in vectorize(module).functions)
        return "\n\n".join(format_function(function) for function in functions if function.name != ENTRY)

    @property
    def llvm(self) -> str:
        return "\n".join(to_llvm(module, self._target) for module in self._modules)

    @property
    def assembly(self) -> str:
        return "\n".join(to_assembly(module, self._target) for module in self._modules)

    def __repr__(self) -> str:
        return "\n".join(self._lines)


def debug_text(explanation: Explanation, level: int) -> str:
    deeper = (getattr(explanation, name) for name in ("loops", "llvm", "assembly")[: level - 1])
    return "\n".join([str(explanation), *deeper])
