"""Reads and hashes rows in one native pass, if they hold no quote, and each number is written as one or left out.

Click logs are like that. PyArrow, which copies each cell before it can be hashed, takes all other rows and every error.
"""

import numpy as np

from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import ZERO, Constant, Expression, as_index, cast, equal, not_equal, splat
from sparsa.compiler.loop.types import FLOAT64, UINT8
from sparsa.io.columns.category_hash import category_id
from sparsa.io.columns.column_roles import Roles
from sparsa.io.scanner import PADDING, Scanner, count_lines, powers_of_ten

_NUMBER, _UNREAD = -1, 0  # in place of a column's number of buckets


@Routine
def _split(
    builder: Builder,
    text: routine.Array,
    rows: Expression,
    delimiter: Expression,
    buckets: routine.Array,
    slots: routine.Array,
    powers: routine.Array,
    numbers: routine.Array,
    ids: routine.Array,
) -> Expression:
    """Returns whether it failed. `slots` has each column's place in a row of `numbers` or of `ids`."""
    scanner, mark = Scanner(builder, text.data, ZERO, powers.data), builder.let(cast(delimiter, UINT8), "mark")

    def ends_cell(letters: Expression) -> Expression:
        return equal(letters, splat(mark, letters.type.lanes)) | equal(letters, ord("\n"))

    number_width, id_width = (builder.let(array.length // rows, "width") for array in (numbers, ids))
    with builder.loop(0, rows) as row:
        with builder.loop(0, buckets.length) as column:
            start = builder.let(scanner.cursor, "start")
            end = scanner.find(ends_cell)
            scanner.fail_if(not_equal(equal(text.data[end], ord("\n")), equal(column, buckets.length - 1)))
            size, slot = builder.let(buckets.data[column], "size"), builder.let(as_index(slots.data[column]), "slot")
            with builder.when(size > 0):
                builder.store(ids.data, row * id_width + slot, category_id(builder, text.data, start, end, size))
            with builder.when(equal(size, _NUMBER)):
                number = builder.variable(Constant(FLOAT64, np.nan), "number")
                with builder.when(start < end):
                    builder.assign(number, scanner.real_number())
                    scanner.fail_if(not_equal(scanner.cursor, end))
                builder.store(numbers.data, row * number_width + slot, number)
            builder.leave(scanner.failed)
            builder.assign(scanner.cursor, end + 1)
        builder.leave(scanner.failed)
    return as_index(scanner.failed)


def read_plain_rows(text: bytes, delimiter: str, width: int, roles: Roles) -> tuple[Array, Array] | None:
    """The columns `roles.numbers` and the categories' ids, or None if a row is not plain. `roles` go by number."""
    if b'"' in text:
        return None
    buckets, slots = np.full(width, _UNREAD), np.zeros(width, np.int64)
    for columns, sizes in (roles.numbers, _NUMBER), (roles.categorical, roles.buckets):
        places = np.array(columns, np.int64)
        buckets[places], slots[places] = sizes, np.arange(len(places))
    letters = np.frombuffer(text + PADDING, np.uint8)
    rows = count_lines(letters)
    if not 0 < rows * width <= len(text):  # each cell takes a byte, so some row is short
        return None
    numbers, ids = np.empty((rows, len(roles.numbers))), np.empty((rows, len(roles.categorical)), np.int64)
    results = numbers.reshape(-1), ids.reshape(-1)
    return None if _split(letters, rows, ord(delimiter), buckets, slots, powers_of_ten(), *results) else (numbers, ids)
