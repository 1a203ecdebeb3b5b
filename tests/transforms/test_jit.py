"""Arguments, results, captured values, and what a warm call checks."""

import gc
import inspect
import pickle
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from samples import array, assert_matches, assert_same_pattern, csr, sparse

import sparsa as sa

Pair = namedtuple("Pair", "first second")


@sa.jit
def doubled(x):
    return x * 2


def test_arguments_and_results_may_be_nested():
    def function(layer, inputs, *, shift):
        product = layer["matrix"] @ inputs.first + layer["biases"][1]
        return {"sum": product + shift, "rest": [None, "text", Pair(inputs.second * 2, layer["matrix"] * 2)]}

    (tensor, a), x, bias = sparse(4, 5), array(5, 3), array(3)
    result = sa.jit(function)({"matrix": tensor, "biases": (None, bias)}, Pair(x, 4), shift=0.5)
    assert_matches(result["sum"], a @ x + bias + 0.5)
    nothing, text, pair = result["rest"]
    assert (nothing, text, pair.first) == (None, "text", 8)
    assert_matches(pair.second, 2 * a)


def test_static_arguments_are_traced_for_each_value():
    def function(x, times, negate=False, name="sum"):
        for _ in range(times):
            x = x * 2
        return getattr(sa, name)(-x if negate else x)

    jitted, x = sa.jit(function, static_argnums=1), array(5)
    assert jitted(x, 1) == 2 * x.sum()
    assert jitted(x, 3, True) == -8 * x.sum()
    assert jitted(x, times=2, name="max") == 4 * x.max()
    with pytest.raises(TypeError, match="hashable"):
        jitted(x, [1])


def test_jitted_functions_inline_into_each_other():
    outer, x = sa.jit(lambda x: doubled(doubled(x) + 1)), array(3, 4)
    assert_matches(outer(x), 4 * x + 2)
    assert len(outer.explain(x).kernels) == 1


def test_a_function_may_return_an_argument_a_constant_or_nothing():
    x, tensor, constant = array(3), sparse(3, 3)[0], array(4)
    same, again, other, captured, number = sa.jit(lambda x, a: (x, x, a, constant, 2.5))(x, tensor)
    for result, original in (same, x), (again, x), (other.values, tensor.values), (captured, constant):
        assert_matches(result, original)
        assert not np.shares_memory(result, original)
    assert number == 2.5 and not np.shares_memory(same, again)
    assert sa.jit(lambda x: None)(x) is None and sa.jit(lambda: ())() == ()
    assert sa.jit(lambda s: s)(3) == 3


def test_captured_values_updated_in_place_are_seen():
    (tensor, a), weights, scale = sparse(5, 5), array(5), np.array(2.0)
    function = sa.jit(lambda x: (tensor.T @ x + tensor[::-1] @ x + tensor.asformat("coo") @ x + weights) * scale)
    x = array(5, seed=1)
    assert_matches(function(x), ((a.T + a[::-1] + a) @ x + weights) * 2)
    tensor.values *= 3
    weights += 1
    scale[...] = 5
    assert_matches(function(x), (3 * (a.T + a[::-1] + a) @ x + weights) * 5)


def test_shared_subexpressions_are_computed_once_and_dead_ones_dropped():
    def function(a, x):
        sa.exp(a.T @ x).sum()
        return sa.cumsum(a @ x, 0) * sa.cumsum(a @ x, 0)

    text = str(sa.jit(function).explain(sparse(6, 6)[0], array(6, 4)))
    kernels = [line for line in text.splitlines() if " = " in line]
    assert sum("a[" in line for line in kernels) == 1 and "exp" not in text


