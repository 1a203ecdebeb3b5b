"""The types in public signatures. SciPy's and PyTorch's are described by protocols, so that neither is imported."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy.typing as npt


class _Shaped(Protocol):
    @property
    def shape(self) -> tuple[Any, ...]: ...


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


# An operand: a tensor, a parameter, a tracer, a NumPy, SciPy or PyTorch array, nested lists or a number.
TensorLike: TypeAlias = npt.ArrayLike | _Shaped
DTypeLike: TypeAlias = npt.DTypeLike | _TorchDType
DeviceLike: TypeAlias = str | _TorchDevice
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
AxisLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]

# What an operator gives. It is a tracer under a trace, and a `Tensor` if it is sparse or on a GPU. Otherwise it is a
# NumPy array, or a PyTorch tensor if an operand was one. A union would make every caller narrow it.
ArrayResult: TypeAlias = Any
# An operand, or tuples, lists and dicts of them, nested to any depth.
PyTree: TypeAlias = Any
