"""The code that large operands take: streamed results, aligned copies, and loops with and without prefetching."""

import numpy as np
import pytest
from samples import array, assert_matches, misaligned, sparse

import sparsa as sa
from sparsa import heuristics


@pytest.mark.parametrize(("dtype", "shape"), [("f4", (17,)), ("f4", (5, 20)), ("f2", (33,)), ("c16", (301,))])
def test_rows_that_are_not_whole_lines_are_streamed_in_bands(dtype, shape):
    (matrix, values), dense = sparse(500, 9, dtype=dtype), array(9, *shape, dtype=dtype)
    product, expected = sa.jit(lambda A, X: sa.einsum("ij,j...->i...", A, X)), np.einsum("ij,j...->i...", values, dense)
    assert "band" in product.explain(matrix, dense).loops
    assert_matches(product(matrix, dense), expected)


@pytest.mark.parametrize("offset", [0, 4])
def test_bands_reach_a_destination_wherever_it_starts(offset):
    (matrix, values), dense = sparse(300, 9, dtype="f4"), array(9, 19, dtype="f4")
    out = misaligned(np.zeros((300, 19), "f4"), offset)
    sa.compute("Y[i,k] = A[i,j] * X[j,k] * 19", A=matrix, X=dense, out=out)
    assert_matches(out, values @ dense * 19)
    assert np.count_nonzero(out.base) == np.count_nonzero(out.view(np.uint8))


@pytest.mark.parametrize("rows", [3, 400])
def test_each_thread_realigns_a_cached_operand_if_it_gathers_enough_rows(monkeypatch, rows):
    monkeypatch.setattr(heuristics, "CACHES_TO_REALIGN_EAGERLY", 1)
    monkeypatch.setattr(heuristics, "ALWAYS_PREFETCH", False)
    (matrix, values), dense = sparse(rows, 7, dtype="f4"), misaligned(array(7, 16, dtype="f4"), 12)
    product = sa.jit(lambda cached, rows: cached @ rows)
    assert "room" in product.explain(matrix, dense).loops
    assert_matches(product(matrix, dense), values @ dense)
    queries, others = array(rows, 16, dtype="f4"), misaligned(-dense, 4)
    fused = sa.jit(lambda cached, Q, K, V: sa.einsum("ij,id,jd->ij", cached, Q, K) @ V)
    assert_matches(fused(matrix, queries, dense, others), values * (queries @ dense.T) @ others)


@pytest.mark.parametrize("dtype", ["?", "i1", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("step", [2, -3])
def test_whole_vectors_of_a_strided_array_are_read_and_written_lane_by_lane(dtype, step):
    source, room = array(600, dtype=dtype)[::step], np.zeros(600, dtype)
    sa.compute("y[i] = x[i] + x[i]", x=source, out=room[::step])
    expected = np.zeros_like(room)
    expected[::step] = source + source
    assert_matches(room, expected)


def test_a_transposed_array_beside_a_sparse_operand_has_a_known_width():
    (matrix, values), dense = sparse(30, 30, dtype="f4"), np.asfortranarray(array(30, 40, dtype="f4"))
    sampled = sa.jit(lambda A, turned: sa.einsum("ij,id,jd->ij", A, turned, turned + 1))
    assert "? x 40" in str(sampled.explain(matrix, dense))
    assert_matches(sampled(matrix, dense).to_numpy(), values * (dense @ (dense + 1).T))


@pytest.mark.parametrize(("columns", "fold"), [(0, "sum"), (3, "sum"), (21, "sum"), (21, "max")])
def test_the_first_panel_of_columns_overwrites_the_result(columns, fold):
    (_, values), dense = sparse(9, columns, dtype="f4"), array(columns, 11, dtype="f4")
    matrix = sa.asarray(values, format="(i, j) -> (j // 4: dense, i: dense, j % 4: compressed)")
    text, out = f"Y[i,k] = {fold}(j, A[i,j] * X[j,k])", np.full((9, 11), np.nan, "f4")
    assert "overwrites" in str(sa.jit(lambda A, X: sa.compute(text, A=A, X=X)).explain(matrix, dense))
    sa.compute(text, A=matrix, X=dense, out=out)
    assert_matches(out, getattr(np, fold)(values[:, :, None] * dense, axis=1))


@pytest.mark.parametrize("shared_cache", [0, 1])
def test_short_rows_are_looked_up_without_prefetching_whether_streamed_or_not(monkeypatch, shared_cache):
    monkeypatch.setattr(heuristics, "ALWAYS_PREFETCH", False)
    monkeypatch.setattr(heuristics, "SHARE_OF_SHARED_CACHE", shared_cache)
    width = 16 if shared_cache else 32  # or both would find one kernel in the cache
    table, ids = array(7, width, dtype="f4"), np.arange(60).reshape(3, 20) % 7
    assert_matches(sa.jit(lambda short, picks: -short[picks])(table, ids), -table[ids])
