"""Tells which operands are on a GPU. Calls on the CPU pass through here, so it imports nothing for GPUs at first."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsa.array.parameter_base import ParameterBase
from sparsa.array.tensor import Tensor
from sparsa.errors import SparsaError, SparsaValueError

_CUDA_TYPES = 2, 13  # DLPack's kDLCUDA and kDLCUDAManaged
_CPU_ONLY: set[type] = {np.ndarray}


def gpu_of(value: Any) -> int | None:
    """The number of the NVIDIA GPU that an array, a tensor or a parameter is on, if it is on one."""
    if type(value) is Tensor:
        return value._values.gpu
    if isinstance(value, ParameterBase):
        return None if type(value._weights) is np.ndarray else gpu_of(value._weights)
    if not hasattr(type(value), "__dlpack_device__"):
        _CPU_ONLY.add(type(value))
        return None
    if (is_cuda := getattr(value, "is_cuda", None)) is not None and hasattr(value, "get_device"):
        return int(value.get_device()) if is_cuda else None  # PyTorch's quicker answer
    kind, ordinal = value.__dlpack_device__()
    return int(ordinal) if kind in _CUDA_TYPES else None


def any_on_gpu(values: Iterable[Any]) -> bool:
    for value in values:
        if type(value) not in _CPU_ONLY and getattr(value, "is_cuda", True) and gpu_of(value) is not None:
            return True
    return False


@functools.cache
def gpu_objection(ordinal: int) -> str | None:
    """Why no kernel can run on a GPU that PyTorch uses, if none can: it may be AMD's, or too old."""
    from sparsa.backends.cuda.driver import open_device

    try:
        open_device(ordinal)
    except SparsaError as error:
        return str(error)
    return None


def device_name(value: object) -> str:
    return "cpu" if (ordinal := gpu_of(value)) is None else f"cuda:{ordinal}"


def parse_device(device: Any, usual: int = 0) -> int | None:
    """A GPU's number, or None for the CPU. It may be PyTorch's `device`."""
    if not (match := re.fullmatch(r"cpu|cuda(?::([0-9]{1,9}))?", str(device))):
        raise SparsaValueError(f'a device is "cpu", "cuda" or "cuda:N", not {device!r}')
    return None if match[0] == "cpu" else int(match[1] or usual)
