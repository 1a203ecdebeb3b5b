"""What stands above the first edge: a title, a header, a header in a comment, or a line of counts."""

import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from sparsa.io.contents import Request
from sparsa.io.edges import roles
from sparsa.io.table import is_number
from sparsa.io.text import COMMENT_MARK, Line, Text, uncommented

_MOST_LINES_ABOVE = 20
_SAMPLE_LINES = 30
# An empty row, Excel's note of the delimiter, or a comment that a spreadsheet put in quotes.
_FILLER = re.compile(r'[\s,;|"]*|"?sep=.?"?|"' + COMMENT_MARK.decode() + ".*")
_FIRST_SEPARATOR = re.compile(r'(?:"[^"]*"|[^\s,;|]*)\s*([,;|])?')
_COMMENT_LINE = re.compile(rb"^[ \t]*+[#%]++[ ]*+(?:[A-Za-z]++:[ \t]++)?([^\n]*)", re.MULTILINE)
_LEADING_MARK = re.compile(rb'(?<![^\s,;|"])' + COMMENT_MARK)
_LIST_OF_NAMES = re.compile(r"[^\W\d]\w*+(?:[,;|\t][^\W\d]\w*+)++")  # unlike prose, it has no spaces
_COUNTS = re.compile(r"\d{1,18}(?:[\s,;|]+\d{1,18}){0,2}")


class Header(NamedTuple):
    line: Line
    names: list[str]


class Preamble(NamedTuple):
    """`rows` are the first edges, as written. `skipped` is a line of numbers above them."""

    rows: list[Line]
    header: Header | None = None
    skipped: Line | None = None


def cells(content: str, delimiter: str | None) -> list[str]:
    """A line's cells, without their quotes and without empty ones at the end."""
    content = content if delimiter else " ".join(content.split())
    try:
        found = next(csv.reader([content], delimiter=delimiter or " ", skipinitialspace=True), [])
    except csv.Error:
        found = content.split(delimiter)
    found = [cell.strip() for cell in found]
    while found and not found[-1]:
        found.pop()
    return found


def delimiter_of(content: str) -> str | None:
    """What follows a row's first cell. Later commas may be decimal commas."""
    match = _FIRST_SEPARATOR.match(content.strip())
    return match[1] if match else None


def counts_in(line: Line) -> list[int]:
    """The numbers of a line that could give the sizes of a graph. Empty for any other line."""
    return [int(word) for word in re.findall(r"\d+", line.content)] if _COUNTS.fullmatch(line.content) else []


def _as_written(text: Text, line: Line) -> Line:
    """A line with its leading tabs, which stand for empty cells, and with any comment marks inside quotes."""
    content = bytes(text.data[line.start : line.end]).strip(b" ")
    return line._replace(content=(content if b'"' in content else uncommented(content)).decode().rstrip())


def _width(row: Line) -> int:
    return len(cells(row.content, delimiter_of(row.content)))


def _are_apart(upper: Line, lower: Line) -> bool:
    return lower.start > upper.end + 1


def header_delimiter(content: str) -> str | None:
    """What parts a header's names, which may hold spaces."""
    return next((delimiter for delimiter in ";,|\t" if delimiter in content.strip()), None)


def _names(content: str) -> list[str]:
    return cells(content, header_delimiter(content))


def _is_surely_header(names: Sequence[str], request: Request) -> bool:
    wanted = [column for column in request.columns or () if isinstance(column, str)]
    return roles.names_nodes(names) or (bool(wanted) and set(wanted) <= set(names))


def _numbers_columns(line: Line, following: Sequence[Line]) -> bool:
    """Whether a line is pandas's "0,1,2". It differs from an edge by an index column, or by floats below it."""
    names = _names(line.content)
    labels = names[1:] if names[:1] == [""] else names
    is_above_floats = bool(following) and all(re.match(r"\d+\.0[,;\t]", row.content) for row in following)
    return len(labels) > 1 and labels == list(map(str, range(len(labels)))) and (labels != names or is_above_floats)


def _header_number(text: Text, lines: Sequence[Line], request: Request) -> int | None:
    """Which line is the header. Any above it are a title."""
    for number, line in enumerate(lines[:_MOST_LINES_ABOVE]):
        are_numbers = [is_number(word) for word in re.split(r'[\s,;|"]+', line.content.strip('"\t'))]
        if not (are_numbers[0] and sum(are_numbers) > 1) and _is_surely_header(_names(line.content), request):
            return number
        if sum(are_numbers) > 1:
            break
    if _numbers_columns(lines[0], lines[1:]):
        return 0
    # A row with a number in it is an edge, however damaged: skipping it would lose data.
    is_edge = (any(re.match(r"[+-]?\.?\d", name) for name in _names(line.content)) for line in lines)
    first = next(itertools.compress(itertools.count(), is_edge), None)
    if first is None:
        if len(lines) == 1 and not request.header:
            raise text.error(lines[0], "this is neither an edge nor a header; nodes must be numbered")
        return 0
    if first == 0:
        return None
    # Lines as wide as an edge could be edges between named nodes, unless an empty line sets them apart.
    is_unlike = all(_width(line) != _width(lines[first]) for line in lines[: first - 1])
    return first - 1 if first <= _MOST_LINES_ABOVE and (is_unlike or _are_apart(*lines[first - 2 : first])) else 0


