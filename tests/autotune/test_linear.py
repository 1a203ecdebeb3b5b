import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import sparsa as sa
from sparsa.backends.llvm.machine import host_target

RANDOM = np.random.default_rng(0)
BIAS = RANDOM.standard_normal(48, np.float32)


def weights(density):
    rng = np.random.default_rng(1)
    return rng.standard_normal((48, 70), np.float32) * (rng.random((48, 70)) < density)


def quantized_reference(x, w):
    """PyTorch's own rounding: symmetric for each output, and with a zero point for each row."""

    def rounded(values, scales, zeros, low, high):
        return torch.fake_quantize_per_channel_affine(values, scales, zeros.int(), 0, low, high).double()

    x, w = torch.from_numpy(x), torch.from_numpy(w)
    least, steps = x.amin(1).clamp(max=0), (x.amax(1).clamp(min=0) - x.amin(1).clamp(max=0)) / 255
    levels = rounded(w, (w.abs().amax(1) / 127).clamp(min=1e-30), torch.zeros(len(w)), -127, 127)
    return (rounded(x, steps, (-least / steps).round(), 0, 255) @ levels.T).numpy()


@pytest.mark.parametrize("density", [1.0, 0.05])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_any_batch_with_one_compilation(density, quantize):
    w = weights(density)
    layer = sa.nn.Linear(w, BIAS, "relu", quantize)
    for number, shape in enumerate([(19,), (), (2, 3, 5), (0,), (2,), (70,)]):
        x, before = RANDOM.standard_normal((*shape, 70), np.float32), sa.stats()["compiles"]
        rows, y = x.reshape(-1, 70), layer(x)
        exact = quantized_reference(rows, w) if quantize and rows.size else rows.astype(float) @ w.T
        assert y.shape == (*shape, 48) and y.dtype == np.float32
        # A value that lies half way between two levels may round either way.
        assert np.mean(abs(y.reshape(-1, 48) - np.maximum(exact + BIAS, 0)) > 1e-4) < 0.05 if rows.size else True
        assert not number or not rows.size or sa.stats()["compiles"] == before
    assert quantize or len(layer.explain(x).kernels) - len(layer.explain(x).conversions) <= 1


def test_it_runs_dense_when_that_is_faster_and_zeros_still_count_as_pruned():
    w, x = np.tile(weights(0.9), (8, 8)), np.ones((64, 560), np.float32)
    layer = sa.nn.Linear(scipy.sparse.csr_array(w))
    assert "stored(" not in str(layer.explain(x)) and "stored(" in str(sa.nn.Linear(w * (abs(w) > 2.3)).explain(x))
    x[5, 7] = np.inf
    assert np.array_equal(np.isfinite(layer(x)[5]), w[:, 7] == 0) and not np.isnan(layer(x)).any()


def test_a_row_does_not_depend_on_its_neighbours():
    layer = sa.nn.Linear([[1.0, 1.0]], quantize="int8")
    rows = np.array([[0.02, 0.06], [900, -900], [0, 0], [np.inf, 1], [np.nan, 1]], np.float32)
    together = layer(rows)[:, 0]
    assert layer(rows[0])[0] == together[0] == pytest.approx(0.08, abs=1e-3)
    assert together[2] == 0 and np.isnan(together[3:]).all()


def test_it_copies_pickles_tunes_and_runs_inside_jit():
    w, x = weights(0.2), RANDOM.standard_normal((3, 4, 70), np.float32)
    layer, expected = sa.nn.Linear(torch.from_numpy(w), activation=sa.tanh), np.tanh(x @ w.T)
    w[:] = 0
    assert len(sa.tasks(layer, x)) == 1
    sa.tune(layer, x, seconds=0)
    for result in (
        layer(x),
        pickle.loads(pickle.dumps(layer))(x),
        layer(torch.from_numpy(x)).numpy(),
        sa.jit(lambda x: layer(x))(x),
    ):
        np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: sa.nn.Linear(BIAS), ValueError, "out x in"),
        (lambda: sa.nn.Linear(weights(1), BIAS[1:]), ValueError, "48 outputs"),
        (lambda: sa.nn.Linear(weights(1), activation="swish"), ValueError, "silu"),
        (lambda: sa.nn.Linear(weights(1), quantize="int4"), ValueError, "int8"),
        (lambda: sa.nn.Linear(weights(1))(BIAS), ValueError, r"\(\.\.\., 70\), not \(48,\)"),
        (lambda: sa.nn.Linear([[1.0], [np.inf]], quantize="int8"), ValueError, "output 1 are not finite"),
        (lambda: sa.nn.Linear(np.ones((1, 70_000)), quantize="int8"), ValueError, "overflow"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_no_gradient_passes_through_rounding():
    layer, x = sa.nn.Linear([[1.0, 2.0]], quantize="int8"), np.ones((2, 2), np.float32)
    with pytest.raises(TypeError, match="quantized"):
        sa.grad(lambda x: sa.sum(layer(x)))(x)


def test_a_bias_is_never_narrowed():
    layer = sa.nn.Linear(np.ones((2, 2), np.float16), np.full(2, 1e5, np.float32))
    assert layer(np.zeros(2, np.float32)).tolist() == [1e5, 1e5]


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_well_pruned_layer_is_packed_once_for_every_batch(quantize):
    rng = np.random.default_rng(2)
    w = rng.standard_normal((200, 1100), np.float32) * (rng.random((200, 1100)) < 0.1)
    layer, x = sa.nn.Linear(w, quantize=quantize), rng.standard_normal((70, 1100), np.float32)
    plan, expected = str(layer.explain(x)), quantized_reference(x, w) if quantize else x.astype(float) @ w.T
    assert "convert" not in plan and ("gathered_dot" in plan) == bool(quantize and host_target().has_mixed_dots)
    assert np.linalg.norm(layer(x) - expected) < (1e-3 if quantize else 1e-6) * np.linalg.norm(expected)
    compiles = sa.stats()["compiles"]
    for batch in 1, 5, 32:
        np.testing.assert_allclose(layer(x[:batch]), layer(x)[:batch], atol=1e-4)
    assert sa.stats()["compiles"] == compiles
