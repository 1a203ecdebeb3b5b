"""Replaces runs of strided gathers and scatters by consecutive loads and stores, and a transpose in registers.

Vector accesses with one stride, whose starts are neighbours, cover a small matrix column by column.
Its rows are consecutive in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sparsa import heuristics
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import Constant, Expression, Load, Operation, Sum, cast, known, shuffle
from sparsa.compiler.loop.statements import Block, For, If, Let, Statement, Store
from sparsa.compiler.loop.types import BOOL


def transpose_runs(block: Block) -> Block:
    """The block is vectorized. It must not read or write what it has written, or index by variables."""
    inner: list[Statement] = []
    for statement in block:
        if isinstance(statement, If):
            statement = If(statement.condition, transpose_runs(statement.body), transpose_runs(statement.otherwise))
        elif isinstance(statement, For):
            statement = replace(statement, body=transpose_runs(statement.body))
        inner.append(statement)
    replaced: dict[int, list[Statement]] = {}
    for run in _runs(inner):
        builder, members = Builder(), [inner[place] for place in run]
        replaced.update((place, []) for place in run)
        # Loads move up to the first of them, and stores down to the last.
        if isinstance(members[0], Store):
            with builder.capture(replaced[max(run)].extend):
                _store_rows(builder, [member for member in members if isinstance(member, Store)])
        else:
            with builder.capture(replaced[min(run)].extend):
                _load_rows(builder, [member for member in members if isinstance(member, Let)])
    return tuple(new for place, statement in enumerate(inner) for new in replaced.get(place, (statement,)))


def _access(statement: Statement) -> Load | Store | None:
    value = statement.value if isinstance(statement, Let) and not statement.variable else statement
    if isinstance(value, Operation) and value.name == "cast":
        value = value.operands[0]
    return value if isinstance(value, Load | Store) else None


def _start_and_stride(access: Load | Store) -> tuple[Expression, Expression]:
    assert isinstance(access.index, Operation)
    start, stride = access.index.operands
    return start, stride


def _is_power_of_two(number: int) -> bool:
    return number & number - 1 == 0


def _runs(block: Sequence[Statement]) -> Iterator[list[int]]:
    """The places of the statements in each run, in the order of their starts.

    Its length is a power of two, unless its rows touch.
    """
    groups: dict[tuple[type, Expression, Expression, Expression, int], dict[int, int]] = {}
    for place, statement in enumerate(block):
        access = _access(statement)
        if access is not None and isinstance(access.index, Operation) and access.index.name == "strided":
            lanes, (start, stride) = access.index.type.lanes, _start_and_stride(access)
            if isinstance(access.mask, Constant) and access.mask.value and _is_power_of_two(lanes):
                offset = start.offset if isinstance(start, Sum) else known(start) or 0
                key = type(access), access.pointer, start - offset, stride, lanes
                groups.setdefault(key, {}).setdefault(offset, place)
    for (*_, stride, lanes), places in groups.items():
        while places:
            first, length, step = min(places), 1, known(stride) or lanes
            while length < heuristics.LONGEST_TRANSPOSED_RUN and all(
                first + n in places for n in range(length, 2 * length)
            ):
                length *= 2
            if length < step < lanes and all(first + n in places for n in range(step)):
                length = step
            run = [places.pop(first + number) for number in range(length)]
            if length > 1:
                yield run


def _transposed(builder: Builder, vectors: Sequence[Expression], length: int) -> list[Expression]:
    """The columns of a matrix with these rows, laid end to end and cut into vectors of this length."""
    lanes, half = vectors[0].type.lanes, len(vectors) // 2
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    for _ in range(half.bit_length()):  # each perfect shuffle rotates the bits of an element's number by one
        pairs = zip(vectors[:half], vectors[half:])
        vectors = [builder.let(shuffle(*pair, side)) for pair in pairs for side in (zipped[:lanes], zipped[lanes:])]
    return _recut(builder, vectors, length)


def _recut(builder: Builder, vectors: Sequence[Expression], length: int) -> list[Expression]:
    while (lanes := vectors[0].type.lanes) < length:
        vectors = [builder.let(shuffle(*pair, range(2 * lanes))) for pair in zip(vectors[::2], vectors[1::2])]
    starts = range(0, lanes, length)
    return [builder.let(shuffle(vector, vector, range(n, n + length))) for vector in vectors for n in starts]


def _load_rows(builder: Builder, run: Sequence[Let]) -> None:
    first = _access(run[0])
    assert isinstance(first, Load)
    (start, stride), count, lanes = _start_and_stride(first), len(run), first.type.lanes
    if known(stride) == count < lanes:
        whole = Load(first.type.vector(count * lanes), first.pointer, start, Constant(BOOL.vector(count * lanes), True))
        rows_in_line = builder.let(whole, "rows")
        for number, let in enumerate(run):
            column = shuffle(rows_in_line, rows_in_line, range(number, count * lanes, count))
            builder.emit(Let(let.symbol, cast(column, let.symbol.type)))
        return
    everywhere = Constant(BOOL.vector(count), True)
    rows = [
        builder.let(Load(first.type.vector(count), first.pointer, start + stride * lane, everywhere), "row")
        for lane in range(lanes)
    ]
    if count < lanes:  # short rows are joined first, so that the shuffles work on whole vectors
        columns = _recut(builder, rows, lanes)
        for _ in range(count.bit_length() - 1):
            pairs = list(zip(columns[::2], columns[1::2]))
            columns = [builder.let(shuffle(*pair, range(side, 2 * lanes, 2))) for side in (0, 1) for pair in pairs]
    else:
        columns = _transposed(builder, rows, lanes)
    builder.emit(*(Let(let.symbol, cast(column, let.symbol.type)) for let, column in zip(run, columns)))


def _store_rows(builder: Builder, run: Sequence[Store]) -> None:
    (start, stride), count, lanes = _start_and_stride(run[0]), len(run), run[0].value.type.lanes
    length = count * lanes if known(stride) == count else count  # rows that touch are stored as one
    everywhere = Constant(BOOL.vector(length), True)
    columns = [builder.let(store.value) for store in run]
    if _is_power_of_two(count):
        rows = _transposed(builder, columns, length)
    else:
        width = lanes << count.bit_length()
        (joined,) = _recut(builder, (columns * 2)[: width // lanes], width)
        rows = [shuffle(joined, joined, (n % count * lanes + n // count for n in range(length)))]
    for number, row in enumerate(rows):
        builder.emit(Store(run[0].pointer, start + stride * number, row, everywhere))
