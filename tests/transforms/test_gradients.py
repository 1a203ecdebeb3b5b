"""Gradients, against PyTorch and finite differences."""

import numpy as np
import pytest
import torch
from drawing_functions import check_gradient
from samples import array, assert_matches, assert_same_pattern, csr, sparse

import sparsa as sa
from sparsa.compiler.notation.functions import FUNCTIONS

REAL = np.dtype(np.float64)


def is_real_valued(function):
    try:
        return function.signature(*[REAL] * function.arity)[1] == REAL
    except TypeError:
        return False


@pytest.mark.parametrize("arity", [1, 2, 3])
def test_the_derivative_of_every_elementwise_function(arity):
    """Each function has a row of its own, so that one program covers them all."""
    names = [name for name, function in FUNCTIONS.items() if function.arity == arity and is_real_valued(function)]
    rng = np.random.default_rng(0)
    operands = rng.uniform(0.1, 0.9, (len(names), arity, 8))
    for name, own in zip(names, operands):
        own += name == "arccosh"
        own *= 1 if name in ("arccosh", "sqrt", "rsqrt", "power") or "log" in name else rng.choice([-1, 1], own.shape)
    values = sa.jit(lambda rows: [getattr(sa, name)(*row) for name, row in zip(names, rows)])

    def rows_of(operands):
        return [list(own) for own in operands]

    found = np.array(sa.grad(lambda rows: sum(map(sa.sum, values(rows))))(rows_of(operands)))
    for number, step in enumerate(np.eye(arity)[:, :, None] * 1e-6):
        slopes = (np.array(values(rows_of(operands + step))) - np.array(values(rows_of(operands - step)))) / 2e-6
        for name, derivative, slope in zip(names, found[:, number], slopes):
            np.testing.assert_allclose(derivative, slope, rtol=1e-6, atol=1e-8, err_msg=name)


def test_second_derivatives():
    tensor, x = sparse(7, 7)[0], array(7, 3) / 4

    def loss(x):
        return sa.sum(sa.tanh(sa.softmax(sa.einsum("ij,id,jd->ij", tensor, x, x)) @ x)[np.array([2, 2, 5])] ** 2)

    norm = sa.jit(lambda x: sa.sum(sa.grad(loss)(x) ** 2))
    check_gradient(norm, [x], (0,), np.random.default_rng(0))
    assert sa.grad(sa.grad(sa.grad(lambda s: s**4)))(2.0) == 48


def test_an_inner_gradient_does_not_confuse_the_outer_variable():
    assert sa.grad(lambda x: x * sa.grad(lambda y: x + y)(x))(3.0) == 1
    assert sa.grad(lambda x: sa.grad(lambda y: x * y * y)(x))(3.0) == 12


def test_argnums_trees_and_auxiliary_results():
    def loss(layer, times, x, unused, *, shift):
        y = layer["weights"] @ x * times + layer["bias"][0] + shift
        return sa.sum(y * y), {"y": y}

    w, x = array(3, 4, dtype="f4"), array(4, dtype="f4")
    both = sa.value_and_grad(loss, (0, 2, -1), has_aux=True)
    (value, extra), (layer, dx, unused) = both({"weights": w, "bias": [x[:3]]}, 2, x, array(2), shift=1)
    y = w @ x * 2 + x[:3] + 1
    for found, expected in zip(
        (value, extra["y"], layer["weights"], layer["bias"][0], dx, unused),
        (y @ y, y, 4 * np.outer(y, x), 2 * y, 4 * y @ w, np.zeros(2)),
    ):
        assert_matches(found, expected)


@pytest.mark.parametrize("format", ["csr", "coo", "ell", "dia", "bsr(2,2)", "hyb"])
def test_a_sparse_operand_s_gradient_has_its_pattern(format):
    (tensor, a), x = sparse(5, 7, format=format), array(7, 3)
    gradient = sa.grad(lambda a: sa.sum((a @ x) ** 2) + sa.sum(a.values**2) + sa.sum(a + 1))(tensor)
    assert_same_pattern(gradient, tensor)
    assert_matches(gradient.values, (2 * a @ x @ x.T + 2 * a + 1)[tuple(tensor.coords)])


