"""Keeps a PyTorch parameter right for all its readers, while an exact optimizer lets its rows fall behind."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

import sparsa as sa
from sparsa.errors import SparsaTypeError
from sparsa.frontend.foreign import from_dense_torch

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


class Link:
    """A PyTorch parameter's memory as a Sparsa parameter, and the optimizer that may owe its rows some steps."""

    def __init__(self) -> None:
        self.parameter: sa.Parameter | None = None
        self.trainer: sa.optim.Optimizer | None = None
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that take its row-sparse gradients
        self._memory: object = None

    def bind(self, tensor: torch.Tensor) -> sa.Parameter:
        """A tensor's memory changes with `module.to` or `share_memory`, which read it, and so leave nothing owed."""
        plain = raw(tensor)
        memory = plain.data_ptr(), plain.shape, plain.stride(), plain.dtype
        if self.parameter is None or memory != self._memory:
            if not is_supported(plain):
                raise SparsaTypeError(
                    f"Sparsa trains dense real floats on the CPU, not {plain.dtype} of {plain.layout} on "
                    f"{plain.device}; give that parameter to an optimizer from torch.optim"
                )
            old, new, self._memory = self.parameter, sa.Parameter(plain), memory
            # The old memory may have been freed, and optimizers still hold its parameter.
            if old is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
                old._weights, old._source, old._torch_tensor = new._weights, new._source, new._torch_tensor
                return old
            if old is not None:
                old._weights = np.zeros(old._weights.shape, old.dtype)
            self.parameter, self.trainer = new, None
        return self.parameter


_LINKS: Any = WeakIdKeyDictionary()


def is_supported(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in FLOATS and tensor.layout == torch.strided


def link_of(tensor: torch.Tensor) -> Link:
    link: Link | None = _LINKS.get(tensor)
    if link is None:
        link = _LINKS[tensor] = Link()
    return link


def wants_rows(tensor: torch.Tensor) -> bool:
    """Whether an optimizer that takes row-sparse gradients has the tensor."""
    link = _LINKS.get(tensor)
    return link is not None and bool(link.holders)


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The memory as it is, with no row brought up to date."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def readable(tensor: torch.Tensor) -> Any:
    """What Sparsa's operators read: they bring only the rows that they use up to date."""
    link = _LINKS.get(tensor) if type(tensor) is Table else None
    return from_dense_torch(raw(tensor)) if link is None or link.trainer is None else link.bind(tensor)


def let_rows_lag(tensor: torch.Tensor, trainer: sa.optim.Optimizer) -> None:
    if type(tensor) not in (torch.nn.Parameter, Table):
        raise SparsaTypeError(
            f"exact row-sparse steps need a torch.nn.Parameter, not a {type(tensor).__name__}; or pass lazy=True"
        )
    tensor.__class__ = Table  # in place, as PyTorch's lazy modules do, since models and optimizers hold the object
    link_of(tensor).trainer = trainer


_LOOKUPS = frozenset({torch.nn.functional.embedding, torch.nn.functional.embedding_bag})
_READ_NO_VALUES = frozenset(
    """shape dtype device layout ndim grad grad_fn grad_dtype requires_grad is_leaf retains_grad output_nr names
    _version _grad _base is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_sparse_csr is_nested is_quantized is_mkldnn
    itemsize nbytes size dim numel nelement ndimension stride storage_offset element_size is_contiguous is_complex
    is_floating_point get_device __len__ __hash__ requires_grad_ backward register_hook _backward_hooks
    register_post_accumulate_grad_hook _post_accumulate_grad_hooks empty_like zeros_like ones_like new_empty
    new_zeros new_ones""".split()  # noqa: SIM905
)


class Table(torch.nn.Parameter):
    """A parameter whose rows may be behind. PyTorch's lookups catch up those they read, and any other use, all."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name not in _READ_NO_VALUES:
            uncompiled(_catch_up)(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(torch.nn.Parameter(self.detach(), self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = torch.nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` must call it and not trace it. Asking only then saves importing the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function  # type: ignore[no-untyped-call]


def _catch_up(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if func in _LOOKUPS and type(args[1]) is Table and args[0].is_cpu and not args[0].is_nested:
        sa.take(readable(args[1]), args[0].reshape(-1).numpy())
    else:
        _flush((*args, *kwargs.values()))


def _flush(values: Any) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _flush(value)
        elif type(value) is Table and (link := _LINKS.get(value)) and link.trainer is not None:
            link.trainer.flush()
