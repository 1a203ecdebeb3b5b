"""Python's operators and NumPy's methods. Each is written once, for tensors, parameters and traced values alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from sparsa.array.base import ArrayBase
from sparsa.array.constructors import asarray
from sparsa.array.devices import parse_device
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import ArrayResult, AxisLike, DeviceLike, DTypeLike, ShapeLike, TensorLike
from sparsa.compiler.formats.format import AnyFormat
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import conversions, indexing, keeping, products, reductions, structural
from sparsa.ops.elementwise import ELEMENTWISE
from sparsa.ops.in_place import apply_in_place, as_view
from sparsa.ops.torch_protocol import TorchProtocol
from sparsa.storage.structure import checked_axis
from sparsa.tracing import traced_entries
from sparsa.tracing.number_arithmetic import combine
from sparsa.tracing.number_tracers import NumberTracer, SizeTracer
from sparsa.tracing.tracer import TensorTracer, Tracer, misuse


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
_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "invert"}
_OPERATOR_NAMES = {short: name for short, (name, _) in _BINARY.items()} | _COMPARISONS


def function_for(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Sparsa's function that does what one of NumPy's does."""
    return products.matmul if ufunc is np.matmul else ELEMENTWISE.get(ufunc.__name__)


def _on_numbers(name: str, pythons: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        result = combine(name, pythons, operands)
        return ours(*operands) if result is None else result

    return apply


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self, *others)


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
            setattr(kind, f"__{short}__", (_comparison if short in ("eq", "ne") else _forward)(function))
            if short in _BINARY:
                setattr(kind, f"__r{short}__", _reflected(function))
    for short, (_, symbol) in _BINARY.items():
        for owner in Tensor, Tracer:
            setattr(owner, f"__i{short}__", _in_place(short, symbol))
    for pythons in round, math.floor, math.ceil, math.trunc:
        setattr(NumberTracer, f"__{pythons.__name__}__", _forward(_on_numbers("", pythons, _only_on_numbers)))


_add_operators()


class _Absent:
    """A name that SciPy's users try first, which says what to use instead. A `__getattr__` would slow every call."""

    def __init__(self, advice: str) -> None:
        self.advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"a tensor has no attribute {self.name!r}; use {self.advice}")


def _like(x: Any, result: Any) -> Any:
    """A method of a dense tensor gives a tensor, where the function of the same name gives an array."""
    return asarray(result) if isinstance(x, Tensor) and not isinstance(result, ArrayBase) else result


def _require_none(keywords: dict[str, Any]) -> None:
    """`np.sum(A)` passes `out=None`."""
    for name, value in keywords.items():
        if name != "out" or value is not None:
            raise SparsaTypeError(f"a tensor's reductions take axis, keepdims, stored and dtype, and not {name}")


