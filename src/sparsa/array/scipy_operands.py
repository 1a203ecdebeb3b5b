"""What a SciPy sparse array gets when it asks NumPy to convert one of Sparsa's values.

`S @ A` and `S * A` defer to Sparsa's reflected operators only if that conversion gives an opaque object, while
`np.asarray(A)` must refuse. The two calls are the same, so only the caller tells them apart.
"""

from __future__ import annotations

import contextvars
import sys
from typing import Any

import numpy as np

from sparsa.compiler.formats.levels import Array


class _Sampled(np.ndarray[Any, Any]):
    """A sparse matrix that SciPy reads as a dense one, at its own entries only. It has no memory."""

    __array_ufunc__ = None  # type: ignore[assignment]
    tensor: Any

    def __getitem__(self, key: Any) -> Any:
        return contextvars.Context().run(lambda: self.tensor[key].to_numpy())


def answer_to_scipy(tensor: Any = None) -> Array | None:
    """For `__array__`; None unless SciPy can use an answer. `tensor` is given if SciPy may read its values."""
    frame, method = sys._getframe(2), None
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("scipy.sparse._"):
        frame, method = frame.f_back, frame.f_code.co_name
    if method == "dot" or (method and method.startswith("__") and method != "__init__"):
        return np.array(None)
    if method != "multiply" or tensor is None or tensor.ndim > 2:
        return None
    if tensor.ndim < 2 or 1 in tensor.shape:  # SciPy broadcasts a vector without indexing it
        return np.asarray(tensor.to_numpy())
    sampled = np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape).view(_Sampled)
    sampled.tensor = tensor
    return sampled
