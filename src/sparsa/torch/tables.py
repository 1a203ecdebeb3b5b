"""Keeps a PyTorch parameter right for all its readers, while an exact optimizer lets its rows fall behind.

Whatever is given the parameter itself passes `Table`, which first catches up. Whatever holds its memory in another
way, as a view does, is counted at each step, and no row lags while there is any.
"""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

import sparsa as sa
from sparsa import heuristics
from sparsa.array.devices import gpu_objection
from sparsa.array.interop import for_kernels, recorder
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.errors import SparsaTypeError
from sparsa.optim.shared_memory import PrivateMemory, SharedMemory
from sparsa.system.virtual_memory import HUGE_PAGES, advise

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


class _TableMemory(SharedMemory):
    """The storage under a PyTorch parameter, of which the parameter and its link's alias are expected users."""

    def __init__(self, tensor: torch.Tensor, storage: Any) -> None:
        self._tensor, self._storage = weakref.ref(tensor), storage
        storage.own += 2

    def is_exposed(self) -> bool:
        tensor = self._tensor()
        return tensor is None or not _is_intercepted(tensor) or self._storage.is_exposed() or _is_held_by_cpp(tensor)


def _is_held_by_cpp(tensor: Any) -> bool:
    """As by a TorchScript module, which saves its memory unseen. `DistributedDataParallel` holds it harmlessly."""
    with torch._C.DisableTorchFunctionSubclass():
        if tensor._use_count() == 1 or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        with _as_it_is(), torch.inference_mode(False), torch.enable_grad():
            accumulator = tensor.requires_grad and torch.autograd.graph.get_gradient_edge(tensor)
        return bool(tensor._use_count() > 1 + bool(accumulator))


class Link:
    """A PyTorch parameter's memory as a Sparsa parameter, whose optimizer may owe its rows some steps."""

    def __init__(self) -> None:
        self.parameter: sa.Parameter | None = None
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()  # the optimizers that take its row-sparse gradients
        self._alias: torch.Tensor | None = None
        self._aliased: object = None
        self._bound: torch.Tensor | None = None

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """Always the same one for the same memory, so that it is not counted as somebody's view."""
        with torch._C.DisableTorchFunctionSubclass():
            if table_objection(tensor):
                return _detached(tensor)
            memory = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if self._alias is None or memory != self._aliased:
            with torch.inference_mode(False):
                self._alias, self._aliased = _detached(tensor), memory
        return self._alias

    def bind(self, tensor: torch.Tensor) -> sa.Parameter:
        """A tensor's memory changes with `module.to` or `share_memory`, which read it, and so leave nothing owed."""
        plain = self.alias(tensor)
        if self.parameter is None or plain is not self._bound:
            if objection := table_objection(plain):
                raise SparsaTypeError(f"{objection}; give that parameter to an optimizer from torch.optim")
            if (old := self.parameter) is not None:  # optimizers still hold it
                if old.device == "cpu":  # where `share_memory` frees what a tensor had
                    old._weights = np.zeros(old._weights.shape, old.dtype)
                old._torch_tensor, old._shared = None, PrivateMemory()
            new = sa.Parameter(plain)
            new._shared = _TableMemory(tensor, new._shared)
            if old is not None and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device):
                old._weights, old._torch_tensor, old._shared = new._weights, new._torch_tensor, new._shared
                new = old
            self.parameter, self._bound = new, plain
        return self.parameter


_LINKS: Any = WeakIdKeyDictionary()
_IS_READ_AS_IT_IS = ContextVar("sparsa_table_as_it_is", default=False)


@contextlib.contextmanager
def _as_it_is() -> Iterator[None]:
    """PyTorch's operators in the block catch up nothing."""
    token = _IS_READ_AS_IT_IS.set(True)
    try:
        yield
    finally:
        _IS_READ_AS_IT_IS.reset(token)


def table_objection(tensor: torch.Tensor) -> str | None:
    """Why kernels cannot read and train it, if they cannot."""
    if tensor.dtype in FLOATS and tensor.layout == torch.strided:
        if tensor.is_cpu:
            return None
        if tensor.is_cuda:
            return gpu_objection(tensor.get_device())
    return (
        "Sparsa trains dense real floats on the CPU or on an NVIDIA GPU, "
        f"not {tensor.dtype} of {tensor.layout} on {tensor.device}"
    )


def is_supported(tensor: torch.Tensor) -> bool:
    """For collections and shards, which run only on the CPU."""
    return tensor.is_cpu and not table_objection(tensor)


def empty_table(shape: Sequence[int], dtype: torch.dtype | None, device: str | None = None) -> torch.Tensor:
    """A large one asks for huge pages, which PyTorch does not, and which make scattered rows faster."""
    if (sample := torch.empty(0, dtype=dtype, device=device)).is_cpu:
        size = math.prod(shape) * sample.itemsize
        require_memory(f"a table of shape {tuple(shape)}", size, "shard it with sparsa.torch.distributed")
    table = sample.new_empty(tuple(shape))
    if table.is_cpu and table.nbytes >= heuristics.SMALLEST_FOR_HUGE_PAGES:
        advise(table.data_ptr(), table.nbytes, HUGE_PAGES)
    return table


