"""Sparsa inside SciPy, PyTorch and Keras, beside each one's own way. Name the parts to run: solve, torch, keras."""

import itertools
import sys

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from timing import compare

import sparsa as sa

rng = np.random.default_rng(0)


def warmed(step):
    """A row's state takes its memory in the first pass over the 64 batches."""
    for _ in range(64):
        step()
    return step


def solve():
    for side, method in itertools.product((30, 200), ("cg", "bicgstab")):
        line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
        S, b = sp.kronsum(line, line, format="csr"), rng.normal(size=side * side)
        compare(
            f"{method} on a {side} x {side} grid",
            rounds=5,
            sparsa=lambda A=sa.asarray(S), b=b, method=method: sa.solve(A, b, method, rtol=1e-8),  # noqa: B008
            scipy=lambda S=S, b=b, method=method: getattr(sla, method)(S, b, rtol=1e-8),
        )
    L, shifted = sp.csr_array(sp.tril(S)), sp.csr_array(S + 0.1 * sp.eye_array(len(b)))
    compare(
        "gmres(20) on that grid, shifted",
        rounds=5,
        sparsa=lambda A=sa.asarray(shifted): sa.solve(A, b, "gmres", rtol=1e-8, restart=20),  # noqa: B008
        scipy=lambda: sla.gmres(shifted, b, rtol=1e-8),
    )
    compare(
        "its lower triangle",
        sparsa=lambda A=sa.asarray(L): sa.solve_triangular(A, b),  # noqa: B008
        scipy=lambda: sla.spsolve_triangular(L, b),
    )


def torch():
    import torch

    import sparsa.torch as st

    rows, width = 1_000_000, 32
    ids = torch.from_numpy(rng.zipf(1.1, size=(64, 256, 20)) % rows)

    def stepper(layers, optimizers, **options):
        table, head = layers.EmbeddingBag(rows, width, mode="sum", **options), torch.nn.Linear(width, 1)
        made, batches = optimizers([*table.parameters()], [*head.parameters()]), itertools.cycle(ids)

        def step():
            for optimizer in made:
                optimizer.zero_grad()
            head(table(next(batches))).square().mean().backward()
            for optimizer in made:
                optimizer.step()

        return warmed(step) if layers is st or options else step

    compare(
        f"Adam on {rows:,} x {width}, 256 bags of 20",
        rounds=5,
        sparsa=stepper(st, lambda table, head: [st.optim.Adam(table + head)]),
        sparsa_lazy=stepper(st, lambda table, head: [st.optim.Adam(table + head, lazy=True)]),
        torch_lazy=stepper(torch.nn, lambda a, b: [torch.optim.SparseAdam(a), torch.optim.Adam(b)], sparse=True),
        torch_dense=stepper(torch.nn, lambda table, head: [torch.optim.Adam(table + head, fused=True)]),
    )


def keras():
    import sparsa.keras as sk  # it chooses the backend

    features = 30_000_000
    X = sa.from_padded(rng.zipf(1.1, size=(64 * 256, 30)) % features, shape=(64 * 256, features))
    dataset = sk.batches(X, rng.integers(2, size=len(X)), 256)

    def stepper(optimizer):
        model, numbers = sys.modules["keras"].Sequential([sk.SparseDense(1, "sigmoid")]), itertools.cycle(range(64))
        model.compile(optimizer, "binary_crossentropy")
        return lambda: model.train_on_batch(*dataset[next(numbers)])

    compare(f"Keras on {features:,} features", rounds=5, sparsa=warmed(stepper(sk.Adam())), keras_adam=stepper("adam"))


if __name__ == "__main__":
    for name in sys.argv[1:] or ("solve", "torch", "keras"):
        {"solve": solve, "torch": torch, "keras": keras}[name]()
