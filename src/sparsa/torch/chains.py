"""Fuses the lookups in a module's `forward` ahead of time, with nothing but a few checks left for each call."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sparsa.array.interop import recorder
from sparsa.torch.capturing.outlines import copied
from sparsa.torch.fusing.fx_nodes import AUGMENTED
from sparsa.torch.fusing.fx_values import UnsupportedError
from sparsa.torch.fusing.partition import Fusion, fuse
from sparsa.torch.fusing.regions import Place
from sparsa.torch.snapshots import Snapshot, recorded_code, unchanged
from sparsa.torch.watching import Call, assert_same

_Tensor = torch.Tensor
_FACTORIES = "zeros ones full empty arange eye linspace rand randn randint randperm tensor"
_QUERIES = "__get__", "__len__", "size", "dim", "ndimension", "numel", "is_floating_point"
_ELEMENTWISE = (
    nn.Identity,
    nn.Dropout,
    nn.ReLU,
    nn.LeakyReLU,
    nn.ELU,
    nn.GELU,
    nn.SiLU,
    nn.Sigmoid,
    nn.Tanh,
    nn.Softplus,
)
_PURE = nn.Linear, nn.LayerNorm
_STATIC = type(None), bool, int, float, str, torch.dtype
_AUGMENTED = {getattr(operator, name): getattr(operator, f"__{name[1:]}__") for name in AUGMENTED}


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _outline(value: Any, tensors: list[Any]) -> Any:
    """All that tracing saw of an argument. Its tensors are appended."""
    if isinstance(value, _Tensor):
        tensors.append(value)
        return _Tensor
    if type(value) in (tuple, list):
        return type(value), [_outline(item, tensors) for item in value]
    if type(value) is dict:
        return dict, {key: _outline(item, tensors) for key, item in value.items()}, list(value)
    return type(value), value if type(value) in _STATIC else object()


def _filled(outline: Any, tensors: Iterator[Any]) -> Any:
    if outline is _Tensor:
        return next(tensors)
    kind, content, *_ = outline
    if kind in (tuple, list):
        return kind(_filled(item, tensors) for item in content)
    if kind is dict:
        return {key: _filled(item, tensors) for key, item in content.items()}
    if kind not in _STATIC:
        raise UnsupportedError(f"it takes a {kind.__name__}")
    return content


class _Caller(nn.Module):
    """Calls a module's own `forward` on a flat sequence of tensors."""

    def __init__(self, inner: nn.Module, outline: Any, count: int) -> None:
        super().__init__()
        self.inner, self.outline, self.count = inner, outline, count

    def forward(self, tensors: Sequence[Any]) -> Any:
        arguments, keywords = _filled(self.outline, iter([tensors[number] for number in range(self.count)]))
        return type(self.inner).forward(self.inner, *arguments, **keywords)


class _Proxy(fx.Proxy):
    """FX's own takes `x += y` for `x = x + y`, which leaves the other names for `x` as they were."""

    def _update(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


for _function in _AUGMENTED:
    setattr(_Proxy, f"__{_function.__name__}__", functools.partialmethod(_Proxy._update, _function))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, with_lookups: Collection[nn.Module]) -> None:
        super().__init__()
        self._with_lookups = with_lookups

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return _has_hooks(m) or "forward" in vars(m) or not (m in self._with_lookups or type(m) in _ELEMENTWISE)


class _Deferring(TorchFunctionMode):
    """Records the calls that have no tracer among their operands, which FX would make only once, while tracing.

    Questions about a tensor's shape or type are answered, and `inspected` has the ids of those tensors.
    """

    def __init__(self, tracer: fx.Tracer) -> None:
        self._tracer, self._factories = tracer, [getattr(torch, name) for name in _FACTORIES.split()]
        self.inspected: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        if func in self._factories:
            return tracer.create_proxy("call_function", func, args, kwargs)
        leaves = tree_leaves((args, kwargs))
        if any(isinstance(leaf, fx.Proxy) for leaf in leaves) or not any(isinstance(leaf, _Tensor) for leaf in leaves):
            return func(*args, **kwargs)
        if func is _Tensor.is_set_to:  # as a followed weight is checked when it is read
            return func(*args, **kwargs)
        if func.__name__ in _QUERIES:
            if isinstance(answer := func(*args, **kwargs), _Tensor):  # a view, such as `weight.T`
                return tracer.create_proxy("call_function", getattr, (args[0], func.__self__.__name__), {})
            self.inspected[id(args[0])] = args[0]
            return answer
        args, kwargs = tree_map_only(
            _Tensor, lambda t: tracer.proxy(cast(fx.Node, tracer.create_arg(t))), (args, kwargs)
        )
        return fx.Proxy.__torch_function__(func, types, args, kwargs)


