"""The methods and attributes of SciPy's sparse arrays that NumPy's arrays lack. `methods.py` gives them out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, SupportsIndex

import numpy as np

from sparsa.array.base import ArrayBase
from sparsa.array.constructors import asarray
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import ArrayResult, AxisLike, DTypeLike, TensorLike
from sparsa.compiler.formats.format import Format, is_dense, is_plain, may_repeat
from sparsa.compiler.formats.levels import Array, Compressed, Dense
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import matrices, reductions, structural, ufuncs
from sparsa.ops.elementwise import ELEMENTWISE
from sparsa.ops.numpy_functions import FUNCTIONS
from sparsa.ops.numpy_protocols import write_into
from sparsa.ops.running_sums import cumsum
from sparsa.ops.sampling import on
from sparsa.storage.checks import checked_shape
from sparsa.tracing.trace import CURRENT
from sparsa.tracing.tracer import Tracer

_ZERO_AT_ZERO = "sin tan arcsin arctan sinh tanh arcsinh arctanh"
_ZERO_AT_ZERO += " rint sign expm1 log1p deg2rad rad2deg floor ceil trunc sqrt"
_IN_PLACE = {
    "eliminate_zeros": "write A = A.keep(A != 0)",
    "sum_duplicates": 'repeats are summed on the way in, and those kept by duplicates="keep" by A = A.tocsr()',
    "sort_indices": "its indices are always sorted, as by A.asformat(format), so leave the call out",
    "prune": "it has no spare room, as after A.asformat(format), so leave the call out",
    "setdiag": "write A = A + sa.diags(values - A.diagonal(k), k, A.shape)",
    "resize": "slice it, or write A = sa.from_coo(A.coords, A.values, shape=shape)",
}


class FormatAttributeError(SparsaTypeError, AttributeError):
    """A tensor's format has no such array. `hasattr` is False, as in SciPy."""


class DensePowerError(SparsaValueError, NotImplementedError):
    """`power` was given an exponent for which absent entries would not stay zero. The second class is SciPy's."""


def like(x: Any, result: Any) -> Any:
    """A method of a dense tensor gives a tensor, where the function of the same name gives an array."""
    return asarray(result) if isinstance(x, Tensor) and not isinstance(result, ArrayBase) else result


def _converted(x: Any, format: str, copy: bool) -> Any:
    if x.ndim != 2 and format != "coo" and (x.ndim, format) != (1, "csr"):
        raise SparsaValueError(f"Cannot convert {x.ndim} dimensions to {format}, which is a format of matrices")
    result = x.asformat("csf" if (x.ndim, format) == (1, "csr") else format)
    return result.copy() if copy and result is x else result


def _conversion(format: str) -> Callable[..., ArrayResult]:
    def method(self: Any, copy: bool = False) -> ArrayResult:
        return _converted(self, format, copy)

    method.__doc__ = f"The tensor in the format `{format}`, as from `asformat`. See `sparsa.asarray`."
    return method


def _to_editable(format: str) -> Callable[..., Any]:
    def method(self: Any, copy: bool = False) -> Any:
        if not isinstance(self, Tensor):
            raise SparsaTypeError(f"only a tensor, outside a traced function, can become SciPy's {format}_array")
        return getattr(self.to_scipy(), f"to{format}")()

    method.__doc__ = f"A copy as SciPy's `{format}_array`, whose pattern can be edited. See `sparsa.asarray`."
    return method


