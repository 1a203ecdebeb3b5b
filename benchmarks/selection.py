"""Times `keep` against SciPy's masking, and the ten nearest rows by cosine against sparse_dot_topn.

All values are float32. Each side gets its operands in its own types, and the transpose as `csr`.
"""

import argparse
import os

import inputs
import numpy as np
import scipy.sparse as sp
from sparse_dot_topn import sp_matmul_topn
from timing import compare

import sparsa as sa

NEAREST = 10
THREADS = int(os.environ.get("SPARSA_NUM_THREADS") or len(os.sched_getaffinity(0)))


def roads(side: int) -> sp.csr_array:
    """A grid without a fifth of its streets."""
    nodes = np.arange(side * side).reshape(side, side)
    ends = np.hstack([[own[:-1].ravel(), own[1:].ravel()] for own in (nodes, nodes.T)])
    ends = ends[:, inputs.RNG.random(ends.shape[1]) < 0.8]
    return inputs.from_edges(ends.ravel(), ends[::-1].ravel(), (nodes.size, nodes.size))


def zeroing(matrix: sp.csr_array, least: float) -> sp.csr_array:
    result = matrix.copy()
    result.data *= result.data > least
    result.eliminate_zeros()
    return result


def time_keep(name: str, matrix: sp.csr_array) -> None:
    tensor, least, jitted = sa.asarray(matrix), 0.55, sa.jit(lambda A, least: A.keep(least < A))
    for result in tensor.keep(tensor > least), jitted(tensor, least):
        assert (result.to_scipy() != zeroing(matrix, least)).nnz == 0
    compare(
        f"keep half of {name}, {matrix.nnz:,} entries",
        5,
        Sparsa=lambda: tensor.keep(tensor > least),
        jit=lambda: jitted(tensor, least),
        eliminate_zeros=lambda: zeroing(matrix, least),
        multiply=lambda: matrix.multiply(matrix > least),
    )


@sa.jit
def nearest(rows: sa.Tensor, columns: sa.Tensor) -> sa.Tensor:
    return (rows @ columns).keep_top(NEAREST)


def time_nearest(name: str, matrix: sp.csr_array) -> None:
    lengths = np.sqrt(matrix.multiply(matrix).sum(axis=1))
    unit = sp.csr_matrix(sp.diags_array(1 / np.maximum(lengths, 1e-30)) @ matrix, dtype=np.float32).sorted_indices()
    transposed = unit.T.tocsr()
    rows, columns = sa.asarray(unit), sa.asarray(transposed)

    def theirs() -> sp.csr_matrix:
        return sp_matmul_topn(unit, transposed, NEAREST, n_threads=THREADS)

    np.testing.assert_allclose(nearest(rows, columns).sum(axis=1), np.ravel(theirs().sum(axis=1)), rtol=1e-4)
    compare(f"{NEAREST} nearest rows of {name}", 3, Sparsa=lambda: nearest(rows, columns), sparse_dot_topn=theirs)


def main() -> None:
    parser, timers = argparse.ArgumentParser(description=__doc__), {"keep": time_keep, "nearest": time_nearest}
    inputs.add_data_option(parser)
    parser.add_argument("--only", choices=timers)
    options = parser.parse_args()
    graphs = [*inputs.graphs(options.data), ("a road grid", roads(700))]
    for timer in [timers[options.only]] if options.only else timers.values():
        for name, matrix in graphs:
            timer(name, matrix)


if __name__ == "__main__":
    main()
