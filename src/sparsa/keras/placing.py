"""The device that Keras is using, and whether Sparsa's kernels run there."""

import keras
import torch

from sparsa.errors import SparsaTypeError
from sparsa.torch.tables import table_objection


def default_device() -> torch.device:
    """Where Keras puts new variables, and each batch."""
    device: torch.device = keras.ops.zeros(()).device
    return device


def require_kernels(user: str, device: torch.device) -> None:
    """Keras takes Apple's `mps`, or any other accelerator, wherever PyTorch finds one."""
    if device.type in ("cpu", "meta"):
        return
    if objection := table_objection(torch.empty(0, device=device)):
        cause = objection if device.type == "cuda" else "Sparsa runs on the CPU and on NVIDIA GPUs"
        raise SparsaTypeError(
            f"{user} cannot run on {device}, which Keras is using: {cause}. "
            "To use the CPU, set the environment variable KERAS_TORCH_DEVICE=cpu before Keras is imported"
        )
