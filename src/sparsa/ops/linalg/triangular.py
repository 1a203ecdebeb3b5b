"""`solve_triangular`: a triangular system, by substitution."""

from __future__ import annotations

from typing import Any

from sparsa.array import sparse_interop
from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.dispatch.dispatcher import call
from sparsa.ops.linalg.solve import check_system, inexact
from sparsa.ops.products import matmul
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer


def solve_triangular(
    A: TensorLike,
    b: TensorLike,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> ArrayResult:
    """The `x` for which `A @ x` is `b`, where `A` is triangular, as SciPy's `spsolve_triangular`.

    Parameters
    ----------
    A
        A square matrix, in any format. What lies outside the triangle is not read, and gets a gradient of zero.
    b
        A vector, or a matrix with a column for each system.
    lower
        Whether the triangle is the lower one.
    overwrite_A, overwrite_b
        SciPy's permissions, which are not needed: neither argument changes.
    unit_diagonal
        Whether to take the diagonal as ones, without reading it.

    Returns
    -------
    ndarray
        In the shape of `b`, and the dtype of `A @ b`; integers give float64.

    Raises
    ------
    SingularMatrixError
        If an element of the diagonal is zero or absent. It is a `numpy.linalg.LinAlgError`.

    Examples
    --------
    >>> L = sa.asarray([[2.0, 0], [1, 4]], "csr")
    >>> sa.solve_triangular(L, np.array([2.0, 9]))
    array([1., 2.])
    """
    return call(_solve_triangular, (bool(lower), bool(unit_diagonal)), (A, b), ("A", "b"))


def _solve_triangular(trace: Trace, is_lower: bool, has_unit_diagonal: bool, A: Any, b: Any) -> Any:
    check_system(A, b)
    graph, dtype = trace.graph, inexact(matmul(A, b).dtype)
    working = accumulator_dtype(dtype)
    matrix = (A if A.dtype == working and A.operand.has_values else A.astype(working)).operand
    if not matrix.is_sparse:
        matrix = densified(graph, matrix)
    elif public_format(matrix) not in (sparse_interop.CSR, sparse_interop.CSC):
        matrix = convert(graph, matrix, sparse_interop.CSR)
    b = densified(graph, b.operand, working)
    x = TensorTracer(trace, Substitute(b, matrix, b, is_lower, has_unit_diagonal).on(graph, b))
    return x.astype(dtype, copy=False)
