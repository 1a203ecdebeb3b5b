"""Lowers equal nests once, as in the layers of a model. The later ones call the first one's kernels."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from sparsa import heuristics
from sparsa.compiler.formats.format import Composite, Format
from sparsa.compiler.loop.loop_expressions import Expression, Symbol
from sparsa.compiler.loop.statements import Block, defined_by, walk
from sparsa.compiler.loop.types import Type
from sparsa.compiler.lower.frame import Buffer, Frame
from sparsa.compiler.notation.expressions import Index, Operand, Structure
from sparsa.compiler.notation.sizes import Size
from sparsa.compiler.schedule.nest import Loop
from sparsa.compiler.schedule.provenance import Variable
from sparsa.compiler.schedule.sequence import Nest, Scheduled

# The fields that no code depends on. Every other is compared, so a new one cannot be forgotten.
_IGNORED: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((Symbol, Index, Variable, Loop), ("name",)),
    Operand: ("name", "pattern_owner"),
    Structure: ("density",),
    Scheduled: ("schedules", "alone"),
}
_PLAIN = type(None), str, int, Type, np.dtype
_PRINTED = float, complex, np.generic, Format, Composite  # whose `==` is too lenient, as between 0.0 and -0.0
_CONTAINERS = tuple, list, set, frozenset, dict


@functools.cache
def _compared(kind: type) -> list[str] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    ignored = [name for base, names in _IGNORED.items() if issubclass(kind, base) for name in names]
    return [field.name for field in dataclasses.fields(kind) if field.name not in ignored]


def _describe(frame: Frame, *roots: object) -> tuple[Hashable, list[Any]]:
    """A key for all that can be reached from these and from their buffers, and the objects that it numbers."""
    key: list[Hashable] = []
    numbered: dict[int, tuple[int, Any]] = {}
    pending: list[Any] = list(roots)
    while pending:
        thing = pending.pop()
        kind: Any = type(thing)
        key.append(kind)
        if isinstance(thing, _PLAIN):
            key.append(thing)
        elif isinstance(thing, _PRINTED):
            key.append(str(thing))
        elif isinstance(thing, _CONTAINERS):
            key.append(len(thing))
            pending += thing.items() if isinstance(thing, dict) else thing
        elif (fields := _compared(kind)) is not None and kind.__hash__ is not object.__hash__:
            pending += [getattr(thing, name) for name in fields]
        elif (identity := id(thing := thing.root if kind is Size else thing)) in numbered:
            key.append(numbered[identity][0])
        else:
            key.append(-1)
            numbered[identity] = len(numbered), thing
            if kind is Size:
                pending += thing.constant, frame.sizes.get(thing)
            elif fields is None:
                key.append(identity)
            else:
                pending += [getattr(thing, name) for name in fields]
                pending += [frame.buffers.get(thing)] * (kind is Operand)
    return tuple(key), [thing for _, thing in numbered.values()]


def _copy(thing: Any, symbols: dict[Symbol, Symbol]) -> Any:
    """Loop code or a buffer, with its symbols replaced. One that has no replacement yet gets a new one."""
    if isinstance(thing, Symbol):
        return symbols[thing] if thing in symbols else symbols.setdefault(thing, dataclasses.replace(thing))
    if isinstance(thing, dict):
        return {key: _copy(value, symbols) for key, value in thing.items()}
    if isinstance(thing, tuple) and not isinstance(thing, Type):
        parts = [_copy(part, symbols) for part in thing]
        return getattr(thing, "_make", tuple)(parts)
    fields = _compared(type(thing))  # type: ignore[arg-type]
    return thing if fields is None else type(thing)(*[_copy(getattr(thing, name), symbols) for name in fields])


class _Lowered(NamedTuple):
    """What a nest added to the program's function, and to its frame."""

    block: Block
    buffers: tuple[Buffer, ...]  # of its results that are not private
    owned: tuple[Expression, ...]


class RepeatedNests:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._count = frame, 0
        self._known: dict[Hashable, tuple[list[Any], _Lowered]] = {}

    def lower(self, nest: Nest, emit: Callable[[], None], *settings: object) -> None:
        """`emit` may depend on the nest, on what the frame holds for it, and on the `settings`."""
        frame, self._count = self._frame, self._count + 1
        if self._count <= heuristics.NESTS_BEFORE_COMPARING:
            emit()
            return
        state = [own for name, own in vars(frame).items() if isinstance(own, Expression | int) and name[0] != "_"]
        key, things = _describe(frame, nest, frame.status.words, state, settings)
        results = [result for result in nest.results if result not in nest.private]  # those end with their kernel
        if key in self._known:
            earlier, lowered = self._known[key]
            lowered = _copy(lowered, {old: new for old, new in zip(earlier, things) if isinstance(old, Symbol)})
            frame.builder.emit(*lowered.block)
            frame.buffers.update(zip(results, lowered.buffers))
            frame.owned += lowered.owned
            return
        blocks, before = list[Block](), list(frame.owned)
        with frame.builder.capture(blocks.append):
            emit()
        frame.builder.emit(*blocks[0])
        buffers = tuple(frame.buffers[result] for result in results)
        lowered = _Lowered(blocks[0], buffers, tuple(frame.owned[len(before) :]))
        _copy(lowered, mentioned := dict[Symbol, Symbol]())
        described = {*(own for own in things if isinstance(own, Symbol)), *map(defined_by, walk(lowered.block))}
        if described.issuperset(mentioned) and frame.owned[: len(before)] == before:
            self._known[key] = things, lowered
