"""`sparsa tune`: tunes the products of a file's matrix with dense operands."""

from collections.abc import Sequence

import numpy as np

from sparsa.array.constructors import asarray, constant, optional_dtype
from sparsa.autotune import tune
from sparsa.autotune.report import is_interactive
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.cli import product_timing
from sparsa.cli.inputs import Reading
from sparsa.cli.terminal import describe_shape, open_console, print_facts
from sparsa.compiler.formats.format import is_dense
from sparsa.compiler.records.log import log_path
from sparsa.errors import SparsaValueError


def run_tune(file: str | None, widths: Sequence[int], dtype: str, seconds: float, reading: Reading) -> None:
    """Prints a report for each width as it is tuned. A width of one stands for a vector."""
    wanted = optional_dtype(dtype)
    matrix = asarray(product_timing.power_law_graph(), dtype=wanted) if file is None else reading.read_any(file, wanted)
    if matrix.ndim != 2:
        raise SparsaValueError(f"{file}: tuning from the shell needs a matrix, and this tensor has rank {matrix.ndim}")
    name = file or "a generated power-law graph"
    require_memory(f"{name}: the dense operands", 4 * sum(matrix.shape) * max(widths) * matrix.dtype.itemsize)
    console, matrix = open_console(), constant(matrix if not is_dense(matrix.format) else matrix.asformat("csr"))
    size = f"{describe_shape(matrix.shape)}, {matrix.nnz:,} entries, {matrix.dtype}, {matrix.format.name}"
    print_facts(console, [("Matrix", name), ("Size", size), ("Log", str(log_path()))])
    for width in widths:
        console.print("\nA @ x" if width == 1 else f"\nA @ x, width {width}", style="bold")
        x = np.random.default_rng(0).uniform(1, 4, (matrix.shape[1], width)).astype(matrix.dtype)
        report = tune(lambda A, x: A @ x, matrix, x[:, 0] if width == 1 else x, seconds=seconds / len(widths))
        if not is_interactive():  # else it has been shown
            console.print(str(report), soft_wrap=True)
