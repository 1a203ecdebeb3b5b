"""The primitives of Loop, by name, as LLVM instructions."""

import math
from collections.abc import Callable
from functools import partial

from sparsa.backends.llvm.casts import emit_cast, join_parts, take_part
from sparsa.backends.llvm.complex_calls import call_complex
from sparsa.backends.llvm.dots import emit_dot
from sparsa.backends.llvm.loads_and_stores import address
from sparsa.backends.llvm.permutes import emit_permute
from sparsa.backends.llvm.writer import Register, Writer, constant, element_name, suffix, type_name, width
from sparsa.compiler.loop.types import BOOL, INT32, Type
from sparsa.system.object_formats import library_name

Emit = Callable[..., Register]  # (writer, result type, *operands)
WORK_MARK = "; work"  # a comment, which `light_module.py` makes a call


def _arithmetic(real: str, signed: str, unsigned: str, boolean: str = "") -> Emit:
    """Complex operands are handled part by part, which is right for sums and differences only."""

    def emit(writer: Writer, type: Type, left: Register, right: Register) -> Register:
        kind = left.type.kind
        if kind in ("float", "complex"):
            instruction = real
        elif kind == "bool" and boolean:
            instruction = boolean
        else:
            instruction = signed if left.type.is_signed else unsigned
            if kind == "index" and instruction in ("add", "sub", "mul"):
                instruction += " nsw"
        return writer.compute(type, f"{instruction} {left}, {right.name}")

    return emit


def _extreme(name: str, comparison: str) -> Emit:
    def emit(writer: Writer, type: Type, left: Register, right: Register) -> Register:
        if type.kind != "float":
            return writer.call(type, f"llvm.{'s' if type.is_signed else 'u'}{name}.{suffix(type)}", left, right)
        mask = BOOL.vector(type.lanes)
        wins = writer.compute(mask, f"fcmp {comparison} {left}, {right.name}")
        gathered_rows = writer.compute(type, f"select {wins}, {left}, {right}")
        is_nan = writer.compute(mask, f"fcmp uno {left}, {left.name}")
        # Given `left` again, LLVM would merge the selections into one branch that no processor can predict.
        return writer.compute(type, f"select {is_nan}, {constant(type, math.nan)}, {gathered_rows}")

    return emit


def _intrinsic(name: str, *flags: Register) -> Emit:
    return lambda writer, type, *operands: writer.call(type, f"llvm.{name}.{suffix(type)}", *operands, *flags)


def _absolute(writer: Writer, type: Type, value: Register) -> Register:
    if type.kind == "float":
        return _intrinsic("fabs")(writer, type, value)
    return _intrinsic("abs", constant(BOOL, False))(writer, type, value) if type.is_signed else value


def _library(name: str, writer: Writer, type: Type, *operands: Register) -> Register:
    """A function of the C maths library, called lane by lane."""
    if type.kind == "complex":
        return call_complex(f"c{name}", writer, type, *operands)
    name = library_name(name + "f" * (type.bits == 32), writer.target.triple)
    if type.lanes == 1:
        result = writer.call(type, name, *operands)
    else:
        lanes = ([writer.extract(type.scalar, operand, lane) for operand in operands] for lane in range(type.lanes))
        result = writer.assemble(type, [writer.call(type.scalar, name, *arguments) for arguments in lanes])
    # LLVM would replace some calls by others that round differently, but only when it optimizes.
    writer.declarations[name] += " nobuiltin nounwind willreturn memory(none)"
    return result


def _select(writer: Writer, type: Type, condition: Register, first: Register, second: Register) -> Register:
    mask = condition if condition.type.lanes == 1 else writer.per_element(condition, type)
    return writer.compute(type, f"select {mask}, {first}, {second}")


def _unpredictable_select(writer: Writer, type: Type, *operands: Register) -> Register:
    """LLVM does not turn it into a branch."""
    return writer.compute(type, f"select {', '.join(map(str, operands))}, !unpredictable !{{}}")


def _rarely(writer: Writer, type: Type, condition: Register) -> Register:
    return condition if type.lanes > 1 else writer.call(type, "llvm.expect.i1", condition, constant(BOOL, False))


def _splat(writer: Writer, type: Type, value: Register) -> Register:
    return writer.shuffle(type, value, value, list(range(width(value.type))) * type.lanes)


def _ramp(writer: Writer, type: Type) -> Register:
    return Register(type, f"<{', '.join(f'{element_name(type)} {lane}' for lane in range(type.lanes))}>")


