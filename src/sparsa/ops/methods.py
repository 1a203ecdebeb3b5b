"""Python's operators and NumPy's methods. Each is written once, for tensors, parameters and traced values alike."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, SupportsIndex

import numpy as np

from sparsa.array import interop
from sparsa.array.base import ArrayBase
from sparsa.array.devices import parse_device
from sparsa.array.operands import NUMBER_TYPES
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import ArrayResult, AxisLike, DeviceLike, DTypeLike, ShapeLike, TensorLike
from sparsa.compiler.formats.format import AnyFormat
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import conversions, indexing, keeping, matrices, products, reductions, sorts, structural
from sparsa.ops.elementwise import ELEMENTWISE
from sparsa.ops.in_place import apply_in_place, as_view
from sparsa.ops.numpy_protocols import array_function, array_ufunc, require_cast, write_into
from sparsa.ops.placement import as_program
from sparsa.ops.running_sums import cumsum
from sparsa.ops.scipy_methods import ScipyMethods, like
from sparsa.ops.torch_protocol import TorchProtocol
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axis
from sparsa.tracing import traced_entries
from sparsa.tracing.number_arithmetic import combine
from sparsa.tracing.number_tracers import NumberTracer, SizeTracer
from sparsa.tracing.tracer import TensorTracer, Tracer, misuse

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]


def _extend(kind: type) -> Callable[[type], type]:
    """Adds what the decorated class defines to another."""

    def add(members: type) -> type:
        for name, member in vars(members).items():
            if name not in ("__dict__", "__doc__", "__module__", "__weakref__", "__annotations__"):
                setattr(kind, name, member)
        return members

    return add


# Python's name for each operator, Sparsa's, and the symbol of its form in place.
_BINARY = {
    "add": ("add", "+"),
    "sub": ("subtract", "-"),
    "mul": ("multiply", "*"),
    "truediv": ("divide", "/"),
    "floordiv": ("floor_divide", "//"),
    "mod": ("remainder", "%"),
    "pow": ("power", "**"),
    "matmul": ("matmul", "@"),
    "and": ("bitwise_and", "&"),
    "or": ("bitwise_or", "|"),
    "xor": ("bitwise_xor", "^"),
    "lshift": ("left_shift", "<<"),
    "rshift": ("right_shift", ">>"),
}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS |= {"eq": "equal", "ne": "not_equal"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "invert"}
_REDUCTIONS = "sum mean max min argmax argmin prod any all count_nonzero var std logsumexp nansum nanmax nanmin"
_OPERATOR_NAMES = {short: name for short, (name, _) in _BINARY.items()} | _COMPARISONS


def _on_numbers(name: str, pythons: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        result = combine(name, pythons, operands)
        return ours(*operands) if result is None else result

    return apply


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self, *others)


def _binary(function: Callable[[Any, Any], Any], reflection: str) -> Callable[[Any, Any], Any]:
    """An object that is no array, and has the reflected operator, gets its turn."""

    def method(self: Any, other: Any) -> Any:
        try:
            return function(self, other)
        except SparsaTypeError:
            is_array = hasattr(other, "__array__") or hasattr(other, "__len__") or type(other) in NUMBER_TYPES
            if is_array or getattr(type(other), reflection, None) is getattr(object, reflection, None):
                raise
        return NotImplemented

    return method


def _reflected(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: function(other, self)


def _in_place(python_name: str, symbol: str) -> Callable[[Any, Any], Any]:
    operation = getattr(operator, f"__{python_name}__")
    return lambda self, other: apply_in_place(operation, symbol, self, other)


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`A == None` and `A in [..., "text"]` are False, not errors."""
    return lambda self, other: NotImplemented if other is None or isinstance(other, str) else function(self, other)


def _only_on_numbers(*operands: Any) -> NoReturn:
    raise misuse("this needs a Python number from a traced value", "Use sa.floor, sa.ceil or sa.rint.")


