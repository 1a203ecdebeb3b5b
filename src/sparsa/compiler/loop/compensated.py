"""Additions that lose nothing: in a wider type, or with their rounding error as a second result."""

from sparsa.compiler.loop.arithmetic import is_finite
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Expression, imaginary, make_complex, real, select
from sparsa.compiler.loop.types import Type


def double_precision(type: Type) -> Type:
    """Integers and bools stay as they are."""
    return Type("complex", 128) if type.kind == "complex" else Type("float", 64) if "float" in type.kind else type


def two_sum(builder: Builder, large: Expression, small: Expression) -> tuple[Expression, Expression]:
    """The rounded sum and what rounding dropped, as in Kahan's summation. A sum that is not finite drops nothing."""
    large, small = builder.let(large, "large"), builder.let(small, "small")
    total = builder.let(large + small, "total")
    error = builder.let(small - (total - large), "error")
    if total.type.kind != "complex":
        return total, builder.let(select(is_finite(error), error, 0), "error")
    parts = (select(is_finite(part), part, 0) for part in (real(error), imaginary(error)))
    return total, builder.let(make_complex(*parts), "error")
