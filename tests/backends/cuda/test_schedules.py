"""Schedules that users write for a GPU."""

import numpy as np
import pytest
from gpu_programs import sample_matrix, skewed_matrix
from mock_cuda import to_gpu, to_numpy

import sparsa as sa

PRODUCT = "Y[i,k] = A[i,j] * X[j,k]"
A = sample_matrix()
X = np.random.default_rng(0).standard_normal((A.shape[1], 24)).astype(np.float32)
EMPTY = sa.Schedule()
ROWS = EMPTY.split("i", "b", "w", 4).bind("b", "block").bind("w", "warp")
CHUNKS = EMPTY.fuse("i", "j", "ij").pos("ij", "p", "A").split("p", "c", "q", 5)
STAGED = ROWS.pos("j", "p", "A").split("p", "step", "q", 8).bind("k", "thread").cache("A", "step")
FRAGMENTS = EMPTY.split("k", "t", "n", 16).reorder("i_0", "t", "j_0", "i_1", "j_1", "n").bind("i_0", "block")


@pytest.mark.parametrize(
    ("schedule", "instructions"),
    [
        (EMPTY, []),
        (EMPTY.split("i", "b", "t", 48).bind("b", "block").bind("t", "thread"), [".maxntid 48"]),
        (ROWS.reorder("k", "j").bind("j", "thread"), ["shfl.sync.bfly"]),
        (ROWS.split("k", "t", "v", 4).bind("t", "thread").vectorize("v"), ["ld.global.nc.v4", "st.global.v4"]),
        (STAGED, ["st.shared", "bar.warp.sync"]),
        (
            EMPTY.split("j", "s", "r", 8).reorder("s", "i", "r").bind("i", "warp").bind("k", "thread").cache("X", "s"),
            ["bar.sync", "ld.shared"],
        ),
        (
            EMPTY.split("k", "t", "v", 8)
            .reorder("t", "i", "j")
            .bind("t", "block")
            .bind("i", "warp")
            .bind("v", "thread"),
            [],
        ),
        (CHUNKS.bind("c", "block").bind("k", "thread"), ["carry"]),
        (EMPTY.split("j", "s", "r", 8).reorder("s", "i", "r").bind("s", "block").bind("k", "thread"), ["combine"]),
        (
            EMPTY.reorder("k", "j").bind("i", "block").split("j", "s", "r", 4).bind("s", "warp"),
            ["bar.sync", "st.shared"],
        ),
    ],
    ids=str,
)
def test_a_schedule_gives_the_product(mock, schedule, instructions):
    operands = {"A": to_gpu(A), "X": to_gpu(X)}
    np.testing.assert_allclose(
        to_numpy(sa.compute(PRODUCT, schedule=schedule, **operands)), A.to_numpy() @ X, atol=1e-5
    )
    ptx = sa.explain(PRODUCT, schedule=schedule, **operands).assembly
    assert [text for text in instructions if text not in ptx] == []
    assert eval(str(schedule)) == schedule == sa.Schedule.from_json(schedule.to_json())


def test_tensor_cores_skip_what_lies_beyond_the_shape(mock):
    B, Y = A.astype("float16").asformat("bsr(16,16)", fill=True), X.astype("float16")
    Y[-1, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = B.to_numpy().astype(float) @ Y.astype(float)
    result = sa.compute(PRODUCT, schedule=FRAGMENTS.tensorize("i_1", "mma"), A=to_gpu(B), X=to_gpu(Y))
    np.testing.assert_allclose(to_numpy(result), expected, atol=2e-2)


def test_a_maximum_is_balanced_too(mock):
    S, x = skewed_matrix(), np.linspace(-1, 1, 1300, dtype=np.float32)
    result = sa.jit(lambda S, x: sa.max(S * x, axis=1, stored=True))(to_gpu(S), to_gpu(x))
    stored = S.pattern.to_numpy() > 0
    expected = np.where(stored.any(1), np.where(stored, S.to_numpy() * x, -np.inf).max(1), 0)
    np.testing.assert_allclose(to_numpy(result), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (EMPTY.bind("i", "grid"), "no such GPU axis"),
        (EMPTY.bind("i", "block").bind("i", "warp"), "an earlier step gave"),
        (EMPTY.bind("i", "thread").bind("k", "block"), "from the outermost in"),
        (EMPTY.bind("i", "thread").bind("k", "thread"), "at most one loop"),
        (ROWS.bound("j", 40).cache("A", "w").bind("k", "thread"), "Take pos of it first"),
        (EMPTY.bind("j", "thread").cache("Y", "j"), "two threads along 'j' could update one element of Y"),
        (EMPTY.bind("k", "thread").vectorize("k"), "cannot be vectorized"),
        (EMPTY.parallel("i"), "for CPUs"),
        (ROWS.cache("X", "b"), "constant size"),
        (ROWS.bound("j", 600).cache("X", "b"), "57600 bytes of shared memory, and the device's limit is 49152"),
        (
            EMPTY.split("k", "t", "v", 8).reorder("t", "i", "j").bind("i", "block").cache("X", "t"),
            "blocks share no memory",
        ),
        (ROWS.tensorize("j", "mma"), "the three innermost loops"),
    ],
    ids=str,
)
def test_a_refusal_gives_its_reason(schedule, reason):
    with pytest.raises(sa.ScheduleError, match=reason):
        sa.explain(PRODUCT, schedule=schedule, A=A, X=X, target="sm_80")


def test_tensor_cores_need_whole_fragments():
    B = A.astype("float16").asformat("bsr(16,8)", fill=True)
    with pytest.raises(sa.ScheduleError, match="a multiple of 16 terms"):
        sa.explain(PRODUCT, schedule=FRAGMENTS.tensorize("i_1", "mma"), A=B, X=X.astype("float16"), target="sm_90")


def test_a_cpu_refuses_bindings():
    with pytest.raises(sa.ScheduleError, match=r'bind\("b", "block"\): only a GPU'):
        sa.compute(PRODUCT, schedule=ROWS, A=A, X=X)


def test_explain_gives_schedules_that_can_be_run(mock):
    explanation = sa.explain(PRODUCT, A=A, X=X, target="sm_90")
    (kernel,) = explanation.kernels
    assert "target sm_90" in str(explanation) and ".target sm_90" in explanation.assembly
    assert "ptx_kernel" in explanation.llvm and "block_index()" in explanation.loops
    result = sa.compute(PRODUCT, schedule=kernel.schedule, A=to_gpu(A), X=to_gpu(X))
    assert np.array_equal(to_numpy(result), to_numpy(to_gpu(A) @ to_gpu(X)))
    with pytest.raises(ValueError, match="the GPU targets are sm_80"):
        sa.explain(PRODUCT, A=A, X=X, target="sm_35")
