"""Keeps `torch.compile` from tracing Sparsa's own Python, whose NumPy calls it would rewrite."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


def shielded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Nothing that it calls is traced either, not even the user's code."""
    return sys.modules["torch"].compiler.disable(function) if _DYNAMO in sys.modules else function


def _introduce(dynamo: ModuleType) -> None:
    with contextlib.suppress(AttributeError):  # PyTorch has no public way to exclude a whole package
        dynamo.trace_rules.add("sparsa")


class _Watcher:
    """Waits for PyTorch to import its tracer, which it does no later than the first `torch.compile`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == _DYNAMO else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_introduce(module: ModuleType) -> None:
                execute(module)
                _introduce(module)

            spec.loader.exec_module = execute_and_introduce
        return spec


if _DYNAMO in sys.modules:
    _introduce(sys.modules[_DYNAMO])
else:
    sys.meta_path.insert(0, _Watcher())
