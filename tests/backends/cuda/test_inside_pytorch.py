"""CUDA tensors in autograd, `torch.compile`, the embeddings and Keras, against PyTorch on the CPU.

They run on a GPU wherever there is one. The last test runs them on the device of `mock_torch`, in another process.
"""

import copy
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from gpu_programs import assembled, attention, sample_matrix

import sparsa as sa

torch = pytest.importorskip("torch")
st = pytest.importorskip("sparsa.torch")

BACKEND = pytest.importorskip("sparsa.torch.dynamo_backend").compile_graph  # its name needs Sparsa installed
ROOT = Path(__file__).parents[3]
IS_SIMULATED = bool(os.environ.get("SPARSA_SIMULATED_GPU"))
A = sample_matrix(12, 9)
MASK, DENSE = torch.from_numpy(A.pattern.to_numpy() != 0), torch.from_numpy(A.to_numpy())
on_gpu = pytest.mark.gpu


@pytest.fixture(scope="module")
def device():
    if IS_SIMULATED:
        import mock_torch

        mock_torch.install()
    elif not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch.device(0)


@pytest.fixture
def other_stream(device):
    return sys.modules["mock_torch"].on_stream(77) if IS_SIMULATED else torch.cuda.stream(torch.cuda.Stream())


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def assert_same(actual, expected, device):
    for own, other in zip(actual, expected, strict=True):
        assert own.device == device
        torch.testing.assert_close(own.cpu().to_dense(), other.to_dense(), rtol=1e-4, atol=1e-4)


def with_gradients(function, tensors, order=1):
    result = function(*(leaves := [tensor.detach().requires_grad_() for tensor in tensors]))
    found = [result]
    for left in reversed(range(order)):
        found = torch.autograd.grad(sum((part * part).sum() for part in found), leaves, create_graph=bool(left))
    return [result, *found]


def check(ours, theirs, tensors, device, order=1):
    actual = with_gradients(ours, [tensor.to(device) for tensor in tensors], order)
    assert_same(actual, with_gradients(theirs, tensors, order), device)


def with_entries(values):
    return torch.zeros(A.shape).masked_scatter(MASK, values)


def dense_attention(Q, K, V):
    return (DENSE * (Q @ K.T) * 0.5).masked_fill(~MASK, -1e9).softmax(1).mul(MASK) @ V


@on_gpu
@pytest.mark.parametrize("order", [1, 2])
def test_a_product_has_gradients_for_both_operands(device, order):
    pattern, tensors = A.to("cuda"), drawn(A.nnz, (9, 4))
    check(lambda v, X: pattern.with_values(v) @ X, lambda v, X: with_entries(v) @ X, tensors, device, order)


@on_gpu
def test_attention_has_gradients_compiled_or_one_operator_at_a_time(device):
    moved, tensors, compiled = A.to("cuda"), drawn((12, 4), (9, 4), (9, 4)), sa.jit(attention)
    for function in compiled, attention:
        check(lambda *given, function=function: function(moved, *given), dense_attention, tensors, device)
    assert any(program.training for programs in compiled._programs.values() for program in programs)


@on_gpu
def test_gradients_cross_a_loop_on_a_pattern_built_from_ids(device):
    coords = torch.from_numpy(A.coords[:, A.coords[0] < 9])

    def diffused(matrix, X):
        return sa.scan(lambda X, _: (sa.tanh(matrix @ X), None), X, None, length=2)[0]

    def in_pytorch(values, X):
        matrix = torch.zeros(9, 9).index_put(tuple(coords), values)
        return (matrix @ (matrix @ X).tanh()).tanh()

    ours, moved = sa.jit(lambda ids, v, X: diffused(sa.from_coo(ids, v, shape=(9, 9)), X)), coords.to(device)
    check(lambda *given: ours(moved, *given), in_pytorch, drawn(coords.shape[1], (9, 4)), device)


@on_gpu
def test_a_dense_tensor_holds_a_cuda_tensor(device):
    pattern, tensors = A.to("cuda"), drawn(A.nnz, (4, 9))

    def ours(values, X):
        return pattern.with_values(values).asformat("dense") @ sa.asarray(X).T

    check(ours, lambda values, X: with_entries(values) @ X.T, tensors, device)
    assert np.array_equal(sa.asarray(tensors[1].to(device).T).to("cpu").to_numpy(), tensors[1].T)


