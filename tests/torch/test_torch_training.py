"""The drop-in modules and optimizers, against PyTorch's own with dense gradients."""

import collections
import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import sparsa as sa
import sparsa.torch as st
from sparsa.torch.tables import raw

ROWS = 40


class Model(nn.Module):
    def __init__(self, layers=st, **options):
        super().__init__()
        torch.manual_seed(0)
        self.words = layers.Embedding(ROWS, 4, padding_idx=0, **options)
        self.tags = layers.EmbeddingBag(ROWS, 4, **options)
        self.head = nn.Linear(4, 1)
        self.double()

    def forward(self, ids):
        return self.head(self.words(ids[:, 0]) * self.words(ids[:, 1]) + self.tags(ids)).square().mean()


def train(model, optimizer, steps, scheduler=None, clip=None):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randint(ROWS, (3, 3), generator=torch.Generator().manual_seed(step))).backward()
        if clip:
            clip(model.parameters(), 0.1)
        optimizer.step()
        if scheduler:
            scheduler.step()


def pair(name, **options):
    ours, theirs = Model(), Model(nn)
    return [(m, getattr(o, name)(m.parameters(), **options)) for m, o in ((ours, st.optim), (theirs, torch.optim))]


def assert_same(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-8, atol=1e-10)


RULES = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01},
    "Adagrad": {"lr": 0.05, "initial_accumulator_value": 0.1},
    "AdamW": {"lr": 0.05},
}


@pytest.mark.parametrize("name", RULES)
def test_steps_and_state_dicts_are_pytorchs(name):
    (model, optimizer), (plain, reference) = runs = pair(name, **RULES[name])
    for m, o in runs:
        train(m, o, range(12), lr_scheduler.CosineAnnealingLR(o, 20))
    assert model.tags.weight.grad.is_sparse
    assert_same(model, plain)
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], rtol=1e-8, atol=1e-10)

    for (m, o), source in zip(crossed := pair(name), runs[::-1]):
        torch.save([part.state_dict() for part in source], file := io.BytesIO())
        for part, saved in zip((m, o), torch.load(io.BytesIO(file.getvalue()))):
            part.load_state_dict(saved)
    for m, o in *runs, *crossed:
        train(m, o, range(12, 20))
    for m, _ in runs[0], *crossed:
        assert_same(m, plain)


def test_a_schedule_of_momentum_and_clipping():
    runs = pair("AdamW")
    for (m, o), clip in zip(runs, (st.clip_grad_norm_, nn.utils.clip_grad_norm_)):
        train(m, o, range(6), lr_scheduler.OneCycleLR(o, 0.1, total_steps=10), clip)
    for (m, o), clip in zip(runs, (st.clip_grad_value_, nn.utils.clip_grad_value_)):
        train(m, o, range(3), clip=clip)
    assert_same(runs[0][0], runs[1][0])


@pytest.mark.parametrize("layers", [st, nn])
def test_rows_lag_in_memory_but_no_reader_sees_it(layers):
    model, (plain, reference) = Model(layers, sparse=True), pair("AdamW", lr=0.05)[1]
    optimizer = st.optim.AdamW(model.parameters(), lr=0.05)
    readers = [
        lambda m: m.tags.weight.data,
        lambda m: m.tags.weight[:],
        lambda m: torch.cat([m.tags.weight]),
        lambda m: nn.functional.linear(torch.eye(4).double(), weight=m.tags.weight),
        lambda m: copy.deepcopy(m).tags.weight,
        lambda m: pickle.loads(pickle.dumps(m)).tags.weight,
        lambda m: m.words(torch.arange(ROWS)),
        lambda m: sa.sum(m.tags.weight.detach(), axis=1),
    ]
    for read in readers:
        train(model, optimizer, range(3))
        train(plain, reference, range(3))
        assert not torch.allclose(raw(model.tags.weight), plain.tags.weight)
        assert_close(read(model), read(plain))


def test_tied_weights_and_changes_between_steps():
    runs = pair("AdamW", lr=0.05)
    for m, o in runs:
        train(m, o, range(3))
        with torch.no_grad():
            m.tags.weight[5] = 1
        train(m, o, range(3, 6))
        o.zero_grad()
        m.share_memory()
        train(m, o, range(6, 9))
        o.zero_grad()
        (m.words(torch.tensor([1, 2])) @ m.words.weight.T).square().sum().backward()
        o.step()
        m, o = copy.deepcopy((m, o))
        train(m, o, range(3))
        runs = [*runs[1:], (m, o)]
    assert_same(runs[0][0], runs[1][0])


def test_one_optimizer_after_another():
    runs = pair("AdamW", lr=0.05)
    for (m, o), module in zip(runs, (st.optim, torch.optim)):
        for optimizer in o, module.SGD(m.parameters(), **RULES["SGD"]), torch.optim.SGD(m.parameters(), 0.1), o:
            train(m, optimizer, range(3))
    assert_same(runs[0][0], runs[1][0])


