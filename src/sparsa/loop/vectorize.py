"""Turns each `Lanes` block into statements on vectors.

A value is uniform (the same in every lane), consecutive (a uniform base plus the lane) or varying.
Consecutive indices give plain vector loads and stores, and varying ones gathers and scatters.
"""

from dataclasses import replace

from sparsa.loop.expressions import (
    ONE,
    ZERO,
    Call,
    Constant,
    Expression,
    Load,
    Operation,
    Sum,
    Symbol,
    cast,
    known,
    linear,
    select,
    splat,
)
from sparsa.loop.statements import Block, For, If, Lanes, Let, Module, Statement, Store, rewrite
from sparsa.loop.types import BOOL, INDEX, INT32


class _NotVectorizableError(Exception):
    """The block holds a loop, a call or a variable, so its lanes run one after another."""


def vectorize(module: Module) -> Module:
    functions = tuple(replace(function, body=rewrite(function.body, _rule)) for function in module.functions)
    return replace(module, functions=functions)


def _rule(statement: Statement) -> Block:
    if not isinstance(statement, Lanes):
        return (statement,)
    if statement.width == 1:
        return Let(statement.counter, ZERO), *statement.body
    try:
        return _Vectorizer(statement).run()
    except _NotVectorizableError:
        return (For(statement.counter, statement.start, statement.stop, ONE, statement.body),)


class _Vectorizer:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.width = lanes.width
        self.bases: dict[Expression, Expression] = {lanes.counter: ZERO}
        self.vectors: dict[Expression, Expression] = {}
        self.tail: Expression | None = None  # the mask, if it only turns off the last lanes
        self.everywhere: Expression = Constant(BOOL.vector(self.width), True)

    def run(self) -> Block:
        start, stop, mask = self.lanes.start, self.lanes.stop, self.everywhere
        lane = Operation(INT32.vector(self.width), "ramp", ())
        if known(start) != 0:
            mask &= splat(cast(start, INT32), self.width) <= lane
        if known(stop) != self.width:
            mask &= lane < splat(cast(stop, INT32), self.width)
        if isinstance(mask, Constant):
            return self.block(self.lanes.body, mask)
        symbol = Symbol(mask.type, "mask")
        self.tail = symbol if known(start) == 0 else None
        return Let(symbol, mask), *self.block(self.lanes.body, symbol)

    def masked(self, block: Block, mask: Expression) -> Block:
        symbol = Symbol(mask.type, "mask")
        return Let(symbol, mask), *self.block(block, symbol)

    def block(self, block: Block, mask: Expression) -> Block:
        return tuple(result for statement in block for result in self.statement(statement, mask))

    def statement(self, statement: Statement, mask: Expression) -> Block:
        match statement:
            case Let(symbol, value, False):
                if (base := self.base(value, mask)) is not None:
                    self.bases[symbol] = renamed = Symbol(INDEX, symbol.name)
                    return (Let(renamed, base),)
                value = self.value(value, mask)
                if value.type.lanes == 1:
                    return (Let(symbol, value),)
                self.vectors[symbol] = renamed = Symbol(value.type, symbol.name)
                return (Let(renamed, value),)
            case Store():
                return (self.store(statement, mask),)
            case If(condition, body, otherwise):
                condition = self.value(condition, mask)
                if condition.type.lanes == 1:
                    return (If(condition, self.block(body, mask), self.block(otherwise, mask)),)
                taken = Symbol(condition.type, "taken")
                sides = [(side, mask & on) for side, on in ((body, taken), (otherwise, ~taken)) if side]
                # A uniform load is only valid if some lane would have made it.
                guarded = (If(Operation(BOOL, "any", (on,)), self.masked(side, on)) for side, on in sides)
                return Let(taken, condition), *guarded
        raise _NotVectorizableError

    def store(self, store: Store, mask: Expression) -> Store:
        value = splat(self.value(store.value, mask), self.width)
        pointer = self.uniform(store.pointer, mask)
        if (base := self.base(store.index, mask)) is None:
            index = self.value(store.index, mask)
            if index.type.lanes == 1:
                raise _NotVectorizableError
            return Store(pointer, index, value, mask)
        if store.spills and mask is self.tail:
            mask = self.everywhere
        elif store.padded:
            value, mask = select(mask, value, Load(value.type, pointer, base, self.everywhere)), self.everywhere
        return Store(pointer, base, value, mask, streams=store.streams and isinstance(mask, Constant))

    def uniform(self, expression: Expression, mask: Expression) -> Expression:
        result = self.value(expression, mask)
        if result.type.lanes > 1:
            raise _NotVectorizableError
        return result

    def base(self, expression: Expression, mask: Expression) -> Expression | None:
        """Lane zero's value, if the expression is consecutive."""
        if isinstance(expression, Symbol):
            return self.bases.get(expression)
        if not isinstance(expression, Sum):
            return None
        stride, parts = 0, []
        for term, weight in expression.terms:
            if isinstance(term, Symbol) and term in self.bases:
                stride += weight
                parts.append((self.bases[term], weight))
            else:
                parts.append((self.value(term, mask), weight))
        if stride != 1 or any(part.type.lanes > 1 for part, _ in parts):
            return None
        return linear(parts, expression.offset)

    def value(self, expression: Expression, mask: Expression) -> Expression:
        """A scalar if the expression is uniform, else a vector."""
        if isinstance(expression, Symbol):
            if expression in self.bases:
                return splat(self.bases[expression], self.width) + Operation(INDEX.vector(self.width), "ramp", ())
            return self.vectors.get(expression, expression)
        if isinstance(expression, Sum):
            return self.sum(expression, mask)
        if isinstance(expression, Load):
            return self.load(expression, mask)
        if isinstance(expression, Operation):
            operands = [self.value(operand, mask) for operand in expression.operands]
            if all(operand.type.lanes == 1 for operand in operands):
                return Operation(expression.type, expression.name, tuple(operands))
            widened = tuple(splat(operand, self.width) for operand in operands)
            return Operation(expression.type.vector(self.width), expression.name, widened)
        if isinstance(expression, Call) or expression.type.lanes > 1:
            raise _NotVectorizableError
        return expression

    def sum(self, expression: Sum, mask: Expression) -> Expression:
        parts = [(self.value(term, mask), weight) for term, weight in expression.terms]
        total = linear([part for part in parts if part[0].type.lanes == 1], expression.offset)
        for part, weight in parts:
            if part.type.lanes > 1:
                total = splat(total, self.width) + (part if weight == 1 else part * weight)
        return total

    def load(self, load: Load, mask: Expression) -> Expression:
        pointer, present = self.uniform(load.pointer, mask), self.value(load.mask, mask)
        base = self.base(load.index, mask)
        index = self.value(load.index, mask) if base is None else base
        if base is None and index.type.lanes == 1:
            if present.type.lanes == 1:
                return Load(load.type, pointer, index, present)
            index = splat(index, self.width)
        if load.padded and base is not None:
            mask = self.everywhere
        return Load(load.type.vector(self.width), pointer, index, mask & splat(present, self.width))
