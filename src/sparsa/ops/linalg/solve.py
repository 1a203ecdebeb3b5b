"""`solve`: a linear system, by a Krylov method that is restarted until the true residual is small enough."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

import numpy as np

from sparsa.array import interop
from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.autodiff import backpropagate
from sparsa.compiler.graph.copying import Subgraph
from sparsa.compiler.graph.nodes import Backward
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import (
    Operand,
    array_operand,
)
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact, promote
from sparsa.dispatch.dispatcher import call
from sparsa.dispatch.programs import Programs
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.creation import full
from sparsa.ops.linalg.krylov import METHODS, Iteration, is_none_of, noise, squared_norms
from sparsa.ops.products import einsum, matmul
from sparsa.ops.reductions import max, sum
from sparsa.ops.ufuncs import abs, isfinite, maximum, minimum, sqrt, where
from sparsa.storage.checks import checked_integer
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import TensorTracer, Tracer
from sparsa.transforms.forward_mode import ImplicitLoop
from sparsa.transforms.grad import stop_gradient
from sparsa.transforms.tangents import placeholder
from sparsa.transforms.vjp import transposed
from sparsa.transforms.while_loop import repeat_until

_DEFAULT_RTOL = {32: 1e-5, 64: 1e-10}
_WORST_ROUNDING = 1e-2  # a singular system also has a tiny backward error, once its iterates have blown up
_MOST_IDLE_ROUNDS = 3


def solve(
    A: TensorLike | Callable[[Any], Any],
    b: TensorLike,
    method: str = "bicgstab",
    *,
    x0: TensorLike | None = None,
    rtol: SupportsFloat | None = None,
    atol: SupportsFloat = 0.0,
    maxiter: SupportsIndex | None = None,
    M: TensorLike | Callable[[Any], Any] | None = None,
    restart: SupportsIndex = 30,
) -> ArrayResult:
    """The `x` for which `A @ x` is `b`, which is a vector or has a column for each system.

    A Krylov method runs until each column has `norm(b - A @ x) <= max(rtol * norm(b), atol)`. Gradients with respect to
    `A` and `b` come from one more solve, with the transpose.

    Parameters
    ----------
    A
        A square matrix, in any format. Or a linear function of Sparsa's operators, from and to arrays in the shape of
        `b`, which is then one system whatever its rank. What the function uses gets gradients.
    b
        The right-hand side.
    method
        "bicgstab" or "gmres"; or "cg" if `A` is symmetric and positive definite.
    x0
        A first guess, in the shape of `b`; by default zero.
    rtol
        By default 1e-10, or 1e-5 in single precision, or as near to that as rounding allows.
    atol
        The absolute tolerance.
    maxiter
        The most iterations; by default ten for each unknown of a system, and 100 more.
    M
        The preconditioner: "jacobi", or a matrix or a linear function near the inverse of `A`.
    restart
        The iterations after which "gmres" restarts. It keeps a vector for each.

    Returns
    -------
    ndarray
        In the shape of `b`.

    Raises
    ------
    ConvergenceError
        If a column does not reach the tolerance, or diverges.

    Examples
    --------
    >>> A = sa.asarray([[4.0, 1], [1, 3]], "csr")
    >>> sa.solve(A, np.array([6.0, 7]), "cg").round(6)
    array([1., 2.])
    >>> sa.solve(lambda x: A @ x + x, np.array([7.0, 9]), "gmres").round(6)
    array([1., 2.])
    """
    if not isinstance(method, str) or method not in METHODS:
        raise SparsaValueError(f"method must be 'bicgstab', 'cg' or 'gmres', not {method!r}")
    if (is_jacobi := isinstance(M, str)) and M != "jacobi":
        raise SparsaValueError(f"M must be 'jacobi', a matrix, a function or None, not {M!r}")
    if is_jacobi and callable(A):
        raise SparsaValueError("M='jacobi' needs A's diagonal, and A is a function; pass M=lambda r: r / diagonal")
    if not (maxiter is None or isinstance(maxiter, Tracer)) and (maxiter := checked_integer(maxiter, "maxiter")) < 0:
        raise SparsaValueError(f"maxiter must not be negative, and is {maxiter}")
    if (restart := checked_integer(restart, "restart")) < 1:
        raise SparsaValueError(f"restart must be positive, and is {restart}")
    named = {"A": A, "b": b, "x0": x0, "maxiter": maxiter, "M": None if is_jacobi else M}
    named |= {"rtol": _tolerance(rtol, "rtol"), "atol": _tolerance(atol, "atol")}
    functions = {name: value for name in "AM" if callable(value := named[name])}
    left_out = {name for name, own in named.items() if own is None and name not in ("A", "b")}
    given = {name: own for name, own in named.items() if name not in left_out and name not in functions}
    static = method, restart, is_jacobi, tuple(given), tuple(functions.items())
    if functions:  # which may capture other values at the next call
        return call(_solve, static, [*given.values()], [*given], Programs())
    return call(_solve, static, [*given.values()], [*given])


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
    """All that a solve shares with that of its gradient. `A` and `M` are traced products. The first is with the
    `matrix`, if there is one, or with its transpose.
    """

    method: str
    restart: int
    A: Subgraph
    M: Subgraph | None
    matrix: Operand | None
    rtol: Operand
    limit: Operand
    allows_rounding: bool
    is_on_cpu: bool
    is_transposed: bool = False

    def rounding(self, x: Any) -> Any:
        """About how far from exact `A @ x` is, in units of the last place."""
        if self.matrix is None:  # random signs keep the terms from cancelling
            return 2 * _times(self.A, where(noise(x) < 0, -x, x))
        magnitudes = abs(TensorTracer(x._trace, self.matrix))
        return ((magnitudes.T if self.is_transposed else magnitudes) @ abs(x)).astype(np.finfo(x.dtype).dtype)


def _times(product: Subgraph, x: Any) -> Any:
    trace = CURRENT.get()
    assert trace is not None
    return TensorTracer(trace, product.inline(trace.graph, [densified(trace.graph, trace.tensor_of(x).operand)])[0])


def _traced_product(trace: Trace, name: str, multiply: Callable[[Any], Any], b: Any, shape: Sequence[Any]) -> Subgraph:
    """It takes and gives arrays like `b`, which `multiply` sees in another shape."""
    x, start = TensorTracer(trace, placeholder(trace.graph, b.operand)), len(trace.graph.nodes)
    y = _checked_product(trace, name, multiply, x if x.ndim == len(shape) else x.reshape(shape))
    if y.dtype.kind == "c" and b.dtype.kind != "c":
        raise SparsaTypeError(f"{name} gives complex values, and the system is real")
    y = y if y.ndim == b.ndim else y.reshape(b.shape)
    product = densified(trace.graph, y.operand, b.dtype)
    return Subgraph.between([x.operand], trace.graph.nodes[start:], [product])


def _checked_product(trace: Trace, name: str, multiply: Callable[[Any], Any], x: Any) -> Any:
    if (y := multiply(x.fork())) is None or isinstance(y, tuple | list | dict):
        raise SparsaTypeError(f"{name} must return one array, not {type(y).__name__}")
    if (y := trace.tensor_of(y)).example_shape != x.example_shape:
        raise SparsaValueError(f"{name} must return b's shape {x.example_shape}, and returns {y.example_shape}")
    for size, other in zip(y.sizes, x.sizes):
        size.unify(other)
    return y


def _solve(
    trace: Trace,
    method: str,
    restart: int,
    is_jacobi: bool,
    names: Sequence[str],
    functions: Sequence[tuple[str, Callable[[Any], Any]]],
    *values: Any,
) -> Any:
    given, products = dict(zip(names, values)), dict(functions)
    A, b = given.pop("A", None), trace.tensor_of(given.pop("b"))
    if A is not None:
        check_system(A, b)
    elif "M" in given and b.ndim not in (1, 2):
        raise SparsaValueError(f"for a matrix M, b must be a vector or a matrix, and has shape {b.example_shape}")
    for name, value in given.items():
        like = {"x0": b.sizes, "M": b.sizes[:1] * 2}.get(name, ())
        if value.example_shape != (expected := tuple(size.example for size in like)):
            raise SparsaValueError(f"{name} must have shape {expected}, and has {value.example_shape}")
        for size, other in zip(value.sizes, like):
            size.unify(other)
    matrices = {"A": A, "M": given.get("M")}
    products |= {name: functools.partial(matmul, own) for name, own in matrices.items() if own is not None}
    b = b.to_numpy()
    sample = b.astype(inexact(b.dtype)) if A is None else b
    dtype = inexact(promote(b.dtype, _checked_product(trace, "A", products["A"], sample).dtype))
    working, shape = accumulator_dtype(dtype), b.shape
    if is_jacobi:
        diagonal = einsum("ii->i", stop_gradient(A), format="dense").astype(working)
        inverse = where(diagonal != 0, 1 / diagonal, 1)
        products["M"] = lambda r: (inverse if r.ndim == 1 else inverse[:, None]) * r

    def as_unknowns(x: Any) -> Any:
        x = x.to_numpy().astype(working)
        return x.reshape(-1) if A is None else x

    b, x0 = as_unknowns(b), as_unknowns(given["x0"]) if "x0" in given else None
    traced = {name: _traced_product(trace, name, multiply, b, shape) for name, multiply in products.items()}
    rtol = full((), given.get("rtol", _DEFAULT_RTOL[np.finfo(working).bits]), np.float64).operand
    limit = full((), given.get("maxiter", 10 * b.shape[0] + 100), np.int64).operand
    matrix = None if A is None else A.operand
    system = _System(
        method, restart, traced["A"], traced.get("M"), matrix, rtol, limit, "rtol" not in given, trace.is_on_cpu
    )
    x = _solved(trace, system, b, x0, given.get("atol", 0.0))
    return (x if x.ndim == len(shape) else x.reshape(shape)).astype(dtype, copy=False)


def check_system(A: Tracer, b: Tracer) -> None:
    if A.ndim != 2 or A.example_shape[0] != A.example_shape[1]:
        raise SparsaValueError(f"A must be a square matrix, and has shape {A.example_shape}")
    if b.ndim not in (1, 2) or b.example_shape[0] != A.example_shape[0]:
        raise SparsaValueError(
            f"b must be a vector or a matrix with A's {A.example_shape[0]} rows, and has shape {b.example_shape}"
        )
    for size in (A.sizes[1], b.sizes[0]):
        size.unify(A.sizes[0])


def inexact(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if is_inexact(dtype) else np.dtype(np.float64)


def _solved(trace: Trace, system: _System, b: Any, x0: Any = None, atol: Any = 0.0) -> Any:
    """Each column is scaled to a largest element of one, so that no squared norm overflows or vanishes."""
    rtol, limit = TensorTracer(trace, system.rtol), TensorTracer(trace, system.limit)
    method, real = METHODS[system.method], np.finfo(b.dtype)
    largest = max(abs(stop_gradient(b)), axis=0) if not trace.graph.is_at_most(b.sizes[0], 0) else squared_norms(b)
    scale = where(largest > 0, largest, 1)
    b = b / scale
    size = sqrt(squared_norms(b))
    goal = maximum(rtol * size, atol / scale).astype(real.dtype)
    times = functools.partial(_times, system.A)
    precondition = (lambda v: v) if system.M is None else functools.partial(_times, system.M)

    def residual_at(x: Any) -> Any:
        """A function is called on the very solution, so that one which is not linear cannot give a wrong answer."""
        return b - (times(x * scale) / scale if system.matrix is None else times(x))

    def restart(x: Any, r: Any, best: Any, count: Any, idle: Any) -> tuple[Any, ...]:
        before = sqrt(squared_norms(r))
        # Aiming lower than the goal leaves room for the recurrence's residual to drift from the true one.
        aim = maximum(0.8 * goal, real.eps * before)
        run = Iteration(
            times, precondition, aim**2, maximum(before, size) ** 2, limit, system.restart, system.is_on_cpu
        )
        x, count = method.iterate(run, x, r, count)
        r = residual_at(x)
        residual, needed = sqrt(squared_norms(r)), goal
        if system.allows_rounding:
            rounding = real.eps * sqrt(squared_norms(system.rounding(x)))
            needed = maximum(goal, minimum(rounding, _WORST_ROUNDING * size))
        is_open = ~(residual <= needed) | ~isfinite(residual)
        idle = where(is_none_of(is_open & (residual < method.least_progress * best)), idle + 1, 0)
        is_done, is_bounded = is_none_of(is_open), is_none_of(is_open & ~(residual**2 < 0.01 * run.ceiling(count)))
        gives_up = ~is_done & ((count >= limit) | (idle >= _MOST_IDLE_ROUNDS) | ~is_bounded)
        norms = [_worst(where(is_open, norm / size, 0)) for norm in (residual, needed)]
        return is_done | _asserted(gives_up, (count, limit), norms), x, r, minimum(residual, best), count, idle

    x = full(b.shape, 0, b.dtype) if x0 is None else where(size > 0, x0 / scale, 0)
    r, zero = b if x0 is None else residual_at(x), full((), 0, np.int64)
    node = functools.partial(_SolverLoop, system=system, b=b.operand)
    best = full(size.shape, np.inf, real.dtype)
    return repeat_until(restart, full((), False, bool), x, r, best, zero, zero, node=node)[0] * scale


def _worst(norms: Any) -> Any:
    is_empty = norms.ndim and norms._trace.graph.is_at_most(norms.sizes[0], 0)
    return (sum(norms) if is_empty or not norms.ndim else max(norms)).astype(np.float64)


def _asserted(gives_up: Any, counts: Sequence[Any], norms: Sequence[Any]) -> Any:
    trace = gives_up._trace
    flag, *details = (densified(trace.graph, trace.tensor_of(value).operand) for value in (gives_up, *counts, *norms))
    result = array_operand(trace.graph.fresh_name(), flag.dtype, ())
    trace.graph.nodes.append(Assert(result, flag, tuple(details[:2]), tuple(details[2:])))
    return TensorTracer(trace, result)


@dataclass(frozen=True, eq=False)
class _SolverLoop(ImplicitLoop):
    system: _System
    b: Operand

    def pull_back(self, backward: Backward, cotangents: Sequence[Operand | None]) -> None:
        """With `y` solving the transposed system for the cotangent, `b` gets `y`, and `A @ x` passes on `-y`.

        Those are ordinary nodes and another solve, so they can be differentiated again.
        """
        graph, system, x, given = backward.graph, self.system, self.results[1], cotangents[1]
        if given is None:
            return
        with Trace(graph).active() as trace:
            M = system.M if system.M is None or system.method == "cg" else _transposed(trace, system.M)
            turned = system._replace(A=_transposed(trace, system.A), M=M, is_transposed=not system.is_transposed)
            y = _solved(trace, turned, TensorTracer(trace, densified(graph, given)))
            backward.add(self.b, y.operand)
            if used := [operand for operand in system.A.borrowed if backward.wants(operand)]:
                seed, start = (-y).operand, len(graph.nodes)
                parts = backpropagate(graph, start, {system.A.inline(graph, [x])[0]: seed}, used)
                for operand, part in zip(used, parts):
                    if part is not None:
                        backward.add(operand, part)


def _transposed(trace: Trace, product: Subgraph) -> Subgraph:
    x, start = placeholder(trace.graph, product.inputs[0]), len(trace.graph.nodes)
    return transposed(trace, start, [x], product.inline(trace.graph, [x]))
