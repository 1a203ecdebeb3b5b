import numpy as np
import pytest
from samples import array, assert_matches, sparse

import sparsa as sa

(A, a), (B, b), X = sparse(13, 11), sparse(13, 11, seed=1), array(11, 10)
PRODUCT = "Y[i,k] = A[i,j] * X[j,k]", {"A": A, "X": X}
UNION = "C[i,j] = A[i,j] + B[i,j]", {"A": A, "B": B}
START = sa.Schedule()
BALANCED = START.fuse("i", "j", "ij").pos("ij", "p", "A").split("p", "chunk", "q", 7).parallel("chunk")

# Each schedule of the product, and what it leaves in the printed loops.
WORKING = [
    (START.split("j", "tile", "column", 4).reorder("tile", "i"), "for tile in"),
    (START.divide("i", "part", "row", 5), "for part in range(5)"),
    (START.reorder("i", "k", "j").fuse("i", "k", "ik"), "of ik in"),
    (START.reorder("k", "i", "j"), "for k in"),
    (START.pos("j", "p", "A").split("p", "pair", "q", 2), "for pair in"),
    (START.pos("j", "p", "A").coord("p", "column"), "for column in"),
    (START.unroll("j", 3), "unroll"),
    (START.vectorize("k"), "vectorized"),
    (START.parallel("j"), "parallel"),
    (START.prefetch("X", "j", 100), "100 ahead"),
    (START.split("k", "tile", "lane", 4).reorder("tile", "i", "j").cache("X", "tile"), "X[j,k]"),
    (START.reorder("k", "i", "j").cache("Y", "k"), "total[i]"),
    (START.precompute("A[i,j] * X[j,k]", "i"), "A[i,j] * X[j,k]"),
    (START.bound("k", 12).unroll("k"), "unroll"),
    (BALANCED.vectorize("k"), "for chunk in"),
]

# A program, a schedule whose last step is refused, the reason, and the alternative.
REFUSED = [
    (PRODUCT, START.split("n", "outer", "inner", 2), "no loop 'n'", "The loops are 'i', 'j', 'k'"),
    (PRODUCT, START.parallel("i").split("i", "outer", "inner", 2), "earlier step marked 'i'", "then mark"),
    (PRODUCT, START.divide("i", "j", "inner", 2), "two loops would be called 'j'", "another name"),
    (PRODUCT, START.fuse("i", "k", "ik"), "not directly inside", "Reorder"),
    (PRODUCT, START.reorder("j", "i"), "A stores 'j' in a compressed level", "give A a format"),
    (UNION, START.pos("j", "p", "A"), "skip entries of B", 'Use split("j"'),
    (PRODUCT, START.pos("k", "p", "X"), "not a level of a sparse X", 'Use split("k"'),
    (PRODUCT, START.coord("j", "c"), "not made by pos", "Apply coord to the loop that pos made"),
    (PRODUCT, START.unroll("j"), "not a constant", "Give unroll a factor"),
    (UNION, START.unroll("j", 2), "merges the coordinates of A and B", "dense dimension"),
    (PRODUCT, START.vectorize("i"), "no loops but those of a reduction", "Reorder it to be innermost"),
    (PRODUCT, START.parallel("i").parallel("k"), "only one loop", "Fuse 'i' and 'k'"),
    (UNION, START.parallel("j"), "pattern of C", "format='dense'"),
    (PRODUCT, START.prefetch("A", "j", 4), "A is not a plain array", "Prefetch a dense operand"),
    (UNION, START.cache("C", "i"), "C is not a reduction", "Cache an input"),
    (PRODUCT, START.cache("Z", "i"), "no tensor 'Z'", "They read 'A', 'X'"),
    (PRODUCT, START.precompute("A[i,j] + X[j,k]", "i"), "not a part of", "Keep its grouping"),
    (PRODUCT, START.pos("j", "p", "A").bound("p", 4), "depends on the pattern", 'Use split("p"'),
]

