"""The sizes of a stored program. Whatever a step assumes of them, the compiled program checks on every call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sparsa.compiler.formats.format import parts_of
from sparsa.compiler.graph.nodes import SizeRule
from sparsa.compiler.notation.expressions import Access, Operand, everywhere
from sparsa.compiler.notation.presence import deciding_depth, pattern_root
from sparsa.compiler.notation.sizes import Size, constant_size
from sparsa.errors import SparsaValueError
from sparsa.exporting.schema import LARGEST_SIZE, require, typed
from sparsa.tracing.number_tracers import derived_size
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import count_positions

MISFIT = "the arguments' sizes do not suit the exported program"
_TEXTS = {"add": "({} + {})", "subtract": "({} - {})", "multiply": "({} * {})", "floor_divide": "({} // {})"}
_TEXTS |= {"minimum": "min({}, {})", "maximum": "max({}, {})"}
_LONGEST_TEXT = 120


class Sizes:
    """Each size comes from an input or from earlier sizes, so that no check can wait for ever on another.

    The count of a pattern that the program builds is only guessed while tracing, and so is what follows from it.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._graph = trace, trace.graph
        self.texts: dict[Size, str] = {}  # for messages
        self._named: dict[str, Size] = {}
        self._guessed: set[Size] = set()
        self._positions: dict[object, Size] = {}
        self._limited: set[tuple[Size, int, int]] = set()

    def __getitem__(self, name: Any) -> Size:
        if type(name) is str:
            require(name in self._named, "a size is used before it is known")
            return self._named[name]
        require(abs(typed(name, int)) <= LARGEST_SIZE, "a size is out of range")
        return constant_size(name)

    def extent(self, name: Any) -> Size:
        """A size that counts something."""
        return self.limit(self[name], 0, LARGEST_SIZE)

    def bind(self, name: Any, size: Size) -> None:
        if type(name) is str and name not in self._named:
            self._named[name] = size
        else:
            self.equate(self[name], size)

    def _told(self, size: Size) -> str:
        return f"{self.texts.get(size, 'a size')} is {size.example}"

    def equate(self, one: Size, other: Size) -> None:
        if one.root is other.root:
            return
        if one in self._guessed or other in self._guessed:
            self.limit(self.derived("subtract", one, other), 0, 0)
        elif one.example != other.example:
            wanted = f"{self.texts[one]}, which is {one.example}" if one in self.texts else one.example
            raise SparsaValueError(f"{MISFIT}: {self._told(other)}, and must equal {wanted}")
        else:
            one.unify(other)

    def limit(self, size: Size, least: int, most: int) -> Size:
        if size not in self._guessed and not least <= size.example <= most:
            bound = f"at least {least}" if size.example < least else f"at most {most}"
            raise SparsaValueError(f"{MISFIT}: {self._told(size)}, and must be {bound}")
        if size.constant is None and (limit := (size, least, most)) not in self._limited:
            self._limited.add(limit)
            self._graph.limits.append(limit)
        return size

    def derived(self, operation: str, left: Size, right: Size) -> Size:
        if operation == "floor_divide":
            self.limit(right, 1, 2**63 - 1)
        size = derived_size(self._trace, operation, left, right)
        texts = [self.texts.get(own, str(own.example)) for own in (left, right)]
        if len(text := _TEXTS[operation].format(*texts)) <= _LONGEST_TEXT and size.constant is None:
            self.texts.setdefault(size, text)
        if abs(size.example) > LARGEST_SIZE:
            raise SparsaValueError(f"{MISFIT}: a size overflows")
        if not self._guessed.isdisjoint((left, right)):
            self._guessed.add(size)
        return size

    def product(self, sizes: Sequence[Size]) -> Size:
        """Of extents. A call is declined if it would overflow, which could make unequal counts look equal."""
        total = sizes[0] if sizes else constant_size(1)
        for size in sizes[1:]:
            if total.constant is None or size.constant is None:
                large, small = (size, total) if total.constant is not None else (total, size)
                room = self.derived("floor_divide", self[LARGEST_SIZE], self.derived("maximum", small, self[1]))
                self.limit(self.derived("subtract", room, large), 0, LARGEST_SIZE)
            total = self.derived("multiply", total, size)
        return total

    def positions(self, operand: Operand, guess: int = 1) -> Size:
        """Of the last level that decides which entries are stored."""
        structure, graph = operand.structure, self._graph
        if structure is None or not operand.is_sparse:
            raise SparsaValueError("the entries of a dense value are counted")
        if structure not in self._positions:
            example = graph.examples.get(structure)
            size = self._positions[structure] = Size(count_positions(example) if example else guess)
            self._guessed.update([] if example else [size])
            graph.size_rules.append(SizeRule(size, "positions", structure))
            graph.measured.append(pattern_root(Access(operand, everywhere(operand))).operand)
        return self._positions[structure]

    def value_count(self, operand: Operand) -> Size:
        if not operand.is_sparse:
            return self.product(operand.shape)
        blocks = {part.coordinates[deciding_depth(part) :] for part in parts_of(operand.format)}
        require(len(blocks) == 1, "the parts of a tensor have different blocks")
        return self.product([self.positions(operand), *(operand.shape[c.base.dimension] for c in blocks.pop())])
