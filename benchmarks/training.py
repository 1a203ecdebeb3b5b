"""Times steps of logistic regression on batches of 256 x 300 ids, and measures their memory.

    python benchmarks/training.py scaling   # 300M features against 30M
    python benchmarks/training.py SGD       # exact against lazy steps, after 10,000 of them; or AdamW
    python benchmarks/training.py tables    # the first step with 10 and 100 tables, from an empty cache

It holds up to 8.5 GB.
"""

import itertools
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
from timing import duration, race

import sparsa as sa

BATCH, IDS, FEATURES = 256, 300, 300_000_000
STEPS = 10_000


def loss(W: Any, X: Any, y: Any) -> Any:
    logits = sa.sum(X @ W, axis=1)
    return sa.mean(sa.softplus(logits) - y * logits)


class Trainer:
    """Each call takes a step at a new rate, on a new batch in which an id comes from each of 300 fields."""

    def __init__(self, weights: np.ndarray, name: str, **options: Any) -> None:
        self.rng, self.features, self.field = np.random.default_rng(0), len(weights), len(weights) // IDS
        self.noise = self.rng.integers(self.field, size=4 * BATCH * IDS, dtype=np.int32)
        self.firsts = np.tile(np.arange(IDS, dtype=np.int32) * self.field, BATCH)
        self.labels = self.rng.integers(2, size=BATCH).astype(np.float32)
        self.optimizer = getattr(sa.optim, name)([sa.Parameter(weights)], lr=0.01, **options)
        self.step, self.numbers = self.optimizer.minimize(loss), itertools.count()
        self.seconds: list[float] = []

    def __call__(self) -> None:
        ids = self.noise[self.rng.integers(3 * BATCH * IDS) :][: BATCH * IDS] + np.int32(self.rng.integers(self.field))
        ids -= (ids >= self.field) * np.int32(self.field)
        batch = sa.from_csr(np.arange(BATCH + 1) * IDS, ids + self.firsts, shape=(BATCH, self.features))
        self.optimizer.lr = 0.01 * (1.1 + math.cos(next(self.numbers) / 100))
        start = time.perf_counter()
        self.step(batch, self.labels)
        self.seconds.append(time.perf_counter() - start)


def median_steps(*runs: Trainer) -> list[float]:
    """The seconds for a step alone, without making its batch. The runs take turns."""
    for run in runs:
        run.seconds.clear()
    race(*runs)
    return [float(np.median(run.seconds)) for run in runs]


def table_of(features: int) -> np.ndarray:
    return np.full((features, 1), 1e-4, np.float32)


def scaling() -> None:
    large = Trainer(table_of(FEATURES), "Adagrad")
    for _ in range(200):
        large()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory: {peak / 1e6:.0f} MB, which is the table, its state and {peak / 1e6 - FEATURES * 8e-6:.0f} MB")
    small = Trainer(table_of(FEATURES // 10), "Adagrad")
    for _ in range(200):
        small()
    slow, fast = median_steps(large, small)
    print(f"Adagrad: {duration(slow)} at 300M features, {duration(fast)} at 30M ({slow / fast:.2f}x)")


def exact_against_lazy(name: str) -> None:
    options = {"SGD": {"momentum": 0.9, "weight_decay": 1e-4}, "AdamW": {}}[name]
    exact, lazy = (Trainer(table_of(FEATURES), name, lazy=is_lazy, **options) for is_lazy in (False, True))
    for _ in range(STEPS):
        exact()
    for _ in range(200):  # enough to touch every page; a lazy step does not depend on the past
        lazy()
    slow, fast = median_steps(exact, lazy)
    print(f"{name} after {STEPS:,} steps: exact {duration(slow)}, lazy {duration(fast)} ({slow / fast:.2f}x)")


def first_step(count: int) -> None:
    rng = np.random.default_rng(0)
    tables = [sa.Parameter(np.full((1000 + 100 * number, 32), 0.5, np.float32)) for number in range(count)]
    ids = [rng.integers(len(table), size=(2048, 2)) for table in tables]

    def pooled_loss(*arguments: Any) -> Any:
        return sa.mean(sa.concatenate([*map(sa.embedding_bag, arguments[:-1], arguments[-1])], axis=1) ** 2)

    step = sa.optim.RowWiseAdagrad(tables, lr=0.01).minimize(pooled_loss)
    start = time.perf_counter()
    step(ids)
    print(f"{count} tables: the first step takes {duration(time.perf_counter() - start)}")


def many_tables() -> None:
    for count in 10, 100:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"SPARSA_CACHE_DIR": cache}
            subprocess.run([sys.executable, __file__, str(count)], env=environment, check=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["scaling", "tables", "SGD", "AdamW"]:
        if part in ("SGD", "AdamW"):
            exact_against_lazy(part)
        elif part.isdigit():
            first_step(int(part))
        else:
            {"scaling": scaling, "tables": many_tables}[part]()
