"""The property test of tuning: whatever candidate is recorded for a program, its results stay NumPy's.

For a long run: python tests/drawing_candidates.py FIRST_SEED COUNT
"""

import sys
import traceback

import conftest  # noqa: F401
import numpy as np
from recording import plan_with

import sparsa as sa


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_pattern(rng, rows, columns):
    i, j = np.indices((rows, columns))
    blocks = (rng.random((rows // 4 + 1, columns // 4 + 1)) < 0.3)[i // 4, j // 4]
    lengths = rng.random((rows, 1)) ** 3
    kept = pick(rng, [blocks, abs(i - j) < 3, rng.random(i.shape) < lengths, rng.random(i.shape) < 0.4])
    return kept & (rng.random(i.shape) < 0.95)


def product(stored, a, x):
    """`a @ x`, where what is not stored meets no infinity."""
    terms = a[:, :, None] * x.reshape(len(x), -1)
    return np.where(stored[:, :, None], terms, 0).sum(axis=1).reshape(len(a), *x.shape[1:])


def softmax(stored, a):
    weights = np.where(stored, np.exp(a), 0)
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)


# Each is a function of a matrix and an array with a row for each of its columns, and the same in NumPy.
LINEAR = [
    (lambda A, x: A @ x, product),
    (lambda A, x: x.T @ A.T, lambda s, a, x: product(s, a, x).T),
    (lambda A, x: sa.relu(A @ x + 1), lambda s, a, x: np.maximum(product(s, a, x) + 1, 0)),
]
OTHERS = [
    (lambda A, x: A.T @ (A @ x), lambda s, a, x: product(s.T, a.T, product(s, a, x))),
    (lambda A, x: sa.relu(x.T @ A.T) @ A, lambda s, a, x: product(s.T, a.T, np.maximum(product(s, a, x), 0)).T),
    (lambda A, x: sa.softmax(A, axis=1) @ x, lambda s, a, x: product(s, softmax(s, a), x)),
    (lambda A, x: sa.on(A, sa.cos, A) @ x, lambda s, a, x: product(s, np.cos(a), x)),
    (lambda A, x: sa.max(A, axis=1, stored=True), lambda s, a, x: np.where(s.any(1), np.where(s, a, -9).max(1), 0)),
    (lambda A, x: sa.grad(lambda x: sa.sum((A @ x) ** 2))(x), lambda s, a, x: 2 * product(s.T, a.T, product(s, a, x))),
    (
        lambda A, x: sa.scan(lambda x, _: (A.T @ (A @ x) / 64, None), x, length=2)[0],
        lambda s, a, x: product(s.T, a.T, product(s, a, product(s.T, a.T, product(s, a, x)))) / 4096,
    ),
]


def run_draw(seed):
    rng = np.random.default_rng(seed)
    rows, columns = (pick(rng, [1, 5, 16, 37, 64, 150, 301]) for _ in range(2))
    width, dtype = pick(rng, [(), (), (1,), (3,), (16,), (40,), (70,)]), pick(rng, ["f4", "f4", "f8", "i1"])
    stored = np.ones((rows, columns), bool) if (is_dense := rng.random() < 0.25) else draw_pattern(rng, rows, columns)
    if dtype == "i1":
        a = (rng.integers(-128, 128, stored.shape) * stored).astype(np.int8)
        x = rng.integers(256, size=(columns, *width)).astype(pick(rng, [np.uint8, np.uint8, np.int8]))
    else:
        a, x = (
            (rng.integers(-3, 4, stored.shape) * stored).astype(dtype),
            rng.integers(-3, 4, (columns, *width)).astype(dtype),
        )
    function, oracle = pick(rng, LINEAR if dtype == "i1" or is_dense or rng.random() < 0.5 else OTHERS)
    format = "dense" if is_dense else pick(rng, ["csr", "csr", "csr", "csc", "coo", "dcsr"])
    A = a if is_dense else sa.from_coo(np.nonzero(stored), a[stored], shape=a.shape, format=format)
    A, x = sa.constant(A) if rng.random() < 0.6 else A, np.asfortranarray(x) if rng.random() < 0.4 else x
    jitted = sa.jit(function)
    with plan_with(jitted, (A, x), lambda candidates: pick(rng, candidates.listed())) as chosen:
        try:
            for has_infinity in [False] if dtype == "i1" or (function, oracle) in OTHERS else [False, True]:
                if has_infinity:
                    x[rng.integers(columns)] = np.inf
                with np.errstate(invalid="ignore"):
                    expected = oracle(stored, a.astype(float), x.astype(float))
                scale = abs(expected[np.isfinite(expected)]).max(initial=0)
                np.testing.assert_allclose(jitted(A, x), expected, rtol=0, atol=0 if dtype == "i1" else 1e-5 * scale)
        except Exception as error:
            error.add_note(f"seed {seed}: {A if not is_dense else a.shape!r} {x.dtype} {x.shape} {x.strides}\n{chosen}")
            raise
    return any(choice.layout for choice in chosen)


if __name__ == "__main__":
    failed = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        try:
            run_draw(seed)
        except Exception:
            failed += 1
            print(f"seed {seed}", traceback.format_exc(-3), flush=True)
    print(f"{failed} of {sys.argv[2]} failed")
    sys.exit(bool(failed))