def test_with_a_pytorch_optimizer_gradients_are_dense():
    models = Model(), Model(nn)
    for model, module in zip(models, (st.optim, torch.optim)):
        train(model, module.AdamW(model.parameters(), lr=0.05), range(3))
        train(model, torch.optim.Adam(model.parameters()), range(3))
    assert_same(*models)


@pytest.mark.parametrize(("lazy", "expected"), [(False, [0.8330, 0.9256]), (True, [0.9, 0.9256])])
def test_lazy_or_not(lazy, expected):
    table = st.Embedding.from_pretrained(torch.ones(2, 1), freeze=False)
    optimizer = st.optim.Adam(table.parameters(), 0.1, lazy=lazy)
    for row in 0, 1:
        optimizer.zero_grad()
        table(torch.tensor(row)).sum().backward()
        optimizer.step()
    assert table.weight[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


IDS, OFFSETS = torch.tensor([3, 1, 1, 0, 7, 2]), torch.tensor([0, 0, 3, 4])


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"mode": "sum", "padding_idx": 1}, (IDS, OFFSETS, torch.rand(6, requires_grad=True))),
        ({"mode": "mean", "padding_idx": -8}, (IDS.int(), OFFSETS.int())),
        ({"mode": "max", "include_last_offset": True}, (IDS, torch.tensor([0, 0, 3, 6]))),
        ({"mode": "sum", "max_norm": 0.5}, (IDS.reshape(2, 3),)),
        ({"mode": "mean", "scale_grad_by_freq": True}, (IDS.reshape(2, 3),)),
        ({"mode": "sum"}, (IDS[:0], OFFSETS[:2])),
    ],
)
def test_bags_and_their_gradients(options, arguments):
    results = []
    for layers in st, nn:
        torch.manual_seed(0)
        bag = layers.EmbeddingBag(8, 3, **options)
        output = bag(*arguments).relu_()
        inputs = [bag.weight, *(argument for argument in arguments if argument.requires_grad)]
        results.append((output, *torch.autograd.grad(output.square().sum(), inputs)))
    assert_close(*results)


def test_a_sparse_matrix_is_a_batch_of_bags():
    bag, S = st.EmbeddingBag(8, 3, mode="sum"), sp.random_array((5, 8), density=0.3, rng=0, format="csr")
    for batch in S, sa.asarray(S), sa.asarray(S).to_torch(), sa.asarray(S, "coo").to_torch():
        assert_close(bag(batch), torch.tensor(S.toarray()).float() @ bag.weight)


def test_a_batchs_repeated_ids_count_each_and_its_values_get_gradients():
    bag, ids = st.EmbeddingBag(8, 3), IDS.reshape(2, 3)
    for batch in sa.from_padded(ids, shape=(2, 8)), sa.from_csr([0, 3, 6], IDS, shape=(2, 8)):
        assert_close(bag(batch), bag.weight[ids].mean(1))
    values = torch.ones(3, requires_grad=True)
    bag(sa.from_coo([[1, 0, 0], [2, 5, 7]], shape=(2, 8), format="csc").with_values(values)).sum().backward()
    assert_close(values.grad, bag.weight[[2, 5, 7]].sum(1) / torch.tensor([1, 2, 2]))


def test_state_can_be_replaced_and_reset_as_in_pytorch():
    runs = pair("AdamW", lr=0.05)
    for model, optimizer in runs:
        table = model.words.weight
        assert optimizer.state[table] == {}
        train(model, optimizer, range(3))
        optimizer.state[table] = optimizer.state[table] | {"exp_avg": torch.ones(ROWS, 4).double()}
        del optimizer.state[model.tags.weight]
        train(model, optimizer, range(3, 6))
        optimizer.state.clear()
        train(model, optimizer, range(6, 9))
        optimizer.state = collections.defaultdict(dict)
        train(model, optimizer, range(9, 12))
    assert_same(runs[0][0], runs[1][0])


def test_tracing_and_export_see_a_table_up_to_date():
    (model, optimizer), (plain, reference) = pair("AdamW", lr=0.05)
    ids = torch.arange(39).reshape(13, 3)
    for transform in torch.fx.symbolic_trace, lambda m: torch.export.export(m, (ids,)).module():
        train(model, optimizer, range(3))
        train(plain, reference, range(3))
        assert_close(transform(model)(ids), plain(ids))


def test_other_kinds_of_parameters():
    results = []
    for module in st.optim, torch.optim:
        torch.manual_seed(0)
        convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        scale, unused = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(2))
        groups = [{"params": convolution.parameters()}, {"params": [scale, unused], "lr": torch.tensor(0.01)}]
        optimizer = module.SGD(groups, 0.1, 0.9, foreach=False)
        for _ in range(2):
            optimizer.step(lambda c=convolution, s=scale: (c(torch.ones(1, 2, 3, 3)) * s).mean().backward())
        results.append([*convolution.parameters(), scale, unused])
    assert_close(*results)


