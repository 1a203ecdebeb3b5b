"""Times three layers of propagation, tuned beside untuned, on families of graphs whose ids say nothing."""

import argparse

import numpy as np
from families import FAMILIES
from inputs import normal
from timing import duration

import sparsa as sa


def propagate(A: sa.Tensor, X: np.ndarray) -> np.ndarray:
    for _ in range(3):
        X = A @ X
    return X


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["shuffled communities", "shuffled mesh", "shuffled roads", "power law"]
    parser.add_argument("families", nargs="*", default=usual, help=", ".join(FAMILIES))
    parser.add_argument("--nodes", type=int, default=400_000)
    parser.add_argument("--width", type=int, default=64, help="of the features; 0 for a vector")
    parser.add_argument("--seconds", type=float, default=10, help="of tuning, for each graph")
    options = parser.parse_args()
    for name in options.families:
        a = FAMILIES[name](options.nodes)
        A, X = sa.constant(sa.asarray(a)), normal(a.shape[1], *[options.width] * bool(options.width))
        layers = sa.jit(propagate)
        report, expected = sa.tune(layers, A, X, seconds=options.seconds, progress=False), propagate(a, X)
        assert abs(layers(A, X) - expected).max() < 1e-4 * abs(expected).max()
        formats = {str(format) for task in report.tasks for format in task.chosen.formats.values()}
        print(
            f"{name}, {a.nnz:,} entries: untuned {duration(report.default_seconds)}, "
            f"tuned {duration(report.tuned_seconds)} ({report.speedup:.2f}x), "
            f"converted in {duration(report.conversion_seconds)} to {', '.join(formats) or 'nothing else'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
