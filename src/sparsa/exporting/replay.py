"""Traces a stored program. Its steps go through the same builders as a user's operators, and nothing is taken on trust.

So formats, loop orders and shared patterns are derived and never read, and a loaded function is an operator like any
other: it fuses with its caller's work, and has gradients.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsa.compiler.formats.format import AnyFormat, as_format, dense_format, is_dense, parts_of, require_shape
from sparsa.compiler.graph import graph_builder, grouping, keep_node, places, views
from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.format_changes import convert, decide_widths
from sparsa.compiler.graph.indirect import checked_subscript, scatter
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.notation import expressions
from sparsa.compiler.notation.expressions import INDEX_DTYPE, Access, DType, Expression, Operand, everywhere
from sparsa.compiler.notation.keep_functions import Selection
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.presence import deciding_depth, masked
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.schedule import Schedule, with_operand_names
from sparsa.errors import SparsaValueError
from sparsa.exporting import schema
from sparsa.exporting.constants import read_constants
from sparsa.exporting.container import ArrayReader
from sparsa.exporting.nested_values import Parameters, leaf_count, read_tree
from sparsa.exporting.schema import count, item, named, require, typed
from sparsa.exporting.signature import Input
from sparsa.exporting.stored_expressions import Reader, monoid_for
from sparsa.exporting.stored_sizes import Sizes
from sparsa.tracing.guard_evaluation import SIZE_OPERATIONS
from sparsa.tracing.number_tracers import NumberTracer, decide
from sparsa.tracing.trace import MAXIMUM_RESULT_RANK, Trace
from sparsa.tracing.tracer import TensorTracer, Tracer
from sparsa.transforms import scan_node
from sparsa.transforms.cond import add_cond

Step = dict[str, Any]
_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)
_SIZE_FUNCTIONS = {name: name for name in SIZE_OPERATIONS}


class StoredProgram:
    """A file's function, with its constants."""

    def __init__(self, description: Any, arrays: ArrayReader, is_trusted: bool = False) -> None:
        self.inputs = [*map(Input.read, typed(description["inputs"], list))]
        self.parameters, self.results = Parameters(description), read_tree(description["results"])
        self.constants = read_constants(description["constants"], arrays, is_trusted)
        self.constant_names = [schema.label(record["name"]) for record in description["constants"]]
        self.program = description["program"]
        require(sum(map(leaf_count, self.parameters.trees)) == len(self.inputs), "inputs are missing")
        require(leaf_count(self.results) == len(self.program["outputs"]), "outputs are missing")

    def placeholders(self, trace: Trace) -> list[Tracer]:
        """Tracers for arguments like the example, which take no memory."""
        made: list[Tracer] = []
        for own in self.inputs:
            if not own.shape:
                made.append(trace.argument(own.name, own.example_number))
                continue
            shape = tuple(Size(count(size, schema.LARGEST_SIZE)) for size in own.example)
            operand = expressions.array_operand(own.name, own.dtype, shape)
            if own.format is not None:
                sized = decide_widths(trace.graph, own.format, shape)
                operand = replace(operand, format=sized, structure=expressions.Structure(), has_values=own.has_values)
            made.append(TensorTracer(trace, trace.add_input(operand)))
        return made

    def check(self) -> None:
        """Raises unless every step is well formed. Nothing is compiled or run."""
        with Trace(Graph(example_arguments=[])).active() as trace:
            replay(trace, self, *self.placeholders(trace))


def replay(trace: Trace, stored: StoredProgram, *arguments: Tracer) -> tuple[Tracer, ...]:
    """The operator that gives the program's outputs."""
    player = _Player(trace, stored.inputs, arguments)
    for number, (constant, name) in enumerate(zip(stored.constants, stored.constant_names), len(arguments)):
        operand = player.values[number] = trace.tensor_of(trace.lift(constant, name)).operand
        for size in operand.shape:
            size.specialize()
    outputs = player.run(stored.program)
    return tuple(TensorTracer(trace, operand, operand.dtype if operand.has_values else None) for operand in outputs)


