"""An explanation as HTML, for notebooks."""

from __future__ import annotations

import html
from collections.abc import Sequence

import numpy as np

from sparsa.storage.pattern import Pattern
from sparsa.storage.statistics import count_cells, plane

_CELLS, _PIXELS, _SHADES = 64, 192, 4


def _spy_plot(name: str, pattern: Pattern) -> str:
    """An SVG with a path for each shade. Dimensions past the second are summed over."""
    rows, columns = (max(size, 1) for size in plane(pattern.shape))
    height, width = min(rows, _CELLS), min(columns, _CELLS)
    counts = count_cells(np.array(pattern.entries().indices), pattern.shape, height, width)
    # A logarithmic scale keeps a power-law graph's thin parts apart from its hubs.
    shades = np.ceil(np.log1p(counts) / np.log1p(max(1, counts.max())) * _SHADES)
    cells = ("".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(shades == shade + 1)) for shade in range(_SHADES))
    paths = "".join(f'<path fill-opacity="{shade / _SHADES}" d="{path}"/>' for shade, path in enumerate(cells, 1))
    across, down = (round(_PIXELS * max(0.15, size / max(rows, columns))) for size in (columns, rows))
    shape, format = " x ".join(map(str, pattern.shape)), pattern.format.name or pattern.format
    caption = html.escape(f"{name}: {shape}, {pattern.nnz:,} entries, {format}")
    return (
        f'<figure style="margin:0 1em 0.5em 0;max-width:{2 * _PIXELS}px"><svg role="img" aria-label="{caption}" '
        f'width="{across}" height="{down}" viewBox="0 0 {width} {height}" preserveAspectRatio="none" '
        f'fill="currentColor" shape-rendering="crispEdges" style="border:1px solid gray">{paths}</svg>'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def _step(text: str) -> str:
    """A step of several lines folds up under its first."""
    first, _, rest = html.escape(text).partition("\n")
    if not rest:
        return f'<div style="white-space:pre-wrap"><code>{first}</code></div>'
    return f"<details open><summary><code>{first}</code></summary><pre>{rest}</pre></details>"


def render(steps: Sequence[str], patterns: Sequence[tuple[str, Pattern]]) -> str:
    plots = "".join(_spy_plot(name, pattern) for name, pattern in patterns)
    return f'<div><div style="display:flex;flex-wrap:wrap">{plots}</div>{"".join(map(_step, steps))}</div>'
