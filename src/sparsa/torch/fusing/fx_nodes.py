"""Reads a node of an FX graph: which operator it is, whether it changes anything, and whether a region can hold it."""

from __future__ import annotations

import contextlib
import inspect
import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from sparsa.array.devices import gpu_objection
from sparsa.torch.fusing import arithmetic_rules, lookup_rules, product_rules, view_rules
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.fusing.translation import COMPUTING, RULES, Role, Rule

_DEFINING_RULES = arithmetic_rules, lookup_rules, product_rules, view_rules
Examples = Mapping[Node, Any]  # each node's value on some input; a tensor need not have contents

_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool}
_DTYPES |= {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_PLAIN_TENSORS = "Tensor", "Parameter", "FakeTensor"
NUMBERS = int, float, torch.SymInt, torch.SymFloat
_OTHER_SIGNATURES = torch.embedding, torch.embedding_bag
AUGMENTED = {f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")}
AUGMENTED |= {"ilshift", "irshift", "imatmul"}
NO_RULE = "it is not a lookup, a scatter or elementwise"
_ABOUT_SIZES = torch.ops.aten.sym_size.int, torch.ops.aten._assert_scalar.default  # of one that depends on the data
_UPDATING = "setitem", "batch_norm", "instance_norm", "backward"


def spelling(node: Node) -> str | None:
    """The name of a method, or of a function of PyTorch's or of Python's operators."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    if node.op != "call_function" or node.target in _OTHER_SIGNATURES:
        return None
    homes = torch, torch.nn.functional, torch.Tensor, operator
    return name if node.target is getattr or any(getattr(home, name, None) is node.target for home in homes) else None


def name_of(node: Node) -> str:
    """Without the mark of an in-place form."""
    name = spelling(node) or getattr(node.target, "__name__", None) or str(node.target)
    return name[1:] if name in AUGMENTED else name.strip("_")


def line_of(node: Node) -> str:
    """For a report: where the node was written, if Dynamo says."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    return f" ({os.path.basename(own[-1][0])}, line {own[-1][1]})" if own else ""


def arguments_of(node: Node) -> Mapping[str, Any]:
    with contextlib.suppress(TypeError, ValueError):
        if inspect.isfunction(node.target):
            return inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    return node.kwargs


def is_in_place(node: Node, examples: Examples) -> bool:
    """Whether it overwrites its first operand, and gives that."""
    name = spelling(node) or ""
    is_marked = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_", "is_")
    first = node.args[0] if node.args else None
    is_tensor = isinstance(first, Node) and isinstance(examples.get(first), torch.Tensor)
    if name == "dropout" and not arguments_of(node).get("training", True):
        return False
    return is_tensor and (is_marked or name.strip("_") in AUGMENTED or bool(arguments_of(node).get("inplace")))


def may_have_effects(node: Node, examples: Examples) -> bool:
    """Whether it may write to a tensor or change a mode, so that nothing can be moved past it."""
    if node.op in ("placeholder", "get_attr") or node.target in _ABOUT_SIZES:
        return False
    arguments = arguments_of(node)
    return (
        spelling(node) is None
        or examples.get(node) is None
        or is_in_place(node, examples)
        or name_of(node) in _UPDATING
        or any(arguments.get(name) is not None for name in ("out", "max_norm"))
    )


def overwritten(node: Node, examples: Examples) -> list[torch.Tensor]:
    """The examples of the tensors that it is known to write to."""
    first = node.args[0] if is_in_place(node, examples) or name_of(node) == "setitem" else None
    targets: list[Node] = []
    map_arg((first, node.kwargs.get("out")), targets.append)
    return [tensor for target in targets if isinstance(tensor := examples.get(target), torch.Tensor)]


def tensor_objection(tensor: torch.Tensor, may_use_gpu: bool = False) -> str | None:
    if may_use_gpu and tensor.is_cuda:
        if objection := gpu_objection(tensor.device.index or 0):
            return objection
    elif tensor.device.type != "cpu":
        return f"a tensor is on {tensor.device}"
    if tensor.dtype not in _DTYPES:
        return f"a tensor is of {tensor.dtype}"
    is_plain = type(tensor).__name__ in _PLAIN_TENSORS and tensor.layout == torch.strided and not tensor.is_nested
    return None if is_plain else "a tensor is not a plain, dense one"


def devices_of(nodes: Iterable[Node], examples: Examples) -> set[torch.device]:
    return {value.device for value in map(examples.get, nodes) if isinstance(value, torch.Tensor)}


def _rule_named(node: Node, examples: Examples) -> Rule | None:
    name, inputs = name_of(node), [examples.get(operand) for operand in node.all_input_nodes]
    if spelling(node) is None:
        return None
    if not isinstance(examples.get(node), torch.Tensor):
        found = RULES.get(name if any(isinstance(value, torch.Tensor) for value in inputs) else f"size.{name}")
        return found if found and found.role is Role.QUERY else None
    if name == "getitem":
        keys: list[Node] = []
        map_arg(node.args[1], keys.append)
        name = "index" if any(isinstance(examples.get(key), torch.Tensor) for key in keys) else name
    is_method = node.op == "call_method" or node.target is getattr(torch.Tensor, name, None)
    return (RULES.get(f"Tensor.{name}") if is_method else None) or RULES.get(name)


def rule_for(node: Node, examples: Examples, queries: Mapping[Node, Any], may_use_gpu: bool) -> Rule:
    """Raises `UnsupportedError` if there is none. `queries` has the earlier nodes that a region can work out."""
    if (found := _rule_named(node, examples)) is None:
        raise UnsupportedError(NO_RULE)
    for other in (*node.all_input_nodes, node):
        if isinstance(value := examples.get(other), torch.Tensor):
            if objection := tensor_objection(value, may_use_gpu):
                raise UnsupportedError(objection)
        elif not (other is node or other in queries or isinstance(value, NUMBERS)):
            raise UnsupportedError("an operand is neither a tensor nor a number")
    if len(devices_of((*node.all_input_nodes, node), examples)) > 1:
        raise UnsupportedError("its tensors are on several devices")
    try:
        bound = inspect.signature(found.translate).bind(
            *map_arg(node.args, examples.get), **map_arg(node.kwargs, examples.get)
        )
    except TypeError:
        raise UnsupportedError("it has an argument that is not handled") from None
    bound.apply_defaults()
    if objection := found.objection and found.objection(**bound.arguments):
        raise UnsupportedError(objection)
    if found.role in COMPUTING and not _is_row_major(examples[node]):
        raise UnsupportedError("its result is not contiguous")
    return found


def _is_row_major(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_contiguous()
    except RuntimeError:  # a size depends on the data
        return False
