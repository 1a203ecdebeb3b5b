"""Arrays that start off a multiple of their elements' size, as those in a mapped file may, are read where they lie."""

import tracemalloc

import numpy as np
import pytest
import torch
from samples import misaligned

import sparsa as sa
import sparsa.torch

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((1 << 14, 48), np.float32)
IDS = RNG.integers(len(TABLE), size=(5, 3))
CALLS = {
    "lookup": (lambda table: sa.take(table, IDS, axis=0), TABLE[IDS]),
    "bags": (lambda table: sa.from_padded(IDS, shape=(5, len(TABLE))) @ table, TABLE[IDS].sum(1)),
    "product": (lambda table: sa.matmul(table[:, :40], TABLE[0, :40]), TABLE[:, :40] @ TABLE[0, :40]),
    "reduction": (lambda table: sa.max(sa.asarray(table), axis=0), TABLE.max(0)),
}


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_copied_or_compiled_again(name, wrap):
    (call, expected), table = CALLS[name], wrap(misaligned(TABLE, 1))
    call(wrap(TABLE))
    compiles = sa.stats()["compiles"]
    tracemalloc.start()
    result = call(table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < TABLE.nbytes / 4 and sa.stats()["compiles"] == compiles
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["f2", "f8", "c8", "i4"])
def test_sparse_values_are_shared_and_written_in_place(dtype):
    values = misaligned(np.arange(40).astype(dtype), 3)
    A = sa.from_csr(np.array([0, 25, 40]), np.r_[:25, :15], values, shape=(2, 25))
    A *= 2
    assert np.array_equal(values, 2 * np.arange(40))
    out = misaligned(np.zeros(2, dtype), 1)
    assert np.array_equal(sa.matmul(A, np.ones(25, dtype), out=out), [600, 960])


def test_a_table_is_trained_where_it_lies():
    weight = torch.from_numpy(misaligned(TABLE[:20], 2))
    layer = sparsa.torch.Embedding.from_pretrained(weight, freeze=False)
    optimizer = sparsa.torch.optim.SGD(layer.parameters(), lr=1.0)
    layer(torch.tensor([3, 3, 5])).sum().backward()
    optimizer.step()
    assert layer.weight.data_ptr() == weight.data_ptr()
    np.testing.assert_allclose(weight, TABLE[:20] - np.bincount([3, 3, 5], minlength=20)[:, None], atol=1e-6)
