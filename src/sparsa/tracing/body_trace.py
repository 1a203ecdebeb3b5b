"""The trace of a loop's body, or of a branch."""

import copy
from collections.abc import Collection
from typing import Any

from sparsa.compiler.notation.expressions import Operand
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer


class BodyTrace(Trace):
    """Whatever the body uses without having made it is a value of the `outer` trace, which it reads directly."""

    def __init__(self, outer: Trace, given: Collection[Operand] = ()) -> None:
        """It is `given` the carries and slices."""
        super().__init__(outer.graph.nested())
        self.outer, self.given, self.is_on_cpu = outer, given, outer.is_on_cpu

    @property
    def root(self) -> Trace:
        return self.outer.root

    def lift(self, value: Any, name: str = "constant") -> Tracer:
        if isinstance(value, Tracer) and value._trace is self:
            return value
        borrowed = copy.copy(self.outer.lift(value, name))
        borrowed._trace = self
        if isinstance(borrowed, TensorTracer):
            borrowed.alias, borrowed.views, borrowed.owner = None, [], "a value from outside the loop or branch"
        return borrowed
