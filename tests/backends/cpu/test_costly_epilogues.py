import numpy as np
import pytest
from samples import array, sparse

import sparsa as sa

A, DENSE = sparse(37, 20, density=0.1)
X, B = array(20), array(37)


@pytest.mark.parametrize("format", ["csr", "dcsr", "coo"])
def test_a_costly_function_of_single_totals_is_a_vector_pass(format):
    function, tensor = sa.jit(lambda A, x, b: sa.tanh(A @ x + b)), A.asformat(format)
    *_, last = function.explain(tensor, X, B).kernels
    assert "tanh" in last.expression and "sum" not in last.expression and last.is_vectorized
    np.testing.assert_allclose(function(tensor, X, B), np.tanh(DENSE @ X + B))


def test_it_may_read_and_replace_a_carry():
    square, dense = sparse(20, 20, density=0.2)
    found, _ = sa.jit(lambda A, x: sa.scan(lambda y, step: (sa.tanh(A @ y) + y * step, step), x, x[:3]))(square, X)
    expected = X
    for step in X[:3]:
        expected = np.tanh(dense @ expected) + expected * step
    np.testing.assert_allclose(found, expected)


def test_cheap_functions_and_those_of_whole_rows_stay_fused():
    assert len(sa.jit(lambda A, x, b: sa.relu(A @ x + b)).explain(A, X, B).kernels) == 1
    assert len(sa.jit(lambda A, x: sa.tanh(A @ x)).explain(A, array(20, 8)).kernels) == 1
