"""A call whose operands are on a GPU: its session, its arguments as executables take them, and its trace."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.device_values import array_under, view_of
from sparsa.array.devices import device_name, gpu_of
from sparsa.array.operands import NUMBER_TYPES, normalised
from sparsa.array.tensor import Tensor
from sparsa.array.torch_values import TorchValues
from sparsa.backends.cuda.arrays import Session, TorchSession, open_session
from sparsa.backends.cuda.backend import CudaBackend
from sparsa.backends.cuda.dlpack import packed_strides
from sparsa.backends.cuda.driver import open_device
from sparsa.backends.cuda.writable import HostWords, WritableArray
from sparsa.backends.llvm.nvptx import VECTOR_BYTES, device_target
from sparsa.compiler.formats.format import dense_format
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.notation.expressions import Operand, Strides
from sparsa.compiler.notation.sizes import Size
from sparsa.dispatch.programs import Operator, TracedCall, named, spread
from sparsa.errors import SparsaValueError
from sparsa.storage.pattern import Pattern, Stored
from sparsa.storage.values import checked_dtype
from sparsa.tracing.captures import Capture, Snapshot, TorchCapture
from sparsa.tracing.guards import Observer
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import TensorTracer, Tracer, at_users_line


class DeviceTrace(Trace):
    """With a session, every array must be on its device. Without one, nothing will run, so they may be anywhere."""

    is_on_cpu = False

    def __init__(self, session: Session | None, observer: Observer | None, graph: Graph | None = None) -> None:
        super().__init__(graph or Graph(example_arguments=[]), observer)
        assert self.graph.example_arguments is not None
        self._arguments = self.graph.example_arguments
        self.session = session
        self.unaligned: list[Operand] = []
        self.device_backend = CudaBackend(session.device.target, session, self.unaligned) if session else None

    def argument(self, name: str, value: Any) -> Tracer:
        if _is_number(value):
            return super().argument(name, normalised(value, name))
        if isinstance(value, HostWords):
            return super().argument(name, value)
        if self.session:
            _require_device(name, value, self.session)
        if (ordinal := gpu_of(value)) is None:
            return super().argument(name, normalised(value, name))
        session = self.session or open_session(open_device(ordinal), [_data(value)])
        with nullcontext() if self.session else session:
            view = view_of(value, name, session)
        if isinstance(value, Tensor) and not value._pattern.is_array:
            placeholder = Tensor._of(value._pattern, None if view is None else np.empty(0, view.dtype))
            placeholder._values.adopts = value._values.adopts
            traced = super().argument(name, placeholder)
            self._arguments[-1] = Stored(value._pattern, view)  # type: ignore[arg-type]
        else:
            assert view is not None
            order, strides = _layout(view.shape, view.strides)
            operand = Operand(
                name, checked_dtype(view.dtype), tuple(map(Size, view.shape)), dense_format(order), strides=strides
            )
            self._arguments.append(view)
            self._examples[operand] = self.graph.argument_count, value
            traced = TensorTracer(self, self.add_input(operand))
        self.unaligned += [self.graph.inputs[-1][1]] * bool(view and view.address % VECTOR_BYTES)
        return traced

    def _capture(self, value: Any, name: str) -> None:
        if gpu_of(value) is None:
            super()._capture(value, name)
        elif interop.is_torch(source := _torch_source(value)):
            capture = TorchCapture(value, self._reference)
            self._add_capture(value, self.argument(name, value), capture, _Version(source))
        else:
            self._add_capture(value, self.argument(name, value), Capture(value))


class _Version(Snapshot):
    """Nothing is copied on a GPU, so a captured tensor that the function goes on to change is refused."""

    def __init__(self, source: Any) -> None:
        self._source, self._version = source, interop.version_of(source)

    def old_value(self) -> None:
        if interop.version_of(self._source) != self._version:
            raise at_users_line(
                "a tensor on a GPU was changed in place after a traced operator got it. "
                "Give the operator a copy, or write w = w * x in place of w *= x."
            )


def _torch_source(value: Any) -> Any:
    return value._values.source[0] if type(value) is Tensor and type(value._values) is TorchValues else value


def _is_number(value: object) -> bool:
    return (
        type(value) in NUMBER_TYPES or isinstance(value, np.generic) or (type(value) is np.ndarray and not value.ndim)
    )


def _data(value: Any) -> Any:
    """The array of a library's that holds its values."""
    if isinstance(value, WritableArray):
        return value.source
    return array_under(value)


