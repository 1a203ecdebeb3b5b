"""What passes between Python and a program's one entry: arguments, cached look-ups, calls back, and results."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from sparsa.compiler.graph.callbacks import Adopt, HostCallback
from sparsa.compiler.graph.nodes import Compute, ControlFlow, Graph, Node, SizeRule
from sparsa.compiler.graph.passes.split_conversions import PermuteValues
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.sizes import Size

# The operand whose pattern another shares, and the other's dimension for each of its own; negative if it has none.
Origin = tuple[Operand, tuple[int, ...]]


@dataclass(frozen=True)
class Interface:
    """`inputs` are the user's arguments, and `received` what was looked up for them, each with its place.

    With None for what was looked up, a program only checks the inputs. If it calls back, the last argument is what it
    calls. It returns the shape and the index arrays of each of the `patterns` that it built; and then for each output,
    a plain array, or a shape and values.
    """

    argument_count: int
    inputs: Sequence[tuple[int, Operand]]
    supplied: Collection[Operand]  # inputs that another program made
    received: Sequence[tuple[int, Operand]]
    sizes: Sequence[tuple[int, Size]]
    rules: Sequence[SizeRule]
    limits: Sequence[tuple[Size, int, int]]
    destinations: Mapping[Operand, Operand]
    written: Collection[Operand]  # arguments that are updated in place
    patterns: Sequence[Operand]
    outputs: Sequence[Operand]


class Boundary:
    """`lookups` run before the call. `nodes` are the entry's, among which are the `callbacks`, in that order.

    Python makes the operands in `hosted`, so the entry does not return those.
    """

    def __init__(self, graph: Graph) -> None:
        self.origins = dict(_origins(graph.all_nodes()))
        self.lookups: list[HostCallback] = []
        at_hand = {operand for _, operand in graph.inputs}
        for node in graph.nodes:
            if isinstance(node, HostCallback) and node.is_cached and self._is_foreseen(node.operands[0], at_hand):
                self.lookups.append(node)
                at_hand.update(node.results)
        hosts = [node for node in graph.all_nodes() if isinstance(node, HostCallback)]
        self.hosted = {result for host in hosts for result in host.results}
        at_hand |= self.hosted
        adopted = self._roots(operand for host in hosts for operand in host.operands).keys() - at_hand
        self.nodes = _with_adoptions([node for node in graph.nodes if node not in self.lookups], adopted)
        self.callbacks = [node for node in Graph(nodes=self.nodes).all_nodes() if isinstance(node, HostCallback)]

        received, place = [], graph.argument_count
        for result in (result for lookup in self.lookups for result in lookup.results):
            received.append((place, result))
            place += 1 if result.structure is None else 2
        self.interface = Interface(
            argument_count=place + bool(self.callbacks),
            inputs=graph.inputs,
            supplied=graph.supplied,
            received=received,
            sizes=graph.size_arguments,
            rules=graph.size_rules,
            limits=graph.limits,
            destinations=graph.destinations,
            written={operand for node in graph.all_nodes() for operand in node.writes},
            patterns=[root for root in self._roots(graph.outputs) if root not in at_hand and root not in adopted],
            outputs=[output for output in graph.outputs if output not in self.hosted],
        )

    def root(self, operand: Operand) -> Operand:
        """The argument that has this pattern, or the result that it was made for."""
        return self.root(self.origins[operand][0]) if operand in self.origins else operand

    def _roots(self, operands: Iterable[Operand]) -> dict[Operand, None]:
        return dict.fromkeys(self.root(operand) for operand in operands if operand.structure is not None)

    def _is_foreseen(self, operand: Operand, at_hand: set[Operand]) -> bool:
        """Whether Python can tell its pattern without the entry's sizes."""
        if operand not in self.origins:
            return operand in at_hand
        owner, dimensions = self.origins[operand]
        is_sized = all(axis in dimensions or size.constant is not None for axis, size in enumerate(operand.shape))
        return is_sized and self._is_foreseen(owner, at_hand)


def _origins(nodes: Iterable[Node]) -> Iterable[tuple[Operand, Origin]]:
    for node in nodes:
        if isinstance(node, PermuteValues):
            yield node.result, (node.pattern, tuple(range(len(node.result.shape))))
        elif isinstance(node, Compute) and node.source:
            own, lent = node.target.indices, node.source.indices
            dimensions = tuple(own.index(index) if index in own else -1 - n for n, index in enumerate(lent))
            yield node.result, (node.source.operand, dimensions)
        else:
            yield from ((result, result.pattern_owner) for result in node.results if result.pattern_owner)


def _with_adoptions(nodes: Sequence[Node], adopted: set[Operand], parameters: Sequence[Operand] = ()) -> list[Node]:
    """Python takes over a pattern that it will need as soon as that is built, and so exactly once."""
    rewritten: list[Node] = [Adopt((), (given,)) for given in parameters if given in adopted]
    for node in nodes:
        if isinstance(node, ControlFlow):
            node = node.with_bodies(
                [replace(body, nodes=_with_adoptions(body.nodes, adopted, node.parameters)) for body in node.bodies]
            )
        rewritten.append(node)
        rewritten += (Adopt((), (made,)) for made in node.results if made in adopted)
    return rewritten
