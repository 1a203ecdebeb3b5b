"""The conditions on sizes under which an exported graph holds.

`torch.export` assumes that every varying size is at least 2, and so has no guard for a test such as `batch == 1`. The
model's own tests are therefore recorded too.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from types import CodeType

import sympy
import torch

from sparsa.torch.capturing.size_formulas import Formula

_PATCHING = threading.RLock()


def guards_of(graph: torch.fx.Graph, inputs: Sequence[torch.fx.Node]) -> list[Formula]:
    traced = [size.node for node in inputs for size in node.meta["val"].shape if isinstance(size, torch.SymInt)]
    guards = [
        node.args[0].meta["val"].node.expr
        for node in graph.nodes
        if node.target is torch.ops.aten._assert_scalar.default
    ]
    for environment in (size.shape_env for size in traced[:1]):
        guards += (guard.expr for guard in environment.guards)
        for symbol, bounds in environment.var_to_range.items():
            guards += [symbol >= bounds.lower] if bounds.lower > 2 else []
            guards += [symbol <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
        guards = [*map(environment.replace, guards)]
    return [guard for guard in dict.fromkeys(guards) if guard is not sympy.true]


@contextlib.contextmanager
def recorded_branches(code: Container[CodeType]) -> Iterator[list[Formula]]:
    """After the block, the list holds a condition for each test of sizes that this `code` made, as it turned out."""
    tests, conditions = list[tuple[torch.SymBool, bool]](), list[Formula]()

    original: Callable[[torch.SymBool], bool]

    def decide(test: torch.SymBool) -> bool:
        outcome = original(test)
        if sys._getframe(1).f_code in code:  # PyTorch's own tests only choose among strides
            tests.append((test, outcome))
        return outcome

    with _PATCHING:
        original, torch.SymBool.__bool__ = torch.SymBool.__bool__, decide  # type: ignore[method-assign]
        try:
            yield conditions
        finally:
            torch.SymBool.__bool__ = original  # type: ignore[method-assign]
    found = (test.node.expr if outcome else sympy.Not(test.node.expr) for test, outcome in tests)
    conditions += (condition for condition in dict.fromkeys(found) if condition is not sympy.true)


def sizes_of(values: Sequence[torch.fx.Node]) -> list[Formula]:
    """The formulas of these tensors' sizes, in one list."""
    sizes = (size for node in values for size in node.meta["val"].shape)
    return [sympy.Integer(size) if isinstance(size, int) else size.node.expr for size in sizes]
