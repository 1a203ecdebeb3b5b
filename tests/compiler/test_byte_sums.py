"""LLVM has rewrites of its own for short sums over bytes, which must not lose lanes."""

import numpy as np
import pytest

import sparsa as sa
from sparsa.compiler.graph.passes import specialization

RNG = np.random.default_rng(0)


def distance(u, v):
    return sa.sum(sa.abs(u.astype("int32") - v.astype("int32")), axis=-1)


@pytest.mark.parametrize("shape", [(4,), (8,), (16,), (32,), (64,), (2, 8), (2, 16), (3, 16)])
def test_a_sum_of_one_vector_of_bytes(shape, monkeypatch):
    monkeypatch.setattr(specialization, "_SEEN", {})
    u, v = RNG.integers(0, 256, (2, 5, *shape), np.uint8)
    s, wide, rest = v.view(np.int8), u.astype(int), "hd"[-len(shape) :]

    @sa.jit
    def sums(mask, u, v, s):
        sampled = sa.einsum(f"ij,i{rest},j{rest}->ij{rest[:-1]}", mask, u, s)
        dots = sa.einsum(f"i{rest},i{rest}->i{rest[:-1]}", u, s)
        exact = sa.abs(u.astype("int32") - v.astype("int32"))
        return sampled, dots, distance(u, v), sa.einsum("...d->...", exact), sa.sum(u, axis=-1)

    sampled, dots, *distances, total = sums(sa.eye(5, format="csr").pattern, u, v, s)
    assert np.array_equal(dots, (wide * s).sum(-1)) and np.array_equal(total, wide.sum(-1))
    assert np.array_equal(sampled.values, dots.ravel())
    assert all(np.array_equal(found, abs(wide - v).sum(-1)) for found in distances)


@pytest.mark.parametrize("mask", [sa.eye(3, format="csr").pattern, sa.eye(3, format="csr", dtype=bool)])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_mask_among_bytes_keeps_their_product_exact(mask, dtype):
    u, other = np.full((3, 4), 200, np.uint8), np.full((3, 4), 100, dtype)
    assert sa.einsum("ij,id,jd->ij", mask, u, other).values.tolist() == [80_000] * 3
    assert sa.einsum("id,ij,jd->i", u, mask, other).tolist() == [80_000] * 3


@pytest.mark.parametrize("dtypes", ["i1 i1 f4", "f4 i1 i1", "i1 f4 i1", "u1 u1 u4", "u4 u1 u1", "? i1 u1"])
def test_bytes_among_other_factors_take_the_dtype_of_a_chain_of_products(dtypes):
    a, b, c = (np.full(3, 100).astype(dtype) for dtype in dtypes.split())
    found = sa.einsum("i,i,i->i", a, b, c)
    assert found.dtype == sa.multiply(sa.multiply(a, b), c).dtype
    assert np.array_equal(found, a.astype(int) * b * c)
