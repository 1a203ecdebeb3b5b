"""The step that turns a solver's failure into an error."""

from __future__ import annotations

from dataclasses import dataclass

from sparsa.compiler.graph.nodes import Node
from sparsa.compiler.notation.expressions import Operand


@dataclass(frozen=True, eq=False)
class Assert(Node):
    """Fails if `gives_up` is true. Its result is a copy of that, which keeps the step alive for whoever reads it.

    All are 0-d arrays. `counts` are the iterations and their limit; `norms`, in float64, the residual and its goal.
    """

    skips_copies = False

    result: Operand
    gives_up: Operand
    counts: tuple[Operand, ...]
    norms: tuple[Operand, ...]

    def describe(self) -> str:
        return f"{self.result.name} = fail to converge if {self.gives_up.name}"
