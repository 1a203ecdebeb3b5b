"""Tables sharded by rows: rank `r` of `n` owns rows `r`, `r + n`, and so on, so popular ids spread evenly."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.autograd.function import once_differentiable

import sparsa as sa
from sparsa import heuristics
from sparsa.array.interop import to_dense_torch
from sparsa.array.type_aliases import TensorLike
from sparsa.errors import SparsaIndexError, SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_integer
from sparsa.torch.clipping import mark_as_shard
from sparsa.torch.distributed.collectives import RankError, World
from sparsa.torch.lookup_autograd import Deferral, checked_bags, checked_ids, look_up, pool
from sparsa.torch.tables import empty_table, is_supported, uncompiled, wants_rows

_FAILED = -1
_NUMBERS = itertools.count()  # of the tables that this process has made
_LOOKUP_BITS = 32  # a label holds a table's number above these, and in them which of its lookups it is


class _Return(torch.autograd.Function):
    """Sends rows to those who asked for them, and their gradients back, averaged over the ranks."""

    @staticmethod
    def forward(
        context: Any, rows: torch.Tensor, world: World, sent: list[int], received: list[int], label: int
    ) -> torch.Tensor:
        context.route = world, received, sent, ~label
        return world.exchange(rows, sent, received)

    @staticmethod
    @once_differentiable
    def backward(context: Any, cotangent: torch.Tensor) -> Any:
        world, *route = context.route
        mistake = "ran the backward passes of different sharded lookups; every rank must use each one in its loss"
        return world.exchange_alike(cotangent, *route, mistake).div_(world.size), None, None, None, None


def _exchange_counts(shard: Shard, counts: torch.Tensor) -> torch.Tensor:
    ones, mistake = [1] * shard.world.size, "looked up different sharded tables; every rank must keep the same order"
    served = shard.world.exchange_alike(counts, ones, ones, shard._label, mistake)
    shard._lookups += 1
    return served


@contextlib.contextmanager
def announcing_failure(shards: Sequence[Shard]) -> Iterator[None]:
    """For what precedes `fetch_rows`. A rank that fails says so in place of its counts, so none is left waiting."""
    try:
        yield
    except Exception:
        _exchange_counts(shards[0], torch.full((shards[0].world.size, len(shards)), _FAILED))
        raise


def fetch_rows(
    shards: Sequence[Shard], keys: Sequence[torch.Tensor], deferrals: Sequence[Deferral | None]
) -> list[torch.Tensor]:
    """The rows that each shard's `distinct` keys name. However many shards there are, the ranks exchange their counts,
    ids and rows once each, and in the backward pass the gradients."""
    world, label = shards[0].world, shards[0]._label
    firsts = [torch.arange(world.size + 1) * shard._most_rows for shard in shards]
    asked = torch.stack([torch.searchsorted(own, first).diff() for own, first in zip(keys, firsts)], 1)  # rank x shard
    served = _exchange_counts(shards[0], asked)
    if _FAILED in (heads := served[:, 0].tolist()):
        raise RankError(f"rank {heads.index(_FAILED)} gave the sharded table bad arguments")
    dtype = torch.int32 if all(shard._most_rows < 2**31 for shard in shards) else torch.int64
    local = _by_rank([(own % shard._most_rows).to(dtype) for own, shard in zip(keys, shards)], asked)
    wanted, rows = _by_shard(world.exchange(local, asked.sum(1).tolist(), served.sum(1).tolist()), served), []
    for shard, ids, deferral in zip(shards, wanted, deferrals):
        mark_as_shard(weight := shard.weight, world)
        if deferral is None:
            rows.append(look_up(weight, ids, None, wants_rows(weight)).view(-1))
        else:
            rows.append(pool(weight, ids[:, None], None, None, None, "sum", True, deferral).view(-1))
    widths = torch.tensor([shard.embedding_dim for shard in shards])
    sent, received = served * widths, asked * widths
    flat = _Return.apply(_by_rank(rows, sent), world, sent.sum(1).tolist(), received.sum(1).tolist(), label)  # type: ignore[no-untyped-call]
    return [own.view(len(own) // width, width) for own, width in zip(_by_shard(flat, received), widths.tolist())]


def _by_rank(parts: Sequence[torch.Tensor], counts: torch.Tensor) -> torch.Tensor:
    """Joins each shard's vector, of which `counts[rank, shard]` elements are for a rank, in the order of the ranks."""
    if len(parts) == 1:
        return parts[0]
    pieces = map(torch.split, parts, counts.T.tolist())
    return torch.cat([piece for for_rank in zip(*pieces) for piece in for_rank])


