"""Tells PyTorch's recorders what to do with Sparsa's functions. It imports PyTorch only once one of them runs."""

import re
import sys
import types
from collections.abc import Iterable
from typing import Any

from sparsa.array.base import ArrayBase
from sparsa.array.dynamo import FUNCTIONS, add_skip_rule, call_untraced
from sparsa.array.tensor import Tensor
from sparsa.dispatch import dispatcher
from sparsa.transforms.jit import Jitted

_OTHERS = ("shape", "ndim", "size", "dtype", "format", "nnz", "values", "pattern", "coords", "to_numpy", "asarray")
_GIVING_FUNCTIONS = ("jit", "grad", "value_and_grad", "vjp", "vmap")
_IN_PLACE = re.compile(r"__setitem__|copy_|__i(?!nvert|ter)\w+__")


def _is_one_graph() -> bool:
    """Whether Dynamo is tracing, and may not break its graph. A break spares it a compile for each pattern."""
    tracer = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    is_one = tracer is not None and bool(tracer.one_graph or tracer.export)
    if add_skip_rule() and is_one:
        raise sys.modules["torch._dynamo.exc"].RestartAnalysis(restart_reason="Sparsa has added its rules")
    return is_one


_is_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _stand_in(*arguments: Any, **keywords: Any) -> Any:
    name = "NAME"
    if not _is_one_graph():
        return call_untraced(name, FUNCTIONS, arguments, keywords)
    from sparsa import dynamo_calls

    return dynamo_calls.record(name, arguments, keywords)


def _give_stand_in(name: str, function: Any) -> None:
    """Dynamo traces it in the function's place. The name is in its code, since Dynamo would miss a closure."""
    code, FUNCTIONS[name] = _stand_in.__code__, function
    named = code.replace(co_consts=tuple(name if constant == "NAME" else constant for constant in code.co_consts))
    function._torchdynamo_inline = types.FunctionType(named, globals())


def _recorded_call(*given: Any) -> Any:
    from sparsa.torch.recorded_calls import recorded_call

    return recorded_call(*given)


def install(public: Iterable[Any]) -> None:
    """Of the `public` names, only operators get a stand-in, since a graph would freeze what the others read."""
    dispatcher.recorded_call = _recorded_call
    functions = {f"function.{getattr(function, '__name__', '')}": function for function in public}
    for name, member in {**vars(ArrayBase), **vars(Tensor)}.items():
        if isinstance(member, property):
            functions[f"property.{name}"] = member.fget
        elif not _IN_PLACE.fullmatch(name):
            functions[f"method.{name}"] = getattr(member, "__func__", member)
    for name, function in functions.items():
        if type(function) is types.FunctionType:
            is_operator = function.__globals__["__name__"].startswith(("sparsa.ops.", "sparsa.transforms."))
            if function.__name__ in _OTHERS or (is_operator and function.__name__ not in _GIVING_FUNCTIONS):
                _give_stand_in(name, function)
    _give_stand_in("method.__call__", Jitted.__call__)
