"""From LIBSVM files or tables to rows of features."""

import contextlib
import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace

import numpy as np

from sparsa.backends.cpu.runtime.settings import thread_count
from sparsa.cli.learning.table_features import HASH_BITS, Layout, Wishes
from sparsa.errors import SparsaValueError
from sparsa.io.columns.column_roles import Roles, Top
from sparsa.io.columns.delimited import Dialect
from sparsa.io.columns.table_stream import read_pieces
from sparsa.io.libsvm.blocks import Block, Request, read_blocks
from sparsa.io.row_buffers import Rows, sort_rows
from sparsa.io.streams import open_unpacked, split_name, stored_size

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # it decides a model's columns, so model files depend on it
_TABLE_EXTENSIONS = ".csv", ".tsv", ".parquet", ".pq"
_LIBSVM_LINE = re.compile(rb"^[-+.0-9]+([ \t]+(qid|[0-9]+):[-+.:0-9eE]+)+[ \t\r]*$", re.MULTILINE)


def is_table(name: str) -> bool:
    """By its extension, unless it holds LIBSVM text all the same."""
    if split_name(name)[0] not in _TABLE_EXTENSIONS or stored_size(name) is None:
        return split_name(name)[0] in _TABLE_EXTENSIONS
    with open_unpacked(name) as stream:
        return not _LIBSVM_LINE.search(stream.peek(1))


@dataclass
class Source:
    """It reads tables if it has `wishes` or a `layout`. The first file's start turns the one into the other."""

    dialect: Dialect
    bare_ids: bool
    hash_bits: int | None
    wishes: Wishes | None = None
    layout: Layout | None = None
    spared_threads: int = 0  # that parsing leaves to training

    @property
    def _threads(self) -> int:
        return max(1, thread_count() - self.spared_threads)

    def read(
        self, names: Iterable[str], inspect: Callable[[Block], object], labels: bool = True, weights: bool = False
    ) -> Generator[Rows, None, None]:
        """Rows, with NaN for a missing label. `labels` and `weights` say whether a table must have those columns."""
        for name in names:
            is_libsvm = self.wishes is None and self.layout is None
            with contextlib.closing(self._libsvm(name) if is_libsvm else self._table(name, labels, weights)) as blocks:
                for block in blocks:
                    inspect(block)
                    yield _hashed(block.rows, self.hash_bits) if is_libsvm and self.hash_bits else block.rows

    def _libsvm(self, name: str) -> Generator[Block, None, None]:
        """Ids stay as written, so no index base is guessed."""
        header = self.dialect.header
        request = Request(
            np.dtype(np.float32), "optional", header="auto" if header is None else header, bare_ids=self.bare_ids
        )
        with contextlib.closing(read_blocks(name, request, self._threads)) as blocks:
            for block in blocks:
                rows = block.rows
                assert rows.values is not None
                if not (is_finite := np.isfinite(rows.values)).all():
                    entry = int(is_finite.argmin())
                    cause = f"the value of id {rows.ids[entry]} is {rows.values[entry]}, and a model needs finite ones"
                    raise SparsaValueError(f"{block.place_of_entry(entry)}: {cause}")
                yield block

    def _table(self, name: str, labels: bool, weights: bool) -> Generator[Block, None, None]:
        def choose(top: Top) -> Roles:
            if self.layout is None:
                assert self.wishes is not None
                self.layout = self.wishes.layout(top, self.hash_bits or HASH_BITS)
            return self.layout.roles_in(top, labels, weights)

        with contextlib.closing(
            read_pieces(name, self.dialect, choose, np.dtype(np.float32), self._threads, labels)
        ) as pieces:
            for piece in pieces:
                assert self.layout is not None
                yield Block(self.layout.rows(piece.cells.batch), 0, self.layout.columns - 1, None, piece.place_of_row)


def _hashed(rows: Rows, bits: int) -> Rows:
    ids = rows.ids.astype(np.uint64) * _GOLDEN_RATIO >> np.uint64(64 - bits)
    return sort_rows(replace(rows, ids=ids.view(np.int64)), sum_repeats=True)
