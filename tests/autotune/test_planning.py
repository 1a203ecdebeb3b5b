"""Formats across a whole program, and work on constants."""

import gc
import weakref

import numpy as np
import pytest
from recording import record, with_format
from samples import array, assert_matches, csr, sparse

import sparsa as sa
from sparsa.backends.cpu import adaptive
from sparsa.compiler.formats.format import as_format
from sparsa.compiler.records.record import Choice, Option

TURNED = sa.Format("(i, j) -> (j: dense, i: dense)")


def option(seconds, *conversions):
    """Each conversion is an operand's number, a format and its seconds."""
    layout = tuple((number, as_format(format, 2)) for number, format, _ in conversions)
    return Option(Choice(layout), seconds, tuple(cost for *_, cost in conversions))


def in_turn(*options):
    remaining = iter(options)
    return lambda candidates: next(remaining)


def test_the_best_format_for_each_product_alone_is_not_the_best_plan():
    """Alone, the first takes dcsr (0.3 + 0.4) and the second ell (the same). Together they share coo for 1.2."""
    (A, a), x, X = sparse(30, 20), array(20), array(20, 8)
    first = [option(0.3, (1, "dcsr", 0.4)), option(0.4, (1, "coo", 0.4))]
    second = [option(0.3, (1, "ell", 0.4)), option(0.4, (1, "coo", 0.4))]
    both = sa.jit(lambda A, x, X: (A @ x, A @ X))
    record(both, (A, x, X), in_turn(first, second))
    for operand, format in (x, "dcsr"), (X, "ell"):
        assert sa.jit(lambda A, y: A @ y).explain(A, operand).conversions == [
            f"A = convert(A, {format})  # at each call"
        ]
    assert both.explain(A, x, X).conversions == ["A = convert(A, coo)  # at each call"]
    for result, expected in zip(both(A, x, X), (a @ x, a @ X)):
        assert_matches(result, expected)


def test_a_conversion_that_no_one_kernel_repays_is_shared_by_forward_and_backward():
    (A, a), X = sparse(30, 20), array(20, 8)
    gradient = sa.jit(sa.grad(lambda X, A: sa.sum(sa.tanh(A @ X))))

    def options_of(candidates):
        numbers = [n for n, operand in enumerate(candidates.task.operands) if operand.is_sparse]
        return [option(0.6, (number, "dcsr", 0.5)) for number in numbers]

    record(gradient, (X, A), options_of)
    record(lambda X, A: A @ X, (X, A), options_of)
    assert len(gradient.explain(X, A).conversions) == 1 and not sa.jit(lambda X, A: A @ X).explain(X, A).conversions
    assert_matches(gradient(X, A), a.T @ (1 - np.tanh(a @ X) ** 2))


def test_activations_stay_transposed_between_layers():
    (V, v), (W, w), x = sparse(24, 20), sparse(12, 24), array(17, 20)
    layers = sa.jit(lambda x, V, W: sa.relu(x @ V.T) @ W.T)
    # Turning both ways costs more than it saves, unless the two in the middle cancel.
    record(layers, (x, V, W), lambda _: [option(0.5, (0, TURNED, 0.3), (1, TURNED, 0.3))])
    assert len(layers.explain(x, V, W).conversions) == 2
    assert_matches(layers(x, V, W), np.maximum(x @ v.T, 0) @ w.T)


def test_converting_back_cancels():
    (A, a), x = sparse(6, 5), array(5)
    there_and_back = sa.jit(lambda A, x: A.asformat("csc").asformat("ell").asformat("csr") @ x)
    assert not sa.jit(lambda A, x: A.asformat("csc").asformat("csr") @ x).explain(A, x).conversions
    assert not there_and_back.explain(A, x).conversions
    assert_matches(there_and_back(A, x), a @ x)
    # Filled blocks store zeros, which stay stored.
    assert sa.jit(lambda A: A.asformat("bsr(2,2)", fill=True).asformat("csr"))(A).nnz > A.nnz


def test_values_that_may_change_are_never_served_stale():
    (A, a), x = sparse(30, 20), array(20)
    product = sa.jit(lambda A, x: A @ x)
    record(product, (A, x), with_format("bsr(2,2)"))
    assert "at each call" in str(product.explain(A, x))
    for factor in 1, 2, 4:
        assert_matches(product(A, x), factor * a @ x)
        A.values *= 2


@pytest.fixture
def preparations(monkeypatch):
    counted, prepare = [], adaptive.Variant.prepare
    monkeypatch.setattr(adaptive.Variant, "prepare", lambda *given: counted.append(None) or prepare(*given))
    return counted