def _add_operators() -> None:
    for short, name in (_OPERATOR_NAMES | _UNARY).items():
        ours = products.matmul if name == "matmul" else ELEMENTWISE[name]
        for kind, function in (
            (ArrayBase, ours),
            (NumberTracer, _on_numbers(name, getattr(operator, f"__{short}__"), ours)),
        ):
            method = (
                _forward(function) if short in _UNARY else _binary(function, f"__{_MIRRORED.get(short, 'r' + short)}__")
            )
            setattr(kind, f"__{short}__", _comparison(method) if short in ("eq", "ne") else method)
            if short in _BINARY:
                setattr(kind, f"__r{short}__", _reflected(function))
    for short, (_, symbol) in _BINARY.items():
        for owner in Tensor, Tracer:
            setattr(owner, f"__i{short}__", _in_place(short, symbol))
    for pythons in round, math.floor, math.ceil, math.trunc:
        setattr(NumberTracer, f"__{pythons.__name__}__", _forward(_on_numbers("", pythons, _only_on_numbers)))


_add_operators()


def _reduction(function: Callable[..., Any]) -> Callable[..., ArrayResult]:
    """The method also takes NumPy's `out`, and `explicit`, which is SciPy's name for `stored`."""
    signature = inspect.signature(function)

    def method(self: Any, *arguments: Any, out: Any = None, **keywords: Any) -> ArrayResult:
        if keywords:
            if "explicit" in keywords:
                keywords["stored"] = keywords.pop("explicit")
            if keywords.get("dtype", 0) is None:
                del keywords["dtype"]
            if unknown := keywords.keys() - signature.parameters.keys():
                taken = ", ".join(list(signature.parameters)[1:])
                raise SparsaTypeError(f"a tensor's {function.__name__} takes {taken} and out, and not {min(unknown)}")
        result = function(self, *arguments, **keywords)
        return result if out is None else write_into(out, result, "unsafe")

    first, *others = signature.parameters.values()
    last = inspect.Parameter("out", first.KEYWORD_ONLY, default=None)
    method.__signature__ = signature.replace(parameters=[first.replace(name="self"), *others, last])  # type: ignore[attr-defined]
    method.__doc__ = f"See `sparsa.{function.__name__}`."
    return method


for _name in _REDUCTIONS.split():
    setattr(ArrayBase, _name, _reduction(getattr(reductions, _name)))
ArrayBase.cumsum = _reduction(cumsum)
_extend(ArrayBase)(ScipyMethods)


