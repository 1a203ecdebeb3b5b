import threading

import numpy as np
import pytest
import scipy.sparse as sp
from optim.references import reference, row_sparse
from systems import overcommits

import sparsa as sa

ROWS, WIDTH, BATCH = 40, 3, 6


def matrix(rng):
    return sp.random_array((BATCH, ROWS), density=0.08, rng=rng, format="csr")


def ids(rng, *shape, low=0):
    return rng.integers(low, ROWS, shape)


def machine(V, W, X):
    return sa.sum(sa.tanh(sa.sum((X @ V) ** 2 - (X * X) @ (V * V), axis=1) + X @ W[:, 0]))


def pairs(V, W, a, b):
    """Each table's gradient reads the other, and other rows of its own."""
    return sa.sum(sa.tanh(sa.sum(V[a] * V[b] * W[b], axis=-1)))


def product(V, W, X):
    return sa.sum(sa.tanh(X @ V) * (X @ W))


def bags(mode):
    def loss(V, W, ids, offsets):
        pooled = sa.embedding_bag(V, ids, offsets, mode=mode, padding_id=-1)
        return sa.sum(sa.tanh(pooled * sa.embedding_bag(W, ids, offsets, padding_id=-1, weights=ids * 0.1)))

    return loss


def normalised(V, W, X, ids):
    return sa.sum(sa.tanh((V / sa.norm(V, axis=1, keepdims=True))[ids])) + sa.sum(sa.tanh(X @ sa.sum(W * W, axis=1)))


def chained(V, W, ids):
    return sa.sum(sa.tanh(W[(sa.abs(V[ids, 0]) * 7).astype(np.int64) % ROWS] * V[ids]))


def flattened(V, W, ids):
    return sa.sum(sa.tanh(V[ids].reshape(BATCH, -1) @ sa.stop_gradient(W)[ids[0]].reshape(-1)) + W[ids[:, 0], 1])


