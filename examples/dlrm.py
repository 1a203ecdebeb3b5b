"""DLRM (Naumov et al., 2019), from a raw file of clicks to an AUC, in one process or under torchrun.

    python examples/dlrm.py day_0.gz --test day_1.gz
    torchrun --nproc-per-node 4 examples/dlrm.py day_0.gz --test day_1.gz

The tables are sharded among the processes, and take row-wise Adagrad in the backward pass. The dense layers are
replicated, and take Adam. Each process reads every batch and keeps its part, so their number changes nothing.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import scipy.stats
import torch
from torch import nn

import sparsa as sa
import sparsa.torch as st
import sparsa.torch.distributed as sd

COUNTS, CATEGORIES = 13, 26
HELD_OUT = 10  # without a test file, one row in so many is kept for the AUC


class DLRM(nn.Module):
    def __init__(self, buckets: int, width: int) -> None:
        super().__init__()
        # An empty cell has the id -1.
        self.tables = sd.ShardedEmbeddingBagCollection([(buckets, width)] * CATEGORIES, padding_id=-1, std=0.05)
        self.register_buffer("pairs", torch.tril_indices(CATEGORIES + 1, CATEGORIES + 1, -1), persistent=False)
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, width))
        self.top = nn.Sequential(nn.Linear(width + self.pairs.shape[1], 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, counts: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(counts.sign() * counts.abs().log1p())
        vectors = torch.cat([dense, self.tables(ids)], 1).unflatten(1, (CATEGORIES + 1, -1))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1))[:, 0]


def batches(options: argparse.Namespace, is_test: bool) -> Iterator[list[torch.Tensor]]:
    """Counts, ids and labels."""
    stream = sa.stream_table(
        options.test if is_test and options.test else options.files,
        options.batch,
        label=0,
        numeric=range(1, 1 + COUNTS),
        categorical=range(1 + COUNTS, 1 + COUNTS + CATEGORIES),
        buckets=options.buckets,
    )
    for number, (counts, ids, labels, _) in enumerate(stream):
        is_held_out = (number * options.batch + np.arange(len(ids))) % HELD_OUT == 0
        kept = slice(None) if options.test else is_held_out == is_test
        if len(labels[kept]):
            yield [torch.from_numpy(part[kept]) for part in (counts, ids, (labels > 0).astype(np.float32))]


def train(options: argparse.Namespace, rank: int, size: int) -> DLRM:
    torch.manual_seed(0)
    model = DLRM(options.buckets, options.width)
    model.tables.fuse(st.optim.RowWiseAdagrad(model.tables.parameters(), lr=options.table_lr, eps=1e-6))
    optimizer = torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=options.lr)
    parallel = sd.DataParallel(model, broadcast_buffers=False)
    for _ in range(options.epochs):
        for batch in batches(options, is_test=False):
            counts, ids, labels = (part[rank::size] for part in batch)
            total = nn.functional.binary_cross_entropy_with_logits(parallel(counts, ids), labels, reduction="sum")
            optimizer.zero_grad()
            (total * size / len(batch[0])).backward()  # the ranks' gradients are averaged, and their parts may differ
            optimizer.step()
    return model


@torch.no_grad()
def evaluate(model: DLRM, options: argparse.Namespace, rank: int, size: int) -> float:
    """The AUC: the chance that a click scores above a row without one."""
    own = [
        torch.stack([model(counts[rank::size], ids[rank::size]), labels[rank::size]], 1).numpy()
        for counts, ids, labels in batches(options, is_test=True)
    ]
    everyone = [own] * size
    if size > 1:
        torch.distributed.all_gather_object(everyone, own)
    scores, labels = np.concatenate([np.zeros((0, 2)), *(part for parts in everyone for part in parts)]).T
    clicks, others = int(labels.sum()), int((1 - labels).sum())
    if not (clicks and others):
        raise SystemExit(f"an AUC needs test rows of both kinds, and {clicks} of the {len(labels)} are clicks")
    return float((scipy.stats.rankdata(scores)[labels == 1].sum() - clicks * (clicks + 1) / 2) / (clicks * others))


def generate(path: Path, rows: int) -> None:
    """Criteo's layout, with a tenth of the cells empty. Clicks depend on one count and on three categories."""
    rng = np.random.default_rng(0)
    counts, values = rng.geometric(0.1, (rows, COUNTS)) - 2, rng.zipf(1.3, (rows, CATEGORIES)) % 1000
    logits = 1.5 * rng.normal(size=(1000, 3))[values[:, :3], range(3)].sum(axis=1) + 0.05 * counts[:, 0] - 1
    words = np.array([f"{word:08x}" for word in rng.integers(2**32, size=1000)])
    cells = np.hstack([counts.astype("U8"), words[values]])
    cells[rng.random(cells.shape) < 0.1] = ""
    labels = rng.logistic(size=rows) < logits
    path.write_text("".join("\t".join([str(int(label)), *row]) + "\n" for label, row in zip(labels, cells.tolist())))


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    layout = f"rows of a label, {COUNTS} counts and {CATEGORIES} categories; without any, a file is generated"
    parser.add_argument("files", nargs="*", type=Path, help=layout)
    parser.add_argument("--test", nargs="+", type=Path, help=f"by default one row in {HELD_OUT} is held out")
    parser.add_argument("--rows", type=int, default=50_000, help="the rows of the generated file")
    parser.add_argument("--buckets", type=int, default=2**17, help="the rows of each table")
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch", type=int, default=512, help="the rows of a batch, over all processes")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, default=0.003, help="the dense layers' learning rate")
    parser.add_argument("--table-lr", type=float, default=0.05)
    options = parser.parse_args(arguments)
    rank, size = sd.init()
    with tempfile.TemporaryDirectory() as folder:
        if not options.files:
            options.files = [Path(folder, "clicks.tsv")]
            generate(options.files[0], options.rows)
        auc = evaluate(train(options, rank, size), options, rank, size)
    if rank == 0:
        print(f"test AUC {auc:.4f}")
    return auc


if __name__ == "__main__":
    try:
        main()
    except sa.SparsaError as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
