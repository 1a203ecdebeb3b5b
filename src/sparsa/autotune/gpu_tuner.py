"""Tunes a program on a GPU: changes one choice of one task at a time, and keeps it if the whole program is faster.

The whole is what is timed, because a task with a schedule of its own no longer shares a kernel with its neighbours.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sparsa.autotune.isolation import without_updates
from sparsa.autotune.listing import public_candidate
from sparsa.autotune.measuring import agrees
from sparsa.autotune.report import Report, TaskReport, progress_bar
from sparsa.autotune.search import LEAST_GAIN
from sparsa.backends.cuda.default_schedules import varied_schedules
from sparsa.backends.cuda.executable import DeviceExecutable, Placed
from sparsa.backends.cuda.gpu_program import Program
from sparsa.compiler.graph.graph_printer import format_node
from sparsa.compiler.graph.tasks import Task, letter
from sparsa.compiler.graph.views import store_views
from sparsa.compiler.records.log import append_records
from sparsa.compiler.records.record import Choice, Option, Record
from sparsa.compiler.row_fusion import initial_stage
from sparsa.compiler.schedule.schedule import Schedule, with_operand_names
from sparsa.compiler.schedule.stage_analysis import Knobs
from sparsa.dispatch.device_calls import DeviceCall, trace_for_device
from sparsa.dispatch.programs import Operator, forget_programs, spread
from sparsa.errors import CompilerError

_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 3, 0.005, 100


class _Trial(NamedTuple):
    schedules: dict[str, Schedule]  # by the tasks' keys
    executable: DeviceExecutable


def tune_on_device(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    seconds: float,
    is_shown: bool,
) -> Report:
    operator, static, arguments, names = spread(operator, static, arguments, names)
    deadline, call = time.perf_counter() + seconds, DeviceCall(arguments, names)
    with call.session, progress_bar(seconds, is_shown) as show:
        call.read()
        tuning = _Tuning(operator, static, call)
        try:
            for task in tuning.tasks:
                tuning.search(task, deadline, show)
        finally:
            tuning.save()
        report = tuning.report()
    if is_shown:
        print(report, file=sys.stderr)
    return report


class _Tuning:
    def __init__(self, operator: Operator, static: tuple[Any, ...], call: DeviceCall) -> None:
        self.call, (self.trace, self.traced) = call, trace_for_device(operator, static, call.labelled, call.session)
        self.flat = call.traced_arguments(self.traced)[0]
        self.graph = without_updates(self.trace.graph)
        store_views(self.graph)
        self.default = self.best = self._compile({})
        self.expected = self._results(self.default)
        self.tasks = list({task.key: task for task in self.default.executable.program.tasks}.values())
        self.times: dict[str, tuple[float, float]] = {}  # of the program, without a task's schedule and with it
        self.counts: Counter[tuple[str, str]] = Counter()
        once = call.device.time(lambda: self._run(self.default), call.session.stream)
        self.calls = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / max(once, 1e-9))))

    def _compile(self, schedules: dict[str, Schedule]) -> _Trial:
        device, trace = self.call.device, self.trace
        program = Program(self.graph.fork(), device.target, trace.unaligned, lambda task: schedules.get(task.key))
        return _Trial(schedules, DeviceExecutable(program, device))

    def _run(self, trial: _Trial) -> list[Any]:
        if (results := trial.executable.run(self.flat, self.call.session)) is None:
            raise CompilerError("a program refused the arguments that it was compiled for")
        return results

    def _results(self, trial: _Trial) -> list[Any]:
        session, arrays = self.call.session, (r.values if isinstance(r, Placed) else r for r in self._run(trial))
        return [session.download(session.view(array, "a result")) for array in arrays if array is not None]

    def _race(self, *trials: _Trial) -> list[float]:
        """The median seconds of a call of each, by the GPU's events, in alternating rounds."""

        def seconds(trial: _Trial) -> float:
            def calls() -> None:
                for _ in range(self.calls):
                    self._run(trial)

            return max(self.call.device.time(calls, self.call.session.stream), 1e-9) / self.calls

        return [*map(statistics.median, zip(*([*map(seconds, trials)] for _ in range(_ROUNDS))))]

    def search(self, task: Task, deadline: float, show: Callable[[str], None]) -> None:
        """It has an equal share of the time that is left, and starts again from each schedule that gains."""
        end = time.perf_counter() + (deadline - time.perf_counter()) / (len(self.tasks) - self.tasks.index(task))
        letters = {operand.name: letter(number) for number, operand in enumerate(task.operands)}
        seen: set[Schedule] = set()
        pending: list[Knobs] = [{}] if len(task.node.orders) == 1 else []
        while pending:
            for knobs, schedule in varied_schedules(initial_stage(task.node), self.call.device.target, pending.pop()):
                if time.perf_counter() > end:
                    return
                if schedule not in seen:
                    seen.add(schedule)
                    pending = [knobs] if self._gains(task, with_operand_names(schedule, letters)) else pending
                    show(f"task {self.tasks.index(task) + 1} of {len(self.tasks)}: {len(seen)} tried")

    def _gains(self, task: Task, schedule: Schedule) -> bool:
        self.counts[task.key, "tried"] += 1
        trial = self._compile({**self.best.schedules, task.key: schedule})
        try:
            is_right = all(map(agrees, self._results(trial), self.expected))
        except MemoryError:
            self.counts[task.key, "too large"] += 1
            return False
        self.counts[task.key, "wrong"] += not is_right
        before, after = self._race(self.best, trial) if is_right else (0, 0)
        if gains := after * LEAST_GAIN < before:
            self.best, self.times[task.key] = trial, (max(before, self.times.get(task.key, (0, 0))[0]), after)
        return gains

    def _choice(self, task: Task) -> Choice:
        return Choice((), self.best.schedules.get(task.key))

    def save(self) -> None:
        """A task that gained nothing is recorded too, so that an older record no longer counts."""
        situations, records = self.call.situations(self.traced), []
        for task in (task for task in self.tasks if self.counts[task.key, "tried"]):
            before, after = self.times.get(task.key, (0, 0))
            options = Option(Choice(), before), *[Option(self._choice(task), after)] * (task.key in self.times)
            records.append(Record(task.key, self.call.device.processor, situations.situation(task, 1), options))
        append_records(records)
        forget_programs({record.task for record in records})

    def report(self) -> Report:
        before, after = self._race(self.default, self.best) if self.times else self._race(self.default) * 2
        tasks = (
            TaskReport(
                format_node(task.node),
                public_candidate(task, self._choice(task)),
                *self.times.get(task.key, (before, before)),
                *(self.counts[task.key, outcome] for outcome in ("tried", "wrong", "too large")),
            )
            for task in self.tasks
        )
        return Report(before, after, 0, tuple(tasks))
