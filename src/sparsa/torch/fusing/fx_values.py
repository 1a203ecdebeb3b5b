"""What stands for a PyTorch tensor while a region is traced, and PyTorch's rules for types."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import sparsa as sa


class UnsupportedError(Exception):
    """PyTorch must do this. The message says why."""


@dataclass(frozen=True, eq=False)
class Value:
    """`base` is traced. If `stretched` is given, that is the shape, to which the base is broadcast."""

    base: Any
    stretched: tuple[Any, ...] | None = None
    is_zero: bool = False

    @property
    def array(self) -> Any:
        return self.base if self.stretched is None else sa.full(self.stretched, self.base)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.base.shape if self.stretched is None else self.stretched

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.base.dtype.name)
        return dtype

    def to(self, dtype: torch.dtype) -> Any:
        return self.array if dtype == self.dtype else self.array.astype(dtype)

    def axis(self, dim: int, extra: int = 0) -> int:
        if not -self.ndim - extra <= dim < self.ndim + extra:
            raise UnsupportedError(f"dimension {dim} of a tensor that has {self.ndim}")
        return dim % (self.ndim + extra)


def common_dtype(*operands: Any) -> torch.dtype:
    """Tensors with dimensions count first, then those with none, then numbers; a lower rank only raises the kind."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Value):
            ranks[not operand.ndim].append(operand.dtype)
        else:
            kind = operand.dtype.kind if hasattr(operand, "dtype") else type(operand).__name__[0]
            ranks[2].append({"b": torch.bool, "i": torch.int64, "f": torch.get_default_dtype()}[kind])
    dtypes = [functools.reduce(torch.promote_types, own) for own in ranks if own]
    return max(dtypes, key=lambda dtype: 2 if dtype.is_floating_point else dtype != torch.bool)


def promoted(*operands: Any, to_float: bool = False) -> list[Any]:
    """The operands as Sparsa's operators take them, so that these give PyTorch's type."""
    dtype = common_dtype(*operands)
    dtype = torch.get_default_dtype() if to_float and not dtype.is_floating_point else dtype
    if not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        if any(type(operand) is int and not limits.min <= operand <= limits.max for operand in operands):
            raise UnsupportedError(f"a number that PyTorch wraps to fit {dtype}")
    return [operand.to(dtype) if isinstance(operand, Value) else operand for operand in operands]


def in_single(translate: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch computes this on 16-bit floats in float32, and rounds only the result: `x * 1e5` need not overflow."""

    @functools.wraps(translate)
    def widened(*arguments: Any, **keywords: Any) -> Any:
        given = [value for value in (*arguments, *keywords.values()) if isinstance(value, Value)]
        if (dtype := common_dtype(*given)) not in (torch.float16, torch.bfloat16):
            return translate(*arguments, **keywords)

        def wide(value: Any) -> Any:
            return Value(value.to(torch.float32)) if isinstance(value, Value) else value

        return translate(*map(wide, arguments), **{name: wide(value) for name, value in keywords.items()}).astype(dtype)

    return widened


def sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes a shape as one sequence, or spread out."""
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], tuple | list) else given


def is_literal(size: Any, number: int) -> bool:
    return type(size) is int and size == number
