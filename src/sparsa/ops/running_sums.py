"""`cumsum`."""

from __future__ import annotations

from typing import SupportsIndex

from sparsa.array.constructors import optional_dtype
from sparsa.array.type_aliases import ArrayResult, DTypeLike, TensorLike
from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.notation.expressions import Access, DType, Previous, apply, cast, indices_for
from sparsa.compiler.notation.promotion import double_dtype, sum_dtype
from sparsa.dispatch.dispatcher import call
from sparsa.ops.structural import reshape
from sparsa.storage.checks import checked_integer
from sparsa.storage.structure import checked_axis
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.traced_entries import with_dtype
from sparsa.tracing.tracer import Tracer


def cumsum(x: TensorLike, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None) -> ArrayResult:
    """Running sums along an axis, or over the flattened array, as in NumPy. The result is dense.

    Parameters
    ----------
    x
        A dense or sparse array.
    axis
        The dimension to run along; by default the flattened array.
    dtype
        The type that `x` is cast to, and the result's.

    Returns
    -------
    ndarray

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.cumsum(A, axis=1)
    array([[1., 1., 3.],
           [0., 3., 3.]])
    """
    if axis is None:
        x, axis = reshape(x, -1), 0
    return call(_cumsum, (checked_integer(axis, "axis"), optional_dtype(dtype)), (x,), "x")


def _cumsum(trace: Trace, axis: int, wanted: DType | None, x: Tracer) -> Tracer:
    x = x if wanted is None else with_dtype(trace, wanted, x)
    indices = indices_for(x.sizes)
    along, element = indices[checked_axis(axis, x.ndim)], x.at(indices).expression
    dtype = sum_dtype(element.dtype)
    wide, dense = double_dtype(dtype), dense_format(range(x.ndim))  # a running sum cannot be cut into blocks
    if x.has_pattern:
        element = Access(trace.define(indices, typed(element), format=dense).operand, indices)
    sums = trace.define(indices, typed(apply("add", Previous(wide, along), cast(element, wide))))
    dtype = dtype if wanted is None else wanted
    return sums if wide == dtype else with_dtype(trace, dtype, sums)
