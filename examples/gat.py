"""Trains a multi-head graph attention network (Velickovic et al.) to classify the papers of a citation graph."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from common import FOLDER_HELP, Adam, Array, Citations, Split, accuracy, citations, cross_entropy, glorot

import sparsa as sa

HEADS, HIDDEN, DROPOUT, LEARNING_RATE, WEIGHT_DECAY = 8, 8, 0.6, 0.005, 5e-4


def initial_parameters(graph: Citations, seed: int) -> list[Array]:
    rng, parameters = np.random.default_rng(seed), []
    for inputs, heads, width in (graph.features.shape[1], HEADS, HIDDEN), (HEADS * HIDDEN, 1, graph.classes):
        parameters += [glorot(rng, inputs, heads, width), glorot(rng, heads, width), glorot(rng, heads, width)]
    return parameters


def layer(parameters: Sequence[Array], adjacency: sa.Tensor, inputs: Array, dropout: float, seed: int) -> Array:
    """Each head takes a weighted mean of a node's neighbours. The heads' results lie side by side."""
    weights, own, neighbour = parameters
    messages = sa.einsum("if,fhd->ihd", sa.dropout(inputs, dropout, 2 * seed), weights)
    scores = sa.on(
        adjacency[:, :, None],
        lambda left, right: sa.leaky_relu(left + right, 0.2),
        sa.einsum("ihd,hd->ih", messages, own)[:, None],
        sa.einsum("jhd,hd->jh", messages, neighbour)[None],
    )
    attention = sa.dropout(sa.softmax(scores, axis=1), dropout, 2 * seed + 1)
    return sa.einsum("ijh,jhd->ihd", attention, messages).reshape(inputs.shape[0], -1)


@sa.jit
def predict(
    parameters: Sequence[Array], adjacency: sa.Tensor, features: sa.Tensor, dropout: float = 0.0, seed: int = 0
) -> Array:
    hidden = layer(parameters[:3], adjacency, features, dropout, 2 * seed)
    hidden = sa.where(hidden > 0, hidden, sa.expm1(sa.minimum(hidden, 0)))
    return layer(parameters[3:], adjacency, hidden, dropout, 2 * seed + 1)


@sa.jit
def train_step(
    state: Adam, adjacency: sa.Tensor, features: sa.Tensor, split: Split, step: int, seed: int
) -> tuple[Adam, Array]:
    def loss(parameters: Sequence[Array]) -> Array:
        return cross_entropy(predict(parameters, adjacency, features, DROPOUT, seed * 2**24 + step), split)

    value, gradients = sa.value_and_grad(loss)(state.parameters)
    return state.update(gradients, step, LEARNING_RATE, WEIGHT_DECAY), value


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=FOLDER_HELP)
    parser.add_argument("--epochs", type=int, default=1000, help="the most epochs to run")
    parser.add_argument("--patience", type=int, default=100, help="epochs with no better validation loss or accuracy")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    graph = citations(options.folder)
    state = Adam.start(initial_parameters(graph, options.seed))
    best, least_loss, most_right, improved = state.parameters, np.inf, 0.0, 0
    for step in range(1, options.epochs + 1):
        state, loss = train_step(state, graph.adjacency, graph.features, graph.train, step, options.seed)
        logits = predict(state.parameters, graph.adjacency, graph.features)
        held_out, right = float(cross_entropy(logits, graph.validation)), accuracy(logits, graph.validation)
        # As in the paper, either measure renews the patience, and the weights are kept if both are at their best.
        if held_out <= least_loss or right >= most_right:
            best = state.parameters if held_out <= least_loss and right >= most_right else best
            least_loss, most_right, improved = min(least_loss, held_out), max(most_right, right), step
        if step % 20 == 0:
            print(f"epoch {step}: training loss {loss:.3f}, validation loss {held_out:.3f} and accuracy {right:.1%}")
        if step - improved >= options.patience:
            print(f"stopped at epoch {step}")
            break
    score = accuracy(predict(best, graph.adjacency, graph.features), graph.test)
    print(f"test accuracy {score:.1%}")
    return score


if __name__ == "__main__":
    main()
