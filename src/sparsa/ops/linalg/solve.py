"""`solve`: a linear system, by a Krylov method that is restarted until the true residual is small enough."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import numpy as np

from sparsa.array import interop
from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.graph_builder import define
from sparsa.compiler.graph.nodes import Backward
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import (
    Access,
    Operand,
    apply,
    array_operand,
    cast,
    everywhere,
    indices_for,
    total,
)
from sparsa.compiler.notation.presence import masked
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.creation import full
from sparsa.ops.linalg.krylov import METHODS, is_none_of, squared_norms
from sparsa.ops.products import einsum
from sparsa.ops.reductions import max, sum
from sparsa.ops.ufuncs import abs, isfinite, maximum, minimum, sqrt, where
from sparsa.storage.checks import checked_integer
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer
from sparsa.transforms.forward_mode import ImplicitLoop
from sparsa.transforms.grad import stop_gradient
from sparsa.transforms.while_loop import repeat_until

_DEFAULT_RTOL = {32: 1e-5, 64: 1e-10}
_WORST_ROUNDING = 1e-2  # a singular system also has a tiny backward error, once its iterates have blown up
_MOST_IDLE_ROUNDS = 3


def solve(
    A: TensorLike,
    b: TensorLike,
    method: str = "bicgstab",
    *,
    x0: TensorLike | None = None,
    rtol: SupportsFloat | None = None,
    atol: SupportsFloat = 0.0,
    maxiter: SupportsIndex | None = None,
    M: TensorLike | None = None,
) -> ArrayResult:
    """The `x` for which `A @ x` is `b`, which is a vector or has a column for each system.

    A Krylov method runs until each column has `norm(b - A @ x) <= max(rtol * norm(b), atol)`. Gradients with respect to
    `A` and `b` come from one more solve, with the transpose.

    Parameters
    ----------
    A
        A square matrix, in any format.
    b
        The right-hand side.
    method
        "bicgstab", or "cg" if `A` is symmetric and positive definite.
    x0
        A first guess, in the shape of `b`; by default zero.
    rtol
        By default 1e-10, or 1e-5 in single precision, or as near to that as rounding allows.
    atol
        The absolute tolerance.
    maxiter
        The most iterations; by default `10 * A.shape[0] + 100`.
    M
        The preconditioner: "jacobi", or a matrix near the inverse of `A`.

    Returns
    -------
    ndarray
        In the shape of `b`.

    Raises
    ------
    ConvergenceError
        If a column does not reach the tolerance.

    Examples
    --------
    >>> A = sa.asarray([[4.0, 1], [1, 3]], "csr")
    >>> sa.solve(A, np.array([6.0, 7]), "cg").round(6)
    array([1., 2.])
    """
    if not isinstance(method, str) or method not in METHODS:
        raise SparsaValueError(f"method must be 'bicgstab' or 'cg', not {method!r}")
    if (is_jacobi := isinstance(M, str)) and M != "jacobi":
        raise SparsaValueError(f"M must be 'jacobi', a matrix or None, not {M!r}")
    if not (maxiter is None or isinstance(maxiter, Tracer)) and (maxiter := checked_integer(maxiter, "maxiter")) < 0:
        raise SparsaValueError(f"maxiter must not be negative, and is {maxiter}")
    optional = {"x0": x0, "maxiter": maxiter, "M": None if is_jacobi else M}
    optional |= {"rtol": _tolerance(rtol, "rtol"), "atol": _tolerance(atol, "atol")}
    given = {name: value for name, value in optional.items() if value is not None}
    return call(_solve, (method, is_jacobi, tuple(given)), (A, b, *given.values()), ("A", "b", *given))


def _tolerance(value: Any, name: str) -> Any:
    if value is None or isinstance(value, Tracer):
        return value
    value = interop.from_dense_torch(value)
    if not isinstance(number := value[()] if isinstance(value, np.ndarray) else value, numbers.Real):
        raise SparsaTypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= float(number) < np.inf:
        raise SparsaValueError(f"{name} must be finite and not negative, not {number}")
    return float(number)


class _System(NamedTuple):
    """All that a solve shares with that of its gradient. `M` is a matrix, or a vector that stands for a diagonal."""

    method: str
    A: Operand
    M: Operand | None
    rtol: Operand
    limit: Operand
    allows_rounding: bool
    is_transposed: bool = False

    def times(self, matrix: Any, x: Any) -> Any:
        if matrix.ndim == 1:
            product = (matrix if x.ndim == 1 else matrix[:, None]) * x
        else:
            product = (matrix.T if self.is_transposed else matrix) @ x
        return product if product.dtype == x.dtype else product.astype(x.dtype)


def _solve(trace: Trace, method: str, is_jacobi: bool, names: Sequence[str], A: Any, b: Any, *rest: Any) -> Any:
    given = dict(zip(names, rest))
    _check_shapes(A, b, given)
    dtype = _result_dtype(A, b)
    working = accumulator_dtype(dtype)
    M = given.get("M")
    if is_jacobi:
        diagonal = einsum("ii->i", stop_gradient(A), format="dense").astype(working)
        M = where(diagonal != 0, 1 / diagonal, 1)
    rtol = full((), given.get("rtol", _DEFAULT_RTOL[np.finfo(working).bits]), np.float64)
    limit = full((), given.get("maxiter", 10 * A.shape[0] + 100), np.int64)
    system = _System(
        method, A.operand, None if M is None else M.operand, rtol.operand, limit.operand, "rtol" not in given
    )
    x0 = given["x0"].to_numpy().astype(working) if "x0" in given else None
    x = _solved(trace, system, b.to_numpy().astype(working), x0, given.get("atol", 0.0))
    return x if dtype == working else x.astype(dtype)


def _check_shapes(A: Tracer, b: Tracer, given: dict[str, Tracer]) -> None:
    if A.ndim != 2 or A.example_shape[0] != A.example_shape[1]:
        raise SparsaValueError(f"A must be a square matrix, and has shape {A.example_shape}")
    if b.ndim not in (1, 2) or b.example_shape[0] != A.example_shape[0]:
        raise SparsaValueError(
            f"b must be a vector or a matrix with A's {A.example_shape[0]} rows, and has shape {b.example_shape}"
        )
    for size in (A.sizes[1], b.sizes[0]):
        size.unify(A.sizes[0])
    for name, value in given.items():
        like = {"x0": b.sizes, "M": A.sizes}.get(name, ())
        if value.example_shape != (shape := tuple(size.example for size in like)):
            raise SparsaValueError(f"{name} must have shape {shape}, and has {value.example_shape}")
        for size, other in zip(value.sizes, like):
            size.unify(other)


def _result_dtype(A: Tracer, b: Tracer) -> np.dtype[Any]:
    dtype: np.dtype[Any] = einsum("ij,j->i" if b.ndim == 1 else "ij,jk->ik", A, b).dtype
    return dtype if is_inexact(dtype) else np.dtype(np.float64)


def _solved(trace: Trace, system: _System, b: Any, x0: Any = None, atol: Any = 0.0) -> Any:
    """Each column is scaled to a largest element of one, so that no squared norm overflows or vanishes."""
    A, rtol, limit = (TensorTracer(trace, operand) for operand in (system.A, system.rtol, system.limit))
    M = None if system.M is None else TensorTracer(trace, system.M)
    real = np.finfo(b.dtype)
    largest = max(abs(stop_gradient(b)), axis=0) if not trace.graph.is_at_most(b.sizes[0], 0) else squared_norms(b)
    scale = where(largest > 0, largest, 1)
    b = b / scale
    size = sqrt(squared_norms(b))
    goal = maximum(rtol * size, atol / scale).astype(real.dtype)
    zeros = full(b.shape, 0, b.dtype)

    def restart(x: Any, r: Any, best: Any, count: Any, idle: Any) -> tuple[Any, ...]:
        times = functools.partial(system.times, A)
        precondition = (lambda v: v) if M is None else functools.partial(system.times, M)
        # Aiming lower than the goal leaves room for the recurrence's residual to drift from the true one.
        aim = maximum(0.8 * goal, real.eps * sqrt(squared_norms(r))) ** 2
        x, count = METHODS[system.method](times, precondition, x, r, aim, count, limit)
        r = b - times(x)
        residual, needed = sqrt(squared_norms(r)), goal
        if system.allows_rounding:
            rounding = real.eps * sqrt(squared_norms(system.times(abs(A), abs(x))))
            needed = maximum(goal, minimum(rounding, _WORST_ROUNDING * size))
        is_open = ~(residual <= needed) | ~isfinite(residual)
        idle = where(is_none_of(is_open & (residual < 0.9 * best)), idle + 1, 0)
        is_done, is_finite = is_none_of(is_open), is_none_of(~isfinite(residual))
        gives_up = ~is_done & ((count >= limit) | (idle >= _MOST_IDLE_ROUNDS) | ~is_finite)
        norms = [_worst(where(is_open, norm / size, 0)) for norm in (residual, needed)]
        return is_done | _asserted(gives_up, (count, limit), norms), x, r, minimum(residual, best), count, idle

    x = zeros if x0 is None else where(size > 0, x0 / scale, 0)
    r, zero = b if x0 is None else b - system.times(A, x), full((), 0, np.int64)
    node = functools.partial(_SolverLoop, system=system, b=b.operand)
    best = full(size.shape, np.inf, real.dtype)
    return repeat_until(restart, full((), False, bool), x, r, best, zero, zero, node=node)[0] * scale


def _worst(norms: Any) -> Any:
    is_empty = norms.ndim and norms.trace.graph.is_at_most(norms.sizes[0], 0)
    return (sum(norms) if is_empty or not norms.ndim else max(norms)).astype(np.float64)


def _asserted(gives_up: Any, counts: Sequence[Any], norms: Sequence[Any]) -> Any:
    trace = gives_up.trace
    flag, *details = (densified(trace.graph, trace.tensor_of(value).operand) for value in (gives_up, *counts, *norms))
    result = array_operand(trace.graph.fresh_name(), flag.dtype, ())
    trace.graph.nodes.append(Assert(result, flag, tuple(details[:2]), tuple(details[2:])))
    return TensorTracer(trace, result)


@dataclass(frozen=True, eq=False)
class _SolverLoop(ImplicitLoop):
    system: _System
    b: Operand

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        """With `y` solving the transposed system for the cotangent, `b` gets `y`, and `A` gets `-y @ x.T` at its
        entries.

        Those are ordinary nodes and another solve, so they can be differentiated again.
        """
        graph, system, x, given, A = backward.graph, self.system, self.results[1], cotangents[1], self.system.A
        if given is None:
            return
        with Trace(graph).active() as trace:
            transposed = system._replace(is_transposed=not system.is_transposed)
            y = _solved(trace, transposed, TensorTracer(trace, densified(graph, given))).operand
        backward.add(self.b, y)
        if backward.wants(A):
            entry = everywhere(A)
            columns = indices_for([*A.shape, *x.shape[1:]])[2:]
            row, column = entry[::-1] if system.is_transposed else entry
            product = total(columns, apply("multiply", Access(y, (row, *columns)), Access(x, (column, *columns))))
            value = cast(apply("negative", product), A.dtype)
            backward.add(A, define(graph, entry, masked(Access(A, entry), value) if A.is_sparse else value))
