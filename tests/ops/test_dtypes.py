import ml_dtypes
import numpy as np
import pytest
from processes import run
from samples import array, assert_matches, csr, sparse

import sparsa as sa


@pytest.mark.parametrize(
    ("left", "right"),
    [("f4", "f8"), ("i4", "f4"), ("i2", "i2"), ("u8", "i4"), ("?", "?"), ("?", "f4"), ("f2", "f4"), ("c8", "f8")],
)
def test_mixed_dtypes_promote_as_in_numpy(left, right):
    (tensor, a), x = sparse(6, 9, dtype="i4"), abs(array(9, 9, dtype="i4")).astype(right)
    tensor, a = abs(tensor).astype(left), abs(a).astype(left)
    if a.dtype.kind == "c":
        tensor, a = tensor * (1 + 2j), a * (1 + 2j)
    assert_matches(tensor @ x, a @ x)
    assert_matches(tensor + x[0], a + x[0])


@pytest.mark.parametrize("number", [2, 2.5, True, 1j, np.float64(2), np.int64(2), np.array(2, "f4")], ids=repr)
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_only_python_numbers_are_weak(dtype, number):
    tensor, a = sparse(4, 5, dtype=dtype)
    assert_matches(tensor * number, a * number)


@pytest.mark.parametrize(("left", "right"), [("i1", "i1"), ("i1", "u1"), ("u1", "u1")])
def test_eight_bit_products_are_exact(left, right):
    rng = np.random.default_rng(0)
    a, x = rng.integers(256, size=(5, 130)).astype(left), rng.integers(256, size=(130, 33)).astype(right)
    expected = a.astype("i4") @ x.astype("i4")
    assert_matches(sa.asarray(a, format="csr") @ x, expected)
    assert_matches(sa.matmul(a, x), expected)


def test_integers_keep_all_64_bits():
    tensor = sa.asarray(np.array([[2**62 + 1, 0, 2]]), format="csr")
    assert_matches(tensor @ np.array([1, 5, 1]), [2**62 + 3])
    assert_matches(tensor.astype("u8") + 2**63, tensor.to_numpy().astype("u8") + 2**63)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_accumulate_in_float32(dtype):
    ones = np.ones((4096, 1), dtype)  # a running sum in either type stops growing by 2048
    column = sa.asarray(ones, format="csr")
    for total in column.T @ ones[:, 0], column.sum(0), sa.cumsum(ones, 0)[-1]:
        assert_matches(total, np.array([4096], dtype))


def test_a_bfloat16_scalar_keeps_its_dtype():
    tensor, a = sparse(4, 5, dtype=ml_dtypes.bfloat16)
    assert_matches(tensor * ml_dtypes.bfloat16(2), a * ml_dtypes.bfloat16(2))


@pytest.mark.parametrize("dtype", ["?", "i1", "u2"])
def test_small_integers_are_summed_in_64_bits(dtype):
    a = np.full((2, 700), 100).astype(dtype)
    assert_matches(sa.asarray(a, format="csr").sum(1), a.sum(1))


def test_small_integers_compare_exactly_with_python_integers():
    tensor, a = sparse(4, 5, dtype="u1")
    assert_matches(tensor > -1, a > -1)
    assert_matches(tensor > 1000, a > 1000)


@pytest.mark.parametrize(("dtype", "result"), [("f4", "f4"), ("i8", "i8"), ("c8", "c8"), ("i1", "i4")])
def test_a_tensor_without_values_takes_the_other_dtype(dtype, result):
    pattern = csr([[5, 0, 5], [0, 0, 0]]).pattern
    assert_matches(pattern @ np.array([100, 1, 100], dtype), np.array([200, 0], result))


def test_bfloat16_is_imported_only_when_it_is_used():
    script = """
        tensor = sa.eye(3)
        assert (tensor @ np.ones(3)).tolist() == [1, 1, 1]
        print("ml_dtypes" in sys.modules, (tensor.astype("bfloat16") * 2).dtype)
    """
    assert run(script) == run(script) == "False bfloat16"  # the second time, from the disk cache


@pytest.mark.parametrize("format", ["dense", "(i, j) -> (j: dense, i: dense)", "nc16n4c"])
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_the_pattern_of_a_dense_tensor_takes_the_other_dtype(format, dtype):
    for rows in 2, 5:
        pattern, x = sa.asarray(array(rows, 3), format).pattern, np.array([1, 2, 4], dtype)
        expected = np.ones((rows, 3), dtype) @ x
        assert_matches(pattern @ x, expected)
        assert_matches(sa.constant(pattern) @ x, expected)
        assert_matches(sa.matmul(pattern, x, out=np.empty(rows, dtype)), expected)
        assert_matches(sa.jit(lambda pattern, x: pattern[:, ::-1] @ x)(pattern, x), expected)
        assert_matches(sa.jit(lambda x, pattern=pattern: pattern @ x)(x), expected)
        assert_matches(sa.sum(pattern, axis=1), np.full(rows, 3.0))
        assert_matches(pattern > 0.5, np.ones((rows, 3), bool))


def test_a_dense_pattern_keeps_its_name_in_messages():
    with pytest.raises(ValueError, match="a has shape"):
        sa.asarray(array(2, 3)).pattern @ array(4)


def test_the_pattern_of_a_scalar_takes_the_other_dtype():
    x = array(3).astype("f4")
    assert_matches(sa.asarray(7.0).pattern * x, x)


@pytest.mark.parametrize(("join", "count"), [("concatenate", 2), ("concatenate", 25), ("stack", 2)])
def test_joined_patterns_take_the_other_dtype(join, count):
    def product(pattern, x):
        return getattr(sa, join)([pattern] * count) @ x

    (tensor, a), x = sparse(4, 3), array(3).astype("f4")
    for function in product, sa.jit(product):
        assert_matches(function(tensor.pattern, x), getattr(np, join)([a != 0] * count) @ x)


@pytest.mark.parametrize("format", ["csr", "ell"])
def test_counts_of_repeats_that_are_changed_are_no_longer_cast(format):
    x = np.array([1, 2, 4])
    for make in lambda counts: counts.dot, lambda counts: sa.jit(lambda x: counts @ x):
        counts = sa.from_coo([[0, 0, 1, 1], [1, 1, 0, 2]], shape=(3, 3), format=format)
        product, values = make(counts), counts.values
        assert_matches(product(x), np.array([4, 5, 0]))
        values /= 8
        assert_matches(product(x), np.array([4, 5, 0]) / 8)
