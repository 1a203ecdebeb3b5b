"""Compiles a part of a captured graph, with one plan for each range of token counts. No call compiles anything."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch.fx import Node

from sparsa import heuristics
from sparsa.array.interop import numpy_dtype
from sparsa.autotune.weight_tasks import AtBatch, tune_weights
from sparsa.backends.cpu.adaptive import Prepared, Variant
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.compiler.formats.format import is_plain
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.pipeline import optimize
from sparsa.compiler.planner import Planner
from sparsa.dispatch.programs import TracedCall, named
from sparsa.storage.values import are_weights, checked_dtype, is_constant_array
from sparsa.torch.capturing.aten_rules import weight_of
from sparsa.torch.capturing.captured_graph import ancestors
from sparsa.torch.capturing.graph_parts import Part
from sparsa.torch.capturing.model_weights import Packed, Source
from sparsa.torch.capturing.size_formulas import ONE, Formula, TracedSizes, evaluate
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.tracing.trace import Trace

Symbols = Mapping[Formula, int]


class Plans(dict[int, Variant]):
    """What equal parts share: the compiled program for each of the `batches`, which are counts of tokens.

    The example's count takes the place of the nearest usual one. A single token gets a program for just that, in which
    vectors run along the features.
    """

    def __init__(self, part: Part, example: Symbols) -> None:
        self.example = evaluate(part.tokens, example)
        usual = {*heuristics.ESTIMATED_BATCHES} if part.tokens.free_symbols else {self.example}
        batches = usual if self.example == 1 else usual - {_nearest([*usual - {1}], self.example)}
        self.batches = sorted({*batches, self.example} - {1}) or [1]
        self.has_single = 1 in {*usual, self.example} and evaluate(part.tokens, dict.fromkeys(part.symbols, 1)) == 1

    def batch_for(self, tokens: int) -> int:
        return 1 if tokens == 1 and self.has_single else _nearest(self.batches, tokens)


def _nearest(batches: Sequence[int], tokens: int) -> int:
    return min(batches, key=lambda batch: abs(math.log(batch / max(tokens, 1))))


class PartProgram:
    """Runs a part on its own weights. `hints` are sizes, none of them 1, for which the graph holds."""

    def __init__(
        self, part: Part, sources: Mapping[Node, Source], hints: Symbols, example: Symbols, known: dict[str, Plans]
    ) -> None:
        self.part, self._hints = part, hints
        self._sources = {node: sources[node] for node in part.inputs if node in sources}
        layouts = [source.array().strides for source in self._sources.values()]
        kinds = [(own.dtype, own.shape, str(getattr(own, "format", ""))) for p in self._packed() for own in p.constants]
        self.key = f"{part.text} {layouts} {kinds}"
        self.plans = known.setdefault(self.key, Plans(part, example))
        self._prepared: tuple[Sequence[Packed], dict[int, Prepared]] = (), {}

    def _packed(self) -> list[Packed]:
        return [matrix.packed() for matrix in self.part.packed.values()]

    def _fixed(self, batch: int) -> dict[Formula, Formula]:
        return dict.fromkeys(self.part.tokens.free_symbols, ONE) if batch == 1 else {}

    def _example(self, batch: int) -> list[Any]:
        """The sizes and the arrays of a call that the batch's plan takes."""
        part, sizes = self.part, {**self._hints, **dict.fromkeys(self._fixed(batch), 1)}

        def zeros(node: Node) -> Any:
            shape = [evaluate(size, sizes) for size in part.stored_shape(node)]
            return np.zeros(shape, checked_dtype(numpy_dtype(node.meta["val"].dtype)))

        arrays = [self._sources[node].array() if node in self._sources else zeros(node) for node in part.inputs]
        return [*(evaluate(symbol, sizes) for symbol in part.symbols), *arrays]

    def _planner(self, batch: int) -> tuple[TracedCall, Planner]:
        part, packed, count = self.part, self._packed(), len(self.part.symbols)
        dense = ancestors(weight_of(node) for node in part.matrices if node not in part.packed)

        def operator(trace: Trace, *traced: Any) -> Any:
            symbols = {symbol: number.symbol() for symbol, number in zip(part.symbols, traced)}
            rest = iter(traced[count + len(part.inputs) :])
            constants = [list(itertools.islice(rest, len(own.constants))) for own in packed]
            return part.translate(TracedSizes(trace, symbols, self._fixed(batch)), traced[count:], constants)

        arguments = [*self._example(batch), *(constant for own in packed for constant in own.constants)]
        traced = TracedCall(Trace(Graph(example_arguments=[])), operator, (), named(arguments, ()))
        if traced.trace.captures:
            raise UnsupportedError("Python would have to work out a number for each call")
        graph, backend = traced.trace.graph, CpuBackend()
        values = {operand: traced.flat[place + bool(operand.structure)] for place, operand in graph.inputs}
        constants = [operand for operand, value in values.items() if is_constant_array(value)]
        places = [count + number for number, node in enumerate(part.inputs) if node in dense]
        weights = [operand for place, operand in graph.inputs if place in places or are_weights(values[operand])]
        weights = [own for own in weights if not own.is_sparse or is_plain(own.format)]  # panels need no planning
        for size in (size for operand in constants for size in operand.shape):
            size.specialize()
        optimize(graph, backend, specialize=lambda _: None)  # what the captured graph leaves open stays so
        return traced, Planner(graph, constants, weights, backend)

    def tune(self, seconds: float) -> None:
        traced, planner = self._planner(batch := self.plans.batch_for(self.plans.example))
        tune_weights(planner, traced.flat, traced.patterns, batch, seconds)

    def compile(self, batch: int) -> None:
        """Also converts the weights to the formats that the plan reads."""
        plans = self.plans
        if batch not in plans:
            traced, planner = self._planner(batch)
            choices = planner.choose(AtBatch(planner.graph, traced.flat, traced.patterns, batch), batch=batch)
            plans[batch] = Variant(planner, choices)
        self._prepare(batch, self._packed())

    def compile_all(self, packs: bool) -> None:
        """Unless it `packs`, a part that is like an earlier one leaves its conversions to the call that needs them."""
        plans = self.plans
        for batch in plans.batches:
            if packs or batch not in plans:
                self.compile(batch)
        if plans.has_single and (packs or 1 not in plans):
            plans.has_single = False
            with contextlib.suppress(UnsupportedError):  # another size must equal one of the tokens'
                self.compile(1)
                plans.has_single = True

    def _prepare(self, batch: int, packed: list[Packed]) -> Prepared:
        old, ready = self._prepared
        if len(old) != len(packed) or any(own is not other for own, other in zip(packed, old)):
            self._prepared = packed, (ready := {})
        if batch not in ready:
            flat = [*self._example(batch), *(value for own in packed for value in own.flat)]
            prepared = self.plans[batch].prepare(flat, [pattern for own in packed for pattern in own.patterns])
            if prepared is None:
                raise UnsupportedError("a weight is no longer of the kind that its program takes")
            ready[batch] = prepared
        return ready[batch]

    def run(self, values: dict[Node, Any], symbols: Symbols) -> None:
        """Adds its outputs to the `values`, which have those of earlier parts and the arguments."""
        part, sources, packed, patterns = self.part, self._sources, self._packed(), []
        flat = [symbols[symbol] for symbol in part.symbols]
        flat += [sources[node].array() if node in sources else values[node] for node in part.inputs]
        for own in packed:
            flat += own.flat
            patterns += own.patterns
        prepared = self._prepare(self.plans.batch_for(evaluate(part.tokens, symbols)), packed)
        if (results := prepared.run(flat, patterns)) is None:
            raise UnsupportedError("its program does not take these sizes")
        values.update(zip(part.outputs, results))
