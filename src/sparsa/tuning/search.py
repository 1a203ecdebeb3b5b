"""The search for one task: the cost model orders the candidates, timing decides, and the fastest are varied further."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping

from sparsa.driver.candidates import Candidate, Candidates
from sparsa.notation.expressions import Operand
from sparsa.records.record import Choice, Layout, Option
from sparsa.runtime.failures import PaddingError
from sparsa.tuning.measuring import Run, seconds_per_call
from sparsa.tuning.trials import Trials

_TRUST = 0.6  # the power to which the model's ratio between two candidates is believed
_OPTIMISM = 0.85  # about a layout that has not been tried
_NEAR, _NEAR_FOR_NEW_LAYOUT, _HOPELESS = 1.08, 1.4, 1.7  # times the best so far
_FINALISTS = 3
LEAST_GAIN = 1.02  # below which the default stays


class Search:
    """`shares` says what part of an operand's conversion this task would pay, if others want it too."""

    def __init__(self, trials: Trials, shares: Mapping[Operand, float]) -> None:
        self.trials, self.task, self.shares = trials, trials.task, shares
        self.default = Option(Choice(), seconds_per_call([trials.default], 3, 0.1)[0])
        self.measured: dict[Choice, Option] = {}
        self.tried = self.wrong = self.too_large = 0
        self._runs: dict[Choice, Run] = {}
        self._expected: dict[Candidate, float] = {}
        self._seen: set[Candidate] = set()
        self._visited: set[Layout] = {()}

    def _total(self, option: Option) -> float:
        paid = ((self.task.operands[n], seconds) for (n, _), seconds in zip(option.choice.layout, option.conversions))
        return option.seconds + sum(s * self.shares.get(o, 1) for o, s in paid if o not in self.task.constants)

    @property
    def best(self) -> Option:
        return min([self.default, *self.measured.values()], key=self._total)

    def run(self, candidates: Candidates, deadline: float, report: Callable[[], None]) -> None:
        self._seen.add(candidates.default)
        self._vary(candidates, candidates.default, self.default, deadline)
        longest = 0.0
        while self._expected and time.perf_counter() + longest / 2 < deadline:
            candidate = min(self._expected, key=self._promise)
            if self._promise(candidate) > _HOPELESS * self._total(self.best):
                break
            del self._expected[candidate]
            began, is_new = time.perf_counter(), candidate.choice.layout not in self._visited
            self._visited.add(candidate.choice.layout)
            if option := self._measure(candidate):
                if self._total(option) < (_NEAR_FOR_NEW_LAYOUT if is_new else _NEAR) * self._total(self.best):
                    self._vary(candidates, candidate, option, deadline)
            longest = max(longest * 0.8, time.perf_counter() - began)
            report()

    def _promise(self, candidate: Candidate) -> float:
        return self._expected[candidate] * (1 if candidate.choice.layout in self._visited else _OPTIMISM)

    def _vary(self, candidates: Candidates, parent: Candidate, measured: Option, deadline: float) -> None:
        layout = parent.choice.layout
        nearby = [(layout, picks) for picks in parent.nearby]
        if measured is self.best:
            nearby += ((other, parent.picks) for other in candidates.layouts_near(layout))
        for other, picks in nearby:
            if time.perf_counter() < deadline and (child := candidates.make(other, picks)) and child not in self._seen:
                seconds = measured.seconds * ((child.option.seconds + 1e-7) / (parent.option.seconds + 1e-7)) ** _TRUST
                expected = self._total(child.option._replace(seconds=seconds))
                self._expected[child] = min(expected, self._expected.get(child, expected))

    def _measure(self, candidate: Candidate) -> Option | None:
        choice, trials = candidate.choice, self.trials
        self._seen.add(candidate)
        self.tried += 1
        try:
            run = trials.prepare(choice)
            if not trials.is_right(choice, run):
                self.wrong += 1
                return None
            option = candidate.option._replace(seconds=seconds_per_call([run], 1, 0)[0])
            if option.seconds < _NEAR_FOR_NEW_LAYOUT * self._total(self.best):
                seconds = min(option.seconds, *seconds_per_call([run], 1, 0))
                conversions = (  # a constant's is only needed by other programs, for which the estimate will do
                    estimate if self.task.operands[item[0]] in self.task.constants else trials.conversion_seconds(*item)
                    for item, estimate in zip(choice.layout, option.conversions)
                )
                option = Option(choice, seconds, tuple(conversions))
                self.measured[choice], self._runs[choice] = option, run
                self._runs = {option.choice: self._runs[option.choice] for option in self._finalists(self._runs)}
        except MemoryError:
            self.too_large += 1
            return None
        except PaddingError:
            return None
        return option

    def _finalists(self, choices: Iterable[Choice]) -> list[Option]:
        """The fastest; and the fastest of each kind that the planner may need, for another pattern or a shared plan."""
        ranked = sorted((self.measured[choice] for choice in choices), key=self._total)
        kinds: dict[object, Option] = {}
        for option in ranked:
            changed = [(self.task.operands[number], format) for number, format in option.choice.layout]
            kinds.setdefault(any(o.is_sparse or o in self.task.constants for o, _ in changed), option)
            if len(kinds) < 8:
                kinds.setdefault(tuple(item for item in changed if item[0] in self.shares), option)
        return list(dict.fromkeys([*ranked[:_FINALISTS], *kinds.values()]))

    def options_so_far(self) -> list[Option]:
        return [self.default, *self._useful(self._finalists(self._runs))]

    def confirm(self, seconds: float) -> list[Option]:
        """Times the finalists again beside the default, since the fastest of many is partly the luckiest."""
        finalists = self._finalists(self._runs)
        if finalists:
            runs = [self.trials.default, *(self._runs[option.choice] for option in finalists)]
            default, *times = seconds_per_call(runs, 9, seconds)
            self.default = self.default._replace(seconds=default)
            self.measured = {old.choice: old._replace(seconds=new) for old, new in zip(finalists, times)}
        options = self.options_so_far()
        self._runs = {option.choice: self._runs[option.choice] for option in options[1:]}
        return options

    def _useful(self, options: Iterable[Option]) -> list[Option]:
        """One that is no faster by itself may still spare a neighbour's conversion."""
        spares = (any(self.task.operands[n] in self.shares for n, _ in option.choice.layout) for option in options)
        return [
            option for option, may in zip(options, spares) if may or option.seconds * LEAST_GAIN < self.default.seconds
        ]
