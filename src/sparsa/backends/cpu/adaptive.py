"""A program that has constants or tuning records: it picks a plan for each set of patterns and sizes that it meets."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.executable import Executable, Result
from sparsa.backends.cpu.recurring import Recurring, watching
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cpu.runtime.failures import PaddingError
from sparsa.compiler.graph.passes.constant_folding import derived_constants
from sparsa.compiler.graph.passes.tiling import tiled_variant
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.pipeline import link, plan_graph
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.record import Choice
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.tiles import fills_tiles
from sparsa.storage.values import is_constant_array


class Prepared(NamedTuple):
    """A plan's executable, with the further arguments that were computed from one set of constants."""

    executable: Executable
    flat: tuple[Any, ...]
    patterns: tuple[Pattern, ...]

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Sequence[Result] | None:
        return self.executable.run([*flat, *self.flat], [*patterns, *self.patterns])


class Variant:
    """One plan of a program, compiled."""

    def __init__(self, planner: Planner, choices: Mapping[Task, Choice]) -> None:
        graph, once = plan_graph(planner, choices)
        self.executable, self._once = link(graph, planner.backend), link(once, planner.backend) if once else None
        self._unprepared = None if once else Prepared(self.executable, (), ())

    def prepare(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Prepared | None:
        if self._once is None:
            return self._unprepared
        if (made := self._once.run(flat, patterns)) is None:
            return None
        more = (part for r in made for part in ((r.pattern.handle, r.values) if isinstance(r, Stored) else (r,)))
        return Prepared(self.executable, tuple(more), tuple(r.pattern for r in made if isinstance(r, Stored)))


class _Remembered(dict[Hashable, Any]):
    """Its keys hold the ids of objects. An entry goes when one of those does, before its id can be another's."""

    def __init__(self) -> None:
        self._watchers: dict[Hashable, list[weakref.ref[Any]]] = {}

    def remember(self, key: Hashable, value: Any, owners: Sequence[Any]) -> None:
        this = weakref.ref(self)

        def forget(_: object) -> None:
            if (remembered := this()) is not None:
                remembered.pop(key, None)
                remembered._watchers.pop(key, None)

        self._watchers[key] = [weakref.ref(owner, forget) for owner in owners]
        self[key] = value


class Adaptive:
    """Stands in for an `Executable`. Its `entry` also gives None for arguments that `run` has yet to plan for."""

    def __init__(self, planner: Planner) -> None:
        graph, self._planner = planner.graph, planner
        self._constant_places = [p + bool(o.structure) for p, o in graph.inputs if o in planner.constants]
        handles = [p for p, o in graph.inputs if o.structure and (planner.has_choices or o in planner.constants)]
        self._constant_handles = [place for place, o in graph.inputs if o.structure and o in planner.constants]
        self._identified = [*handles, *self._constant_places]
        self._sized = [p for p, o in graph.inputs if planner.has_choices and o.structure is None and not o.by_value]
        self._count = graph.argument_count
        self._variants: dict[Hashable, Variant] = {}
        self._prepared, self._plans = _Remembered(), _Remembered()
        self.pattern_owner: int | None = None
        self.entry: Callable[..., Any] | None = None

    def _key(self, flat: Sequence[Any]) -> Hashable:
        key = []  # comprehensions would take twice as long, in each call
        for place in self._identified:
            key.append(id(flat[place]))
        for place in self._sized:
            key.append(flat[place].shape)
        return tuple(key)

    def _enter(self, *flat: Any) -> Any:
        try:
            entry, more, _ = self._plans[self._key(flat)]
        except (LookupError, AttributeError):
            return None
        try:
            return entry and entry(*flat + more)
        except PaddingError:  # `run` then falls back on the given formats
            return None

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Sequence[Result] | None:
        plan = self._plans.get(self._key(flat)) if self._is_alike(flat) else None
        prepared: Prepared | None = plan[2] if plan else self._plan(flat, patterns)
        try:
            return prepared and prepared.run(flat, patterns)
        except PaddingError:
            plain = self._prepare({}, flat, patterns)
            return plain and plain.run(flat, patterns)

    def _is_alike(self, flat: Sequence[Any]) -> bool:
        return len(flat) == self._count and all(type(flat[place]) is np.ndarray for place in self._sized)

    def _suits(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> bool:
        """Enough of the entry's checks that no work is spent on arguments that are for another program."""
        inputs = self._planner.graph.inputs
        if not self._is_alike(flat) or not all(is_constant_array(flat[place]) for place in self._constant_places):
            return False
        handles = {id(pattern.handle): pattern for pattern in patterns}
        for place, operand in (item for item in inputs if not item[1].by_value):
            pattern, values = handles.get(id(flat[place])), flat[place + bool(operand.structure)]
            if (pattern is None) != (operand.structure is None) or (pattern and pattern.sized_format != operand.format):
                return False
            if (values is not None) != operand.has_values or getattr(values, "dtype", operand.dtype) != operand.dtype:
                return False
            shape = getattr(pattern or values, "shape", None)
            if shape is None or len(shape) != len(operand.shape):
                return False
            if any(size.constant not in (None, extent) for size, extent in zip(operand.shape, shape)):
                return False
        return True

    def _plan(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Prepared | None:
        if not self._suits(flat, patterns):
            return None
        planner = self._planner
        call = Call(planner.graph, flat, patterns)
        if planner.weights and not self._variants:  # so that no later batch size has to wait for the compiler
            for batch in heuristics.ESTIMATED_BATCHES:
                for reads_records in True, False:  # a batch that is far from the tuned one follows the cost model
                    self._variant(planner.choose(call, counts=False, batch=batch, reads_records=reads_records))
        choices = planner.choose(call) if planner.has_choices else {}
        try:
            prepared = self._prepare(choices, flat, patterns)
        except MemoryError:
            prepared = self._prepare({}, flat, patterns)
        if prepared:
            executable = prepared.executable
            # The caller can only give a result the pattern of one of its own arguments.
            if executable.entry and self.entry is None and executable.pattern_owner in (None, *range(len(patterns))):
                self.pattern_owner, self.entry = executable.pattern_owner, self._enter
            entry = executable.entry if executable.pattern_owner == self.pattern_owner else None
            if len(self._plans) > heuristics.MOST_REMEMBERED_PLANS:
                self._plans = _Remembered()
            plan = entry, prepared.flat, prepared
            self._plans.remember(self._key(flat), plan, [flat[place] for place in self._identified])
        return prepared

    def _variant(self, choices: Mapping[Task, Choice]) -> Variant:
        if (name := tuple(choices.items())) not in self._variants:
            self._variants[name] = Variant(self._planner, choices)
        return self._variants[name]

    def _prepare(
        self, choices: Mapping[Task, Choice], flat: Sequence[Any], patterns: Sequence[Pattern]
    ) -> Prepared | None:
        variant = self._variant(choices)
        owners = [flat[place] for place in (*self._constant_handles, *self._constant_places)]
        prepared: Prepared | None = self._prepared.get(key := (variant, *map(id, owners)))
        if prepared is None and (prepared := variant.prepare(flat, patterns)):
            self._prepared.remember(key, prepared, owners)
        return prepared


class Tiled:
    """Stands in for an `Executable`. It runs a second one for the patterns that fill their tiles."""

    entry = pattern_owner = None

    def __init__(self, plain: Executable, tiled: Executable, number: int) -> None:
        self._plain, self._tiled, self._number = plain, tiled, number

    def run(self, flat: Sequence[Any], patterns: Sequence[Pattern]) -> Sequence[Result] | None:
        if self._number < len(patterns) and fills_tiles(patterns[self._number]):
            with contextlib.suppress(PaddingError):
                return self._tiled.run(flat, patterns)
        return self._plain.run(flat, patterns)


AnyExecutable = Executable | Adaptive | Tiled | Recurring


def executable_for(planner: Planner, patterns: Sequence[Pattern]) -> AnyExecutable:
    """`patterns` are those of the call that is about to run."""
    if not planner.has_choices:
        COUNTERS["tuned_misses"] += len(planner.tasks)
    has_early_work = len(derived_constants(planner.graph, planner.constants)) > len(planner.constants)
    if planner.has_choices or has_early_work:
        return Adaptive(planner)
    variant = tiled_variant(planner.graph, patterns)
    watch = watching(planner.graph, patterns)  # before linking changes the graph
    plain: Executable = link(planner.graph, planner.backend)
    return Tiled(plain, link(variant[0], planner.backend), variant[1]) if variant else watch(plain)
