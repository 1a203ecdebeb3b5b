import tomllib
from pathlib import Path
from pkgutil import resolve_name

import drawing_graph_programs
import drawing_torch_programs
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sparsa as sa
import sparsa.torch
from sparsa.torch.fusing.regions import Region

_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
BACKEND = resolve_name(_PROJECT["entry-points"]["torch_dynamo_backends"]["sparsa"])
SOURCES, TARGETS = torch.tensor([0, 3, 3, 1, 4, 0, 3]), torch.tensor([2, 2, 2, 0, 1, 0, 4])
IDS = torch.tensor([[1, 0, 4], [2, 2, 0]])


def floats(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def check(function, *arguments, fused=1, **options):
    """Compares results, gradients and changes to the arguments with eager PyTorch's. Gives the new decisions."""
    torch.compiler.reset()
    start, outcomes = len(sparsa.torch.report()), []
    for form in torch.compile(function, backend=BACKEND, fullgraph=True, **options), function:
        given = [argument.detach().clone().requires_grad_(argument.requires_grad) for argument in arguments]
        torch.manual_seed(0)
        results = results if isinstance(results := form(*given), tuple) else (results,)
        losses = [(r * floats(*r.shape, seed=5).detach()).sum() for r in results if r.requires_grad]
        if losses:
            sum(losses).backward()
        gradients = [None if g.grad is None else g.grad.to_dense() for g in given]
        outcomes.append((results, [r.requires_grad for r in results], given, gradients))
    assert_close(*outcomes)
    decisions = sparsa.torch.Report(sparsa.torch.report()[start:])
    assert sum(decision.action == "fused" for decision in decisions) == fused, decisions
    assert "PyTorch ran a call" not in str(decisions)
    return decisions


def by_index_add(x, weights, sources, targets):
    out = x.new_zeros(x.size(0), x.size(1))
    out.index_add_(0, targets, x[sources] * weights.unsqueeze(-1))
    return out


def by_scatter_add(x, weights, sources, targets):
    messages = weights.view(-1, 1) * x.index_select(0, sources)
    index = targets.view(-1, 1).expand_as(messages)
    return messages.new_zeros((x.shape[0], messages.shape[1])).scatter_add_(0, index, messages)


def by_index_put(x, weights, sources, targets):
    messages = torch.gather(x, 0, sources[:, None].expand(-1, x.shape[1])) * weights[:, None]
    return torch.zeros_like(x).index_put((targets,), messages, accumulate=True)


@pytest.mark.parametrize("function", [by_index_add, by_scatter_add, by_index_put])
@pytest.mark.parametrize("dynamic", [False, True])
def test_message_passing_is_one_kernel(function, dynamic, monkeypatch):
    calls, original = [], Region._on_tensors
    monkeypatch.setattr(Region, "_on_tensors", lambda *given: calls.append(given) or original(*given))
    check(function, floats(5, 3), floats(7, seed=1), SOURCES, TARGETS, dynamic=dynamic)
    ((region, inputs),) = calls
    assert len(region.program.explain(*inputs).kernels) == 1


def test_ties_are_counted_only_in_the_backward_pass(monkeypatch):
    calls, original = [], Region._on_tensors
    monkeypatch.setattr(Region, "_on_tensors", lambda *given: calls.append(given) or original(*given))
    check(reduced("amax", False), floats(5, 3))
    ((region, inputs),) = calls
    assert "surrogate" not in str(region.program.explain(*inputs))


def test_other_sizes_compile_no_kernel():
    torch.compiler.reset()
    compiled = torch.compile(by_index_add, backend=BACKEND, dynamic=True)
    for nodes, edges in (5, 9), (8, 20):
        before = sa.stats()["compiles"]
        given = floats(nodes, 4), floats(edges), torch.arange(edges) % nodes, torch.arange(edges) // 3
        assert_close(compiled(*given), by_index_add(*given))
    assert sa.stats()["compiles"] == before


def reduced(how, include_self):
    def function(x):
        index = TARGETS[:, None].expand(-1, 3)
        return (x * 2).scatter_reduce(0, index, x[SOURCES].sin(), how, include_self=include_self)

    return function


CHAINS = {
    "padding": lambda x: F.embedding(IDS, x, padding_idx=-1).tanh().sum(1),
    "bag": lambda x: F.embedding_bag(SOURCES, x, torch.tensor([0, 3, 3]), padding_idx=3).relu(),
    "weighted bag": lambda x: F.embedding_bag(IDS, x, mode="sum", per_sample_weights=x[:2] * 2),
    "largest of a bag": lambda x: F.embedding_bag(
        SOURCES, x, torch.tensor([0, 2, 7]), mode="max", include_last_offset=True
    ),
    "gather": lambda x: x.gather(-1, IDS.T.contiguous().repeat(2, 1)[:5] % 3),
    "scatter": lambda x: torch.ones(5, 3, dtype=x.dtype).scatter_add(0, IDS, x[:2]),
    "two indices": lambda x: x[SOURCES, TARGETS % 3] - x[:, IDS[1]].mean(),
    "columns": lambda x: x.index_add(1, IDS[1], x.exp(), alpha=0.5),
    "mean": reduced("mean", False),
    "mean with self": reduced("mean", True),
    "largest": reduced("amax", False),
    "least with self": reduced("amin", True),
    "corners": lambda x: (y := (x - x.detach())[IDS]).relu() + y.abs() + y.clamp(0, 1) + F.leaky_relu(y) + F.elu(y),
    "activations": lambda x: F.gelu(y := x[IDS]) + F.gelu(y, approximate="tanh") + F.softplus(y, 2) + F.silu(y) ** 3,
    "masks": lambda x: torch.where(x[IDS] > 0, 1.0, x[IDS]).masked_fill((IDS == 0)[..., None], -2).where(x[0] < 0, 3),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_matches_pytorch(name):
    check(CHAINS[name], floats(5, 3))


@pytest.mark.parametrize("seed", range(2))
def test_drawn_programs_on_small_integers(seed):
    drawing_torch_programs.check_draw(seed)


@pytest.mark.parametrize(
    "parts",
    [
        ["torch.zeros_like(a).scatter_reduce_(0, j[:, None].expand(-1, 4), b[i], 'amax', include_self=False)"],
        ["a.index_reduce(0, j, b[i], 'amin', include_self=True)"],
        ["F.embedding_bag(i, a, offsets, mode='max', padding_idx=1)"],
        ["a[i]", "a.clamp(b, c) + a.clamp(-1, 1) + F.elu(a) + F.softplus(a, 2, 2)"],
        ["a[i].log()", "torch.where(b > 0, a.abs() + a.relu() + a.clamp(min=0) + torch.maximum(a, c), c)"],
    ],
    ids=["a tie with the ignored value", "a tie with the included value", "bags", "kinks", "NaN on the way"],
)
def test_gradients_at_ties_and_kinks_are_pytorchs(parts):
    drawing_torch_programs.check(parts, range(20), order=2 if "F.elu" in parts[-1] else 1)


def test_types_promote_as_in_pytorch():
    def function(x, scale):
        return x[SOURCES, TARGETS % 2] * TARGETS * scale, SOURCES[TARGETS] / 2, (x > 0)[IDS].sum(0)

    check(function, floats(5, 3, dtype=torch.float32), floats().detach(), fused=3)


def test_numbers_meet_narrow_types_as_in_pytorch():
    def function(small, octets, scale):
        rows = small[SOURCES]
        return rows * 1e5 + rows * scale + (rows + 1000) / 1e5, octets[SOURCES] > -1, (octets > 9)[SOURCES].square()

    check(function, floats(5, 3).detach().half() / 99, torch.arange(5).byte(), torch.tensor(7e4))


def test_an_index_with_no_dimensions_is_a_number():
    check(lambda x, first: x[first, :, TARGETS % 3] * 2, floats(5, 7, 3), torch.tensor(1), fused=0)


def test_an_operand_may_change_before_the_backward_pass():
    def function(x):
        hidden = x @ x.T
        hidden += torch.zeros_like(hidden).index_add(0, TARGETS, hidden[SOURCES].tanh()).softmax(0)
        return hidden

    check(function, floats(5, 3))


def test_an_operand_that_no_gradient_reads_may_change_outside_the_graph():
    torch.compiler.reset()
    gradients = []
    for form in torch.compile(by_index_add, backend=BACKEND), by_index_add:
        x = floats(5, 3)
        result = form(x, floats(7).detach(), SOURCES, TARGETS)
        x.detach().zero_()
        gradients += torch.autograd.grad(result.square().sum(), x)
    assert_close(*gradients)


def test_transforms_get_pytorchs_operators():
    check(lambda x: torch.func.grad(lambda y: y[SOURCES].sin().sum())(x), floats(5, 3).detach())


def test_nothing_moves_past_a_change():
    def function(x, ids):
        before = x[ids] + 1
        x.mul_(2)
        rows = x[ids]
        first = rows[0]
        rows += before
        first[0] = 7
        with torch.no_grad():
            unrecorded = x[ids] * 3
        ids[0] = 1
        return before, rows, first, unrecorded, x[ids]

    check(function, floats(5, 3).detach(), SOURCES, fused=4)


def test_the_rest_is_left_to_pytorch_and_listed():
    def function(x, z):
        hidden = F.dropout(F.linear(x[IDS] * 2, x.repeat(5000, 1)).transpose(0, 1), 0.5).softmax(-1)
        return hidden, F.embedding(IDS, x, sparse=True), z[IDS], x.half()[IDS].cumsum(0), x.to("meta")[IDS].shape[0] * x

    listed = str(check(function, floats(5, 3), floats(5, 3, dtype=torch.complex64).detach(), fused=2))
    for words in "linear", "softmax", "random numbers", "sparse=True", "complex64", "on meta", "test_backend.py, line":
        assert words in listed


def test_ids_mean_what_they_mean_to_pytorch():
    torch.compiler.reset()
    x, compiled = floats(5, 3), torch.compile(lambda x, ids: x[ids] * 2, backend=BACKEND)
    assert_close(compiled(x, -SOURCES), x[-SOURCES] * 2)
    assert "PyTorch ran a call" in sparsa.torch.report()[-1].reason
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x, SOURCES + 1)
    assert_close(compiled(x, SOURCES), x[SOURCES] * 2)


def test_what_fails_to_trace_falls_back():
    decisions = check(lambda x: torch.zeros_like(x).scatter_add(0, IDS, x), floats(5, 3).detach(), fused=0)
    assert "scatter_add" in decisions[0].reason and decisions[0].action == "kept"


def test_a_mistake_points_at_the_callers_line_though_dynamo_wraps_the_tracer():
    check(lambda x: x[IDS] * 2, floats(5, 3))
    with pytest.raises(TypeError, match=r"test_backend\.py"):
        sa.segment_sum(floats(3).detach(), torch.arange(3), torch.tensor([3]))


@pytest.mark.parametrize("seed", range(2))
def test_drawn_message_passing_matches_pytorch(seed):
    drawing_graph_programs.check_draw(seed)
