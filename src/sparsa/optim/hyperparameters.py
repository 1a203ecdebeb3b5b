"""The options of a group of parameters."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.errors import SparsaTypeError, SparsaValueError


def plain_option(name: str, value: Any) -> Any:
    """A float, a tuple of floats, a bool, a string or None."""
    if type(value) is bool and name != "lr":
        return value
    if type(value) is not float:
        value = interop.from_dense_torch(value)
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        if (value is None or isinstance(value, bool | str)) and name != "lr":
            return value
        if isinstance(value, tuple | list) and name != "lr" and all(isinstance(n, numbers.Real) for n in value):
            return tuple(plain_option(name, float(number)) for number in value)
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise SparsaTypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value):
        raise SparsaValueError(f"{name} must be finite, not {value}")
    return float(value)


def numbers_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with each tuple spread out, as in `betas.0` and `betas.1`."""
    flat = {}
    for name, value in options.items():
        if type(value) is tuple:
            flat.update({f"{name}.{number}": item for number, item in enumerate(value)})
        else:
            flat[name] = value
    return flat


def is_variable(name: str, value: Any) -> bool:
    """Whether compiled code reads it on each step. Any other value, zero too, decides what code there is."""
    return type(value) is float and (value != 0 or name == "lr")


def require_at_least(low: float, options: Any, *names: str) -> None:
    for name in names:
        if type(value := getattr(options, name)) is not float:
            raise SparsaTypeError(f"{name} must be a number, not {value!r}")
        if value < low:
            raise SparsaValueError(f"{name} must be at least {low:g}, not {value:g}")
