"""LLVM IR as text: types, constants and a list of instructions.

Text is written directly because llvmlite's IR builder takes longer than LLVM needs to compile its output.
No name from a user's program reaches it: values and labels are numbered.
"""

import functools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.loop_expressions import Number
from sparsa.compiler.loop.types import INDEX, Type, bfloat16_dtype


def element_name(type: Type) -> str:
    """16-bit floats are held as their bits. A complex vector is one of floats, with the parts interleaved."""
    if type.kind in ("pointer", "void"):
        return "ptr" if type.kind == "pointer" else "void"
    bits = type.bits // 2 if type.kind == "complex" else type.bits
    if type.kind in ("float", "complex") and bits > 16:
        return "float" if bits == 32 else "double"
    return f"i{bits}"


def width(type: Type) -> int:
    return type.lanes * (2 if type.kind == "complex" else 1)


@functools.cache
def type_name(type: Type) -> str:
    return element_name(type) if width(type) == 1 else f"<{width(type)} x {element_name(type)}>"


@functools.cache
def suffix(type: Type) -> str:
    """How a type is spelled in the name of an overloaded intrinsic."""
    element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element_name(type), element_name(type))
    return element if width(type) == 1 else f"v{width(type)}{element}"


class Register(NamedTuple):
    """An LLVM value. It prints with its type, as operands are written."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{type_name(self.type)} {self.name}"


def _literal(type: Type, value: Number) -> str:
    if type.kind == "pointer":
        return "null"
    if type.kind == "bool":
        return "true" if value else "false"
    assert not isinstance(value, complex)
    if type.is_integer:
        half = 1 << type.bits - 1
        return str((int(value) + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        if type.bits == 16:
            return str(np.array(float(value), bfloat16_dtype() if type.kind == "bfloat" else np.float16).view(np.int16))
        rounded = float(np.float32(value)) if type.bits == 32 else float(value)
    return "0x" + struct.pack(">d", rounded).hex()


def constant(type: Type, value: Number) -> Register:
    if type is INDEX and 0 <= (number := int(value.real)) < 2**63:
        return Register(type, str(number))
    if type.kind == "complex":
        parts = [_literal(type.part, part) for part in (value.real, value.imag)] * type.lanes
    elif type.lanes > 1:
        parts = [_literal(type, value)] * type.lanes
    else:
        return Register(type, _literal(type, value))
    return Register(type, f"<{', '.join(f'{element_name(type)} {part}' for part in parts)}>")


class Writer:
    """The instructions of one function."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target = target
        self.declarations = declarations
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def compute(self, type: Type, instruction: str) -> Register:
        if type.kind == "void":
            self.do(instruction)
            return Register(type, "")
        self._count += 1
        name = f"%v{self._count}"
        self.lines.append(f"{name} = {instruction}")
        return Register(type, name)

    def allocate(self, type: Type, count: int = 1, alignment: int = 16) -> str:
        name = f"%{self.fresh()}"
        self.allocations.append(f"{name} = alloca [{count} x {type_name(type)}], align {alignment}")
        return name

    def call(self, type: Type, name: str, *arguments: Register, written: Iterable[str] | None = None) -> Register:
        """Calls an intrinsic or an outside function. `written` spells out arguments that need attributes."""
        parameters = ", ".join(type_name(argument.type) for argument in arguments)
        self.declarations[name] = f"declare {type_name(type)} @{name}({parameters})"
        return self.compute(type, f"call {type_name(type)} @{name}({', '.join(written or map(str, arguments))})")

    def extract(self, type: Type, vector: Register, place: int) -> Register:
        return self.compute(type, f"extractelement {vector}, i32 {place}")

    def assemble(self, type: Type, elements: Iterable[Register]) -> Register:
        vector = Register(type, "poison")
        for place, element in enumerate(elements):
            vector = self.compute(type, f"insertelement {vector}, {element}, i32 {place}")
        return vector

    def shuffle(self, type: Type, first: Register, second: Register, chosen: Iterable[int]) -> Register:
        """Picks LLVM elements, of which a complex lane has two."""
        picks = list(chosen)
        operands = []
        for operand in first, second:
            if width(operand.type) == 1:
                single = f"<1 x {element_name(operand.type)}>"
                inserted = self.compute(operand.type, f"insertelement {single} poison, {operand}, i32 0")
                operands.append(f"{single} {inserted.name}")
            else:
                operands.append(str(operand))
        if len(picks) == 1:
            side, place = divmod(picks[0], width(first.type))
            return self.compute(type, f"extractelement {operands[side]}, i32 {place}")
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        return self.compute(type, f"shufflevector {operands[0]}, {operands[1]}, <{len(picks)} x i32> <{mask}>")

    def per_element(self, mask: Register, type: Type) -> Register:
        """A mask over lanes, as one over the LLVM elements of a value of this type."""
        if type.kind != "complex":
            return mask
        elements = width(type)
        return self.shuffle(mask.type.vector(elements), mask, mask, (place // 2 for place in range(elements)))
