"""Loop statements, functions and modules. Like expressions, statements are never changed once they are made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sparsa.compiler.loop.loop_expressions import Constant, Expression, Symbol, children
from sparsa.compiler.loop.types import Type


@dataclass(unsafe_hash=True, slots=True)
class Let:
    """Binds a symbol for the rest of the block. Only a `variable` can be assigned again."""

    symbol: Symbol
    value: Expression
    variable: bool = False


@dataclass(unsafe_hash=True, slots=True)
class Assign:
    variable: Symbol
    value: Expression


@dataclass(unsafe_hash=True, slots=True)
class Local:
    """A small, uninitialised array on the stack. If every index is constant, it lives in registers.

    On a GPU, a `shared` one is common to the threads of a block.
    """

    symbol: Symbol
    count: int
    shared: bool = False


@dataclass(unsafe_hash=True, slots=True)
class Store:
    """The counterpart of `Load`. Scattered lanes are written in order.

    `spills` allows a vector's unused lanes to be written too: what follows is ours, and is not yet filled.
    `streams` promises that a whole vector is aligned, and writes it past the caches.
    """

    pointer: Expression
    index: Expression
    value: Expression
    mask: Expression
    padded: bool = False
    spills: bool = False
    streams: bool = False


@dataclass(unsafe_hash=True, slots=True)
class Evaluate:
    """Runs a call or an operation for its effect."""

    value: Expression


@dataclass(unsafe_hash=True, slots=True)
class If:
    condition: Expression
    body: Block
    otherwise: Block = ()


@dataclass(unsafe_hash=True, slots=True)
class For:
    counter: Symbol
    start: Expression
    stop: Expression
    step: Expression
    body: Block


@dataclass(unsafe_hash=True, slots=True)
class While:
    condition: Expression
    body: Block


@dataclass(unsafe_hash=True, slots=True)
class Lanes:
    """Independent iterations `start` to `stop`, which are some of 0 to `width`. The vectorizer removes it."""

    counter: Symbol
    width: int
    start: Expression
    stop: Expression
    body: Block


@dataclass(unsafe_hash=True, slots=True)
class Parallel:
    """Independent tasks 0 to `count`, on any threads. The outliner removes it."""

    counter: Symbol
    count: Expression
    body: Block


@dataclass(unsafe_hash=True, slots=True)
class Break:
    pass


@dataclass(unsafe_hash=True, slots=True)
class Return:
    value: Expression | None


Statement = Let | Assign | Local | Store | Evaluate | If | For | While | Lanes | Parallel | Break | Return
Block = tuple[Statement, ...]
_WITH_A_BODY = For, While, Lanes, Parallel


@dataclass(frozen=True)
class Function:
    """`distinct` promises that memory written through one pointer parameter is reached through no other.

    `glue` marks code that does little work on each call, so that it is not worth the time to optimize.
    A GPU's kernel has the number of `threads` in each of its blocks.
    """

    name: str
    parameters: tuple[Symbol, ...]
    result: Type
    body: Block
    exported: bool = False
    distinct: bool = False
    glue: bool = False
    threads: int = 0


@dataclass(frozen=True)
class Module:
    """Functions, and exported data that start as so many zero bytes."""

    functions: tuple[Function, ...]
    data: tuple[tuple[str, int], ...] = ()


def expressions_of(statement: Statement) -> tuple[Expression, ...]:
    match statement:
        case Let() | Evaluate():
            return (statement.value,)
        case Assign():
            return statement.variable, statement.value
        case Store():
            return statement.pointer, statement.index, statement.value, statement.mask
        case If() | While():
            return (statement.condition,)
        case For():
            return statement.start, statement.stop, statement.step
        case Lanes():
            return statement.start, statement.stop
        case Parallel():
            return (statement.count,)
        case Return() if statement.value is not None:
            return (statement.value,)
    return ()


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.body, statement.otherwise
    return (statement.body,) if isinstance(statement, _WITH_A_BODY) else ()


def defined_by(statement: Statement) -> Symbol | None:
    if isinstance(statement, (Let, Local)):
        return statement.symbol
    return statement.counter if isinstance(statement, (For, Lanes, Parallel)) else None


def walk(block: Block) -> Iterator[Statement]:
    pending = list(reversed(block))
    while pending:
        statement = pending.pop()
        yield statement
        for inner in reversed(blocks_of(statement)):
            pending.extend(reversed(inner))


def rewrite(block: Block, rule: Callable[[Statement], Block]) -> Block:
    """Replaces each statement by what the rule makes of it, innermost first."""
    rewritten: list[Statement] = []
    for statement in block:
        if isinstance(statement, If):
            statement = If(statement.condition, rewrite(statement.body, rule), rewrite(statement.otherwise, rule))
        elif isinstance(statement, _WITH_A_BODY):
            statement = replace(statement, body=rewrite(statement.body, rule))
        rewritten += rule(statement)
    return tuple(rewritten)


def free_symbols(block: Block) -> list[Symbol]:
    """The symbols that a block uses and does not define, in a repeatable order."""
    used: dict[Symbol, None] = {}
    defined = set()
    for statement in walk(block):
        defined.add(defined_by(statement))
        pending = list(expressions_of(statement))
        while pending:
            expression = pending.pop()
            if isinstance(expression, Symbol):
                used[expression] = None
            elif not isinstance(expression, Constant):
                pending += children(expression)
    return [symbol for symbol in used if symbol not in defined]
