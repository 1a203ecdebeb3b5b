"""Finds the subexpression that a piece of index notation names."""

from sparsa.compiler.notation import notation_parser as parser
from sparsa.compiler.notation.expressions import Access, Apply, Cast, Expression, Index, Number, On, evaluated
from sparsa.errors import ScheduleError, SparsaValueError


def find_subexpression(within: Expression, text: str) -> Expression | None:
    try:
        syntax = parser.parse_expression(text)
    except SparsaValueError as error:
        raise ScheduleError(str(error)) from None
    return next((node for node in evaluated(within) if _matches(node, syntax)), None)


def _matches(expression: Expression, syntax: parser.Syntax) -> bool:
    match expression, syntax:
        case (Cast(_, inner) | On(_, inner), _):
            return _matches(inner, syntax)
        case (Number(_, value), parser.Constant(written)):
            return value == written
        case (Index(name), parser.Name(written_name)):
            return name == written_name
        case (Access(operand, ()), parser.Name(written_name)):
            return operand.name == written_name
        case (Access(operand, subscripts), parser.Element(written_name, written_subscripts)):
            same_rank = len(subscripts) == len(written_subscripts)
            return operand.name == written_name and same_rank and all(map(_matches, subscripts, written_subscripts))
        case (Apply(_, function, operands), parser.Call(written_name, written_operands)):
            return function.name == written_name and all(map(_matches, operands, written_operands))
    return False
