"""Conversions between Loop types."""

from sparsa.codegen.writer import Register, Writer, constant, suffix, type_name, width
from sparsa.loop.types import BOOL, FLOAT32, UINT16, UINT32, Type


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
    if _is_half(source):
        return emit_cast(writer, _widen(writer, value), type)
    if _is_half(type):
        return _narrow(writer, emit_cast(writer, value, FLOAT32.vector(lanes)), type)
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


def _is_half(type: Type) -> bool:
    return type.kind in ("float", "bfloat") and type.bits == 16


def _half_name(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _widen(writer: Writer, value: Register) -> Register:
    lanes = value.type.lanes
    single, word = FLOAT32.vector(lanes), UINT32.vector(lanes)
    if value.type.kind == "float":
        half = writer.compute(value.type, f"bitcast {value} to {_half_name(lanes)}")
        return writer.compute(single, f"fpext {_half_name(lanes)} {half.name} to {type_name(single)}")
    bits = writer.compute(word, f"zext {value} to {type_name(word)}")
    bits = writer.compute(word, f"shl {bits}, {constant(word, 16).name}")
    return writer.compute(single, f"bitcast {bits} to {type_name(single)}")


def _narrow(writer: Writer, value: Register, type: Type) -> Register:
    lanes = type.lanes
    if type.kind == "float":
        half = writer.compute(type, f"fptrunc {value} to {_half_name(lanes)}")
        return writer.compute(type, f"bitcast {_half_name(lanes)} {half.name} to {type_name(type)}")
    word = UINT32.vector(lanes)

    def step(instruction: str, operand: Register, amount: int) -> Register:
        return writer.compute(word, f"{instruction} {operand}, {constant(word, amount).name}")

    # Rounds to nearest, ties to even. LLVM would call a library routine that the process may lack.
    bits = writer.compute(word, f"bitcast {value} to {type_name(word)}")
    bias = step("add", step("and", step("lshr", bits, 16), 1), 0x7FFF)
    rounded = step("lshr", writer.call(word, f"llvm.uadd.sat.{suffix(word)}", bits, bias), 16)
    is_nan = writer.compute(BOOL.vector(lanes), f"fcmp uno {value}, {value.name}")
    chosen = writer.compute(word, f"select {is_nan}, {constant(word, 0x7FC0)}, {rounded}")
    return writer.compute(type, f"trunc {chosen} to {type_name(UINT16.vector(lanes))}")
