"""`compute`: index notation as text."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sparsa.array.type_aliases import ArrayResult, ShapeLike, TensorLike
from sparsa.compiler.explanation import Explanation
from sparsa.compiler.formats.format import AnyFormat, as_format, is_dense
from sparsa.compiler.graph.contraction import flatten
from sparsa.compiler.graph.folding import Axes
from sparsa.compiler.graph.indirect import checked_subscript, scatter
from sparsa.compiler.notation import notation_parser as parser
from sparsa.compiler.notation.expressions import Access, Expression, Index, Reduce, cast, factors_of
from sparsa.compiler.notation.monoids import REDUCTIONS, SUM, Reduction
from sparsa.compiler.notation.promotion import promote, sum_dtype
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.schedule import Schedule, with_operand_names
from sparsa.dispatch.destinations import call_into
from sparsa.dispatch.dispatcher import call, explain_call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.ops import stencils
from sparsa.ops.dense_indexing import as_array
from sparsa.ops.elementwise import ELEMENTWISE
from sparsa.ops.products import MAXIMUM_OPERANDS, checked_format
from sparsa.ops.semirings import Arithmetic, Semiring, checked_semiring
from sparsa.tracing.terms import Term, apply_terms, literal, typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer


def compute(
    text: str,
    /,
    *,
    format: str | AnyFormat | None = None,
    schedule: Schedule | None = None,
    shape: ShapeLike | None = None,
    out: TensorLike | None = None,
    semiring: str | Semiring | None = None,
    **operands: TensorLike,
) -> ArrayResult:
    """Evaluates index notation, such as `compute("Y[i,k] = A[i,j] * X[j,k]", A=A, X=X)`.

    An index that is absent on the left is summed over the smallest subexpression that holds all its uses. `sum(j, e)`,
    `max(j, e, stored=True)` and so on name a reduction. A dense operand's subscript may be computed, as in the
    gather `W[ids[b],k]`. A sparse operand's may be affine, as in the stencil `V[x+a-1,c]`; outside its shape, it is
    absent.

    Parameters
    ----------
    text
        One assignment. `+=` adds to the operand that is named on the left, giving a new result, or else to `out`.
    format
        The result's format. By default it follows from the operands'.
    schedule
        The loops of the main kernel. By default the compiler chooses them.
    shape
        The result's shape, for indices that no operand gives a size.
    out
        Where to write the result, as for `matmul`.
    semiring
        As for `matmul`. Outside square brackets, `*` is then its product, and `+` and every sum are its sum.
    **operands
        The arrays and numbers, by their names in `text`.

    Returns
    -------
    ndarray or Tensor
        The value of the left side; `out`, if it is given.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.compute("y[i] = A[i,j] * x[j] + 1", A=A, x=np.array([1.0, 2, 3]))
    array([8., 7.])
    """
    static, arguments, names = _prepare(text, format, schedule, shape, out, semiring, operands)
    return (
        call(_compute, static, arguments, names) if out is None else call_into(out, _compute, static, arguments, names)
    )


def explain(
    text: str,
    /,
    *,
    format: str | AnyFormat | None = None,
    schedule: Schedule | None = None,
    shape: ShapeLike | None = None,
    target: str | None = None,
    semiring: str | Semiring | None = None,
    **operands: TensorLike,
) -> Explanation:
    """The formats, conversions, schedules and code that `compute` would use for these operands. Nothing runs.

    Parameters
    ----------
    text, format, schedule, shape, semiring
        As for `compute`.
    target
        An LLVM CPU name, such as "cascadelake", which needs no such hardware. By default this machine's.
    **operands
        As for `compute`.

    Returns
    -------
    Explanation
        Print it, or read its `kernels`, `conversions`, `loops`, `llvm` and `assembly`.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> explanation = sa.explain("y[i] = A[i,j] * x[j]", A=A, x=np.ones(3))
    >>> len(explanation.kernels), len(explanation.conversions)
    (1, 0)
    """
    return explain_call(_compute, *_prepare(text, format, schedule, shape, None, semiring, operands), target)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> tuple[parser.Assignment, tuple[str, ...]]:
    return parser.parse_assignment(text), tuple(parser.operands_of(text))


def _prepare(
    text: str, format: object, schedule: object, shape: Any, out: Any, semiring: object, operands: dict[str, Any]
) -> tuple[tuple[Any, ...], list[Any], tuple[str, ...]]:
    assignment, names = _parsed(text) if isinstance(text, str) else (parser.parse_assignment(text), ())
    if schedule is not None and not isinstance(schedule, Schedule):
        raise SparsaTypeError(f"schedule must be a Schedule, not {type(schedule).__name__}")
    target = assignment.target.name
    if len(operands) > len(names):  # a number in a subscript, such as the k of x[i+k]
        in_subscripts = parser.subscript_names(assignment.target, assignment.value)
        names += tuple(name for name in in_subscripts if name in operands and name not in names and name != target)
    if assignment.accumulates and target not in names and (target in operands or out is not None):
        names, operands = (*names, target), {target: out, **operands}
    if len(names) > MAXIMUM_OPERANDS:
        raise SparsaValueError(f"an expression takes at most {MAXIMUM_OPERANDS} operands, not {len(names)}")
    if missing := [name for name in names if name not in operands]:
        raise SparsaValueError(f"{missing[0]} is in the expression, but no operand of that name was given")
    if len(operands) > len(names):
        raise SparsaValueError(f"the operand {next(n for n in operands if n not in names)} is not in the expression")
    if shape is None and out is not None:
        shape = getattr(out, "shape", None)
    sizes = () if shape is None else tuple(shape) if np.iterable(shape) else (shape,)
    static = text, names, checked_format(format), schedule, shape is not None, checked_semiring(semiring)
    return static, [*(operands[name] for name in names), *sizes], names


def _compute(
    trace: Trace,
    text: str,
    names: Sequence[str],
    format: str | None,
    schedule: Schedule | None,
    has_shape: bool,
    semiring: Semiring | None,
    *arguments: Tracer,
) -> Tracer:
    assignment = _parsed(text)[0]
    target, operands = assignment.target, dict(zip(names, arguments))
    index_names = [n for n in parser.subscript_names(target, assignment.value) if n not in operands]
    reader = _Reader(trace, operands, index_names, Arithmetic(trace.graph, semiring) if semiring else None)
    for node in (
        *parser.nodes(assignment.value),
        *(n for s in target.subscripts for n in parser.nodes(s)),
    ):
        if isinstance(node, parser.Element):
            reader.note_sizes(node)
    adds_to_operand = assignment.accumulates and target.name in operands
    if adds_to_operand:
        reader.note_sizes(target)
    left = [subscript.name for subscript in target.subscripts if isinstance(subscript, parser.Name)]
    if len(set(left)) < len(target.subscripts):
        if format is not None or schedule is not None:
            raise SparsaValueError("a result with computed subscripts is dense, and takes no format or schedule")
        return _scatter(reader, assignment, arguments[len(names) :] if has_shape else None)
    if has_shape:
        reader.note_shape(left, arguments[len(names) :])
    scope = {name: reader.new_index(name) for name in left}
    term = reader.read_summed(assignment.value, scope)
    if adds_to_operand:
        term = reader.apply("add", [reader.read(target, scope), term])
    wanted = None if format is None else as_format(format, len(left))
    if reader.semiring and wanted and is_dense(wanted):
        term = reader.semiring.dense(term)
    if reader.has_stencil:
        if schedule is not None:
            raise SparsaValueError("a stencil's loops run over its neighbour map, so it takes no schedule")
        written, term = term.expression, reader.resolved(term, [*scope.values()])
        if wanted is None and (result := stencils.whole_tensor(term.expression, [*scope.values()])):
            if not (trace.root.tape and trace.root.tape.grad_mode is False):
                trace.graph.known["stencil", result] = tuple(scope.values()), written  # for `stencils.sampled`
            return TensorTracer(trace, result, term.kind)
    name, schedule = (target.name, None) if schedule is None else _in_traced_names(reader, target.name, schedule)
    return trace.define(list(scope.values()), term, name, wanted, schedule)


def _in_traced_names(reader: _Reader, target: str, schedule: Schedule) -> tuple[str, Schedule]:
    """The result's name, and the schedule. In a traced function, operands have names already, which also serve."""
    known = {name: value.operand.name for name, value in reader.operands.items() if isinstance(value, TensorTracer)}
    is_taken = any(theirs == target != name for name, theirs in known.items())  # as by an earlier result
    result = reader.trace.graph.fresh_name() if is_taken else target
    names = {name: theirs for name, theirs in known.items() if name not in known.values()}
    return result, with_operand_names(schedule, {**names, target: result})


