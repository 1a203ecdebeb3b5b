"""The types of Loop values."""

from __future__ import annotations

import functools
import sys
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["void", "bool", "int", "uint", "index", "float", "bfloat", "complex", "pointer"]


class Type(NamedTuple):
    """A scalar, or a vector when `lanes` is above one.

    An `index` is a 64-bit integer that never overflows, so its arithmetic may be rearranged. The other
    integers wrap. A complex type's `bits` count both parts.
    """

    kind: Kind
    bits: int
    lanes: int = 1
    pointee: Type | None = None

    @property
    def scalar(self) -> Type:
        return self.vector(1)

    def vector(self, lanes: int) -> Type:
        return self if lanes == self.lanes else Type(self.kind, self.bits, lanes, self.pointee)

    @property
    def pointer(self) -> Type:
        return Type("pointer", 64, 1, self)

    @property
    def element(self) -> Type:
        assert self.pointee is not None, f"{self} is not a pointer"
        return self.pointee

    @property
    def part(self) -> Type:
        """The type of a complex number's real and imaginary parts."""
        return Type("float", self.bits // 2, self.lanes)

    @property
    def size(self) -> int:
        """The bytes that one lane takes in memory."""
        return max(1, self.bits // 8)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint", "index")

    @property
    def is_signed(self) -> bool:
        return self.kind in ("int", "index")

    def __str__(self) -> str:
        if self.kind == "pointer":
            return f"{self.pointee}*"
        name = self.kind if self.kind in ("void", "bool", "index") else f"{self.kind}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


VOID = Type("void", 0)
BOOL = Type("bool", 1)
INDEX = Type("index", 64)
UINT8 = Type("uint", 8)
UINT16 = Type("uint", 16)
UINT32 = Type("uint", 32)
UINT64 = Type("uint", 64)
INT32 = Type("int", 32)
INT64 = Type("int", 64)
FLOAT32 = Type("float", 32)
FLOAT64 = Type("float", 64)
ADDRESS = UINT8.pointer

_TYPES: dict[np.dtype[Any], Type] = {
    np.dtype(bool): BOOL,
    **{np.dtype(f"int{bits}"): Type("int", bits) for bits in (8, 16, 32, 64)},
    **{np.dtype(f"uint{bits}"): Type("uint", bits) for bits in (8, 16, 32, 64)},
    **{np.dtype(f"float{bits}"): Type("float", bits) for bits in (16, 32, 64)},
    **{np.dtype(f"complex{bits}"): Type("complex", bits) for bits in (64, 128)},
}
NUMPY_DTYPES = tuple(_TYPES)


@functools.cache
def bfloat16_dtype() -> np.dtype[Any]:
    """Imports `ml_dtypes`, which is slow enough that only programs with bfloat16 should wait for it."""
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def bfloat16_may_exist() -> bool:
    return "ml_dtypes" in sys.modules


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return bfloat16_may_exist() and dtype == bfloat16_dtype()


def type_of(dtype: np.dtype[Any]) -> Type:
    return Type("bfloat", 16) if is_bfloat16(dtype) else _TYPES[dtype]


def dtype_of(type: Type) -> np.dtype[Any]:
    """Of one lane."""
    if type.kind == "bfloat":
        return bfloat16_dtype()
    return np.dtype(bool if type.kind == "bool" else "int64" if type.kind == "index" else f"{type.kind}{type.bits}")


def arithmetic_type(stored: Type) -> Type:
    """16-bit floats are only stored; their arithmetic is done in float32."""
    return FLOAT32.vector(stored.lanes) if stored.kind in ("float", "bfloat") and stored.bits == 16 else stored