@_extend(ArrayBase)
class _Methods:
    __array_ufunc__, __array_function__ = array_ufunc, array_function

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __getitem__(self: Any, key: Any) -> Any:
        """Indexes as NumPy does. A single element is a NumPy scalar, and part of a dense tensor a NumPy array."""
        return indexing.getitem(self, key)

    def __len__(self: Any) -> int:
        if not self.ndim:
            raise SparsaTypeError("a 0-dimensional value has no length")
        return operator.index(self.shape[0])

    def __iter__(self: Any) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        rounded = self.round(ndigits or 0)
        if self.ndim or ndigits is not None:
            return rounded
        return rounded.astype(np.int64) if isinstance(rounded, Tracer) else int(rounded)

    @property
    def real(self: Any) -> ArrayResult:
        """See `sparsa.real`."""
        return like(self, ELEMENTWISE["real"](self))

    @property
    def imag(self: Any) -> ArrayResult:
        """See `sparsa.imag`."""
        return like(self, ELEMENTWISE["imag"](self))

    @property
    def mT(self: Any) -> ArrayResult:
        """The last two dimensions swapped."""
        return self.swapaxes(-1, -2)

    @property
    def T(self: Any) -> ArrayResult:
        """The dimensions reversed. A tensor's values are shared, and a parameter's copied."""
        return self.transpose()

    def transpose(self: Any, *order: AxisLike | None, axes: AxisLike | None = None, copy: bool = False) -> ArrayResult:
        """The dimensions in another order, with nothing copied: `csr` becomes `csc`. See `sparsa.transpose`."""
        given: Any = order[0] if len(order) == 1 and (order[0] is None or np.iterable(order[0])) else order or axes
        result = structural.relabelled(self, given) if isinstance(self, Tensor) else structural.transpose(self, given)
        return result.copy() if copy else result

    def swapaxes(self: Any, axis1: SupportsIndex, axis2: SupportsIndex) -> ArrayResult:
        """Two dimensions exchanged. See `sparsa.transpose`."""
        order, first, second = list(range(self.ndim)), checked_axis(axis1, self.ndim), checked_axis(axis2, self.ndim)
        order[first], order[second] = second, first
        return self.transpose(order)

    def reshape(self: Any, *shape: ShapeLike, order: Literal["C", "F"] = "C", copy: bool | None = None) -> ArrayResult:
        """The same elements in another shape, in C order or Fortran's. See `sparsa.reshape`."""
        sizes: Any = shape[0] if len(shape) == 1 else shape
        if order == "F":
            return self.T.reshape(tuple(sizes)[::-1] if np.iterable(sizes) else sizes, copy=copy).T
        if order != "C":
            raise SparsaValueError(f'order must be "C" or "F", not {order!r}')
        result = like(self, structural.reshape(self, sizes))
        return result.copy() if copy else result

    def ravel(self: Any) -> ArrayResult:
        """The elements in one dimension."""
        return self.reshape(-1)

    def flatten(self: Any) -> ArrayResult:
        """A copy of the elements in one dimension."""
        return self.reshape(-1).copy()

    def squeeze(self: Any, axis: AxisLike | None = None) -> ArrayResult:
        """The same elements, without dimensions of size one.

        Parameters
        ----------
        axis
            The dimensions to remove, each of size one; by default all such.

        Returns
        -------
        Tensor or ndarray
        """
        if axis is None:
            axis = [number for number, size in enumerate(self.shape) if size == 1]
        gone = {checked_axis(number, self.ndim) for number in (axis if np.iterable(axis) else [axis])}
        if any(self.shape[number] != 1 for number in gone):
            raise SparsaValueError(f"cannot squeeze axis {axis} of the shape {self.shape}: its size is not 1")
        return self.reshape([size for number, size in enumerate(self.shape) if number not in gone])

    def asformat(self: Any, format: str | AnyFormat, *, fill: bool = False) -> ArrayResult:
        """The tensor in another format, or itself if it is in that format already.

        Stored zeros stay stored, except from a dense format to a sparse one. Repeated entries stay if the
        format can hold them, and are summed otherwise. What a block or a diagonal adds is absent.

        Parameters
        ----------
        format
            A format, its text or its name.
        fill
            If True, what a block or a diagonal adds is stored as zeros. Kernels then have no mask to test.

        Returns
        -------
        Tensor

        Examples
        --------
        >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
        >>> A.asformat("csc").values
        array([1., 3., 2.])
        """
        return like(self, conversions.asformat(self, format, fill))

    def astype(self: Any, dtype: DTypeLike, casting: Casting = "unsafe", copy: bool = True) -> ArrayResult:
        """The same pattern, with the values cast as NumPy casts them.

        Parameters
        ----------
        dtype
            The new type of the values.
        casting
            NumPy's rule for which casts are allowed; by default all.
        copy
            If False, a tensor whose values have this type already is returned as it is.

        Returns
        -------
        Tensor or ndarray
        """
        if casting != "unsafe":
            require_cast(self.dtype, interop.numpy_dtype(dtype), casting)
        return like(self, conversions.astype(self, dtype, copy))

    def with_values(self: Any, values: TensorLike | None) -> ArrayResult:
        """The same pattern with other values, which are shared, not copied.

        Parameters
        ----------
        values
            One for each column of `coords`. None gives `pattern`.

        Returns
        -------
        Tensor

        Examples
        --------
        >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
        >>> A.with_values(np.array([7.0, 8, 9])).to_numpy()
        array([[7., 0., 8.],
               [0., 9., 0.]])
        """
        return self.pattern if values is None else conversions.with_values(self, values)

    def copy(self: Any) -> ArrayResult:
        """The same entries, with values of their own. The pattern is immutable, so it is shared."""
        return conversions.copy(self)

    def dot(self: Any, other: TensorLike) -> ArrayResult:
        """NumPy's `dot`, which for vectors and matrices is `self @ other`. See `sparsa.dot`."""
        return matrices.dot(self, other)

    def diagonal(
        self: Any,
        offset: SupportsIndex = 0,
        axis1: SupportsIndex = 0,
        axis2: SupportsIndex = 1,
        *,
        k: SupportsIndex | None = None,
    ) -> ArrayResult:
        """See `sparsa.diagonal`. `k` is SciPy's name for `offset`."""
        return matrices.diagonal(self, offset if k is None else k, axis1, axis2)

    trace = matrices.trace

    def conj(self: Any, copy: bool = True) -> ArrayResult:
        """The complex conjugate. See `sparsa.conj`."""
        return ELEMENTWISE["conj"](self) if self.dtype != bool else self.copy()

    conjugate = conj

    def keep(self: Any, condition: TensorLike) -> Tensor:
        """The entries at which a condition holds. See `sparsa.keep`."""
        return keeping.keep(self, condition)

    def keep_top(self: Any, k: SupportsIndex, axis: SupportsIndex = -1) -> Tensor:
        """The `k` largest stored entries along an axis. See `sparsa.keep_top`."""
        return keeping.keep_top(self, k, axis)

    def nonzero(self: Any) -> tuple[ArrayResult, ...]:
        """See `sparsa.nonzero`."""
        return sorts.nonzero(self)

    def clip(self: Any, min: TensorLike | None = None, max: TensorLike | None = None) -> ArrayResult:
        """See `sparsa.clip`."""
        return ELEMENTWISE["clip"](self, min, max)

    def round(self: Any, decimals: int = 0) -> ArrayResult:
        """The values rounded as NumPy rounds them, with the same pattern.

        Parameters
        ----------
        decimals
            How many digits to keep after the point. It may be negative.
        """
        return as_program(_rounded, [self], checked_integer(decimals, "decimals"))


