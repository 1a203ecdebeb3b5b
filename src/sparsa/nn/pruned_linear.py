"""A linear layer for inference, with dense or pruned weights, in floats or in int8."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa import heuristics
from sparsa.array import interop
from sparsa.array.constructors import asarray, constant, detached, from_coo
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.backends.llvm.machine import host_target
from sparsa.compiler.explanation import Explanation
from sparsa.compiler.formats.format import is_dense
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.graph.format_candidates import panel_format
from sparsa.compiler.notation.expressions import Apply, indices_for
from sparsa.compiler.notation.internal_functions import QUANTIZING
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact, promote
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.nn.small_tables import quantize_rows
from sparsa.ops import reductions, ufuncs
from sparsa.ops.elementwise import ELEMENTWISE
from sparsa.ops.products import einsum
from sparsa.optim.parameter import Parameter
from sparsa.storage.values import mark_as_weights
from sparsa.tracing.terms import typed
from sparsa.tracing.trace import Trace
from sparsa.tracing.tracer import Tracer
from sparsa.transforms.jit import Jitted

_ACTIVATIONS = "relu", "leaky_relu", "gelu", "silu", "sigmoid", "softplus", "tanh"


class Linear:
    """A layer for inference: `activation(x @ weight.T + bias)`, for `x` of shape (..., in).

    The weights are stored to suit their share of zeros, maybe densely, until `sa.tune(layer, x)` measures it.

    Parameters
    ----------
    weight
        A dense or sparse matrix, out x in. It is copied, and its zeros count as pruned.
    bias
        One number for each output.
    activation
        A function of Sparsa's operators, or "relu", "leaky_relu", "gelu", "silu", "sigmoid", "softplus" or "tanh".
    quantize
        With "int8", weights are symmetric for each output, and each row of `x` becomes uint8 with a scale and zero
        point of its own.

    Examples
    --------
    >>> layer = sa.nn.Linear(np.array([[1.0, 0, 2], [0, -3, 0]]), activation="relu")
    >>> layer(np.ones(3))
    array([3., 0.])
    """

    def __init__(
        self,
        weight: TensorLike,
        bias: TensorLike | None = None,
        activation: str | Callable[[ArrayResult], ArrayResult] | None = None,
        quantize: str | None = None,
    ) -> None:
        matrix = _checked_weight(weight)
        self.out_features, self.in_features = matrix.shape
        self.quantize, self._activation = quantize, _checked_activation(activation)
        self._bias = None if bias is None else constant(_checked_bias(bias, self.out_features, matrix.dtype))
        self._weight, *quantization = pack_weights(matrix, quantize)
        if quantize:
            self._scales, self._sums = quantization
        self._start()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise SparsaTypeError(f"a Linear keeps a copy of its {name}, which cannot be replaced; make a new layer")
        super().__setattr__(name, value)

    def _start(self) -> None:
        _mark(self._weight)
        self._program = Jitted(self._forward, ())

    def _forward(self, x: Any) -> Any:
        y = packed_product(x, self._weight, *((self._scales, self._sums) if self.quantize else ()))
        y = y if self._bias is None else y + self._bias
        return y if self._activation is None else self._activation(y)

    def _rows(self, x: Any) -> Any:
        if not hasattr(x, "shape"):
            x = interop.value_array(x, "x")
        if not len(x.shape) or x.shape[-1] != self.in_features:
            raise SparsaValueError(f"the layer takes inputs of shape (..., {self.in_features}), not {tuple(x.shape)}")
        return x if len(x.shape) == 2 else x.reshape(math.prod(x.shape[:-1]), self.in_features)

    def __call__(self, x: TensorLike) -> ArrayResult:
        y, shape = self._program(self._rows(x)), x.shape if hasattr(x, "shape") else np.shape(x)
        return y if len(shape) == 2 else y.reshape(*shape[:-1], self.out_features)

    def explain(self, x: TensorLike, target: str | None = None) -> Explanation:
        """The formats, schedules and code that this input gets.

        Parameters
        ----------
        x
            An input of shape (..., in). Nothing runs.
        target
            An LLVM CPU name; by default this machine's.

        Returns
        -------
        Explanation
        """
        return self._program.explain(self._rows(x), target=target)

    def _as_call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
        call: tuple[Any, ...] = self._program._as_call([self._rows(*arguments, **keywords)], {})
        return call

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_program"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __repr__(self) -> str:
        density = self._weight.nnz / max(1, self._weight.size)
        return f"Linear({self.in_features} -> {self.out_features}, {self._weight.dtype}, {1 - density:.0%} pruned)"


def pack_weights(weight: TensorLike, quantize: str | None = None) -> tuple[Tensor, ...]:
    """The constants that `packed_product` takes for a matrix of out x in, whose zeros count as pruned."""
    if quantize not in (None, "int8"):
        raise SparsaValueError(f'quantize must be None or "int8", not {quantize!r}')
    matrix = _checked_weight(weight)
    if not quantize:
        return (_packed(matrix),)
    levels, scales = quantize_rows(matrix, "output")
    if 255 * reductions.sum(ufuncs.abs(levels), axis=1).max(initial=0) >= 2**31:
        raise SparsaValueError(f"with {matrix.shape[1]} inputs, a sum of int8 products could overflow 32 bits")
    return _packed(levels), constant(scales), constant(reductions.sum(levels, axis=1).astype(np.int32))


def packed_product(x: Any, weight: Any, scales: Any = None, sums: Any = None, has_columns: bool = False) -> Any:
    """`x @ weight.T` for a traced matrix with a row for each token, or `weight @ x` if it `has_columns` for them.

    Each token is quantized if the weights are. Its range includes zero, so that zero is exact. One that is not finite
    gives NaN.
    """
    x = x if is_inexact(x.dtype) else x.astype(np.float32)
    given, made, features = ("ci", "ni", 0) if has_columns else ("ic", "in", 1)
    if scales is None:
        return einsum(f"{given},nc->{made}", x, weight, format="dense")
    # The product would unify these too late for the next product with `x` to find the same quantizing.
    x.sizes[features].unify(x._trace.lift(weight, "weight").sizes[1])
    x = x if is_dense(x.format) else x.asformat("dense")
    x = x if x.dtype == accumulator_dtype(x.dtype) else x.astype(accumulator_dtype(x.dtype))
    low, high = (extreme(x, axis=features, initial=0) for extreme in (reductions.min, reductions.max))
    step = ufuncs.maximum(high / 255 - low / 255, np.finfo(x.dtype).tiny)
    zero = ufuncs.rint(-low / step)

    def down(vector: Any, is_down: bool) -> Any:
        return vector[:, None] if is_down else vector

    if not (has_columns or is_dense(weight.format)):  # vectors run along the tokens, and floats transpose best
        x, given = x.T, "ci"
    levels = ufuncs.rint(x * down(1 / step, given == "ic")) + down(zero, given == "ic")
    totals = einsum(f"{given},nc->{made}", ufuncs.clip(levels, 0, 255).astype(np.uint8), weight, format="dense")
    totals = totals - down(zero.astype(np.int32), not has_columns) * down(sums, has_columns)
    steps = call(_without_gradient, (), [step + (step - step)])
    return totals.astype(x.dtype) * down(steps, not has_columns) * down(scales, has_columns)


def _mark(weight: Tensor) -> None:
    mark_as_weights(weight._as_array() if weight._pattern.is_array else weight._stored_values())


def _without_gradient(trace: Trace, x: Tracer) -> Tracer:
    element = x.at(indices := indices_for(x.sizes)).expression
    return trace.define(indices, typed(Apply(element.dtype, QUANTIZING, (element,))))


def _checked_weight(weight: Any) -> Tensor:
    matrix = detached(weight.to_numpy() if isinstance(weight, Parameter) else weight)
    if matrix.ndim != 2:
        raise SparsaValueError(f"weight must be out x in, and has shape {matrix.shape}")
    if matrix.dtype.kind == "c":
        raise SparsaTypeError(f"weight must be real, not {matrix.dtype}")
    has_type = is_inexact(matrix.dtype) and matrix._stored_values() is not None
    matrix = matrix if has_type else matrix.astype(np.float32)
    return asarray(matrix.to_numpy()) if is_dense(matrix.format) else matrix.asformat("csr")


def _checked_bias(bias: Any, count: int, dtype: np.dtype[Any]) -> Array:
    """It takes the weights' dtype, unless that would narrow its own floats."""
    array = interop.value_array(bias.to_numpy() if hasattr(bias, "to_numpy") else bias, "bias")
    if array.dtype.kind == "c":
        raise SparsaTypeError(f"bias must be real, not {array.dtype}")
    has_type = hasattr(bias, "dtype") and is_inexact(array.dtype)
    array = array.astype(promote(dtype, array.dtype) if has_type else dtype, copy=False)
    if array.shape != (count,):
        raise SparsaValueError(f"bias has shape {array.shape}, and the layer has {count} outputs")
    return array


