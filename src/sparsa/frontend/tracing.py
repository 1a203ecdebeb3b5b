"""Tracing: running a function on stand-ins for its arguments, to record a Graph."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.formats.format import AnyFormat, dense_format
from sparsa.formats.levels import Array
from sparsa.frontend.arithmetic import CURRENT_TRACE
from sparsa.frontend.holders import Holder
from sparsa.frontend.operands import normalised
from sparsa.frontend.tensor import Tensor
from sparsa.frontend.terms import Term, typed
from sparsa.frontend.traced import Traced, TracedTensor
from sparsa.frontend.traced_numbers import TracedArgument, TracedLiteral
from sparsa.graph.define import define
from sparsa.graph.nodes import Graph
from sparsa.graph.table_reads import catch_up_reads
from sparsa.graph.views import indices_for
from sparsa.lower.tables import TICKS, Layout, Table
from sparsa.notation.expressions import Index, Number, Operand, Strides, Structure
from sparsa.notation.sizes import Size
from sparsa.schedule.schedule import Schedule

MAXIMUM_RANK, MAXIMUM_RESULT_RANK = 16, 32
CURRENT: contextvars.ContextVar[Trace | None] = CURRENT_TRACE


class TracedTable(NamedTuple):
    """A parameter in a trace. `value` is what the function computes with."""

    table: Table
    value: TracedTensor


class Trace:
    """`captured` are the arrays and tensors that the function used without being given them.

    They become further arguments, held by reference.
    """

    is_on_cpu = True

    def __init__(self, graph: Graph | None = None) -> None:
        self.graph = graph or Graph()
        self.captured: list[Any] = []
        self.stand_ins: dict[int, tuple[Any, Traced]] = {}  # by id; the object is held so that its id stays its own
        self.watching: dict[Operand, TracedTensor] = {}  # the copies that gradients are being taken with respect to
        self._structures: dict[object, Structure] = {}
        self._tables: list[TracedTable] = []
        self._given_tables: list[tuple[int, Array, TracedTensor]] = []  # an argument's place, weights and stand-in
        self._examples: dict[Operand, tuple[int, Array]] = {}

    @contextmanager
    def active(self) -> Iterator[Trace]:
        token = CURRENT.set(self)
        try:
            yield self
        finally:
            CURRENT.reset(token)
            self._examples, self._given_tables = {}, []  # a program must not keep its first call alive

    def _take_places(self, count: int) -> int:
        self.graph.argument_count += count
        return self.graph.argument_count - count

    def add_input(self, operand: Operand) -> Operand:
        if len(operand.shape) > MAXIMUM_RANK:
            raise SparsaValueError(
                f"{operand.name} has {len(operand.shape)} dimensions, and kernels take at most {MAXIMUM_RANK}"
            )
        self.graph.inputs.append((self._take_places(1 if operand.structure is None else 2), operand))
        return operand

    def argument(self, name: str, value: Any) -> Traced:
        """The stand-in for the next argument, which must be normalised."""
        if self.graph.example_arguments is not None:
            self.graph.example_arguments.append(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, Tensor):
            pattern, values = value._pattern, value._slot_values()
            density = min(0.5, max(pattern.slots, 1) / max(math.prod(pattern.shape), 1))
            structure = self._structures.setdefault(pattern.identity, Structure(density))
            self.graph.examples.setdefault(structure, pattern)
            shape = tuple(map(Size, pattern.shape))
            operand = Operand(name, value.dtype, shape, pattern.sized_format, structure, values is not None)
            self.add_input(operand)
            if pattern.is_array:
                return self.dense_pattern(shape, name)
            return TracedTensor(self, operand, None if values is None or value._values.adopts else value.dtype)
        if isinstance(value, np.ndarray):
            order, strides = _layout(value)
            operand = Operand(name, value.dtype, tuple(map(Size, value.shape)), dense_format(order), strides=strides)
            self._examples[operand] = self.graph.argument_count, value
            return TracedTensor(self, self.add_input(operand))
        if isinstance(value, np.generic):
            return TracedArgument(self, name, self._take_places(1), value.dtype, value.item())
        return TracedArgument(self, name, self._take_places(1), type(value), value)

    def lift(self, value: Any, name: str = "constant") -> Traced:
        """Any operand, as a value of this trace."""
        if isinstance(value, Traced) and value.trace is self:
            return value
        if isinstance(value, Holder):
            if self.is_on_cpu:
                normalised(value._weights, name)  # raises if it is on a GPU
            return self._lift_parameter(value, name)
        if id(value) in self.stand_ins:
            return self.stand_ins[id(value)][1]
        if isinstance(value, TracedLiteral):
            return TracedLiteral(self, value.kind, value.example)
        if isinstance(value, Traced):
            raise SparsaTypeError("a traced value was kept after its function returned; return it instead")
        if isinstance(plain := normalised(value, name), Tensor | np.ndarray):
            lifted = self.argument(name, plain)
        elif isinstance(value, np.ndarray):  # 0-d, and it may be updated in place
            lifted = self.argument(name, plain := value if type(value) is np.ndarray else np.asarray(plain))
        elif isinstance(plain, np.generic):
            return TracedLiteral(self, plain.dtype, plain.item())
        else:
            return TracedLiteral(self, type(plain), plain)
        if isinstance(plain, Tensor) and (values := plain._values).adopts:
            self.graph.conditions.append(lambda flat: values.adopts)
        self.captured.append(plain)
        self.stand_ins[id(value)] = value, lifted
        return lifted

    def add_table(self, weights: Traced, layout: Layout, arrays: Iterator[Traced], is_scalar: bool) -> TracedTable:
        """Takes the arrays that the layout names from `arrays`."""
        weights = self.tensor_of(weights)
        own = {name: self.tensor_of(next(arrays)).operand for name in layout.names}

        def has_rested() -> bool:
            place, clock = self._examples[own["clock"]]
            if not clock[TICKS]:
                self.graph.conditions.append(lambda flat: not flat[place][TICKS])
            return bool(clock[TICKS])

        table = Table(weights.operand, layout, tuple(own.values()), has_rested)
        self._tables.append(TracedTable(table, weights.reshape(()) if is_scalar else weights))
        self._given_tables.append((*self._examples[weights.operand], self._tables[-1].value))
        return self._tables[-1]

    def _lift_parameter(self, parameter: Holder, name: str) -> Traced:
        """A parameter is one value, whether the function is given it or holds it, as a layer does."""
        if id(parameter) not in self.stand_ins:
            weights, arrays, conditions = parameter._weights, parameter._arrays, self.graph.conditions
            places = [place for place, *_ in self._given_tables]
            same = [example is weights for _, example, _ in self._given_tables]
            conditions.append(lambda flat: [flat[place] is weights for place in places] == same)
            if any(same):
                value = self._given_tables[same.index(True)][2]
            else:
                conditions.append(lambda flat: parameter._arrays is arrays)
                names = [f"{name}.{part}" for part in parameter._layout.names]
                traced = map(self.argument, [name, *names], [weights, *arrays])
                value = self.add_table(next(traced), parameter._layout, traced, parameter._is_scalar).value
                self.captured += weights, *arrays
                self._given_tables.pop()
            self.stand_ins[id(parameter)] = parameter, value
        value = self.tensor_of(self.stand_ins[id(parameter)][1])
        while value.operand in self.watching:
            value = self.watching[value.operand]
        return value

    def catch_up_tables(self, outputs: Sequence[Operand]) -> None:
        """Once all the reads of the parameters have been traced. `outputs` are what is wanted of the nodes so far."""
        if self._tables:
            catch_up_reads(self.graph, [table for table, _ in self._tables], outputs)
        self.forget_tables()

    def forget_tables(self) -> None:
        """For a program that has put in its own catch-ups."""
        self._tables = []

    def define(
        self,
        indices: Sequence[Index],
        value: Term,
        name: str | None = None,
        format: AnyFormat | None = None,
        schedule: Schedule | None = None,
    ) -> TracedTensor:
        if len(indices) > MAXIMUM_RESULT_RANK:
            raise SparsaValueError(f"a result has at most {MAXIMUM_RESULT_RANK} dimensions, not {len(indices)}")
        result = define(self.graph, indices, value.expression, name=name, format=format, schedule=schedule)
        is_weak = isinstance(value.kind, type) and not indices
        return TracedTensor(self, result, value.kind if is_weak or value.kind is None else result.dtype)

    def dense_pattern(self, sizes: Sequence[Size], name: str | None = None) -> TracedTensor:
        """A plain array of ones, which takes the other operand's dtype."""
        return self.define(indices_for(sizes), typed(Number(np.dtype(np.float64), 1.0), adopts=True), name)

    def tensor_of(self, value: Any) -> TracedTensor:
        """As `lift`, but a number becomes a 0-d tensor."""
        traced = self.lift(value)
        return traced if isinstance(traced, TracedTensor) else self.define((), traced.at(()))