@contextlib.contextmanager
def _spread_sizes() -> Iterator[None]:
    """PyTorch refuses a tracer for a size in `torch.zeros(x.size(0), 4)`, before any mode sees the call."""

    def call(function: Callable[..., Any], *sizes: Any, **keywords: Any) -> Any:
        proxy = next((size for size in tree_leaves(sizes) if isinstance(size, fx.Proxy)), None)
        if proxy is None:
            return function(*sizes, **keywords)
        return proxy.tracer.create_proxy("call_function", function, sizes, keywords)

    originals = {name: getattr(torch, name) for name in ("zeros", "ones", "empty")}
    vars(torch).update({name: functools.partial(call, function) for name, function in originals.items()})
    try:
        yield
    finally:
        vars(torch).update(originals)


class FusedForward:
    """Stands in for a module's `forward`, which still gets any call that differs from the example in more than tensors.

    It gets them all while the module is not as it was at `remember`.
    """

    def __init__(self, module: nn.Module, call: Call, with_lookups: Collection[nn.Module], label: str) -> None:
        tensors: list[Any] = []
        self._module, self._with_lookups, self._outline = module, with_lookups, _outline(call, tensors)
        is_flat = self._outline == _outline((tuple(tensors), {}), [])
        self._kinds = [_Tensor] * len(tensors) if is_flat else None
        self._snapshot: Snapshot | None = None
        self._is_copy = False
        self._compile(tensors, label)

    def _compile(self, tensors: list[Any], label: str) -> None:
        caller, tracer = _Caller(self._module, self._outline, len(tensors)), _Tracer(self._with_lookups)
        with unchanged(self._module), _Deferring(tracer) as deferring, _spread_sizes(), recorded_code() as code:
            graph = tracer.trace(caller)
        self._reads = code, deferring.inspected
        interpreter = fx.Interpreter(caller, garbage_collect_values=False, graph=graph)
        interpreter.run(copied(tensors))
        for node in graph.nodes:  # FX's code for `a += 1` would also change other names for a number
            if node.target in _AUGMENTED and not isinstance(interpreter.env[node], _Tensor):
                node.target = _AUGMENTED[node.target]
        called = {node: caller.get_submodule(str(node.target)) for node in graph.nodes if node.op == "call_module"}
        pure = [node for node, module in called.items() if type(module) in _PURE and not _has_hooks(module)]
        self.called = list(dict.fromkeys(called.values()))
        self.fusion: Fusion = fuse(graph, interpreter.env, label, pure, lambda node: _place(caller, node))
        # The code runs on the caller, and not on FX's copy of the modules, so that it sees what is assigned to them.
        self._run: Callable[..., Any] = type(fx.GraphModule(caller, self.fusion.graph)).forward.__get__(caller)
        ours, theirs = copied(tensors), copied(tensors)
        outcome, snapshot = (self._run(ours), ours), Snapshot(self._module, self.called, *self._reads)
        assert_same(outcome, (caller(theirs), theirs))
        if not snapshot.is_current():
            raise UnsupportedError("it changes something that it reads")

    def remember(self) -> None:
        self._snapshot = Snapshot(self._module, self.called, *self._reads)

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if self._snapshot and self._snapshot.is_current():
            if not keywords and [*map(type, arguments)] == self._kinds:
                return self._run(arguments)
            tensors: list[Any] = []
            if _outline((arguments, keywords), tensors) == self._outline:
                return self._run(tensors)
        result = type(self._module).forward(self._module, *arguments, **keywords)
        if self._is_copy:
            self._compile_copy((arguments, keywords))
        return result

    def _compile_copy(self, call: Call) -> None:
        tensors: list[Any] = []
        is_training = any(module.training for module in self._module.modules())
        if _outline(call, tensors) == self._outline and not (is_training or recorder()):
            self._is_copy = False
            with contextlib.suppress(Exception), torch.no_grad():  # it may have been changed, and fail in any way
                self._compile(tensors, "")
                self.remember()

    def __getstate__(self) -> Mapping[str, Any]:
        """A copy traces its own module, after its first call."""
        own = {name: value for name, value in vars(self).items() if name not in ("_run", "_reads", "fusion", "called")}
        return own | {"_snapshot": None, "_is_copy": True}


def _place(root: nn.Module, node: fx.Node) -> Place | None:
    if node.op != "get_attr":
        return None
    path, _, name = str(node.target).rpartition(".")
    owner = root.get_submodule(path)
    return next(((table, name) for table in (owner._parameters, owner._buffers) if name in table), None)