def test_half_precision_tables_keep_their_state_in_single():
    def run(table, optimizer):
        optimizer.zero_grad()
        (table(IDS).sum() * 0.3).backward()
        optimizer.step()

    table = st.Embedding(8, 4)
    run(table, optimizer := st.optim.Adagrad(table.parameters(), 0.1))
    run(table.bfloat16(), optimizer)
    expected = (torch.bincount(IDS) * 0.3).square()[:, None].expand(8, 4) * 2
    assert_close(optimizer.state[table.weight]["sum"], expected, rtol=0.01, atol=0)
    (other := st.optim.Adagrad(table.parameters())).load_state_dict(optimizer.state_dict())
    assert_close(other.state_dict(), optimizer.state_dict(), rtol=0, atol=0)


def test_inside_torch_compile():
    runs = pair("AdamW", lr=0.05)
    model = Model(nn, sparse=True)
    with warnings.catch_warnings(action="ignore"):
        train(torch.compile(runs[0][0], backend="eager"), runs[0][1], range(5))
        train(torch.compile(model, backend="eager"), st.optim.AdamW(model.parameters(), lr=0.05), range(5))
    train(*runs[1], range(5))
    assert_same(runs[0][0], runs[1][0])
    assert_same(model, runs[1][0])


def test_bad_input_changes_nothing():
    model = Model()
    before = copy.deepcopy(model)
    with pytest.raises(sa.SparsaError, match=r"AdamW.*lazy=True"):
        train(model, st.optim.Adam(list(model.parameters())[::-1], weight_decay=0.1), range(1))
    assert_same(model, before)
    for call, message in [
        (lambda: model.words(torch.tensor([1, ROWS])), "id 40 at position 1"),
        (lambda: model.words(torch.tensor([1.0])), "integers"),
        (lambda: model.tags(IDS[:3], torch.tensor([0, 9, 3])), r"offsets\[1\] = 9"),
        (lambda: model.tags(IDS), "1-D with offsets"),
        (lambda: model.tags(sp.csr_array((2, 3))), "a column for each"),
        (lambda: st.optim.Adam(model.parameters(), lr=-1), "lr must be"),
        (lambda: st.optim.Adam(model.parameters(), momentum=1), "momentum"),
        (lambda: st.optim.Adam([{"params": model.parameters(), "betas": (2, 2)}]), "betas"),
        (lambda: pair("AdamW")[0][1].load_state_dict(pair("SGD")[1][1].state_dict()), "not for AdamW"),
    ]:
        with pytest.raises(sa.SparsaError, match=message):
            call()


class Graphs(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, number):
        A = sa.random((6, 6), density=0.4, rng=number)
        return {"A": A, "degrees": A @ np.ones(6)}


def test_tensors_cross_data_loader_workers():
    expected = [Graphs()[number] for number in range(4)]
    for found, item in zip(torch.utils.data.DataLoader(Graphs(), None, num_workers=2), expected, strict=True):
        assert (found["A"].to_scipy() != item["A"].to_scipy()).nnz == 0
        assert_close(found["degrees"].numpy(), item["degrees"])
    for number, batch in enumerate(torch.utils.data.DataLoader(Graphs(), 2, num_workers=2)):
        stacked = np.stack([item["A"].to_numpy() for item in expected[2 * number : 2 * number + 2]])
        assert_close(batch["A"].to_numpy(), stacked)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_narrow_ids_are_not_taken_for_a_padding_that_they_cannot_hold(dtype):
    ours, theirs = (layers.Embedding(400, 2, padding_idx=300) for layers in (st, nn))
    ids = torch.tensor([300 - 256, 1])
    ours(ids.to(dtype)).sum().backward()
    theirs(ids).sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 2])
def test_a_sparse_batch_is_pooled_under_max_norm(mode, padding):
    torch.manual_seed(0)
    bag = st.EmbeddingBag(4, 3, mode=mode, max_norm=0.5, padding_idx=padding)
    table = bag.weight.detach().renorm(2, 0, 0.5).requires_grad_()
    dense = torch.tensor([[0, 2, -1, 3], [0, 0, 0, 0], [0, 0, 4, 0], [0.5, 0, 0, 0]])
    fold = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[mode]
    members = [[row[id] * table[id] for id in range(4) if row[id] and id != padding] for row in dense]
    expected = torch.stack([fold(torch.stack(rows or [torch.zeros(3)]), 0) for rows in members])
    assert_close(result := bag(sp.csr_array(dense.numpy())), expected)
    (result.sum() + expected.sum()).backward()
    assert_close(bag.weight.grad, table.grad)
    assert not bag(sp.csr_array((2, 4))).any()
