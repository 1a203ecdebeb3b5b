"""The bytes that each rank sends to the others in a step on 26 sharded tables, with all the ranks on loopback."""

import argparse
import os
import sys
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from bag_collection import EXAMPLES, SIZES, WIDTH, popular

import sparsa.torch as st
import sparsa.torch.distributed as sd

STEPS, PARTS = 2, ("counts", "ids", "rows", "gradients")


def run(rank: int, ranks: int, folder: str) -> None:
    sd.init(init_method=f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    bags = sd.ShardedEmbeddingBagCollection([(size, WIDTH) for size in SIZES], std=0)
    bags.fuse(st.optim.RowWiseAdagrad(bags.parameters(), lr=0.01))
    rng, sent, exchange = np.random.default_rng(rank), [], dist.all_to_all_single

    def counted(result: torch.Tensor, given: torch.Tensor, incoming: list, outgoing: list, **options: object) -> None:
        sent.append(sum(outgoing) - outgoing[rank])
        exchange(result, given, incoming, outgoing, **options)

    dist.all_to_all_single = counted
    for length in 1, 20:
        shape = STEPS, EXAMPLES, length
        draws = {
            "Zipf": [popular(np.random.default_rng(0), size, (ranks, *shape))[rank] for size in SIZES],
            "uniform": [rng.integers(size, size=shape) for size in SIZES],
        }
        for law, tables in draws.items():
            sent.clear()
            for ids in torch.from_numpy(np.stack(tables, 2)):
                bags(ids).sum().backward()
            dist.all_reduce(totals := torch.tensor(sent).view(STEPS, len(PARTS)).sum(0))
            means = (totals / (STEPS * ranks)).tolist()
            parts = ", ".join(f"{name} {size:,.0f}" for name, size in zip(PARTS, means))
            if rank == 0:
                print(f"{length} ids a bag, {law}: {sum(means):,.0f} bytes ({parts}), ", end="")
                print(f"{sum(means) / ids.numel():.1f} for each id", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    options = parser.parse_args()
    if options.ranks < 2:
        parser.error("one rank sends nothing")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["SPARSA_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    print(f"{options.ranks} ranks, each with {EXAMPLES} examples a step, in tables of width {WIDTH}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (options.ranks, folder), options.ranks)


if __name__ == "__main__":
    main()
