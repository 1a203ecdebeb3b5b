"""`tune`: searches each task of a program, plans them together, checks the whole, and records what it found."""

from __future__ import annotations

import collections
import copy
import math
import numbers
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sparsa import heuristics
from sparsa.array.type_aliases import PyTree
from sparsa.autotune.isolation import operand_values, without_updates
from sparsa.autotune.listing import public_candidate, traced_for_tuning
from sparsa.autotune.measuring import OnBackend, agrees, seconds_per_call
from sparsa.autotune.report import Report, TaskReport, is_interactive, progress_bar
from sparsa.autotune.search import Search
from sparsa.autotune.trials import Trials
from sparsa.backends.cpu.adaptive import Variant
from sparsa.backends.cpu.runtime.failures import PaddingError
from sparsa.backends.cpu.runtime.linker import fully_optimizing
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.planner import Call, Planner
from sparsa.compiler.records.log import append_records
from sparsa.compiler.records.record import Choice, Option, Record, Situation
from sparsa.dispatch.programs import TracedCall, forget_programs
from sparsa.errors import CompilerError, SparsaTypeError, SparsaValueError


def tune(
    f: Callable[..., PyTree],
    /,
    *arguments: PyTree,
    seconds: float = 10,
    progress: bool | None = None,
    **keywords: PyTree,
) -> Report:
    """Finds the fastest formats and schedules for `f` on these arguments, in about so many seconds.

    Later calls on similar arguments use them, in later processes too. Ctrl-C keeps the best so far.

    Parameters
    ----------
    f
        A jitted or plain function, a `sparsa.nn.Linear`, or the step that an optimizer's `minimize` gives.
    *arguments, **keywords
        Those of a call of `f`. They are not changed.
    seconds
        The time to spend. The default program is compiled and run, however little it is.
    progress
        Whether to show a progress bar and the report; by default only in a terminal or a notebook.

    Returns
    -------
    Report
        The default and tuned times, and what was chosen for each task.

    Examples
    --------
    >>> A = sa.constant(sa.random(200, density=0.05, rng=0))
    >>> report = sa.tune(lambda A, x: A @ x, A, np.ones(200), seconds=0.1, progress=False)
    >>> report.tuned_seconds <= report.default_seconds
    True
    """
    seconds = seconds[()] if isinstance(seconds, np.ndarray) else seconds
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise SparsaTypeError(f"seconds must be a number, not {seconds!r}")
    if not 0 <= seconds < math.inf:
        raise SparsaValueError(f"seconds must be finite and not negative, not {seconds}")
    deadline, is_shown = time.perf_counter() + float(seconds), is_interactive() if progress is None else progress
    with (
        fully_optimizing(),
        traced_for_tuning(f, arguments, keywords) as traced,
        progress_bar(float(seconds), is_shown) as show,
    ):
        tuning = _Tuning(*traced)
        try:
            report = tuning.run(deadline, float(seconds) * heuristics.CONFIRMING_SHARE, show)
        except KeyboardInterrupt:
            found = {task: search.options_so_far() for task, search in tuning.searches.items()}
            tuning.save(
                {task: options for task, options in found.items() if _gain(options) > tuning.earlier_gain(task)}
            )
            raise
    if is_shown:
        print(report, file=sys.stderr)
    return report


def _gain(options: Sequence[Option]) -> float:
    """The default comes first."""
    return max((options[0].seconds / option.seconds for option in options if option.seconds), default=1.0)


