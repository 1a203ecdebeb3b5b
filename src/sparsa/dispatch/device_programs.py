"""Programs for a GPU: how a call finds and runs one, and how the autograd bridge gets their backward passes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.array import interop
from sparsa.array.device_values import DeviceValues
from sparsa.array.dynamo import shielded
from sparsa.array.tensor import Tensor
from sparsa.backends.cuda.arrays import Session, TorchSession
from sparsa.backends.cuda.backend import CudaBackend
from sparsa.backends.cuda.dlpack import View
from sparsa.backends.cuda.driver import open_device
from sparsa.backends.cuda.executable import DeviceExecutable
from sparsa.backends.llvm.nvptx import VECTOR_BYTES
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.pipeline import link, plan_graph
from sparsa.compiler.planner import Call, Planner
from sparsa.dispatch import autograd
from sparsa.dispatch.assignment import assign, require_apart
from sparsa.dispatch.backward import Backward
from sparsa.dispatch.device_calls import DeviceCall, DeviceTrace
from sparsa.dispatch.programs import Operator, Outside, Programs, TracedCall, named, spread
from sparsa.dispatch.training import Kept, Training, plan_training
from sparsa.errors import CompilerError
from sparsa.storage.conversion import dense_pattern
from sparsa.storage.pattern import Pattern, Stored
from sparsa.tracing import pytrees
from sparsa.tracing.captures import Capture, TorchCapture
from sparsa.tracing.trace import Trace

_dense_pattern = functools.lru_cache(maxsize=256)(dense_pattern)


def _is_sparse(value: Any) -> bool:
    return type(value) is Tensor and not value._pattern.is_array


def _flat_places(values: Sequence[Any]) -> list[int]:
    """As on the CPU, except that a dense tensor is an array here."""
    return [0, *itertools.accumulate(1 + _is_sparse(value) for value in values)][:-1]


def _is_unaligned(value: Any) -> bool:
    return isinstance(value, View) and bool(value.address % VECTOR_BYTES)


def _linked(planner: Planner, flat: Sequence[Any], patterns: Sequence[Pattern], session: Session) -> DeviceExecutable:
    """For arguments that are aligned as these are."""
    graph, _ = plan_graph(planner, planner.choose(Call(planner.graph, flat, patterns)))
    unaligned = [operand for place, operand in graph.inputs if _is_unaligned(flat[place + bool(operand.structure)])]
    executable: DeviceExecutable = link(graph, CudaBackend(session.device.target, session, unaligned))
    return executable


class _Operands(NamedTuple):
    """A call's arguments and then its captures. `tensors` stand for them in autograd."""

    values: list[Any]
    tensors: list[Any]
    flat: list[Any]
    patterns: list[Pattern]
    captured_key: Hashable = ()

    def addresses(self) -> list[Any]:
        """For each value, an array that tells where it lies on the GPU, or None."""
        views = (self.flat[place + _is_sparse(value)] for place, value in zip(_flat_places(self.values), self.values))
        return [view.addresses() if isinstance(view, View) else None for view in views]


class DeviceProgram:
    """As a `Program`. The key that it is kept under, and its `captured_key`, say which operands it takes."""

    def __init__(self, traced: TracedCall, operands: _Operands, session: Session, wanted: tuple[int, ...] = ()) -> None:
        backend, flat, patterns = CudaBackend(session.device.target, session, ()), operands.flat, operands.patterns
        self.outside, self.captured_key = Outside.of(traced), operands.captured_key
        self.guard, self.shape, self.source = traced.guard, traced.shape, traced.source
        self.backward, self._adopting = _DeviceBackward(traced.source), traced.adopting
        self.training: Training | None = None
        if wanted and isinstance(traced.source, Graph) and not traced.written:
            places = _flat_places(operands.values)
            self.training = plan_training(traced.source, places, flat, patterns, wanted, backend, _DeviceTraining)
        planner = self.training.forward if self.training else traced.planner(backend)
        self.executable = _linked(planner, flat, patterns, session)
        self.tasks = frozenset(task.key for task in planner.tasks)

    def run(self, operands: _Operands, session: Session, is_foreign: bool) -> tuple[list[Any], Kept | None] | None:
        """The outputs, of which the dense ones are the session's library's if it `is_foreign`; and the residuals."""
        if (results := self.executable.run(operands.flat, operands.patterns, session)) is None:
            return None
        outputs, residuals = self.executable.program.graph.outputs, results[len(self._adopting) :]
        leaves = [_wrapped(session, *parts, is_foreign) for parts in zip(results, outputs, self._adopting)]
        return leaves, self.training.kept(operands.flat, operands.patterns, residuals) if self.training else None


def _wrapped(session: Session, result: Any, output: Operand, adopts: bool, is_foreign: bool) -> Any:
    if isinstance(result, Stored):
        values = DeviceValues(session.device, result.values, output.dtype, adopts and result.values is not None)
        return Tensor._sharing(result.pattern, values)
    if is_foreign:  # a view of a flat tensor, as an output of an autograd function, could not be changed in place
        return result.detach() if isinstance(session, TorchSession) else result
    return Tensor._sharing(_dense_pattern(tuple(result.shape)), DeviceValues(session.device, result, output.dtype))


