"""Tunes just the products with a model's packed weights, which spares compiling and running the program around them."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.autotune.search import Search
from sparsa.autotune.trials import Trials
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.log import append_records
from sparsa.compiler.records.record import Record
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.values import aligned_empty


class AtBatch(Call):
    """A call in which every size that is not fixed is the batch's."""

    def __init__(self, graph: Graph, flat: Sequence[Any], patterns: Sequence[Pattern], batch: int) -> None:
        super().__init__(graph, flat, patterns)
        self._batch = batch

    def size(self, size: Size) -> int:
        return self._batch if size.constant is None else size.constant


def _drawn(operand: Operand, call: Call) -> Any:
    """Wide integers may be ids, and zero is the one that is surely in range."""
    shape = [call.size(operand.shape[dimension]) for dimension in operand.order]
    array = aligned_empty(int(np.prod(shape)), operand.dtype).reshape(shape)
    is_ids = operand.dtype.kind in "iu" and operand.dtype.itemsize > 1
    array[...] = 0 if is_ids else np.random.default_rng(0).uniform(1, 9, shape)
    return array.transpose(np.argsort(operand.order))


def tune_weights(
    planner: Planner, flat: Sequence[Any], patterns: Sequence[Pattern], batch: int, seconds: float
) -> None:
    """Records the best options for each kind of task with constant weights. The other operands are drawn."""
    deadline, call = time.perf_counter() + seconds, AtBatch(planner.graph, flat, patterns, batch)
    remaining, threads = iter(patterns), planner.backend.threads
    given = {
        o: flat[p] if o.structure is None else Stored(next(remaining), flat[p + 1]) for p, o in planner.graph.inputs
    }
    weights, kinds = planner.weights.intersection(planner.constants), dict[Hashable, list[Task]]()
    for task in planner.tasks:
        is_drawable = all(o in planner.constants or not (o.structure or o.by_value) for o in task.operands[1:])
        if is_drawable and not weights.isdisjoint(task.operands):
            kinds.setdefault((task.key, call.situation(task, threads).sizes), []).append(task)
    spaces = {tasks[0]: planner.candidates(tasks[0], call) for tasks in kinds.values()}
    costs = {tasks[0]: spaces[tasks[0]].default.option.seconds * len(tasks) + 1e-7 for tasks in kinds.values()}
    for task in sorted(costs, key=costs.__getitem__):  # what a small one leaves goes on
        share = (deadline - time.perf_counter()) * costs[task] / sum(costs.values())
        del costs[task]
        if share < heuristics.SECONDS_TO_DESCEND:  # which finds what the cost model would choose with no record
            continue
        values = {o: given[o] if o in planner.constants else _drawn(o, call) for o in task.operands[1:]}
        search = Search(Trials(task, values, planner.backend), {})
        search.run(
            spaces[task],
            time.perf_counter() + max(share * (1 - heuristics.RACING_SHARE), 1.1 * heuristics.SECONDS_TO_DESCEND),
            lambda: None,
        )
        options = search.confirm(share * heuristics.RACING_SHARE)
        if search.tried:
            append_records([Record(task.key, planner.backend.processor, call.situation(task, threads), tuple(options))])
