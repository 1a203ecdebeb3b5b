"""Draws the products, lookups, integer products and training steps that users run, at awkward sizes.

Each function takes a seed and checks its results against NumPy. They all take the compiler's own schedules.
"""

import numpy as np
from drawing_programs import pick

import sparsa as sa
from sparsa.compiler.graph.passes import specialization

WIDTHS = [1, 2, 3, 4, 7, 8, 15, 16, 17, 32, 33, 48, 64, 65, 100, 128, 129, 300]
COUNTS = [1, 2, 3, 7, 16, 31, 64, 130, 257]


def _begin(seed):
    """A process gives only its first few widths kernels of their own, so most draws start afresh."""
    rng = np.random.default_rng(seed)
    if seed % 4:
        specialization._SEEN.clear()
    return rng


def _whole(rng, *shape, dtype="float32"):
    return rng.integers(-3, 4, shape).astype(dtype)


def _ids(rng, rows, *shape):
    """The first row and the last, which lie against the guards, are frequent."""
    ids = np.where(rng.random(shape) < 0.3, rng.choice([0, rows - 1], shape), rng.integers(rows, size=shape))
    return ids.astype(pick(rng, ["int32", "int64"]))


def _close(found, expected, tolerance=1e-4):
    found = found.to_numpy() if isinstance(found, sa.Tensor | sa.Parameter) else found
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max(initial=0)))


def _attend(A, Q, K):
    return sa.softmax(sa.einsum("ij,id,jd->ij", A, Q, K) * 0.01, axis=1) @ K


def products(seed):
    rng = _begin(seed)
    rows, columns, width, dtype = pick(rng, COUNTS), pick(rng, COUNTS), pick(rng, WIDTHS), pick(rng, "fffd")
    stored = rng.random((rows, columns)) < rng.random((rows, 1)) ** pick(rng, [1, 4])
    stored[0, 0], stored[-1, -1] = rng.random(2) < 0.7
    a, Q, K = (_whole(rng, *shape, dtype=dtype) for shape in (stored.shape, (rows, width), (columns, width)))
    a *= stored
    format = pick(rng, ["csr"] * 5 + ["csc", "coo", "ell", "(i, j) -> (i: dense, j: compressed(index=64))"])
    A = sa.from_coo(np.nonzero(stored), a[stored], shape=a.shape, format=format)
    match pick(rng, ["dense", "dense", "vector", "transposed", "sampled", "attention", "sparse", "weights", "layer"]):
        case "dense":
            _close(A @ K, a @ K)
        case "vector":
            _close(A @ K[:, 0].copy(), a @ K[:, 0])
            _close(A.T @ Q[:, 0].copy(), a.T @ Q[:, 0])
        case "transposed":
            _close(A.T @ Q, a.T @ Q)
            _close(K.T.copy() @ A.T, K.T @ a.T)
        case "sampled":
            _close(sa.einsum("ij,id,jd->ij", A, Q, K), a * (Q @ K.T))
        case "attention":
            weights = np.exp(0.01 * a.astype(float) * (Q @ K.T)) * stored
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
            _close(sa.jit(_attend)(A, Q, K), weights @ K)
            scores = weights * (K.sum(axis=1) - (weights @ K).sum(axis=1, keepdims=True))
            _close(sa.grad(lambda Q: sa.sum(_attend(A, Q, K)))(Q), (0.01 * a * scores) @ K, 1e-3)
        case "sparse":
            _close(A @ A.T + sa.eye(rows, dtype=dtype), a @ a.T + np.eye(rows))
        case "weights":
            _close(sa.matmul(Q, K.T), Q @ K.T)
            _close(sa.matmul(Q, sa.constant(K.T.copy())), Q @ K.T)
        case "layer":
            _close(sa.nn.Linear(a, Q[:, 0].copy(), "relu")(K.T.copy()), np.maximum(K.T @ a.T + Q[:, 0], 0))


