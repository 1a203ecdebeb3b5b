import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsa as sa

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
MASK = torch.from_numpy(np.random.default_rng(0).random((6, 6)) < 0.5) | torch.eye(6, dtype=torch.bool)
PATTERN = sa.asarray(MASK.numpy(), "csr").pattern


def leaf(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def dense(value):
    value = value.to_torch() if isinstance(value, sa.Tensor) else value
    return value.to_dense()


def assert_same_with_gradients(ours, theirs, *leaves):
    ours = dense(ours)
    assert_close(ours, theirs)
    weights = leaf(*theirs.shape, seed=9).detach()
    assert_close(torch.autograd.grad(ours, leaves, weights), torch.autograd.grad(theirs, leaves, weights))


def attention(pattern, q, k, v, scale):
    return sa.softmax(sa.einsum("ij,id,jd->ij", pattern, q, k) * scale, axis=1) @ v


@pytest.mark.parametrize("function", [attention, sa.jit(attention)], ids=["operators", "jitted"])
def test_gradients_pass_through_sparse_results(function):
    q, k, v, scale = leaf(6, 3), leaf(6, 3, seed=1), leaf(6, 4, seed=2), leaf(seed=3)
    expected = (q @ k.T * scale).masked_fill(~MASK, -torch.inf).softmax(1) @ v
    assert_same_with_gradients(function(PATTERN, q, k, v, scale), expected, q, k, v, scale)


def test_second_derivatives():
    function = sa.jit(lambda values, x: sa.tanh(PATTERN.with_values(values) @ x))
    assert torch.autograd.gradgradcheck(function, (leaf(PATTERN.nnz), leaf(6, 2)), fast_mode=True)
    eager = lambda values, x: sa.tanh(PATTERN.with_values(values)) @ x  # noqa: E731
    assert torch.autograd.gradgradcheck(eager, (leaf(PATTERN.nnz), leaf(6, 2)), fast_mode=True)


def test_trees_with_unused_repeated_and_integer_results():
    x, y, unused = leaf(4), leaf(4, seed=1), leaf(4)
    results = sa.jit(lambda d, _: {"a": (z := d[0] * d[1]), "b": z, "c": d[0] > 0, "d": d[1] + 1})([x, y], unused)
    assert results["c"].dtype == torch.bool and not results["c"].requires_grad
    (results["a"] + 2 * results["b"]).sum().backward()
    assert_close((x.grad, y.grad), (3 * y, 3 * x))
    assert unused.grad is None


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "ell", "bsr(2,2)", "bsr(4,4)", "dia", "hyb", "dense"])
def test_a_dense_weight_stored_in_any_format(format):
    weight, x = leaf(6, 6), leaf(6, 2, seed=1)
    matrix = sa.asarray(weight * MASK, format)
    assert_same_with_gradients(matrix.T @ x + matrix @ x, (weight * MASK).T @ x + (weight * MASK) @ x, weight, x)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr"])
def test_a_sparse_pytorch_operand_gets_a_sparse_gradient(layout):
    options = {"layout": getattr(torch, f"sparse_{layout}"), "blocksize": (2, 2) if layout == "bsr" else None}
    matrix, x = (leaf(6, 6) * MASK).detach().to_sparse(**options).requires_grad_(), leaf(6, 2)
    gradient, x.grad = torch.autograd.grad(sa.matmul(matrix, x).sum(), (matrix, x))
    stored = torch.from_numpy(sa.asarray(matrix.detach()).pattern.to_numpy())
    assert gradient.layout == matrix.layout
    assert_close(gradient.to_dense(), x.sum(1).expand(6, 6) * stored)
    assert_close(x.grad, matrix.detach().to_dense().sum(0)[:, None].expand(6, 2))


def test_constructors_sort_and_sum_values_with_their_gradients():
    rows, columns, values = torch.tensor([2, 0, 2, 0]), torch.tensor([1, 2, 1, 0]), leaf(4)
    expected = lambda: torch.zeros(3, 3, dtype=torch.float64).index_put((rows, columns), values, accumulate=True)  # noqa: E731
    for options in {}, {"duplicates": "keep"}, {"format": "ell"}, {"format": "bsr(2,2)"}:
        assert_same_with_gradients(sa.from_coo([rows, columns], values, shape=(3, 3), **options), expected(), values)
    order = [1, 3, 0, 2]
    assert_same_with_gradients(
        sa.from_csr([0, 2, 2, 4], columns[order], values[order], shape=(3, 3)), expected(), values
    )
    padded = torch.cat([values, values[:2]])[[1, 3, 4, 5, 0, 2]].reshape(3, 2)
    assert_same_with_gradients(sa.from_padded([[2, 0], [-1, -1], [1, 1]], padded, shape=(3, 3)), expected(), values)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda a: a[1:5, ::2], lambda a: a[1:5, ::2]),
        (lambda a: a[[4, 0, 4]], lambda a: a[[4, 0, 4]]),
        (lambda a: a[2, 2], lambda a: a[2, 2]),
        (lambda a: a.reshape(4, 9), lambda a: a.reshape(4, 9)),
        (lambda a: sa.transpose(a), lambda a: a.T),
        (lambda a: sa.tril(a, -1), lambda a: a.tril(-1)),
        (lambda a: sa.concatenate([a, a * 2], 1), lambda a: torch.cat([a, a * 2], 1)),
        (lambda a: sa.maximum(a, 0) @ a, lambda a: a.relu() @ a),
        (lambda a: sa.sum(a**3), lambda a: (a**3).sum()),
    ],
)
@pytest.mark.parametrize("is_sparse", [True, False])
def test_rearranging_keeps_the_gradient(ours, theirs, is_sparse):
    weight = leaf(6, 6)
    given = sa.asarray(weight * MASK, "csr") if is_sparse else weight * MASK
    assert_same_with_gradients(ours(given), theirs(weight * MASK), weight)


