"""The bridge to PyTorch's autograd. Its tensors pass in and out without a copy, and each call is one node there.

The node knows every operand: the arguments and the captures, whether they are PyTorch tensors or hold one. It keeps
those that the backward pass reads, and that pass raises if one of them has been changed in place. On the CPU a tensor
passes as a NumPy array, and on a GPU as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from sparsa.array import interop
from sparsa.array.devices import gpu_of
from sparsa.array.operands import normalised
from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.dispatch.backward import Backward
from sparsa.dispatch.programs import Outside, named
from sparsa.dispatch.training import Kept, Training
from sparsa.errors import SparsaTypeError, StaleOperandError
from sparsa.storage.checksums import checksum
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import copy_with_strides, is_constant_array
from sparsa.tracing import pytrees

_ndarray = np.ndarray


class Recorded(Protocol):
    """What the bridge needs of a program, for the CPU or for a GPU."""

    outside: Outside
    shape: pytrees.Shape
    source: Graph | str
    training: Training | None
    backward: Any


def from_torch(value: Any, name: str) -> tuple[Any, Any]:
    """An operand on the same memory, outside PyTorch; and the tensor that stands for it in autograd, if any does."""
    if interop.is_sparse_torch(value) and not value.is_cuda:
        value = normalised(value, name)
    if type(value) is Tensor and type(value._values) is TorchValues:
        pattern, stored = value._pattern, value._tracked_values()
        if stored is None:
            return Tensor._of(pattern, value._values.read(pattern)) if value._values.gpu is None else value, None
        if not pattern.is_array:
            return _on_values(pattern, stored), stored
        value = value.to_torch(copy=False)
    return (_on_values(None, value, name), value) if interop.is_torch(value) else (value, None)


def _on_values(pattern: Pattern | None, tensor: Any, name: str = "an operand") -> Any:
    if tensor.is_cuda:
        return tensor.detach() if pattern is None else Tensor._sharing(pattern, TorchValues(tensor.detach()))
    if pattern is None:
        return normalised(tensor, name)
    return Tensor._of(pattern, np.require(interop.from_dense_torch(tensor), requirements=("C", "A")))


def arguments_from_torch(arguments: Sequence[Any], names: Sequence[str]) -> tuple[list[Any], list[Any] | None]:
    """`from_torch` of each. There are no tensors if the results are not to go to PyTorch."""
    kind, plain, tensors, is_for_torch = interop.torch().Tensor, [], [], False
    for number, argument in enumerate(arguments):
        tensor = None
        if isinstance(argument, kind):
            is_for_torch = True
            try:
                argument, tensor = (argument.detach() if argument.requires_grad else argument).numpy(), argument
            except (TypeError, RuntimeError):  # sparse, bfloat16, lazily conjugated, or on another device
                argument, tensor = from_torch(argument, named(arguments, names)[number][0])
        elif type(argument) is Tensor and type(argument._values) is TorchValues:
            is_for_torch = is_for_torch or argument.requires_grad
            argument, tensor = from_torch(argument, "a tensor")
        plain.append(argument)
        tensors.append(tensor)
    return plain, tensors if is_for_torch else None


def require_eager_mode() -> None:
    if recorder := interop.recorder():
        raise SparsaTypeError(
            f"{recorder} cannot follow an earlier backward pass, or a tensor that a function uses without being "
            "given it; pass it as an argument"
        )


def wanted_among(tensors: Sequence[Any]) -> tuple[int, ...]:
    """The numbers of those that expect a gradient of what is now computed."""
    if not interop.torch().is_grad_enabled():
        return ()
    return tuple([number for number, tensor in enumerate(tensors) if tensor is not None and tensor.requires_grad])


def to_torch(
    program: Recorded,
    values: Sequence[Any],
    originals: Sequence[Any],
    tensors: Any,
    outputs: Sequence[Any],
    kept: Kept | None = None,
) -> list[Any]:
    """A call's outputs, with the dense ones as PyTorch's, and recorded if an operand requires a gradient."""
    if wanted := wanted_among(tensors):
        parameters = [*program.outside.parameters, *(value for value in originals if isinstance(value, ParameterBase))]
        kept = kept if program.training and program.training.wanted == wanted else None
        outputs = _record(program, values, tensors, wanted, parameters, outputs, kept)
    return [interop.to_dense_torch(output) if type(output) is _ndarray else output for output in outputs]


def _contents(value: Any) -> bytes | int | None:
    """What tells that an operand outside autograd has changed, if anything can: a checksum, or on a GPU a version."""
    if type(value) is Tensor:
        values: Any = value._values
        if values.gpu is not None:
            return int(values.version)
        value = values.read(value._pattern)
    return checksum(value) if type(value) is _ndarray and not is_constant_array(value) else None


def _has_gradient(output: Any) -> bool:
    if type(output) is Tensor:
        return output._values.has_values and is_inexact(output.dtype)
    return is_inexact(output.dtype) if type(output) is _ndarray else bool(output.is_floating_point())


class _Node:
    """What a recorded call leaves for its backward pass. PyTorch keeps and checks the `saved` tensors."""

    def __init__(self, backward: Backward, values: list[Any], wanted: tuple[int, ...]) -> None:
        self.backward, self.values, self.wanted = backward, values, wanted
        self.training: Training | None = None  # if it is set, the last saved tensor holds what that has kept
        self.unread: dict[int, tuple[int, ...]] = {}
        self.saved: list[tuple[int, Pattern | None, tuple[int, ...]]] = []  # with their strides
        self.outputs: dict[int, Pattern | None] = {}
        self.contents: list[tuple[int, bytes | int]] = []
        self.versions: list[tuple[ParameterBase, int]] = []

    def _require_unchanged(self) -> None:
        changed = [f"the {parameter!r}" for parameter, version in self.versions if parameter._version != version]
        for number, contents in self.contents:
            if _contents(value := self.values[number]) != contents:
                changed.append(f"the {'tensor' if type(value) is Tensor else 'array'} of shape {value.shape}")
        if changed:
            raise StaleOperandError(
                f"{changed[0]} is needed for a gradient, and has been modified by an inplace operation or an "
                "optimizer's step since the forward pass; call backward() first, or give the operator a copy"
            )

    def gradients(self, saved: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        require_eager_mode()
        self._require_unchanged()
        # Hooks on saved tensors drop what was kept, and only a program from the operands has a backward pass itself.
        if self.training and (kept := getattr(saved[-1], "kept", None)) and not interop.torch().is_grad_enabled():
            if all(cotangent is not None for cotangent in given):
                arrays = [interop.for_kernels(cotangent.to_dense().contiguous()) for cotangent in given]
                return [*map(_value_tensor, self.training.gradients(kept, arrays))]
        values, tensors, cotangents = list(self.values), [None] * len(self.values), {}
        for (number, pattern, strides), tensor in zip(self.saved, saved):
            if tensor.stride() != strides:  # a hook has repacked it, and the programs are for its first layout
                tensor = interop.clone_with_strides(tensor, strides)
            values[number], tensors[number] = _on_values(pattern, tensor), tensor
        for (number, pattern), cotangent in zip(self.outputs.items(), given):
            if cotangent is not None:
                tensors.append(dense := cotangent.to_dense().contiguous())
                cotangents[number] = _on_values(pattern, dense)
        if not cotangents:
            return [None] * len(self.wanted)
        program, operands, outputs = self.backward.run(values, self.unread, self.wanted, cotangents)
        outputs = to_torch(program, operands, [parameter for parameter, _ in self.versions], tensors, outputs)
        return [_value_tensor(gradient) for gradient in pytrees.unflatten(program.shape, iter(outputs))]


def _value_tensor(value: Any) -> Any:
    """What stands for a value in PyTorch's graph."""
    if type(value) is Tensor:
        if type(values := value._values) is TorchValues:
            return values.value_tensor()
        value = values.read(value._pattern) if values.gpu is None else values.source
    return interop.to_dense_torch(value) if type(value) is _ndarray else value


