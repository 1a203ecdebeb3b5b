"""`ShardedEmbeddingBagCollection`: many tables, whose rows cross between the ranks together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from sparsa.torch.bag_collection import EmbeddingBagCollection, TableLike
from sparsa.torch.distributed.collectives import World
from sparsa.torch.distributed.shards import Shard, announcing_failure, fetch_rows


class ShardedEmbeddingBagCollection(EmbeddingBagCollection):
    """An `EmbeddingBagCollection` whose stacks are sharded by rows, as a `ShardedEmbedding` is.

    A forward pass exchanges the rows of all the tables at once, and a backward pass their gradients. Every rank must
    call the module together, and run its backward pass too.

    Its `state_dict` has this rank's rows. `load_state_dict` also takes whole tables, as `full_state_dict` gives them.

    Parameters
    ----------
    tables, mode, padding_id, include_last_offset, dtype
        As for `EmbeddingBagCollection`.
    std, seed
        The rows start normal with this standard deviation, from this seed, and are the same at any world size.
    group
        The process group; by default all the ranks.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch.distributed as sd
    >>> bags = sd.ShardedEmbeddingBagCollection([(1000, 4), (50, 2)], std=0.01)
    >>> bags(torch.tensor([[7, 3], [900, 0], [7, 49]])).shape
    torch.Size([3, 6])
    """

    def __init__(
        self,
        tables: Iterable[TableLike] | Mapping[str, TableLike],
        mode: str = "sum",
        *,
        padding_id: int | None = None,
        include_last_offset: bool = False,
        dtype: torch.dtype | None = None,
        std: float = 1.0,
        seed: int = 0,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        self.world, self._std, self._seed = World(group), std, seed
        self._share = self.world.rank, self.world.size
        super().__init__(tables, mode, padding_id=padding_id, include_last_offset=include_last_offset, dtype=dtype)

    def _holders(self, dtype: torch.dtype, sparse: bool) -> Iterator[torch.nn.Module]:
        self.world.require_same([[list(table) for table in stack.tables] for stack in self._stacks], "the tables")
        for number, stack in enumerate(self._stacks):
            options = {"std": self._std, "seed": self._seed + number, "dtype": dtype, "group": self.world.group}
            shard = Shard(stack.rows, stack.width, **options)
            shard.table_starts = stack.starts.tolist()
            yield shard

    def _draw(self, rows: torch.Tensor) -> None:
        """A shard has drawn its own."""

    def _name_tables(self, state: dict[str, Any], prefix: str) -> None:
        """The stacks keep their names, by which a checkpoint loads at any world size."""

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """The `state_dict` of separate bags, on every rank. All of them call it together, and it must fit in memory."""
        whole = [shard.full_weight() for shard in self._shards]
        return {f"{table.name}.weight": rows for table, rows, _ in self._parts(whole, (0, 1))}

    @property
    def _shards(self) -> list[Any]:
        return list(self.stacks)

    def _pool(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        if self.world.size == 1:
            return super()._pool(arguments)
        with announcing_failure(shards := self._shards):
            batches = self._read(arguments)
            keys, places = zip(*(shard._distinct(bags.ids) for shard, bags in zip(shards, batches)))
        fetched = fetch_rows(shards, keys, [self._deferral(shard.weight) for shard in shards])
        return [
            stack.pool(rows, bags._replace(ids=own), is_sparse=False)
            for stack, rows, own, bags in zip(self._stacks, fetched, places, batches)
        ]
