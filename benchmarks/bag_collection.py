"""A training step on 26 tables in PyTorch: `EmbeddingBagCollection` beside FBGEMM, both with fused row-wise Adagrad."""

import argparse
import itertools

import numpy as np
import torch
from timing import compare

import sparsa.torch as st

SIZES, WIDTH, EXAMPLES, BATCHES = [10**6] * 4 + [10**5] * 6 + [10**4] * 8 + [1000] * 4 + [20] * 4, 32, 2048, 8


def popular(rng: np.random.Generator, size: int, shape: tuple[int, ...]) -> np.ndarray:
    """Ids by Zipf's law, with the popular ones anywhere in the table."""
    weights = np.arange(1, size + 1) ** -1.05
    return rng.permutation(size)[rng.choice(size, shape, p=weights / weights.sum())]


def measure(length: int, rounds: int) -> None:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    rng = np.random.default_rng(0)
    ids = torch.from_numpy(np.stack([popular(rng, size, (BATCHES, EXAMPLES, length)) for size in SIZES], 1))
    offsets, labels = torch.arange(len(SIZES) * EXAMPLES + 1) * length, (torch.rand(EXAMPLES, 1) < 0.25).float()
    ours = st.EmbeddingBagCollection([(size, WIDTH) for size in SIZES])
    ours.fuse(st.optim.RowWiseAdagrad(ours.parameters(), lr=0.01, eps=1e-8))
    theirs = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for size in SIZES],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
        eps=1e-8,
        device="cpu",
    )
    for own, other in zip(ours.state_dict().values(), theirs.split_embedding_weights()):
        other.copy_(own.mul_(0.01))
    del own  # a view of the tables
    head, cotangent = torch.nn.Linear(len(SIZES) * WIDTH, 1), torch.rand(EXAMPLES, len(SIZES) * WIDTH) / EXAMPLES

    def alone(pooled: torch.Tensor) -> None:
        pooled.backward(cotangent)

    def in_model(pooled: torch.Tensor) -> None:
        torch.nn.functional.binary_cross_entropy_with_logits(head(pooled), labels).backward()

    for batch in ids:
        alone(ours(batch.ravel(), offsets)), alone(theirs(batch.ravel(), offsets))
    pairs = zip(ours.state_dict().values(), theirs.split_embedding_weights())
    difference = max(float((own - other).abs().max()) for own, other in pairs)
    print(f"{length} ids a bag: after {BATCHES} steps the weights differ by at most {difference:.1e}")
    flat, by_example = itertools.cycle(ids.flatten(1)), itertools.cycle(ids.transpose(1, 2).contiguous())
    for name, finish in ("the tables alone", alone), ("with a linear layer and a loss", in_model):
        compare(
            f"  {name}",
            rounds,
            sparsa=lambda finish=finish: finish(ours(next(flat), offsets)),
            fbgemm=lambda finish=finish: finish(theirs(next(flat), offsets)),
            without_offsets=lambda finish=finish: finish(ours(next(by_example))),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[1, 20], help="ids in a bag")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    torch.manual_seed(0)
    for length in options.lengths:
        measure(length, options.rounds)


if __name__ == "__main__":
    main()
