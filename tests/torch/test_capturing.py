"""Whole models, as `optimize` compiles them from `torch.export`'s graph. PyTorch is the oracle."""

import copy
import dataclasses
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import sparsa as sa
from sparsa import heuristics
from sparsa.torch import EmbeddingBag, optimize, racing, report
from sparsa.torch.capturing.compiled_forward import CompiledCall
from sparsa.torch.capturing.model_function import as_function
from sparsa.torch.capturing.part_programs import PartProgram

WIDTH = 16


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """The classes of the modules whose programs served a call. Every race is won, whatever the machine's speed."""
    torch.manual_seed(0)
    monkeypatch.setattr(racing, "race", lambda forwards, call: [2.0, 1.0])
    monkeypatch.setattr(heuristics, "ESTIMATED_BATCHES", (8,))
    served, run = [], CompiledCall.run

    def noting(self, named):
        served.extend([type(self.captured.module)] if (outcome := run(self, named)) else [])
        return outcome

    monkeypatch.setattr(CompiledCall, "run", noting)
    with torch.no_grad():
        yield served


def pruned(model):
    for module in model.modules():
        for weight in () if isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            weight.mul_(torch.rand_like(weight) < 0.3) if weight.ndim > 1 else weight.normal_()
    return model.eval()


def actions(module):
    return {decision.name: decision.action for decision in report(module)}


def assert_alike(fast, model, *arguments, **keywords):
    assert_close(fast(*arguments, **keywords), model(*arguments, **keywords), rtol=1e-4, atol=1e-4)


