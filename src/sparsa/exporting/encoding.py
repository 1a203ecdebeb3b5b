"""Writes a traced Graph as steps. A step says what is computed, and nothing of how: loading derives that again."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sparsa.compiler.graph.assertions import Assert
from sparsa.compiler.graph.callbacks import HostCallback
from sparsa.compiler.graph.format_changes import Convert
from sparsa.compiler.graph.grouping import Bags, GroupBy
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.keep_node import Keep
from sparsa.compiler.graph.nodes import Compute, Cond, Graph, Node, Scan
from sparsa.compiler.graph.places import Coordinates
from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.graph.views import Concatenate, View
from sparsa.compiler.notation import expressions
from sparsa.compiler.notation.expressions import Access, Expression, Index, Number, Operand, Reduce, Structure
from sparsa.compiler.notation.notation_printer import public_format
from sparsa.compiler.notation.presence import Both, Presence, masked, presence, requires
from sparsa.compiler.notation.sizes import Size
from sparsa.exporting.schema import STORED_FUNCTIONS, STORED_MONOIDS, cannot_store, label, number_text

Step = dict[str, Any]
_NAMES = {thing: name for table in (STORED_FUNCTIONS, STORED_MONOIDS) for name, thing in table.items()}
_INSTEAD = "do that outside the exported function, and pass or capture its result"
_FROM_IDS = "a pattern built from ids, as by from_coo, by indexing a sparse tensor, or for a sparse gradient"
_CAUSES = {
    **dict.fromkeys(("GroupBy", "Compress", "Offsets"), _FROM_IDS),
    "Splice": "selecting or joining the rows of sparse matrices",
    "CatchUp": "reading a parameter that an optimizer updates",
    "ReadRows": "reading a parameter that an optimizer updates",
    "Update": "an optimizer's step",
}


def _refusal(node: Node) -> Exception:
    kind = type(node).__name__
    cause = f"{node.label}, which Python does" if isinstance(node, HostCallback) else _CAUSES.get(kind, node.describe())
    return cannot_store(f"a {kind} node: {cause}", _INSTEAD)


def _encoder_of(node: Node) -> Callable[[Encoder, Any], Step]:
    if (encode := next((own for kind, own in _STEPS if isinstance(node, kind)), None)) is None:
        raise _refusal(node)
    return encode


class Encoder:
    """`values` numbers the inputs and constants. `numbers` gives the expression for each operand held by value."""

    def __init__(self, graph: Graph, values: Mapping[Operand, int], numbers: Mapping[Operand, Any], first: int) -> None:
        self._values, self._numbers, self._next = dict(values), numbers, first
        self._rules, self._limits = list(graph.size_rules), list(dict.fromkeys(graph.limits))
        self._sizes: dict[Size, str] = {}
        self._owners: dict[Structure, Operand] = {o.structure: o for o in reversed(self._values) if o.structure}
        self._indices: list[Index] = []

    def bind(self, size: Size) -> int | str:
        """A fixed size is its value, and any other has a name."""
        return self._sizes.setdefault(size.root, f"n{len(self._sizes)}") if size.constant is None else size.constant

    def _knows(self, size: Size) -> bool:
        return size.constant is not None or size.root in self._sizes

    def _size(self, size: Size) -> int | str:
        if not self._knows(size):
            raise cannot_store("a size that only a loop or a branch finds", _INSTEAD)
        return self.bind(size)

    def _derivations(self) -> list[Step]:
        """The sizes that follow from what is known by now, and their limits."""
        steps: list[Step] = []

        def is_ready(operands: tuple[Size, Size] | Structure) -> bool:
            return operands in self._owners if isinstance(operands, Structure) else all(map(self._knows, operands))

        while ready := [rule for rule in self._rules if is_ready(rule.operands)]:
            self._rules = [rule for rule in self._rules if rule not in ready]
            for size, operation, operands in ready:
                if isinstance(operands, Structure):
                    step = {"op": "positions", "of": self._values[self._owners[operands]], "example": size.example}
                else:
                    step = {"op": "size", "function": operation, "of": [*map(self._size, operands)]}
                steps.append(step | {"size": self.bind(size)})
        for size, least, most in self._limits:
            if size.constant is None and self._knows(size):
                steps.append({"op": "limit", "size": self.bind(size), "least": least, "most": most})
        self._limits = [limit for limit in self._limits if not self._knows(limit[0])]
        return steps

    def program(self, graph: Graph, is_body: bool = False) -> Step:
        steps = [] if is_body else self._derivations()
        # A node that is refused may be what gives an earlier one its size, so it is named first.
        for node, encode in [(node, _encoder_of(node)) for node in graph.nodes]:
            step = encode(self, node)
            steps.append(step | {"results": self._define(node.results)})
            if not is_body:
                self._owners = {r.structure: r for r in node.results if r.structure} | self._owners
                steps += self._derivations()
        return {"steps": steps, "outputs": self._all(graph.outputs)}

    def _define(self, operands: Sequence[Operand]) -> list[int]:
        for operand in operands:
            self._values[operand], self._next = self._next, self._next + 1
        return self._all(operands)

    def _all(self, operands: Sequence[Operand]) -> list[int]:
        return [self._values[operand] for operand in operands]

    def _shape(self, operand: Operand) -> list[int | str]:
        return [*map(self._size, operand.shape)]

    def _declare(self, indices: Sequence[Index]) -> list[Any]:
        self._indices = list(indices)
        return [[label(index.name), self._size(index.extent)] for index in indices]

    def _expression(self, expression: Expression) -> Any:
        encode = self._expression
        match expression:
            case Index():
                return ["index", self._indices.index(expression)]
            case expressions.Extent(size):
                return ["size", self._size(size)]
            case Number(dtype, value):
                return ["number", dtype.name, number_text(value, dtype)]
            case Access(operand) if operand.by_value:
                return self._numbers[operand]
            case Access(operand, subscripts):
                return ["element", self._values[operand], *map(encode, subscripts)]
            case expressions.Apply(_, function, operands):
                if function not in _NAMES:
                    raise cannot_store(f"the function {function.name!r}, which the file format has no name for")
                return ["apply", _NAMES[function], *map(encode, operands)]
            case expressions.Cast(dtype, value):
                return ["cast", dtype.name, encode(value)]
            case expressions.On(mask, value):
                return ["on", self._mask(presence(mask)), encode(value)]
            case Reduce(_, indices, body):
                return ["reduce", self._monoid(expression), [*map(self._indices.index, indices)], encode(body)]
        raise cannot_store(f"an expression of the kind {type(expression).__name__}")

    def _monoid(self, reduction: Reduce) -> str:
        if reduction.monoid not in _NAMES:
            raise cannot_store(f"the reduction {reduction.monoid.name!r}, which the file format has no name for")
        return _NAMES[reduction.monoid]

    def _mask(self, formula: Presence) -> Any:
        if isinstance(formula, Access):
            return self._expression(formula)
        return ["all" if isinstance(formula, Both) else "any", *map(self._mask, formula.terms)]

    def compute(self, node: Compute) -> Step:
        result, value, subscripts = node.result, node.value, node.target.subscripts
        step: Step = {"name": label(result.name)}
        if isinstance(value, Reduce) and not value.indices and result.structure is None:
            if not value.is_sum or node.target.is_scatter or len(subscripts) < len(node.indices):
                step |= {"indices": self._declare(node.indices), "shape": self._shape(result)}
                step |= {"at": [*map(self._expression, subscripts)], "fold": self._monoid(value)}
                return {"op": "scatter", **step, "value": self._expression(value.body)}
        own = node.target.indices
        step["indices"] = self._declare([*own, *(index for index in node.indices if index not in own)])
        match value:
            case expressions.Apply(_, function, (expressions.Previous(_, index), term)) if function.name == "add":
                return {"op": "cumsum", **step, "axis": own.index(index), "value": self._expression(term)}
        if (source := node.source) and set(source.indices) <= set(own) and not requires(presence(value), source):
            value = masked(source, value)
        if result.structure is not None:
            step["format"] = str(public_format(result))
        if node.schedule is not None:
            step["schedule"] = json.loads(node.schedule.to_json())
            step["names"] = {own.name: self._values[own] for own in node.operands if not own.by_value}
        if not node.differentiable:
            step["stops_gradient"] = True
        return {"op": "compute", **step, "rank": len(own), "value": self._expression(value)}

    def keep(self, node: Keep) -> Step:
        selection, own = node.selection, node.target.indices
        order = [own.index(node.indices[axis.base.dimension]) for axis in node.orders[0]]
        step = {"op": "keep", "indices": self._declare(own), "order": order, "format": str(public_format(node.result))}
        condition = None if selection.condition is None else self._expression(selection.condition)
        top = None if selection.k is None else self._size(selection.k)
        value = self._expression(selection.value)
        return step | {"value": value, "where": condition, "top": top, "takes_absent": selection.takes_absent}

    def check(self, node: BoundsCheck) -> Step:
        step = {"op": "check", "indices": self._declare(node.indices)}
        return step | {"value": self._expression(node.subscript), "size": self._size(node.size)}

    def convert(self, node: Convert) -> Step:
        return {"op": "convert", "of": self._values[node.source], "format": str(node.format)}

    def view(self, node: View) -> Step:
        result, source = node.result, self._values[node.source]
        if result.structure is None:
            return {"op": "reshape", "of": source, "shape": self._shape(result)}
        if result.pattern_owner is None:
            raise _refusal(node)
        owner, axes = result.pattern_owner
        step = {"op": "with_values", "pattern": self._values[owner], "axes": axes, "shape": self._shape(result)}
        return step | {"format": str(public_format(result)), "values": source if result.has_values else None}

    def concatenate(self, node: Concatenate) -> Step:
        return {"op": "concatenate", "of": self._all(node.pieces), "axis": node.axis}

    def bags(self, node: Bags) -> Step:
        return {"op": "bags", "offsets": self._values[node.offsets], "shape": self._shape(node.result)}

    def coordinates(self, node: Coordinates) -> Step:
        step = {"op": "coordinates", "of": self._values[node.pattern], "level": node.depth}
        return step | {"dtype": node.result.dtype.name}

    def argsort(self, node: GroupBy) -> Step:
        if node.sorted_keys:
            raise _refusal(node)
        return {"op": "argsort", "keys": self._all(node.keys), "largest": [*map(self._size, node.extents)]}

    def solve_triangular(self, node: Substitute) -> Step:
        step = {"op": "solve_triangular", "matrix": self._values[node.matrix], "b": self._values[node.b]}
        return step | {
            "lower": node.is_lower,
            "unit_diagonal": node.has_unit_diagonal,
            "transposed": node.is_transposed,
        }

    def converged(self, node: Assert) -> Step:
        return {"op": "converged", "of": self._all([node.gives_up, *node.counts, *node.norms])}

    def loop(self, node: Scan) -> Step:
        links = node.carries + node.slices
        if any(operand.structure for operand in (*node.results, *node.parameters)):
            raise cannot_store("a Scan node that carries, slices or stacks sparse tensors whose patterns change")
        if node.stop and len(node.results) > len(node.carries):
            raise cannot_store("a Scan node that stacks the steps of a while_loop, as its gradient does")
        step: Step = {"op": "loop", "reverse": node.reverse}
        step |= {"until": node.carries.index(node.stop)} if node.stop else {"length": self._size(node.steps)}
        step |= {"carries": self._all([own.outer for own in node.carries])}
        step |= {"slices": self._all([own.outer for own in node.slices])}
        step |= {"given": self._define([link.inner for link in links])}
        return step | {"body": self.program(node.body, is_body=True)}

    def cond(self, node: Cond) -> Step:
        if any(result.structure for result in node.results):
            raise cannot_store("a Cond node whose branches give sparse tensors with different patterns")
        branches = [self.program(branch, is_body=True) for branch in node.branches]
        return {"op": "cond", "predicate": self._values[node.predicate], "branches": branches}


_STEPS: list[tuple[type[Node], Callable[[Encoder, Any], Step]]] = [
    (Keep, Encoder.keep),
    (Compute, Encoder.compute),
    (BoundsCheck, Encoder.check),
    (Convert, Encoder.convert),
    (View, Encoder.view),
    (Concatenate, Encoder.concatenate),
    (Bags, Encoder.bags),
    (Coordinates, Encoder.coordinates),
    (GroupBy, Encoder.argsort),
    (Substitute, Encoder.solve_triangular),
    (Assert, Encoder.converged),
    (Scan, Encoder.loop),
    (Cond, Encoder.cond),
]
