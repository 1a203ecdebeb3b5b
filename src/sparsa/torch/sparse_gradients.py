"""Row-sparse gradients, between PyTorch's sparse COO tensors and Sparsa's `row_sparse` ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

import sparsa as sa
from sparsa.array.interop import as_torch, for_kernels
from sparsa.array.torch_values import TorchValues
from sparsa.compiler.formats.levels import LevelArrays
from sparsa.storage.pattern import Pattern, frozen_part

_DISTINCT_IDS = sa.Format("(i) -> (i: compressed)")

# Adding values into rows is what the gradient of a lookup does.
_added_by_id = sa.jit(sa.grad(lambda table, ids, values: sa.sum(table[ids] * values), sparse=True))


def sparse_rows(ids: torch.Tensor, values: torch.Tensor, shape: Sequence[int], is_sorted: bool = True) -> torch.Tensor:
    """Checks nothing. With `is_sorted`, the ids rise strictly."""
    return torch.sparse_coo_tensor(ids[None], values, tuple(shape), is_coalesced=is_sorted, check_invariants=False)


def to_sparse_rows(rows: sa.Tensor) -> torch.Tensor:
    """It shares the values of the `row_sparse` tensor."""
    level, stored = rows._pattern.parts[0].levels[0], rows._values
    if type(stored) is TorchValues:
        values = stored.value_tensor()
    else:
        values = as_torch(rows._stored_values() if stored.gpu is None else stored.source)
    assert level.coordinates is not None
    ids = torch.from_numpy(level.coordinates[: level.size].astype(np.int64)).to(values.device)
    return sparse_rows(ids, values.reshape(level.size, *rows.shape[1:]), rows.shape)


def add_by_id(ids: torch.Tensor, values: torch.Tensor, shape: Sequence[int]) -> sa.Tensor:
    """The `row_sparse` tensor that has the sum of the values for each id. Repeats are added in their order."""
    stand_in = values.new_zeros(tuple(shape[1:])).expand(tuple(shape))
    summed: sa.Tensor = _added_by_id(*map(for_kernels, (stand_in, ids, values)))
    return summed


def as_rows(gradient: torch.Tensor) -> torch.Tensor:
    """A gradient in any layout, as a sparse COO tensor of whole rows."""
    if gradient.layout == torch.strided:
        return gradient.to_sparse(1)
    if gradient.layout == torch.sparse_coo and gradient.sparse_dim() == 1:
        return gradient
    entries = gradient.to_sparse().coalesce()
    ids, places = torch.unique(entries.indices()[0], return_inverse=True)
    values = entries.values().new_zeros((len(ids), *gradient.shape[1:]))
    values[(places, *entries.indices()[1:])] = entries.values()
    return sparse_rows(ids, values, gradient.shape)


def to_row_sparse(gradient: torch.Tensor) -> sa.Tensor:
    """PyTorch forgets that a gradient is coalesced when it stores it, so the ids themselves are looked at."""
    gradient = as_rows(gradient.detach())
    ids, values, shape = gradient._indices()[0].cpu().numpy(), gradient._values(), tuple(gradient.shape)
    if len(ids) and not (ids[0] >= 0 and ids[-1] < shape[0] and (ids[:-1] < ids[1:]).all()):
        return add_by_id(gradient._indices()[0], values, shape)
    coordinates = ids.astype(np.int32 if shape[0] < 2**31 else np.int64)
    level = LevelArrays(len(ids), offsets=np.array([0, len(ids)], np.int64), coordinates=coordinates)
    pattern = Pattern(_DISTINCT_IDS, shape[:1], (frozen_part([level]),)).extended(shape[1:])
    flat = for_kernels(values.contiguous()).reshape(-1)
    return sa.Tensor._sharing(pattern, TorchValues(flat)) if values.is_cuda else sa.Tensor._of(pattern, flat)


def coalesced(gradient: torch.Tensor) -> torch.Tensor:
    """A sparse gradient with each of its rows once, in order."""
    return to_sparse_rows(to_row_sparse(gradient))
