"""What tracing knows of a parameter: its weights come with the arrays that say how to bring them up to date."""

from __future__ import annotations

from typing import Any, Protocol

from sparsa.array import interop
from sparsa.array.base import ArrayBase
from sparsa.compiler.formats.levels import Array


class TableLayout(Protocol):
    """What decides the code for a parameter. It is hashable."""

    @property
    def names(self) -> tuple[str, ...]:
        """Of the arrays that follow the weights."""


class ParameterBase(ArrayBase):
    """`_arrays` are those that `_layout` names. The list is replaced whenever either changes."""

    __slots__ = ("_arrays", "_changes", "_is_scalar", "_layout", "_torch_tensor", "_weights")
    _weights: Array  # a scalar is held as one row
    _is_scalar: bool
    _layout: Any  # a `TableLayout`
    _arrays: list[Array]
    _changes: int
    _torch_tensor: Any  # the PyTorch tensor whose memory the weights are, or None

    @property
    def _version(self) -> int:
        """Changes whenever the values may have. A catch-up leaves the values, and so this, as they are."""
        return self._changes + (0 if self._torch_tensor is None else int(self._torch_tensor._version))

    def _mark_changed(self) -> None:
        """Call it before a change, so that one that is cut short counts too."""
        self._changes += 1
        if self._torch_tensor is not None:
            interop.torch().autograd.graph.increment_version(self._torch_tensor)
