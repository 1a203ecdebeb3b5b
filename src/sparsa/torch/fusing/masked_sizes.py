"""Has Dynamo trace through results whose size depends on the data, such as `edges[:, mask]`, for this backend alone.

A layer that removes self-loops is otherwise cut into several graphs, and nothing fuses across them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.repro.after_dynamo import WrapBackendDebug
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from sparsa.torch.fusing.fx_nodes import name_of
from sparsa.torch.fusing.fx_rewrites import example_of

_config: Any = torch._dynamo.config
_capture, _do_not_capture = (_config._make_closure_patcher(capture_dynamic_output_shape_ops=on) for on in (True, False))


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    revert = _capture()
    try:
        yield
    finally:
        revert()


def capture_for(backend: Callable[..., Any]) -> None:
    """Dynamo enters a backend's `backend_ctx_ctor` around each call, but `torch.compile` does not pass that on."""

    def context_of(wrapper: Any) -> Any:
        if getattr(wrapper._torchdynamo_orig_backend, "compiler_fn", None) is backend:
            return _capturing
        return vars(wrapper).get("backend_ctx_ctor", contextlib.nullcontext)

    WrapBackendDebug.backend_ctx_ctor = property(context_of)  # type: ignore[attr-defined]


def require_no_assumptions(graph: Graph) -> None:
    """Dynamo assumes that such a size is not 1 where that would broadcast or be squeezed. Then it must break."""
    context = torch._guards.TracingContext.try_get()
    sizes = context and context.fake_mode and context.fake_mode.shape_env
    if not (sizes and _config.capture_dynamic_output_shape_ops):
        return
    facts = [fact.expr for own in sizes.deferred_runtime_asserts.values() for fact in own]
    squeezed = [example_of(node.args[0]) for node in graph.nodes if name_of(node) == "squeeze" and node.args]
    is_assumed = any(getattr(fact, "rel_op", None) not in ("<=", ">=") for fact in facts)
    if is_assumed or any(map(has_free_unbacked_symbols, squeezed)):
        _do_not_capture()  # until the call ends
        raise TensorifyScalarRestartAnalysis(restart_reason="a size that depends on the data may be 1")
