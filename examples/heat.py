"""Finds the flaws in a thin ring from how heat spreads in it, by differentiating a simulation on a sparse grid."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import Adam, Array
from matplotlib.figure import Figure

import sparsa as sa

SIDE = 10**9  # of the grid, of which only the ring's cells take memory
TIME_STEP, SMOOTHING = 0.1, 2e-4

# Heat flows from each neighbour at the sum of the two cells' conductivities. Where there is none, the edge insulates.
FLOW = "F[x,y] = M[x,y] * ({})".format(
    " + ".join(f"M[{at}] * (K[{at}] + K[x,y]) * (T[{at}] - T[x,y])" for at in ("x-1,y", "x+1,y", "x,y-1", "x,y+1"))
)
ROUGHNESS = "r = sum(x, y, M[x,y] * (M[x+1,y] * (K[x+1,y] - K[x,y])**2 + M[x,y+1] * (K[x,y+1] - K[x,y])**2))"


class Ring(NamedTuple):
    cells: sa.Tensor  # a pattern
    start: Array  # the temperature of each cell


def ring(radius: int) -> tuple[Ring, Array]:
    """A ring that is heated in a chequered pattern, and its true conductivities: one, but for three flaws."""
    box = np.indices((2 * radius + 1,) * 2).reshape(2, -1) - radius
    x, y = box[:, (np.hypot(*box) <= radius) & (np.hypot(*box) >= 0.6 * radius)]
    cells = sa.from_coo([x + SIDE // 2, y + SIDE // 2], shape=(SIDE, SIDE), format="dcsr")
    flaws = 0.8 * radius * np.exp(1j * np.array([0.5, 2.4, 4.6]))
    nearness = np.exp(-(abs((x + 1j * y)[:, None] - flaws) ** 2) / (0.15 * radius) ** 2)
    return Ring(cells, np.sin(0.5 * x) * np.sin(0.4 * y) + np.cos(0.3 * (x + y))), 1 - nearness @ [0.8, 0.6, 0.7]


@sa.jit
def simulate(conductivities: Array, ring: Ring, steps: int) -> Array:
    """The temperatures after each step of Euler's method."""
    M = ring.cells

    def advance(temperatures: Array, _: None) -> tuple[Array, Array]:
        flow = sa.compute(FLOW, M=M, K=M.with_values(conductivities), T=M.with_values(temperatures))
        temperatures = temperatures + TIME_STEP / 2 * flow.values
        return temperatures, temperatures

    return sa.scan(advance, ring.start, length=steps)[1]


@sa.jit
def fit_step(state: Adam, ring: Ring, observed: Array, step: int) -> tuple[Adam, Array]:
    def loss(logarithms: Array) -> Array:  # so that conductivities stay positive
        misfit = sa.sum((simulate(sa.exp(logarithms), ring, observed.shape[0]) - observed) ** 2) / observed.shape[0]
        roughness = sa.compute(ROUGHNESS, M=ring.cells, K=ring.cells.with_values(logarithms))
        return misfit + SMOOTHING * roughness

    value, gradient = sa.value_and_grad(loss)(*state.parameters)
    return state.update([gradient], step, rate=0.05), value


def plot(path: Path, cells: sa.Tensor, losses: Sequence[float], fields: dict[str, Array]) -> None:
    figure = Figure(figsize=(14, 3.2), layout="constrained")
    *pictures, progress = figure.subplots(1, len(fields) + 1)
    x, y = cells.coords - cells.coords.min(axis=1, keepdims=True)
    for axes, (title, values) in zip(pictures, fields.items()):
        image = np.full((y.max() + 1, x.max() + 1), np.nan)
        image[y, x] = values
        colours = {"vmin": 0, "vmax": 1.1} if "conductivity" in title else {"cmap": "coolwarm"}
        figure.colorbar(axes.imshow(image, origin="lower", **colours))
        axes.set(title=title, xticks=[], yticks=[])
    progress.semilogy(losses)
    progress.set(xlabel="iteration", ylabel="loss")
    figure.savefig(path)


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--radius", type=int, default=60, help="the ring's radius, in cells")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--plot", type=Path, default=Path("heat.png"))
    options = parser.parse_args(arguments)

    plate, truth = ring(options.radius)
    observed = simulate(truth, plate, options.steps)
    state, losses = Adam.start([np.zeros_like(truth)]), []
    for step in range(1, options.iterations + 1):
        state, loss = fit_step(state, plate, observed, step)
        losses.append(float(loss))
    found = np.exp(state.parameters[0])

    fields = {"last temperature": observed[-1], "true conductivity": truth, "recovered conductivity": found}
    plot(options.plot, plate.cells, losses, fields)
    error = float(abs(found - truth).max())
    print(f"{len(truth):,} conductivities, each recovered to within {error:.3f}; plotted in {options.plot}")
    return error


if __name__ == "__main__":
    main()