def _scatter(reader: _Reader, assignment: parser.Assignment, shape: Sequence[Tracer] | None) -> Tracer:
    trace, target = reader.trace, assignment.target
    if not assignment.accumulates:
        raise SparsaValueError(
            f"the subscripts of the result {target.name} must be distinct index names, or else write +="
        )
    initial = reader.operands.get(target.name)
    if initial is None and (shape is None or len(shape) != len(target.subscripts)):
        raise SparsaValueError(f"pass the array {target.name} to add to, or shape= with {len(target.subscripts)} sizes")
    sizes = initial.sizes if initial is not None else [size.as_size("each size in shape") for size in shape or ()]
    for subscript, size in zip(target.subscripts, sizes):
        if isinstance(subscript, parser.Name):
            reader.note(subscript.name, size, "the result")
    scope = {name: reader.new_index(name) for name in parser.subscript_names(target) if name in reader.index_names}
    subscripts = [reader.subscript(subscript, size, scope) for subscript, size in zip(target.subscripts, sizes)]
    term = reader.resolved(reader.read_summed(assignment.value, scope))
    summed: tuple[Index, ...] = ()
    monoid, term = (reader.semiring.monoid, reader.semiring.summand(term)) if reader.semiring else (SUM, term)
    value = flatten(
        term.expression
        if initial is None
        else term.as_type(promote(initial.dtype, initial.dtype if term.kind is None else term.kind))
    )
    if isinstance(value, Reduce) and value.monoid is monoid:
        summed, value = value.indices, value.body
    added = TensorTracer(
        trace, scatter(trace.graph, sizes, subscripts, [*scope.values(), *summed], value, monoid, target.name)
    )
    return added if initial is None else trace.lift(ELEMENTWISE[monoid.combine.name](initial, added))


