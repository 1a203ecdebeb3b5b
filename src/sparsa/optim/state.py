"""What an optimizer keeps for one parameter."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.compiler.formats.levels import Array
from sparsa.io.file_errors import file_error
from sparsa.optim.kernels.history import BLOCK
from sparsa.optim.parameter import Parameter
from sparsa.optim.rule_tracing import Derivation, PerRow
from sparsa.optim.step_programs import Member
from sparsa.optim.table_layout import CLOCK_WORDS, INIT_STEP, SCALE, SETTLED, SPARSE_STEPS, STEPS, WINDOW, Layout
from sparsa.optim.update_rules import Variable
from sparsa.storage.pages import Pages

# No program specialises on a length this long; and rows of this length do not share cache sets.
_LEAST_CAPACITY, _SKEW = 2048, 72

Mender = Callable[[Callable[[str], Array]], Mapping[str, Array]]  # reads pieces by name, and gives those to replace


class State:
    """`arrays` are those that `layout` names. `rows` and the history are where the parameter is."""

    def __init__(self, parameter: Parameter, derivation: Derivation, is_lazy: bool, folder: str | None) -> None:
        self.parameter, self.rule = parameter, derivation.rule
        self.idle_step, self.obstacle = (None, None) if is_lazy else derivation[1:]
        self.width = math.prod(parameter._weights.shape[1:])
        *self._starts, pitch = Layout(False, self.rule, self.idle_step).state_columns(self.width)
        try:
            self.rows, self.pages = parameter._memory.zeros((len(parameter._weights), pitch), self.rule.dtype, folder)
        except OSError as error:
            raise file_error("keep the optimizer's state in", folder or "", error) from None
        self.clock = parameter._memory.words(np.zeros(CLOCK_WORDS, np.int64))
        self._options = parameter._memory.words(np.zeros(len(self.rule.options)))
        self._names, self._factors = self.rule.options, dict[int, float]()
        self._frozen: dict[Any, float] = {}
        self._history: dict[str, Array] = {}
        self.earlier_steps = 0  # those before the rule's own count began
        self._calls = 0
        self._stale = True  # whether the parameter has yet to be given the present arrays
        if self.idle_step:
            self._history["powers"] = parameter._memory.placed(np.zeros((0, _LEAST_CAPACITY), self.rule.dtype))
            self.reserve(0)

    @property
    def pieces(self) -> tuple[Variable, ...]:
        return self.rule.variables[1:]

    @property
    def steps(self) -> int:
        return self.earlier_steps + int(self.clock[STEPS])

    @property
    def initial(self) -> dict[str, Any]:
        """As `initial_state` gives it."""
        return {piece.name: PerRow(piece.initial) if piece.per_row else piece.initial for piece in self.pieces}

    @property
    def log(self) -> Array:
        """Each of the rule's scalars at each step."""
        return self._history["log"][:, : self.clock[SPARSE_STEPS]]

    @log.setter
    def log(self, values: Array) -> None:
        self._history["log"][:, : self.clock[SPARSE_STEPS]] = values

    def reserve(self, steps: int) -> None:
        """For a state that has yet to be attached."""
        self._history = self._grown(steps)

    def _grown(self, steps: int) -> dict[str, Array]:
        """A copy of the history with room for twice the steps."""
        assert self.idle_step is not None
        capacity, history = max(_LEAST_CAPACITY, 2 * steps), dict(self._history)
        length, entries = capacity + _SKEW, len(self.idle_step.entries)
        shapes = {
            "log": (len(self.rule.scalars), length),
            "near": (entries, length),
            "far": (entries, max(_LEAST_CAPACITY, length // BLOCK) + _SKEW),
            "coefficients": (len(self.idle_step.coefficients), length),
        }
        for name, shape in shapes.items():
            grown = np.zeros(shape, self.rule.dtype if name == "coefficients" else np.float64)
            if (old := self._history.get(name)) is not None:
                grown[:, : old.shape[1]] = old[:]
            history[name] = self.parameter._memory.placed(grown)
        return history

    def set_options(self, numbers: Mapping[str, Any]) -> None:
        if self.idle_step and self.idle_step.is_replayed:
            frozen: dict[Any, float] = {scalar: numbers[scalar.operand.name] for scalar in self.idle_step.frozen}
            if not self._factors or frozen != self._frozen:
                self._set_factors(frozen)
        self._options[:] = [numbers[name] for name in self._names]

    def _set_factors(self, frozen: dict[Any, float]) -> None:
        """A replay takes the rates at which the state fades to be constant, so no row may be idle across a change."""
        assert self.idle_step is not None
        self.release()
        factors = self.idle_step.factors(frozen)
        window = self.idle_step.window(factors)
        powers = np.zeros((len(factors), max(window, _LEAST_CAPACITY) + _SKEW), self.rule.dtype)
        powers[:, :window] = np.array([*factors.values()])[:, None] ** np.arange(window)
        self._history["powers"], self._stale = self.parameter._memory.placed(powers), True
        self.clock[WINDOW], self._frozen, self._factors = window, frozen, factors  # last, in case of Ctrl-C

    def release(self) -> None:
        """Catches up every row of the parameter, and initializes the lazy ones, so that it needs no history."""
        parameter = self.parameter
        if parameter._trainer is not self:
            return
        parameter._settle()
        if parameter._lazy_init is not None and self.clock[INIT_STEP] < self.clock[SPARSE_STEPS]:
            if (factor := self._factor_on_uninitialized()) is not None:
                parameter._lazy_init.view(np.float64)[SCALE] *= factor
            else:
                size = parameter._weights.nbytes + self.rows.nbytes
                advice = f"they hold state of their own in {self.rule.label}, so keep that optimizer and its options"
                require_memory(f"drawing the unused rows of {parameter!r}", size, advice)
                parameter._settle(initializes=True)
        self.clock[INIT_STEP] = self.clock[SPARSE_STEPS]

    def _factor_on_uninitialized(self) -> float | None:
        """What idle steps have multiplied an uninitialized row by, or None if it has done more, as by giving it
        momentum.

        It is affine in the weight, so two trial rows tell. They get copies, since a read tabulates the history.
        """
        layout, dtype = Layout(False, self.rule, self.idle_step), self.rule.dtype
        arrays = {name: array.copy() for name, array in self._history.items()}
        arrays |= {"state": np.zeros(2 * layout.state_columns(1)[-1], dtype), "options": self._options}
        arrays["clock"] = self.clock.copy()
        arrays["clock"][SETTLED] = self.clock[INIT_STEP]
        (offset, factor), *pieces = Parameter(np.array([0, 1], dtype))._read(
            np.arange(2), layout, [arrays[name] for name in layout.names], tuple(range(len(self.rule.variables)))
        )
        is_still = all((values == dtype.type(piece.initial)).all() for piece, values in zip(self.pieces, pieces))
        return float(factor) if is_still and not offset else None

    def _attach(self, history: dict[str, Array]) -> None:
        """Makes this the state that the parameter's reads go by. What another optimizer owes it is settled first.

        Reads write to the history too, so the parameter and this state must change to a new one together. No call
        comes between the two, since that is where Ctrl-C lands.
        """
        parameter = self.parameter
        if parameter._trainer is not self and isinstance(parameter._trainer, State):
            parameter._trainer.release()
        layout = Layout(parameter._lazy_init is not None, self.rule, self.idle_step)
        own = {
            "state": self.rows.reshape((self.rows.size,)),
            "clock": self.clock,
            "options": self._options,
            **history,
        }
        kept = [own[name] for name in layout.names if name != "lazy_init"]
        member = Member(layout, parameter._is_scalar, self.obstacle)
        if self.idle_step or parameter._layout.idle_step:
            parameter._attach(self, layout, kept)
        self.layout, self._history, self.arrays = layout, history, [*parameter._arrays[: layout.is_lazy], *kept]
        self.member, self._seen, self._stale = member, parameter._arrays, False

    def make_current(self) -> None:
        if self._stale or self._seen is not self.parameter._arrays:
            self._attach(self._history)

    def prepare(self) -> None:
        """Before each step."""
        if self.idle_step and (steps := int(self.clock[SPARSE_STEPS])) + _SKEW >= self._history["log"].shape[1]:
            self._attach(self._grown(steps))
        self.make_current()

    def finish_step(self) -> None:
        self._calls += 1
        if self._calls & self._calls - 1 == 0 or self._calls % 1024 == 0:
            for pages in filter(None, (self.pages, self.parameter._pages)):
                pages.grow_pages_if_full(is_first_step=self._calls == 1)

    @property
    def last_update_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"i{self.rule.dtype.itemsize}")

    def _toggled(self, number: int, values: Array) -> Array:
        """A piece, numbered from zero, is stored XORed with its initial value."""
        mask = np.array(self.pieces[number].initial, self.rule.dtype).view(self.last_update_dtype)
        toggled: Array = (values.view(self.last_update_dtype) ^ mask).view(self.rule.dtype)
        return toggled

    def stored(self, number: int, rows: Array | slice) -> Array:
        """A piece as it was at each row's last update."""
        return self._toggled(number, self.rows[rows, self._starts[number] : self._starts[number + 1]])

    def store(self, number: int, rows: Array | slice, values: Array) -> None:
        toggled = self._toggled(number, np.ascontiguousarray(values, self.rule.dtype))
        self.rows[rows, self._starts[number] : self._starts[number + 1]] = toggled

    def mend(self, rows: Array | slice, mender: Mender) -> None:
        numbers = {piece.name: number for number, piece in enumerate(self.pieces)}
        for name, values in mender(lambda name: self.stored(numbers[name], rows)).items():
            self.store(numbers[name], rows, values)

    def last_updates(self, rows: Array | slice) -> Array:
        last_updates: Array = self.rows[rows, -1:].view(self.last_update_dtype)[:, 0]
        return last_updates

    def set_last_updates(self, rows: Array | slice, last_updates: Array) -> None:
        self.rows[rows, -1:] = last_updates.view(self.rule.dtype)[:, None]

    def used_rows(self, with_weights: bool) -> Iterator[Array | slice]:
        """Block by block, the rows in which any bit is set, or the whole block if that is most of it."""
        parameter = self.parameter
        sources = [(self.rows, self.pages), *[(parameter._weights, parameter._pages)] * with_weights]
        for start, stop in parameter._blocks():
            found = [_rows_with_bits(array, pages, start, stop) for array, pages in sources if array.size]
            if isinstance(block := next((rows for rows in found if isinstance(rows, slice)), None), slice):
                yield block
            elif len(rows := _union(found)):
                yield rows

    def take_over(self, old: State, mender: Mender, counts_from_state: bool) -> None:
        """Carries on from the state of another rule, with the pieces that they have in common."""
        old.release()
        self.clock[STEPS] = 0 if counts_from_state and self.pieces and not old.pieces else old.clock[STEPS]
        self.earlier_steps = old.steps - int(self.clock[STEPS])
        theirs = {(piece.name, piece.per_row): number for number, piece in enumerate(old.pieces)}
        for rows in old.used_rows(with_weights=False):
            for number, piece in enumerate(self.pieces):
                if (piece.name, piece.per_row) in theirs:
                    self.store(number, rows, old.stored(theirs[piece.name, piece.per_row], rows))
            self.mend(rows, mender)


def _union(found: list[Array]) -> Array:
    """Of rising rows, which mostly are the same in the weights and in the state."""
    if found and all(np.array_equal(found[0], rows) for rows in found[1:]):
        return found[0]
    rows = np.sort(np.concatenate([np.zeros(0, np.int64), *found]))
    return rows[np.diff(rows, prepend=-1) > 0]  # `np.unique` hashes, which takes ten times as long


def _rows_with_bits(array: Array, pages: Pages | None, start: int, stop: int) -> Any:
    rows = pages.touched_rows(start, stop) if pages else None
    block = np.ascontiguousarray(array[start:stop] if rows is None else array[rows])
    elements = np.flatnonzero(block.view(f"i{array.itemsize}") != 0) if block.size else np.zeros(0, np.int64)
    width = math.prod(array.shape[1:])
    if 2 * len(elements) > (stop - start) * width:
        return slice(start, stop)
    places = elements
    if width > 1:
        places = places // width
        places = places[np.diff(places, prepend=-1) > 0]
    return places + start if rows is None else rows[places]