def test_work_on_a_constant_is_done_once_for_each(preparations):
    smooth = sa.jit(lambda A, x: (A / sa.sum(sa.abs(A), axis=1, keepdims=True)).asformat("csc") @ x)
    for seed in range(3):  # each may get the address of the last, which is gone
        (A, a), before = sparse(8, 9, seed=seed), sa.stats()["compiles"]
        A = sa.constant(A)
        for width in 1, 1, 1:
            x = array(9, width)
            assert_matches(smooth(A, x), a / np.maximum(abs(a).sum(1, keepdims=True), 1) @ x, 1e-9)
        assert seed == 0 or sa.stats()["compiles"] == before
    assert len(preparations) == 3
    assert smooth.explain(A, x).conversions[0].endswith("csc)  # once for each constant")


@pytest.mark.parametrize("format", ["csc", "(i, j) -> (i: dense, j: compressed(index=32))"])
def test_a_converted_constant_may_have_the_pattern_of_another_argument(format):
    (A, a), x = sparse(9, 9), array(9)
    A = sa.constant(A)
    B = sa.jit(lambda A: A.asformat(format))(A)
    assert_matches(sa.jit(lambda A, B, x: (A * A).asformat(format) @ x + B @ x)(A, B, x), (a * a + a) @ x)


def test_asking_for_the_format_that_a_value_has_converts_nothing():
    assert not sa.jit(lambda A, x: (A * 2).asformat("csr") @ x).explain(sparse(9, 9)[0], array(9)).conversions


def test_a_result_of_constants_alone_is_the_callers_own():
    doubled, A = sa.jit(lambda A: (A * 2, sa.sum(A, axis=1))), sa.constant(csr([[1, 0], [2, 3]]))
    for _ in range(2):
        tensor, sums = doubled(A)
        assert tensor.values.tolist() == [2, 4, 6] and sums.tolist() == [1, 5]
        tensor.values[:], sums[:] = 0, 0


@pytest.mark.parametrize("is_captured", [False, True])
def test_dense_weights_are_packed_once_and_freed_with_their_constant(is_captured, preparations):
    a, w = array(5, 64, dtype="u1"), array(32, 64, dtype="i1")
    W = sa.constant(w)
    product = sa.jit(lambda a, *given: a @ (given[0] if given else W).T)
    arguments = (a,) if is_captured else (a, W)
    record(
        product,
        arguments,
        with_format(
            "nc16n4c" if not is_captured else "(c, n) -> (n // 16: dense, c // 4: dense, n % 16: dense, c % 4: dense)",
            2,
        ),
    )
    for rows in 5, 6, 7:
        assert np.array_equal(product(a[:1].repeat(rows, 0), *arguments[1:])[-1], a[0].astype(int) @ w.T)
    assert len(preparations) == 1
    if not is_captured:
        values = weakref.ref(W._as_array())
        W = arguments = None
        gc.collect()
        (programs,) = product._programs.values()
        assert values() is None and not programs[0].executable._prepared and not programs[0].executable._plans


@pytest.mark.parametrize("format", ["dense", "bsr(2,2)", "dia"])
@pytest.mark.parametrize("finish", [lambda y: y, lambda y: sa.where(y > 0, y, 0)])
def test_planned_padding_never_meets_an_infinity(format, finish):
    A, product = sa.constant(csr([[0, 3], [2, 0]])), sa.jit(lambda A, x: finish(A @ x))
    record(product, (A, np.ones(2)), with_format(format))
    assert product.explain(A, np.ones(2)).conversions
    for x, expected in ([np.inf, 5], [15, np.inf]), ([1, 2], [6, 2]), ([np.inf, 5], [15, np.inf]):
        assert product(A, np.array(x, float)).tolist() == expected


def test_a_notebook_gets_spy_plots_and_names_stay_text():
    page = (
        sa.jit(lambda operands: operands["<b>"] @ operands["x"])
        .explain({"<b>": csr(np.eye(3)), "x": array(3)})
        ._repr_html_()
    )
    assert page.count("<svg") == 1 and page.count("h1v1h-1z") == 3
    assert "<b>" not in page and "&lt;b&gt;: 3 x 3, 3 entries, csr" in page


@pytest.mark.parametrize("function", [lambda A, s: (A @ A.T) * s, lambda A, s: A.asformat("csc") * s])
def test_a_result_on_a_pattern_that_was_made_once(function):
    A, jitted = sparse(9, 9)[0], sa.jit(function)
    for scale, constant in zip([2.0, 3.0, 4.0], [sa.constant(A)] * 3):
        assert_matches(jitted(constant, scale), function(A, scale).to_numpy())


def test_complex_padding():
    (A, a), product = sparse(20, 20, dtype="c8"), sa.jit(lambda A, x: A @ x)
    x = array(20, dtype="c8") * 1j
    record(product, (A, x), with_format("(i, j) -> (i // 8: dense, j - i: compressed, i % 8: dense)"))
    assert_matches(product(A, x), a @ x)
    x[3] = np.nan
    assert np.array_equal(np.isnan(product(A, x)), a[:, 3] != 0)
