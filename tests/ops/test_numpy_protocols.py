"""NumPy's functions take tensors, parameters and traced values, and never make a sparse one dense on the quiet."""

import drawing_numpy
import numpy as np
import pytest
import scipy.special
from samples import array, assert_matches, assert_same_pattern, hypersparse, sparse

import sparsa as sa

# Each takes a 4 x 5 matrix, and a dense one of that shape.
CALLS = {
    "ufuncs": lambda a, x: (np.exp(a), np.add(x, a), np.absolute(a), np.radians(a), scipy.special.expit(a)),
    "composed ufuncs": lambda a, x: (np.fmax(a, x), np.logaddexp(a, x), np.fabs(a), *np.divmod(a, x), np.vecdot(a, x)),
    "keywords": lambda a, x: (np.add(a, 1, dtype=np.float32), np.divide(x, a, out=x * 0, where=a != 0)),
    "methods of ufuncs": lambda a, x: (np.add.reduce(a), np.maximum.reduce(a, 1), np.subtract.outer(x[0], a[0])),
    "reductions": lambda a, x: (np.sum(a, 0, np.float32), np.amax(a, axis=1, keepdims=True), np.cumsum(a, 1)),
    "norms": lambda a, x: (np.linalg.norm(a, axis=0), np.linalg.norm(a, 1, 1), np.linalg.norm(a, np.inf, None, True)),
    "joins": lambda a, x: (
        np.concatenate([x, a], 1),
        np.vstack([a, x[0]]),
        np.hstack([a, a]),
        np.stack([a, a], 1),
    ),
    "products": lambda a, x: (np.dot(a, x.T), np.inner(x, a), np.einsum("ij,ij->i", a, x), np.outer(a[0], x[0])),
    "shapes": lambda a, x: (
        np.reshape(a, (2, 10), order="F"),
        np.expand_dims(a, 1),
        np.moveaxis(a, 0, 1),
        np.flip(a),
    ),
    "parts": lambda a, x: (np.take(a, [3, 0], axis=1), np.diag(a, 1), np.triu(a), np.diff(a), *np.split(a, 2)),
    "choices": lambda a, x: (
        np.where(x > 0, a, 0),
        np.clip(a, -1, 2),
        np.round(a / 7, 2),
        np.nan_to_num(a * np.inf, posinf=9),
    ),
    "copies": lambda a, x: (np.roll(a, (1, -2), (0, 1)), np.repeat(a, 2, 1), np.tile(a, (2, 1, 2))),
    "fills": lambda a, x: (np.zeros_like(a), np.full_like(a, 2, dtype=int), np.broadcast_to(a[:1], (2, 3, 5))),
}


@pytest.mark.parametrize("name", CALLS)
def test_numpys_functions_give_numpys_answers(name):
    (tensor, a), x, function = sparse(4, 5), array(4, 5), CALLS[name]
    with np.errstate(invalid="ignore"):
        wanted = function(a, x)
    for found in function(tensor, x), sa.jit(function)(tensor, x), sa.jit(function)(a, x):
        for result, expected in zip(found, wanted, strict=True):
            assert_matches(result, expected)


@pytest.mark.parametrize("seed", range(12))
def test_drawn_calls(seed):
    drawing_numpy.check(seed)


def test_a_sparse_result_stays_sparse_however_large():
    huge = hypersparse()
    for result in np.sqrt(huge), np.multiply(2, huge), np.round(huge), np.zeros_like(huge), np.clip(huge, 0, 2):
        assert_same_pattern(result, huge)
    assert np.sum(huge) == 6 and np.trace(huge) == 0 and np.shape(huge) == huge.shape


@pytest.mark.parametrize(
    "call", [np.linalg.inv, np.median, np.cbrt, np.asarray, np.add.reduceat, lambda a: np.sum(a, where=True | (a > 0))]
)
def test_what_sparsa_lacks_is_refused(call):
    tensor, function = sparse(3, 3)[0], (lambda a: call(a, [0])) if call == np.add.reduceat else call
    with pytest.raises(sa.SparsaError, match="never made dense"):
        function(tensor)
    with pytest.raises(TypeError, match=r"(?s)test_numpy_protocols\.py.*traced value"):
        sa.jit(lambda a: function(a))(array(3, 3))


def test_numpy_does_the_rest_for_what_is_dense_already():
    a = array(3, 3)
    for x in sa.asarray(a), sa.Parameter(a.copy()):
        assert np.median(x) == np.median(a) and np.array_equal(np.cbrt(x), np.cbrt(a))
        assert np.array_equal(np.take(x, [-1]), a[-1, -1:]) and np.array_equal(np.round(x, 1), a)


def test_an_export_is_found_by_its_name(monkeypatch):
    monkeypatch.setattr(sa, "__all__", [*sa.__all__, "median"])
    monkeypatch.setattr(sa, "median", lambda x, axis=None: ("found", axis), raising=False)
    assert np.median(sa.eye(2), 1) == ("found", 1)


