"""`sparsa info`."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsa.array.tensor import Tensor
from sparsa.backends.cpu.runtime.settings import describe_bytes
from sparsa.cli import spy
from sparsa.cli.inputs import Reading
from sparsa.cli.terminal import describe_shape, open_console, print_facts, printable
from sparsa.compiler.formats.format import is_dense
from sparsa.io.contents import has_values
from sparsa.storage.statistics import index_bytes, row_lengths


def _describe_values(tensor: Tensor) -> str:
    if not has_values(tensor):
        return "none (each entry reads as one)"
    values, parts = tensor.values, [str(tensor.dtype)]
    finite = values[np.isfinite(values)]
    if len(finite):
        lead, finite = ("magnitudes ", abs(finite)) if values.dtype.kind == "c" else ("", finite)
        style = "g" if finite.dtype.kind == "f" else "d"
        parts.append(f"{lead}from {finite.min().item():{style}} to {finite.max().item():{style}}")
    counts = {"zero": np.count_nonzero(values == 0), "infinite or NaN": len(values) - len(finite)}
    return ", ".join(parts + [f"{count:,} {what}" for what, count in counts.items() if count])


def _describe_slices(index: NDArray[Any], size: int) -> str:
    lengths = row_lengths(index, size)
    middle = f"median {lengths.median:g}, mean {lengths.mean:.4g}"
    return f"{lengths.least:,} to {lengths.greatest:,} entries, {middle}, {lengths.empty:,} empty"


def _describe_square(rows: NDArray[Any], columns: NDArray[Any]) -> str:
    order, mirrored = np.lexsort((columns, rows)), np.lexsort((rows, columns))
    is_symmetric = np.array_equal(rows[order], columns[mirrored]) and np.array_equal(columns[order], rows[mirrored])
    symmetry = "symmetric" if is_symmetric else "not symmetric"
    return f"{symmetry}, {np.count_nonzero(rows == columns):,} on the diagonal, bandwidth {abs(rows - columns).max():,}"


def _facts(tensor: Tensor, coordinates: NDArray[Any]) -> Iterator[tuple[str, str]]:
    count, what = coordinates.shape[1], "Non-zeros" if is_dense(tensor.format) else "Entries"
    yield "Shape", describe_shape(tensor.shape)
    yield what, f"{count:,}" + (f" ({100 * count / tensor.size:.3g}% of the shape)" if tensor.size else "")
    size = index_bytes(tensor._pattern) + (tensor.values.nbytes if has_values(tensor) else 0)
    yield "Format", f"{tensor.format.name or tensor.format}, {describe_bytes(size)} in memory"
    yield "Values", _describe_values(tensor)
    if tensor.ndim >= 2 and count:
        labels = ["Rows", "Columns"] if tensor.ndim == 2 else [f"Axis {axis}" for axis in range(tensor.ndim)]
        yield from zip(labels, map(_describe_slices, coordinates, tensor.shape))
        if tensor.shape == (tensor.shape[0],) * 2:
            yield "Pattern", _describe_square(*coordinates)


def show_info(file: str, plot: str | None, reading: Reading) -> None:
    """Prints a file's statistics, and prints or saves its spy plot."""
    if plot is not None:
        spy.check_image_name(plot)
    tensor, console = reading.read_any(file), open_console()
    coordinates = np.array(np.nonzero(tensor.to_numpy())) if is_dense(tensor.format) else tensor.coords
    print_facts(console, [("File", file), *_facts(tensor, coordinates)])
    if plot is not None:
        spy.save_image(os.path.expanduser(plot), coordinates, tensor.shape, printable(os.path.basename(file)))
        print(f"\nWrote {printable(plot)}")
    elif tensor.size:
        caption = ["Axis 0 down and axis 1 across, with the others summed:"] if tensor.ndim > 2 else []
        print("", *caption, *spy.draw_text(coordinates, tensor.shape, console.width, console.encoding), sep="\n")
