"""Finds the expression that takes a loaded value, as `x * w` takes that of `w`, from the spans of the bytecode.

NumPy's reads of an array cannot be observed. But if an operator got the array at each expression that takes it, NumPy
got it at none.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Container, Sequence
from types import CodeType
from typing import Any, NamedTuple

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_SKIPPED = ("EXTENDED_ARG", "PUSH_NULL", "NOP")
_CALL_PREPARATIONS = ("KW_NAMES", "PRECALL")
_VIEWS = frozenset({"reshape", "transpose", "ravel", "squeeze", "swapaxes", "view", "asarray", "expand_dims"})
_ARITHMETIC = ("BINARY_OP", "UNARY_NEGATIVE", "UNARY_INVERT")

Site = tuple[CodeType, tuple[Any, ...]]  # an expression, by its code and its span in the source


class Consumer(NamedTuple):
    site: Site | None
    inspects: bool  # whether it calls a method that gives no view, or Python compares or branches on what it gives
    callee: str | None = None  # the first name, as `np` in `np.sum`, of a call on it, its slice or its arithmetic
    subscripts: int = 0  # if it is indexed with no slice


@functools.lru_cache(maxsize=64)
def instructions_of(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(instruction for instruction in dis.get_instructions(code) if instruction.opname not in _SKIPPED)


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (number or 0 for number in instruction.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


def _holds(outer: dis.Instruction, inner: dis.Instruction) -> bool:
    (start, end), (inner_start, inner_end) = _span(outer), _span(inner)
    return start <= inner_start and inner_end <= end


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


@functools.lru_cache(maxsize=4096)
def consumer_of(code: CodeType, place: int) -> Consumer:
    """For the load at a `place` in `instructions_of(code)`: the next instruction whose span holds the load's."""
    instructions = instructions_of(code)
    load, *later = instructions[place:]
    if load.positions is None or load.positions.col_offset is None:  # as under `python -X no_debug_ranges`
        return Consumer(None, True)
    holding = (i for i in later if _holds(i, load) and i.opname not in _CALL_PREPARATIONS)
    if load.opname == "LOAD_CONST":  # a key, whose item the next expression loads
        next(holding, None)
    if not (enclosing := list(itertools.dropwhile(lambda i: i.argval == "T", holding))):
        return Consumer(None, False)
    first = enclosing[0]
    is_method = first.opname in ATTRIBUTE_LOADS and first.argval not in _VIEWS
    is_tested = any(i.opname == "COMPARE_OP" or "_IF_" in i.opname for i in enclosing[:2])
    is_passed_on = _is_subscript if _is_subscript(first) else lambda i: i.opname in _ARITHMETIC
    taker = next(itertools.filterfalse(is_passed_on, enclosing), first)
    callee = _callee([i for i in instructions[:place] if _holds(taker, i)]) if "CALL" in taker.opname else None
    key = later[: later.index(first)] if _is_subscript(first) else []
    subscripts = _subscripts(key) if key and not _holds(key[-1], load) else 0  # or else the array is the key
    return Consumer((code, tuple(first.positions or ())), is_method or is_tested, callee, subscripts)


def _callee(call: Sequence[dis.Instruction]) -> str | None:
    """From a call's first instructions. None if it gives a view."""
    names = [i.argval for i in (*call[:1], *itertools.takewhile(lambda i: i.opname in ATTRIBUTE_LOADS, call[1:]))]
    return names[0] if names and isinstance(names[0], str) and names[-1] not in _VIEWS else None


def _subscripts(key: Sequence[dis.Instruction]) -> int:
    """From the instructions that make a key. Zero if it has a slice."""
    last = key[-1]
    if any(i.opname == "BUILD_SLICE" or isinstance(i.argval, slice) or i.argval is Ellipsis for i in key):
        return 0
    return last.argval if last.opname == "BUILD_TUPLE" else len(last.argval) if isinstance(last.argval, tuple) else 1


def running_site(codes: Container[CodeType]) -> Site | None:
    """The innermost expression of those `codes` that is being evaluated."""
    frame = inspect.currentframe()
    while frame and frame.f_code not in codes:
        frame = frame.f_back
    if frame is None:
        return None
    return frame.f_code, next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
