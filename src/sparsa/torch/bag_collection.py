"""`EmbeddingBagCollection`: many tables in one call, and at the cost of one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn

from sparsa.array.interop import recorder
from sparsa.array.type_aliases import TensorLike
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.checks import checked_integer
from sparsa.torch.embeddings import EmbeddingBag
from sparsa.torch.fused_steps import defer_step
from sparsa.torch.lookup_autograd import Deferral
from sparsa.torch.optim import Optimizer
from sparsa.torch.stacked_ids import Bags, Stack, Table, checked_batch
from sparsa.torch.tables import FLOATS, empty_table, is_supported, uncompiled, wants_rows

TableLike = tuple[int, int] | nn.EmbeddingBag
ForTables = TensorLike | Sequence[TensorLike | None] | Mapping[str, TensorLike | None]


def _described(name: Any, given: Any, mode: str, padding_id: int | None, has_last_offset: bool) -> Table:
    if not isinstance(name, str) or not name or "." in name:
        raise SparsaValueError(f"a table's name must be a string with no dot in it, not {name!r}")
    if isinstance(given, nn.EmbeddingBag):
        if given.max_norm is not None or given.scale_grad_by_freq:
            raise SparsaValueError(f"table {name!r} has max_norm or scale_grad_by_freq; keep it out of the collection")
        padding_id = padding_id if given.padding_idx is None else given.padding_idx
        given, mode, has_last_offset = tuple(given.weight.shape), given.mode, given.include_last_offset
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise SparsaTypeError(f"table {name!r} must be a pair (rows, width) or an EmbeddingBag, not {given!r}")
    rows, width = (checked_integer(size, f"a size of table {name!r}") for size in given)
    if rows < 1 or width < 1:
        raise SparsaValueError(f"table {name!r} needs at least one row and one column, not {rows} and {width}")
    if mode not in ("sum", "mean", "max"):
        raise SparsaValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    return Table(name, rows, width, mode, padding_id, has_last_offset)


class EmbeddingBagCollection(nn.Module):
    """Many `EmbeddingBag`s in one call, whose results lie side by side.

    Its first weights and `state_dict` are those of a `ModuleList` or `ModuleDict` of separate bags. Tables of one width
    and mode are stacked in one parameter, so a step costs the same however many of them there are.

    Parameters
    ----------
    tables
        A list or a dict of `(rows, width)` pairs, or of `EmbeddingBag`s, whose weights and options are copied.
    mode
        "sum", "mean" or "max".
    padding_id
        An id that is left out of its bag, in each table with no `padding_idx` of its own. Here -1 names no row.
    include_last_offset
        As in PyTorch, for offsets that are given table by table.
    sparse
        Whether gradients are row-sparse. They always are while an optimizer from `sparsa.torch.optim` has the tables.
    dtype
        The type of the weights; by default that of the given bags, or PyTorch's default.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> bags = st.EmbeddingBagCollection({"user": (1000, 4), "tags": (50, 2)})
    >>> bags(torch.tensor([[7, 3], [900, 0], [7, 49]])).shape
    torch.Size([3, 6])
    >>> list(bags.state_dict())
    ['user.weight', 'tags.weight']
    """

    _share = 0, 1  # this process holds rows `_share[0]`, `_share[0] + _share[1]` and so on of each stack
    _is_replicated = False  # whether a `DataParallel` averages its gradients

    def __init__(
        self,
        tables: Iterable[TableLike] | Mapping[str, TableLike],
        mode: str = "sum",
        *,
        padding_id: int | None = None,
        include_last_offset: bool = False,
        sparse: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(tables, Mapping | nn.ModuleDict):
            given = dict(tables.items())
        elif isinstance(tables, Iterable):
            given = {str(number): table for number, table in enumerate(tables)}
        else:
            raise SparsaTypeError(f"tables must be a list or a dict, not a {type(tables).__name__}")
        if not given:
            raise SparsaValueError("a collection needs at least one table")
        if padding_id is not None and not -(2**63) <= (padding_id := checked_integer(padding_id, "padding_id")) < 2**63:
            raise SparsaValueError(f"padding_id must fit in 64 bits, and is {padding_id}")
        self._tables = [_described(*item, mode, padding_id, include_last_offset) for item in given.items()]
        copied = {name: table.weight for name, table in given.items() if isinstance(table, nn.EmbeddingBag)}
        if len({id(weight) for weight in copied.values()}) < len(copied):
            raise SparsaValueError("two tables share their weights; give one, and call the collection for each use")
        dtypes = {dtype} if dtype else {weight.dtype for weight in copied.values()} or {torch.get_default_dtype()}
        if len(dtypes) > 1 or not dtypes <= FLOATS:
            raise SparsaTypeError(f"the tables must have one real float type, not {sorted(map(str, dtypes))}")
        alike: dict[tuple[int, str, bool], list[int]] = {}
        for number, table in enumerate(self._tables):
            is_trained = table.name not in copied or copied[table.name].requires_grad
            alike.setdefault((table.width, table.mode, is_trained), []).append(number)
        self._stacks = [Stack(self._tables, numbers) for numbers in alike.values()]
        self._optimizer: Optimizer | None = None
        self.stacks = nn.ModuleList(self._holders(dtypes.pop(), sparse))
        for holder, (_, _, is_trained) in zip(self.stacks, alike):
            holder.requires_grad_(is_trained)
        for table, rows, own in self._parts([weight.detach() for weight in self._weights], self._share):
            if table.name in copied:
                rows.copy_(copied[table.name].detach()[own])
            else:
                self._draw(rows)
                if table.padding is not None and table.padding in (held := range(table.rows)[own]):
                    rows[held.index(table.padding)] = 0
        self.register_state_dict_post_hook(_after_state_dict)  # type: ignore[no-untyped-call]

    def _holders(self, dtype: torch.dtype, sparse: bool) -> Iterator[nn.Module]:
        """A module for each stack's `weight`. Wrappers for data parallelism know a table by its module's class."""
        for stack in self._stacks:
            weight = empty_table((stack.rows, stack.width), dtype)
            yield EmbeddingBag(stack.rows, stack.width, mode=stack.mode, sparse=sparse, _weight=weight)

    def _draw(self, rows: torch.Tensor) -> None:
        rows.normal_()

    def _parts(self, weights: Sequence[Any], share: tuple[int, int]) -> Iterator[tuple[Table, torch.Tensor, slice]]:
        """Each table in order, a view of its rows in a share of the stacks, and which of its rows those are."""
        (rank, size), parts = share, {}
        for stack, weight in zip(self._stacks, weights):
            for table, start in zip(stack.tables, stack.starts.tolist()):
                first, stop = (len(range(rank, row, size)) for row in (start, start + table.rows))
                parts[table.name] = table, weight[first:stop], slice((rank - start) % size, None, size)
        return (parts[table.name] for table in self._tables)

    @property
    def _weights(self) -> list[Any]:
        return [holder.weight for holder in self.stacks]

    @property
    def names(self) -> list[str]:
        """The tables' names, in order. Those of a list are "0", "1" and so on."""
        return [table.name for table in self._tables]

    @property
    def widths(self) -> list[int]:
        """The tables' widths, so that `result.split(bags.widths, 1)` gives each table's part."""
        return [table.width for table in self._tables]

    def fuse(self, optimizer: Optimizer | None) -> Self:
        """From now on each backward pass ends with the optimizer's step on the tables, and stores no gradient for them.

        Parameters
        ----------
        optimizer
            One from `sparsa.torch.optim` that has the collection's parameters, and perhaps the rest of the model, which
            its `step` goes on training. None undoes the fusion.

        Returns
        -------
        EmbeddingBagCollection
            This collection.

        Examples
        --------
        >>> import torch
        >>> import sparsa.torch as st
        >>> bags = st.EmbeddingBagCollection([torch.nn.EmbeddingBag.from_pretrained(torch.ones(2, 1), freeze=False)])
        >>> bags.fuse(st.optim.SGD(bags.parameters(), lr=0.25))(torch.tensor([[1]])).sum().backward()
        >>> bags.state_dict()["0.weight"]
        tensor([[1.0000],
                [0.7500]])
        """
        if optimizer is not None:
            if not isinstance(optimizer, Optimizer):
                raise SparsaTypeError(
                    f"only an optimizer from sparsa.torch.optim can be fused, not a {type(optimizer).__name__}"
                )
            for weight in self._weights:
                if weight.requires_grad:
                    optimizer._group_of(weight)
        self._optimizer = optimizer
        return self

    def _deferral(self, weight: torch.Tensor) -> Deferral | None:
        return None if self._optimizer is None else functools.partial(defer_step, self._optimizer, weight)

    def forward(
        self, input: ForTables, offsets: ForTables | None = None, per_sample_weights: ForTables | None = None
    ) -> torch.Tensor:
        """Pools each table's bags.

        Parameters
        ----------
        input
            Ids of shape (examples, tables) or (examples, tables, ids in a bag). Or with `offsets`, all the ids in one
            vector, table after table. Or a list or a dict with what each separate `EmbeddingBag` would take.
        offsets
            With one vector of ids, where each bag starts and the last ends: `tables * examples + 1` numbers, as in
            FBGEMM and TorchRec. With a list or a dict, one of the same kind.
        per_sample_weights
            In the form of `input`, for the mode "sum".

        Returns
        -------
        torch.Tensor
            A row for each example, of `sum(widths)` numbers.
        """
        if cause := "torch.fx" if isinstance(input, torch.fx.Proxy) else recorder():
            raise SparsaTypeError(f"{cause} cannot follow a collection; load its state_dict into separate bags")
        result: torch.Tensor = uncompiled(EmbeddingBagCollection._forward)(self, input, offsets, per_sample_weights)
        return result

    def _forward(self, *arguments: Any) -> torch.Tensor:
        results = [own.flatten(1) for own in self._pool(arguments)]
        if len(results) == 1:
            return results[0]
        parts: dict[int, torch.Tensor] = {}
        for stack, result in zip(self._stacks, results):
            parts.update(zip(stack.numbers, result.split(stack.width, 1)))  # type: ignore[no-untyped-call]
        return torch.cat([parts[number] for number in range(len(parts))], 1)

    def _read(self, arguments: Sequence[Any]) -> list[Bags]:
        """Each stack's bags."""
        if not all(map(is_supported, self._weights)):
            raise SparsaTypeError("a collection holds real floats on the CPU; load its state_dict into separate bags")
        batch = checked_batch(self._tables, *arguments)
        return [stack.bags(batch) for stack in self._stacks]

    def _pool(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """For each stack, examples x tables x width."""
        if self._optimizer is not None and torch.is_grad_enabled() and (self._is_replicated or self._is_under_ddp()):
            raise SparsaValueError(
                "replicas of a fused collection would each step on their own gradients, and drift apart; "
                "call fuse(None), or use sparsa.torch.distributed.ShardedEmbeddingBagCollection"
            )
        pooled = []
        for stack, holder, bags in zip(self._stacks, self.stacks, self._read(arguments)):
            weight: Any = holder.weight
            is_sparse = bool(getattr(holder, "sparse", False)) or wants_rows(weight)
            pooled.append(stack.pool(weight, bags, is_sparse, self._deferral(weight)))
        return pooled

    def _is_under_ddp(self) -> bool:
        wrapper = nn.parallel.DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
        own = {id(weight) for weight in self._weights} if wrapper and wrapper.process_group.size() > 1 else ()
        return bool(own) and any(id(parameter) in own for parameter in wrapper._module_parameters)

    def _name_tables(self, state: dict[str, Any], prefix: str) -> None:
        """Replaces the stacks in a `state_dict` by views of their tables."""
        weights = [state.pop(f"{prefix}stacks.{number}.weight") for number in range(len(self.stacks))]
        state.update((f"{prefix}{table.name}.weight", rows) for table, rows, _ in self._parts(weights, self._share))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Whole tables are copied into their stacks, which then load themselves."""
        keys = [f"{prefix}stacks.{number}.weight" for number in range(len(self._stacks))]
        if keys[0] not in state_dict:
            weights = [empty_table(w.shape, w.dtype, "cpu") if w.is_meta else w for w in self._weights]
            for table, rows, own in self._parts([weight.detach() for weight in weights], self._share):
                key, in_torchrec = (f"{prefix}{infix}{table.name}.weight" for infix in ("", "embedding_bags."))
                if (saved := state_dict.pop(key if key in state_dict else in_torchrec, None)) is None:
                    missing_keys.append(key)
                elif not torch.is_tensor(saved) or saved.shape != (table.rows, table.width):
                    found = tuple(saved.shape) if torch.is_tensor(saved) else type(saved).__name__
                    error_msgs.append(f"{key} is {found} in the checkpoint, and {table.rows, table.width} in the model")
                else:
                    rows.copy_(saved.detach()[own])
            state_dict.update(zip(keys, weights))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{table.name}: {table.rows} x {table.width}" for table in self._tables)


def _after_state_dict(module: EmbeddingBagCollection, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    module._name_tables(state, prefix)
