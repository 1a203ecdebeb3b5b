import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from drawing_formats import check_invariants, draw_format

import sparsa as sa

DENSE = np.array([[1, 0, 0, 2, 0, 0], [0, 3, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0], [4, 0, 5, 0, 0, 6]], np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "dia", "bsr", "lil", "dok"])
def test_scipy_round_trip_keeps_the_format(kind, flavour):
    source = getattr(sp, f"{kind}_{flavour}")(DENSE, **({"blocksize": (2, 3)} if kind == "bsr" else {}))
    tensor, kept = sa.asarray(source), {"lil": "csr", "dok": "csr"}.get(kind, kind)
    assert tensor.format == {"bsr": "bsr(2,3)"}.get(kept, kept) and tensor.nnz == source.nnz
    if kept == kind:
        assert not np.shares_memory(tensor._stored_values(), source.data)
        assert np.shares_memory(sa.asarray(source, copy=False)._stored_values(), source.data)
    check_invariants(tensor)
    back = tensor.to_scipy()
    assert back.format == kept
    np.testing.assert_array_equal(back.toarray(), DENSE, strict=True)
    for name in "data", "indices", "indptr", "offsets", "row":
        if hasattr(back, name):
            getattr(back, name)[...] = 0
    np.testing.assert_array_equal(tensor.to_numpy(), DENSE)


def test_stale_scipy_flags_are_not_trusted():
    matrix = sp.csr_array(DENSE)
    assert matrix.has_canonical_format
    matrix.indices[:] = [3, 0, 1, 5, 0, 5]
    tensor = sa.asarray(matrix)
    check_invariants(tensor)
    np.testing.assert_array_equal(tensor.to_numpy(), matrix.toarray())
    matrix.indices[2] = 6
    with pytest.raises(IndexError, match=r"indices\[2\] = 6"):
        sa.asarray(matrix)


@pytest.mark.parametrize("block", [(2, 2), (1, 2), (2, 1), (1, 1)])
def test_unsorted_repeated_blocks(block):
    data = np.arange(3.0 * block[0] * block[1]).reshape(3, *block)
    matrix = sp.bsr_array((data, [1, 0, 1], [0, 3, 3]), shape=(2 * block[0], 2 * block[1]))
    tensor = sa.asarray(matrix)
    check_invariants(tensor)
    assert tensor.format == f"bsr{block}"
    np.testing.assert_array_equal(tensor.to_scipy().toarray(), matrix.toarray())


@pytest.mark.parametrize("width", [3, 5, 8])
def test_diagonals_that_are_unsorted_outside_short_or_long(width):
    matrix = sp.dia_array((np.arange(1.0, 4 * width + 1).reshape(4, width), [2, -9, -1, 5]), shape=(4, 5))
    tensor = sa.asarray(matrix)
    check_invariants(tensor)
    np.testing.assert_array_equal(tensor.to_numpy(), matrix.toarray())


def test_scipy_at_other_ranks():
    for source in sp.coo_array(DENSE.reshape(2, 3, 4)), sp.coo_array(DENSE[3]), sp.csr_array(DENSE[3]):
        np.testing.assert_array_equal(sa.asarray(source).to_scipy().toarray(), source.toarray(), strict=True)


def test_any_format_exports(torch):
    rng = np.random.default_rng(0)
    for _ in range(100):
        dense = DENSE.reshape([(24,), (4, 6), (4, 6), (2, 3, 4)][rng.integers(4)])
        tensor = sa.asarray(dense, draw_format(rng, dense.ndim))
        np.testing.assert_array_equal(tensor.to_scipy().toarray(), dense, strict=True)
        np.testing.assert_array_equal(tensor.to_torch().to_dense().numpy(), dense, strict=True)
        np.testing.assert_array_equal(tensor.pattern.to_scipy().toarray(), tensor.pattern.to_numpy())


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_torch_layouts(torch, layout):
    options = {"layout": getattr(torch, f"sparse_{layout}"), "blocksize": (2, 3) if layout[0] == "b" else None}
    batched, hybrid = np.stack([DENSE, -DENSE]), np.stack([DENSE, -DENSE], -1)
    for dense, dense_dim in (DENSE, 0), (batched, 0), (hybrid, 1):
        source = torch.from_numpy(dense).to_sparse(**options, dense_dim=dense_dim)
        tensor = sa.asarray(source)
        check_invariants(tensor)
        np.testing.assert_array_equal(tensor.to_numpy(), dense, strict=True)
        assert dense is not DENSE or layout == "bsc" or tensor.to_torch().layout == source.layout


def test_torch_values_indices_and_dtypes(torch):
    repeated = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], (2,), requires_grad=True)
    assert sa.asarray(repeated).values.tolist() == [2, 4]
    tensor = sa.from_coo(torch.tensor([[0], [1]]), torch.tensor([1.5], dtype=torch.bfloat16), shape=(1, 2))
    assert tensor.dtype == "bfloat16" and tensor.to_torch().dtype == torch.bfloat16
    assert tensor.to_scipy().dtype == np.float32 and tensor.astype(torch.float16).dtype == np.float16
    assert torch.equal(sa.tril(torch.ones(2, 2)), torch.ones(2, 2).tril())


def test_importing_sparsa_imports_neither_library():
    code = "import sys, sparsa; sparsa.asarray([[1]], 'csr'); assert not {'torch', 'scipy.sparse'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["int8", "float32", "complex128"])
@pytest.mark.parametrize("format", ["csr", "coo", "bsr", "dia", "lil", "dok"])
def test_large_scipy_values_are_copied_whole(format, dtype):
    expected = (1 + np.arange(61 * 67).reshape(61, 67) % 101).astype(dtype)
    matrix = sp.csr_array(np.triu(np.tril(expected, 40), -40)).asformat(format)
    expected, tensors = matrix.toarray(), [sa.asarray(matrix) for _ in range(2)]  # the second copy is native
    matrix *= 0
    assert all(np.array_equal(tensor.to_numpy(), expected) for tensor in tensors)
