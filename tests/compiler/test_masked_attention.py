"""Batched attention under an exact mask, head by head and in dense tiles, beside PyTorch's masked attention."""

import numpy as np
import pytest
import torch

import sparsa as sa
from sparsa import heuristics
from sparsa.compiler.graph.passes import tiling

ROW, COLUMN = np.ogrid[:117, :90]
MASKS = {
    "window": (abs(ROW - COLUMN) <= 25) | (COLUMN < 3),
    "documents with an empty row": (COLUMN <= ROW) & (ROW // 50 == COLUMN // 50) & (ROW != 7),
    "scattered": (ROW * 7 + COLUMN * 3) % 11 == 0,
}


@pytest.fixture(autouse=True)
def _small_masks_are_tiled(monkeypatch):
    monkeypatch.setattr(heuristics, "FEWEST_TILED_ENTRIES", 1)


def attention(mask, q, k, v):
    return sa.einsum("bhij,bhjd->bhid", sa.softmax(sa.einsum("ij,bhid,bhjd->bhij", mask, q, k) * 0.25, axis=3), v)


def expected(weights, q, k, v):
    scores = (weights * (q @ k.mT) * 0.25).masked_fill(weights == 0, -1e300)
    return (scores.softmax(3) * (weights != 0)) @ v


def operands(batch=2, heads=3):
    torch.manual_seed(0)
    return [torch.randn(batch, heads, size, 16, dtype=torch.float64, requires_grad=True) for size in (117, 90, 90)]


@pytest.mark.parametrize("has_values", [False, True])
def test_results_and_gradients_under_each_mask(has_values):
    """The program is made for a mask that fills its tiles, and then meets one that does not."""
    jitted, own = sa.jit(attention), operands()
    for number, kept in enumerate(MASKS.values()):
        weights = kept * (1 + has_values * np.cos(ROW + COLUMN) ** 2)
        mask = sa.asarray(weights, "csr") if has_values else sa.asarray(weights, "csr").pattern
        outcomes = [jitted(mask, *own), expected(torch.tensor(weights), *own)]
        torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), own)) for y in outcomes))
        text = str(jitted.explain(mask, *(x.detach().numpy() for x in own)))
        assert "= scan(" in text and ("= tiles(" in text) == (number < 2)


def test_strided_heads_and_one_item():
    kept = MASKS["window"]
    own = [x.detach().transpose(1, 2).contiguous().transpose(1, 2) for x in operands(1, 4)]
    torch.testing.assert_close(
        sa.jit(attention)(sa.asarray(kept * 1.0, "csr"), *own), expected(torch.tensor(kept), *own)
    )


def test_what_is_masked_out_contributes_nothing_even_if_it_is_not_finite():
    kept, (q, k, v) = MASKS["window"], (x.detach() for x in operands())
    mask, jitted, clean = sa.asarray(kept * 1.0, "csr"), sa.jit(attention), expected(torch.tensor(kept), q, k, v)
    spared = torch.tensor(~kept[:, 80])
    for poisoned in k, v:
        poisoned[:, :, 80] = np.inf
        found = jitted(mask, q, k, v)
        torch.testing.assert_close(found[:, :, spared], clean[:, :, spared])
        assert not found[:, :, ~spared].isfinite().any()


def test_the_gradient_of_the_masks_values_sums_over_the_batch():
    weights, own = torch.tensor(MASKS["window"] * 1.5, requires_grad=True), operands()
    values = weights[weights != 0]
    found = sa.jit(attention)(sa.asarray(MASKS["window"], "csr").with_values(values), *own)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), weights) for y in (found, expected(weights, *own))))


def test_it_can_be_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path))
    mask, own, jitted = sa.asarray(MASKS["window"] * 1.0, "csr"), [x.detach() for x in operands()], sa.jit(attention)
    assert not any(task.wrong for task in sa.tune(jitted, mask, *(x.numpy() for x in own), seconds=0.5).tasks)
    torch.testing.assert_close(jitted(mask, *own), expected(torch.tensor(MASKS["window"]), *own))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_long_rows_are_taken_in_pieces(dtype):
    """The maximum rises from piece to piece, and some rows start with minus infinity or have no entry in a piece."""

    def biased(mask, q, k, v, bias):
        scores = sa.einsum("ij,id,jd->ij", mask, q, k) + mask * bias
        return sa.softmax(scores, axis=1) @ v

    row, column = np.ogrid[:40, :700]
    kept = (column >= row * 9) & (row != 3) & (row < 32)
    torch.manual_seed(0)
    q, k, v = (torch.randn(size, 16, dtype=dtype) for size in (40, 700, 700))
    mask, jitted = sa.asarray(kept, "csr").pattern, sa.jit(biased)
    for bias in torch.arange(700.0), -torch.arange(700.0), torch.where(torch.arange(700) < 300, -torch.inf, 0):
        weights = (q.double() @ k.double().T + bias).masked_fill(torch.tensor(~kept), -torch.inf).softmax(1)
        found = jitted(mask, q, k, v, bias.to(dtype))
        torch.testing.assert_close(found, (weights.nan_to_num() @ v.double()).to(dtype), atol=2e-4, rtol=0)
    assert "online" in str(jitted.explain(mask, q, k, v, bias.to(dtype)))
    void = jitted(mask, q, k, v, torch.full((700,), -torch.inf, dtype=dtype))
    assert (void.isnan().all(1) == torch.tensor(kept.any(1))).all() and not void[3].any()


