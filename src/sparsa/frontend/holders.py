"""What tracing knows of a parameter: its weights come with the arrays that say how to bring them up to date."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sparsa.formats.levels import Array
from sparsa.frontend import foreign
from sparsa.frontend.arithmetic import Arithmetic
from sparsa.lower.tables import Layout

if TYPE_CHECKING:
    from sparsa.frontend.traced import Traced
    from sparsa.frontend.tracing import Trace


class Holder(Arithmetic):
    """`_arrays` are those that `_layout` names. The list is replaced whenever either changes."""

    __slots__ = ("_arrays", "_changes", "_is_scalar", "_layout", "_torch_tensor", "_weights")
    _weights: Array  # a scalar is held as one row
    _is_scalar: bool
    _layout: Layout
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
            foreign.torch().autograd.graph.increment_version(self._torch_tensor)


def spread(
    operator: Any, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str]
) -> tuple[Any, tuple[Any, ...], Sequence[Any], Sequence[str]]:
    """The same call on plain arrays: each parameter's weights in its place, and its other arrays at the end."""
    held = [(place, argument) for place, argument in enumerate(arguments) if isinstance(argument, Holder)]
    if not held:
        return operator, static, arguments, names
    plain = list(arguments)
    for place, holder in held:
        plain[place] = holder._weights
        plain += holder._arrays
    layouts = tuple([(place, holder._layout, holder._is_scalar) for place, holder in held])
    return _on_tables, (operator, static, len(arguments), layouts), plain, names


def _on_tables(
    trace: Trace,
    operator: Any,
    static: tuple[Any, ...],
    count: int,
    layouts: Sequence[tuple[int, Layout, bool]],
    *traced: Traced,
) -> Any:
    arguments, arrays = list(traced[:count]), iter(traced[count:])
    for place, layout, is_scalar in layouts:
        arguments[place] = trace.add_table(arguments[place], layout, arrays, is_scalar).value
    return operator(trace, *static, *arguments)
