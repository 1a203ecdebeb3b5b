"""Edge lists: on each line a source, a target and perhaps a weight, as programs and spreadsheets save them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from sparsa.compiler.formats.levels import Array
from sparsa.io.contents import Entries, Request, first_repeated, shape_comment, zero_based
from sparsa.io.edges import konect, networkx, roles
from sparsa.io.edges.layout import Layout, find_layout
from sparsa.io.edges.preamble import Preamble, cells, comments_as_wide, counts_in, delimiter_of, read_preamble
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.formatting import format_rows
from sparsa.io.table import Column, Dialect, Table
from sparsa.io.text import Text, counted, uncommented

_NODES = "source node", "target node"
_UNLIKE_THOUSANDS = re.compile(rb",(?:(?<=\b0,)|(?<=\d{4},)|\d{1,2}\b|\d{4})")


def _has_decimal_comma(text: Text, start: int) -> bool:
    """Whether commas can only be decimal commas. If all are like the one in 1,234, they are refused as ambiguous."""
    if text.data.find(b",", start) < 0:
        return False
    rows = uncommented(bytes(text.data[start:]))
    return not re.search(rb"\.\d", rows) and _UNLIKE_THOUSANDS.search(rows) is not None


def _counted_sizes(counts: Sequence[int], ends: Sequence[Array]) -> list[int] | None:
    """The sizes among numbers such as "nodes edges" or "rows columns edges". None unless they describe the edges."""
    if not counts or not (edges := len(ends[0])):
        return None
    if counts[-1] == edges:
        sizes = list(counts[:-1])
        bounds = list(zip(ends, sizes * 2))
        fits = (all(base <= end.min() and end.max() - base < size for end, size in bounds) for base in (0, 1))
        return sizes if any(fits) else None
    # Rarer forms: the edges counted first, or counted once and listed in both directions.
    if len(counts) == 2 and edges > 1:
        is_doubled = 2 * counts[1] == edges and ends[0].sum() == ends[1].sum()
        size = counts[1] if counts[0] == edges else counts[0] if is_doubled else 0
        return [size] if size and size > max(end.max() for end in ends) else None
    return None


def _table(text: Text, preamble: Preamble, request: Request, is_konect: bool) -> tuple[Table, Layout]:
    first, rewrite = preamble.rows[0], None
    delimiter = delimiter_of(first.content)
    if networkx.has_attributes(first):
        key = networkx.weight_key(text, first, request)
        ends = (1, 0) if request.columns and request.columns[0] == 1 else (0, 1)
        layout, rewrite = Layout(3, (*ends, 2) if key else ends, delimiter), networkx.dicts_as_weights(key)
    elif is_konect and request.columns is None:
        width = max(2, len(cells(first.content, delimiter)))  # a fourth column is a time
        layout = Layout(width, (0, 1, 2)[:width], delimiter)
    else:
        layout = find_layout(text, preamble, request)
    columns = [Column("other", "ignored")] * layout.width
    read = [*(Column(name, "integer") for name in _NODES), Column("weight", request.number_kind)]
    for number, column in zip(layout.chosen, read):
        columns[number] = column
    text.read_rest()
    may_have_commas = rewrite is None and layout.delimiter != "," and len(layout.chosen) == 3
    dialect = Dialect(layout.delimiter, True, may_have_commas and _has_decimal_comma(text, first.start), rewrite)
    return Table(text, first.start, columns, dialect), layout


def _declared_sizes(text: Text, preamble: Preamble, request: Request, ends: Sequence[Array]) -> list[int]:
    """The sizes in any line of counts above the edges. Refuses a first edge that could be such a line."""
    first, skipped = preamble.rows[0], preamble.skipped
    if skipped is None:
        is_open = request.header is None and preamble.header is None
        if is_open and _counted_sizes(counts_in(first), [end[1:] for end in ends]) is not None:
            choices = "header=True if it counts the nodes and edges, or header=False if it is an edge"
            raise text.ambiguity(first, f"this line could be a header; pass {choices}")
        return []
    if (sizes := _counted_sizes(counts_in(skipped), ends)) is not None:
        return sizes
    if not request.header:
        widths = f"expected {counted(len(counts_in(skipped)), 'field')} as in the line above"
        raise text.ambiguity(first, f"{widths}; if that line is not an edge, pass header=True")
    if comments_as_wide(text, skipped):
        cause = "the header could be this line or the comment above it; for the comment, pass header=False"
        raise text.ambiguity(skipped, f"{cause}, and otherwise remove the comment")
    return []


def parse(text: Text, request: Request) -> Entries:
    """A matrix with an entry for each line. Ids are indices as written. Only a KONECT banner mirrors edges."""
    banner = konect.read_banner(text)
    preamble = read_preamble(text, request._replace(header=False) if banner else request)
    shape = text.declared_shape(preamble.rows[0].start if preamble.rows else len(text.data))
    if shape is not None and len(shape) != 2:
        raise text.error(None, f"its shape comment has {counted(len(shape), 'size')}, and an edge list is a matrix")
    if not preamble.rows:
        if preamble.header is None and shape is None:
            raise text.error(None, "the file holds no edges")
        return Entries([np.empty(0, np.int64)] * 2, None, shape or (0, 0))
    if banner and banner.counts_line:
        edges, width = banner.counts[0], len(preamble.rows[0].content.split())
        text.read_promised(banner.counts_line, counted(edges, "edge"), edges * width)
    table, layout = _table(text, preamble, request, is_konect=banner is not None)
    arrays = table.read()
    ends, weights = [arrays[number] for number in layout.chosen[:2]], next((arrays[n] for n in layout.chosen[2:]), None)
    # A shape comment marks a file that `write` made, so its first line and its third column are what they seem.
    is_foreign = banner is None and shape is None
    declared = _declared_sizes(text, preamble, request, ends) if is_foreign or preamble.skipped else []
    is_unnamed = (is_foreign and layout.is_by_position) or (banner is not None and request.columns is None)
    if is_unnamed and weights is not None and (banner is None or banner.weights == "unweighted"):
        if roles.could_be_times(weights):
            choices = f"columns={layout.chosen} if they are weights, or else columns={layout.chosen[:2]}"
            raise text.ambiguity(preamble.rows[0], f"the last column's numbers could be times; pass {choices}")
    if layout.if_repeated and (row := first_repeated(*ends)) is not None:
        raise table.error(row, layout.if_repeated, AmbiguousFileError)
    bases = request.bases(text.name, 2, default=0)
    sizes = zero_based(table, ends, _NODES, bases, shape)
    if banner is not None:
        return konect.graph(table, banner, Entries(ends, weights, sizes), bases)
    if len(declared) == 2:
        spare = any(size > count for size, count in zip(sizes, declared))  # ids that start at 1 leave index 0 empty
        shape = shape or (declared[0] + spare, declared[1] + spare)
    return Entries(ends, weights, shape or (max(*sizes, *declared),) * 2)


def serialize(entries: Entries, delimiter: bytes, has_header: bool) -> Iterator[bytes]:
    """The text of a matrix, with a shape comment only where the edges alone would not be read back as they are."""
    ends, values = entries.coordinates, entries.values
    columns = [*ends, *([] if values is None else [values])]
    size = max(int(end.max(initial=-1)) for end in ends) + 1
    is_plain = entries.shape == (size, size) and size > 0
    if is_plain and not has_header:
        is_plain = _counted_sizes([column[0].item() for column in columns], [end[1:] for end in ends]) is None
        is_plain &= values is None or not roles.could_be_times(values)
    if not is_plain:
        yield shape_comment(entries.shape)
    if has_header:
        yield delimiter.join([b"source", b"target", b"weight"][: len(columns)]) + b"\n"
    yield from format_rows(columns, delimiter)
