"""What the kernels of one program share: its builder, sizes, buffers and status."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from sparsa import heuristics
from sparsa.backends.cpu.runtime.failures import Status
from sparsa.backends.cpu.runtime.threads import count_tasks, even_share
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import LevelView
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Constant,
    Expression,
    Value,
    as_index,
    offset,
    product,
)
from sparsa.compiler.loop.types import Type, type_of
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.nest import Prefetch
from sparsa.compiler.schedule.space import LevelIterator
from sparsa.storage.handle import PartView


@dataclass(eq=False, slots=True)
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
        self.distances: dict[Prefetch, Expression] = {}  # and how far it looks ahead
        self.rooms_for_copies: dict[Operand, Expression] = {}  # where each thread realigns an operand, unless null
        self.gathers = False  # whether this copy of a stage's loops counts on fast masked gathers
        self.may_share = TRUE  # whether other threads are free to take a kernel's tasks
        self.turns = 1  # of the rolled loop around the kernel at hand, whose operands evict each other
        self.footprint = ZERO  # the bytes of the arrays that the kernel at hand touches
        self.longest_row = math.inf  # of any sparse level, if the program is only for patterns that are known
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

    def level(self, iterator: LevelIterator, part: int) -> LevelView:
        return self.part(iterator.operand, part).levels[iterator.depth]

    def value_count(self, operand: Operand) -> Expression:
        """How many values an operand holds, padding included."""
        if operand.structure is None:
            return product(self.shape(operand))
        return sum((part.value_count for part in self.buffers[operand].parts), as_index(0))

    def allocate(self, element: Type, shape: Sequence[Value], name: str) -> Expression:
        """A buffer that lasts between kernels. It is null if this or anything before it has failed."""
        buffer = self.builder.variable(Constant(element.pointer, 0), name)
        with self.builder.when(self.status.ok):
            self.builder.assign(buffer, self.status.allocate(element, shape, name))
        self.owned.append(self.builder.let(buffer, name))
        return self.owned[-1]

    def allocate_array(self, operand: Operand) -> Expression:
        """Gives a plain result its buffer."""
        values = self.allocate(type_of(operand.dtype), self.shape(operand), operand.name)
        self.buffers[operand] = Buffer(values, self.packed_strides(operand))
        return values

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
    def shares(self, count: Expression, cycles: int) -> Iterator[tuple[Expression, Expression]]:
        """A kernel whose tasks each take an even share of a range. `cycles` is the work for one element."""
        builder = self.builder
        with self.kernel():
            count = builder.let(count, "count")
            tasks = builder.let(count_tasks(count * cycles, count, 1), "tasks")
            with builder.parallel(tasks) as task:
                yield builder.let(even_share(count, task, tasks)), builder.let(even_share(count, task + 1, tasks))

    @contextmanager
    def each(self, name: str, count: Expression) -> Iterator[Expression]:
        """A kernel whose body runs once for each place up to `count`, in any order."""
        with self.shares(count, 4) as (start, stop), self.builder.loop(start, stop, name=name) as place:
            yield place

    def copy(self, target: Expression, source: Expression, count: Expression) -> None:
        with self.shares(count, 1) as (start, stop):
            size = (stop - start) * target.type.element.size
            self.builder.copy_bytes(offset(target, start), offset(source, start), size)

    @contextmanager
    def scratch(self, element: Type, shape: Sequence[Expression], name: str) -> Iterator[Expression]:
        """A temporary inside a kernel, with a vector's worth of slack at its end."""
        count, slack = product(shape), self.target.vector_bytes
        if isinstance(count, Constant) and isinstance(count.value, int):
            if count.value * element.size <= heuristics.LARGEST_LOCAL_BYTES:
                yield self.builder.local(element, count.value + slack, name)
                return
        with self.status.temporary(element, shape, name, slack) as buffer:
            yield buffer
