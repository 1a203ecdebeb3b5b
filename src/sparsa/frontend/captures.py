"""PyTorch tensors that a traced function uses without being given them. Those that need gradients become arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from sparsa.errors import SparsaTypeError
from sparsa.frontend import foreign
from sparsa.frontend.traced import Traced
from sparsa.frontend.tracing import Trace
from sparsa.frontend.tracked import TrackedTensor, wants_gradient


class Captured:
    """An operator that takes the captured tensors after the arguments of the one that it wraps."""

    def __init__(self, operator: Callable[..., Any], tensors: Sequence[Any]) -> None:
        self._operator, self.tensors = operator, tensors

    def __call__(self, trace: Trace, *arguments: Traced) -> Any:
        count = len(self.tensors)
        for tensor, traced in zip(self.tensors, arguments[-count:]):
            trace.stand_ins[id(tensor)] = tensor, traced
        result = self._operator(trace, *arguments[:-count])
        if any(wants_gradient(tensor) for tensor in _trainable(trace) if not any(tensor is t for t in self.tensors)):
            raise SparsaTypeError(
                "the function uses a tensor that requires a gradient, and is another one each time that it is traced; "
                "pass that tensor as an argument, or compute it with Sparsa's operators"
            )
        return result


def _trainable(trace: Trace) -> list[Any]:
    """A frozen parameter counts, since it may be thawed."""
    return [
        value
        for value, _ in trace.stand_ins.values()
        if type(value) is TrackedTensor
        or (foreign.is_torch(value) and (value.requires_grad or isinstance(value, foreign.torch().nn.Parameter)))
    ]


def find_captured(operator: Callable[..., Any], static: tuple[Any, ...], trace: Trace) -> Captured | None:
    """Once the operator has been traced. One that is wrapped already, or is derived from one, has had its turn."""
    tensors = _trainable(trace)
    return Captured(operator, tensors) if tensors and not _is_wrapped((operator, static)) else None


def _is_wrapped(part: Any) -> bool:
    return any(map(_is_wrapped, part)) if type(part) is tuple else type(part) is Captured
