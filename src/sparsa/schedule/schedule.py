"""Schedules: lists of steps, as data."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sparsa.errors import ScheduleError
from sparsa.schedule import steps
from sparsa.schedule.nest import Stage
from sparsa.schedule.plan import Plan, make_plan

_VERSION = 1
T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Schedule:
    """How the loops of a computation are arranged. It is immutable: each step returns a new schedule.

    Steps name loops, which start as the index variables in the operands' storage order. A schedule
    gives the right answer or raises `ScheduleError`. It prints as the Python that builds it.
    """

    _steps: tuple[steps.Step, ...] = ()

    def _then(self, step: steps.Step) -> Schedule:
        return Schedule((*self._steps, step))

    def split(self, v: str, outer: str, inner: str, size: int) -> Schedule:
        """Cuts loop `v` into tiles of `size` iterations."""
        return self._then(steps.Split(v, outer, inner, size))

    def divide(self, v: str, outer: str, inner: str, parts: int) -> Schedule:
        """Cuts loop `v` into `parts` tiles."""
        return self._then(steps.Divide(v, outer, inner, parts))

    def fuse(self, a: str, b: str, fused: str) -> Schedule:
        """Makes one loop of `a` and the loop `b` directly inside it."""
        return self._then(steps.Fuse(a, b, fused))

    def reorder(self, *vs: str) -> Schedule:
        """Puts the named loops in this order, outermost first."""
        return self._then(steps.Reorder(vs))

    def pos(self, v: str, new: str, operand: str) -> Schedule:
        """Runs loop `v` over an operand's stored entries, not over coordinates."""
        return self._then(steps.Pos(v, new, operand))

    def coord(self, v: str, new: str) -> Schedule:
        """Undoes `pos`."""
        return self._then(steps.Coord(v, new))

    def unroll(self, v: str, factor: int | None = None) -> Schedule:
        """Copies the body of loop `v`, `factor` times or for every iteration."""
        return self._then(steps.Unroll(v, factor))

    def vectorize(self, v: str) -> Schedule:
        """Runs loop `v` a vector at a time. It is the innermost, or has only a reduction inside it."""
        return self._then(steps.Vectorize(v))

    def parallel(self, v: str) -> Schedule:
        """Shares loop `v` among threads."""
        return self._then(steps.Parallel(v))

    def prefetch(self, operand: str, v: str, distance: int) -> Schedule:
        """Fetches a dense operand `distance` iterations of `v` ahead."""
        return self._then(steps.Prefetch(operand, v, distance))

    def cache(self, operand: str, at: str) -> Schedule:
        """Holds the part of an input, or of the result, that one iteration of `at` uses in a temporary."""
        return self._then(steps.Cache(operand, at))

    def precompute(self, expr: str, at: str) -> Schedule:
        """Computes a subexpression into a temporary, once for each iteration of `at`."""
        return self._then(steps.Precompute(expr, at))

    def bound(self, v: str, extent: int) -> Schedule:
        """Promises that loop `v` has at most `extent` iterations. Each call checks it."""
        return self._then(steps.Bound(v, extent))

    def tensorize(self, v: str, intrinsic: str) -> Schedule:
        """Runs loop `v` and those inside it as "register_tile", "dot_uint8_int8", "dot_int16" or, on a GPU, "mma"."""
        return self._then(steps.Tensorize(v, intrinsic))

    def bind(self, v: str, gpu_axis: str) -> Schedule:
        """Deals the iterations of loop `v` out to each "block", "warp" or "thread" of a GPU."""
        return self._then(steps.Bind(v, gpu_axis))

    def __repr__(self) -> str:
        return "sa.Schedule()" + "".join(f".{step}" for step in self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def to_json(self) -> str:
        """The schedule as text that `from_json` reads, in this release and in later ones."""
        return json.dumps({"version": _VERSION, "steps": [[step.name, *step.arguments] for step in self._steps]})

    @classmethod
    def from_json(cls, text: str) -> Schedule:
        """Reads what `to_json` wrote."""
        try:
            record = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise ScheduleError(f"a schedule's JSON could not be read: {error}") from None
        if not isinstance(record, dict) or not isinstance(record.get("steps"), list) or "version" not in record:
            raise ScheduleError('a schedule\'s JSON is an object with a "version" and a list of "steps"')
        if record["version"] != _VERSION:
            raise ScheduleError(f"this release reads schedules of version {_VERSION}, not {record['version']!r}")
        schedule = cls()
        for item in record["steps"]:
            if not (isinstance(item, list) and item and isinstance(item[0], str) and item[0] in steps.STEPS):
                raise ScheduleError(
                    f"{item!r} is not a step. A step is a list that starts with {', '.join(steps.STEPS)}"
                )
            method = getattr(schedule, item[0])
            try:
                inspect.signature(method).bind(*item[1:])
            except TypeError as error:
                raise ScheduleError(f"{item!r} has the wrong arguments: {error}") from None
            schedule = method(*item[1:])
        return schedule


def with_operand_names(schedule: Schedule, names: Mapping[str, str]) -> Schedule:
    """The same steps, for operands that are called otherwise."""

    def renamed(step: Any) -> steps.Step:
        return replace(step, operand=names.get(step.operand, step.operand)) if hasattr(step, "operand") else step  # type: ignore[no-any-return]

    return Schedule(tuple(map(renamed, schedule._steps)))


def apply_schedule(schedule: Schedule, stage: Stage) -> Plan:
    return apply_steps(schedule, stage, _plan_for_processor)


def _plan_for_processor(stage: Stage) -> Plan:
    if bound := next((loop for loop in stage.loops if loop.binding), None):
        raise ScheduleError(
            f"only a GPU has a {bound.binding!r} for {bound.name!r}, and the operands are on the CPU. "
            'Move them with to("cuda"), or use parallel and vectorize.'
        )
    return make_plan(stage)


def apply_steps(schedule: Schedule, stage: Stage, plan: Callable[[Stage], T]) -> T:
    """Only the outcome must be legal, so steps may pass through illegal states.

    A refusal names the step after which the stage was never legal again.
    """
    stages = [stage]
    for step in schedule._steps:
        try:
            stages.append(step.apply(stages[-1]))
        except ScheduleError as error:
            raise ScheduleError(f"{step}: {error}") from None
    try:
        return plan(stages[-1])
    except ScheduleError as error:
        for step, before in zip(reversed(schedule._steps), reversed(stages[:-1])):
            if _is_legal(before, plan):
                raise ScheduleError(f"{step}: {error}") from None
        raise


def _is_legal(stage: Stage, plan: Callable[[Stage], object]) -> bool:
    try:
        plan(stage)
    except ScheduleError:
        return False
    return True
