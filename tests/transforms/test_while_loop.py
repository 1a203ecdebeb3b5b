"""`while_loop`, and carries that are sparse, against the same loops written in Python."""

import drawing_loops
import numpy as np
import pytest
from drawing_functions import check_gradient
from processes import run
from samples import array, assert_matches, sparse
from systems import only_posix

import sparsa as sa

TENSOR, MATRIX = sparse(6, 6, density=0.2)
CHAIN = np.triu(abs(array(9, 9, density=0.4)), 1)  # its powers vanish


def python_while(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def unit(place, length=9):
    return np.eye(length)[place]


def test_one_compile_serves_every_number_of_steps():
    def collatz(loop, where, n):
        return loop(lambda c: c[0] != 1, lambda c: (where(c[0] % 2 == 0, c[0] // 2, 3 * c[0] + 1), c[1] + 1), (n, 0))[1]

    compiled = sa.jit(lambda n: collatz(sa.while_loop, sa.where, n))
    assert compiled(6) == 8
    before = sa.stats()["compiles"]
    assert [compiled(n) for n in (1, 7, 27)] == [collatz(python_while, np.where, n) for n in (1, 7, 27)]
    assert sa.stats()["compiles"] == before


def test_trees_numbers_and_bools_as_carries():
    def body(c):
        return {"x": c["x"] * c["rate"], "rate": c["rate"] / 2, "going": abs(c["x"]).sum() > 0.1, "name": "a"}

    init = {"x": array(4, dtype="f4"), "rate": 0.5, "going": True, "name": "a"}
    found, expected = (loop(lambda c: c["going"], body, init) for loop in (sa.while_loop, python_while))
    assert_matches(found["x"], expected["x"])
    assert (found["rate"], found["going"], found["name"]) == (expected["rate"], False, "a")


@pytest.mark.parametrize("format", ["csf", "coo"])
def test_a_frontier_whose_pattern_changes(format):
    def spread(loop, count, A, x):
        return loop(lambda c: count(c[0]) > 0, lambda c: (c[0] @ A, c[1] + c[0], c[2] + 1), (x, x, 0))

    compiled, A = sa.jit(lambda A, x: spread(sa.while_loop, lambda x: x.nnz, A, x)), sa.asarray(CHAIN, "csr")
    for number, x in enumerate([unit(0), unit(0) + unit(5), unit(8), 0 * unit(0)]):
        before = sa.stats()["compiles"]
        found = compiled(A, sa.asarray(x, format))
        assert not number or sa.stats()["compiles"] == before
        for own, expected in zip(found, spread(python_while, np.count_nonzero, CHAIN, x)):
            assert_matches(own, expected)
        assert found[0].nnz == 0


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dcsr", "ell", "dia", "bsr(2,2)", "hyb", "row_sparse"])
def test_matrices_as_carries(format):
    def loop(repeat, B, A):
        return repeat(lambda c: c[2] < 3, lambda c: (c[0] @ A + c[0], c[1] * 2, c[2] + 1), (B, B, 0))[:2]

    grown, scaled = loop(sa.while_loop, TENSOR.asformat(format), TENSOR)
    for own, expected in zip((grown, scaled), loop(python_while, MATRIX, MATRIX)):
        assert_matches(own, expected)
    assert scaled.format == format
    assert grown.format == format or format in ("dia", "bsr(2,2)", "row_sparse")


def test_carries_that_trade_places_or_stay():
    other, values = sparse(6, 6, seed=1)
    a, b, c, _ = sa.while_loop(lambda c: c[3] < 3, lambda c: (c[1], c[0], other, c[3] + 1), (TENSOR, other, TENSOR, 0))
    for own, expected in (a, values), (b, MATRIX), (c, values):
        assert_matches(own, expected)


def test_python_works_on_a_carried_pattern():
    def body(c):
        return (c[0] @ TENSOR).T, c[1] + c[0].coords.sum() + c[0][1:].sum(), c[2] + 1

    found, expected = (loop(lambda c: c[2] < 3, body, (TENSOR, 0.0, 0)) for loop in (sa.while_loop, python_while))
    assert_matches(found[0], expected[0].to_numpy())
    assert found[1] == expected[1]


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_carries_slices_and_stacks_sparse_tensors(reverse):
    xs, dense = sparse(4, 6, format="csc", density=0.3)
    last, stacked = sa.scan(lambda x, row: (x @ TENSOR + row, x), sa.asarray(unit(0, 6), "csf"), xs, reverse=reverse)
    x, before = unit(0, 6), []
    for row in dense[:: -1 if reverse else 1]:
        x, before = x @ MATRIX + row, [*before, x]
    assert_matches(last, x)
    assert_matches(stacked, np.array(before[:: -1 if reverse else 1]))
    assert stacked.nnz < stacked.size


def until_small(A, x, rate):
    return sa.while_loop(lambda x: sa.norm(x) > 0.5, lambda x: sa.tanh(A @ x) * rate, x).sum()


def growing_pattern(A, x, rate):
    last, norms = sa.scan(lambda B, _: (sa.tanh(B @ A + B) * rate, (B @ x).sum()), A, length=3)
    return (last * last).sum() + norms.sum()


def fixed_pattern(A, x, rate):
    return (sa.while_loop(lambda B: abs(B).sum() > 1, lambda B: sa.sin(B * x) * rate, A) @ x).sum()


def open_and_growing(A, x, rate):
    return (sa.while_loop(lambda B: abs(B).sum() > 1, lambda B: sa.tanh(B @ A + A) * B.sum() * rate / 9, A) @ x).sum()


def sparse_slices(A, x, rate):
    last, stacked = sa.scan(lambda y, row: (sa.sin(y + row), y * rate), A[0], A, reverse=True)
    return (stacked @ x).sum() + last.sum()


@pytest.mark.parametrize("loss", [until_small, growing_pattern, fixed_pattern, open_and_growing, sparse_slices])
def test_gradients(loss):
    check_gradient(sa.jit(loss), [TENSOR * 0.3, array(6), np.array(0.3)], (0, 1, 2), np.random.default_rng(0))


def test_gradients_after_any_number_of_steps():
    def power(x):
        return sa.while_loop(lambda y: y < 10, lambda y: y * x, x)

    first, second = sa.jit(sa.grad(power)), sa.jit(sa.grad(sa.grad(power)))
    for x, n in (2.0, 4), (11.0, 1), (1.01, 232):
        assert np.allclose([first(x), second(x)], [n * x ** (n - 1), n * (n - 1) * x ** (n - 2)])


def test_pytorch_differentiates_it():
    torch = pytest.importorskip("torch")
    x = torch.tensor([2.0, 1.5], dtype=torch.float64, requires_grad=True)
    compiled = sa.jit(lambda x: sa.while_loop(lambda y: y.sum() < 20, lambda y: y * x, x))
    for power in compiled, lambda x: sa.while_loop(lambda y: y.sum() < 20, lambda y: y * x, x):
        assert torch.allclose(torch.autograd.grad(power(x).sum(), x)[0], 4 * x**3)


def test_a_check_fails_only_if_a_step_runs():
    @sa.jit
    def total(x, ids, steps):
        return sa.while_loop(lambda c: c[1] < steps, lambda c: (c[0] * 2 + sa.sum(x[ids]), c[1] + 1), (0.0, 0))[0]

    x, ids = array(5), np.array([4, 1])
    assert total(x, ids, 3) == 7 * x[ids].sum() and total(x, ids + 9, 0) == 0
    assert "check the range" in str(total.explain(x, ids, 3)).split("scan(")[0]
    with pytest.raises(IndexError, match="id 13"):
        total(x, ids + 9, 1)


def is_small(c):
    return c.sum() < 9


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((is_small, lambda c: c[1:], array(3)), ValueError, r"carry has shape \(3,\), and then \(2,\)"),
        ((is_small, lambda c: (c * TENSOR + TENSOR.T).values, array(6)), ValueError, r"\(6,\), and then \(\?,\)"),
        ((is_small, lambda c: c[1:], TENSOR), ValueError, "shape"),
        ((is_small, lambda c: c * array(3), array(3, dtype="f4")), TypeError, "float32, and then float64. Its dtype"),
        ((is_small, lambda c: c / 2, array(3, dtype="i4")), TypeError, "dtype"),
        ((lambda c: c[0] < 9, lambda c: (c[0], c[1].astype("i4")), (0, 0.5)), TypeError, r"carry\.1 is float64"),
        ((is_small, lambda c: c + 1, TENSOR), TypeError, "sparse, and then dense"),
        ((is_small, lambda c: (c, c), array(3)), TypeError, "nested"),
        ((lambda c: c < 9, abs, array(3)), TypeError, r"one boolean, not bool of shape \(3,\)"),
        ((lambda c: c.sum(), abs, array(3)), TypeError, "one boolean, not float64"),
        ((lambda c: None, abs, array(3)), TypeError, "one boolean, not NoneType"),
        ((True, abs, array(3)), TypeError, "functions"),
        ((is_small, lambda c: c + np.random.rand(), array(3)), ValueError, "random"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        sa.while_loop(*arguments)
    assert isinstance(caught.value, sa.SparsaError)


@only_posix
def test_ctrl_c_ends_an_endless_loop_and_no_step_leaks():
    script = """
        import resource, signal
        A, x = sa.asarray(np.roll(np.eye(500), 1, axis=1), "csr"), sa.asarray(np.ones(500), "csf")
        step = lambda c: (sa.cond(c[1] % 2 == 0, lambda: c[0] @ A, lambda: c[0]), c[1] + 1)
        spin = sa.jit(lambda x, steps: sa.while_loop(lambda c: c[1] != steps, step, (x, 0))[1])
        count = sa.jit(lambda steps: sa.while_loop(lambda i: i != steps, lambda i: i + 1, 0))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for endless in lambda steps: spin(x, steps), count:
            endless(3)
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            try:
                endless(-1)
            except KeyboardInterrupt:
                print("interrupted")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(spin(x, 50_000), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.1 * before)
    """
    assert run(script, SPARSA_OPTIMIZE="always").split() == ["interrupted", "interrupted", "50000", "True"]


@pytest.mark.parametrize("program", range(3))
def test_drawn_loops(program):
    for draw in range(5):
        drawing_loops.run_draw(program * drawing_loops.DRAWS_PER_PROGRAM + draw)
