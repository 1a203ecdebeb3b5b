"""Captures: the arrays and numbers that a traced function uses without being given them.

They become further arguments of its program, which are fetched again for each call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.operands import normalised
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues, is_learned
from sparsa.storage.checksums import checksum
from sparsa.storage.values import Values, copy_with_strides, is_constant_array
from sparsa.tracing import guard_evaluation
from sparsa.tracing.guards import contents_of
from sparsa.tracing.tracer import at_users_line

_MOST_COPIED_BYTES = 1 << 26


class Capture:
    """One that is held by reference, and that kernels read in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def fetch(self, flat: Sequence[Any], made: Sequence[Any]) -> Any:
        """`flat` are the arguments before it, and `made` the tape's tensors. None if the program does not apply."""
        return self.value


class TensorCapture(Capture):
    def fetch(self, flat: Sequence[Any], made: Sequence[Any]) -> Any:
        if type((tensor := self.value)._values) is TorchValues:  # `*=` has given it a gradient
            return None
        return normalised(tensor, "a captured tensor") if tensor._pattern.is_array else tensor


class ConvertedCapture(Capture):
    """One that kernels cannot read in place. A SciPy matrix is converted again only if it has changed."""

    def __init__(self, source: Any, value: Any) -> None:
        super().__init__(value)
        self._source, self._contents = source, contents_of(source) if interop.is_scipy(source) else None

    def fetch(self, flat: Sequence[Any], made: Sequence[Any]) -> Any:
        if self._contents is None:
            return normalised(self._source, "a captured array")
        if (contents := contents_of(self._source)) != self._contents:
            self.value, self._contents = normalised(self._source, "a captured matrix"), contents
        return self.value


class TorchCapture(Capture):
    """A PyTorch tensor, or a tensor whose values are one. `reference` says if the tape makes that."""

    def __init__(self, value: Any, reference: Callable[[Any], Any]) -> None:
        self._pattern = value._pattern if isinstance(value, Tensor) else None
        self._permutation: Any
        source, self._permutation = value._values.source if isinstance(value, Tensor) else (value, None)
        self._type = source.dtype, source.ndim  # the entry cannot check those of a number
        super().__init__(reference(source))

    @property
    def is_learned(self) -> bool:
        return not interop.is_torch(self.value) or is_learned(self.value)

    def fetch(self, flat: Sequence[Any], made: Sequence[Any]) -> Any:
        source = made[self.value.number] if hasattr(type(self.value), "number") else self.value
        if (source.dtype, source.ndim) != self._type:
            return None
        return (
            source if self._pattern is None else Tensor._sharing(self._pattern, TorchValues(source, self._permutation))
        )


class NumberCapture(Capture):
    """A number that Python works out from the call's arguments."""

    def __init__(self, evaluator: guard_evaluation.Evaluator, example: Any) -> None:
        super().__init__(example)
        self._evaluator = evaluator

    def fetch(self, flat: Sequence[Any], made: Sequence[Any]) -> Any:
        try:
            number = self._evaluator(flat)
        except guard_evaluation.MISFITS:  # tracing again raises it at the user's line
            return None
        return number if type(number) is type(self.value) else None


def _array_of(plain: Any) -> Any:
    return plain._values.read(plain._pattern) if isinstance(plain, Tensor) else plain


class Snapshot:
    """A captured value as it was when an operator got it, in case the function goes on to change it in place."""

    def __init__(self, source: Any, plain: Any) -> None:
        self._source, array = source, _array_of(plain)
        self._is_kept = array is None or array.nbytes <= _MOST_COPIED_BYTES
        # Reading a whole file just for this would cost more than the job.
        self._is_skipped = is_constant_array(array) or (not self._is_kept and isinstance(source, np.memmap))
        self._contents = None if self._is_skipped else self._present()
        self._copy = self._copied(plain, array) if self._is_kept and not self._is_skipped else None

    def _present(self) -> Any:
        source = self._source
        return contents_of(source) if interop.is_scipy(source) else checksum(_array_of(normalised(source, "")))

    def _copied(self, plain: Any, array: Any) -> Any:
        source = self._source
        if interop.is_torch(source) and source.requires_grad:
            return source.clone() if interop.is_sparse_torch(source) else interop.clone_with_strides(source)
        if isinstance(source, Tensor) and source.requires_grad:
            return source.copy()
        if isinstance(plain, Tensor):
            copy = Tensor._sharing(plain._pattern, Values(None if array is None else array.copy()))
            copy._values.adopts = plain._values.adopts
            return copy
        return copy_with_strides(plain) if isinstance(plain, np.ndarray) else plain

    def old_value(self) -> Any:
        """None unless it has been changed."""
        if self._is_skipped or self._present() == self._contents:
            return None
        if not self._is_kept:
            raise at_users_line(
                f"an array of over {_MOST_COPIED_BYTES >> 20} MiB was changed in place after a traced operator got it. "
                "Give the operator a copy, or write w = w * x in place of w *= x."
            )
        return self._copy
