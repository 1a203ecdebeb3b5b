"""Tracing: running a function on tracers for its arguments, to record a Graph."""

from __future__ import annotations

import contextvars
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sparsa.array import interop
from sparsa.array.base import CURRENT_TRACE
from sparsa.array.operands import NUMBER_TYPES, normalised
from sparsa.array.parameter_base import ParameterBase, TableLayout
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.formats.format import AnyFormat, dense_format
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import Index, Number, Operand, Strides, Structure, indices_for
from sparsa.compiler.notation.promotion import Kind
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.tracing.captures import Capture, ConvertedCapture, NumberCapture, Snapshot, TensorCapture, TorchCapture
from sparsa.tracing.guard_evaluation import Evaluator
from sparsa.tracing.guards import Guard, Observer
from sparsa.tracing.number_tracers import ArgumentTracer, LiteralTracer
from sparsa.tracing.terms import Scalar, Term, typed
from sparsa.tracing.tracer import TensorTracer, Tracer

MAXIMUM_RANK, MAXIMUM_RESULT_RANK = 16, 32
CURRENT: contextvars.ContextVar[Trace | None] = CURRENT_TRACE


class TracedTable(NamedTuple):
    """A parameter in a trace: its weights, its layout and the arrays that this names. The function gets `value`."""

    parts: tuple[Operand, Any, tuple[Operand, ...]]
    value: TensorTracer


class _Lifted(NamedTuple):
    source: Any  # it is held, so that its id stays its own
    traced: Tracer
    number: int | None = None  # among the captures
    snapshot: Snapshot | None = None