class _DeviceBackward(Backward):
    _places = staticmethod(_flat_places)

    def _resume(self, graph: Graph, values: Sequence[Any]) -> Trace:
        """Planning reads only the examples' patterns and shapes."""
        graph.example_arguments = [
            Stored(v._pattern, None) if _is_sparse(v) else np.broadcast_to(0, v.shape) if type(v) is Tensor else v
            for v in values
        ]
        return DeviceTrace(None, None, graph)

    def _call(self, operands: Sequence[Any], key: Hashable, trace: Callable[[], TracedCall]) -> tuple[Any, Any]:
        call = DeviceCall(operands, (), is_for_torch=True)
        with call.session as session:
            key, given = (key, call.read()), _Operands([*operands], [], call.flat, call.patterns)
            compile = lambda: DeviceProgram(trace(), given, session)  # noqa: E731
            program, (gradients, _) = self._first_to_run(key, compile, given, session, True)
        return program, gradients


class _DeviceTraining(Training):
    @functools.cached_property
    def _executables(self) -> dict[tuple[bool, ...], DeviceExecutable]:
        """By which arguments are unaligned, as a cotangent may be."""
        return {}

    def _run(self, flat: list[Any], patterns: list[Pattern]) -> Sequence[Any] | None:
        ordinal = next(value.get_device() for value in flat if interop.is_torch(value))
        with TorchSession(open_device(ordinal)) as session:
            flat = [session.view(value, "a cotangent") if session.owns(value) else value for value in flat]
            if (key := tuple(map(_is_unaligned, flat))) not in self._executables:
                self._executables[key] = shielded(_linked)(self._backward_planner(), flat, patterns, session)
            return self._executables[key].run(flat, patterns, session)


class _Caller:
    """One call, whose PyTorch tensors the bridge has set apart. It is used in a `with` of `call.session`."""

    def __init__(self, arguments: Sequence[Any], names: Sequence[str], is_for_torch: bool = False) -> None:
        self._given = arguments, names
        pairs = [autograd.from_torch(argument, name) for name, argument in named(arguments, names)]
        self.values, self.tensors = [value for value, _ in pairs], [tensor for _, tensor in pairs]
        self.is_for_torch = is_for_torch or any(getattr(argument, "requires_grad", False) for argument in arguments)
        self.call = DeviceCall(self.values, names, self.is_for_torch)

    def operands(self, captures: Sequence[Capture], made: Sequence[Any]) -> _Operands | None:
        """None if the captures no longer suit their program."""
        values, tensors, flat, patterns = map(list, (self.values, self.tensors, self.call.flat, self.call.patterns))
        key = []
        for capture in captures:
            if (value := capture.fetch(flat, made)) is None:
                return None
            value, tensor = autograd.from_torch(value, "a captured tensor")
            values.append(value)
            tensors.append(tensor)
            key.append(self.call.add(value, flat, patterns))
        return _Operands(values, tensors, flat, patterns, tuple(key))

    def attempt(self, program: DeviceProgram, made: Sequence[Any] | None, originals: Sequence[Any]) -> Any:
        """The result in a tuple, or None if the program does not apply. `originals` hold any parameters."""
        outside, session = program.outside, self.call.session
        if made is None:
            return None
        is_learned = any(type(capture) is TorchCapture and capture.is_learned for capture in outside.captures)
        if is_learned and not isinstance(session, TorchSession):
            again = _Caller(*self._given, is_for_torch=True)
            with again.call.session:
                again.call.read()
                return again.attempt(program, made, originals)
        if (operands := self.operands(outside.captures, made)) is None or operands.captured_key != program.captured_key:
            return None
        if is_learned:
            autograd.require_eager_mode()
        is_for_torch = is_learned or self.is_for_torch
        if (outcome := program.run(operands, session, is_for_torch or any(map(session.owns, self.values)))) is None:
            return None
        leaves, kept = outcome
        if outside.written and outside.has_users_code:
            require_apart(operands.addresses(), outside.written)
        if is_for_torch:
            leaves = autograd.to_torch(program, operands.values, originals, operands.tensors, leaves, kept)
        for number, value in zip(outside.written[::-1], leaves[::-1]):
            assign(self._given[0][number], value)
        return (pytrees.unflatten(program.shape, iter(leaves)),)


def call_on_device(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    programs: Programs,
    keeps_residuals: bool,
) -> Any:
    """If it `keeps_residuals`, a call that autograd records gets a program that does."""
    operator, static, spread_out, names = spread(operator, static, arguments, names)
    caller = _Caller(spread_out, names)
    wanted = autograd.wanted_among(caller.tensors) if caller.is_for_torch and keeps_residuals else ()

    def compile(key: Hashable) -> tuple[DeviceProgram, Sequence[Any]]:
        traced, _ = caller.call.trace(operator, static, programs.observer(key, (operator, static)))
        operands = caller.operands(traced.trace.captures, traced.made)
        assert operands is not None
        has_tensors = keeps_residuals and any(tensor is not None for tensor in operands.tensors)
        learned = autograd.wanted_among(operands.tensors) if has_tensors else ()
        return DeviceProgram(traced, operands, caller.call.session, learned), traced.made

    with caller.call.session:
        key = operator, static, caller.call.device, caller.call.read(), wanted
        for program in programs.get(key, ()):
            if not program.guard or program.guard.holds():
                if result := caller.attempt(program, program.outside.replayed(), arguments):
                    return result[0]
        program, made = shielded(compile)(key)
        if (result := caller.attempt(program, made, arguments)) is None:
            raise CompilerError("a program refused the arguments that it was compiled for")
        programs.add(key, program)
        return result[0]
