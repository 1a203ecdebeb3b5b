"""SpGEMM gives each row the accumulator that suits its number of terms."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsa as sa


def rows_of(lengths, columns, rng):
    indices = np.concatenate([np.sort(rng.choice(columns, length, replace=False)) for length in lengths])
    values = rng.integers(-2, 3, len(indices)).astype(np.float32)  # exact, and some sums cancel
    return sp.csr_array((values, indices, np.cumsum([0, *lengths])), (len(lengths), columns))


@pytest.mark.parametrize("columns", [70, 4097, 60_000, 10**7])
def test_rows_of_every_size_in_turn(columns):
    """Flags, ranks, a bitmap, a sort and a hash table each leave the workspace clean for the next."""
    rng = np.random.default_rng(columns)
    a, b = (
        rows_of([0, 1, 200, 2, 3, 0, 7, 60, 4, 30, 1] * 6, 200, rng),
        rows_of(rng.integers(30, size=200), columns, rng),
    )
    ones = [sp.csr_array((np.ones(m.nnz), m.indices, m.indptr), m.shape) for m in (a, b)]
    pattern = (ones[0] @ ones[1]).sorted_indices()
    A, B = sa.asarray(a), sa.asarray(b)
    product = (A @ B).to_scipy()
    assert np.array_equal(product.indptr, pattern.indptr) and np.array_equal(product.indices, pattern.indices)
    assert (product != a @ b).nnz == 0
    positive = sa.jit(lambda A, B: (C := A @ B).keep(C > 0))(A, B).to_scipy()
    assert positive.has_canonical_format and (positive != (a @ b).maximum(0)).nnz == 0
