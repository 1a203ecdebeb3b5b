"""A program serves all that it can, and nothing that it cannot."""

import numpy as np
import pytest
from samples import HUGE, array, assert_matches, csr, entries, sparse

import sparsa as sa


def compiles():
    return sa.stats()["compiles"]


OPERATIONS = {
    "product": lambda a, b, x: a @ x,
    "transposed product": lambda a, b, x: a.T @ x,
    "sparse product": lambda a, b, x: a @ b,
    "union": lambda a, b, x: a + b.T,
    "row sums": lambda a, b, x: a.sum(1),
    "scaling": lambda a, b, x: a * float(len(x)),
    "threshold": lambda a, b, x: a > len(x) / 100,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_new_values_patterns_and_sizes_do_not_recompile(name):
    counts = set()
    for size, density in (9, 0.4), (9, 0), (30, 0.9), (400, 0.01), (2, 1):
        (first, a), (second, b) = (sparse(size, size, density=density, seed=seed) for seed in (0, 1))
        x = array(size, 8)
        assert_matches(OPERATIONS[name](first, second, x), OPERATIONS[name](a, b, x))
        counts.add(compiles())
    assert len(counts) == 1


def test_a_generic_kernel_takes_over_after_a_handful_of_widths():
    (tensor, a), before = sparse(5, 6, dtype="i8"), compiles()
    for width in range(2, 40):
        assert_matches(tensor @ array(6, width, dtype="i8"), a @ array(6, width, dtype="i8"))
    assert compiles() - before <= 8


def test_kinds_of_scalar_share_a_program():
    tensor, counts = csr([[0, 2]]), set()
    for number in 2.5, np.float64(-1), np.array(3.0):
        assert_matches(tensor * number, [[0, 2 * number]])
        counts.add(compiles())
    assert len(counts) == 1


def test_values_updated_in_place_are_seen_through_a_conversion():
    (first, a), (second, b) = sparse(6, 6), sparse(6, 6, format="csc", seed=1)
    assert_matches(first + second, a + b)
    first.values *= 2
    second.values *= 3
    assert_matches(first + second, 2 * a + 3 * b)


def test_a_program_for_one_shared_pattern_does_not_serve_two():
    (first, a), (second, b) = sparse(6, 6, dtype="i4"), sparse(6, 6, dtype="i4", seed=1)
    for other, values in (first, a), (second, b), (first.T, a.T), (first[::-1], a[::-1]), (first, a):
        assert_matches(first - other, a - values)


def test_a_program_that_stretches_a_dimension_does_not_serve_one_that_does_not():
    for left, right in ((4, 5), (1, 5)), ((4, 5), (4, 5)), ((1, 5), (4, 5)), ((1, 5), (1, 5)), ((1, 5), (0, 5)):
        (tensor, a), x = sparse(*left, dtype="f4"), array(*right, dtype="f4")
        assert_matches(tensor - x, a - x)
    with pytest.raises(ValueError, match="broadcast"):
        sparse(4, 5, dtype="f4")[0] - array(3, 5, dtype="f4")


def test_a_program_with_narrow_indices_does_not_serve_a_wide_shape():
    for size in 9, HUGE:
        first, second = (sa.from_coo([[n], [size - 1]], [1.0], shape=(2, size)) for n in (0, 1))
        assert entries(first + second) == {(0, size - 1): 1, (1, size - 1): 1}


def test_a_program_without_values_does_not_serve_a_tensor_with_them():
    tensor, x = csr([[0, 2, 3]]), np.ones(3)
    for operand, expected in (tensor.pattern, 2.0), (tensor, 5.0), (tensor.pattern, 2.0):
        assert_matches(operand @ x, [expected])


def test_a_warm_program_still_checks_its_arguments():
    tensor = csr([[0, 2, 3]]).astype("i1")
    assert_matches(tensor * 2, np.array([[0, 4, 6]], "i1"))
    with pytest.raises(ValueError, match="300 is out of range for int8"):
        tensor * 300
    assert_matches(tensor @ np.ones(3), [5.0])
    with pytest.raises(ValueError, match="shape"):
        tensor @ np.ones(2)
