"""A result that already has the format that is asked for is not converted."""

import numpy as np
import pytest

import sparsa as sa


def doubled_in_place(A):
    A *= 2
    return A


def doubled_in_its_format(A):
    return sa.compute("B[i,j] = A[i,j] * 2", A=A, format=A.format)


@pytest.mark.parametrize("doubled", [doubled_in_place, doubled_in_its_format])
@pytest.mark.parametrize("format", ["csr", "coo", "bsr(2,2)"])
def test_a_result_on_an_operands_pattern_stays_as_it_is(doubled, format):
    a = np.triu(np.arange(16.0).reshape(4, 4))
    A, function = sa.asarray(a, format), sa.jit(doubled)
    assert not function.explain(A).conversions
    result = function(A)
    assert result.format == A.format and np.array_equal(result.to_numpy(), 2 * a)
