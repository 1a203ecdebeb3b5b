"""Layers that read a few rows of a large table."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.keras.batching import as_input
from sparsa.keras.placing import require_kernels
from sparsa.storage.checks import checked_integer
from sparsa.torch.lookup_autograd import bags_of, checked_ids, is_sparse_batch, pool
from sparsa.torch.tables import uncompiled, wants_rows

_PADDING = -1
_LARGE_TABLE = 1 << 22  # elements; past this, a dense step takes far longer than a batch


def is_table(variable: Any) -> bool:
    return getattr(variable, "is_sparsa_table", False)


def _positive(value: Any, name: str) -> int:
    if (number := checked_integer(value, name)) < 1:
        raise SparsaValueError(f"{name} must be at least 1, not {number}")
    return number


class _TableLayer(keras.layers.Layer):  # type: ignore[misc]
    """Under mixed precision only the output is cast, since casting the table would read all of it."""

    def __init__(self, width: int, **keywords: Any) -> None:
        super().__init__(**{**keywords, "autocast": False})
        self._width, self._has_warned = width, False

    def __call__(self, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(inputs, keras.KerasTensor | torch.Tensor):
            inputs = as_input(inputs)
        return super().__call__(inputs, *arguments, **keywords)

    def _add_table(self, name: str, rows: int, initializer: Any) -> Any:
        require_kernels(self.name)
        table = self.add_weight(name=name, shape=(rows, self._width), initializer=initializer, autocast=False)
        table.is_sparsa_table = True
        return table

    def compute_output_shape(self, input_shape: Sequence[int | None], **_: Any) -> tuple[int | None, ...]:
        return input_shape[0], self._width

    def _symbolic(self, inputs: torch.Tensor) -> torch.Tensor:
        """Keras finds shapes with tensors that have no memory, and would try real, dense ones if that failed."""
        return torch.empty((len(inputs), self._width), dtype=getattr(torch, self.variable_dtype), device="meta")

    def _pool(self, variable: Any, ids: Any, offsets: Any, weights: Any, mode: str, training: bool) -> Any:
        table = variable.value
        require_kernels(self.name, table)
        is_sparse = wants_rows(table)
        if training and table.requires_grad and table.numel() > _LARGE_TABLE and not (is_sparse or self._has_warned):
            self._has_warned = True
            warnings.warn(
                f"each step updates all of {self.name}'s table; for row-sparse steps with the same result, compile "
                "the model with an optimizer from sparsa.keras, such as sparsa.keras.Adam()",
                stacklevel=2,
            )
        return pool(table, ids, offsets, weights, _PADDING if offsets is None else None, mode, is_sparse)


@keras.saving.register_keras_serializable(package="sparsa")
class SparseDense(_TableLayer):
    """`keras.layers.Dense` for a sparse matrix with a column for each feature. It takes dense ones too.

    Parameters
    ----------
    units
        The number of outputs.
    activation, use_bias, kernel_initializer, bias_initializer
        As for `keras.layers.Dense`.
    **keywords
        Those of any Keras layer, such as `name` and `dtype`.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sk.SparseDense(1, kernel_initializer="ones")(A).tolist()
    [[3.0], [3.0]]
    """

    def __init__(
        self,
        units: int,
        activation: str | Callable[..., torch.Tensor] | None = None,
        use_bias: bool = True,
        kernel_initializer: str | keras.Initializer = "glorot_uniform",
        bias_initializer: str | keras.Initializer = "zeros",
        **keywords: Any,
    ) -> None:
        super().__init__(_positive(units, "units"), **keywords)
        self.units, self.activation, self.use_bias = self._width, keras.activations.get(activation), bool(use_bias)
        self.kernel_initializer = keras.initializers.get(kernel_initializer)
        self.bias_initializer = keras.initializers.get(bias_initializer)

    def build(self, input_shape: Sequence[int | None]) -> None:
        if len(input_shape) != 2 or input_shape[1] is None:
            raise SparsaValueError(f"{self.name} takes inputs of shape (batch, features), not {tuple(input_shape)}")
        self.kernel = self._add_table("kernel", input_shape[1], self.kernel_initializer)
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias", shape=(self.units,), initializer=self.bias_initializer, autocast=False
            )

    def call(self, inputs: Any, training: bool = False) -> Any:
        total = self._symbolic(inputs) if inputs.is_meta else uncompiled(SparseDense._product)(self, inputs, training)
        total = total + self.bias.value if self.use_bias else total
        return self.activation(keras.ops.cast(total, self.compute_dtype))

    def _product(self, inputs: torch.Tensor, training: bool) -> Any:
        if inputs.requires_grad and not is_sparse_batch(inputs):  # its zeros have gradients too
            return inputs.to(self.kernel.value.dtype) @ self.kernel.value
        return self._pool(self.kernel, *bags_of(inputs, self.kernel.shape[0]), "sum", training)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "kernel_initializer": keras.initializers.serialize(self.kernel_initializer),
            "bias_initializer": keras.initializers.serialize(self.bias_initializer),
        }


@keras.saving.register_keras_serializable(package="sparsa")
class EmbeddingBag(_TableLayer):
    """The sum, mean or maximum of the embeddings in each bag. An empty bag gives zeros.

    A bag is a row of integer ids padded with -1, which `weights` may scale; or a row of a sparse matrix.

    Parameters
    ----------
    input_dim, output_dim
        The table's numbers of rows and columns.
    mode
        "sum", "mean" or "max".
    embeddings_initializer
        As for `keras.layers.Embedding`.
    **keywords
        Those of any Keras layer, such as `name` and `dtype`.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> sk.EmbeddingBag(10, 2, embeddings_initializer="ones")(np.array([[0, 7], [3, -1]])).tolist()
    [[2.0, 2.0], [1.0, 1.0]]
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        mode: str = "sum",
        embeddings_initializer: str | keras.Initializer = "uniform",
        **keywords: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise SparsaValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(_positive(output_dim, "output_dim"), **keywords)
        self.input_dim, self.output_dim, self.mode = _positive(input_dim, "input_dim"), self._width, mode
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)

    def build(self, input_shape: Sequence[int | None]) -> None:
        if len(input_shape) != 2:
            raise SparsaValueError(f"{self.name} takes a row for each bag, not inputs of shape {tuple(input_shape)}")
        self.embeddings = self._add_table("embeddings", self.input_dim, self.embeddings_initializer)

    def call(self, inputs: Any, weights: Any = None, training: bool = False) -> Any:
        bags = (
            self._symbolic(inputs)
            if inputs.is_meta
            else uncompiled(EmbeddingBag._bags)(self, inputs, weights, training)
        )
        return keras.ops.cast(bags, self.compute_dtype)

    def _bags(self, inputs: torch.Tensor, weights: Any, training: bool) -> Any:
        if is_sparse_batch(inputs):
            if weights is not None:
                raise SparsaTypeError("a sparse batch carries its own weights")
            return self._pool(self.embeddings, *bags_of(inputs, self.input_dim), self.mode, training)
        if inputs.is_floating_point():
            raise SparsaTypeError(
                f"{self.name} got ids as {inputs.dtype}, which rounds large ones; start the model with "
                'keras.Input(shape, dtype="int64"). A sparse matrix must come through sparsa.keras.batches'
            )
        weights = None if weights is None else torch.as_tensor(weights, device=inputs.device)
        return self._pool(self.embeddings, checked_ids(inputs), None, weights, self.mode, training)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "mode": self.mode,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
        }
