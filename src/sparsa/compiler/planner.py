"""Plans a program for the arguments of one call, from the tuning records that lie nearest to them."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from sparsa import heuristics
from sparsa.backends.cpu.runtime.counters import COUNTERS
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.candidates import Candidates
from sparsa.compiler.formats.format import is_carried, shape_fault
from sparsa.compiler.graph.format_candidates import adds_zeros, convertible, is_affordable, row_dimension
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.apply_choices import Rewriter
from sparsa.compiler.graph.passes.constant_folding import derived_constants
from sparsa.compiler.graph.passes.format_planning import best_plan
from sparsa.compiler.graph.tasks import Task, find_tasks
from sparsa.compiler.notation.expressions import Operand, Structure
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.records.cost_model import conversion_estimate
from sparsa.compiler.records.log import read_log
from sparsa.compiler.records.record import Choice, Option, Record, Situation
from sparsa.compiler.schedule.schedule import apply_steps
from sparsa.compiler.scheduling import initial_stage
from sparsa.errors import SparsaError
from sparsa.storage.pattern import Pattern
from sparsa.storage.profile import Profile, sketch


class Call:
    """The sizes and the patterns of one call's arguments. Any other size is taken from the call that was traced."""

    def __init__(self, graph: Graph, flat: Sequence[Any], patterns: Sequence[Pattern]) -> None:
        tensors = [operand for _, operand in graph.inputs if operand.structure is not None]
        self._patterns = dict(zip(tensors, patterns))
        self._sizes: dict[Size, int] = {}
        for place, operand in graph.inputs:
            if not operand.by_value:
                shape = self._patterns[operand].shape if operand in self._patterns else flat[place].shape
                self._sizes.update(zip((size.root for size in operand.shape), shape))

    def size(self, size: Size) -> int:
        return self._sizes.get(size.root, size.example)

    def patterns(self, task: Task) -> dict[Operand, Pattern]:
        """For each sparse operand that has an argument's pattern: that, with its dimensions in the operand's order."""
        found = {}
        for operand in (operand for operand in task.operands[1:] if operand.is_sparse):
            owner, dimensions = operand.pattern_owner or (operand, tuple(range(len(operand.shape))))
            if owner in self._patterns and sorted(dimensions) == list(range(len(dimensions))):
                pattern = self._patterns[owner].transposed([*map(dimensions.index, range(len(dimensions)))])
                more = [self.size(size) for size in operand.shape[len(dimensions) :]]
                if not more or len(pattern.parts) == 1:
                    found[operand] = pattern.extended(more) if more else pattern
        return found

    def situation(self, task: Task, threads: int) -> Situation:
        by_structure = {operand.structure: pattern for operand, pattern in self._patterns.items() if operand.is_sparse}
        structures = dict.fromkeys(operand.structure for operand in task.operands)
        sketches = tuple(sketch(by_structure[structure]) for structure in structures if structure in by_structure)
        constants = tuple(number for number, operand in enumerate(task.operands) if operand in task.constants)
        return Situation(tuple(self.size(index.extent) for index in task.node.indices), sketches, constants, threads)