def _checked_activation(activation: Any) -> Any:
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        raise SparsaValueError(f"activation is a function or one of {', '.join(_ACTIVATIONS)}, not {activation!r}")
    if not (activation is None or isinstance(activation, str) or callable(activation)):
        raise SparsaTypeError(f"activation is a function or a name, not {type(activation).__name__}")
    return ELEMENTWISE[activation] if isinstance(activation, str) else activation


def _packed(matrix: Tensor) -> Tensor:
    _mark(weight := constant(_in_best_format(matrix)))
    return weight


def _in_best_format(matrix: Tensor) -> Tensor:
    """A well pruned matrix goes into panels, which suit every batch. The cost model stores other floats."""
    is_float, kept = is_inexact(matrix.dtype), matrix.values != 0
    density = np.count_nonzero(kept) / max(matrix.size, 1)
    is_pruned = density <= (heuristics.MOST_PACKED_DENSITY if is_float else heuristics.MOST_PACKED_INT8_DENSITY)
    if not (is_float or is_pruned):  # integers meet no infinity, so their zeros need no pattern
        return asarray(matrix.to_numpy(), "nc16n4c" if host_target().has_byte_dots else None)
    if is_dense(matrix.format) and density == 1:
        return matrix
    if not is_dense(matrix.format) and not kept.all():
        matrix = from_coo(matrix.coords[:, kept], matrix.values[kept], shape=matrix.shape)
    panels = panel_format(matrix.shape, density, matrix.dtype) if is_pruned else None
    return matrix.asformat(panels or "csr")