VERSION_ONE = """{"version": 1, "steps": [
    ["fuse", "i", "j", "ij"], ["pos", "ij", "p", "A"], ["coord", "p", "c"], ["split", "c", "a", "b", 8],
    ["divide", "a", "d", "e", 2], ["reorder", "d", "e"], ["unroll", "b"], ["unroll", "e", 2], ["vectorize", "k"],
    ["parallel", "d"], ["prefetch", "X", "b", 4], ["cache", "X", "d"], ["precompute", "X[j,k]", "e"], ["bound", "k", 9]
]}"""


def loops(schedule):
    """The printed kernel, from below its schedule."""
    (kernel,) = sa.explain(PRODUCT[0], schedule=schedule, **PRODUCT[1]).kernels
    return str(kernel).partition(str(schedule))[2]


@pytest.mark.parametrize(("schedule", "trace"), WORKING, ids=str)
def test_a_step_changes_the_loops_and_not_the_result(schedule, trace):
    assert_matches(sa.compute(PRODUCT[0], schedule=schedule, **PRODUCT[1]), a @ X)
    assert trace in loops(schedule) != loops(START)


@pytest.mark.parametrize(("program", "schedule", "reason", "alternative"), REFUSED)
def test_a_refusal_names_the_step_the_reason_and_an_alternative(program, schedule, reason, alternative):
    with pytest.raises(sa.ScheduleError) as caught:
        sa.compute(program[0], schedule=schedule, **program[1])
    step, _, message = str(caught.value).partition(": ")
    assert str(schedule).endswith(f".{step}") and reason in message and alternative in message


@pytest.mark.parametrize("size", [0, -1, 2.5, True, "4", 2**40])
def test_a_size_is_a_positive_integer(size):
    with pytest.raises(sa.ScheduleError, match="split: size must be an integer"):
        START.split("i", "outer", "inner", size)


def test_a_union_is_tiled_by_search():
    schedule = START.split("j", "tile", "column", 3).parallel("i")
    assert_matches(sa.compute(UNION[0], schedule=schedule, **UNION[1]), a + b)


def test_a_bound_is_checked_on_each_call_before_anything_is_written():
    schedule, out = START.bound("i", 13), np.full((14, 10), 7.0)
    assert_matches(sa.compute(PRODUCT[0], schedule=schedule, out=np.empty((13, 10)), **PRODUCT[1]), a @ X)
    with pytest.raises(sa.ScheduleError, match="by 13, but it has 14"):
        sa.compute(PRODUCT[0], schedule=schedule, out=out, A=sparse(14, 11)[0], X=X)
    assert (out == 7).all()


def test_pos_and_coord_undo_each_other():
    positions = START.pos("j", "p", "A")
    assert loops(positions.coord("p", "j")) == loops(START)
    assert loops(positions.coord("p", "c").pos("c", "p", "A")) == loops(positions)


def test_chunks_of_entries_cut_an_enormous_row_and_skip_no_empty_one():
    star = np.zeros((9, 500))
    star[4], star[7, 3] = array(500), 2
    result = sa.compute(PRODUCT[0], schedule=BALANCED, A=sa.asarray(star, format="csr"), X=array(500, 10))
    assert_matches(result, star @ array(500, 10))


@pytest.mark.parametrize("schedule", [None, START.parallel("i"), BALANCED], ids=str)
def test_a_parallel_reduction_gives_the_same_bits_on_every_run(schedule):
    tensor, x = sa.random(2000, 30, 0.5, dtype="f4", rng=0), np.random.default_rng(0).random(2000, "f4")
    results = [sa.compute("y[j] = A[i,j] * x[i]", schedule=schedule, A=tensor, x=x) for _ in range(200)]
    assert len({result.tobytes() for result in results}) == 1
    assert_matches(results[0], x @ tensor.to_numpy(), 1e-4)


