"""Clipping and accumulating lists of gradients. A `row_sparse` gradient stays so, and None stands for no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np

from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.formats.format import may_repeat
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import reductions, ufuncs
from sparsa.ops.creation import full
from sparsa.ops.sampling import on
from sparsa.optim.hyperparameters import plain_option
from sparsa.tracing.tracer import Tracer
from sparsa.transforms.jit import jit


def _listed(gradients: Any) -> list[Any]:
    if not isinstance(gradients, list | tuple):
        raise SparsaTypeError(f"gradients come in a list, one for each parameter, not in a {type(gradients).__name__}")
    return list(gradients)


def checked_limit(name: str, limit: Any) -> Any:
    if isinstance(limit, Tracer):
        return limit
    limit = limit.tolist() if isinstance(limit, np.ndarray | np.generic) else limit
    limit = limit if isinstance(limit, float) and limit == np.inf else plain_option(name, limit)
    if not isinstance(limit, float) or limit < 0:
        raise SparsaValueError(f"{name} must be a number that is not negative, not {limit!r}")
    return limit


def _as_stepped(gradient: Any) -> Any:
    """As a step takes it: in floats, and with its repeated entries summed."""
    if gradient.dtype.kind == "c":
        raise SparsaTypeError(f"a gradient must hold real numbers, not {gradient.dtype}")
    gradient = gradient if is_inexact(gradient.dtype) else gradient.astype(np.float64)
    return (
        gradient.asformat("row_sparse", fill=True)
        if gradient.is_sparse and may_repeat(gradient.operand.format)
        else gradient
    )


@jit
def _norm(gradients: list[Any]) -> Any:
    squares = [  # in float64, since the gradients that most need clipping are those whose squares overflow
        reductions.sum(ufuncs.square(_as_stepped(gradient).astype(np.float64)))
        for gradient in gradients
        if gradient is not None
    ]
    return ufuncs.sqrt(sum(squares, full((), 0.0)))


@jit
def _scaled_to(gradients: list[Any], max_norm: Any) -> list[Any]:
    scale = ufuncs.minimum(max_norm / (_norm(gradients) + 1e-6), 1.0)

    def scaled(gradient: Any) -> Any:
        return (gradient * scale.astype(accumulator_dtype(gradient.dtype))).astype(gradient.dtype)

    return [None if gradient is None else scaled(_as_stepped(gradient)) for gradient in gradients]


@jit
def _clamped(gradients: list[Any], limit: Any) -> list[Any]:
    def clamped(gradient: Any) -> Any:
        if gradient.is_sparse:
            return on(gradient, lambda value: ufuncs.clip(value, -limit, limit), gradient)
        return ufuncs.clip(gradient, -limit, limit)

    return [None if gradient is None else clamped(_as_stepped(gradient)) for gradient in gradients]


def global_norm(gradients: Sequence[TensorLike | None]) -> ArrayResult:
    """The Euclidean norm of all the gradients together, as a float64.

    Parameters
    ----------
    gradients
        A list of dense or `row_sparse` gradients. None is skipped.

    Returns
    -------
    ndarray
        A 0-d array.

    Examples
    --------
    >>> float(sa.optim.global_norm([np.array([3.0, 0]), np.array([0.0, 4])]))
    5.0
    """
    return _norm(_listed(gradients))


def clip_by_norm(gradients: Sequence[TensorLike | None], max_norm: SupportsFloat) -> list[ArrayResult]:
    """The gradients, scaled so that their global norm is at most `max_norm`, as by PyTorch's `clip_grad_norm_`.

    Parameters
    ----------
    gradients
        A list of dense or `row_sparse` gradients, or None.
    max_norm
        The greatest `global_norm` that the results may have.

    Returns
    -------
    list
        New gradients. One that is `row_sparse` or None stays so.

    Examples
    --------
    >>> sa.optim.clip_by_norm([np.array([3.0, 4])], 1.0)[0].round(4)
    array([0.6, 0.8])
    """
    return list(_scaled_to(_listed(gradients), checked_limit("max_norm", max_norm)))


def clip_by_value(gradients: Sequence[TensorLike | None], limit: SupportsFloat) -> list[ArrayResult]:
    """The gradients, with each element limited to the range from `-limit` to `limit`.

    Parameters
    ----------
    gradients
        A list of dense or `row_sparse` gradients, or None.
    limit
        The greatest magnitude of an element.

    Returns
    -------
    list
        New gradients. One that is `row_sparse` or None stays so.

    Examples
    --------
    >>> sa.optim.clip_by_value([np.array([0.5, -4])], 1.0)
    [array([ 0.5, -1. ])]
    """
    return list(_clamped(_listed(gradients), checked_limit("limit", limit)))


def accumulate(
    total: Sequence[TensorLike | None] | None, gradients: Sequence[TensorLike | None], scale: TensorLike | None = None
) -> list[ArrayResult]:
    """Adds up the gradients of several batches: `total + scale * gradients`, one by one.

    Parameters
    ----------
    total
        What the last call gave, or None at first.
    gradients
        A list of dense or `row_sparse` gradients. None adds nothing.
    scale
        A number; by default one.

    Returns
    -------
    list
        The new total. A sum of `row_sparse` gradients stays so.

    Examples
    --------
    >>> total = sa.optim.accumulate(None, [np.array([2.0, 4])], scale=0.5)
    >>> sa.optim.accumulate(total, [np.array([6.0, 8])], scale=0.5)
    [array([4., 6.])]
    """
    gradients = _listed(gradients)
    total = [None] * len(gradients) if total is None else _listed(total)
    if len(total) != len(gradients):
        raise SparsaValueError(f"the total has {len(total)} gradients, and {len(gradients)} were given to add to it")

    def added(old: Any, new: Any) -> Any:
        if old is None:  # never `new` itself, whose memory the caller may use again
            return ufuncs.multiply(new, 1 if scale is None else scale)
        return ufuncs.add(old, new if scale is None else ufuncs.multiply(new, scale))

    return [old if new is None else added(old, new) for old, new in zip(total, gradients)]
