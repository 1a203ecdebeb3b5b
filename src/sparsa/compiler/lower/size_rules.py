"""Works out the sizes that follow from others, and checks their limits, each as soon as the program can."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sparsa.backends.cpu.runtime.entry import Entry
from sparsa.compiler.formats.format import parts_of
from sparsa.compiler.loop.loop_expressions import ZERO, Expression, binary, equal, maximum, select
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.notation.expressions import Structure
from sparsa.compiler.notation.presence import deciding_depth
from sparsa.compiler.notation.sizes import Size

Rule = tuple[Size, str, tuple[Size, Size] | Structure]
Limit = tuple[Size, int, int]


def bind_size(entry: Entry, frame: Frame, size: Size, value: Expression) -> None:
    if frame.knows(size):
        entry.require(equal(value, frame.size(size)))
    else:
        frame.sizes[size.root] = value


class Sizes:
    def __init__(self, entry: Entry, frame: Frame, rules: Sequence[Rule], limits: Sequence[Limit]) -> None:
        self._entry, self._frame = entry, frame
        self._rules, self._limits = list(rules), list(dict.fromkeys(limits))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is learnt in a loop's body is forgotten after it."""
        before = self._rules, self._limits, dict(self._frame.sizes)
        yield
        self._rules, self._limits, self._frame.sizes = before

    def derive(self, after_work: bool = True) -> None:
        frame = self._frame
        while ready := [rule for rule in self._rules if self._is_ready(rule[2])]:
            if after_work:  # a kernel that failed leaves sizes that mean nothing
                self._entry.raise_if_failed()
            self._rules, after_work = [rule for rule in self._rules if rule not in ready], False
            for size, operation, operands in ready:
                bind_size(self._entry, frame, size, frame.builder.let(self._value(operation, operands), "size"))
        for size, low, high in self._limits:
            if frame.knows(size):
                self._entry.require((frame.size(size) >= low) & (frame.size(size) <= high))
        self._limits = [limit for limit in self._limits if not frame.knows(limit[0])]

    def _is_ready(self, operands: tuple[Size, Size] | Structure) -> bool:
        if isinstance(operands, Structure):
            return any(operand.structure is operands for operand in self._frame.buffers)
        return self._frame.knows(*operands)

    def _value(self, operation: str, operands: tuple[Size, Size] | Structure) -> Expression:
        frame = self._frame
        if isinstance(operands, Structure):
            owner = next(operand for operand in frame.buffers if operand.structure is operands)
            depths = (deciding_depth(format) - 1 for format in parts_of(owner.format))
            return sum((part.levels[depth].size for part, depth in zip(frame.buffers[owner].parts, depths)), ZERO)
        return derived_size(operation, *map(frame.size, operands))


def derived_size(operation: str, left: Expression, right: Expression) -> Expression:
    if operation != "floor_divide":
        return binary(operation, left, right)
    right = maximum(right, 1)  # a limit declines any other divisor, but only after this has run
    return (left - select(left < 0, right - 1, 0)) // right
