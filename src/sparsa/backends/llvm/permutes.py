"""Permutes: each lane takes the element of two vectors that an index names, modulo their lanes."""

from sparsa.backends.llvm.writer import Register, Writer, constant
from sparsa.compiler.loop.types import FLOAT32, Type


def emit_permute(writer: Writer, type: Type, first: Register, second: Register, places: Register) -> Register:
    if writer.target.permutes_pairs and type == FLOAT32.vector(16):
        return writer.call(type, "llvm.x86.avx512.vpermi2var.ps.512", first, places, second)
    both = writer.shuffle(type.vector(2 * type.lanes), first, second, range(2 * type.lanes))
    places = writer.compute(places.type, f"and {places}, {constant(places.type, 2 * type.lanes - 1).name}")
    each = (writer.extract(places.type.scalar, places, lane) for lane in range(type.lanes))
    return writer.assemble(type, [writer.compute(type.scalar, f"extractelement {both}, {place}") for place in each])
