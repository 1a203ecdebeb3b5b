"""Long sums are about as accurate as pairwise ones. Equal terms are the worst case: all roundings go one way."""

import numpy as np
import pytest
from processes import run

import sparsa as sa

N = 200_000
TERM = np.float32(0.1)
TENTHS, ONES, ZEROS = np.full(N, TERM), np.ones(N, np.float32), np.zeros(N, np.int32)
ROW = sa.from_csr([0, N], np.arange(N, dtype=np.int32), TENTHS, shape=(1, N))
COLUMN = sa.from_csr(np.arange(N + 1), ZEROS, TENTHS, shape=(N, 1))


def tall(width, value=TERM):
    return np.full((N, width), value, np.float32)


def assert_accurate(total, terms=N, rtol=2e-6):
    total = total.to_numpy() if isinstance(total, sa.Tensor) else total
    assert total.size
    np.testing.assert_allclose(np.asarray(total, np.complex128), terms * float(TERM), rtol=rtol)


SUMS = {
    "contiguous": lambda: sa.sum(TENTHS),
    "mean": lambda: sa.mean(TENTHS) * N,
    "complex": lambda: sa.sum(TENTHS.astype(np.complex64)),
    "view with short rows": lambda: sa.sum(tall(4)[:, :2]) / 2,
    "narrow columns": lambda: sa.sum(tall(3), axis=0),
    "wide columns": lambda: sa.sum(tall(20), axis=0),
    "dense product": lambda: sa.jit(lambda a, b: sa.relu(a.T @ b))(tall(4), tall(17, 1)),
    "running sum": lambda: sa.cumsum(TENTHS)[-1:],
    "sparse": lambda: ROW.sum(),
    "sparse row": lambda: ROW.sum(axis=1),
    "sparse column": lambda: COLUMN.sum(axis=0),
    "row of blocks": lambda: ROW.asformat("bsr(2,2)") @ ONES,
    "row of coo": lambda: ROW.asformat("coo") @ tall(16, 1),
    "transposed product": lambda: COLUMN.T @ tall(16, 1),
    "product on the left": lambda: np.ones((16, N), np.float32) @ COLUMN,
    "sparse product": lambda: ROW @ COLUMN.with_values(ONES),
    "merge": lambda: sa.compute("y[i] = A[i,j] * B[i,j]", A=ROW, B=sa.asarray(ONES[None], "csr")),
    "segments": lambda: sa.segment_sum(TENTHS, ZEROS, 1),
    "segments of heads": lambda: sa.segment_mean(tall(6).reshape(N, 2, 3), ZEROS, 1) * N,
    "bag": lambda: sa.embedding_bag(tall(16)[:1], ZEROS, np.array([0, N])),
    "lookup's gradient": lambda: sa.grad(lambda table, ids: sa.sum(table[ids] * TERM))(tall(8)[:1], ZEROS),
    "repeats": lambda: sa.from_coo([ZEROS, ZEROS], TENTHS, shape=(1, 1)),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_float32_sum_is_accurate(name):
    assert_accurate(SUMS[name]())


@pytest.mark.parametrize("width", [1, 11])
def test_the_gradient_of_a_popular_row_is_accurate(width):
    table = sa.Parameter(np.zeros((50, width), np.float32))
    sa.optim.SGD([table], lr=1).minimize(lambda table, ids: sa.sum(table[ids] * -TERM))(ZEROS)
    assert_accurate(np.asarray(table)[0])


@pytest.mark.parametrize("terms", [0, 1, 63, 64, 65, 128, 129, 257, 1000, 2049, 5000])
def test_every_term_counts_once_around_the_ends_of_blocks(terms):
    """Integers add exactly, so a term that was lost or taken twice shows."""
    x = (np.arange(2 * terms * 16) % 7).reshape(-1, 16).astype(np.float32)
    ids = np.arange(2 * terms, dtype=np.int32) % 2
    A = sa.from_coo([ids, np.arange(2 * terms)], np.ones(2 * terms, np.float32), shape=(3, 2 * terms))
    expected = np.stack([x[::2].sum(axis=0), x[1::2].sum(axis=0), np.zeros(16)])
    assert np.array_equal(sa.segment_sum(x, ids, 3), expected)
    assert np.array_equal(A @ x, expected)
    assert np.array_equal(A.sum(axis=1), [terms, terms, 0])
    assert np.array_equal(sa.sum(x, axis=0), x.sum(axis=0))


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3e38])
def test_infinities_and_nans_pass_through_a_long_sum(special):
    x = tall(16)[:5000]
    x[[70, 3000], 1] = special
    with np.errstate(over="ignore"):
        expected = x.sum(axis=0, dtype=np.float64).astype(np.float32)
    np.testing.assert_allclose(sa.sum(x, axis=0), expected, rtol=2e-6)
    np.testing.assert_allclose(sa.segment_sum(x, ZEROS[:5000], 1)[0], expected, rtol=2e-6)


def test_a_long_float64_sum_is_accurate():
    values = np.full(10 * N, 0.1)
    np.testing.assert_allclose([sa.sum(values), 10 * ROW.with_values(values[:N]).sum(axis=1)[0]], N, rtol=1e-13)


@pytest.mark.parametrize(
    "schedule",
    [
        sa.Schedule(),
        sa.Schedule().reorder("j", "k"),
        sa.Schedule().split("j", "panel", "term", 8).reorder("panel", "k", "term").parallel("k"),
        sa.Schedule().split("k", "tile", "lane", 2).reorder("tile", "j", "lane").unroll("j", 4).vectorize("lane"),
    ],
    ids=["plain", "rounds", "panels", "tiles"],
)
def test_a_users_schedule_is_accurate(schedule):
    assert_accurate(sa.compute("y[k] = X[j,k]", X=tall(5), schedule=schedule))


def test_drawn_programs_match_numpy_when_blocks_are_tiny(tmp_path):
    """So that small inputs flush. The cache does not know of the change, so it is private."""
    script = """
        from drawing_programs import run_draw
        from sparsa.compiler.schedule import summation

        summation.BLOCK = summation.DOUBLE_BLOCK = summation.ROUNDS = 2
        summation.LONGEST_SHORT_PRODUCT = 4
        print([run_draw(seed) for seed in range(1000, 1014)].count("scheduled"))
    """
    assert int(run(script, SPARSA_CACHE_DIR=tmp_path)) >= 5