class Conv1D(nn.Module):
    """As Hugging Face's, whose weights are in x out."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) / 2), nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight).view(*x.shape[:-1], -1)


@dataclasses.dataclass
class Cache:
    layers: list


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attend, self.out = nn.LayerNorm(WIDTH), Conv1D(WIDTH, 3 * WIDTH), Conv1D(WIDTH, WIDTH)

    def forward(self, x, mask, past):
        q, k, v = (own.unflatten(2, (2, -1)).transpose(1, 2) for own in self.attend(self.norm(x)).split(WIDTH, 2))
        if past is not None:
            past[:] = k, v = [torch.cat([old, new], 2) for old, new in zip(past, (k, v))] or (k, v)
        scores = q @ k.transpose(2, 3) / 3
        weights = (scores if mask is None else scores.masked_fill(mask[:, None, None] == 0, -1e9)).softmax(-1)
        x = x + functional.gelu(self.out((weights @ v).transpose(1, 2).flatten(2)))
        return x


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, WIDTH), nn.Parameter(torch.randn(1, 70, WIDTH))
        self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, 20)

    def forward(self, ids, mask=None, cache=None):
        x = self.words(ids) + self.places[:, : ids.size(1)]
        for number, block in enumerate(self.blocks):
            x = block(x, mask, cache and cache.layers[number])
        return {"logits": self.head(x), "ids": ids}


class Generator(Language):
    def can_generate(self):
        return True

    def generate(self, ids, max_new_tokens, **_):
        cache, tokens = Cache([[] for _ in self.blocks]), [ids]
        for _ in range(max_new_tokens):
            tokens.append(self(tokens[-1], cache=cache)["logits"][:, -1:].argmax(2))
        return torch.cat(tokens, 1), cache.layers


def batch(rows, length):
    return torch.randint(20, (rows, length)), (torch.arange(length) <= torch.randint(length, (rows, 1))).long()


def test_a_transformer_is_one_program_for_every_size(compiled, monkeypatch):
    monkeypatch.setattr(heuristics, "ESTIMATED_BATCHES", (1, 8))
    model = pruned(Language())
    fast = optimize(model, batch(1, 9), seconds=0)
    with_weights = {name or "Language" for name, own in model.named_modules() if list(own.parameters(recurse=False))}
    assert actions(fast).keys() == with_weights
    assert [actions(fast)[name] for name in ("Language", "blocks.0.norm", "blocks.1.out")] == ["fused"] * 2 + ["sparse"]
    _, first, second, _ = fast.forward.calls[0].programs
    assert first.plans is second.plans and inspect.signature(fast.forward) == inspect.signature(model.forward)

    before, sizes = sa.stats(), [(1, 9), (1, 1), (3, 1), (1, 2), (2, 17), (5, 70)]
    for ids, mask in (batch(*size) for size in sizes):
        assert_alike(fast, model, ids, mask=mask)
    model.blocks[1].out.weight.data.neg_()
    assert_alike(fast, model, ids.T.contiguous().T, mask)
    assert compiled == [Language] * (len(sizes) + 1) and fast(ids, mask)["ids"] is ids

    compiled.clear()
    assert_alike(fast, model, ids)
    assert_alike(fast, model, ids, mask.bool())
    hook = fast.blocks[0].register_forward_hook(lambda *_: compiled.append("hook"))
    assert_alike(fast, model, ids, mask)
    assert set(compiled) == {Conv1D, nn.Linear, "hook"}
    hook.remove()
    assert all(sa.stats()[name] == before[name] for name in ("compiles", "cache_hits"))

    with pytest.raises(IndexError):
        fast(ids + 20, mask)
    with pytest.raises(RuntimeError, match="must match"):
        fast(*batch(1, 71))


def test_each_generated_token_is_one_call_that_extends_the_cache(compiled):
    model, prompt = Generator().eval(), batch(1, 5)[0]
    del model.blocks[1]
    pruned(model.head)
    for weight in model.words.weight, model.blocks[0].out.weight:  # off a 4-byte boundary, as in some checkpoints
        weight.data = (
            torch.frombuffer(bytearray(4 * weight.numel() + 2), dtype=weight.dtype, offset=2)
            .view_as(weight)
            .copy_(weight)
        )
    fast = optimize(model, prompt, seconds=0)
    for ids in prompt, batch(3, 1)[0]:
        compiled.clear()
        assert_alike(fast.generate, model.generate, ids, max_new_tokens=7)
        assert compiled.count(Generator) == 6


class Formula(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function, self.first = function, nn.Linear(WIDTH, WIDTH)
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, self.first(x))


def attending(own, x):
    q, kv = x.unflatten(2, (4, 4)).transpose(1, 2), x[..., :8].unflatten(2, (2, 4)).transpose(1, 2)
    allowed = (x[:, None, :, :1] > 0) & (x[:, None, None, :, 1] > -1)  # some queries may attend to nothing
    attend = functional.scaled_dot_product_attention
    return (
        attend(q, kv, kv, is_causal=True, enable_gqa=True),
        attend(q, q, q, allowed, scale=0.3),
        own.heads(*[x.transpose(0, 1)] * 3),
    )


def in_place(own, x):
    x += 1
    rotated = torch.cat([-x[..., 8:], x[..., :8]], -1) * torch.arange(0, 32, 2).cos()
    return own.rms(rotated).relu_().log_softmax(1), x.std(1, correction=0), (1 - x[:, -1]).tril().sum(), x.cumsum(1)


def convolving(own, x):
    image = x.transpose(1, 2)[..., None].repeat(1, 1, 1, 3)
    return own.norm(own.narrow(own.wide(image).relu())).flatten(2).amax(2), x.reshape(-1, 8) @ own.wide.weight[
        :8, :, 0, 0
    ]


FORMULAS = {
    attending: lambda: {"heads": nn.MultiheadAttention(WIDTH, 2)},
    in_place: lambda: {"rms": nn.RMSNorm(WIDTH)},
    convolving: lambda: {"wide": nn.Conv2d(WIDTH, 24, 1), "narrow": nn.Conv2d(24, 8, 1, 2), "norm": nn.BatchNorm2d(8)},
}


@pytest.mark.parametrize("function", FORMULAS)
def test_operators_keep_pytorchs_meaning(function):
    model = pruned(Formula(function, **FORMULAS[function]()))
    traced, example, names = as_function(model, torch.randn(1, 7, WIDTH))
    assert names == ["x"] and example[0].shape == (2, 7, WIDTH)
    x = torch.randn(3, 9, WIDTH)
    assert_close(sa.jit(traced)(x), model(x), rtol=1e-4, atol=1e-4)


def test_every_kind_of_product_is_compiled_by_itself_in_a_model_that_branches(compiled):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags, self.mix = EmbeddingBag(20, WIDTH), nn.Conv1d(WIDTH, WIDTH, 1)
            self.heads, self.smooth = nn.MultiheadAttention(WIDTH, 2), nn.Conv1d(1, 1, 3)

        def forward(self, ids):
            x = self.mix(self.bags(ids)[..., None]).transpose(1, 2)
            return self.smooth(self.heads(x, x, x)[0]) if ids.any() else None

    model, ids = pruned(Branching()), batch(4, 3)[0]
    fast = optimize(model, ids, seconds=0)
    layers = dict.fromkeys(["mix", "heads", "heads.out_proj"], "sparse")
    assert actions(fast) == {"Branching": "kept", "bags": "fused", "smooth": "kept"} | layers
    assert_alike(fast, model, ids[:3])
    assert compiled == [nn.Conv1d, nn.MultiheadAttention]


def test_a_branch_on_a_size_is_taken_anew(compiled):
    model = pruned(Formula(lambda own, x: x * (2 if len(x) == 1 else 3 if x.size(0) < 6 else 4)))
    fast = optimize(model, torch.randn(4, WIDTH), seconds=0)
    for rows in 2, 5, 1, 6, 0:
        assert_alike(fast, model, torch.randn(rows, WIDTH))
    assert compiled == [Formula, Formula, nn.Linear, nn.Linear]
    other = copy.deepcopy(fast)
    assert_alike(other, model, torch.randn(3, WIDTH))
    assert compiled[4:] == [Formula]


def test_tied_weights_may_be_parted(compiled):
    model = nn.Sequential(nn.Embedding(20, WIDTH), nn.Linear(WIDTH, 20), nn.Linear(20, 2))
    model[0].weight = tied = model[1].weight
    fast = optimize(model, ids := batch(2, 3)[0], seconds=0)
    for layer in model[:2]:
        for weight in nn.Parameter(tied * 2), tied:
            layer.weight = weight
            assert_alike(fast, model, ids)
    assert compiled == [nn.Sequential] * 2


def test_bfloat16(compiled):
    dtype = torch.bfloat16
    model = pruned(nn.Sequential(nn.Embedding(20, WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))).to(dtype)
    fast, tolerance = optimize(model, ids := batch(2, 3)[0], seconds=0), 8 * torch.finfo(dtype).eps
    assert_close(fast(ids), model(ids), rtol=tolerance, atol=tolerance)
    assert compiled == [nn.Sequential]


@pytest.mark.parametrize(("form", "kind"), [("int8", EmbeddingBag), ("float16", nn.Embedding)])
def test_large_tables_are_quantized(form, kind, compiled):
    model, ids = kind(1 << 14, WIDTH), torch.randint(1 << 14, (5, 3))
    fast = optimize(model, ids, form, seconds=0)
    for _ in range(2):
        assert 0 < (fast(ids[:4]) - model(ids[:4])).abs().max() < model.weight.abs().max() / 200
        model.weight.data.mul_(-3)
    assert actions(fast) == {kind.__name__: form} and compiled == [kind] * 2


def test_a_copy_that_is_slower_as_a_whole_is_given_up(monkeypatch):
    model, x = pruned(nn.Linear(WIDTH, WIDTH)), torch.randn(4, WIDTH)
    times = iter([[2.0, 1.0], [1.0, 2.0]])
    monkeypatch.setattr(racing, "race", lambda forwards, call: next(times))
    fast = optimize(model, x, seconds=0)
    monkeypatch.setattr(PartProgram, "run", None)
    assert actions(fast) == {"Linear": "kept"} and "the whole model took" in report(fast)[0].reason
    assert torch.equal(fast(x), model(x))


def test_what_cannot_be_captured_is_refused_with_its_cause():
    for function, words in (
        (lambda own, x: x.sort().values, "aten.sort"),
        (lambda own, x: x if x.any() else -x, "export"),
    ):
        with pytest.raises(sa.SparsaError, match=words):
            as_function(Formula(function), torch.randn(4, WIDTH))