def link_of(tensor: torch.Tensor) -> Link:
    link: Link | None = _LINKS.get(tensor)
    if link is None:
        link = _LINKS[tensor] = Link()
    return link


def wants_rows(tensor: torch.Tensor) -> bool:
    """Whether an optimizer that takes row-sparse gradients has the tensor."""
    link = _LINKS.get(tensor)
    return link is not None and bool(link.holders)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    with torch._C.DisableTorchFunctionSubclass(), _as_it_is():
        return tensor.detach()


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The memory as it is, with no row brought up to date."""
    link: Link | None = _LINKS.get(tensor)
    return _detached(tensor) if link is None else link.alias(tensor)


def readable(tensor: torch.Tensor) -> Any:
    """What Sparsa's operators read: they bring only the rows that they use up to date."""
    link = _LINKS.get(tensor) if type(tensor) is Table else None
    return for_kernels(raw(tensor)) if link is None or link.parameter is None else link.bind(tensor)


def let_rows_lag(tensor: torch.Tensor) -> None:
    """Makes the tensor a `Table` in place, as PyTorch's lazy modules do, since models and optimizers hold it."""
    if type(tensor) not in (torch.nn.Parameter, Table):
        raise SparsaTypeError(
            f"exact row-sparse steps need a torch.nn.Parameter, not a {type(tensor).__name__}; or pass lazy=True"
        )
    if _is_intercepted(tensor):
        return
    tensor.__class__ = Table
    # PyTorch looks for `__torch_dispatch__` only when it makes a subclass, so it is given this tensor as a new one.
    # A release that refuses this leaves the table exposed, and so always up to date.
    source = torch.Tensor._make_subclass(_AliasOf, torch.empty(0))
    vars(source)["target"] = tensor
    with contextlib.suppress(RuntimeError), torch._C._AutoDispatchBelowADInplaceOrView():
        source.as_subclass(Table)


def _is_intercepted(tensor: torch.Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


class _AliasOf(torch.Tensor):
    """Answers any operator with its `target`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return args[0].target


_LOOKUPS = frozenset({torch.nn.functional.embedding, torch.nn.functional.embedding_bag})
_READ_NO_VALUES = frozenset(
    """shape dtype device layout ndim grad grad_fn grad_dtype requires_grad is_leaf retains_grad output_nr names
    _version _grad _base is_cpu is_cuda is_meta is_mps is_xpu is_sparse is_sparse_csr is_nested is_quantized is_mkldnn
    itemsize nbytes size dim numel nelement ndimension stride storage_offset element_size is_contiguous is_complex
    is_floating_point get_device __len__ __hash__ requires_grad_ backward register_hook _backward_hooks
    register_post_accumulate_grad_hook _post_accumulate_grad_hooks empty_like zeros_like ones_like new_empty
    new_zeros new_ones _embedding_bag_per_sample_weights_backward""".split()  # noqa: SIM905
)


class Table(torch.nn.Parameter):
    """A parameter whose rows may be behind. PyTorch's lookups catch up those they read, and any other use, all.

    `__torch_function__` sees calls from Python, also those that run no operator, such as `data_ptr`.
    `__torch_dispatch__` sees the operators, also those that C++ runs, as for `torch.tensor` and `torch.vmap`.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        if name not in _READ_NO_VALUES:
            return uncompiled(_call_up_to_date)(func, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not (_IS_READ_AS_IT_IS.get() or func.overloadpacket.__name__ in _READ_NO_VALUES):
            _flush((*args, *(kwargs or {}).values()))
        if any(not issubclass(Table, kind) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            return torch._C._disabled_torch_dispatch_impl(func, types, args, kwargs or {})

    def detach(self) -> torch.Tensor:
        plain = super().detach()
        if sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__:  # which insists on a subclass's own type
            plain.__class__ = Table
        return plain

    def numpy(self, *, force: bool = False) -> Any:
        """PyTorch refuses this and `tolist` to any class that has a `__torch_dispatch__`."""
        return self.detach().requires_grad_(self.requires_grad).numpy(force=force)

    def tolist(self) -> Any:
        return self.detach().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(torch.nn.Parameter(self.detach(), self.requires_grad))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = torch.nn.Parameter(self.detach().clone(), self.requires_grad)
        return memo[id(self)]


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` must call it and not trace it. Asking only then saves importing the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function  # type: ignore[no-untyped-call]


def _call_up_to_date(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_lookup = func in _LOOKUPS and type(args[1]) is Table and type(args[0]) is torch.Tensor
    if (
        is_lookup
        and args[0].device == args[1].device
        and not (args[0].is_nested or table_objection(args[1]) or recorder())
    ):
        sa.take(readable(args[1]), for_kernels(args[0].reshape(-1)))
        _flush((args[0], *args[2:], *kwargs.values()))
        with torch._C.DisableTorchFunctionSubclass(), _as_it_is():
            return func(*args, **kwargs)
    _flush((*args, *kwargs.values()))
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _flush(values: Any) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _flush(value)
        elif type(value) is Table and (link := _LINKS.get(value)) and link.parameter is not None:
            if link.parameter._lags:  # settling waits for a GPU
                link.parameter._settle()
