"""Turns each `Lanes` block into statements on vectors.

A value is uniform (the same in every lane), consecutive (a uniform base plus the lane) or varying.
Consecutive indices give plain vector loads and stores, and varying ones gathers and scatters.
"""

from dataclasses import replace

from sparsa.compiler.loop.loop_expressions import (
    ONE,
    TRUE,
    ZERO,
    Call,
    Constant,
    Expression,
    Load,
    Operation,
    Sum,
    Symbol,
    cast,
    ceiling_divide,
    known,
    linear,
    maximum,
    select,
    splat,
)
from sparsa.compiler.loop.statements import (
    Assign,
    Block,
    Evaluate,
    For,
    If,
    Lanes,
    Let,
    Local,
    Module,
    Statement,
    Store,
    rewrite,
)
from sparsa.compiler.loop.types import BOOL, INDEX, INT32


class _NotVectorizableError(Exception):
    """The block holds a while loop or a call, or assigns an outer variable, so its lanes run one after another."""


def vectorize(module: Module) -> Module:
    functions = tuple(replace(function, body=vectorize_block(function.body)) for function in module.functions)
    return replace(module, functions=functions)


def vectorize_block(block: Block) -> Block:
    return rewrite(block, _rule)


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
        self.private: set[Expression] = set()  # local arrays, which get a copy for each lane, interleaved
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
            case Let(symbol, value, True):
                self.vectors[symbol] = renamed = Symbol(symbol.type.vector(self.width), symbol.name)
                return (Let(renamed, splat(self.value(value, mask), self.width), variable=True),)
            case Assign(symbol, value) if isinstance(vector := self.vectors.get(symbol), Symbol):
                return (Assign(vector, select(mask, splat(self.value(value, mask), self.width), vector)),)
            case Local(symbol, count):
                self.private.add(symbol)
                return (Local(symbol, count * self.width),)
            case Evaluate(Operation(_, "assume")):
                return ()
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
            case For():
                return self.loop(statement, mask)
        raise _NotVectorizableError

    def loop(self, loop: For, mask: Expression) -> Block:
        """Where lanes have different numbers of iterations, those that all of them have need no further mask."""
        start, stop = self.value(loop.start, mask), self.value(loop.stop, mask)
        step = self.uniform(loop.step, mask)
        if start.type.lanes == stop.type.lanes == 1:
            return (For(loop.counter, start, stop, step, self.block(loop.body, mask)),)
        first, lengths = Symbol(start.type, "first"), Symbol(INDEX.vector(self.width), "lengths")
        common, turn = Symbol(INDEX, "common"), Symbol(INDEX, "turn")
        body = Let(loop.counter, linear([(first, 1), (turn, 1)])), *loop.body
        shortest = Operation(INDEX, "least_lane", (select(mask, lengths, 2**62),))
        longest = Operation(INDEX, "greatest_lane", (select(mask, lengths, 0),))
        return (
            Let(first, start),
            Let(lengths, splat(stop, self.width) - splat(first, self.width)),
            Let(common, ceiling_divide(maximum(shortest, 0), step) * step),
            For(turn, ZERO, common, step, self.block(body, mask)),
            For(turn, common, longest, step, self.masked(body, mask & (splat(turn, self.width) < lengths))),
        )

    def index(self, access: Load | Store, mask: Expression) -> tuple[Expression, bool]:
        """An access's index, and whether the lanes are consecutive from it."""
        index = access.index * self.width + self.lanes.counter if access.pointer in self.private else access.index
        line = self.line(index, mask)
        if line is None:
            return self.value(index, mask), False
        if known(line[1]) in (0, 1):
            return line[0], known(line[1]) == 1
        return Operation(INDEX.vector(self.width), "strided", line), False

    def store(self, store: Store, mask: Expression) -> Store:
        pointer, value = self.pointer(store, mask), self.value(store.value, mask)
        index, is_consecutive = self.index(store, mask)
        if not is_consecutive and index.type.lanes == 1:
            if not isinstance(value, Constant):
                raise _NotVectorizableError
            return Store(pointer, index, value, TRUE)
        value = splat(value, self.width)
        if not is_consecutive:
            return Store(pointer, index, value, mask)
        if store.spills and mask is self.tail:
            mask = self.everywhere
        elif store.padded or pointer in self.private:
            value, mask = select(mask, value, Load(value.type, pointer, index, self.everywhere)), self.everywhere
        return Store(pointer, index, value, mask, streams=store.streams and isinstance(mask, Constant))

    def pointer(self, access: Load | Store, mask: Expression) -> Expression:
        return access.pointer if access.pointer in self.private else self.uniform(access.pointer, mask)

    def uniform(self, expression: Expression, mask: Expression) -> Expression:
        result = self.value(expression, mask)
        if result.type.lanes > 1:
            raise _NotVectorizableError
        return result

    def base(self, expression: Expression, mask: Expression) -> Expression | None:
        """Lane zero's value, if the expression is consecutive."""
        line = self.line(expression, mask) if isinstance(expression, Symbol | Sum) else None
        return line[0] if line and known(line[1]) == 1 else None

    def line(self, expression: Expression, mask: Expression) -> tuple[Expression, Expression] | None:
        """Lane zero's value and the step from lane to lane, if that is uniform."""
        if isinstance(expression, Symbol) and expression in self.bases:
            return self.bases[expression], ONE
        if isinstance(expression, Sum):
            lines = [(line, weight) for term, weight in expression.terms if (line := self.line(term, mask))]
            if len(lines) < len(expression.terms):
                return None
            starts, steps = ([(line[side], weight) for line, weight in lines] for side in (0, 1))
            return linear(starts, expression.offset), linear(steps)
        if isinstance(expression, Operation) and expression.name == "multiply" and expression.type == INDEX:
            left, right = (self.line(operand, mask) for operand in expression.operands)
            if left is None or right is None or 0 not in (known(left[1]), known(right[1])):
                return None
            return left[0] * right[0], left[1] * right[0] + left[0] * right[1]
        value = self.value(expression, mask)
        return (value, ZERO) if value.type.lanes == 1 else None

    def value(self, expression: Expression, mask: Expression) -> Expression:
        """A scalar if the expression is uniform, else a vector."""
        if isinstance(expression, Symbol):
            if expression in self.private:
                raise _NotVectorizableError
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

    def without_clamp(self, load: Load, mask: Expression) -> Expression | None:
        """Lanes that a clamp holds back all read one element, and the others are still in line."""
        terms = load.index.terms if isinstance(load.index, Sum) else ((load.index, 1),)
        varying = [(term, weight) for term, weight in terms if self.line(term, mask) is None]
        match varying:
            case [(Operation(_, "minimum" | "maximum" as name, (moving, limit)) as clamp, 1)]:
                if self.value(limit, mask).type.lanes == self.value(load.index - clamp, mask).type.lanes == 1:
                    is_free = moving <= limit if name == "minimum" else moving >= limit
                    free, held = (
                        Load(load.type, load.pointer, load.index - clamp + place, load.mask & taken)
                        for place, taken in ((moving, is_free), (limit, ~is_free))
                    )
                    return select(is_free, free, held)
        return None

    def load(self, load: Load, mask: Expression) -> Expression:
        if load.type.lanes > 1:
            raise _NotVectorizableError
        pointer, present = self.pointer(load, mask), self.value(load.mask, mask)
        if pointer not in self.private and (unclamped := self.without_clamp(load, mask)) is not None:
            return self.value(unclamped, mask)
        index, is_consecutive = self.index(load, mask)
        if not is_consecutive and index.type.lanes == 1:
            if present.type.lanes == 1:
                return Load(load.type, pointer, index, present)
            one = Load(load.type, pointer, index, Operation(BOOL, "any", (mask & present,)))
            return select(present, splat(one, self.width), 0)
        if padded := is_consecutive and (load.padded or pointer in self.private):
            mask = self.everywhere
        return Load(load.type.vector(self.width), pointer, index, mask & splat(present, self.width), padded)
