"""A copy of a model whose parameters and buffers are the model's, however those are changed or replaced."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import _disable_current_modes

from sparsa.array.dynamo import shielded
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.torch.snapshots import Snapshot, recorded_code
from sparsa.torch.writes import Alias, Stamp, is_dense

_function_modes, _dispatch_modes = torch._C._len_torch_function_stack, torch._C._len_torch_dispatch_stack


def following_copy(model: nn.Module) -> nn.Module:
    """New modules on the same memory. What pruning or a parametrization computes becomes a plain parameter."""
    copies: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    for module in model.modules():
        others = (*module.buffers(recurse=False), *vars(module).values())
        copies |= {id(t): t.detach() for t in others if isinstance(t, torch.Tensor) and id(t) not in copies}
    try:
        result = copy.deepcopy(model, copies).eval()
    except (TypeError, RuntimeError) as error:
        raise SparsaTypeError(f"optimize works on a copy of the model, which cannot be copied: {error}") from error
    for module in model.modules():
        if isinstance(twin := copies.get(id(module)), torch.jit.ScriptModule):
            for own, tensor in zip(twin.state_dict(keep_vars=True).values(), module.state_dict().values()):
                own.requires_grad_(False).data = tensor
        elif twin is not None and twin is not module:
            _remove_formulas(twin)
            vars(twin)["_parameters"] = Followed(twin._parameters, module, are_parameters=True)
            vars(twin)["_buffers"] = Followed(twin._buffers, module, are_parameters=False)
    return result


def _remove_formulas(module: nn.Module) -> None:
    """Leaves an empty parameter for each tensor that is pruned or parametrized."""
    names = []
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, prune.BasePruningMethod):
            names.append(name := hook._tensor_name)
            del module._forward_pre_hooks[key], vars(module)[name], module._buffers[f"{name}_mask"]
    if parametrize.is_parametrized(module):
        names += module.parametrizations  # type: ignore[arg-type]
        # PyTorch's own removal would change the class, which the model shares.
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
    module._parameters.update(dict.fromkeys(names))
    for name in names:
        module._parameters.pop(f"{name}_orig", None)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """A weight outlasts the call that reads it, so that call's modes, casts and tracers must not affect it."""
    with contextlib.ExitStack() as stack:
        for _ in range(_function_modes()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(_disable_current_modes())
        with torch._C._DisableFuncTorch(), torch._C._DisableAutocast(), torch.inference_mode(False), torch.no_grad():
            yield


class Followed(dict[str, Any]):
    """A module's parameters or buffers. Each is made again when it is read, if that of the `model` has changed.

    Until then, one that was assigned or cast here stays as it is.
    """

    def __init__(self, tensors: dict[str, Any], model: nn.Module, are_parameters: bool) -> None:
        super().__init__(tensors)
        self._model, self._are_parameters = model, are_parameters
        self._sources: dict[str, _Stored | _Computed] = {}
        with _plainly():
            for name, tensor in tensors.items():
                self._renew(name, tensor)

    def _renew(self, name: str, own: Any = None) -> None:
        table = next((table for table in (self._model._parameters, self._model._buffers) if name in table), None)
        source = _Computed(self._model, name) if table is None else _Stored(table, name)
        if own is None and source.tensor is not None:
            own = source.tensor.detach()
            own = nn.Parameter(own, requires_grad=False) if self._are_parameters else own
        if source.alias:
            source.alias.tensors.append(own)
        self[name] = own
        self._sources[name] = source

    def __getitem__(self, name: str) -> Any:
        if (source := self._sources.get(name)) and not source.is_current():
            shielded(self._catch_up)(name)
        return dict.__getitem__(self, name)

    def _catch_up(self, name: str) -> None:
        with _plainly():  # a tracer's modes may have been the only reason to doubt it
            if name in self and not self._sources[name].is_current():
                self._renew(name)

    def get(self, name: str, default: Any = None) -> Any:
        if (source := self._sources.get(name)) and not source.is_current():
            shielded(self._catch_up)(name)
        return dict.get(self, name, default)

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return [self[name] for name in self]

    def __reduce__(self) -> Any:
        """A copy has weights of its own."""
        return dict, (), None, None, iter(self.items())


@contextlib.contextmanager
def paused(root: nn.Module) -> Iterator[None]:
    """A copy follows nothing meanwhile. `torch.export` would record the checks, and keep the tensors in them."""
    tables = [table for own in root.modules() for table in (own._parameters, own._buffers) if type(table) is Followed]
    sources = [table._sources for table in tables]
    try:
        for table in tables:
            table._sources = {}
        yield
    finally:
        for table, own in zip(tables, sources):
            table._sources = own


class _Stored:
    """An entry of one of the model's tables. Writes to it need no watching, since its memory is shared."""

    def __init__(self, table: dict[str, Any], name: str) -> None:
        self._table, self._name, self.tensor = table, name, table[name]
        self.alias = Alias(self.tensor) if is_dense(self.tensor) else None

    def is_current(self) -> bool:
        if self._table.get(self._name, self) is not self.tensor:
            return False
        try:
            return self.alias is None or self.alias.held.is_set_to(self.tensor)
        except RuntimeError:  # it has moved to another device
            return False


class _Computed:
    """A tensor that the model works out from others, as it would in evaluation mode."""

    def __init__(self, module: nn.Module, name: str) -> None:
        steps: Any = module.parametrizations if parametrize.is_parametrized(module) else nn.Module()
        formula, modes = _formula(module, name), {step: step.training for step in steps.modules()}
        random_state = torch.get_rng_state()
        try:
            steps.eval()
            with recorded_code() as code:
                self.tensor = formula()
        finally:
            for step, mode in modes.items():
                step.training = mode
        self.alias = Alias(self.tensor) if is_dense(self.tensor) else None
        self._snapshot = Snapshot(steps, (), code)
        self._snapshot.add_tables(module._modules, module._forward_pre_hooks)
        for owner in module, *modes:
            self._snapshot.add_tables(owner._parameters, owner._buffers)
        self._stamps = [(Stamp(tensor), tensor) for tensor in self._snapshot.tensors if is_dense(tensor)]
        is_watched = len(self._stamps) == len(self._snapshot.tensors)
        self._can_last = is_watched and torch.equal(random_state, torch.get_rng_state())

    def is_current(self) -> bool:
        if not self._can_last or _function_modes() or _dispatch_modes():
            return False
        return self._snapshot.is_current() and all(s.is_current(t) for s, t in self._stamps)


def _formula(module: nn.Module, name: str) -> Callable[[], Any]:
    """The attribute that a hook sets is only as new as the model's last call."""
    if parametrize.is_parametrized(module, name):
        return module.parametrizations[name]  # type: ignore[index, return-value]
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod) and hook._tensor_name == name:
            return functools.partial(hook.apply_mask, module)
        if isinstance(hook, WeightNorm) and hook.name == name:
            return functools.partial(hook.compute_weight, module)
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return functools.partial(hook.compute_weight, module, do_power_iteration=False)
    raise SparsaValueError(
        f"{name} is no longer a parameter or buffer of the model's {type(module).__name__}; call optimize again"
    )