@_extend(ArrayBase)
class _Methods:
    toarray, todense = _Absent("to_numpy()"), _Absent("to_numpy()")
    tocsr, tocsc, tocoo = (_Absent(f'asformat("{name}"), or to_scipy()') for name in ("csr", "csc", "coo"))
    indptr, indices, nonzero = (_Absent("coords, or to_scipy()") for _ in range(3))
    data, multiply, diagonal = _Absent("values"), _Absent("A * B"), _Absent('sa.einsum("ii->i", A)')

    def __dir__(self: Any) -> list[str]:
        return [name for name in object.__dir__(self) if not isinstance(vars(ArrayBase).get(name), _Absent)]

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

    def __array_function__(self: Any, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        """NumPy's tests of equality take an error in converting an operand for a difference, so they are run here."""
        if function is np.array_equal or function is np.array_equiv:
            return conversions.are_equal(function is np.array_equiv, *arguments, **keywords)
        return function._implementation(*arguments, **keywords)

    @property
    def T(self: Any) -> ArrayResult:
        """The dimensions reversed. A tensor's values are shared, and a parameter's copied."""
        return self.transpose()

    def transpose(self: Any, *axes: AxisLike | None) -> ArrayResult:
        """The dimensions in another order, with nothing copied: `csr` becomes `csc`. See `sparsa.transpose`."""
        order: Any = axes[0] if len(axes) == 1 and (axes[0] is None or np.iterable(axes[0])) else axes or None
        return structural.relabelled(self, order) if isinstance(self, Tensor) else structural.transpose(self, order)

    def reshape(self: Any, *shape: ShapeLike) -> ArrayResult:
        """The same elements in another shape, in C order. See `sparsa.reshape`."""
        sizes: Any = shape[0] if len(shape) == 1 else shape
        return _like(self, structural.reshape(self, sizes))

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

    def asformat(self: Any, format: str | AnyFormat) -> ArrayResult:
        """The tensor in another format, or itself if it is in that format already.

        Stored zeros stay stored, except from a dense format to a sparse one. Repeated entries stay if the
        format can hold them, and are summed otherwise.

        Parameters
        ----------
        format
            A format, its text or its name.

        Returns
        -------
        Tensor

        Examples
        --------
        >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
        >>> A.asformat("csc").values
        array([1., 3., 2.])
        """
        return _like(self, conversions.asformat(self, format))

    def astype(self: Any, dtype: DTypeLike, *, copy: bool = True) -> ArrayResult:
        """The same pattern, with the values cast as NumPy casts them.

        Parameters
        ----------
        dtype
            The new type of the values.
        copy
            If False, a tensor whose values have this type already is returned as it is.

        Returns
        -------
        Tensor or ndarray
        """
        return _like(self, conversions.astype(self, dtype, copy))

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
        """The same as `self @ other`; a dense tracer follows NumPy's `dot`. See `sparsa.matmul`."""
        if isinstance(self, Tracer):
            operand: Any = other
            if not self.is_sparse and self.ndim > 1 and np.ndim(operand) > 2:
                raise SparsaValueError("NumPy's dot and @ differ at these ranks; write @ or sa.einsum")
            if not (self.ndim and np.ndim(operand)):
                return self * other
        return self @ other

    def sum(
        self: Any,
        axis: AxisLike | None = None,
        keepdims: bool = False,
        stored: bool = False,
        *,
        dtype: DTypeLike | None = None,
        **unused: None,
    ) -> ArrayResult:
        """See `sparsa.sum`."""
        _require_none(unused)
        return reductions.sum(self, axis, keepdims, stored, dtype=dtype)

    def mean(
        self: Any,
        axis: AxisLike | None = None,
        keepdims: bool = False,
        stored: bool = False,
        *,
        dtype: DTypeLike | None = None,
        **unused: None,
    ) -> ArrayResult:
        """See `sparsa.mean`."""
        _require_none(unused)
        return reductions.mean(self, axis, keepdims, stored, dtype=dtype)

    def max(
        self: Any, axis: AxisLike | None = None, keepdims: bool = False, stored: bool = False, **unused: None
    ) -> ArrayResult:
        """See `sparsa.max`."""
        _require_none(unused)
        return reductions.max(self, axis, keepdims, stored)

    def min(
        self: Any, axis: AxisLike | None = None, keepdims: bool = False, stored: bool = False, **unused: None
    ) -> ArrayResult:
        """See `sparsa.min`."""
        _require_none(unused)
        return reductions.min(self, axis, keepdims, stored)

    def keep(self: Any, condition: TensorLike) -> Tensor:
        """The entries at which a condition holds. See `sparsa.keep`."""
        return keeping.keep(self, condition)

    def keep_top(self: Any, k: SupportsIndex, axis: SupportsIndex = -1) -> Tensor:
        """The `k` largest stored entries along an axis. See `sparsa.keep_top`."""
        return keeping.keep_top(self, k, axis)

    def conj(self: Any) -> ArrayResult:
        """The complex conjugate."""
        return ELEMENTWISE["conj"](self)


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
        return tuple(SizeTracer(self.trace, size) for size in self.sizes)

    @property
    def size(self: Any) -> Any:
        return math.prod(self.shape)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        # `x[1:] *= 2` changes a view, and then assigns it back.
        if not (isinstance(value, TensorTracer) and value.alias and indexing.is_view_at(value, self, key)):
            raise misuse("this assigns into a traced value", "Build a new one, with sa.where or sa.segment_sum.")

    def __array_ufunc__(self: Any, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        """An array's own `+` or `@` comes here too, so the functions behind Python's operators are let through."""
        name = {"absolute": "abs", "conjugate": "conj", "true_divide": "divide"}.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or keywords or name not in _OPERATOR_NAMES.values() or not (own := function_for(ufunc)):
            advice = (
                f"Use sa.{name} instead." if name in ELEMENTWISE and not keywords else "Use Sparsa's operators instead."
            )
            raise misuse(f"this gives np.{ufunc.__name__} a traced value", advice)
        return own(*operands)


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