def _by_shard(flat: torch.Tensor, counts: torch.Tensor) -> list[torch.Tensor]:
    """The inverse of `_by_rank`."""
    if (count := counts.shape[1]) == 1:
        return [flat]
    pieces = torch.split(flat, counts.reshape(-1).tolist())
    return [torch.cat(pieces[number::count]) for number in range(count)]


class Shard(torch.nn.Module):
    """`weight` holds this rank's rows. Every rank must call the module together, and run its backward pass too."""

    table_starts: Sequence[int] = ()  # where each table begins, if it is a collection's stack
    _number = _lookups = 0

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        std: float = 1.0,
        seed: int = 0,
        dtype: torch.dtype | None = None,
        group: torch.distributed.ProcessGroup | None = None,
        _weight: Any = None,
    ) -> None:
        super().__init__()
        rows, width = checked_integer(num_embeddings, "num_embeddings"), checked_integer(embedding_dim, "embedding_dim")
        if rows < 1 or width < 1:
            raise SparsaValueError(f"a table needs at least one row and one column, not {rows} and {width}")
        if padding_idx is not None and not -rows <= (padding_idx := checked_integer(padding_idx, "padding_idx")) < rows:
            raise SparsaIndexError(f"padding_idx {padding_idx} is out of range for {rows} rows")
        self.num_embeddings, self.embedding_dim, self.world = rows, width, World(group)
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self.world.require_same([rows, width, self.padding_idx, seed], "a sharded table's size, padding and seed")
        self._number = self.world.gather_numbers([next(_NUMBERS)])[0][0]
        own = range(self.world.rank, rows, self.world.size)
        weight = empty_table((len(own), width), dtype)
        if not is_supported(weight):
            raise SparsaTypeError(
                f"a sharded table holds real floats on the CPU, not {weight.dtype} on {weight.device}"
            )
        source = sa.Parameter.normal((rows, width), std, seed, weight.dtype) if _weight is None else _weight
        for first in range(0, len(own), height := max(1, heuristics.TABLE_BLOCK_ELEMENTS // width)):
            block = own[first : first + height]
            values = source[block.start : block.stop : block.step]
            weight[first : first + height] = values.detach() if torch.is_tensor(values) else to_dense_torch(values)
        if _weight is None and self.padding_idx is not None and self.padding_idx in own:
            weight[own.index(self.padding_idx)] = 0
        self.weight = torch.nn.Parameter(weight)

    @classmethod
    def from_pretrained(
        cls, embeddings: torch.Tensor | np.ndarray[Any, Any], freeze: bool = True, **options: Any
    ) -> Self:
        """A sharded module from a whole table, of which each rank copies its own rows.

        Parameters
        ----------
        embeddings
            The table: a tensor, or an array such as a `np.memmap`.
        freeze
            If True, the table gets no gradient.
        **options
            The class's other arguments.

        Returns
        -------
        ShardedEmbedding or ShardedEmbeddingBag
        """
        if len(getattr(embeddings, "shape", ())) != 2:
            raise SparsaValueError("embeddings must be a tensor or an array with two dimensions")
        dtype = (embeddings if torch.is_tensor(embeddings) else to_dense_torch(np.array(embeddings[:0]))).dtype
        module = cls(*embeddings.shape, **{"dtype": dtype, **options}, _weight=embeddings)
        return module.requires_grad_(not freeze)

    @torch.no_grad()
    def full_weight(self) -> torch.Tensor:
        """A copy of the whole table, on every rank. It must fit in memory."""
        size = self.world.size
        counts = [len(range(rank, self.num_embeddings, size)) for rank in range(size)]
        whole = self.weight.new_empty((self.num_embeddings, self.embedding_dim))
        for rank, rows in enumerate(self.world.gather(self.weight.detach(), counts).split(counts)):  # type: ignore[no-untyped-call]
            whole[rank::size] = rows
        return whole

    def _fetch(self, read: Callable[[], tuple[Any, ...]]) -> tuple[Any, ...]:
        """`read` checks the arguments, and gives the ids and whatever else it found.

        This gives the distinct rows of those ids, each id's place among them, that of the padding, and the rest.
        """
        with announcing_failure([self]):
            ids, *rest = read()
            keys, places = self._distinct(self._checked(ids))
        (rows,) = fetch_rows([self], [keys], [None])
        padding = [] if self.padding_idx is None else (keys == self._key(self.padding_idx)).nonzero()[:, 0].tolist()
        return rows, places, padding[0] if padding else None, *rest

    @property
    def _label(self) -> int:
        """That of the next lookup, which is the same on every rank."""
        return self._number << _LOOKUP_BITS | self._lookups % (1 << _LOOKUP_BITS)

    @property
    def _most_rows(self) -> int:
        return -(-self.num_embeddings // self.world.size)

    def _key(self, ids: Any) -> Any:
        """It sorts by owner, and then by the owner's row."""
        return ids % self.world.size * self._most_rows + ids // self.world.size

    def _checked(self, ids: torch.Tensor) -> torch.Tensor:
        ids = ids.long()
        if (is_bad := (ids < 0) | (ids >= self.num_embeddings)).any():
            position = tuple(is_bad.nonzero()[0].tolist())
            raise SparsaIndexError(
                f"id {int(ids[position])} at position {position[0] if ids.ndim == 1 else position} is out of range "
                f"for a dimension of size {self.num_embeddings}"
            )
        return ids

    def _distinct(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The sorted keys of the distinct ids, and each id's place among them. An id of -1 has no key, and stays."""
        keys, places = torch.unique(self._key(ids.long()).masked_fill_(ids < 0, -1), return_inverse=True)
        return (keys[1:], places - 1) if len(keys) and keys[0] < 0 else (keys, places)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, rank {self.world.rank} of {self.world.size}"


class ShardedEmbedding(Shard):
    """An `Embedding` whose rows are sharded among the ranks, each of which updates its own.

    Rank `r` of `n` holds rows `r`, `r + n` and so on. Every rank must call the module together, and run its backward
    pass too.

    Parameters
    ----------
    num_embeddings, embedding_dim
        The shape of the whole table.
    padding_idx
        As in PyTorch.
    std, seed
        The rows start normal with this standard deviation, from this seed, and are the same at any world size.
    dtype
        The type of the weights.
    group
        The process group; by default all the ranks.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch.distributed as sd
    >>> table = sd.ShardedEmbedding.from_pretrained(torch.tensor([[1.0, 2], [3, 4], [5, 6]]))
    >>> table(torch.tensor([2, 0]))
    tensor([[5., 6.],
            [1., 2.]])
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = uncompiled(ShardedEmbedding._look_up)(self, input)
        return rows

    def _look_up(self, input: Any) -> torch.Tensor:
        return look_up(*self._fetch(lambda: (checked_ids(input),)), False)  # type: ignore[call-arg]


class ShardedEmbeddingBag(Shard):
    """An `EmbeddingBag` whose rows are sharded as those of a `ShardedEmbedding`.

    Parameters
    ----------
    num_embeddings, embedding_dim
        The shape of the whole table.
    mode
        "sum", "mean" or "max".
    include_last_offset
        Whether the offsets end with the number of ids, as in PyTorch.
    **options
        The other arguments of `ShardedEmbedding`.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch.distributed as sd
    >>> bags = sd.ShardedEmbeddingBag.from_pretrained(torch.tensor([[1.0, 2], [3, 4], [5, 6]]), mode="sum")
    >>> bags(torch.tensor([0, 2, 1]), torch.tensor([0, 2]))
    tensor([[6., 8.],
            [3., 4.]])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise SparsaValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(num_embeddings, embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: TensorLike, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        bags: torch.Tensor = uncompiled(ShardedEmbeddingBag._pool)(self, input, offsets, per_sample_weights)
        return bags

    def _pool(self, *arguments: Any) -> torch.Tensor:
        def read() -> tuple[Any, ...]:
            input, offsets, weights = arguments
            bags = ids, offsets, weights = checked_bags(
                input, offsets, weights, self.num_embeddings, self.mode, self.include_last_offset
            )
            with torch.no_grad():  # a trial on one number finds bad offsets and weights before anything is sent
                pool(torch.zeros(1, 1), torch.zeros_like(ids), offsets, weights, None, "sum", False)
            return bags

        rows, places, padding, offsets, weights = self._fetch(read)
        return pool(rows, places, offsets, weights, padding, self.mode, False)
