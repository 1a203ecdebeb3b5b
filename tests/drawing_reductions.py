"""Draws reductions, segment reductions and semiring products, and compares them with NumPy and finite differences.

`drawing_reductions.py FIRST_SEED COUNT` runs more draws. Neighbouring seeds share a program and differ in their data.
"""

import collections
import functools
import sys
import warnings

import drawing_formats
import numpy as np
import scipy.special
from drawing_formats import NAMES

import sparsa as sa
from sparsa.compiler.formats.format import as_format, is_dense

DRAWS_PER_PROGRAM = 20
DTYPES = ["f8"] * 5 + ["f4", "f4", "i4", "i8", "u2", "?"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw_format(rng, ndim):
    if rng.random() < 0.25:
        return drawing_formats.draw_format(rng, ndim)
    return pick(rng, [None, None, *NAMES[None], *(["csr"] * 4 + NAMES[2] if ndim == 2 else ["csf"])])


def draw_values(rng, shape, dtype, is_smooth):
    """Unless they are smooth, they have ties and zeros, and at times are not finite."""
    values = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape) if is_smooth else rng.integers(-2, 3, shape)
    values = np.asarray(abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)
    values += 1j * rng.integers(-1, 2, shape) if values.dtype.kind == "c" else False
    if not is_smooth and values.dtype.kind == "f" and rng.random() < 0.3:
        values = np.where(rng.random(shape) < 0.15, rng.choice([np.nan, np.inf, -np.inf], shape), values).astype(dtype)
    return values


def draw_operand(rng, shape, format, dtype, is_smooth):
    """The operand, its values as an array, and where it has entries."""
    if format is None or is_dense(as_format(format, len(shape))):
        values = draw_values(rng, shape, dtype, is_smooth)
        return values if format is None else sa.asarray(values, format), values, np.ones(shape, bool)
    tensor = sa.asarray(rng.random(shape) < pick(rng, [0.1, 0.4, 0.8, 0.95]), format)
    tensor = tensor.with_values(draw_values(rng, tensor.values.shape, dtype, is_smooth))
    return tensor, tensor.to_numpy(), entries_of(tensor)


def entries_of(tensor):
    present = np.zeros(tensor.shape, bool)
    present[tuple(tensor.coords)] = True
    return present


def dense(x):
    return x.to_numpy() if isinstance(x, sa.Tensor) else np.asarray(x)


def assert_equal(result, expected):
    result = dense(result)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (result, expected)
    tolerance = {4: 1e-4}.get(result.dtype.itemsize, 1e-9) * (result.dtype.kind in "fc")
    assert np.allclose(result, expected, tolerance, tolerance, equal_nan=True), (result, expected)


def assert_gradients(rng, gradient, oracle, operands):
    """Along a drawn direction for each operand, within its entries. The oracle gives zero where it is not finite."""
    tensors, arrays, present = zip(*operands)
    weights = rng.normal(size=oracle(*arrays).shape)
    for number, found in enumerate(gradient(tensors, weights)):
        step = 1e-7 * rng.normal(size=arrays[number].shape) * present[number]
        ahead, behind = (oracle(*arrays[:number], arrays[number] + s, *arrays[number + 1 :]) for s in (step, -step))
        expected = np.sum(np.where(np.isfinite(ahead), ahead - behind, 0) * weights) / 2e-7
        size = 1 + np.sum(np.where(np.isfinite(ahead), abs(ahead), 0))
        assert np.isclose(np.sum(dense(found) * step) / 1e-7, expected, 1e-4, 1e-6 * size), (number, found, expected)
        assert not dense(found)[~present[number]].any()


def gradient_of(function):
    def loss(operands, weights, *others):
        result = function(*operands, *others)
        return sa.sum(sa.where(sa.isinf(result), 0, result) * weights)

    return sa.jit(sa.grad(loss))


SUMS = {"plus": np.add, "times": np.multiply, "min": np.minimum, "max": np.maximum, "or": np.logical_or}
SUMS |= {"and": np.logical_and, "xor": np.logical_xor}
PRODUCTS = SUMS | {"first": lambda a, b: a + np.zeros_like(b), "second": lambda a, b: b + np.zeros_like(a)}
SEMIRINGS = ["min_plus", "max_plus", "max_times", "or_and"] * 3
SEMIRINGS += [
    "min_max",
    "max_min",
    "min_first",
    "max_second",
    "plus_min",
    "plus_plus",
    "times_plus",
    "xor_and",
    "and_or",
]
SPECS = ["ij,jk->ik"] * 5 + ["ij,j->i", "ij,j->i", "i,ij->j", "i,ij->j", "ij,kj->ik", "ji,jk->ki", "i,i->", "ij,ij->ij"]
SPECS += ["ij,j->ij", "i,j->ij", "bij,bjk->bik", "ij,ik,kj->ij", "ij,jk,k->i", "ijk,k->ij", "ij->j", "ij,ij->"]