def _strided(writer: Writer, type: Type, start: Register, stride: Register) -> Register:
    steps = writer.compute(type, f"mul {_ramp(writer, type)}, {_splat(writer, type, stride).name}")
    return writer.compute(type, f"add {steps}, {_splat(writer, type, start).name}")


def _across_lanes(name: str) -> Emit:
    return lambda writer, type, vector: writer.call(type, f"llvm.vector.reduce.{name}.{suffix(vector.type)}", vector)


def _prefetch(writer: Writer, type: Type, pointer: Register) -> Register:
    for_reading, keep_close, data = constant(INT32, 0), constant(INT32, 3), constant(INT32, 1)
    return writer.call(type, "llvm.prefetch.p0", pointer, for_reading, keep_close, data)


def _spin(writer: Writer, type: Type) -> Register:
    return writer.compute(type, writer.target.spin_hint)


def _atomic(operation: str) -> Emit:
    return lambda writer, type, pointer, value: writer.compute(
        type, f"atomicrmw {operation} {pointer}, {value} seq_cst"
    )


def _atomic_load(writer: Writer, type: Type, pointer: Register) -> Register:
    return writer.compute(type, f"load atomic {type_name(type)}, {pointer} seq_cst, align {type.size}")


LIBRARY_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "log10", "pow", "sqrt", "hypot", "erf", "erfc", "fmod"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

# Floats may be contracted, as `multiply_adds.py` decides. Reassociation is left to schedules.
OPERATIONS: dict[str, Emit] = {
    "add": _arithmetic("fadd contract", "add", "add", "or"),
    "subtract": _arithmetic("fsub contract", "sub", "sub"),
    "unfused_add": _arithmetic("fadd", "add", "add"),
    "unfused_subtract": _arithmetic("fsub", "sub", "sub"),
    "multiply": _arithmetic("fmul contract", "mul", "mul"),
    "divide": _arithmetic("fdiv", "sdiv", "udiv"),
    "remainder": _arithmetic("frem", "srem", "urem"),
    "and": _arithmetic("", "and", "and"),
    "or": _arithmetic("", "or", "or"),
    "xor": _arithmetic("", "xor", "xor"),
    "shift_left": _arithmetic("", "shl", "shl"),
    "shift_right": _arithmetic("", "ashr", "lshr"),
    "less": _arithmetic("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": _arithmetic("fcmp ole", "icmp sle", "icmp ule"),
    "equal": _arithmetic("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": _arithmetic("fcmp une", "icmp ne", "icmp ne"),
    "minimum": _extreme("min", "olt"),
    "maximum": _extreme("max", "ogt"),
    "negate": lambda writer, type, value: writer.compute(type, f"fneg {value}"),
    "absolute": _absolute,
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "truncate": _intrinsic("trunc"),
    "round": _intrinsic("rint"),
    "copysign": _intrinsic("copysign"),
    "count_ones": _intrinsic("ctpop"),
    "trailing_zeros": _intrinsic("cttz", constant(BOOL, False)),
    "leading_zeros": _intrinsic("ctlz", constant(BOOL, False)),
    **{f"library_{name}": partial(_library, name) for name in LIBRARY_FUNCTIONS},
    "select": _select,
    "unpredictable_select": _unpredictable_select,
    "rarely": _rarely,
    "assume": lambda writer, type, condition: writer.call(type, "llvm.assume", condition),
    "cast": lambda writer, type, value: emit_cast(writer, value, type),
    "reinterpret": lambda writer, type, value: writer.compute(type, f"bitcast {value} to {type_name(type)}"),
    "real": lambda writer, type, value: take_part(writer, value, 0),
    "imaginary": lambda writer, type, value: take_part(writer, value, 1),
    "complex": lambda writer, type, real, imaginary: join_parts(writer, real, imaginary),
    "splat": _splat,
    "ramp": _ramp,
    "strided": _strided,
    "any": _across_lanes("or"),
    "least_lane": _across_lanes("smin"),
    "greatest_lane": _across_lanes("smax"),
    "dot": emit_dot,
    "permute": emit_permute,
    "offset": lambda writer, type, pointer, index: address(writer, pointer, index),
    "prefetch": _prefetch,
    "spin": _spin,
    "work": lambda writer, type, elements: writer.compute(type, f"{WORK_MARK}({elements})"),
    "atomic_load": _atomic_load,
    "atomic_add": _atomic("add"),
    "atomic_exchange": _atomic("xchg"),
}
