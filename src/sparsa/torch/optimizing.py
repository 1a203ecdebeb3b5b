"""`optimize`: a faster copy of a model, for inference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from sparsa import heuristics
from sparsa.array.type_aliases import PyTree
from sparsa.backends.cpu.runtime.linker import fully_optimizing
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.torch import racing
from sparsa.torch.capturing.captured_graph import cause_of
from sparsa.torch.capturing.compiled_forward import CompiledForward
from sparsa.torch.chains import FusedForward
from sparsa.torch.compiling import Compilation
from sparsa.torch.embeddings import Embedding
from sparsa.torch.following import following_copy
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.reporting import ATTRIBUTE, Decision
from sparsa.torch.watching import Call, Watch


def optimize(
    model: nn.Module, example_inputs: PyTree, quantize: str | None = None, *, seconds: float = 12
) -> nn.Module:
    """A copy of the model for inference, compiled as a whole if it can be, and otherwise in pieces.

    Parameters
    ----------
    model
        A module that is written in Python, not a scripted one.
    example_inputs
        A tensor, a tuple of arguments or a dict of keywords. Later inputs may have other sizes.
    quantize
        With "int8", products with weights and large tables may run in 8 bits. With "float16", just the tables, in 16.
    seconds
        About how long tuning takes in all, beside compiling. 0 uses what earlier tuning has found.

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
    call = checked_call(model, example_inputs, quantize)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise SparsaValueError(f"seconds must be a finite number that is not negative, not {seconds!r}")
    with torch.inference_mode(False), torch.no_grad(), fully_optimizing():
        result = plain_copy(model)
        watch = Watch(result, call)
        names = {module: name or type(result).__name__ for name, module in result.named_modules()}
        (compilation := Compilation(result, watch, names, quantize)).run(seconds)
        decisions = _listed(names, watch, compilation.decisions(), list(_fuse(result, watch, names)))
        for module in names:
            if isinstance(module, nn.TransformerEncoderLayer) and any(map(_stand_in, module.children())):
                module.activation_relu_or_gelu = 0  # else it takes a native path, which reads the weights itself
        setattr(result, ATTRIBUTE, decisions)
        for stand_in in (stand_ins := list(filter(None, map(_stand_in, names)))):
            stand_in.remember()
        plain = plain_copy(model)
        for own in (call, *compilation.calls_of(result)) if stand_ins and not watch.stateful else ():
            theirs, ours = racing.race([plain, result], own)
            if ours > theirs * heuristics.SLOWER_MODEL_RATIO + heuristics.SLOWER_MODEL_SECONDS:
                reason = f"the whole model took {theirs * 1e6:,.1f} us in PyTorch, and {ours * 1e6:,.1f} us optimized"
                kept = [d if d.action == "kept" else Decision(d.name, "kept", reason) for d in decisions]
                setattr(plain, ATTRIBUTE, kept)
                return plain
    return result


def checked_call(model: nn.Module, example: Any, quantize: str | None) -> Call:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise SparsaTypeError(
            f"the model must be a torch.nn.Module that is written in Python, not {type(model).__name__}"
        )
    if quantize not in (None, "int8", "float16"):
        raise SparsaValueError(f'quantize must be None, "int8" or "float16", not {quantize!r}')
    if isinstance(example, torch.Tensor):
        return (example,), {}
    if isinstance(example, tuple | list):
        return tuple(example), {}
    if isinstance(example, Mapping):
        return (), dict(example)
    raise SparsaTypeError(
        f"example_inputs must be a tensor, a tuple of arguments or a dict of keywords, not {type(example).__name__}"
    )


def plain_copy(model: nn.Module) -> nn.Module:
    """In evaluation mode, and without what `optimize` did to it."""
    result = following_copy(model)
    for module in result.modules():
        if _stand_in(module):
            del module.forward
        if type(module) is Embedding:  # it differs only in training, and PyTorch's can be traced
            module.__class__ = nn.Embedding  # type: ignore[assignment]
    return result


def _stand_in(module: nn.Module) -> FusedForward | CompiledForward | None:
    forward = vars(module).get("forward")
    owner = getattr(forward, "__self__", forward)
    return owner if isinstance(owner, FusedForward | CompiledForward) else None


def _fuse(module: nn.Module, watch: Watch, names: dict[nn.Module, str]) -> Iterator[tuple[nn.Module, Decision]]:
    """Fuses the lookups in the outermost modules that allow it, unless those are compiled."""
    name = names[module]
    if _stand_in(module):
        return
    if module in watch.with_lookups and "forward" not in vars(module):
        try:
            if watch.stateful.intersection(module.modules()):
                raise UnsupportedError("it changes a tensor of its module")
            forward = FusedForward(module, watch.calls[module], watch.with_lookups, name)
        except Exception as error:  # the user's code can fail in any way on tracers
            yield module, Decision(name, "kept", f"its forward cannot be traced as a whole: {cause_of(error)}")
        else:
            regions = forward.fusion.regions
            yield from ((module, own) for own in (*(region.decision for region in regions), *forward.fusion.kept))
            if regions:
                module.forward = forward.forward
            read = {id(table) for region in regions for table, *_ in region.places}
            for child in (child for child in module.modules() if child is not module and id(child._parameters) in read):
                yield child, Decision(names[child], "fused", f"in a call of {name}")
            for child in forward.called:
                yield from _fuse(child, watch, names)
            return
    for child in module.children():
        yield from _fuse(child, watch, names)


def _listed(
    names: dict[nn.Module, str],
    watch: Watch,
    compiled: dict[nn.Module, Decision],
    fused: list[tuple[nn.Module, Decision]],
) -> list[Decision]:
    """In the order of the modules, with at least one for each that has weights."""
    own: dict[nn.Module, list[Decision]] = {module: [] for module in names}
    for module, decision in fused:
        own[module].append(decision)
    for module, name in names.items():
        is_listed = any(decision.name == name for decision in own[module])
        has_weights = any(weight is not None for weight in module._parameters.values()) or hasattr(
            module, "_packed_params"
        )
        if module in compiled and (module in watch.called or compiled[module].action != "kept"):
            own[module][:0] = [] if is_listed else [compiled[module]]
        elif has_weights and not is_listed:
            reason = (
                "it is in no compiled or fused module" if module in watch.called else "the example does not call it"
            )
            own[module].insert(0, Decision(name, "kept", reason))
    return [decision for decisions in own.values() for decision in decisions]
