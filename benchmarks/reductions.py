"""Times reductions against NumPy, SciPy and PyTorch, and semirings against python-graphblas. Values are float32."""

import argparse

import inputs
import numpy as np
import scipy.sparse as sp
import scipy.special
from timing import compare

import sparsa as sa


def time_dense() -> None:
    x = 1 + inputs.normal(2000, 2000) / 1000
    for axis in 0, 1:
        for name in "argmax", "prod", "all", "count_nonzero", "var", "logsumexp", "nansum", "nanmax":
            ours, theirs = getattr(sa, name), getattr(np, name, scipy.special.logsumexp)
            np.testing.assert_allclose(ours(x, axis), theirs(x, axis), rtol=1e-3)
            compare(f"{name} along axis {axis}", 3, Sparsa=lambda: ours(x, axis), NumPy=lambda: theirs(x, axis))  # noqa: B023


def time_sparse(label: str, matrix: sp.csr_array) -> None:
    A = sa.asarray(matrix)
    rivals = {
        "argmax": lambda: matrix.argmax(axis=1),
        "count_nonzero": lambda: matrix.count_nonzero(axis=1),
        "nanmax": lambda: matrix.nanmax(axis=1),
        "var": lambda: matrix.power(2).mean(axis=1) - matrix.mean(axis=1) ** 2,
    }
    for name, theirs in rivals.items():
        compare(f"{name} of each row of {label}", 3, Sparsa=lambda: getattr(sa, name)(A, 1), SciPy=theirs)  # noqa: B023


def time_segments(label: str, matrix: sp.csr_array) -> None:
    import torch

    ids, n = matrix.indices.astype(np.int64), matrix.shape[1]
    x = inputs.normal(len(ids), 8)
    rows, places = torch.from_numpy(x), torch.from_numpy(ids)[:, None].expand(-1, 8)

    def fold(terms: torch.Tensor, kind: str) -> torch.Tensor:
        return torch.zeros(n, 8).scatter_reduce_(0, places, terms, kind, include_self=False)

    def softmax() -> torch.Tensor:
        weights = (rows - fold(rows, "amax").index_select(0, places[:, 0])).exp()
        return weights / fold(weights, "sum").index_select(0, places[:, 0])

    rivals = {"min": lambda: fold(rows, "amin"), "prod": lambda: fold(rows, "prod"), "softmax": softmax}
    for name, theirs in rivals.items():
        ours = getattr(sa, f"segment_{name}")
        compare(f"segment_{name} over the edges of {label}", 3, Sparsa=lambda: ours(x, ids, n), PyTorch=theirs)  # noqa: B023


def time_semiring(label: str, matrix: sp.csr_array, name: str) -> None:
    import graphblas as gb

    matrix = matrix.astype(bool) if name == "or_and" else matrix
    A, G, semiring = (
        sa.asarray(matrix),
        gb.io.from_scipy_sparse(matrix),
        getattr(gb.semiring, name.replace("or_and", "lor_land")),
    )
    x, X = (inputs.normal(matrix.shape[1], *width) for width in ((), (32,)))
    x, X = (x > 1, X > 1) if name == "or_and" else (x, X)
    products = {"a vector": (x, G.mxv, gb.Vector.from_dense(x)), "32 columns": (X, G.mxm, gb.Matrix.from_dense(X))}
    if matrix.nnz < 500_000:
        products["itself"] = A, G.mxm, G
    for other, (ours, multiply, theirs) in products.items():
        compare(
            f"{name} of {label} and {other}",
            3,
            Sparsa=lambda: sa.matmul(A, ours, semiring=name),  # noqa: B023
            GraphBLAS=lambda: multiply(theirs, semiring).new().wait(),  # noqa: B023
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    inputs.add_data_option(parser)
    parser.add_argument("--only", choices=["dense", "sparse", "segments", "min_plus", "or_and"])
    options = parser.parse_args()
    if options.only in (None, "dense"):
        time_dense()
    for label, matrix in inputs.graphs(options.data):
        for name, timer in ("sparse", time_sparse), ("segments", time_segments):
            if options.only in (None, name):
                timer(label, matrix)
        for name in "min_plus", "or_and":
            if options.only in (None, name):
                time_semiring(label, matrix, name)


if __name__ == "__main__":
    main()