class Trace:
    """Records one run of a function. With an `observer`, it also finds what the function depends on outside."""

    is_on_cpu = True
    device_backend: Backend | None = None  # on a GPU, what can run a part of the program while it is traced
    # `optim` sets it, to the pass that brings the rows which a program reads up to date.
    before_table_reads: ClassVar[Callable[[Trace, Sequence[TracedTable], Sequence[Operand]], None]]

    def __init__(self, graph: Graph | None = None, observer: Observer | None = None) -> None:
        self.graph, self.observer = graph or Graph(), observer
        self.captures: list[Capture] = []
        self.parameters: list[ParameterBase] = []  # the captured ones
        self.tape: Any = None
        self.watching: dict[Operand, TensorTracer] = {}  # the copies that gradients are being taken with respect to
        self.structures: dict[object, Structure] = {}  # by the identity of a pattern
        self.is_row_major = True  # whether NumPy would surely have laid out every value so far in that order
        self.has_no_grad_block = False  # with operators in it
        self._is_repeatable = True
        self._lifted: dict[int, _Lifted] = {}
        self._named_numbers: set[Any] = set()
        self._passed: dict[Any, ArgumentTracer] = {}
        self._tables: list[TracedTable] = []
        self._given_tables: list[tuple[int, Array, TensorTracer]] = []  # an argument's place, weights and tracer
        self._examples: dict[Operand, tuple[int, Array]] = {}
        if observer and observer.references.has_users_code and "torch" in sys.modules:
            from sparsa.tracing.torch_tape import Tape  # which imports PyTorch

            self.tape = Tape()

    @property
    def root(self) -> Trace:
        """The trace of the whole program, if this is that of a loop's body."""
        return self

    @contextmanager
    def active(self) -> Iterator[Trace]:
        token = CURRENT.set(self)
        try:
            with self.tape or nullcontext():
                yield self
        finally:
            CURRENT.reset(token)
            self._examples, self._given_tables = {}, []  # a program must not keep its first call alive

    def untaped(self) -> AbstractContextManager[Any]:
        """For Sparsa's own look at a PyTorch tensor, which each call takes anew."""
        return self.root.tape.paused() if self.root.tape else nullcontext()

    def finish(self) -> Guard | None:
        """Once the function has returned. Gives the guard of its program."""
        for key in list(self._lifted):
            self._freeze_if_changed(key)
        self._lifted.clear()
        if self.observer is None:
            return None
        is_taped = bool(self.tape and (self.tape.operations or self.tape.grad_mode is not None))
        is_asked = self.tape and "is_grad_enabled" in self.observer.references.uses.attributes
        settings = [sys.modules["torch"].is_grad_enabled] if is_taped or is_asked else []
        if self.tape:
            self.tape.check_ending(self.observer.references.present_values())
        return self.observer.guard(self._is_repeatable and (not self.tape or self.tape.is_repeatable), settings)

    def require_retracing(self) -> None:
        """Python has seen something that no guard checks, so the program serves only this call."""
        self.root._is_repeatable = False

    def random_state(self) -> Any:
        """It changes when the function draws random numbers with NumPy, PyTorch or Python."""
        root = self.root
        return root.observer and root.observer.random_states(), root.tape and root.tape.draws

    def note_read(self, tensor: Tensor) -> None:
        """Python is computing with a tensor's values, so the program holds only while they stay."""
        if observer := self.root.observer:
            observer.note_read(tensor)

    def passed_literal(self, kind: Kind, number: Scalar) -> ArgumentTracer | None:
        """A literal that is likely to change is passed by value, so that its next value needs no compiling."""
        if self.observer is None or not self.observer.may_change(number, number in self._named_numbers):
            return None
        if (key := (kind, type(number), number)) not in self._passed:
            self._passed[key] = ArgumentTracer(self, "number", self.capture_number(None, number), kind, number)
        return self._passed[key]

    def capture_number(self, evaluator: Evaluator | None, example: Scalar) -> int:
        """Gives its place among the flat arguments. Without an evaluator, it stays as it is."""
        assert self.graph.example_arguments is not None
        self.graph.example_arguments.append(example)
        self.captures.append(NumberCapture(evaluator, example) if evaluator else Capture(example))
        return self._take_places(1)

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

    def argument(self, name: str, value: Any) -> Tracer:
        """The tracer for the next argument, which must be normalised."""
        if self.graph.example_arguments is not None:
            self.graph.example_arguments.append(value.item() if isinstance(value, np.generic) else value)
        if isinstance(value, Tensor):
            pattern, values = value._pattern, value._values.read(value._pattern)
            density = min(0.5, max(pattern.value_count, 1) / max(math.prod(pattern.shape), 1))
            structure = self.structures.setdefault(pattern.identity, Structure(density))
            self.graph.examples.setdefault(structure, pattern)
            shape = tuple(map(Size, pattern.shape))
            operand = Operand(name, value.dtype, shape, pattern.sized_format, structure, values is not None)
            self.add_input(operand)
            if pattern.is_array:
                return self.dense_pattern(shape, name)
            return TensorTracer(self, operand, None if values is None or value._values.adopts else value.dtype)
        if isinstance(value, np.ndarray):
            order, strides = _layout(value)
            self.is_row_major &= order == sorted(order)
            operand = Operand(name, value.dtype, tuple(map(Size, value.shape)), dense_format(order), strides=strides)
            self._examples[operand] = self.graph.argument_count, value
            return TensorTracer(self, self.add_input(operand))
        if isinstance(value, np.generic):
            return ArgumentTracer(self, name, self._take_places(1), value.dtype, value.item())
        return ArgumentTracer(self, name, self._take_places(1), type(value), value)

    def lift(self, value: Any, name: str = "constant") -> Tracer:
        """Any operand, as a value of this trace."""
        if isinstance(value, Tracer) and value._trace is self:
            return value
        if isinstance(value, ParameterBase):
            if self.is_on_cpu:
                normalised(value._weights, name)  # raises if it is on a GPU
            return self._lift_parameter(value, name)
        if isinstance(value, LiteralTracer):
            return LiteralTracer(self, value.kind, value.example)
        if isinstance(value, Tracer):
            raise SparsaTypeError("a traced value was kept after its function returned; return it instead")
        if type(value) in NUMBER_TYPES or isinstance(value, np.generic):
            return self._literal(value, name)
        with self.untaped():
            self._freeze_if_changed(id(value))
            if id(value) not in self._lifted:
                self._capture(value, name)
            if self.observer and (isinstance(value, np.ndarray | Tensor) or interop.is_scipy(value)):
                self.observer.note_operand(value)
        return self._lifted[id(value)].traced

    def _literal(self, number: Any, name: str) -> Tracer:
        plain = normalised(number, name)
        kind, example = (plain.dtype, plain.item()) if isinstance(plain, np.generic) else (type(plain), plain)
        if self.observer:
            self.observer.note_number(number)
            if id(number) in self.observer.references.floats:
                self._named_numbers.add(example)
        return LiteralTracer(self, kind, example)  # type: ignore[arg-type]

    def _capture(self, value: Any, name: str) -> None:
        plain = normalised(value, name)
        if _is_torch_valued(value):
            capture: Capture = TorchCapture(value, self._reference)
        elif isinstance(value, Tensor):
            capture = Capture(plain) if value._values.is_constant else TensorCapture(value)
        elif isinstance(value, list | tuple | range) or (type(value) is np.ndarray and plain is value):
            capture = Capture(plain)
        else:
            capture = ConvertedCapture(value, plain)
        if isinstance(plain, Tensor) and (values := plain._values).adopts:
            self.graph.conditions.append(lambda flat: values.adopts)
        self._add_capture(value, self.argument(name, plain), capture, Snapshot(value, plain))

    def _reference(self, tensor: Any) -> Any:
        return self.tape.reference(tensor) if self.tape else tensor

    def _add_capture(self, source: Any, traced: Tracer, capture: Capture, snapshot: Snapshot | None = None) -> None:
        if isinstance(traced, TensorTracer):
            traced.owner = "a value that the function did not get as an argument"
        self._lifted[id(source)] = _Lifted(source, traced, len(self.captures), snapshot)
        self.captures.append(capture)

    def _freeze_if_changed(self, key: int) -> None:
        """If the function has changed an array in place, the operators that got it before keep its old value."""
        lifted = self._lifted.get(key)
        if lifted is None or lifted.snapshot is None or lifted.number is None:
            return
        if (old := lifted.snapshot.old_value()) is not None:
            is_torch = isinstance(self.captures[lifted.number], TorchCapture)
            self.captures[lifted.number] = TorchCapture(old, lambda t: t) if _is_torch_valued(old) else Capture(old)
            self._is_repeatable &= not (is_torch or (self.observer and self.observer.is_outside(lifted.source)))
            del self._lifted[key]

    def add_table(self, weights: Tracer, layout: TableLayout, arrays: Iterator[Tracer], is_scalar: bool) -> TracedTable:
        """Takes the arrays that the layout names from `arrays`."""
        weights = self.tensor_of(weights)
        parts = weights.operand, layout, tuple(self.tensor_of(next(arrays)).operand for _ in layout.names)
        self._tables.append(TracedTable(parts, weights.reshape(()) if is_scalar else weights))
        weights.owner = self._tables[-1].value.owner = "a parameter"
        self._given_tables.append((*self._examples[weights.operand], self._tables[-1].value))
        return self._tables[-1]

    def example_of(self, operand: Operand) -> tuple[int, Array]:
        """An array argument's place, and its value in the traced call."""
        return self._examples[operand]

    def _lift_parameter(self, parameter: ParameterBase, name: str) -> Tracer:
        """A parameter is one value, whether the function is given it or holds it, as a layer does."""
        if id(parameter) not in self._lifted:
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
                self.captures += map(Capture, (weights, *arrays))
                self.parameters.append(parameter)
                self._given_tables.pop()
            self._lifted[id(parameter)] = _Lifted(parameter, value)
        value = self.tensor_of(self._lifted[id(parameter)].traced)
        while value.operand in self.watching:
            value = self.watching[value.operand]
        return value

    def catch_up_tables(self, outputs: Sequence[Operand]) -> None:
        """Once all the reads of the parameters have been traced. `outputs` are what is wanted of the nodes so far."""
        if self._tables:
            Trace.before_table_reads(self, self._tables, outputs)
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
    ) -> TensorTracer:
        if len(indices) > MAXIMUM_RESULT_RANK:
            raise SparsaValueError(f"a result has at most {MAXIMUM_RESULT_RANK} dimensions, not {len(indices)}")
        self.root.has_no_grad_block |= bool(self.root.tape and self.root.tape.grad_mode is False)
        result = define(self.graph, indices, value.expression, name=name, format=format, schedule=schedule)
        is_weak = isinstance(value.kind, type) and not indices
        return TensorTracer(self, result, value.kind if is_weak or value.kind is None else result.dtype)

    def dense_pattern(self, sizes: Sequence[Size], name: str | None = None) -> TensorTracer:
        """A plain array of ones, which takes the other operand's dtype."""
        return self.define(indices_for(sizes), typed(Number(np.dtype(np.float64), 1.0), adopts=True), name)

    def tensor_of(self, value: Any) -> TensorTracer:
        """As `lift`, but a number becomes a 0-d tensor."""
        traced = self.lift(value)
        return traced if isinstance(traced, TensorTracer) else self.define((), traced.at(()))


