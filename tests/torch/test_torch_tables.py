"""However PyTorch reads or writes a table whose rows lag, it finds what its own dense optimizer would have left."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from optim.interrupting import each_interruption
from torch import nn
from torch.testing import assert_close

import sparsa.torch as st
from sparsa.optim import lagging_table
from sparsa.torch.tables import raw

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit", "ignore:torch.asarray")
EVERY_ROW = torch.arange(20)


class Run:
    def __init__(self, layers=st, optim=st.optim, **options):
        torch.manual_seed(0)
        self.table = layers.Embedding(20, 3, **options)
        self.optimizer = optim.SGD(self.table.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
        self.train()

    def train(self):
        for row in range(3):
            self.optimizer.zero_grad()
            self.loss = self.table(torch.tensor([row, 2])).square().sum()  # its graph outlives the step
            self.loss.backward()
            self.optimizer.step()


def reloaded(value, save=torch.save, load=lambda file: torch.load(file, weights_only=False)):
    save(value, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def averaged(table):
    average = torch.optim.swa_utils.AveragedModel(nn.Embedding(20, 3))
    average.update_parameters(table)
    return average.module.weight


READS = {
    "tensor": lambda m: torch.tensor(m.weight),
    "as_tensor": lambda m: torch.as_tensor(m.weight, dtype=torch.float64),
    "asarray": lambda m: torch.asarray(m.weight, copy=True, requires_grad=False),
    "vmap": lambda m: torch.vmap(lambda row: row * 2)(m.weight),
    "vmap over ids": lambda m: torch.vmap(m)(EVERY_ROW[:, None]),
    "func.grad": lambda m: torch.func.grad(lambda w: w.square().sum())(m.weight),
    "from_pretrained": lambda m: nn.Embedding.from_pretrained(m.weight).weight.data,
    "Parameter": lambda m: nn.Parameter(m.weight) * 1,
    "as_subclass": lambda m: m.weight.as_subclass(torch.Tensor),
    "numpy": lambda m: np.asarray(m.weight.requires_grad_(False)),
    "dlpack": lambda m: torch.from_dlpack(m.weight.requires_grad_(False)),
    "tolist": lambda m: m.weight.tolist(),
    "storage": lambda m: torch.empty(0).set_(m.weight.untyped_storage()),
    "pickle": lambda m: pickle.loads(pickle.dumps(m.weight)),
    "save": lambda m: reloaded(m).weight,
    "copy_": lambda m: torch.zeros(20, 3).copy_(m.weight),
    "traced and saved": lambda m: reloaded(torch.jit.trace(m, EVERY_ROW[:1]), torch.jit.save, torch.jit.load).weight,
    "parametrized": lambda m: nn.utils.parametrize.register_parametrization(m, "weight", nn.Tanh()).weight,
    "averaged": averaged,
    "shared": lambda m: m.weight.share_memory_().data,
    "cast": lambda m: m.double().weight.data,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_read_is_up_to_date(read):
    for ours in Run(), Run(nn, sparse=True):
        theirs = Run(nn, torch.optim)
        assert not torch.allclose(raw(ours.table.weight), theirs.table.weight)
        assert_close(read(ours.table), read(theirs.table))


KEPT = {
    "data": (lambda m: m.weight.data, lambda kept: kept),
    "view": (lambda m: m.weight[5:], lambda kept: kept.data),
    "array": (lambda m: m.weight.detach().numpy(), torch.from_numpy),
    "state_dict": (lambda m: m.state_dict(), lambda kept: kept["weight"]),
    "storage": (lambda m: m.weight.untyped_storage(), lambda kept: torch.empty(0).set_(kept)),
    "tied": (lambda m: nn.Parameter(m.weight), lambda kept: kept.data),
    "traced": (lambda m: torch.jit.trace(m, EVERY_ROW), lambda kept: kept.weight.data),
}


@pytest.mark.parametrize(("keep", "use"), KEPT.values(), ids=KEPT)
def test_no_row_lags_while_something_else_holds_the_memory(keep, use):
    ours, theirs = runs = Run(), Run(nn, torch.optim)
    kept = [keep(run.table) for run in runs]
    for number, run in enumerate(runs):
        run.train()
        use(kept[number])[-1] = 1
        run.train()
    assert_close(raw(ours.table.weight), theirs.table.weight.data)
    assert_close(*map(use, kept))
    kept.clear()
    for run in runs:
        run.train()
    assert_close(ours.table.weight * 1, theirs.table.weight * 1)


def test_rows_lag_again_once_a_view_is_gone_and_a_large_table_says_why_they_do_not(monkeypatch):
    monkeypatch.setattr(lagging_table, "_LARGE_TABLE", 10)
    run = Run()
    view = run.table.weight.data
    with pytest.warns(UserWarning, match="something else holds its memory"):
        for _ in range(7):
            run.train()
    del view
    run.train()
    assert not torch.equal(raw(run.table.weight).clone(), run.table.weight)


def test_a_bag_and_its_live_graph_let_rows_lag():
    for bag in st.EmbeddingBag(20, 3, mode="sum"), nn.EmbeddingBag(20, 3, mode="sum", sparse=True, max_norm=9):
        optimizer, weights = st.optim.SGD(bag.parameters(), 0.5, weight_decay=1), torch.ones(1, 2, requires_grad=True)
        start = bag.weight[-1].clone()
        for _ in range(2):
            (loss := bag(torch.tensor([[0, 1]]), None, weights).sum()).backward()
            optimizer.step()
        assert loss.grad_fn is not None
        assert_close([raw(bag.weight)[-1].clone(), bag.weight[-1]], [start, start / 4])


def test_a_file_under_a_table_is_whole_once_the_optimizer_is_gone(tmp_path):
    file = np.memmap(tmp_path / "table", np.float32, "w+", shape=(20, 3))
    file[:] = 1
    table = st.Embedding.from_pretrained(torch.from_numpy(file), freeze=False)
    table(torch.tensor([0])).sum().backward()
    optimizer = st.optim.SGD(table.parameters(), 0.5, weight_decay=1)
    table.weight.grad = table.weight.grad.to_sparse(1)
    optimizer.step()
    del optimizer
    assert (file[1:] == 0.5).all()


@pytest.mark.parametrize("borrow", [torch.from_numpy, torch.from_dlpack, torch.as_tensor])
def test_no_row_lags_in_an_array_that_pytorch_borrows(borrow):
    arrays = [np.ones((20, 3), np.float32) for _ in range(2)]
    for array, layers, optim in zip(arrays, (st, nn), (st.optim, torch.optim)):
        table = layers.Embedding.from_pretrained(borrow(array), freeze=False)
        optimizer = optim.SGD(table.parameters(), 0.5, weight_decay=1)
        for step in range(3):
            optimizer.zero_grad()
            table(torch.tensor([step])).sum().backward()
            optimizer.step()
            array[10 + step] += array[19]
    assert_close(*arrays)


def test_rows_lag_in_memory_of_pytorchs_own_that_was_loaded_or_shown_to_numpy(tmp_path):
    torch.save(shown := torch.ones(20, 3), tmp_path / "table")
    shown.numpy()
    tables = [st.Embedding.from_pretrained(own, freeze=False) for own in (torch.load(tmp_path / "table"), shown)]
    del shown
    for table in tables:
        optimizer = st.optim.SGD(table.parameters(), 0.5, weight_decay=1)
        table(torch.tensor([0])).sum().backward()
        optimizer.step()
        assert (raw(table.weight)[-1, 0].item(), table.weight[-1, 0].item()) == (1, 0.5)


def test_a_step_makes_pytorch_refuse_a_stale_backward_pass():
    run, dense = Run(), nn.Parameter(torch.ones(2))
    run.optimizer.add_param_group({"params": [dense]})
    losses, dense.grad = [weight.square().sum() for weight in (run.table.weight, dense)], torch.ones(2)
    run.optimizer.step()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_state_that_is_changed_in_place_counts_but_a_state_dict_is_a_copy():
    ours, theirs = runs = Run(), Run(nn, torch.optim)
    ours.optimizer.state_dict()["state"][0]["momentum_buffer"].zero_()
    for run in runs:
        state = run.optimizer.state[run.table.weight]
        state["momentum_buffer"].data[1:].mul_(2)
        run.optimizer.state_dict()
        state["momentum_buffer"] = state["momentum_buffer"] + 1
        run.train()
    assert_close(ours.table.weight * 1, theirs.table.weight * 1)


def test_an_interrupted_load_state_dict_leaves_the_old_state_or_the_new():
    def contents(saved):
        return saved["param_groups"][0]["lr"], saved["state"][0]["momentum_buffer"].tolist()

    run = Run()
    run.optimizer.flush()
    old = run.optimizer.state_dict()
    new = copy.deepcopy(old)
    new["param_groups"][0]["lr"] = 1.0
    new["state"][0]["momentum_buffer"] += 1
    for _ in each_interruption(lambda: run.optimizer.load_state_dict(new), "torch/optim.py", every=2):
        assert contents(run.optimizer.state_dict()) in (contents(old), contents(new))
        run.optimizer.load_state_dict(old)
