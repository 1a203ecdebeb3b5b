"""Stands in for a module's `forward`, and runs its compiled graph whenever that would give the same."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

import sparsa as sa
from sparsa import heuristics
from sparsa.array import interop
from sparsa.array.dynamo import hide_from_dynamo
from sparsa.backends.cpu.runtime.failures import PaddingError
from sparsa.backends.cpu.runtime.linker import fully_optimizing
from sparsa.torch.capturing.captured_graph import IS_CAPTURING, Captured, by_name, parameter_names
from sparsa.torch.capturing.graph_parts import split
from sparsa.torch.capturing.model_weights import Matrix, Source, find_matrices
from sparsa.torch.capturing.outlines import Outliner, copied, filled
from sparsa.torch.capturing.part_programs import PartProgram, Plans
from sparsa.torch.capturing.size_formulas import evaluate
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.snapshots import Snapshot
from sparsa.torch.watching import Call, agrees

_PLAIN = torch.Tensor, nn.Parameter
_INT8_TOLERANCE = 0.25  # of the largest result; rounding to 8 bits stays far below it
_untraced = functools.cache(torch.compiler.disable)


class Shared:
    """The packed weights and the compiled parts of one model, which all of its graphs draw on."""

    def __init__(self) -> None:
        self.matrices: dict[Hashable, Matrix] = {}
        self.plans: dict[str, Plans] = {}

    def __reduce__(self) -> Any:
        return Shared, ()


class CompiledCall:
    """The programs for one captured graph."""

    def __init__(self, captured: Captured, quantize: str | None, shared: Shared) -> None:
        interop.torch()  # kernels move to PyTorch's threads
        self.captured, self.quantize = captured, quantize
        self.matrices = find_matrices(captured, quantize, shared.matrices)
        if (example := captured.symbols_of(captured.example)) is None:
            raise UnsupportedError("its guards do not hold for the example")
        sources = {node: Source(places) for node, places in captured.places.items()}
        parts = split(captured, self.matrices)
        self.programs = [PartProgram(part, sources, captured.hints, example, shared.plans) for part in parts]
        self._example, self._symbols = example, dict[Hashable, Any]()
        self._names, self._changes_arguments = set(captured.names), captured.outcome[0] != captured.outline

    def compile_example(self) -> None:
        """Raises `UnsupportedError` unless the result is then PyTorch's."""
        for program in self.programs:
            program.compile(program.plans.batch_for(evaluate(program.part.tokens, self._example)))
        results = self._run(self.captured.example)
        tolerance = _INT8_TOLERANCE if self.quantize else 0
        if not all(agrees(*pair, tolerance) for pair in zip(results, self.captured.expected)):
            raise UnsupportedError("its compiled form gives another result")

    def _run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        captured, arrays = self.captured, []
        for tensor in tensors:
            if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
                raise UnsupportedError("a tensor is not a plain, dense one on the CPU")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise UnsupportedError("an argument needs a gradient")
            arrays.append(interop.memory_of(tensor.contiguous() if tensor.ndim else tensor[None]))
        if (symbols := self._symbols.get(key := tuple([(t.shape, t.dtype) for t in tensors]))) is None:
            if (symbols := captured.symbols_of(tensors)) is None:
                raise UnsupportedError("its graph does not hold for these sizes")
            if len(self._symbols) > heuristics.MOST_REMEMBERED_PLANS:
                self._symbols = {}
            self._symbols[key] = symbols
        values = dict(zip(captured.inputs, arrays))
        for program in self.programs:
            program.run(values, symbols)
        results = ((interop.to_dense_torch(values[node]), node) for node in captured.outputs)
        return [tensor if node.meta["shape"] else tensor[0] for tensor, node in results]

    def run(self, named: Mapping[Any, Any]) -> tuple[Any] | None:
        """None if the call is of another kind, or if PyTorch should give its own result or error for it."""
        captured, outliner = self.captured, Outliner()
        if (
            named.keys() != self._names
            or outliner.outline(tuple([named[n] for n in captured.names])) != captured.outline
        ):
            return None
        try:
            tensors, objects = [*outliner.tensors, *self._run(outliner.tensors)], dict(enumerate(outliner.objects))
        except (UnsupportedError, PaddingError, sa.SparsaError):
            return None
        if self._changes_arguments:
            filled(captured.outcome[0], tensors, objects)
        return (filled(captured.outcome[1], tensors, objects),)


def _is_plain_call() -> bool:
    """Whether nothing would see or change PyTorch's operators, or the calls of modules."""
    return not (
        interop.recorder()
        or IS_CAPTURING.get()
        or torch._C._len_torch_function_stack()
        or torch._C._len_torch_dispatch_stack()
        or torch.is_autocast_enabled("cpu")
        or torch_modules._global_forward_hooks
        or torch_modules._global_forward_pre_hooks
    )


class CompiledForward:
    """The module's own `forward` gets the calls that are of no compiled kind, and all while it is not as at `remember`.

    This passes for that `forward` when it is inspected, as `generate` does to learn what a model takes.
    """

    def __init__(self, module: nn.Module, shared: Shared) -> None:
        self.calls: list[CompiledCall] = []
        self._module, self._shared, self._names = module, shared, parameter_names(module)
        self._snapshot: Snapshot | None = None
        self._wanted: dict[Any, str | None] = {}  # in a copy, the kinds of call to compile once they come

    @property
    def __wrapped__(self) -> Any:
        return type(self._module).forward.__get__(self._module)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__defaults__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def remember(self) -> None:
        """A program checks the tensors that it reads. Of the others, the `forward` may have looked at the dtype."""
        code, module = {key: own for call in self.calls for key, own in call.captured.code.items()}, self._module
        places = (place for call in self.calls for own in call.captured.places.values() for place in own)
        read = {id(table[name]) for table, name in places}
        unread = {id(tensor) for tensor in (*module.parameters(), *module.buffers())} - read
        self._snapshot = Snapshot(module, (), code, unread)
        self._default_dtype = torch.get_default_dtype()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        hide_from_dynamo()
        if outcome := _untraced(CompiledForward._run)(self, arguments, keywords):
            return outcome[0]
        return type(self._module).forward(self._module, *arguments, **keywords)

    def _run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any] | None:
        if not _is_plain_call():
            return None
        named = by_name(self._names, arguments, keywords)
        if self._wanted and not any(module.training for module in self._module.modules()):
            self._compile_copy(named, (arguments, keywords))
        if self._snapshot and self._snapshot.is_current() and self._default_dtype == torch.get_default_dtype():
            for call in self.calls:
                if outcome := call.run(named):
                    return outcome
        return None

    def _compile_copy(self, named: dict[Any, Any], call: Call) -> None:
        if (kind := (tuple(named), Outliner().outline(tuple(named.values())))) not in self._wanted:
            return
        quantize = self._wanted.pop(kind)
        # It may have been changed since it was copied, and fail in any way.
        with contextlib.suppress(Exception), torch.inference_mode(False), torch.no_grad(), fully_optimizing():
            compiled = CompiledCall(Captured(self._module, copied(call)), quantize, self._shared)
            compiled.compile_example()
            for program in compiled.programs:
                program.compile_all(packs=False)
            self.calls = [*self.calls, compiled] if self._snapshot and self._snapshot.is_current() else [compiled]
            self.remember()

    def __getstate__(self) -> dict[str, Any]:
        """A copy captures its own module, at its first call of each kind."""
        wanted = self._wanted | {(own.captured.names, own.captured.outline): own.quantize for own in self.calls}
        return vars(self) | {"calls": [], "_snapshot": None, "_wanted": wanted}