def _require_room(graph: Graph, format: AnyFormat, shape: Sequence[Size]) -> None:
    """Later calls are held to sizes that narrow coordinates can count to."""
    require_shape(format, [size.example for size in shape])
    for part in parts_of(format):
        for coordinate, level in zip(part.coordinates, part.levels):
            if level.index not in (None, 64):
                for size in (shape[dimension] for dimension in coordinate.base.dimensions):
                    graph.is_at_most(size, max(size.example, 2 ** (level.index - 1) // len(shape)))


def _in_format(graph: Graph, operand: Operand, format: AnyFormat) -> Operand:
    """Later steps may read its values in storage order."""
    _require_room(graph, format, operand.shape)
    is_same = operand.structure is not None and operand.format == decide_widths(graph, format, operand.shape)
    return operand if is_same else convert(graph, operand, format)


class _Player:
    def __init__(self, trace: Trace, inputs: Sequence[Input], arguments: Sequence[Tracer]) -> None:
        self.graph, self._top, self.sizes = trace.graph, trace.graph, Sizes(trace)
        self.values: dict[int, Operand] = {}
        self._numbers: dict[int, Tracer] = {}
        for number, (own, given) in enumerate(zip(inputs, arguments, strict=True)):
            if not own.shape and not given.ndim:
                own.require_number(given.dtype)
                if own.fixed is not None and decide(trace, own.fixed.__eq__, given) is not True:
                    raise SparsaValueError(
                        f"{own.name} is fixed at {own.fixed}, and cannot be another or a traced value"
                    )
                self._numbers[number] = given
                continue
            operand = trace.tensor_of(given).operand
            own.require_type(operand.dtype, given.ndim, operand.is_sparse, operand.has_values or not operand.is_sparse)
            for axis, (name, size) in enumerate(zip(own.shape, operand.shape)):
                self.sizes.texts[size] = f"{own.name}.shape[{axis}]"
                self.sizes.bind(name, size)
            if own.format is not None and not is_dense(own.format):
                operand = _in_format(self.graph, operand, own.format)
            self.values[number] = operand if operand.is_sparse or not operand.structure else self._packed(operand)

    def run(self, program: Any) -> list[Operand]:
        for step in typed(program["steps"], list):
            self._name(step.get("results", []), named(_STEPS, step["op"], "step")(self, step))
        return self._all(program["outputs"])

    def _name(self, numbers: Any, operands: Sequence[Operand]) -> None:
        for number, operand in zip(typed(numbers, list), operands, strict=True):
            require(count(number) not in self.values, "a value is made twice")
            self.values[number] = operand

    def _value(self, number: Any) -> Operand:
        require(count(number) in self.values, "a value is read before it is made")
        return self.values[number]

    def _all(self, numbers: Any) -> list[Operand]:
        return [*map(self._value, typed(numbers, list))]

    def _packed(self, operand: Operand) -> Operand:
        require(not operand.is_sparse, "a sparse tensor stands where an array must")
        return views.densified(self.graph, operand)

    def _scalar(self, operand: Operand, kinds: str) -> Operand:
        require(not operand.shape and operand.dtype.kind in kinds, "a step needs one number of another type")
        return self._packed(operand)

    def _ids(self, number: Any) -> Operand:
        operand = self._packed(self._value(number))
        require(len(operand.shape) == 1 and operand.dtype.kind in "iu", "a step needs a vector of integers")
        return operand

    def _alike(self, one: Sequence[Size], other: Sequence[Size]) -> None:
        require(len(one) == len(other), "two values must have one rank")
        for pair in zip(one, other):
            self.sizes.equate(*pair)

    def _shape(self, step: Step) -> list[Size]:
        require(len(typed(step["shape"], list)) <= MAXIMUM_RESULT_RANK, "a value has too many dimensions")
        return [*map(self.sizes.extent, step["shape"])]

    def _argument(self, number: Any, dtype: DType) -> Expression:
        return self._numbers[count(number)].at(()).as_type(dtype)

    def _reader(self, declared: Any) -> Reader:
        return Reader(self.graph, self.sizes, declared, self._value, self._argument)

    # Steps on sizes. They stand only at the top, since what a body finds is forgotten after it.

    def _bind(self, step: Step, size: Size) -> list[Operand]:
        require(self.graph is self._top, "a size is found inside a loop or a branch")
        self.sizes.bind(step["size"], size)
        return []

    def size(self, step: Step) -> list[Operand]:
        left, right = (self.sizes[name] for name in typed(step["of"], list))
        return self._bind(step, self.sizes.derived(named(_SIZE_FUNCTIONS, step["function"], "function"), left, right))

    def argument_size(self, step: Step) -> list[Operand]:
        given = self._numbers[count(step["of"])]
        is_known = isinstance(given, NumberTracer) and given.is_integer
        return self._bind(step, given.symbol() if is_known else given.as_size(given.name))  # type: ignore[attr-defined]

    def positions(self, step: Step) -> list[Operand]:
        return self._bind(step, self.sizes.positions(self._value(step["of"]), count(step["example"], 2**40)))

    def limit(self, step: Step) -> list[Operand]:
        least, most = (schema.number_from(step[key], INDEX_DTYPE) for key in ("least", "most"))
        self.sizes.limit(self.sizes[step["size"]], typed(least, int), typed(most, int))
        return []

    # Steps on values

    def compute(self, step: Step) -> list[Operand]:
        graph, reader, name = self.graph, self._reader(step["indices"]), schema.label(step["name"])
        own = reader.indices[: count(step["rank"], len(reader.indices))]
        value = reader.expression(step["value"], own)
        schedule = None
        if "schedule" in step:
            names = {known: self._value(number).name for known, number in step["names"].items()}
            schedule = with_operand_names(Schedule.from_json(json.dumps(step["schedule"])), names)
        if "format" in step:
            format = as_format(typed(step["format"], str), len(own))
            require(own and not is_dense(format), "a sparse result has a dense format")
            _require_room(graph, format, [index.extent for index in own])
            result = _in_format(graph, graph_builder.define_sparse(graph, own, value, name, format, schedule), format)
        else:
            plain = dense_format(range(len(own)))
            result = graph_builder.define(graph, own, value, name=name, format=plain, schedule=schedule)
        return [views.copy(graph, result, differentiable=False) if step.get("stops_gradient") else result]

    def cumsum(self, step: Step) -> list[Operand]:
        reader = self._reader(step["indices"])
        term = reader.expression(step["value"], own := reader.indices)
        has_patterns = any(access.operand.structure for access in expressions.accesses(term))
        require(not has_patterns and not expressions.outer_reductions(term), "a running sum's terms are not plain")
        value = expressions.apply("add", expressions.Previous(term.dtype, item(own, step["axis"])), term)
        return [graph_builder.define(self.graph, own, value, name=schema.label(step["name"]))]

    def scatter(self, step: Step) -> list[Operand]:
        reader, shape = self._reader(step["indices"]), self._shape(step)
        at = (reader.expression(own, reader.indices, in_subscript=True) for own in typed(step["at"], list))
        subscripts = [reader.in_range(*pair) for pair in zip(at, shape, strict=True)]
        value = reader.expression(step["value"], reader.indices)
        monoid = monoid_for(step["fold"], value.dtype)
        return [scatter(self.graph, shape, subscripts, reader.indices, value, monoid, schema.label(step["name"]))]

    def keep(self, step: Step) -> list[Operand]:
        reader = self._reader(step["indices"])
        own, order = reader.indices, [item(reader.indices, number) for number in step["order"]]
        require(own and len(order) == len(set(order)) == len(own), "a selection's order is no permutation")
        value, k = reader.expression(step["value"], own), step["top"]
        condition = None if step["where"] is None else reader.expression(step["where"], own)
        k = None if k is None else self.sizes.derived("minimum", self.sizes.extent(k), order[-1].extent)
        selection = Selection(value, condition, k, typed(step["takes_absent"], bool))
        require((condition is None or condition.dtype == _BOOL) and (condition or k), "a selection has no condition")
        require(k or not selection.takes_absent, "only the largest entries can be absent ones")
        require(not expressions.outer_reductions(selection.expression), "a selection has a reduction")
        kept = keep_node.keep(self.graph, own, selection, order)
        return [_in_format(self.graph, kept, as_format(typed(step["format"], str), len(own)))]

    def check(self, step: Step) -> list[Operand]:
        reader = self._reader(step["indices"])
        subscript = reader.expression(step["value"], reader.indices, in_subscript=True)
        checked_subscript(self.graph, subscript, self.sizes.extent(step["size"]))
        return []

    def convert(self, step: Step) -> list[Operand]:
        source = self._value(step["of"])
        format = as_format(typed(step["format"], str), len(source.shape))
        _require_room(self.graph, format, source.shape)
        require(source.shape, "a number has no format")
        return [convert(self.graph, source, format)]

    def reshape(self, step: Step) -> list[Operand]:
        source, shape = self._value(step["of"]), self._shape(step)
        source = source if source.is_sparse else self._packed(source)
        self.sizes.equate(self.sizes.value_count(source), self.sizes.product(shape))
        return [views.reshaped(self.graph, source, shape)]

    def with_values(self, step: Step) -> list[Operand]:
        graph, owner = self.graph, self._value(step["pattern"])
        reader = self._reader([["i", size] for size in typed(step["shape"], list)])
        own = [item(reader.indices, axis) for axis in step["axes"]]
        require(owner.is_sparse and len(set(own)) == len(own), "values are put on what is no pattern")
        marks = masked(reader.access(owner, own), expressions.Number(_BOOL, True))
        like = graph_builder.define(graph, reader.indices, marks)
        format = decide_widths(graph, as_format(typed(step["format"], str), len(like.shape)), like.shape)
        require(like.pattern_owner and like.format == format, "a pattern has another format than its values")
        if step["values"] is None:
            return [views.on_pattern(graph, owner, like, has_values=False)]
        values = self._value(step["values"])
        values = values if values.is_sparse else self._packed(values)
        self.sizes.equate(self.sizes.value_count(like), self.sizes.value_count(values))
        return [views.on_pattern(graph, values if values.has_values else views.copy(graph, values), like)]

    def concatenate(self, step: Step) -> list[Operand]:
        first, *others = pieces = [*map(self._packed, self._all(step["of"]))]
        length = first.shape[axis := count(step.get("axis", 0), len(first.shape) - 1)]
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for piece in others:
            require(piece.dtype == first.dtype, "the pieces of a concatenation differ")
            self._alike((*before, piece.shape[axis], *after), piece.shape)
            length = self.sizes.limit(self.sizes.derived("add", length, piece.shape[axis]), 0, schema.LARGEST_SIZE)
        result = expressions.array_operand(self.graph.fresh_name(), first.dtype, (*before, length, *after))
        self.graph.nodes.append(views.Concatenate(result, tuple(pieces), axis))
        return [result]

    def bags(self, step: Step) -> list[Operand]:
        offsets, shape = self._ids(step["offsets"]), self._shape(step)
        require(len(shape) in (2, 3), "bags have neither one dimension nor two")
        self.sizes.equate(offsets.shape[0], self.sizes.derived("add", self.sizes.product(shape[:-1]), self.sizes[1]))
        return [grouping.bags(self.graph, offsets, tuple(shape))]

    def coordinates(self, step: Step) -> list[Operand]:
        graph, tensor = self.graph, self._value(step["of"])
        require(tensor.is_sparse and places.has_places(tensor.format, True), "a format does not list its coordinates")
        depth = count(step["level"], deciding_depth(parts_of(tensor.format)[0]) - 1)
        graph.known.setdefault(("places", tensor.structure), self.sizes.positions(tensor))
        listed = places.coordinates(graph, tensor, depth)
        return [views.densified(graph, listed, schema.dtype_named(step["dtype"]))]

    def argsort(self, step: Step) -> list[Operand]:
        keys, largest = [*map(self._ids, step["keys"])], [*map(self.sizes.extent, step["largest"])]
        for key, most in zip(keys, largest, strict=True):
            self._alike(keys[0].shape, key.shape)
            checked_subscript(self.graph, Access(key, everywhere(key)), self.sizes.derived("add", most, self.sizes[1]))
        order = expressions.array_operand(f"{self.graph.fresh_name()}.order", INDEX_DTYPE, keys[0].shape)
        self.graph.nodes.append(grouping.GroupBy(order, (), tuple(keys), tuple(largest)))
        return [order]

    def solve_triangular(self, step: Step) -> list[Operand]:
        matrix, b = self._value(step["matrix"]), self._packed(self._value(step["b"]))
        matrix = matrix if matrix.is_sparse else self._packed(matrix)
        require(len(b.shape) in (1, 2) and matrix.dtype == b.dtype and is_inexact(b.dtype), "a system has wrong types")
        require(not matrix.is_sparse or public_format(matrix).name in ("csr", "csc"), "a system has another format")
        self._alike(matrix.shape, (b.shape[0], b.shape[0]))
        matrix = matrix if matrix.has_values else views.copy(self.graph, matrix)
        flags = (typed(step[key], bool) for key in ("lower", "unit_diagonal", "transposed"))
        return [Substitute(b, matrix, b, *flags).on(self.graph, b)]

    def converged(self, step: Step) -> list[Operand]:
        fails, *more = map(self._scalar, self._all(step["of"]), ("b", "iu", "iu", "f", "f"))
        require(len(more) == 4 and more[2].dtype == more[3].dtype == _FLOAT64, "a solver's report has wrong types")
        result = scan_node.fresh_like(self.graph, fails)
        self.graph.nodes.append(Assert(result, fails, tuple(more[:2]), tuple(more[2:])))
        return [result]

    def _body(self, program: Any, numbers: Any, given: Sequence[Operand], like: Sequence[Operand]) -> Graph:
        """Its first outputs are like those operands."""
        outer, values, self.graph = self.graph, dict(self.values), self.graph.nested()
        self._name(numbers, given)
        outputs = [*map(self._packed, self.run(program))]
        require(len(outputs) >= len(like), "a loop or a branch gives too few values")
        for number, wanted in enumerate(like):
            require(outputs[number].dtype == wanted.dtype, "a loop or a branch changes a dtype")
            self._alike(wanted.shape, outputs[number].shape)
        views.set_outputs(body := self.graph, outputs)
        self.graph, self.values = outer, values
        return body

    def loop(self, step: Step) -> list[Operand]:
        graph = self.graph
        carries = [scan_node.carried(graph, self._packed(value)) for value in self._all(step["carries"])]
        slices = [scan_node.sliced(graph, self._packed(value)) for value in self._all(step["slices"])]
        if "until" in step:
            self._scalar((stop := item(carries, step["until"])).outer, "b")
            carries[step["until"]], length = stop._replace(stops=True), scan_node.open_steps()
        else:
            length = self.sizes.extent(step["length"])
        for link in slices:
            self._alike([length], link.outer.shape[:1])
        inner = [link.inner for link in (*carries, *slices)]
        body = self._body(step["body"], step["given"], inner, inner[: len(carries)])
        is_open = "until" in step and (slices or len(body.outputs) > len(carries))
        require(not is_open, "a loop without a length has slices or stacks")
        return [*scan_node.add_loop(graph, body, carries, slices, length, typed(step["reverse"], bool))]

    def cond(self, step: Step) -> list[Operand]:
        predicate, (first, second) = self._scalar(self._value(step["predicate"]), "b"), step["branches"]
        branches = [one := self._body(first, [], [], []), self._body(second, [], [], one.outputs)]
        require(len(one.outputs) == len(branches[1].outputs), "the branches give different numbers of values")
        return [*add_cond(self.graph, predicate, branches)]


_STEPS: dict[str, Callable[[_Player, Step], list[Operand]]] = {
    "size": _Player.size,
    "argument_size": _Player.argument_size,
    "positions": _Player.positions,
    "limit": _Player.limit,
    "compute": _Player.compute,
    "cumsum": _Player.cumsum,
    "scatter": _Player.scatter,
    "keep": _Player.keep,
    "check": _Player.check,
    "convert": _Player.convert,
    "reshape": _Player.reshape,
    "with_values": _Player.with_values,
    "concatenate": _Player.concatenate,
    "bags": _Player.bags,
    "coordinates": _Player.coordinates,
    "argsort": _Player.argsort,
    "solve_triangular": _Player.solve_triangular,
    "converged": _Player.converged,
    "loop": _Player.loop,
    "cond": _Player.cond,
}
