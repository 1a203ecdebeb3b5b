"""The grammar of a line, in Python. It reads what the native tokenizer leaves, and names what is wrong."""

import re
from typing import NamedTuple

from sparsa.io.table import Column, parse_cell
from sparsa.io.text import COMMENT_MARK, quoted
from sparsa.storage.checks import LARGEST_SIZE

NO_FIELD = -1
NO_QUERY = -(2**63)
# Old Windows programs print infinity and NaN as "1.#INF" and "1.#QNAN", which are not 1 and a comment.
_COMMENT = re.compile(rb"(?=#)(?!(?<=\.)#[IQSJ])" + COMMENT_MARK)
# Fortran pads a value, as in "3: .50", and LIBSVM's own reader skips the spaces.
_GAP_AFTER_COLON = re.compile(rb":[ \t]++(?=[^\s:]++(?!:))")
_LABEL, _VALUE, _QUERY = Column("label", "real"), Column("value", "real"), Column("qid", "integer")


class Example(NamedTuple):
    """One line as it is written, without its padding."""

    labels: list[float]
    query: int
    fields: list[int]
    ids: list[int]
    values: list[float]
    bare: int  # how many ids have no value


def _whole(word: str, what: str, token: str) -> int:
    if not re.fullmatch(r"\+?[0-9]+", word):
        cause = "is negative" if re.fullmatch(r"-[0-9]+", word) else "is not a whole number" if word else "is missing"
        raise ValueError(f"the {what} in {quoted(token)} {cause}")
    digits = word.lstrip("+0") or "0"
    if len(digits) > 19 or int(digits) > LARGEST_SIZE:
        raise ValueError(f"the {what} in {quoted(token)} is too large; the greatest is 2^63 - 1")
    return int(digits)


def _feature(token: str) -> tuple[int, int, float] | None:
    """A field, an id and a value. None for padding."""
    parts = token.split(":")
    if len(parts) > 3:
        raise ValueError(f"{quoted(token)} is not an id, id:value or field:id:value")
    if parts[0] == "qid":
        raise ValueError(f"{quoted(token)} must come straight after the label")
    field = _whole(parts.pop(0), "field", token) if len(parts) == 3 else NO_FIELD
    id = None if parts[0] == "-1" else _whole(parts[0], "id", token)
    try:
        value = float(parse_cell(parts[1], _VALUE)) if len(parts) == 2 else None
    except ValueError as error:
        raise ValueError(f"in {quoted(token)}, {error}") from None
    if id is not None:
        return field, id, 1.0 if value is None else value
    if value:
        raise ValueError(f"the id in {quoted(token)} is negative; only -1 with no value, or with zero, is padding")
    return None


def parse_line(line: bytes) -> Example | None:
    """None if the line is blank or a comment. The `ValueError` says what is wrong with it."""
    content = re.sub(rb",\s+", b",", _COMMENT.split(line, 1)[0])  # labels may be written as "1, 2"
    content = _GAP_AFTER_COLON.sub(b":", content)
    tokens = [word.decode(errors="replace") for word in content.split()]
    if not tokens:
        return None
    labels = (
        []
        if ":" in tokens[0].partition(",")[0]
        else [float(parse_cell(word, _LABEL)) for word in tokens.pop(0).split(",")]
    )
    query = int(parse_cell(tokens.pop(0)[4:], _QUERY)) if tokens and tokens[0].startswith("qid:") else NO_QUERY
    features = [feature for token in tokens if (feature := _feature(token))]
    fields, ids, values = map(list, zip(*features)) if features else ([], [], [])
    return Example(labels, query, fields, ids, values, sum(":" not in token and token != "-1" for token in tokens))
