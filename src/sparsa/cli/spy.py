"""Spy plots: where a tensor's entries lie, in characters or as an image."""

import io
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsa.errors import MissingExtraError, SparsaValueError
from sparsa.io.streams import open_atomic
from sparsa.storage.statistics import count_cells, plane

_BLOCK_SHADES = " ░▒▓█"
_ASCII_SHADES = " .:*#"
_IMAGE_CELLS = 600


def draw_text(coordinates: NDArray[Any], shape: tuple[int, ...], width: int, encoding: str) -> list[str]:
    """A framed plot, at most `width` characters wide. Darker cells hold more entries."""
    rows, columns = (max(size, 1) for size in plane(shape))
    side = max(2, min(64, width - 2)) // 2  # a character is about twice as tall as it is wide
    scale = min(1, side / max(rows, columns))
    height = min(rows, max(4, round(rows * scale)))
    across = min(columns, max(8, round(2 * columns * scale)), 2 * side)
    counts = count_cells(coordinates, shape, height, across)
    try:
        shades, frame = _BLOCK_SHADES, "┌┐└┘─│"
        (shades + frame).encode(encoding)
    except (UnicodeError, LookupError):
        shades, frame = _ASCII_SHADES, "++++-|"
    # A logarithmic scale keeps a power-law graph's thin parts apart from its hubs.
    levels = np.ceil(np.log1p(counts) / np.log1p(max(1, counts.max())) * (len(shades) - 1)).astype(int)
    repeat = 2 if columns <= side and scale == 1 else 1
    edge = frame[4] * across * repeat
    body = [frame[5] + "".join(shades[level] * repeat for level in row) + frame[5] for row in levels]
    return [frame[0] + edge + frame[1], *body, frame[2] + edge + frame[3]]


def check_image_name(name: str) -> str:
    """The image type that a name asks for, if Matplotlib is there to write it."""
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise MissingExtraError("--plot needs Matplotlib; install it with: pip install matplotlib") from None
    kind = os.path.splitext(name)[1][1:].lower()
    if kind not in ("png", "svg", "pdf", "jpg", "jpeg"):
        raise SparsaValueError(f"{name}: a plot's name must end in .png, .svg, .pdf or .jpg")
    return kind


def save_image(name: str, coordinates: NDArray[Any], shape: tuple[int, ...], title: str) -> None:
    """Writes the plot as an image."""
    kind = check_image_name(name)
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    rows, columns = (max(size, 1) for size in plane(shape))
    counts = count_cells(coordinates, shape, min(rows, _IMAGE_CELLS), min(columns, _IMAGE_CELLS))
    figure = Figure(figsize=(7, 6), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(
        np.ma.masked_equal(counts, 0),
        norm=LogNorm(1, max(2, int(counts.max()))),
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        aspect="equal" if 1 / 8 <= rows / columns <= 8 else "auto",
        interpolation="none",
    )
    axes.set_title(title, parse_math=False)
    axes.locator_params(integer=True, nbins=6)
    if counts.max() > 1:
        figure.colorbar(image, label="entries in a cell", shrink=0.7)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind)
    with open_atomic(name) as stream:
        stream.write(buffer.getvalue())
