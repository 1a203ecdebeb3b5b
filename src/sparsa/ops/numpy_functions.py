"""NumPy's functions that Sparsa exports under another name, with other arguments, or not at all.

Each is written with the operators, and names its optional arguments as NumPy does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import is_dense, may_repeat
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import creation, matrices, products, reductions, structural, ufuncs
from sparsa.ops.assembling import diags
from sparsa.ops.elementwise import ELEMENTWISE
from sparsa.ops.keeping import keep
from sparsa.ops.placement import as_program
from sparsa.storage.structure import checked_axis
from sparsa.tracing.tracer import Tracer


def astype(x: Any, dtype: Any) -> Any:
    """Any operand in a dtype. A dense result is an array."""
    if type(x) in (bool, int, float, complex):
        return np.dtype(dtype).type(x)
    return x if getattr(x, "dtype", None) is np.dtype(dtype) else as_program(_cast, [x], np.dtype(dtype))


def _cast(x: Any, dtype: Any) -> Any:
    return x.astype(dtype)


def _array(x: Any) -> Any:
    return x if hasattr(x, "ndim") else np.asarray(x)


def _is_sparse(x: Any) -> bool:
    return x.is_sparse if isinstance(x, Tracer) else isinstance(x, Tensor) and not is_dense(x.format)


def with_repeats_summed(x: Any) -> Any:
    return x.asformat("csf") if _is_sparse(x) and may_repeat(x.format) else x


def _ignoring_nan(extreme: Any) -> Callable[[Any, Any], Any]:
    return lambda x, y: extreme(ufuncs.where(ufuncs.isnan(x), y, x), ufuncs.where(ufuncs.isnan(y), x, y))


def _logaddexp(x: Any, y: Any) -> Any:
    kinds = (value.dtype if hasattr(value, "dtype") else value for value in (x, y))
    if not is_inexact(dtype := np.result_type(*kinds)):  # the difference of integers would wrap
        x, y = (v.astype(np.result_type(dtype, np.float16)) if hasattr(v, "astype") else v for v in (x, y))
    gap = ufuncs.where(ufuncs.equal(x, y), 0, ufuncs.subtract(x, y))  # two infinities would give NaN
    return ufuncs.maximum(x, y) + ufuncs.log1p(ufuncs.exp(-abs(gap)))


_OTHER_NAMES = {"absolute": "abs", "conjugate": "conj", "expit": "sigmoid", "radians": "deg2rad", "degrees": "rad2deg"}
UFUNCS: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **{name: ELEMENTWISE[own] for name, own in _OTHER_NAMES.items()},
    "matmul": products.matmul,
    "vecdot": lambda x, y: products.einsum("...i,...i->...", matrices.conjugated(x), y),
    "matvec": lambda x, y: products.einsum("...ij,...j->...i", x, y),
    "vecmat": lambda x, y: products.einsum("...i,...ij->...j", matrices.conjugated(x), y),
    "divmod": lambda x, y: (ufuncs.floor_divide(x, y), ufuncs.remainder(x, y)),
    "fabs": lambda x: ufuncs.copysign(x, 1),
    "exp2": lambda x: ufuncs.power(2.0, x),
    "fmax": _ignoring_nan(ufuncs.maximum),
    "fmin": _ignoring_nan(ufuncs.minimum),
    "logaddexp": _logaddexp,
}


def _where(condition: Any, x: Any = None, y: Any = None) -> Any:
    if (x is None) != (y is None):
        raise SparsaValueError("where takes both of x and y, or neither")
    return np.nonzero(condition) if x is None else ufuncs.where(condition, x, y)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None) -> Any:
    return ufuncs.clip(x, min if a_min is None else a_min, max if a_max is None else a_max)


def _nan_to_num(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind in "biu":
        return x.copy()
    if x.dtype.kind == "c":
        return _nan_to_num(x.real, nan, posinf, neginf) + 1j * _nan_to_num(x.imag, nan, posinf, neginf)
    top, own = float(np.finfo(x.dtype).max), x.values if _is_sparse(x) else x
    limit = ufuncs.where(own > 0, *(x.dtype.type(b if n is None else n) for n, b in ((posinf, top), (neginf, -top))))
    own = ufuncs.where(ufuncs.isnan(own), nan, ufuncs.where(ufuncs.isinf(own), limit, own))
    return x.with_values(own) if _is_sparse(x) else own


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else tuple(axis) if np.iterable(axis) else (axis,)
    if ord is None or (ord, len(axes)) in (("fro", 2), (2, 1)):
        return reductions.norm(x, axis, keepdims)
    x = with_repeats_summed(x)
    sizes = abs(x if x.dtype.kind not in "biu" else x.astype(float))
    if len(axes) == 1 and not isinstance(ord, str):
        if ord in (math.inf, -math.inf):
            return (reductions.max if ord > 0 else reductions.min)(sizes, axis, keepdims)
        total = reductions.sum((sizes != 0).astype(sizes.dtype) if ord == 0 else sizes**ord, axis, keepdims)
        return total if ord in (0, 1) else ufuncs.power(total, 1 / ord)
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = reductions.sum(sizes, axes[math.isinf(ord)], True)
        return (reductions.max if ord > 0 else reductions.min)(sums, axes, keepdims)
    raise SparsaTypeError(f"Sparsa has no norm of order {ord!r} over {len(axes)} dimensions")


def _take(x: Any, indices: Any, axis: Any = None) -> Any:
    x, axis = (structural.reshape(x, -1), 0) if axis is None else (x, axis)
    taken = x[*[slice(None)] * checked_axis(axis, x.ndim), indices]
    return taken if np.ndim(indices) else taken.copy()  # an integer gives a view


def _allclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    """Every step keeps sparse operands sparse."""
    a, b = (ufuncs.multiply(with_repeats_summed(x), 1.0) for x in (a, b))
    excess = abs(a - b) - abs(b) * rtol
    is_far = (excess > atol) | (ufuncs.isnan(excess) & (a != b))
    is_close = reductions.count_nonzero(is_far != (ufuncs.isnan(a) & ufuncs.isnan(b)) if equal_nan else is_far) == 0
    return bool(is_close) if isinstance(is_close, np.bool_) else is_close


def _roll(x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return structural.reshape(_roll(_flat(x), shift, 0), x.shape)
    if np.ndim(shift) or np.ndim(axis):
        for own, number in np.broadcast(shift, axis):
            x = _roll(x, own, number)
        return x
    size = x.shape[checked_axis(axis, x.ndim)]
    return _take(x, (creation.arange(size) - shift) % size, axis)


def _repeat(x: Any, repeats: Any, axis: Any = None) -> Any:
    if np.ndim(repeats) and isinstance(repeats, Tracer):
        raise SparsaTypeError("the size of np.repeat's result cannot depend on traced counts")
    if not isinstance(repeats, Tracer) and np.any(np.less(repeats, 0)):
        raise SparsaValueError("repeats must not be negative")
    size = x.size if axis is None else x.shape[checked_axis(axis, x.ndim)]
    ids = np.repeat(np.arange(int(size)), repeats) if np.ndim(repeats) else creation.arange(size * repeats) // repeats
    return _take(x, ids, axis)


def _tile(x: Any, reps: Any) -> Any:
    counts = tuple(reps) if np.iterable(reps) else (reps,)
    x = _at_least(len(counts), x)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _take(x, creation.arange(x.shape[axis] * count) % x.shape[axis], axis)
    return x


def _einsum(*operands: Any, optimize: Any = True, dtype: Any = None) -> Any:
    spec, *arrays = operands
    return _in(dtype, products.einsum(spec, *(_in(dtype, x) for x in arrays)))


def _in(dtype: Any, x: Any) -> Any:
    return x if dtype is None else astype(x, dtype)


def _at_least(rank: int, x: Any) -> Any:
    x = _array(x)
    return x if x.ndim >= rank else structural.reshape(x, (*[1] * (rank - x.ndim), *x.shape))


def _hstack(arrays: Sequence[Any], dtype: Any = None) -> Any:
    arrays = [_at_least(1, x) for x in arrays]
    return _in(dtype, structural.concatenate(arrays, int(arrays[0].ndim > 1)))


def _column_stack(arrays: Sequence[Any]) -> Any:
    return structural.concatenate([x if np.ndim(x) > 1 else structural.reshape(x, (-1, 1)) for x in arrays], 1)


def _append(x: Any, values: Any, axis: Any = None) -> Any:
    return structural.concatenate([x, values], axis)


def _expand_dims(x: Any, axis: Any) -> Any:
    axes = tuple(axis) if np.iterable(axis) else (axis,)
    new = {checked_axis(number, x.ndim + len(axes)) for number in axes}
    if len(new) < len(axes):
        raise SparsaValueError(f"the axes {axes} name a dimension twice")
    return x[tuple(None if number in new else slice(None) for number in range(x.ndim + len(axes)))]


def _broadcast_to(x: Any, shape: Any) -> Any:
    if not _is_sparse(x):
        return creation.full(shape, x)
    sizes = tuple(shape) if np.iterable(shape) else (shape,)
    if x.ndim > len(sizes) or any(old != 1 and old != new for old, new in zip(x.shape[::-1], sizes[::-1])):
        raise SparsaValueError(f"the shape {x.shape} cannot be broadcast to {sizes}")
    return as_program(_stretched, [x, *sizes])


def _stretched(x: Any, *sizes: Any) -> Any:
    """Inside a program the ones are never stored."""
    product = x * creation.ones(sizes, bool)
    return product if product.is_sparse else keep(product, x.pattern)  # a single element multiplies as a number does


def _full_like(x: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    return creation.full(np.shape(x) if shape is None else shape, fill_value, x.dtype if dtype is None else dtype)


def _zeros_like(x: Any, dtype: Any = None, shape: Any = None) -> Any:
    """A sparse operand gives its pattern."""
    if shape is None and _is_sparse(x):
        return x.pattern.astype(x.dtype if dtype is None else dtype) * False
    return _full_like(x, 0, dtype, shape)


def _diag(x: Any, k: Any = 0) -> Any:
    if x.ndim != 1:
        return matrices.diagonal(x, k)
    if _is_sparse(x):
        raise SparsaTypeError("np.diag of a sparse vector would be a dense matrix; use sa.diags(v.to_numpy())")
    return diags(x, k, format="csr").toarray()


def _diff(x: Any, n: int = 1, axis: Any = -1) -> Any:
    if n < 0:
        raise SparsaValueError(f"the order of a difference cannot be {n}")
    before = [slice(None)] * checked_axis(axis, x.ndim)
    for _ in range(n):
        x = (ufuncs.not_equal if x.dtype == bool else ufuncs.subtract)(x[*before, 1:], x[*before, :-1])
    return x


def _split(x: Any, sections: Any, axis: Any = 0, *, evenly: bool = False) -> list[Any]:
    axis = checked_axis(axis, x.ndim)
    if not np.iterable(sections):
        if sections < 1 or (evenly and x.shape[axis] % sections):
            raise SparsaValueError(f"a size of {x.shape[axis]} does not split into {sections} equal parts")
        each, rest = divmod(x.shape[axis], sections)
        sections = [number * each + min(number, rest) for number in range(1, sections)]
    return [x[*[slice(None)] * axis, start:stop] for start, stop in zip([0, *sections], [*sections, None])]


def _inner(x: Any, y: Any) -> Any:
    return matrices.tensordot(x, y, (-1, -1)) if np.ndim(x) and np.ndim(y) else ufuncs.multiply(x, y)


def _flat(x: Any) -> Any:
    return structural.reshape(x, -1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "allclose": _allclose,
    "clip": _clip,
    "nan_to_num": _nan_to_num,
    "round": lambda x, decimals=0: x.round(decimals),
    "around": lambda x, decimals=0: x.round(decimals),
    "amax": reductions.max,
    "amin": reductions.min,
    "linalg.norm": _norm,
    "einsum": _einsum,
    "inner": _inner,
    "outer": lambda x, y: matrices.tensordot(_flat(x), _flat(y), 0),
    "vdot": lambda x, y: products.matmul(matrices.conjugated(_flat(x)), _flat(y)),
    "linalg.matmul": products.matmul,
    "take": _take,
    "roll": _roll,
    "repeat": _repeat,
    "tile": _tile,
    "diag": _diag,
    "diff": _diff,
    "reshape": lambda x, shape=None, order="C", copy=None: x.reshape(shape, order=order, copy=copy),
    "ravel": lambda x, order="C": x.reshape(-1, order=order),
    "matrix_transpose": lambda x: x.mT,
    "expand_dims": _expand_dims,
    "broadcast_to": _broadcast_to,
    "atleast_1d": lambda x: _at_least(1, x),
    "atleast_2d": lambda x: _at_least(2, x),
    "concatenate": lambda arrays, axis=0, dtype=None: _in(dtype, structural.concatenate(arrays, axis)),
    "stack": lambda arrays, axis=0, dtype=None: _in(dtype, structural.stack(arrays, axis)),
    "vstack": lambda arrays, dtype=None: _in(dtype, structural.concatenate([_at_least(2, x) for x in arrays])),
    "hstack": _hstack,
    "column_stack": _column_stack,
    "split": functools.partial(_split, evenly=True),
    "array_split": _split,
    "append": _append,
    "copy": lambda x: x.copy(),
    "astype": lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    "zeros_like": _zeros_like,
    "empty_like": _zeros_like,
    "ones_like": lambda x, dtype=None, shape=None: _full_like(x, 1, dtype, shape),
    "full_like": _full_like,
}
