import gc
import os
import tempfile
from pathlib import Path

import pytest

from sparsa import heuristics

# Small inputs must take the paths that large ones do: several uneven tasks, prefetching, streaming and realigning.
os.environ.setdefault("SPARSA_NUM_THREADS", "3")
heuristics.GRAIN = 1
heuristics.ALWAYS_PREFETCH = True
heuristics.SHARE_OF_SHARED_CACHE = heuristics.CACHES_TO_REALIGN_EAGERLY = heuristics.CACHES_TO_REACH_MEMORY = 0

# Two workers share two cores, so the idle threads of PyTorch and of NumPy's BLAS must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Compiling makes many objects and few cycles. What outlives a first scan waits for the end of its test file.
gc.set_threshold(50_000, 100)

_CACHE = tempfile.TemporaryDirectory(prefix="sparsa-tests-")
os.environ["SPARSA_CACHE_DIR"] = _CACHE.name


def pytest_collection_finish():
    """A scan of all that the tests import takes up to a second, and PyTorch, pytest and some tests ask for many."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _survivors_are_frozen():
    """What a test file leaves behind is mostly compiled programs, which live to the end and need no further scan."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def data():
    """The folder of real files beside the checkout. Tests that use it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no shared data folder")
    return folder