@pytest.mark.parametrize("schedule", [START, *(schedule for schedule, _ in WORKING)], ids=str)
def test_a_schedule_prints_as_python_and_survives_json(schedule):
    assert eval(str(schedule)) == sa.Schedule.from_json(schedule.to_json()) == schedule


def test_version_one_stays_readable():
    shaped = START.fuse("i", "j", "ij").pos("ij", "p", "A").coord("p", "c").split("c", "a", "b", 8)
    marked = shaped.divide("a", "d", "e", 2).reorder("d", "e").unroll("b").unroll("e", 2).vectorize("k").parallel("d")
    expected = marked.prefetch("X", "b", 4).cache("X", "d").precompute("X[j,k]", "e").bound("k", 9)
    assert sa.Schedule.from_json(VERSION_ONE) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_ONE[:40], "could not be read"),
        ("[]", "is an object"),
        ('{"version": 99, "steps": []}', "not 99"),
        ('{"version": 1, "steps": [["to_json"]]}', "not a step"),
        ('{"version": 1, "steps": [["split", "i"]]}', "wrong arguments"),
    ],
)
def test_bad_json_is_refused(text, message):
    with pytest.raises(sa.ScheduleError, match=message):
        sa.Schedule.from_json(text)


@pytest.mark.parametrize(
    "format", ["csc", "dcsc", "(i, j) -> (j: dense, i: fixed)", "(i, j) -> (j: dense, i: fixed(slice=4))"]
)
@pytest.mark.parametrize("filled", [slice(None), slice(0, 1), slice(-3, None), slice(0)])
def test_threads_that_scatter_each_take_their_own_rows(format, filled):
    values = np.zeros((40, 13))
    values[filled] = array(40, 13, density=0.5)[filled]
    matrix, dense = sa.asarray(values, format), array(13, 64)
    product = sa.jit(lambda A, X: sa.compute(PRODUCT[0], A=A, X=X, schedule=START.vectorize("k").parallel("i")))
    assert "its own range of i" in str(product.explain(matrix, dense))
    assert_matches(product(matrix, dense), values @ dense)
    assert_matches(matrix @ dense, values @ dense)


@pytest.mark.parametrize(("schedule", "mark"), WORKING)
def test_a_schedule_uses_its_expressions_names_in_a_jitted_function(schedule, mark):
    def twice(graph, features):
        hidden = sa.compute("Y[i,k] = 2 * F[i,k]", F=features)
        return sa.compute(PRODUCT[0], schedule=schedule, A=graph, X=hidden)

    assert_matches(sa.jit(twice)(A, X), a @ (2 * X))


def test_a_schedule_may_use_a_jitted_functions_names():
    schedule = START.prefetch("features", "j", 100)
    product = sa.jit(lambda graph, features: sa.compute(PRODUCT[0], schedule=schedule, A=graph, X=features))
    assert "100 ahead" in str(product.explain(A, X))


@pytest.mark.parametrize("copies", [2, 3, 4, 8, 9])
def test_an_unrolled_walk_ends_after_any_copy(copies):
    lengths = np.tril(array(20, 20), -1)
    matrix, vector, rows = sa.asarray(lengths, "csr"), array(20), array(20, 5)
    unrolled = START.unroll("j", copies)
    assert_matches(sa.compute("y[i] = A[i,j] * x[j]", schedule=unrolled, A=matrix, x=vector), lengths @ vector)
    wide = unrolled.reorder("i", "j", "k").vectorize("k")
    assert_matches(sa.compute(PRODUCT[0], schedule=wide, A=matrix, X=rows), lengths @ rows)


def test_a_new_pattern_is_built_by_rows_that_are_fused_with_positions():
    (matrix, values), (vector, weights) = sparse(7, 9, format="dcsr"), sparse(9, seed=1)
    schedule = sa.Schedule().pos("j", "p", "x").fuse("i", "p", "both")
    result = sa.compute("y[i] = A[i,j] * x[j]", A=matrix, x=vector, format="csf", schedule=schedule)
    assert_matches(result.to_numpy(), values @ weights)
