"""The names and plain values of the stored form. They are promises: a name may be added, but never changed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from sparsa.compiler.graph.ordering import ORDINAL
from sparsa.compiler.loop.types import NUMPY_DTYPES
from sparsa.compiler.notation import internal_functions, monoids
from sparsa.compiler.notation.expressions import DType
from sparsa.compiler.notation.functions import FUNCTIONS
from sparsa.errors import MissingExtraError, SparsaError, SparsaTypeError, SparsaValueError
from sparsa.storage.values import checked_dtype

VERSION = 2
LARGEST_SIZE = 2**62
T = TypeVar("T")

_PUBLIC_FUNCTIONS = """
    add subtract multiply divide floor_divide remainder negative positive abs sign copysign square reciprocal power sqrt
    rsqrt hypot exp expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh
    arctanh deg2rad rad2deg erf sigmoid softplus silu gelu relu leaky_relu floor ceil trunc rint maximum minimum clip
    where equal not_equal less less_equal greater greater_equal isnan isinf isfinite logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift real imag conj angle
"""
STORED_FUNCTIONS = {name: FUNCTIONS[name] for name in _PUBLIC_FUNCTIONS.split()} | {
    "hash": internal_functions.ABSORB,
    "padded": internal_functions.PADDED,
    "window": internal_functions.WINDOW,
    "quotient": internal_functions.QUOTIENT,
    "surrogate": internal_functions.SURROGATE,
    "quantizing": internal_functions.QUANTIZING,
    "ordinal": ORDINAL,
}
_FOLDS = "add multiply maximum minimum logical_or logical_and logical_xor bitwise_or bitwise_and bitwise_xor"
STORED_MONOIDS = {name: monoids.MONOIDS[name] for name in _FOLDS.split()}
_DTYPES = {dtype.name: dtype for dtype in NUMPY_DTYPES}
_UNSAFE = re.compile(r"[^A-Za-z0-9_.]")

# What Python raises on a description of another form than is expected, here or in the compiler.
MALFORMED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)


class MalformedError(SparsaValueError):
    """The description breaks a rule of the format."""


class UnknownNameError(MalformedError):
    """The description has a step, a function or a type that a later release may have added."""


def cannot_store(what: str, advice: str = "") -> SparsaTypeError:
    return SparsaTypeError(f"sa.export cannot store {what}" + (f"; {advice}" if advice else ""))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Blames the file for whatever goes wrong while its description is read."""
    try:
        yield
    except MissingExtraError:
        raise
    except UnknownNameError as error:
        raise SparsaValueError(f"{name} is from a later release, or damaged: {error}") from None
    except MALFORMED as error:
        cause = str(error) if isinstance(error, SparsaError) else f"its description is malformed ({error!r:.100})"
        raise SparsaValueError(f"{name} is damaged: {cause}") from error


def require(holds: object, cause: str) -> None:
    if not holds:
        raise MalformedError(cause)


def typed(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise MalformedError(f"{value!r:.40} stands where there must be a value of type {kind.__name__}")
    return value


def count(value: Any, most: int = 2**63 - 1) -> int:
    require(0 <= typed(value, int) <= most, "a number is out of range")
    return int(value)


def item(items: list[T], number: Any) -> T:
    return items[count(number, len(items) - 1)]


def named(table: dict[str, T], name: Any, what: str) -> T:
    if typed(name, str) not in table:
        raise UnknownNameError(f"this release has no {what} {name!r:.40}")
    return table[name]


def dtype_named(name: Any) -> DType:
    return checked_dtype(name) if name == "bfloat16" else named(_DTYPES, name, "dtype")


def label(name: Any) -> str:
    """A name for messages and schedules, with nothing that could mean more in generated code or a header for C."""
    return _UNSAFE.sub("_", typed(name, str))[:64]


def number_text(value: Any, dtype: DType) -> Any:
    """JSON has no infinity or NaN, so a float is text."""
    if dtype.kind in "biu":
        return bool(value) if dtype.kind == "b" else int(value)
    return [repr(complex(value).real), repr(complex(value).imag)] if dtype.kind == "c" else repr(float(value))


def number_from(text: Any, dtype: DType) -> bool | int | float | complex:
    if dtype.kind == "b":
        return typed(text, bool)
    if dtype.kind in "iu":
        require(np.iinfo(dtype).min <= typed(text, int) <= np.iinfo(dtype).max, f"a number does not fit {dtype}")
        return int(text)
    if dtype.kind == "c":
        real, imaginary = typed(text, list)
        return complex(float(typed(real, str)), float(typed(imaginary, str)))
    return float(typed(text, str))