def _require_device(name: str, value: object, session: Session) -> None:
    if gpu_of(value) != session.device.ordinal:
        raise SparsaValueError(
            f"{name} is on {device_name(value)}, and another operand is on {session.device.name}. Nothing is moved "
            f'implicitly: move it with to("{session.device.name}"), of a Tensor, a Parameter or its own library'
        )


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], Strides]:
    """The dimensions from the largest stride to the smallest, and what is known of the strides."""
    plain = tuple(range(len(shape)))
    sort = tuple(sorted(plain, key=lambda d: (shape[d] > 1, strides[d] == 1, -abs(strides[d] or 2**62))))
    for order in plain, sort:
        packed = packed_strides(tuple(shape[dimension] for dimension in order))
        if 0 in shape or all(shape[d] == 1 or strides[d] == step for d, step in zip(order, packed)):
            return order, "packed"
    return sort, "unit" if strides[sort[-1]] == 1 else "any"


def _flatten(
    labelled: Sequence[tuple[str, Any]],
    ordinals: Iterable[int | None],
    session: Session,
    flat: list[Any],
    patterns: list[Pattern],
) -> Hashable:
    """Adds arguments as an executable takes them, and gives all that it does not check of them."""
    key: list[Any] = []
    for (name, value), ordinal in zip(labelled, ordinals):
        if ordinal != session.device.ordinal:
            if _is_number(value):
                flat.append(value if type(value) in NUMBER_TYPES else value.item())
                key.append(type(value) if type(value) in NUMBER_TYPES else value.dtype.type)
                continue
            if isinstance(value, HostWords):
                flat.append(value)
                key.append(HostWords)
                continue
            _require_device(name, value, session)
        view = view_of(value, name, session)
        key.append(view and (view.dtype, view.address % VECTOR_BYTES == 0))
        if isinstance(value, Tensor) and not value._pattern.is_array:
            flat += value._pattern.handle, view
            patterns.append(value._pattern)
            key += (
                value._pattern.sized_format,
                value._values.adopts,
                [pattern.identity for pattern in patterns].index(value._pattern.identity),
            )
        else:
            assert view is not None
            flat.append(view)
            key.append(_layout(view.shape, view.strides))
    return tuple(key)


class DeviceCall:
    """One call's arguments, as an executable takes them. It is used in a `with` of its session, after `read`.

    One that `is_for_torch` has PyTorch's stream and memory, whoever's its arguments are.
    """

    def __init__(self, arguments: Sequence[Any], names: Sequence[str], is_for_torch: bool = False) -> None:
        self._ordinals = [*map(gpu_of, arguments)]
        on_device = [argument for argument, ordinal in zip(arguments, self._ordinals) if ordinal is not None]
        self.device = open_device(next(ordinal for ordinal in self._ordinals if ordinal is not None))
        self.labelled = named(arguments, names)
        arrays = itertools.chain(on_device, map(_data, on_device))
        self.session = TorchSession(self.device) if is_for_torch else open_session(self.device, arrays)
        self.flat: list[Any] = []
        self.patterns: list[Pattern] = []

    def read(self) -> Hashable:
        """Gives what programs are specialised on."""
        return _flatten(self.labelled, self._ordinals, self.session, self.flat, self.patterns)

    def add(self, value: Any, flat: list[Any], patterns: list[Pattern]) -> Hashable:
        """As `read`, for a captured value, which it adds to copies of `flat` and `patterns`."""
        return _flatten([("a captured array", value)], [gpu_of(value)], self.session, flat, patterns)

    def trace(self, operator: Operator, static: tuple[Any, ...], observer: Observer) -> tuple[TracedCall, CudaBackend]:
        trace = DeviceTrace(self.session, observer)
        return TracedCall(trace, operator, static, self.labelled), CudaBackend(
            self.device.target, self.session, trace.unaligned
        )


@contextmanager
def traced_on_device(
    operator: Operator,
    static: tuple[Any, ...],
    arguments: Sequence[Any],
    names: Sequence[str],
    target: str | None = None,
) -> Iterator[tuple[TracedCall, CudaBackend]]:
    """For the GPU that the operands are on, within its session; or for a named target, on which nothing can run."""
    operator, static, arguments, names = spread(operator, static, arguments, names)
    observer = Observer((operator, static))
    if target is None:
        call = DeviceCall(arguments, names)
        with call.session:
            call.read()
            yield call.trace(operator, static, observer)
    else:
        chosen, trace = device_target(target), DeviceTrace(None, observer)
        yield TracedCall(trace, operator, static, named(arguments, names)), CudaBackend(chosen, None, trace.unaligned)
