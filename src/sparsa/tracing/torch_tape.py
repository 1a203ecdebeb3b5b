"""The PyTorch operations that a traced function runs on the tensors that it captured, such as `weight.T`.

They run again before each call, so that the program gets their present results, and gradients reach the tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.parameter import is_lazy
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


def _are_aliases(first: Any, second: Any) -> bool:
    are_dense = first.layout == second.layout == torch.strided
    return first is second or (are_dense and first.untyped_storage() is second.untyped_storage())


class Tape(TorchFunctionMode):
    """It is repeatable only if running its operations again is all that running the function again would do.

    That rules out random numbers, changes to tensors from outside, and whatever the mode cannot see: a custom
    `autograd.Function`, a hook, `autocast`, and writes through NumPy.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[_Operation] = []
        self.made: list[Any] = []
        self.is_repeatable = True
        self.grad_mode: bool | None = None  # as the function last set it
        self.draws = 0  # how many operations have drawn random numbers
        self._numbers: dict[int, int] = {}
        self._outside: dict[int, Any] = {}  # the tensors that operations got, and that none of them made
        self._arrays: list[tuple[Any, bytes]] = []  # those that operations gave, with their checksums
        self._is_paused = False
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._autocasts = torch.is_autocast_enabled("cpu")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def reference(self, value: Any) -> Any:
        """What stands for a value in the tape."""
        if not isinstance(value, torch.Tensor) or is_lazy(value):
            return value
        number, node = self._numbers.get(id(value)), value.grad_fn
        if node is not None and node._sequence_nr() >= self._first_node:
            self.is_repeatable &= number is not None and not isinstance(node, BackwardCFunction)
        if number is not None:
            return Made(number)
        self._outside[id(value)] = value
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        given: list[Any] = []
        _mapped(given.append, (args, kwargs))
        arguments, keywords = _mapped(self.reference, (args, kwargs))
        tensors = [t for t in given if isinstance(t, torch.Tensor) and not is_lazy(t)]
        versions = [(tensor, tensor._version) for tensor in tensors if not tensor.is_inference()]
        has_gradients, start, random_state = torch.is_grad_enabled(), len(self.made), torch.get_rng_state()
        result = func(*args, **kwargs)
        if func is torch._C._set_grad_enabled:
            self.grad_mode = torch.is_grad_enabled()
        elif result is not NotImplemented:
            self.operations.append(_Operation(func, arguments, keywords, has_gradients, _outcome(result, self.made)))
            for number, tensor in enumerate(self.made[start:], start):
                if id(tensor) not in self._outside:  # as what `contiguous()` gives back may be
                    self._numbers[id(tensor)] = number
            if isinstance(result, np.ndarray):
                self._arrays.append((result, checksum(result)))
            self.draws += kwargs.get("generator") is not None or not torch.equal(random_state, torch.get_rng_state())
            changed = [tensor for tensor, version in versions if tensor._version != version]
            self.is_repeatable &= not (
                self.draws
                or torch.is_autocast_enabled("cpu") != self._autocasts
                or any(_are_aliases(tensor, other) for tensor in changed for other in self._outside.values())
                or (getattr(func, "__name__", "") == "__set__" and id(args[0]) in self._outside)  # as of `.data`
            )
        return result

    def check_ending(self, kept: Iterable[Any]) -> None:
        """`kept` are the values that stand outside now. A replay would not store its own tensors there."""
        self.is_repeatable &= all(checksum(array) == old for array, old in self._arrays)
        self.is_repeatable &= not (self._numbers and any(id(value) in self._numbers for value in kept))

    def close(self) -> list[Any]:
        """Gives the traced call's tensors, which the tape then lets go of."""
        made, self.made, self._numbers, self._outside, self._arrays = self.made, [], {}, {}, []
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
