"""Symbolic sizes, so that one compiled program serves every shape."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(eq=False)
class Size:
    """The length of a dimension. `example` is its value in the call being traced.

    Tracing joins sizes that must be equal and pins those that are specialised on. The entry checks both.
    """

    example: int
    _pinned: bool = field(default=False, repr=False)
    _joined: Size | None = field(default=None, repr=False)

    @property
    def root(self) -> Size:
        """The one size that stands for all that were joined with this one."""
        size = self
        while size._joined is not None:
            size._joined = size._joined._joined or size._joined  # or a long program would make a long chain
            size = size._joined
        return size

    @property
    def constant(self) -> int | None:
        return self.example if self.root._pinned else None

    def pin(self) -> int:
        self.root._pinned = True
        return self.example

    def join(self, other: Size) -> None:
        assert self.example == other.example
        first, second = self.root, other.root
        if first is not second:
            first._pinned |= second._pinned
            second._joined = first


def constant_size(value: int) -> Size:
    return Size(value, _pinned=True)
