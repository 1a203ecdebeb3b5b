"""Draws chains of `keep` and `keep_top` on sums and products, and sorts; compares with NumPy and finite differences.

Run it as a script for more draws: `python tests/drawing_selections.py FIRST_SEED COUNT`. Neighbouring seeds share a
program, and give it other shapes, patterns and values.
"""

import collections
import functools
import sys

import numpy as np
from drawing_formats import check_invariants, draw_format
from numpy.testing import assert_allclose, assert_array_equal

import sparsa as sa

DRAWS_PER_PROGRAM = 40
DTYPES = ["float64"] * 4 + ["float32", "float16", "int8", "int32", "int64", "uint16", "bool"]
PRODUCERS = {
    "A": lambda A, B, C: A,
    "A + A": lambda A, B, C: A + A,
    "A + B": lambda A, B, C: A + B,
    "A * B": lambda A, B, C: A * B,
    "A @ C": lambda A, B, C: A @ C,
    "(C.T @ A.T).T": lambda A, B, C: (C.T @ A.T).T if A.ndim < 3 else A @ C,
    "A @ C * B": lambda A, B, C: A @ C * B,
    "A @ C + B": lambda A, B, C: A @ C + B,
}
# `M` is sparse, and `row` and `column` are dense and broadcast.
CONDITIONS = {
    "x > t": lambda x, t, M, row, column: x > t,
    "x <= t": lambda x, t, M, row, column: x <= t,
    "x != 0": lambda x, t, M, row, column: x != 0,
    "M": lambda x, t, M, row, column: M,
    "~M": lambda x, t, M, row, column: ~M,
    "row": lambda x, t, M, row, column: row,
    "(x >= t) | column": lambda x, t, M, row, column: (x >= t) | column,
    "(x < t) & ~M": lambda x, t, M, row, column: (x < t) & ~M,
}


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def dense(x):
    return x.to_numpy() if isinstance(x, sa.Tensor) else np.asarray(x)


def stored(x):
    mask = np.full(x.shape, not isinstance(x, sa.Tensor))
    if isinstance(x, sa.Tensor):
        mask[tuple(x.coords)] = True
    return mask


def draw_shape(rng, ndim):
    """One dimension may be long enough to overflow a shortlist."""
    shape = rng.integers(2, 8, ndim)
    shape[rng.integers(ndim)] = pick(rng, [0, *rng.integers(2, 120, 12), *rng.integers(2, 12, 7)])
    return tuple(map(int, shape))


def draw_values(rng, shape, dtype, is_special):
    """Few distinct values, whose sums and products are exact."""
    values = rng.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, shape).astype(dtype)
    if is_special and values.dtype.kind in "fc":
        values = np.where(rng.random(shape) < 0.1, rng.choice([np.nan, np.inf, -np.inf, -0.0], shape), values)
    elif is_special and values.dtype.kind in "iu":
        limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        values = np.where(rng.random(shape) < 0.1, rng.choice(limits, shape), values)
    return values.astype(dtype)


def draw_tensor(rng, values, format):
    """Some stored entries are zero. With no format, it is an array."""
    if format is None:
        return values
    coords = np.nonzero(rng.random(values.shape) < pick(rng, [0.05, 0.3, 0.3, 0.7, 1]))
    return sa.from_coo(coords, values[coords], shape=values.shape).asformat(format)


def without_ties(rng, x):
    return x.with_values(rng.normal(size=x.nnz)) if isinstance(x, sa.Tensor) else rng.normal(size=x.shape)


def draw_storage(rng, ndim):
    return pick(rng, [None, *["csr" if ndim == 2 else "csf"] * 3, *(draw_format(rng, ndim) for _ in range(4))])


def descending_order(values, axis):
    """Stable, with NaN first."""
    return np.flip(values.shape[axis] - 1 - np.argsort(np.flip(values, axis), axis, kind="stable"), axis)


def largest(values, mask, k, axis):
    order, kept = descending_order(values, axis), np.zeros_like(mask)
    ranked = np.take_along_axis(mask, order, axis)
    np.put_along_axis(kept, order, ranked & (ranked.cumsum(axis) <= k), axis)
    return kept


def assert_gradient(rng, loss, x, gradient):
    """Against a central difference along a direction within the pattern of `x`."""
    step = 1e-8 * rng.normal(size=x.shape) * stored(x)
    assert_array_equal(stored(gradient), stored(x))
    change = (loss(dense(x) + step) - loss(dense(x) - step)) / 2
    assert_allclose((dense(gradient) * step).sum(), change, rtol=1e-3, atol=1e-11)


