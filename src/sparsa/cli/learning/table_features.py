"""How a table's columns become a model's features: one for each numeric column, and a range for each other."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sparsa.errors import SparsaValueError
from sparsa.io.columns.cell_values import TableBatch
from sparsa.io.columns.column_roles import MISSING, Column, Roles, Top, described, is_number, is_text
from sparsa.io.file_errors import AmbiguousFileError
from sparsa.io.row_buffers import Rows, index_dtype
from sparsa.io.text import quoted

HASH_BITS = 22
_LABEL_NAMES = "label", "click", "target", "y"
_ID_NAME = re.compile(r"(.*[^a-z])?id")
_ROW_NAMES = re.compile(r"|unnamed: 0|__index_level_\d+__")  # as R and pandas call them
_LONG_INTEGER = re.compile(r"[0-9]{16,}")  # too long to be a measurement


@dataclass(frozen=True)
class Layout:
    """Columns go by name if the first training file has a header. It had `width` of them."""

    roles: Roles
    width: int

    @property
    def features(self) -> int:
        """Of each row. An empty number is NaN until it is scaled, and an empty category is a category."""
        return len(self.roles.numeric) + len(self.roles.categorical)

    @property
    def columns(self) -> int:
        return len(self.roles.numeric) + sum(self.roles.buckets) + len(self.roles.buckets)

    def roles_in(self, top: Top, needs_labels: bool, needs_weights: bool) -> Roles:
        roles = self.roles
        if isinstance(roles.label, str):
            has_label = needs_labels or top.places(roles.label)
            has_weight = needs_weights or (isinstance(roles.weight, str) and top.places(roles.weight))
            return replace(roles, label=roles.label if has_label else None, weight=roles.weight if has_weight else None)
        assert roles.label is not None
        if len(top.first_row) == self.width - 1 and not needs_labels:  # as Criteo's test file is
            label = roles.label
            return replace(roles.mapped(lambda place: int(place) - (int(place) > label)), label=None)
        if len(top.first_row) != self.width:
            cause = f"it has {len(top.first_row)} columns, and the first training file has {self.width}"
            raise SparsaValueError(f"{top.name}, row {top.number}: {cause}")
        return roles

    def rows(self, batch: TableBatch) -> Rows:
        count, numeric = batch.numeric.shape
        sizes = np.array([1] * numeric + [size + 1 for size in self.roles.buckets])
        starts = sizes.cumsum() - sizes
        ids = np.empty((count, self.features), index_dtype(self.columns))
        values = np.ones(ids.shape, np.float32)
        ids[:, :numeric], values[:, :numeric] = starts[:numeric], batch.numeric
        np.add(batch.ids, starts[numeric:] + 1, out=ids[:, numeric:], casting="unsafe")
        labels = np.full(count, np.nan) if batch.labels is None else batch.labels
        weights = batch.weights if self.roles.weight is None or batch.weights is not None else np.ones(count, "f4")
        return Rows(np.arange(count + 1) * self.features, ids.reshape(-1), values.reshape(-1), labels, weights=weights)


def _is_numeric(top: Top, has_header: bool, place: int) -> bool:
    if (sample := top.sample(place)) is None:
        return False
    if has_header and _ID_NAME.fullmatch(top.first_row[place].strip().casefold()):
        return False
    cells = {cell.strip() for cell in [*sample, *[top.first_row[place]] * (not has_header)]} - set(MISSING)
    texts = sorted(cell for cell in cells if not is_number(cell))
    if texts and 2 * len(texts) < len(cells):
        found = f"{described(top, has_header, place)} holds mostly numbers, but also {quoted(texts[0])}"
        raise AmbiguousFileError(f"{top.name}: {found}; mend that cell, or name the column in --categorical")
    return bool(cells) and not texts and not any(map(_LONG_INTEGER.fullmatch, cells))


@dataclass(frozen=True)
class Wishes:
    """The columns that the options name. None is an option that was left out."""

    label: Column | None = None
    weight: Column | None = None
    numeric: Sequence[Column] | None = None
    categorical: Sequence[Column] | None = None
    ignore: Sequence[Column] | None = None

    def _label(self, top: Top) -> Column:
        found = [name for name in _LABEL_NAMES if top.header is not False and top.places(name)]
        if self.label is None and len(found) != 1:
            raise AmbiguousFileError(f"{top.name}: nothing shows which column holds the label; name it with --label")
        return found[0] if self.label is None else self.label

    def layout(self, top: Top, hash_bits: int) -> Layout:
        named = Roles(self._label(top), self.weight, tuple(self.numeric or ()), tuple(self.categorical or ()), ())
        roles, has_header = named.placed(top, self.ignore or ())
        names = [name.strip().casefold() for name in top.first_row]
        taken = {*roles.numbers, *roles.categorical, *(top.place(column, has_header) for column in self.ignore or ())}
        rest = [p for p, name in enumerate(names) if p not in taken and not (has_header and _ROW_NAMES.fullmatch(name))]
        numeric = [place for place in rest if self.numeric is None and _is_numeric(top, has_header, place)]
        if self._guesses_header(top, named) and has_header and not all(is_text(names[place]) for place in numeric):
            cause = f"the label {quoted(top.first_row[int(roles.numbers[0])])} is not a number"
            raise AmbiguousFileError(f"{top.name}, row {top.number}: {cause}; if this row holds names, pass --header")
        is_complete = self.numeric is not None and self.categorical is not None
        categorical = [*roles.categorical, *(place for place in rest if place not in numeric and not is_complete)]
        numeric += map(int, roles.numeric)
        if not numeric and not categorical:
            raise SparsaValueError(f"{top.name}: it has no column to learn from")
        size = (2**hash_bits - len(numeric)) // max(1, len(categorical)) - 1  # one more is for the empty cell
        if categorical and size < 1:
            raise SparsaValueError(f"--hash-bits {hash_bits} is too few for {len(numeric) + len(categorical)} columns")
        roles = Roles(
            roles.label, roles.weight, (*sorted(numeric),), (*sorted(categorical),), (size,) * len(categorical)
        )
        if has_header and all(names.count(names[int(place)]) == 1 for place in (*roles.numbers, *categorical)):
            roles = roles.mapped(lambda place: names[int(place)])
        return Layout(roles, len(names))

    def _guesses_header(self, top: Top, named: Roles) -> bool:
        columns = *named.numbers, *named.categorical, *(self.ignore or ())
        return top.header is None and not any(isinstance(column, str) for column in columns)
