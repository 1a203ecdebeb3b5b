"""What the compiler made of a program, for people to read."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from sparsa.codegen.machine import to_assembly, to_llvm
from sparsa.codegen.target import Target
from sparsa.driver.kernels import plan_launches
from sparsa.driver.segments import Step, cut_into_segments
from sparsa.graph.nodes import Compute, Convert, Graph, Host
from sparsa.graph.printer import format_node, format_operand
from sparsa.loop.printer import format_function
from sparsa.loop.statements import Module
from sparsa.loop.vectorize import vectorize
from sparsa.lower.program import Interface, Kernel, Launch, lower_program
from sparsa.notation.printer import show
from sparsa.runtime.entry import ENTRY
from sparsa.schedule.printer import format_plan
from sparsa.schedule.schedule import Schedule


@dataclass(frozen=True)
class KernelExplanation:
    """One kernel. `schedule` is that of its last stage; for a composite operand, of the first part."""

    expression: str
    schedule: Schedule
    is_vectorized: bool
    is_parallel: bool
    text: str

    def __str__(self) -> str:
        return self.text


def _explain_kernel(kernel: Kernel) -> KernelExplanation:
    lines, assignments = [], []
    for result in kernel.results:
        stage = result.plans[0].stage
        assignments.append(f"{show(stage.target)} = {show(stage.value, casts=False)}")
        kept = ", one block of rows at a time" if result.operand in kernel.private else ""
        details = [f"result {format_operand(result.operand)}{kept}"]
        for schedule, plan in zip(result.schedules, result.plans):
            details += [f"schedule {schedule}", format_plan(plan)]
        lines += [assignments[-1], textwrap.indent("\n".join(details), "    ")]
    body = "\n".join(lines)
    text = f"kernel {body}" if len(assignments) == 1 else f"kernel, by blocks of rows\n{textwrap.indent(body, '    ')}"
    loops = [loop for result in kernel.results for plan in result.plans for loop in plan.stage.loops]
    is_vectorized, is_parallel = any(loop.vectorized for loop in loops), any(loop.parallel for loop in loops)
    return KernelExplanation("; ".join(assignments), kernel.results[-1].schedules[0], is_vectorized, is_parallel, text)


class Explanation:
    """Prints as the program's formats, conversions, schedules and loops.

    `kernels` lists the kernels, and `conversions` the conversions. `loops`, `llvm` and `assembly` are
    the generated code as text, at three depths.
    """

    def __init__(self, graph: Graph, steps: Sequence[Step], target: Target) -> None:
        self._target = target
        self._programs: list[tuple[Interface, list[Launch]]] = []
        self.kernels: list[KernelExplanation] = []
        self.conversions: list[str] = []
        self._lines = [f"target {target.cpu}", *(f"input {format_operand(operand)}" for _, operand in graph.inputs)]
        for step in steps:
            if isinstance(step, Convert):
                self.conversions.append(format_node(step))
                self._lines.append(f"{format_node(step)}  # the pattern once, the values on each call")
                continue
            if isinstance(step, Host):
                self._lines.append(f"{format_node(step)}  # run from Python")
                if step.body:
                    inner = Explanation(step.body, cut_into_segments(step.body), target)
                    self._programs += inner._programs
                    self.kernels += inner.kernels
                    self._lines += (textwrap.indent(line, "    ") for line in inner._lines[1:])
                continue
            launches = plan_launches(step.nodes, step.interface.outputs, target)
            self._programs.append((step.interface, launches))
            self._lines += (format_node(node) for node in step.nodes if not isinstance(node, Compute))
            explained = [_explain_kernel(launch) for launch in launches if isinstance(launch, Kernel)]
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
