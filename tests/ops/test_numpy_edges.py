"""Where a composed NumPy function could part from NumPy's own: views, integers, repeats and NaN."""

import itertools

import numpy as np

import sparsa as sa


def test_take_gives_a_copy():
    def doubled(m):
        row = np.take(m, 1, 0)
        row *= 2
        return row

    assert sa.jit(doubled)(m := np.ones((2, 2))).tolist() == [2, 2] and (m == 1).all()


def test_logaddexp_of_integers_does_not_wrap():
    x, y = np.array([1, 100], np.uint8), np.array([100, 1], np.uint8)
    np.testing.assert_allclose(sa.jit(lambda x, y: np.logaddexp(x, y))(x, y), np.logaddexp(x, y), rtol=1e-3)


def test_a_norm_sums_repeats_first():
    repeats = sa.from_coo([[0, 0, 1], [0, 0, 1]], [3.0, -3, 1], shape=(2, 2), format="coo", duplicates="keep")
    assert np.linalg.norm(repeats, 1) == 1


def test_allclose_is_numpys():
    numbers = 0, 1e-9, 1, 1 + 1e-6, 1.1, np.inf, -np.inf, np.nan
    for x, y, equal_nan in itertools.product(numbers, numbers, (False, True)):
        a, b = np.array([[x, 0, 2.0]]), np.array([[y, 0, 2.0]])
        found = np.allclose(sa.asarray(a, "csr"), sa.asarray(b, "csr"), equal_nan=equal_nan)
        assert found is np.allclose(a, b, equal_nan=equal_nan), (x, y, equal_nan)
