"""Krylov iterations, as traced array code. Each column of a right-hand side has its own scalars.

A method takes a guess and its residual. It stops once each column has met its goal or broken down, or the count of
iterations has reached the limit, and gives the new guess and count. A column that has stopped takes steps of zero.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsa.ops.creation import arange
from sparsa.ops.reductions import sum
from sparsa.ops.ufuncs import abs, conj, imag, isfinite, real, where
from sparsa.transforms.while_loop import repeat_until

Map = Callable[[Any], Any]
_LEAST_COSINE = 0.1  # the published 0.7 triples the iterations on a large Laplacian


def squared_norms(x: Any) -> Any:
    return sum(real(x) * real(x) + imag(x) * imag(x) if x.dtype.kind == "c" else x * x, axis=0)


def is_none_of(flags: Any) -> Any:
    return sum(flags) == 0


def _dot(x: Any, y: Any) -> Any:
    return sum((conj(x) if x.dtype.kind == "c" else x) * y, axis=0)


def _ratio(numerator: Any, denominator: Any, is_active: Any) -> Any:
    """Zero for a column that has stopped, or that breaks down here."""
    quotient = numerator / denominator
    return where(is_active & isfinite(abs(quotient)), quotient, 0)


def conjugate_gradients(A: Map, M: Map, x: Any, r: Any, goal: Any, count: Any, limit: Any) -> list[Any]:
    """Hestenes and Stiefel (1952)."""

    def step(x: Any, count: Any, r: Any, p: Any, rho: Any, is_active: Any) -> tuple[Any, ...]:
        q = A(p)
        alpha = _ratio(rho, _dot(p, q), is_active)
        x, r = x + alpha * p, r - alpha * q
        z = M(r)
        next_rho, is_active = _dot(r, z), (alpha != 0) & (squared_norms(r) > goal)
        p = z + _ratio(next_rho, rho, is_active) * p
        return is_none_of(is_active) | (count + 1 >= limit), x, count + 1, r, p, next_rho, is_active

    z, is_active = M(r), squared_norms(r) > goal
    return repeat_until(step, is_none_of(is_active) | (count >= limit), x, count, r, z, _dot(r, z), is_active)[:2]


def stabilized_biconjugate_gradients(A: Map, M: Map, x: Any, r: Any, goal: Any, count: Any, limit: Any) -> list[Any]:
    """Van der Vorst (1992), preconditioned from the right, with the safeguard of Sleijpen and van der Vorst (1995).

    The shadow residual is perturbed, since the usual one breaks down at once on skew matrices and unit vectors.
    """
    shadow = r + _noise(r) * (squared_norms(r) / r.shape[0]) ** 0.5

    def step(x: Any, count: Any, r: Any, p: Any, rho: Any, is_active: Any) -> tuple[Any, ...]:
        y = M(p)
        v = A(y)
        alpha = _ratio(rho, _dot(shadow, v), is_active)
        s = r - alpha * v
        z = M(s)
        t = A(z)
        omega = _smoothing(_dot(t, s), squared_norms(t), squared_norms(s), alpha != 0)
        x, r = x + alpha * y + omega * z, s - omega * t
        next_rho, is_active = _dot(shadow, r), (omega != 0) & (squared_norms(r) > goal)
        p = r + _ratio(next_rho, rho, is_active) * _ratio(alpha, omega, is_active) * (p - omega * v)
        return is_none_of(is_active) | (count + 1 >= limit), x, count + 1, r, p, next_rho, is_active

    is_active = squared_norms(r) > goal
    return repeat_until(step, is_none_of(is_active) | (count >= limit), x, count, r, r, _dot(shadow, r), is_active)[:2]


def _smoothing(product: Any, t_squared: Any, s_squared: Any, is_active: Any) -> Any:
    """The step that minimises the residual, but lengthened if it is so short that the next would lose accuracy."""
    least = _LEAST_COSINE * t_squared**0.5 * s_squared**0.5
    phase = where(product != 0, product / abs(product), 1)
    return _ratio(where(abs(product) < least, phase * least, product), t_squared, is_active)


def _noise(like: Any) -> Any:
    """A fixed number of size below a half for each row."""
    rows = arange(like.shape[0])
    noise = (((rows + 1) * 40503 % 65521) ** 2 % 65521 / 65521 - 0.5).astype(np.finfo(like.dtype).dtype)
    return noise if like.ndim == 1 else noise[:, None]


METHODS = {"cg": conjugate_gradients, "bicgstab": stabilized_biconjugate_gradients}
