"""What PyTorch asks of an object that stands for one of its tensors: in a product, and as a module's buffer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.constructors import asarray
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import TensorLike
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaValueError
from sparsa.ops import products


def _cast(dtype: str) -> Callable[[Any], Tensor]:
    def cast(self: Any) -> Tensor:
        return self.astype(dtype, copy=False)  # type: ignore[no-any-return]

    cast.__doc__ = f"For PyTorch's modules: the tensor in {dtype}."
    return cast


class TorchProtocol:
    """Its members become `Tensor`'s. They have PyTorch's names and meanings."""

    half, bfloat16, float, double = map(_cast, ("float16", "bfloat16", "float32", "float64"))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """PyTorch's other functions refuse a tensor, so its operators defer to the reflected ones."""
        torch = interop.torch()
        is_product = function in (torch.matmul, torch.mm, torch.sparse.mm, torch.Tensor.matmul, torch.Tensor.mm)
        return products.matmul(*arguments) if is_product and len(arguments) == 2 and not keywords else NotImplemented

    @property
    def is_meta(self) -> bool:
        """For PyTorch's modules: never, since a tensor always has its data."""
        return False

    def is_floating_point(self: Any) -> bool:
        """For PyTorch's modules: whether it stores floats, which their casts change."""
        return bool(self._values.has_values and is_inexact(self.dtype) and self.dtype.kind != "c")

    def is_complex(self: Any) -> bool:
        """For PyTorch's modules: whether it stores complex numbers."""
        return bool(self.dtype.kind == "c")

    def cpu(self: Any) -> Tensor:
        """For PyTorch's modules: `to("cpu")`."""
        return self.to("cpu")  # type: ignore[no-any-return]

    def cuda(self: Any, device: int | str | None = None) -> Tensor:
        """For PyTorch's modules: the tensor on a GPU.

        Parameters
        ----------
        device
            Its number or name; by default the first.
        """
        return self.to("cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device)  # type: ignore[no-any-return]

    def copy_(self: Any, source: TensorLike) -> None:
        """For `load_state_dict`: takes the values of a tensor with the same entries.

        Parameters
        ----------
        source
            A sparse array, in any format.
        """
        given = asarray(source).detach().asformat(self.format)
        if given.shape != self.shape or not np.array_equal(given.coords, self.coords):
            raise SparsaValueError("the tensors have different patterns; pass assign=True to load_state_dict")
        if not np.array_equal(own := self.detach().values, new := given.values):
            if not own.flags.writeable:
                raise SparsaValueError("the tensor's values cannot be written; pass assign=True to load_state_dict")
            own[...] = new
