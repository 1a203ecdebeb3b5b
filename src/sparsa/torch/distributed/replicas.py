"""`DataParallel`: each rank has the whole model and a part of the batch, and tables exchange only the rows in use."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sparsa.errors import SparsaTypeError
from sparsa.torch.bag_collection import EmbeddingBagCollection
from sparsa.torch.distributed.collectives import World
from sparsa.torch.distributed.shards import Shard
from sparsa.torch.sparse_gradients import add_by_id, as_rows, coalesced, to_sparse_rows
from sparsa.torch.tables import uncompiled

_ABSENT, _DENSE, _SPARSE = range(3)


class DataParallel(torch.nn.Module):
    """As PyTorch's `DistributedDataParallel`: each backward pass ends with the gradients averaged over the ranks.

    An embedding's gradient, and any other that is sparse, travels as its non-zero rows. A parameter may go unused on
    some ranks, or on all.

    Parameters
    ----------
    module
        The model. Its parameters and buffers start as rank 0's, except for those of sharded tables.
    group
        By default all the ranks.
    broadcast_buffers
        Whether the buffers become rank 0's again before each forward pass that follows one of training.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch.distributed as sd
    >>> model = sd.DataParallel(torch.nn.Linear(2, 1))
    >>> model(torch.tensor([[3.0, 4]])).sum().backward()
    >>> model.module.weight.grad
    tensor([[3., 4.]])
    """

    def __init__(
        self,
        module: torch.nn.Module,
        group: torch.distributed.ProcessGroup | None = None,
        *,
        broadcast_buffers: bool = True,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise SparsaTypeError(f"DataParallel wraps a torch.nn.Module, not a {type(module).__name__}")
        super().__init__()
        self.module, self._world = module, World(group)
        self._is_syncing, self._queued_for = True, -1
        self.broadcast_buffers, self._may_buffers_differ = broadcast_buffers, True
        sharded = {id(part.weight) for part in module.modules() if isinstance(part, Shard)}
        tables = (part for part in module.modules() if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag))
        self._tables = {id(table.weight) for table in tables}
        for part in module.modules():
            if isinstance(part, EmbeddingBagCollection):
                part._is_replicated = self._world.size > 1 and id(part._weights[0]) not in sharded
        self._replicated = [parameter for parameter in module.parameters() if id(parameter) not in sharded]
        named = [item for item in (*module.named_parameters(), *module.named_buffers()) if id(item[1]) not in sharded]
        self._world.require_same([f"{name}: {t.dtype} {tuple(t.shape)}" for name, t in named], "the model")
        for _, tensor in named:
            self._world.copy_from_first(tensor.detach())
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for parameter in module.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                was_trained = parameter.requires_grad  # a frozen one may be thawed later
                parameter.requires_grad_().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
                parameter.requires_grad_(was_trained)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if self.broadcast_buffers and self._may_buffers_differ:
            uncompiled(DataParallel._copy_buffers)(self)
        result = self.module(*arguments, **keywords)
        self._may_buffers_differ = torch.is_grad_enabled() and self._is_syncing
        return result

    def _copy_buffers(self) -> None:
        """Through `data`, which leaves their versions alone: an earlier forward pass may yet need its backward one."""
        if self._world.size == 1:
            return
        by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
        for buffer in self.module.buffers():
            if buffer.layout == torch.strided:
                by_dtype.setdefault(buffer.dtype, []).append(buffer.data)
        for buffers in by_dtype.values():
            self._world.copy_from_first(flat := torch.cat([buffer.reshape(-1) for buffer in buffers]))
            if self._world.rank:
                for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers])):  # type: ignore[no-untyped-call]
                    buffer.copy_(part.view(buffer.shape))

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in the block only accumulate. The next one outside it exchanges their sum."""
        was_syncing, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = was_syncing

    def _queue(self) -> None:
        """Once for each backward pass, to run at its end."""
        if self._is_syncing and (task := torch._C._current_graph_task_id()) != self._queued_for:
            self._queued_for = task
            torch.autograd.Variable._execution_engine.queue_callback(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        parameters, world = self._replicated, self._world
        if world.size == 1 or not parameters:
            return
        own = [_ABSENT if p.grad is None else _DENSE if p.grad.layout == torch.strided else _SPARSE for p in parameters]
        dense: dict[torch.dtype, list[torch.Tensor]] = {}
        for parameter, kinds in zip(parameters, map(set, zip(*world.gather_numbers(own)))):
            if _DENSE in kinds and id(parameter) not in self._tables:
                dense.setdefault(parameter.dtype, []).append(parameter)
            elif kinds != {_ABSENT}:
                rows = self._averaged_rows(parameter)
                parameter.grad = rows.to_dense() if _DENSE in kinds else rows
        for together in dense.values():
            self._average_whole(together)

    def _averaged_rows(self, parameter: torch.Tensor) -> torch.Tensor:
        """Every rank adds the same rows in the same order, so the replicas stay equal bit for bit."""
        world = self._world
        if parameter.grad is None:
            ids, values = torch.zeros(0, dtype=torch.int64), parameter.new_empty((0, *parameter.shape[1:]))
        else:
            gradient = coalesced(as_rows(parameter.grad))
            ids, values = gradient._indices()[0], gradient._values()
        counts = [count for (count,) in world.gather_numbers([len(ids)])]
        ids, values = world.gather(ids, counts), world.gather(values / world.size, counts)
        return to_sparse_rows(add_by_id(ids, values, tuple(parameter.shape)))

    def _average_whole(self, parameters: Sequence[torch.Tensor]) -> None:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(self._world.size)
        self._world.add_up(flat)
        for parameter, gradient, part in zip(parameters, gradients, flat.split([g.numel() for g in gradients])):  # type: ignore[no-untyped-call]
            parameter.grad = gradient.copy_(part.view(gradient.shape))


def _on_gradient(wrapper: weakref.ref[DataParallel], parameter: torch.Tensor) -> None:
    if (owner := wrapper()) is not None:
        owner._queue()
