"""Reads one step's index expressions. Every type is checked, and every subscript is known or checked to be in range."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from sparsa.compiler.graph.indirect import checked_subscript
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation import expressions
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Access, DType, Expression, Index, Number, Operand
from sparsa.compiler.notation.monoids import Monoid
from sparsa.compiler.notation.presence import Presence, both, either, masked
from sparsa.compiler.notation.sizes import Size
from sparsa.exporting import schema
from sparsa.exporting.schema import item, named, require, typed
from sparsa.exporting.stored_sizes import Sizes
from sparsa.tracing.terms import literal
from sparsa.tracing.trace import MAXIMUM_RESULT_RANK

Bound = Collection[Index]


def monoid_for(name: Any, dtype: DType) -> Monoid:
    monoid = named(schema.STORED_MONOIDS, name, "reduction")
    require(monoid.combine.signature(dtype, dtype)[1] == dtype or name == "multiply", f"{name} cannot fold {dtype}")
    return monoid


class Reader:
    """`operand` finds a value by its number, and `argument` an input that is a number, as a dtype."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        declared: Any,
        operand: Callable[[Any], Operand],
        argument: Callable[[Any, DType], Expression],
    ) -> None:
        self._graph, self._sizes, self._operand, self._argument = graph, sizes, operand, argument
        self.indices = [Index(schema.label(name), sizes.extent(size)) for name, size in typed(declared, list)]
        require(len(self.indices) <= MAXIMUM_RESULT_RANK, "a step has too many indices")

    def expression(self, stored: Any, bound: Bound, in_subscript: bool = False) -> Expression:
        def read(part: Any, more: Bound = ()) -> Expression:
            return self.expression(part, [*bound, *more], in_subscript)

        match typed(stored, list):
            case ["index", number]:
                require((index := item(self.indices, number)) in bound, "an index has no loop")
                return index
            case ["size", name]:
                return expressions.Extent(self._sizes[name])
            case ["number", name, text]:
                return literal(schema.number_from(text, dtype := schema.dtype_named(name))).as_type(dtype)
            case ["argument", name, number]:
                return self._argument(number, schema.dtype_named(name))
            case ["element", number, *subscripts]:
                operand = self._operand(number)
                require(not (in_subscript and operand.structure), "a subscript reads a sparse tensor")
                return self.access(operand, [self.expression(own, bound, True) for own in subscripts])
            case ["apply", name, *operands]:
                return _applied(name, tuple(map(read, operands)))
            case ["cast", name, value]:
                return expressions.cast(read(value), schema.dtype_named(name))
            case ["on", mask, value] if not in_subscript:
                return masked(self._mask(mask, bound), read(value))
            case ["reduce", name, numbers, value] if not in_subscript:
                own = tuple(item(self.indices, number) for number in numbers)
                require(len({*bound, *own}) == len(bound) + len(own), "an index has two loops")
                body = read(value, own)
                return expressions.Reduce(monoid_for(name, body.dtype), own, body)
        raise schema.UnknownNameError(f"this release has no expression like {stored!r:.60}")

    def _mask(self, stored: Any, bound: Bound) -> Presence:
        kind, *terms = typed(stored, list)
        if kind == "all" or (kind == "any" and terms):
            return (both if kind == "all" else either)(*(self._mask(term, bound) for term in terms))
        access = self.expression(stored, bound)
        if not (isinstance(access, Access) and access.operand.is_sparse):
            raise schema.MalformedError("a mask is not made of sparse tensors")
        return access

    def access(self, operand: Operand, subscripts: Sequence[Expression]) -> Access:
        require(len(subscripts) == len(operand.shape), "an element has the wrong number of subscripts")
        if operand.structure is None:
            return Access(operand, tuple(map(self.in_range, subscripts, operand.shape)))
        for subscript, size in zip(subscripts, operand.shape):
            if not isinstance(subscript, Index):
                raise schema.MalformedError("a sparse tensor has a computed subscript")
            self._sizes.equate(size, subscript.extent)
        return Access(operand, tuple(subscripts))

    def in_range(self, subscript: Expression, size: Size) -> Expression:
        require(subscript.dtype.kind in "iu", "a subscript is no integer")
        if isinstance(subscript, Index):
            extent = subscript.extent
            if extent.root is size.root or (size.constant is not None and extent.constant == size.constant):
                self._sizes.equate(size, extent)
                return subscript
            # Passes take an index by itself to run over the whole of its dimension.
            subscript = expressions.apply("add", subscript, Number(INDEX_DTYPE, 0))
        elif isinstance(subscript, Number) and subscript.value in range(size.constant or 0):
            return Number(INDEX_DTYPE, subscript.value)
        return checked_subscript(self._graph, subscript, size)


def _applied(name: Any, operands: tuple[Expression, ...]) -> Expression:
    function, dtypes = named(schema.STORED_FUNCTIONS, name, "function"), tuple(operand.dtype for operand in operands)
    require(len(operands) == function.arity, f"{name} has the wrong number of operands")
    if name == "multiply" and dtypes[0] == dtypes[1]:  # which is in that type, even for 8-bit integers
        return expressions.Apply(dtypes[0], function, operands)
    taken, result = function.signature(*dtypes)
    require(tuple(taken) == dtypes, f"{name} does not take {' and '.join(map(str, dtypes))}")
    return expressions.Apply(np.dtype(result), function, operands)
