"""What a whole program costs beyond its kernels: the warm call, a step of a loop, and bags with offsets."""

import functools
import sys
from pathlib import Path

import numpy as np
import torch
from timing import compare, duration, race

import sparsa as sa

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import springs

RNG = np.random.default_rng(0)


def calls() -> None:
    """On operands so small that only the overhead is left."""
    a, b = (sa.random(8, 8, density=0.3, rng=seed) for seed in (0, 1))
    x = np.ones(8)
    cases = {
        "one result": (lambda a, x: a @ (a @ x), a, x),
        "three results": (lambda a, x: (a @ x, x + 1, x * 2), a, x),
        "trees": (lambda a, p: {"y": a @ p["w"] + p["b"], "z": [p["w"] * 2]}, a, {"w": x, "b": x}),
        "captured operands": (lambda y: a @ y + x, x),
        "a sparse and a dense result": (lambda a, x: (a * 2, a @ x), a, x),
        "a union, then a product": (lambda a, b, x: (a + b) @ x * 2, a, b, x),
        "a conversion": (lambda a, x: a.asformat("csc") @ x, a, x),
        "coords": (lambda a, x: x[a.coords[0]] * a.values, a, x),
    }
    for label, (function, *arguments) in cases.items():
        (seconds,) = race(functools.partial(sa.jit(function), *arguments), rounds=3)
        print(f"{label}: {duration(seconds)}")


def loops() -> None:
    for side in 4, 32:
        net = springs.hanging_net(side)
        stiffnesses = np.full(len(net.rest_lengths), 35.0)
        observed, state = springs.simulate(stiffnesses + 1, net, 1000), springs.Adam.start([np.log(stiffnesses)])
        forward, both = race(
            lambda: springs.simulate(stiffnesses, net, 1000),  # noqa: B023
            lambda: springs.fit_step(state, net, observed, 1),  # noqa: B023
            rounds=3,
        )
        print(f"1,000 steps of {len(stiffnesses)} springs: {duration(forward)}, with the gradient {duration(both)}")


def bags() -> None:
    for rows, width, count, length in (
        (10**6, 64, 2048, 40),
        (10**4, 16, 2048, 40),
        (10**5, 128, 32, 8),
        (10**6, 1, 2048, 100),
    ):
        table = RNG.standard_normal((rows, width), np.float32)
        offsets = np.append(0, np.cumsum(RNG.integers(2 * length + 1, size=count)))
        ids = RNG.integers(rows, size=offsets[-1])
        theirs = [torch.from_numpy(array) for array in (ids, table, offsets)]
        for mode in "sum", "mean", "max":
            compare(
                f"{mode} of {count} bags of about {length}, from {rows} x {width}",
                rounds=3,
                sparsa=lambda: sa.embedding_bag(table, ids, offsets, mode=mode),  # noqa: B023
                torch=lambda: torch.nn.functional.embedding_bag(*theirs, mode=mode, include_last_offset=True),  # noqa: B023
            )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("calls", "loops", "bags"):
        {"calls": calls, "loops": loops, "bags": bags}[name]()
