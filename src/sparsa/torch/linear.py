"""Gives each pruned or quantized `Linear` its fastest form."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import sparsa as sa
from sparsa.frontend.foreign import recorder
from sparsa.torch.fusing.nodes import tensor_objection
from sparsa.torch.reporting import Decision

_LEAST_PRUNED = 0.3  # below this, skipping zeros never repays reading their positions
_LEAST_GAIN = 1.03
_ROUNDS, _ROUND_SECONDS = 7, 0.004


def _stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), 0 if tensor.is_inference() else tensor._version


class CompiledLinear(torch.nn.Linear):
    """A `Linear` that computes from a packed copy of its parameters, which is made again if they change."""

    quantize: str | None
    _packed: tuple[Any, ...] = (None, None)  # the stamps of the parameters, and the layer made from them

    def _layer(self) -> sa.nn.Linear:
        tensors = self._parameters["weight"], self._parameters["bias"]
        stamps = [None if tensor is None else _stamp(tensor) for tensor in tensors]
        if stamps != self._packed[0]:
            weight, bias = (None if tensor is None else tensor.detach() for tensor in tensors)
            # They are held so that no later tensor can have the same address.
            self._packed = stamps, sa.nn.Linear(weight, bias, quantize=self.quantize), weight, bias
        layer: sa.nn.Linear = self._packed[1]
        return layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self._parameters["weight"]
        assert weight is not None
        is_trained = torch.is_grad_enabled() and (
            input.requires_grad or any(p.requires_grad for p in self.parameters())
        )
        is_usual = input.dtype == weight.dtype and weight.is_cpu and not torch.is_autocast_enabled("cpu")
        if is_trained or not is_usual or recorder() or tensor_objection(input) or input.shape[-1:] != weight.shape[1:]:
            return super().forward(input)
        result: torch.Tensor = self._layer()(input)
        return result.to(input.dtype).contiguous()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_packed"}

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", quantize={self.quantize!r}" if self.quantize else "")


def _convert(layer: torch.nn.Linear, quantize: str | None) -> None:
    """In place, so that its hooks stay, and every module that holds it sees the change."""
    layer.__class__ = CompiledLinear
    vars(layer).pop("_packed", None)
    vars(layer)["quantize"] = quantize


def _restore(layer: torch.nn.Linear) -> None:
    layer.__class__ = torch.nn.Linear
    for name in "_packed", "quantize":
        vars(layer).pop(name, None)


def _zeros(layer: torch.nn.Linear) -> float:
    return 1 - int(torch.count_nonzero(layer.weight)) / max(layer.weight.numel(), 1)


def _objection(layer: torch.nn.Module, example: torch.Tensor | None, quantize: str | None) -> str | None:
    if not isinstance(layer, torch.nn.Linear) or type(layer) is not torch.nn.Linear or "forward" in vars(layer):
        return f"it is a {type(layer).__name__} that may compute something else, and not a plain Linear"
    if "weight" not in layer._parameters or "bias" not in layer._parameters:
        return "a hook computes its parameters"
    if example is None:
        return "the example does not call it"
    if objection := tensor_objection(layer.weight) or tensor_objection(example):
        return objection
    if not layer.weight.is_floating_point() or example.dtype != layer.weight.dtype:
        return f"its weights are {layer.weight.dtype} and its input is {example.dtype}"
    if not quantize and _zeros(layer) < _LEAST_PRUNED:
        return f"only {_zeros(layer):.0%} of its weights are zero"
    return None


def _race(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median seconds of each. They take turns, so that a change in the machine's speed falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times):
            call()
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < _ROUND_SECONDS or not count:
                call()
                count += 1
            own.append(elapsed / count)
    return [statistics.median(own) for own in times]


def _fastest(layer: torch.nn.Linear, x: torch.Tensor, quantize: str | None, seconds: float) -> tuple[Any, str]:
    """The action to take, and why."""
    forms: dict[str, str | None] = {"sparse": None} if _zeros(layer) >= _LEAST_PRUNED else {}
    forms |= {"int8": quantize} if quantize else {}
    rivals: dict[str, torch.nn.Linear] = {"kept": layer}
    for action, setting in forms.items():
        rival = rivals[action] = _twin(layer, setting)
        if seconds:
            sa.tune(rival._layer(), x, seconds=seconds / len(forms), progress=False)
    times = dict(zip(rivals, _race([functools.partial(rival.forward, x) for rival in rivals.values()])))
    best = min(times, key=lambda action: times[action] / (_LEAST_GAIN if action == "kept" else 1))
    figures = (f"{'PyTorch' if action == 'kept' else action} {taken * 1e6:,.1f} us" for action, taken in times.items())
    return best, ", ".join(figures)


def _twin(layer: torch.nn.Linear, quantize: str | None) -> CompiledLinear:
    twin = CompiledLinear.__new__(CompiledLinear)
    vars(twin).update(vars(layer), quantize=quantize)
    return twin


def convert_layers(
    layers: Mapping[str, torch.nn.Module],
    examples: Mapping[torch.nn.Module, torch.Tensor],
    quantize: str | None,
    seconds: float,
) -> list[Decision]:
    """Layers of one shape, input and density share a tuning record, so each kind is measured once."""
    decisions, kinds = {}, dict[Any, dict[str, Any]]()
    for name, layer in layers.items():
        if type(layer) is CompiledLinear:
            _restore(layer)
        if objection := _objection(layer, examples.get(layer), quantize):
            decisions[name] = Decision(name, "kept", objection)
        elif isinstance(layer, torch.nn.Linear):
            density = round(3 * math.log2(max(1 - _zeros(layer), 1e-6)))
            key = layer.weight.shape, layer.weight.dtype, layer.bias is None, examples[layer].numel(), density
            kinds.setdefault(key, {})[name] = layer
    for kind in kinds.values():
        first_name, first = next(iter(kind.items()))
        action: Any = "kept"
        for name, layer in kind.items():
            try:
                if layer is first:
                    action, figures = _fastest(first, examples[first], quantize, seconds / len(kinds))
                if action != "kept":
                    _convert(layer, quantize if action == "int8" else None)
                    layer.forward(examples[layer])
                source = "" if layer is first else f", as measured on {first_name}"
                decisions[name] = Decision(name, action, f"{_zeros(layer):.0%} zeros; {figures}{source}")
            except sa.SparsaError as error:
                _restore(layer)
                decisions[name], figures = Decision(name, "kept", str(error)), str(error) if layer is first else figures
    return [decisions[name] for name in layers]