def _refusal(name: str, advice: str) -> Callable[..., NoReturn]:
    def method(self: Any, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise SparsaTypeError(f"SciPy's {name} works in place, and a tensor's pattern never changes: {advice}")

    method.__doc__ = f"Raises, since a pattern never changes: {advice}."
    return method


def _unary(name: str) -> Callable[[Any], ArrayResult]:
    def method(self: Any) -> ArrayResult:
        return ELEMENTWISE[name](self)

    method.__doc__ = f"See `sparsa.{name}`."
    return method


def _compressed_axis(x: Any, name: str) -> int:
    """The dimension that `indices` index."""
    format = getattr(x, "format", None)
    if isinstance(format, Format) and is_plain(format) and format.levels[:-1] in ((), (Dense(),)):
        if format.levels and type(format.levels[-1]) is Compressed:
            return format.coordinates[-1].base.dimension
    raise FormatAttributeError(f"only a csr or csc matrix has {name}; call tocsr() first, or use coords")


def _kept(x: Any, name: str, make: Callable[[], Any]) -> Any:
    """A loop over rows reads these again and again. They are copies, since kernels trust the pattern's own arrays."""
    if not isinstance(x, Tensor):
        return make()
    if name not in (derived := x._pattern.derived):
        derived[name] = np.array(make(), np.int64)
        derived[name].setflags(write=False)
    return derived[name].view()


def _offsets(x: Any, axis: int) -> Any:
    if isinstance(x, Tensor):
        return x._pattern.parts[0].levels[-1].offsets
    counts = reductions.sum(x.pattern.astype(np.int64), axis).reshape(-1)
    return structural.concatenate([np.zeros(1, np.int64), cumsum(counts)])


class ScipyMethods:
    """Its members become `ArrayBase`'s."""

    tocsr, tocsc, tocoo, todia = map(_conversion, ("csr", "csc", "coo", "dia"))
    tolil, todok = map(_to_editable, ("lil", "dok"))

    def tobsr(self: Any, blocksize: Sequence[int] | None = None, copy: bool = False) -> ArrayResult:
        """The matrix in the format `bsr`, as from `asformat`.

        Parameters
        ----------
        blocksize
            The height and width of a block. By default those that it has, or else 1 x 1.
        copy
            If True, the values are never shared.
        """
        if blocksize is None and (getattr(getattr(self, "format", None), "name", None) or "").startswith("bsr"):
            return self.copy() if copy else self
        if len(sides := checked_shape((1, 1) if blocksize is None else blocksize)) != 2:
            raise SparsaValueError(f"blocksize must be a height and a width, not {sides}")
        return _converted(self, f"bsr({sides[0]},{sides[1]})", copy)

    def toarray(self: Any, order: Literal["C", "F"] | None = None, out: Array | None = None) -> ArrayResult:
        """A dense copy, with zero for each absent entry. If the values require a gradient, it is PyTorch's.

        Parameters
        ----------
        order
            "F" for column-major memory.
        out
            An array to write it to.
        """
        if order not in (None, "C", "F") or (order and out is not None):
            raise SparsaValueError('order must be "C" or "F", and cannot be given with out')
        if isinstance(self, Tracer) or (isinstance(self, ParameterBase) and CURRENT.get()):
            array = self.asformat("dense").copy()
        elif isinstance(self, Tensor) and self._tracked_values() is not None:
            dense = self.asformat("dense")
            array = dense.to_torch() if isinstance(dense, Tensor) else dense
        else:
            is_shared = isinstance(self, Tensor) and is_dense(self.format)
            array = np.array(self.to_numpy(), order=order or "C", copy=is_shared or None)
        return array if out is None else write_into(out, array)

    todense = toarray

    def multiply(self: Any, other: TensorLike) -> ArrayResult:
        """`self * other`. See `sparsa.multiply`."""
        return ufuncs.multiply(self, other)

    def power(self: Any, n: TensorLike, dtype: DTypeLike | None = None) -> ArrayResult:
        """Each stored value raised to a number, as in SciPy. Unlike `**`, it keeps the pattern for a negative one.

        Parameters
        ----------
        n
            The exponent, which cannot be zero.
        dtype
            A type to cast the values to first.
        """
        if np.ndim(n) or (not isinstance(n, Tracer) and n == 0):  # type: ignore[arg-type]
            cause = "its input is not scalar" if np.ndim(n) else "a zero power is one everywhere"  # type: ignore[arg-type]
            raise DensePowerError(f"power() keeps a pattern, and {cause}; write A ** n for the dense result")
        base = self if dtype is None else self.astype(dtype)
        return like(self, on(base, ufuncs.power, base, n))

    def maximum(self: Any, other: TensorLike) -> ArrayResult:
        """See `sparsa.maximum`. With a number, this gives a tensor even if it is dense."""
        result = ufuncs.maximum(self, other)
        return result if np.ndim(other) else like(self, result)  # type: ignore[arg-type]

    def minimum(self: Any, other: TensorLike) -> ArrayResult:
        """See `sparsa.minimum`. With a number, this gives a tensor even if it is dense."""
        result = ufuncs.minimum(self, other)
        return result if np.ndim(other) else like(self, result)  # type: ignore[arg-type]

    def tensordot(self: Any, other: TensorLike, axes: SupportsIndex | Sequence[AxisLike] = 2) -> ArrayResult:
        """See `sparsa.tensordot`."""
        return matrices.tensordot(self, other, axes)

    _broadcast_to = FUNCTIONS["broadcast_to"]  # SciPy's only spelling, since its arrays do not take `np.broadcast_to`

    @property
    def data(self: Any) -> ArrayResult:
        """The same as `values`."""
        return self.values

    @data.setter
    def data(self: Any, values: Any) -> None:
        self.values = values

    @property
    def indices(self: Any) -> ArrayResult:
        """The column of each entry of a `csr` matrix, or the row in a `csc` one. It is read-only."""
        axis = _compressed_axis(self, "indices")
        return _kept(self, "indices", lambda: self.coords[axis])

    @property
    def indptr(self: Any) -> ArrayResult:
        """Where each row of a `csr` matrix starts in `indices`, and then where the last ends. It is read-only."""
        axis = _compressed_axis(self, "indptr")
        return _kept(self, "indptr", lambda: _offsets(self, axis))

    @property
    def row(self: Any) -> ArrayResult:
        """`coords[-2]`, or zeros for a vector. It is read-only."""
        return _kept(self, "row", lambda: self.coords[-2] if self.ndim > 1 else self.coords[0] * 0)

    @property
    def col(self: Any) -> ArrayResult:
        """`coords[-1]`. It is read-only."""
        return _kept(self, "col", lambda: self.coords[-1])

    @property
    def has_sorted_indices(self) -> bool:
        """Always True."""
        return True

    @property
    def has_canonical_format(self: Any) -> bool:
        """Whether no two entries have the same coordinates."""
        return not may_repeat(self.format) or bool(self.pattern.asformat("csf").nnz == self.nnz)


for _name, _advice in _IN_PLACE.items():
    setattr(ScipyMethods, _name, _refusal(_name, _advice))
for _name in _ZERO_AT_ZERO.split():
    setattr(ScipyMethods, _name, _unary(_name))
