import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import sparsa as sa
from sparsa.torch import Embedding, linear, optimize, report

IDS = torch.tensor([[1, 0, 4], [2, 2, 9]])


@pytest.fixture(autouse=True)
def the_last_rival_wins(monkeypatch):
    """The choice must not depend on the machine's speed."""
    torch.manual_seed(0)
    monkeypatch.setattr(linear, "_race", lambda calls: [(call(), 1 / n)[1] for n, call in enumerate(calls, 1)])


def actions(module):
    return {decision.name: decision.action for decision in report(module)}


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)

    def forward(self, ids, scale=None):
        x = self.embedding(ids)
        x = x + x
        return x * x if scale is None else x * scale


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.chain, self.bag = Chain(), nn.EmbeddingBag(10, 4)
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 32), nn.Linear(32, 2))
        self.unused = nn.Linear(2, 2)
        prune.l1_unstructured(self.layers[0], "weight", 0.8)
        prune.l1_unstructured(self.layers[3], "weight", 0.9)

    def forward(self, ids):
        if ids.max() > 100:
            return None
        return {"scores": self.layers(torch.cat([self.chain(ids).sum(1), self.bag(ids)], 1))}


def test_a_chain_serves_other_sizes_types_and_arguments():
    model = Chain()
    fast = optimize(model, IDS)
    assert actions(fast) == {"Chain": "fused"} and isinstance(fast, Chain) and model.training
    before = sa.stats()["compiles"]
    assert_close(fast(IDS.repeat(3, 1)), model(IDS.repeat(3, 1)))
    assert sa.stats()["compiles"] == before
    for arguments in (IDS[0].int(),), (IDS.T,), (IDS[:0],), (IDS[0, 0],), (IDS, 3.0):
        assert_close(fast(*arguments), model(*arguments))
    assert_close(fast(ids=IDS), model(IDS))
    with pytest.raises(IndexError):
        fast(IDS + 1)
    with pytest.raises(RuntimeError, match="indices"):
        fast(IDS.float())
    assert actions(fast) == {"Chain": "fused"}


def test_a_whole_model_and_its_report():
    model = Ranker().eval()
    fast = optimize(model, (IDS,), seconds=0)
    assert_close(fast(IDS.repeat(2, 1)), model(IDS.repeat(2, 1)))
    layers = {"layers.0": "sparse", "layers.3": "sparse", "layers.4": "kept", "unused": "kept"}
    assert actions(fast) == {"Ranker": "kept", "chain": "fused", "bag": "fused"} | layers
    for words in "control flow", "90% zeros", "only 0% of its weights", "does not call it":
        assert words in str(report(fast))
    assert prune.is_pruned(model) and all(p.requires_grad for p in model.parameters())
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), optimize(fast, IDS, seconds=0):
        assert_close(other(IDS), model(IDS))


def test_changed_weights_are_never_stale():
    model, other = Ranker().eval(), Ranker().eval()
    for layer in model.layers[0], model.layers[3], other.layers[0], other.layers[3]:
        prune.remove(layer, "weight")
    fast = optimize(model, IDS, seconds=0)
    model.load_state_dict(other.state_dict())
    assert_close(fast(IDS), other(IDS))
    fresh = optimize(Ranker(), IDS, seconds=0)
    fast.load_state_dict(fresh.state_dict(), assign=True)
    assert_close(fast(IDS), fresh(IDS))
    assert_close(fast.double()(IDS), fresh.double()(IDS))


def test_int8_and_layers_that_stay(monkeypatch):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 8, bias=False)), torch.randn(2, 5, 64)
    fast = optimize(model, x, quantize="int8", seconds=0)
    assert actions(fast) == {"0": "int8", "2": "int8"}
    assert 0 < (fast(x) - model(x)).abs().max() < 0.02
    assert_close(torch.autograd.grad(fast(x.requires_grad_()).sum(), x), torch.autograd.grad(model(x).sum(), x))
    monkeypatch.setattr(linear, "_race", lambda calls: [1.0] * len(calls))
    same = optimize(model, x, quantize="int8", seconds=0)
    assert type(same[0]) is nn.Linear and torch.equal(same(x), model(x)) and "PyTorch" in report(same)[0].reason


def test_each_kind_of_layer_is_tuned_once(monkeypatch):
    class Masked(nn.Module):
        def forward(self, weight):
            return weight * (weight.abs() > 0.2)

    tuned = []
    monkeypatch.setattr(sa, "tune", lambda layer, x, seconds, progress: tuned.append(seconds))
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)), torch.randn(3, 16)
    model[1].load_state_dict(model[0].state_dict())
    for layer in model:
        parametrize.register_parametrization(layer, "weight", Masked())
    model[2].register_forward_hook(lambda module, inputs, output: output + 1)
    fast = optimize(model, {"input": x}, seconds=4)
    assert tuned == [2, 2] and set(actions(fast).values()) == {"sparse"}
    assert_close(fast(x), model(x))


class Counting(Chain):
    calls = 0

    def forward(self, ids):
        self.calls += 1
        return self.embedding(ids) * self.calls


