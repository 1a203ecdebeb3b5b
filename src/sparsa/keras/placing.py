"""Whether Sparsa's kernels run on the device that Keras is using. Keras takes any accelerator that PyTorch finds."""

import keras
import torch

from sparsa.errors import SparsaTypeError
from sparsa.torch.tables import table_objection


def require_kernels(user: str, table: torch.Tensor | None = None) -> None:
    """For a table's device, or else for the one where Keras puts new variables and each batch."""
    sample = keras.ops.zeros((), "float32") if table is None else table
    if not (sample.is_cpu or sample.is_meta) and (objection := table_objection(sample)):
        raise SparsaTypeError(
            f"{user} cannot run on {sample.device}, which Keras is using: {objection}. "
            "To use the CPU, set the environment variable KERAS_TORCH_DEVICE=cpu before Keras is imported"
        )
