"""Finds the regions of a graph, and puts a call in the place of each.

Nodes that a region can hold are put off, in groups, until something else needs one of them or may change what they
read. So PyTorch's nodes keep their order, and no group can depend on itself by way of them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from sparsa import heuristics
from sparsa.torch.fusing.fx_nodes import (
    NO_RULE,
    Examples,
    is_in_place,
    line_of,
    may_have_effects,
    name_of,
    overwritten,
    rule_for,
)
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.fusing.regions import Place, Region
from sparsa.torch.fusing.translation import COMPUTING, Role, Rule
from sparsa.torch.reporting import Decision

_GIVING_NEW_TENSORS = "linear", "matmul", "mm", "bmm", "layer_norm", "cat", "stack"


class Fusion(NamedTuple):
    graph: Graph
    regions: list[Region]
    kept: list[Decision]  # one for each operator and reason


def fuse(
    graph: Graph,
    examples: Examples,
    label: str = "",
    pure: Collection[Node] = (),
    place_of: Callable[[Node], Place | None] = lambda node: None,
    is_dynamos: bool = False,
) -> Fusion:
    """`pure` nodes are known to have no effects. `place_of` tells where a region can find an input by itself.

    If the graph `is_dynamos`, every call has the shapes and devices that its examples show. Its products are taken
    over too, and so is its work on a GPU.
    """
    partition = _Partition(graph, examples, label, place_of, is_dynamos)
    for node in graph.nodes:
        partition.visit(node, node in pure)
    partition.remove_unused()
    kept = [Decision(f"{label} {name}".strip(), "kept", reason) for name, reason in partition.kept]
    return Fusion(partition.result, partition.regions, kept)


class _Partition:
    def __init__(
        self, graph: Graph, examples: Examples, label: str, place_of: Callable[[Node], Place | None], is_dynamos: bool
    ) -> None:
        self.examples, self.label, self.place_of, self.is_dynamos = examples, label, place_of, is_dynamos
        self.order = {node: number for number, node in enumerate(graph.nodes)}
        self.result, self.copies = Graph(), dict[Node, Node]()
        self.regions: list[Region] = []
        self.kept: dict[tuple[str, str], None] = {}
        self.rules: dict[Node, Rule] = {}
        self.cheap: dict[Node, Rule] = {}  # those that a region can do again, since nothing has had effects since
        self.groups: dict[Node, list[Node]] = {}  # of the nodes that have been put off
        self.removable: set[Node] = set()
        self.writes = [(node, tensor) for node in graph.nodes for tensor in overwritten(node, examples)]

    def visit(self, node: Node, is_pure: bool) -> None:
        rule = self._rule(node)
        if rule is None:
            has_effects = not is_pure and may_have_effects(node, self.examples)
            for other in list(self.groups) if has_effects else node.all_input_nodes:
                if other in self.groups:
                    self._close(self.groups[other])
            if has_effects:
                self.cheap.clear()
            self._copy(node)
            return
        self.rules[node] = rule
        members = {member for other in node.all_input_nodes for member in self.groups.get(other, ())}
        if rule.role not in COMPUTING:
            self.cheap[node] = rule
        if rule.role in COMPUTING or members:
            group = [*sorted(members, key=self.order.__getitem__), node]
            self.groups.update(dict.fromkeys(group, group))
        else:
            self._copy(node)

    def _rule(self, node: Node) -> Rule | None:
        if node.op not in ("call_function", "call_method"):
            return None
        try:
            rule = rule_for(node, self.examples, self.cheap, may_use_gpu=self.is_dynamos)
            if rule.role is Role.PRODUCT and not self.is_dynamos:
                raise UnsupportedError(NO_RULE)
            if is_in_place(node, self.examples):
                self._take_over_target(node, rule)
            return rule
        except UnsupportedError as error:
            takes_tensors = any(isinstance(self.examples.get(other), torch.Tensor) for other in node.all_input_nodes)
            if takes_tensors and name_of(node) not in ("getattr", "size", "dim", "item", "sym_size.int"):
                self._keep(node, str(error))
            return None

    def _keep(self, node: Node, reason: str) -> None:
        self.kept[name_of(node), reason + line_of(node)] = None

    def _take_over_target(self, node: Node, rule: Rule) -> None:
        """An in-place node is as good as a pure one if nothing else can see the old values."""
        target = node.args[0]
        assert isinstance(target, Node)
        if target in self.rules:
            is_new = self.rules[target].role in (*COMPUTING, Role.CREATION)
        else:
            is_new = target.op == "call_function" and name_of(target) in _GIVING_NEW_TENSORS
        earlier = [user for user in target.users if self.order[user] < self.order[node]]
        group = self.groups.get(target, ())  # whose members have read the old values by then, fused or not
        is_unread = all(
            user in self.rules and (self.rules[user].role is Role.QUERY or (user in group and user not in self.cheap))
            for user in earlier
        )
        if not (rule.role in COMPUTING and is_new and is_unread):
            raise UnsupportedError("it overwrites a tensor that others can see")
        target.replace_all_uses_with(node, lambda user: self.order[user] > self.order[node])

    def _copy(self, node: Node) -> None:
        self.copies[node] = self.result.node_copy(node, self.copies.__getitem__)
        if node.op == "get_attr" or (node in self.rules and self.rules[node].role not in COMPUTING):
            self.removable.add(self.copies[node])

    def _close(self, group: list[Node]) -> None:
        for node in group:
            del self.groups[node]
        # A view that is used outside is made there, so that it shares its base's memory as it should.
        needed: set[Node] = set()
        for node in reversed(group):
            if any(user not in group or (user in needed and user in self.cheap) for user in node.users):
                needed.add(node)
        outputs = [node for node in group if node in needed and node not in self.cheap]
        roles = [self.rules[node].role for node in group]
        if outputs and (Role.LOOKUP in roles or (Role.ARITHMETIC in roles and any(map(self._is_large_product, group)))):
            self._call_region(group, outputs)
            group = [node for node in group if node in needed and node in self.cheap]
        for node in group:
            self._copy(node)
            if node not in self.cheap:
                self._keep(node, "it is next to no lookup or scatter")

    def _is_large_product(self, node: Node) -> bool:
        """Whether fusing the work around it would repay a region's call."""
        count = self.examples[node].numel() if self.rules[node].role is Role.PRODUCT else 0
        return isinstance(count, torch.SymInt) or count >= heuristics.FEWEST_IN_A_FUSED_PRODUCT

    def _call_region(self, group: list[Node], outputs: list[Node]) -> None:
        members, inputs, waiting = set(group), set[Node](), list(group)
        while waiting:
            for other in set(waiting.pop().all_input_nodes) - members:
                if other in self.cheap:
                    members.add(other)
                    waiting.append(other)
                else:
                    inputs.add(other)
        places = {node: self.place_of(node) for node in sorted(inputs, key=self.order.__getitem__)}
        given, found = [n for n, place in places.items() if not place], {n: p for n, p in places.items() if p}
        rules = {node: self.rules[node] for node in sorted(members, key=self.order.__getitem__)}
        region = Region(
            rules, [*given, *found], outputs, list(found.values()), self.examples, self.label, self.is_dynamos
        )
        self.regions.append(region)
        call = self.result.call_function(region.run, tuple(self._operand(node, group[-1], region) for node in given))
        for number, node in enumerate(outputs):
            self.copies[node] = (
                call if len(outputs) == 1 else self.result.call_function(operator.getitem, (call, number))
            )

    def _operand(self, node: Node, last: Node, region: Region) -> Node:
        """A region's backward pass reads its operands again, so it gets a copy of one that is about to change."""
        example = self.examples[node]
        later = (tensor for writer, tensor in self.writes if self.order[writer] > self.order[last])
        if region.is_trained and isinstance(example, torch.Tensor):
            if any(torch._C._is_alias_of(example, tensor) for tensor in later):  # type: ignore[attr-defined]
                return self.result.call_method("clone", (self.copies[node],))
        return self.copies[node]

    def remove_unused(self) -> None:
        for node in reversed(self.result.nodes):
            if node in self.removable and not node.users:
                self.result.erase_node(node)
