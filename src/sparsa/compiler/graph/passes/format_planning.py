"""Chooses an option for every task at once, so that a conversion that several share is paid for once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sparsa import heuristics
from sparsa.compiler.formats.format import AnyFormat
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.records.record import Option

# The formats that each value is at hand in. None is the one that the program gave it.
_Forms = frozenset[tuple[Operand, AnyFormat | None]]


def best_plan(graph: Graph, options: Mapping[Task, Sequence[Option]]) -> dict[Task, Option]:
    """The least total of kernels and conversions, by branch and bound. Tasks come in the order that they run."""
    plan = {task: own[0] for task, own in options.items() if len(own) == 1}
    open_tasks = [task for task in options if task not in plan]
    planned = {task.original for task in open_tasks}
    nodes = [node for node in graph.all_nodes() if node not in planned]
    read_as_given = {*graph.outputs, *(operand for node in nodes for operand in node.operands)}
    read_as_given.update(output for node in nodes if (body := getattr(node, "body", None)) for output in body.outputs)
    for group in _connected(open_tasks, options):
        plan.update(zip(group, _Search(group, options, read_as_given).run()))
    return plan


def _connected(tasks: Sequence[Task], options: Mapping[Task, Sequence[Option]]) -> list[list[Task]]:
    """Tasks affect each other only through operands that one of them may convert."""
    changing = {task.operands[n] for task in tasks for option in options[task] for n, _ in option.choice.layout}
    groups: list[list[Task]] = []
    for task in tasks:
        shared = changing.intersection(task.operands)
        joined = [group for group in groups if any(shared.intersection(other.operands) for other in group)]
        members = {task}.union(*joined)
        groups = [*(group for group in groups if group not in joined), [t for t in tasks if t in members]]
    return groups


class _Search:
    def __init__(self, tasks: Sequence[Task], options: Mapping[Task, Sequence[Option]], read_as_given: set[Operand]):
        self.tasks, self.options, self.read_as_given = tasks, [options[task] for task in tasks], read_as_given
        fastest = [min(option.seconds for option in own) for own in self.options]
        self.least_left = [sum(fastest[place:]) for place in range(len(tasks) + 1)]

    def run(self) -> Sequence[Option]:
        best = tuple(own[0] for own in self.options)
        least, steps = sum(option.seconds for option in best), 0
        # Each state: its cost, the options taken, the forms at hand, and the cost of turning each result back.
        pending: list[tuple[float, tuple[Option, ...], _Forms, dict[Operand, float]]] = [(0.0, (), frozenset(), {})]
        while pending and steps < heuristics.MOST_PLANNING_STEPS:
            cost, taken, forms, owed = pending.pop()
            if cost + self.least_left[len(taken)] >= least:
                continue
            if len(taken) == len(self.tasks):
                best, least = taken, cost
                continue
            following = []
            for option in self.options[len(taken)]:
                more, new_forms, new_owed = self._take(self.tasks[len(taken)], option, forms, owed)
                following.append((cost + more, (*taken, option), new_forms, new_owed))
            pending += sorted(following, key=lambda state: -state[0])
            steps += len(following)
        return best

    def _take(
        self, task: Task, option: Option, forms: _Forms, owed: dict[Operand, float]
    ) -> tuple[float, _Forms, dict[Operand, float]]:
        wanted = {
            number: (format, seconds) for (number, format), seconds in zip(option.choice.layout, option.conversions)
        }
        cost, owed = option.seconds, dict(owed)
        for number, operand in enumerate(task.operands):
            format, seconds = wanted.get(number, (None, 0.0))
            seconds *= operand not in task.constants
            if number == 0 and format is not None and operand not in self.read_as_given:
                owed[operand] = seconds
            elif (operand, format) not in forms:
                cost += seconds + owed.pop(operand, 0.0)  # any other form is made from the given one
            forms |= {(operand, format)}
        return cost, forms, owed
