"""Times the first call of long programs, each in a fresh process with an empty cache.

python benchmarks/compile_time.py [NAME ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import sparsa as sa

WIDTH, LAYERS = 32, 24
Call = Callable[[], object]


def graph(nodes: int) -> sa.Tensor:
    return sa.random(nodes, density=5 / nodes, dtype="float32", rng=0)


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def chain(*operators: Callable[..., object]) -> Callable[[int], Call]:
    """A thousand operators, drawn from these."""

    def forward(A, x, y):
        for choice in np.random.default_rng(0).integers(len(operators), size=1000):
            x = operators[choice](A, x, y)
        return x

    def case(nodes: int) -> Call:
        arguments = graph(nodes), normal(nodes), normal(nodes, seed=1)
        return lambda: sa.jit(forward)(*arguments)

    return case


def sparse_chain(nodes: int) -> Call:
    def forward(A, B, x):
        for _ in range(250):
            A = sa.softmax(A * 0.5 + B, axis=1).T
        return A @ x

    arguments = graph(nodes), graph(nodes).T.asformat("csr"), normal(nodes)
    return lambda: sa.jit(forward)(*arguments)


def attention_gradient(nodes: int) -> Call:
    def loss(weights, A, x):
        for query, key, value in weights:
            scores = sa.einsum("ij,id,jd->ij", A, x @ query, x @ key) * WIDTH**-0.5
            x = x + sa.softmax(scores, axis=1) @ (x @ value)
        return sa.sum(x * x)

    weights = [[normal(WIDTH, WIDTH, seed=3 * layer + n) for n in range(3)] for layer in range(LAYERS)]
    arguments = weights, graph(nodes), normal(nodes, WIDTH)
    return lambda: sa.jit(sa.grad(loss))(*arguments)


ELEMENTWISE = (lambda A, x, y: sa.tanh(x), lambda A, x, y: x + y, lambda A, x, y: x * 0.9, lambda A, x, y: sa.relu(x))
CASES = {
    "elementwise": chain(*ELEMENTWISE),
    "products": chain(lambda A, x, y: A @ x, lambda A, x, y: sa.tanh(x)),
    "mixed": chain(*ELEMENTWISE, lambda A, x, y: A @ x, lambda A, x, y: x - sa.mean(x)),
    "sparse": sparse_chain,
    "attention": attention_gradient,
}


def main(names: list[str]) -> None:
    for name in names or CASES:
        for nodes in 100, 20_000:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "--once", name, str(nodes)]
                seconds = float(subprocess.check_output(command, env=os.environ | {"SPARSA_CACHE_DIR": cache}))
            what = "the gradient of 24 attention layers" if name == "attention" else f"1,000 operators, {name}"
            print(f"{what}, on {nodes:,} nodes: {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--once"]:
        call, start = CASES[sys.argv[2]](int(sys.argv[3])), time.perf_counter()
        call()
        print(time.perf_counter() - start)
    else:
        main(sys.argv[1:])
