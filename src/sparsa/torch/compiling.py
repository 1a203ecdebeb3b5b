"""Chooses the modules of a model that run as compiled programs, and tells what becomes of their layers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from sparsa import heuristics
from sparsa.torch import racing
from sparsa.torch.capturing.captured_graph import Captured, by_name, cause_of, parameter_names, quietly
from sparsa.torch.capturing.compiled_forward import CompiledCall, CompiledForward, Shared
from sparsa.torch.capturing.model_weights import share_of_zeros, table_form
from sparsa.torch.capturing.outlines import Outliner, copied
from sparsa.torch.fusing.fx_nodes import tensor_objection
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.reporting import Decision
from sparsa.torch.watching import Call, Watch, matrices_of

_REREAD = "; NumPy or another process can write to its weight, so a packed form rereads that at each call"


class _Entrant(NamedTuple):
    """A captured call. If its module `is_inner`, it runs only when a captured module around it falls back."""

    module: nn.Module
    call: Call
    compiled: CompiledCall
    is_inner: bool


def _decoding_step(module: nn.Module, call: Call) -> Call | None:
    """If it generates text as Hugging Face's models do, the call that it gets for each token after the first."""
    (outliner := Outliner()).outline(call)
    prompts = [tensor[:1, :4] for tensor in outliner.tensors if tensor.ndim == 2 and tensor.dtype == torch.int64]
    calls: list[Call] = []
    model: Any = module
    if prompts and callable(getattr(module, "can_generate", None)) and model.can_generate():
        hook = module.register_forward_pre_hook(lambda _, *given: calls.append(copied(given)), with_kwargs=True)
        with hook, quietly(), contextlib.suppress(Exception):  # it may need more than a prompt
            options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "num_beams": 1}
            model.generate(prompts[0], attention_mask=torch.ones_like(prompts[0]), **options)
    return calls[-1] if len(calls) > 1 else None


