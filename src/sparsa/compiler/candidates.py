"""The candidates of a task: a layout and a schedule, with what the cost model expects of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from sparsa import heuristics
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.formats.format import AnyFormat, Format, clustered_dimensions, is_dense
from sparsa.compiler.graph.format_candidates import convertible, formats_for, row_dimension, twins
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.apply_choices import Rewriter, is_turn
from sparsa.compiler.graph.tasks import Task, letter
from sparsa.compiler.notation.expressions import Access, Operand, accesses, evaluated
from sparsa.compiler.records.cost_model import conversion_estimate, count_copies
from sparsa.compiler.records.record import Choice, Layout, Option
from sparsa.compiler.schedule.nest import Stage
from sparsa.compiler.schedule.schedule import apply_steps, with_operand_names
from sparsa.compiler.schedule.stage_analysis import Knobs, StageAnalysis
from sparsa.compiler.scheduling import initial_stage
from sparsa.errors import ScheduleError
from sparsa.storage.pattern import Pattern
from sparsa.storage.profile import Profile


@dataclass(frozen=True, eq=False)
class Candidate:
    """`option` holds the estimated times. `nearby` are the knobs that differ from its own in one choice."""

    option: Option
    knobs: Knobs
    nearby: Sequence[Knobs]
    copies: int  # of the innermost body in its code

    @property
    def choice(self) -> Choice:
        return self.option.choice


@dataclass(frozen=True)
class _Arrangement:
    stages: Sequence[Stage]
    analysis: StageAnalysis
    forms: Mapping[Operand, Operand]


class Candidates:
    """`patterns` has those of the sparse operands that are known before the program runs.

    A task `is_chained` if other products share its pattern, and so could share a clustered order.
    """

    def __init__(
        self,
        task: Task,
        sizes: Sequence[int],
        patterns: Mapping[Operand, Pattern],
        backend: Backend,
        is_chained: bool = False,
    ) -> None:
        self.is_chained = is_chained
        self.task, self.sizes, self.backend, self.target = task, sizes, backend, backend.target
        self._arrangements: dict[Layout, _Arrangement | None] = {}
        self._made: dict[Choice, Candidate | None] = {}
        self.profiles: dict[Operand, Profile] = {}
        for access in accesses(task.node.value):
            if access.operand.is_sparse and access.operand in patterns and access.operand not in self.profiles:
                self.profiles[access.operand] = Profile(patterns[access.operand], row_dimension(task, access))
        default = self.make((), {})
        assert default is not None
        self.default = default

    @functools.cached_property
    def _never_prefetches(self) -> bool:
        sizes = dict(zip(self.task.node.indices, self.sizes))
        return all(
            not access.is_scatter
            and math.prod(sizes[index] for index in access.indices) * access.dtype.itemsize
            <= heuristics.CACHES_TO_PREFETCH * self.target.cache_bytes
            for access in accesses(self.task.node.value)
            if not access.operand.is_sparse
        )

    @functools.cached_property
    def _changes(self) -> list[list[Layout]]:
        return list(self._possible_changes()) if self.backend.builds_patterns else []

    def _possible_changes(self) -> Iterator[list[Layout]]:
        """For each operand, or set of operands on one pattern, the ways that it could be stored."""
        task, sizes, done = self.task, dict(zip(self.task.node.indices, self.sizes)), set[Operand]()
        for operand in task.operands:
            if operand in done or (access := convertible(task, operand)) is None:
                continue
            together = [twin for twin in twins(task, access) if twin in evaluated(task.node.value)] or [access]
            done.update(twin.operand for twin in together)
            if all(convertible(task, twin.operand) and twin.subscripts == access.subscripts for twin in together):
                formats = formats_for(task, access, sizes, self.profiles.get(operand), self.target, self.is_chained)
                numbers = [task.operands.index(twin.operand) for twin in together]
                yield [tuple((number, format) for number in numbers) for format in formats]

    def layouts_near(self, layout: Layout) -> Iterator[Layout]:
        """Those in which one operand's format differs; and the one in which every array that can be is turned."""
        turned = dict(layout)
        for changes in filter(None, self._changes):
            kept = [item for item in layout if item[0] not in dict(changes[0])]
            yield from (tuple(sorted([*kept, *change], key=lambda item: item[0])) for change in ((), *changes))
            turned.update(item for item in changes[0] if is_turn(self.task.operands[item[0]], item[1]))
        yield tuple(sorted(turned.items(), key=lambda item: item[0]))

    def listed(self) -> list[Candidate]:
        """Each layout near the given one, with its default schedule and those one choice away. The default is first."""
        starts = [candidate for layout in ((), *self.layouts_near(())) if (candidate := self.make(layout, {}))]
        varied = (self.make(start.choice.layout, knobs) for start in starts for knobs in start.nearby)
        return list(dict.fromkeys([*starts, *filter(None, varied)]))

    def likeliest(self) -> list[Option]:
        """For the planner, when nothing was measured."""
        return [self.default.option._replace(choice=Choice()), *(candidate.option for candidate in self.promising(3))]

    def promising(self, layouts: int) -> list[Candidate]:
        """The ends of descents on the cost model: in the given layout, and in so many of the best others."""

        def total(candidate: Candidate) -> float:
            paid = zip(candidate.choice.layout, candidate.option.conversions)
            return candidate.option.seconds + sum(
                s for (n, _), s in paid if self.task.operands[n] not in self.task.constants
            )

        def descend(candidate: Candidate) -> Candidate:
            nearby = filter(None, (self.make(candidate.choice.layout, knobs) for knobs in candidate.nearby))
            best = min([candidate, *nearby], key=total)
            return descend(best) if total(best) < 0.97 * total(candidate) else candidate

        given = descend(self.default)
        starts = sorted(filter(None, (self.make(layout, given.knobs) for layout in self.layouts_near(()))), key=total)
        return [given, *map(descend, starts[:layouts])]

    def make(self, layout: Layout, knobs: Knobs) -> Candidate | None:
        """None if the layout or the schedule is not legal."""
        if (arrangement := self._arrange(layout)) is None:
            return None
        if self._never_prefetches and (layout or knobs):  # it would only cost time to compile
            knobs = {**knobs, "prefetch": 0}
        try:
            schedule, nearby = arrangement.analysis.vary(self.backend.choose_schedule, knobs)
        except ScheduleError:
            return None
        letters = {operand.name: letter(number) for number, operand in reversed(list(enumerate(self.task.operands)))}
        # The parts of a composite are not alike, so each keeps its own default.
        is_default = len(arrangement.stages) > 1
        choice = Choice(layout, None if is_default else with_operand_names(schedule, letters))
        if choice not in self._made:
            try:
                plan = apply_steps(schedule, arrangement.stages[0], self.backend.plan)
            except ScheduleError:
                self._made[choice] = None
                return None
            copies = count_copies(plan, self.target)
            forms = ((arrangement.forms.get(operand, operand), profile) for operand, profile in self.profiles.items())
            profiles = {
                form.structure: profile.clustered if clustered_dimensions(form.format) else profile
                for form, profile in forms
                if form.structure
            }
            seconds = self.backend.estimate(plan, self.sizes, profiles)
            option = Option(
                choice, seconds * (1.5 if is_default else 1), tuple(self._conversion(*item) for item in layout)
            )
            self._made[choice] = Candidate(option, arrangement.analysis.knobs, [] if is_default else nearby, copies)
        return self._made[choice]

    def _conversion(self, number: int, format: AnyFormat) -> float:
        operand = self.task.operands[number]
        if not (operand.has_values or is_dense(format)):
            return 0.0
        if profile := self.profiles.get(operand):
            stored = profile.value_count(format) if isinstance(format, Format) else profile.count
            return conversion_estimate(stored, operand.dtype.itemsize + 8, is_native=True)
        access = convertible(self.task, operand)
        assert isinstance(access, Access)
        stored = math.prod(self.sizes[self.task.node.indices.index(index)] for index in access.indices)
        return conversion_estimate(stored, operand.dtype.itemsize, is_turn(operand, format))

    def _arrange(self, layout: Layout) -> _Arrangement | None:
        if layout not in self._arrangements:
            rewriter = Rewriter(Graph())
            node = rewriter.add(self.task, Choice(layout))
            forms = {operand: form for (operand, _), form in rewriter.forms.items()}
            # If the loops cannot follow a format, the operand is converted once more, and nothing is gained.
            is_followed = {*self.task.operands, *forms.values()}.issuperset(node.operands)
            stages = [initial_stage(node, part) for part in range(len(node.orders))]
            analysis = StageAnalysis(stages[0], self.target, self.backend.threads)
            self._arrangements[layout] = _Arrangement(stages, analysis, forms) if is_followed else None
        return self._arrangements[layout]
