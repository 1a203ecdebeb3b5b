"""The functions that C calls, as Loop code: they check the inputs, try each plan, and hand over its results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sparsa import heuristics
from sparsa.backends.cpu.runtime import allocator, failures, threads
from sparsa.backends.cpu.runtime import calling_convention as convention
from sparsa.backends.cpu.runtime.calling_convention import VALUE_WORDS
from sparsa.backends.cpu.runtime.settings import MAXIMUM_THREADS
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    Expression,
    Global,
    Symbol,
    Value,
    as_index,
    call,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    offset,
    reinterpret,
    select,
    typed,
)
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.loop.types import ADDRESS, FLOAT64, INDEX, INT32, VOID, arithmetic_type, type_of
from sparsa.compiler.notation.expressions import DType
from sparsa.exporting.c_header import CODES, DTYPES, MOST_DIMENSIONS
from sparsa.exporting.schema import LARGEST_SIZE
from sparsa.exporting.signature import Input
from sparsa.system.system_calls import SystemCalls

_DTYPE, _RANK, _DATA, _SHAPE = range(4)  # the words of a sparsa_array
_ARRAY_WORDS = _SHAPE + MOST_DIMENSIONS
_OUTPUTS, _IS_SHORT = convention.HOST_WORDS, convention.HOST_WORDS + 1  # the host's own words
_ONCE = "sparsa_once"
_VARIABLE = b"SPARSA_NUM_THREADS".ljust(24, b"\0")
_CAUSES = {
    failures.OUT_OF_MEMORY: "OUT_OF_MEMORY",
    failures.PATTERN_TOO_LARGE: "OUT_OF_MEMORY",
    failures.BAD_ID: "BAD_ID",
    failures.BAD_OFFSETS: "BAD_ID",
}


def plan_name(number: int) -> str:
    return f"sparsa_plan{number}"


def constants_name(number: int) -> str:
    return f"sparsa_constants{number}"


def public_names(name: str) -> tuple[str, str]:
    return f"{name}_run", f"{name}_free"


def _store(builder: Builder, words: Expression, start: Value, *values: Value) -> None:
    for number, value in enumerate(values):
        builder.store(words, start + number, cast(typed(value, INDEX), INDEX))


def _leave_if(builder: Builder, condition: Expression, error: str) -> None:
    with builder.when(condition):
        builder.finish(typed(CODES[error], INT32))


def _define_start(builder: Builder, system: SystemCalls) -> None:
    """There is a thread for each core that the process may use, unless `SPARSA_NUM_THREADS` says otherwise."""
    with builder.function("sparsa_start", []):
        cores = builder.let(maximum(builder.let(system.usable_cores(builder)), 1), "cores")
        count, name = builder.variable(cores, "threads"), builder.local(INDEX, len(_VARIABLE) // 8, "name")
        _store(builder, name, 0, *np.frombuffer(_VARIABLE, np.int64).tolist())
        text = builder.let(call("getenv", ADDRESS, name), "text")
        with builder.when(not_equal(text, NULL)):
            asked = builder.let(call("strtoll", INDEX, text, NULL, typed(10, INT32)), "asked")
            builder.assign(count, select(asked > 0, asked, count))
        spin = select(count <= cores, heuristics.SPIN_NANOSECONDS, 0)
        builder.evaluate(call(threads.RESET, VOID, minimum(count, MAXIMUM_THREADS), heuristics.GRAIN, spin))
        memory = builder.let(system.physical_bytes(builder), "memory")
        builder.evaluate(call(allocator.RESET, VOID, memory, minimum(heuristics.MOST_POOLED_BYTES, memory >> 3)))
    with builder.function("sparsa_first_start", [], INT32):  # a forked child has neither the workers nor their locks
        builder.evaluate(call("sparsa_start", VOID))
        system.in_forked_children(builder, Global(ADDRESS, "sparsa_start"))
        builder.finish(typed(1, INT32))


def _define_host(builder: Builder, dtypes: Sequence[DType]) -> None:
    host, results = Symbol(INDEX.pointer, "host"), Symbol(INDEX.pointer, "results")
    with builder.function("sparsa_idle", [host], INDEX):
        builder.finish(0)
    with builder.function("sparsa_give", [host, results, Symbol(INDEX, "count")]):
        for number, dtype in enumerate(dtypes):
            result = builder.let(offset(results, number * VALUE_WORDS), "result")
            output = builder.let(offset(cast(host[_OUTPUTS], INDEX.pointer), number * _ARRAY_WORDS), "output")
            rank, size = builder.let(result[convention.RANK], "rank"), builder.variable(dtype.itemsize, "bytes")
            _store(builder, output, 0, DTYPES.index(dtype.name) + 1, rank, result[convention.DATA])
            with builder.loop(0, rank) as axis:
                builder.store(output, _SHAPE + axis, cast(result[convention.SHAPE], INDEX.pointer)[axis])
                builder.assign(size, size * output[_SHAPE + axis])
            with builder.when(equal(result[convention.FLAGS] & convention.OWNED, 0)):
                own = builder.let(call(allocator.ALLOCATE, ADDRESS, cast(size, FLOAT64)), "copy")
                builder.branch(
                    equal(own, NULL),
                    lambda: builder.store(host, _IS_SHORT, 1),
                    lambda: builder.copy_bytes(own, output[_DATA], size),  # noqa: B023
                )
                _store(builder, output, _DATA, own)


def _number(builder: Builder, own: Input, data: Expression) -> list[Value]:
    """The first words of its `struct value`."""
    type = type_of(own.dtype)
    if type.kind == "complex":
        parts = cast(data, type_of(np.dtype(f"f{own.dtype.itemsize // 2}")).pointer)
        real, imaginary = (builder.let(cast(parts[part], FLOAT64)) for part in (0, 1))
        if own.fixed is not None:
            _leave_if(builder, not_equal(real, own.fixed.real) | not_equal(imaginary, own.fixed.imag), "WRONG_SIZE")
        return [convention.COMPLEX, 0, 0, reinterpret(real, INDEX), reinterpret(imaginary, INDEX)]
    number = builder.let(cast(cast(data, type.pointer)[0], arithmetic_type(type)), "number")
    if own.fixed is not None:
        _leave_if(builder, not_equal(number, typed(own.fixed, number.type)), "WRONG_SIZE")
    real = reinterpret(cast(number, FLOAT64), INDEX)
    if own.dtype.kind not in "biu":
        return [convention.REAL, 0, 0, real, 0]
    return [convention.UNSIGNED if own.dtype == np.uint64 else convention.INTEGER, 0, as_index(number), real, 0]


def _read_input(builder: Builder, own: Input, given: Expression) -> list[Value]:
    _leave_if(builder, not_equal(given[_DTYPE], DTYPES.index(own.dtype.name) + 1), "WRONG_DTYPE")
    _leave_if(builder, not_equal(given[_RANK], len(own.shape)), "WRONG_RANK")
    elements = builder.variable(typed(1.0, FLOAT64), "elements")
    for axis in range(len(own.shape)):
        _leave_if(builder, (given[_SHAPE + axis] < 0) | (given[_SHAPE + axis] > LARGEST_SIZE), "WRONG_SIZE")
        builder.assign(elements, elements * cast(given[_SHAPE + axis], FLOAT64))
    _leave_if(builder, elements > float(LARGEST_SIZE // own.dtype.itemsize), "WRONG_SIZE")
    data = builder.let(given[_DATA], "data")
    _leave_if(builder, equal(data, 0) & (elements > 0.0) | not_equal(data & own.dtype.alignment - 1, 0), "BAD_DATA")
    if not own.shape:
        return _number(builder, own, data)
    # A kernel may read an empty array's first element and discard it.
    data = select(elements > 0.0, data, cast(given, INDEX))
    return [convention.array_type(own.dtype), len(own.shape), data, offset(given, _SHAPE), 0]


def _define_run(
    builder: Builder, system: SystemCalls, name: str, inputs: Sequence[Input], outputs: int, counts: Sequence[int]
) -> None:
    given, made = Symbol(INDEX.pointer, "inputs"), Symbol(INDEX.pointer, "outputs")
    given_count, made_count = Symbol(INDEX, "input_count"), Symbol(INDEX, "output_count")
    with builder.function(name, [given, given_count, made, made_count], INT32, exported=True, glue=True):
        for array, found, wanted in (given, given_count, len(inputs)), (made, made_count, outputs):
            _leave_if(builder, not_equal(found, wanted) | failures.is_null(array) & (found > 0), "WRONG_COUNT")
        for number in range(outputs):
            _store(builder, made, number * _ARRAY_WORDS, 0, 0, 0)
        arguments = builder.local(INDEX, (len(inputs) + max(counts) + 1) * VALUE_WORDS, "arguments")
        for number, own in enumerate(inputs):
            words = _read_input(builder, own, builder.let(offset(given, number * _ARRAY_WORDS), "input"))
            _store(builder, arguments, number * VALUE_WORDS, *words, 0)
        builder.evaluate(system.once(Global(ADDRESS, _ONCE), Global(ADDRESS, "sparsa_first_start")))
        host, idle = builder.local(INDEX, _IS_SHORT + 1, "host"), Global(ADDRESS, "sparsa_idle")
        _store(builder, host, convention.GIVE, Global(ADDRESS, "sparsa_give"), 0, idle, idle)
        _store(builder, host, _OUTPUTS, made, 0)
        for number, count in enumerate(counts):
            rest, constants = offset(arguments, len(inputs) * VALUE_WORDS), Global(ADDRESS, constants_name(number))
            builder.copy_bytes(rest, constants, 8 * VALUE_WORDS * count)
            outcome = builder.let(call(plan_name(number), INDEX, arguments, len(inputs) + count, host), "outcome")
            with builder.when(equal(outcome, convention.DONE)):
                _leave_if(builder, equal(host[_IS_SHORT], 0), "OK")
                for output in range(outputs):
                    builder.evaluate(call("sparsa_free", VOID, offset(made, output * _ARRAY_WORDS)))
                builder.finish(typed(CODES["OUT_OF_MEMORY"], INT32))
            with builder.when(equal(outcome, convention.FAILED)):
                cause = builder.let(host[convention.STATUS + 1], "cause")
                for known, error in _CAUSES.items():
                    _leave_if(builder, equal(cause, known), error)
                _leave_if(builder, not_equal(cause, failures.PADDING_SHOWED), "FAILED")
        builder.finish(typed(CODES["WRONG_SIZE"], INT32))


def build_entry(
    system: SystemCalls, name: str, inputs: Sequence[Input], outputs: Sequence[DType], counts: Sequence[int]
) -> Module:
    """`counts` are how many further arguments each plan has. The module holds the thread pool and the allocator too."""
    builder, output = Builder(), Symbol(INDEX.pointer, "output")
    threads.define_pool(builder, system)
    allocator.define_allocator(builder, system)
    del builder.functions[allocator.RELEASE_CAPSULE]
    _define_start(builder, system)
    _define_host(builder, outputs)
    run, free = public_names(name)
    with builder.function("sparsa_free", [output]), builder.when(~failures.is_null(output)):
        builder.evaluate(call(allocator.RELEASE, VOID, cast(output[_DATA], ADDRESS)))
        builder.store(output, _DATA, 0)
    with builder.function(free, [output], exported=True):
        builder.evaluate(call("sparsa_free", VOID, output))
    _define_run(builder, system, run, inputs, len(outputs), counts)
    return builder.module([(threads.STATE, threads.STATE_BYTES), (allocator.STATE, allocator.STATE_BYTES), (_ONCE, 8)])
