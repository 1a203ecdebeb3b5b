"""Sparsa's operators under PyTorch's recorders, beside the same functions on a dense matrix."""

import io

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import sparsa as sa

N = 12
torch.manual_seed(0)
MASK = (torch.rand(N, N) < 0.3) | torch.eye(N, dtype=torch.bool)
DENSE = torch.randn(N, N) * MASK
A = sa.asarray(DENSE.numpy(), "csr")
EDGES = MASK.nonzero().T[:, torch.randperm(A.nnz)].contiguous()


def scattered(w, edges):
    return torch.zeros(N, N).index_put(tuple(edges), w, accumulate=True)


def attention(A, x):
    return sa.softmax(sa.einsum("ij,id,jd->ij", A.pattern, x, x) * 0.5, axis=1) @ x


def dense_attention(w, x):
    return torch.softmax((x @ x.T * 0.5).masked_fill(~MASK, -torch.inf), 1) @ x + 0 * w.sum()


@sa.jit
def propagate(edges, w, x):
    return sa.from_coo(edges, w, shape=(x.shape[0], x.shape[0])) @ x


jitted_attention, along_edges = sa.jit(attention), sa.jit(lambda w, x: propagate(EDGES, w, x))
CASES = {
    "product": (lambda w, x: torch.relu(A @ x) * w.sum(), lambda w, x: torch.relu(DENSE @ x) * w.sum()),
    "reflected": (lambda w, x: x.T @ A + torch.matmul(A.T, x).T * w[0], lambda w, x: x.T @ DENSE * (1 + w[0])),
    "scaled": (lambda w, x: (A * x[:, 0] / w[0]) @ (x @ x.T) @ x, lambda w, x: DENSE * x[:, 0] / w[0] @ (x @ x.T) @ x),
    "values": (lambda w, x: sa.matmul(A.with_values(w).T, x), lambda w, x: scattered(w, MASK.nonzero().T).T @ x),
    "attention": (lambda w, x: attention(A, x) + 0 * w.sum(), dense_attention),
    "jitted": (lambda w, x: jitted_attention(A, x) + 0 * w.sum(), dense_attention),
    "ids": (lambda w, x: propagate(EDGES, w, x), lambda w, x: scattered(w, EDGES) @ x),
    "captured ids": (lambda w, x: along_edges(w, x), lambda w, x: scattered(w, EDGES) @ x),
    "segments": (
        lambda w, x: sa.segment_sum(x[EDGES[1]] * w[:, None], EDGES[0], x.shape[0]),
        lambda w, x: scattered(w, EDGES) @ x,
    ),
}
BUILT = lambda w, x: (sa.from_coo(EDGES, w, shape=(N, N)) + A) @ x, lambda w, x: (scattered(w, EDGES) + DENSE) @ x


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def operands(width=4):
    return torch.randn(A.nnz, requires_grad=True), torch.randn(N, width, requires_grad=True)


def assert_both_passes_agree(ours, theirs, width=4):
    given = operands(width)
    found, expected = ours(*given), theirs(*given)
    gradients = [torch.autograd.grad(y.square().sum(), given) for y in (found, expected)]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=1e-3, rtol=1e-4)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, w, x):
        return self.function(w, x)


@pytest.mark.parametrize("case", [*CASES.values(), BUILT], ids=[*CASES, "built"])
def test_one_graph(case):
    compiled = torch.compile(case[0], fullgraph=True, backend="aot_eager")
    for width in 4, 5:
        assert_both_passes_agree(compiled, case[1], width)


def test_one_graph_serves_every_size_and_pattern_that_ids_give():
    counter = CompileCounterWithBackend("sparsa")
    compiled = torch.compile(
        lambda edges, x: (B := sa.from_coo(edges, shape=(len(x), len(x)))) @ x / B.shape[0],
        fullgraph=True,
        dynamic=True,
        backend=counter,
    )
    for nodes in 10, 20, 30:
        edges, x = torch.randint(nodes, (2, 5 * nodes)), torch.randn(nodes, 3)
        torch.testing.assert_close(compiled(edges, x), torch.zeros_like(x).index_add(0, edges[0], x[edges[1]]) / nodes)
    assert counter.frame_count == 1


def test_a_sparse_result_leaves_the_graph_as_it_was_computed():
    def scores(x):
        y = x * 1
        sampled = sa.einsum("ij,id,jd->ij", A, y, y)
        y.zero_()
        return sampled

    x = operands()[1]
    found, expected = torch.compile(scores, fullgraph=True, backend="aot_eager")(x), (DENSE * (x @ x.T))[MASK]
    assert isinstance(found, sa.Tensor) and found.format == "csr"
    torch.testing.assert_close(found.values, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in ((found * 1).values, expected)))


class Learned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(A.nnz))
        self.matrix = sa.from_coo(EDGES, self.weights, shape=(N, N))
        self.fixed = A

    def forward(self, w, x):
        return self.matrix @ x + self.fixed @ x * w[0]

    def expected(self, w, x):
        return scattered(self.weights, EDGES) @ x + DENSE @ x * w[0]


