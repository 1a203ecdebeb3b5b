"""What people bring along from NumPy, SciPy and JAX: it works as it does there, or the error says what does."""

import collections
import dataclasses

import numpy as np
import pytest
from samples import array, assert_matches, sparse

import sparsa as sa


class Settings(dict):
    def __init__(self, first, second):
        super().__init__(first=first, second=second)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: collections.OrderedDict(b=x, a=x),
        lambda x: collections.defaultdict(list, a=x),
        lambda x: Settings(x, x),
    ],
)
def test_a_dict_keeps_its_class_and_order(make):
    given = make(array(3))
    for found in sa.jit(lambda tree: tree)(given), sa.grad(lambda tree: sum(map(sa.sum, tree.values())))(given):
        assert type(found) is type(given) and list(found) == list(given)
        assert getattr(found, "default_factory", list) is list


def test_static_arguments_that_are_equal_but_compute_differently_are_told_apart():
    scaled = sa.jit(lambda x, factors: x * factors[0], static_argnums=1)
    assert [scaled(np.ones(2, int), (one,)).dtype for one in (1, 1.0)] == [np.int64, np.float64]
    assert [np.signbit(scaled(np.ones(2), (zero,))[0]) for zero in (0.0, -0.0)] == [False, True]


def test_an_arrays_methods_work_under_jit():
    def habits(x, y):
        ids = y.astype(int)
        return x.squeeze().copy(), x.squeeze(-1).flatten(), x.squeeze().dot(y), y.dot(2.0), ids << 2, 64 >> abs(ids)

    for arguments in (array(2, 1, 3, 1), array(3)), (array(1, 4, 3, 1), array(3)):
        for found, expected in zip(sa.jit(habits)(*arguments), habits(*arguments), strict=True):
            assert_matches(found, expected)


@pytest.mark.parametrize("join", ["stack", "concatenate"])
def test_many_pieces_are_joined_under_jit(join):
    def pieces(x):
        return [x.astype("float32"), *[x] * 600, x.astype("float32") * 2]

    x = array(3, dtype=np.int16)
    assert_matches(sa.jit(lambda x: getattr(sa, join)(pieces(x)))(x), getattr(np, join)(pieces(x)))


def test_on_takes_a_function_that_uses_each_value_again():
    def root(square):
        guess = square
        for _ in range(24):
            guess = (guess + square / guess) / 2
        return guess

    tensor, a = sparse(5, 6)
    assert_matches(sa.on(tensor, root, np.abs(a) + 1), np.where(a, np.sqrt(np.abs(a) + 1), 0))


@dataclasses.dataclass
class Model:
    weight: np.ndarray


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        (lambda A: A.eliminate_zeros(), TypeError, r"A.keep\(A != 0\)"),
        (lambda A: sa.jit(lambda A: A.setdiag(1))(A), TypeError, "sa.diags"),
        (lambda A: sa.asarray(A, np.float32), TypeError, "dtype='float32'"),
        (lambda A: sa.asarray(A, "float32"), ValueError, "dtype='float32'"),
        (lambda A: sa.jit(lambda model: model.weight)(Model(array(2))), TypeError, "model is of type Model.*static"),
        (lambda A: sa.jit(lambda x: x.squeeze(0))(array(2, 1)), ValueError, "its size is not 1"),
        (lambda A: sa.grad(lambda A, n: A.sum() * n, 1)(A, 3), TypeError, "argument 1 holds int64"),
        (lambda A: sa.arange(np.inf), ValueError, "finite"),
    ],
)
def test_an_error_says_what_to_write(mistake, kind, advice):
    with pytest.raises(kind, match=advice):
        mistake(sparse(3, 3)[0])


@pytest.mark.parametrize("format", ["dense", "nc16n4c", "(i, j) -> (j: dense, j - i: dense)"])
def test_the_pattern_of_a_dense_tensor_traces(format):
    a = array(3, 5).astype(np.float32)
    tensor, scaled = sa.asarray(a, format), lambda tensor: 2 * tensor * tensor.pattern
    assert sa.jit(scaled)(tensor).dtype == np.float32
    assert_matches(sa.jit(scaled)(tensor), 2 * a)
    assert_matches(sa.grad(lambda tensor: sa.sum(scaled(tensor)))(tensor), np.full_like(a, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda module, x: module.copysign(x, 0.0) - module.copysign(x, -0.0),
        lambda module, x: module.arctan2(0.0, x) - module.arctan2(-0.0, x),
        lambda module, x: module.copysign(x, module.where(x > 0, -0.0, 0.0)),
    ],
)
def test_the_two_zeros_are_told_apart_in_one_expression(function):
    assert_matches(sa.jit(lambda x: function(sa, x))(array(20)), function(np, array(20)))


def test_shapes_and_axes_may_be_any_sequence():
    def habits(module, x):
        return x.transpose(np.argsort([2, 0, 1])), x.reshape(np.array([6, -1])), module.full(range(2, 4), 1.0)

    x = array(2, 3, 4)
    for found, expected in zip(sa.jit(lambda x: habits(sa, x))(x), habits(np, x), strict=True):
        assert_matches(found, expected)


@pytest.mark.parametrize("format", ["dense", "csf"])
def test_an_ellipsis_of_no_dimensions_still_parts_ids(format):
    (tensor, a), ids = sparse(2, 3, 4, format=format), np.array([2, 0, 1])
    for pick in lambda x, ids: x[:, ids, ..., ids], lambda x, ids: x[:, :, ..., :], lambda x, ids: x[0, 1, ..., 2]:
        assert_matches(sa.jit(pick)(tensor, ids), pick(a, ids))


@pytest.mark.parametrize("kind", [np.int32, np.uint8])
def test_a_scale_may_be_any_integer(kind):
    assert_matches(sa.upsample(array(2, 3), kind(2)), array(2, 3).repeat(2, 0).repeat(2, 1))


def test_a_mistake_in_a_single_operator_points_at_the_callers_line():
    with pytest.raises(TypeError, match=r"test_habits\.py"):
        sa.segment_sum(array(3), np.arange(3), np.array([3]))


def test_asarray_converts_a_traced_value_inside_its_program():
    a, x = np.array([[1.0, 0, 2], [0, 3, 0]]), np.array([1.0, 2, 3])
    A = sa.asarray(a, "csr")

    def normalised(A, x):
        doubled = sa.asarray(x, copy=True)
        doubled *= 2
        return sa.asarray(A, "csc", "float32"), sa.asarray(A) @ doubled

    converted, product = sa.jit(normalised)(A, x)
    assert (converted.format, converted.dtype) == ("csc", np.float32) and np.array_equal(converted.to_numpy(), a)
    assert product.tolist() == [14, 12] and x.tolist() == [1, 2, 3]
    assert sa.grad(lambda A: sa.sum(sa.asarray(A, "csc") @ x))(A).values.tolist() == [1, 3, 2]
    assert sa.jit(lambda n, x: sa.asarray(n) * x)(2.0, x.astype(np.float32)).dtype == np.float64
    assert sa.jit(lambda P, x: sa.asarray(P) @ x)(A.pattern, x.astype(np.float32)).dtype == np.float32
    with pytest.raises(ValueError, match=r"use sa\.keep"):
        sa.jit(lambda a: sa.asarray(a, "csr"))(a)
    with pytest.raises(TypeError, match="traced value"):
        sa.jit(sa.constant)(A)
