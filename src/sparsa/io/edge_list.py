"""Edge lists: on each line a source, a target and perhaps a weight, as programs and spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Iterator

import numpy as np

from sparsa.io.contents import Entries, Request, shape_comment, zero_based
from sparsa.io.formatting import format_rows
from sparsa.io.table import Column, Dialect, Table, is_number
from sparsa.io.text import COMMENT_MARK, Line, Text, counted, quoted, uncommented

_ROLES = {
    "source": re.compile(r"(source|src|from|origin|start|row)(node|vertex)?(id|index)?"),
    "target": re.compile(r"(target|tgt|dst|dest|destination|to|end|col|column)(node|vertex)?(id|index)?"),
    "weight": re.compile(r"(edge)?(weight|value|val|w|data)s?"),
    # What pandas, R and Gephi put beside the edges, and what would be misread as a weight.
    "ignored": re.compile(r"|unnamed\d+|(edge)?(id|index|type|label|name)|time|timestamp|ts|date|datetime|year|notes?"),
}
_MOST_LINES_ABOVE = 20
# An empty row, Excel's note of the delimiter, or a comment that a spreadsheet put in quotes.
_FILLER = re.compile(r'[\s,;|"]*|"?sep=.?"?|"' + COMMENT_MARK.decode() + ".*")
_FIRST_SEPARATOR = re.compile(r'(?:"[^"]*"|[^\s,;|]*)\s*([,;|])?')
_UNLIKE_THOUSANDS = re.compile(rb",(?:(?<=\b0,)|(?<=\d{4},)|\d{1,2}\b|\d{4})")


def _whole(text: Text, line: Line) -> str:
    """A line with its leading tabs, which stand for empty cells, and with any comment marks inside quotes."""
    content = text.data[line.start : line.end].strip(b" ")
    return (content if b'"' in content else uncommented(content)).decode(errors="replace")


def _cells(content: str, delimiter: str | None) -> list[str]:
    content = content if delimiter else " ".join(content.split())
    try:
        cells = next(csv.reader([content], delimiter=delimiter or " ", skipinitialspace=True), [])
    except csv.Error:
        cells = content.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _delimiter(content: str) -> str | None:
    """What follows a row's first cell. Later commas may be decimal commas."""
    match = _FIRST_SEPARATOR.match(content.strip())
    return match[1] if match else None


def _header_delimiter(content: str) -> str | None:
    """What parts a header's names, which may hold spaces."""
    return next((delimiter for delimiter in ";,|\t" if delimiter in content.strip()), None)


def _names(content: str) -> list[str]:
    return _cells(content, _header_delimiter(content))


def _role(name: str) -> str | None:
    word = re.sub(r"\(.*\)|[\W_]", "", name.lower())
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(word)), None)


def _find_header(text: Text) -> tuple[Line | None, Line | None]:
    """The header, if there is one, and the first row of edges."""
    filled = (line for line in text.lines() if not _FILLER.fullmatch(line.content))
    lines = list(itertools.islice(filled, _MOST_LINES_ABOVE))
    following: list[Line | None] = [*lines[1:], None]
    for number, (line, after) in enumerate(zip(lines, following)):
        words = re.split(r'[\s,;|"]+', line.content.strip('"'))
        if {"source", "target"} <= set(map(_role, _names(_whole(text, line)))):
            return line, after  # this is surely a header, so any lines above it are a title
        if is_number(words[0]):
            break
        if number == 0 and len(lines) == 1 and not any(map(is_number, words)):
            raise text.error(line, "this is neither an edge nor a header; nodes must be numbered")
    if not lines:
        return None, None
    names = _names(_whole(text, lines[0]))
    # A first row with a number in it is an edge, however damaged: skipping it would lose data.
    if any(re.match(r"[+-]?\.?\d", name) for name in names):
        return None, lines[0]
    return lines[0], following[0]


