"""Loads and stores: scalar, consecutive, masked, gathered and scattered."""

from sparsa.backends.llvm.casts import emit_cast, join_parts, take_part
from sparsa.backends.llvm.writer import Register, Writer, constant, element_name, suffix, type_name
from sparsa.compiler.loop.types import BOOL, FLOAT32, UINT8, Type

ZEROS = "sparsa_zeros"  # read in place of an absent scalar, which takes no branch


def stored_type(type: Type) -> Type:
    return UINT8.vector(type.lanes) if type.kind == "bool" else type


def _alignment(writer: Writer, type: Type) -> int:
    """An array that is mapped from a file may start at any byte, and a CPU reads it there with the same code."""
    if not writer.target.needs_alignment:
        return 1
    return type.part.size if type.kind == "complex" else type.size


def address(writer: Writer, pointer: Register, index: Register) -> Register:
    if index.name == "0":
        return pointer
    element = stored_type(pointer.type.element)
    stride = f"[2 x {element_name(element)}]" if element.kind == "complex" else type_name(element)
    return writer.compute(pointer.type.vector(index.type.lanes), f"getelementptr {stride}, {pointer}, {index}")


def _second_part(writer: Writer, places: Register, type: Type) -> Register:
    return writer.compute(places.type, f"getelementptr {element_name(type)}, {places}, i64 1")


def emit_load(writer: Writer, type: Type, pointer: Register, index: Register, mask: Register | None) -> Register:
    stored, place = stored_type(type), address(writer, pointer, index)
    if index.type.lanes > 1 and type.kind == "complex":
        parts = (_masked_load(writer, type.part, p, mask) for p in (place, _second_part(writer, place, type)))
        return join_parts(writer, *parts)
    if index.type.lanes > 1 or (mask and type.lanes > 1):
        value = _masked_load(writer, stored, place, mask)
    else:
        if mask:
            place = writer.compute(place.type, f"select {mask}, {place}, ptr @{ZEROS}")
        value = writer.compute(stored, f"load {type_name(stored)}, {place}, align {_alignment(writer, stored)}")
    return emit_cast(writer, value, type)


def _kept_apart(writer: Writer, value: Register) -> Register:
    """On x86, LLVM may fold a masked load into a masked operation, and later unfold it without its mask.

    That reads past the end of an array. A fence, which takes no instruction, prevents the folding.
    """
    type = value.type
    if spare := -type.size * type.lanes % (2 * FLOAT32.size) // type.size:  # only vectors of floats can be fenced
        padded = writer.shuffle(type.vector(type.lanes + spare), value, value, [*range(type.lanes), *[0] * spare])
        padded = _kept_apart(writer, padded)
        return writer.shuffle(type, padded, padded, range(type.lanes))
    floats = FLOAT32.vector(type.size * type.lanes // FLOAT32.size)
    bits = writer.compute(floats, f"bitcast {value} to {type_name(floats)}")
    fenced = writer.call(floats, f"llvm.arithmetic.fence.{suffix(floats)}", bits)
    return writer.compute(type, f"bitcast {fenced} to {type_name(type)}")


def _strided_places(writer: Writer, start: Register, stride: Register, lanes: int) -> list[Register]:
    steps = (writer.compute(start.type, f"mul nsw {stride}, {lane}") for lane in range(lanes))
    return [writer.compute(start.type, f"add nsw {start}, {step.name}") for step in steps]


def emit_strided_load(writer: Writer, type: Type, pointer: Register, start: Register, stride: Register) -> Register:
    """Lane by lane. With addresses so easy to find, that is several times faster than a gather."""
    places = _strided_places(writer, start, stride, type.lanes)
    return writer.assemble(type, [emit_load(writer, type.scalar, pointer, place, None) for place in places])


def emit_strided_store(writer: Writer, pointer: Register, value: Register, start: Register, stride: Register) -> None:
    for lane, place in enumerate(_strided_places(writer, start, stride, value.type.lanes)):
        emit_store(writer, pointer, place, writer.extract(value.type.scalar, value, lane), None)


def is_odd(writer: Writer, type: Type, index: Type) -> bool:
    """Whether LLVM would load a vector in several pieces, where one masked load could do."""
    fits = type.size >= 4 and type.kind != "complex" and type.lanes < writer.target.lanes(type.size)
    return writer.target.masked_memory and index.lanes == 1 and fits and type.lanes.bit_count() > 1


def emit_odd_load(writer: Writer, type: Type, pointer: Register, index: Register) -> Register:
    lanes = 1 << type.lanes.bit_length()
    flags = ", ".join(f"i1 {int(lane < type.lanes)}" for lane in range(lanes))
    wide = _masked_load(
        writer, type.vector(lanes), address(writer, pointer, index), Register(BOOL.vector(lanes), f"<{flags}>")
    )
    return writer.shuffle(type, wide, wide, range(type.lanes))


def _aligned(writer: Writer, place: Register, type: Type) -> str:
    return f"{type_name(place.type)} align {_alignment(writer, type)} {place.name}"


def _element_mask(writer: Writer, mask: Register | None, type: Type) -> Register:
    return writer.per_element(mask or constant(BOOL.vector(type.lanes), True), type)


def _masked_load(writer: Writer, type: Type, place: Register, mask: Register | None) -> Register:
    name = f"llvm.masked.{'gather' if place.type.lanes > 1 else 'load'}.{suffix(type)}.{suffix(place.type)}"
    rest = _element_mask(writer, mask, type), constant(type, 0)
    value = writer.call(type, name, place, *rest, written=[_aligned(writer, place, type), *map(str, rest)])
    return _kept_apart(writer, value) if place.type.lanes == 1 and writer.target.masked_memory else value


def emit_store(writer: Writer, pointer: Register, index: Register, value: Register, mask: Register | None) -> None:
    value, place = emit_cast(writer, value, stored_type(value.type)), address(writer, pointer, index)
    if index.type.lanes > 1 and value.type.kind == "complex":
        for side, places in enumerate((place, _second_part(writer, place, value.type))):
            _masked_store(writer, take_part(writer, value, side), places, mask)
    elif index.type.lanes > 1 or (mask and value.type.lanes > 1):
        _masked_store(writer, value, place, mask)
    else:
        if mask:
            place = writer.compute(place.type, f"select {mask}, {place}, ptr {writer.allocate(value.type)}")
        writer.do(f"store {value}, {place}, align {_alignment(writer, value.type)}")


def _masked_store(writer: Writer, value: Register, place: Register, mask: Register | None) -> None:
    name = f"llvm.masked.{'scatter' if place.type.lanes > 1 else 'store'}.{suffix(value.type)}.{suffix(place.type)}"
    mask = _element_mask(writer, mask, value.type)
    written = [str(value), _aligned(writer, place, value.type), str(mask)]
    writer.call(Type("void", 0), name, value, place, mask, written=written)


def emit_streaming_store(writer: Writer, pointer: Register, index: Register, value: Register) -> None:
    """The thread pool's atomic operations, which end every task, order these before any other thread's reads."""
    value, place = emit_cast(writer, value, stored_type(value.type)), address(writer, pointer, index)
    writer.do(f"store {value}, {place}, align {value.type.size * value.type.lanes}, !nontemporal !{{i32 1}}")
