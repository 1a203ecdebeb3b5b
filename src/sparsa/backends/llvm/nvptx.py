"""NVIDIA GPUs: Loop kernels as PTX, which the driver compiles when it loads them."""

from collections.abc import Callable

import llvmlite

from sparsa.backends.llvm.casts import emit_cast
from sparsa.backends.llvm.llvm_lock import using_llvm
from sparsa.backends.llvm.loads_and_stores import address, emit_load, emit_store, stored_type
from sparsa.backends.llvm.machine import optimize, shared_machine
from sparsa.backends.llvm.module import FunctionEmitter
from sparsa.backends.llvm.target import Target
from sparsa.backends.llvm.writer import Register, Writer, constant, type_name
from sparsa.compiler.loop import statements
from sparsa.compiler.loop.device import WARP, written_pointers
from sparsa.compiler.loop.loop_expressions import Constant, Expression, Load, Operation, Symbol, known
from sparsa.compiler.loop.loop_verifier import verify
from sparsa.compiler.loop.statements import Function, Module
from sparsa.compiler.loop.types import BOOL, FLOAT32, INDEX, INT32, UINT32, UINT64, VOID, Type
from sparsa.errors import MissingExtraError, SparsaValueError

TRIPLE = "nvptx64-nvidia-cuda"
# PTX runs on every later GPU too. Each has the oldest PTX version that names it, so that old drivers load it.
PROCESSORS = {"sm_80": 70, "sm_86": 71, "sm_87": 74, "sm_89": 78, "sm_90": 78}
VECTOR_BYTES = 16
_LEAST_LLVMLITE = 0, 48
# By the type of the factors: the end of the intrinsic's name, and the type of each of its registers.
_MATRIX_PRODUCTS = {
    Type("float", 16): ("m16n8k16.row.col.f32.f32", "<2 x half>"),
    Type("bfloat", 16): ("m16n8k16.row.col.bf16", "i32"),
    FLOAT32: ("m16n8k8.row.col.tf32", "i32"),
}


def device_target(name: str) -> Target:
    if name not in PROCESSORS:
        raise SparsaValueError(f"unknown target {name!r}; the GPU targets are {', '.join(PROCESSORS)}")
    return Target(TRIPLE, name, f"+ptx{PROCESSORS[name]}", VECTOR_BYTES, 16, False, "", cache_bytes=1 << 17)


def kernels_to_llvm(text: str, target: Target) -> str:
    with using_llvm():
        return str(optimize(text, target))


def to_ptx(text: str, target: Target) -> str:
    if tuple(map(int, llvmlite.__version__.split(".")[:2])) < _LEAST_LLVMLITE:
        raise MissingExtraError(f"llvmlite {llvmlite.__version__} writes wrong code for GPUs; upgrade it")
    with using_llvm():
        return str(shared_machine(target).emit_assembly(optimize(text, target)))


def emit_kernels(module: Module, target: Target) -> str:
    """As LLVM IR. They must be vectorized already."""
    verify(module)
    declarations: dict[str, str] = {}
    kernels = [_Kernel(target, declarations).emit(function) for function in module.functions]
    return "\n".join([*declarations.values(), *kernels])


def _alignment(pointer: Expression) -> int | None:
    return known(pointer.operands[1]) if isinstance(pointer, Operation) and pointer.name == "aligned" else None


class _Kernel(FunctionEmitter):
    def distinct(self, function: Function) -> set[Symbol]:
        """LLVM takes `noalias` to mean that no other thread writes there either, and moves loads across barriers."""
        return super().distinct(function) - written_pointers(function.body)

    def header(self, function: Function, parameters: str) -> str:
        # Without the second, ptxas spills registers to make room for more blocks.
        limits = f'"nvvm.maxntid"="{function.threads}" "nvvm.minctasm"="1"'
        return f"define ptx_kernel void @{function.name}({parameters}) nounwind {limits}"

    def statement(self, statement: statements.Statement) -> None:
        writer = self.writer
        match statement:
            case statements.Local(symbol, count, shared=True):
                name, element = f"shared{len(writer.declarations)}", type_name(stored_type(symbol.type.element))
                writer.declarations[name] = (
                    f"@{name} = internal addrspace(3) global [{count} x {element}] undef, align 16"
                )
                self.values[symbol] = writer.compute(symbol.type, f"addrspacecast ptr addrspace(3) @{name} to ptr")
            case statements.Store(pointer, index, value) if size := _alignment(pointer):
                place = address(writer, self.value(pointer), self.value(index))
                writer.do(
                    f"store {emit_cast(writer, self.value(value), stored_type(value.type))}, {place}, align {size}"
                )
            case statements.Store(pointer, index, value, mask) if value.type.lanes == 1 and _varies(mask):
                operands = self.value(pointer), self.value(index), self.value(value)
                self._only_if(mask, lambda: emit_store(writer, *operands, None))
            case _:
                super().statement(statement)

    def _only_if(self, mask: Expression, emit: Callable[[], None]) -> None:
        """A branch becomes a predicate, where a choice of addresses would hide which memory is meant."""
        then, after = self.writer.fresh(), self.writer.fresh()
        self.end(f"br {self.value(mask)}, label %{then}, label %{after}", then)
        emit()
        self.end(f"br label %{after}", after)

    def value(self, expression: Expression) -> Register:
        writer = self.writer
        match expression:
            case Operation(type, name, operands) if name in _OPERATIONS:
                return _OPERATIONS[name](writer, type, *map(self.value, operands))
            case Load(type, pointer, index) if size := _alignment(pointer):
                stored, place = stored_type(type), address(writer, self.value(pointer), self.value(index))
                return emit_cast(
                    writer, writer.compute(stored, f"load {type_name(stored)}, {place}, align {size}"), type
                )
            case Load(type, pointer, index, mask) if type.lanes == 1 and _varies(mask):
                cell, base, position = writer.allocate(type), self.value(pointer), self.value(index)
                writer.do(f"store {constant(type, 0)}, ptr {cell}")
                self._only_if(
                    mask, lambda: writer.do(f"store {emit_load(writer, type, base, position, None)}, ptr {cell}")
                )
                return writer.compute(type, f"load {type_name(type)}, ptr {cell}")
        return super().value(expression)