MODELS = {
    "machine": (machine, lambda rng: [matrix(rng)]),
    "pairs": (pairs, lambda rng: [ids(rng, 2, 3, 2), ids(rng, 2, 3, 2)]),
    "padded": (product, lambda rng: [sa.from_padded(ids(rng, BATCH, 4, low=-9).clip(-1), shape=(BATCH, ROWS))]),
    "coo": (product, lambda rng: [sa.asarray(matrix(rng), "coo")]),
    "csc": (product, lambda rng: [sa.asarray(matrix(rng), "csc")]),
    "blocks": (product, lambda rng: [sa.asarray(matrix(rng), "bsr(2,2)")]),
    "mean bags": (bags("mean"), lambda rng: [ids(rng, 9, low=-9).clip(-1), np.array([0, 0, 4, 9])]),
    "max bags": (bags("max"), lambda rng: [ids(rng, 3, 4, low=-9).clip(-1), None]),
    "normalised": (normalised, lambda rng: [matrix(rng), ids(rng, 4)]),
    "chained": (chained, lambda rng: [ids(rng, 4)]),
    "flattened": (flattened, lambda rng: [ids(rng, BATCH, 2)]),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_fused_step_is_the_dense_step(model):
    (loss, draw), rng, options = MODELS[model], np.random.default_rng(0), {"momentum": 0.8, "weight_decay": 0.1}
    starts = [rng.normal(size=(ROWS, WIDTH)) for _ in range(2)]
    tables, dense = [sa.Parameter(start.copy()) for start in starts], reference("SGD", starts, **options)
    step, gradient = sa.optim.SGD(tables, 0.05, **options).minimize(loss), sa.jit(sa.grad(loss, (0, 1)))
    for _ in range(8):
        batch = draw(rng)
        step(*batch)
        dense.step(gradient(*dense.weights, *batch), 0.05)
    for table, expected in zip(tables, dense.weights):
        np.testing.assert_allclose(table.to_numpy(), expected, rtol=0, atol=1e-12)
    assert "every row" not in str(step.explain(*batch))
    if model in ("machine", "pairs", "blocks", "mean bags"):
        by_rows = sa.grad(loss, (0, 1), sparse=True)(*tables, *batch)
        for ours, expected in zip(by_rows, gradient(*dense.weights, *batch)):
            assert ours.format == sa.Format("row_sparse") and (np.diff(ours.coords[0, ::WIDTH]) > 0).all()
            np.testing.assert_allclose(ours.to_numpy(), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("rows", [50, 300_000, pytest.param(2**33, marks=overcommits)])
def test_large_batches_are_grouped_exactly(rows):
    rng, table = np.random.default_rng(0), sa.Parameter.zeros((rows, 1), "float64")
    pool = np.append(rng.integers(rows, size=4000), [0, rows - 1])
    picked, scales = pool[rng.zipf(1.1, 30_000) % len(pool)], rng.integers(1, 9, (30_000, 1)).astype(float)
    distinct, inverse = np.unique(picked, return_inverse=True)
    sums = np.bincount(inverse, scales[:, 0])

    def loss(table, ids, scales):
        return sa.sum(table[ids] * scales)

    gradient = sa.grad(loss, sparse=True)(table, picked, scales)
    assert np.array_equal(gradient.coords[0], distinct) and np.array_equal(gradient.values, sums)
    optimizer = sa.optim.Adagrad([table])
    step = optimizer.minimize(loss)
    step(picked, scales)
    step(picked[:0], scales[:0])
    assert np.array_equal(optimizer.get_state(table, distinct)["sum"][:, 0], sums**2)


def test_a_gradient_by_rows_can_be_differentiated_again():
    rng = np.random.default_rng(0)
    table, picked = rng.normal(size=(5, 2)), np.array([3, 1, 3])
    inner = sa.grad(lambda table: sa.sum(table[picked] ** 3), sparse=True)
    counts = np.bincount(picked, minlength=5)[:, None]
    np.testing.assert_allclose(sa.grad(lambda t: sa.sum(inner(t) ** 2))(table), 36 * counts**2 * table**3)


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_tables_and_dense_parameters_in_groups(max_norm):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    starts = [rng.normal(size=shape) for shape in ((ROWS, WIDTH), (2, WIDTH), (), (4,))]
    ours = [
        sa.Parameter(starts[0].copy()),
        sa.Parameter(starts[1].copy().T),
        *(sa.Parameter(s.copy()) for s in starts[2:]),
    ]
    theirs = [torch.tensor(start.T if n == 1 else start, requires_grad=True) for n, start in enumerate(starts)]

    def groups(parameters):
        return [{"params": parameters[:1], "lr": 0.1, "weight_decay": 0.3}, {"params": parameters[1:]}]

    def loss(table, dense, scale, unused, ids):
        hidden = (table[ids] * scale) @ dense
        return (hidden * hidden).sum() + (dense * dense).sum(), {"dense": dense, "again": dense}

    step = sa.optim.AdamW(groups(ours), 0.01).minimize(loss, has_aux=True, max_norm=max_norm)
    optimizer = torch.optim.AdamW(groups(theirs), 0.01)
    for _ in range(10):
        value, aux = step(picked := ids(rng, 5))
        optimizer.zero_grad()
        (expected := loss(*theirs, picked)[0]).backward()
        np.testing.assert_allclose([aux["dense"], aux["again"]], [theirs[1].detach()] * 2, atol=1e-10)
        torch.nn.utils.clip_grad_norm_(theirs, max_norm or np.inf)
        optimizer.step()
        assert value == pytest.approx(expected.item(), rel=1e-10)
    for parameter, tensor in zip(ours, theirs):
        np.testing.assert_allclose(parameter.to_numpy(), tensor.detach(), atol=1e-10, strict=True)


def test_a_table_that_is_also_read_whole_takes_a_dense_step():
    table = sa.Parameter(np.ones((3, 2)))
    sa.optim.SGD([table], 0.5).minimize(lambda W, ids: sa.sum(W[ids]) + sa.sum(W * W) / 2)(np.array([1]))
    assert table.to_numpy().tolist() == [[0.5, 0.5], [0, 0], [0.5, 0.5]]


@pytest.mark.parametrize("way", ["parameter", "array", "held", "held parameter", "values"])
def test_a_batch_in_a_parameters_memory_is_read_before_the_update(way):
    start, i, j = np.arange(8.0).reshape(4, 2), np.array([0, 1]), np.array([1, 0])
    table, expected = sa.Parameter(raw := start.copy()), start.copy()
    held = {"held": raw, "held parameter": sa.Parameter(raw)}.get(way)
    step = sa.optim.SGD([table], 0.5).minimize(lambda W, other: sa.sum(W[i] * (other if held is None else held)[j]))
    given = [start, table if way == "parameter" else raw]  # the first call's program must not serve the second
    if way == "values":
        step = sa.optim.SGD([table], 0.5).minimize(lambda W, X: sa.sum(X @ W))
        given = [sa.from_csr([0, 2], i, shape=(1, 4)).with_values(array.reshape(-1)[1:3]) for array in (start, raw)]
        given.append(given[0].with_values(raw[0]))
    for other in given:
        raw[:], expected[:] = start, start
        expected[i] -= 0.5 * (np.array(other.values)[:, None] if way == "values" else start[j])
        step(other)
        np.testing.assert_array_equal(raw, expected)


@pytest.mark.parametrize("count", [2, 17])
def test_gradients_in_the_parameters_memory_are_read_before_the_update(count):
    start = np.arange(3.0 * count).reshape(count, 3)
    raw = start.copy()
    optimizer = sa.optim.SGD([sa.Parameter(row) for row in raw], 1)
    for source in start, raw:
        raw[:] = start
        optimizer.step([*start[:-1], source[0]])
        np.testing.assert_array_equal(raw, start - [*start[:-1], start[0]])


def test_a_sparse_gradient_through_a_scan_is_refused_with_the_cause():
    def loss(table, ids):
        return sa.sum(sa.scan(lambda total, id: (total + table[id], None), np.zeros(2), ids)[0])

    with pytest.raises(TypeError, match=r"inside sa\.scan.*before the scan"):
        sa.grad(loss, sparse=True)(np.ones((3, 2)), np.array([1, 2]))


def test_a_bad_batch_changes_nothing():
    raws = [np.ones((4, 2)), np.ones((6, 2))]
    optimizer = sa.optim.SGD(tables := [sa.Parameter(raw) for raw in raws], 0.1, momentum=0.9, weight_decay=0.1)
    step = optimizer.minimize(lambda U, V, a, b: sa.sum(U[a]) + sa.sum(V[b]))
    step(np.array([0]), np.array([0]))

    def snapshot():
        states = [optimizer.get_state(table) for table in tables]
        return repr([raws, [table.to_numpy() for table in tables], states])

    before = snapshot()
    for bad in 6, -1:
        with pytest.raises(IndexError, match=f"id {bad} at position 1"):
            step(np.array([2]), np.array([1, bad]))
    with pytest.raises(ValueError, match="gradient 1 has shape"):
        optimizer.step([np.ones((4, 2)), np.ones((5, 2))])
    assert snapshot() == before


def test_new_batches_and_rates_compile_nothing():
    rng, layer = np.random.default_rng(0), sa.nn.SparseInputLinear(ROWS, 2)
    optimizer = sa.optim.AdamW(layer.parameters())
    step = optimizer.minimize(lambda weight, bias, X: sa.sum(layer(X) ** 2))
    step(matrix(rng))
    before = sa.stats()["compiles"]
    for rows in 1, 0, 300, ROWS, 2:
        optimizer.lr = rows / 1000
        step(sp.random_array((rows, ROWS), density=0.2, rng=rng, format="csr"))
    assert sa.stats()["compiles"] == before


def test_a_loss_is_traced_once():
    calls, table = [], sa.Parameter(np.ones((3, 2)))
    step = sa.optim.SGD([table], momentum=0.9).minimize(lambda W, ids: calls.append(ids) or sa.sum(W[ids]))
    for row in range(3):
        step(np.array([row]))
    assert len(calls) == 1


def test_threads_may_read_a_table_that_is_behind():
    table, picked = sa.Parameter(np.ones((20_000, 4))), np.arange(20_000)
    optimizer = sa.optim.SGD([table], 0.5, weight_decay=1)
    for _ in range(10):
        optimizer.step([sa.from_coo([[0], [0]], [0.0], shape=table.shape)])
        threads = [threading.Thread(target=sa.take, args=(table, picked)) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert (table.to_numpy() == 2.0**-10).all()


def test_clipping_and_accumulating_stay_sparse():
    first, second = np.arange(8.0).reshape(4, 2), -np.ones((4, 2))
    total = sa.optim.accumulate(None, [row_sparse(first, [1, 3]), None, np.ones(2)], 0.5)
    total = sa.optim.accumulate(total, [row_sparse(second, [0, 3]), None, np.ones(2)], 0.5)
    expected = np.array([[-0.5, -0.5], [1, 1.5], [0, 0], [2.5, 3]])
    norm = np.sqrt((expected**2).sum() + 2)
    assert sa.optim.global_norm(total) == pytest.approx(norm)
    for gradients, change in [
        (total, lambda x: x),
        (sa.optim.clip_by_norm(total, 100), lambda x: x),
        (sa.optim.clip_by_norm(total, 2), lambda x: x * 2 / (norm + 1e-6)),
        (sa.optim.clip_by_value(total, 0.75), lambda x: x.clip(-0.75, 0.75)),
    ]:
        assert (gradients[0].format, gradients[0].nnz, gradients[1]) == (sa.Format("row_sparse"), 6, None)
        np.testing.assert_allclose(gradients[0].to_numpy(), change(expected))
        np.testing.assert_allclose(gradients[2], change(np.ones(2)))


def test_clipping_sees_a_gradient_as_a_step_does():
    repeated = sa.from_coo([[0, 0], [1, 1]], [3.0, 4.0], shape=(2, 2), format="coo", duplicates="keep")
    assert sa.optim.global_norm([repeated]) == 7
    assert sa.optim.clip_by_value([repeated], 5)[0].to_numpy().tolist() == [[0, 5], [0, 0]]
    for gradient in np.array([3, 4]), np.float32([3e20, 4e20]), np.float16([3e4, 4e4]):
        (clipped,) = sa.optim.clip_by_norm([gradient], 1e-3)
        np.testing.assert_allclose(clipped, [6e-4, 8e-4], rtol=1e-3)
        assert clipped.dtype == (gradient.dtype if gradient.dtype.kind == "f" else float)


def test_a_total_does_not_share_a_gradients_memory():
    for start in None, [None]:
        total = sa.optim.accumulate(start, [gradient := np.ones(3)])
        gradient[:] = 5
        assert sa.optim.accumulate(total, [gradient])[0].tolist() == [6] * 3


def one():
    return sa.Parameter(np.ones((3, 2)))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: sa.optim.SGD([np.ones(2)]), TypeError, "wrap it"),
        (lambda: sa.optim.SGD(one()), TypeError, "must be a list"),
        (lambda: sa.optim.SGD([]), ValueError, "at least one"),
        (lambda: sa.optim.SGD([one()] * 2), ValueError, "given twice"),
        (lambda: sa.optim.SGD([sa.Parameter(raw := np.ones(4)), sa.Parameter(raw[1:])]), ValueError, "shares"),
        (lambda: sa.optim.SGD([sa.Parameter(np.frombuffer(bytes(8)))]), ValueError, "read-only"),
        (lambda: sa.optim.SGD([one()], lr=-1), ValueError, "lr must be at least 0"),
        (lambda: sa.optim.SGD([one()], nesterov=True), ValueError, "needs a momentum"),
        (lambda: sa.optim.SGD([{"params": [one()], "momentun": 1}]), ValueError, "no option 'momentun'"),
        (lambda: sa.optim.Adam([one()], betas=(0.9, 1)), ValueError, "betas"),
        (lambda: setattr(sa.optim.SGD([one()]), "lr", np.nan), ValueError, "finite"),
        (lambda: setattr(sa.optim.SGD([one()]), "lr", "fast"), TypeError, "must be a number"),
        (lambda: sa.optim.SGD([one()]).step([]), ValueError, "1 parameters, and 0 gradients"),
        (lambda: sa.optim.SGD([one()]).step(np.ones((3, 2))), TypeError, "list of gradients"),
        (lambda: sa.optim.SGD([one()]).step([np.ones((3, 2), complex)]), TypeError, "real numbers"),
        (lambda: sa.optim.SGD([one()]).minimize(lambda W: W)(), TypeError, "real scalar"),
        (lambda: sa.jit(sa.optim.SGD([one()]).step)([np.ones((3, 2))]), TypeError, "traced function"),
        (lambda: sa.optim.SGD([one()]).get_state(one()), ValueError, "not one of"),
        (lambda: sa.optim.clip_by_norm([], -1), ValueError, "not negative"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message) as caught:
        action()
    assert isinstance(caught.value, sa.SparsaError)