def identity_of(name, dtype):
    if name in ("min", "max"):
        limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return dtype.type(limits[name == "min"])
    return dtype.type(SUMS[name].identity)


def semiring_program(rng):
    name, spec, dtype = pick(rng, SEMIRINGS), pick(rng, SPECS), pick(rng, DTYPES)
    (add, multiply), (inputs, output) = name.split("_"), spec.split("->")
    dtype, terms = "i4" if dtype == "?" and add not in ("or", "and", "xor") else dtype, inputs.split(",")
    formats = [draw_format(rng, len(term)) for term in terms]
    labels = output + "".join(sorted(set(inputs) - set(output + ",")))
    format = pick(rng, [None] * 4 + ["dense", "csf"] + ["row_sparse"] * (labels != output)) if output else None
    summed, widths = tuple(range(len(output), len(labels))), {"k": pick(rng, [2, 3, 8, 19]), "b": 2}

    left, *factors = (f"{x}[{','.join(term)}]" for x, term in zip("YABC", [output, *terms]))
    text = f"{left} = " + (f"sum({', '.join(labels[len(output) :])}, %s)" if summed else "%s") % " * ".join(factors)
    is_written = rng.random() < 0.25

    def function(*operands):
        if is_written:
            return sa.compute(text, format=format, semiring=name, **dict(zip("ABC", operands)))
        if spec in ("ij,jk->ik", "ij,j->i", "i,ij->j") and format is None:
            return sa.matmul(*operands, semiring=name)
        return sa.einsum(spec, *operands, format=format, semiring=name)

    def spread(arrays):
        shapes = [[x.shape[t.index(c)] if c in t else 1 for c in labels] for t, x in zip(terms, arrays)]
        ordered = [x.transpose([t.index(c) for c in labels if c in t]) for t, x in zip(terms, arrays)]
        return np.broadcast_arrays(*(x.reshape(shape) for x, shape in zip(ordered, shapes)))

    gradient, has_gradient = gradient_of(function), dtype == "f8" and add not in ("or", "and", "xor")

    def check(rng):
        sizes, is_smooth = (
            {"i": rng.integers(2, 24), "j": rng.integers(2, 24), **widths},
            has_gradient and rng.random() < 0.5,
        )
        operands = [draw_operand(rng, [sizes[c] for c in t], f, dtype, is_smooth) for t, f in zip(terms, formats)]
        tensors, arrays, present = zip(*operands)
        has_term = functools.reduce(np.logical_and, spread(present))
        result = function(*tensors)
        is_stored = entries_of(result) if isinstance(result, sa.Tensor) else True
        assert np.all(is_stored | ~has_term.any(summed))
        if formats[:2] == ["csr", "csr"] and len(terms) == 2 and len(output) == 2 and format is None:
            assert np.array_equal(is_stored, has_term.any(summed))

        def oracle(*arrays):
            product = {"first": lambda a, b: a, "second": lambda a, b: b}.get(multiply) or SUMS[multiply]
            each = functools.reduce(product, spread(arrays))
            each = each.astype(bool) if add in ("or", "and", "xor") else each
            nothing = identity_of(add, each.dtype)
            total = SUMS[add].reduce(np.where(has_term, each, nothing), summed, each.dtype, initial=nothing)
            return np.where(is_stored, total, each.dtype.type(0))

        if add != "times" or dtype != "f4":  # which overflows at a term that depends on the order
            assert_equal(result, oracle(*arrays))
        if is_smooth:
            assert_gradients(rng, gradient, oracle, operands)

    return f"{name} {spec} {dtype} {formats} {format} {is_written=}", check


TAKE_INITIAL = ["sum", "nansum", "prod", "max", "min", "nanmax", "nanmin"]
REDUCTIONS = [*TAKE_INITIAL, "argmax", "argmin", "any", "all", "count_nonzero", "mean", "var", "std", "logsumexp"]


def reduced(name, terms, positions, options, is_stored):
    """One group, by NumPy."""
    options = dict(options)
    initial = None if name in TAKE_INITIAL else options.pop("initial", None)
    function = getattr(np, name, None) or (lambda x: scipy.special.logsumexp(x if x.dtype.kind in "fc" else x * 1.0))
    if not len(terms) and (is_stored or initial is not None) and "initial" not in options:
        return np.array(initial or 0).astype(np.asarray(function(np.ones(3, terms.dtype), **options)).dtype)
    return positions[function(terms)] if name.startswith("arg") else function(terms, **options)


def draw_options(rng, name, may_take_initial=True):
    """A function that draws the keywords' values, which must not need another program."""
    has_initial, has_ddof = may_take_initial and rng.random() < 0.3, name in ("var", "std") and rng.random() < 0.5
    names = ["initial"] * has_initial + ["ddof"] * has_ddof
    return lambda rng: {name: int(rng.integers(name == "ddof", 2 + (name == "ddof"))) for name in names}


