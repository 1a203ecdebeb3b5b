"""Finds the expression that takes a loaded value, as `x * w` takes that of `w`, from the spans of the bytecode.

NumPy's reads of an array cannot be observed. But if an operator got the array at each expression that takes it, NumPy
got it at none.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Container
from types import CodeType
from typing import Any, NamedTuple

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_SKIPPED = ("EXTENDED_ARG", "PUSH_NULL", "NOP")
_CALL_PREPARATIONS = ("KW_NAMES", "PRECALL")
_VIEWS = frozenset({"reshape", "transpose", "ravel", "squeeze", "swapaxes", "view"})

Site = tuple[CodeType, tuple[Any, ...]]  # an expression, by its code and its span in the source


class Consumer(NamedTuple):
    site: Site | None
    inspects: bool  # whether it calls a method that gives no view, or Python compares or branches on what it gives


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _SKIPPED]


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (number or 0 for number in instruction.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


@functools.lru_cache(maxsize=4096)
def consumer_of(code: CodeType, place: int) -> Consumer:
    """For the load at a `place` in `instructions_of(code)`: the next instruction whose span holds the load's."""
    load, *later = instructions_of(code)[place:]
    start, end = _span(load)
    holding = (i for i in later if _span(i)[0] <= start and end <= _span(i)[1] and i.opname not in _CALL_PREPARATIONS)
    if load.opname == "LOAD_CONST":  # a key, whose item the next expression loads
        next(holding, None)
    enclosing = list(itertools.islice(itertools.dropwhile(lambda i: i.argval == "T", holding), 2))
    if not enclosing:
        return Consumer(None, False)
    is_method = enclosing[0].opname in ATTRIBUTE_LOADS and enclosing[0].argval not in _VIEWS
    is_tested = any(i.opname == "COMPARE_OP" or "_IF_" in i.opname for i in enclosing)
    return Consumer((code, tuple(enclosing[0].positions or ())), is_method or is_tested)


def running_site(codes: Container[CodeType]) -> Site | None:
    """The innermost expression of those `codes` that is being evaluated."""
    frame = inspect.currentframe()
    while frame and frame.f_code not in codes:
        frame = frame.f_back
    if frame is None:
        return None
    return frame.f_code, next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
