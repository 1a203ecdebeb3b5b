"""Index expressions as text."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from sparsa.compiler.formats.format import AnyFormat, with_levels
from sparsa.compiler.notation.expressions import (
    Access,
    Apply,
    Cast,
    Expression,
    Extent,
    Index,
    Number,
    On,
    Operand,
    Previous,
    Reduce,
)

_INFIX = {"add": ("+", 1), "subtract": ("-", 1), "multiply": ("*", 2), "divide": ("/", 2)}


def _own_name(named: Any) -> str:
    return str(getattr(named, "name", "size"))


def show(expression: Expression, name: Callable[[Any], str] = _own_name, casts: bool = True, binding: int = 0) -> str:
    """`name` names operands, indices and sizes. `binding` is how tightly the context binds."""

    def inner(child: Expression, binding: int = 0) -> str:
        return show(child, name, casts, binding)

    match expression:
        case Index():
            return name(expression)
        case Extent(size):
            return name(size)
        case Number(dtype, value):
            return f"{dtype}({value!r})" if casts else repr(value)
        case Access(operand, subscripts):
            return f"{name(operand)}[{','.join(map(inner, subscripts))}]" if subscripts else name(operand)
        case Apply(_, function, (left, right)) if function.name in _INFIX:
            symbol, strength = _INFIX[function.name]
            text = f"{inner(left, strength)} {symbol} {inner(right, strength + 1)}"
            return f"({text})" if binding > strength else text
        case Apply(_, function, operands):
            return f"{function.name}({', '.join(map(inner, operands))})"
        case Cast(dtype, value):
            return f"{dtype}({inner(value)})" if casts else inner(value, binding)
        case On(mask, value):
            return f"on({inner(mask)}, {inner(value)})"
        case Reduce(monoid, indices, body):
            return f"{monoid.name}({', '.join([*map(name, indices), inner(body)])})"
        case Previous(_, index):
            return f"previous({name(index)})"


def anonymous(expression: Expression, indices: Sequence[Index]) -> Hashable:
    """Equal for expressions that differ only in which variables stand for their indices."""
    numbers: dict[Any, int] = {index: number for number, index in enumerate(indices)}
    text = show(expression, lambda named: f"_{numbers.setdefault(named, len(numbers))}")
    return text, tuple(named.extent.root if isinstance(named, Index) else named for named in numbers)


def public_format(operand: Operand) -> AnyFormat:
    """The format, without the index widths that are the default."""
    return with_levels(operand.format, lambda _, level: replace(level, index=None) if level.index == 32 else level)


def format_name(operand: Operand) -> str:
    return public_format(operand).name or str(public_format(operand))


def format_operand(operand: Operand) -> str:
    if operand.by_value:
        return f"{operand.name}: {operand.dtype}, by value"
    shape = " x ".join("?" if size.constant is None else str(size.constant) for size in operand.shape) or "0-d"
    notes = [] if operand.strides == "packed" else ["strided"]
    return ", ".join(
        [f"{operand.name}: {operand.dtype if operand.has_values else 'ones'}", shape, format_name(operand), *notes]
    )
