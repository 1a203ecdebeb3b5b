"""`batches`: gives Keras a sparse matrix, which `fit` would make dense, as PyTorch CSR batches."""

from __future__ import annotations

import warnings
from typing import Any

import keras
import numpy as np
import torch

import sparsa as sa
from sparsa.array import interop
from sparsa.array.type_aliases import PyTree
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.keras.placing import require_kernels
from sparsa.storage.checks import checked_integer
from sparsa.torch.lookup_autograd import as_bags, is_sparse_batch


def _by_rows(source: Any, name: str) -> Any:
    """An array, or a checked SciPy CSR matrix: either can be sliced by rows."""
    source = source.to("cpu") if isinstance(source, sa.Tensor | torch.Tensor) else source
    if isinstance(source, sa.Tensor) and source.format == "dense":
        source = source.to_numpy()
    if is_sparse_batch(source):
        if len(source.shape) != 2:
            raise SparsaValueError(f"{name} must be a matrix if it is sparse, and has shape {tuple(source.shape)}")
        return as_bags(source)
    source = interop.from_dense_torch(source)
    try:
        array = np.asarray(source)
    except ValueError:
        raise SparsaValueError(f"{name} has rows of different lengths; pad ids with -1") from None
    if not array.ndim or array.dtype == object:
        raise SparsaTypeError(f"{name} must be an array or a sparse matrix with a row for each example")
    is_narrowed = getattr(keras.config, "x64_mode", lambda: "")() == "off"
    if is_narrowed and array.dtype.kind in "iu" and array.itemsize == 8 and array.size:
        if not (array.min() >= -(2**31) and array.max() < 2**31):
            raise SparsaValueError(f"{name} has integers that Keras would wrap to 32 bits; use a sparse matrix")
    return array


def _as_tensor(rows: Any) -> Any:
    if isinstance(rows, np.ndarray):
        return rows
    arrays = map(interop.to_dense_torch, (rows.indptr, rows.indices, rows.data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .*")  # that the layout is in beta
        return torch.sparse_csr_tensor(*arrays, rows.shape, check_invariants=False)  # type: ignore[call-arg]


def as_input(source: Any) -> Any:
    """What a layer is called with directly, as a PyTorch tensor."""
    require_kernels("a layer of Sparsa's")
    rows = _as_tensor(_by_rows(source, "the input"))
    return interop.to_dense_torch(rows) if isinstance(rows, np.ndarray) else rows


def _map(function: Any, arrays: Any) -> Any:
    """Over one array, or a list, tuple or dict of several. A list of numbers, or of lists of them, is one array."""
    if isinstance(arrays, dict):
        return {key: _map(function, value) for key, value in arrays.items()}
    if isinstance(arrays, list | tuple) and arrays and all(getattr(item, "shape", ()) for item in arrays):
        return tuple(function(item) for item in arrays)
    return function(arrays)


class _Batches(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, parts: list[Any], count: int, batch_size: int, generator: np.random.Generator | None) -> None:
        super().__init__()
        self._parts, self._count, self._batch_size, self._generator = parts, count, batch_size, generator
        self.on_epoch_end()

    def __len__(self) -> int:
        return -(-self._count // self._batch_size)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        start = range(0, self._count, self._batch_size)[index]
        rows: Any = slice(start, start + self._batch_size)
        rows = rows if self._order is None else self._order[rows]
        inputs, *others = self._parts
        dense = (_map(lambda a: a[rows] if isinstance(a, np.ndarray) else a[rows].toarray(), part) for part in others)
        return _map(lambda array: _as_tensor(array[rows]), inputs), *dense

    def on_epoch_end(self) -> None:
        self._order = None if self._generator is None else self._generator.permutation(self._count)


def batches(
    X: PyTree,
    y: PyTree = None,
    batch_size: int = 32,
    *,
    sample_weight: PyTree = None,
    shuffle: bool = False,
    seed: int | None = None,
) -> keras.utils.PyDataset:
    """A `PyDataset` for `fit`, `evaluate` and `predict`, in which sparse inputs stay sparse.

    Parameters
    ----------
    X
        A Sparsa, SciPy or PyTorch sparse matrix, an array, or a list or dict of these.
    y
        The labels, in the same forms. Sparse ones are made dense a batch at a time.
    batch_size
        The number of examples in a batch. The last may have fewer.
    sample_weight
        A weight for each example. It needs `y`.
    shuffle
        Whether the examples take a new order in each epoch.
    seed
        Fixes those orders.

    Returns
    -------
    keras.utils.PyDataset
        Its sparse inputs are PyTorch CSR tensors.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> data = sk.batches(sa.eye(5), np.arange(5), batch_size=2)
    >>> X, y = data[0]
    >>> len(data), X.layout, X.shape
    (3, torch.sparse_csr, torch.Size([2, 5]))
    """
    require_kernels("sparsa.keras.batches")
    if (batch_size := checked_integer(batch_size, "batch_size")) < 1:
        raise SparsaValueError(f"batch_size must be at least 1, not {batch_size}")
    if y is None and sample_weight is not None:
        raise SparsaValueError("sample_weight needs y")
    counts: list[tuple[str, int]] = []

    def prepared(name: str, part: Any) -> Any:
        def prepare(source: Any) -> Any:
            counts.append((name, (rows := _by_rows(source, name)).shape[0]))
            return rows

        return _map(prepare, part)

    given = {"X": X, "y": y, "sample_weight": sample_weight}
    parts = [prepared(name, part) for name, part in given.items() if part is not None or name == "X"]
    if not counts or not (count := counts[0][1]):
        raise SparsaValueError("X has no examples")
    for name, other in counts:
        if other != count:
            raise SparsaValueError(f"{name} has {other} rows, and X has {count}")
    try:
        generator = np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise SparsaValueError(f"seed must be a whole number that is not negative, or None, not {seed!r}") from None
    return _Batches(parts, count, batch_size, generator if shuffle else None)
