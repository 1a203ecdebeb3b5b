"""Block-sparse attention on the tensor cores, in the simulator and through `ptxas`."""

import ml_dtypes
import numpy as np
import pytest
from gpu_programs import attention
from mock_cuda import to_gpu, to_numpy

import sparsa as sa
from sparsa.compiler.graph.passes import specialization

torch = pytest.importorskip("torch")

ROWS, COLUMNS = np.indices((40, 40))
WINDOW = (COLUMNS <= ROWS) & (COLUMNS > ROWS - 12)  # its blocks have holes, and the last overhang the shape
BLOCKS = (ROWS // 16 == COLUMNS // 16) | (COLUMNS < 16)
Q, K, V, SEED = np.random.default_rng(0).standard_normal((4, 40, 16)) / 2


@pytest.fixture(autouse=True)
def known_widths(monkeypatch):
    monkeypatch.setattr(specialization, "_SEEN", {})


def in_blocks(mask, dtype):
    return sa.asarray(mask.astype(dtype), "csr").asformat("bsr(16,16)", fill=mask is BLOCKS)


def on_tensor_cores(loaded):
    return sum("mma.sync" in kernel for ptx in loaded for kernel in ptx.split(".entry"))


def with_gradients(A, Q, K, V, seed):
    result, pull_back = sa.vjp(lambda *given: attention(A, *given), Q, K, V)
    return result, *pull_back(seed)


def test_all_six_products_of_a_step_use_them_and_keep_single_precision(loaded):
    arguments = in_blocks(WINDOW, np.float32), *(own.astype(np.float32) for own in (Q, K, V, SEED))
    *given, seed = (torch.tensor(own.astype(float), requires_grad=True) for own in arguments[1:])
    expected = torch.nn.functional.scaled_dot_product_attention(*given, torch.tensor(WINDOW), scale=0.5)
    function = sa.jit(with_gradients)
    for result, own in zip(function(*map(to_gpu, arguments)), (expected, *torch.autograd.grad(expected, given, seed))):
        np.testing.assert_allclose(to_numpy(result).astype(float), own.detach(), atol=2e-6, rtol=0)
    assert on_tensor_cores(loaded) == 6


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_hole_contributes_nothing_against_an_infinity(any_gpu, dtype):
    values = V.astype(dtype)
    values[20, 3], values[5, 9] = np.inf, np.nan
    result = to_numpy(to_gpu(in_blocks(WINDOW, dtype)) @ to_gpu(values))
    np.testing.assert_allclose(result, np.where(WINDOW[..., None], values.astype(float), 0).sum(1), atol=1e-2)


def test_each_head_has_its_own_tiles(loaded):
    def heads(A, Q, K, V):
        return sa.einsum("ijh,hjd->hid", sa.softmax(sa.einsum("ij,hid,hjd->ijh", A, Q, K), axis=1), V)

    given = [np.stack([own, own[::-1]]).astype(ml_dtypes.bfloat16) for own in (Q, K, V)]
    result = sa.jit(heads)(*map(to_gpu, (in_blocks(BLOCKS, "float32").pattern, *given)))
    tensors = (torch.tensor(own.astype(float)) for own in given)
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, torch.tensor(BLOCKS), scale=1)
    np.testing.assert_allclose(to_numpy(result).astype(float), expected, atol=3e-2)
    assert on_tensor_cores(loaded) == 2
