"""Calls of the C library's complex functions."""

from sparsa.backends.llvm.casts import emit_cast
from sparsa.backends.llvm.loads_and_stores import address
from sparsa.backends.llvm.writer import Register, Writer, constant
from sparsa.compiler.loop.types import BOOL, FLOAT64, INDEX, VOID, Type
from sparsa.system.object_formats import misplaces_branch_cuts, passes_complex_in_memory

_PAIR = "{double, double}"
# The part of the argument that says on which side of a cut it lies. That part of the result has the same
# sign, or for the inverse cosine the opposite one.
_SIDES = {"csqrt": 1, "casin": 1, "cacos": 1, "catanh": 1, "casinh": 0, "catan": 0}
_TINY = 1e-300


def call_complex(name: str, writer: Writer, type: Type, *operands: Register) -> Register:
    """Lane by lane and in double precision, since the systems pass single-precision pairs in still more ways."""
    wide = Type("complex", 128, type.lanes)
    widened = [emit_cast(writer, operand, wide) for operand in operands]
    call = _call_off_the_cut if name in _SIDES and misplaces_branch_cuts(writer.target.triple) else _call
    parts: list[Register] = []
    for lane in range(type.lanes):
        arguments = [writer.extract(FLOAT64, operand, 2 * lane + side) for operand in widened for side in (0, 1)]
        parts += call(writer, name, arguments)
    return emit_cast(writer, writer.assemble(wide, parts), type)


def _call(writer: Writer, name: str, parts: list[Register]) -> list[Register]:
    if passes_complex_in_memory(writer.target.triple):  # the result's address comes first, and then each argument's
        start = Register(FLOAT64.pointer, writer.allocate(FLOAT64, 2 + len(parts)))
        places = [address(writer, start, constant(INDEX, place)) for place in range(2 + len(parts))]
        for part, place in zip(parts, places[2:]):
            writer.do(f"store {part}, {place}")
        writer.call(VOID, name, *places[::2])
        return [writer.compute(FLOAT64, f"load double, {place}") for place in places[:2]]
    writer.declarations[name] = f"declare {_PAIR} @{name}({', '.join(['double'] * len(parts))})"
    pair = writer.compute(FLOAT64, f"call {_PAIR} @{name}({', '.join(map(str, parts))})")
    return [writer.compute(FLOAT64, f"extractvalue {_PAIR} {pair.name}, {side}") for side in (0, 1)]


def _call_off_the_cut(writer: Writer, name: str, parts: list[Register]) -> list[Register]:
    """Moves an inverse sine's argument just off the cut, and gives each result the sign of the side that it is on."""
    side, parts = _SIDES[name], list(parts)
    across, along = parts[side], parts[1 - side]
    sign = writer.compute(FLOAT64, f"fneg {across}") if name == "cacos" else across
    if name in ("casin", "casinh"):
        distance = writer.call(FLOAT64, "llvm.fabs.f64", along)
        is_far = writer.compute(BOOL, f"fcmp ogt {distance}, 1.0")
        is_zero = writer.compute(BOOL, f"fcmp oeq {across}, 0.0")
        is_on_cut = writer.compute(BOOL, f"and {is_far}, {is_zero.name}")
        tiny = writer.call(FLOAT64, "llvm.copysign.f64", constant(FLOAT64, _TINY), across)
        parts[side] = writer.compute(FLOAT64, f"select {is_on_cut}, {tiny}, {across}")
        # C leaves the sign open for a NaN. This is NumPy's choice on Windows.
        is_nan = writer.compute(BOOL, f"fcmp uno {across}, 0.0")
        sign = writer.compute(FLOAT64, f"select {is_nan}, {along}, {across}")
    result = _call(writer, name, parts)
    result[side] = writer.call(FLOAT64, "llvm.copysign.f64", result[side], sign)
    return result