class Accumulating(Chain):
    def forward(self, ids):
        return torch.zeros(10, 4).index_add_(0, ids[0], self.embedding(ids[1])) + torch.ones(ids.size(1), 1).sum()


class Suspicious(Chain):
    def forward(self, ids):
        return self.embedding(ids) * (2 if isinstance(ids, torch.Tensor) else 3)


@pytest.mark.parametrize(("kind", "action"), [(Counting, "kept"), (Accumulating, "fused"), (Suspicious, "kept")])
def test_what_tracing_would_get_wrong(kind, action):
    model = kind()
    fast = optimize(model, IDS)
    model.calls = getattr(fast, "calls", 0)
    for _ in range(2):
        assert_close(fast(IDS), model(IDS))
    assert actions(fast)[kind.__name__] == action


class Configured(Chain):
    def __init__(self):
        super().__init__()
        self.dropout, self.scale, self.config = nn.Dropout(), 2.0, SimpleNamespace(shift=1.0)
        self.register_parameter("bias", None)

    def forward(self, ids):
        x = self.dropout(self.embedding(ids)) * self.scale + self.config.shift
        return x if self.bias is None else x + self.bias


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.dropout.train(),
        lambda model: setattr(model, "scale", torch.arange(4.0)),
        lambda model: setattr(model.config, "shift", 5.0),
        lambda model: setattr(model, "bias", nn.Parameter(torch.ones(4))),
        lambda model: setattr(model, "embedding", nn.Embedding.from_pretrained(torch.ones(10, 4))),
        lambda model: setattr(model.embedding, "weight", nn.Parameter(model.embedding.weight[:, :2], False)),
        lambda model: model.embedding.register_forward_hook(lambda module, inputs, output: -output),
    ],
)
def test_a_change_after_optimizing_takes_effect(change):
    model, outputs = Configured().eval(), []
    fast = optimize(model, IDS)
    for form in fast, copy.deepcopy(fast), model:
        form(IDS)
        change(form)
        torch.manual_seed(0)
        outputs.append(form(IDS))
    assert_close(outputs[:2], outputs[2:] * 2)


def test_a_copy_is_fused_too(monkeypatch):
    model = Chain()
    expected, fast = model(IDS), optimize(model, IDS)
    other = pickle.loads(pickle.dumps(fast))
    other(IDS)
    monkeypatch.setattr(nn.Embedding, "forward", None)
    assert_close([fast.train().eval()(IDS), other(IDS)], [expected] * 2)


class Updating(Chain):
    def forward(self, ids, total):
        count = rows = ids.size(0)
        count += 1
        total += self.embedding(ids).sum(0) * count / rows
        return total


def test_an_argument_is_updated_in_place():
    model, totals = Updating(), torch.zeros(2, 3, 4)
    fast = optimize(model, (IDS, totals[0]))
    with torch.no_grad():
        fast(IDS, totals[0]), model(IDS, totals[1])
    assert_close(totals[0], totals[1])
    assert actions(fast)["Updating"] == "fused"


def test_a_buffer_that_counts_sees_one_call():
    class Counted(Chain):
        def forward(self, ids):
            self.seen.add_(1)
            return self.embedding(ids) * 2

    (model := Counted()).register_buffer("seen", torch.zeros(()))
    assert actions(optimize(model, IDS)) == {"Counted": "kept", "embedding": "fused"} and model.seen == 1


def test_pruning_a_head_leaves_the_table_that_it_is_tied_to():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    prune.l1_unstructured(model[1], "weight", 0.7)
    assert_close(optimize(model, IDS, seconds=0)(IDS), model(IDS))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_layers_of_pytorchs_transformer_really_run(monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    prune.remove(prune.l1_unstructured(model.layers[0].linear1, "weight", 0.9), "weight")
    x, padding = torch.randn(2, 3, 8), IDS == 9
    fast, calls, original = optimize(model, x, seconds=0), [], sa.nn.Linear.__call__
    monkeypatch.setattr(sa.nn.Linear, "__call__", lambda *given: calls.append(1) or original(*given))
    with torch.no_grad():
        assert_close(fast(x), model(x))
        assert len(calls) == 1
        assert_close(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("record", [torch.jit.trace, lambda model, ids: torch.export.export(model, (ids,)).module()])
def test_tracing_the_copy_bakes_in_no_result(record):
    model = nn.Sequential(Chain(), prune.l1_unstructured(nn.Linear(4, 10), "weight", 0.7))
    assert_close(record(optimize(model, IDS, seconds=0), IDS)(9 - IDS), model(9 - IDS))


def test_hooks_still_run():
    model = Chain()
    model.embedding = Embedding(10, 4)
    model.embedding.register_forward_hook(lambda module, inputs, output: output + 1)
    fast = optimize(model, IDS)
    assert_close(fast(IDS), model(IDS))
    assert actions(fast)["embedding"] == "fused"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: optimize(len, IDS), "torch.nn.Module"),
        (lambda: optimize(Chain(), 3), "example_inputs"),
        (lambda: optimize(Chain(), IDS, "int4"), "quantize"),
        (lambda: optimize(Chain(), IDS, seconds=-1), "seconds"),
        (lambda: report(Chain()), "optimize"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(sa.SparsaError, match=words):
        call()
