"""Conversions to and from float16 and bfloat16, rounding to nearest with ties to even.

Where the processor has no instruction, LLVM would call a compiler-runtime routine that a Python process
may lack. So those conversions are spelled out on the bits, for float16 after Fabian Giesen's method.
"""

from sparsa.backends.llvm.writer import Register, Writer, constant, suffix, type_name
from sparsa.compiler.loop.types import BOOL, FLOAT32, FLOAT64, UINT32, Type

_DROPPED_BITS = 13  # of a float32's fraction, in a float16
_BIAS_GAP = 127 - 15 << 23


class _Steps:
    """One-line instructions on values with a given number of lanes."""

    def __init__(self, writer: Writer, lanes: int) -> None:
        self.writer, self.lanes = writer, lanes

    def apply(self, instruction: str, left: Register, right: Register | float) -> Register:
        other = right if isinstance(right, Register) else constant(left.type, right)
        type = BOOL.vector(self.lanes) if "cmp" in instruction else left.type
        return self.writer.compute(type, f"{instruction} {left}, {other.name}")

    def convert(self, instruction: str, value: Register, scalar: Type) -> Register:
        type = scalar.vector(self.lanes)
        return self.writer.compute(type, f"{instruction} {value} to {type_name(type)}")

    def select(self, condition: Register, first: Register | int, second: Register) -> Register:
        chosen = first if isinstance(first, Register) else constant(second.type, first)
        return self.writer.compute(second.type, f"select {condition}, {chosen}, {second}")

    def round_off(self, bits: Register, count: int) -> Register:
        odd = self.apply("and", self.apply("lshr", bits, count), 1)
        return self.apply("lshr", self.apply("add", self.apply("add", bits, (1 << count - 1) - 1), odd), count)


def _converts_float16(writer: Writer) -> bool:
    """Every 64-bit Arm processor does, and on x86 every one with AVX2."""
    return not writer.target.triple.startswith("x86") or writer.target.vector_bytes >= 32


def _half_name(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def widen(writer: Writer, value: Register) -> Register:
    """To float32."""
    lanes = value.type.lanes
    steps, single = _Steps(writer, lanes), FLOAT32.vector(lanes)
    if value.type.kind == "bfloat":
        return steps.convert("bitcast", steps.apply("shl", steps.convert("zext", value, UINT32), 16), FLOAT32)
    if _converts_float16(writer):
        half = writer.compute(value.type, f"bitcast {value} to {_half_name(lanes)}")
        return writer.compute(single, f"fpext {_half_name(lanes)} {half.name} to {type_name(single)}")
    bits = steps.convert("zext", value, UINT32)
    size = steps.apply("and", bits, 0x7FFF)
    moved = steps.apply("shl", size, _DROPPED_BITS)
    subnormal = steps.convert("bitcast", steps.apply("fmul", steps.convert("sitofp", size, FLOAT32), 2.0**-24), UINT32)
    result = steps.select(steps.apply("icmp ult", size, 0x400), subnormal, steps.apply("add", moved, _BIAS_GAP))
    result = steps.select(steps.apply("icmp uge", size, 0x7C00), steps.apply("or", moved, 0x7F800000), result)
    sign = steps.apply("shl", steps.apply("and", bits, 0x8000), 16)
    return steps.convert("bitcast", steps.apply("or", result, sign), FLOAT32)


def narrow(writer: Writer, value: Register, type: Type) -> Register:
    """From float32 or float64."""
    steps = _Steps(writer, type.lanes)
    if value.type.bits == 64:
        value = _round_to_odd(steps, value)
    if type.kind == "float" and _converts_float16(writer):
        half = writer.compute(type, f"fptrunc {value} to {_half_name(type.lanes)}")
        return writer.compute(type, f"bitcast {_half_name(type.lanes)} {half.name} to {type_name(type)}")
    bits = steps.convert("bitcast", value, UINT32)
    rounded, nan = (steps.round_off(bits, 16), 0x7FC0) if type.kind == "bfloat" else (_to_float16(steps, bits), 0x7E00)
    return steps.convert("trunc", steps.select(steps.apply("fcmp uno", value, value), nan, rounded), type)


def _to_float16(steps: _Steps, bits: Register) -> Register:
    size = steps.apply("and", bits, 0x7FFFFFFF)
    normal = steps.round_off(steps.apply("sub", size, _BIAS_GAP), _DROPPED_BITS)
    # The last place of 0.5 is the smallest float16, so this sum does the rounding.
    aligned = steps.convert("bitcast", steps.apply("fadd", steps.convert("bitcast", size, FLOAT32), 0.5), UINT32)
    result = steps.select(steps.apply("icmp ult", size, 127 - 14 << 23), steps.apply("and", aligned, 0x7FF), normal)
    result = steps.select(steps.apply("icmp uge", size, 127 + 16 << 23), 0x7C00, result)
    return steps.apply("or", result, steps.apply("and", steps.apply("lshr", bits, 16), 0x8000))


def _round_to_odd(steps: _Steps, value: Register) -> Register:
    """A float32 whose last bit is set if anything was dropped, so that rounding it again does no harm."""
    nearest = steps.convert("fptrunc", value, FLOAT32)
    wanted, got = (
        steps.writer.call(value.type, f"llvm.fabs.{suffix(value.type)}", wide)
        for wide in (value, steps.convert("fpext", nearest, FLOAT64))
    )
    overshot, inexact = (steps.convert("zext", steps.apply(f"fcmp {c}", got, wanted), UINT32) for c in ("ogt", "one"))
    truncated = steps.apply("sub", steps.convert("bitcast", nearest, UINT32), overshot)
    return steps.convert("bitcast", steps.apply("or", truncated, inexact), FLOAT32)
