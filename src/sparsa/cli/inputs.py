"""How the commands read a matrix or tensor, and how their errors spell the options for it."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from sparsa.array.tensor import Tensor
from sparsa.cli.flags import bad_option
from sparsa.io import read
from sparsa.io.columns.delimited import Dialect
from sparsa.io.file_errors import LabelledRowsError
from sparsa.io.kinds import file_name
from sparsa.io.streams import stored_size

_KEYWORD = re.compile(
    r"(?<= )(kind|columns|header|index_base|key|bare_ids|delimiter|decimal|encoding|skip_rows)="
    r'(?:(True|False|\d|"[^"]*"|\((?:"[^"]*"|[\d, ])*\))|(?= ))'
)


def _parse_index_base(text: str | None) -> tuple[int, ...] | None:
    """Reads `1` or `1,1,0`."""
    if text is None:
        return None
    words = text.strip("()[] ").replace(",", " ").split()
    if not words or not set(words) <= {"0", "1"}:
        raise bad_option("--index-base", f"expected 0 or 1, or a list such as 1,1,0, not {text!r}")
    return tuple(map(int, words))


def _parse_columns(text: str | None) -> tuple[int | str, ...] | None:
    """Reads `user,item,rating` or `0,1,3`. A name that holds a comma, or only digits, goes in double quotes."""
    if text is None:
        return None
    words = [word.strip() for word in re.findall(r'(?:"[^"]*"|[^,])+', text)]
    if len(words) not in (2, 3):
        raise bad_option("--columns", f"expected a source, a target and perhaps a weight, as in 0,1,2, not {text!r}")
    return tuple(int(word) if word.isdecimal() and len(word) < 20 else word.strip('"') for word in words)


def parse_column_list(option: str, text: str | None) -> list[int | str] | None:
    """Reads `price,age` or `1-13,15`, with double quotes as for `--columns`."""
    if text is None:
        return None
    columns: list[int | str] = []
    for word in map(str.strip, re.findall(r'(?:"[^"]*"|[^,])+', text)):
        if match := re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", word):
            if not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
                raise bad_option(option, f"the range {word} is empty")
            columns += numbers
        else:
            columns.append(word.strip('"'))
    return columns


def parse_column(option: str, text: str | None) -> int | str | None:
    if (columns := parse_column_list(option, text)) is not None and len(columns) != 1:
        raise bad_option(option, f"expected one column, not {text!r}")
    return None if columns is None else columns[0]


def dialect_among(arguments: Mapping[str, Any]) -> Dialect:
    given = {field.name: arguments[field.name] for field in fields(Dialect)}
    if given["delimiter"] in ("tab", "\\t"):
        given["delimiter"] = "\t"
    return Dialect(**given)


@dataclass(frozen=True)
class Reading:
    """The options of `sparsa.read`, as they were typed."""

    kind: str | None = None
    columns: str | None = None
    header: bool | None = None
    index_base: str | None = None
    key: str | None = None
    bare_ids: bool = False

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> "Reading":
        """Picks them out of a command's arguments."""
        return Reading(**{field.name: arguments[field.name] for field in fields(Reading)})

    def read(self, file: str, format: str | None = None, dtype: Any = None) -> Tensor:
        parsed: dict[str, Any] = {
            "columns": _parse_columns(self.columns),
            "index_base": _parse_index_base(self.index_base),
        }
        return read(file, format, dtype, **asdict(self) | parsed)

    def read_any(self, file: str, dtype: Any = None) -> Tensor:
        """As `read`, for a command that has no use for labels, and so takes LIBSVM text under any name."""
        try:
            return self.read(file, dtype=dtype)
        except LabelledRowsError:
            if stored_size(file_name(file)) is None:  # a pipe cannot be read again
                raise
            return replace(self, kind="libsvm").read(file, dtype=dtype)


def with_flags(message: str) -> str:
    """A message in which options such as `columns=(0, 1)` are spelled as on the command line."""

    def flag(match: re.Match[str]) -> str:
        name, value = match[1].replace("_", "-"), match[2] or ""
        if value in ("True", "False", ""):
            return f"--{'no-' * (value == 'False')}{name}"
        if name == "decimal":
            return f"--decimal {value[1]}"
        words = re.findall(r'"[^"]*"|\d+', value)
        plain = (word if re.fullmatch(r'"(\d*|.*,.*)"', word) else word.strip('"') for word in words)
        return f"--{name} {shlex.quote(','.join(plain))}"

    return _KEYWORD.sub(flag, message)
