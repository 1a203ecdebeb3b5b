"""Changes in place on a GPU: their order against other streams, and operands that share memory."""

import sys

import numpy as np
import pytest
from gpu_programs import sample_matrix
from mock_cuda import to_gpu, to_numpy

import sparsa as sa

A = sample_matrix()
X = np.random.default_rng(0).standard_normal((A.shape[1], 8)).astype(np.float32)


@pytest.fixture
def cupy(mock):
    return sys.modules["cupy"]


def test_a_change_waits_for_a_reader_on_another_stream(mock, cupy):
    moved, cupy.stream = A.to("cuda"), 77
    product, mock.waits = moved @ cupy.asarray(X), 0
    moved *= 2
    mock.drain(0)
    assert not mock.waits
    np.testing.assert_allclose(product.get(), A.to_numpy() @ X, atol=1e-5)
    np.testing.assert_allclose(to_numpy(moved), 2 * A.to_numpy())


def test_a_tensor_shows_the_steps_that_its_parameter_took_on_another_stream(mock, cupy):
    table, cupy.stream = sa.Parameter(shared := to_gpu(X)), 77
    step = sa.optim.SGD([table], lr=1.0).minimize(lambda table, ids: sa.sum(table[ids]))
    step(cupy.asarray(np.array([2])))
    np.testing.assert_allclose(to_numpy(shared), X - (np.arange(len(X)) == 2)[:, None], atol=1e-6)


def test_a_dense_tensor_takes_in_a_result_of_another_library(mock, cupy):
    moved = to_gpu(X)
    moved += cupy.asarray(X)
    np.testing.assert_allclose(to_numpy(moved), 2 * X)


def test_a_changed_argument_must_share_no_memory(mock, cupy):
    @sa.jit
    def doubles_the_first(first, second):
        first *= 2
        return sa.sum(first) + sa.sum(second)

    moved, array = to_gpu(X), cupy.asarray(X)
    for operands in (moved, moved), (array[:4], array[2:6]), (sparse := A.to("cuda"), sparse):
        with pytest.raises(ValueError, match="shares memory"):
            doubles_the_first(*operands)
    np.testing.assert_array_equal(to_numpy(moved), X)
    assert doubles_the_first(moved, to_gpu(X)).item() == pytest.approx(3 * X.sum(), abs=1e-3)