@on_gpu
def test_both_passes_run_on_the_current_stream_and_wait_for_nothing(device, other_stream):
    moved, tensors = A.to("cuda"), drawn((9, 4))
    check(lambda X: moved @ X, lambda X: DENSE @ X, tensors, device)
    mock = sys.modules["mock_torch"].install() if IS_SIMULATED else None
    launches, waits = (len(mock.launches), mock.waits) if mock else (0, 0)
    with other_stream:
        check(lambda X: moved @ X, lambda X: DENSE @ X, tensors, device)
    assert not mock or ({stream for _, stream in mock.launches[launches:]}, mock.waits) == ({77}, waits)


@on_gpu
def test_operands_and_cotangents_may_lie_anywhere(device):
    """The views are unaligned or transposed, a hook repacks what is saved, and the result is changed in place."""

    def layer(matrix, join, flat, X):
        first, second = matrix @ flat[1:].view(9, 4), (matrix @ X.T[:, ::2]).relu_()
        return join([flat[:1], first.reshape(-1), second.reshape(-1)])

    product = sa.jit(lambda A, X: (A @ X) ** 2)
    moved, tensors = A.to("cuda"), drawn(37, (8, 9))
    check(
        lambda *given: layer(moved, torch.cat, *given), lambda *given: layer(DENSE, torch.cat, *given), tensors, device
    )
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        check(lambda X: product(moved, X.T), lambda X: (DENSE @ X.T) ** 2, tensors[1:], device)


@on_gpu
def test_captured_parameters_get_gradients(device):
    (X, W), moved = drawn((9, 4), (4, 9)), A.to("cuda")
    weight, scale = torch.nn.Parameter(W.to(device)), torch.tensor(3.0, requires_grad=True)
    function = sa.jit(lambda A, X: (A @ (X + weight.T)) * scale)
    for _ in range(2):  # no argument is PyTorch's, and the scale is on the CPU
        result = function(moved, sa.asarray(X.numpy()).to("cuda"))
        found = torch.autograd.grad(result.square().sum(), (weight, scale))
        expected = with_gradients(lambda W, scale: (DENSE @ (X + W.T)) * scale, (W, scale))
        assert_same((result, found[0], found[1].to(device)), expected, device)


@on_gpu
def test_learned_values_follow_their_module_to_the_gpu_and_back(device):
    coords, (values, X) = np.array([[2, 0, 2, 1], [1, 0, 1, 2]]), drawn(4, (3, 4))
    holder = torch.nn.ParameterList([values.clone()])
    learned = sa.from_coo(coords, holder[0], shape=(3, 3))
    expected = with_gradients(lambda v: torch.sparse_coo_tensor(coords, v, (3, 3)).to_dense().T @ X, [values])
    (learned.to("cuda").T @ X.to(device)).square().sum().backward()
    torch.testing.assert_close(holder[0].grad, expected[1])
    holder.to(device).zero_grad()
    assert learned.device == "cuda:0" and copy.deepcopy(learned).requires_grad
    (result := learned.T @ X.to(device)).square().sum().backward()
    assert_same((result, holder[0].grad), expected, device)
    assert_same([(learned * 2).to_torch()], [2 * learned.to("cpu").to_torch().to_dense()], device)


