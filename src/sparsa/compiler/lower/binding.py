"""Binds a program's arguments and sizes, for any backend. A derived size is bound as soon as it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sparsa.compiler.boundary import Interface
from sparsa.compiler.formats.format import parts_of
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    ZERO,
    Expression,
    binary,
    equal,
    maximum,
    select,
)
from sparsa.compiler.loop.types import INDEX, Type
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.notation.expressions import Operand, Structure
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.notation.sizes import Size
from sparsa.storage.handle import read_parts


class Binder:
    """A backend says how a call is declined, and how its arguments' words are read."""

    def __init__(self, frame: Frame, interface: Interface) -> None:
        self.frame, self.interface = frame, interface
        self._rules, self._limits = list(interface.rules), list(dict.fromkeys(interface.limits))

    def require(self, condition: Expression) -> None:
        """Declines the call unless this holds."""
        raise NotImplementedError

    def leave_if_failed(self) -> None:
        """A kernel that failed leaves sizes that mean nothing."""

    def bind_size(self, size: Size, value: Expression) -> None:
        if self.frame.knows(size):
            self.require(equal(value, self.frame.size(size)))
        else:
            self.frame.sizes[size.root] = value

    def bind_array(
        self, operand: Operand, data: Expression, shape: Sequence[Expression], strides: Sequence[Expression]
    ) -> None:
        """The `strides`, in elements, count only as far as the operand's layout leaves them open."""
        for size, value in zip(operand.shape, shape):
            self.bind_size(size, value)
        steps = list(self.frame.packed_strides(operand) if operand.strides == "packed" else strides)
        if operand.strides == "unit":
            steps[operand.order[-1]] = ONE
        self.frame.buffers[operand] = Buffer(data, tuple(steps))

    def bind_tensor(self, operand: Operand, values: Expression | None, read: Callable[[str, Type], Expression]) -> None:
        """`read` gives the words of its pattern's handle in turn, from the shape on."""
        for size in operand.shape:
            self.bind_size(size, read("size", INDEX))
        self.frame.buffers[operand] = Buffer(values, (), read_parts(read, operand.format, self.frame.shape(operand)))

    @contextmanager
    def size_scope(self) -> Iterator[None]:
        """What is learnt in a loop's body is forgotten after it."""
        before = self._rules, self._limits, dict(self.frame.sizes)
        yield
        self._rules, self._limits, self.frame.sizes = before

    @contextmanager
    def without_rules(self) -> Iterator[None]:
        """A scope in which no size is derived, since a task cannot decline the call."""
        with self.size_scope():
            self._rules, self._limits = [], []
            yield

    def derive_sizes(self, after_work: bool = True) -> None:
        frame = self.frame
        while ready := [rule for rule in self._rules if self._is_ready(rule.operands)]:
            if after_work:
                self.leave_if_failed()
            self._rules, after_work = [rule for rule in self._rules if rule not in ready], False
            for size, operation, operands in ready:
                self.bind_size(size, self.named(self._value(operation, operands)))
        for size, low, high in self._limits:
            if frame.knows(size):
                self.require((frame.size(size) >= low) & (frame.size(size) <= high))
        self._limits = [limit for limit in self._limits if not frame.knows(limit[0])]

    def named(self, size: Expression) -> Expression:
        return self.frame.builder.let(size, "size")

    def _is_ready(self, operands: tuple[Size, Size] | Structure) -> bool:
        if isinstance(operands, Structure):
            return any(operand.structure is operands for operand in self.frame.buffers)
        return self.frame.knows(*operands)

    def _value(self, operation: str, operands: tuple[Size, Size] | Structure) -> Expression:
        frame = self.frame
        if isinstance(operands, Structure):
            owner = next(operand for operand in frame.buffers if operand.structure is operands)
            depths = (deciding_depth(format) - 1 for format in parts_of(owner.format))
            return sum((part.levels[depth].size for part, depth in zip(frame.buffers[owner].parts, depths)), ZERO)
        return _derived_size(operation, *map(frame.size, operands))


def _derived_size(operation: str, left: Expression, right: Expression) -> Expression:
    if operation != "floor_divide":
        return binary(operation, left, right)
    right = maximum(right, 1)  # a limit declines any other divisor, but only after this has run
    return (left - select(left < 0, right - 1, 0)) // right
