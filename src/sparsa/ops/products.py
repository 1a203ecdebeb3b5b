"""`einsum` and `matmul`."""

from __future__ import annotations

import functools
import string
from collections.abc import Hashable, Sequence

import numpy as np

from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.formats.format import AnyFormat, Composite, Format, as_format, is_dense
from sparsa.compiler.notation.expressions import DType, Index, product_of, total
from sparsa.compiler.notation.functions import FUNCTIONS
from sparsa.compiler.notation.promotion import is_byte, promote
from sparsa.dispatch.destinations import call_into
from sparsa.dispatch.dispatcher import LOWER_PRECISION, call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops.sampling import with_presence
from sparsa.ops.semirings import Arithmetic, Semiring, checked_semiring
from sparsa.tracing.terms import Term, kinds_of, typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import Tracer

MAXIMUM_OPERANDS = 32


def einsum(
    spec: str,
    *operands: TensorLike,
    format: str | AnyFormat | None = None,
    out: TensorLike | None = None,
    optimize: bool | str | Sequence[object] = True,
    semiring: str | Semiring | None = None,
) -> ArrayResult:
    """Einstein summation, as in NumPy, for any mix of formats.

    A result with a sparse operand's indices has its pattern, so `"ij,id,jd->ij"` is a sampled product (SDDMM).

    Parameters
    ----------
    spec
        The subscripts, such as "ij,jk->ik". They may have `...`, repeated indices or an implicit result.
    *operands
        One for each term of `spec`, and at most 32.
    format
        The result's format. By default it follows from the operands'.
    out
        Where to write the result, as for `matmul`.
    optimize
        Accepted as in NumPy, and ignored: partial products are always ordered to keep them small.
    semiring
        As for `matmul`. Its product takes the operands from left to right.

    Returns
    -------
    ndarray or Tensor

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.einsum("ij,id,jd->ij", A, np.ones((2, 4)), np.ones((3, 4))).to_numpy()
    array([[ 4.,  0.,  8.],
           [ 0., 12.,  0.]])
    """
    if not isinstance(spec, str):
        raise SparsaTypeError(f"einsum takes subscripts such as 'ij,jk->ik' first, not {type(spec).__name__}")
    if not 0 < len(operands) <= MAXIMUM_OPERANDS:
        raise SparsaValueError(f"einsum takes 1 to {MAXIMUM_OPERANDS} operands, not {len(operands)}")
    static = spec, checked_format(format), checked_semiring(semiring)
    return call(_einsum, static, operands) if out is None else call_into(out, _einsum, static, operands, ())


def matmul(
    a: TensorLike, b: TensorLike, out: TensorLike | None = None, *, semiring: str | Semiring | None = None
) -> ArrayResult:
    """The matrix product, as in NumPy, for any mix of formats: SpMV, SpMM, SpGEMM or a dense product.

    An absent entry contributes nothing, even against infinity or NaN.

    Parameters
    ----------
    a, b
        Vectors, matrices or batches of matrices, whose batch dimensions broadcast.
    out
        Where to write the result. It must have the result's shape, and a dtype that holds it without loss. A sparse
        `out` must also have its format and pattern.
    semiring
        Another sum and product: a `Semiring`, or a name such as "min_plus", "max_plus", "max_times" or "or_and". A
        dense result holds the sum's identity where there was no term.

    Returns
    -------
    ndarray or Tensor
        A product of two matrices is sparse only if both are.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.matmul(A, np.ones((3, 2)))
    array([[3., 3.],
           [3., 3.]])
    >>> sa.matmul(A, np.array([5.0, 0, 1]), semiring="min_plus")
    array([3., 3.])
    """
    static = (None if semiring is None else checked_semiring(semiring),)
    return call(_matmul, static, (a, b), "ab") if out is None else call_into(out, _matmul, static, (a, b), "ab")


def checked_format(format: object) -> str | None:
    """A format as text, which unlike a `Format` of open rank is safe as a key."""
    if format is None:
        return None
    if not isinstance(format, str | Format | Composite):
        raise SparsaTypeError(f"a format is a Format, its text or its name, not {type(format).__name__}")
    return str(format)


def _matmul(trace: Trace, semiring: Semiring | None, a: Tracer, b: Tracer) -> Tracer:
    for operand in a, b:
        if not operand.ndim:
            raise SparsaValueError(
                f"matmul: {operand.name} is a scalar. Scalar operands are not allowed; multiply with * instead"
            )
    inner = a.sizes[-1], b.sizes[-min(2, b.ndim)]
    shapes = f"{a.name} has shape {a.example_shape} and {b.name} has shape {b.example_shape}"
    if inner[0].example != inner[1].example:
        raise SparsaValueError(
            f"matmul: dimension mismatch with signature (n,k),(k,m)->(n,m): {shapes}, so the summed dimension k is "
            f"{inner[0].example} in one and {inner[1].example} in the other"
        )
    if any(1 not in pair and pair[0] != pair[1] for pair in zip(a.example_shape[-3::-1], b.example_shape[-3::-1])):
        raise SparsaValueError(f"matmul: Batch dimensions are not broadcastable: {shapes}")
    rows, columns = ["i"] * (a.ndim > 1), ["k"] * (b.ndim > 1)
    left, right, batch = (_batch_labels(rank - 2) for rank in (a.ndim, b.ndim, max(a.ndim, b.ndim)))
    labels = [[*left, *rows, "j"], [*right, "j", *columns]]
    return _contract(trace, [a, b], labels, [*batch, *rows, *columns], None, semiring)


