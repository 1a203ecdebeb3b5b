"""The search for one task: the cost model orders the candidates, timing decides, and the fastest are varied further."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from sparsa import heuristics
from sparsa.autotune.measuring import Run, seconds_per_call
from sparsa.autotune.posterior import Posterior
from sparsa.autotune.trials import Trials
from sparsa.backends.cpu.runtime.failures import PaddingError
from sparsa.compiler.candidates import Candidate, Candidates
from sparsa.compiler.notation.expressions import Operand
from sparsa.compiler.records.record import Choice, Option


class Search:
    """`shares` says what part of an operand's conversion this task would pay, if others want it too."""

    def __init__(self, trials: Trials, shares: Mapping[Operand, float]) -> None:
        self.trials, self.task, self.shares = trials, trials.task, shares
        self.default = Option(Choice(), seconds_per_call([trials.default], 3, 0.1)[0])
        self.measured: dict[Choice, Option] = {}
        self.tried = self.wrong = self.too_large = 0
        self._runs: dict[Choice, Run] = {}
        self._pending: list[Candidate] = []
        self._seen: set[Candidate] = set()
        self._compiled: list[Candidate] = []  # and yet to be timed
        self._compiling_seconds = heuristics.SECONDS_TO_COMPILE_A_CANDIDATE
        self._overtaken: list[Choice] = []  # those that were best until one was far faster

    def _total(self, option: Option) -> float:
        paid = ((self.task.operands[n], seconds) for (n, _), seconds in zip(option.choice.layout, option.conversions))
        return option.seconds + sum(s * self.shares.get(o, 1) for o, s in paid if o not in self.task.constants)

    @property
    def best(self) -> Option:
        return min([self.default, *self.measured.values()], key=self._total)

    def run(self, candidates: Candidates, deadline: float, report: Callable[[], None]) -> None:
        posterior, longest = Posterior(candidates.default, self.default.seconds), 0.0
        unvaried: dict[Candidate, float] = {}  # those that were timed, with their totals
        self._seen.add(candidates.default)
        if time.perf_counter() + heuristics.SECONDS_TO_DESCEND < deadline:  # what needs several changes at once to pay
            self._offer(candidates.promising(heuristics.PROMISING_LAYOUTS))
        # The model's best goes first.
        favourite = min(self._pending, key=lambda candidate: self._total(candidate.option), default=None)
        self._vary(candidates, candidates.default, True, deadline)

        def ranking() -> list[Candidate]:
            self._vary_fastest(candidates, unvaried, deadline)
            return sorted(self._ranked(posterior, deadline), key=lambda candidate: candidate is not favourite)

        while time.perf_counter() + longest / 2 < deadline:
            if (candidate := self._next(ranking, deadline)) is None:
                break
            self._pending.remove(candidate)
            began = time.perf_counter()
            if option := self._measure(candidate):
                posterior.observe(candidate, option.seconds)
                unvaried[candidate] = self._total(option)
            longest = max(longest * 0.8, time.perf_counter() - began)
            report()

    def _ranked(self, posterior: Posterior, deadline: float) -> list[Candidate]:
        """By their best hopes. One that would be slow is left out if timing it would overrun the deadline."""
        hopes = zip(self._pending, posterior.hopes(self._pending))
        totals = {c: self._total(c.option._replace(seconds=seconds)) for c, seconds in hopes}
        affordable = (deadline - time.perf_counter()) / heuristics.CALLS_TO_AFFORD
        slowest = max(heuristics.NEAR_RATIO * self._total(self.best), affordable)
        kept = (candidate for candidate in totals if totals[candidate] <= slowest)
        return sorted(kept, key=lambda c: totals[c] * (1 + c.copies * heuristics.COST_OF_A_COPY))

    def _next(self, ranking: Callable[[], list[Candidate]], deadline: float) -> Candidate | None:
        """The first few are compiled side by side, and are then timed in turn, while nothing compiles."""
        self._compiled = [candidate for candidate in self._compiled if candidate in self._pending]
        if self._compiled or not (ranked := ranking()):
            return next(iter(self._compiled), None)
        (first, *others), began = ranked, time.perf_counter()
        large = {item for other in others for item in other.choice.layout if self.trials.is_large(item[0])}
        others = [other for other in others if large.intersection(other.choice.layout) <= {*first.choice.layout}]
        affordable = int((deadline - began) / (1.25 * self._compiling_seconds))
        if others := others[: max(0, min(self.trials.most_ahead, affordable) - 1)]:
            self._compiled = [first, *others]
            self.trials.compile_ahead([candidate.choice for candidate in self._compiled])
            self._compiling_seconds = (time.perf_counter() - began) / len(self._compiled)
        return first

    def _vary_fastest(self, candidates: Candidates, unvaried: dict[Candidate, float], deadline: float) -> None:
        """Those near the best; and slower ones too while there is little else to try, if a model can order them."""
        has_model = candidates.default.option.seconds > 0
        for parent in sorted(unvaried, key=unvaried.__getitem__):
            is_near = unvaried[parent] < heuristics.NEAR_RATIO * self._total(self.best)
            if not (is_near or (has_model and len(self._pending) < self.trials.most_ahead)):
                return
            del unvaried[parent]
            self._vary(candidates, parent, parent.choice == self.best.choice, deadline)

    def _vary(self, candidates: Candidates, parent: Candidate, is_best: bool, deadline: float) -> None:
        layout = parent.choice.layout
        nearby = [(layout, knobs) for knobs in parent.nearby]
        nearby += ((other, parent.knobs) for other in (candidates.layouts_near(layout) if is_best else ()))
        self._offer(candidates.make(*child) for child in nearby if time.perf_counter() < deadline)

    def _offer(self, candidates: Iterable[Candidate | None]) -> None:
        for candidate in candidates:
            if candidate and candidate not in self._seen:
                self._seen.add(candidate)
                self._pending.append(candidate)

    def _measure(self, candidate: Candidate) -> Option | None:
        choice, trials = candidate.choice, self.trials
        self.tried += 1
        try:
            run = trials.prepare(choice)
            if not trials.is_right(choice, run):
                self.wrong += 1
                return None
            option = candidate.option._replace(seconds=self._beside_best(run))
            if option.seconds < heuristics.NEAR_RATIO * self._total(self.best):
                again = 2 if option.seconds < heuristics.CONTENDING_RATIO * self._total(self.best) else 0
                seconds = statistics.median([option.seconds, *(self._anchored(run) for _ in range(again))])
                conversions = (  # a constant's is only needed by other programs, for which the estimate will do
                    estimate if self.task.operands[item[0]] in self.task.constants else trials.conversion_seconds(*item)
                    for item, estimate in zip(choice.layout, option.conversions)
                )
                option = Option(choice, seconds, tuple(conversions))
                if (
                    self._total(option) * heuristics.NEAR_RATIO < self._total(self.best)
                    and self.best.choice in self._runs
                ):
                    self._overtaken.append(self.best.choice)
                self.measured[choice], self._runs[choice] = option, run
                self._runs = {option.choice: self._runs[option.choice] for option in self._semifinalists()}
        except MemoryError:
            self.too_large += 1
            return None
        except PaddingError:
            return None
        return option

    def _beside_best(self, run: Run) -> float:
        """A shared machine's speed drifts by more than candidates differ, so only ratios are believed."""
        best = self.best
        theirs, ours = seconds_per_call([self._runs.get(best.choice, self.trials.default), run], 1, 0)
        return best.seconds * ours / theirs

    def _anchored(self, run: Run) -> float:
        """Beside the default too. Otherwise each lucky best would hand its luck on to all that are timed after it."""
        best, default = self.best, self.default
        if best is default or default.seconds > heuristics.SLOW_TASK_SECONDS:
            return self._beside_best(run)
        usual, theirs, ours = seconds_per_call([self.trials.default, self._runs[best.choice], run], 1, 0)
        return ours * math.sqrt(best.seconds / theirs * default.seconds / usual)

    def _finalists(self, choices: Iterable[Choice]) -> list[Option]:
        """The fastest; and the fastest of each kind that the planner may need, for another pattern or a shared plan."""
        ranked = sorted((self.measured[choice] for choice in choices), key=self._total)
        kinds: dict[object, Option] = {}
        for option in ranked:
            changed = [(self.task.operands[number], format) for number, format in option.choice.layout]
            kinds.setdefault(any(o.is_sparse or o in self.task.constants for o, _ in changed), option)
            if len(kinds) < 8:
                kinds.setdefault(tuple(item for item in changed if item[0] in self.shares), option)
        return list(dict.fromkeys([*ranked[: heuristics.FINALISTS], *kinds.values()]))

    def _semifinalists(self) -> list[Option]:
        """The finalists, and the best of each layout that is near. Which wins depends on how busy the machine is.

        So those that were last overtaken by far stay too: another program may just then have taken their cores.
        """
        ranked = sorted((self.measured[choice] for choice in self._runs), key=self._total)
        near = [option for option in ranked if self._total(option) < heuristics.NEAR_RATIO * self._total(ranked[0])]
        leaders = [o for n, o in enumerate(near) if all(o.choice.layout != other.choice.layout for other in near[:n])]
        room = heuristics.SEMIFINALISTS if self.default.seconds < heuristics.SLOW_TASK_SECONDS else 0
        overtaken = [option for option in ranked if option.choice in self._overtaken[-2:]]
        others = list(dict.fromkeys([*overtaken, *leaders, *near]))[:room]
        return list(dict.fromkeys([*self._finalists(self._runs), *others]))

    def options_so_far(self) -> list[Option]:
        return [self.default, *self._useful(self._finalists(self._runs))]

    def confirm(self, seconds: float) -> list[Option]:
        """Times the finalists again beside the default, since the fastest of many is partly the luckiest."""
        if len(self._runs) > len(self._finalists(self._runs)):
            seconds /= 2
            self._race(self._semifinalists(), seconds)
        if self._runs:
            self._race(self._finalists(self._runs), seconds)
        options = self.options_so_far()
        self._runs = {option.choice: self._runs[option.choice] for option in options[1:]}
        return options

    def _race(self, options: Sequence[Option], seconds: float) -> None:
        self._runs = {option.choice: self._runs[option.choice] for option in options}
        default, *times = seconds_per_call([self.trials.default, *self._runs.values()], 15, seconds)
        self.default = self.default._replace(seconds=default)
        self.measured = {old.choice: old._replace(seconds=new) for old, new in zip(options, times)}

    def _useful(self, options: Iterable[Option]) -> list[Option]:
        """One that is no faster by itself may still spare a neighbour's conversion."""
        spares = (any(self.task.operands[n] in self.shares for n, _ in option.choice.layout) for option in options)
        return [
            option
            for option, may in zip(options, spares)
            if may or option.seconds * heuristics.LEAST_GAIN < self.default.seconds
        ]
