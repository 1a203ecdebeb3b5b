"""Removes what differentiation and inlining leave behind: repeated masks, surrogates and factors of one."""

from sparsa.compiler.notation.expressions import Apply, Expression, Number, On, Reduce, map_children
from sparsa.compiler.notation.internal_functions import SURROGATE
from sparsa.compiler.notation.presence import ALWAYS, Presence, presence, rooted


def simplified(expression: Expression, within: Presence = ALWAYS) -> Expression:
    """`within` is the formula of the nearest mask around the expression."""
    match expression:
        case On(mask, value):
            formula = rooted(presence(mask))
            value = simplified(value, formula)
            is_repeat = formula == within != ALWAYS and rooted(presence(value)) in (ALWAYS, formula)
            return value if is_repeat else On(mask, value)
        case Apply(_, function, (value, _)) if function is SURROGATE:
            return simplified(value, within)
        case Reduce():  # the masks in its body say which terms there are
            return map_children(expression, simplified)
    expression = map_children(expression, lambda child: simplified(child, within))
    if isinstance(expression, Apply) and expression.function.name == "multiply" and expression.dtype.kind != "c":
        for factor, other in expression.operands, expression.operands[::-1]:
            if factor == Number(expression.dtype, 1):
                return other
    return expression