def _batch_labels(count: int) -> list[str]:
    return [f"batch{number}" for number in reversed(range(count))]


def _einsum(trace: Trace, spec: str, format: str | None, semiring: Semiring | None, *operands: Tracer) -> Tracer:
    inputs, arrow, output = "".join(spec.split()).partition("->")
    terms = inputs.split(",")
    if len(terms) != len(operands):
        raise SparsaValueError(f"einsum: {spec!r} has {len(terms)} terms, and {len(operands)} operands were given")
    labels = [_labels(spec, term, operand) for term, operand in zip(terms, operands)]
    used = [label for term in labels for label in term]
    batch = _batch_labels(len({label for label in used if len(label) > 1}))
    if not arrow:
        implicit = sorted(c for c in used if len(c) == used.count(c) == 1)
        return _contract(trace, operands, labels, batch + implicit, format, semiring)
    before, ellipsis, after = _letters(spec, output)
    result = [*before, *(batch if ellipsis else ()), *after]
    if batch and not ellipsis:
        raise SparsaValueError(f"einsum: the operands of {spec!r} have dimensions under '...', so the result needs it")
    for label in result:
        if label not in used or result.count(label) > 1:
            cause = "is in no operand" if label not in used else "is repeated"
            raise SparsaValueError(f"einsum: in {spec!r}, the result's index {label!r} {cause}")
    return _contract(trace, operands, labels, result, format, semiring)


def _letters(spec: str, term: str) -> tuple[str, str, str]:
    before, ellipsis, after = term.partition("...")
    if stray := next((character for character in before + after if character not in string.ascii_letters), None):
        raise SparsaValueError(f"einsum: {spec!r} has {stray!r} where an index letter should be")
    return before, ellipsis, after


def _labels(spec: str, term: str, operand: Tracer) -> list[str]:
    before, ellipsis, after = _letters(spec, term)
    spare = operand.ndim - len(before) - len(after)
    if spare < 0 or (spare and not ellipsis):
        raise SparsaValueError(f"einsum: {term!r} does not fit {operand.name}, whose shape is {operand.example_shape}")
    return [*before, *_batch_labels(spare), *after]


def _product_dtype(terms: Sequence[Term]) -> DType:
    """The first two arrays multiply as in `a * b * c`. Two 8-bit factors in any places give at least int32."""
    kinds = kinds_of(terms)
    first = [kind for kind in kinds if isinstance(kind, np.dtype)][:2]
    dtype = promote(FUNCTIONS["multiply"].signature(*first)[1], *kinds) if len(first) == 2 else promote(*kinds)
    could_wrap = dtype.kind in "iu" and dtype.itemsize < 4 and sum(is_byte(term.kind) for term in terms) > 1
    return np.dtype(np.int32) if could_wrap else dtype


def _contract(
    trace: Trace,
    operands: Sequence[Tracer],
    labels: Sequence[Sequence[str]],
    result: Sequence[str],
    format: str | None,
    semiring: Semiring | None,
) -> Tracer:
    indices: dict[Hashable, Index] = {}
    owners: dict[Hashable, Tracer] = {}
    for operand, own in zip(operands, labels):
        for label, size in zip(own, operand.sizes):
            known = indices[label].extent.example if label in indices else None
            if (
                known is not None
                and known != size.example
                and (1 not in (known, size.example) or owners[label] is operand)
            ):
                raise SparsaValueError(
                    f"index {label!r} is {known} long in {owners[label].name}, of shape {owners[label].example_shape}, "
                    f"and {size.example} long in {operand.name}, of shape {operand.example_shape}"
                )
            if known is None or (known == 1 and size.example != 1):
                indices[label], owners[label] = Index(label, size), operand
    terms = [operand.broadcast_at([indices[label] for label in own]) for operand, own in zip(operands, labels)]
    summed = tuple(index for label, index in indices.items() if label not in result)
    wanted = None if format is None else as_format(format, len(result))
    if semiring is None:
        dtype = _product_dtype(terms)
        value = total(summed, product_of([term.as_type(dtype) for term in terms]))
        term = typed(value, all(term.kind is None for term in terms) and not summed)
    else:
        terms = [
            with_presence(trace, operand, term, [indices[label] for label in dict.fromkeys(own)])
            for operand, term, own in zip(operands, terms, labels)
        ]
        arithmetic = Arithmetic(trace.graph, semiring)
        term = arithmetic.total(summed, functools.reduce(arithmetic.multiply, terms))
        term = arithmetic.dense(term) if wanted and is_dense(wanted) else term
    return trace.define([indices[label] for label in result], term, format=wanted)


LOWER_PRECISION.update((_einsum, _matmul))
