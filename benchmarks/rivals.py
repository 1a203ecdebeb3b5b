"""Other libraries' ways of doing the same work. MKL and ONNX Runtime take part if they are installed."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch

Rivals = dict[str, Callable[[], object]]

os.environ.setdefault("MKL_THREADING_LAYER", "GNU")  # PyTorch's threads, so that two teams do not compete
_MKL_FILES = sorted((Path(sys.prefix) / "lib").glob("libmkl_rt.so*"))
# From mkl_spblas.h.
_NON_TRANSPOSE, _GENERAL, _LOWER, _NON_UNIT, _ROW_MAJOR = 10, 20, 40, 50, 101


class _MatrixKind(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("type", "mode", "diag"))


class MklProduct:
    """Analysed beforehand, and writing to the same result each time."""

    def __init__(self, matrix: sp.csr_array, dense: np.ndarray) -> None:
        library, handle, kind = ctypes.CDLL(_MKL_FILES[0]), ctypes.c_void_p(), _MatrixKind(_GENERAL, _LOWER, _NON_UNIT)
        number, prefix = np.ctypeslib.as_ctypes_type(dense.dtype), f"mkl_sparse_{'s' if dense.itemsize == 4 else 'd'}"
        self.result, self.kept = np.empty((matrix.shape[0], *dense.shape[1:]), dense.dtype), (matrix, dense)
        starts, stops, columns, values, source, target = (
            array.ctypes.data_as(ctypes.c_void_p)
            for array in (matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.data, dense, self.result)
        )
        getattr(library, f"{prefix}_create_csr")(ctypes.byref(handle), 0, *matrix.shape, starts, stops, columns, values)
        if dense.ndim == 1:
            library.mkl_sparse_set_mv_hint(handle, _NON_TRANSPOSE, kind, 10**6)
            self.function, operands = getattr(library, f"{prefix}_mv"), (source, number(0), target)
        else:
            width = dense.shape[1]
            library.mkl_sparse_set_mm_hint(handle, _NON_TRANSPOSE, kind, _ROW_MAJOR, width, 10**6)
            self.function = getattr(library, f"{prefix}_mm")
            operands = _ROW_MAJOR, source, width, width, number(0), target, width
        library.mkl_sparse_optimize(handle)
        self.arguments = _NON_TRANSPOSE, number(1), handle, kind, *operands

    def __call__(self) -> np.ndarray:
        self.function(*self.arguments)
        return self.result


def to_torch(matrix: sp.csr_array) -> torch.Tensor:
    arrays = (torch.from_numpy(array) for array in (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*arrays, size=matrix.shape)


def by_bags(pattern: torch.Tensor, values: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    """PyTorch's bags are often its fastest sparse product."""
    ids, offsets = pattern.col_indices(), pattern.crow_indices()
    return torch.nn.functional.embedding_bag(
        ids, dense, offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def product(matrix: sp.csr_array, dense: np.ndarray) -> Rivals:
    sparse, operand = to_torch(matrix), torch.from_numpy(dense)
    found: Rivals = {"SciPy": lambda: matrix @ dense, "PyTorch": lambda: sparse @ operand}
    if _MKL_FILES:
        found["MKL"] = MklProduct(matrix, dense)
    if dense.ndim == 2:
        found["PyTorch's bags"] = lambda: by_bags(sparse, sparse.values(), operand)
        if matrix.nnz * 20 > matrix.shape[0] * matrix.shape[1]:
            full = sparse.to_dense()
            found["PyTorch, dense"] = lambda: full @ operand
    return found


def layer(inputs: np.ndarray, weights: sp.csr_array) -> Rivals:
    sparse, batch = to_torch(weights), torch.from_numpy(inputs)
    full = sparse.to_dense()
    return {
        "PyTorch, dense": lambda: torch.nn.functional.linear(batch, full),
        "PyTorch": lambda: (sparse @ batch.T.contiguous()).T.contiguous(),
        "PyTorch's bags": lambda: by_bags(sparse, sparse.values(), batch.T.contiguous()).T.contiguous(),
    }


class Attention:
    def __init__(self, matrix: sp.csr_array) -> None:
        self.graph = to_torch(matrix)
        self.offsets = self.graph.crow_indices().long()
        self.rows = torch.from_numpy(matrix.tocoo().row).long()

    def over_rows(self, values: torch.Tensor, how: str) -> torch.Tensor:
        return torch.segment_reduce(values, how, offsets=self.offsets)[self.rows]

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        scores = torch.sparse.sampled_addmm(self.graph, queries, keys.T, beta=0, alpha=1 / 8).values()
        scores = scores * self.graph.values()
        growth = torch.exp(scores - self.over_rows(scores.detach(), "max"))
        return by_bags(self.graph, growth / self.over_rows(growth, "sum"), values)


def exact_int8(activations: np.ndarray, weights: np.ndarray) -> Rivals:
    """ONNX Runtime's product of signed weights saturates on some processors, and is then left out."""
    left, right = torch.from_numpy(activations).double(), torch.from_numpy(weights).double()
    found: Rivals = {"PyTorch, float64": lambda: (left @ right).int()}
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        return found
    import onnx
    import onnxruntime

    for label, stored, zero in ("signed", weights, 0), ("unsigned", weights.view(np.uint8) ^ 128, 128):
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 13]> product (uint8[M, K] a) => (int32[M, N] c) '
            "{ c = MatMulInteger(a, w, a_zero, w_zero) }"
        )
        constants = {"w": stored, "a_zero": np.zeros((), np.uint8), "w_zero": np.array(zero, stored.dtype)}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
        session = onnxruntime.InferenceSession(model.SerializeToString())
        if np.array_equal(session.run(None, {"a": activations})[0], found["PyTorch, float64"]()):
            found[f"ONNX Runtime, {label}"] = lambda session=session: session.run(None, {"a": activations})[0]
    return found
