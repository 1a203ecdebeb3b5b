"""Many alike lookups and updates run as one loop, and producers write into a concatenation's slices."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsa as sa

ROWS = 7, 300, 3000, 12, 12, 41


def tables_of(rng, widths=(4,) * 6):
    return [rng.normal(size=shape) for shape in zip(ROWS, widths)]


def bags_in(rng, rows, bags=9):
    offsets = np.concatenate([[0], rng.integers(4, size=bags).cumsum()])
    return rng.integers(rows, size=offsets[-1]), offsets


def matrix_of(rows, ids, offsets):
    return sp.csr_array((np.ones(len(ids)), ids, offsets), (len(offsets) - 1, rows)).toarray()


def loops_in(explanation):
    return str(explanation).count("for each of")


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_pieces_that_are_given_computed_repeated_or_empty(axis):
    def join(xp, a, b, c):
        doubled = b * 2
        return xp.concatenate([a, doubled, c + 1, a, xp.exp(doubled), (a > 0), xp.cumsum(b, axis=1)], axis), doubled

    rng, jitted = np.random.default_rng(0), sa.jit(lambda *arrays: join(sa, *arrays))
    for lengths in (3, 17, 0), (1, 5, 2):
        arrays = [rng.normal(size=np.insert([5, 4], axis, n)) for n in lengths]
        for found, expected in zip(jitted(*arrays), join(np, *arrays)):
            np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_scatter_a_product_and_a_sum_of_rows_as_pieces():
    rng = np.random.default_rng(1)
    x, w, ids = rng.normal(size=(30, 30)), rng.normal(size=(30, 5)), rng.integers(30, size=30)
    A = sa.random(30, 30, 0.2, rng=0)

    def join(x, w, ids, A):
        pieces = [x @ w, A.T @ w, sa.segment_sum(w, ids, 30), A @ w, sa.sum(x[:, :, None] * w, axis=0)]
        return sa.concatenate(pieces, axis=1)

    summed, a = np.zeros((30, 5)), A.to_numpy()
    np.add.at(summed, ids, w)
    expected = np.hstack([x @ w, a.T @ w, summed, a @ w, (x[:, :, None] * w).sum(0)])
    np.testing.assert_allclose(sa.jit(join)(x, w, ids, A), expected, atol=1e-12)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_stack_of_many(axis):
    arrays = list(np.random.default_rng(2).normal(size=(6, 3, 5)))
    found = sa.jit(lambda arrays: sa.stack([-a for a in arrays], axis))(arrays)
    assert np.array_equal(found, -np.stack(arrays, axis))


def test_a_concatenation_under_transforms():
    rng = np.random.default_rng(3)
    x, weights = rng.normal(size=(2, 3, 2)), rng.normal(size=(3, 10))

    def powers(x, xp=sa):
        return xp.concatenate([x**n for n in range(1, 6)], axis=-1)

    slopes = np.concatenate([n * x[0] ** (n - 1) for n in range(1, 6)], axis=-1)
    gradient = sa.grad(lambda x: sa.sum(powers(x) * weights))(x[0])
    np.testing.assert_allclose(gradient, (slopes * weights).reshape(3, 5, 2).sum(1))
    np.testing.assert_allclose(sa.jvp(powers, (x[0],), (np.ones((3, 2)),))[1], slopes)
    np.testing.assert_allclose(sa.vmap(powers)(x), powers(x, np))
    last, stacked = sa.scan(lambda carry, x: (powers(x + carry[:, :2]), powers(x)), np.zeros((3, 10)), x)
    np.testing.assert_allclose(last, powers(x[1] + x[0], np))
    np.testing.assert_allclose(stacked, powers(x, np))


def test_producers_write_into_the_result():
    rng = np.random.default_rng(4)
    tables, ids = tables_of(rng), rng.integers(7, size=(6, 9, 3))
    look_up = sa.jit(lambda tables, ids: sa.concatenate([sa.embedding_bag(t, ids[n]) for n, t in enumerate(tables)], 1))
    np.testing.assert_allclose(look_up(tables, ids), np.hstack([t[own].sum(1) for t, own in zip(tables, ids)]))
    assert len(look_up.explain(tables, ids).kernels) == 1


def test_each_table_keeps_its_own_length_and_modulus():
    rng = np.random.default_rng(5)
    tables, ids = tables_of(rng), rng.integers(10_000, size=20)

    def look_up(tables, ids):
        return [t[ids % t.shape[0]] + t[ids % rows] + t[ids % tables[0].shape[0]] for t, rows in zip(tables, ROWS)]

    for found, expected in zip(sa.jit(look_up)(tables, ids), look_up(tables, ids)):
        np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("name", "options", "mode", "max_norm"),
    [("AdamW", {}, "mean", None), ("RowWiseAdagrad", {}, "sum", 0.5)],
)
def test_many_tables_get_the_dense_steps_numbers(name, options, mode, max_norm):
    """The oracle takes dense gradients that NumPy works out, one table at a time."""
    rng = np.random.default_rng(6)
    widths = 4, 4, 8, 4, 4, 4
    arrays, slopes = tables_of(rng, widths), rng.normal(size=(9, sum(widths)))
    tables, twins = ([sa.Parameter(array.copy()) for array in arrays] for _ in range(2))
    oracles = [getattr(sa.optim, name)([twin], lr=0.1, **options) for twin in twins]

    def loss(*arguments):
        *tables, batch = arguments
        bags = [sa.embedding_bag(table, *own, mode=mode) for table, own in zip(tables, batch)]
        return sa.sum(sa.concatenate(bags, axis=1) ** 2 * slopes)

    step = getattr(sa.optim, name)(tables, lr=0.1, **options).minimize(loss, max_norm=max_norm)
    for _ in range(4):
        batch = [bags_in(rng, rows) for rows in ROWS]
        matrices = [matrix_of(rows, *own) for rows, own in zip(ROWS, batch)]
        matrices = [m / np.maximum(m.sum(1, keepdims=True), 1) if mode == "mean" else m for m in matrices]
        pooled = np.hstack([m @ twin.to_numpy() for m, twin in zip(matrices, twins)])
        assert step(batch) == pytest.approx((pooled**2 * slopes).sum())
        gradients = [m.T @ part for m, part in zip(matrices, np.hsplit(2 * pooled * slopes, np.cumsum(widths)[:-1]))]
        scale = min(1, (max_norm or np.inf) / (np.sqrt(sum((g**2).sum() for g in gradients)) + 1e-6))
        for oracle, gradient in zip(oracles, gradients):
            oracle.step([gradient * scale])
    for table, twin in zip(tables, twins):
        np.testing.assert_allclose(table.to_numpy(), twin.to_numpy(), atol=1e-9)
    assert loops_in(step.explain(batch)) >= 4


def plain_step(count):
    tables = [sa.Parameter(np.ones((5 + number, 4))) for number in range(count)]

    def loss(*arguments):
        return sa.sum(sa.concatenate([*map(sa.embedding_bag, arguments[:-1], arguments[-1])], axis=1) ** 2)

    return tables, sa.optim.Adagrad(tables, lr=0.1).minimize(loss), [np.zeros((3, 2), int) for _ in tables]


def test_the_kernels_do_not_grow_with_the_tables():
    few, many = (step.explain(ids) for _, step, ids in map(plain_step, (5, 30)))
    assert few.loops.count("def ") == many.loops.count("def ") > 0


def test_a_bad_id_in_one_table_changes_none():
    tables, step, ids = plain_step(5)
    ids[3][2, 1] = 8
    with pytest.raises(sa.SparsaError, match=r"id 8 at position \(2, 1\) is out of range for a dimension of size 8"):
        step(ids)
    assert all((table.to_numpy() == 1).all() for table in tables)


def test_tables_side_by_side_still_get_sparse_gradients():
    tables, ids = [np.ones((50, 2)) * n for n in range(5)], np.array([3, 3, 9])
    gradients = sa.grad(lambda tables: sa.sum(sa.concatenate(tables, axis=1)[ids]), sparse=True)(tables)
    assert all(g.nnz == 4 and np.array_equal(g.to_numpy()[[3, 9]], [[2, 2], [1, 1]]) for g in gradients)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_many_tables_keep_their_bits_from_run_to_run(is_sparse):
    """With a sparse batch for each table, or with plain ids; the oracle is NumPy's step of gradient descent."""
    rng = np.random.default_rng(7)
    arrays, ids = tables_of(rng), [rng.integers(rows, size=(50, 4)) for rows in ROWS]
    matrices = [matrix_of(rows, own.ravel(), np.arange(51) * 4) for rows, own in zip(ROWS, ids)]
    batch = [sa.asarray(matrix, "csr") for matrix in matrices] if is_sparse else ids

    def loss(*arguments):
        bags = (x @ t if is_sparse else sa.sum(t[x], axis=1) for t, x in zip(arguments, arguments[-1]))
        return sa.sum(sa.stack(list(bags), axis=1) ** 2)

    runs = [[sa.Parameter(array.copy()) for array in arrays] for _ in range(2)]
    for tables in runs:
        sa.optim.SGD(tables, lr=0.1).minimize(loss)(batch)
    for first, second, array, m in zip(*runs, arrays, matrices):
        assert np.array_equal(first.to_numpy(), second.to_numpy())
        np.testing.assert_allclose(first.to_numpy(), array - 0.2 * m.T @ m @ array, atol=1e-12)


def test_of_several_bad_tables_the_first_is_named():
    """The first table's bad id comes last, so that other threads find theirs sooner."""
    tables, ids = [np.ones((5 + n, 1)) for n in range(8)], np.zeros((8, 400_000), np.int32)
    look_up = sa.jit(lambda tables, ids: [table[own] for table, own in zip(tables, ids)])
    ids[0, -1], ids[1:, 0] = 77, 99
    assert loops_in(look_up.explain(tables, list(ids)))
    for _ in range(20):
        with pytest.raises(IndexError, match="id 77 at position 399999 is out of range for a dimension of size 5"):
            look_up(tables, list(ids))
