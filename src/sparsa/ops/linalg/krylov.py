"""Krylov iterations, as traced array code. Each column of a right-hand side has its own scalars.

A method takes a guess and its residual. It stops once each column has met its goal, diverged or broken down, or the
count of iterations has reached the limit, and gives the new guess and count. A stopped column takes steps of zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsa.ops.creation import arange, full
from sparsa.ops.keeping import keep
from sparsa.ops.matrices import conjugated
from sparsa.ops.products import einsum
from sparsa.ops.reductions import sum
from sparsa.ops.ufuncs import abs, imag, isfinite, real, sqrt, where
from sparsa.transforms.while_loop import repeat_until

Map = Callable[[Any], Any]
_LEAST_COSINE = 0.1  # the published 0.7 triples the iterations on a large Laplacian
# A residual that has grown by the reciprocal of the precision leaves no digit of the solution. Lesser spikes pass, but
# soon: in conjugate gradients, one of a million takes a condition number of its square.
_LONGEST_SPIKE, _MOST_LASTING_GROWTH = 1000, 1e6


class Iteration(NamedTuple):
    """`A` and `M` multiply. `goal` and `start` are squared norms of residuals, for each column."""

    A: Map
    M: Map
    goal: Any
    start: Any
    limit: Any
    restart: int
    is_on_cpu: bool

    def ceiling(self, count: Any) -> Any:
        """The squared norm at which a column has diverged."""
        most = self.start / float(np.finfo(self.start.dtype).eps) ** 2
        return where(count < _LONGEST_SPIKE, most, self.start * _MOST_LASTING_GROWTH**2)

    def goes_on(self, squared: Any, count: Any) -> Any:
        return (squared > self.goal) & (squared < self.ceiling(count))

    def is_over(self, is_active: Any, count: Any) -> Any:
        return is_none_of(is_active) | (count >= self.limit)


def squared_norms(x: Any) -> Any:
    return sum(real(x) * real(x) + imag(x) * imag(x) if x.dtype.kind == "c" else x * x, axis=0)


def is_none_of(flags: Any) -> Any:
    return sum(flags) == 0


def _dot(x: Any, y: Any) -> Any:
    return sum(conjugated(x) * y, axis=0)


def _ratio(numerator: Any, denominator: Any, is_active: Any) -> Any:
    """Zero for a column that has stopped, or that breaks down here."""
    quotient = numerator / denominator
    return where(is_active & isfinite(abs(quotient)), quotient, 0)


def conjugate_gradients(run: Iteration, x: Any, r: Any, count: Any) -> list[Any]:
    """Hestenes and Stiefel (1952)."""

    def step(x: Any, count: Any, r: Any, p: Any, rho: Any, is_active: Any) -> tuple[Any, ...]:
        q = run.A(p)
        alpha = _ratio(rho, _dot(p, q), is_active)
        x, r = x + alpha * p, r - alpha * q
        z = run.M(r)
        next_rho, is_active = _dot(r, z), (alpha != 0) & run.goes_on(squared_norms(r), count)
        p = z + _ratio(next_rho, rho, is_active) * p
        return run.is_over(is_active, count + 1), x, count + 1, r, p, next_rho, is_active

    z, is_active = run.M(r), run.goes_on(squared_norms(r), count)
    return repeat_until(step, run.is_over(is_active, count), x, count, r, z, _dot(r, z), is_active)[:2]


def stabilized_biconjugate_gradients(run: Iteration, x: Any, r: Any, count: Any) -> list[Any]:
    """Van der Vorst (1992), preconditioned from the right, with the safeguard of Sleijpen and van der Vorst (1995).

    The shadow residual is perturbed, since the usual one breaks down at once on skew matrices and unit vectors.
    """
    shadow = r + noise(r) * (squared_norms(r) / r.shape[0]) ** 0.5

    def step(x: Any, count: Any, r: Any, p: Any, rho: Any, is_active: Any) -> tuple[Any, ...]:
        y = run.M(p)
        v = run.A(y)
        alpha = _ratio(rho, _dot(shadow, v), is_active)
        s = r - alpha * v
        z = run.M(s)
        t = run.A(z)
        omega = _smoothing(_dot(t, s), squared_norms(t), squared_norms(s), alpha != 0)
        x, r = x + alpha * y + omega * z, s - omega * t
        next_rho, is_active = _dot(shadow, r), (omega != 0) & run.goes_on(squared_norms(r), count)
        p = r + _ratio(next_rho, rho, is_active) * _ratio(alpha, omega, is_active) * (p - omega * v)
        return run.is_over(is_active, count + 1), x, count + 1, r, p, next_rho, is_active

    is_active = run.goes_on(squared_norms(r), count)
    return repeat_until(step, run.is_over(is_active, count), x, count, r, r, _dot(shadow, r), is_active)[:2]


def _smoothing(product: Any, t_squared: Any, s_squared: Any, is_active: Any) -> Any:
    """The step that minimises the residual, but lengthened if it is so short that the next would lose accuracy."""
    least = _LEAST_COSINE * t_squared**0.5 * s_squared**0.5
    phase = where(product != 0, product / abs(product), 1)
    return _ratio(where(abs(product) < least, phase * least, product), t_squared, is_active)


def noise(like: Any) -> Any:
    """A fixed number of size below a half for each row."""
    rows = arange(like.shape[0])
    numbers = (((rows + 1) * 40503 % 65521) ** 2 % 65521 / 65521 - 0.5).astype(np.finfo(like.dtype).dtype)
    return numbers if like.ndim == 1 else numbers[:, None]


def generalized_minimal_residuals(run: Iteration, x: Any, r: Any, count: Any) -> list[Any]:
    """One cycle of Saad and Schultz's method (1986), preconditioned from the right, with classical Gram-Schmidt.

    The rotations so far are kept as one matrix, with finished rows `Q` and a last row `q`. The triangle that they
    leave is kept as its inverse `T`. So each step is a few small products, and updates the coefficients `y`.
    """
    columns, c, length = r.shape[1:], "c" * (r.ndim - 1), run.restart
    places = (rows := arange(length)).reshape(-1, *[1] * len(columns))
    size = sqrt(squared_norms(r))

    def times(matrix: Any, vector: Any, summed: str = "j") -> Any:
        return einsum(f"ij{c},{summed}{c}->{'ij'.replace(summed, '')}{c}", matrix, vector)

    def step(y: Any, V: Any, count: Any, k: Any, v: Any, Q: Any, q: Any, T: Any, is_active: Any) -> tuple[Any, ...]:
        here, beyond = (places == k).astype(r.dtype), (places == k + 1).astype(r.dtype)
        # As sparse vectors, these make the basis grow in place, and keep the products off its empty rows.
        # A GPU does not build patterns from values.
        newest, filled = (
            keep(full(length, 1, r.dtype), chosen) if run.is_on_cpu else chosen.astype(r.dtype)
            for chosen in (rows == k, rows <= k)
        )
        V, w = V + einsum(f"i,j{c}->ij{c}", newest, v), run.A(run.M(v))
        h = einsum(f"i,ij{c},j{c}->i{c}", filled, conjugated(V), w, format="dense")
        w = w - einsum(f"i,ij{c},i{c}->j{c}", filled, V, h, format="dense")
        below, diagonal = sqrt(squared_norms(w)), sum(q * h, axis=0)
        pivot = sqrt(abs(diagonal) ** 2 + below**2)
        cosine, sine = _ratio(diagonal, pivot, is_active), _ratio(below, pivot, is_active)
        row, column = conjugated(cosine) * q + sine * beyond, _ratio(here - times(T, times(Q, h)), pivot, is_active)
        y, q = y + column * row[0] * size, cosine * beyond - sine * q
        Q, T, is_active = Q + here[:, None] * row, T + column[:, None] * here, run.goes_on(abs(q[0] * size) ** 2, count)
        is_over = run.is_over(is_active, count + 1) | (k + 1 == length)
        return is_over, y, V, count + 1, k + 1, w * _ratio(1, below, is_active), Q, q, T, is_active

    y, V, square = (full((length, *shape), 0, r.dtype) for shape in (columns, r.shape, (length, *columns)))
    is_active = run.goes_on(size**2, count)
    first = full((), 0, np.int64), r * _ratio(1, size, is_active), square, y + (places == 0), square, is_active
    y, V, count = repeat_until(step, run.is_over(is_active, count), y, V, count, *first)[:3]
    return [x + run.M(times(V, y, "i")), count]


class Method(NamedTuple):
    """A round of it makes progress if it leaves less than this share of the least residual so far."""

    iterate: Callable[[Iteration, Any, Any, Any], list[Any]]
    least_progress: float = 0.9


METHODS = {
    "cg": Method(conjugate_gradients),
    "bicgstab": Method(stabilized_biconjugate_gradients),
    "gmres": Method(generalized_minimal_residuals, least_progress=0.9999),  # its rounds are short
}
