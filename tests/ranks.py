"""What each of two ranks does for test_distributed.py, which also runs `train` as one process to compare."""

import contextlib
import datetime
import gc
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import sparsa as sa
import sparsa.torch as st
from sparsa.backends.cpu.runtime import linker
from sparsa.torch import distributed as sd
from sparsa.torch.tables import raw

ROWS, BATCH = 1001, 6


class Model(nn.Module):
    """`kind` is "sharded", "replicated", or "plain" for PyTorch's own layers. All start with the same weights."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        tables = torch.randn(2, ROWS, 3, dtype=torch.float64)
        classes = {
            "sharded": (sd.ShardedEmbedding, sd.ShardedEmbeddingBag),
            "replicated": (st.Embedding, st.EmbeddingBag),
            "plain": (nn.Embedding, nn.EmbeddingBag),
        }
        self.words, self.tags = (
            layer.from_pretrained(table.clone(), freeze=False, padding_idx=4)
            for layer, table in zip(classes[kind], tables)
        )
        self.head, self.rare, self.unused = (nn.Linear(3, 1).double() for _ in range(3))

    def forward(self, ids):
        hidden = self.words(ids[:, 0]) * self.tags(ids)
        loss = self.head(hidden).square().sum()
        return loss + self.rare(hidden[ids[:, 0] == 2]).sum() if (ids[:, 0] == 2).any() else loss

    def weights(self):
        whole = {f"{n}.weight": m.full_weight() for n, m in self.named_children() if hasattr(m, "full_weight")}
        return {name: weight.clone() for name, weight in (self.state_dict() | whole).items()}


def build(kind, optim=st.optim):
    model = Model(kind)
    return model, optim.AdamW(model.parameters(), lr=0.05)


def train(model, optimizer, steps, rank=0, size=1):
    for step in steps:
        ids = torch.randint(12, (BATCH, 3), generator=torch.Generator().manual_seed(step))
        ids = ids // 2 * 2 if step % 3 == 1 else ids  # so rank 1 owns none of them
        ids = ids.split([BATCH, 0])[rank] if step == 2 and size > 1 else ids[rank::size]  # an empty batch
        optimizer.zero_grad()
        if step == 3 and size > 1:
            with model.no_sync():
                (model(ids[:1]) * size / BATCH).backward()
            ids = ids[1:]
        (model(ids) * size / BATCH).backward()
        if step >= 4:
            is_plain = type(optimizer) is torch.optim.AdamW
            (nn.utils if is_plain else st).clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def normalised(wrap, rank, layers=nn, optim=torch.optim, **options):
    """What a model with BatchNorm gives and holds on this rank, through every kind of forward pass."""
    torch.manual_seed(0)
    model = nn.Sequential(layers.Embedding(20, 3, **options), nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    wrapped, optimizer = wrap(model), optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    torch.manual_seed(1 + rank)
    seen = []
    for step in range(4):
        optimizer.zero_grad()
        with wrapped.no_sync() if step == 1 else contextlib.nullcontext():
            (wrapped(torch.randint(10, (4,))) * wrapped(torch.randint(10, (4,)))).mean().backward()
        if step != 1:
            optimizer.step()
        seen += [buffer.clone() for buffer in model.buffers()]
    lags = not torch.equal(raw(model[0].weight).clone(), model[0].weight)
    with torch.no_grad():
        return [*seen, wrapped.eval()(torch.arange(20))], lags


def error_of(call):
    try:
        call()
    except sa.SparsaError as error:
        return f"{type(error).__name__}: {error}"


def record_traffic(sizes):
    for name in "all_to_all_single", "all_reduce", "broadcast":

        def recording(tensor, *arguments, original=getattr(dist, name), **keywords):  # noqa: B008
            sizes.append(tensor.nbytes)
            return original(tensor, *arguments, **keywords)

        setattr(dist, name, recording)


def spare_the_cores(folder):
    """The ranks meet each new program together. They take turns, so that one compiles it and the others load it."""
    import fcntl

    def load_in_turn(*arguments):
        with open(folder / "turn", "w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            return load(*arguments)

    load, linker._load = linker._load, load_in_turn
    gc.set_threshold(50_000)
    gc.freeze()


def main(folder, rank):
    assert sd.init(init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2) == (rank, 2)
    found, sizes = {}, []
    record_traffic(sizes)
    for kind, optim in ("plain", torch.optim), ("replicated", st.optim), ("sharded", st.optim):
        model, optimizer = build(kind, optim)
        with torch.no_grad():
            model.head.weight += rank
        wrapped = sd.DataParallel(model)
        sizes.clear()
        train(wrapped, optimizer, range(6), rank, 2)
        found[kind, "traffic"], found[kind] = max(sizes), model.weights()
    dense, its_optimizer = build("sharded", torch.optim)
    train(sd.DataParallel(dense), its_optimizer, range(6), rank, 2)
    gradient, total_norm = dense.words.weight.grad, nn.utils.get_total_norm
    found["clipped by PyTorch"] = dense.weights()
    found["norms"] = [total_norm([gradient], order, foreach=foreach) for order in (1, math.inf) for foreach in (0, 1)]
    found["gradient"] = gradient
    theirs = nn.parallel.DistributedDataParallel
    found["buffers"] = normalised(sd.DataParallel, rank, st, st.optim), normalised(theirs, rank)
    found["under DDP"] = normalised(theirs, rank, st, st.optim, sparse=True)
    found["rows"], found["drawn"] = len(model.words.weight), sd.ShardedEmbedding(7, 2, seed=5).full_weight()
    sd.save(folder / "two", wrapped, optimizer, {"steps": 6})

    assert sd.load(folder / "one", wrapped, optimizer) == {"steps": 3}
    train(wrapped, optimizer, range(3, 6), rank, 2)
    found["resumed"] = model.weights()

    found["bad id"] = error_of(lambda: model.words(torch.tensor([0, ROWS * rank])))
    found["bad offsets"] = error_of(lambda: model.tags(torch.tensor([0, 1]), torch.tensor([0, 9 * rank])))
    twins, ids = [sd.ShardedEmbedding(8, 2) for _ in range(2)], torch.tensor([0, 1])
    found["other order"] = error_of(lambda: twins[rank](ids))
    found["other loss"] = error_of([table(ids) for table in twins][rank].sum().backward)
    found["other lookup"] = error_of([twins[0](ids) for _ in range(2)][rank].sum().backward)
    found["other model"] = error_of(lambda: sd.DataParallel(nn.Linear(2, 1 + rank)))
    found["bad save"] = error_of(lambda: sd.save(folder / "two", model, optimizer, object() if rank else None))

    dist.barrier()
    impatient = dist.new_group(timeout=datetime.timedelta(seconds=3))
    table = sd.ShardedEmbedding(7, 2, group=impatient)
    if rank == 0:
        found["silence"] = error_of(lambda: table(torch.tensor([1])))
    dist.barrier()

    torch.save(found, folder / f"found{rank}.pt")
    if rank:  # dies halfway through its file
        torch.save = lambda _, file: (file.write(b"PK"), file.flush(), hasattr(file, "name") and os._exit(3))
        sd.sharded_checkpoints._require_loadable = lambda _: None
    print(error_of(lambda: sd.save(folder / "two", wrapped, optimizer, {"steps": -1})))


if __name__ == "__main__":
    spare_the_cores(Path(sys.argv[1]))
    main(Path(sys.argv[1]), int(sys.argv[2]))
