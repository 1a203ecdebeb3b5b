"""What the compiler made of a program, for people to read."""

from __future__ import annotations

import functools
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sparsa.backends.cpu.runtime.entry import ENTRY
from sparsa.backends.llvm.machine import to_assembly, to_llvm
from sparsa.backends.llvm.target import Target
from sparsa.compiler import explanation_html
from sparsa.compiler.boundary import Boundary
from sparsa.compiler.graph.graph_printer import format_node, format_operand
from sparsa.compiler.graph.nodes import BoundsCheck, Graph, View
from sparsa.compiler.graph.passes.split_conversions import is_conversion
from sparsa.compiler.loop.loop_printer import format_function
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.vectorize import vectorize
from sparsa.compiler.lower.bounds_checks import RangeCheck
from sparsa.compiler.lower.entry_point import Alias, Kernel, Launch, lower_program
from sparsa.compiler.lower.exports import Callback
from sparsa.compiler.lower.scan_loop import Repeat
from sparsa.compiler.notation.notation_printer import show
from sparsa.compiler.row_fusion import plan_launches
from sparsa.compiler.schedule.nest_printer import format_plan
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.storage.pattern import Pattern


@dataclass(frozen=True)
class KernelExplanation:
    """One kernel: its `expression`, `schedule` and `text`, and whether it `is_vectorized` and `is_parallel`.

    The schedule is that of its last stage; for a composite operand, of the first part.
    """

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
    """Prints as the program's formats, conversions, schedules and loops. `kernels` and `conversions` are lists."""

    def __init__(
        self, graph: Graph, target: Target, once: Graph | None = None, patterns: Sequence[tuple[str, Pattern]] = ()
    ) -> None:
        """`once` is the graph that runs once for each set of constants. `patterns` are plotted in a notebook."""
        self._patterns, early = patterns, once.nodes if once else []
        boundary = Boundary(graph)
        self._target, self._interface = target, boundary.interface
        self._launches = plan_launches(boundary.nodes, graph.outputs, target)
        self.kernels: list[KernelExplanation] = []
        repeated = {
            format_node(node): f"{format_node(node)}  # at each {'call' if node in graph.nodes else 'step'}"
            for node in graph.all_nodes()
            if is_conversion(node)
        }
        self.conversions = [f"{format_node(node)}  # once for each constant" for node in early if is_conversion(node)]
        self.conversions += (repeated[format_node(node)] for node in graph.all_nodes() if is_conversion(node))
        self._lines = [
            f"target {target.cpu}",
            *(f"input {format_operand(given)}" for _, given in (once or graph).inputs),
        ]
        self._lines += (f"{format_node(node)}  # once for each constant" for node in early)
        self._lines += (f"{format_node(node)}  # once for each pattern" for node in boundary.lookups)
        self._lines += (repeated.get(line, line) for line in self._describe(self._launches))

    def _describe(self, launches: Sequence[Launch]) -> Iterator[str]:
        for launch in launches:
            if isinstance(launch, Kernel):
                self.kernels.append(_explain_kernel(launch))
                yield str(self.kernels[-1])
            elif isinstance(launch, Alias):
                yield format_node(View(launch.operand, launch.source))
            elif isinstance(launch, RangeCheck):
                yield format_node(BoundsCheck(launch.subscript, launch.size, launch.indices))
            elif isinstance(launch, Callback):
                yield from () if launch.adopts else (f"{launch.text}  # run from Python",)
            else:
                yield launch.text
            if isinstance(launch, Repeat):
                yield from (textwrap.indent(line, "    ") for line in self._describe(launch.launches))

    @functools.cached_property
    def _module(self) -> Module:
        return lower_program(self._interface, self._launches, self._target)

    @property
    def loops(self) -> str:
        """The kernels in the Loop IR, after vectorizing."""
        functions = vectorize(self._module).functions
        return "\n\n".join(format_function(function) for function in functions if function.name != ENTRY)

    @property
    def llvm(self) -> str:
        """The optimised LLVM IR."""
        return to_llvm(self._module, self._target)

    @property
    def assembly(self) -> str:
        """The target's assembly, or PTX for a GPU."""
        return to_assembly(self._module, self._target)

    def _repr_html_(self) -> str:
        return explanation_html.render(self._lines, self._patterns)

    def __repr__(self) -> str:
        return "\n".join(self._lines)


def debug_text(explanation: Explanation, level: int) -> str:
    deeper = (getattr(explanation, name) for name in ("loops", "llvm", "assembly")[: level - 1])
    return "\n".join([str(explanation), *deeper])
