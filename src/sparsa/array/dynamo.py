"""Keeps `torch.compile` from tracing Sparsa's own Python, whose NumPy calls it would rewrite."""

from __future__ import annotations

import operator
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # those that have a stand-in for Dynamo, by its name
_is_hidden = False


def add_skip_rule() -> bool:
    """Dynamo skips the subpackages. It does trace the modules beside them, which hold the operators' stand-ins.

    It gives whether this call was the one that told Dynamo.
    """
    global _is_hidden
    if not _is_hidden and (rules := sys.modules.get("torch._dynamo.trace_rules")) and hasattr(rules, "add"):
        # Dynamo knows no reflected `@`, so it would hand `A @ x` to `__torch_function__` as `x @ A`.
        if builtin := sys.modules.get("torch._dynamo.variables.builtin"):
            builtin.BUILTIN_TO_TENSOR_RFN_MAP.setdefault(operator.matmul, sys.modules["torch"].Tensor.__rmatmul__)
        for module in pkgutil.iter_modules(sys.modules["sparsa"].__path__, "sparsa."):
            if module.ispkg:
                rules.add(module.name)  # PyTorch has no public way to exclude a whole package
        _is_hidden = True
        return True
    return False


# What `torch.compiler.assume_constant_result` sets: Dynamo calls such a function where it would trace another.
add_skip_rule._dynamo_marked_constant = True  # type: ignore[attr-defined]


def call_untraced(name: str, functions: Mapping[str, Callable[..., Any]], arguments: Any, keywords: Any) -> Any:
    """Dynamo skips this function, so its graph breaks at the call."""
    return functions[name](*arguments, **keywords)


def _break_graph() -> None:
    """Dynamo now skips this function, and so gives up the call into Sparsa that it was tracing."""


def hide_from_dynamo() -> None:
    """Has Dynamo skip every function of Sparsa's from now on. It is called wherever an operand may be PyTorch's."""
    if not _is_hidden and "torch._dynamo" in sys.modules:
        add_skip_rule()
        _break_graph()


def shielded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Nothing that it calls is traced either, not even the user's code."""
    hide_from_dynamo()
    return sys.modules["torch"].compiler.disable(function) if "torch._dynamo" in sys.modules else function
