"""Recovers the stiffness of each spring in a hanging net from its motion, by differentiating the simulation."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Adam, Array
from matplotlib.figure import Figure

import sparsa as sa

TIME_STEP, DAMPING, GRAVITY = 0.004, 2.0, np.array([0.0, -1.0])


class Net(NamedTuple):
    incidence: sa.Tensor  # springs x masses: 1 at one end of each spring, and -1 at the other
    rest_lengths: Array
    start: Array  # masses x 2
    mobility: Array  # one over each mass, and zero for those that are pinned


def hanging_net(side: int) -> Net:
    """A square grid with diagonals, pinned along its top and pulled out of shape."""
    grid = np.arange(side * side).reshape(side, side)
    neighbours = (grid[1:, :-1], grid[1:, 1:]), (grid[:-1], grid[1:]), (grid[:-1, :-1], grid[1:, 1:])
    ends = np.concatenate([np.stack(pair, axis=-1).reshape(-1, 2) for pair in neighbours])
    coords = np.arange(len(ends)).repeat(2), ends.ravel()
    incidence = sa.from_coo(np.stack(coords), np.tile([1.0, -1.0], len(ends)), shape=(len(ends), grid.size))
    rest = np.stack([grid % side, -(grid // side)], axis=-1).reshape(-1, 2).astype(float)
    mobility = (grid.reshape(-1, 1) >= side).astype(float)
    start = rest + mobility * np.random.default_rng(0).normal(0, 0.15, rest.shape)
    return Net(incidence, np.linalg.norm(incidence @ rest, axis=1), start, mobility)


@sa.jit
def simulate(stiffnesses: Array, net: Net, steps: int) -> Array:
    """The positions after each step of the semi-implicit Euler method."""

    def advance(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        positions, velocities = state
        spans = net.incidence @ positions
        tensions = stiffnesses * (1 - net.rest_lengths / sa.norm(spans, axis=1))
        forces = GRAVITY - net.incidence.T @ (tensions[:, None] * spans) - DAMPING * velocities
        velocities = velocities + TIME_STEP * net.mobility * forces
        positions = positions + TIME_STEP * velocities
        return (positions, velocities), positions

    return sa.scan(advance, (net.start, sa.zeros(net.start.shape)), length=steps)[1]


@sa.jit
def fit_step(state: Adam, net: Net, observed: Array, step: int) -> tuple[Adam, Array]:
    def loss(logarithms: Array) -> Array:  # so that stiffnesses stay positive
        return sa.mean((simulate(sa.exp(logarithms), net, observed.shape[0]) - observed) ** 2)

    value, gradient = sa.value_and_grad(loss)(*state.parameters)
    return state.update([gradient], step, rate=0.05), value


def plot(path: Path, losses: Sequence[float], truth: Array, found: Array, motions: dict[str, Array]) -> None:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    progress, recovery, motion = figure.subplots(1, 3)
    progress.semilogy(losses)
    progress.set(xlabel="iteration", ylabel="mean squared error of the positions")
    recovery.axline((truth[0], truth[0]), slope=1, color="lightgrey", zorder=0)
    recovery.scatter(truth, found)
    recovery.set(xlabel="true stiffness", ylabel="recovered stiffness")
    for (label, positions), style in zip(motions.items(), ("-", ":", "--")):
        motion.plot(positions[:, -1, 1], style, label=label)
    motion.set(xlabel="step", ylabel="height of a bottom corner")
    motion.legend()
    figure.savefig(path)


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4, help="masses along each side")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--plot", type=Path, default=Path("springs.png"))
    options = parser.parse_args(arguments)

    net = hanging_net(options.side)
    truth = np.random.default_rng(1).uniform(20, 60, len(net.rest_lengths))
    observed, guess = simulate(truth, net, options.steps), np.full_like(truth, 35)
    state, losses = Adam.start([np.log(guess)]), []
    for step in range(1, options.iterations + 1):
        state, loss = fit_step(state, net, observed, step)
        losses.append(float(loss))
    found = np.exp(state.parameters[0])

    before, after = simulate(guess, net, options.steps), simulate(found, net, options.steps)
    plot(options.plot, losses, truth, found, {"observed": observed, "first guess": before, "recovered": after})
    error = float(abs(found / truth - 1).max())
    print(f"{len(truth)} stiffnesses, each recovered to within {error:.2%}; plotted in {options.plot}")
    return error


if __name__ == "__main__":
    main()
