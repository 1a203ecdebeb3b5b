"""Cuts a captured graph at the model's repeated blocks, so that equal ones are traced, tuned and compiled once."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from sparsa.torch.capturing.arrangements import Arranged
from sparsa.torch.capturing.aten_rules import name_of, translate, weight_of
from sparsa.torch.capturing.captured_graph import Captured, ancestors
from sparsa.torch.capturing.model_weights import Matrix
from sparsa.torch.capturing.size_formulas import ONE, Formula, Shape, TracedSizes


def _operands(node: Node, matrices: Mapping[Node, Matrix]) -> list[Node]:
    """The tensors that its translation reads."""
    operands = [other for other in node.all_input_nodes if "formula" not in other.meta]
    if node in matrices and matrices[node].is_packed:
        operands.remove(weight_of(node))
    return operands


def needed_nodes(captured: Captured, matrices: Mapping[Node, Matrix]) -> list[Node]:
    """Those that do more than prepare packed weights. A product that leads to another gets its features first."""
    needed = set(captured.outputs)
    for node in reversed(captured.nodes):
        needed.update(_operands(node, matrices) if node in needed else ())
    leading = ancestors(other for node in matrices for other in node.all_input_nodes)
    for node, matrix in matrices.items():
        node.meta["features_first"] = node in leading and not matrix.wants_rows
    return [node for node in captured.nodes if node in needed]


class Part:
    """Nodes that make one program, from its `inputs` and the constants of the `packed` products to its `outputs`.

    The tensors that are `carried`, from one part to another, lie with their last axis first. Every array has at least
    one dimension. `tokens` is the number of rows in its largest product.
    """

    def __init__(
        self,
        nodes: list[Node],
        outputs: Mapping[Node, bool],
        carried: Collection[Node],
        matrices: Mapping[Node, Matrix],
    ) -> None:
        """With each output, whether it is carried on."""
        read = [*(other for node in nodes for other in _operands(node, matrices)), *outputs]
        self.nodes, self.outputs, inside = nodes, outputs, set(nodes)
        self.inputs = {node: node in carried for node in read if node not in inside}
        self.matrices = {node: matrices[node] for node in nodes if node in matrices}
        self.packed = {node: matrix for node, matrix in self.matrices.items() if matrix.is_packed}
        formulas: list[Formula] = []
        for node in (*self.inputs, *(own for user in nodes for own in (*user.all_input_nodes, user))):
            map_aggregate(node.meta.get("formula", node.meta.get("shape")), formulas.append)
        self.symbols = list(dict.fromkeys(s for own in formulas for s in sorted(own.free_symbols, key=str)))
        self.tokens, products = ONE, [node for node, matrix in self.matrices.items() if not matrix.is_table]
        for node in sorted(products, key=lambda own: matrices[own].size)[-1:]:
            is_convolution = name_of(node).startswith("conv")
            self.tokens = sympy.Mul(*node.meta["shape"]) / node.meta["shape"][1 if is_convolution else -1]

    @functools.cached_property
    def text(self) -> str:
        """Equal for parts that differ only in their weights."""
        numbers = {node: f"%{number}" for number, node in enumerate((*self.inputs, *self.nodes))}
        names = {symbol: sympy.Symbol(f"s{number}") for number, symbol in enumerate(self.symbols)}

        def sizes(node: Node) -> Any:
            return map_aggregate(
                node.meta.get("formula", node.meta.get("shape")), operator.methodcaller("xreplace", names)
            )

        lines: list[Any] = [
            (sizes(node), node.meta["val"].dtype, is_carried) for node, is_carried in self.inputs.items()
        ]
        for node in self.nodes:
            arguments = map_arg((node.args, node.kwargs), lambda other: numbers.get(other) or sizes(other))
            lines.append((node.target, (arguments, sizes(node)), node.meta.get("features_first")))
        quantized = [matrix.quantize for matrix in self.packed.values()]
        return str((lines, quantized, [(numbers[node], is_carried) for node, is_carried in self.outputs.items()]))

    def stored_shape(self, node: Node) -> Shape:
        shape: Shape = node.meta["shape"]
        return ((*shape[-1:], *shape[:-1]) if self.inputs[node] else shape) or (ONE,)

    def translate(self, sizes: TracedSizes, arrays: Sequence[Any], constants: Sequence[Sequence[Any]]) -> list[Any]:
        values = {}
        for (node, is_carried), array in zip(self.inputs.items(), arrays):
            x = Arranged.plain(sizes, array, tuple(map(sizes.simplified, self.stored_shape(node))))
            if is_carried and x.ndim > 1:  # with one dimension for the tokens, as the products want
                x = x.with_dimensions([x.axes[0], sum(x.axes[1:], ())]).permuted([*range(1, x.ndim), 0])
            values[node] = x if node.meta["shape"] else x.reshaped(())
        products = (functools.partial(matrix.product, own) for matrix, own in zip(self.packed.values(), constants))
        translate(self.nodes, values, sizes, dict(zip(self.packed, products)))
        results = ((values[node].padded(1), is_carried) for node, is_carried in self.outputs.items())
        return [y.laid([*y.axes[-1:], *y.axes[:-1]]) if is_carried else y.logical for y, is_carried in results]


def _blocks(nodes: Sequence[Node], matrices: Collection[Node]) -> dict[Node, str]:
    """For each node, the outermost block that it is in: an item of a list of modules, with products and with peers."""

    def items(node: Node) -> list[tuple[str, str]]:
        return [item for item in node.meta.get("nn_module_stack", {}).values() if item[0].rpartition(".")[2].isdigit()]

    counts = collections.Counter(item for node in matrices for item in items(node))
    kinds = collections.Counter(kind for (_, kind), count in counts.items() if count > 1)
    blocks: dict[Node, str] = {}
    for node in nodes:
        found = (path for path, kind in items(node) if counts[path, kind] > 1 and kinds[kind] > 1)
        blocks[node] = blocks[node.all_input_nodes[0]] if node.target is operator.getitem else next(found, "")
    return blocks


def split(captured: Captured, matrices: Mapping[Node, Matrix]) -> Iterator[Part]:
    """The first and the last of equal blocks are like the others: each carries its last result on to another part."""
    nodes, carried = needed_nodes(captured, matrices), set[Node]()
    blocks, results = _blocks(nodes, matrices), dict.fromkeys(captured.outputs, False)
    turns = not all(matrix.wants_rows for matrix in matrices.values())
    runs = [(block, list(run)) for block, run in itertools.groupby(nodes, blocks.__getitem__)]
    runs += [("", [])] if not runs or runs[-1][0] else []
    for number, (block, run) in enumerate(runs[:-1]):
        later = {other for _, own in runs[number + 1 :] for node in own for other in _operands(node, matrices)}
        later.update(run[-1:] if block else ())
        for node in matrices.keys() & run if block else ():
            node.meta["features_first"] = not matrices[node].wants_rows
        outputs = {node: node in later and turns for node in run if node in later or node in results}
        yield Part(run, outputs, carried, matrices)
        carried.update(node for node, is_carried in outputs.items() if is_carried)
        results = {node: False for node in results if outputs.get(node, True)}
    if results:
        yield Part(runs[-1][1], results, carried, matrices)