@pytest.mark.parametrize("exports", [False, True])
def test_a_graph_follows_a_modules_learned_values(exports):
    model, given = Learned(), operands()
    if exports:
        torch.export.save(torch.export.export(model, given), file := io.BytesIO())
        assert_both_passes_agree(torch.export.load(file).module(), model.expected)
    graph = (
        torch.export.export(model, given).module()
        if exports
        else torch.compile(model, fullgraph=True, backend="aot_eager")
    )
    for _ in range(2):
        losses = (f(*given).square().sum() for f in (graph, model.expected))
        torch.testing.assert_close(*(torch.autograd.grad(y, model.weights) for y in losses), atol=1e-3, rtol=1e-4)
        model.weights.data += 1


@pytest.mark.parametrize("name", [*CASES, "strict"])
def test_export(name):
    (ours, theirs), shapes = CASES.get(name, BUILT), (None, {1: torch.export.Dim.DYNAMIC})
    program = torch.export.export(Wrapped(ours), operands(), dynamic_shapes=shapes, strict=name == "strict")
    assert "sparsa.call" in str(program.graph)
    assert_both_passes_agree(program.module(), theirs, 5)


@pytest.mark.parametrize("case", [CASES["attention"], CASES["captured ids"], BUILT], ids=["attention", "ids", "built"])
def test_function_transforms(case):
    (w, x), (dw, dx) = ([tensor.detach() for tensor in operands()] for _ in range(2))

    def transformed(f):
        gradient = torch.func.grad(lambda w, x: f(w, x).square().sum(), (0, 1))
        each = torch.func.vmap(gradient, (None, 1))(w, torch.stack([x, dx], 1))
        return gradient(w, x), torch.func.jvp(f, (w, x), (dw, dx)), each

    torch.testing.assert_close(*map(transformed, case), atol=1e-3, rtol=1e-4)


def test_hessians_and_forward_mode():
    (ours, theirs), (w, x) = CASES["values"], [tensor.detach() for tensor in operands(2)]
    hessians = (torch.func.hessian(lambda w, f=f: f(w, x).square().sum())(w) for f in (ours, theirs))
    torch.testing.assert_close(*hessians, atol=1e-4, rtol=1e-4)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(w, torch.ones_like(w))
        torch.testing.assert_close(*(forward_ad.unpack_dual(f(dual, x)).tangent for f in (ours, theirs)))


@pytest.mark.parametrize("is_graph", [False, True])
def test_a_change_between_the_passes_raises(is_graph):
    B, x = A.copy(), operands()[1]
    if is_graph:
        pull_back = torch.compile(lambda x: B @ x, fullgraph=True, backend="aot_eager")(x).backward
    else:
        pull_back = torch.func.vjp(lambda x: B @ x, x)[1]
    B.values[:] = 0
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        pull_back(torch.ones(N, 4))


def test_a_graph_sees_a_rebound_variable():
    scale = [2.0]
    scaled, x = sa.jit(lambda x: (A @ x) * scale[0]), operands()[1]
    compiled = torch.compile(lambda x: scaled(x), fullgraph=True, backend="aot_eager")
    for scale[0] in 2.0, 3.0:
        torch.testing.assert_close(compiled(x), DENSE @ x * scale[0])


def test_what_cannot_be_recorded_is_refused():
    w, x = operands()
    with pytest.raises(sa.SparsaError, match="pass it as an argument"):
        torch.func.grad(lambda x: sa.jit(lambda x: sa.sum(x * w[0]))(x))(x)
    with pytest.raises(sa.SparsaError, match=r"sa\.jit"):
        torch.export.export(Wrapped(BUILT[0]), (w, x))


@pytest.mark.parametrize("is_graph", [False, True])
def test_autocast_gives_products_its_dtype(is_graph):
    x, layer = operands()[1], torch.nn.Linear(4, 4)

    def f(x):
        return A @ layer(x), sa.einsum("ij,jk->ik", A, x), sa.sum(x)

    with torch.autocast("cpu", torch.bfloat16):
        found = (torch.compile(f, fullgraph=True, backend="aot_eager") if is_graph else f)(x)
        assert (A @ np.ones(N, np.float32)).dtype == np.float32
    assert [y.dtype for y in found] == [torch.bfloat16, torch.bfloat16, torch.float32]
    torch.testing.assert_close(found[0].float(), DENSE @ layer(x), atol=0.05, rtol=0.05)
    assert torch.autograd.grad(found[0].sum(), layer.weight)[0].dtype == torch.float32


def test_one_graph_has_sizes_that_depend_on_values():
    def counts(v):
        return v * A.keep(v > 0).nnz + sa.unique(v.round()).shape[0]

    compiled = torch.compile(counts, fullgraph=True, backend="aot_eager")
    for v in torch.randn(3, N) * 2:
        torch.testing.assert_close(compiled(v), v * MASK[:, v > 0].sum() + len(v.round().unique()))


def test_a_pattern_that_differs_across_a_mapped_axis_must_stay_in_one_function():
    f, vs = lambda v: A.keep(v > 0) @ v, torch.randn(3, N)
    with pytest.raises(sa.SparsaError, match=r"sa\.jit"):
        torch.func.vmap(f)(vs)
    torch.testing.assert_close(torch.func.vmap(sa.jit(f))(vs), vs.relu() @ DENSE.T)


def test_an_exported_program_has_its_own_constants():
    B, (w, x) = A.copy(), operands()
    module = torch.export.export(Wrapped(lambda w, x: B @ x + (B * 1) @ x), (w, x)).module()
    B.values[:] = 0
    torch.testing.assert_close(module(w, x), 2 * DENSE @ x)
