"""Integer dot products: each 32-bit lane of a total gains the products of the narrow lanes that lie in it.

Each is exact on every processor. One with no instruction for it runs the portable definition.
"""

from __future__ import annotations

from collections.abc import Callable

from sparsa.backends.llvm.casts import emit_cast
from sparsa.backends.llvm.writer import Register, Writer, constant, type_name
from sparsa.compiler.loop.types import INT32, Type

_INT16 = Type("int", 16)

Instruction = Callable[[Writer, Register, Register, Register], Register]  # (writer, total, left, right)


def _add(writer: Writer, total: Register, more: Register) -> Register:
    return writer.compute(total.type, f"add {total}, {more.name}")


def _portable(writer: Writer, total: Register, left: Register, right: Register) -> Register:
    wide, depth = INT32.vector(left.type.lanes), left.type.lanes // total.type.lanes
    products = writer.compute(wide, f"mul {emit_cast(writer, left, wide)}, {emit_cast(writer, right, wide).name}")
    for first in range(depth):
        total = _add(writer, total, writer.shuffle(total.type, products, products, range(first, wide.lanes, depth)))
    return total


def _named(name: str) -> Instruction:
    """An instruction that takes the total, and whose name may hold the bits of a vector."""

    def emit(writer: Writer, total: Register, left: Register, right: Register) -> Register:
        return writer.call(total.type, name.format(32 * total.type.lanes), total, left, right)

    return emit


def _multiply_pairs(writer: Writer, total: Register, left: Register, right: Register) -> Register:
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[total.type.lanes]
    return _add(writer, total, writer.call(total.type, f"llvm.x86.{name}", left, right))


def _widen_and_multiply(writer: Writer, total: Register, left: Register, right: Register) -> Register:
    """Even and odd bytes become 16-bit lanes. `vpmaddubsw` would need no widening, but it saturates."""
    words = _INT16.vector(2 * total.type.lanes)
    eight, low_byte = constant(words, 8).name, constant(words, 255).name
    unsigned, signed = (writer.compute(words, f"bitcast {side} to {type_name(words)}") for side in (left, right))
    raised = writer.compute(words, f"shl {signed}, {eight}")
    even = f"and {unsigned}, {low_byte}", f"ashr {raised}, {eight}"
    odd = f"lshr {unsigned}, {eight}", f"ashr {signed}, {eight}"
    for pair in even, odd:
        total = _multiply_pairs(writer, total, *(writer.compute(words, side) for side in pair))
    return total


# By the operands' types: the feature that each instruction needs, and the lanes of its total; the best comes first.
_INSTRUCTIONS: dict[str, list[tuple[str, int, Instruction]]] = {
    "uint8 int8": [
        *(("avx512vnni", lanes, _named("llvm.x86.avx512.vpdpbusd.{}")) for lanes in (16, 8, 4)),
        *(("avxvnni", lanes, _named("llvm.x86.avx512.vpdpbusd.{}")) for lanes in (8, 4)),
        ("avx512bw", 16, _widen_and_multiply),
        ("avx2", 8, _widen_and_multiply),
        ("sse2", 4, _widen_and_multiply),
        ("i8mm", 4, _named("llvm.aarch64.neon.usdot.v4i32.v16i8")),
    ],
    "int8 int8": [("dotprod", 4, _named("llvm.aarch64.neon.sdot.v4i32.v16i8"))],
    "int16 int16": [
        ("avx512vnni", 16, _named("llvm.x86.avx512.vpdpwssd.{}")),
        ("avxvnni", 8, _named("llvm.x86.avx512.vpdpwssd.{}")),
        ("avx512bw", 16, _multiply_pairs),
        ("avx2", 8, _multiply_pairs),
        ("sse2", 4, _multiply_pairs),
    ],
}
DOT_FEATURES = frozenset(feature for options in _INSTRUCTIONS.values() for feature, _, _ in options)


def emit_dot(writer: Writer, type: Type, total: Register, left: Register, right: Register) -> Register:
    options = _INSTRUCTIONS.get(f"{left.type.scalar} {right.type.scalar}", [])
    features = writer.target.dot_features
    usable = ((lanes, emit) for feature, lanes, emit in options if feature in features and lanes <= type.lanes)
    lanes, emit = next(usable, (type.lanes, _portable))
    count = type.lanes // lanes

    def piece(whole: Register, number: int) -> Register:
        length = whole.type.lanes // count
        return writer.shuffle(whole.type.vector(length), whole, whole, range(number * length, (number + 1) * length))

    parts = [emit(writer, *(piece(whole, number) for whole in (total, left, right))) for number in range(count)]
    while len(parts) > 1:
        joined = INT32.vector(2 * parts[0].type.lanes)
        parts = [writer.shuffle(joined, *pair, range(joined.lanes)) for pair in zip(parts[::2], parts[1::2])]
    return parts[0]
