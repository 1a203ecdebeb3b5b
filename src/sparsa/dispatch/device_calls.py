"""Calls an operator whose operands are on a GPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from sparsa.array import interop
from sparsa.array.device_values import DeviceValues, array_under, view_of
from sparsa.array.devices import device_name, gpu_of
from sparsa.array.operands import NUMBER_TYPES, normalised
from sparsa.array.tensor import Tensor
from sparsa.backends.cuda.arrays import Session, open_session
from sparsa.backends.cuda.backend import CudaBackend
from sparsa.backends.cuda.dlpack import packed_strides
from sparsa.backends.cuda.driver import open_device
from sparsa.backends.cuda.executable import DeviceExecutable
from sparsa.backends.cuda.writable import HostWords, WritableArray
from sparsa.backends.llvm.nvptx import VECTOR_BYTES, device_target
from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import Operand, Strides
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.pipeline import link, plan_graph
from sparsa.compiler.planner import Call
from sparsa.dispatch.assignment import assign
from sparsa.dispatch.programs import Operator, Outside, Programs, TracedCall, named, spread
from sparsa.errors import CompilerError, SparsaValueError
from sparsa.storage.conversion import dense_pattern
from sparsa.storage.pattern import Pattern, Stored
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
            placeholder = Tensor._of(value._pattern, None if view is None else np.empty(0, view.dtype))
            placeholder._values.adopts = value._values.adopts
            traced = super().argument(name, placeholder)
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
    patterns: list[Pattern],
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
            flat += value._pattern.handle, view
            patterns.append(value._pattern)
            key += (
                value._pattern.sized_format,
                value._values.adopts,
                [pattern.identity for pattern in patterns].index(value._pattern.identity),
            )
        else:
            assert view is not None
            flat.append(view)
            key.append(_layout(view.shape, view.strides))
    return tuple(key)


class DeviceCall:
    """One call's arguments, as an executable takes them. It is used in a `with` of its session, after `read`."""

    def __init__(self, arguments: Sequence[Any], names: Sequence[str]) -> None:
        self._ordinals = [*map(gpu_of, arguments)]
        on_device = [argument for argument, ordinal in zip(arguments, self._ordinals) if ordinal is not None]
        self.device = open_device(next(ordinal for ordinal in self._ordinals if ordinal is not None))
        self.labelled = named(arguments, names)
        self.session = open_session(self.device, itertools.chain(on_device, map(_data, on_device)))
        self._flat: list[Any] = []
        self._patterns: list[Pattern] = []

    def read(self) -> Hashable:
        """Gives what programs are specialised on."""
        return _flatten(self.labelled, self._ordinals, self.session, self._flat, self._patterns)

    def with_captured(
        self, captures: Sequence[Capture], made: Sequence[Any]
    ) -> tuple[list[Any], list[Pattern], Hashable] | None:
        """All the flat arguments and their patterns, and what programs are specialised on among the captures."""
        flat, patterns, key = list(self._flat), list(self._patterns), []
        for capture in captures:
            if (value := capture.fetch(flat, made)) is None:
                return None
            key.append(_flatten([("a captured array", value)], [gpu_of(value)], self.session, flat, patterns))
        return flat, patterns, tuple(key)

    def trace(self, operator: Operator, static: tuple[Any, ...], observer: Observer) -> tuple[TracedCall, CudaBackend]:
        trace = DeviceTrace(self.session, observer)
        return TracedCall(trace, operator, static, self.labelled), CudaBackend(
            self.device.target, self.session, trace.unaligned
        )


def call_on_device(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], programs: Programs
) -> Any:
    operator, static, arguments, names = spread(operator, static, arguments, names)
    call = DeviceCall(arguments, names)
    session = call.session

    def attempt(program: _DeviceProgram, made: Sequence[Any] | None) -> tuple[Any] | None:
        found = None if made is None else call.with_captured(program.outside.captures, made)
        if not found or found[2] != program.captured_key:
            return None
        if (results := program.executable.run(found[0], found[1], session)) is None:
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
        traced, backend = call.trace(operator, static, programs.observer(key, (operator, static)))
        planner, found = traced.planner(backend), call.with_captured(traced.trace.captures, traced.made)
        assert found is not None
        graph, _ = plan_graph(planner, planner.choose(Call(planner.graph, traced.flat, traced.patterns)))
        tasks = frozenset(task.key for task in planner.tasks)
        program = _DeviceProgram(
            link(graph, backend), Outside.of(traced), found[2], traced.shape, traced.adopting, tasks
        )
        if (result := attempt(program, traced.made)) is None:
            raise CompilerError("a program refused the arguments that it was compiled for")
        programs.add(key, program)
        return result[0]


def _wrapped(session: Session, result: Any, output: Operand, adopts: bool, is_foreign: bool) -> Any:
    if isinstance(result, Stored):
        values = DeviceValues(session.device, result.values, output.dtype, adopts and result.values is not None)
        return Tensor._sharing(result.pattern, values)
    if is_foreign:
        return result
    return Tensor._sharing(_dense_pattern(tuple(result.shape)), DeviceValues(session.device, result, output.dtype))


@contextmanager
def traced_on_device(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    target: str | None = None,
) -> Iterator[tuple[TracedCall, CudaBackend]]:
    """For the GPU that the operands are on, within its session; or for a named target, on which nothing can run."""
    operator, static, arguments, names = spread(operator, static, arguments, names)
    observer = Observer((operator, static))
    if target is None:
        call = DeviceCall(arguments, names)
        with call.session:
            call.read()
            yield call.trace(operator, static, observer)
    else:
        chosen, trace = device_target(target), DeviceTrace(None, observer)
        yield TracedCall(trace, operator, static, named(arguments, names)), CudaBackend(chosen, None, trace.unaligned)
