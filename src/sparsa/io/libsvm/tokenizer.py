"""From lines of text to arrays. Native code reads all it can, and hands each other line to `parse_line`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    FALSE,
    Constant,
    Expression,
    Symbol,
    as_index,
    cast,
    equal,
    not_equal,
    select,
)
from sparsa.compiler.loop.types import FLOAT64, INT64
from sparsa.errors import SparsaValueError
from sparsa.io.libsvm.lines import NO_FIELD, NO_QUERY, parse_line
from sparsa.io.scanner import PADDING, Scanner, powers_of_ten
from sparsa.io.text import ERROR_VALUES

_ROWS, _LABELS, _ENTRIES, _BARE, _UNORDERED = _COUNTS = range(5)
_START, _QUERY, _LABEL_END, _ENTRY_END = _ROW_WORDS = range(4)


class Tokens(NamedTuple):
    """What some lines hold, as it is written. The arrays last until the tokenizer's next use."""

    starts: Array  # of each row's line in the text
    queries: Array
    label_ends: Array
    entry_ends: Array
    labels: Array
    fields: Array | None
    ids: Array
    values: Array
    bare: int  # how many ids have no value
    is_ordered: bool  # whether each row's ids are known to rise


def _read_labels(scanner: Scanner, labels: Expression, count: Symbol) -> None:
    """A first word with a colon in it is a feature, of a row that has no labels."""
    builder = scanner.builder
    start, first = builder.let(scanner.cursor), builder.let(count)
    with builder.repeat(~scanner.at("q") | (count > first)):
        label = scanner.real_number()
        builder.leave(scanner.failed)
        with builder.when(scanner.at(":") & equal(count, first)):
            builder.assign(scanner.cursor, start)
            builder.leave()
        builder.store(labels, count, label)
        builder.assign(count, count + 1)
        scanner.fail_if(~scanner.at(" \t\n,"))
        builder.leave(~scanner.take(","))
        scanner.skip_blanks()


def _read_query(scanner: Scanner) -> Expression:
    builder = scanner.builder
    query = builder.variable(Constant(INT64, NO_QUERY), "query")
    scanner.skip_blanks()
    with builder.when(scanner.at_word(b"qid:")):
        scanner.advance(4)
        builder.assign(query, cast(scanner.whole_number(), INT64))
        scanner.fail_if(~scanner.at(" \t\n"))
    return query


def _read_feature(scanner: Scanner, bare: Symbol) -> tuple[Expression, Expression, Expression]:
    """Gives a field, an id and a value. The id of padding is -1."""
    builder = scanner.builder
    field, id = builder.variable(NO_FIELD, "field"), builder.variable(0, "id")
    value = builder.variable(Constant(FLOAT64, 1.0), "value")
    with builder.repeat():
        with builder.when(scanner.at("-")):
            builder.assign(id, -1)
            has_zero = builder.let(scanner.at_word(b"-1:0"))
            scanner.fail_if(~scanner.at_word(b"-1") | (not_equal(field, NO_FIELD) & ~has_zero))
            builder.leave(scanner.failed)
            scanner.advance(select(has_zero, 3, 2))
            with builder.when(has_zero):
                scanner.fail_if(not_equal(scanner.real_number(), 0.0))
            builder.leave()
        builder.assign(id, scanner.whole_number())
        with builder.when(~scanner.take(":")):
            scanner.fail_if(not_equal(field, NO_FIELD))
            builder.assign(bare, bare + 1)
            builder.leave()
        with builder.when(scanner.at_word(b"1 ")):  # the value of nearly every feature in a file of categories
            builder.assign(value, 1.0)
            scanner.advance(1)
            builder.leave()
        start = builder.let(scanner.cursor)
        builder.assign(value, scanner.real_number())
        builder.leave(~scanner.at(":") | not_equal(field, NO_FIELD) | scanner.failed)
        # A second colon shows that those were a field and an id.
        builder.assign(field, id)
        builder.assign(scanner.cursor, start)
    return field, id, value


