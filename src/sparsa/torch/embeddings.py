"""`Embedding` and `EmbeddingBag`: PyTorch's modules, on Sparsa's kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from sparsa.array.interop import recorder
from sparsa.torch.lookup_autograd import checked_bags, checked_ids, is_sparse_batch, look_up, pool
from sparsa.torch.tables import table_objection, uncompiled, wants_rows


def _is_sparse(module: Embedding | EmbeddingBag) -> bool:
    """What PyTorch cannot give row-sparse gradients for has dense ones, unless the user insists."""
    is_refused = module.scale_grad_by_freq or (module.max_norm is not None and getattr(module, "mode", "") == "max")
    return bool(module.sparse) or (wants_rows(module.weight) and not is_refused)


def _is_recorded(input: Any) -> bool:
    return isinstance(input, torch.fx.Proxy) or bool(recorder() and not is_sparse_batch(input))


def _is_left_to_pytorch(module: Embedding | EmbeddingBag) -> bool:
    has_options = module.max_norm is not None or module.scale_grad_by_freq
    return bool(has_options or recorder() or table_objection(module.weight))


def _looked_up_by_pytorch(module: Embedding | EmbeddingBag, ids: torch.Tensor) -> torch.Tensor:
    options = module.padding_idx, module.max_norm, module.norm_type, module.scale_grad_by_freq, _is_sparse(module)
    return functional.embedding(ids, module.weight, *options)


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding`, with the same arguments, first weights and `state_dict`.

    Parameters
    ----------
    num_embeddings, embedding_dim, padding_idx, max_norm, norm_type, scale_grad_by_freq, device, dtype
        As in PyTorch, which does the lookup itself under `max_norm` or `scale_grad_by_freq`.
    sparse
        Whether the gradient is row-sparse. It always is while an optimizer from `sparsa.torch.optim` trains the table.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> table = st.Embedding(1000, 4, sparse=True)
    >>> table(torch.tensor([7, 2, 7])).sum().backward()
    >>> table.weight.grad.coalesce().indices()
    tensor([[2, 7]])
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if _is_recorded(input):
            return super().forward(input)
        rows: torch.Tensor = uncompiled(Embedding._look_up)(self, input)
        return rows

    def _look_up(self, input: Any) -> torch.Tensor:
        if _is_left_to_pytorch(self) or getattr(input, "is_nested", False):
            return _looked_up_by_pytorch(self, input)
        return look_up(self.weight, checked_ids(input, table=self.weight), self.padding_idx, _is_sparse(self))


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with gradients as for `Embedding`.

    It also takes a sparse matrix with a row for each bag, whose values scale the table's rows.

    Parameters
    ----------
    num_embeddings, embedding_dim, mode, include_last_offset, padding_idx, device, dtype
        As in PyTorch.
    max_norm, norm_type, scale_grad_by_freq, sparse
        As for `Embedding`.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> bags = st.EmbeddingBag.from_pretrained(torch.tensor([[1.0, 2], [3, 4], [5, 6]]), mode="sum")
    >>> bags(torch.tensor([0, 2, 1]), torch.tensor([0, 2]))
    tensor([[6., 8.],
            [3., 4.]])
    """

    def forward(
        self, input: Any, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if _is_recorded(input):
            return super().forward(input, offsets, per_sample_weights)
        bags: torch.Tensor = uncompiled(EmbeddingBag._pool)(self, input, offsets, per_sample_weights)
        return bags

    def _pool(self, input: Any, offsets: Any, weights: Any) -> torch.Tensor:
        table, has_last = self.weight, self.include_last_offset
        if not _is_left_to_pytorch(self):
            bags = checked_bags(input, offsets, weights, len(table), self.mode, has_last, table)
            return pool(table, *bags, self.padding_idx, self.mode, _is_sparse(self))
        if is_sparse_batch(input):
            input, offsets, weights = checked_bags(input, offsets, weights, len(table), self.mode, has_last, table)
            weights, has_last = weights.to(table.dtype), True
            if self.mode != "sum":
                return self._pool_scaled(input, offsets, weights)
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, _is_sparse(self)
        return functional.embedding_bag(input, table, offsets, *options, weights, has_last, self.padding_idx)

    def _pool_scaled(self, ids: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """PyTorch takes weights only for a sum, so the scaled rows become a table, whose last row is its padding."""
        rows = functional.pad(_looked_up_by_pytorch(self, ids) * weights[:, None], (0, 0, 0, 1))
        places = torch.arange(len(ids), device=ids.device)
        if self.padding_idx is not None:
            places = places.masked_fill(ids == self.padding_idx, len(ids))
        return functional.embedding_bag(
            places, rows, offsets, mode=self.mode, include_last_offset=True, padding_idx=len(ids)
        )
