"""`scan`: a differentiable loop whose body is compiled once.

Its backward pass is another scan, over the body's own backward pass, so it can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.driver.compile import compile_graph
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.frontend import trees
from sparsa.frontend.dispatch import add_value, set_outputs
from sparsa.frontend.entries import slots_of, with_slots
from sparsa.frontend.gradients import in_form_of, watched
from sparsa.frontend.jit import run_traced
from sparsa.frontend.terms import typed
from sparsa.frontend.traced import Traced, TracedTensor
from sparsa.frontend.traced_numbers import TracedNumber
from sparsa.frontend.tracing import CURRENT, Trace
from sparsa.graph.autodiff import backpropagate
from sparsa.graph.nodes import Host
from sparsa.graph.views import densified
from sparsa.notation.expressions import Extent, Operand, array_operand
from sparsa.notation.promotion import is_inexact, promote
from sparsa.notation.sizes import Size
from sparsa.runtime.settings import require_memory
from sparsa.storage.pattern import Pattern

Values = list[TracedTensor]
Body = Callable[[Values, Values], tuple[Sequence[Any], Sequence[Any]]]  # (carries, slices) -> (carries, outputs)


def scan(f: Callable[[Any, Any], Any], init: Any, xs: Any = None, length: Any = None, reverse: bool = False) -> Any:
    """Runs `carry, y = f(carry, x)` for each slice `x` of `xs`, or `length` times. Gives the last carry and the stacked `y`.

    `init`, `xs` and `y` may be trees of dense arrays. `f` may use sparse tensors from outside. It is
    compiled once, whatever the length.
    """
    if not callable(f):
        raise SparsaTypeError(f"scan takes a function, not {type(f).__name__}")
    trace = CURRENT.get()
    if trace is None:
        return run_traced(lambda *traced: scan(f, *traced, reverse=reverse), init, xs, length)
    carries: list[Any] = []
    slices: list[Any] = []
    carry_shape, slice_shape, output_shapes = trees.flatten(init, carries), trees.flatten(xs, slices), []

    def body(carry: Values, x: Values) -> tuple[Sequence[Any], Sequence[Any]]:
        returned = f(trees.unflatten(carry_shape, iter(carry)), trees.unflatten(slice_shape, iter(x)))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise SparsaTypeError("scan's function must return a pair: the next carry, and an output or None")
        next_carry: list[Any] = []
        outputs: list[Any] = []
        if trees.flatten(returned[0], next_carry) != carry_shape:
            raise SparsaTypeError("scan's function must return a carry that is nested as init is")
        output_shapes.append(trees.flatten(returned[1], outputs))
        return next_carry, outputs

    sequences = [_dense(trace, leaf, "xs") for leaf in slices]
    steps = _count_steps(trace, sequences, length)
    last, stacked = _scan(
        trace, body, [_dense(trace, leaf, "init") for leaf in carries], sequences, steps, bool(reverse)
    )
    return trees.unflatten(carry_shape, iter(last)), trees.unflatten(output_shapes[-1], iter(stacked))


def _dense(trace: Trace, value: Any, what: str) -> TracedTensor:
    tensor = trace.tensor_of(value)
    if tensor.is_sparse:
        raise SparsaTypeError(f"scan's {what} must be dense; carry a sparse tensor's values, and use with_values")
    return TracedTensor(trace, densified(trace.graph, tensor.operand), tensor.kind)


def _count_steps(trace: Trace, sequences: Values, length: Any) -> Size:
    if not all(sequence.ndim for sequence in sequences):
        raise SparsaValueError("each array in scan's xs needs a first dimension to run over")
    sizes = [sequence.sizes[0] for sequence in sequences] + (
        [] if length is None else [trace.lift(length).as_size("length")]
    )
    if len({size.example for size in sizes}) != 1:
        raise SparsaValueError(f"scan needs one length, from xs or length=, and has {[size.example for size in sizes]}")
    for size in sizes:
        size.join(sizes[0])
    return sizes[0]


def _trace_body(body: Body, carries: Values, sequences: Values) -> tuple[Trace, Values, Values]:
    with Trace(borrows=True).active() as inner:
        given = [inner.argument_like(carry) for carry in carries]
        returned, outputs = body(given, [inner.argument_like(sequence, sequence.sizes[1:]) for sequence in sequences])
        next_carries = []
        for before, value in zip(given, returned):
            after = _dense(inner, value, "carry")
            if after.example_shape != before.example_shape:
                raise SparsaValueError(f"scan's carry has shape {before.example_shape}, and then {after.example_shape}")
            for size, other in zip(after.sizes, before.sizes):
                size.join(other)
            is_weak = isinstance(after.kind, type) and promote(after.kind, before.dtype) == before.dtype
            next_carries.append(inner.define((), typed(after.at(()).as_type(before.dtype))) if is_weak else after)
        return inner, next_carries, [_dense(inner, output, "output") for output in outputs]


def _scan(
    trace: Trace, body: Body, carries: Values, sequences: Values, steps: Size, reverse: bool
) -> tuple[Values, Values]:
    inner, returned, outputs = _trace_body(body, carries, sequences)
    if any(isinstance(carry.kind, type) for carry in carries):  # a Python number takes the type that the body gives it
        carries = [
            trace.define((), typed(carry.at(()).as_type(after.dtype))) if isinstance(carry.kind, type) else carry
            for carry, after in zip(carries, returned)
        ]
        inner, returned, outputs = _trace_body(body, carries, sequences)
    for before, after in zip(carries, returned):
        if before.dtype != after.dtype:
            raise SparsaTypeError(f"scan's carry is {before.dtype}, and then {after.dtype}; cast one with astype")
    with inner.active():
        set_outputs(inner, [*returned, *outputs])
    executable = compile_graph(inner.graph)

    originals = [original for original, _ in inner.stand_ins.values()]
    borrowed = [trace.lift(original) for original in originals]
    constants = [trace.tensor_of(value) for value in borrowed]
    constants = [
        c if c.has_pattern or not isinstance(o, Traced) else _dense(trace, c, "") for c, o in zip(constants, originals)
    ]
    by_value = [isinstance(original, TracedNumber) for original in originals]
    results = [array_operand(trace.graph.fresh_name(), carry.dtype, carry.sizes) for carry in carries]
    for output in outputs:
        results.append(array_operand(trace.graph.fresh_name(), output.dtype, (steps, *map(Size, output.example_shape))))
    count = trace.define((), typed(Extent(steps)))

    def run(count: Any, *values: Any) -> list[Any] | None:
        state, stacks = list(values[: len(carries)]), list[Any]()
        stacked = values[len(carries) : len(carries) + len(sequences)]
        flat: list[Any] = []
        patterns: list[Pattern] = []
        for value, is_number in zip(values[len(carries) + len(sequences) :], by_value):
            add_value(value.item() if is_number else value, flat, patterns)
        for step in range(count)[:: -1 if reverse else 1]:
            made: Any = executable.run([*state, *(array[step, ...] for array in stacked), *flat], patterns)
            if made is None:
                return None
            state = made[: len(state)]
            if outputs and not stacks:
                require_memory("the outputs of a scan", int(count) * sum(y.nbytes for y in made[len(state) :]))
                stacks = [np.empty((count, *y.shape), y.dtype) for y in made[len(state) :]]
            for stack, y in zip(stacks, made[len(state) :]):
                stack[step] = y
        return (
            [*state, *stacks]
            if count
            else [*map(np.copy, state), *(np.empty((0, *y.example_shape), y.dtype) for y in outputs)]
        )

    def backward(cotangents: Sequence[Operand | None], wanted: Sequence[bool]) -> list[Operand | None]:
        loop = _Backward(trace, _with_constants(body, originals), carries, sequences, borrowed, steps, reverse)
        return [None, *loop.run(results, cotangents, wanted[1:])]

    operands = tuple(value.operand for value in (count, *carries, *sequences, *constants))
    trace.graph.nodes.append(Host("scan", tuple(results), operands, run, backward, inner.graph))
    values = [TracedTensor(trace, result) for result in results]
    return values[: len(carries)], values[len(carries) :]


def _with_constants(body: Body, originals: Sequence[Any]) -> Callable[[Values, Values, Sequence[Traced]], Any]:
    """The body, with other values in place of those that it captures."""

    def substituted(carries: Values, slices: Values, constants: Sequence[Traced]) -> Any:
        trace = _current()
        constants = [trace.lift(constant) for constant in constants]
        before = dict(trace.stand_ins)
        trace.stand_ins.update({id(original): (original, constant) for original, constant in zip(originals, constants)})
        try:
            return body(carries, slices)
        finally:
            for key in map(id, originals):
                trace.stand_ins.pop(key, None)
            trace.stand_ins = {**before, **trace.stand_ins}

    return substituted


def _current() -> Trace:
    trace = CURRENT.get()
    assert trace is not None
    return trace


class _Backward:
    """Runs the loop again to record each step's carry, then goes back through the steps."""

    def __init__(
        self,
        trace: Trace,
        body: Callable[[Values, Values, Sequence[Traced]], Any],
        carries: Values,
        sequences: Values,
        constants: Sequence[Traced],
        steps: Size,
        reverse: bool,
    ) -> None:
        self.trace, self.body, self.steps, self.reverse = trace, body, steps, reverse
        self.carries, self.sequences, self.constants = carries, sequences, constants

    def run(
        self, results: Sequence[Operand], cotangents: Sequence[Operand | None], wanted: Sequence[bool]
    ) -> list[Operand | None]:
        trace, carries, sequences, count = self.trace, self.carries, self.sequences, len(self.carries)
        smooth = [number for number, carry in enumerate(carries) if is_inexact(carry.dtype)]
        sliced = [number for number in range(len(sequences)) if wanted[count + number]]
        summed = [number for number in range(len(self.constants)) if wanted[count + len(sequences) + number]]
        seeded = [number for number, cotangent in enumerate(cotangents[count:]) if cotangent]

        def record(carry: Values, x: Values) -> tuple[Sequence[Any], Sequence[Any]]:
            return self.body(carry, x, self.constants)[0], carry

        def step(state: Values, x: Values) -> tuple[Sequence[Any], Sequence[Any]]:
            inner, constants = _current(), list(self.constants)
            carry = [watched(inner, value) for value in x[:count]]
            slices = [watched(inner, value) for value in x[count : count + len(sequences)]]
            for number in summed:
                constants[number] = watched(inner, constants[number])
            start = len(inner.graph.nodes)
            returned, outputs = self.body(carry, slices, constants)
            ends = [*(returned[number] for number in smooth), *(outputs[number] for number in seeded)]
            given = [*state[: len(smooth)], *x[count + len(sequences) :]]
            seeds = {
                watched(inner, end).operand: _aligned(seed, inner.tensor_of(end)) for end, seed in zip(ends, given)
            }
            inputs = [*(carry[n] for n in smooth), *(constants[n] for n in summed), *(slices[n] for n in sliced)]
            operands = [inner.tensor_of(value).operand for value in inputs]
            found = backpropagate(inner.graph, start, seeds, operands)
            parts = [TracedTensor(inner, in_form_of(inner, part, operand)) for part, operand in zip(found, operands)]
            sums = [old + _as_array(new) for old, new in zip(state[len(smooth) :], parts[len(smooth) :])]
            return [*parts[: len(smooth)], *sums], parts[len(state) :]

        def given_or_zero(cotangent: Operand | None, primal: Operand) -> TracedTensor:
            return TracedTensor(trace, in_form_of(trace, cotangent, primal))

        history = _scan(trace, record, carries, sequences, self.steps, self.reverse)[1]
        primals = [trace.tensor_of(self.constants[number]) for number in summed]
        state = [given_or_zero(cotangents[number], results[number]) for number in smooth]
        state += [_dense(trace, _as_array(given_or_zero(None, primal.operand)), "") for primal in primals]
        stacked = [given_or_zero(cotangents[count + number], results[count + number]) for number in seeded]
        state, slices = _scan(trace, step, state, [*history, *sequences, *stacked], self.steps, not self.reverse)

        parts: dict[int, TracedTensor] = dict(zip(smooth, state))
        for number, value in zip(sliced, slices):
            parts[count + number] = TracedTensor(trace, _aligned(value, sequences[number]))
        for number, primal, value in zip(summed, primals, state[len(smooth) :]):
            parts[count + len(sequences) + number] = with_slots(primal, value) if primal.is_sparse else value
        return [parts[number].operand if number in parts else None for number in range(len(wanted))]


def _as_array(value: TracedTensor) -> TracedTensor:
    return slots_of(value) if value.is_sparse else value


def _aligned(value: TracedTensor, model: TracedTensor) -> Operand:
    for size, other in zip(value.sizes, model.sizes):
        size.join(other)
    return value.operand
