"""Which column of a table plays which part, and where each lies in a file."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sparsa.errors import SparsaValueError
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.text import counted, quoted

Column = int | str
SAMPLED_ROWS = 1000
# In a column of numbers, these stand for an empty cell.
MISSING = "", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan", "\\N", "?"
# Thousands may be grouped, so that such a column is refused and not hashed. A date or an IP address is no number.
_GROUPED = r"[0-9]{1,3}(?:(?:,[0-9]{2,3})+(?:\.[0-9]*)?|(?:\.[0-9]{3})+(?:,[0-9]*)?)"
_NUMBER = re.compile(rf"[-+]?(?:(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]+)?|{_GROUPED}|inf|infinity)", re.I)
_MOST_LISTED = 8


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_text(cell: str) -> bool:
    return cell.strip() not in MISSING and not is_number(cell)


@dataclass(frozen=True)
class Top:
    """The start of a file. `sample` gives some cells from below the first row, or None for a column typed as text."""

    name: str
    first_row: Sequence[str]
    header: bool | None  # whether the first row holds names, if that is known
    sample: Callable[[int], Sequence[str] | None]
    number: int = 1  # of the first row

    def has_header(self, named: Sequence[Column], numbers: Sequence[Column]) -> bool:
        """A header is there if columns go by name, or if text stands above each column of numbers."""
        if self.header is not None:
            return self.header
        if any(isinstance(column, str) for column in named):
            return True
        cells = [self.first_row[self.place(column, False)] for column in numbers]
        is_counting = len(self.first_row) > 2 and all(cell == str(place) for place, cell in enumerate(self.first_row))
        if not cells or is_counting:
            advice = "pass header=True if it does, or else header=False"
            raise AmbiguousFileError(f"{self.name}: nothing shows whether its first row holds names; {advice}")
        return all(map(is_text, cells))

    def places(self, column: str) -> list[int]:
        """Letter case counts only where it tells two columns apart."""
        names = [name.strip() for name in self.first_row]
        exact = [place for place, name in enumerate(names) if name == column.strip()]
        return exact or [place for place, name in enumerate(names) if name.casefold() == column.strip().casefold()]

    def place(self, column: Column, has_header: bool) -> int:
        width = len(self.first_row)
        if isinstance(column, str) and not has_header:
            raise SparsaValueError(f"{self.name}: with no header, a column goes by its number, not by {column!r}")
        found = self.places(column) if isinstance(column, str) else [column] * (column < width)
        if len(found) > 1:
            raise AmbiguousFileError(f"{self.name}, row {self.number}: the columns {found} are all {column!r}")
        if not found:
            listed = ", ".join(map(quoted, self.first_row[:_MOST_LISTED])) + ", ..." * (width > _MOST_LISTED)
            is_narrow = sum(map(bool, self.first_row)) == 1
            advice = "; pass skip_rows= to skip a title, or delimiter= for another separator" * is_narrow
            cause = f"there is no column {column!r}; the row has {counted(width, 'cell')}: {listed}{advice}"
            raise SparsaValueError(f"{self.name}, row {self.number}: {cause}")
        return found[0]


@dataclass(frozen=True)
class Roles:
    """Columns by name, or by number from 0. `buckets` has a size for each categorical one."""

    label: Column | None
    weight: Column | None
    numeric: tuple[Column, ...]
    categorical: tuple[Column, ...]
    buckets: tuple[int, ...]

    @property
    def numbers(self) -> list[Column]:
        return [column for column in (self.label, self.weight, *self.numeric) if column is not None]

    def mapped(self, function: Callable[[Column], Column]) -> "Roles":
        label, weight = (None if column is None else function(column) for column in (self.label, self.weight))
        numeric, categorical = (tuple(map(function, columns)) for columns in (self.numeric, self.categorical))
        return replace(self, label=label, weight=weight, numeric=numeric, categorical=categorical)

    def placed(self, top: Top, others: Sequence[Column] = ()) -> tuple["Roles", bool]:
        """The same by number, and whether the file has a header."""
        has_header = top.has_header([*self.numbers, *self.categorical, *others], self.numbers)
        placed = self.mapped(lambda column: top.place(column, has_header))
        places = [*placed.numbers, *placed.categorical]
        if len(set(places)) < len(places):
            twice = next(place for place in places if places.count(place) > 1)
            raise SparsaValueError(f"{top.name}: {described(top, has_header, twice)} is asked for twice")
        return placed, has_header


Choose = Callable[[Top], Roles]


def described(top: Top, has_header: bool, place: Column) -> str:
    return f"column {quoted(top.first_row[int(place)]) if has_header else place}"
