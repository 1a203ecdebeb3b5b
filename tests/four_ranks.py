"""What each of four ranks does for test_sharded_collection.py, which also runs `train` as one process to compare."""

import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import error_of, record_traffic, spare_the_cores
from torch import nn

import sparsa.torch as st
from sparsa.torch import distributed as sd

SIZES, BATCH = {"a": (11, 3), "b": (2, 2), "c": (7, 3)}, 10  # two ranks hold no row of width 2
DLRM = ["--rows", "3000", "--buckets", "500", "--width", "4", "--batch", "101", "--lr", "0.01"]


class Model(nn.Module):
    def __init__(self, collection=None):
        super().__init__()
        torch.manual_seed(0)
        bags = nn.ModuleDict({n: nn.EmbeddingBag(*size, mode="sum", padding_idx=0) for n, size in SIZES.items()})
        self.bags, self.head = collection(bags.double()) if collection else bags.double(), nn.Linear(8, 1).double()

    def forward(self, ids):
        if isinstance(self.bags, nn.ModuleDict):
            return self.head(torch.cat([bag(own) for bag, own in zip(self.bags.values(), ids.unbind(1))], 1))
        return self.head(self.bags(ids))

    def weights(self):
        tables = getattr(self.bags, "full_state_dict", self.bags.state_dict)()
        return {name: weight.clone() for name, weight in {**tables, **self.head.state_dict(prefix="head.")}.items()}


def build(is_fused):
    model = Model(sd.ShardedEmbeddingBagCollection)
    optimizer = st.optim.AdamW(model.parameters(), lr=0.05)
    model.bags.fuse(optimizer if is_fused else None)
    return model, optimizer


def train(model, optimizer, steps, rank=0, size=1):
    for step in steps:
        ids = torch.randint(999, (BATCH, 3, 2), generator=torch.Generator().manual_seed(step))
        ids = ids % torch.tensor([rows for rows, _ in SIZES.values()])[:, None]
        ids[1::4, 1] = 0  # rank 1 has only padding for a stack
        ids = ids[:2] if step == 2 else ids  # and two ranks have no examples
        optimizer.zero_grad()
        (model(ids[rank::size]).square().sum() * size / BATCH).backward()
        optimizer.step()


def run(rank, folder):
    sd.init(init_method=f"file://{folder}/rendezvous", rank=rank, world_size=4)
    found, sizes = {}, []
    record_traffic(sizes)
    for is_fused in False, True:
        model, optimizer = build(is_fused)
        train(sd.DataParallel(model), optimizer, range(4), rank, 4)
        found[is_fused] = model.weights()
    sd.save(folder / "four", model, optimizer)
    found["bad id"] = error_of(lambda: model(torch.full((1, 3, 2), 2 if rank == 2 else 1)))
    sizes.clear()
    result = model.bags(torch.ones(3, 3, 2, dtype=torch.int64))
    forward = len(sizes)
    result.sum().backward()
    found["exchanges"] = forward, len(sizes) - forward
    model.bags.load_state_dict(Model().bags.state_dict())
    found["loaded"], found["drawn"] = model.weights(), sd.ShardedEmbeddingBagCollection(SIZES, seed=3).full_state_dict()
    for wrap in sd.DataParallel, nn.parallel.DistributedDataParallel:
        replica = Model(st.EmbeddingBagCollection)
        replica.bags.fuse(st.optim.SGD(replica.parameters()))
        found[wrap.__name__] = error_of(lambda: wrap(replica)(torch.ones(1, 3, 2, dtype=torch.int64)))  # noqa: B023
    found["auc"] = importlib.import_module("dlrm").main(DLRM)
    torch.save(found, folder / f"found{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    spare_the_cores(Path(sys.argv[1]))
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    for name in "dlrm", "torch._dynamo":  # once, for all the ranks
        importlib.import_module(name)
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 4, start_method="fork")
