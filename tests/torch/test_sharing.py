"""Memory and threads that are shared with PyTorch, and calls from inside `torch.compile`."""

import os

import numpy as np
import pytest
from processes import run, run_uncollected
from samples import sparse

import sparsa as sa

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


@pytest.mark.parametrize(
    "format", ["dense", "csr", "csc", "bsr(2,2)", "coo", "dcsr", "(i, j) -> (j: compressed, i: compressed)"]
)
def test_values_pass_out_and_in_without_a_copy(format):
    tensor = sparse(6, 8)[0].asformat(format, fill=True)
    shared, copied, before = tensor.to_torch(copy=False), tensor.to_torch(), tensor.to_numpy().copy()
    tensor.values *= 2
    assert np.array_equal(shared.to_dense(), 2 * before) and np.array_equal(copied.to_dense(), before)
    if not shared.is_sparse or shared.is_coalesced():
        assert np.shares_memory(sa.asarray(shared).values, tensor.values)


def test_what_cannot_be_shared_is_copied():
    tensor, expected = sparse(6, 8)
    for source in tensor.asformat("ell"), tensor.asformat("dia"), sa.constant(tensor):
        converted = source.to_torch(copy=False)
        assert np.array_equal(converted.to_dense(), expected)
        (converted._values() if converted.is_sparse else converted.values()).zero_()
        assert np.array_equal(source.to_numpy(), expected)
    repeated = sa.from_coo([[0, 0], [1, 1]], [1.0, 2.0], shape=(1, 2), duplicates="keep").to_torch(copy=False)
    assert not repeated.is_coalesced() and repeated.to_dense().tolist() == [[0, 3]]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads as Linux does")
def test_kernels_run_on_pytorchs_threads_except_after_a_fork():
    script = """
        import signal, torch
        torch.set_num_threads(3)
        matrix, x = sa.random(500, 500, density=0.1, rng=0), torch.randn(500, 64, dtype=torch.float64)
        threads = lambda: len(os.listdir("/proc/self/task"))

        def in_child(check):
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(not check())
            return os.waitpid(child, 0)[1] == 0

        torch.ones(1 << 20).exp()
        before = threads()
        print(in_child(lambda: np.allclose(matrix @ x, matrix.to_scipy() @ x.numpy()) and threads() == 3))
        product = lambda: (matrix.T @ x).numpy().tobytes()
        first = product()
        print(threads() - before, torch.get_num_threads(), in_child(lambda: product() == first and threads() == 3))
        torch.set_num_threads(1)
        print(product() == first, threads() - before, torch.get_num_threads())
    """
    assert run_uncollected(script, OPENBLAS_NUM_THREADS=1).split() == ["True", "0", "3", "True", "True", "2", "1"]


def test_operators_inside_torch_compile():
    script = """
        import torch, warnings
        warnings.simplefilter("error", UserWarning)
        scaled = sa.jit(lambda a, x, scale: sa.softmax(a, axis=1) @ x * scale)

        def model(edges, weights, x):
            a = sa.from_coo(edges, weights.sigmoid(), shape=(len(x), len(x)))
            return scaled(a, (a.T @ x.sin()).relu(), 0.5).cos().sum()

        compiled = torch.compile(model, backend="aot_eager")
        for count in 9, 12, 15:
            edges = torch.randint(count, (2, 3 * count))
            leaves = torch.randn(3 * count, requires_grad=True), torch.randn(count, 4, requires_grad=True)
            ours, theirs = compiled(edges, *leaves), model(edges, *leaves)
            torch.testing.assert_close(ours, theirs)
            torch.testing.assert_close(torch.autograd.grad(ours, leaves), torch.autograd.grad(theirs, leaves))
        print("right")
    """
    assert run_uncollected(script) == "right"


def test_the_missing_extra_is_named():
    script = """
        sys.modules["torch"] = None
        for attempt in lambda: __import__("sparsa.torch"), sa.eye(2).to_torch:
            try:
                attempt()
            except ImportError as error:
                print(isinstance(error, sa.SparsaError) and 'pip install ".[torch]"' in str(error))
    """
    assert run(script).split() == ["True", "True"]


def test_pytorchs_products_take_a_tensor():
    script = """
        import torch
        (A, a), x = sparse(6, 6), torch.randn(6, 6, dtype=torch.float64, requires_grad=True)
        for product in torch.matmul, torch.mm, torch.sparse.mm:
            for ours, theirs in (product(A, x), torch.tensor(a) @ x), (product(x, A), x @ torch.tensor(a)):
                torch.testing.assert_close(ours, theirs)
                torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
        print(type(x * A).__name__, type(x + A) is torch.Tensor, (x * A).nnz == A.nnz)
    """
    assert run_uncollected(script) == "Tensor True True"


def test_a_module_holds_a_tensor_as_a_buffer():
    script = """
        import copy, io, pytest, torch
        (A, a), x = sparse(6, 6, dtype="f4"), torch.randn(6, 2, dtype=torch.float64)

        def holding(tensor):
            module = torch.nn.Module()
            module.register_buffer("A", tensor), module.register_buffer("edges", A.pattern)
            return module

        saved, other = holding(A).to("cpu", torch.float64), holding(A * 0).double()
        assert saved.A.dtype == np.float64 and "no values" in repr(saved.edges)
        assert list(saved.state_dict()) == ["A", "edges"]
        torch.save(saved.state_dict(), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        other.load_state_dict(state)
        for module in other, copy.deepcopy(other):
            torch.testing.assert_close(module.A @ x, torch.tensor(a).double() @ x)
        with pytest.raises(Exception) as refusal:
            (unlike := holding(sa.eye(6))).load_state_dict(state)
        assert "assign=True" in str(refusal.value.__context__) and unlike.A.nnz == 6
        unlike.load_state_dict(state, assign=True)
        print(np.array_equal(unlike.A.to_numpy(), a))
    """
    assert run_uncollected(script) == "True"


def test_a_jitted_loss_of_a_learned_number():
    script = """
        import torch
        loss = lambda scale, x, total: total(total(x * x, 1) ** 2 * scale)
        leaves = torch.tensor(1.5, requires_grad=True), torch.randn(5, 3, requires_grad=True)
        ours, theirs = sa.jit(lambda *own: loss(*own, sa.sum))(*leaves), loss(*leaves, torch.sum)
        torch.testing.assert_close(*(torch.autograd.grad(3 * own, leaves) for own in (ours, theirs)))
        print("right")
    """
    assert run_uncollected(script) == "right"
