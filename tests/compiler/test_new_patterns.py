"""Results whose pattern is built: tasks fill at a bound and close up, or count first."""

import numpy as np
import pytest
import scipy.sparse
from processes import run
from samples import array, assert_matches, sparse

import sparsa as sa
from sparsa.backends.cpu.runtime.settings import describe_bytes
from sparsa.heuristics import MOST_BOUNDED_BYTES


def assert_same_arrays(result, expected):
    result, expected = result.to_scipy(), expected.sorted_indices()
    assert np.array_equal(result.indptr, expected.indptr) and np.array_equal(result.indices, expected.indices)
    assert_matches(result.data, expected.data)


@pytest.mark.parametrize(("operands", "format"), [("dcsr", "csr"), ("dcsr", "dcsr"), ("csr", "dcsr"), ("ell", "csr")])
def test_rows_with_nothing_in_them(operands, format):
    """Before, within, between and after the tasks' shares."""
    for rows in [], [0], [39], [3, 4, 9, 20, 21, 33], range(40):
        kept = np.isin(np.arange(40), rows)[:, None]
        a, b = array(40, 9, density=0.5) * kept, array(40, 9, density=0.5, seed=1) * (kept | np.roll(kept, 2))
        tensors = {"A": sa.asarray(a, format=operands), "B": sa.asarray(b, format=operands)}
        for sign, values, stored in ("+", a + b, (a != 0) | (b != 0)), ("*", a * b, a * b != 0):
            result = sa.compute(f"C[i,j] = A[i,j] {sign} B[i,j]", format=format, **tensors)
            assert_matches(result, values)
            assert np.array_equal(result.coords, np.nonzero(stored))


@pytest.mark.parametrize("shape", [(50,), (9, 8, 7)])
def test_every_level_is_closed_up(shape):
    (first, a), (second, b), (third, c) = (sparse(*shape, density=0.2, seed=seed) for seed in range(3))
    result = sa.jit(lambda x, y, z: x * y + z)(first, second, third)
    assert_matches(result, a * b + c)
    assert np.array_equal(result.coords, np.nonzero((a * b != 0) | (c != 0)))


@pytest.mark.parametrize("columns", [300, 10**7])
def test_rows_with_many_and_with_few_repeats(columns):
    """Each is summed by a loop of its own, as is a wide row."""
    left = scipy.sparse.csr_array(abs(array(60, 40)) * (np.arange(40) <= np.arange(60)[:, None] % 20 * 2))
    narrow = scipy.sparse.csr_array(abs(array(40, 30, density=0.5)))
    right = scipy.sparse.csr_array((narrow.data, narrow.indices * (columns // 30), narrow.indptr), (40, columns))
    assert_same_arrays(sa.asarray(left) @ sa.asarray(right), left @ right)


def test_a_small_product_with_a_huge_bound():
    rows, inner, used, columns = 2000, 100, 120, 20_000
    assert rows * inner * used * 12 > MOST_BOUNDED_BYTES
    left = scipy.sparse.csr_array(abs(array(rows, inner)))
    right = scipy.sparse.csr_array(abs(array(inner, columns)) * np.isin(np.arange(columns), np.arange(used) * 100))
    assert_same_arrays(sa.asarray(left) @ sa.asarray(right), left @ right)


def test_drawn_programs_that_count_first(tmp_path):
    script = """
        from drawing_programs import run_draw
        from sparsa import heuristics

        heuristics.MOST_BOUNDED_BYTES, heuristics.GRAIN = 0, 1
        for format in "csr", "dcsr":
            (first, a), (second, b) = sparse(9, 9, format=format), sparse(9, 9, format=format, seed=1)
            assert_matches(sa.compute("C[i,j] = A[i,j] + B[i,j]", A=first, B=second, format="csr"), a + b)
            assert_matches(first * second, a * b)
            assert_matches(first @ second, a @ b)
        print(len([run_draw(seed) for seed in range(1000, 1020)]))
    """
    assert run(script, SPARSA_CACHE_DIR=tmp_path) == "20"


def test_an_oversized_product_is_refused_with_its_whole_size():
    size = 2_000_000
    column = sa.from_csr(np.arange(size + 1), np.zeros(size, int), np.ones(size), shape=(size, 2))
    row = sa.from_csr([0, size, size], np.arange(size), np.ones(size), shape=(2, size))
    with pytest.raises(MemoryError, match=describe_bytes(size * size * 12)):
        column @ row
