"""Every elementwise function in NumPy and SciPy."""

import numpy as np
from scipy import special

from sparsa.compiler.notation.functions import FUNCTIONS


def _sigmoid(x):
    if x.dtype.kind != "c":
        return special.expit(x)
    return np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def _gated(gate):
    """The limit at minus infinity is zero, where the product is NaN."""
    return lambda x: np.where(x == -np.inf, -0.0, x * gate(x))


OUTSIDE_NUMPY = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": special.erf,
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "silu": _gated(special.expit),
    "gelu": _gated(special.ndtr),
    "relu": lambda x: np.maximum(x, np.zeros_like(x)),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
}
REFERENCES = {name: OUTSIDE_NUMPY.get(name) or getattr(np, name) for name in FUNCTIONS}