def test_a_tracked_tensor_shares_its_values_and_can_leave_the_graph(tmp_path):
    values = leaf(PATTERN.nnz)
    matrix = PATTERN.with_values(values)
    assert matrix.values is values and np.shares_memory(matrix.detach().values, values.detach().numpy())
    for converted in matrix.asformat("ell"), matrix.astype("float32"), matrix.copy(), copy.copy(matrix):
        assert_close(torch.autograd.grad(converted.values.sum(), values)[0], torch.ones_like(values))
    sa.write(tmp_path / "a.mtx", matrix)
    for plain in sa.constant(matrix), pickle.loads(pickle.dumps(matrix.detach())), sa.read(tmp_path / "a.mtx"):
        assert not plain.requires_grad and np.allclose(plain.values, values.detach().numpy())
    with torch.no_grad():
        assert not (matrix * 2).requires_grad and not (matrix @ leaf(6)).requires_grad


@pytest.mark.parametrize("is_first_recorded", [True, False])
def test_captured_tensors_get_gradients(is_first_recorded):
    weight, values, x = torch.nn.Parameter(leaf(2, 2)), leaf(PATTERN.nnz), leaf(6, 2)
    matrix = PATTERN.with_values(values)
    function = sa.jit(lambda x: matrix.T @ x @ weight)
    with torch.set_grad_enabled(is_first_recorded):
        function(x.detach().numpy())
    weight.data = weight.data * 2
    assert_same_with_gradients(function(x), dense(matrix).T @ x @ weight, x, weight, values)
    last, _ = sa.scan(lambda carry, _: (carry @ weight, None), x, length=2)
    assert_same_with_gradients(last, x @ weight @ weight, x, weight)


def test_what_cannot_have_a_right_gradient_is_refused():
    x = leaf(6)
    y = sa.tanh(changed := x * 1)
    changed += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
    parameter = sa.Parameter(np.ones(6))
    loss = sa.optim.SGD([parameter], lr=0.5).minimize(lambda p, x: sa.sum(p * x))(x)
    with pytest.raises(TypeError, match="detach"):
        loss.backward()
    np.testing.assert_allclose(parameter.to_numpy(), 1 - 0.5 * x.detach().numpy())


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Converting a tensor")
def test_a_traced_graph_takes_no_result_for_a_constant():
    traced, x = torch.jit.trace(lambda x: sa.tanh(x), leaf(6).detach(), check_trace=False), leaf(4).detach()
    torch.testing.assert_close(traced(x), x.tanh())


def test_pytorch_notices_a_write_through_out():
    factor = torch.ones(6, 6, dtype=torch.float64)
    loss = (leaf(6, 6) * factor).sum()
    sa.matmul(PATTERN, leaf(6, 6).detach(), out=factor)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_parameter_of_ours_beside_a_tensor_of_theirs():
    table, weights = np.arange(12.0).reshape(4, 3), leaf(1, 2)
    sa.embedding_bag(sa.Parameter(table), torch.tensor([[3, 1]]), weights=weights).sum().backward()
    assert weights.grad.tolist() == [[30, 12]]


def test_bfloat16_gradients():
    x = leaf(6, 2).detach().bfloat16().requires_grad_()
    (PATTERN @ x).sum().backward()
    assert_close(x.grad, MASK.sum(0)[:, None].expand(6, 2).bfloat16())


def test_new_patterns_and_sizes_compile_nothing():
    def step(size):
        matrix, x = sa.random(size, size, density=0.3, rng=size), leaf(size, 4)
        (matrix @ x).square().sum().backward()
        a = torch.from_numpy(matrix.to_numpy())
        assert_close(x.grad, 2 * a.T @ a @ x)

    step(20)
    before = sa.stats()["compiles"]
    step(31)
    assert sa.stats()["compiles"] == before


@pytest.mark.parametrize("format", ["coo", "ell", "hyb(1)", "(i, j) -> (i: dense, j: compressed(nonunique))"])
def test_indexing_repeats_keeps_the_gradient(format):
    rows, columns, values = [0, 0, 1, 2, 2], [1, 1, 2, 0, 2], leaf(5)
    tensor = sa.from_coo(
        [rows, columns], values, shape=(3, 3), format=format, duplicates="sum" if "hyb" in format else "keep"
    )
    for key in [0, 1], np.array([-1, 0]), np.array([True, False, True]), (0, 1), (1, 0), 0, slice(2), ([0, 2], [1, 2]):
        ours = tensor[key]
        expected = values.new_zeros(3, 3).index_put((torch.tensor(rows), torch.tensor(columns)), values, True)[key]
        assert_close(dense(ours), expected)
        found, wanted = (torch.autograd.grad((x**2).sum(), values, retain_graph=True) for x in (dense(ours), expected))
        assert_close(found, wanted)


def test_a_row_sparse_gradient_has_a_gradient():
    scales = torch.ones(3, 2, requires_grad=True)
    gradient = sa.jit(sa.grad(lambda table, ids, scales: sa.sum(table[ids] * scales), sparse=True))
    gradient(torch.zeros(4, 2), torch.tensor([0, 2, 2]), scales).values.square().sum().backward()
    assert scales.grad.tolist() == [[2, 2], [4, 4], [4, 4]]