class Compilation:
    """Gives the outermost modules that allow it a `CompiledForward`, and each pruned or quantized layer too."""

    def __init__(self, root: nn.Module, watch: Watch, names: Mapping[nn.Module, str], quantize: str | None) -> None:
        self._watch, self._names, self._quantize, self._shared = watch, names, quantize, Shared()
        self._zeros = {
            module: [share_of_zeros(matrix) for matrix in matrices_of(module) if not tensor_objection(matrix)]
            for module in names
        }
        self._refusals: dict[nn.Module, str] = {}
        self._verdicts: dict[Hashable, tuple[bool, str, nn.Module]] = {}
        self._winners: dict[nn.Module, tuple[CompiledCall, list[str]]] = {}  # each with the figures of its races
        self._entrants = list(self._capture(root, False, set()))

    def _is_packed(self, module: nn.Module) -> bool:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return bool(table_form(module.weight, self._quantize))
        return any(self._quantize == "int8" or zeros >= heuristics.LEAST_PRUNED for zeros in self._zeros[module])

    def _capture(self, module: nn.Module, is_inner: bool, met: set[nn.Module]) -> Iterator[_Entrant]:
        """Inner modules come first. Work around one dense product is not worth a program."""
        if module in met:
            return
        met.add(module)
        layers, entrants = [own for own in module.modules() if self._zeros[own] or self._is_packed(own)], []
        is_whole = not is_inner and (len(layers) > 1 or any(map(self._is_packed, layers)))
        if module in self._watch.calls and (is_whole or (self._zeros[module] and self._is_packed(module))):
            try:
                entrants.append(self._entrant(module, self._watch.calls[module], is_inner, (0, 1)))
            except Exception as error:  # a model that runs in PyTorch is never an error here
                self._refusals[module] = f"its forward cannot be captured: {cause_of(error)}"
            if step := _decoding_step(module, self._watch.calls[module]):
                with contextlib.suppress(Exception):
                    entrants.append(self._entrant(module, step, is_inner, (0,)))
        for child in module.children():
            yield from self._capture(child, is_inner or (module not in self._refusals and bool(entrants)), met)
        yield from entrants

    def _entrant(self, module: nn.Module, call: Call, is_inner: bool, varying: tuple[int, ...]) -> _Entrant:
        if self._watch.stateful.intersection(module.modules()):
            raise UnsupportedError("it changes a tensor of its module")
        if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError("it is not that of its class")
        for own in module.modules():
            if isinstance(own, nn.TransformerEncoder) and own.use_nested_tensor and own in self._watch.calls:
                if by_name(parameter_names(own), *self._watch.calls[own]).get("src_key_padding_mask") is not None:
                    raise UnsupportedError("it skips padding with nested tensors; pass enable_nested_tensor=False")
        compiled = CompiledCall(Captured(module, call, varying), self._quantize, self._shared)
        if not compiled.matrices:
            raise UnsupportedError("it has no product with weights")
        return _Entrant(module, call, compiled, is_inner)

    def run(self, seconds: float) -> None:
        """The `seconds` are shared among the kinds of part, by the weights that they multiply."""
        outer = (own for entrant in self._entrants if not entrant.is_inner for own in entrant.compiled.programs)
        kinds: dict[str, list[Any]] = {}
        for program in outer:
            kinds.setdefault(program.key, []).append(program)
        work = {
            key: sum(m.size for own in kind for m in own.part.packed.values() if not m.is_table)
            for key, kind in kinds.items()
        }
        for key in (key for key in kinds if work[key] and seconds):
            with contextlib.suppress(Exception):  # compiling it gives the cause
                kinds[key][0].tune(seconds * work[key] / sum(work.values()))
        for entrant in self._entrants:
            try:
                self._enter(entrant)
            except Exception as error:
                self._refusals.setdefault(entrant.module, f"its forward cannot be compiled: {cause_of(error)}")

    def _enter(self, entrant: _Entrant) -> None:
        """Calls of one kind, with weights that are about as sparse, are raced only once."""
        module, call, compiled, is_inner = entrant
        densities = [round(3 * math.log2(max(1 - matrix.zeros, 1e-6))) for matrix in compiled.matrices.values()]
        shapes = [tensor.shape for tensor in compiled.captured.example]
        kind = type(module), *(program.key for program in compiled.programs), *densities, *shapes
        if kind not in self._verdicts or self._verdicts[kind][0]:
            compiled.compile_example()
        if kind not in self._verdicts:
            (trial := CompiledForward(module, self._shared)).calls.append(compiled)
            trial.remember()
            theirs, ours = racing.race([trial.__wrapped__, trial], call)
            rival = (
                "layer by layer"
                if any(own in self._winners for own in module.modules() if own is not module)
                else "PyTorch"
            )
            figures = f"{rival} {theirs * 1e6:,.1f} us, compiled {ours * 1e6:,.1f} us"
            self._verdicts[kind] = ours * heuristics.LEAST_MODULE_GAIN < theirs, figures, module
        wins, figures, measured = self._verdicts[kind]
        figures += "" if measured is module else f", as measured on {self._names[measured]}"
        if not wins:
            self._refusals.setdefault(module, figures)
            return
        for program in compiled.programs:
            program.compile_all(packs=not is_inner)
        forward = vars(module).setdefault("forward", CompiledForward(module, self._shared))
        forward.calls.append(compiled)
        forward.remember()
        is_step = call is not self._watch.calls[module]
        self._winners.setdefault(module, (compiled, []))[1].append("for each generated token, " * is_step + figures)

    def calls_of(self, module: nn.Module) -> list[Call]:
        """Those beside the example's that were captured."""
        own = (entrant.call for entrant in self._entrants if entrant.module is module)
        return [call for call in own if call is not self._watch.calls[module]]

    def decisions(self) -> dict[nn.Module, Decision]:
        """For the modules that were tried, and for all that have weights in one that is compiled."""
        found = {module: Decision(self._names[module], "kept", reason) for module, reason in self._refusals.items()}
        for module, zeros in self._zeros.items():
            if zeros and module in found:
                found[module].reason = f"{max(zeros):.0%} zeros; {found[module].reason}"
            elif zeros and not self._is_packed(module):
                found[module] = Decision(self._names[module], "kept", f"only {max(zeros):.0%} of its weights are zero")
        for module, (compiled, figures) in self._winners.items():  # outer ones come later, and overrule
            found |= self._within(module, compiled, "; ".join(figures))
        return found

    def _within(self, root: nn.Module, compiled: CompiledCall, figures: str) -> Iterator[tuple[nn.Module, Decision]]:
        read = {id(table) for places in compiled.captured.places.values() for table, _ in places}
        matrices = {
            (id(table), matrix.is_table): matrix
            for matrix in compiled.matrices.values()
            for source in matrix.sources.values()
            for table, _ in source.places
        }
        for module in root.modules():
            name, is_table = self._names[module], isinstance(module, nn.Embedding | nn.EmbeddingBag)
            reason = figures if module is root else f"in the program of {self._names[root]}"
            if (matrix := matrices.get((id(module._parameters), is_table))) and not is_table:
                reason = f"{matrix.zeros:.0%} zeros; {reason}"
            if matrix and matrix.is_packed:
                action: Any = matrix.quantize or "sparse"
                rereads = any(stamp.reads_values for stamp in matrix.packed().stamps)
                yield module, Decision(name, action, reason + _REREAD * rereads)
            elif module is root:
                count = len(compiled.captured.nodes)
                yield module, Decision(name, "fused", f"one program for its {count} operators; {figures}")
            elif not read.isdisjoint([id(module._parameters), id(module._buffers)]):
                yield module, Decision(name, "fused", reason)
