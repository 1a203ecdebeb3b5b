"""Loop as text, for people."""

from collections import Counter
from collections.abc import Iterator

from sparsa.compiler.loop import loop_expressions as expressions
from sparsa.compiler.loop import statements
from sparsa.compiler.loop.loop_expressions import Constant, Expression, Symbol, known

_INFIX = {
    "add": "+",
    "subtract": "-",
    "unfused_add": "+",
    "unfused_subtract": "-",
    "multiply": "*",
    "divide": "/",
    "remainder": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}


def format_function(function: statements.Function) -> str:
    printer = _Printer()
    parameters = ", ".join(f"{printer.name(symbol)}: {symbol.type}" for symbol in function.parameters)
    return "\n".join([f"def {function.name}({parameters}):", *printer.block(function.body)])


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Symbol, str] = {}
        self.uses: Counter[str] = Counter()

    def name(self, symbol: Symbol) -> str:
        if symbol not in self.names:
            earlier = self.uses[symbol.name]
            self.names[symbol] = f"{symbol.name}.{earlier}" if earlier else symbol.name
            self.uses[symbol.name] += 1
        return self.names[symbol]

    def block(self, block: statements.Block) -> Iterator[str]:
        for statement in block:
            yield from (f"    {line}" for line in self.statement(statement))

    def statement(self, statement: statements.Statement) -> Iterator[str]:
        show = self.expression
        match statement:
            case statements.Let(symbol, value, variable):
                yield f"{'var ' if variable else ''}{show(symbol)} = {show(value)}"
            case statements.Assign(symbol, value):
                yield f"{show(symbol)} = {show(value)}"
            case statements.Local(symbol, count, shared):
                yield f"{show(symbol)} = {'shared' if shared else 'local'} {symbol.type.element}[{count}]"
            case statements.Store(pointer, index, value, mask):
                yield f"{self.place(pointer, index, value.type.lanes, mask)} = {show(value)}"
            case statements.Evaluate(value):
                yield show(value)
            case statements.If(condition):
                yield f"if {show(condition)}:"
            case statements.For(counter, start, stop, step):
                stride = "" if known(step) == 1 else f", {show(step)}"
                yield f"for {show(counter)} in range({show(start)}, {show(stop)}{stride}):"
            case statements.While(condition):
                yield f"while {show(condition)}:"
            case statements.Lanes(counter, width, start, stop):
                yield f"for {show(counter)} in lanes({show(start)}, {show(stop)}, of={width}):"
            case statements.Parallel(counter, count):
                yield f"for {show(counter)} in parallel({show(count)}):"
            case statements.Break():
                yield "break"
            case statements.Return(returned):
                yield "return" if returned is None else f"return {show(returned)}"
        for number, block in enumerate(statements.blocks_of(statement)):
            if number and block:
                yield "else:"
            yield from self.block(block)

    def place(self, pointer: Expression, index: Expression, lanes: int, mask: Expression) -> str:
        width = f" : +{lanes}" if lanes > index.type.lanes else ""
        condition = "" if isinstance(mask, Constant) and mask.value else f" if {self.expression(mask)}"
        return f"{self.expression(pointer, True)}[{self.expression(index)}{width}{condition}]"

    def expression(self, expression: Expression, enclosed: bool = False) -> str:
        show = self.expression
        match expression:
            case Symbol():
                return self.name(expression)
            case Constant(_, value):
                return repr(value)
            case expressions.Global(_, name):
                return name
            case expressions.Load(type, pointer, index, mask):
                return self.place(pointer, index, type.lanes, mask)
            case expressions.Call(_, function, arguments):
                return f"{show(function)}({', '.join(map(show, arguments))})"
            case expressions.Shuffle(_, first, second, chosen):
                return f"shuffle({show(first)}, {show(second)}, {list(chosen)})"
            case expressions.Sum(_, terms, offset):
                parts = [
                    show(term, True) if weight == 1 else f"{weight} * {show(term, True)}" for term, weight in terms
                ]
                text = (
                    " + ".join([*parts, str(offset)] if offset else parts).replace("+ -1 * ", "- ").replace("+ -", "- ")
                )
            case expressions.Operation(_, name, (left, right)) if name in _INFIX:
                text = f"{show(left, True)} {_INFIX[name]} {show(right, True)}"
            case expressions.Operation(type, name, operands):
                return f"{type if name == 'cast' else name}({', '.join(map(show, operands))})"
            case _:
                raise AssertionError(expression)
        return f"({text})" if enclosed else text
