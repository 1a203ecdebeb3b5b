"""PyTorch's clipping of gradients, for parameters of which some have sparse ones or are sharded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from sparsa.errors import SparsaValueError
from sparsa.torch.sparse_gradients import coalesced

Parameters = torch.Tensor | Iterable[torch.Tensor]


_WORLDS: Any = WeakIdKeyDictionary()  # for this rank's part of a sharded table, the ranks that share it


def _norms_of_shards(part: torch.Tensor, world: Any) -> torch.Tensor:
    norms: torch.Tensor = world.gather(part[None], [1] * world.size)
    return norms


class _ShardGradient(torch.Tensor):
    """A shard's dense gradient. The norm that PyTorch's clipping asks of it is the whole table's."""

    world: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func not in (torch.linalg.vector_norm, torch._foreach_norm) or not args:
                return result
            order = args[1] if len(args) > 1 else (kwargs or {}).get("ord", 2)

            def whole(gradient: torch.Tensor, part: torch.Tensor) -> Any:
                if not isinstance(gradient, cls) or part.ndim:
                    return part
                return torch.linalg.vector_norm(_norms_of_shards(part, gradient.world), order or 1)

            return whole(args[0], result) if func is torch.linalg.vector_norm else tuple(map(whole, args[0], result))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()


def _mark_gradient(weight: Any) -> None:
    if (gradient := weight.grad) is not None and gradient.layout == torch.strided:
        gradient.__class__, gradient.world = _ShardGradient, _WORLDS[weight]


def mark_as_shard(weight: torch.Tensor, world: Any) -> None:
    """From now on, clipping counts the gradients of all the ranks' parts."""
    if world.size > 1 and weight.requires_grad and weight not in _WORLDS:
        _WORLDS[weight] = world
        weight.register_post_accumulate_grad_hook(_mark_gradient)  # type: ignore[no-untyped-call]


def _listed(parameters: Parameters) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _stored_values(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Each sparse gradient is coalesced first, since a repeated row counts as its sum."""
    found = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.layout != torch.strided:
                parameter.grad = gradient = coalesced(gradient)
            found.append(gradient._values() if gradient.is_sparse else gradient.detach())
    return [values for values in found if values.numel()]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Parameters, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> torch.Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, for sparse gradients too: scales the gradients in place.

    A sharded table counts whole, so with one, every rank must call this.

    Parameters
    ----------
    parameters
        A tensor, or several, whose `grad` is clipped.
    max_norm
        The greatest norm that the gradients may have together.
    norm_type
        The order of the norm, which may be `inf`.
    error_if_nonfinite
        Whether a norm that is infinite or NaN raises.

    Returns
    -------
    torch.Tensor
        The norm that they had.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> table = st.Embedding(10, 4, sparse=True)
    >>> table(torch.tensor([7])).sum().backward()
    >>> st.clip_grad_norm_(table.parameters(), 1.0)
    tensor(2.)
    """
    if not max_norm >= 0:
        raise SparsaValueError(f"max_norm must not be negative, and is {max_norm}")
    parameters = _listed(parameters)
    gradients = _stored_values([parameter for parameter in parameters if parameter not in _WORLDS])
    counted = list(gradients)
    for shard in (parameter for parameter in parameters if parameter in _WORLDS):
        gradients += (own := _stored_values([shard]))
        part = torch.nn.utils.get_total_norm(own, norm_type).to(shard.dtype)
        counted.append(_norms_of_shards(part, _WORLDS[shard]))
    norm = torch.nn.utils.get_total_norm(counted, norm_type, error_if_nonfinite)
    for values in gradients:
        values.mul_((max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


@torch.no_grad()
def clip_grad_value_(parameters: Parameters, clip_value: float) -> None:
    """As `torch.nn.utils.clip_grad_value_`, for sparse gradients too: limits each element in place.

    Parameters
    ----------
    parameters
        A tensor, or several, whose `grad` is clipped.
    clip_value
        The greatest magnitude of an element.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> table = st.Embedding(10, 2, sparse=True)
    >>> table(torch.tensor([7])).sum().backward()
    >>> st.clip_grad_value_(table.parameters(), 0.5)
    >>> table.weight.grad.to_dense()[7]
    tensor([0.5000, 0.5000])
    """
    if not clip_value >= 0:
        raise SparsaValueError(f"clip_value must not be negative, and is {clip_value}")
    for values in _stored_values(_listed(parameters)):
        values.clamp_(-clip_value, clip_value)
