"""The trace of a loop's body."""

import copy
from typing import Any

from sparsa.frontend.traced import Traced
from sparsa.frontend.tracing import Trace


class BodyTrace(Trace):
    """Whatever the body uses without having made it is a value of the `outer` trace, which it reads directly."""

    def __init__(self, outer: Trace) -> None:
        super().__init__(outer.graph.nested())
        self.outer = outer

    def lift(self, value: Any, name: str = "constant") -> Traced:
        if isinstance(value, Traced) and value.trace is self:
            return value
        borrowed = copy.copy(self.outer.lift(value, name))
        borrowed.trace = self
        return borrowed
