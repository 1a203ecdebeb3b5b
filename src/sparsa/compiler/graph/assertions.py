"""The step that turns a solver's failure into an error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sparsa.backends.cpu.runtime.failures import NOT_CONVERGED
from sparsa.compiler.graph.nodes import CustomOp
from sparsa.compiler.loop.loop_expressions import as_index, not_equal, reinterpret
from sparsa.compiler.loop.types import INDEX, type_of
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.notation.expressions import Operand


@dataclass(frozen=True, eq=False)
class Assert(CustomOp):
    """Fails if `gives_up` is true. Its result is a copy of that, which keeps the step alive for whoever reads it.

    All are 0-d arrays. `counts` are the iterations and their limit; `norms`, in float64, the residual and its goal.
    """

    result: Operand
    gives_up: Operand
    counts: tuple[Operand, ...]
    norms: tuple[Operand, ...]

    @property
    def results(self) -> tuple[Operand, ...]:
        return (self.result,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.gives_up, *self.counts, *self.norms)

    def describe(self, name: Callable[[Any], str]) -> str:
        return f"{name(self.result)} = fail to converge if {name(self.gives_up)}"

    def lower(self, frame: Frame) -> None:
        builder, result = frame.builder, frame.allocate(type_of(self.result.dtype), (), self.result.name)
        frame.buffers[self.result] = Buffer(result)
        with frame.kernel():
            gives_up = builder.let(frame.buffers[self.gives_up].data[0])
            builder.store(result, 0, gives_up)
            with builder.when(not_equal(as_index(gives_up), 0)):
                counts = (as_index(frame.buffers[count].data[0]) for count in self.counts)
                norms = (reinterpret(frame.buffers[norm].data[0], INDEX) for norm in self.norms)
                frame.status.fail(NOT_CONVERGED, *counts, *norms)
