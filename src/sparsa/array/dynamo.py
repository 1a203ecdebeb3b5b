"""Keeps `torch.compile` from tracing Sparsa's own Python, whose NumPy calls it would rewrite."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_is_hidden = False


def _add_skip_rule() -> None:
    global _is_hidden
    if (rules := sys.modules.get("torch._dynamo.trace_rules")) and hasattr(rules, "add"):
        rules.add("sparsa")  # PyTorch has no public way to exclude a whole package
        _is_hidden = True


# What `torch.compiler.assume_constant_result` sets: Dynamo calls such a function where it would trace another.
_add_skip_rule._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _break_graph() -> None:
    """Dynamo now skips this function, and so gives up the call into Sparsa that it was tracing."""


def hide_from_dynamo() -> None:
    """Has Dynamo skip every function of Sparsa's from now on. It is called wherever an operand may be PyTorch's."""
    if not _is_hidden and "torch._dynamo" in sys.modules:
        _add_skip_rule()
        _break_graph()


def shielded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Nothing that it calls is traced either, not even the user's code."""
    hide_from_dynamo()
    return sys.modules["torch"].compiler.disable(function) if "torch._dynamo" in sys.modules else function
