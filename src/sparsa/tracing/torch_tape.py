"""The PyTorch operations that a traced function runs on the tensors that it captured, such as `weight.T`.

They run again before each call, so that the program gets their present results, and gradients reach the tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from sparsa.storage.checksums import checksum


class Made(NamedTuple):
    """Stands for the tensor that the tape makes in this place."""

    number: int


class _Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    keywords: Any
    has_gradients: bool
    result: Any  # without its tensors; Python may have branched on the rest


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple) and not isinstance(tree, Made | torch.Size):
        return (list if isinstance(tree, list) else tuple)(_mapped(function, item) for item in tree)
    return {key: _mapped(function, item) for key, item in tree.items()} if type(tree) is dict else function(tree)


def _outcome(result: Any, made: list[Any]) -> Any:
    """Moves the tensors in a result to `made`."""

    def leaf(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            made.append(value)
            return Made
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, checksum(value)
        return repr(value) if isinstance(value, float) else value

    return _mapped(leaf, result)


class Tape(TorchFunctionMode):
    """It is not repeatable if an operation changed a tensor from outside, which a second try would change again."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self.made: list[Any] = []
        self.is_repeatable = True
        self.grad_mode: bool | None = None  # as the function last set it
        self._numbers: dict[int, int] = {}
        self._is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def reference(self, value: Any) -> Any:
        return Made(self._numbers[id(value)]) if id(value) in self._numbers else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return func(*args, **(kwargs or {}))
        outside: list[Any] = []
        arguments, keywords = _mapped(self.reference, (args, kwargs or {}))
        _mapped(outside.append, (arguments, keywords))
        versions = [(t, t._version) for t in outside if isinstance(t, torch.Tensor) and not t.is_inference()]
        has_gradients, start = torch.is_grad_enabled(), len(self.made)
        result = func(*args, **(kwargs or {}))
        if func is torch._C._set_grad_enabled:
            self.grad_mode = torch.is_grad_enabled()
        elif result is not NotImplemented:
            self.operations.append(_Operation(func, arguments, keywords, has_gradients, _outcome(result, self.made)))
            known = {id(tensor) for tensor in outside}  # such as what `contiguous()` gives back
            self._numbers.update((id(t), n) for n, t in enumerate(self.made[start:], start) if id(t) not in known)
            self.is_repeatable &= all(tensor._version == version for tensor, version in versions)
        return result

    def close(self) -> list[Any]:
        """Gives the traced call's tensors, which the tape then lets go of."""
        made, self.made, self._numbers = self.made, [], {}
        return made

    def replay(self) -> list[Any] | None:
        """The tensors that the operations make now. None if one gives Python another answer than it did."""
        made: list[Any] = []
        is_enabled = torch.is_grad_enabled()
        for function, arguments, keywords, has_gradients, result in self.operations:
            given, named = _mapped(lambda x: made[x.number] if type(x) is Made else x, (arguments, keywords))
            try:
                with contextlib.nullcontext() if has_gradients == is_enabled else torch.set_grad_enabled(has_gradients):
                    if _outcome(function(*given, **named), made) != result:
                        return None
            except (RuntimeError, LookupError, TypeError, ValueError):  # tracing again raises it at the user's line
                return None
        return made
