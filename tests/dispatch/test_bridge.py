"""Autograd knows every tensor that a call depends on. A gradient is PyTorch's, or the call raises."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsa as sa

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def parameter(*values):
    return torch.nn.Parameter(torch.tensor(values if len(values) > 1 else values[0]))


def ones(size=2):
    return torch.ones(size, requires_grad=True)


def gradients(result, *leaves):
    return torch.autograd.grad(result.square().sum(), leaves)


def test_a_captured_scalar_parameter():
    k = parameter(3.0)
    jitted = sa.jit(lambda u: u * k + (k * u.astype("float64")).astype("float32"))
    for _ in range(2):
        u = ones().to(k.dtype)
        assert_close((jitted(u), gradients(jitted(u), k)), (2 * u * k, gradients(2 * u * k, k)))
        with torch.no_grad():
            k.mul_(2)
    k.data = k.data.double()
    assert jitted(ones()).dtype == torch.float64
    assert_close(gradients(sa.scan(lambda c, _: (c * k, None), torch.ones(2).double(), length=2)[0], k), (8 * k**3,))


BUILDERS = {
    "with_values": lambda w: sa.eye(2, dtype="float32").with_values(w),
    "padded": lambda w: sa.from_coo([[0, 1], [0, 1]], shape=(3, 2), format="ell").with_values(w)[:2],
    "unsorted": lambda w: sa.from_coo([[1, 0], [1, 0]], w.flip(0), shape=(2, 2)),
    "from_csr": lambda w: sa.from_csr([0, 1, 2], [0, 1], w, shape=(2, 2)).T,
    "diags": lambda w: sa.diags(w),
    "several diagonals": lambda w: sa.diags([w, 0.0], [0, 1], format="csr"),
    "dense": lambda w: sa.asarray(torch.diag(w), "coo").copy(),
}


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_matrix_built_from_captured_weights(builder):
    w, u = parameter(3.0, 4.0), ones()
    function = lambda u: BUILDERS[builder](w) @ u  # noqa: E731
    jitted = sa.jit(function)
    for _ in range(2):
        for ours in function(u), jitted(u):
            assert_close((ours, gradients(ours, w, u)), (w * u, gradients(w * u, w, u)))
        w.data += 1


def test_a_laplacian_built_with_diags():
    w, x = torch.tensor([1.0, 3, 2], requires_grad=True), torch.tensor([1.0, 2])
    matrix = sa.from_coo([[0, 0, 1], [0, 1, 1]], w, shape=(2, 2))
    (((sa.diags(matrix.sum(axis=1)) - matrix) @ x) * x).sum().backward()
    assert w.grad.tolist() == [0, -1, 0]


def test_pytorchs_operators_on_captured_tensors_run_at_each_call():
    torch.manual_seed(0)
    layer, flag, traces = torch.nn.Linear(2, 3), torch.tensor(True), []

    def function(x):
        traces.append(None)
        with torch.no_grad():
            scale = layer.weight.norm()
        return x @ layer.weight.T * scale + (layer.bias.exp() if flag else layer.bias)

    jitted, x = sa.jit(function), ones()
    with torch.no_grad():
        jitted(x)
    for turn in range(4):
        count, ours, leaves = len(traces), jitted(x), (x, *layer.parameters())
        assert len(traces) - count == (turn in (0, 3))
        assert_close((ours, gradients(ours, *leaves)), (function(x), gradients(function(x), *leaves)))
        layer.weight.data *= 2
        flag.fill_(turn < 2)
    noisy = sa.jit(lambda x: x + torch.rand(2))
    assert not torch.equal(noisy(x), noisy(x))


def test_a_module_that_is_switched_thawed_or_given_another_parameter():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = parameter(2.0, 2.0).requires_grad_(False)

        def forward(self, x):
            return (sa.dropout(x, 0.5, 1) if self.training else x) * self.w

    model = torch.nn.Sequential(Scaled())
    jitted, x = sa.jit(lambda x: model(x)), torch.ones(25, 2)
    assert set(jitted(x).ravel().tolist()) == {0, 4}
    model.eval().requires_grad_(True)
    assert gradients(jitted(x), model[0].w)[0].tolist() == [100, 100]
    model[0].w = parameter(1.0, 3.0)
    assert gradients(jitted(x), model[0].w)[0].tolist() == [50, 150]


def test_both_passes_are_of_one_trace():
    scales, hidden, x = [2.0], {}, ones(1)
    jitted = sa.jit(lambda x: x * scales[0] * eval("hidden.get(0, 1)", {"hidden": hidden}))
    with torch.no_grad():
        jitted(x)
    scales[0] = 7.0
    y = jitted(x)
    scales[0], hidden[0] = 9.0, 5
    y.backward()
    assert x.grad == y == 7


def test_the_backward_pass_may_first_run_for_other_sizes_than_were_traced():
    def function(a, x, rate):
        return sa.scan(lambda c, _: (sa.tanh((a + a.T) @ c) * rate, None), x[1:], length=2)[0], a * a.T

    jitted = sa.jit(function)
    for size, has_backward in (4, False), (7, True), (3, True):
        weights = torch.rand(size, size, dtype=torch.float64).triu(-1).requires_grad_()
        x, rate = torch.rand(size + 1, dtype=torch.float64, requires_grad=True), parameter(0.5).double()
        last, product = jitted(sa.asarray(weights, "csr"), x, rate)
        if has_backward:
            a = weights * (weights != 0)
            step = lambda c: torch.tanh((a + a.T) @ c) * rate  # noqa: B023, E731
            theirs = step(step(x[1:])).sum() + (a * a.T).sum()
            assert_close(*(gradients(total, weights, x, rate) for total in (last.sum() + product.sum(), theirs)))


def scale(value):
    value *= 5


def step(value):
    sa.optim.SGD([value if isinstance(value, sa.Parameter) else sa.Parameter(value)], lr=1).step([np.ones(2, "f")])


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize(
    ("make", "wrap", "change"),
    [
        (lambda: torch.ones(2), sa.eye(2).with_values, lambda v, _: v.mul_(5)),
        (lambda: torch.ones(2), sa.eye(2).with_values, lambda _, operand: scale(operand)),
        (lambda: np.ones(2, "f"), sa.eye(2).with_values, lambda v, _: v.fill(5)),
        (lambda: np.ones(2, "f"), lambda v: v, lambda v, _: scale(v)),
        (lambda: np.ones(2, "f"), lambda v: v, lambda v, _: step(v)),
        (lambda: torch.ones(2), lambda v: v, lambda v, _: step(v)),
        (lambda: np.ones(2, "f"), sa.Parameter, lambda _, operand: step(operand)),
    ],
)
def test_a_change_in_place_before_the_backward_pass_raises(make, wrap, change, is_captured):
    operand, x = wrap(values := make()), ones()
    function = sa.jit(lambda x: sa.sum(sa.matmul(operand, x))) if is_captured else lambda x: sa.matmul(operand, x).sum()
    function(x).backward()
    loss = function(x)
    change(values, operand)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_change_to_one_element_of_a_large_array_is_noticed():
    table = np.ones((300, 70), "f")
    for place in (0, 0), (150, 33), (299, 69):
        loss = sa.matmul(table[:, ::-1], ones(70)).sum()
        table[place] *= -1
        with pytest.raises(sa.SparsaError, match=r"array of shape \(300, 70\)"):
            loss.backward()


def test_what_the_backward_pass_does_not_read_may_change_and_is_not_kept():
    x, shift = ones(), np.ones(2, "f")
    hidden = x * 3
    loss, reference = sa.jit(lambda h, s: sa.sum(h[[1, 1]] + s))(hidden, shift), weakref.ref(hidden.untyped_storage())
    hidden += 1
    shift += 1
    del hidden
    gc.collect()
    assert reference() is None
    loss.backward()
    assert x.grad.tolist() == [0, 6]


def test_operators_in_place_are_recorded():
    def function(y, k):
        y *= k
        y += y * 2
        return y + 1

    k, x = parameter(3.0), ones()
    results = [(f(y := x * 2, k), y) for f in (sa.jit(function), function)]
    assert_close(*((result, y, gradients(result * y, x, k)) for result, y in results))
    turned = (matrix := sa.eye(2, dtype="float32")).T
    matrix *= k
    matrix *= x
    assert_close(gradients(turned @ x, k, x), gradients(k * x * x, k, x))
    learned = sa.eye(2).with_values(x)
    with pytest.raises(RuntimeError, match="leaf"):
        learned *= 2
    with torch.no_grad():
        learned *= 2
    assert x.tolist() == [2, 2]


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda module: module.double()])
@pytest.mark.parametrize(
    "build",
    [
        sa.eye(3).with_values,
        sa.eye(3, format="bsr(1,1)").T.with_values,
        lambda w: sa.from_coo([[2, 1, 0], [0, 1, 2]], w, shape=(3, 3), format="ell"),
        sa.diags,
    ],
)
def test_a_module_with_learned_edge_weights(duplicate, build):
    module = torch.nn.Module()
    module.w = parameter(1.0, 2.0, 3.0)
    module.A = build(module.w)
    twin = duplicate(module)
    optimizer = torch.optim.SGD(twin.parameters(), lr=1)
    for total in 6, 3:
        optimizer.zero_grad()
        (loss := (twin.A @ torch.ones(3, dtype=twin.w.dtype)).sum()).backward()
        assert loss == total and loss.dtype == twin.w.dtype and twin.w.grad.tolist() == [1, 1, 1]
        optimizer.step()
    assert twin is module or (module.w.grad is None and module.A.sum() == 6)


def test_a_sparse_parameter_is_followed_from_step_to_step():
    weight = torch.nn.Parameter(torch.eye(2).to_sparse())
    matrix = sa.asarray(weight)
    for total in 2, 4:
        assert (loss := matrix.sum()) == total
        assert torch.autograd.grad(loss, weight)[0].to_dense().tolist() == [[1, 0], [0, 1]]
        with torch.no_grad():
            weight *= 2


def test_no_grad_inside_a_traced_function_is_not_ignored():
    @sa.jit
    def function(x):
        with torch.no_grad():
            scale = sa.sum(x)
        return x * scale

    with torch.no_grad():
        assert function(ones()).tolist() == [2, 2]
    with pytest.raises(TypeError, match="stop_gradient"):
        function(ones()).sum().backward()


def test_stop_gradient_outside_a_trace():
    x = ones()
    stopped, matrix = sa.stop_gradient((x, sa.eye(2).with_values(x)))
    assert torch.autograd.grad(sa.sum(matrix @ (stopped * x)), x)[0].tolist() == [1, 1]


def test_numpy_does_not_drop_a_gradient_silently():
    with pytest.raises(TypeError, match="detach"):
        np.asarray(sa.asarray(ones()))
    with pytest.raises(TypeError, match=r"torch\.stack"):
        sa.from_coo([[0, 1]], [*ones()], shape=(2,))
