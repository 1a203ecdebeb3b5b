"""`sparsa bench`: checks and times products beside SciPy and NumPy."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from sparsa.autotune.report import describe_time
from sparsa.backends.cpu.runtime.linker import fully_optimizing
from sparsa.backends.cpu.runtime.settings import require_memory, thread_count
from sparsa.backends.llvm.machine import host_target
from sparsa.cli import product_timing
from sparsa.cli.inputs import Reading
from sparsa.cli.terminal import describe_shape, open_console, print_facts
from sparsa.compiler.formats.format import is_dense
from sparsa.errors import SparsaError, SparsaValueError
from sparsa.system.object_formats import architecture_of
from sparsa.system.processors import model_name

_ROUNDS = 7
_LINE = "{:<19} {:>9} {:>15} {:>9}  {:<11} {}"
_LARGEST_VALUE = 1e30  # leaves float32 room for a row's sum


class WrongAnswerError(SparsaError, ArithmeticError):
    """A product's result is not the one that SciPy or NumPy gives."""


def _load(file: str, reading: Reading) -> tuple[Any, str]:
    """A file's matrix as float32 CSR, and a remark if its values had to be replaced."""
    tensor = reading.read_any(file)
    if tensor.ndim != 2:
        raise SparsaValueError(f"{file}: the benchmark needs a matrix, and this tensor has rank {tensor.ndim}")
    # An operand and a result in float32, and in float64 the exact answer, its error bound and their temporaries.
    need = sum(tensor.shape) * product_timing.WIDTHS[-1] * 24
    require_memory(f"{file}: the dense operands for a {describe_shape(tensor.shape)} matrix", need)
    if is_dense(tensor.format):
        tensor = tensor.asformat("csr")
    values, remark = tensor.values, ""
    if values.dtype.kind == "c" or not np.all(abs(values.astype(np.float64)) < _LARGEST_VALUE):
        values, remark = np.ones(tensor.nnz), ", with ones for values that float32 cannot hold"
    index_dtype = np.int32 if max(*tensor.shape, tensor.nnz) < 2**31 else np.int64
    coordinates = tuple(tensor.coords.astype(index_dtype))
    return scipy.sparse.csr_array((values.astype(np.float32), coordinates), shape=tensor.shape), remark


def _describe_processor() -> str:
    target = host_target()
    name = model_name() or architecture_of(target.triple)
    return f"{name} ({target.cpu}, {8 * target.vector_bytes}-bit vectors)"


def median_times(calls: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """Each call's seconds. They take turns, so that a busy moment on the machine slows them alike."""
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + 2 * seconds
    for finished in range(1, _ROUNDS + 1):
        for call, times in zip(calls, samples):
            start, count, elapsed = time.perf_counter(), 0, 0.0
            while elapsed <= seconds / (_ROUNDS * len(calls)):
                call()
                count += 1
                elapsed = time.perf_counter() - start
            times.append(elapsed / count)
        if finished >= 3 and time.perf_counter() > deadline:
            break
    return [statistics.median(times) for times in samples]


@fully_optimizing()
def run_bench(file: str | None, seconds: float, reading: Reading) -> None:
    """Prints a line for each product as it is measured, and then a summary."""
    console, threads = open_console(), thread_count()
    matrix, remark = (product_timing.power_law_graph(), "") if file is None else _load(file, reading)
    facts = [
        ("Matrix", file or "a generated power-law graph"),
        ("Size", f"{describe_shape(matrix.shape)}, {matrix.nnz:,} entries, float32, csr{remark}"),
        ("CPU", _describe_processor()),
        ("Threads", f"{threads} (SciPy and NumPy use one for these products)"),
    ]
    print_facts(console, facts)
    heading = _LINE.format("Product", "Sparsa", "Peer", "Speed-up", "Vectorized", "Threaded")
    console.print(f"\n{heading}", style="bold", soft_wrap=True)
    speed_ups, wrong = [], []
    for product in product_timing.products(matrix):
        if not product.is_right(product.ours()):
            wrong.append(product.name)
            console.print(f"{product.name:<19} WRONG ANSWER", style="bold red")
            continue
        kernels = product.explanation().kernels
        is_vectorized = any(kernel.is_vectorized for kernel in kernels)
        is_threaded = threads > 1 and any(kernel.is_parallel for kernel in kernels)
        ours, peer = median_times([product.ours, product.peer], seconds / product_timing.COUNT)
        speed_ups.append(peer / ours)
        times = describe_time(ours), f"{product.peer_name} {describe_time(peer):>7}", f"{peer / ours:.2f}x"
        marks = ("yes" if mark else "no" for mark in (is_vectorized, is_threaded))
        console.print(_LINE.format(product.name, *times, *marks), soft_wrap=True)
    if wrong:
        raise WrongAnswerError(f"wrong answer for {'; '.join(wrong)}. This is a fault in Sparsa: please report it")
    mean, spread = statistics.geometric_mean(speed_ups), f"{min(speed_ups):.2f}x to {max(speed_ups):.2f}x"
    console.print(f"\nAll {len(speed_ups)} answers are right. Speed-up: {mean:.2f}x (geometric mean; {spread}).")
