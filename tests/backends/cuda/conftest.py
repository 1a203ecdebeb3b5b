import mock_cuda
import pytest
from gpu_programs import assemble

import sparsa as sa
from sparsa.backends.cuda import executable
from sparsa.backends.cuda.driver import NoDeviceError


@pytest.fixture
def mock(monkeypatch):
    """Two simulated GPUs."""
    yield mock_cuda.install(monkeypatch)
    mock_cuda.forget_devices()


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Runs a test in the simulator, on fewer blocks than it asks for, and also on a GPU if there is one."""
    if request.param == "simulated":
        request.getfixturevalue("mock").most_blocks = 2
        return
    try:
        sa.asarray([1.0]).to("cuda")
    except NoDeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def loaded(monkeypatch, any_gpu, tmp_path):
    """The PTX of each program that the test runs, which `ptxas` must accept with no spills."""
    found, compile = [], executable.compiled_ptx
    monkeypatch.setattr(executable, "compiled_ptx", lambda *given: found.append(compile(*given)) or found[-1])
    yield found
    for ptx in set(found):
        assemble(ptx, tmp_path)
