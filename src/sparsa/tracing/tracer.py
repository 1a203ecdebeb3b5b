"""Tracers: what a traced function computes with, in place of its arguments' values."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from sparsa.array.base import ArrayBase
from sparsa.array.scipy_operands import answer_to_scipy
from sparsa.compiler.formats.format import AnyFormat, with_fill
from sparsa.compiler.graph.graph_builder import store
from sparsa.compiler.notation.expressions import (
    INDEX_DTYPE,
    Access,
    DType,
    Expression,
    Index,
    Number,
    Operand,
    cast,
    total,
)
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.promotion import Kind
from sparsa.compiler.notation.sizes import Size
from sparsa.errors import SparsaTypeError
from sparsa.tracing.terms import Term, typed


def at_users_line(message: str) -> SparsaTypeError:
    libraries = "sparsa", "numpy", "torch", "contextlib"
    frame = next(f for f in inspect.stack() if f.frame.f_globals.get("__name__", "").split(".")[0] not in libraries)
    source = f"\n    {frame.code_context[0].strip()}" if frame.code_context else ""
    return SparsaTypeError(f"{frame.filename}:{frame.lineno}: {message}{source}")


def misuse(what: str, advice: str) -> SparsaTypeError:
    return at_users_line(f"{what}, which has no value until the program runs. {advice}")


class Tracer(ArrayBase):
    """Stands for a tensor or a number while a function is traced. `_trace` is the `Trace` that made it."""

    __slots__ = ("__weakref__", "_trace", "kind", "name", "sizes")
    shape: tuple[Any, ...]  # `methods.py` adds these three
    size: Any
    __array_ufunc__: Any

    def __init__(self, trace: Any, name: str, sizes: tuple[Size, ...], kind: Kind | None) -> None:
        self._trace, self.name, self.sizes, self.kind = trace, name, sizes, kind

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
                size.unify(index.extent)
                subscripts.append(index)
            else:
                size.specialize()
                stretched.append(Index("unit", size))
                subscripts.append(stretched[-1] if self.has_pattern else Number(INDEX_DTYPE, 0))
        term = self.at(subscripts)
        if not (stretched and self.has_pattern):
            return term
        squeezed = total(tuple(stretched), term.expression)
        if len(stretched) < self.ndim:
            squeezed = store(self._trace.graph, squeezed, is_sparse=self.is_sparse)
        return typed(squeezed, term.kind is None)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    def __bool__(self) -> bool:
        raise misuse(
            "this branches on a traced value", "Use sa.where, cond or while_loop, or make the argument static."
        )

    def _as_number(self) -> NoReturn:
        raise misuse(
            "this needs a Python number from a traced value",
            "Return the value, make the argument static with static_argnums, or loop with sa.scan.",
        )

    def item(self) -> Any:
        self._as_number()

    def __index__(self) -> int:
        self._as_number()

    def __float__(self) -> float:
        self._as_number()

    def __complex__(self) -> complex:
        self._as_number()

    def __hash__(self) -> int:
        """A number hashes by its value, which this lacks."""
        return object.__hash__(self) if self.sizes else self._as_number()

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        if (answer := answer_to_scipy()) is not None:
            return answer
        raise misuse("this gives NumPy a traced value", "Use Sparsa's operator, such as sa.exp or sa.take(array, ids).")

    def __repr__(self) -> str:
        return f"Traced({self.dtype}, shape={self.example_shape})"


class Alias(NamedTuple):
    """How a view, such as a slice, follows from the value whose memory it would share outside a trace.

    `write` gives the base's new value from the view's. Without it, whether NumPy shares depends on a layout that the
    trace does not know, so once either has changed in place, the other cannot be used.
    """

    base: TensorTracer
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None


class TensorTracer(Tracer):
    """An operator in place gives it another `operand`, unless it has an `owner`, which says whose memory it is."""

    __slots__ = ("_operand", "alias", "owner", "views")
    values: Any  # `methods.py` adds these four
    coords: Any
    pattern: Any
    nnz: Any

    def __init__(self, trace: Any, operand: Operand, kind: Kind | str | None = "own") -> None:
        super().__init__(trace, operand.name, operand.shape, operand.dtype if isinstance(kind, str) else kind)
        self._operand: Operand | None = operand
        self.alias: Alias | None = None
        self.views: list[weakref.ref[TensorTracer]] = []
        self.owner: str | None = None

    @property
    def operand(self) -> Operand:
        if self._operand is None:
            raise at_users_line(
                "this uses a value that may or may not be a view of one that was changed in place, depending on its "
                "layout. Take a copy() first, or write x = x * y in place of x *= y."
            )
        return self._operand

    def become(self, new: TensorTracer | None) -> None:
        """Takes the outcome of an operator in place, or None if that is unknown."""
        self._operand = None if new is None else new.operand
        self.kind = self.kind if new is None else new.dtype

    def at(self, subscripts: Sequence[Expression]) -> Term:
        access = Access(self.operand, tuple(subscripts))
        return Term(self.kind, lambda dtype: cast(access, dtype))

    def fork(self) -> TensorTracer:
        """The same value, which no operator in place on this one reaches."""
        return TensorTracer(self._trace, self.operand, self.kind)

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
        return with_fill(public_format(self.operand))

    def to_numpy(self) -> Any:
        """Under a trace, a dense traced value."""
        return self.asformat("dense")
