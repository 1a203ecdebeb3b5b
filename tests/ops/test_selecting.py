"""Selecting and joining inside a program, in any format, with no call back into Python."""

import numpy as np
import pytest

import sparsa as sa

RNG = np.random.default_rng(0)
SELECTIONS = [
    ("coo", 2, lambda x, a, b, n: x[a[:, None], b[:n]]),
    ("csf", 3, lambda x, a, b, n: x[a.reshape(2, 3, 1), 4:0:-2, b.reshape(3, 2)]),
    ("(i, j) -> (i: dense, j: compressed(index=16))", 2, lambda x, a, b, n: x[a, b[:1]]),
    ("(i, j, k) -> (i: dense, j: dense, k: compressed)", 3, lambda x, a, b, n: x[:, a]),
    ("coo", 2, lambda x, i, j, n: x[i]),
    ("bsr(2,2)", 2, lambda x, i, j, n: x[1:n, i]),
    ("csr", 2, lambda x, i, j, n: x[i, j]),
    ("csc", 2, lambda x, i, j, n: x[n, j[0]]),
    ("dcsr", 2, lambda x, i, j, n: x[None, i.reshape(2, -1), ::-2]),
    ("csf", 1, lambda x, i, j, n: x[i]),
    ("csf", 3, lambda x, i, j, n: x[n, :, j]),
    ("row_sparse", 3, lambda x, i, j, n: x[:, i, j]),
    ("ell", 2, lambda x, i, j, n: x[i > 2]),
    ("dia", 2, lambda x, i, j, n: sa.concatenate([x, np.ones((1, 6)) * n, x])),
]


@pytest.mark.parametrize(("format", "rank", "select"), SELECTIONS)
def test_a_program_selects_natively(format, rank, select):
    compiled, gradient = sa.jit(select), sa.jit(sa.grad(lambda *given: sa.sum(select(*given) ** 2)))
    for density, n in (0.4, 4), (0, 3), (0.8, 2):
        dense = RNG.normal(size=(6,) * rank) * (RNG.random((6,) * rank) < density)
        key, x = (*RNG.integers(6, size=(2, 6)), n), sa.asarray(dense, "csf").asformat(format)
        assert np.array_equal(sa.asarray(compiled(x, *key)).to_numpy(), select(dense, *key))
        if format not in ("coo", "csr", "row_sparse"):
            continue
        turns = select(np.arange(-dense.size, 0).reshape(dense.shape), *key).reshape(-1)
        counts = np.bincount(turns[turns < 0].astype(int) + dense.size, minlength=dense.size).reshape(dense.shape)
        assert np.allclose(gradient(x, *key).to_numpy(), 2 * dense * counts)
    assert "run from Python" not in str(compiled.explain(x, *key))


def test_repeated_entries_stay_apart():
    x = sa.from_coo([[0, 0, 1], [2, 2, 0]], [1.0, 2, 3], shape=(2, 3), format="coo", duplicates="keep")
    result = sa.jit(lambda x, ids: x[ids])(x, np.array([1, 0, 0]))
    assert result.values.tolist() == [3, 1, 2, 1, 2] and result.coords.tolist() == [[0, 1, 1, 2, 2], [0, 2, 2, 2, 2]]


def test_a_batched_gradient_reads_only_the_entries_that_were_selected():
    x, weights = sa.random(5, 4, density=0.8, rng=0), RNG.normal(size=(40, 4))
    gradient = sa.grad(lambda x, w: sa.sum(x[::2][-1] * w))
    expected = np.zeros((40, 5, 4))
    expected[:, 4] = weights * (x.to_numpy()[4] != 0)
    assert np.allclose(sa.jit(sa.vmap(gradient, (None, 0)))(x, weights).to_numpy(), expected)


def test_an_axis_too_long_for_a_table():
    far, step = 2**40, 2**37
    x = sa.from_coo([[0, step, step, far - 1], [1, 0, 2, 2]], [1.0, 2, 3, 4], shape=(far, 3), format="coo")
    compiled = sa.jit(lambda x, ids, n: (x[ids], x[n::step], x[n]))
    arguments = x, np.array([far - 1, 5, step, far - 1]), step
    by_ids, sliced, row = (part.to_numpy().tolist() for part in compiled(*arguments))
    assert by_ids == [[0, 0, 4], [0, 0, 0], [2, 0, 3], [0, 0, 4]]
    assert sliced == [[2, 0, 3]] + [[0, 0, 0]] * 6 and row == [2, 0, 3]
    assert "run from Python" not in str(compiled.explain(*arguments))


@pytest.mark.parametrize(
    "select",
    [
        lambda x, i: x[None, ..., i, :],
        lambda x, i: x[1, 1],
        lambda x, i: ~x[i[0], 1],
        lambda x, i: x[[True, False, True]],
        lambda x, i: x[[]],
    ],
)
def test_unusual_keys_give_numpys_shape_and_dtype(select):
    dense, ids = np.array([[1, 0, 1], [1, 1, 0], [0, 0, 1]], bool), np.array([2, 0, 0])
    found, wanted = sa.asarray(sa.jit(select)(sa.asarray(dense, "coo"), ids)).to_numpy(), select(dense, ids)
    assert found.dtype == wanted.dtype and np.array_equal(found, wanted)
