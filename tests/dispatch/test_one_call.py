"""Programs that build patterns, convert, loop and call back are still one native call."""

import gc
import weakref

import numpy as np
import pytest
from drawing_formats import check_invariants
from processes import run
from samples import array, assert_matches, sparse
from systems import only_posix

import sparsa as sa

(A, DENSE_A), (B, DENSE_B) = sparse(7, 7), sparse(7, 7, seed=1)
X = array(7)


def python_steps(function, *arguments):
    return [line.strip() for line in str(function.explain(*arguments)).splitlines() if "from Python" in line]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, x: sa.tanh((a + b) @ b) @ x,
        lambda a, b, x: (a + b.T) @ x,
        lambda a, b, x: sa.tril(a * 2, 1)[1:].asformat("csc") @ x + b[-1] @ x,
        lambda a, b, x: sa.sum((a * 2).T.asformat("bsr(2,2)").values) * x,
        lambda a, b, x: sa.segment_sum(a.values * x[a.coords[1]], a.coords[0], x.shape[0]),
        lambda a, b, x: sa.sum((a + b).values) + sa.sum(sa.ones((a @ b).nnz)) * x,
        lambda a, b, x: sa.scan(lambda c, _: ((a * c + b.T) @ c / 9, sa.sum((a + b * c).values)), x, length=3)[1],
        lambda a, b, x: sa.embedding_bag(x, np.array([6, 0, 2]), np.array([0, 1, 1, 3])),
    ],
)
def test_nothing_runs_from_python(function):
    jitted = sa.jit(function)
    assert not python_steps(jitted, A, B, X)
    for a, b, x in (A, B, X), (sparse(9, 9, seed=2)[0], sparse(9, 9, seed=3)[0], array(9)):
        assert_matches(jitted(a, b, x), function(a, b, x))


def test_results_share_a_pattern_that_is_not_returned():
    doubled, turned = sa.jit(lambda a, b: (sa.sin(a + b) * 2, sa.tanh(a + b).T))(A, B)
    for found, expected in (doubled, np.sin(DENSE_A + DENSE_B) * 2), (turned, np.tanh(DENSE_A + DENSE_B).T):
        check_invariants(found)
        assert_matches(found.to_numpy(), expected)


def test_a_look_up_that_fails_for_another_programs_arguments_is_no_error():
    pick = sa.jit(lambda a: a[5] if a.shape[0] > 5 else a[0])
    assert_matches(pick(A), DENSE_A[5])
    assert_matches(pick(A[:3]), DENSE_A[0])


def test_a_kept_restructuring_follows_its_arguments():
    jitted = sa.jit(lambda a, b, k: (sa.tril(a, k), sa.concatenate([a, b])))
    for b, k in (B, 0), (B, 0), (B.T.asformat("csr"), -1), (B, 2):
        lower, joined = jitted(A * k, b, k)
        assert_matches(lower, np.tril(DENSE_A * k, k))
        assert_matches(joined, np.concatenate([DENSE_A * k, b.to_numpy()]))


def test_a_count_of_entries_is_checked_once_it_is_known():
    refill = sa.jit(lambda a, b, values: (a + b).with_values(values) @ X)
    values = array((A + B).nnz)
    assert_matches(refill(A, B, values), (A + B).with_values(values).to_numpy() @ X)
    with pytest.raises(ValueError, match="entries"):
        refill(A, B * A, values)


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "c16"])
def test_a_conversion_moves_fresh_values_and_sums_repeats(dtype):
    bag = sa.from_csr([0, 3, 3, 4], [2, 0, 2, 1], np.ones(4, dtype), shape=(3, 3), duplicates="keep")
    convert = sa.jit(lambda a: [a.asformat(format) for format in ("csc", "bsr(2,2)", "coo")])
    for values in [1, 1, 1, 1], [0, 3, 5, 7]:
        bag.values[:] = values
        for found in convert(bag):
            check_invariants(found)
            np.testing.assert_array_equal(found.to_numpy(), bag.to_numpy(), strict=True)


def test_a_conversion_of_a_permuted_dense_tensor():
    permuted = sa.asarray(X, format="(i) -> (permuted(i): dense)")
    assert_matches(sa.compute("y[i] = A[i,j] * x[j] + x[i]", A=A, x=permuted), DENSE_A @ X + X)


def test_a_program_does_not_keep_its_arguments_patterns():
    convert, tensor = (
        sa.jit(lambda a: (a.asformat("csc") @ X, a.asformat("csr"), a.coords, a[0:], a[1:])),
        sparse(7, 7, seed=5)[0],
    )
    convert(A), convert(tensor)
    pattern = weakref.ref(tensor._pattern)
    gc.disable()
    try:
        del tensor
        assert pattern() is None
    finally:
        gc.enable()


def test_python_steps_are_called_back_and_explained():
    @sa.jit
    def rows(a, b, ids):
        return sa.scan(lambda c, id: (c + (sa.tril(a * c + b, id)[id] * c).to_numpy(), None), X, ids)[0]

    expected = X
    for id in (ids := np.array([3, 0, 3])):
        expected = expected + np.tril(DENSE_A * expected + DENSE_B, id)[id] * expected
    assert_matches(rows(A, B, ids), expected)
    assert ["triangle" in step for step in python_steps(rows, A, B, ids)] == [True]
    with pytest.raises(IndexError, match="7"):
        rows(A, B, ids + 4)


def test_an_error_in_a_python_step_reaches_the_caller():
    def convert(a):
        return (a + a.T).asformat("(i, j) -> (i: dense, j: fixed(index=8))") @ sa.ones(a.shape[0])

    with pytest.raises(sa.SparsaError, match="8"):
        sa.jit(convert)(sa.eye(300))


def test_stacking_the_values_of_a_pattern_that_the_loop_builds():
    @sa.jit
    def stacked(a, b, steps):
        return sa.scan(lambda c, _: (c + 1, (a * c + b).values), 0.0, length=steps)[1]

    assert_matches(stacked(A, B, 3), np.stack([(A * c + B).values for c in range(3)]))
    assert len(stacked(A, B, 0)) == 0


def test_a_size_of_zero_as_a_divisor():
    fold = sa.jit(lambda x, rows: x.reshape(rows, -1))
    assert fold(array(6), 2).shape == (2, 3)
    with pytest.raises(ValueError, match="reshape"):
        fold(array(6), 0)


def test_ctrl_c_ends_a_long_scan_and_other_threads_run_meanwhile():
    run("""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        count = sa.jit(lambda x, steps: sa.scan(lambda c, _: (sa.sin(c) + 1, None), x, length=steps)[0])
        count(np.zeros(2), 1)
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        try:
            count(np.zeros(2), 10**15)
        except KeyboardInterrupt:
            assert np.allclose(count(np.zeros(2), 2), np.sin(1) + 1)
        else:
            raise AssertionError
    """)


@only_posix
def test_neither_failures_nor_loops_leak():
    run("""
        import resource
        a, x = sa.eye(100_000), np.ones(100_000)
        b, ids = sa.diags([x[1:]], [1]), np.array([0, 1, 0, 1])

        @sa.jit
        def walk(a, b, x, ids):
            union = a + b
            return sa.scan(lambda c, id: ((union * c + b) @ c * c[id], c), x, ids), (union * 2).T

        def attempts(count):
            for number in range(count):
                try:
                    walk(a, b, x, ids if number % 2 else np.array([0, 1, -1, 0]))
                except IndexError:
                    assert not number % 2
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        before = attempts(6)
        assert attempts(100) - before < 20_000
    """)
