"""Loop functions and control flow as LLVM IR."""

from sparsa.backends.llvm.loads_and_stores import (
    ZEROS,
    emit_load,
    emit_odd_load,
    emit_store,
    emit_streaming_store,
    emit_strided_load,
    emit_strided_store,
    is_odd,
    stored_type,
)
from sparsa.backends.llvm.operations import OPERATIONS
from sparsa.backends.llvm.target import Target
from sparsa.backends.llvm.writer import Register, Writer, constant, type_name
from sparsa.compiler.loop import loop_expressions as expressions
from sparsa.compiler.loop import statements
from sparsa.compiler.loop.loop_expressions import Constant, Expression, Symbol
from sparsa.compiler.loop.statements import Block, Function, Module
from sparsa.compiler.loop.types import INDEX


def emit_module(module: Module, target: Target) -> str:
    declarations: dict[str, str] = {}
    definitions: dict[str, str] = {}
    first_with: dict[str, str] = {}  # the layers of a long program have the same kernels, which LLVM need see only once
    for function in module.functions:
        text = FunctionEmitter(target, declarations).emit(function)
        twin = (
            function.name
            if function.exported
            else first_with.setdefault(text.replace(f"@{function.name}(", "(", 1), function.name)
        )
        definitions[function.name] = (
            text if twin == function.name else f"@{function.name} = internal alias i8, ptr @{twin}"
        )
    for name, size in module.data:
        definitions[name] = f"@{name} = global [{size} x i8] zeroinitializer, align 128"
    definitions[ZEROS] = f"@{ZEROS} = private constant [16 x i8] zeroinitializer, align 16"
    # llvmlite's loader aborts on an object that calls out but has no writable section.
    definitions[""] = "@sparsa_writable = global i64 0"
    return "\n".join({**declarations, **definitions}.values())


