"""Arrays in unusual layouts, and operands from other libraries."""

import operator

import numpy as np
import pytest
import scipy.sparse
from samples import array, assert_matches, assert_same_pattern, sparse

import sparsa as sa

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore:Sparse:UserWarning")

LAYOUTS = {
    "Fortran": np.asfortranarray,
    "column range": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "every other column": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "byte-swapped": lambda x: x.astype(">f8"),
    "read-only": lambda x: np.frombuffer(x.tobytes()).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"0" + x.tobytes(), offset=1).reshape(x.shape),
    "field": lambda x: np.rec.fromarrays([x, x.astype("i1")])["f0"],
    "matrix": np.matrix,
    "list": np.ndarray.tolist,
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_meets_a_warm_program(layout):
    (tensor, a), x = sparse(7, 7), LAYOUTS[layout](array(7, 7))
    for operand in array(7, 7), x:
        assert_matches(tensor @ operand, a @ np.array(operand))
        assert_matches(tensor * operand, a * np.array(operand))


def test_memory_maps(tmp_path):
    (tensor, a), mapped = sparse(7, 7), np.memmap(tmp_path / "x", float, "w+", shape=(2, 7, 7))
    mapped[0] = array(7, 7)
    sa.matmul(tensor, mapped[0], out=mapped[1])
    assert_matches(np.array(mapped[1]), a @ array(7, 7))
    assert_matches(tensor @ mapped[0], a @ array(7, 7))


@pytest.mark.parametrize("kind", ["csr_array", "csc_matrix", "coo_array", "lil_array"])
def test_scipy_operands(kind):
    (tensor, a), b = sparse(7, 7), sparse(7, 7, seed=1)[1]
    other = getattr(scipy.sparse, kind)(b)
    assert_matches(tensor @ other, a @ b)
    assert_matches(sa.matmul(other, array(7)), b @ array(7))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "matmul"])
def test_scipy_on_the_left(name):
    function, (tensor, a), b = getattr(operator, name), sparse(7, 7), sparse(7, 7, seed=1)[1]
    assert_matches(function(scipy.sparse.csr_array(b), tensor), function(b, a))


def test_a_dense_result_is_a_pytorch_tensor_if_an_operand_was(torch):
    (tensor, a), x = sparse(7, 7), array(7, 7)
    given, out = torch.from_numpy(x), torch.empty(7, 7, dtype=torch.float64)
    assert_matches((tensor @ given).numpy(), a @ x)
    assert_matches((given @ tensor).numpy(), x @ a)
    assert_matches(sa.matmul(tensor.to_torch(), x).numpy(), a @ x)
    assert sa.matmul(tensor, given, out=out) is out
    assert_matches(out.numpy(), a @ x)
    assert_same_pattern(given * tensor, tensor)


def test_pytorch_operands_keep_a_pattern_as_others_do(torch):
    tensor = sparse(7, 7)[0]
    assert_same_pattern(sa.maximum(tensor.to_torch(), 0), tensor)
    assert_same_pattern(tensor ** torch.tensor(3.0), tensor)


def test_a_gradient_is_never_silently_dropped(torch):
    assert (sa.eye(2) @ torch.ones(2, requires_grad=True)).requires_grad
    with pytest.raises(TypeError, match="detach"):
        sa.matmul(sa.eye(2), torch.ones(2, requires_grad=True), out=np.empty(2))


def test_a_lazily_conjugated_out_is_written_or_refused(torch):
    out = torch.zeros(2, dtype=torch.complex128).conj()
    try:
        sa.matmul(sa.eye(2), np.array([1j, 2]), out=out)
    except sa.SparsaError as error:
        assert "out" in str(error)
    else:
        assert out.tolist() == [1j, 2]