def keeping(rng):
    ndim, dtype, mode = pick(rng, [1, 2, 2, 2, 3]), pick(rng, DTYPES), pick(rng, ["eager", "jit", "jit", "grad"])
    source, dtype = pick(rng, [*PRODUCERS, "A", "A @ C", "A @ C"]), "float64" if mode == "grad" else dtype
    formats = [draw_storage(rng, rank) for rank in (ndim, ndim, 2, ndim)]
    steps = [
        pick(rng, CONDITIONS) if rng.random() < 0.55 else int(rng.integers(ndim)) for _ in range(rng.integers(1, 4))
    ]

    def program(A, B, C, k, *others):
        x = PRODUCERS[source](A, B, C)
        for step in steps:
            x = sa.keep(x, CONDITIONS[step](x, *others)) if step in CONDITIONS else sa.keep_top(x, k, step)
        return x

    jitted = sa.jit(program)
    gradients = sa.jit(sa.grad(lambda A, B, C, weights, *rest: sa.sum(program(A, B, C, *rest) * weights), (0, 1, 2)))

    def check(rng):
        shape = draw_shape(rng, ndim)
        inner = int(rng.integers(2, 9)) if "@" in source else shape[-1]
        shapes = (*shape[:-1], inner), shape, (inner, shape[-1])
        drawn = (draw_values(rng, own, dtype, source == "A") for own in shapes)
        operands = [draw_tensor(rng, *pair) for pair in zip(drawn, formats)]
        operands = [without_ties(rng, x) for x in operands] if mode == "grad" else operands
        k, M = pick(rng, [0, 1, 2, 3, 5, 16, 17, 40, 10**12]), draw_tensor(rng, rng.random(shape) < 0.7, formats[3])
        others = pick(rng, [-0.5, 0.5, 1]), M, rng.random(shape[-1]) < 0.6, rng.random((*shape[:-1], 1)) < 0.3
        whole = PRODUCERS[source](*operands)  # only its pattern and dtype are taken on trust

        def expected(*arrays):
            values, mask = PRODUCERS[source](*(a.astype(whole.dtype) for a in arrays)), stored(whole)
            for step in steps:
                if step in CONDITIONS:
                    mask = mask & CONDITIONS[step](values, others[0], *map(dense, others[1:]))
                else:
                    mask = largest(values, mask, k, step)
                values = np.where(mask, values, 0).astype(values.dtype)
            return values, mask

        arrays = [*map(dense, operands)]
        if mode != "grad":
            result, (values, mask) = (jitted if mode == "jit" else program)(*operands, k, *others), expected(*arrays)
            check_invariants(result)
            assert_array_equal(stored(result), mask)
            assert_array_equal(dense(result), values, strict=True)
            return
        weights = rng.normal(size=shape)
        for number, gradient in enumerate(gradients(*operands, weights, k, *others)):

            def loss(array, number=number):
                return (expected(*arrays[:number], array, *arrays[number + 1 :])[0] * weights).sum()

            assert_gradient(rng, loss, operands[number], gradient)

    return f"{mode} of {source}, then {steps}, in {dtype} and {formats}", check


def _top_k(x, k, axis):
    order = descending_order(x, axis).take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def ordering(rng):
    ndim, mode = pick(rng, [1, 2, 2, 3]), pick(rng, ["eager", "jit", "grad"])
    name = pick(rng, ["sort", "top_k"] if mode == "grad" else ["sort", "argsort", "top_k", "unique", "nonzero"])
    dtype = "float64" if mode == "grad" else pick(rng, [*DTYPES, "uint64", *["complex64"] * (name != "top_k")])
    format, axis, wanted = draw_storage(rng, ndim), int(rng.integers(-ndim, ndim)), rng.random(3) < [0.3, 0.3, 0.7]
    along = pick(rng, [axis, axis, None])
    ours, theirs = {
        "sort": (lambda x, k: sa.sort(x, along), lambda x, k: np.sort(x, along)),
        "argsort": (lambda x, k: sa.argsort(x, along), lambda x, k: np.argsort(x, along, kind="stable")),
        "top_k": (lambda x, k: sa.top_k(x, k, axis), lambda x, k: _top_k(x, k, axis)),
        "unique": (lambda x, k: sa.unique(x, *wanted), lambda x, k: np.unique(x, *wanted)),
        "nonzero": (lambda x, k: sa.nonzero(x), lambda x, k: np.nonzero(x)),
    }[name]

    def listed(results):
        return results if isinstance(results, tuple) else (results,)

    jitted, gradient = sa.jit(ours), sa.jit(sa.grad(lambda x, k, weights: sa.sum(listed(ours(x, k))[0] * weights)))

    def check(rng):
        shape = draw_shape(rng, ndim)
        x = draw_tensor(rng, draw_values(rng, shape, dtype, rng.random() < 0.5), format)
        x = without_ties(rng, x) if mode == "grad" else x
        k = int(rng.integers(min(2, shape[axis]), shape[axis] + 1))
        expected = listed(theirs(dense(x), k))
        if mode == "grad":
            weights = rng.normal(size=expected[0].shape)
            assert_gradient(rng, lambda a: (listed(theirs(a, k))[0] * weights).sum(), x, gradient(x, k, weights))
            return
        for result, array in zip(listed((jitted if mode == "jit" else ours)(x, k)), expected, strict=True):
            assert_array_equal(result, array, strict=True)

    return f"{mode} of {name} along {axis} or {along}, with {wanted}, in {dtype} and {format}", check


@functools.lru_cache(maxsize=1)
def draw_program(number):
    family = ordering if number % 3 == 2 else keeping
    return family.__name__, *family(np.random.default_rng([number, 1]))


def run_draw(seed):
    family, description, check = draw_program(seed // DRAWS_PER_PROGRAM)
    try:
        check(np.random.default_rng(seed))
    except Exception as error:
        error.add_note(f"seed {seed}: {description}")
        raise
    return family


if __name__ == "__main__":
    import conftest  # noqa: F401  (small inputs take the parallel paths)

    first, count = map(int, sys.argv[1:])
    print(dict(collections.Counter(map(run_draw, range(first, first + count)))))