class Planner:
    """A task that has no record follows the cost model if it reads any of the `weights`, which are constants."""

    def __init__(
        self, graph: Graph, constants: Sequence[Operand], weights: Sequence[Operand], backend: Backend
    ) -> None:
        self.graph, self.constants, self.weights, self.backend = graph, constants, set(weights), backend
        self.tasks = find_tasks(graph, derived_constants(graph, constants))
        # A program whose padding showed is run again, which one that has changed its arguments cannot be.
        self.may_pad = not any(node.writes for node in graph.nodes)
        known, processor = read_log().by_task if self.tasks else {}, backend.processor
        self.records = {task: [r for r in known.get(task.key, ()) if r.processor == processor] for task in self.tasks}
        is_clustered = backend.builds_patterns and any(
            is_carried(operand.format) and self.is_chained(task) for task in self.tasks for operand in task.operands
        )
        self.has_choices = bool(self.weights) or any(self.records.values()) or is_clustered
        self.threads = backend.threads if self.has_choices else 1
        self._estimates: dict[Hashable, list[Option]] = {}
        self._is_legal: dict[tuple[Task, Choice], bool] = {}

    @functools.cached_property
    def _products(self) -> collections.Counter[Structure | None]:
        """How many tasks make an array from each pattern. One in a loop counts twice."""
        dense = (task for task in self.tasks if task.original.result.structure is None)
        outside = set(self.graph.nodes)
        return collections.Counter(
            structure
            for task in dense
            for structure in {operand.structure for operand in task.operands if operand.is_sparse}
            for _ in range(1 if task.original in outside else 2)
        )

    def is_chained(self, task: Task) -> bool:
        """Whether its pattern serves several products, between which the arrays could stay in a clustered order."""
        return any(self._products[operand.structure] > 1 for operand in task.operands)

    def candidates(self, task: Task, call: Call, backend: Backend | None = None) -> Candidates:
        sizes = [call.size(index.extent) for index in task.node.indices]
        return Candidates(task, sizes, call.patterns(task), backend or self.backend, self.is_chained(task))

    def choose(
        self, call: Call, counts: bool = True, batch: int | None = None, reads_records: bool = True
    ) -> dict[Task, Choice]:
        options = {}
        for task in self.tasks:
            found = self.recorded_options(task, call) if reads_records and self.records[task] else None
            COUNTERS["tuned_misses" if found is None else "tuned_hits"] += counts
            if found is None and not self.weights.isdisjoint(task.operands):
                found = self._estimated_options(task, call, batch)
            if found:
                options[task] = found
        return self.choose_among(options)

    def choose_among(self, options: Mapping[Task, Sequence[Option]]) -> dict[Task, Choice]:
        usable = {task: [o for o in own if self.may_pad or not pads(task, o.choice)] for task, own in options.items()}
        plan = best_plan(self.graph, {task: [self._with_ends(task, o) for o in own] for task, own in usable.items()})
        return {task: plan[task].choice for task in usable if plan[task].choice != Choice()}

    def _with_ends(self, task: Task, option: Option) -> Option:
        """A kernel in a carried order was timed on arrays in that order. It owes its share of the way in and out."""
        if not any(is_carried(format) for _, format in option.choice.layout):
            return option
        result, sharers = task.operands[0], max(self._products[operand.structure] for operand in task.operands)
        copy = conversion_estimate(math.prod(size.example for size in result.shape), result.dtype.itemsize, True)
        return option._replace(seconds=option.seconds + 2 * copy / max(sharers, 1))

    def _estimated_options(self, task: Task, call: Call, batch: int | None) -> list[Option]:
        """A size that is neither fixed nor the weights' own is the batch's, and only a few of those are planned for."""
        own = {size.root for operand in self.weights for size in operand.shape}
        sizes = [
            call.size(size)
            if size.constant is not None or size.root in own
            else batch
            or min(heuristics.ESTIMATED_BATCHES, key=lambda own: abs(math.log(own / max(call.size(size), 1))))
            for size in (index.extent for index in task.node.indices)
        ]
        situation = call.situation(task, self.threads)
        likeness = tuple(round(measure * 2) for sketch in situation.sketches for measure in sketch[:-1])
        if (key := (task.key, *sizes, situation.constants, likeness)) not in self._estimates:  # equal layers share it
            self._estimates[key] = Candidates(task, sizes, call.patterns(task), self.backend).likeliest()
        return self._estimates[key]

    def recorded_options(self, task: Task, call: Call) -> list[Option] | None:
        """Converting a pattern costs many calls. So one that is only like the record's, and not constant, stays."""
        situation, fixed = (
            call.situation(task, self.threads),
            [i.extent.constant is not None for i in task.node.indices],
        )
        near: dict[Record, float] = {}
        for record in reversed(self.records[task]):  # so that the latest wins a tie
            if (distance := record.distance(situation, fixed)) is not None:
                near[record] = distance
        if not near:
            return None
        record = min(near, key=near.__getitem__)
        is_same, profiles = record.situation.sketches == situation.sketches, dict[Operand, Profile]()

        def suits(number: int, format: Any) -> bool:
            operand = task.operands[number]
            if operand.is_sparse and not is_same and operand not in task.constants:
                return False
            if is_carried(format) and not self.is_chained(task):  # it was timed with no look-ups
                return False
            if shape_fault(format, [call.size(size) for size in operand.shape]):
                return False
            if is_same or not operand.is_sparse:
                return True
            access, pattern = convertible(task, operand), call.patterns(task).get(operand)
            if access and pattern and operand not in profiles:
                profiles[operand] = Profile(pattern, row_dimension(task, access))
            return bool(access and pattern and is_affordable(task, access, format, profiles[operand]))

        legal = (option for option in record.options if self._allows(task, option.choice))
        return [option for option in legal if all(suits(*item) for item in option.choice.layout)]

    def _allows(self, task: Task, choice: Choice) -> bool:
        """A record is only data, and may have been edited."""
        if (task, choice) not in self._is_legal:
            try:
                node = Rewriter(Graph()).add(task, choice)
                stages = (initial_stage(node, part) for part in range(len(node.orders)))
                plans = [
                    apply_steps(node.schedule, stage, self.backend.plan)
                    for stage in stages
                    if node.schedule is not None
                ]
                self._is_legal[task, choice] = not any(plan.stage.provenance.bounds for plan in plans)
            except SparsaError:
                self._is_legal[task, choice] = False
        return self._is_legal[task, choice]


def pads(task: Task, choice: Choice) -> bool:
    found = ((convertible(task, task.operands[number]), format) for number, format in choice.layout)
    return any(access and adds_zeros(access, format) for access, format in found)
