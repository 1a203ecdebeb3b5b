"""Integer products through the dot-product intrinsics, on every path."""

import os
import re

import numpy as np
import pytest
from processes import run

import sparsa as sa
from sparsa.backends.llvm.machine import host_target

PRODUCT = "Y[m,n] = A[m,c] * W[n,c]"
TILES = (
    sa.Schedule().split("n", "tile", "lane", 16).split("c", "step", "term", 4).reorder("tile", "step", "lane", "term")
)
FEATURES = ["avx512vnni", "avxvnni", "avx512bw", "avx2", "sse2", "i8mm", "dotprod"]


def full_range(*shape, dtype):
    info = np.iinfo(dtype)
    values = np.random.default_rng(shape).integers(info.min, info.max + 1, shape).astype(dtype)
    values[:1], values[1:2] = info.max, info.min
    return values


def check_odd_shapes():
    """Each way that the factors can be laid out, with every kind of tail."""
    dot = TILES.tensorize("lane", "dot_uint8_int8")
    pairs = sa.Schedule().split("n", "tile", "lane", 32).split("c", "step", "term", 2)
    pairs = pairs.reorder("tile", "m", "step", "lane", "term").cache("W", "tile").tensorize("lane", "dot_int16")
    blocks = sa.Schedule().split("m", "tile", "lane", 16).reorder("tile", "n", "c_0", "lane", "c_1")
    blocks = blocks.cache("A", "tile").tensorize("lane", "dot_uint8_int8")
    for m, c, n in (19, 1031, 35), (1, 1, 1), (2, 64, 16), (3, 0, 2), (5, 1030, 49):
        a, w = full_range(m, c, dtype=np.uint8), full_range(n, c, dtype=np.int8)
        expected = a.astype(np.int64) @ w.T.astype(np.int64)
        # Only a few widths get kernels of their own, so most of these run the generic ones.
        results = [
            sa.compute(PRODUCT, A=a, W=sa.asarray(w, "nc16n4c"), schedule=dot),
            sa.compute(PRODUCT, A=a, W=w, schedule=pairs),
            sa.compute(PRODUCT, A=a, W=sa.asarray(w, "bsr(1,4)"), schedule=blocks, format="dense"),
        ]
        for result in results:
            assert result.dtype == np.int32 and np.array_equal(result, expected)


@pytest.mark.parametrize("feature", [*(f for f in FEATURES if f in host_target().dot_features), "portable", "shifted"])
def test_every_path_that_this_processor_has_is_exact(feature, tmp_path):
    """`shifted` is the form for processors that only multiply signed bytes, through the portable definition."""
    script = f"""
        from dataclasses import replace
        sys.path.append({os.path.dirname(__file__)!r})
        from sparsa.backends.llvm import dots
        from sparsa.backends.llvm import machine
        from sparsa.backends.cpu import backend
        from sparsa import heuristics
        from sparsa.backends.cpu.runtime import linker
        import test_int8

        features = {{"portable": (), "shifted": ("dotprod",)}}.get({feature!r}, ({feature!r},))
        if {feature!r} == "shifted":
            dots._INSTRUCTIONS["int8 int8"] = []
        target = replace(machine.host_target(), dot_features=features)
        backend.host_target = linker.host_target = lambda: target
        heuristics.MOST_SPECIALIZATIONS = 0
        test_int8.check_odd_shapes()
        print(sa.stats()["compiles"])
    """
    assert int(run(script, SPARSA_CACHE_DIR=tmp_path)) >= 3


def test_products_do_not_saturate():
    assert (sa.matmul(np.full((17, 64), 250, np.uint8), np.full((64, 17), 120, np.int8)) == 1_920_000).all()


@pytest.mark.parametrize("dtypes", [(np.uint8, np.int8), (np.int8, np.uint8), (np.int8, np.int8), (np.uint8, np.uint8)])
def test_the_default_schedule_is_exact(dtypes):
    a, w = full_range(9, 37, dtype=dtypes[0]), full_range(37, 19, dtype=dtypes[1])
    assert "tensorize" in str(sa.explain("Y[m,n] = A[m,c] * W[c,n]", A=a, W=w).kernels[0].schedule)
    assert np.array_equal(sa.matmul(a, w), a.astype(np.int64) @ w.astype(np.int64))