def _is_torch_valued(value: Any) -> bool:
    return interop.is_torch(value) or (isinstance(value, Tensor) and type(value._values) is TorchValues)


def _layout(array: Array) -> tuple[list[int], Strides]:
    """The dimensions from the largest stride to the smallest, and what is known of the strides."""
    order = list(range(array.ndim))
    if array.flags.c_contiguous:
        return order, "packed"
    order.sort(key=lambda d: (array.shape[d] > 1, array.strides[d] == array.itemsize, -abs(array.strides[d] or 2**62)))
    if array.transpose(order).flags.c_contiguous:
        return order, "packed"
    return order, "unit" if array.strides[order[-1]] == array.itemsize else "any"


def broadcast(operands: Sequence[Tracer]) -> tuple[tuple[Index, ...], list[Term]]:
    """The result's indices, and each operand's element there."""
    rank = max(operand.ndim for operand in operands)
    sizes = []
    for back in range(rank, 0, -1):
        found = [operand.sizes[-back] for operand in operands if operand.ndim >= back]
        sizes.append(next((size for size in found if size.example != 1), found[0]))
        if any(size.example not in (1, sizes[-1].example) for size in found):
            shapes = " and ".join(f"{o.name} of shape {o.example_shape}" for o in operands if o.ndim)
            raise SparsaValueError(f"inconsistent shapes: {shapes} cannot be broadcast together")
    indices = indices_for(sizes)
    return indices, [operand.broadcast_at(indices[rank - operand.ndim :]) for operand in operands]
