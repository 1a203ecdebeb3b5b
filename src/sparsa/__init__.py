"""Sparsa, a sparse tensor compiler for deep learning."""

from sparsa.errors import ScheduleError, SparsaError
from sparsa.formats.format import Composite, Format
from sparsa.frontend.constructors import asarray, constant, from_coo, from_csr, from_padded
from sparsa.frontend.generators import diags, eye, random
from sparsa.frontend.rearranging import concatenate, reshape, stack, transpose, tril, triu
from sparsa.frontend.tensor import Tensor
from sparsa.runtime.counters import stats

__all__ = [
    "Composite",
    "Format",
    "ScheduleError",
    "SparsaError",
    "Tensor",
    "asarray",
    "concatenate",
    "constant",
    "diags",
    "eye",
    "from_coo",
    "from_csr",
    "from_padded",
    "random",
    "reshape",
    "stack",
    "stats",
    "transpose",
    "tril",
    "triu",
]
