"""Expressions fold as they are built, and the builder's control flow runs as written."""

import itertools
import operator

import numpy as np
import pytest
from compiler.loop.harness import Program, compile_all

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    TRUE,
    Constant,
    Operation,
    Symbol,
    as_index,
    cast,
    ceiling_divide,
    equal,
    known,
    maximum,
    minimum,
    select,
)
from sparsa.compiler.loop.statements import Store, free_symbols
from sparsa.compiler.loop.types import BOOL, FLOAT32, INDEX, INT32

i, j = Symbol(INDEX, "i"), Symbol(INDEX, "j")
flag, out = Symbol(BOOL, "flag"), Symbol(INDEX.pointer, "out")


def test_index_arithmetic_cancels():
    assert known(3 * (i + 2) + j - (j + 3 * i)) == 6
    assert (i + j) - j is i
    assert i * 1 is i
    assert i // 1 is i
    assert known(i * 0) == known(i % 1) == 0
    assert known(i * j - i * j) == 0


def test_symbols_differ_whatever_their_names():
    assert known(i - Symbol(INDEX, "i")) is None


def test_a_known_gap_decides_comparisons():
    assert (i < i + 1) == TRUE
    assert equal(i, i + 1) == FALSE
    assert minimum(i + 4, i) is i
    assert maximum(i - 4, i) is i
    assert isinstance(i < j, Operation)


def test_types_that_wrap_or_round_are_not_rearranged():
    word, real = Symbol(INT32, "word"), Symbol(FLOAT32, "real")
    assert all(isinstance(value, Operation) for value in (word < word + 1, real * 0, real - real, equal(real, real)))


def test_truth_values_fold():
    assert flag & TRUE is flag
    assert flag | FALSE is flag
    assert flag & FALSE == FALSE
    assert ~FALSE == TRUE
    assert select(TRUE, i, j) is i
    assert cast(TRUE, FLOAT32) == Constant(FLOAT32, 1)
    with pytest.raises(TypeError, match="no truth value"):
        bool(flag)


def test_folding_agrees_with_generated_code():
    operations = operator.floordiv, operator.mod, operator.and_, operator.xor, operator.le, minimum, ceiling_divide

    def body(builder, count, results, operands):
        for place, operation in enumerate(operations):
            value = operation(as_index(operands[0]), as_index(operands[1]))
            builder.store(results, place, cast(value, results.type.element))

    (run,) = compile_all([Program(body, (np.int64, np.int64))])
    for left, right in itertools.product([-7, 0, 6, 7], [-2, 1, 3]):
        results = np.empty(len(operations), np.int64)
        run(0, results, np.array([left, right]))
        assert results.tolist() == [known(operation(as_index(left), right)) for operation in operations]


def test_code_that_cannot_run_is_dropped():
    builder, emitted = Builder(), []
    with builder.capture(emitted.extend):
        with builder.when(FALSE):
            builder.store(out, 0, 1)
        with builder.loop(i, i):
            builder.store(out, 0, 2)
        with builder.loop(0, j), builder.when(flag):
            pass
        builder.branch(i < i + 1, lambda: builder.store(out, 0, 3), lambda: pytest.fail("built a dead branch"))
    assert [(type(statement), known(statement.value)) for statement in emitted] == [(Store, 3)]


def test_free_symbols_leave_out_those_defined_inside():
    builder, emitted = Builder(), []
    with builder.capture(emitted.extend), builder.loop(0, i) as counter:
        builder.store(out, counter, builder.let(counter + j))
    assert free_symbols(tuple(emitted)) == [i, j, out]


def test_binary_search():
    def body(builder, count, found, keys):
        with builder.kernel("search"), builder.loop(0, 10) as wanted:
            place = builder.first_where(0, count, lambda middle: as_index(keys[middle]) >= wanted)
            builder.store(found, wanted, cast(place, found.type.element))

    (run,) = compile_all([Program(body, (np.int64, np.int64))])
    keys, found = np.array([1, 1, 2, 5, 5, 5, 8]), np.empty(10, np.int64)
    for count in range(len(keys) + 1):
        run(count, found, keys)
        np.testing.assert_array_equal(found, np.searchsorted(keys[:count], np.arange(10)))


def test_let_keeps_a_value_and_leave_ends_the_innermost_loop():
    def body(builder, count, results):
        total = builder.variable(0)
        with builder.loop(0, count) as row:
            before = builder.let(total)
            with builder.loop(0, 100, 2) as column:
                builder.leave(column > row)
                builder.assign(total, total + 1)
            builder.store(results, row, cast(total - before, results.type.element))

    results = np.zeros(5, np.int64)
    compile_all([Program(body, (np.int64,))])[0](5, results)
    assert results.tolist() == [1, 1, 2, 2, 3]
