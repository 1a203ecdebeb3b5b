"""Turns a batch for many tables into bags of one stack: tables of one width, end to end in one array."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from sparsa.array.interop import from_dense_torch, to_dense_torch
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Index, Number, apply, cast
from sparsa.compiler.notation.presence import masked
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaError, SparsaIndexError, SparsaTypeError, SparsaValueError
from sparsa.ops.lookups import _bags
from sparsa.torch.lookup_autograd import Deferral, checked_bags, checked_ids, pool
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import Tracer

PADDING, _OUT_OF_RANGE = -1, -2  # among a stack's ids


class Table(NamedTuple):
    """One table of a collection."""

    name: str
    rows: int
    width: int
    mode: str
    padding: int | None
    has_last_offset: bool


class Bags(NamedTuple):
    """As `sa.embedding_bag` takes them, with one vector of ids."""

    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None


def checked_batch(tables: Sequence[Table], input: Any, offsets: Any, weights: Any) -> Bags:
    """The arguments of a collection, as bags that come table after table."""
    if isinstance(input, list | tuple | Mapping):
        input, offsets, weights = _joined(tables, input, offsets, weights)
    ids, count = checked_ids(input), len(tables)
    if weights is not None:
        if other := next((table for table in tables if table.mode != "sum"), None):
            raise SparsaValueError(f"per_sample_weights needs mode='sum', not {other.mode!r}")
        weights = _checked_weights(weights, ids)
    if offsets is None:
        if ids.ndim not in (2, 3) or ids.shape[1] != count:
            raise SparsaValueError(
                f"without offsets, the ids must have shape (examples, {count}) or (examples, {count}, ids in a bag) "
                f"for {count} tables, and have {tuple(ids.shape)}"
            )
        offsets = torch.arange(len(ids) * count + 1) * math.prod(ids.shape[2:])
        weights = None if weights is None else weights.transpose(0, 1).reshape(-1)
        return Bags(ids.transpose(0, 1).reshape(-1), offsets, weights)
    offsets = checked_ids(offsets, "offsets")
    if ids.ndim != 1 or offsets.ndim != 1 or not len(offsets) or (len(offsets) - 1) % count:
        raise SparsaValueError(
            f"for {count} tables, the ids must be 1-D and there must be {count} * examples + 1 offsets; "
            f"their shapes are {tuple(ids.shape)} and {tuple(offsets.shape)}"
        )
    return Bags(ids, _checked_offsets(offsets, len(ids)), weights)


def _checked_weights(weights: Any, ids: torch.Tensor) -> torch.Tensor:
    if not (isinstance(weights, torch.Tensor) and weights.is_floating_point()):
        raise SparsaTypeError(
            f"per_sample_weights must be a tensor of floats, not {getattr(weights, 'dtype', weights)}"
        )
    if weights.shape != ids.shape:
        raise SparsaValueError(f"per_sample_weights has shape {tuple(weights.shape)}, and the ids {tuple(ids.shape)}")
    return weights


def _checked_offsets(offsets: torch.Tensor, count: int) -> torch.Tensor:
    """A copy, so that the caller may fill its own again before the backward pass."""
    own = from_dense_torch(offsets).astype(np.int64)
    if own[0] != 0 or own[-1] != count:
        raise SparsaValueError(f"the offsets must run from 0 to the {count} ids, not from {own[0]} to {own[-1]}")
    if (falls := own[1:] < own[:-1]).any():
        place = falls.argmax() + 1
        raise SparsaValueError(f"offsets[{place}] = {own[place]} is less than the {own[place - 1]} before it")
    return torch.from_numpy(own)


def _for_each(tables: Sequence[Table], given: Any, what: str) -> list[Any]:
    if given is None:
        return [None] * len(tables)
    if isinstance(given, Mapping):
        names = [table.name for table in tables]
        if stray := [name for name in given if name not in names]:
            raise SparsaValueError(f"{what} has {stray[0]!r}, and the tables are {names}")
        return [given.get(name) for name in names]
    if not isinstance(given, list | tuple):
        raise SparsaTypeError(f"with ids for each table, {what} must be a list or a dict too")
    if len(given) != len(tables):
        raise SparsaValueError(f"{what} has {len(given)} items, and there are {len(tables)} tables")
    return list(given)


def _joined(tables: Sequence[Table], input: Any, offsets: Any, weights: Any) -> Bags:
    """The arguments of separate bags, end to end."""
    given = map(_for_each, [tables] * 3, (input, offsets, weights), ("input", "offsets", "per_sample_weights"))
    parts, starts, count = [], [], 0
    for table, *arguments in zip(tables, *given):
        try:
            parts.append(part := _flat(table, *arguments))
        except SparsaError as error:
            raise type(error)(f"table {table.name!r}: {error}") from None
        starts.append(part.offsets[:-1] + count)
        count += len(part.ids)
        if len(starts[-1]) != len(starts[0]):
            raise SparsaValueError(
                f"table {table.name!r} has {len(starts[-1])} bags, and table {tables[0].name!r} has {len(starts[0])}"
            )
    if any(part.weights is not None for part in parts):
        weights = torch.cat([torch.ones(len(p.ids)) if p.weights is None else p.weights for p in parts])
    else:
        weights = None
    return Bags(torch.cat([part.ids for part in parts]), torch.cat([*starts, torch.tensor([count])]), weights)


def _flat(table: Table, input: Any, offsets: Any, weights: Any) -> Bags:
    if input is None:
        raise SparsaValueError("it was given no ids")
    ids, offsets, weights = checked_bags(input, offsets, weights, table.rows, table.mode, table.has_last_offset)
    weights = None if weights is None else _checked_weights(weights, ids).reshape(-1)
    if offsets is None:
        return Bags(ids.reshape(-1).long(), torch.arange(len(ids) + 1) * ids.shape[1], weights)
    if not len(offsets):
        raise SparsaValueError("with include_last_offset, the offsets cannot be empty")
    return Bags(ids.long(), _checked_offsets(offsets, len(ids)), weights)


class Stack:
    """The tables with these `numbers` in a collection. Table `numbers[m]` begins at row `starts[m]`."""

    def __init__(self, tables: Sequence[Table], numbers: Sequence[int]) -> None:
        self.tables, self.numbers = [tables[number] for number in numbers], list(numbers)
        self._all_tables = len(tables)
        self.width, self.mode = self.tables[0].width, self.tables[0].mode
        rows = np.array([table.rows for table in self.tables])
        self.starts, self.rows = np.cumsum(rows) - rows, sum(table.rows for table in self.tables)
        self.padding = PADDING if any(table.padding is not None for table in self.tables) else None
        paddings = [(table.padding or 0, table.padding is not None) for table in self.tables]
        self._limits = self.starts, rows, *map(np.array, zip(*paddings))
        self._dtype = np.dtype(np.int32 if self.rows < 2**31 else np.int64)

    def bags(self, batch: Bags) -> Bags:
        """Its part of a collection's batch, with each id checked against its own table and moved to that one's rows."""
        examples = (len(batch.offsets) - 1) // self._all_tables
        ids, offsets, weights = batch if len(self.tables) == self._all_tables else self._selected(batch, examples)
        given, cuts = from_dense_torch(ids), offsets.numpy()[np.arange(len(self.tables) + 1) * examples]
        stacked = call(_stacked, (self._dtype, self.padding is not None), (given, cuts, *self._limits))
        if stacked.size and stacked.min() == _OUT_OF_RANGE:
            member, example = divmod(offsets.numpy().searchsorted(place := stacked.argmin(), "right") - 1, examples)
            raise SparsaIndexError(
                f"id {given[place]} in example {example} is out of range "
                f"for table {self.tables[member].name!r}, which has {self.tables[member].rows} rows"
            )
        return Bags(to_dense_torch(stacked), offsets, weights)

    def _selected(self, batch: Bags, examples: int) -> Bags:
        cuts = batch.offsets[torch.arange(self._all_tables + 1) * examples].diff().tolist()

        def gathered(values: torch.Tensor) -> torch.Tensor:
            parts = torch.split(values, cuts)
            return torch.cat([parts[number] for number in self.numbers])

        lengths = batch.offsets.diff().view(self._all_tables, examples)[self.numbers]
        offsets = torch.nn.functional.pad(lengths.view(-1).cumsum(0), (1, 0))
        return Bags(gathered(batch.ids), offsets, None if batch.weights is None else gathered(batch.weights))

    def pool(self, rows: torch.Tensor, bags: Bags, is_sparse: bool, deferral: Deferral | None = None) -> torch.Tensor:
        """Examples x tables x width."""
        return pool(rows, *bags, self.padding, self.mode, is_sparse, deferral, len(self.tables))


def _stacked(trace: Trace, dtype: np.dtype[Any], is_padded: bool, ids: Tracer, cuts: Tracer, *limits: Tracer) -> Any:
    """The stack's row for each id. Each table's ids lie between two `cuts`."""
    pattern = _bags(trace, cuts, Index("place", ids.sizes[0]))
    table, place = pattern.indices
    start, rows, padding, has_padding = (limit.at([table]).expression for limit in limits)
    id = cast(ids.at([place]).expression, INDEX_DTYPE)
    is_inside = apply("logical_and", apply("greater_equal", id, Number(INDEX_DTYPE, 0)), apply("less", id, rows))
    row = apply("where", is_inside, apply("add", id, start), Number(INDEX_DTYPE, _OUT_OF_RANGE))
    if is_padded:
        is_padding = apply("logical_and", has_padding, apply("equal", id, padding))
        row = apply("where", is_padding, Number(INDEX_DTYPE, PADDING), row)
    return trace.define([table, place], typed(masked(pattern, cast(row, dtype)))).values
