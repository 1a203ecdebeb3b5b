"""A tuning record: what was measured for one task on one processor. It holds data only."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparsa import heuristics
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.format import AnyFormat, parse_format
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.errors import SparsaError

VERSION = 1

Layout = tuple[tuple[int, AnyFormat], ...]  # the operands that change format, by number; the result is zero


class Choice(NamedTuple):
    """Its schedule calls the operands by their numbers' letters. None stands for the default one."""

    layout: Layout = ()
    schedule: Schedule | None = None


class Option(NamedTuple):
    """A choice, with the time of its kernel, and of each conversion in its layout for an operand that may change."""

    choice: Choice
    seconds: float
    conversions: tuple[float, ...] = ()


class Situation(NamedTuple):
    """The extent of each index, a sketch of each pattern, and the numbers of the operands that are constant."""

    sizes: tuple[int, ...]
    sketches: tuple[tuple[float, ...], ...]
    constants: tuple[int, ...]
    threads: int


class UnusableRecordError(ValueError):
    """Its argument is the kind of record: damaged, or from a later release."""


def processor_name(target: Target) -> str:
    """A virtual machine may hide some of a processor's features, so its name is not enough."""
    return " ".join([target.cpu, f"{8 * target.vector_bytes}-bit", *target.dot_features])


@dataclass(frozen=True, eq=False)
class Record:
    """The first option is the default."""

    task: str
    processor: str
    situation: Situation
    options: tuple[Option, ...]

    def distance(self, situation: Situation, fixed: Sequence[bool]) -> float | None:
        """None if it is too far. The `fixed` sizes are those that the kernel is compiled for, which must be equal."""
        own = self.situation
        if len(own.sizes) != len(situation.sizes) or len(own.sketches) != len(situation.sketches):
            return None
        if any(is_fixed and a != b for a, b, is_fixed in zip(own.sizes, situation.sizes, fixed)):
            return None
        gaps = [
            math.log2(max(a, 1) / max(b, 1)) / heuristics.RECORD_SIZE_REACH for a, b in zip(own.sizes, situation.sizes)
        ]
        for mine, theirs in zip(own.sketches, situation.sketches):
            gaps += ((a - b) / reach for a, b, reach in zip(mine, theirs, heuristics.RECORD_SKETCH_REACH))
        if any(abs(gap) > 1 for gap in gaps):
            return None
        return (
            sum(gap * gap for gap in gaps) + (own.threads != situation.threads) + (own.constants != situation.constants)
        )

    def to_line(self) -> str:
        options = [
            {
                "formats": {str(number): str(format) for number, format in choice.layout},
                "schedule": None if choice.schedule is None else json.loads(choice.schedule.to_json()),
                "seconds": seconds,
                "conversion_seconds": conversions,
            }
            for choice, seconds, conversions in self.options
        ]
        sizes, sketches, constants, threads = self.situation
        place = {
            "cpu": self.processor,
            "threads": threads,
            "sizes": sizes,
            "patterns": sketches,
            "constants": constants,
        }
        return json.dumps({"version": VERSION, "task": self.task, **place, "options": options}, allow_nan=False)

    @staticmethod
    def from_line(line: bytes) -> Record:
        try:
            fields = json.loads(line)
            if (version := _typed(fields["version"], int)) == VERSION:
                sizes, constants = (tuple(map(_count, fields[name])) for name in ("sizes", "constants"))
                sketches = tuple(tuple(map(_amount, sketch)) for sketch in fields["patterns"])
                situation = Situation(sizes, sketches, constants, _count(fields["threads"]))
                options = tuple(map(_option, fields["options"]))
                if options[0].choice == Choice():
                    return Record(_typed(fields["task"], str), _typed(fields["cpu"], str), situation, options)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError, SparsaError):
            raise UnusableRecordError("damaged") from None
        raise UnusableRecordError("from a later release" if version > VERSION else "damaged")


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(value)
    return value


def _amount(value: Any) -> float:
    if not 0 <= value < 2**63:
        raise ValueError(value)
    return float(value)


def _count(value: Any) -> int:
    _amount(value)
    return int(_typed(value, int))


def _option(fields: Any) -> Option:
    layout = tuple((_count(int(number)), parse_format(text)) for number, text in fields["formats"].items())
    schedule = None if fields["schedule"] is None else Schedule.from_json(json.dumps(fields["schedule"]))
    conversions = tuple(_amount(seconds) for _, seconds in zip(layout, fields["conversion_seconds"], strict=True))
    return Option(Choice(layout, schedule), _amount(fields["seconds"]), conversions)
