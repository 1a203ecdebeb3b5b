"""Symbolic sizes, so that one compiled program serves every shape."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False)
class Size:
    """The length of a dimension. `example` is its value in the call being traced.

    Tracing unifies sizes that must be equal, and specializes on some. The entry checks both.
    """

    example: int
    _is_specialized: bool = field(default=False, repr=False)
    _unified: Size | None = field(default=None, repr=False)
    is_estimate: bool = False  # whether the example is a guess at a count of positions, which no decision may rest on

    @property
    def root(self) -> Size:
        """The one size that stands for all that were unified with this one."""
        size = self
        while size._unified is not None:
            size._unified = size._unified._unified or size._unified  # or a long program would make a long chain
            size = size._unified
        return size

    @property
    def constant(self) -> int | None:
        return self.example if self.root._is_specialized else None

    def specialize(self) -> int:
        self.root._is_specialized = True
        return self.example

    def unify(self, other: Size) -> None:
        assert self.example == other.example
        first, second = self.root, other.root
        if first is not second:
            first._is_specialized |= second._is_specialized
            second._unified = first


def constant_size(value: int) -> Size:
    return Size(value, _is_specialized=True)
