"""The base of tensors, parameters and traced values, which gives them Python's operators and NumPy's methods."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from sparsa.array.type_aliases import ArrayResult, AxisLike, DTypeLike, ShapeLike

CURRENT_TRACE: ContextVar[Any] = ContextVar("sparsa_trace", default=None)


class ArrayBase:
    """Its methods call the operators, which need its subclasses. So `methods.py` defines them, and adds them here."""

    __slots__ = ()
    __array_priority__ = 1000.0  # makes `np.matrix` and masked arrays defer to the reflected operators

    if TYPE_CHECKING:

        def _binary(self, other: Any, /) -> ArrayResult: ...
        def _unary(self) -> ArrayResult: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = dot = _binary
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _binary
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lshift__ = __rshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = asformat = with_values = to = _binary
        __neg__ = __pos__ = __abs__ = __invert__ = conj = copy = ravel = flatten = _unary

        def __eq__(self, other: object) -> ArrayResult: ...
        def __ne__(self, other: object) -> ArrayResult: ...
        def __hash__(self) -> int: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[ArrayResult]: ...
        @property
        def T(self) -> ArrayResult: ...
        def transpose(self, *axes: AxisLike | None) -> ArrayResult: ...
        def reshape(self, *shape: ShapeLike) -> ArrayResult: ...
        def squeeze(self, axis: AxisLike | None = None) -> ArrayResult: ...
        def astype(self, dtype: DTypeLike, *, copy: bool = True) -> ArrayResult: ...
        def _method(self, *arguments: Any, **keywords: Any) -> ArrayResult: ...

        sum = mean = max = min = argmax = argmin = prod = any = all = count_nonzero = var = std = cumsum = _method
        logsumexp = nansum = nanmax = nanmin = diagonal = nonzero = round = clip = swapaxes = conjugate = _method
        toarray = todense = tocsr = tocsc = tocoo = tobsr = todia = multiply = power = maximum = minimum = _method
        tensordot = trace = _method
        real = imag = mT = data = indices = indptr = row = col = T
