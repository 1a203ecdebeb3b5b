"""What the examples share: citation graphs, initial weights, a loss and Adam."""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import sparsa as sa

Array = Any  # a NumPy array, or its tracer under sa.jit

FOLDER_HELP = (
    "a folder with net.txt (source, target), feature.txt (a node, then id:value pairs), label.txt (node, class), "
    "train.txt, test.txt and perhaps dev.txt (nodes), each perhaps gzipped; without it, a graph is generated"
)


class Split(NamedTuple):
    nodes: Array
    labels: Array


class Citations(NamedTuple):
    adjacency: sa.Tensor  # symmetric, with self-loops, and scaled by 1 / sqrt(degree) on both sides
    features: sa.Tensor  # each row sums to one
    classes: int
    train: Split
    validation: Split
    test: Split


def citations(folder: Path | None = None) -> Citations:
    """The graph in a folder laid out as FOLDER_HELP says, or a generated one of about Cora's size."""
    edges, words, labels, train, test = _generate() if folder is None else _read(folder)
    count = words.shape[0]
    has_own = folder is not None and any(folder.glob("dev.txt*"))
    spare = np.setdiff1d(np.flatnonzero(labels >= 0), np.r_[train, test])[:500]
    validation = np.array(_lines(folder, "dev"), np.int64).ravel() if folder and has_own else spare
    links = scipy.sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(count, count))
    links = (links + links.T + scipy.sparse.eye_array(count)) > 0
    scale = scipy.sparse.diags_array(links.sum(axis=1) ** -0.5)
    totals = words.sum(axis=1)
    features = scipy.sparse.diags_array(1 / np.where(totals == 0, 1, totals)) @ words
    return Citations(
        sa.asarray(scale @ links @ scale, "csr", "float32"),
        sa.asarray(features, "csr", "float32"),
        int(labels.max()) + 1,
        Split(train, labels[train]),
        Split(validation, labels[validation]),
        Split(test, labels[test]),
    )


def _lines(folder: Path, name: str) -> list[list[str]]:
    plain, compressed = folder / f"{name}.txt", folder / f"{name}.txt.gz"
    contents = gzip.decompress(compressed.read_bytes()) if compressed.exists() else plain.read_bytes()
    return [line.split() for line in contents.decode().splitlines() if line.strip()]


def _read(folder: Path) -> tuple[Array, ...]:
    edges = np.array([line[:2] for line in _lines(folder, "net")], np.int64)
    entries = [(node, *pair.split(":")) for node, *pairs in _lines(folder, "feature") for pair in pairs]
    nodes, ids, values = map(np.array, zip(*entries), (np.int64, np.int64, np.float64))
    labelled, classes = np.array(_lines(folder, "label"), np.int64).T
    count = max(edges.max(), nodes.max(), labelled.max()) + 1
    labels = np.full(count, -1)
    labels[labelled] = classes
    words = scipy.sparse.csr_array((values, (nodes, ids)), shape=(count, ids.max() + 1))
    train, test = (np.array(_lines(folder, name), np.int64).ravel() for name in ("train", "test"))
    return edges, words, labels, train, test


def _generate(count: int = 2800, vocabulary: int = 1400, classes: int = 7) -> tuple[Array, ...]:
    """Papers mostly cite their own class, and have a weak taste for its words."""
    rng = np.random.default_rng(0)

    def pick(papers: Array, choices: int, loyalty: float) -> Array:
        """A number belongs to the class that is its remainder."""
        anywhere = rng.integers(choices, size=len(papers))
        return np.where(rng.random(len(papers)) < loyalty, anywhere - anywhere % classes + papers % classes, anywhere)

    papers = np.arange(count)
    citing, writing = papers.repeat(2), papers.repeat(18)
    edges = np.stack([citing, pick(citing, count, 0.75)], axis=1)
    used = writing, pick(writing, vocabulary, 0.3)
    words = scipy.sparse.csr_array((np.ones(len(writing)), used), shape=(count, vocabulary))
    return edges, words, papers % classes, papers[: 20 * classes], papers[-1000:]


def glorot(rng: np.random.Generator, *shape: int) -> Array:
    limit = np.sqrt(6 / (shape[0] + np.prod(shape[1:])))
    return rng.uniform(-limit, limit, shape).astype(np.float32)


def cross_entropy(logits: Array, split: Split) -> Array:
    log_chances = sa.log_softmax(logits[split.nodes], axis=1)
    return -sa.mean(log_chances[sa.arange(split.nodes.shape[0]), split.labels])


def accuracy(logits: Array, split: Split) -> float:
    return float(np.mean(logits[split.nodes].argmax(axis=1) == split.labels))


class Adam(NamedTuple):
    """The parameters, with the running means of their gradients and of the gradients' squares."""

    parameters: Sequence[Array]
    means: Sequence[Array]
    squares: Sequence[Array]

    @classmethod
    def start(cls, parameters: Sequence[Array]) -> "Adam":
        return cls(tuple(parameters), tuple(map(np.zeros_like, parameters)), tuple(map(np.zeros_like, parameters)))

    def update(self, gradients: Sequence[Array], step: int, rate: float, decay: float = 0.0) -> "Adam":
        """The state after a step, counted from one, by the rule of torch.optim.Adam."""
        updated = []
        for parameter, mean, square, gradient in zip(*self, gradients):
            gradient = gradient + decay * parameter
            mean = 0.9 * mean + 0.1 * gradient
            square = 0.999 * square + 0.001 * gradient * gradient
            change = rate / (1 - 0.9**step) * mean / (sa.sqrt(square / (1 - 0.999**step)) + 1e-8)
            updated.append((parameter - change, mean, square))
        return Adam(*zip(*updated))
