"""The vectorizer picks the right kind of access, and keeps the meaning of a block."""

import numpy as np
import pytest
from compiler.loop.harness import Program, build, compile_all, each_element

from sparsa.compiler.loop.loop_expressions import Constant, call, cast
from sparsa.compiler.loop.statements import Lanes, Let, Store, walk
from sparsa.compiler.loop.types import FLOAT32
from sparsa.compiler.loop.vectorize import vectorize

WIDTH = 4
DTYPES = np.float32, np.float32, np.int32


def consecutive(builder, place, out, x, ids):
    shifted = builder.let(place + 2)
    builder.store(out, place, builder.let(x[shifted], "read"))


def strided(builder, place, out, x, ids):
    builder.store(out, place, builder.let(x[2 * place + 1], "read"))


def backward(builder, place, out, x, ids):
    builder.store(out, place, builder.let(x[20 - place], "read"))


def looked_up(builder, place, out, x, ids):
    builder.store(out, place, builder.let(x[ids[place]], "read"))


def uniform(builder, place, out, x, ids):
    builder.store(out, place, builder.let(x[ids[1]], "read") + cast(place, FLOAT32))


def conditional(builder, place, out, x, ids):
    with builder.when(place > 0):
        builder.branch(
            x[place] > 0, lambda: builder.store(out, place, x[place]), lambda: builder.store(out, place, x[0] * 2)
        )


def never_taken(builder, place, out, x, ids):
    with builder.when(ids[place] < 0):
        builder.store(out, place, x[1 << 40])


def padded(builder, place, out, x, ids):
    builder.store(out, place, x[place], padded=True)


def with_variable(builder, place, out, x, ids):
    total = builder.variable(Constant(FLOAT32, 0))
    with builder.loop(0, place + 1) as earlier:
        builder.assign(total, total + x[earlier])
    builder.store(out, place, total)


def with_call(builder, place, out, x, ids):
    builder.store(out, place, call("fdimf", FLOAT32, x[place], Constant(FLOAT32, 1)))


def into_one_place(builder, place, out, x, ids):
    builder.store(out, 0, out[0] + x[place])


EXPECTED = {
    consecutive: lambda i, x, ids: x[i + 2],
    strided: lambda i, x, ids: x[2 * i + 1],
    backward: lambda i, x, ids: x[20 - i],
    looked_up: lambda i, x, ids: x[ids[i]],
    uniform: lambda i, x, ids: x[ids[1]] + i,
    conditional: lambda i, x, ids: np.where(i == 0, -1, np.where(x[i] > 0, x[i], 2 * x[0])),
    never_taken: lambda i, x, ids: -1,
    padded: lambda i, x, ids: x[i],
    with_variable: lambda i, x, ids: np.cumsum(x[i]),
    with_call: lambda i, x, ids: np.maximum(x[i] - 1, 0),
    into_one_place: lambda i, x, ids: np.where(i == 0, x[i].sum(), 0) - 1,
}


def program(step):
    return Program(each_element(step, WIDTH), DTYPES)


def vectorized(step):
    return list(walk(vectorize(build([program(step)])).functions[0].body))


@pytest.fixture(scope="module")
def compiled():
    return dict(zip(EXPECTED, compile_all([program(step) for step in EXPECTED])))


@pytest.mark.parametrize("step", EXPECTED)
def test_results_at_every_tail_length(step, compiled):
    random = np.random.default_rng(0)
    x, ids = random.integers(-9, 9, 32).astype(np.float32), random.integers(0, 32, 32, np.int32)
    for count in range(2 * WIDTH + 2):
        out, expected = np.full(16, -1, np.float32), np.full(16, -1, np.float32)
        expected[:count] = EXPECTED[step](np.arange(count), x, ids)
        compiled[step](count, out, x, ids)
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("step", "value_lanes", "index_lanes"),
    [(consecutive, WIDTH, 1), (strided, WIDTH, WIDTH), (looked_up, WIDTH, WIDTH), (uniform, 1, 1)],
)
def test_kind_of_load(step, value_lanes, index_lanes):
    (load,) = (s.value for s in vectorized(step) if isinstance(s, Let) and s.symbol.name == "read")
    assert (load.type.lanes, load.index.type.lanes) == (value_lanes, index_lanes)


@pytest.mark.parametrize("step", EXPECTED)
def test_only_what_cannot_be_widened_stays_scalar(step):
    statements = vectorized(step)
    assert not any(isinstance(statement, Lanes) for statement in statements)
    lanes = {statement.value.type.lanes for statement in statements if isinstance(statement, Store)}
    assert lanes == {1 if step in (with_call, into_one_place) else WIDTH}


def test_a_padded_store_needs_no_mask():
    (store,) = (statement for statement in vectorized(padded) if isinstance(statement, Store))
    assert isinstance(store.mask, Constant)


def test_lanes_masked_at_both_ends():
    def body(builder, count, out):
        with builder.lanes(8, count, count + 3) as lane:
            builder.store(out, lane, cast(lane, FLOAT32))

    out = np.zeros(8, np.float32)
    compile_all([Program(body, (np.float32,))])[0](2, out)
    assert out.tolist() == [0, 0, 2, 3, 4, 0, 0, 0]
