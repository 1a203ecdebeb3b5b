"""Small operands whose values are whole numbers, so that results can be compared with NumPy's closely."""

import numpy as np
from drawing_formats import check_invariants

import sparsa as sa

HUGE = 10**12


def array(*shape, dtype=np.float64, density=1.0, seed=0):
    """With a density under one, a matrix's second row is empty."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.choice([-3, -2, -1, 1, 2, 3, 4], shape) * (rng.random(shape) < density)
    if density < 1 and len(shape) > 1:
        values[1:2] = 0
    return values.astype(dtype)


def sparse(*shape, format=None, dtype=np.float64, density=0.4, seed=0):
    """A tensor, and the same as an array."""
    values = array(*shape, dtype=dtype, density=density, seed=seed)
    return sa.asarray(values, format=format or ("csr" if len(shape) == 2 else "csf")), values


def misaligned(x, offset):
    """A copy that starts so many bytes after a cache line."""
    room = np.zeros(x.nbytes + 128, np.uint8)
    start = -room.ctypes.data % 64 + offset
    moved = room[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def csr(rows):
    return sa.asarray(np.array(rows, float), format="csr")


def hypersparse(format="dcsr"):
    return sa.from_coo([[5, 5, HUGE - 1], [7, HUGE - 1, 5]], [1.0, 2.0, 3.0], shape=(HUGE, HUGE), format=format)


def entries(tensor):
    return dict(zip(map(tuple, tensor.coords.T.tolist()), tensor.values.tolist()))


def assert_matches(result, expected, tolerance=1e-6):
    """In shape, dtype and values. A sparse result's index arrays are checked too."""
    if isinstance(result, sa.Tensor):
        check_invariants(result)
        result = result.to_numpy()
    expected = np.asarray(expected)
    assert type(result) is np.ndarray or isinstance(result, np.generic)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
    else:
        np.testing.assert_allclose(result.astype(complex), expected.astype(complex), rtol=tolerance, atol=0)


def assert_same_pattern(result, tensor):
    assert isinstance(result, sa.Tensor) and result.format == tensor.format
    assert np.array_equal(result.coords, tensor.coords)