class _Tuning:
    def __init__(self, traced: TracedCall, planner: Planner, call: Call) -> None:
        self.arguments, self.call = (traced.flat, traced.patterns), call
        self.planner, self.backend = copy.copy(planner), planner.backend
        self.planner.graph = without_updates(planner.graph)
        self.situations = {task: call.situation(task, planner.backend.threads) for task in planner.tasks}
        # Tasks that are alike are searched once, and have one record.
        first: dict[tuple[str, Situation], Task] = {}
        self.models = {task: first.setdefault((task.key, own), task) for task, own in self.situations.items()}
        self.searches: dict[Task, Search] = {}

    def _program(self, choices: Mapping[Task, Choice]) -> OnBackend:
        prepared = Variant(self.planner, choices).prepare(*self.arguments)
        if prepared is None or prepared.run(*self.arguments) is None:
            raise CompilerError("a program refused the arguments that it was compiled for")
        return OnBackend(lambda: prepared.run(*self.arguments), self.backend)

    def _shares(self) -> dict[Operand, float]:
        """A conversion may be shared with the other readers, or be spared by the task that makes the operand."""
        readers = collections.Counter(operand for task in self.planner.tasks for operand in task.operands[1:])
        made = {task.operands[0] for task in self.planner.tasks}
        return {
            o: 0.3 if o in made and o.structure is None else 1 / n for o, n in readers.items() if n > 1 or o in made
        }

    def run(self, deadline: float, confirming: float, show: Callable[[str], None]) -> Report:
        began = time.perf_counter()
        default = self._program({})
        # The tuned program will take about as long to compile, and each of its conversions must be made again.
        reserve = confirming + 1.25 * (time.perf_counter() - began) + 0.02 * (deadline - began)
        values, shares = operand_values(self.planner.graph, *self.arguments, self.backend), self._shares()
        tasks = [task for task in dict.fromkeys(self.models.values()) if all(o in values for o in task.operands[1:])]
        spaces = {task: self.planner.candidates(task, self.call) for task in tasks}
        counts = collections.Counter(self.models.values())
        weights = {task: space.default.option.seconds * counts[task] + 1e-7 for task, space in spaces.items()}
        options = {}
        for number, task in enumerate(sorted(tasks, key=weights.__getitem__)):  # what a small one leaves goes on
            left, share = deadline - reserve - time.perf_counter(), weights[task] / sum(weights.values())
            del weights[task]
            if left * share < 0.15:
                continue
            end = time.perf_counter() + left * share * (1 - heuristics.RACING_SHARE)
            search = self.searches[task] = Search(Trials(task, values, self.backend), shares)

            def report() -> None:
                gain = search.default.seconds / search.best.seconds  # noqa: B023
                show(f"task {number + 1} of {len(tasks)}: {search.tried} tried, {gain:.2f}x")  # noqa: B023

            search.run(spaces[task], end, report)
            options[task] = search.confirm(left * share * heuristics.RACING_SHARE)
        show("checking the whole program")
        return self._conclude(default, options, deadline, confirming)

    def _plan(self, options: Mapping[Task, Sequence[Option]]) -> dict[Task, Choice]:
        return self.planner.choose_among({task: options[m] for task, m in self.models.items() if m in options})

    def _conclude(
        self, default: OnBackend, options: dict[Task, list[Option]], deadline: float, confirming: float
    ) -> Report:
        """Kernels that win alone may lose together, by spoiling a fusion. Those that gained least then give way."""
        while choices := self._plan(options):
            try:
                tuned = self._program(choices)
                if all(map(agrees, tuned.results(), default.results())):
                    before, after = seconds_per_call([default, tuned], 11, confirming)
                    if after * heuristics.LEAST_GAIN < before:
                        break
            except PaddingError:  # these very arguments have an infinity, so the program cannot be timed on them
                before = sum(own[0].seconds for own in options.values())
                after = sum(min(option.seconds for option in own) for own in options.values())
                break
            except MemoryError:
                pass
            changed = {self.models[task] for task in choices}
            gains = {task: options[task][0].seconds - min(o.seconds for o in options[task]) for task in changed}
            dropped = sorted(gains, key=gains.__getitem__)
            for task in dropped if time.perf_counter() > deadline else dropped[: (len(dropped) + 1) // 2]:
                options[task] = options[task][:1]
        else:
            before = after = seconds_per_call([default], 3, confirming)[0]
        self.save(options)
        return self._report(before, after, options, choices)

    def _report(
        self, before: float, after: float, options: Mapping[Task, Sequence[Option]], choices: Mapping[Task, Choice]
    ) -> Report:
        reports, once = [], {}
        for task, model in self.models.items():
            if search := self.searches.get(model):
                choice = choices.get(task, Choice())
                times = options[model][0].seconds, next(o.seconds for o in options[model] if o.choice == choice)
                counts = search.tried, search.wrong, search.too_large
                reports.append(TaskReport(task.node.describe(), public_candidate(task, choice), *times, *counts))
                for number, format in choice.layout:
                    if (operand := task.operands[number]).is_sparse or operand in task.constants:
                        once[operand, format] = search.trials.packing_seconds[number, format]
        return Report(before, after, sum(once.values()), tuple(reports))

    def earlier_gain(self, task: Task) -> float:
        """That of the record which serves it now. An unfinished search must not hide that behind a worse one."""
        return _gain(self.planner.recorded_options(task, self.call) or ())

    def save(self, options: Mapping[Task, Sequence[Option]]) -> None:
        """A task that got no time has a record too, unless an earlier one serves it."""
        processor, records = self.backend.processor, []
        for task in dict.fromkeys(self.models.values()):
            if task in options or self.earlier_gain(task) == 1:
                own = tuple(options.get(task, [Option(Choice(), 0.0)]))
                records.append(Record(task.key, processor, self.situations[task], own))
        append_records(records)
        forget_programs({task.key for task in self.models})
