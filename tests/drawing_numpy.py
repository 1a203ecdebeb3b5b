"""Draws a matrix, a format and a call in NumPy's or SciPy's spelling, and compares the result with theirs.

    python tests/drawing_numpy.py FIRST COUNT

The integers are arguments and the shapes few, so the draws share their programs.
"""

import sys

import numpy as np
import scipy.sparse

import sparsa as sa

FORMATS = "csr", "csc", "coo", "dcsr", "ell", "dia", "bsr(2,2)"
SHAPES = (3, 5), (5, 5), (6, 1)


def _module(a):
    return scipy.sparse if isinstance(a, np.ndarray) else sa


def _updated(a, x, k):
    y = x * 2
    y += a
    y *= a
    return np.subtract(y, a, out=y, where=x > k)


# Each takes the matrix, a dense one of its shape, and a small integer of either sign.
CALLS = {
    "diagonal": lambda a, x, k: a.diagonal(k),
    "trace": lambda a, x, k: np.trace(a, k),
    "kron": lambda a, x, k: np.kron(a, a.T),
    "kron with an array": lambda a, x, k: np.kron(x, a),
    "block_diag": lambda a, x, k: _module(a).block_diag([a, x, a.T]),
    "dot": lambda a, x, k: a.dot(np.stack([x.T, k * x.T])),
    "tensordot": lambda a, x, k: np.tensordot(a, a, (0, 0)),
    "in place": _updated,
    "ufuncs": lambda a, x, k: np.fmin(np.exp(a), np.multiply(x, np.sign(a))),
    "round": lambda a, x, k: np.round(a / 7, 1),
    "roll": lambda a, x, k: np.roll(a, k, 1),
    "join": lambda a, x, k: np.vstack([a, np.zeros_like(a), x]),
    "reshape": lambda a, x, k: np.reshape(a, a.shape[::-1], order="F"),
    "norm": lambda a, x, k: np.linalg.norm(a, 1, axis=1),
}
JITTED = {name: sa.jit(function) for name, function in CALLS.items()}


def check(seed):
    rng = np.random.default_rng(seed)
    name, format, shape = rng.choice(list(CALLS)), rng.choice(FORMATS), SHAPES[rng.integers(len(SHAPES))]
    a, x = rng.integers(-4, 5, shape) * (rng.random(shape) < rng.random()) * 1.0, rng.integers(-4, 5, shape) * 1.0
    k, run = int(rng.integers(-7, 8)), (JITTED if format in FORMATS[:3] and rng.random() < 0.5 else CALLS)[name]
    expected, found = CALLS[name](a, x, k), run(sa.asarray(a, str(format)), x, k)
    expected, found = (own.toarray() if hasattr(own, "toarray") else own for own in (expected, found))
    np.testing.assert_allclose(found, expected, 1e-12, strict=True, err_msg=f"seed {seed}: {name} of {format}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        check(seed)
    print(f"{count} draws agree")