def test_two_layers_under_one_mask():
    def layers(mask, x, k):
        for _ in range(2):
            x = sa.softmax(sa.einsum("ij,id,jd->ij", mask, x, k), axis=1) @ k
        return x

    kept, k = np.tril(np.ones((300, 300), bool)), torch.randn(300, 16, dtype=torch.float64)
    wanted = x = torch.randn(300, 16, dtype=torch.float64)
    for _ in range(2):
        wanted = (wanted @ k.T).masked_fill(torch.tensor(~kept), -torch.inf).softmax(1) @ k
    mask, jitted = sa.asarray(kept, "csr").pattern, sa.jit(layers)
    torch.testing.assert_close(jitted(mask, x, k), wanted)
    assert str(jitted.explain(mask, x, k)).count("online") == 2


def scores_of(mask, q, k):
    return sa.einsum("ij,id,jd->ij", mask, q, k)


def two_softmaxes(mask, q, k, v):
    first, second = scores_of(mask, q, k), scores_of(mask, k, v)
    weights = sa.softmax(first, axis=1)
    return weights @ v + (sa.softmax(second, axis=1) * (weights * first).sum(1)[:, None]) @ v


def by_distance(mask, q, k, v):
    scores = sa.compute("S[i,j] = T[i,j] - M[i,j] * (i - j) * 0.01", T=scores_of(mask, q, k), M=mask)
    return sa.softmax(scores, axis=1) @ v


VARIANTS = {
    "two softmaxes": (two_softmaxes, np.float64, 1),
    "slices": (lambda m, q, k, v: sa.softmax(scores_of(m, q[:, :8], k[::-1, 8:]), axis=1) @ v[:, ::2], np.float64, 1),
    "dropout": (lambda m, q, k, v: sa.dropout(sa.softmax(scores_of(m, q, k), axis=1), 0.3, 5) @ v, np.float64, 1),
    "a bias by distance": (by_distance, np.float64, 1),
    "half precision": (lambda m, q, k, v: sa.softmax(scores_of(m, q, k), axis=1) @ v, np.float16, 1),
    "huge values": (lambda m, q, k, v: sa.softmax(scores_of(m, q, k) * 0, axis=1) @ abs(v), np.float32, 1e37),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_run_in_tiles_and_agree_with_single_operators(name):
    function, dtype, scale = VARIANTS[name]
    q, k, v = np.random.default_rng(0).standard_normal((3, 300, 16)).astype(dtype) / 2
    arguments = sa.asarray(np.tril(np.ones((300, 300), bool)), "csr").pattern, q, k, v * dtype(scale)
    tolerance, jitted = 30 * np.finfo(dtype).eps, sa.jit(function)
    np.testing.assert_allclose(jitted(*arguments), function(*arguments), rtol=tolerance, atol=tolerance)
    text = str(jitted.explain(*arguments))
    assert "= tiles(" in text and ("online" in text or function is two_softmaxes)


def test_both_passes_of_one_head_run_in_tiles(monkeypatch):
    tiled, rewrite = [], tiling.fold_online
    monkeypatch.setattr(tiling, "fold_online", lambda *given: (tiled.append(given), rewrite(*given)))
    kept, own = MASKS["window"], [x[0, 0] for x in operands()]
    jitted = sa.jit(lambda m, q, k, v: sa.softmax(scores_of(m, q, k) * 0.25, axis=1) @ v)
    found = jitted(sa.asarray(kept, "csr").pattern, *own)
    wanted = expected(torch.tensor(kept), *(x[None, None] for x in own))[0, 0]
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), own)) for y in (found, wanted)))
    assert len(tiled) == 2