class _Reader:
    def __init__(
        self, trace: Trace, operands: Mapping[str, Tracer], index_names: Sequence[str], semiring: Arithmetic | None
    ) -> None:
        self.trace, self.operands, self.index_names, self.semiring = trace, operands, index_names, semiring
        self.sizes: dict[str, tuple[Size, str]] = {}
        self.shifted_sizes: dict[str, Size] = {}  # of the sparse dimensions along which an index is only shifted
        self.has_stencil = False
        self.masks: list[Access] = []  # the sparse factors around what is being read

    def note(self, name: str, size: Size, owner: str) -> None:
        known, first_owner = self.sizes.setdefault(name, (size, owner))
        if known.example != size.example:
            raise SparsaValueError(
                f"index {name!r} is {known.example} long in {first_owner}, and {size.example} in {owner}"
            )
        known.unify(size)

    def note_sizes(self, element: parser.Element) -> None:
        operand = self.operands[element.name]
        if operand.ndim != len(element.subscripts):
            raise SparsaValueError(
                f"{element.name} is written with {len(element.subscripts)} indices, "
                f"and its shape is {operand.example_shape}"
            )
        for subscript, size in zip(element.subscripts, operand.sizes):
            if isinstance(subscript, parser.Name) and subscript.name in self.index_names:
                self.note(subscript.name, size, f"{element.name}, of shape {operand.example_shape}")
            elif operand.is_sparse:
                for name in _added_names(subscript):
                    self.shifted_sizes.setdefault(name, size)

    def note_shape(self, left: Sequence[str], shape: Sequence[Tracer]) -> None:
        if len(shape) != len(left):
            raise SparsaValueError(f"the result has {len(left)} indices, and shape or out has {len(shape)} dimensions")
        for name, size in zip(left, shape):
            self.note(name, size.as_size("each size in shape"), "the given shape or out")

    def new_index(self, name: str) -> Index:
        if name not in self.sizes and name not in self.shifted_sizes:
            raise SparsaValueError(f"no operand gives the length of index {name!r}; pass the result's shape=")
        return Index(name, self.sizes[name][0] if name in self.sizes else self.shifted_sizes[name])

    def resolved(self, term: Term, order: Sequence[Index] = ()) -> Term:
        """With only index names on its sparse operands."""
        if not (self.has_stencil and stencils.has_shifts(term.expression)):
            return term
        return typed(stencils.resolved(self.trace.graph, term.expression, order, self.masks), term.kind is None)

    def unbound(self, node: parser.Syntax, scope: Mapping[str, Index]) -> list[str]:
        if isinstance(node, parser.Name):
            return [node.name] if node.name in self.index_names and node.name not in scope else []
        bound = node.indices if isinstance(node, parser.Reduction) else ()
        return list(
            dict.fromkeys(n for part in parser.parts(node) for n in self.unbound(part, scope) if n not in bound)
        )

    def read_summed(self, node: parser.Syntax, scope: Mapping[str, Index]) -> Term:
        """Sums here over the indices whose uses no single part of this node holds."""
        parts = () if isinstance(node, parser.Element) else parser.parts(node)
        uses = [self.unbound(part, scope) for part in parts]
        here = [name for name in self.unbound(node, scope) if sum(name in used for used in uses) != 1]
        if not here:
            return self.read(node, scope)
        summed = {name: self.new_index(name) for name in here}
        return self.total(tuple(summed.values()), self.read(node, {**scope, **summed}))

    def total(self, indices: tuple[Index, ...], term: Term) -> Term:
        """Small integers and booleans that are not multiplied are counted in 64 bits, as `sum` does."""
        if self.semiring:
            return self.semiring.total(indices, term)
        body = term.expression
        if body.dtype.itemsize < 4 and len(factors_of(body)) == 1:
            body = cast(body, sum_dtype(body.dtype))
        return typed(Reduce(SUM, indices, body), term.kind is None)

    def apply(self, function: str, terms: Sequence[Term]) -> Term:
        return self.semiring.apply(function, terms) if self.semiring else apply_terms(function, terms)

    def read(self, node: parser.Syntax, scope: Mapping[str, Index]) -> Term:
        match node:
            case parser.Constant(value):
                return literal(value)
            case parser.Name(name) if name in scope:
                return Term(int, typed(scope[name]).as_type)
            case parser.Name(name):
                self.note_sizes(parser.Element(name, ()))
                return self.operands[name].at(())
            case parser.Element(name, subscripts):
                operand = self.operands[name]
                if operand.is_sparse:
                    term = operand.at([self.shift(name, subscript, scope) for subscript in subscripts])
                    return self.with_own_entries(term) if self.semiring else term
                if not all(isinstance(subscript, parser.Name) for subscript in subscripts):
                    operand = as_array(self.trace, operand)
                return operand.at([self.subscript(*pair, scope) for pair in zip(subscripts, operand.sizes)])
            case parser.Call(function, operands):
                outer = self.masks
                self.masks = [*outer, *self.sparse_factors(node, scope)]
                terms = [self.read_summed(operand, scope) for operand in operands]
                self.masks = outer
                return self.apply(function, terms)
            case parser.Reduction(kind, names, body, stored, numbers):
                if clash := next((name for name in names if name in scope), None):
                    raise SparsaValueError(f"index {clash!r} is reduced by {kind}(...), and is also used outside it")
                indices = {name: self.new_index(name) for name in names}
                term = self.read_summed(body, {**scope, **indices})
                given = {name: self.read_summed(number, scope) for name, number in numbers}
                if kind == "sum":
                    term = self.total(tuple(indices.values()), term)
                    return self.apply("add", [term, *given.values()]) if given else term
                term = self.semiring.as_operand(term) if self.semiring else term
                return typed(self.reduced(REDUCTIONS[kind], [*indices.values()], term, stored, given))

    def sparse_factors(self, node: parser.Syntax, scope: Mapping[str, Index]) -> Iterator[Access]:
        match node:
            case parser.Call("multiply", operands):
                yield from (factor for operand in operands for factor in self.sparse_factors(operand, scope))
            case parser.Element(name, subscripts) if isinstance(operand := self.operands[name], TensorTracer):
                own = [scope[s.name] for s in subscripts if isinstance(s, parser.Name) and s.name in scope]
                if operand.is_sparse and len(own) == len(subscripts):
                    yield Access(operand.operand, tuple(own))

    def with_own_entries(self, term: Term) -> Term:
        """As `resolved`, but with none added by the masks, for whoever takes only the stored ones."""
        masks, self.masks = self.masks, []
        term, self.masks = self.resolved(term), masks
        return term

    def reduced(
        self, reduction: Reduction, indices: Sequence[Index], term: Term, stored: bool, numbers: Mapping[str, Term]
    ) -> Expression:
        graph, given = self.trace.graph, {name: self.resolved(number).as_type for name, number in numbers.items()}

        def fold(body: Expression) -> Expression:
            return Axes(graph, indices, stored).reduce(reduction, body, None, **given)

        if stored:
            return fold(self.with_own_entries(term).expression)
        if self.has_stencil and reduction.vanishes and not given and stencils.has_shifts(term.expression):
            if (pooled := stencils.folded(graph, indices, term.expression, fold, self.masks)) is not None:
                return pooled
        return fold(self.resolved(term).expression)

    def shift(self, name: str, node: parser.Syntax, scope: Mapping[str, Index]) -> Expression:
        if isinstance(node, parser.Name) and node.name in scope:
            return scope[node.name]
        self.has_stencil = True
        return stencils.checked_shift(name, self.read_subscript(node, scope).expression)

    def subscript(self, node: parser.Syntax, size: Size, scope: Mapping[str, Index]) -> Expression:
        if isinstance(node, parser.Name) and node.name in scope:
            return scope[node.name]
        value = self.with_own_entries(self.read_subscript(node, scope))
        return checked_subscript(self.trace.graph, value.expression, size)

    def read_subscript(self, node: parser.Syntax, scope: Mapping[str, Index]) -> Term:
        """In ordinary arithmetic, and under no mask, since every value of a subscript is checked."""
        outer, self.masks, self.semiring = (self.masks, self.semiring), [], None
        term = self.read(node, scope)
        self.masks, self.semiring = outer
        return term


def _added_names(subscript: parser.Syntax) -> Iterator[str]:
    """The first name in a sum, such as the `x` of `x + a - 1` or of `(x + 1) % n`."""
    match subscript:
        case parser.Name(name):
            yield name
        case parser.Call("add" | "subtract" | "remainder" as function, (left, right)):
            yield from _added_names(right if function == "add" and isinstance(left, parser.Constant) else left)
