"""What the kernels of one program share: its builder, sizes, buffers and status."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from sparsa.backends.cpu.runtime.failures import Status
from sparsa.backends.llvm.target import Target
from sparsa.compiler.loop.loop_expressions import TRUE, ZERO, Constant, Expression, Value, as_index, product
from sparsa.compiler.loop.types import Type
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.nest import Prefetch
from sparsa.storage.handle import PartView

_LARGEST_LOCAL_BYTES = 1 << 14


@dataclass(frozen=True, eq=False, slots=True)
class Positions(Expression):
    """Stands for the coordinates of a level where each equals its position. No array holds them."""

    def __getitem__(self, index: Value) -> Expression:  # type: ignore[override]
        return as_index(index)


class Buffer(NamedTuple):
    """An operand at run time. `values` is its data, itself if it is a scalar, or None if it is all ones."""

    values: Expression | None
    strides: tuple[Expression, ...] = ()  # of a plain array, in elements
    parts: tuple[PartView, ...] = ()

    @property
    def data(self) -> Expression:
        assert self.values is not None
        return self.values

    @property
    def arrays(self) -> list[Expression]:
        """Its values and index arrays."""
        levels = (level for part in self.parts for level in part.levels)
        indices = [array for level in levels for array in (level.offsets, level.lengths, level.coordinates)]
        return indices if self.values is None else [self.values, *indices]


class Frame:
    def __init__(self, status: Status, target: Target) -> None:
        self.builder = status.builder
        self.status = status
        self.target = target
        self.sizes: dict[Size, Expression] = {}
        self.buffers: dict[Operand, Buffer] = {}
        self.owned: list[Expression] = []  # allocations that are still to be released or handed over
        self.places: dict[Operand, Expression] = {}  # where a loop wants its body's results, to spare their buffers
        self.prefetching: dict[Prefetch, Expression] = {}  # whether each is worth it in this call
        self.gathers = True  # False within the copy of a stage's loops that does without
        self.footprint = ZERO  # the bytes of the arrays that the kernel at hand touches
        self._kernels = 0

    def knows(self, *sizes: Size) -> bool:
        """A size that depends on a pattern is not known until that is built."""
        return all(size.constant is not None or size.root in self.sizes for size in sizes)

    def size(self, size: Size) -> Expression:
        return self.sizes[size.root] if size.constant is None else as_index(size.constant)

    def shape(self, operand: Operand) -> tuple[Expression, ...]:
        return tuple(map(self.size, operand.shape))

    def packed_strides(self, operand: Operand) -> tuple[Expression, ...]:
        strides, stride = {}, as_index(1)
        for dimension in reversed(operand.order):
            strides[dimension] = stride
            stride *= self.size(operand.shape[dimension])
        return tuple(strides[dimension] for dimension in range(len(operand.shape)))

    def part(self, operand: Operand, part: int) -> PartView:
        """The index arrays of a composite's part, or of any other operand."""
        parts = self.buffers[operand].parts
        return parts[part if len(parts) > 1 else 0]

    def slots(self, operand: Operand) -> Expression:
        """How many values an operand holds, padding included."""
        if operand.structure is None:
            return product(self.shape(operand))
        return sum((part.slots for part in self.buffers[operand].parts), as_index(0))

    def allocate(self, element: Type, shape: Sequence[Value], name: str) -> Expression:
        """A buffer that lasts between kernels. It is null if this or anything before it has failed."""
        buffer = self.builder.variable(Constant(element.pointer, 0), name)
        with self.builder.when(self.status.ok):
            self.builder.assign(buffer, self.status.allocate(element, shape, name))
        self.owned.append(self.builder.let(buffer, name))
        return self.owned[-1]

    def release(self, buffer: Expression) -> None:
        self.status.release(buffer)
        self.disown(buffer)

    def disown(self, buffer: Expression) -> None:
        self.owned = [other for other in self.owned if other is not buffer]

    @contextmanager
    def kernel(self, checks_status: bool = True) -> Iterator[None]:
        self._kernels += 1
        with (
            self.builder.when(self.status.ok if checks_status else TRUE),
            self.builder.kernel(f"kernel{self._kernels}"),
        ):
            yield

    @contextmanager
    def scratch(self, element: Type, shape: Sequence[Expression], name: str) -> Iterator[Expression]:
        """A temporary inside a kernel, with a vector's worth of slack at its end."""
        count, slack = product(shape), self.target.vector_bytes
        if isinstance(count, Constant) and isinstance(count.value, int):
            if count.value * element.size <= _LARGEST_LOCAL_BYTES:
                yield self.builder.local(element, count.value + slack, name)
                return
        with self.status.temporary(element, shape, name, slack) as buffer:
            yield buffer
