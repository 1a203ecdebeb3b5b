"""Trains a graph convolutional network (Kipf and Welling) to classify the papers of a citation graph."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import FOLDER_HELP, Adam, Array, Citations, Split, accuracy, citations, cross_entropy, glorot

import sparsa as sa

HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY = 16, 0.5, 0.01, 5e-4


def initial_parameters(graph: Citations, seed: int) -> list[Array]:
    rng = np.random.default_rng(seed)
    first, second = glorot(rng, graph.features.shape[1], HIDDEN), glorot(rng, HIDDEN, graph.classes)
    return [first, np.zeros(HIDDEN, np.float32), second, np.zeros(graph.classes, np.float32)]


@sa.jit
def predict(
    parameters: Sequence[Array], adjacency: sa.Tensor, features: sa.Tensor, dropout: float = 0.0, seed: int = 0
) -> Array:
    first, first_bias, second, second_bias = parameters
    hidden = sa.relu(adjacency @ (sa.dropout(features, dropout, 2 * seed) @ first) + first_bias)
    return adjacency @ (sa.dropout(hidden, dropout, 2 * seed + 1) @ second) + second_bias


@sa.jit
def train_step(
    state: Adam, adjacency: sa.Tensor, features: sa.Tensor, split: Split, step: int, seed: int
) -> tuple[Adam, Array]:
    """The loss, its gradient and the update are one program, which serves every step and seed."""

    def loss(parameters: Sequence[Array]) -> Array:
        return cross_entropy(predict(parameters, adjacency, features, DROPOUT, seed * 2**24 + step), split)

    value, gradients = sa.value_and_grad(loss)(state.parameters)
    return state.update(gradients, step, LEARNING_RATE, WEIGHT_DECAY), value


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=FOLDER_HELP)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    options = parser.parse_args(arguments)

    graph, accuracies = citations(options.folder), []
    for seed in range(options.seeds):
        state, loss = Adam.start(initial_parameters(graph, seed)), np.nan
        for step in range(1, options.epochs + 1):
            state, loss = train_step(state, graph.adjacency, graph.features, graph.train, step, seed)
        accuracies.append(accuracy(predict(state.parameters, graph.adjacency, graph.features), graph.test))
        print(f"seed {seed}: training loss {loss:.3f}, test accuracy {accuracies[-1]:.1%}")
    print(f"mean test accuracy {np.mean(accuracies):.2%}")
    return accuracies


if __name__ == "__main__":
    main()
