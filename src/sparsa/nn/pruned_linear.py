"""A linear layer for inference, with dense or pruned weights, in floats or in int8."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.constructors import asarray, constant, detached, from_coo
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import ArrayResult, TensorLike
from sparsa.compiler.explanation import Explanation
from sparsa.compiler.formats.format import is_dense
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.expressions import Apply, indices_for
from sparsa.compiler.notation.internal_functions import QUANTIZING
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact, promote
from sparsa.dispatch.dispatcher import call
from sparsa.errors import SparsaTypeError, SparsaValueError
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

    The cost model chooses how to store the weights, which may be densely, until `sa.tune(layer, x)` measures it.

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
        if quantize not in (None, "int8"):
            raise SparsaValueError(f'quantize must be None or "int8", not {quantize!r}')
        matrix = _checked_weight(weight)
        self.out_features, self.in_features = matrix.shape
        self.quantize, self._activation = quantize, _checked_activation(activation)
        self._bias = None if bias is None else constant(_checked_bias(bias, self.out_features, matrix.dtype))
        if quantize:
            matrix, scales, sums = _quantized(matrix)
            self._scales, self._sums = constant(scales), constant(sums)
        self._weight = constant(_without_zeros(matrix))
        self._start()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise SparsaTypeError(f"a Linear keeps a copy of its {name}, which cannot be replaced; make a new layer")
        super().__setattr__(name, value)

    def _start(self) -> None:
        mark_as_weights(self._weight._as_array() if is_dense(self._weight.format) else self._weight._stored_values())
        self._program = Jitted(self._forward, ())

    def _forward(self, x: Any) -> Any:
        if not is_inexact(x.dtype):
            x = x.astype(np.float32)
        y = self._quantized_product(x) if self.quantize else einsum("ic,nc->in", x, self._weight, format="dense")
        y = y if self._bias is None else y + self._bias
        return y if self._activation is None else self._activation(y)

    def _quantized_product(self, x: Any) -> Any:
        """The range of each row includes zero, so that zero is exact. A row that is not finite gives NaN."""
        x = x.asformat("dense").astype(accumulator_dtype(x.dtype))
        low = ufuncs.minimum(reductions.min(x, axis=1, stored=True), 0)
        high = ufuncs.maximum(reductions.max(x, axis=1, stored=True), 0)
        step = ufuncs.maximum(high / 255 - low / 255, np.finfo(x.dtype).tiny)
        zero = ufuncs.rint(-low / step)
        levels = ufuncs.clip(ufuncs.rint(x / step[:, None]) + zero[:, None], 0, 255).astype(np.uint8)
        totals = einsum("ic,nc->in", levels, self._weight) - zero.astype(np.int32)[:, None] * self._sums
        return totals.astype(x.dtype) * call(_without_gradient, (), [step + (step - step)])[:, None] * self._scales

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


def _without_zeros(matrix: Tensor) -> Tensor:
    if is_dense(matrix.format):
        # Integers meet no infinity, so a few zeros among them are not worth a pattern.
        kept = np.count_nonzero(matrix.values)
        return matrix if kept >= matrix.size * (1 if is_inexact(matrix.dtype) else 0.6) else matrix.asformat("csr")
    kept = matrix.values != 0
    return matrix if kept.all() else from_coo(matrix.coords[:, kept], matrix.values[kept], shape=matrix.shape)


def _quantized(matrix: Tensor) -> tuple[Tensor, Array, Array]:
    """The weights as int8, and each output's scale and sum."""
    matrix = matrix.astype(np.promote_types(accumulator_dtype(matrix.dtype), np.float32), copy=False)
    largest = reductions.max(ufuncs.abs(matrix), axis=1, stored=True)
    if not np.isfinite(largest).all():
        raise SparsaValueError(f"the weights of output {np.argmin(np.isfinite(largest))} are not finite")
    scales = np.maximum(largest / 127, np.finfo(np.float32).tiny).astype(np.float32)
    levels = asarray(ufuncs.rint(matrix / scales[:, None])).astype(np.int8)
    if 255 * reductions.sum(ufuncs.abs(levels), axis=1).max(initial=0) >= 2**31:
        raise SparsaValueError(f"with {matrix.shape[1]} inputs, a sum of int8 products could overflow 32 bits")
    return levels, scales, reductions.sum(levels, axis=1).astype(np.int32)
