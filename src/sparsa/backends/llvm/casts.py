"""Conversions between Loop types."""

from sparsa.backends.llvm import halves
from sparsa.backends.llvm.writer import Register, Writer, constant, element_name, type_name, width
from sparsa.compiler.loop.types import FLOAT32, FLOAT64, Type, arithmetic_type


def join_parts(writer: Writer, real: Register, imaginary: Register) -> Register:
    lanes = real.type.lanes
    chosen = (lane + side * lanes for lane in range(lanes) for side in (0, 1))
    return writer.shuffle(Type("complex", 2 * real.type.bits, lanes), real, imaginary, chosen)


def take_part(writer: Writer, value: Register, side: int) -> Register:
    return writer.shuffle(value.type.part, value, value, range(side, width(value.type), 2))


def emit_cast(writer: Writer, value: Register, type: Type) -> Register:
    source, lanes = value.type, type.lanes

    def convert(instruction: str) -> Register:
        return writer.compute(type, f"{instruction} {value} to {type_name(type)}")

    if source == type or source.kind == type.kind == "pointer":
        return Register(type, value.name)
    if "pointer" in (source.kind, type.kind):
        return convert("ptrtoint" if source.kind == "pointer" else "inttoptr")
    if arithmetic_type(source) != source:
        return emit_cast(writer, halves.widen(writer, value), type)
    if arithmetic_type(type) != type:
        wide = (FLOAT64 if element_name(source) == "double" else FLOAT32).vector(lanes)
        return halves.narrow(writer, emit_cast(writer, value, wide), type)
    if source.kind == type.kind and source.kind in ("float", "complex"):
        return convert("fpext" if type.bits > source.bits else "fptrunc")
    if type.kind == "complex":
        return join_parts(writer, emit_cast(writer, value, type.part), constant(type.part, 0))
    if source.kind == "complex":
        real = emit_cast(writer, take_part(writer, value, 0), type)
        if type.kind != "bool":
            return real
        return writer.compute(type, f"or {real}, {emit_cast(writer, take_part(writer, value, 1), type).name}")
    if type.kind == "bool":
        test = "fcmp une" if source.kind == "float" else "icmp ne"
        return writer.compute(type, f"{test} {value}, {constant(source, 0).name}")
    if source.kind == "float":
        # Out of range, the result is arbitrary as in NumPy. Freezing keeps it from poisoning its users.
        return writer.compute(type, f"freeze {convert('fptosi' if type.is_signed else 'fptoui')}")
    if type.kind == "float":
        return convert("sitofp" if source.is_signed else "uitofp")
    if source.bits == type.bits:
        return Register(type, value.name)
    return convert("trunc" if type.bits < source.bits else "sext" if source.is_signed else "zext")
