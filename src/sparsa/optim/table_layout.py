"""A parameter and what its optimizer keeps for it, as programs see them."""

from __future__ import annotations

from typing import Any, NamedTuple

from sparsa.compiler.notation.expressions import Operand
from sparsa.optim.idle_steps import IdleStep
from sparsa.optim.update_rules import Rule

# The words of a clock:
#   STEPS         all the steps that were taken
#   SPARSE_STEPS  those that left some rows idle; the other words count in these
#   SETTLED       the step to which every initialized row has been caught up
#   TABULATED     how many steps the history has taken in
#   LOCK          held while rows are caught up
#   WINDOW        how many steps a replay covers
#   INIT_STEP     rows are initialized on first use, and this is the step from which such a row owes its decay
STEPS, SPARSE_STEPS, SETTLED, TABULATED, LOCK, WINDOW, INIT_STEP = range(CLOCK_WORDS := 7)


# The words of a lazy initialization. The standard deviation, and the scale that multiplies each value, are float64.
SEED, STD, SCALE, LAZY_INIT_LOCK = range(LAZY_INIT_WORDS := 4)


class Layout(NamedTuple):
    """What decides the code for a table.

    With `is_lazy`, a row whose first element has no bit set is yet to be initialized.
    """

    is_lazy: bool = False
    rule: Rule | None = None
    idle_step: IdleStep | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The arrays that follow the weights."""
        kept = ("state", "clock", "options") if self.rule else ()
        return (
            ("lazy_init",) * self.is_lazy
            + kept
            + (("log", "near", "far", "coefficients", "powers") if self.idle_step else ())
        )

    def state_columns(self, width: Any) -> list[Any]:
        """Where each piece starts in a row of the state, then the row's last update, and then the row's length.

        A row's pieces lie together, so that a narrow one is one cache line. Each is stored XORed with its
        initial value, so that memory that was never touched reads as that.
        """
        starts = [0]
        for variable in self.rule.variables[1:] if self.rule else ():
            starts.append(starts[-1] + (1 if variable.per_row else width))
        return [*starts, starts[-1] + bool(self.idle_step)]


class Table(NamedTuple):
    weight: Operand
    layout: Layout
    arrays: tuple[Operand, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.weight, *self.arrays

    def array(self, name: str) -> Operand:
        return self.arrays[self.layout.names.index(name)]
