"""The same programs on a real GPU, wherever there is one."""

import numpy as np
import pytest
from gpu_programs import NAMES, cases, check, sample_matrix, skewed_matrix
from gpu_training import OPTIMIZERS, READS, start, train
from mock_cuda import to_gpu, to_numpy

import sparsa as sa
from sparsa.backends.cuda.driver import NoDeviceError

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def gpu():
    try:
        sa.asarray([1.0]).to("cuda")
    except NoDeviceError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("width", [7, 64, 260])
@pytest.mark.parametrize("matrix", [sample_matrix, skewed_matrix])
@pytest.mark.parametrize("name", NAMES)
def test_a_program_matches_numpy(name, matrix, width):
    case = cases(matrix(), width)[name]()
    check(case._replace(tolerance=max(case.tolerance, 1e-3)), to_gpu, to_numpy)


@pytest.mark.parametrize("shape", [(), (5,), (70,)])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("read", READS)
def test_training_matches_the_dense_optimizer(read, name, shape):
    train(*start(name, shape, np.float64)[1:], read, steps=12)


@pytest.mark.parametrize("name", ["dense", "total", "transposed", "segments"])
def test_every_run_gives_the_same_bits(name):
    case = cases(skewed_matrix(), 64)[name]()
    function, arguments = sa.jit(case.function), [*map(to_gpu, case.arguments)]
    assert len({to_numpy(function(*arguments)).tobytes() for _ in range(20)}) == 1


def test_pytorch_operands_run_on_their_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    A = sample_matrix()
    moved = A.to("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        X = torch.randn(A.shape[1], 64, device="cuda")
        result, expected = (moved @ X).cpu(), A.to_numpy() @ X.cpu().numpy()
        assert torch.from_dlpack(sa.sum(moved)).item() == pytest.approx(A.values.sum(), rel=1e-4)
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-4)


def test_cupy_operands_run_on_their_stream():
    cupy, A = pytest.importorskip("cupy"), sample_matrix()
    with cupy.cuda.Stream(non_blocking=True):
        X = cupy.arange(A.shape[1] * 8, dtype="float32").reshape(-1, 8)
        np.testing.assert_allclose((A.to("cuda") @ X).get(), A.to_numpy() @ X.get(), atol=1e-2)
