"""Calls an operator whose operands are on a GPU."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from sparsa.array import interop
from sparsa.array.device_values import DeviceValues, array_under, view_of
from sparsa.array.devices import device_name, gpu_of
from sparsa.array.operands import NUMBER_TYPES, normalised
from sparsa.array.tensor import Tensor
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.backends.cpu.runtime.settings import debug_level
from sparsa.backends.cuda.arrays import Session, open_session
from sparsa.backends.cuda.dlpack import packed_strides
from sparsa.backends.cuda.driver import open_device
from sparsa.backends.cuda.executable import DeviceExecutable, Placed
from sparsa.backends.cuda.gpu_explanation import DeviceExplanation
from sparsa.backends.cuda.gpu_program import Program
from sparsa.backends.cuda.tuned_schedules import Choose, recorded_schedule
from sparsa.backends.cuda.writable import HostWords, WritableArray
from sparsa.backends.llvm.nvptx import VECTOR_BYTES, device_target
from sparsa.compiler.explanation import Explanation, debug_text
from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.specialization import specialize_widths
from sparsa.compiler.notation.expressions import Operand, Strides
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.pipeline import optimise
from sparsa.compiler.planner import Call
from sparsa.dispatch.assignment import assign
from sparsa.dispatch.programs import Operator, Outside, Programs, TracedCall, named, spread
from sparsa.errors import CompilerError, SparsaValueError
from sparsa.storage.conversion import dense_pattern
from sparsa.storage.pattern import Stored
from sparsa.storage.values import checked_dtype
from sparsa.tracing import pytrees
from sparsa.tracing.captures import Capture, TorchCapture
from sparsa.tracing.guards import Guard, Observer
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer

_dense_pattern = functools.lru_cache(maxsize=256)(dense_pattern)


class DeviceTrace(Trace):
    """With a session, every array must be on its device. Without one, nothing will run, so they may be anywhere."""

    is_on_cpu = False

    def __init__(self, session: Session | None, observer: Observer) -> None:
        self._arguments: list[Any] = []
        super().__init__(Graph(example_arguments=self._arguments), observer)
        self.session = session
        self.unaligned: list[Operand] = []

    def argument(self, name: str, value: Any) -> Tracer:
        if _is_number(value):
            return super().argument(name, normalised(value, name))
        if isinstance(value, HostWords):
            return super().argument(name, value)
        if self.session:
            _require_device(name, value, self.session)
        if (ordinal := gpu_of(value)) is None:
            return super().argument(name, normalised(value, name))
        session = self.session or open_session(open_device(ordinal), [_data(value)])
        with nullcontext() if self.session else session:
            view = view_of(value, name, session)
        if isinstance(value, Tensor) and not value._pattern.is_array:
            stand_in = Tensor._of(value._pattern, None if view is None else np.empty(0, view.dtype))
            stand_in._values.adopts = value._values.adopts
            traced = super().argument(name, stand_in)
            self._arguments[-1] = Stored(value._pattern, view)  # type: ignore[arg-type]
        else:
            assert view is not None
            order, strides = _layout(view.shape, view.strides)
            operand = Operand(
                name, checked_dtype(view.dtype), tuple(map(Size, view.shape)), dense_format(order), strides=strides
            )
            self._arguments.append(view)
            self._examples[operand] = self.graph.argument_count, value
            traced = TensorTracer(self, self.add_input(operand))
        self.unaligned += [self.graph.inputs[-1][1]] * bool(view and view.address % VECTOR_BYTES)
        return traced

    def _capture(self, value: Any, name: str) -> None:
        if gpu_of(value) is None:
            super()._capture(value, name)
        elif interop.is_torch(value):
            self._add_capture(value, self.argument(name, value), TorchCapture(value, self._reference))
        else:
            self._add_capture(value, self.argument(name, value), Capture(value))


class _DeviceProgram(NamedTuple):
    executable: DeviceExecutable
    outside: Outside
    captured_key: Hashable
    shape: pytrees.Shape
    adopting: Sequence[bool]
    tasks: frozenset[str]

    @property
    def guard(self) -> Guard | None:
        return self.outside.guard


def _is_number(value: object) -> bool:
    return (
        type(value) in NUMBER_TYPES or isinstance(value, np.generic) or (type(value) is np.ndarray and not value.ndim)
    )


def _data(value: Any) -> Any:
    """The array of a library's that holds its values."""
    if isinstance(value, WritableArray):
        return value.source
    return array_under(value)