def _assign_roles(text: Text, header: Line, names: list[str]) -> list[str]:
    roles = [_role(name) for name in names]
    for role in "source", "target", "weight":
        if roles.count(role) > 1:
            raise text.error(header, f"more than one column could be the {role}; rename or remove the others")
    if not ("source" in roles and "target" in roles):
        # The ends go by position. A pair such as "id, target" has no column to spare.
        free = [number for number, role in enumerate(roles) if role in (None, "source", "target")]
        if len(free) < 2:
            free = [number for number, name in enumerate(names) if name and roles[number] != "weight"]
        if len(free) < 2 or roles[free[0]] == "target" or roles[free[1]] == "source":
            raise text.error(header, "cannot tell which columns hold the nodes; name them source and target")
        roles = [None if role in ("source", "target") else role for role in roles]
        roles[free[0]], roles[free[1]] = "source", "target"
    if "weight" not in roles and None in roles:
        if roles.count(None) > 1:
            others = " or ".join(quoted(name) for name, role in zip(names, roles) if role is None)
            raise text.error(header, f"the weight could be {others}; name one column weight, or remove them")
        roles[roles.index(None)] = "weight"
    return [role or "ignored" for role in roles]


def _layout(text: Text, header: Line | None, first: Line) -> tuple[list[str], str | None]:
    """Each column's role, and the delimiter."""
    content = _whole(text, first)
    delimiter = _delimiter(content)
    count = len(_cells(content, delimiter))
    if header is not None:
        title = _whole(text, header)
        names, mark = _names(title), _header_delimiter(title)
        if mark == "\t" and content.startswith("\t"):  # an indent, where the header alone would mean an unnamed column
            names = _names(title.strip())
        # Where only spaces part the names, as in "From Node To Node", a name may be several words.
        is_word_each = len(names) <= count or all(map(_role, names))
        if len(names) > 1 and (mark or is_word_each):
            roles = _assign_roles(text, header, names)
            # Ignored cells may be empty, or hold spaces.
            return roles, delimiter or ("\t" if "ignored" in roles and "\t" in content.strip() else None)
    if re.search(r"\s\d+:\S", content):
        raise text.error(first, "this holds id:value pairs, as a LIBSVM file does; an edge list has one edge a line")
    if count not in (2, 3):
        advice = "; add a header line that names the columns to read" if count > 3 else ""
        found = counted(count, "field")
        raise text.error(first, f"expected a source, a target and perhaps a weight, found {found}{advice}")
    return ["source", "target", "weight"][:count], delimiter


def _has_decimal_comma(text: Text, start: int) -> bool:
    """Whether commas can only be decimal commas. If all are like the one in 1,234, they are refused as ambiguous."""
    if text.data.find(b",", start) < 0:
        return False
    rows = uncommented(text.data[start:])
    return not re.search(rb"\.\d", rows) and _UNLIKE_THOUSANDS.search(rows) is not None


def parse(text: Text, request: Request) -> Entries:
    """A square matrix with an entry for each line. Ids are indices as written, and edges are not mirrored."""
    header, first = _find_header(text)
    start = len(text.data) if first is None else first.start
    shape = text.declared_shape(start)
    if shape is not None and len(shape) != 2:
        raise text.error(None, f"its shape comment has {counted(len(shape), 'size')}, and an edge list is a matrix")
    if first is None:
        if header is None and shape is None:
            raise text.error(None, "the file holds no edges")
        return Entries([np.empty(0, np.int64)] * 2, None, shape or (0, 0))
    roles, delimiter = _layout(text, header, first)
    columns = {
        "source": Column("source node", "integer"),
        "target": Column("target node", "integer"),
        "weight": Column("weight", request.number_kind),
        "ignored": Column("other", "ignored"),
    }
    has_decimal_comma = delimiter != "," and "weight" in roles and _has_decimal_comma(text, start)
    table = Table(text, start, [columns[role] for role in roles], Dialect(delimiter, True, has_decimal_comma))
    arrays = dict(zip(roles, table.read()))
    ends = [arrays["source"], arrays["target"]]
    sizes = zero_based(table, ends, ["source node", "target node"], request.bases(text.name, 2, default=0), shape)
    return Entries(ends, arrays.get("weight"), shape or (max(sizes), max(sizes)))


def serialize(entries: Entries, delimiter: bytes, has_header: bool) -> Iterator[bytes]:
    """The text of a matrix, with a shape comment only where the edges alone would give another shape."""
    columns = [*entries.coordinates, *([] if entries.values is None else [entries.values])]
    size = max(int(end.max(initial=-1)) for end in entries.coordinates) + 1
    if entries.shape != (size, size) or size == 0:
        yield shape_comment(entries.shape)
    if has_header:
        yield delimiter.join([b"source", b"target", b"weight"][: len(columns)]) + b"\n"
    yield from format_rows(columns, delimiter)
