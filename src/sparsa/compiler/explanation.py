"""What the compiler made of a program, for people to read."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.graph.callbacks import Adopt, HostCallback
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.split_conversions import is_conversion
from sparsa.compiler.notation.notation_printer import format_operand
from sparsa.compiler.schedule.nest_printer import format_assignment, format_nest
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.compiler.schedule.sequence import Nest
from sparsa.compiler.scheduled_program import Program
from sparsa.compiler.scheduling import ScheduledFlow, Step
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


def _explain_kernel(nest: Nest, backend: Backend) -> KernelExplanation:
    loops = [loop for plan in nest.plans for loop in plan.stage.loops]
    return KernelExplanation(
        "; ".join(format_assignment(stage.initial) for stage in nest.stages),
        nest.stages[-1].schedules[0],
        is_vectorized=any(loop.vectorized for loop in loops),
        is_parallel=any(loop.parallel or loop.binding for loop in loops),
        text=format_nest(nest, backend.heading),
    )


class Explanation:
    """Prints as the program's formats, conversions, schedules and loops. `kernels` and `conversions` are lists."""

    def __init__(
        self, program: Program, once: Graph | None = None, patterns: Sequence[tuple[str, Pattern]] = ()
    ) -> None:
        """`once` is the graph that runs once for each set of constants. `patterns` are plotted in a notebook."""
        self._program, self._patterns, graph, early = program, patterns, program.graph, once.nodes if once else []
        self.kernels: list[KernelExplanation] = []
        repeated = {
            node.describe(): f"{node.describe()}  # at each {'call' if node in graph.nodes else 'step'}"
            for node in graph.all_nodes()
            if is_conversion(node)
        }
        self.conversions = [f"{node.describe()}  # once for each constant" for node in early if is_conversion(node)]
        self.conversions += (repeated[node.describe()] for node in graph.all_nodes() if is_conversion(node))
        self._lines = [f"target {program.backend.target.cpu}"]
        self._lines += (f"input {format_operand(given)}" for _, given in (once or graph).inputs)
        self._lines += (f"{node.describe()}  # once for each constant" for node in early)
        self._lines += (f"{node.describe()}  # once for each pattern" for node in program.boundary.lookups)
        self._lines += (repeated.get(line, line) for line in self._describe(program.steps))

    def _describe(self, steps: Sequence[Step]) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Nest):
                self.kernels.append(_explain_kernel(step, self._program.backend))
                yield str(self.kernels[-1])
            elif not isinstance(step, Adopt):
                yield step.describe() + "  # run from Python" * isinstance(step, HostCallback)
            for number, body in enumerate(step.bodies if isinstance(step, ScheduledFlow) else ()):
                yield from ["else"] * number
                yield from (textwrap.indent(line, "    ") for line in self._describe(body))

    @property
    def loops(self) -> str:
        """The kernels in the Loop IR, after vectorizing."""
        return self._program.backend.code(self._program.module, "loops")

    @property
    def llvm(self) -> str:
        """The optimized LLVM IR."""
        return self._program.backend.code(self._program.module, "llvm")

    @property
    def assembly(self) -> str:
        """The target's assembly, or PTX for a GPU."""
        return self._program.backend.code(self._program.module, "assembly")

    def _repr_html_(self) -> str:
        from sparsa.compiler import explanation_html  # which `import sparsa` should not wait for

        return explanation_html.render(self._lines, self._patterns)

    def __repr__(self) -> str:
        return "\n".join(self._lines)


def debug_text(explanation: Explanation, level: int) -> str:
    deeper = (getattr(explanation, name) for name in ("loops", "llvm", "assembly")[: level - 1])
    return "\n".join([str(explanation), *deeper])
