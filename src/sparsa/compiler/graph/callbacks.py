"""Work on patterns that Python does. No gradient passes through it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sparsa.compiler.graph.nodes import Node, names_of
from sparsa.compiler.notation.expressions import Operand
from sparsa.storage.pattern import Stored


@dataclass(frozen=True, eq=False)
class HostCallback(Node):
    """One that `is_cached` keeps its results on its one operand's pattern, so for an argument's it is looked up before
    the call. Any other is called back from the program.
    """

    makes = ("outputs",)

    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]

    @property
    def is_cached(self) -> bool:
        return False

    @property
    def label(self) -> str:
        raise NotImplementedError

    def run(self, *given: Any) -> Sequence[Any]:
        """Takes each packed array as it is, and each tensor as a `Stored` without its values.

        It gives a contiguous array or a `Stored` for each result.
        """
        raise NotImplementedError

    def describe(self) -> str:
        return f"{names_of(self.outputs)} = {self.label}({names_of(self.inputs)})"


class Adopt(HostCallback):
    """Python takes over the arrays of a pattern that the program has built."""

    label = "adopt"


@dataclass(frozen=True, eq=False)
class ListEntries(HostCallback):
    """The coordinates of a pattern's entries, or their positions among its values."""

    is_cached = True

    wanted: Literal["coords", "entry positions"]

    @property
    def label(self) -> str:
        return self.wanted

    def run(self, *given: Stored) -> list[Any]:
        if self.wanted not in (known := given[0].pattern.derived):
            entries = given[0].pattern.entries()
            is_coords = self.wanted == "coords"
            known[self.wanted] = (
                entries.stacked() if is_coords else np.ascontiguousarray(entries.position_numbers(), np.int64)
            )
        return [known[self.wanted]]
