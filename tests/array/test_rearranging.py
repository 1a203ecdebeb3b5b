import numpy as np
import pytest
from drawing_formats import check_invariants, draw_format

import sparsa as sa
from sparsa.compiler.formats.format import is_dense


def draw(rng, shape):
    dense = (rng.integers(1, 9, shape) * (rng.random(shape) < 0.4)).astype(rng.choice(["int8", "float32"]))
    return dense, dense if rng.random() < 0.15 else sa.asarray(dense, draw_format(rng, len(shape)))


def agree(result, expected, *operands):
    if any(isinstance(operand, sa.Tensor) and not is_dense(operand.format) for operand in operands):
        assert not is_dense(result.format)
        check_invariants(result)
        result = result.to_numpy()
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("seed", range(3))
def test_structural_operations_match_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        shape = rng.integers(rng.random() < 0.9, 5, ndim := rng.integers(1, 5))
        (a, first), (b, second) = draw(rng, shape), draw(rng, shape)
        axes, axis, k = rng.permutation(ndim), rng.integers(-ndim, ndim), rng.integers(-3, 4)
        agree(sa.transpose(first, axes), a.transpose(axes), first)
        agree(sa.stack([first, second, first], axis), np.stack([a, b, a], axis), first, second)
        agree(sa.concatenate([first, first], None), np.concatenate([a, a], None), first)
        for sizes in (-1,), (1, *shape[axes]), tuple(shape[axes]):
            agree(sa.reshape(first, sizes), a.reshape(sizes), first)
        if ndim > 1:
            agree(sa.tril(first, k), np.tril(a, k), first)
            agree(sa.triu(first, k), np.triu(a, k), first)
        shape[axis] = rng.integers(4)
        c, third = draw(rng, shape)
        agree(sa.concatenate([first, third], axis), np.concatenate([a, c], axis), first, third)


def test_results_keep_a_format_that_adds_no_zeros():
    ones = np.ones((4, 4))
    assert [sa.tril(sa.asarray(ones, f)).format for f in ("csc", "ell", "coo", "bsr(2,2)")] == [
        "csc",
        "ell",
        "coo",
        "csr",
    ]
    assert sa.tril(sa.asarray(ones, "bsr(2,2)")).nnz == 10
    assert sa.stack([sa.eye(2)] * 2).format == "csf" and sa.eye(2, format="coo").reshape(4).format == "coo"
    narrow = sa.eye(200, format="(i, j) -> (i: dense, j: compressed(index=8))")
    assert sa.concatenate([narrow, narrow], 1).format == "csr"


def test_unstored_values_take_the_other_operands_dtype():
    ones, other = sa.eye(2).pattern, sa.eye(2, dtype="int8")
    assert sa.concatenate([ones, other]).dtype == np.int8 and sa.stack([ones, ones])._stored_values() is None


def test_huge_shapes_do_not_overflow():
    size = 10**12
    tensor = sa.from_coo([[size - 1], [size - 2]], shape=(size, size), format="dcsr")
    assert tensor.reshape(10**6, -1).coords.tolist() == [[10**6 - 1], [10**18 - 2]]
    assert sa.tril(tensor, 10**30).nnz == 1 and sa.triu(tensor).nnz == 0
    assert sa.eye(10**6).reshape(10**12, 1).format == "dcsr"
    with pytest.raises(ValueError, match="64 bits"):
        tensor.reshape(-1)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda a: a.reshape(4, -1), "cannot reshape"),
        (lambda a: a.reshape(-1, -1), "cannot reshape"),
        (lambda a: a.transpose(0, 0), "each of the 2 dimensions once"),
        (lambda a: sa.stack([a, a], 3), "out of range: there is no axis 3"),
        (lambda a: sa.stack([a, a.T]), "array 1 has shape"),
        (lambda a: sa.concatenate([a, a.T]), "only along axis 0"),
        (lambda a: sa.concatenate([]), "at least one"),
        (lambda a: sa.tril(a[0]), "at least 2 dimensions"),
    ],
)
def test_bad_arguments(operation, message):
    with pytest.raises(sa.SparsaError, match=message):
        operation(sa.eye(2, 3))
