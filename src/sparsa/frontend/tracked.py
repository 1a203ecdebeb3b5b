"""Tensors whose values belong to PyTorch's autograd graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsa.formats.format import AnyFormat, is_dense, may_repeat
from sparsa.formats.parser import as_format
from sparsa.frontend import foreign
from sparsa.frontend.arithmetic import CURRENT_TRACE, OPERATORS
from sparsa.frontend.tensor import Tensor
from sparsa.storage.convert import dense_pattern
from sparsa.storage.movement import Movement
from sparsa.storage.pattern import Pattern
from sparsa.storage.values import Values


class TrackedTensor(Tensor):
    """What is computed from it passes gradients back to PyTorch. Its `values` are a PyTorch tensor."""

    __slots__ = ("_source",)
    _source: Any  # a flat PyTorch tensor that shares the slots' memory
    requires_grad = True

    def detach(self) -> Tensor:
        """The same pattern and memory, outside PyTorch's graph."""
        return Tensor._sharing(self._pattern, self._values)

    def _as_operand(self) -> Any:
        """One in a plain, dense format computes as a PyTorch tensor."""
        if not self._pattern.is_array:
            return self
        array = self._as_array()
        return self._source.as_strided(array.shape, [stride // array.itemsize for stride in array.strides])

    @property
    def values(self) -> Any:
        if CURRENT_TRACE.get():
            return OPERATORS["values"](self)
        slots = self._pattern.entry_slots
        return self._source if slots is None else self._source[foreign.to_dense_torch(slots.astype(np.int64))]

    @values.setter
    def values(self, values: Any) -> None:
        if values is not self._source:
            self.detach().values = values  # raises

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        if trace := CURRENT_TRACE.get():
            return trace.lift(self).transpose(*axes)
        return tracked(super().transpose(*axes)._pattern, self._source)

    def reshape(self, *shape: Any) -> Any:
        return _as_tensor(OPERATORS["reshape"](self, shape[0] if len(shape) == 1 else shape))

    def asformat(self, format: str | AnyFormat) -> Any:
        if as_format(format, self.ndim) == self.format:
            return self
        if CURRENT_TRACE.get() or not self._pattern.is_array:
            return _as_tensor(OPERATORS["asformat"](self, format))
        converted = self.detach().asformat(format)
        return converted.with_values(self._as_operand()[tuple(foreign.to_dense_torch(converted.coords))])

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return _as_tensor(OPERATORS["astype"](self, dtype))

    def copy(self) -> Tensor:
        return tracked(self._pattern, self._source.clone())

    def to_torch(self, *, copy: bool = True) -> Any:
        if is_dense(self.format):
            dense = self._as_operand() if self._pattern.is_array else OPERATORS["asformat"](self, "dense")
            return dense.clone() if copy else dense
        return foreign.sparse_torch(self._pattern, self._source.clone() if copy else self._source, coalesces=copy)

    def __getitem__(self, key: Any) -> Any:
        if trace := CURRENT_TRACE.get():
            return trace.lift(self)[key]
        # The same selection of the slots' numbers tells where each value comes from. Zero stands for an absent one.
        numbered = Tensor._of(self._pattern, np.arange(1, self._pattern.slots + 1))
        chosen = numbered[key]
        if is_summed := may_repeat(self.format) and not isinstance(chosen, Tensor):  # a new axis keeps repeats apart
            chosen = numbered[(*(key if isinstance(key, tuple) else (key,)), None)]
        places = foreign.to_dense_torch(np.asarray(chosen._slot_values() if isinstance(chosen, Tensor) else chosen))
        values = foreign.torch().nn.functional.pad(self._source, (1, 0))[places]
        if is_summed:
            return values.sum()
        return tracked(chosen._pattern, values) if isinstance(chosen, Tensor) else values

    def __copy__(self) -> Tensor:
        return tracked(self._pattern, self._source)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, requires_grad=True)"


def tracked(pattern: Pattern, slots: Any) -> Tensor:
    """A tensor of a PyTorch tensor's values, one a slot. It is plain if they need no gradient."""
    slots = slots.contiguous()
    if not slots.requires_grad:
        return Tensor._of(pattern, foreign.from_dense_torch(slots))
    tensor = object.__new__(TrackedTensor)
    tensor._pattern, tensor._values, tensor._source = pattern, Values(foreign.from_dense_torch(slots)), slots
    return tensor


def wants_gradient(value: Any) -> bool:
    """Whether PyTorch expects a gradient of whatever is now computed from this."""
    return foreign.wants_gradient(value._source if type(value) is TrackedTensor else value)


def _as_tensor(result: Any) -> Any:
    return tracked(dense_pattern(tuple(result.shape)), result.reshape(-1)) if foreign.is_torch(result) else result


def following(movement: Movement, values: Any) -> Tensor:
    """`Movement.apply`, in steps that PyTorch records. Axes of `values` after the first move along with it."""

    def placed(values: Any, places: Any, count: int) -> Any:
        places = foreign.to_dense_torch(places.astype(np.int64))
        return values.new_zeros((count, *values.shape[1:])).index_add(0, places, values)

    if (sources := movement.sources) is not None:
        values = values[foreign.to_dense_torch(np.arange(len(values))[sources])]
    if (runs := movement.runs) is not None:
        values = placed(values, np.repeat(np.arange(len(runs)), np.diff(runs, append=len(values))), len(runs))
    if movement.targets is not None:
        values = placed(values, movement.targets, movement.pattern.slots)
    return tracked(movement.pattern, values.reshape(-1))


def from_torch(source: Any, plain: Tensor) -> Tensor:
    """`plain`, which was made from a PyTorch tensor of any layout, with the way back to that."""
    if not foreign.is_sparse_torch(source):
        values = source.reshape(-1)
    else:
        source = source.coalesce() if source.is_sparse else source
        values = source.values().reshape(-1)
        if not source.is_sparse and not np.may_share_memory(foreign.from_dense_torch(values), plain.values):
            numbers = np.arange(len(values)).reshape(source.values().shape)
            pattern, order = foreign.from_sparse_torch(source, None, numbers)
            assert order is not None
            if pattern.slots != len(values):
                raise foreign.repeated_indices()
            values = values[foreign.to_dense_torch(order)]
    return tracked(plain._pattern, values.to(getattr(foreign.torch(), plain.dtype.name)))


def _with_values(tensor: Tensor, values: Any) -> Any:
    if tensor._pattern.entry_slots is None:
        return tracked(tensor._pattern, values)
    return following(Movement(tensor._pattern, targets=tensor._pattern.entry_slots), values)


OPERATORS["track_values"] = _with_values