@pytest.mark.parametrize("format", ["csr", "ell", "dense"])
def test_an_array_changes_in_place(format):
    def update(x, other):
        x += other
        x *= other
        x -= other
        return np.negative(x, out=x)

    (tensor, a), given = sparse(4, 5, format=format), array(4, 5, dtype=np.float32)
    for function in update, sa.jit(update):
        function(x := given.copy(), tensor)
        assert_matches(x, update(given.copy(), a))


def test_adding_to_an_array_touches_only_the_entries():
    x = np.lib.stride_tricks.as_strided(memory := np.zeros(2 * 10**6), (10**6, 10**6), (8, 8))
    x += sa.from_coo([[1, 1, 5], [2, 2, 0]], [1.0, 2.0, 4.0], shape=x.shape, duplicates="keep")
    assert memory[:6].tolist() == [0, 0, 0, 3, 0, 4] and memory.sum() == 7


def test_a_tensor_may_be_out_if_it_keeps_its_pattern():
    tensor, a = sparse(4, 4)
    assert np.square(tensor, out=tensor) is tensor
    assert_matches(tensor, a**2)
    with pytest.raises(ValueError, match="pattern"):
        np.negative(tensor.T, out=tensor)


def test_a_dense_tensor_may_be_out():
    tensor = sa.asarray(array(2, 3))
    assert np.add(array(2, 3), 1, out=tensor) is tensor
    assert_matches(tensor, array(2, 3) + 1)


def accumulate(x):
    total = np.zeros(3)
    total += x
    return total


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda A: np.ones((3, 3), int).__iadd__(A), "cannot hold"),
        (lambda A: np.ones(3).__iadd__(A), "wrong dimensions"),
        (lambda A: np.broadcast_to(1.0, (3, 3)).__iadd__(A), "read-only"),
        (lambda A: A.sum(0, out=np.ones((1, 3))), "wrong dimensions"),
        (lambda A: np.add(A, 1, out=sa.Parameter(np.ones((3, 3)))), "into a parameter"),
        (lambda A: sa.jit(accumulate)(np.ones(3)), "sa.zeros"),
    ],
)
def test_a_bad_out_is_refused(mistake, message):
    with pytest.raises(sa.SparsaError, match=message):
        mistake(sparse(3, 3)[0])


def test_gradients_pass_through():
    (tensor, a), x = sparse(4, 5), array(5)
    expected = (a != 0) * (1 - np.tanh(a) ** 2) * x

    def loss(A):
        return np.sum(np.multiply(x, np.tanh(A)))

    assert_matches(sa.grad(loss)(tensor), expected)
    values = pytest.importorskip("torch").tensor(tensor.values, requires_grad=True)
    loss(tensor.with_values(values)).backward()
    assert np.allclose(values.grad, expected[a != 0])
    with pytest.raises(TypeError, match="gradient"):
        a += tensor.with_values(values)


def test_a_function_of_sizes_is_a_number_and_compiles_nothing():
    scaled, halved = (
        sa.jit(lambda x: x / np.sqrt(len(x.shape) * x.shape[0])),
        lambda x: x[: int(np.ceil(x.shape[0] / 2))],
    )
    assert_matches(sa.jit(halved)(array(5)), halved(array(5)))
    scaled(np.ones(2000, np.float32))
    before = sa.stats()["compiles"]
    assert_matches(scaled(np.ones(2500, np.float32)), np.full(2500, 0.02))
    assert sa.stats()["compiles"] == before


def test_on_takes_numpys_ufuncs():
    tensor, a = sparse(4, 5)
    assert_matches(
        sa.on(tensor, lambda v: np.where(v > 0, np.exp(v), np.float64(2) * v), tensor),
        np.where(a > 0, np.exp(a), 2 * a),
    )


def test_nan_to_num_mends_each_part_of_a_complex_number():
    z = np.array([complex(1, np.nan), 0, complex(-np.inf, 2)], np.complex64)
    for function in np.nan_to_num, sa.jit(lambda x: np.nan_to_num(x)):
        np.testing.assert_array_equal(function(sa.asarray(z, "coo")).to_numpy(), np.nan_to_num(z), strict=True)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda A: np.add(A, A, dtype="int32"), TypeError, "cannot cast float64 to int32"),
        (lambda A: A.astype("float32", casting="safe"), TypeError, "by the rule 'safe'"),
        (lambda A: np.repeat(A, -1), ValueError, "negative"),
        (lambda A: -A.astype(bool), NotImplementedError, "not defined for bool"),
        (lambda A: np.ones((2, 2, 2)) @ sa.stack([A] * 3), ValueError, "Batch dimensions"),
    ],
)
def test_what_numpy_refuses_is_refused(mistake, kind, message):
    with pytest.raises(kind, match=message) as caught:
        mistake(sa.eye(2))
    assert isinstance(caught.value, sa.SparsaError)


@pytest.mark.parametrize("count", [0, 1])
def test_a_single_element_stays_sparse_when_it_is_broadcast(count):
    x = sa.from_coo(np.zeros((1, count), int), np.full(count, 3.0), shape=(1,))
    result = np.broadcast_to(x, (2, 4))
    assert result.nnz == 8 * count and np.array_equal(result.to_numpy(), np.full((2, 4), 3.0 * count))
