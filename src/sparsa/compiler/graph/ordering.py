"""Sorts by values of any type, with `GroupBy`: each value becomes words of 32 bits that are in the same order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.grouping import GroupBy
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.views import reshaped
from sparsa.compiler.loop import loop_expressions as loop
from sparsa.compiler.loop.arithmetic import is_nan
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.types import Type
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    Apply,
    Expression,
    Extent,
    Index,
    Number,
    apply,
    array_operand,
    cast,
)
from sparsa.compiler.notation.functions import Function
from sparsa.compiler.notation.sizes import Size, constant_size

_WORD = np.dtype(np.uint32)


def _ordinal(builder: Builder, x: loop.Expression) -> loop.Expression:
    type = Type("uint", x.type.bits, x.type.lanes)
    ones, sign = loop.Constant(type, 2**type.bits - 1), loop.Constant(type, 2 ** (type.bits - 1))
    if x.type.is_integer:
        return loop.cast(x, type) ^ sign if x.type.is_signed else x
    bits = builder.let(loop.reinterpret(x, type), "bits")
    return loop.select(is_nan(x), ones, loop.select(x < 0, bits ^ ones, bits | sign))


ORDINAL = Function(
    "ordinal",
    1,
    "never",
    lambda kind: ((kind,), np.dtype(f"u{kind.itemsize}")),
    _ordinal,
    "An unsigned integer that grows with x. It is the same for both zeros, and largest for every NaN.",
)


def _words(value: Expression) -> Iterator[tuple[Expression, int]]:
    """Each with its largest value, from the most significant on. Complex numbers are in NumPy's order."""
    dtype = value.dtype
    if dtype.kind == "c":
        for part in apply("isnan", value), apply("real", value), apply("imag", value):
            yield from _words(part)
    elif dtype.kind == "b":
        yield cast(value, _WORD), 1
    else:
        value = value if dtype.kind in "iu" or dtype.itemsize > 2 else cast(value, np.dtype(np.float32))
        ordinal = Apply(np.dtype(f"u{value.dtype.itemsize}"), ORDINAL, (value,))
        if value.dtype.itemsize == 8:
            yield cast(apply("right_shift", ordinal, Number(ordinal.dtype, 32)), _WORD), 2**32 - 1
        yield cast(ordinal, _WORD), 256 ** min(value.dtype.itemsize, 4) - 1


def sorting_order(
    graph: Graph, indices: Sequence[Index], keys: Sequence[Expression], descending: bool = False
) -> Expression:
    """Where along the last index the element lies that a stable sort brings here. The first key is most significant."""
    *outer, along = indices
    row: Expression = Number(INDEX_DTYPE, 0)
    for index in outer:
        row = apply("add", apply("multiply", row, Extent(index.extent)), index)
    words: list[tuple[Expression, Size]] = [(row, graph.product([i.extent for i in outer]))] if outer else []
    for word, largest in (word for key in keys for word in _words(key)):
        words.append((apply("subtract", Number(_WORD, largest), word) if descending else word, constant_size(largest)))
    shape, dense = [index.extent for index in indices], dense_format(range(len(indices)))
    count = graph.product(shape)
    arrays = tuple(reshaped(graph, define(graph, indices, word, format=dense), [count]) for word, _ in words)
    order = array_operand(f"{graph.fresh_name()}.order", INDEX_DTYPE, (count,))
    graph.nodes.append(GroupBy(order, (), arrays, tuple(extent for _, extent in words)))
    place = Access(reshaped(graph, order, shape), tuple(indices))
    return apply("subtract", place, apply("multiply", row, Extent(along.extent))) if outer else place
