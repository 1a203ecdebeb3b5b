import copy
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import sparsa as sa
from sparsa import heuristics
from sparsa.torch import Embedding, optim, optimize, racing, report, writes
from sparsa.torch.capturing import model_weights, part_programs

IDS = torch.tensor([[1, 0, 4], [2, 2, 9]])


@pytest.fixture(autouse=True)
def the_last_rival_wins(monkeypatch):
    """The choice must not depend on the machine's speed."""
    torch.manual_seed(0)
    monkeypatch.setattr(racing, "race", lambda forwards, call: [2.0, 1.0])
    monkeypatch.setattr(heuristics, "ESTIMATED_BATCHES", (8,))  # plans for other sizes would only take time here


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
    assert actions(fast) == {"Chain": "fused", "embedding": "fused"} and isinstance(fast, Chain) and model.training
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
    assert actions(fast) == {"Chain": "fused", "embedding": "fused"}


def test_a_whole_model_and_its_report():
    model = Ranker().eval()
    fast = optimize(model, (IDS,), seconds=0)
    assert_close(fast(IDS.repeat(2, 1)), model(IDS.repeat(2, 1)))
    layers = {"layers.0": "sparse", "layers.3": "sparse", "layers.4": "fused", "unused": "kept"}
    fused = dict.fromkeys(["chain", "chain.embedding", "bag", "layers"], "fused")
    assert actions(fast) == {"Ranker": "kept"} | fused | layers
    for words in "control flow", "90% zeros", "one program", "does not call it":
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


def pruned_model():
    model = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 32), nn.BatchNorm1d(3)).eval()
    model[1].weight.data *= torch.rand(32, 32) < 0.1
    return model


def train(model, optimizer):
    for ids in IDS, 9 - IDS, IDS[:1]:
        optimizer.zero_grad()
        model.train()(ids).pow(3).mean().backward()
        optimizer.step()
    model.eval()


def assert_follows(fast, model):
    """The copy goes first, since a call of the model could bring something up to date."""
    assert_close(fast(IDS), model(IDS), rtol=1e-4, atol=1e-4)


class Scaled(nn.Module):
    factor = 2.0

    def forward(self, weight):
        return weight * self.factor


