"""Finds the vectors that start at a multiple of their size. Only those move in one instruction on a GPU."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from sparsa.backends.llvm.nvptx import VECTOR_BYTES
from sparsa.compiler.loop.device import aligned
from sparsa.compiler.loop.loop_expressions import ZERO, Constant, Expression, Load, Operation, Sum, known, offset
from sparsa.compiler.loop.statements import Assign, Block, For, Let, Local, Statement, Store, rewrite, walk
from sparsa.compiler.loop.types import INDEX


def with_aligned_vectors(
    body: Block, pointers: Collection[Expression], outer: Mapping[Expression, Expression]
) -> Block:
    """`pointers` are multiples of `VECTOR_BYTES`, as is shared memory. `outer` defines some of the parameters."""
    meanings: dict[Expression, tuple[Expression, ...]] = {symbol: (value,) for symbol, value in outer.items()}
    starts = set(pointers)
    for statement in walk(body):
        if isinstance(statement, Let) and not statement.variable:
            meanings[statement.symbol] = (statement.value,)
        elif isinstance(statement, For):
            meanings[statement.counter] = statement.start, statement.step
        elif isinstance(statement, Local) and statement.shared:
            starts.add(statement.symbol)

    def divisor(value: Expression) -> int:
        """Of an index, or of an address in bytes."""
        match value:
            case Constant() if value.type == INDEX:
                return known(value) or 0
            case Sum(_, terms, constant):
                return math.gcd(constant, *(weight * divisor(term) for term, weight in terms))
            case Operation(_, "multiply", (left, right)) if value.type == INDEX:
                return divisor(left) * divisor(right)
            case Operation(_, "minimum" | "maximum", operands) if value.type == INDEX:
                return math.gcd(*map(divisor, operands))
            case Operation(type, "select", (_, first, second)) if type.kind == "pointer":
                return math.gcd(divisor(first), divisor(second))
            case Operation(type, "offset", (pointer, index)):
                return math.gcd(divisor(pointer), divisor(index) * type.element.size)
        return VECTOR_BYTES if value in starts else math.gcd(*map(divisor, meanings[value])) if value in meanings else 1

    def promise(access: Load | Store, lanes: int) -> Expression | None:
        is_whole = isinstance(access.mask, Constant) and access.mask.value and access.index.type.lanes == 1
        if lanes == 1 or lanes & lanes - 1 or not is_whole:
            return None
        place, size = offset(access.pointer, access.index), min(lanes * access.pointer.type.element.size, VECTOR_BYTES)
        return aligned(place, size) if divisor(place) % size == 0 else None

    def marked(value: Expression) -> Expression:
        if isinstance(value, Load) and (place := promise(value, value.type.lanes)) is not None:
            return replace(value, pointer=place, index=ZERO)
        return replace(value, operands=tuple(map(marked, value.operands))) if isinstance(value, Operation) else value

    def rule(statement: Statement) -> Block:
        if isinstance(statement, Store) and (place := promise(statement, statement.value.type.lanes)) is not None:
            statement = replace(statement, pointer=place, index=ZERO)
        return (
            replace(statement, value=marked(statement.value))
            if isinstance(statement, Let | Assign | Store)
            else statement,
        )

    return rewrite(body, rule)
