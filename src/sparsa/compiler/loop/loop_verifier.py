"""Checks that a Loop module is well scoped and well typed."""

from sparsa.compiler.loop.loop_expressions import Constant, Expression, Operation, Symbol, children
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


def _verify_block(block: Block, visible: set[Symbol], variables: set[Symbol], counter: Symbol | None = None) -> None:
    """It leaves `visible` as it found it."""
    defined = [] if counter is None or counter in visible else [counter]
    visible.update(defined)
    for statement in block:
        _verify_expressions(expressions_of(statement), visible)
        if fault := _fault(statement, variables):
            raise CompilerError(f"malformed Loop: {fault}")
        if isinstance(statement, Let | Local):
            if statement.symbol not in visible:
                visible.add(statement.symbol)
                defined.append(statement.symbol)
            if isinstance(statement, Let) and statement.variable:
                variables.add(statement.symbol)
            continue
        for inner in blocks_of(statement):
            assignable = set() if isinstance(statement, Parallel) else variables
            _verify_block(inner, visible, assignable, defined_by(statement))
    visible.difference_update(defined)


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


def _verify_expressions(expressions: tuple[Expression, ...], visible: set[Symbol]) -> None:
    pending = list(expressions)
    while pending:
        expression = pending.pop()
        if isinstance(expression, Symbol):
            if expression not in visible:
                raise CompilerError(f"malformed Loop: {expression.name} is used outside its scope")
            continue
        if isinstance(expression, Constant):
            continue
        if isinstance(expression, Operation) and expression.name in _SAME_TYPES:
            left, right = expression.operands
            if left.type != right.type:
                raise CompilerError(f"malformed Loop: {expression.name} of {left.type} and {right.type}")
        pending += children(expression)