def test_shapes_may_be_used_as_numbers_sizes_and_conditions():
    @sa.jit
    def function(x):
        return x.reshape(x.shape[0] // 2, -1).sum(1) / x.shape[0] if x.shape[0] > 4 else x[1:]

    for size in 6, 8, 3, 10, 2:
        x = array(size)
        assert_matches(function(x), x.reshape(-1, 2).sum(1) / size if size > 4 else x[1:])


def test_a_number_argument_decides_the_pattern_as_it_does_eagerly():
    tensor, a = sparse(4, 5)
    above, power = sa.jit(lambda a, threshold: a > threshold), sa.jit(lambda a, exponent: a**exponent)
    for threshold in 1.0, -1.0, 2.0:
        assert_matches(result := above(tensor, threshold), a > threshold)
        assert isinstance(result, sa.Tensor) == (threshold > 0)
    assert_same_pattern(power(tensor, 3.0), tensor)
    assert_matches(power(tensor, 0.0), np.ones((4, 5)))


def test_the_entries_of_a_pattern_that_the_program_builds():
    def function(first, second, weights):
        union = first + second
        return union.with_values(union.values * weights), sa.concatenate([union.values, weights]), union.nnz

    jitted = sa.jit(function)
    for density in 0.4, 0, 0.8:
        (first, a), (second, b) = (sparse(5, 6, density=density, seed=seed) for seed in (0, 1))
        values = (a + b)[(a != 0) | (b != 0)]
        weights = array(len(values))
        scaled, joined, count = jitted(first, second, weights)
        assert_matches(scaled.values, values * weights)
        assert_matches(joined, np.concatenate([values, weights]))
        assert count == len(values)
    with pytest.raises(ValueError, match=f"stores {count} entries"):
        sa.jit(lambda a, b, weights: (a + b).with_values(weights))(first, second, weights[1:])


def test_a_warm_program_with_python_steps_still_checks_its_arguments():
    jitted = sa.jit(lambda a, b, x: (a + b)[1:] @ x)
    (first, a), (second, b) = sparse(4, 5), sparse(4, 5, format="csc", seed=1)
    assert_matches(jitted(first, second, array(5)), (a + b)[1:] @ array(5))
    with pytest.raises(ValueError, match="shape"):
        jitted(first, second, array(6))
    with pytest.raises(ValueError, match="broadcast"):
        jitted(first, second[1:], array(5))


def test_a_program_does_not_keep_its_first_arguments_alive():
    jitted, tensor, x = sa.jit(lambda a, x: a[1:] @ x), sparse(4, 5)[0], array(5)
    jitted(tensor, x)
    references = weakref.ref(tensor), weakref.ref(x)
    del tensor, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_pytorch_tensors_come_back_as_such():
    result = sa.jit(lambda a, x: {"y": a @ x})(csr([[0, 2]]), torch.tensor([1.0, 3.0], dtype=torch.float64))
    assert torch.equal(result["y"], torch.tensor([6.0], dtype=torch.float64))


def test_a_jitted_function_pickles():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert pickle.loads(pickle.dumps(sa.jit(abs)))(-2.0) == 2


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x: x if x.sum() > 0 else -x, "sa.where"),
        (lambda x: np.cbrt(x), "Sparsa has no np.cbrt"),
        (lambda x: np.array([x, x]), "Sparsa's operator"),
        (lambda x: np.ones(3)[x.astype(int)], "sa.take"),
        (lambda x: float(x[0]), "Return the value"),
        (lambda x: x[x > 0], "sa.where"),
        (lambda x: sa.full(x.astype(int).sum(), 1.0), "A size must be"),
    ],
)
def test_misusing_a_traced_value_points_at_the_line(function, advice):
    with pytest.raises(sa.SparsaError) as caught:
        sa.jit(function)(array(3))
    assert f"{__file__}:{inspect.getsourcelines(function)[1]}:" in str(caught.value) and advice in str(caught.value)


def test_a_traced_value_cannot_outlive_its_function():
    kept = []
    sa.jit(kept.append)(array(3))
    with pytest.raises(TypeError, match="kept after"):
        kept[0] + 1


@pytest.mark.parametrize("format", ["csr", "bsr(2,2)", "ell"])
def test_a_captured_tensor_at_a_mask_is_never_stale(format):
    tensor, rows = sparse(6, 5)[0].asformat(format), np.arange(6) % 2 == 0
    cells = sa.asarray(np.eye(6, 5, dtype=bool))
    jitted = sa.jit(lambda x: (tensor[rows] @ x, sa.sum(tensor[cells]), tensor[rows, 1:]))
    for turn in range(3):
        dense, (product, total, part) = tensor.to_numpy(), jitted(x := array(5))
        assert_matches(product, dense[rows] @ x)
        assert_matches(total, dense[cells.to_numpy()].sum())
        assert_matches(part.to_numpy(), dense[rows, 1:])
        tensor.values[:] += 1
        rows[turn] ^= bool(turn)