@on_gpu
def test_a_change_in_place_before_the_backward_pass_is_refused(device):
    moved, X = A.to("cuda") * 1, drawn((9, 4))[0].to(device).requires_grad_()
    loss = (moved @ X).sum()
    moved *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    values = torch.ones(A.nnz, device=device)
    loss = ((shared := moved.with_values(values)) @ X).sum()
    shared *= 2
    assert_same([values], [torch.full((A.nnz,), 2.0)], device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_gpu
def test_bad_input_gets_a_clear_error(device):
    moved, X = A.to("cuda"), drawn((9, 4))[0].to(device).requires_grad_()

    held = X.detach().clone()

    def changes_a_capture(A):
        return A @ held, held.mul_(2)

    def scales_in_place(tensor=moved * 1):
        tensor *= X[0, 0]

    table, shrunk = st.Embedding(9, 4).to(device), moved.with_values(values := torch.ones(A.nnz, device=device))
    values.resize_(3)
    for call, error, message in [
        (lambda: moved @ X.cpu(), ValueError, "is on cpu"),
        (lambda: A @ X, ValueError, "is on cpu"),
        (lambda: sa.matmul(DENSE.to_sparse().to(device), X), TypeError, "sparse PyTorch tensor on a GPU"),
        (lambda: moved.with_values(X[0]), ValueError, "values has shape"),
        (lambda: shrunk @ X, ValueError, "has 3 values"),
        (lambda: sa.jit(changes_a_capture)(moved), TypeError, "changed in place"),
        (scales_in_place, TypeError, "requires a gradient"),
        (lambda: table(torch.tensor([1])), ValueError, "is on cpu"),
        (lambda: table(torch.tensor([9], device=device)), IndexError, "out of range"),
    ]:
        with pytest.raises(error, match=message) as raised:
            call()
        assert isinstance(raised.value, sa.SparsaError)


@on_gpu
def test_a_product_follows_autocast(device):
    moved, X = A.to("cuda"), drawn((9, 4))[0].to(device)
    with torch.autocast(device.type, torch.bfloat16):
        assert (moved @ X).dtype == torch.bfloat16


@on_gpu
def test_torch_func_follows_a_call(device):
    moved, (X,) = A.to("cuda"), drawn((9, 4))
    found = torch.func.grad(lambda X: (moved @ X).square().sum())(X.to(device))
    assert_same([found], with_gradients(lambda X: DENSE @ X, [X])[1:], device)


def graph_attention(h, left, right, source, target):
    scores = torch.nn.functional.leaky_relu((h * left).sum(-1)[source] + (h * right).sum(-1)[target], 0.2).exp()
    totals = torch.zeros(h.shape[:2], device=h.device).index_add(0, target, scores)
    return torch.zeros_like(h).index_add(0, target, h[source] * (scores / totals[target])[..., None])


@on_gpu
def test_the_backend_fuses_a_graph_layer_and_its_gradients(device):
    edges, tensors = torch.from_numpy(A.coords[:, A.coords[0] < 9]), drawn((9, 2, 4), (2, 4), (2, 4))
    compiled, moved = torch.compile(graph_attention, backend=BACKEND), edges.to(device)
    st.reporting.COMPILED.clear()
    check(lambda *given: compiled(*given, *moved), lambda *given: graph_attention(*given, *edges), tensors, device)
    assert [(decision.action, "PyTorch ran" in decision.reason) for decision in st.reporting.COMPILED] == [
        ("fused", False)
    ]


@on_gpu
def test_the_backend_leaves_work_across_devices_to_pytorch(device):
    def function(x, ids, on_cpu):
        made = torch.ones(len(on_cpu), device=x.device)[torch.arange(len(on_cpu), device=x.device)]
        return x[on_cpu] * 2, made, x[ids].cpu() + 1

    x, ids = drawn((9, 4))[0], torch.tensor([3, 1, 3])
    *found, back = torch.compile(function, backend=BACKEND)(x.to(device), ids.to(device), ids)
    assert_same([*found, back.to(device)], function(x, ids, ids), device)
    assert back.is_cpu


@on_gpu
def test_sparsas_own_operators_compile_into_one_graph(device):
    moved = A.to("cuda")
    compiled = torch.compile(lambda X: (moved @ X.sin()).cos(), backend=BACKEND, fullgraph=True)
    check(compiled, lambda X: (DENSE @ X.sin()).cos(), drawn((9, 4)), device)


IDS, OFFSETS = torch.tensor([7, 2, 7, 0, 5, 2, 9]), torch.tensor([0, 3, 3, 4])


@on_gpu
@pytest.mark.parametrize(
    ("kind", "options", "arguments"),
    [
        ("Embedding", {"padding_idx": 2, "sparse": True}, (IDS[:6].view(2, 3),)),
        ("EmbeddingBag", {"mode": "sum", "sparse": True}, (IDS, OFFSETS, torch.arange(7.0))),
        ("EmbeddingBag", {"mode": "mean", "padding_idx": 2}, (IDS[:6].view(2, 3),)),
        ("EmbeddingBag", {"mode": "max"}, (IDS, OFFSETS)),
    ],
)
def test_an_embedding_matches_pytorchs(device, kind, options, arguments):
    theirs, ours = getattr(torch.nn, kind)(10, 4, **options), getattr(st, kind)(10, 4, **options)
    ours.to(device).load_state_dict(theirs.state_dict())
    found = []
    for module in ours, theirs:
        given = [a.detach().to(module.weight.device).requires_grad_(a.is_floating_point()) for a in arguments]
        (result := module(*given)).mul_(2).square().sum().backward()
        found.append([result, module.weight.grad, *(a.grad for a in given if a.requires_grad)])
    assert_same(*found, device)
    assert found[0][1].layout == found[1][1].layout
    assert type(found[0][0].grad_fn.next_functions[0][0]).__name__ in ("_LookUpBackward", "_PoolBackward")


@on_gpu
def test_an_optimizer_takes_exact_steps_across_moves_and_checkpoints(device):
    theirs, ours = (
        torch.nn.Sequential(kind(10, 4), torch.nn.Linear(4, 1)) for kind in (torch.nn.Embedding, st.Embedding)
    )
    ours.to(device).load_state_dict(theirs.state_dict())
    dense, exact = torch.optim.AdamW(theirs.parameters(), 0.1), st.optim.AdamW(ours.parameters(), 0.1)

    def step(*ids):
        for model, optimizer, clip in (
            (ours, exact, st.clip_grad_norm_),
            (theirs, dense, torch.nn.utils.clip_grad_norm_),
        ):
            for batch in torch.tensor(ids, device=model[1].bias.device).chunk(2):
                model(batch).square().sum().backward()
            clip(model.parameters(), 1.0)
            optimizer.step()
            assert model[0].weight.grad.is_sparse == (model is ours)
            optimizer.zero_grad()

    step(7, 2, 7), step(1, 3), step(3, 3)
    table = ours[0].weight
    assert st.tables.link_of(table).parameter._is_behind
    looked_up = torch.nn.functional.embedding(IDS.to(device), table)
    assert_same(
        [looked_up, exact.state[table]["exp_avg"]], [theirs[0](IDS), dense.state[theirs[0].weight]["exp_avg"]], device
    )
    exact.load_state_dict(exact.state_dict())
    step(2, 5), ours.cpu(), step(1, 7), ours.to(device), step(4, 2)
    assert_same(ours.parameters(), theirs.parameters(), device)


@on_gpu
def test_a_sparse_batch_goes_to_its_table(device):
    bags = st.EmbeddingBag(9, 4, mode="sum").to(device)
    batches = A, A.to("cuda"), A.to_scipy(), A.to_torch().to(device)
    assert_same(map(bags, batches), [DENSE @ bags.weight.cpu()] * 4, device)


@on_gpu
def test_keras_trains_on_its_default_device(device):
    sk, keras = pytest.importorskip("sparsa.keras"), pytest.importorskip("keras")
    found, (y,) = [], drawn((12, 4))
    for place, layer, optimizer, X in [
        (str(device), sk.SparseDense, sk.SGD, A),
        ("cpu", keras.layers.Dense, keras.optimizers.SGD, A.to_numpy()),
    ]:
        with keras.device(place):
            model = keras.Sequential([keras.Input((9,)), layer(4, kernel_initializer="ones")])
            model.compile(optimizer(0.1, momentum=0.5), "mse")
            for batch in map(sk.batches(X, y, 4).__getitem__, range(3)):
                model.train_on_batch(*batch)
            found.append([weight.value.detach() for weight in model.weights])
    assert_same(*found, device)


@on_gpu
def test_keras_is_told_what_to_set_on_another_accelerator(device, monkeypatch):
    """Such as Apple's `mps`, whose tensors are neither the CPU's nor CUDA's."""
    sk, keras = pytest.importorskip("sparsa.keras"), pytest.importorskip("keras")
    monkeypatch.setattr(torch.Tensor, "is_cuda", False, raising=False)
    with keras.device(str(device)):
        for use in lambda: sk.EmbeddingBag(9, 4).build((None, 2)), lambda: sk.SparseDense(4)(A), lambda: sk.batches(A):
            with pytest.raises(sa.SparsaError, match="KERAS_TORCH_DEVICE=cpu"):
                use()


@on_gpu
def test_pytorch_does_the_lookups_on_a_gpu_that_sparsa_cannot_use(device, monkeypatch):
    monkeypatch.setattr(st.tables, "gpu_objection", lambda ordinal: "it is too old")
    table = st.Embedding(10, 4).to(device)
    (rows := table(IDS.to(device))).sum().backward()
    assert type(rows.grad_fn).__name__ == "EmbeddingBackward0"
    with pytest.raises(sa.SparsaError, match=r"too old; give that parameter to an optimizer from torch\.optim"):
        st.optim.SGD(table.parameters()).step()


@on_gpu
def test_the_manuals_examples_run(device):
    page, names = (ROOT / "docs" / "gpu-pytorch.md").read_text(), {"BACKEND": BACKEND}
    page = page.replace('torch.device("cuda")', "torch.device(0)").replace('backend="sparsa"', "backend=BACKEND")
    for block in (blocks := re.findall(r"```py\n(.*?)```", page, re.DOTALL)):
        exec(block, names)
    assert len(blocks) == 3


@on_gpu
def test_ptxas_accepts_all_that_ran_without_spills(device, tmp_path):
    if not IS_SIMULATED:
        pytest.skip("a driver has assembled them")
    A.to("cuda") @ torch.ones(9, device=device)  # in case no other test has run
    for ptx in sys.modules["mock_torch"].install().kernels:
        if ".entry" in ptx:
            program = types.SimpleNamespace(explain=lambda target, ptx=ptx: types.SimpleNamespace(assembly=ptx))
            assembled(program, (), "sm_80", tmp_path)


def test_these_pass_on_a_simulated_gpu():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", __file__]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    run = subprocess.run(command, env=environment | {"SPARSA_SIMULATED_GPU": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
