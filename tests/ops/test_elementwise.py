import operator

import numpy as np
import pytest
import scipy.special
from samples import array, assert_matches, assert_same_pattern, csr, entries, sparse

import sparsa as sa

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("name", ["add", "sub", "mul", "lt", "ge", "eq", "ne"])
def test_operators_on_any_mix_of_operands(name):
    function, (first, a), (second, b) = getattr(operator, name), sparse(5, 9), sparse(5, 9, format="csc", seed=1)
    assert_matches(function(first, second), function(a, b))
    assert_matches(function(b, first), function(b, a))
    assert_matches(function(2, first), function(2, a))


@pytest.mark.parametrize("name", ["and_", "or_", "xor"])
def test_bitwise_operators(name):
    function, (first, a), (second, b) = getattr(operator, name), sparse(5, 9, dtype="i4"), sparse(9, dtype="i4")
    assert_matches(function(first, second), function(a, b))


@pytest.mark.parametrize("shape", [(9,), (1, 9), (5, 1), (1, 1), (2, 1, 9)])
def test_sparse_operands_broadcast(shape):
    (first, a), (second, b) = sparse(5, 9), sparse(*shape, density=0.7)
    assert_matches(first + second, a + b)
    assert_matches(second * array(5, 9), b * array(5, 9))


KEEP_THE_PATTERN = {
    "negation": lambda library, x: -x,
    "scaling": lambda library, x: x * 0,
    "numerator": lambda library, x: x / array(9),
    "floor division": lambda library, x: x // 2,
    "remainder": lambda library, x: x % 3,
    "square": lambda library, x: x**2,
    "cube": lambda library, x: x ** np.array(3.0),
    "tanh": lambda library, x: library.tanh(x),
    "threshold": lambda library, x: x > 1,
    "maximum": lambda library, x: library.maximum(x, 0),
    "clip": lambda library, x: library.clip(x, -1, 2),
    "clip above": lambda library, x: library.clip(x, None, 2),
    "where": lambda library, x: library.where(x > 1, x, 0),
    "sum with itself": lambda library, x: x - x,
}
TURN_DENSE = {
    "offset": lambda library, x: x + 1,
    "exp": lambda library, x: library.exp(x),
    "denominator": lambda library, x: 1 / x,
    "zeroth power": lambda library, x: x**0,
    "negative power": lambda library, x: x**-1,
    "exponent": lambda library, x: 2**x,
    "threshold": lambda library, x: x > -1,
    "maximum": lambda library, x: library.maximum(x, 1),
    "clip": lambda library, x: library.clip(x, 1, 2),
    "where": lambda library, x: library.where(x > 1, x, 7),
}


@pytest.mark.parametrize("case", KEEP_THE_PATTERN)
def test_what_is_zero_at_zero_keeps_the_pattern(case):
    function, (tensor, a) = KEEP_THE_PATTERN[case], sparse(5, 9)
    assert_same_pattern(function(sa, tensor), tensor)
    assert_matches(function(sa, tensor), function(np, a))


@pytest.mark.parametrize("case", TURN_DENSE)
def test_the_rest_is_dense(case):
    function, (tensor, a) = TURN_DENSE[case], sparse(5, 9)
    assert isinstance(function(sa, tensor), np.ndarray)
    assert_matches(function(sa, tensor), function(np, a))


def test_a_wide_scalar_is_not_rounded_to_decide_the_pattern():
    (tensor, a), tiny = sparse(5, 9, dtype="f2"), np.float32(1e-9)
    assert_matches(sa.maximum(tensor, tiny), np.maximum(a, tiny))
    assert_matches(tensor > -tiny, a > -tiny)


def test_patterns_do_not_depend_on_values():
    first, second = csr([[1, 0, 2, 0]]), csr([[-1, 5, 0, 0]])
    assert entries(first + second) == {(0, 0): 0, (0, 1): 5, (0, 2): 2}
    assert entries(first * 0 * second) == {(0, 0): 0}
    assert entries(first / second) == {(0, 0): -1, (0, 2): np.inf}


def test_a_sum_of_eight_patterns():
    pairs = {f"A{n}": sparse(7, 30, density=0.1, seed=n) for n in range(8)}
    text = "S[i,j] = " + " + ".join(f"{name}[i,j]" for name in pairs)
    result = sa.compute(text, **{name: tensor for name, (tensor, _) in pairs.items()})
    assert_matches(result, sum(a for _, a in pairs.values()))
    assert result.nnz == np.count_nonzero(sum(abs(a) for _, a in pairs.values()))


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "ell", "bsr(2,2)", "dia", "hyb(1)"])
def test_on_evaluates_only_at_the_entries(format):
    tensor, s, t = sparse(5, 9, format=format)[0], array(5, 1), array(1, 9)
    result = sa.on(tensor, lambda s, t: sa.sigmoid(s + t), s, t)
    assert_same_pattern(result, tensor)
    assert_matches(result, scipy.special.expit(s + t) * tensor.pattern.to_numpy())


def test_on_reads_other_patterns_and_captured_values():
    (first, a), (second, b), x = sparse(5, 9), sparse(5, 9, seed=1), array(9)
    assert_matches(sa.on(first, lambda other: sa.exp(other) * x + 1, second), (np.exp(b) * x + 1) * (a != 0))
    assert_matches(sa.on(first, lambda: 2.0), 2.0 * (a != 0))


def test_on_a_stretched_absent_entry():
    assert_matches(sa.on(csr([[0]]), sa.exp, np.ones((2, 2))), np.zeros((2, 2)))


@pytest.mark.parametrize("constant", ["10**-3", "10**20", "(1 / 4)", "(7 // -2)"])
def test_constants_in_index_notation_combine_as_in_python(constant):
    assert_matches(sa.compute(f"y[i] = x[i] * {constant}", x=array(5)), array(5) * eval(constant))


def test_a_computed_constant_power_keeps_the_pattern():
    tensor = csr([[4, 0, 9]])
    assert_same_pattern(sa.compute("Y[i,j] = A[i,j] ** (1 / 2)", A=tensor), tensor)


@pytest.mark.parametrize(
    ("name", "number"), [("arctan2", 1.0), ("arctan2", -1.0), ("hypot", 0.0), ("logical_or", False)]
)
def test_a_number_keeps_the_same_pattern_eagerly_and_under_jit(name, number):
    a, function = np.array([[1.0, 0], [0, -2]]), getattr(sa, name)
    A, expected = sa.asarray(a, "csr"), getattr(np, name)(a, number)
    for result in function(A, number), sa.jit(lambda A: function(A, number))(A):
        assert isinstance(result, sa.Tensor) == (expected[0, 1] == 0)
        assert_matches(result, expected)
