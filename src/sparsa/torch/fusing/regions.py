"""A part of a graph that runs as one jitted function, or else as PyTorch would have run it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

import sparsa as sa
from sparsa import heuristics
from sparsa.array.interop import recorder
from sparsa.torch.fusing.fx_nodes import Examples, devices_of, is_in_place, name_of, tensor_objection
from sparsa.torch.fusing.fx_values import UnsupportedError, Value
from sparsa.torch.fusing.translation import COMPUTING, Role, Rule
from sparsa.torch.reporting import Decision
from sparsa.torch.writes import Alias

Place = tuple[dict[str, Any], str]  # where a module keeps a parameter or a buffer
_FIXED = object()
_Tensor, _from_numpy = torch.Tensor, torch.from_numpy


def _type_of(value: Any) -> tuple[torch.dtype, int] | None:
    return (value.dtype, value.ndim) if isinstance(value, _Tensor | Value) else None


def _known_sizes(example: Any) -> list[Any]:
    """For each size of an input, the name of its symbol, or that it is a fixed width, or None."""
    if not isinstance(example, _Tensor):
        return [str(example)] if isinstance(example, torch.SymInt) else []
    first_width = 0 if isinstance(example, torch.nn.Parameter) else 1 if example.is_floating_point() else example.ndim
    return [
        str(size)
        if isinstance(size, torch.SymInt)
        else _FIXED
        if axis >= first_width and size <= heuristics.WIDEST_SPECIALIZED
        else None
        for axis, size in enumerate(example.shape)
    ]


class Region:
    """`run` takes the `inputs`, less the last ones, which it finds at `places`. A lone output is not in a tuple."""

    def __init__(
        self,
        rules: Mapping[Node, Rule],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        places: Sequence[Place],
        examples: Examples,
        label: str,
        is_guarded: bool,
    ) -> None:
        sa.asarray(torch.zeros(1))  # calls pass only arrays, and kernels move to PyTorch's threads on seeing a tensor
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in rules:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        self._outputs = [copies[node] for node in outputs]
        graph.output(self._outputs[0] if len(outputs) == 1 else tuple(self._outputs))
        self._original: Callable[..., Any] = GraphModule(torch.nn.Module(), graph).forward
        self._inputs = {copies[node]: isinstance(examples[node], _Tensor) for node in inputs}
        self._shapes = {copies[node]: _known_sizes(examples[node]) for node in inputs if is_guarded}
        self._steps = [(copies[node], rule, is_in_place(node, examples)) for node, rule in rules.items()]
        self._types = {copy: _type_of(examples[node]) for node, copy in copies.items()}
        self.is_trained = any(getattr(examples[node], "requires_grad", False) for node in inputs)
        self._is_recorded = is_guarded and self.is_trained  # so that its operands are as the examples were
        devices = devices_of([*inputs, *rules], examples)
        self._is_on_gpu = any(device.type != "cpu" for device in devices)
        # A program runs where its operands are. A query of a size can join tensors from two devices.
        self._is_astray = self._is_on_gpu and (len(devices) > 1 or not devices_of(inputs, examples))
        self._are_detached = [self.is_trained and not examples[node].requires_grad for node in outputs]
        self.program = sa.jit(self._translate)
        self._call = self.program.__call__  # Python calls a method sooner than an object
        # With each place, an alias of its tensor and an array on that.
        self.places: list[list[Any]] = [[*place, None, None] for place in places]
        self._refused: set[tuple[Any, ...]] = set()
        names = [name_of(node) for node, rule in rules.items() if rule.role in COMPUTING]
        self.decision = Decision(label or names[0], "fused", f"one call for {', '.join(names)}")
        self._summary = self.decision.reason

    def _translate(self, *traced: Any) -> Any:
        values: dict[Node, Any] = {
            node: Value(x) if is_tensor else x for (node, is_tensor), x in zip(self._inputs.items(), traced)
        }
        self._relate_sizes(values)
        is_like_example = all(_type_of(value) == self._types[node] for node, value in values.items())
        for node, rule, overwrites in self._steps:
            arguments: Any = map_arg(node.args, values.__getitem__)
            try:
                value = rule.translate(*arguments, **map_arg(node.kwargs, values.__getitem__))
            except (UnsupportedError, sa.SparsaError, TypeError, AttributeError, LookupError) as error:
                raise UnsupportedError(f"{name_of(node)}: {error}") from error
            value = value if rule.role is Role.QUERY or isinstance(value, Value) else Value(value)
            values[node] = Value(value.to(arguments[0].dtype)) if overwrites else value
            if is_like_example and _type_of(values[node]) != self._types[node]:
                raise UnsupportedError(f"{name_of(node)}: PyTorch gives it another dtype or rank")
        results = [values[node].array for node in self._outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def _relate_sizes(self, values: dict[Node, Any]) -> None:
        """Sizes that Dynamo's guards keep equal become one, and widths that they keep fixed become constants."""
        first: dict[str, Any] = {}
        for node, known in self._shapes.items():
            for name, size in zip(known, values[node].shape) if self._inputs[node] else ():
                if name is _FIXED:
                    size.specialize()
                elif name is not None:
                    first.setdefault(name, size).symbol().unify(size.symbol())
        for node, known in self._shapes.items():
            if not self._inputs[node] and known and known[0] in first:
                values[node] = first[known[0]]

    def run(self, *inputs: Any) -> Any:
        if recorder() or (self._refused and self._kinds(inputs) in self._refused):
            return self._original(*self._all(inputs))
        try:
            if self._is_recorded or self._is_on_gpu:
                return self._on_tensors(inputs)
            try:
                arrays = []
                for x in inputs:
                    arrays.append(x.numpy() if type(x) is _Tensor else self._other(x))
                for place in self.places:
                    owner, name, alias, array = place
                    if (tensor := owner[name]).requires_grad or not (alias and alias.matches(tensor)):
                        place[2:] = alias, array = self._borrow(tensor)
                    arrays.append(array)
            except (RuntimeError, TypeError):  # NumPy cannot stand for a tensor that needs a gradient, or for bfloat16
                return self._on_tensors(self._all(inputs))
            result = self._call(*arrays)
        except (UnsupportedError, sa.SparsaError) as error:
            return self._fall_back(inputs, error)
        if type(result) is tuple:
            return tuple([_from_numpy(array).contiguous() for array in result])
        return _from_numpy(result).contiguous()

    @staticmethod
    def _other(value: Any) -> Any:
        if isinstance(value, _Tensor) and (objection := tensor_objection(value)):
            raise UnsupportedError(objection)
        if not isinstance(value, _Tensor | int | float):
            raise UnsupportedError(f"an operand is a {type(value).__name__}")
        return value.numpy() if isinstance(value, _Tensor) else value

    @staticmethod
    def _borrow(tensor: torch.Tensor) -> tuple[Alias, Any]:
        if objection := tensor_objection(tensor):
            raise UnsupportedError(objection)
        if tensor.requires_grad:
            raise RuntimeError("an array cannot have a gradient")
        return (alias := Alias(tensor)), alias.array()

    def _all(self, inputs: Sequence[Any]) -> list[Any]:
        return [*inputs, *(owner[name] for owner, name, *_ in self.places)]

    def _on_tensors(self, inputs: Sequence[Any]) -> Any:
        if self._is_astray:
            raise UnsupportedError("its operands and its results are not all on one GPU")
        for value in () if self._is_recorded else inputs:
            if isinstance(value, _Tensor) and (objection := tensor_objection(value, self._is_on_gpu)):
                raise UnsupportedError(objection)
        result = self.program(*inputs)
        tensors = zip(result if type(result) is tuple else (result,), self._are_detached)
        outputs = tuple((tensor.detach() if is_detached else tensor).contiguous() for tensor, is_detached in tensors)
        return outputs if type(result) is tuple else outputs[0]

    def _kinds(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        kinds = ((type(x), x.dtype, x.ndim, x.device) if isinstance(x, _Tensor) else type(x) for x in self._all(inputs))
        return tuple(kinds)

    def _fall_back(self, inputs: Sequence[Any], error: Exception) -> Any:
        """PyTorch gives its own error, or an answer: it lets an index count from the end, for one."""
        try:
            result = self._original(*self._all(inputs))
        except Exception as own:
            raise own from None
        if isinstance(error, IndexError | ValueError):
            self.decision.reason = f"{self._summary}; PyTorch ran a call in which {error}"
        else:
            self._refused.add(self._kinds(inputs))
            self.decision.action, self.decision.reason = "kept", f"not {self._summary}, because of {error}"
        return result
