"""Specialises programs on feature widths, up to a handful of them."""

from sparsa.graph.nodes import Graph
from sparsa.graph.printer import fingerprint
from sparsa.notation.presence import deciding_dimensions
from sparsa.notation.sizes import Size

_WIDEST = 1024
_MOST_HEADS = 16
_HANDFUL = 6
_SEEN: dict[str, set[tuple[int, ...]]] = {}


def _widths(graph: Graph) -> list[Size]:
    """A width is a size that is only ever a later dimension of arrays, and the innermost of one.

    Beside a sparse tensor, so is a short middle dimension, such as the heads of attention.

    The first dimension of a matrix and the sparse dimensions of a tensor count rows, which vary from call to call.
    """
    found: dict[Size, None] = {}
    counts_rows = set()
    has_patterns = any(operand.is_sparse for _, operand in graph.inputs)
    for _, operand in graph.inputs:
        if operand.structure is not None:
            counts_rows |= {operand.shape[dimension].root for dimension in deciding_dimensions(operand.format)}
        if len(operand.shape) > 1:
            counts_rows.add(operand.shape[0].root)
            innermost = operand.order[-1] if operand.structure is None else len(operand.shape) - 1
            found[operand.shape[innermost].root] = None
            found.update(
                (size.root, None) for size in operand.shape[1:] if has_patterns and size.example <= _MOST_HEADS
            )
    return [size for size in found if size not in counts_rows and size.constant is None and 0 < size.example <= _WIDEST]


def specialise_widths(graph: Graph, remember: bool = True) -> None:
    if widths := _widths(graph):
        seen, values = _SEEN.setdefault(fingerprint(graph), set()), tuple(size.example for size in widths)
        if values in seen or len(seen) < _HANDFUL:
            if remember:
                seen.add(values)
            for size in widths:
                size.pin()
