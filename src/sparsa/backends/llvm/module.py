"""Loop functions and control flow as LLVM IR."""

import re
from collections.abc import Callable, Mapping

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
from sparsa.backends.llvm.multiply_adds import fuse_multiply_adds
from sparsa.backends.llvm.operations import OPERATIONS
from sparsa.backends.llvm.target import Target
from sparsa.backends.llvm.writer import Register, Writer, constant, type_name
from sparsa.compiler.loop import loop_expressions as expressions
from sparsa.compiler.loop import statements
from sparsa.compiler.loop.loop_expressions import Constant, Expression, Symbol
from sparsa.compiler.loop.statements import Block, Function, Module
from sparsa.compiler.loop.types import INDEX

_MENTION = re.compile(r"@([\w.]+)")
_HEADER = re.compile(r"define (?:internal )?(.+?) @([\w.]+)\((.*)\) nounwind")


def signature(definition: str) -> tuple[str, ...]:
    """The text of a function's result type, name and parameters."""
    header = _HEADER.match(definition)
    assert header is not None
    return header.groups()


class Definitions:
    """A module's functions as text. Equal ones, as the layers of a model have, are merged.

    `rename(name, text)` names each that is not exported. The text has its callees' new names, and lacks its own.
    """

    def __init__(self, module: Module, target: Target, rename: Callable[[str, str], str]) -> None:
        self._declarations = {ZEROS: f"@{ZEROS} = private constant [16 x i8] zeroinitializer, align 16"}
        self.functions: dict[str, str] = {}
        self.glue: set[str] = set()
        self._target, self._rename = target, rename
        self._given: dict[str, Function] = {}
        self._names: dict[str, str] = {}
        self.add(module)

    def add(self, module: Module) -> None:
        """More functions, which may call the earlier ones. Only those that an exported one reaches are defined."""
        self._given.update((function.name, function) for function in module.functions)
        for function in module.functions:
            if function.exported:
                self.define(function.name)

    def define(self, old: str) -> str:
        """Gives the function's new name."""

        def mention(match: re.Match[str]) -> str:
            return "@." if match[1] == old else f"@{self.define(match[1])}" if match[1] in self._given else match[0]

        if old not in self._names:
            function = self._given[old]
            text = _MENTION.sub(mention, FunctionEmitter(self._target, self._declarations).emit(function))
            self._names[old] = name = old if function.exported else self._rename(old, text)
            self.functions[name] = text.replace("@.", f"@{name}")
            self.glue.update([name] * function.glue)
        return self._names[old]

    def callees(self, name: str) -> list[str]:
        """And the functions whose addresses it takes."""
        mentioned = dict.fromkeys(_MENTION.findall(self.functions[name]))
        return [other for other in mentioned if other in self.functions and other != name]

    def reached(self, name: str) -> list[str]:
        """The function itself comes first."""
        return [*dict.fromkeys([name, *(other for callee in self.callees(name) for other in self.reached(callee))])]

    def text(self, definitions: Mapping[str, str]) -> str:
        """A module of these, with the declarations that they need."""
        body = "\n".join(definitions.values())
        needed = (name for name in dict.fromkeys(_MENTION.findall(body)) if name in self._declarations)
        declared = (self._declarations[name] for name in needed if name not in definitions)
        # llvmlite's loader aborts on an object that calls out but has no writable section.
        return "\n".join([*declared, body, "@sparsa_writable = global i64 0"])


def emit_module(module: Module, target: Target) -> str:
    first_with: dict[str, str] = {}
    definitions = Definitions(module, target, lambda name, text: first_with.setdefault(text, name))
    data = {name: f"@{name} = global [{size} x i8] zeroinitializer, align 128" for name, size in module.data}
    return definitions.text(definitions.functions | data)


class FunctionEmitter:
    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.writer = Writer(target, declarations)
        self.values: dict[Symbol, Register] = {}
        self.variables: dict[Symbol, str] = {}
        self.exits: list[str] = []
        self._unreached: str | None = None  # the latest label to which nothing branches

    def emit(self, function: Function) -> str:
        writer, parameters, distinct = self.writer, [], self.distinct(function)
        for symbol in function.parameters:
            self.values[symbol] = value = Register(symbol.type, f"%{writer.fresh()}")
            is_distinct = symbol in distinct and symbol.type.kind == "pointer"
            parameters.append(f"ptr noalias {value.name}" if is_distinct else str(value))
        self.block(function.body)
        writer.do("ret void" if function.result.kind == "void" else "unreachable")
        if not function.threads:  # a GPU's kernel is only ever compiled in one way
            fuse_multiply_adds(writer)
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
            case statements.Let() if not statement.variable:
                self.values[statement.symbol] = self.value(statement.value)
            case statements.Let(symbol, value):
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
                then, after = writer.fresh(), writer.fresh()
                other = writer.fresh() if otherwise else after
                self.branch(condition, then, other)
                self.block(body)
                if otherwise:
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
                self.leave(f"br label %{self.exits[-1]}")
            case statements.Return(returned):
                self.leave("ret void" if returned is None else f"ret {self.value(returned)}")
            case _:
                raise AssertionError(f"{type(statement).__name__} should have been lowered")

    def end(self, terminator: str, next_label: str) -> None:
        """A block that nothing reaches, as after a return, is left out if it is empty."""
        lines = self.writer.lines
        if lines and lines[-1] is self._unreached:
            lines.pop()
        else:
            lines.append(terminator)
        lines.append(f"{next_label}:")

    def leave(self, terminator: str) -> None:
        self.end(terminator, self.writer.fresh())
        self._unreached = self.writer.lines[-1]

    def branch(self, condition: Expression, then: str, otherwise: str) -> None:
        """Goes on at `then`."""
        first, second = then, otherwise
        match condition:
            case expressions.Operation(_, "xor", (negated, Constant(_, True))):
                condition, first, second = negated, otherwise, then
        self.writer.do(f"br {self.value(condition)}, label %{first}, label %{second}")
        self.writer.do(f"{then}:")

    def assign(self, variable: Symbol, value: Register) -> None:
        self.writer.do(f"store {value}, ptr {self.variables[variable]}, align 1")

    def repeat(self, condition: Expression, body: Block) -> None:
        test, inside, after = self.writer.fresh(), self.writer.fresh(), self.writer.fresh()
        self.end(f"br label %{test}", test)
        self.branch(condition, inside, after)
        self.exits.append(after)
        self.block(body)
        self.exits.pop()
        self.end(f"br label %{test}", after)

    def mask(self, mask: Expression) -> Register | None:
        return None if isinstance(mask, Constant) and mask.value else self.value(mask)

    def value(self, expression: Expression) -> Register:
        writer, type = self.writer, expression.type
        match expression:
            case Symbol():
                if expression not in self.variables:
                    return self.values[expression]
                return writer.compute(type, f"load {type_name(type)}, ptr {self.variables[expression]}, align 1")
            case Constant():  # the common cases capture nothing, which takes Python several times as long
                return constant(type, expression.value)
            case expressions.Operation():
                return OPERATIONS[expression.name](writer, type, *map(self.value, expression.operands))
            case expressions.Sum():
                return self.sum(expression.terms, expression.offset)
            case expressions.Load() if type.lanes == 1 and expression.mask is expressions.TRUE:
                return emit_load(writer, type, self.value(expression.pointer), self.value(expression.index), None)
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