def axes_program(rng):
    name, ndim, dtype = pick(rng, REDUCTIONS), pick(rng, [1, 2, 2, 2, 3]), pick(rng, [*DTYPES, "c16"])
    format, keepdims, stored = draw_format(rng, ndim), rng.random() < 0.2, bool(rng.random() < 0.4)
    axes = tuple(sorted(rng.choice(ndim, pick(rng, [1, 1, 1, min(2, ndim), ndim]), replace=False).tolist()))
    options_of, is_jitted, least = draw_options(rng, name), rng.random() < 0.3, pick(rng, [2] * 9 + [0])

    is_written = rng.random() < 0.25 and not keepdims

    def function(x, options):
        if is_written:
            left, over = (",".join("ijk"[a] for a in range(ndim) if (a in axes) == side) for side in (False, True))
            keywords = "".join(f", {option}={option}" for option in options)
            text = f"y[{left}] = {name}({over}, x[{','.join('ijk'[:ndim])}], {stored=}{keywords})"
            return sa.compute(text, x=x, **options)
        return getattr(sa, name)(x, None if len(axes) == ndim else axes, keepdims, stored, **options)

    forward, gradient = sa.jit(function) if is_jitted else function, gradient_of(function)
    has_gradient = dtype == "f8" and name not in ("argmax", "argmin", "any", "all", "count_nonzero")

    def check(rng):
        shape = (rng.integers(least, 3 if not least else 20), *[3, 9][3 - ndim :])
        is_smooth, options = has_gradient and least and rng.random() < 0.5, options_of(rng)
        tensor, array, present = operand = draw_operand(rng, shape, format, dtype, is_smooth)
        kept = [axis for axis in range(ndim) if axis not in axes]
        if name.endswith(("max", "min")) and not (stored or options) and 0 in [shape[axis] for axis in axes]:
            return np.testing.assert_raises_regex(ValueError, "size zero", forward, tensor, options)

        def oracle(array):
            rows, counted = (x.transpose(*kept, *axes) for x in (array, present | (not stored)))
            result = np.zeros(
                rows.shape[: len(kept)], np.asarray(reduced(name, np.ones(3, dtype), np.arange(3), {}, stored)).dtype
            )
            for group in np.ndindex(result.shape):
                result[group] = reduced(
                    name, rows[group][counted[group]], np.flatnonzero(counted[group]), options, stored
                )
            return np.expand_dims(result, axes) if keepdims else result

        assert_equal(forward(tensor, options), oracle(array))
        if is_smooth and np.isfinite(oracle(array)).all():
            assert_gradients(rng, lambda x, weights: gradient(x, weights, options), oracle, [operand])
        return None

    return (
        f"{name} {dtype} {format} axes={axes} {keepdims=} {stored=} {is_jitted=} {is_written=} {options_of(rng)}",
        check,
    )


def segment_program(rng):
    name = pick(rng, ["min", "prod", "std", "softmax"] * 2 + ["max", "mean"])
    dtype, width = pick(rng, ["f8", "f8", "f4", "i8"]), pick(rng, [(), (), (3,), (20,), (2, 4)])
    options_of = draw_options(rng, name, name in TAKE_INITIAL)

    def function(data, ids, n, options):
        return getattr(sa, f"segment_{name}")(data, ids, n, **options)

    gradient = gradient_of(function)

    def check(rng):
        n, is_smooth, options = int(rng.integers(2, 12)), dtype == "f8" and rng.random() < 0.5, options_of(rng)
        ids = rng.integers(n, size=rng.integers(2, 40))
        operand = draw_operand(rng, (len(ids), *width), None, dtype, is_smooth)

        def oracle(data):
            if name == "softmax":
                return np.array(
                    [scipy.special.softmax(data[ids == s], 0)[np.sum(ids[:e] == s)] for e, s in enumerate(ids)]
                )
            groups = [data[ids == s].reshape(-1, data[0].size).T for s in range(n)]
            return np.reshape([[reduced(name, x, None, options, True) for x in group] for group in groups], (n, *width))

        assert_equal(function(operand[0], ids, n, options), oracle(operand[1]))
        if is_smooth and np.isfinite(oracle(operand[1])).all():
            assert_gradients(rng, lambda x, weights: gradient(x, weights, ids, n, options), oracle, [operand])

    return f"segment_{name} {dtype} {width} {options_of(rng)}", check


FAMILIES = [semiring_program, axes_program, axes_program, semiring_program, axes_program, segment_program]


@functools.lru_cache(maxsize=1)
def draw_program(number):
    family = FAMILIES[number % len(FAMILIES)]
    return family.__name__, *family(np.random.default_rng([number, 1]))


def run_draw(seed):
    family, description, check = draw_program(seed // DRAWS_PER_PROGRAM)
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            check(np.random.default_rng(seed))
    except Exception as error:
        error.add_note(f"seed {seed}: {description}")
        raise
    return family


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(dict(collections.Counter(map(run_draw, range(first, first + count)))))
