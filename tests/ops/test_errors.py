import re

import numpy as np
import pytest
from samples import array, sparse

import sparsa as sa

NAMES = {"sa": sa, "np": np, "A": sparse(3, 4)[0], "x": array(4)}

# What a user writes, and a part of the message.
VALUE_ERRORS = {
    "A @ x[:3]": "a has shape (3, 4) and b has shape (3,)",
    "A @ 2": "b is a scalar",
    "A + x[:3]": "cannot be broadcast",
    "A * 10**400": "range",
    "A.sum(2)": "out of range: there is no axis 2",
    "A.sum((0, -2))": "twice",
    "sa.sum(np.ones((1,) * 17))": "at most 16",
    "sa.einsum('ij,j,k', A, x)": "3 terms, and 2 operands",
    "sa.einsum('ijk', A)": "'ijk' does not fit operand0",
    "sa.einsum('ij->k', A)": "'k' is in no operand",
    "sa.einsum('ij->ii', A)": "'i' is repeated",
    "sa.einsum('ii', A)": "index 'i' is 3 long",
    "sa.einsum('i2', A)": "'2' where an index letter should be",
    "sa.einsum(','.join('i' * 33), *[x] * 33)": "1 to 32 operands",
    "sa.einsum('ij,j', A, x, format='csr')": "csr has 2 dimensions",
    "sa.einsum('ij', A, format='crs')": "crs",
    "sa.compute('y[i] = A[i,j] *', A=A)": "^",
    "sa.compute('A[i,j] * x[j]', A=A, x=x)": "expected one assignment",
    "sa.compute('y[i] = A[i,j] * x[j]', A=A)": "x is in the expression",
    "sa.compute('y[i] = A[i,j]', A=A, x=x)": "x is not in the expression",
    "sa.compute('y[i] = A[i]', A=A)": "A is written with 1 indices",
    "sa.compute('y[i] = A[i,j] * x[i]', A=A, x=x)": "index 'i' is 3 long in A",
    "sa.compute('y[i,k] = x[i]', x=x)": "length of index 'k'",
    "sa.compute('y[i] = sum(i, x[i])', x=x)": "also used outside",
    "sa.compute('y[i] = max(x[i], 0)', x=x)": "maximum(a, b)",
    "sa.compute('y[i] = expo(x[i])', x=x)": "unknown function 'expo'",
    "sa.compute('y[i] = ' + '+'.join(['x[i]'] * 3000), x=x)": "nested",
    "sa.compute('y[i] = 1', shape=-1)": "not negative",
    "sa.compute('y[i] = 1', shape=2**70)": "shape",
    "sa.explain('y[i] = x[i]', x=x, target='z80')": "unknown target 'z80'",
}
TYPE_ERRORS = {
    "A @ x.astype(object)": "the dtype of b is object",
    "A @ np.ma.array(x)": "masked array",
    "A & A": "not defined for float64",
    "-(A > 0)": "not defined for bool",
    "A.sum(1.0)": "axis must be an integer",
    "sa.exp(A, A)": "exp(x)",
    "sa.softmax(A * 1j)": "real values",
    "sa.einsum(A, [0, 1])": "subscripts",
    "sa.einsum('ij', A, format=[])": "a format is",
    "sa.compute('y[i] = x[i]', x=x, schedule='fast')": "must be a Schedule",
    "sa.on(A, x)": "no function",
    "sa.on(A, lambda v: v if v > 0 else 0, x)": "sa.where",
    "sa.on(A, lambda v: v.sum(), x)": "one element at a time",
}


@pytest.mark.parametrize("code", VALUE_ERRORS | TYPE_ERRORS)
def test_an_error_names_its_cause(code):
    kind, messages = (ValueError, VALUE_ERRORS) if code in VALUE_ERRORS else (TypeError, TYPE_ERRORS)
    with pytest.raises(kind, match=re.escape(messages[code])) as caught:
        eval(code, dict(NAMES))
    assert isinstance(caught.value, sa.SparsaError)
