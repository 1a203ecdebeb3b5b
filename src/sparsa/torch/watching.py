"""Runs a model once, to see what each of its modules is given and which of them look anything up."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from sparsa.torch.capturing.outlines import copied
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.fusing.translation import RULES, Role

Call = tuple[tuple[Any, ...], dict[str, Any]]


def matrices_of(module: nn.Module) -> list[torch.Tensor]:
    """Its own parameters that may be the weights of a product."""
    own = () if isinstance(module, nn.Embedding | nn.EmbeddingBag) else module.parameters(recurse=False)
    return [
        weight for weight in own if weight.ndim > 1 and weight.shape[2:].numel() == 1 and weight.is_floating_point()
    ]


def assert_same(actual: Any, expected: Any) -> None:
    """To within the rounding of long sums in another order."""
    (leaves, shape), (others, other_shape) = tree_flatten(actual), tree_flatten(expected)
    if shape != other_shape or not all(map(agrees, leaves, others)):
        raise UnsupportedError("its traced form gives another result")


def agrees(actual: Any, expected: Any, tolerance: float = 0) -> bool:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return type(actual) is type(expected) and bool(actual == expected)
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not (expected.is_floating_point() and expected.numel()):
        return torch.equal(actual, expected)
    tolerance = max(tolerance, torch.finfo(expected.dtype).eps ** 0.5)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _versions(module: nn.Module) -> list[int]:
    values = *module.buffers(recurse=False), *module.parameters(recurse=False), *vars(module).values()
    return [value._version for value in values if isinstance(value, torch.Tensor) and not value.is_inference()]


class Watch(TorchFunctionMode):
    """`calls` has the first call of each module that has a matrix or a lookup, itself or in another within it.

    `called` has all that ran, and `stateful` the modules whose own tensors the run changed.
    """

    def __init__(self, model: nn.Module, call: Call) -> None:
        self.calls: dict[nn.Module, Call] = {}
        self.called: set[nn.Module] = set()
        self.with_lookups: set[nn.Module] = set()
        self._running: list[tuple[nn.Module, Call]] = []
        modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        hooks = [module.register_forward_pre_hook(self._enter, with_kwargs=True) for module in modules]
        hooks += [module.register_forward_hook(self._leave, always_call=True) for module in modules]
        arguments, keywords = copied(call)
        before = [_versions(module) for module in modules]
        try:
            with self:
                model(*arguments, **keywords)
        finally:
            for hook in hooks:
                hook.remove()
        self.stateful = {module for module, versions in zip(modules, before) if _versions(module) != versions}

    def _enter(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._running.append((module, ((), {}) if module in self.calls else copied((arguments, keywords))))
        self.called.add(module)
        if isinstance(module, nn.EmbeddingBag):  # Sparsa's own calls none of PyTorch's lookups
            self.with_lookups.update(own for own, _ in self._running)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._running and self._running[-1][0] is module:
            call = self._running.pop()[1]
            if module in self.with_lookups or any(map(matrices_of, module.modules())):
                self.calls.setdefault(module, call)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name == "getitem" and any(isinstance(item, torch.Tensor) for item in tree_flatten(args[1:])[0]):
            name = "index"
        if name in RULES and RULES[name].role is Role.LOOKUP and self._running:
            self.with_lookups.update(module for module, _ in self._running)
        return func(*args, **(kwargs or {}))