@Routine
def _tokenize(
    builder: Builder,
    text: routine.Array,
    start: Expression,
    powers: routine.Array,
    counts: routine.Array,
    rows: routine.Array,
    labels: routine.Array,
    fields: routine.Array | None,
    ids: routine.Array,
    values: routine.Array,
) -> Expression:
    """Reads lines from `start` on, adding to `counts`. Returns the start of the first line that it leaves."""
    scanner = Scanner(builder, text.data, start, powers.data)
    totals = [builder.variable(as_index(counts.data[word]), "total") for word in _COUNTS]
    line_start = builder.variable(start, "line_start")
    with builder.repeat(line_start < text.length - len(PADDING)):
        scanner.skip_blanks()
        with builder.when(~scanner.at("\n#")):
            _read_labels(scanner, labels.data, totals[_LABELS])
            query, previous = _read_query(scanner), builder.variable(-1, "previous")
            scanner.skip_blanks()
            with builder.repeat(~scanner.failed & ~scanner.at("\n#")):
                # Finding the end first lets the processor start on the next feature while it converts this one.
                end = scanner.token_end()
                field, id, value = _read_feature(scanner, totals[_BARE])
                scanner.fail_if(not_equal(scanner.cursor, end))
                builder.assign(scanner.cursor, end)
                with builder.when(~scanner.failed & (id >= 0)):
                    if fields is not None:
                        builder.store(fields.data, totals[_ENTRIES], cast(field, INT64))
                    builder.store(ids.data, totals[_ENTRIES], cast(id, INT64))
                    builder.store(values.data, totals[_ENTRIES], value)
                    builder.assign(totals[_ENTRIES], totals[_ENTRIES] + 1)
                    builder.assign(totals[_UNORDERED], totals[_UNORDERED] | as_index(id <= previous))
                    builder.assign(previous, id)
                scanner.skip_blanks()
            row = {_START: line_start, _QUERY: query, _LABEL_END: totals[_LABELS], _ENTRY_END: totals[_ENTRIES]}
            for word, content in row.items():
                builder.store(rows.data, len(_ROW_WORDS) * totals[_ROWS] + word, cast(content, INT64))
            builder.assign(totals[_ROWS], totals[_ROWS] + 1)
        with builder.when(scanner.at("#")):
            is_error_value = FALSE
            for error_value in ERROR_VALUES:
                is_error_value |= scanner.at_word(b"#" + error_value)
            scanner.fail_if(is_error_value)
        builder.leave(scanner.failed)
        scanner.skip_line()
        builder.assign(line_start, scanner.cursor)
        for word in _COUNTS:
            builder.store(counts.data, word, cast(totals[word], INT64))
    return line_start


class Tokenizer:
    """Keeps its arrays from one text to the next, since fresh ones cost a page fault for each 4 KiB."""

    def __init__(self, with_fields: bool = False) -> None:
        self._with_fields = with_fields
        self._allocate(0)

    def _allocate(self, words: int) -> None:
        self._rows: np.ndarray[Any, Any] = np.empty((words, len(_ROW_WORDS)), np.int64)
        self._labels, self._values = np.empty(words), np.empty(words)
        self._ids = np.empty(words, np.int64)
        self._fields = np.empty(words, np.int64) if self._with_fields else None

    def read(self, text: bytes, place: Callable[[int], str]) -> Tokens:
        """Reads lines that end in a newline and `PADDING`. `place` names the line at an offset, for an error."""
        assert text.endswith(b"\n" + PADDING)
        # Each row, label and entry takes at least one byte and a separator. Only the pages in use take memory.
        if len(self._ids) <= len(text) // 2:
            self._allocate(len(text) * 5 // 8)
        counts, letters, start = np.zeros(len(_COUNTS), np.int64), np.frombuffer(text, np.uint8), 0
        arrays = powers_of_ten(), counts, self._rows.reshape(-1), self._labels, self._fields, self._ids, self._values
        while (start := _tokenize(letters, start, *arrays)) < len(text) - len(PADDING):
            end = text.index(b"\n", start)
            try:
                self._add_line(text[start:end], start, counts)
            except ValueError as error:
                raise SparsaValueError(f"{place(start)}: {error}") from None
            start = end + 1
        rows, labels, entries, bare, unordered = counts.tolist()
        starts, queries, label_ends, entry_ends = self._rows[:rows].T
        fields = None if self._fields is None else self._fields[:entries]
        contents = self._labels[:labels], fields, self._ids[:entries], self._values[:entries]
        return Tokens(starts, queries, label_ends, entry_ends, *contents, bare, not unordered)

    def _add_line(self, line: bytes, start: int, counts: Array) -> None:
        if (example := parse_line(line)) is None:
            return
        labels = slice(counts[_LABELS], counts[_LABELS] + len(example.labels))
        entries = slice(counts[_ENTRIES], counts[_ENTRIES] + len(example.ids))
        self._labels[labels], self._ids[entries], self._values[entries] = example.labels, example.ids, example.values
        if self._fields is not None:
            self._fields[entries] = example.fields
        self._rows[counts[_ROWS]] = start, example.query, labels.stop, entries.stop
        counts[_LABELS], counts[_ENTRIES], counts[_UNORDERED] = labels.stop, entries.stop, 1
        counts[_ROWS] += 1
        counts[_BARE] += example.bare