class FunctionEmitter:
    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.writer = Writer(target, declarations)
        self.values: dict[Symbol, Register] = {}
        self.variables: dict[Symbol, str] = {}
        self.exits: list[str] = []

    def emit(self, function: Function) -> str:
        writer, parameters, distinct = self.writer, [], self.distinct(function)
        for symbol in function.parameters:
            self.values[symbol] = value = Register(symbol.type, f"%{writer.fresh()}")
            is_distinct = symbol in distinct and symbol.type.kind == "pointer"
            parameters.append(f"ptr noalias {value.name}" if is_distinct else str(value))
        self.block(function.body)
        writer.do("ret void" if function.result.kind == "void" else "unreachable")
        header = self.header(function, ", ".join(parameters))
        return "\n".join([header + " {", "entry:", *writer.allocations, *writer.lines, "}"])

    def distinct(self, function: Function) -> set[Symbol]:
        return set(function.parameters if function.distinct else ())

    def header(self, function: Function, parameters: str) -> str:
        linkage = "" if function.exported else "internal "
        # A kernel inlined into its caller would compete with it for registers.
        attributes = "nounwind noinline" + " optnone" * function.glue
        return f"define {linkage}{type_name(function.result)} @{function.name}({parameters}) {attributes}"

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: statements.Statement) -> None:
        writer = self.writer
        match statement:
            case statements.Let(symbol, value, False):
                self.values[symbol] = self.value(value)
            case statements.Let(symbol, value, True):
                self.variables[symbol] = writer.allocate(symbol.type)
                self.assign(symbol, self.value(value))
            case statements.Assign(symbol, value):
                self.assign(symbol, self.value(value))
            case statements.Local(symbol, count):
                self.values[symbol] = Register(
                    symbol.type, writer.allocate(stored_type(symbol.type.element), count, 64)
                )
            case statements.Store(pointer, index, value, streams=True) if value.type.lanes > 1:
                emit_streaming_store(writer, self.value(pointer), self.value(index), self.value(value))
            case statements.Store(pointer, expressions.Operation(_, "strided", line), value, Constant(_, True)) if (
                value.type.kind != "complex"
            ):
                emit_strided_store(writer, self.value(pointer), self.value(value), *map(self.value, line))
            case statements.Store(pointer, index, value, mask):
                emit_store(writer, self.value(pointer), self.value(index), self.value(value), self.mask(mask))
            case statements.Evaluate(value):
                self.value(value)
            case statements.If(condition, body, otherwise):
                then, other, after = writer.fresh(), writer.fresh(), writer.fresh()
                self.end(f"br {self.value(condition)}, label %{then}, label %{other}", then)
                self.block(body)
                self.end(f"br label %{after}", other)
                self.block(otherwise)
                self.end(f"br label %{after}", after)
            case statements.For(counter, start, stop, step, body):
                limit, stride = Symbol(INDEX, "stop"), Symbol(INDEX, "step")
                self.block((statements.Let(limit, stop), statements.Let(stride, step)))
                self.statement(statements.Let(counter, start, variable=True))
                self.repeat(counter < limit, (*body, statements.Assign(counter, counter + stride)))
            case statements.While(condition, body):
                self.repeat(condition, body)
            case statements.Break():
                self.end(f"br label %{self.exits[-1]}", writer.fresh())
            case statements.Return(returned):
                self.end("ret void" if returned is None else f"ret {self.value(returned)}", writer.fresh())
            case _:
                raise AssertionError(f"{type(statement).__name__} should have been lowered")

    def end(self, terminator: str, next_label: str) -> None:
        self.writer.do(terminator)
        self.writer.do(f"{next_label}:")

    def assign(self, variable: Symbol, value: Register) -> None:
        self.writer.do(f"store {value}, ptr {self.variables[variable]}, align 1")

    def repeat(self, condition: Expression, body: Block) -> None:
        test, inside, after = self.writer.fresh(), self.writer.fresh(), self.writer.fresh()
        self.end(f"br label %{test}", test)
        self.end(f"br {self.value(condition)}, label %{inside}, label %{after}", inside)
        self.exits.append(after)
        self.block(body)
        self.exits.pop()
        self.end(f"br label %{test}", after)

    def mask(self, mask: Expression) -> Register | None:
        return None if isinstance(mask, Constant) and mask.value else self.value(mask)

    def value(self, expression: Expression) -> Register:
        writer, type = self.writer, expression.type
        match expression:
            case Symbol() if expression in self.variables:
                return writer.compute(type, f"load {type_name(type)}, ptr {self.variables[expression]}, align 1")
            case Symbol():
                return self.values[expression]
            case Constant(_, value):
                return constant(type, value)
            case expressions.Sum(_, terms, offset):
                return self.sum(terms, offset)
            case expressions.Operation(_, name, operands):
                return OPERATIONS[name](writer, type, *map(self.value, operands))
            case expressions.Load(_, pointer, index, Constant(_, True), False) if is_odd(writer, type, index.type):
                return emit_odd_load(writer, type, self.value(pointer), self.value(index))
            case expressions.Load(_, pointer, expressions.Operation(_, "strided", line), Constant(_, True)) if (
                type.kind != "complex"
            ):
                return emit_strided_load(writer, type, self.value(pointer), *map(self.value, line))
            case expressions.Load(_, pointer, index, mask):
                return emit_load(writer, type, self.value(pointer), self.value(index), self.mask(mask))
            case expressions.Shuffle(_, first, second, chosen):
                parts = 2 if type.kind == "complex" else 1
                picks = (parts * lane + part for lane in chosen for part in range(parts))
                return writer.shuffle(type, self.value(first), self.value(second), picks)
            case expressions.Global(_, name):
                writer.declarations.setdefault(name, f"@{name} = external global i8")
                return Register(type, f"@{name}")
            case expressions.Call(_, expressions.Global(_, name), arguments):
                return writer.call(type, name, *map(self.value, arguments))
            case expressions.Call(_, function, arguments):
                listed = ", ".join(str(self.value(argument)) for argument in arguments)
                return writer.compute(type, f"call {type_name(type)} {self.value(function).name}({listed})")
        raise AssertionError(expression)

    def sum(self, terms: tuple[tuple[Expression, int], ...], offset: int) -> Register:
        parts = []
        for term, weight in terms:
            value = self.value(term)
            parts.append(value if weight == 1 else self.writer.compute(INDEX, f"mul nsw {value}, {weight}"))
        total = parts[0]
        for part in [*parts[1:], constant(INDEX, offset)] if offset else parts[1:]:
            total = self.writer.compute(INDEX, f"add nsw {total}, {part.name}")
        return total