def _layout(array: Array) -> tuple[list[int], Strides]:
    """The dimensions from the largest stride to the smallest, and what is known of the strides."""
    order = list(range(array.ndim))
    if array.flags.c_contiguous:
        return order, "packed"
    order.sort(key=lambda d: (array.shape[d] > 1, array.strides[d] == array.itemsize, -abs(array.strides[d] or 2**62)))
    if array.transpose(order).flags.c_contiguous:
        return order, "packed"
    return order, "unit" if array.strides[order[-1]] == array.itemsize else "any"


def broadcast(operands: Sequence[Traced]) -> tuple[tuple[Index, ...], list[Term]]:
    """The result's indices, and each operand's element there."""
    rank = max(operand.ndim for operand in operands)
    sizes = []
    for back in range(rank, 0, -1):
        found = [operand.sizes[-back] for operand in operands if operand.ndim >= back]
        sizes.append(next((size for size in found if size.example != 1), found[0]))
        if any(size.example not in (1, sizes[-1].example) for size in found):
            shapes = " and ".join(f"{o.name} of shape {o.example_shape}" for o in operands if o.ndim)
            raise SparsaValueError(f"{shapes} cannot be broadcast together")
    indices = indices_for(sizes)
    return indices, [operand.broadcast_at(indices[rank - operand.ndim :]) for operand in operands]