CHANGES = {
    "fused optimizer": lambda m: train(m, torch.optim.AdamW(m.parameters(), 0.1, fused=True)),
    "data": lambda m: [p.data.neg_() for p in m.parameters()],
    "a zero": lambda m: m[1].weight.data.view(-1)[m[1].weight.abs().argmin()].fill_(5),
    "numpy": lambda m: [np.negative(array := p.detach().numpy(), out=array) for p in m.parameters()],
    "new data": lambda m: [setattr(p, "data", p.flip(0)) for p in m.parameters()],
    "a view as data": lambda m: setattr(m[1].weight, "data", m[1].weight.data.T),
    "rebinding": lambda m: [setattr(layer, "weight", nn.Parameter(layer.weight * 2)) for layer in m],
    "no bias": lambda m: setattr(m[1], "bias", None),
    "a buffer": lambda m: setattr(m[2], "running_mean", torch.ones(3)),
    "assign": lambda m: m.load_state_dict(pruned_model().state_dict(), assign=True),
    "cast": lambda m: m.double(),
    "shared memory": lambda m: m.share_memory(),
    "prune": lambda m: [prune.random_unstructured(layer, "weight", 0.5) for layer in m],
    "parametrize": lambda m: [parametrize.register_parametrization(layer, "weight", Scaled()) for layer in m],
    "spectral norm": lambda m: nn.utils.spectral_norm(m[1]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_copy_follows_the_models_weights(name):
    model = pruned_model()
    copies = [optimize(model, IDS, seconds=0) for _ in range(2 if name == "data" else 1)]
    assert actions(copies[0])["1"] == "sparse"
    for change in CHANGES[name], CHANGES["data"], CHANGES["fused optimizer"]:
        change(model)
        for fast in copies:
            with torch.inference_mode():
                assert_follows(fast, model)


@pytest.mark.parametrize("kind", [prune.L1Unstructured, Scaled])
def test_computed_weights_are_followed_until_they_are_made_permanent(kind):
    model = pruned_model()
    for layer in model[:2]:
        if kind is Scaled:
            parametrize.register_parametrization(layer, "weight", Scaled())
        else:
            kind.apply(layer, "weight", 0.5)
    fast = optimize(model, IDS, seconds=0)
    train(model, torch.optim.SGD(model.parameters(), 0.1, fused=True))
    assert_follows(fast, model)
    if kind is Scaled:
        model[1].parametrizations.weight[0].factor = 3.0
    else:
        model[1].weight_mask.data[0] = 0
    assert_follows(fast, model)
    for layer in model[:2]:
        (parametrize.remove_parametrizations if kind is Scaled else prune.remove)(layer, "weight")
    CHANGES["data"](model)
    assert_follows(fast, model)


def test_sparsas_optimizers_are_followed():
    model = pruned_model()
    model[0] = Embedding(10, 32)
    fast, optimizer = optimize(model, IDS, seconds=0), optim.AdamW(model.parameters(), 0.1)
    for _ in range(2):
        train(model, optimizer)
        assert_close(fast[0](torch.arange(10)), model[0](torch.arange(10)))
        assert_follows(fast, model)
    later = optimize(model, IDS, seconds=0)
    assert actions(later)["Sequential"] == "fused"
    for form in fast, later:
        assert_follows(form, model.double())
    model = pruned_model()
    fast, optimizer = optimize(model, IDS, seconds=0), sa.optim.SGD([sa.Parameter(model[1].weight.detach())], 0.1)
    for _ in range(2):
        before = fast(IDS)
        optimizer.step([np.ones((32, 32), np.float32)])
        assert_follows(fast, model)
        assert not torch.allclose(before, fast(IDS))


@pytest.mark.parametrize("owner", ["torch", "numpy"])
def test_an_array_that_was_kept_may_be_written_at_any_time(owner):
    model = pruned_model()
    array = model[1].weight.detach().numpy()
    if owner == "numpy":
        model[1].weight.data = torch.from_numpy(array := array.copy())
    fast = optimize(model, IDS, seconds=0)
    assert "rereads" in str(report(fast))
    for rows in array, array[3:5], array[-1, -1:]:
        rows[:] = np.where(rows, -rows, 0 if rows is array else 1)
        assert_follows(fast, model)


def test_unchanged_weights_are_not_read_again(tmp_path, monkeypatch):
    model, tied = pruned_model(), nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 10))
    tied[1].weight = tied[0].weight
    torch.save(model.state_dict(), tmp_path / "weights")
    if os.path.exists("/proc/self/maps"):
        model.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    others = tied.state_dict(), tied(IDS)
    copies = optimize(model, IDS, seconds=0), optimize(model, IDS, seconds=0), optimize(tied, IDS, "int8", seconds=0)
    monkeypatch.setattr(model_weights, "pack_weights", None)
    model[1].weight.detach().numpy().sum()
    for _ in range(2):
        for form in *copies, model:
            form(IDS)
        monkeypatch.setattr(writes, "_checksum", None)
    assert others
    monkeypatch.undo()
    CHANGES["data"](model)
    assert_follows(copies[0], model)


def test_a_compiled_copy_follows_too():
    model = pruned_model()
    fast = torch.compile(optimize(model, IDS, seconds=0), backend="eager")
    for change in "fused optimizer", "rebinding":
        CHANGES[change](model)
        assert_follows(fast, model)


def test_the_model_keeps_its_weights_when_the_copy_gets_others():
    model = pruned_model()
    expected, fast = model(IDS), optimize(model, IDS, seconds=0)
    prune.identity(fast.double()[1], "weight")
    assert_close((fast(IDS), model(IDS)), (expected.double(), expected))


def test_int8_and_layers_that_stay(monkeypatch):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 8, bias=False)), torch.randn(2, 5, 64)
    fast = optimize(model, x, quantize="int8", seconds=0)
    assert actions(fast) == {"Sequential": "fused", "0": "int8", "2": "int8"}
    assert 0 < (fast(x) - model(x)).abs().max() < 0.02
    assert_close(torch.autograd.grad(fast(x.requires_grad_()).sum(), x), torch.autograd.grad(model(x).sum(), x))
    monkeypatch.setattr(racing, "race", lambda forwards, call: [1.0, 1.0])
    same = optimize(model, x, quantize="int8", seconds=0)
    assert set(actions(same).values()) == {"kept"} and "PyTorch" in report(same)[0].reason
    assert torch.equal(same(x), model(x))


