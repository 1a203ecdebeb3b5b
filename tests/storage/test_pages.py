import numpy as np
import pytest

from sparsa.storage.pages import Pages


@pytest.mark.parametrize("rows", [0, 3, 100_001])
@pytest.mark.parametrize("in_file", [False, True])
def test_clearing_leaves_no_bit_set(tmp_path, rows, in_file):
    pages = Pages((rows, 3), np.dtype("float16"), str(tmp_path) if in_file else None)
    pages.array[::10_000], pages.array[-1:] = -0.0, 1
    pages.clear()
    assert not pages.array.view(np.uint8).any()
