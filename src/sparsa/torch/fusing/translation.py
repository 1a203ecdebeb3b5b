"""The table of PyTorch's operators that a region can hold."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Role(enum.Enum):
    LOOKUP = enum.auto()  # a region is worth taking over if it has one
    PRODUCT = enum.auto()  # or one of these, with work to fuse around it
    ARITHMETIC = enum.auto()
    CREATION = enum.auto()  # from here on they cost little, so each region that needs one has its own
    VIEW = enum.auto()
    QUERY = enum.auto()  # gives no tensor


COMPUTING = Role.LOOKUP, Role.PRODUCT, Role.ARITHMETIC


class Rule(NamedTuple):
    """`translate` has the operator's signature. `objection` takes its arguments' examples by name."""

    role: Role
    translate: Callable[..., Any]
    objection: Callable[..., str | None] | None


RULES: dict[str, Rule] = {}


def rule(role: Role, *names: str, unless: Callable[..., str | None] | None = None) -> Callable[[Function], Function]:
    def register(translate: Function) -> Function:
        RULES.update(dict.fromkeys(names or [translate.__name__.lstrip("_")], Rule(role, translate, unless)))
        return translate

    return register
