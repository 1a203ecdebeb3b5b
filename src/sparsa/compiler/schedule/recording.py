"""Turns a rewrite of a stage into a method of `Schedule`, which checks its arguments and records them as data."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from sparsa.compiler.schedule.nest import Stage
from sparsa.errors import ScheduleError, SparsaTypeError

P = ParamSpec("P")
S = TypeVar("S")
REWRITES: dict[str, Callable[..., Stage]] = {}
_LARGEST_NUMBER = 2**31


@dataclass(frozen=True)
class Step:
    """A rewrite by its name. Each argument comes with the name of its parameter."""

    name: str
    given: tuple[tuple[str, str | int], ...]

    @property
    def arguments(self) -> list[str | int]:
        return [value for _, value in self.given]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(json.dumps(argument, ensure_ascii=False) for argument in self.arguments)})"

    def apply(self, stage: Stage) -> Stage:
        return REWRITES[self.name](stage, *self.arguments)


def _checked(name: str, parameter: inspect.Parameter, value: Any) -> str | int:
    if parameter.annotation in (str, "str"):
        if not isinstance(value, str) or not value:
            raise ScheduleError(f"{name}: {parameter.name} must be a name, not {value!r}")
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 < value <= _LARGEST_NUMBER:
        raise ScheduleError(f"{name}: {parameter.name} must be an integer from 1 to 2**31, not {value!r}")
    return int(value)


class _Method(Protocol[P]):
    """Called on a schedule, it gives a schedule."""

    def __get__(self, schedule: S, owner: type | None = None) -> Callable[P, S]: ...


def step(rewrite: Callable[Concatenate[Stage, P], Stage]) -> _Method[P]:
    """A parameter that is annotated `str` takes a name, and any other a positive integer."""
    name, whole = rewrite.__name__, inspect.signature(rewrite)
    first, *parameters = whole.parameters.values()
    signature = inspect.Signature(parameters)
    REWRITES[name] = rewrite

    @functools.wraps(rewrite)
    def record(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            bound = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            raise SparsaTypeError(f"{name}: {error}") from None
        given = [
            (parameter.name, _checked(name, parameter, value))
            for parameter in parameters
            if parameter.name in bound
            for value in (bound[parameter.name] if parameter.kind is first.VAR_POSITIONAL else [bound[parameter.name]])
            if value is not None or parameter.default is not None
        ]
        return type(self)((*self._steps, Step(name, tuple(given))))

    receiver = first.replace(name="self", annotation=first.empty)
    record.__signature__ = whole.replace(parameters=[receiver, *parameters], return_annotation="Schedule")  # type: ignore[attr-defined]
    return record