def innermost_loops(assembly):
    """The text from each label to a branch back to it, with no label in between."""
    return [match[0] for match in re.finditer(r"(\.LBB\w+):(?:(?!\n\.LBB).)*?\s\1\n", assembly, re.DOTALL)]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("cascadelake", "vpdpbusd"),
        ("alderlake", "vpdpbusd"),
        ("haswell", "vpmaddwd"),
        ("neoverse-n1", "sdot"),
        ("neoverse-v1", "usdot"),
    ],
)
def test_the_inner_loop_has_the_instruction(target, instruction):
    a, w = full_range(8, 256, dtype=np.uint8), sa.constant(full_range(256, 32, dtype=np.int8))
    assembly = sa.jit(lambda a, w: a @ w).explain(a, w, target=target).assembly
    assert any(
        loop.count(f"\t{instruction}\t") + loop.count(f" {instruction}\t") >= 4 for loop in innermost_loops(assembly)
    )
    assert "vpmaddubsw" not in assembly


def test_a_plain_product_is_one_task_that_sees_the_packed_layout():
    a, w = full_range(8, 64, dtype=np.uint8), full_range(64, 32, dtype=np.int8)
    (task,) = sa.tasks(sa.jit(lambda a, w: a @ w), a, w)
    for target in None, "cascadelake", "neoverse-n1":
        packed = [c for c in task.candidates(target) if "w.T: nc16n4c" in str(c) and "dot_uint8_int8" in str(c)]
        assert packed
    # A candidate is a format and a schedule that a user could write.
    candidate = packed[0]
    result = sa.compute(
        "Y[i,j] = a[i,k] * w[k,j]", a=a, w=sa.asarray(w, candidate.formats["w"]), schedule=candidate.schedule
    )
    assert np.array_equal(result, a.astype(int) @ w.astype(int))
    (floats,) = sa.tasks(sa.jit(lambda a, w: a @ w), a.astype("f4"), w.astype("f4"))
    assert not any("nc16n4c" in str(c) or "dot_" in str(c) for c in floats.candidates())


def test_a_register_tile_serves_the_blocks_of_a_sparse_format():
    rng = np.random.default_rng(0)
    a, x = rng.integers(-3, 4, (14, 9)) * (rng.random((14, 9)) < 0.3), rng.integers(-3, 4, (9, 21)).astype("f4")
    schedule = sa.Schedule().split("k", "tile", "lane", 16).reorder("i_0", "tile", "j_0", "j_1", "i_1", "lane")
    operands = {"A": sa.asarray(a, "bsr(4,2)", "f4"), "X": x, "schedule": schedule.tensorize("j_1", "register_tile")}
    assert np.array_equal(sa.compute("Y[i,k] = A[i,j] * X[j,k]", **operands), a @ x)
    assert str(sa.explain("Y[i,k] = A[i,j] * X[j,k]", **operands)).count("unrolled") == 2


@pytest.mark.parametrize(
    ("schedule", "dtype", "reason"),
    [
        (TILES.tensorize("lane", "dot"), np.uint8, "no such intrinsic.*dot_uint8_int8"),
        (TILES.tensorize("step", "dot_uint8_int8"), np.uint8, "two innermost loops"),
        (TILES.tensorize("lane", "dot_int16"), np.uint8, "around 2 terms"),
        (
            TILES.tensorize("lane", "dot_uint8_int8"),
            np.uint8,
            "not stored so. Cache it, or use a format such as nc16n4c",
        ),
        (TILES.tensorize("lane", "dot_uint8_int8"), np.int8, "of uint8 and int8"),
        (TILES.cache("W", "tile").tensorize("lane", "dot_uint8_int8").reorder("term", "lane"), np.uint8, "reorder"),
        (TILES.tensorize("lane", "register_tile"), np.uint8, "folds floats"),
        (TILES.tensorize("m", "register_tile"), np.float32, "'m' is not a constant"),
    ],
)
def test_a_nest_that_does_not_match_is_refused(schedule, dtype, reason):
    with pytest.raises(sa.ScheduleError, match=reason):
        sa.compute(PRODUCT, A=np.ones((3, 8), dtype), W=np.ones((16, 8), np.int8), schedule=schedule)


def test_sparse_weights_use_the_same_instructions():
    a, w = full_range(21, 70, dtype=np.uint8), full_range(9, 70, dtype=np.int8) * (np.arange(70) % 3 == 0)
    product, blocks = sa.jit(lambda a, w: a @ w.T), sa.asarray(w, "bsr(1,4)")
    assert np.array_equal(product(a, blocks), a.astype(int) @ w.T.astype(int))
    assert any(
        "vpdpbusd" in loop for loop in innermost_loops(product.explain(a, blocks, target="cascadelake").assembly)
    )
    assert any("dot_uint8_int8" in str(c) for c in sa.tasks(product, a, sa.asarray(w, "csr"))[0].candidates())
