import re

import numpy as np
import pytest
from samples import array, assert_matches, sparse

import sparsa as sa

PRODUCT = "Y[i,k] = A[i,j] * X[j,k]"


@pytest.mark.parametrize("format", ["csr", "csc", "bsr(4,4)", "dia", "ell", "coo", "hyb", "bucketed(2,4)"])
def test_a_format_is_walked_with_no_conversion(format):
    tensor = sparse(12, 12, format=format)[0]
    for text, x in (PRODUCT, array(12, 16)), ("y[i] = A[i,j] * X[j]", array(12)):
        explanation = sa.explain(text, A=tensor, X=x)
        assert explanation.conversions == [] and len(explanation.kernels) == 1


def test_a_conversion_is_shown():
    explanation = sa.explain("C[i,j] = A[i,j] + B[i,j]", A=sparse(6, 6)[0], B=sparse(6, 6, format="csc")[0])
    (conversion,) = explanation.conversions
    assert conversion in str(explanation)


def test_the_default_schedule_is_one_that_a_user_could_write():
    (tensor, a), x = sparse(12, 12), array(12, 16)
    (kernel,) = sa.explain(PRODUCT, A=tensor, X=x).kernels
    assert kernel.is_vectorized and kernel.is_parallel
    assert_matches(sa.compute(PRODUCT, schedule=eval(str(kernel.schedule)), A=tensor, X=x), a @ x)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [("haswell", r"vfmadd\w+ps.*ymm"), ("cascadelake", r"vfmadd\w+ps.*zmm"), ("neoverse-n1", r"fmla\s+v\d+\.4s")],
)
def test_other_processors_get_their_own_vector_code(target, instruction):
    explanation = sa.explain(PRODUCT, A=sparse(12, 12, dtype="f4")[0], X=array(12, 70, dtype="f4"), target=target)
    assert re.search(instruction, explanation.assembly)


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
def test_products_are_vector_code_whether_they_gather_or_scatter(format):
    a = sa.random(40, 40, density=0.2, dtype="float32", rng=0).asformat(format)
    loops = sa.explain("Y[i,k] = A[i,j] * X[j,k]", A=a, X=np.ones((40, 64), np.float32), target="haswell").loops
    reads = [line for line in loops.splitlines() if " = X" in line and "[" in line]
    assert reads and all(": +8" in line for line in reads)