def lookups(seed):
    rng = _begin(seed)
    rows, bags, length, width = pick(rng, COUNTS), pick(rng, COUNTS), pick(rng, COUNTS[:6]), pick(rng, WIDTHS)
    table, ids = _whole(rng, rows, width, dtype=pick(rng, "fffde")), _ids(rng, rows, bags, length)
    mode, wide = pick(rng, ["sum", "sum", "mean", "max"]), table.astype(float)
    fold, flat = getattr(np, mode), ids.ravel()
    match pick(rng, ["take", "columns", "bags", "padded", "offsets", "segments", "gradient"]):
        case "take":
            _close(sa.take(table, ids), table[ids])
        case "columns":
            _close(sa.take(table.T.copy(), ids, axis=1), table.T[:, ids])
        case "bags":
            weights = _whole(rng, *ids.shape, dtype=table.dtype)
            found = sa.embedding_bag(table, ids, mode=mode, weights=weights)
            _close(found, fold(wide[ids] * weights[..., None], axis=1), 2e-3)
        case "padded":
            ids[rng.random(ids.shape) < 0.4] = -1
            expected = (wide[ids] * (ids >= 0)[..., None]).sum(axis=1)
            _close(sa.embedding_bag(table, ids, padding_id=-1), expected, 2e-3)
            _close(sa.from_padded(ids, shape=(bags, rows)) @ table, expected, 2e-3)
        case "offsets":
            offsets = np.sort([0, *rng.integers(flat.size + 1, size=bags - 1), flat.size])
            expected = [fold(bag, 0) if len(bag) else np.zeros(width) for bag in np.split(wide[flat], offsets[1:-1])]
            _close(sa.embedding_bag(table, flat, offsets, mode=mode), expected, 2e-3)
        case "segments":
            owners = _ids(rng, bags, rows)
            expected = [fold(wide[owners == n], 0) if n in owners else np.zeros(width) for n in range(bags)]
            _close(getattr(sa, f"segment_{mode}")(table, owners, bags), expected, 2e-3)
        case "gradient":
            found = sa.grad(lambda table: sa.sum(table[ids] ** 2), sparse=rng.random() < 0.6)(table.astype("f"))
            _close(found, 2 * wide * np.bincount(flat, minlength=rows)[:, None])


def integers(seed):
    rng = _begin(seed)
    rows, depth, outputs = pick(rng, COUNTS[:7]), pick(rng, WIDTHS), pick(rng, WIDTHS)
    a = rng.integers(256, size=(rows, depth)).astype(pick(rng, ["uint8", "uint8", "int8"]))
    w = rng.integers(-128, 128, (outputs, depth)).astype(np.int8)
    expected = a.astype(np.int64) @ w.T.astype(np.int64)
    if (format := pick(rng, ["dense", "nc16n4c", "nc16n2c", "bsr(1,4)", "bsr(16,4)", "csr", "layer"])) == "layer":
        weight = w.astype("f") * (rng.random(w.shape) < pick(rng, [0.1, 1]))
        found, bound = sa.nn.Linear(weight, quantize="int8")(a.astype("f")), abs(a.astype(float)) @ abs(weight.T)
        assert (abs(found - a @ weight.T) <= 0.02 * bound + 400).all()
    else:
        W = sa.asarray(w, format)
        _close(sa.einsum("mc,nc->mn", a, sa.constant(W) if rng.random() < 0.6 else W), expected, 0)


OPTIMIZERS = [
    lambda params: sa.optim.SGD(params, 0.01),
    lambda params: sa.optim.SGD(params, 0.01, momentum=0.9, weight_decay=0.1),
    lambda params: sa.optim.Adagrad(params, 0.1, eps=0.1),
    lambda params: sa.optim.RowWiseAdagrad(params, 0.1, eps=0.1),
    lambda params: sa.optim.AdamW(params, 0.1, eps=0.1),
    lambda params: sa.optim.FTRL(params, l1=0.01),
]


def training(seed):
    """Steps on a batch's rows, against steps of the same rule on NumPy's dense gradient."""
    rng = _begin(seed)
    rows, shape = pick(rng, [*COUNTS, 5000]), pick(rng, [(), (), *((width,) for width in WIDTHS[:14])])
    start, make = _whole(rng, rows, *shape, dtype=pick(rng, "fffd")) / 4, pick(rng, OPTIMIZERS)
    table, twin = sa.Parameter(start.copy()), sa.Parameter(start.copy())
    optimizer, reference, form = make([table]), make([twin]), pick(rng, ["ids", "csr", "ell", "step"])

    def loss(table, batch):
        return sa.sum(sa.tanh(sa.sum(table[batch], axis=1) if form in ("ids", "step") else batch @ table))

    step, gradient = optimizer.minimize(loss), sa.jit(sa.grad(loss, sparse=True))
    for _ in range(4):
        ids = _ids(rng, rows, pick(rng, COUNTS), pick(rng, COUNTS[:5]))
        if form == "step":
            optimizer.step([gradient(table, ids)])
        else:
            step(ids if form == "ids" else sa.from_padded(ids, shape=(len(ids), rows)).asformat(form))
        dense = np.zeros_like(start)
        np.add.at(dense, ids, (1 - np.tanh(twin.to_numpy()[ids].sum(axis=1)) ** 2)[:, None])
        reference.step([dense])
    _close(table, twin.to_numpy(), 5e-3)
    optimizer.flush()
    _close(table, twin.to_numpy(), 5e-3)