def _require_device(name: str, value: object, session: Session) -> None:
    if gpu_of(value) != session.device.ordinal:
        raise SparsaValueError(
            f"{name} is on {device_name(value)}, and another operand is on {session.device.name}. Nothing is moved "
            f'implicitly: move it with to("{session.device.name}"), of a Tensor, a Parameter or its own library'
        )


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], Strides]:
    """The dimensions from the largest stride to the smallest, and what is known of the strides."""
    plain = tuple(range(len(shape)))
    sort = tuple(sorted(plain, key=lambda d: (shape[d] > 1, strides[d] == 1, -abs(strides[d] or 2**62))))
    for order in plain, sort:
        packed = packed_strides(tuple(shape[dimension] for dimension in order))
        if 0 in shape or all(shape[d] == 1 or strides[d] == step for d, step in zip(order, packed)):
            return order, "packed"
    return sort, "unit" if strides[sort[-1]] == 1 else "any"


def _flatten(
    labelled: Sequence[tuple[str, Any]],
    ordinals: Iterable[int | None],
    session: Session,
    flat: list[Any],
    patterns: dict[int, int],
) -> Hashable:
    """Adds arguments as an executable takes them, and gives all that it does not check of them."""
    key: list[Any] = []
    for (name, value), ordinal in zip(labelled, ordinals):
        if ordinal != session.device.ordinal:
            if _is_number(value):
                flat.append(value if type(value) in NUMBER_TYPES else value.item())
                key.append(type(value) if type(value) in NUMBER_TYPES else value.dtype.type)
                continue
            if isinstance(value, HostWords):
                flat.append(value)
                key.append(HostWords)
                continue
            _require_device(name, value, session)
        view = view_of(value, name, session)
        key.append(view and (view.dtype, view.address % VECTOR_BYTES == 0))
        if isinstance(value, Tensor) and not value._pattern.is_array:
            flat += value._pattern, view
            key += (
                value._pattern.sized_format,
                value._values.adopts,
                patterns.setdefault(value._pattern.identity, len(patterns)),
            )
        else:
            assert view is not None
            flat.append(view)
            key.append(_layout(view.shape, view.strides))
    return tuple(key)


def trace_for_device(
    operator: Operator,
    static: tuple[Any, ...],
    labelled: Sequence[tuple[str, Any]],
    session: Session | None,
    remember: bool = True,
    observer: Observer | None = None,
) -> tuple[DeviceTrace, TracedCall]:
    trace = DeviceTrace(session, observer or Observer((operator, static)))
    traced = TracedCall(trace, operator, static, labelled)
    optimise(trace.graph)
    specialize_widths(trace.graph, remember)
    return trace, traced


class DeviceCall:
    """One call's arguments, as an executable takes them. It is used in a `with` of its session, after `read`."""

    def __init__(self, arguments: Sequence[Any], names: Sequence[str]) -> None:
        self._ordinals = [*map(gpu_of, arguments)]
        on_device = [argument for argument, ordinal in zip(arguments, self._ordinals) if ordinal is not None]
        self.device = open_device(next(ordinal for ordinal in self._ordinals if ordinal is not None))
        self.labelled = named(arguments, names)
        self.session = open_session(self.device, itertools.chain(on_device, map(_data, on_device)))
        self._flat: list[Any] = []
        self._patterns: dict[int, int] = {}

    def read(self) -> Hashable:
        """Gives what programs are specialised on."""
        return _flatten(self.labelled, self._ordinals, self.session, self._flat, self._patterns)

    def with_captured(self, captures: Sequence[Capture], made: Sequence[Any]) -> tuple[list[Any], Hashable] | None:
        """All the flat arguments, and what programs are specialised on among the captures."""
        flat, patterns, key = list(self._flat), dict(self._patterns), []
        for capture in captures:
            if (value := capture.fetch(flat, made)) is None:
                return None
            key.append(_flatten([("a captured array", value)], [gpu_of(value)], self.session, flat, patterns))
        return flat, tuple(key)

    def traced_arguments(self, traced: TracedCall) -> tuple[list[Any], Hashable]:
        found = self.with_captured(traced.trace.captures, traced.made)
        assert found is not None
        return found

    def situations(self, traced: TracedCall) -> Call:
        graph, flat = traced.trace.graph, self.traced_arguments(traced)[0]
        return Call(graph, flat, [flat[place] for place, operand in graph.inputs if operand.structure])

    def recorded(self, traced: TracedCall) -> Choose:
        return functools.partial(recorded_schedule, self.situations(traced), self.device.processor)


