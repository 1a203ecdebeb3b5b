"""`optimize`: a faster copy of a model, for inference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sparsa.array.type_aliases import PyTree
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.torch.chains import FusedForward
from sparsa.torch.embeddings import Embedding
from sparsa.torch.following import following_copy
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.linear import CompiledLinear, convert_layers
from sparsa.torch.reporting import ATTRIBUTE, Decision
from sparsa.torch.watching import Call, Watch


def optimize(
    model: nn.Module, example_inputs: PyTree, quantize: str | None = None, *, seconds: float = 12
) -> nn.Module:
    """A copy of the model for inference, with its lookups fused and each pruned `Linear` in its fastest form.

    Parameters
    ----------
    model
        A module that is written in Python, not a scripted one.
    example_inputs
        A tensor, a tuple of arguments or a dict of keywords. Later inputs may have other sizes.
    quantize
        With "int8", each `Linear` may also run in 8 bits.
    seconds
        About how long tuning takes in all. 0 uses what earlier tuning has found.

    Returns
    -------
    torch.nn.Module
        A copy in evaluation mode, which follows the model's weights. `report(copy)` tells what was done.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> model = torch.nn.EmbeddingBag.from_pretrained(torch.tensor([[1.0, 2], [3, 4], [5, 6]]), mode="sum")
    >>> ids = torch.tensor([[0, 2]])
    >>> st.optimize(model, ids, seconds=0)(ids)
    tensor([[6., 8.]])
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise SparsaTypeError(f"optimize takes a torch.nn.Module that is written in Python, not {type(model).__name__}")
    if quantize not in (None, "int8"):
        raise SparsaValueError(f'quantize must be None or "int8", not {quantize!r}')
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise SparsaValueError(f"seconds must be a finite number that is not negative, not {seconds!r}")
    call = _as_call(example_inputs)
    with torch.inference_mode(False), torch.no_grad():
        result = _plain_copy(model)
        watch = Watch(result, call)
        names = {module: name or type(result).__name__ for name, module in result.named_modules()}
        layers = {name: module for module, name in names.items() if _is_linear(module)}
        inputs = {m: (*watch.calls[m][0], *watch.calls[m][1].values())[0] for m in layers.values() if m in watch.calls}
        decisions = [*_fuse(result, watch, names), *convert_layers(layers, inputs, quantize, seconds)]
    setattr(result, ATTRIBUTE, decisions)
    for module in names:
        if isinstance(module, nn.TransformerEncoderLayer) and CompiledLinear in map(type, module.children()):
            module.activation_relu_or_gelu = 0  # else it takes a native path, which reads the weights itself
    for forward in filter(None, map(_fused_forward, names)):
        forward.remember()
    return result


def _fused_forward(module: nn.Module) -> FusedForward | None:
    owner = getattr(vars(module).get("forward"), "__self__", None)
    return owner if isinstance(owner, FusedForward) else None


def _as_call(example: Any) -> Call:
    if isinstance(example, torch.Tensor):
        return (example,), {}
    if isinstance(example, tuple | list):
        return tuple(example), {}
    if isinstance(example, Mapping):
        return (), dict(example)
    raise SparsaTypeError(
        f"example_inputs must be a tensor, a tuple of arguments or a dict of keywords, not {type(example).__name__}"
    )


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Linear"  # PyTorch's quantized ones too


def _plain_copy(model: nn.Module) -> nn.Module:
    result = following_copy(model)
    for module in result.modules():
        if _fused_forward(module):
            del module.forward
        if type(module) is Embedding:  # it differs only in training, and PyTorch's can be traced
            module.__class__ = nn.Embedding  # type: ignore[assignment]
    return result


def _fuse(module: nn.Module, watch: Watch, names: dict[nn.Module, str]) -> Iterator[Decision]:
    """Traces the outermost modules that allow it."""
    name = names[module]
    if module in watch.with_lookups and "forward" not in vars(module):
        try:
            if watch.stateful.intersection(module.modules()):
                raise UnsupportedError("it changes a tensor of its module")
            forward = FusedForward(module, watch.calls[module], watch.with_lookups, name)
        except Exception as error:  # the user's code can fail in any way on tracers
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            yield Decision(name, "kept", f"its forward cannot be traced as a whole: {cause}")
        else:
            yield from (*(region.decision for region in forward.fusion.regions), *forward.fusion.kept)
            if forward.fusion.regions:
                module.forward = forward.forward
            for child in forward.called:
                yield from _fuse(child, watch, names)
            return
    for child in module.children():
        yield from _fuse(child, watch, names)