def test_tied_maxima_share_the_gradient():
    x = np.array([[3.0, 1, 3], [-2, -2, -2]])
    shares = torch.func.grad(lambda x: x.amax(1).sum())(torch.tensor(x)).numpy()
    assert_matches(sa.grad(lambda x: x.max(1).sum())(x), shares)
    assert_matches(sa.grad(lambda x: x.max(1, stored=True).sum())(csr(x)), shares)
    assert_matches(sa.grad(lambda x: sa.segment_max(x.reshape(-1), np.repeat([0, 2], 3), 3).sum())(x), shares)
    assert_matches(sa.grad(lambda x: sa.embedding_bag(x.T, [[0, 1, 2]], mode="max").sum())(x), shares)


def test_a_norm_has_gradient_zero_at_zero():
    assert_matches(sa.grad(lambda x: sa.norm(x, 1).sum())(np.array([[0.0, 0], [3, 4]])), [[0, 0], [0.6, 0.8]])


def test_stop_gradient():
    assert_matches(sa.grad(lambda x: sa.sum(x * sa.stop_gradient(x * x)))(array(4)), array(4) ** 2)


def test_an_absent_entry_passes_no_gradient_even_against_infinity():
    gradient = sa.grad(lambda x: sa.sum(sa.sqrt(csr([[0, 4], [0, 0]]) * x)))(np.array([0.0, 1]))
    assert_matches(gradient, [0, 1.0])


def test_a_table_s_gradient_stores_the_distinct_rows_that_were_looked_up():
    def loss(table, ids, features):
        bags = sa.embedding_bag(table, ids, mode="mean", padding_id=0)
        return sa.sum(bags**2) + sa.sum(table[ids[:, 0]] * 3) + sa.sum(features @ table)

    table, features, by_rows = array(50, 4), csr(np.eye(50)[[7, 41]]), sa.jit(sa.grad(loss, sparse=True))
    for ids in np.array([[9, 0, 9], [30, 7, 0]]), np.array([[1, 2, 3]]), np.zeros((0, 3), int):
        gradient = by_rows(table, ids, features)
        assert gradient.format == sa.Format("row_sparse")
        assert set(gradient.coords[0]) == {7, 41, *ids.flat} - {0}
        assert_matches(gradient, sa.grad(loss)(table, ids, features))
    assert sa.grad(lambda table, x: x.sum(), sparse=True)(table, table).nnz == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sa.grad(lambda x: x * 2)(array(3)), "scalar"),
        (lambda: sa.grad(sa.sum)(np.arange(3)), "floats"),
        (lambda: sa.grad(sa.sum, 1)(array(3)), "argnums"),
        (lambda: sa.grad(sa.sum, has_aux=True)(array(3)), "pair"),
        (lambda: sa.grad(lambda x: (x.sum(), x))(array(3)), "has_aux"),
        (lambda: sa.grad(lambda x: x[np.array([1])].sum() + x.sum(), sparse=True)(array(3, 2)), "read whole"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sa.SparsaError, match=message):
        call()


@pytest.mark.parametrize(
    ("source", "target"), [("coo", "csr"), ("coo", "csc"), ("ell", "csr"), ("csr", "ell"), ("bsr(2,2)", "dcsr")]
)
def test_the_gradient_of_a_conversion_moves_each_value_back(source, target):
    coords, weights = np.array([[3, 0, 3, 1, 0], [1, 2, 1, 0, 0]]), np.arange(1.0, 17).reshape(4, 4)
    A = sa.from_coo(coords, np.ones(5), shape=(4, 4), format=source, duplicates="keep" if source == "coo" else "sum")
    at_entries = weights[*A.asformat(target).coords]
    gradient = sa.jit(sa.grad(lambda A: A.asformat(target).values ** 2 @ at_entries))
    assert np.array_equal(gradient(A).values, (2 * A.to_numpy() * weights)[*A.coords])
    assert target != "csr" or "invert the conversion" in str(gradient.explain(A))
