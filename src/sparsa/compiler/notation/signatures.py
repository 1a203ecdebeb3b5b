"""Type rules of elementwise functions. Each gives the dtypes that operands are cast to, and the result's."""

from collections.abc import Callable

import numpy as np

from sparsa.compiler.loop.types import is_bfloat16
from sparsa.compiler.notation.promotion import DType, Kind, is_byte, is_inexact, mean_dtype, promote
from sparsa.errors import SparsaTypeError

Signature = tuple[tuple[DType, ...], DType]
Rule = Callable[..., Signature]

_BOOL: DType = np.dtype(bool)
_CATEGORIES = {"b": "bool", "i": "integer", "f": "floating-point", "c": "complex"}


class UndefinedForDTypeError(SparsaTypeError, NotImplementedError):
    """A function does not take a dtype. The first class is NumPy's for that, and the second SciPy's."""


def restricted(name: str, rule: Rule, accepted: str) -> Rule:
    """Refuses operands unless their common dtype is in one of these categories, given by their initials."""

    def checked(*kinds: Kind) -> Signature:
        common = promote(*kinds)
        if ("f" if is_bfloat16(common) else common.kind.replace("u", "i")) in accepted:
            return rule(*kinds)
        given = " and ".join(str(kind) if isinstance(kind, np.dtype) else f"a Python {kind.__name__}" for kind in kinds)
        *others, last = (_CATEGORIES[initial] for initial in accepted)
        taken = f"{', '.join(others)} or {last}"
        raise UndefinedForDTypeError(f"{name} is not defined for {given}; it takes {taken} operands")

    return checked


def _all(dtype: DType, kinds: tuple[Kind, ...]) -> Signature:
    return (dtype,) * len(kinds), dtype


def same(*kinds: Kind) -> Signature:
    return _all(promote(*kinds), kinds)


def numeric(*kinds: Kind) -> Signature:
    """Bools count as int8."""
    common = promote(*kinds)
    return _all(np.dtype(np.int8) if common == _BOOL else common, kinds)


def product(*kinds: Kind) -> Signature:
    """8-bit integers widen, so that their products are exact."""
    if all(map(is_byte, kinds)):
        return _all(np.dtype(np.int32), kinds)
    return same(*kinds)


def quotient(*kinds: Kind) -> Signature:
    return _all(mean_dtype(promote(*kinds)), kinds)


def inexact(*kinds: Kind) -> Signature:
    """Integers become the narrowest float that holds each of them."""
    common = promote(*kinds)
    if is_inexact(common):
        return _all(common, kinds)
    integers = (kind if isinstance(kind, np.dtype) else common for kind in kinds)
    return _all(np.result_type(*(np.promote_types(dtype, np.float16) for dtype in integers)), kinds)


def part(kind: Kind) -> Signature:
    """A complex operand gives a real result."""
    dtype = promote(kind)
    return (dtype,), np.dtype(f"float{4 * dtype.itemsize}") if dtype.kind == "c" else dtype


def angle(kind: Kind) -> Signature:
    return part(inexact(kind, int)[1])


def predicate(*kinds: Kind) -> Signature:
    return same(*kinds)[0], _BOOL


def comparison(*kinds: Kind) -> Signature:
    """Integers are compared exactly: beside a Python int, or if no integer dtype holds both, they widen."""
    dtypes = [promote(kind) for kind in kinds]
    if not any(map(is_inexact, dtypes)) and (any(kind is int for kind in kinds) or is_inexact(promote(*kinds))):
        return tuple(dtype if dtype == np.uint64 else np.dtype(np.int64) for dtype in dtypes), _BOOL
    return predicate(*kinds)


def logical(*kinds: Kind) -> Signature:
    return _all(_BOOL, kinds)


def choice(condition: Kind, *kinds: Kind) -> Signature:
    operands, result = same(*kinds)
    return (_BOOL, *operands), result
