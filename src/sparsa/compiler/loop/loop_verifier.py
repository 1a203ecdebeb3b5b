"""Checks that a Loop module is well scoped and well typed."""

from sparsa.compiler.loop.loop_expressions import Expression, Operation, Symbol, children
from sparsa.compiler.loop.statements import (
    Assign,
    Block,
    If,
    Let,
    Local,
    Module,
    Parallel,
    Statement,
    Store,
    While,
    blocks_of,
    defined_by,
    expressions_of,
)
from sparsa.compiler.loop.types import BOOL
from sparsa.errors import CompilerError

_SAME_TYPES = frozenset({"add", "subtract", "multiply", "divide", "minimum", "maximum", "less", "equal", "and", "or"})


def verify(module: Module) -> None:
    for function in module.functions:
        _verify_block(function.body, set(function.parameters), set())


def _verify_block(block: Block, visible: set[Symbol], variables: set[Symbol]) -> None:
    visible = set(visible)
    for statement in block:
        for expression in expressions_of(statement):
            _verify_expression(expression, visible)
        if fault := _fault(statement, variables):
            raise CompilerError(f"malformed Loop: {fault}")
        symbol = defined_by(statement)
        for inner in blocks_of(statement):
            assignable = set() if isinstance(statement, Parallel) else variables
            _verify_block(inner, visible if symbol is None else visible | {symbol}, assignable)
        if isinstance(statement, Let | Local):
            visible.add(statement.symbol)
            if isinstance(statement, Let) and statement.variable:
                variables.add(statement.symbol)


def _fault(statement: Statement, variables: set[Symbol]) -> str | None:
    match statement:
        case Assign(symbol) if symbol not in variables:
            return f"{symbol.name} cannot be assigned here"
        case Let(symbol, value) | Assign(symbol, value) if symbol.type != value.type:
            return f"{symbol.name} is {symbol.type}, but is given {value.type}"
        case Store(pointer, _, value) if pointer.type.element != value.type.scalar:
            return f"{value.type} is stored through {pointer.type}"
        case If(condition) | While(condition) if condition.type != BOOL:
            return f"a condition is {condition.type}"
    return None


def _verify_expression(expression: Expression, visible: set[Symbol]) -> None:
    if isinstance(expression, Symbol) and expression not in visible:
        raise CompilerError(f"malformed Loop: {expression.name} is used outside its scope")
    if isinstance(expression, Operation) and expression.name in _SAME_TYPES:
        left, right = (operand.type for operand in expression.operands)
        if left != right:
            raise CompilerError(f"malformed Loop: {expression.name} of {left} and {right}")
    for child in children(expression):
        _verify_expression(child, visible)