def _varies(mask: Expression) -> bool:
    return not (isinstance(mask, Constant) and mask.value)


def _special(name: str) -> Callable[[Writer, Type], Register]:
    return lambda writer, type: emit_cast(writer, writer.call(UINT32, f"llvm.nvvm.read.ptx.sreg.{name}.x"), INDEX)


def _members(writer: Writer, width: Register) -> Register:
    """The mask of this thread's group within its warp."""
    count = int(width.name)
    if count == WARP:
        return constant(UINT32, -1)
    first = writer.compute(UINT32, f"and {writer.call(UINT32, 'llvm.nvvm.read.ptx.sreg.tid.x')}, {WARP - count}")
    return writer.compute(UINT32, f"shl i32 {(1 << count) - 1}, {first.name}")


def _exchange(writer: Writer, type: Type, value: Register, distance: Register, width: Register) -> Register:
    """A shuffle moves 32 bits."""
    if type.lanes > 1:
        lanes = [writer.extract(type.scalar, value, lane) for lane in range(type.lanes)]
        return writer.assemble(type, [_exchange(writer, type.scalar, lane, distance, width) for lane in lanes])
    rest = constant(INT32, int(distance.name)), constant(INT32, WARP - 1)

    def moved(word: Register) -> Register:
        return writer.call(UINT32, "llvm.nvvm.shfl.sync.bfly.i32", _members(writer, width), word, *rest)

    if type.bits == 64:
        words = _bits(writer, _bits(writer, value, UINT64), UINT32.vector(2))
        return _bits(
            writer, writer.assemble(words.type, [moved(writer.extract(UINT32, words, n)) for n in (0, 1)]), type
        )
    whole = BOOL if type == BOOL else Type("uint", type.bits)
    return _bits(writer, emit_cast(writer, moved(emit_cast(writer, _bits(writer, value, whole), UINT32)), whole), type)


def _bits(writer: Writer, value: Register, type: Type) -> Register:
    return writer.compute(type, f"bitcast {value} to {type_name(type)}")


def _matrix_product(writer: Writer, type: Type, left: Register, right: Register, totals: Register) -> Register:
    (shape, word), result, arguments = _MATRIX_PRODUCTS[left.type.scalar], "{float, float, float, float}", []
    for fragment in left, right:
        words = _bits(writer, fragment, UINT32.vector(fragment.type.lanes * fragment.type.bits // 32))
        for number in range(words.type.lanes):
            own = writer.extract(UINT32, words, number)
            if left.type.bits == 32:
                own = writer.call(UINT32, "llvm.nvvm.f2tf32.rna", _bits(writer, own, FLOAT32))
            arguments.append(f"{word} {writer.compute(UINT32, f'bitcast {own} to {word}').name}")
    arguments += (str(writer.extract(FLOAT32, totals, number)) for number in range(4))
    name = f"llvm.nvvm.mma.{shape}"
    writer.declarations[name] = f"declare {result} @{name}({', '.join([word] * 6 + ['float'] * 4)})"
    # LLVM's own declaration is not convergent, which would let it move the call into a branch that only some take.
    returned = writer.compute(type, f"call {result} @{name}({', '.join(arguments)}) convergent")
    return writer.assemble(
        type, [writer.compute(FLOAT32, f"extractvalue {result} {returned.name}, {n}") for n in range(4)]
    )


def _atomic_minimum(writer: Writer, type: Type, pointer: Register, value: Register) -> Register:
    operation = "min" if value.type.is_signed else "umin"
    return writer.compute(value.type, f'atomicrmw {operation} {pointer}, {value} syncscope("device") monotonic')


_OPERATIONS: dict[str, Callable[..., Register]] = {
    "thread_index": _special("tid"),
    "block_index": _special("ctaid"),
    "block_count": _special("nctaid"),
    "barrier": lambda writer, _: writer.call(VOID, "llvm.nvvm.barrier.cta.sync.aligned.all", constant(INT32, 0)),
    "group_barrier": lambda writer, _, width: writer.call(VOID, "llvm.nvvm.bar.warp.sync", _members(writer, width)),
    "exchange": _exchange,
    "matrix_product": _matrix_product,
    "atomic_minimum": _atomic_minimum,
    "aligned": lambda writer, type, pointer, size: pointer,
}
