"""How an edge list's rows are cut into cells, and which cells to read."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparsa.compiler.formats.levels import Array
from sparsa.io.contents import Request
from sparsa.io.edges import roles
from sparsa.io.edges.preamble import Header, Preamble, cells, delimiter_of, header_delimiter
from sparsa.io.table import is_number
from sparsa.io.text import Line, Text, counted, quoted

# Cells that a maker may mean as a weight, although they are not plain numbers.
_LIKE_A_NUMBER = re.compile(r"\W{0,2}\d[\d.,' ]*\W?|true|false|yes|no|t|f|y|n", re.IGNORECASE)
_MISSING = re.compile(r"|na|n/a|null|none|\\n|-|\?", re.IGNORECASE)


class Layout(NamedTuple):
    width: int
    chosen: roles.Choice
    delimiter: str | None
    is_by_position: bool = False  # whether nothing but their order says what the columns are
    if_repeated: str | None = None  # the error to give if an edge is listed twice


def _is_like_a_number(cell: str) -> bool:
    return is_number(cell) or _LIKE_A_NUMBER.fullmatch(cell) is not None


def _delimiter(rows: Sequence[Line], header: Header | None, request: Request) -> str | None:
    """None for runs of spaces and tabs. Single tabs part a table whose spare cells may be empty or hold spaces."""
    named = None if header is None else header_delimiter(header.line.content)
    if named not in (None, "\t") and named in rows[0].content:
        return named
    has_spare_columns = request.columns is not None or (header is not None and len(header.names) > 2)
    if (delimiter := delimiter_of(rows[0].content)) or not has_spare_columns:
        return delimiter
    if any("\t" not in row.content.strip() or row.content.startswith("\t") for row in rows):
        return None
    # Tabs that only align the columns leave cells with several numbers, or empty cells between the same few words.
    found = [cell.split() for row in rows for cell in row.content.split("\t")]
    widths = {len(row.content.split()) for row in rows} | ({len(header.names)} if header else set())
    has_runs = any(len(words) > 1 and all(map(is_number, words)) for words in found)
    return None if has_runs or (len(widths) == 1 and not all(found)) else "\t"


def _has_row_names(rows: Sequence[Line], table: Sequence[Sequence[str]], header: Header | None, text: Text) -> bool:
    """Whether each row starts with a cell that no name stands for, as in R's `write.table`."""
    is_quoted = all(re.match(r'"[^"]*"[\s,;|]+[^"\s]', row.content) for row in rows)
    first = [row[0] if row else "" for row in table]
    is_counting = any(first == [str(start + number) for number in range(len(first))] for start in (0, 1))
    if header is None:
        return is_quoted and is_counting and len(table[0]) > 2
    # Under two names, a chain of weighted edges counts upward too. pandas marks its index with an indent.
    is_indented = text.data.startswith(b" ", header.line.start) and not text.data.startswith(b" ", rows[0].start)
    is_index = is_counting and (is_indented or (len(table[0]) > 3 and len(table) > 1))
    return len(table[0]) == len(header.names) + 1 and (is_quoted or is_index)


def _numeric(table: Sequence[Sequence[str]], width: int, is_whole: bool) -> dict[int, Array]:
    """The columns that may hold numbers, to judge by the first rows, each with its numbers in those rows."""

    def may_be(column: list[str]) -> bool:
        given = [cell for cell in column if not _MISSING.fullmatch(cell)]
        return any(map(_is_like_a_number, given)) if given else not is_whole

    columns = ([row[number] for row in table if number < len(row)] for number in range(width))
    return {number: roles.numbers_in(column) for number, column in enumerate(columns) if may_be(column)}


def _could_be_matrix(names: Sequence[str], table: Sequence[Sequence[str]], lead: int) -> bool:
    """Whether a table could hold a row for each node and a column for each, as pandas and R write a matrix."""
    if roles.names_nodes(names):
        return False
    labels, heads = ["".join(row[:1]) for row in table], names[1 - len(table[0]) :]
    if len(set(labels)) == len(labels) >= min(len(heads), 20) > 1 and set(labels) <= set(heads):
        return True
    has_labels = bool(lead or (names and roles.role(names[0]) == "row name"))
    if has_labels and names and not any(map(is_number, labels)) and not any(map(roles.role, heads)):
        return True
    is_square = len(table) == len(table[0]) - has_labels == 3
    is_binary = bool(names) and {cell for row in table for cell in row} <= {"0", "1"}
    return is_square and (not names or roles.are_placeholders(names)) and (has_labels or is_binary)


