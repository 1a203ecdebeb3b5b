"""`*=` and its kin. They keep the dtype and the pattern, and reach every name and view of the value that they change.

A traced value takes a new operand, and passes the change on to its views. If it is an argument, the dispatcher then
writes it back. An eager call is the smallest program of that kind.
"""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import may_repeat
from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.views import densified
from sparsa.compiler.notation.expressions import Access, DType, cast, everywhere
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.presence import masked
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.conversion import dense_pattern
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.traced_entries import entry_count
from sparsa.tracing.tracer import Alias, TensorTracer, Tracer, at_users_line

Operation = Callable[[Any, Any], Any]


def as_view(base: Any, read: Callable[[Any], Any], write: Callable[[Any, Any], Any] | None) -> Any:
    """`read(base)`, for an operation whose result shares its operand's memory outside a trace. See `Alias`."""
    view = read(base)
    if isinstance(base, TensorTracer) and isinstance(view, TensorTracer) and view.ndim and base.ndim:
        view = view.fork()
        view.alias = Alias(base, read, write)
        base.views.append(weakref.ref(view))
    return view


def apply_in_place(operation: Operation, symbol: str, x: Any, y: Any) -> Any:
    """`x *= y`, where `operation` is `x * y` and `symbol` is "*". As in Python, a number is replaced."""
    trace = CURRENT.get()
    if isinstance(x, Tracer) and not x.ndim:
        return operation(x, y)
    if isinstance(x, Tensor) and symbol in "+-" and type(y) in (int, float) and y == 0:
        return x
    if trace is None or not (isinstance(x, Tracer) or isinstance(y, Tracer)):
        target = x if x.ndim else Tensor._sharing(dense_pattern((1,)), x._values)  # a scalar is passed by value
        contextvars.Context().run(call, _update, (operation, symbol), (target, y), ("x", "y"))
    else:
        _update(trace, operation, symbol, trace.tensor_of(x), y)
    return x


def _update(trace: Trace, operation: Operation, symbol: str, x: Any, y: Any) -> None:
    overwrite(x, _in_form_of(trace, x, trace.tensor_of(operation(x, y)), symbol), symbol)


def _advice(symbol: str) -> str:
    return "use the result, and leave out= out" if symbol == "out" else f"write x = x {symbol} y"


def _rank_of_kind(dtype: DType) -> int:
    return 4 if dtype.kind == "c" else 3 if is_inexact(dtype) else "bui".index(dtype.kind)


def _in_form_of(trace: Trace, x: TensorTracer, result: TensorTracer, symbol: str) -> TensorTracer:
    """The result with the dtype, format and pattern of `x`, if it loses nothing but precision by that."""
    graph, advice = trace.graph, _advice(symbol)
    if result.example_shape != x.example_shape:
        raise SparsaValueError(
            f"{symbol}= cannot change the shape {x.example_shape} to {result.example_shape}; {advice}"
        )
    if _rank_of_kind(result.dtype) > _rank_of_kind(x.dtype):
        raise SparsaTypeError(f"{symbol}= cannot store a result of {result.dtype} in {x.dtype}; {advice}")
    for size, other in zip(x.sizes, result.sizes):
        size.unify(other)
    indices = everywhere(x.operand)
    element = cast(result.at(indices).expression, x.dtype)
    if not x.is_sparse:
        dense = densified(graph, trace.define(indices, typed(element)).operand) if result.has_pattern else None
        new = TensorTracer(trace, dense) if dense else trace.define(indices, typed(element))
        return TensorTracer(trace, convert(graph, densified(graph, new.operand), x.format)) if x.has_pattern else new
    is_shared = result.operand.structure is x.operand.structure and (symbol != "out" or result.format == x.format)
    if not is_shared and not _has_entries_of(trace, x, result, symbol):
        raise SparsaValueError(f"{symbol}= would change the tensor's pattern, which is fixed; {advice}")
    return trace.define(indices, typed(masked(Access(x.operand, indices), element)), format=public_format(x.operand))


def _has_entries_of(trace: Trace, x: TensorTracer, result: TensorTracer, symbol: str) -> bool:
    """A union or an intersection with a pattern is that pattern if it has as many entries. Each call checks that."""
    if not result.is_sparse or symbol in ("@", "out"):
        return False
    count, other = entry_count(trace, x), entry_count(trace, result)
    if count.example != other.example:
        return False
    if may_repeat(x.format):  # a merge sums the repeats, so equal counts would prove nothing
        distinct = entry_count(trace, trace.tensor_of(x.pattern.asformat("csf")))
        if count.example != distinct.example:
            return False
        count.unify(distinct)
    count.unify(other)
    return True


def overwrite(x: TensorTracer, new: TensorTracer, symbol: str) -> None:
    """Changes the value that `x` views, and then all the views of that."""
    while (alias := x.alias) is not None and alias.write is not None:
        x, new = alias.base, alias.write(alias.base.fork(), new)
    root = x
    while root.alias is not None:
        root = root.alias.base
    if root.owner is not None or root._trace is not CURRENT.get():
        owner = root.owner or "a value from outside"
        raise at_users_line(f"a traced function cannot change {owner} in place. {_advice(symbol).capitalize()}.")
    if root is not x:
        x.alias = None
        _spread(root, None)
    _spread(x, new)


def _spread(value: TensorTracer, new: TensorTracer | None) -> None:
    value.become(new)
    value.views = [reference for reference in value.views if reference() is not None]
    for view in (reference() for reference in value.views):
        if view is not None and (alias := view.alias) is not None:
            _spread(view, None if new is None or alias.write is None else alias.read(value.fork()))
