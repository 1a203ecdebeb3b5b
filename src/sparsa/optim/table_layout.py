"""A parameter and what its optimizer keeps for it, as programs see them."""

from __future__ import annotations

from typing import Any, NamedTuple

from sparsa.compiler.notation.expressions import Operand
from sparsa.optim.idle_steps import IdleStep
from sparsa.optim.update_rules import Rule

# The words of a clock: the steps taken; those of them that let rows rest, which are called ticks; the tick that
# every drawn row has reached; the ticks that the history has taken in; a lock; how many ticks a replay covers; and
# the tick from which a row that is yet to be drawn has rested.
STEPS, TICKS, SETTLED, TABULATED, LOCK, WINDOW, UNDRAWN = range(CLOCK_WORDS := 7)


# The words of a draw. The standard deviation and the scale, which multiplies what is drawn, are float64.
SEED, STD, SCALE, DRAW_LOCK = range(DRAW_WORDS := 4)


class Layout(NamedTuple):
    """What decides the code for a table. With `draws`, a row whose first element has no bit set is yet to be drawn."""

    draws: bool = False
    rule: Rule | None = None
    rest: IdleStep | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The arrays that follow the weights."""
        kept = ("state", "clock", "options") if self.rule else ()
        return ("draw",) * self.draws + kept + (("log", "near", "far", "coefficients", "powers") if self.rest else ())

    def state_columns(self, width: Any) -> list[Any]:
        """Where each piece starts in a row of the state, then the row's stamp, and then the row's length.

        A row's pieces lie together, so that a narrow one is one cache line. Each is stored XORed with its
        initial value, so that memory that was never touched reads as that.
        """
        starts = [0]
        for variable in self.rule.variables[1:] if self.rule else ():
            starts.append(starts[-1] + (1 if variable.per_row else width))
        return [*starts, starts[-1] + bool(self.rest)]


class Table(NamedTuple):
    weight: Operand
    layout: Layout
    arrays: tuple[Operand, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.weight, *self.arrays

    def array(self, name: str) -> Operand:
        return self.arrays[self.layout.names.index(name)]