@functools.cache
def _function() -> Any:
    def forward(context: Any, node: _Node, saved: list[Any], outputs: list[Any], *inputs: Any) -> tuple[Any, ...]:
        context.node = node
        context.save_for_backward(*saved)
        context.set_materialize_grads(False)
        return tuple(outputs)

    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, None, None, *context.node.gradients(context.saved_tensors, cotangents)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Sparsa", (interop.torch().autograd.Function,), methods)


def _record(
    program: Recorded,
    given: Sequence[Any],
    tensors: Sequence[Any],
    wanted: tuple[int, ...],
    parameters: Sequence[ParameterBase],
    outputs: Sequence[Any],
    kept: Kept | None,
) -> Sequence[Any]:
    """Attaches outputs that have been computed to PyTorch's graph."""
    floats = {n: o for n, o in enumerate(outputs) if _has_gradient(o)}
    if kept and program.training:
        floats = {number: outputs[number] for number in program.training.active}
    if not floats:
        return outputs
    if program.backward is None:
        program.backward = Backward(program.source)
    values: list[Any] = [
        normalised(value, "") if type(value) is Tensor and value._pattern.is_array and gpu_of(value) is None else value
        for value in given
    ]
    node, saved, tensors = _Node(program.backward, values, wanted), [], [*tensors, *[None] * len(values)]
    for number in node.backward.unread(values, wanted, floats):
        node.unread[number], values[number] = values[number].shape, 0
    owners = {id(array): parameter for parameter in parameters for array in (parameter._weights, *parameter._arrays)}
    for number, (value, tensor) in enumerate(zip(values, tensors)):
        if number in node.unread:
            continue
        is_overwritten = number in program.outside.written  # by this very call, once it is recorded
        if tensor is not None:
            tensors[number] = interop.clone_with_strides(tensor) if is_overwritten else tensor
            saved.append(tensors[number])
            node.saved.append((number, value._pattern if type(value) is Tensor else None, saved[-1].stride()))
            values[number] = None
        elif id(value) in owners:
            node.versions.append((owners[id(value)], owners[id(value)]._version))
        elif is_overwritten:
            values[number] = copy_with_strides(value) if type(value) is _ndarray else value.copy()
        elif (contents := _contents(value)) is not None:
            node.contents.append((number, contents))
    node.outputs = {number: output._pattern if type(output) is Tensor else None for number, output in floats.items()}
    if kept:  # autograd frees it with the saved tensors
        saved.append(holder := interop.torch().empty(0))
        node.training, holder.kept = program.training, kept
    recorded = _function().apply(node, saved, [*map(_value_tensor, floats.values())], *[tensors[n] for n in wanted])
    results = list(outputs)
    for (number, pattern), tensor in zip(node.outputs.items(), recorded):
        results[number] = tensor if pattern is None else Tensor._sharing(pattern, TorchValues(tensor))
    return results