def call_on_device(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], programs: Programs
) -> Any:
    operator, static, arguments, names = spread(operator, static, arguments, names)
    call = DeviceCall(arguments, names)
    session = call.session

    def attempt(program: _DeviceProgram, made: Sequence[Any] | None) -> tuple[Any] | None:
        found = None if made is None else call.with_captured(program.outside.captures, made)
        if not found or found[1] != program.captured_key:
            return None
        if (results := program.executable.run(found[0], session)) is None:
            return None
        is_foreign, outputs = any(map(session.owns, arguments)), program.executable.program.graph.outputs
        leaves = [_wrapped(session, *parts, is_foreign) for parts in zip(results, outputs, program.adopting)]
        for number, value in zip(program.outside.written[::-1], leaves[::-1]):
            assign(arguments[number], value)
        return (pytrees.unflatten(program.shape, iter(leaves)),)

    with session:
        key = operator, static, call.device, call.read()
        for program in programs.get(key, ()):
            if (not program.guard or program.guard.holds()) and (
                result := attempt(program, program.outside.replayed())
            ):
                return result[0]
        observer = programs.observer(key, (operator, static))
        trace, traced = trace_for_device(operator, static, call.labelled, session, observer=observer)
        lowered = Program(trace.graph, call.device.target, trace.unaligned, call.recorded(traced))
        COUNTERS["tuned_hits"] += lowered.tuned
        COUNTERS["tuned_misses"] += len(lowered.tasks) - lowered.tuned
        if level := debug_level():
            print(debug_text(DeviceExplanation(lowered), level), file=sys.stderr)
        program = _DeviceProgram(
            DeviceExecutable(lowered, call.device),
            Outside.of(traced),
            call.traced_arguments(traced)[1],
            traced.shape,
            traced.adopting,
            frozenset(task.key for task in lowered.tasks),
        )
        if (result := attempt(program, traced.made)) is None:
            raise CompilerError("a program refused the arguments that it was compiled for")
        programs.add(key, program)
        return result[0]


def _wrapped(session: Session, result: Any, output: Operand, adopts: bool, is_foreign: bool) -> Any:
    if isinstance(result, Placed):
        values = DeviceValues(session.device, result.values, output.dtype, adopts and result.values is not None)
        return Tensor._sharing(result.pattern, values)
    if is_foreign:
        return result
    return Tensor._sharing(_dense_pattern(tuple(result.shape)), DeviceValues(session.device, result, output.dtype))


def explain_for_device(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], target: str | None
) -> Explanation:
    """Without a target: for the GPU that the operands are on, with what was tuned for it."""
    operator, static, arguments, names = spread(operator, static, arguments, names)
    labelled = named(arguments, names)
    if target is None:
        call = DeviceCall(arguments, names)
        with call.session:
            call.read()
            trace, traced = trace_for_device(operator, static, labelled, call.session, remember=False)
            program = Program(trace.graph, call.device.target, trace.unaligned, call.recorded(traced))
    else:
        chosen, trace = device_target(target), trace_for_device(operator, static, labelled, None, remember=False)[0]
        program = Program(trace.graph, chosen, trace.unaligned)
    tensors = ((name, value._pattern) for name, value in labelled if isinstance(value, Tensor))
    return DeviceExplanation(program, [(name, pattern) for name, pattern in tensors if not pattern.is_array])
