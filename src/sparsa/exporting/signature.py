"""The type of each input of an exported function, and the check of what a call gives for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsa.array import interop
from sparsa.array.constructors import asarray
from sparsa.array.operands import normalised
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import AnyFormat, as_format, is_dense
from sparsa.compiler.notation.expressions import DType
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.exporting import schema
from sparsa.exporting.schema import LARGEST_SIZE, count, require, typed
from sparsa.storage.pattern import Pattern
from sparsa.tracing.trace import MAXIMUM_RANK
from sparsa.tracing.tracer import Tracer

_KINDS = {"b": 0, "i": 1, "u": 1, "c": 3}  # a number may stand for one of a later kind; floats are 2


def as_input(value: Any, name: str, taken: Sequence[Pattern] | None) -> Any:
    """In the one layout that exported code takes: row-major, or with a pattern unlike those `taken`, or unlike all."""
    value = normalised(np.asarray(value) if isinstance(value, ParameterBase) else value, name)
    if isinstance(value, Tensor) and (taken is None or any(p.identity == value._pattern.identity for p in taken)):
        own = value._pattern
        return Tensor._of(Pattern(own.format, own.shape, own.parts), value._values.read(own))
    return np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value


class Input(NamedTuple):
    """A number has no shape. Each size is fixed, or else a name, which stands for one size wherever it occurs."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    example: tuple[int, ...]  # the shape that the code was planned for; or a number's value, if it is an integer
    format: AnyFormat | None  # none for an array
    has_values: bool
    fixed: Any  # the value that a number must have, if the function's Python depended on it

    @staticmethod
    def read(record: Any) -> Input:
        dtype = schema.dtype_named(record["dtype"])
        shape = tuple(s if type(s) is str else count(s, LARGEST_SIZE) for s in typed(record["shape"], list))
        require(all(type(s) is int or s == schema.label(s) for s in shape), "a size's name is no identifier")
        example = tuple(typed(size, int) for size in record["example"])
        require(len(shape) <= MAXIMUM_RANK, "an input has too many dimensions")
        require(len(example) == len(shape) or (not shape and len(example) == 1), "an example has the wrong rank")
        format = as_format(typed(record["format"], str), len(shape)) if shape and "format" in record else None
        fixed = schema.number_from(record["fixed"], dtype) if "fixed" in record and not shape else None
        has_values = format is None or typed(record["values"], bool)
        return Input(schema.label(record["name"]), dtype, shape, example, format, has_values, fixed)

    @property
    def example_number(self) -> Any:
        return self.dtype.type((*self.example, 1)[0] if self.fixed is None else self.fixed).item()

    def __str__(self) -> str:
        if not self.shape:
            return f"{self.name}: {self.dtype}" + ("" if self.fixed is None else f" = {self.fixed}")
        format = f" {self.format.name or self.format}" if self.format else ""
        return f"{self.name}: {self.dtype if self.has_values else 'pattern'}[{', '.join(map(str, self.shape))}]{format}"

    def accept(self, value: Any, sizes: dict[str, tuple[int, str]]) -> Any:
        """The argument as the program takes it. `sizes` collects each name's size, and where it was found."""
        if isinstance(value, Tracer | ParameterBase):  # the trace checks those
            return value
        if interop.is_scipy(value) or interop.is_sparse_torch(value):
            value = asarray(value, copy=False)
        if interop.is_torch(value) and not (value.ndim or self.shape) and self.fixed is None and is_inexact(self.dtype):
            self.require_number(interop.numpy_dtype(value.dtype))
            return value  # as it is, for autograd
        if interop.is_torch(value) and value.ndim:
            dtype = np.dtype(interop.numpy_dtype(value.dtype))
        else:
            value = value if isinstance(value, Tensor) and value.ndim else normalised(value, self.name)
            if not np.ndim(value) and not self.shape:
                return self._number(value)
            dtype = value.dtype if np.ndim(value) else self.dtype
        is_tensor = isinstance(value, Tensor)
        has_values, is_sparse = not is_tensor or value._values.has_values, is_tensor and not is_dense(value.format)
        shape = tuple(getattr(value, "shape", ()))
        self.require_type(dtype, len(shape), is_sparse, has_values)
        for axis, (size, wanted) in enumerate(zip(shape, self.shape)):
            here = f"{self.name}.shape[{axis}]"
            known, there = sizes.setdefault(wanted, (size, here)) if isinstance(wanted, str) else (wanted, "")
            if size != known:
                cause = f"must equal {there}, which is {known}" if there else f"is fixed at {known}"
                raise SparsaValueError(f"{here} is {size}, and {cause}")
        return value

    def require_type(self, dtype: DType, rank: int, is_sparse: bool, has_values: bool) -> None:
        if rank != len(self.shape):
            raise SparsaValueError(f"{self.name} has {rank} dimensions, and the program takes {self}")
        if is_sparse != (self.format is not None and not is_dense(self.format)):
            raise SparsaTypeError(f"{self.name} is {'sparse' if is_sparse else 'dense'}, and the program takes {self}")
        if has_values != self.has_values or (has_values and dtype != self.dtype):
            raise SparsaTypeError(
                f"{self.name} is {dtype if has_values else 'a pattern'}, and the program takes {self}"
            )

    def require_number(self, kind: Any) -> None:
        if _KINDS.get(np.dtype(kind).kind, 2) > _KINDS.get(self.dtype.kind, 2):
            raise SparsaTypeError(f"{self.name} is a {np.dtype(kind)} number, and the program takes {self}")

    def _number(self, value: Any) -> Any:
        self.require_number(value.dtype if isinstance(value, np.generic) else type(value))
        try:
            number = self.dtype.type(value.item() if isinstance(value, np.generic) else value)
        except OverflowError:
            raise SparsaValueError(f"{self.name} is {value}, which is out of range for {self.dtype}") from None
        if self.fixed is not None and number != self.fixed:
            raise SparsaValueError(
                f"{self.name} is {value}, and is fixed at {self.fixed}, since Python computed with it during the export"
            )
        return number.item()