def test_each_kind_of_layer_is_tuned_once(monkeypatch):
    class Masked(nn.Module):
        def forward(self, weight):
            return weight * (weight.abs() > 0.2)

    tuned = []
    monkeypatch.setattr(part_programs, "tune_weights", lambda *given: tuned.append(given[-1]))
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 4)), torch.randn(3, 16)
    model[1].load_state_dict(model[0].state_dict())
    for layer in model:
        parametrize.register_parametrization(layer, "weight", Masked())
    model[2].register_forward_hook(lambda module, inputs, output: output + 1)
    fast = optimize(model, {"input": x}, seconds=9)
    assert tuned == [8, 1] and list(actions(fast).values()) == ["kept", "sparse", "sparse", "sparse"]
    assert "has a hook" in report(fast)[0].reason and "as measured on 0" in report(fast)[2].reason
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


SCALE, SETTINGS, SHIFT = 2.0, {"nested": [SimpleNamespace(power=1)]}, torch.ones(4)


def scaled(x):
    return x * SCALE


def surrounded():
    """A model whose forward reads all kinds of things, and a function that rebinds its closure."""
    offset, array = 0.0, np.ones(1)

    class Surrounded(Chain):
        gain = 1.0

        def forward(self, ids):
            x = scaled(self.embedding(ids)) ** SETTINGS["nested"][0].power + SHIFT.exp() + offset + float(array[0])
            x = x * self.gain * self.config.inner.scale * self.plain.item() * int(os.environ.get("TEST_GAIN", "1"))
            return x + torch.ones(1, dtype=next(self.parameters()).dtype) / 3 + sum(p.sum() for p in self.parameters())

    def rebind():
        nonlocal offset
        offset = 1.0

    model = Surrounded()
    model.config, model.plain = SimpleNamespace(inner=SimpleNamespace(scale=1.0)), torch.ones(())
    return model, rebind, array


def test_whatever_forward_reads_may_change(monkeypatch):
    model, rebind, array = surrounded()
    monkeypatch.setitem(globals(), "SHIFT", torch.ones(4))
    for change in [
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda: monkeypatch.setattr(SETTINGS["nested"][0], "power", 2),
        lambda: SHIFT.data.zero_(),
        rebind,
        lambda: array.fill(4),
        lambda: setattr(type(model), "gain", 2.0),
        lambda: [setattr(form.config.inner, "scale", 5.0) for form in (model, fast)],  # noqa: B023
        lambda: model.plain.fill_(0.5),
        lambda: monkeypatch.setenv("TEST_GAIN", "2"),
        lambda: model.embedding.weight.data.neg_(),
        lambda: model.double(),
    ]:
        fast, before = optimize(model, IDS), model(IDS)
        assert actions(fast)["Surrounded"] == "fused" and fast.forward.__self__._snapshot.is_current()
        change()
        assert_close(fast(IDS), model(IDS), rtol=1e-12 if before.dtype != model(IDS).dtype else 1e-5, atol=1e-5)
        assert not torch.equal(before, model(IDS))


def test_a_forward_that_changes_its_surroundings_is_kept():
    calls = []

    class Logging(Chain):
        def forward(self, ids):
            calls.append(1)
            return self.embedding(ids) * 2

    assert actions(optimize(Logging(), IDS)) == {"Logging": "kept", "embedding": "fused"}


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
    fast, calls, original = optimize(model, x, seconds=0), [], part_programs.PartProgram.run
    monkeypatch.setattr(part_programs.PartProgram, "run", lambda *given: calls.append(original(*given)))
    layers = {name.rpartition(".")[2]: action for name, action in actions(fast).items()}
    assert [layers[name] for name in ("TransformerEncoder", "self_attn", "linear1")] == ["fused", "fused", "sparse"]
    with torch.no_grad():
        for keywords in {}, {"mask": torch.ones(3, 3).triu(1).bool()}:  # the whole, and then just the pruned layer
            assert_close(fast(x, **keywords), model(x, **keywords))
        assert len(calls) == 2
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
