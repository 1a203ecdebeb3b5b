import mock_cuda
import pytest


@pytest.fixture
def mock(monkeypatch):
    """Two simulated GPUs."""
    yield mock_cuda.install(monkeypatch)
    mock_cuda.forget_devices()