def _requested(text: Text, line: Line, names: Sequence[str], width: int, request: Request) -> roles.Choice:
    chosen = []
    for column in request.columns or ():
        if isinstance(column, str):
            found = [number for number, name in enumerate(names) if name == column]
            found = found or [number for number, name in enumerate(names) if name.lower() == column.lower()]
            if len(found) != 1:
                listed = f"the names are {', '.join(map(quoted, names[:20]))}" if names else "the file has no header"
                raise text.error(line, f"{counted(len(found), 'column is', 'columns are')} named {column!r}; {listed}")
            column = found[0]
        elif column >= width:
            raise text.error(line, f"there is no column {column}; its {counted(width, 'column')} are numbered from 0")
        if column in chosen:
            raise text.error(line, f"column {column} is chosen twice")
        chosen.append(column)
    return tuple(chosen)


def _by_names(
    text: Text, header: Header, names: Sequence[str], numeric: Mapping[int, Array]
) -> tuple[roles.Choice, str | None]:
    """The columns to read, and `Layout.if_repeated`."""

    def advice(example: Sequence[int]) -> str:
        listed = ", ".join(f'"{names[number][:40]}"' for number in example)
        return f"give the source, the target and perhaps the weight, as in columns=({listed})"

    ends: roles.Choice = ()
    try:
        ends = roles.nodes(names, numeric)
        chosen = ends + roles.weight(names, numeric, ends)
    except roles.UnclearColumnsError as error:
        free = [n for n, sample in numeric.items() if roles.could_be_weight(names[n], sample) and n not in ends]
        if ends:
            free.sort(key=lambda number: roles.role(names[number]) not in ("weight", "measure"))
        example = [*ends, *free, *range(len(names))][: 3 if ends else 2]
        raise text.ambiguity(header.line, f"{error}; {advice(example)}") from None
    doubt = roles.doubt_if_repeated(names, numeric, chosen)
    return chosen, doubt and f"{doubt}; {advice(chosen)}"


def find_layout(text: Text, preamble: Preamble, request: Request) -> Layout:
    """The layout of an edge list that has at least one row."""
    rows, header, first = preamble.rows, preamble.header, preamble.rows[0]
    delimiter = _delimiter(rows, header, request)
    table = [cells(row.content, delimiter) for row in rows]
    lead = int(_has_row_names(rows, table, header, text))
    names = [] if header is None else [""] * lead + header.names
    width = len(names) or len(table[0])
    if request.columns is not None:
        if any(isinstance(column, str) for column in request.columns):
            line = first if header is None else header.line
        else:
            line, width = first, max(width, *map(len, table))
        return Layout(width, _requested(text, line, names, width, request), delimiter)
    if _could_be_matrix(names, table, lead):
        cause = "this looks like a labelled matrix, which is not read: load it with pandas and call sa.asarray"
        raise text.ambiguity(first, f"{cause}; if its rows are edges, give their columns, as in columns=(1, 2)")
    if header is not None and len(table[0]) == width + 1:
        cause = f"expected {counted(width, 'field')} as in the header, found {width + 1}"
        choices = f"columns={tuple(range(1, min(width, 3) + 1))} if the first is the row's name, or the right numbers"
        raise text.ambiguity(first, f"{cause}; pass {choices}")
    if header is not None and not roles.are_placeholders(names):
        is_whole = next(text.lines(rows[-1].end), None) is None
        chosen, if_repeated = _by_names(text, header, names, _numeric(table, width, is_whole))
        return Layout(width, chosen, delimiter, if_repeated=if_repeated)
    free = [number for number in range(lead, width) if not names or roles.role(names[number]) != "row name"]
    if len(free) not in (2, 3):
        cause = f"expected a source, a target and perhaps a weight, found {counted(len(free), 'field')}"
        if len(free) < 2:
            raise text.error(first, cause)
        raise text.ambiguity(first, f"{cause} and no header to name them; give their numbers, as in columns=(0, 1, 2)")
    if (cell := "".join(table[0][free[-1] :][:1])) and len(free) == 3 and not _is_like_a_number(cell):
        raise text.ambiguity(first, f"{quoted(cell)} is not a weight; to leave it out, pass columns={tuple(free[:2])}")
    return Layout(width, tuple(free), delimiter, is_by_position=True)