def _rounded(x: Any, decimals: int) -> Any:
    rint, scale = ELEMENTWISE["rint"], 10.0 ** abs(decimals)
    if decimals < 0:
        return (rint(x / scale) * scale).astype(x.dtype)
    return x.astype(x.dtype) if x.dtype.kind in "biu" else rint(x * scale) / scale


@_extend(Tensor)
class _TensorMethods:
    def to(self: Any, device: DeviceLike | None, dtype: DTypeLike | None = None, non_blocking: bool = False) -> Tensor:
        """The tensor on a device, or itself if it is there. A pattern goes to each GPU only once.

        Parameters
        ----------
        device
            "cpu", "cuda" or "cuda:N"; or None for where it is.
        dtype
            A type to cast its values to.
        non_blocking
            Ignored. A PyTorch module passes it to its buffers.

        Returns
        -------
        Tensor
        """
        if dtype is not None:
            return self.astype(dtype, copy=False).to(device)  # type: ignore[no-any-return]
        if device is None:
            return self  # type: ignore[no-any-return]
        if parse_device(device) is None and self.device == "cpu":
            return self  # type: ignore[no-any-return]
        from sparsa.array.device_values import to_device  # which `import sparsa` should not wait for

        return to_device(self, device)


@_extend(Tracer)
class _TracedMethods:
    @property
    def shape(self: Any) -> tuple[Any, ...]:
        """Symbolic sizes, which can be used as numbers and as sizes without tying the program to their values."""
        return tuple(SizeTracer(self._trace, size) for size in self.sizes)

    @property
    def size(self: Any) -> Any:
        return math.prod(self.shape)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        # `x[1:] *= 2` changes a view, and then assigns it back.
        if not (isinstance(value, TensorTracer) and value.alias and indexing.is_view_at(value, self, key)):
            raise misuse("this assigns into a traced value", "Build a new one, with sa.where or sa.segment_sum.")


_extend(Tensor)(TorchProtocol)


@_extend(TensorTracer)
class _TracedEntries:
    @property
    def values(self: Any) -> Any:
        return as_view(self, lambda x: call(traced_entries.values_of, (), (x,)), conversions.with_values)

    @values.setter
    def values(self: Any, values: Any) -> None:
        # `A.values *= 2` changes a view, and then assigns it back.
        if not (isinstance(values, TensorTracer) and values.alias and values.alias.base is self):
            raise SparsaTypeError("values cannot be replaced: use A.with_values(v)")

    @property
    def coords(self: Any) -> Any:
        return call(traced_entries.coords_of, (), (self,))

    @property
    def pattern(self: Any) -> Any:
        return call(traced_entries.ones_on, (), (self,))

    @property
    def nnz(self: Any) -> Any:
        return call(
            lambda trace, x: SizeTracer(trace, traced_entries.entry_count(trace, x), is_static=False), (), (self,)
        )
