"""Rewrites tasks with the formats and schedules that were chosen for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from sparsa.compiler.formats.coordinates import Base, Coordinate
from sparsa.compiler.formats.format import AnyFormat, is_dense, is_plain, parts_of
from sparsa.compiler.graph.format_candidates import adds_zeros, convertible, is_factor, twins
from sparsa.compiler.graph.format_changes import convert
from sparsa.compiler.graph.loop_order import Problem, arrange
from sparsa.compiler.graph.nodes import Compute, Graph
from sparsa.compiler.graph.passes.loop_invariants import rewrite_bodies
from sparsa.compiler.graph.tasks import Task, letter
from sparsa.compiler.notation.expressions import (
    Access,
    Expression,
    Index,
    Operand,
    array_operand,
    evaluated,
    everywhere,
    outer_reductions,
    substitute,
)
from sparsa.compiler.notation.presence import ALWAYS, both, presence
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.records.record import Choice
from sparsa.compiler.schedule.schedule import with_operand_names
from sparsa.errors import ScheduleError


def apply_choices(graph: Graph, choices: Mapping[Task, Choice]) -> None:
    """A conversion is made once for all that want it. One that only undoes another is never made."""
    by_node = {task.original: (task, choice) for task, choice in choices.items() if choice != Choice()}

    def rewrite(part: Graph) -> None:
        nodes, part.nodes = part.nodes, []
        rewriter = Rewriter(part)
        for node in nodes:
            if isinstance(node, Compute) and node in by_node:
                rewriter.add(*by_node[node])
            else:
                part.nodes.append(node)
        rewrite_bodies(part, rewrite)

    if by_node:
        rewrite(graph)
        graph.drop_dead_nodes()


def is_turn(operand: Operand, format: AnyFormat) -> bool:
    """Whether this is a plain array with its dimensions in another order."""
    return operand.structure is None and is_dense(format) and is_plain(format)


def turning_order(format: AnyFormat) -> list[int]:
    return [coordinate.base.dimension for coordinate in parts_of(format)[0].coordinates]


class Rewriter:
    """A turned array is a C-ordered one whose subscripts are permuted, and a kernel copies it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.forms: dict[tuple[Operand, AnyFormat], Operand] = {}

    def add(self, task: Task, choice: Choice) -> Compute:
        node, replacements, pads = task.node, dict[Expression, Expression](), False
        target, turned = node.target, None
        for number, format in choice.layout:
            access = convertible(task, task.operands[number]) if number < len(task.operands) else None
            if access is None or format.ndim != len(access.subscripts):
                raise ScheduleError(f"{letter(number)} cannot change its format here")
            if not access.operand.is_sparse and not (is_turn(access.operand, format) or (number and is_dense(format))):
                raise ScheduleError(f"{letter(number)} is dense, and stays so")
            if adds_zeros(access, format) and not is_factor(task.node, access):
                raise ScheduleError(f"zeros stored in {letter(number)} would change the result")
            if number == 0:
                target, turned = self._turned(access, format), format
                continue
            replacements[access] = self._read(access, format)
            pads |= adds_zeros(access, format) and is_inexact(outer_reductions(node.value)[0].dtype)
            masks = (twin for twin in twins(task, access) if twin not in evaluated(node.value))
            replacements |= dict.fromkeys(masks, replacements[access])
        value, orders = substitute(node.value, replacements), node.orders
        if replacements:
            formula = both(node.source or ALWAYS, presence(outer_reductions(value)[0].body))
            plain = tuple(subscript for subscript in node.target.subscripts if isinstance(subscript, Index))
            value, orders = arrange(self.graph, Problem(node.indices, plain, value, formula, node.source))
        names = {letter(number): operand.name for number, operand in enumerate(task.operands)}
        schedule = None if choice.schedule is None else with_operand_names(choice.schedule, names)
        planned = replace(
            node, target=target, value=value, orders=orders, schedule=schedule, pads=pads, is_planned=True
        )
        self.graph.nodes.append(planned)
        if turned is not None:
            original = Access(node.result, everywhere(node.result))
            self._copy(original, self._turned(original, turned), original.indices)
        return planned

    def _turned(self, access: Access, format: AnyFormat) -> Access:
        operand, order = access.operand, turning_order(format)
        if (operand, format) not in self.forms:
            shape = tuple(operand.shape[dimension] for dimension in order)
            self.forms[operand, format] = array_operand(operand.name, operand.dtype, shape)
        return Access(self.forms[operand, format], tuple(access.subscripts[dimension] for dimension in order))

    def _read(self, access: Access, format: AnyFormat) -> Access:
        operand = access.operand
        if not is_turn(operand, format):
            self.forms[operand, format] = convert(self.graph, operand, format)
            return Access(self.forms[operand, format], access.subscripts)
        if (operand, format) not in self.forms:
            original = Access(operand, everywhere(operand))
            copy = self._turned(original, format)
            self._copy(copy, original, copy.indices)
        return self._turned(access, format)

    def _copy(self, target: Access, source: Access, indices: tuple[Index, ...]) -> None:
        order = tuple(Coordinate(Base(number)) for number in range(len(indices)))
        self.graph.nodes.append(Compute(target, source, indices, (order,), is_planned=True))
