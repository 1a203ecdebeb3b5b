"""Sparsa, a sparse tensor compiler for deep learning."""

import importlib as _importlib
import typing as _typing

from sparsa import bulk_import as _bulk_import  # noqa: F401
from sparsa import old_pickles as _old_pickles
from sparsa import torch_hooks as _torch_hooks
from sparsa.array.constructors import asarray, constant, from_padded
from sparsa.array.generators import eye, random
from sparsa.array.tensor import Tensor
from sparsa.backends.cpu.runtime.counters import stats
from sparsa.compiler.formats.format import Composite, Format
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.errors import ConvergenceError, ScheduleError, SingularMatrixError, SparsaError
from sparsa.ops.assembling import diags, from_coo, from_csr
from sparsa.ops.creation import arange, dropout, full, ones, zeros
from sparsa.ops.index_notation import compute, explain
from sparsa.ops.keeping import keep, keep_top
from sparsa.ops.linalg.solve import solve
from sparsa.ops.linalg.triangular import solve_triangular
from sparsa.ops.lookups import embedding_bag, take, upsample
from sparsa.ops.matrices import block_diag, diagonal, dot, kron, tensordot, trace
from sparsa.ops.products import einsum, matmul
from sparsa.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    logsumexp,
    max,
    mean,
    min,
    nanmax,
    nanmin,
    nansum,
    norm,
    prod,
    std,
    sum,
    var,
)
from sparsa.ops.running_sums import cumsum
from sparsa.ops.sampling import on
from sparsa.ops.segments import (
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_std,
    segment_sum,
)
from sparsa.ops.semirings import Semiring
from sparsa.ops.softmaxes import log_softmax, softmax
from sparsa.ops.sorts import argsort, nonzero, sort, top_k, unique
from sparsa.ops.structural import concatenate, reshape, stack, transpose, tril, triu
from sparsa.ops.ufuncs import (
    abs,
    add,
    angle,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    conj,
    copysign,
    cos,
    cosh,
    deg2rad,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    gelu,
    greater,
    greater_equal,
    hypot,
    imag,
    invert,
    isfinite,
    isinf,
    isnan,
    leaky_relu,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    power,
    rad2deg,
    real,
    reciprocal,
    relu,
    remainder,
    right_shift,
    rint,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    sinh,
    softplus,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from sparsa.transforms.cond import cond
from sparsa.transforms.grad import grad, stop_gradient, value_and_grad
from sparsa.transforms.jit import jit
from sparsa.transforms.jvp import jvp
from sparsa.transforms.scan import scan
from sparsa.transforms.vjp import vjp
from sparsa.transforms.vmap import vmap
from sparsa.transforms.while_loop import while_loop

if _typing.TYPE_CHECKING:
    from sparsa import io, nn, optim
    from sparsa.autotune import tasks, tune
    from sparsa.exporting.loading import load
    from sparsa.exporting.saving import export
    from sparsa.io import read, read_libsvm, stream_libsvm, stream_records, stream_table, write
    from sparsa.optim.parameter import Parameter

__version__ = "0.1.0"

__all__ = [
    "Composite",
    "ConvergenceError",
    "Format",
    "Parameter",
    "Schedule",
    "ScheduleError",
    "Semiring",
    "SingularMatrixError",
    "SparsaError",
    "Tensor",
    "abs",
    "add",
    "all",
    "angle",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "block_diag",
    "ceil",
    "clip",
    "compute",
    "concatenate",
    "cond",
    "conj",
    "constant",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumsum",
    "deg2rad",
    "diagonal",
    "diags",
    "divide",
    "dot",
    "dropout",
    "einsum",
    "embedding_bag",
    "equal",
    "erf",
    "exp",
    "explain",
    "expm1",
    "export",
    "eye",
    "floor",
    "floor_divide",
    "from_coo",
    "from_csr",
    "from_padded",
    "full",
    "gelu",
    "grad",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "invert",
    "io",
    "isfinite",
    "isinf",
    "isnan",
    "jit",
    "jvp",
    "keep",
    "keep_top",
    "kron",
    "leaky_relu",
    "left_shift",
    "less",
    "less_equal",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "nanmax",
    "nanmin",
    "nansum",
    "negative",
    "nn",
    "nonzero",
    "norm",
    "not_equal",
    "on",
    "ones",
    "optim",
    "positive",
    "power",
    "prod",
    "rad2deg",
    "random",
    "read",
    "read_libsvm",
    "real",
    "reciprocal",
    "relu",
    "remainder",
    "reshape",
    "right_shift",
    "rint",
    "rsqrt",
    "scan",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "solve",
    "solve_triangular",
    "sort",
    "sqrt",
    "square",
    "stack",
    "stats",
    "std",
    "stop_gradient",
    "stream_libsvm",
    "stream_records",
    "stream_table",
    "subtract",
    "sum",
    "take",
    "tan",
    "tanh",
    "tasks",
    "tensordot",
    "top_k",
    "trace",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "tune",
    "unique",
    "upsample",
    "value_and_grad",
    "var",
    "vjp",
    "vmap",
    "where",
    "while_loop",
    "write",
    "zeros",
]

# The libraries, and the names from them, are imported when they are first used.
_LAZY = dict.fromkeys(("read", "read_libsvm", "stream_libsvm", "stream_records", "stream_table", "write"), "io")
_LAZY |= {"export": "exporting.saving", "load": "exporting.loading"}
_LAZY |= {"Parameter": "optim.parameter", "tasks": "autotune", "tune": "autotune"}


def _load(name: str) -> object:
    if name in ("io", "nn", "optim"):
        return _importlib.import_module(f"sparsa.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'sparsa' has no attribute {name!r}")
    return globals().setdefault(name, getattr(_importlib.import_module(f"sparsa.{_LAZY[name]}"), name))


if not _typing.TYPE_CHECKING:  # which would take any misspelt name for one of these
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_PUBLIC = [value for name in __all__ if callable(value := globals().get(name))]
for _value in _PUBLIC:
    _value.__module__ = __name__  # so that a pickle names it here, wherever a later release defines it
_old_pickles.register()
_torch_hooks.install(_PUBLIC)