def _refuse_other_meaning(text: Text, line: Line, words: Sequence[str], request: Request) -> None:
    """Refuses three columns under words that may be a header, if they would not make the third column the weight."""
    if request.columns is None and roles.contradict_position(words):
        choices = "columns=(0, 1, 2) for a source, a target and a weight, or the numbers of the right ones"
        raise text.ambiguity(line, f"this may name the columns, but not the nodes; pass {choices}")


def _refuse_other_order(text: Text, line: Line, width: int, request: Request) -> None:
    """Refuses columns under a line that lists the nodes among more or fewer words, unless it agrees with position."""
    if request.columns is None and width in (2, 3) and roles.contradict_order(line.content, width):
        choices = f"columns={tuple(range(width))} to go by position, or the numbers of the right ones"
        raise text.ambiguity(line, f"this may name the columns, but not with one word for each; pass {choices}")


def _named_in_line(text: Text, line: Line, rows: Sequence[Line], request: Request) -> Header | None:
    names, delimiter = _names(line.content), header_delimiter(line.content)
    if not rows:
        return Header(line, names)
    if delimiter == "\t" and rows[0].content.startswith("\t"):  # an indent, not an unnamed column
        names = _names(line.content.strip())
    # Where only spaces part the words, they may be a title, or names of several words as in "From Node To Node".
    width = _width(rows[0])
    is_title = _are_apart(line, rows[0]) and not _is_surely_header(names, request)
    fits = len(names) == width or (len(names) < width and not is_title)
    if len(names) > 1 and (delimiter or fits or all(map(roles.role, names))):
        return Header(line, names)
    if width == 3:
        _refuse_other_meaning(text, line, names, request)
    _refuse_other_order(text, line, width, request)
    return None


def _comments_above(text: Text, row: Line) -> list[Line]:
    matches = _COMMENT_LINE.finditer(text.data, max(0, row.start - 100_000), row.start)
    return [Line(*match.span(), match[1].decode()) for match in matches][::-1]


def comments_as_wide(text: Text, row: Line) -> list[Header]:
    """The comments above a row that have a name for each of its cells, nearest first."""
    width = _width(row)
    return [Header(line, names) for line in _comments_above(text, row) if len(names := _names(line.content)) == width]


def _named_in_comment(text: Text, row: Line, request: Request) -> Header | None:
    """The header that `numpy.savetxt` and SNAP put in a comment. Most comments are not one."""
    comments = comments_as_wide(text, row)
    for header in comments:
        is_listed = _LIST_OF_NAMES.fullmatch(header.line.content.strip())
        if is_listed or _is_surely_header(header.names, request) or roles.are_placeholders(header.names):
            return header
    if comments and _width(row) == 3:
        _refuse_other_meaning(text, *comments[0], request)
    for line in _comments_above(text, row):
        _refuse_other_order(text, line, _width(row), request)
    return None


def _mask_marks_in_cells(text: Text, header: Line, request: Request) -> None:
    """Blanks out each `#` and `%` that is a cell's text, as in "50 % off", so that it is not taken for a comment."""
    names, delimiter = _names(header.content), header_delimiter(header.content)
    if delimiter is None or len(names) < 3:
        return
    text.read_rest()
    if all(text.data.find(mark, header.end) < 0 for mark in b"#%"):
        return
    # A whole row may be commented out, unless its first cell is text, such as a hashtag.
    starts_with_text = _is_surely_header(names[1:], request) and roles.role(names[0]) in (None, "description")
    start, cell = "" if starts_with_text else r'(?![ \t"]*[#%])', f"[^{delimiter}\n]*+[{delimiter}]"
    all_but_last = re.compile(f"^{start}(?=[^#%\n]*+[#%])(?:{cell}){{{len(names) - 1}}}".encode(), re.MULTILINE)
    rows = all_but_last.sub(lambda match: _LEADING_MARK.sub(b"_", match[0]), text.data[header.end :])
    text.data[header.end :] = rows


def _sample(text: Text, start: int = 0) -> list[Line]:
    filled = (_as_written(text, line) for line in text.lines(start) if not _FILLER.fullmatch(line.content))
    return list(itertools.islice(filled, _SAMPLE_LINES))


def read_preamble(text: Text, request: Request) -> Preamble:
    """Finds where the edges start. With `header=False`, the first line that is not a comment is an edge."""
    lines = _sample(text)
    if not lines or request.header is False:
        return Preamble(lines)
    if (number := _header_number(text, lines, request)) is not None:
        _mask_marks_in_cells(text, lines[number], request)
        rows = _sample(text, lines[number].end)
        return Preamble(rows, _named_in_line(text, lines[number], rows, request))
    first, *rows = lines
    widths = {_width(row) if row.content[-1] not in ",;|" else 0 for row in rows}  # an empty last cell is a gap
    if counts_in(first) and widths in ({2}, {3}) and widths != {_width(first)}:
        return Preamble(rows, skipped=first)
    if header := _named_in_comment(text, first, request):
        return Preamble(lines, header)
    if request.header and not all(map(is_number, _names(first.content))):
        return Preamble(rows, _named_in_line(text, first, rows, request))
    return Preamble(rows, skipped=first) if request.header else Preamble(lines)
