"""Lowers a `Rolled` loop. What differs between its members goes in and out through a table of words on the stack."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from sparsa import heuristics
from sparsa.backends.cpu.runtime.failures import STATUS_WORDS, Status
from sparsa.backends.cpu.runtime.threads import count_tasks, even_share
from sparsa.compiler.graph.grouping import Bags
from sparsa.compiler.graph.indirect import BoundsCheck
from sparsa.compiler.graph.nodes import Compute
from sparsa.compiler.graph.passes.rolling import Member, Rolled
from sparsa.compiler.loop.loop_expressions import (
    TRUE,
    ZERO,
    Constant,
    Expression,
    as_index,
    cast,
    equal,
    linear,
    maximum,
    offset,
    product,
    select,
)
from sparsa.compiler.loop.statements import Statement
from sparsa.compiler.loop.types import INDEX
from sparsa.compiler.lower.binding import Binder
from sparsa.compiler.lower.frame import Frame, Positions

_Change = Callable[[tuple[Expression, ...]], Expression]


def _mapped(change: _Change, *alike: Any) -> Any:
    """Maps over buffers or sizes of one structure. `change` takes the words that they all have in one place."""
    first = alike[0]
    if isinstance(first, Mapping):
        return {key: _mapped(change, *(own[key] for own in alike)) for key in first}
    if isinstance(first, tuple):
        return tuple.__new__(type(first), [_mapped(change, *parts) for parts in zip(*alike, strict=True)])
    return first if first is None or isinstance(first, Positions) else change(alike)


def _cycles(frame: Frame, loop: Rolled, member: Member) -> Expression:
    """Roughly, for one turn: by the points of a node's dense loops, or else by the entries or ids that it reads."""
    sizes, operands = dict(zip(loop.own.sizes, member.sizes)), dict(zip(loop.own.operands, member.operands))
    cycles = ZERO
    for node in loop.body.nodes:
        if isinstance(node, Compute | BoundsCheck) and not any(operand.is_sparse for operand in node.operands):
            cycles += product(frame.size(sizes[index.extent.root]) for index in node.indices)
            continue
        read = [operands[own] for own in node.operands if own in operands and own not in node.writes]
        entries = [own for own in read if own.is_sparse or own.dtype.kind in "iu"]
        cycles += sum(map(frame.value_count, entries), ZERO) * heuristics.ROW_STEP_CYCLES
        if node.writes and node is loop.body.nodes[0] and not entries:  # a pass over a whole table
            cycles += frame.value_count(operands[node.writes[0]])
    return cycles


def _count_tasks(frame: Frame, loop: Rolled) -> Expression:
    """One for each member, whose kernels then run on one thread.

    If that would leave threads idle, the members take turns instead, and each kernel shares out its own work.
    """
    builder, count = frame.builder, len(loop.members)
    works = [_cycles(frame, loop, member) for member in loop.members]
    total = builder.let(linear((work, 1) for work in works), "total")
    largest = functools.reduce(lambda one, other: builder.let(maximum(one, other), "largest"), dict.fromkeys(works))
    team = builder.let(count_tasks(total, total, 1), "team")
    return builder.let(select((team > 1) & (team * largest <= total), as_index(count), 1), "tasks")


@contextmanager
def _own_status(frame: Frame, statuses: Expression | None, turn: Expression) -> Iterator[None]:
    """Gives a turn its own row of the `statuses`, if there are any."""
    shared = frame.status
    if statuses is not None:
        frame.status = Status(frame.builder, frame.builder.let(offset(statuses, turn * STATUS_WORDS), "status"))
        frame.builder.store(frame.status.words, 0, shared.words[0])
    yield
    frame.status = shared


def run_rolled(binder: Binder, loop: Rolled, run_body: Callable[[], None]) -> None:
    frame, builder, own, members = binder.frame, binder.frame.builder, loop.own, loop.members
    known = [frame.knows(size) for size in members[0].sizes]  # that of a pattern which the body builds is not

    def arguments(member: Member) -> tuple[Any, ...]:
        sizes = map(frame.size, itertools.compress(member.sizes, known))
        return tuple(frame.buffers[operand] for operand in member.operands), tuple(sizes)

    columns: dict[tuple[Expression, ...], Expression] = {}  # for the words that differ, each member's in turn

    def tabulate(words: tuple[Expression, ...]) -> Expression:
        if len(set(words)) > 1 and words not in columns:
            columns[words] = builder.local(INDEX, len(members), "words")
            for number, word in enumerate(words):
                builder.store(columns[words], number, cast(word, INDEX))
        return words[0]

    given, tasks = [*map(arguments, members)], _count_tasks(frame, loop)
    _mapped(tabulate, *given)
    outside, before = list(frame.owned), dict(frame.buffers)
    loaded: dict[tuple[Expression, ...], Expression] = {}
    passed: dict[int, Sequence[Expression]] = {}  # for a word of the body, by its id, that of each member
    stored: dict[int, tuple[Expression, Expression]] = {}
    body, declarations = list[Statement](), list[Statement]()
    # Members that check their input fail apart, so that the error is the first one's, whichever thread is quickest.
    checks = any(isinstance(node, BoundsCheck | Bags) for node in loop.body.nodes)
    statuses = builder.local(INDEX, len(members) * STATUS_WORDS, "statuses") if checks else None

    with builder.capture(body.extend), builder.parallel(tasks) as task, binder.without_rules():
        start, stop = (even_share(as_index(len(members)), number, tasks) for number in (task, task + 1))
        with builder.loop(start, stop, name="member") as turn, _own_status(frame, statuses, turn):

            def load(words: tuple[Expression, ...]) -> Expression:
                if words in columns and words not in loaded:
                    loaded[words] = builder.let(cast(columns[words][turn], words[0].type), "own")
                passed[id(word := loaded.get(words, words[0]))] = words
                return word

            def store(words: Sequence[Expression]) -> Expression:
                if not (id(word := words[0]) in passed or id(word) in stored or isinstance(word, Constant)):
                    with builder.capture(declarations.extend):
                        stored[id(word)] = word, builder.local(INDEX, len(members), "words")
                    builder.store(stored[id(word)][1], turn, cast(word, INDEX))
                return word

            buffers, sizes = _mapped(load, *given)
            frame.buffers.update(zip(own.operands, buffers))
            frame.sizes.update(zip((size.root for size in itertools.compress(own.sizes, known)), sizes))
            frame.may_share, frame.turns = equal(tasks, 1), len(members)
            run_body()
            frame.may_share, frame.turns = TRUE, 1
            results = _mapped(store, tuple(frame.buffers[result] for result in own.results))
    builder.emit(*declarations, *body)
    if statuses is not None:
        with builder.loop(0, len(members), name="member") as turn:
            frame.status.adopt(builder.let(offset(statuses, turn * STATUS_WORDS), "status"))

    allocated, frame.owned, frame.buffers = frame.owned[len(outside) :], outside, before
    for number, member in enumerate(members):
        words = {key: builder.let(cast(column[number], word.type), "own") for key, (word, column) in stored.items()}
        words |= {key: own[number] for key, own in passed.items()}
        frame.buffers.update(zip(member.results, _mapped(lambda own: words.get(id(own[0]), own[0]), results)))  # noqa: B023
        frame.owned += (words[id(buffer)] for buffer in allocated)
