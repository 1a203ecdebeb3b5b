"""The dispatcher, through which every operator is called: traced, on a GPU, in autograd, or on plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.devices import any_on_gpu
from sparsa.array.dynamo import shielded
from sparsa.array.operands import NUMBER_TYPES, add_value, normalised
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.backends.cpu.executable import Executable
from sparsa.backends.llvm.machine import find_target
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.explanation import Explanation
from sparsa.compiler.pipeline import explain_plan
from sparsa.dispatch import autograd
from sparsa.dispatch.assignment import assign, require_apart
from sparsa.dispatch.programs import Operator, Program, Programs, TracedCall, named, spread, trace_call
from sparsa.errors import CompilerError
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import Values, is_constant_array
from sparsa.tracing import pytrees
from sparsa.tracing.captures import TorchCapture
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import Tracer

_PROGRAMS = Programs()
_ndarray = np.ndarray
recorded_call: Callable[..., Any]  # for when PyTorch follows its operators; `torch_hooks.py` sets it
LOWER_PRECISION: set[Operator] = set()  # the products, whose results take the dtype of PyTorch's autocast

# The arguments as the caller gave them; and if results go to PyTorch, the tensor that stands for each there, or None.
Given = tuple[Sequence[Any], list[Any] | None]


def call(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str] = (),
    programs: Programs = _PROGRAMS,
    given: Given | None = None,
) -> Any:
    """Finds the program compiled for these arguments, or traces and compiles one, and runs it.

    `static` must be hashable. `names` are the arguments' in messages and in schedules. `given` is for the calls that
    this makes itself, once it has converted some arguments.
    """
    if (trace := CURRENT.get()) is not None:
        return operator(trace, *static, *(trace.lift(argument, name) for name, argument in named(arguments, names)))
    # This is the warm path. The entries check all that the key leaves out.
    key: Any = operator, static
    flat: list[Any] = []
    patterns: list[Pattern] = []
    for argument in arguments:
        kind = type(argument)
        if kind is _ndarray and argument.ndim:
            flat.append(argument)
        elif kind is Tensor and type(values := argument._values) is Values:
            if not (pattern := argument._pattern).is_array or values.stored is None:
                patterns.append(pattern)
                flat += pattern.handle, values.stored if values.entries is None else values.refreshed(pattern)
            elif values.is_constant and pattern.shape:
                flat.append(argument._as_array())
            else:
                return _call_converted(operator, static, arguments, names, programs, given)
            if values.adopts:
                key = key, "adopts", len(flat)
            elif values.is_constant:
                key = key, "constant", len(flat)
        elif kind in NUMBER_TYPES:
            flat.append(argument)
            key = key, kind, len(flat)
        elif isinstance(argument, np.generic) and (argument.dtype.kind in "biufc" or kind.__name__ == "bfloat16"):
            flat.append(argument.item())
            key = key, kind, len(flat)
        else:
            return _call_converted(operator, static, arguments, names, programs, given)
    wanted = autograd.wanted_among(given[1]) if given and given[1] and programs is not _PROGRAMS else ()
    key = (key, wanted) if wanted else key
    for program in programs.get(key, ()):
        if (guard := program.guard) is not None and not guard.holds():
            continue
        executable = program.executable
        if program.is_direct and (entry := executable.entry):
            if (result := entry(*flat, *program.extras) if program.extras else entry(*flat)) is not None:
                if executable.pattern_owner is not None:
                    result = Tensor._of(patterns[executable.pattern_owner], result[-1])
                elif operator is programs.plain and key[0] is operator and not patterns:
                    programs.latest = program.guarded(entry) if type(executable) is Executable else None
                if given is None or given[1] is None:
                    return result[()] if program.scalars else result
                return autograd.to_torch(program, [*arguments, *program.extras], *given, (result,))[0]
            if type(executable) is Executable:
                continue
        made = program.outside.replayed() if program.outside.tape else ()
        if made is not None and (outcome := _run(program, flat, patterns, arguments, given, made)):
            return outcome[0]

    plain = _normalised(arguments, names)
    if any(type(old) is _ndarray and new is not old for old, new in zip(arguments, plain)):
        return call(operator, static, _keeping_constants(arguments, plain), names, programs, given or (arguments, None))
    program, made = shielded(_compile)(operator, static, plain, names, programs, key, wanted)
    if (outcome := _run(program, flat, patterns, arguments, given, made)) is None:
        raise CompilerError("a program refused the arguments that it was compiled for")
    programs.add(key, program)
    return outcome[0]


def _compile(
    operator: Operator,
    static: tuple[Any, ...],
    plain: list[Any],
    names: Sequence[str],
    programs: Programs,
    key: Any,
    wanted: tuple[int, ...],
) -> tuple[Program, Sequence[Any]]:
    """The program, and the tensors that PyTorch made while it was traced."""
    traced = trace_call(operator, static, plain, names, programs.observer(key, (operator, static)))
    captures = enumerate(traced.trace.captures, len(traced.values) - len(traced.trace.captures))
    learned = tuple(number for number, capture in captures if type(capture) is TorchCapture and capture.is_learned)
    is_recorded = wanted or (learned and interop.torch().is_grad_enabled())
    return Program(traced, wanted + learned if is_recorded else ()), traced.made


def _run(
    program: Program,
    flat: list[Any],
    patterns: list[Pattern],
    arguments: Sequence[Any],
    given: Given | None,
    made: Sequence[Any],
) -> tuple[Any] | None:
    """The whole of a call: it fetches the captures, tells autograd, and writes to the arguments that change."""
    outside, (originals, tensors) = program.outside, given or (arguments, None)
    if outside.captures:
        flat, patterns, arguments = list(flat), list(patterns), list(arguments)
        for capture in outside.captures:
            if (value := capture.fetch(flat, made)) is None:
                return None
            if type(capture) is TorchCapture:
                value, tensor = autograd.from_torch(value, "a captured tensor")
                value = normalised(value, "a captured tensor")
                if tensors is None and capture.is_learned:
                    autograd.require_eager_mode()
                if tensors is not None or capture.is_learned:
                    tensors = [*(tensors or ()), *[None] * (len(arguments) - len(tensors or ())), tensor]
            arguments.append(value)
            add_value(value, flat, patterns)
    if (leaves := program.run(flat, patterns)) is None:
        return None
    if outside.written and outside.has_users_code:
        require_apart(arguments, outside.written)
    kept = None
    if training := program.training:
        leaves, kept = leaves[: program.output_count], training.kept(flat, patterns, leaves[program.output_count :])
    if tensors is not None:
        leaves = autograd.to_torch(program, arguments, originals, tensors, leaves, kept)
    if outside.written:
        for number, value in zip(outside.written, leaves[-len(outside.written) :]):
            assign(originals[number], value)
    if program.scalars and tensors is None:  # as in NumPy, so that `round` takes them
        leaves = [leaf[()] if number in program.scalars else leaf for number, leaf in enumerate(leaves)]
    return (pytrees.unflatten(program.shape, iter(leaves)),)


def _normalised(arguments: Sequence[Any], names: Sequence[str]) -> list[Any]:
    return [normalised(argument, name) for name, argument in named(arguments, names)]


def _keeping_constants(arguments: Sequence[Any], plain: Sequence[Any]) -> list[Any]:
    """A dense constant stays a tensor, by which `call` knows it."""
    return [old if type(old) is Tensor and is_constant_array(new) else new for old, new in zip(arguments, plain)]


def _call_converted(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    programs: Programs,
    given: Given | None,
) -> Any:
    """Brings the arguments a step nearer to those that the warm path takes."""
    if given is None:
        is_on_gpu = any_on_gpu(arguments)
        for argument in arguments:
            if interop.is_torch(argument) or (isinstance(argument, Tensor) and type(argument._values) is TorchValues):
                if interop.recorder():
                    result = recorded_call(operator, static, arguments, programs)  # noqa: F821
                elif is_on_gpu:
                    result = _call_on_gpu(operator, static, arguments, names, programs)
                else:
                    plain, tensors = autograd.arguments_from_torch(arguments, names)
                    result = call(operator, static, plain, names, programs, (arguments, tensors))
                return interop.autocast(result) if operator in LOWER_PRECISION else result
        if is_on_gpu:
            return _call_on_gpu(operator, static, arguments, names, programs)
        given = arguments, None
    for argument in arguments:
        if isinstance(argument, ParameterBase):
            return call(*spread(operator, static, arguments, names), programs, given)
        if isinstance(argument, Tracer):
            Trace().lift(argument)  # raises: its trace has ended
    return call(operator, static, _keeping_constants(arguments, _normalised(arguments, names)), names, programs, given)


def _call_on_gpu(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], programs: Programs
) -> Any:
    from sparsa.dispatch.device_programs import call_on_device  # which `import sparsa` should not wait for

    return call_on_device(operator, static, arguments, names, programs, keeps_residuals=programs is not _PROGRAMS)


def traced_for_backend(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    target: str | None = None,
) -> AbstractContextManager[tuple[TracedCall, Backend]]:
    """A call that is traced and not run, for the named target or else for where its operands are."""
    if str(target).startswith("sm_") or any_on_gpu(arguments):
        from sparsa.dispatch.device_calls import traced_on_device

        return traced_on_device(operator, static, arguments, names, target)
    return nullcontext((trace_call(operator, static, arguments, names), CpuBackend(find_target(target))))


def explain_call(
    operator: Operator, static: tuple[Any, ...], arguments: Sequence[Any], names: Sequence[str], target: str | None
) -> Explanation:
    with traced_for_backend(operator, static, arguments, names, target) as (traced, backend):
        return explain_plan(traced.planner(backend, remember=False), traced.flat, traced.patterns)
