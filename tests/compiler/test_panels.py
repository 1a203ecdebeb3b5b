"""Products with a sparse matrix in panels, whose rows are summed in registers: floats, and bytes by gathered dots."""

import os

import numpy as np
import pytest
from processes import run

import sparsa as sa
from sparsa.backends.llvm.machine import host_target

PANELS = "(n, c) -> (n // 32: dense, c // 32: dense, n % 32: dense, c % 32: compressed(index=8))"
BATCHES = 0, 1, 2, 16, 17, 33, 64, 65, 150
ROWS = sa.Schedule().split("t", "tile", "lane", 16).reorder("tile", "n", "c", "lane")


def operands(batch, dtypes, inputs=75):
    """Rows of every length from none to all, of the values that would saturate."""
    rng = np.random.default_rng(batch)
    x, w = (
        rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 3], shape).astype(dtype)
        for dtype, shape in zip(dtypes, [(batch, inputs), (37, inputs)])
    )
    return x, w * (np.random.default_rng(0).random(w.shape) < np.linspace(0, 1, 37)[:, None])


def check_bytes(dtypes=(np.uint8, np.int8)):
    product = sa.jit(lambda x, w: x @ w.T + 1)
    for batch in BATCHES:
        x, w = operands(batch, dtypes)
        assert np.array_equal(product(x, sa.asarray(w, PANELS)), x.astype(int) @ w.T.astype(int) + 1)


@pytest.mark.parametrize("is_turned", [False, True])
def test_floats_take_their_epilogue_in_one_kernel(is_turned):
    product = sa.jit(lambda x, w: sa.relu(w @ x.T).T + 1 if is_turned else sa.relu(w @ x.T) + 1)
    for batch in BATCHES:
        x, w = (array.astype("f4") for array in operands(batch, (np.uint8, np.int8)))
        expected = np.maximum(w.astype(float) @ x.T, 0) + 1
        assert np.array_equal(product(x, sa.asarray(w, PANELS)), expected.T if is_turned else expected)
    assert len(product.explain(x, sa.asarray(w, PANELS)).kernels) == 1


@pytest.mark.parametrize("inputs", [0, 20, 75, 32 * 70])
def test_rows_are_delivered_from_the_last_panel_whatever_their_count(inputs):
    product = sa.jit(lambda x, w: sa.relu(w @ x) + 1)
    for batch in 1, 16, 48, 100, 128:
        x, w = (array.astype("f4") // 16 for array in operands(batch, (np.uint8, np.int8), inputs))
        assert np.array_equal(product(x.T.copy(), sa.asarray(w, PANELS)), np.maximum(w @ x.T, 0) + 1)


@pytest.mark.parametrize("panel", [128, 256])
def test_a_single_column_meets_infinities_only_at_entries(panel):
    x, w = (array.astype("f4") // 16 for array in operands(1, (np.uint8, np.int8), 300))
    x[0, 0], has_first = np.inf, w[:, 0] != 0
    expected = np.where(has_first, np.copysign(np.inf, w[:, 0]), w[:, 1:] @ x[0, 1:])
    format = PANELS.replace("c // 32", f"c // {panel}").replace("c % 32", f"c % {panel}")
    assert np.array_equal(sa.jit(lambda x, w: x @ w.T)(x, sa.asarray(w, format))[0], expected)


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(("dtype", "semiring"), [("f8", "min_plus"), ("c8", None), ("?", "or_and")])
def test_any_total_is_delivered_in_either_layout(dtype, semiring, is_turned):
    product = sa.jit(lambda x, w: sa.einsum("ct,nc->" + ("tn" if is_turned else "nt"), x, w, semiring=semiring))
    for batch in 1, 21, 64:
        x, w = (array.astype(dtype) for array in operands(batch, (np.uint8, np.int8)))
        expected = np.where(w[:, None] != 0, w[:, None] + x, np.inf).min(axis=2) if dtype == "f8" else w @ x.T
        assert np.array_equal(product(x.T.copy(), sa.asarray(w, PANELS)), expected.T if is_turned else expected)


def test_a_sum_over_very_many_panels_stays_accurate():
    x, w = np.full((3, 1 << 18), 0.1, np.float32), sa.asarray(np.ones((1, 1 << 18), np.float32), PANELS)
    np.testing.assert_allclose(sa.jit(lambda x, w: x @ w.T + 1)(x, w), 0.1 * 2**18 + 1, rtol=2e-6)


@pytest.mark.parametrize("dtypes", [(np.uint8, np.int8), (np.int8, np.uint8)])
def test_bytes_are_exact(dtypes):
    check_bytes(dtypes)


@pytest.mark.skipif("avx2" not in host_target().dot_features, reason="it runs code for AVX2")
def test_bytes_are_exact_without_vnni(tmp_path):
    script = f"""
        sys.path.append({os.path.dirname(__file__)!r})
        from sparsa.backends.cpu import backend
        from sparsa.backends.cpu.runtime import linker
        from sparsa.backends.llvm.machine import find_target
        import test_panels

        backend.host_target = linker.host_target = lambda: find_target("haswell")
        test_panels.check_bytes()
    """
    run(script, SPARSA_CACHE_DIR=tmp_path)


@pytest.mark.parametrize(("target", "instruction"), [("cascadelake", "vpdpbusd"), ("neoverse-v1", "usdot")])
def test_a_gathered_dot_is_one_instruction(target, instruction):
    x, w = operands(20, (np.uint8, np.int8))
    schedule = ROWS.cache("x", "tile").tensorize("c", "gathered_dot")
    arguments = {"x": x.T.copy(), "w": sa.asarray(w, "csr"), "schedule": schedule, "format": "dense"}
    assert instruction in sa.explain("Y[n,t] = w[n,c] * x[c,t]", target=target, **arguments).assembly
    assert np.array_equal(sa.compute("Y[n,t] = w[n,c] * x[c,t]", **arguments), w.astype(int) @ x.T.astype(int))


@pytest.mark.parametrize(
    ("schedule", "format", "dtype", "reason"),
    [
        (ROWS.tensorize("c", "gathered_dot"), "csr", np.uint8, "cache the other factor"),
        (ROWS.cache("x", "tile").tensorize("n", "gathered_dot"), "csr", np.uint8, "two innermost loops"),
        (ROWS.cache("x", "tile").tensorize("c", "gathered_dot"), "dense", np.uint8, "compressed level"),
        (ROWS.cache("x", "tile").tensorize("c", "gathered_dot"), "ell", np.uint8, "compressed level"),
        (ROWS.cache("x", "tile").tensorize("c", "gathered_dot"), "csr", np.int8, "of uint8 and int8"),
    ],
)
def test_a_nest_that_is_no_gathered_dot_is_refused(schedule, format, dtype, reason):
    x, w = operands(20, (dtype, np.int8))
    with pytest.raises(sa.ScheduleError, match=reason):
        sa.compute("Y[t,n] = x[t,c] * w[n,c]", x=x, w=sa.asarray(w, format), schedule=schedule, format="dense")


@pytest.mark.parametrize("width", [1, 20])
def test_a_known_width_may_be_less_than_a_tile(width):
    x, w = operands(width, (np.uint8, np.int8))
    product = sa.jit(lambda x, w: w @ x.reshape(75, width))
    assert np.array_equal(product(x.T.ravel(), sa.asarray(w, PANELS)), w.astype(int) @ x.T.astype(int))
