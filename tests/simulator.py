"""Runs a kernel's Loop, the very one that becomes PTX, with a GPU's meaning.

All the threads of the grid take each statement together, under a mask of those that reach it. A value is an array
with a row for each thread, or one for all, and a column for each lane of a vector. No outcome depends on this
order, because any two accesses that a GPU could run in either order are reported as a race.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from simulated_memory import Array, Clocks, DeviceFault, Pointer, Region

from sparsa.compiler.loop import loop_expressions as expressions
from sparsa.compiler.loop import statements
from sparsa.compiler.loop.device import WARP, written_pointers
from sparsa.compiler.loop.loop_expressions import Expression, Symbol
from sparsa.compiler.loop.statements import Block, Function
from sparsa.compiler.loop.types import Type, dtype_of


def simulate(kernel: Function, blocks: int, arguments: Sequence[Any]) -> None:
    """Each argument is a number, or a `Pointer`, or a flat array that is wholly defined."""
    grid, written = _Grid(blocks, kernel.threads), written_pointers(kernel.body)
    for symbol, argument in zip(kernel.parameters, arguments, strict=True):
        if isinstance(argument, np.ndarray):
            argument = Pointer(Region(symbol.name, argument), len(argument))
        grid.values[symbol] = argument if isinstance(argument, Pointer) else _constant(symbol.type, argument)
    # Memory that nothing writes has no races, and is most of what a kernel reads.
    regions = {symbol: value.region for symbol, value in grid.values.items() if isinstance(value, Pointer)}
    for region in regions.values():
        region.watch(any(regions.get(symbol) is region for symbol in written))
    with np.errstate(all="ignore"):
        grid.run(kernel.body, np.ones(blocks * kernel.threads, bool))


def _constant(type: Type, value: Any) -> Array:
    if type.is_integer:
        return np.full((1, type.lanes), int(value) % 2**64, np.uint64).astype(dtype_of(type))
    return np.full((1, type.lanes), value, dtype_of(type))


class _Grid:
    def __init__(self, blocks: int, threads: int) -> None:
        self.blocks, self.threads, self.clocks = blocks, threads, Clocks(blocks, threads)
        self.thread, self.block = self.clocks.ids % threads, self.clocks.ids // threads
        self.values: dict[Symbol, Any] = {}
        self.shared: dict[Symbol, Pointer] = {}
        self.broken: list[Array] = []  # for each open loop, the threads that have left it early

    def run(self, block: Block, active: Array) -> Array:
        """Gives the threads that reach the end of the block."""
        for statement in block if active.any() else ():
            if (remaining := self.statement(statement, active)) is not None and not (active := remaining).any():
                break
        return active

    def statement(self, statement: statements.Statement, active: Array) -> Array | None:
        match statement:
            case statements.Let(symbol, value):
                self.values[symbol] = self.value(value, active)
            case statements.Assign(symbol, value):
                self.values[symbol] = np.where(active[:, None], self.value(value, active), self.values[symbol])
            case statements.Local(symbol, count, shared):
                self.values[symbol] = self._shared(symbol, count) if shared else self._private(symbol, count)
            case statements.Store():
                self.store(statement, active)
            case statements.Evaluate(value):
                self.value(value, active)
            case statements.If(condition, body, otherwise):
                taken = self.value(condition, active)[:, 0]
                joined: Array = self.run(body, active & taken) | self.run(otherwise, active & ~taken)
                return joined
            case statements.For(counter, start, stop, step, body):
                self.values[counter], limit, stride = (self.value(bound, active) for bound in (start, stop, step))

                def advance() -> None:
                    self.values[counter] = self.values[counter] + stride

                return self.repeat(lambda _: self.values[counter] < limit, body, active, advance)
            case statements.While(condition, body):
                return self.repeat(lambda inside: self.value(condition, inside), body, active, lambda: None)
            case statements.Break() | statements.Return():
                if isinstance(statement, statements.Break):
                    self.broken[-1] |= active
                return np.zeros_like(active)
            case _:
                raise AssertionError(f"{type(statement).__name__} should have been lowered")
        return None

    def repeat(self, test: Callable[[Array], Array], body: Block, active: Array, advance: Callable[[], None]) -> Array:
        self.broken.append(np.zeros_like(active))
        while active.any():
            staying = test(active)[:, 0]
            self.broken[-1] |= active & ~staying
            active = self.run(body, active & staying)
            advance()
        return self.broken.pop()

    def _private(self, symbol: Symbol, count: int) -> Pointer:
        """It starts as all one bits, which are NaN, so that a value that was never set shows."""
        dtype, ids = dtype_of(symbol.type.element), self.clocks.ids
        data = np.full(len(ids) * count * dtype.itemsize, 1 if dtype.kind == "b" else 255, np.uint8).view(dtype)
        return Pointer(Region(symbol.name, data), count, base=ids * count)

    def _shared(self, symbol: Symbol, count: int) -> Pointer:
        if symbol not in self.shared:
            size = self.blocks * count
            region = Region(
                f"shared {symbol.name}", np.zeros(size, dtype_of(symbol.type.element)), np.zeros(size, bool)
            )
            region.watch(for_races=True)
            self.shared[symbol] = Pointer(region, count, base=self.block * count)
        return self.shared[symbol]

    def _access(self, kind: str, access: Any, lanes: int, active: Array) -> tuple[Region, Array, Array, Array]:
        pointer, index = self.value(access.pointer, active), self.value(access.index, active)
        mask = np.broadcast_to(active[:, None] & self.value(access.mask, active), (len(active), lanes))
        index = index if index.shape[1] == lanes else index + np.arange(lanes)
        threads, places = pointer.places(f"{kind}s", self.clocks, index, mask)
        pointer.region.touch(kind, self.clocks, threads, places)
        return pointer.region, mask, threads, places

    def store(self, store: statements.Store, active: Array) -> None:
        value = self.value(store.value, active)
        region, mask, _, places = self._access("write", store, store.value.type.lanes, active)
        region.data[places] = np.broadcast_to(value, mask.shape)[mask]
        if region.defined is not None:
            region.defined[places] = True

    def load(self, load: expressions.Load, active: Array) -> Array:
        region, mask, threads, places = self._access("read", load, load.type.lanes, active)
        if region.defined is not None and not (defined := region.defined[places]).all():
            reader = self.clocks.describe(threads[~defined][0])
            raise DeviceFault(
                f"{reader} reads element {places[~defined][0]} of {region.name}, which nothing has written"
            )
        result = np.zeros(mask.shape, region.data.dtype)
        result[mask] = region.data[places]
        return result

    def value(self, expression: Expression, active: Array) -> Any:
        match expression:
            case Symbol():
                return self.values[expression]
            case expressions.Constant(type, number):
                return _constant(type, number)
            case expressions.Sum(_, terms, offset):
                return sum((self.value(term, active) * weight for term, weight in terms), offset)
            case expressions.Load():
                return self.load(expression, active)
            case expressions.Shuffle(_, first, second, chosen):
                return np.hstack(np.broadcast_arrays(self.value(first, active), self.value(second, active)))[:, chosen]
            case expressions.Operation(type, name, operands):
                values = [self.value(operand, active) for operand in operands]
                if name in _PURE:
                    return _PURE[name](*values)
                return _TYPED[name](type, *values) if name in _TYPED else getattr(self, f"_{name}")(active, *values)
        raise AssertionError(expression)

    def _thread_index(self, active: Array) -> Any:
        return self.thread[:, None]

    def _block_index(self, active: Array) -> Any:
        return self.block[:, None]

    def _block_count(self, active: Array) -> Any:
        return np.full((1, 1), self.blocks)

    def _require_together(self, what: str, active: Array, width: int) -> None:
        teams = self.clocks.team(self.clocks.ids, width)
        arrived = np.bincount(teams[active], minlength=len(active))[teams]
        if (short := active & (arrived < width)).any():
            thread = int(np.argmax(short))
            who = self.clocks.describe(thread)
            raise DeviceFault(f"divergent {what}: {who} is one of only {arrived[thread]} of {width} to reach it")

    def _barrier(self, active: Array) -> None:
        self._group_barrier(active, np.array(self.threads))

    def _group_barrier(self, active: Array, width: Array) -> None:
        self._require_together("barrier", active, width.item())
        self.clocks.synchronise(width.item(), active)

    def _everyones(self, value: Array) -> Array:
        return np.broadcast_to(value, (len(self.thread), value.shape[1]))

    def _exchange(self, active: Array, value: Array, distance: Array, width: Array) -> Any:
        self._require_together("shuffle", active, int(width.flat[0]))
        if distance.flat[0] >= width.flat[0]:
            raise DeviceFault(f"a shuffle reads {distance.flat[0]} threads away, outside its group of {width.flat[0]}")
        partners = self.block * self.threads + (self.thread ^ distance.flat[0])
        return self._everyones(value)[np.where(active, partners, 0)]

    def _atomic_minimum(self, active: Array, pointer: Pointer, value: Array) -> None:
        threads, places = pointer.places("updates", self.clocks, np.zeros((1, 1), np.int64), active[:, None])
        pointer.region.touch("atomic", self.clocks, threads, places)
        np.minimum.at(pointer.region.data, places, self._everyones(value)[active, 0])

    def _aligned(self, active: Array, pointer: Pointer, size: Array) -> Pointer:
        region, base = pointer.region, np.reshape(pointer.base, (-1, 1))
        if (active[:, None] & ((region.address + (base + pointer.offset) * region.data.itemsize) % size != 0)).any():
            raise DeviceFault(f"misaligned: a vector of {size.item()} bytes in {region.name}")
        return pointer

    def _matrix_product(self, active: Array, left: Array, right: Array, totals: Array) -> Array:
        """With the fragments that the PTX manual gives for `mma.m16n8k16` on 16-bit floats, and `m16n8k8` on `tf32`."""
        self._require_together("mma", active, WARP)
        lane, element = np.arange(WARP)[:, None], np.arange(8)
        group, within = lane >> 2, lane % 4
        left_rows = np.where((element < 2) | ((element >= 4) & (element < 6)), group, group + 8)
        left_columns = within * 2 + (element & 1) + np.where(element >= 4, 8, 0)
        right_rows = (within * 2 + (element & 1) + np.where(element >= 2, 8, 0))[:, :4]
        if left.dtype == np.float32:
            left, right = ((own.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32) for own in (left, right))
            left_rows = np.where(element % 2 == 0, group, group + 8)[:, :4]
            left_columns = np.where(element < 2, within, within + 4)[:, :4]
            right_rows = np.where(element == 0, within, within + 4)[:, :2]
        rows, columns = np.where(element < 2, group, group + 8)[:, :4], (within * 2 + (element & 1))[:, :4]
        first, second, third = (self._everyones(v)[active].reshape(-1, WARP, v.shape[1]) for v in (left, right, totals))
        a, b = np.zeros((len(first), 16, 16), np.float32), np.zeros((len(first), 16, 8), np.float32)
        a[:, left_rows, left_columns], b[:, right_rows, group] = first, second
        result = np.zeros((len(active), 4), np.float32)
        result[active] = ((a @ b)[:, rows, columns] + third).reshape(-1, 4)
        return result


def _divide(dividend: Array, divisor: Array) -> Any:
    return dividend / divisor if dividend.dtype.kind == "f" else (dividend - np.fmod(dividend, divisor)) // divisor


def _cast(type: Type, value: Array) -> Array:
    return (value if type.kind in ("complex", "bool") else value.real).astype(dtype_of(type))


def _complex(type: Type, real: Array, imaginary: Array) -> Array:
    return np.stack(np.broadcast_arrays(real, imaginary), -1).view(dtype_of(type))[..., 0]


_PURE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "minimum", "maximum", "copysign")},
    **{name: getattr(np, name) for name in ("less", "less_equal", "equal", "not_equal")},
    **{name: getattr(np, name) for name in ("absolute", "sqrt", "floor", "ceil")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"unfused_{name}": getattr(np, name) for name in ("add", "subtract")},
    "divide": _divide,
    "remainder": np.fmod,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "negate": np.negative,
    "real": np.real,
    "imaginary": np.imag,
    "truncate": np.trunc,
    "round": np.rint,
    "select": np.where,
    "unpredictable_select": np.where,
    "rarely": lambda condition: condition,
    "assume": lambda condition: None,
    "any": lambda value: value.any(axis=1, keepdims=True),
    "least_lane": lambda value: value.min(axis=1, keepdims=True),
    "greatest_lane": lambda value: value.max(axis=1, keepdims=True),
    "offset": lambda pointer, index: pointer._replace(offset=pointer.offset + index),
}
_TYPED: dict[str, Callable[..., Any]] = {
    "cast": _cast,
    "complex": _complex,
    "reinterpret": lambda type, value: value.view(dtype_of(type)),
    "splat": lambda type, value: np.repeat(value, type.lanes, axis=1),
    "ramp": lambda type: np.arange(type.lanes, dtype=dtype_of(type))[None],
    "strided": lambda type, start, stride: start + stride * np.arange(type.lanes),
}
