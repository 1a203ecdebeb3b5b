"""Runs one task's candidates on its real operands."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.autotune.isolation import isolated
from sparsa.autotune.measuring import OnBackend, Run, agrees, seconds_per_call, stored_values
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.backends.cpu.executable import Result
from sparsa.backends.cpu.runtime.optimized_code import compiler_threads
from sparsa.backends.cpu.trial_backend import TrialBackend, compile_together
from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.formats.format import AnyFormat, Format, in_places, is_carried, make_format, parts_of
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.graph.passes.apply_choices import Rewriter, is_turn, turning_order
from sparsa.compiler.graph.tasks import Task
from sparsa.compiler.notation.expressions import Operand, accesses
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.records.record import Choice, Layout
from sparsa.storage.conversion import convert, dense_pattern
from sparsa.storage.pattern import Part, Pattern, Stored
from sparsa.storage.values import aligned_empty

_MOST_RANDOMISED = 1 << 23  # elements of an operand; a table may be far larger than the memory that it takes


def _aligned(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """As a program's own temporaries are."""
    copy = aligned_empty(array.size, array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _over_places(layout: Layout) -> Layout:
    """With each format that is clustered both ways as the kernels in the middle of a chain see it."""

    def plain(format: Format) -> Format:
        return make_format(in_places(in_places(format.coordinates, 0), 1), format.levels)

    return tuple((n, plain(parts_of(f)[0]) if is_carried(f) else f) for n, f in layout)


def _compile(runs: Iterable[OnBackend]) -> None:
    if backends := [run.backend for run in runs if isinstance(run.backend, TrialBackend)]:
        compile_together(backends)


class Trials:
    def __init__(self, task: Task, values: Mapping[Operand, Any], backend: Backend) -> None:
        self._backend = backend
        self.task, self._values = task, {operand: values[operand] for operand in task.operands[1:]}
        self._converted: dict[tuple[Operand, AnyFormat], Any] = {}
        self._conversion_seconds: dict[tuple[int, AnyFormat], float] = {}
        self.packing_seconds: dict[tuple[int, AnyFormat], float] = {}
        self._ahead: dict[Choice, OnBackend] = {}
        self.default = self.prepare(Choice())
        self._expected: Result = self.default.results()[0]
        found = stored_values(self._expected)
        if not found.any() or (is_inexact(found.dtype) and not np.isfinite(found).all()):
            self._randomise()

    def _randomise(self) -> None:
        """Zeros would let a wrong kernel pass, and infinities would fail a padded one that is right."""
        node, random = self.task.node, np.random.default_rng(0)
        ids = {a.operand for outer in accesses(node.value, node.target) for a in accesses(*outer.subscripts)}
        for operand, value in self._values.items():
            old = value.values if isinstance(value, Stored) else value
            if operand.shape and isinstance(old, np.ndarray) and operand not in ids and old.size <= _MOST_RANDOMISED:
                new = np.empty_like(old)
                if isinstance(value, Stored) or new.strides == value.strides:
                    new[...] = random.uniform(0.5, 1 if is_inexact(new.dtype) else 9, new.shape)
                    self._values[operand] = value._replace(values=new) if isinstance(value, Stored) else new
        self.default = self.prepare(Choice())
        self._expected = self.default.results()[0]

    def prepare(self, choice: Choice) -> OnBackend:
        """The kernel alone, compiled, on operands that are converted already.

        If a program would carry a clustered order, the arrays are taken to be in it, and nothing is looked up.
        """
        return self._ahead.pop(choice, None) or self._kernel(choice, _over_places(choice.layout))

    def compile_ahead(self, choices: Sequence[Choice]) -> None:
        """Side by side, so that `prepare` finds them ready. It is for `prepare` to report a lack of memory."""
        self._ahead = {}
        for choice in choices:
            with contextlib.suppress(MemoryError):
                self._ahead[choice] = self._linked(choice, _over_places(choice.layout))
        _compile(self._ahead.values())

    @property
    def most_ahead(self) -> int:
        """How many candidates are worth compiling together."""
        threads = compiler_threads() if isinstance(self._backend, CpuBackend) else 1
        return min(heuristics.CANDIDATES_FOR_A_THREAD * threads, heuristics.MOST_CANDIDATES_AHEAD) if threads > 1 else 1

    def is_large(self, number: int) -> bool:
        """Whether an operand is too large to be held in a further format for each candidate that is compiled ahead."""
        value = self._values.get(self.task.operands[number])  # the result has none, and is not converted
        count = value.pattern.value_count if isinstance(value, Stored) else getattr(value, "size", 0)
        return bool(count > heuristics.MOST_VALUES_TO_CONVERT_AHEAD)

    def _kernel(self, choice: Choice, seen_as: Layout) -> OnBackend:
        _compile([run := self._linked(choice, seen_as)])
        return run

    def _linked(self, choice: Choice, seen_as: Layout) -> OnBackend:
        rewriter = Rewriter(Graph())
        node, values = rewriter.add(self.task, choice._replace(layout=seen_as)), dict(self._values)
        views: dict[Pattern, Pattern] = {}
        for (number, format), (_, seen) in (pair for pair in zip(choice.layout, seen_as) if pair[0][0]):
            form = rewriter.forms[self.task.operands[number], seen]
            values[form] = self._in_format(number, format, form.has_values)
            if seen != format:
                pattern, stored = values[form]
                view = Pattern(seen, pattern.shape, (Part(pattern.parts[0].levels),))
                values[form] = Stored(views.setdefault(pattern, view), stored)
        patterns = (own.pattern for operand in node.operands if isinstance(own := values.get(operand), Stored))
        backend = TrialBackend(patterns) if isinstance(self._backend, CpuBackend) else self._backend
        return isolated([node], [node.result], values, backend)

    def _in_format(self, number: int, format: AnyFormat, has_values: bool) -> Any:
        operand, start = self.task.operands[number], time.perf_counter()
        if (found := self._converted.pop((operand, format), None)) is None:
            value = self._values[operand]
            if is_turn(operand, format):
                found = _aligned(value.transpose(turning_order(format)))
            else:
                found = self._convert(operand, value, format, has_values)
            self.packing_seconds[number, format] = time.perf_counter() - start
        self._converted[operand, format] = found
        if len(self._converted) > heuristics.MOST_KEPT_CONVERSIONS + len(self._values):
            del self._converted[next(iter(self._converted))]
        return found

    def _convert(self, operand: Operand, value: Any, format: AnyFormat, has_values: bool) -> Stored:
        source = value if isinstance(value, Stored) else Stored(dense_pattern(value.shape), value.reshape(-1))
        pattern, values = convert(*source, format, operand.dtype)
        for (other, other_format), twin in self._converted.items():  # which is iterated as one with it
            if operand.structure and (other.structure, other_format) == (operand.structure, format):
                pattern = twin.pattern
        if has_values:
            values = _aligned(np.ones(pattern.value_count, operand.dtype) if values is None else values)
        return Stored(pattern, values)

    def is_right(self, choice: Choice, run: Run) -> bool:
        if _over_places(choice.layout) != choice.layout:  # the arrays at hand are not in the order that it takes
            run = self._kernel(choice, choice.layout)
        result = self._backend.to_host(run()[0])
        if (format := dict(choice.layout).get(0)) is not None:
            result = result.transpose(np.argsort(turning_order(format)))
        is_right = agrees(result, self._expected)
        # The buffer goes back to the pool, where a kernel that wrote nothing would find the right answer in it.
        if isinstance(buffer := result.values if isinstance(result, Stored) else result, np.ndarray):
            buffer[...] = ~buffer if buffer.dtype.kind in "biu" else np.nan
        return is_right

    def conversion_seconds(self, number: int, format: AnyFormat) -> float:
        """What one call pays for it, with any work on the pattern done already."""
        operand = self.task.operands[number]
        if (number, format) not in self._conversion_seconds:
            rewriter = Rewriter(Graph())
            planned = rewriter.add(self.task, Choice(((number, format),)))
            form, values = rewriter.forms[operand, format], dict(self._values)
            if number == 0:
                values[form] = _aligned(stored_values(self._expected).transpose(turning_order(format)))
            elif isinstance(value := values[operand], Stored):  # a clone, so that what it derives goes with it
                values[operand] = value._replace(pattern=replace(value.pattern))
            made = operand if number == 0 else form
            run = isolated(
                [n for n in rewriter.graph.nodes if n is not planned and made in n.results],
                [made],
                values,
                self._backend,
            )
            run()
            self._conversion_seconds[number, format] = seconds_per_call([run], 3, 0.05)[0]
        return self._conversion_seconds[number, format]
