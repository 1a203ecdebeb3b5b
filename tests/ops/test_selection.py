"""`keep` and `keep_top`. `drawing_selections.py` says how to make long runs of their property test."""

import numpy as np
import pytest
import scipy.sparse
from drawing_selections import DRAWS_PER_PROGRAM, largest, run_draw
from processes import run
from samples import array, assert_matches, sparse

import sparsa as sa

A, a = sparse(9, 12, format="csr")


def kernels(function, *arguments):
    return [line for line in str(sa.jit(function).explain(*arguments)).splitlines() if line.startswith("kernel")]


@pytest.mark.parametrize("program", [1, 2, 4, 5, 6, 8])
def test_drawn_programs(program):
    for seed in range(program * DRAWS_PER_PROGRAM, program * DRAWS_PER_PROGRAM + 8):
        run_draw(seed)


def test_drawn_programs_that_count_first(tmp_path):
    script = f"""
        from drawing_selections import run_draw
        from sparsa import heuristics

        heuristics.MOST_BOUNDED_BYTES, heuristics.GRAIN = 0, 1
        A, a = sparse(40, 40, format="csr")
        assert_matches(sa.jit(lambda A: (C := A @ A).keep(C > 0.3))(A), a @ a * (a @ a > 0.3))
        print(len([run_draw(program * {DRAWS_PER_PROGRAM} + n) for program in (1, 4) for n in range(5)]))
    """
    assert run(script, SPARSA_CACHE_DIR=tmp_path) == "10"


def test_a_stored_zero_stays_unless_the_condition_drops_it():
    Z = sa.from_coo([[0, 0, 1], [0, 2, 1]], [0.0, -1, 5], shape=(2, 3))
    assert Z.keep(True).nnz == 3 and Z.keep(Z != 0).values.tolist() == [-1, 5]
    assert Z.keep_top(1).values.tolist() == [0, 5]


def test_each_repeat_meets_a_condition_on_its_own_pattern():
    R = sa.from_coo([[0, 0, 0], [1, 1, 2]], [1.0, -3, 2], shape=(1, 3), duplicates="keep")
    assert R.keep(R > 0).values.tolist() == sa.jit(lambda R: R.keep(R > 0))(R).values.tolist() == [1, 2]
    assert R.keep_top(2).values.tolist() == [-2, 2]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_chain_of_selections_and_its_product_are_one_kernel(axis):
    def links(S):
        scores = S @ S * 0.5
        return scores.keep(~(S != 0) & (scores >= -0.1)).keep_top(2, axis)

    S, s = sparse(14, 14, format="csr")
    assert len(kernels(links, S)) == 1
    eligible = ((s != 0) @ (s != 0)) & (s == 0) & (s @ s * 0.5 >= -0.1)
    assert_matches(sa.jit(links)(S), s @ s * 0.5 * largest(s @ s, eligible, 2, axis))


def test_a_product_that_something_else_reads_is_computed_once():
    def both(A, B):
        return (product := A @ B).keep_top(2), product

    B = A.T.asformat("csr")
    assert sum("sum(" in line for line in kernels(both, A, B)) == 1
    assert_matches(sa.jit(both)(A, B)[1], a @ a.T)


def test_the_gradient_does_not_store_the_product_either():
    lines = kernels(sa.grad(lambda A, B: (A @ B).keep_top(2).sum()), A, A.T.asformat("csr"))
    assert sum("A[i,k] * B[k,j]" in line for line in lines) == 1 and "keep_top(sum(" in lines[0]


def test_conditions_that_hold_at_zero_stay_sparse_under_jit():
    H = sa.from_coo([[5, 5, 2**39], [1, 2**38, 7]], [1.0, -3, 2], shape=(2**40, 2**40), format="dcsr")
    assert sa.jit(lambda H: H.keep(H <= 1))(H).values.tolist() == [1, -3]
    assert sa.jit(lambda H: (H @ H.T).keep_top(1))(H).values.tolist() == [10, 4]
    frontier, visited = (sa.from_coo([ids], shape=(2**40,), format="csf") for ids in ([3, 9, 2**39], [9, 11]))
    assert sa.jit(lambda f, v: f.keep(~(v != 0)))(frontier, visited).coords.tolist() == [[3, 2**39]]


@pytest.mark.parametrize("k", [3, 100])
def test_long_rows_of_a_product_with_many_ties(k):
    matrix = scipy.sparse.csr_array(array(700, 30, density=0.3) != 0).astype(np.float32)
    product = (matrix @ matrix.T).toarray()
    result = sa.jit(lambda A: (A @ A.T).keep_top(k))(sa.asarray(matrix))
    assert np.array_equal(result.coords, np.nonzero(largest(product, product != 0, k, 1)))


def test_a_new_k_threshold_or_count_compiles_nothing():
    above = sa.jit(lambda A, least: A.keep(least < A).values)
    A.keep_top(2), above(A, 0.0)
    before = sa.stats()["compiles"]
    for k, least in (0, 9.0), (3, 0.5), (50, 0.1):
        assert_matches(A.keep_top(k), a * largest(a, a != 0, k, 1))
        assert_matches(above(A, least), a[(a > least) & (a != 0)])
    assert sa.stats()["compiles"] == before


def test_autograd_reaches_what_is_kept():
    torch = pytest.importorskip("torch")
    values = torch.tensor(A.values, requires_grad=True)
    A.with_values(values).keep_top(2).sum().backward()
    assert np.array_equal(values.grad, largest(a, a != 0, 2, 1)[a != 0])


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: A.keep(np.ones(5)), ValueError, "cannot be broadcast"),
        (lambda: A.keep(np.ones((2, 9, 12))), ValueError, "cannot be broadcast"),
        (lambda: sa.keep(1.0, True), ValueError, "at least one dimension"),
        (lambda: A.keep_top(-1), ValueError, "not negative"),
        (lambda: A.keep_top(1.5), TypeError, "integer"),
        (lambda: A.keep_top(1, 2), IndexError, "axis 2"),
        (lambda: A.astype(complex).keep_top(1), TypeError, "complex"),
        (lambda: sa.jit(lambda A: A.keep(A > 0)).explain(A, target="sm_90"), sa.ScheduleError, "no GPU schedule"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message) as raised:
        action()
    assert isinstance(raised.value, sa.SparsaError)


@pytest.mark.parametrize("flag", [False, True])
def test_a_sparse_condition_of_one_element_is_broadcast(flag):
    assert_matches(A.keep(sa.asarray([[flag]], "csr")), a * flag)
