"""The products that `sparsa bench` times, each with its peer and a check of its answer."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

import sparsa
from sparsa.array.tensor import Tensor
from sparsa.compiler.explanation import Explanation
from sparsa.ops.index_notation import explain

WIDTHS = 16, 64
_SAMPLED_WIDTH = 64
_SAMPLED_BLOCK = 4096  # NumPy is at its fastest when the gathered rows stay in the cache
_TOLERANCE = 1e-4


class Product(NamedTuple):
    """One line of the benchmark."""

    name: str
    ours: Callable[[], Any]
    peer_name: str
    peer: Callable[[], Any]
    explanation: Callable[[], Explanation]
    is_right: Callable[[Any], bool]


def power_law_graph(nodes: int = 30_000, edges: int = 400_000) -> Any:
    """A directed graph with a few hubs and many small nodes, as a SciPy array. It is the same every time."""
    random = np.random.default_rng(0)
    weights = random.permutation(np.arange(1, nodes + 1) ** -0.7)
    ends = random.choice(nodes, (2, edges), p=weights / weights.sum()).astype(np.int32)
    return scipy.sparse.csr_array((random.random(edges, np.float32), tuple(ends)), shape=(nodes, nodes))


def _is_close(result: NDArray[Any], exact: NDArray[Any], magnitude: NDArray[Any]) -> bool:
    """Rounding errors scale with the sum of the terms' magnitudes, however much of the sum cancels."""
    return result.shape == exact.shape and bool(np.all(abs(result - exact) <= _TOLERANCE * magnitude + 1e-30))


def _matrix_product(name: str, tensor: Tensor, matrix: Any, dense: NDArray[Any]) -> Product:
    text = "y[i] = A[i,j] * X[j]" if dense.ndim == 1 else "Y[i,k] = A[i,j] * X[j,k]"

    def is_right(result: NDArray[Any]) -> bool:
        wide = matrix.astype(np.float64)
        return _is_close(result, wide @ dense, abs(wide) @ abs(dense))

    def explanation() -> Explanation:
        return explain(text, A=tensor, X=dense)

    return Product(name, lambda: tensor @ dense, "SciPy", lambda: matrix @ dense, explanation, is_right)


def _sampled_product(tensor: Tensor, matrix: Any, queries: NDArray[Any], keys: NDArray[Any]) -> Product:
    rows, columns = matrix.tocoo().coords

    def with_numpy(values: NDArray[Any], left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
        dots = np.empty(len(values), left.dtype)
        for start in range(0, len(values), _SAMPLED_BLOCK):
            block = slice(start, start + _SAMPLED_BLOCK)
            np.einsum("ed,ed->e", left.take(rows[block], 0), right.take(columns[block], 0), out=dots[block])
        dots *= values
        return dots

    def is_right(result: Tensor) -> bool:
        exact = with_numpy(matrix.data, queries.astype(np.float64), keys)
        magnitude = with_numpy(abs(matrix.data), abs(queries), abs(keys))
        return np.array_equal(result.coords, [rows, columns]) and _is_close(result.values, exact, magnitude)

    return Product(
        f"sampled, width {_SAMPLED_WIDTH}",
        lambda: sparsa.einsum("ij,id,jd->ij", tensor, queries, keys),
        "NumPy",
        lambda: with_numpy(matrix.data, queries, keys),
        lambda: explain("S[i,j] = A[i,j] * Q[i,d] * K[j,d]", A=tensor, Q=queries, K=keys),
        is_right,
    )


def products(matrix: Any) -> Iterator[Product]:
    """The products of a float32 CSR array. Each one's operands are made when it is reached."""
    random = np.random.default_rng(1)
    tensor, (rows, columns) = sparsa.asarray(matrix), matrix.shape

    def dense(*shape: int) -> NDArray[Any]:
        return random.random(shape, np.float32) - np.float32(0.5)

    yield _matrix_product("A @ x", tensor, matrix, dense(columns))
    for width in WIDTHS:
        yield _matrix_product(f"A @ X, width {width}", tensor, matrix, dense(columns, width))
    yield _matrix_product(f"A.T @ X, width {WIDTHS[-1]}", tensor.T, matrix.T, dense(rows, WIDTHS[-1]))
    yield _sampled_product(tensor, matrix, dense(rows, _SAMPLED_WIDTH), dense(columns, _SAMPLED_WIDTH))


COUNT = len(WIDTHS) + 3
