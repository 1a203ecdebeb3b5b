"""Parses index notation. Its grammar is a subset of Python's, so Python's parser does the reading."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from sparsa.compiler.notation.functions import FUNCTIONS
from sparsa.compiler.notation.monoids import REDUCTIONS
from sparsa.errors import SparsaTypeError, SparsaValueError

MAXIMUM_DEPTH = 100
MAXIMUM_OPERATIONS = 1000
_CONSTANTS = {"inf": float("inf"), "nan": float("nan")}
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "power",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Invert: "invert",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}


@dataclass(frozen=True)
class Name:
    """An index variable, or a scalar operand."""

    name: str


@dataclass(frozen=True)
class Constant:
    value: bool | int | float | complex


@dataclass(frozen=True)
class Element:
    name: str
    subscripts: tuple[Syntax, ...]


@dataclass(frozen=True)
class Call:
    function: str
    operands: tuple[Syntax, ...]


@dataclass(frozen=True)
class Reduction:
    kind: str
    indices: tuple[str, ...]
    body: Syntax
    stored: bool = False
    numbers: tuple[tuple[str, Syntax], ...] = ()  # `initial` and `ddof`, by name


Syntax = Name | Constant | Element | Call | Reduction


@dataclass(frozen=True)
class Assignment:
    target: Element
    value: Syntax
    accumulates: bool  # written with +=


def parts(node: Syntax) -> tuple[Syntax, ...]:
    if isinstance(node, Reduction):
        return (node.body, *(number for _, number in node.numbers))
    return node.subscripts if isinstance(node, Element) else node.operands if isinstance(node, Call) else ()


def nodes(node: Syntax) -> Iterator[Syntax]:
    yield node
    for part in parts(node):
        yield from nodes(part)


def subscript_names(*roots: Syntax) -> list[str]:
    """The names that appear inside square brackets."""
    subscripts = (s for root in roots for node in nodes(root) if isinstance(node, Element) for s in node.subscripts)
    return list(dict.fromkeys(node.name for s in subscripts for node in nodes(s) if isinstance(node, Name)))


def operands_of(text: str) -> dict[str, tuple[str, ...]]:
    """Each operand that is read, with the index of each dimension. A computed subscript has an empty name."""
    assignment = parse_assignment(text)
    indices = subscript_names(assignment.target, assignment.value)
    found: dict[str, tuple[str, ...]] = {}
    for node in (*nodes(assignment.value), *(n for s in assignment.target.subscripts for n in nodes(s))):
        if isinstance(node, Element):
            found.setdefault(node.name, tuple(s.name if isinstance(s, Name) else "" for s in node.subscripts))
        elif isinstance(node, Name) and node.name not in indices:
            found.setdefault(node.name, ())
    return found


def parse_assignment(text: str) -> Assignment:
    reader = _Reader(text)
    match reader.statement:
        case ast.Assign(targets=[left], value=right) | ast.AugAssign(target=left, op=ast.Add(), value=right):
            target = reader.read(left)
            if isinstance(target, Name):
                target = Element(target.name, ())
            if not isinstance(target, Element):
                raise reader.error(left, "the left side must be a name with its indices, such as Y[i,k]")
            return Assignment(target, reader.read(right), isinstance(reader.statement, ast.AugAssign))
    raise reader.error(reader.statement, "expected one assignment, such as Y[i,k] = A[i,j] * X[j,k]")


def parse_expression(text: str) -> Syntax:
    reader = _Reader(text)
    if not isinstance(reader.statement, ast.Expr):
        raise reader.error(reader.statement, "expected an expression, such as A[i,j] * X[j,k]")
    return reader.read(reader.statement.value)


class _Reader:
    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise SparsaTypeError(f"index notation must be a string, not {type(text).__name__}")
        self.text = " ".join(text.split()).replace("[]", "")
        try:
            statements = ast.parse(self.text).body
        except SyntaxError as error:
            raise self.error_at((error.offset or 1) - 1, error.msg) from None
        except (ValueError, RecursionError, MemoryError):
            raise SparsaValueError("the expression is too deeply nested, or is not text") from None
        if len(statements) != 1:
            raise self.error_at(0, "expected exactly one statement")
        self.statement = statements[0]
        operations = ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call
        if (count := sum(isinstance(node, operations) for node in ast.walk(self.statement))) > MAXIMUM_OPERATIONS:
            raise SparsaValueError(
                f"an expression has at most {MAXIMUM_OPERATIONS:,} operations, not {count:,}; split it up under jit"
            )

    def error_at(self, column: int, cause: str) -> SparsaValueError:
        start = max(0, column - 60)
        return SparsaValueError(f"{cause}\n    {self.text[start : column + 60]}\n    {' ' * (column - start)}^")

    def error(self, node: ast.expr | ast.stmt, cause: str) -> SparsaValueError:
        return self.error_at(node.col_offset, cause)

    def read(self, node: ast.expr, depth: int = 0) -> Syntax:
        if depth > MAXIMUM_DEPTH:
            raise self.error(node, f"the expression is nested more than {MAXIMUM_DEPTH} deep")

        def read_all(*inner: ast.expr) -> tuple[Syntax, ...]:
            return tuple(self.read(part, depth + 1) for part in inner)

        match node:
            case ast.Name(id=name):
                return Constant(_CONSTANTS[name]) if name in _CONSTANTS else Name(name)
            case ast.Constant(value=bool() | int() | float() | complex() as value):
                return Constant(value)
            case ast.Subscript(value=ast.Name(id=name), slice=inside):
                return Element(name, read_all(*inside.elts) if isinstance(inside, ast.Tuple) else read_all(inside))
            case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
                (value_read,) = read_all(operand)
                if isinstance(operator, ast.USub) and isinstance(value_read, Constant):
                    return Constant(-value_read.value)
                return Call(_OPERATORS[type(operator)], (value_read,))
            case ast.BinOp(left=left, op=symbol, right=right) if type(symbol) in _OPERATORS:
                return Call(_OPERATORS[type(symbol)], read_all(left, right))
            case ast.Compare(left=left, ops=[test], comparators=[right]) if type(test) in _OPERATORS:
                return Call(_OPERATORS[type(test)], read_all(left, right))
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=keywords) if name in REDUCTIONS:
                given = dict(zip((str(keyword.arg) for keyword in keywords), read_all(*(k.value for k in keywords))))
                return self.reduction(node, name, read_all(*arguments), given)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self.call(node, name, read_all(*arguments))
        raise self.error(node, f"{ast.unparse(node)[:60]!r} is not index notation")

    def reduction(self, node: ast.expr, name: str, operands: tuple[Syntax, ...], given: dict[str, Syntax]) -> Syntax:
        indices = tuple(operand.name for operand in operands[:-1] if isinstance(operand, Name))
        if not indices or len(set(indices)) != len(operands) - 1:
            pairwise = f"; for two values, use {name}imum(a, b)" * (f"{name}imum" in FUNCTIONS)
            raise self.error(node, f"write {name}(j, expression), with distinct indices first{pairwise}")
        taken, stored = ("initial", *REDUCTIONS[name].options), given.pop("stored", Constant(False))
        if given.keys() - set(taken) or not (isinstance(stored, Constant) and stored.value in (False, True)):
            raise self.error(node, f"{name} takes the keywords stored=True and {'= and '.join(taken)}=")
        return Reduction(name, indices, operands[-1], bool(stored.value), tuple(given.items()))

    def call(self, node: ast.expr, name: str, operands: tuple[Syntax, ...]) -> Syntax:
        if name not in FUNCTIONS:
            raise self.error(
                node, f"unknown function {name!r}; the functions are {', '.join(sorted([*FUNCTIONS, *REDUCTIONS]))}"
            )
        function = FUNCTIONS[name]
        missing = function.arity - len(operands)
        if not 0 <= missing <= len(function.defaults):
            raise self.error(node, f"{name} takes {function.arity} arguments, not {len(operands)}")
        defaults = function.defaults[len(function.defaults) - missing :]
        return Call(name, (*operands, *(Constant(value) for _, value in defaults)))
