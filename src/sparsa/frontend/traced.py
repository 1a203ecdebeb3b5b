"""The stand-ins that a traced function computes with."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.formats.format import AnyFormat
from sparsa.frontend.arithmetic import OPERATORS, Arithmetic, is_asked_by_scipy
from sparsa.frontend.terms import Term, typed
from sparsa.graph.define import store
from sparsa.graph.printer import public_format
from sparsa.notation.expressions import INDEX_DTYPE, Access, DType, Expression, Index, Number, Operand, cast, total
from sparsa.notation.promotion import Kind
from sparsa.notation.sizes import Size
from sparsa.storage.structure import checked_axis

if TYPE_CHECKING:
    from sparsa.frontend.tracing import Trace


def misuse(what: str, advice: str) -> SparsaTypeError:
    """An error that points at the user's line."""
    libraries = "sparsa", "numpy", "torch", "contextlib"
    frame = next(f for f in inspect.stack() if f.frame.f_globals.get("__name__", "").split(".")[0] not in libraries)
    source = f"\n    {frame.code_context[0].strip()}" if frame.code_context else ""
    return SparsaTypeError(
        f"{frame.filename}:{frame.lineno}: {what}, which has no value until the program runs. {advice}{source}"
    )


class Traced(Arithmetic):
    """Stands for a tensor or a number while a function is traced."""

    __slots__ = ("kind", "name", "sizes", "trace")

    def __init__(self, trace: Trace, name: str, sizes: tuple[Size, ...], kind: Kind | None) -> None:
        self.trace, self.name, self.sizes, self.kind = trace, name, sizes, kind

    def at(self, subscripts: Sequence[Expression]) -> Term:
        raise NotImplementedError

    def as_size(self, what: str) -> Size:
        raise misuse(f"{what} is a computed value", "A size must be an integer argument, or come from a shape.")

    @property
    def example_shape(self) -> tuple[int, ...]:
        return tuple(size.example for size in self.sizes)

    @property
    def is_sparse(self) -> bool:
        return False

    @property
    def has_pattern(self) -> bool:
        return False

    def broadcast_at(self, indices: Sequence[Index]) -> Term:
        """The element at these indices. A dimension of size one stretches, and any other must match."""
        subscripts: list[Expression] = []
        stretched = []
        for size, index in zip(self.sizes, indices):
            if size.example == index.extent.example:
                size.join(index.extent)
                subscripts.append(index)
            else:
                size.pin()
                stretched.append(Index("unit", size))
                subscripts.append(stretched[-1] if self.has_pattern else Number(INDEX_DTYPE, 0))
        term = self.at(subscripts)
        if not (stretched and self.has_pattern):
            return term
        squeezed = total(tuple(stretched), term.expression)
        if len(stretched) < self.ndim:
            squeezed = store(self.trace.graph, squeezed, is_sparse=self.is_sparse)
        return typed(squeezed, term.kind is None)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def shape(self) -> tuple[Any, ...]:
        """Symbolic sizes, which can be used as numbers and as sizes without tying the program to their values."""
        return tuple(OPERATORS["size_of"](self.trace, size) for size in self.sizes)

    @property
    def size(self) -> Any:
        count = 1
        for size in self.shape:
            count = size * count
        return count

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        is_one = len(axes) == 1 and (axes[0] is None or np.iterable(axes[0]))
        return OPERATORS["transpose"](self, axes[0] if is_one else axes or None)

    def reshape(self, *shape: Any) -> Any:
        return OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape)

    def ravel(self) -> Any:
        return self.reshape(-1)

    flatten = ravel

    def squeeze(self, axis: Any = None) -> Any:
        if axis is None:
            axis = [number for number, size in enumerate(self.shape) if size == 1]
        gone = {checked_axis(number, self.ndim) for number in (axis if np.iterable(axis) else [axis])}
        if any(self.shape[number] != 1 for number in gone):
            raise SparsaValueError(f"cannot squeeze axis {axis} of the shape {self.example_shape}: its size is not 1")
        return self.reshape([size for number, size in enumerate(self.shape) if number not in gone])

    def copy(self) -> Any:
        """Nothing changes a traced value, so it stands for its own copy."""
        return self

    def dot(self, other: Any) -> Any:
        """It stands for an array's `dot` too, which parts from `@` beyond matrices."""
        if not self.is_sparse and self.ndim > 1 and np.ndim(other) > 2:
            raise SparsaValueError("NumPy's dot and @ differ at these ranks; write @ or sa.einsum")
        return self * other if not (self.ndim and np.ndim(other)) else self @ other

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return OPERATORS["astype"](self, dtype)

    def __getitem__(self, key: Any) -> Any:
        return OPERATORS["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise misuse("this assigns into a traced value", "Build a new one, with sa.where or sa.segment_sum.")

    def __len__(self) -> int:
        if not self.sizes:
            raise SparsaTypeError("a 0-d value has no length")
        return self.sizes[0].pin()

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __bool__(self) -> bool:
        raise misuse("this branches on a traced value", "Use sa.where(condition, a, b), or make the argument static.")

    def _as_number(self) -> NoReturn:
        raise misuse(
            "this needs a Python number from a traced value",
            "Return the value, make the argument static with static_argnums, or loop with sa.scan.",
        )

    __float__ = __complex__ = item = _as_number

    def __index__(self) -> int:
        self._as_number()

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_asked_by_scipy():
            return np.array(None)
        raise misuse("this gives NumPy a traced value", "Use Sparsa's operator, such as sa.exp or sa.take(array, ids).")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:  # type: ignore[override]
        """An array's own `+` or `@` comes here too, so every function that Sparsa has is let through."""
        name = {"absolute": "abs", "conjugate": "conj", "true_divide": "divide"}.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or keywords or name not in _ARRAY_OPERATORS:
            advice = (
                f"Use sa.{name} instead." if name in OPERATORS and not keywords else "Use Sparsa's operators instead."
            )
            raise misuse(f"this gives np.{ufunc.__name__} a traced value", advice)
        return OPERATORS[name](*operands)

    def __repr__(self) -> str:
        return f"Traced({self.dtype}, shape={self.example_shape})"


# The functions behind Python's binary operators.
_ARRAY_OPERATORS = frozenset(
    {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "matmul"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
    | {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
)


class TracedTensor(Traced):
    __slots__ = ("operand",)

    def __init__(self, trace: Trace, operand: Operand, kind: Kind | str | None = "own") -> None:
        super().__init__(trace, operand.name, operand.shape, operand.dtype if isinstance(kind, str) else kind)
        self.operand = operand

    def at(self, subscripts: Sequence[Expression]) -> Term:
        access = Access(self.operand, tuple(subscripts))
        return Term(self.kind, lambda dtype: cast(access, dtype))

    @property
    def is_sparse(self) -> bool:
        return self.operand.is_sparse

    @property
    def has_pattern(self) -> bool:
        return self.operand.structure is not None

    @property
    def dtype(self) -> DType:
        return self.operand.dtype

    @property
    def format(self) -> AnyFormat:
        return public_format(self.operand)

    @property
    def values(self) -> Any:
        return OPERATORS["values"](self)

    @property
    def coords(self) -> Any:
        return OPERATORS["coords"](self)

    @property
    def pattern(self) -> Any:
        return OPERATORS["pattern"](self)

    @property
    def nnz(self) -> Any:
        return OPERATORS["nnz"](self)

    def with_values(self, values: Any) -> Any:
        return self.pattern if values is None else OPERATORS["with_values"](self, values)

    def asformat(self, format: Any) -> Any:
        return OPERATORS["asformat"](self, format)

    def to_numpy(self) -> Any:
        """Under a trace, a dense traced value."""
        return self.asformat("dense")
