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
from sparsa.array.dynamo import shielded
from sparsa.array.interop import recorder
from sparsa.torch.fusing.fx_nodes import tensor_objection
from sparsa.torch.reporting import Decision
from sparsa.torch.writes import Stamp

_LEAST_PRUNED = 0.3  # below this, skipping zeros never repays reading their positions
_LEAST_GAIN = 1.03
_ROUNDS, _ROUND_SECONDS = 7, 0.004
_REREAD = "; NumPy or another process can write to its weight, so a packed form rereads that at each call"


class _Packed:
    """The layer made from a weight and a bias; None if there can be none."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, quantize: str | None) -> None:
        tensors = [weight] if bias is None else [weight, bias]
        self.stamps, self.layer = list[Stamp](), None
        if not any(tensor_objection(t) or not t.is_floating_point() or t.dtype != weight.dtype for t in tensors):
            self.stamps = [Stamp(tensor) for tensor in tensors]
            # It gets clones, since to make an array of a tensor counts as a write.
            bias = None if bias is None else bias.detach().clone()
            self.layer = sa.nn.Linear(weight.detach().clone(), bias, quantize=quantize)

    def is_current(self, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
        stamps = self.stamps
        if len(stamps) != (1 if bias is None else 2):
            return False
        return stamps[0].is_current(weight) and (bias is None or stamps[1].is_current(bias))


class CompiledLinear(torch.nn.Linear):
    """A `Linear` that computes from a packed copy of its parameters, which is made again if they change."""

    quantize: str | None
    _packed: _Packed | None = None

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor | None) -> _Packed:
        if (packed := self._packed) is not None and packed.is_current(weight, bias):
            return packed
        renewed: _Packed = shielded(lambda: _Packed(weight, bias, self.quantize))()
        self._packed = renewed
        return renewed

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self._parameters.get("weight"), self._parameters.get("bias")
        if weight is None or "bias" not in self._parameters:  # a hook computes it
            return super().forward(input)
        is_trained = torch.is_grad_enabled() and (
            input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        )
        is_usual = input.dtype == weight.dtype and weight.is_cpu and not torch.is_autocast_enabled("cpu")
        if is_trained or not is_usual or recorder() or tensor_objection(input) or input.shape[-1:] != weight.shape[1:]:
            return super().forward(input)
        if (layer := self._pack(weight, bias).layer) is None:
            return super().forward(input)
        result: torch.Tensor = layer(input)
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
        if seconds and (packed := rival._pack(layer.weight, layer.bias).layer):
            sa.tune(packed, x, seconds=seconds / len(forms), progress=False)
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
                note = _REREAD if Stamp(layer.weight).reads_values else ""
                decisions[name] = Decision(name, action, f"{_zeros(layer):.0%} zeros; {figures}{source}{note}")
            except sa.SparsaError as error:
                _restore(layer)
                decisions[name], figures = Decision(name, "kept", str(error)), str(error) if layer is first else figures
    return [decisions[name] for name in layers]
