"""The tensor that users hold: a pattern, and values that lie in NumPy, in PyTorch or on a GPU."""

from __future__ import annotations

import contextvars
import copy
import copyreg
import math
import weakref
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sparsa.array import interop, sparse_interop
from sparsa.array.base import CURRENT_TRACE, ArrayBase
from sparsa.array.printing import described
from sparsa.array.scipy_operands import answer_to_scipy
from sparsa.array.torch_values import TorchValues, is_learned, moved
from sparsa.array.type_aliases import ArrayResult, AxisLike, DeviceLike, DTypeLike, ShapeLike, TensorLike
from sparsa.compiler.formats.format import AnyFormat, dense_format, is_dense, with_fill
from sparsa.compiler.formats.levels import Array
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.storage.conversion import conversion, convert, to_array
from sparsa.storage.pattern import Pattern, restored
from sparsa.storage.permutation import ValuePermutation
from sparsa.storage.values import Values, aligned_empty, checked_dtype

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class Tensor(ArrayBase):
    """A shape, a format, the entries that are stored, and their values.

    Make one with `asarray`, `from_coo`, `from_csr`, `from_padded` or `read`. Its pattern never changes.
    Its values may be updated in place, through `values` or by `*=` and its kin.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> A
    Tensor(shape=(2, 3), nnz=3, dtype=float64, format='csr')
    >>> A.coords.tolist(), A.values.tolist()
    ([[0, 0, 1], [0, 2, 1]], [1.0, 2.0, 3.0])
    """

    __slots__ = ("__weakref__", "_pattern", "_values")
    _pattern: Pattern
    _values: Values

    if TYPE_CHECKING:  # of the methods that all share, those that give a tensor here

        @property
        def T(self) -> Tensor: ...
        def transpose(self, *axes: AxisLike | None) -> Tensor: ...
        def reshape(self, *shape: ShapeLike) -> Tensor: ...
        def asformat(self, format: str | AnyFormat, /, *, fill: bool = False) -> Tensor: ...
        def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor: ...
        def with_values(self, values: TensorLike | None, /) -> Tensor: ...
        def copy(self) -> Tensor: ...
        def to(
            self, device: DeviceLike | None, /, dtype: DTypeLike | None = None, non_blocking: bool = False
        ) -> Tensor: ...

    def __init__(self, *arguments: object, **keywords: object) -> None:
        raise SparsaTypeError("make a Tensor with sparsa.asarray, from_coo, from_csr, from_padded or read")

    @staticmethod
    def _sharing(pattern: Pattern, values: Values) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._pattern, tensor._values = pattern, values
        return tensor

    @staticmethod
    def _of(pattern: Pattern, stored_values: Array | None) -> Tensor:
        """Checks nothing: the values are as `Values.read` promises."""
        tensor = object.__new__(Tensor)
        tensor._pattern, tensor._values = pattern, Values(stored_values)
        return tensor

    def _stored_values(self) -> Array | None:
        """One value a position, for work in Python. What is being traced then depends on these very numbers."""
        stored = self._values.read(self._pattern)
        if (trace := CURRENT_TRACE.get()) is not None:
            trace.note_read(self)
        return stored

    def _as_array(self) -> Array:
        """The values of a tensor in a plain, dense format: the caller's own array, even if that is strided."""
        values, pattern = self._values, self._pattern
        if values.entries is not None:
            return to_array(pattern, values.entries)
        if values.is_constant and values.has_values:
            return values.constant_array(pattern, lambda: to_array(pattern, values.stored))
        return to_array(pattern, values.read(pattern))

    def _tracked_values(self) -> Any:
        """The stored values as a PyTorch tensor, if PyTorch expects a gradient of what is computed from them."""
        values = self._values
        if type(values) is TorchValues and interop.wants_gradient(values.source[0]):
            return values.value_tensor()
        return None

    def _moved(self, permutation: ValuePermutation, may_share: bool = False) -> Tensor:
        if permutation.pattern is self._pattern and (may_share or self._values.is_constant):
            return self
        if (stored := self._tracked_values()) is not None:
            result = Tensor._sharing(permutation.pattern, TorchValues(moved(stored, permutation)))
        else:
            result = Tensor._of(permutation.pattern, permutation.apply(self._stored_values()))
            result._values.adopts = self._values.adopts and permutation.pattern is self._pattern
        return result if may_share else self._apart(result)

    def _apart(self, result: Tensor) -> Tensor:
        """A result whose values happened not to move is copied, so that sharing never depends on the entries."""
        own, other = self._values.read(self._pattern), result._values.read(result._pattern)
        if own is None or other is None or (is_dense(self.format) and is_dense(result.format)):
            return result
        return result.copy() if np.may_share_memory(own, other) else result

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return self._pattern.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._pattern.shape)

    @property
    def size(self) -> int:
        """The number of elements, stored or not."""
        return math.prod(self._pattern.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values; float64 if none are stored."""
        return self._values.dtype

    @property
    def format(self) -> AnyFormat:
        """How the entries are stored."""
        return with_fill(self._pattern.format)

    @property
    def nnz(self) -> int:
        """The number of stored entries, counting stored zeros and each repeat, but not padding."""
        return self._pattern.nnz

    @property
    def device(self) -> str:
        """Where the values are: "cpu", or a GPU such as "cuda:0"."""
        return "cpu" if self._values.gpu is None else f"cuda:{self._values.gpu}"

    @property
    def requires_grad(self) -> bool:
        """Whether its values are a PyTorch tensor that gradients flow back to."""
        return self._values.requires_grad

    @property
    def coords(self) -> Array:
        """The indices of the stored entries, in storage order: a new int64 array of shape (ndim, nnz)."""
        return self._pattern.entries().stacked()

    @property
    def values(self) -> ArrayResult:
        """One value for each column of `coords`. Updating it in place changes the tensor.

        It is a NumPy array, which is read-only for a constant and for a tensor that stores no values. If the values
        require a gradient, or are PyTorch's on a GPU, it is a PyTorch tensor. Otherwise on a GPU it is a dense tensor.
        """
        if (trace := CURRENT_TRACE.get()) is not None:
            trace.note_read(self)
        return self._values.lend(self._pattern)

    @values.setter
    def values(self, values: Any) -> None:
        # `A.values *= 2` updates the array in place, and then assigns it back.
        if _address_of(values) is None or _address_of(values) != _address_of(self.values):
            raise SparsaTypeError("values cannot be replaced: write A.values[:] = v, or use A.with_values(v)")

    @property
    def pattern(self) -> Tensor:
        """The same entries, all ones. It stores no values, and takes the other operand's dtype."""
        ones = Tensor._of(self._pattern, None)
        return ones if self._values.gpu is None else ones.to(self.device)

    def detach(self) -> Tensor:
        """The same pattern and memory, outside PyTorch's graph."""
        if type(self._values) is not TorchValues:
            return self.__copy__()
        source, permutation = self._values.source
        return Tensor._sharing(self._pattern, TorchValues(source.detach(), permutation))

    def item(self) -> Any:
        """Its one element, as a Python number. On a GPU, this waits for it."""
        if self.size != 1:
            raise SparsaValueError(f"item needs a tensor of one element, not one of shape {self.shape}")
        return self.to("cpu").to_numpy().item()

    def to_numpy(self) -> Array:
        """A dense array, with zero for each absent entry. That of a `dense` tensor shares its values."""
        values = self._values
        is_shared = self._pattern.is_array and values.entries is not None and values.entries.dtype.isnative
        return to_array(self._pattern, values.entries if is_shared else self._stored_values())

    def to_scipy(self) -> Any:
        """A copy as a SciPy sparse array: in the same format if SciPy has it, or else as CSR or COO."""
        format = sparse_interop.exported_format(self._pattern, ("bsr", "dia"))
        return sparse_interop.to_scipy(*convert(self._pattern, self._stored_values(), format))

    def to_torch(self, *, copy: bool = True) -> Any:
        """A copy as a PyTorch tensor: in the same layout if PyTorch has it, or else as sparse COO.

        Parameters
        ----------
        copy
            If False, the values are shared, unless they are padded or constant.

        Returns
        -------
        torch.Tensor
            Gradients pass through it to the values.
        """
        pattern, values, stored = self._pattern, self._values, self._tracked_values()
        if stored is None and type(values) is TorchValues and values.gpu is not None:
            stored = values.value_tensor()
        if sparse_interop.exported_format(pattern, ("bsr",)) != pattern.format:
            return self.asformat(self.format, fill=True).to_torch()
        if stored is None:
            return sparse_interop.to_torch(pattern, self._stored_values(), copy)
        stored = stored.clone() if copy else stored
        if not is_dense(self.format):
            return sparse_interop.sparse_torch(pattern, stored, coalesces=copy)
        if not pattern.is_array:
            return moved(stored, conversion(pattern, dense_format(range(self.ndim)))).reshape(self.shape)
        order = array_order(pattern)
        return stored.reshape([self.shape[axis] for axis in order]).permute([*map(order.index, range(self.ndim))])

    def matvec(self, x: TensorLike) -> ArrayResult:
        """`self @ x`, by which SciPy's solvers take a matrix as a linear operator. See `sparsa.matmul`."""
        return self @ x

    def rmatvec(self, x: Any) -> ArrayResult:
        """The conjugate transpose times `x`. See `sparsa.matmul`."""
        return (self.T @ x.conj()).conj() if self.dtype.kind == "c" else self.T @ x

    matmat, rmatmat = matvec, rmatvec

    def __setitem__(self, key: Any, value: Any) -> None:
        # `A[:2] *= 2` changes a view, and then assigns it back.
        if (address := _address_of_view(value)) is None or address != _address_of_view(self[key]):
            raise SparsaTypeError("a tensor's pattern is fixed: update A.values in place, or build a new tensor")

    def __bool__(self) -> bool:
        if self._values.gpu is not None:
            raise SparsaTypeError(f"the tensor is on {self.device}; call its item(), which waits for the GPU")
        if self.size != 1:
            raise SparsaValueError(f"the truth value of a tensor of shape {self.shape} is ambiguous")
        return bool(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        is_fixed = self._values.gpu is None and self._tracked_values() is None
        if is_dense(self.format) and is_fixed:
            return np.array(self.to_numpy(), dtype, copy=copy)
        if (answer := answer_to_scipy(self if is_fixed else None)) is not None:
            return answer
        if is_dense(self.format) and self._values.gpu is None:
            raise SparsaTypeError("NumPy would lose the tensor's gradient; call its detach() or to_torch()")
        self._stored_values()  # raises if they are on a GPU
        raise SparsaTypeError("a sparse tensor is never made dense implicitly; call its to_numpy() or to_scipy()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self._values.gpu is None else (_DLPACK_CUDA, self._values.gpu)

    def __dlpack__(self, **options: Any) -> object:
        if not self._pattern.is_array or self.requires_grad:
            raise BufferError("only a dense tensor that needs no gradient can be shared through DLPack")
        if self._values.gpu is None:
            return self.to_numpy().__dlpack__(**options)
        if type(self._values) is TorchValues:
            return self.to_torch(copy=False).__dlpack__(**options)
        return cast(Any, self._values).capsule(self._pattern, **options)

    def __repr__(self) -> str:
        values = self._values
        parts = [f"shape={self.shape}", f"nnz={self.nnz}", f"dtype={self.dtype}" if values.has_values else "no values"]
        parts += [f"format={self.format.name or str(self.format)!r}", *["constant"] * values.is_constant]
        parts += [f"device={self.device!r}"] * (values.gpu is not None) + ["requires_grad=True"] * values.requires_grad
        return f"Tensor({', '.join(parts)})"

    def __str__(self) -> str:
        return contextvars.Context().run(described, self)  # so that a trace does not come to depend on what it prints

    def __format__(self, specification: str) -> str:
        return format(self._number(), specification) if specification else str(self)

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def _number(self) -> Any:
        if self._values.gpu is not None:
            raise SparsaTypeError(f"the tensor is on {self.device}; call its item(), which waits for the GPU")
        if self.ndim:
            raise SparsaTypeError(f"only a 0-dimensional tensor is a number, and this has shape {self.shape}")
        return self.item()

    def __copy__(self) -> Tensor:
        return Tensor._sharing(self._pattern, self._values)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Within one copy, what shared its values still does: a transpose, or a module's parameter."""
        values = self._values
        if values.gpu is not None and type(values) is not TorchValues:
            return self.copy()
        if id(values) not in memo:
            if type(values) is TorchValues:
                memo[id(values)] = TorchValues(copy.deepcopy(values.source[0], memo), values.source[1])
            else:
                memo[id(values)] = values if values.is_constant else self.copy()._values
        return Tensor._sharing(self._pattern, memo[id(values)])

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (Tensor,), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, so that a pickle names no private class. One tensor carries a pattern for all that share it."""
        pattern, values = self._pattern, self._values
        known = pattern.derived.get("pickled")
        if (carrier := known and known()) is self:
            return {"pattern": pattern.as_data()}
        if carrier is None:
            pattern.derived["pickled"] = weakref.ref(carrier := Tensor._of(pattern, None))
        if type(values) is TorchValues and is_learned(values.source[0]):
            source, moves = values.source
            steps = moves and (moves.sources, moves.runs, moves.gathered, moves.targets)
            return {"entries": carrier, "learned": source, "steps": steps}
        return {"entries": carrier, "values": self._stored_values(), "is_constant": values.is_constant}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._pattern = pattern = state["entries"]._pattern if "entries" in state else restored(*state["pattern"])
        if "learned" in state:
            self._values = TorchValues(state["learned"], state["steps"] and ValuePermutation(pattern, *state["steps"]))
            _checked_values(pattern, interop.from_dense_torch(self._values.value_tensor().cpu()))
            return
        stored = _checked_values(pattern, state.get("values"))
        self._values = frozen(pattern, stored)._values if state.get("is_constant") else Values(stored)


def array_order(pattern: Pattern) -> list[int]:
    """A plain array's dimensions, from the largest stride to the smallest."""
    return [coordinate.base.dimension for coordinate in pattern.format.coordinates]  # type: ignore[union-attr]


def _address_of(values: Any) -> object:
    """Equal for two views of the same values."""
    if isinstance(values, np.ndarray):
        return values.ctypes.data, values.shape, values.strides
    if interop.is_torch(values):
        return values.data_ptr(), values.shape, values.stride()
    return id(values._values.source) if isinstance(values, Tensor) and values._values.gpu is not None else None


def _address_of_view(view: Any) -> object:
    return _address_of(view.values if isinstance(view, Tensor) else view)


def frozen(pattern: Pattern, stored_values: Array | None) -> Tensor:
    """A constant with its own copy of the values."""
    if stored_values is not None:
        own = aligned_empty(len(stored_values), stored_values.dtype)
        own[:] = stored_values
        # NumPy refuses to make a view of a read-only array writeable again.
        for array in own, own.base:
            cast(Array, array).setflags(write=False)
        stored_values = own
    return Tensor._sharing(pattern, Values(stored_values, is_constant=True))


def _checked_values(pattern: Pattern, values: Array | None) -> Array | None:
    if values is None:
        return None
    if values.shape != (pattern.value_count,):
        raise SparsaValueError(f"the pickled tensor is damaged: it has {values.size} values, not {pattern.value_count}")
    return np.require(np.asarray(values), checked_dtype(values.dtype), ("C", "A", "W"))
