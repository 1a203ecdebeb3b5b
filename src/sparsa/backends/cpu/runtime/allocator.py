"""Aligned, pooled buffers for results and temporaries, as Loop code.

Page faults on a fresh buffer cost more than most kernels that fill it, so large buffers are kept
for reuse, up to a budget, and ask for huge pages.
"""

from __future__ import annotations

from sparsa import heuristics
from sparsa.backends.cpu.runtime.threads import atomic, wait_until_zero
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    Expression,
    Global,
    Symbol,
    call,
    cast,
    equal,
    maximum,
    not_equal,
    select,
    typed,
)
from sparsa.compiler.loop.types import ADDRESS, FLOAT64, INDEX, VOID
from sparsa.system.system_calls import SystemCalls

STATE = "sparsa_memory"
ALLOCATE = "sparsa_allocate"  # (bytes as a float64, which cannot overflow) -> address, or null if refused
RELEASE = "sparsa_release"  # (address or null)
RELEASE_CAPSULE = "sparsa_release_capsule"
RESET = "sparsa_reset_memory"  # (limit, budget)

_ALIGNMENT = 64
_HUGE_PAGE = 1 << 21
_SLOTS = 64

# Kept buffers come oldest first. The loose one is in use for a request much smaller than itself.
_LOCK, _LIMIT, _BUDGET, _LOOSE, _KEPT_BYTES, _KEPT_COUNT, _KEPT = range(7)
STATE_BYTES = 8 * (_KEPT + _SLOTS)
_BASE, _CAPACITY = -2, -1  # the words before a buffer

_state = Global(INDEX.pointer, STATE)
LIMIT = _state[_LIMIT]  # the bytes past which an allocation is refused


def _header(buffer: Expression) -> Expression:
    return cast(buffer, INDEX.pointer)


def _lock(builder: Builder) -> None:
    wait_until_zero(builder, atomic("exchange", _state, _LOCK, 1))


def _unlock(builder: Builder) -> None:
    builder.evaluate(atomic("exchange", _state, _LOCK, 0))


def _free(builder: Builder, buffer: Expression) -> None:
    builder.evaluate(call("free", VOID, cast(_header(buffer)[_BASE], ADDRESS)))


def _take(builder: Builder, slot: Expression) -> Expression:
    buffer = builder.let(_state[_KEPT + slot])
    builder.store(_state, _KEPT_COUNT, _state[_KEPT_COUNT] - 1)
    builder.store(_state, _KEPT_BYTES, _state[_KEPT_BYTES] - _header(buffer)[_CAPACITY])
    with builder.loop(slot, _state[_KEPT_COUNT]) as later:
        builder.store(_state, _KEPT + later, _state[_KEPT + later + 1])
    return buffer


def _make_room(builder: Builder, size: Expression) -> None:
    """Frees smaller buffers, oldest first, so that idle ones do not add to the peak.

    Larger ones stay, or two sizes could push each other out for ever.
    """
    slot, freed = builder.variable(0, "slot"), builder.variable(0, "freed")
    with builder.repeat((slot < _state[_KEPT_COUNT]) & (freed < size)):
        capacity = builder.let(_header(_state[_KEPT + slot])[_CAPACITY], "capacity")
        with builder.when(capacity < size):
            _free(builder, _take(builder, slot))
        builder.assign(freed, freed + select(capacity < size, capacity, 0))
        builder.assign(slot, select(capacity < size, slot, slot + 1))


def define_allocator(builder: Builder, system: SystemCalls) -> None:
    _define_allocate(builder, system)
    _define_release(builder)
    capsule, limit, budget = Symbol(ADDRESS, "capsule"), Symbol(INDEX, "limit"), Symbol(INDEX, "budget")
    with builder.function(RELEASE_CAPSULE, [capsule], exported=True):
        builder.evaluate(call(RELEASE, VOID, call("PyCapsule_GetPointer", ADDRESS, capsule, NULL)))
    with builder.function(RESET, [limit, budget], exported=True):
        for word, value in (_LOCK, 0), (_LOOSE, 0), (_KEPT_BYTES, 0), (_KEPT_COUNT, 0):
            builder.store(_state, word, value)
        builder.store(_state, _LIMIT, limit)
        builder.store(_state, _BUDGET, budget)


def _define_allocate(builder: Builder, system: SystemCalls) -> None:
    requested = Symbol(FLOAT64, "requested")
    with builder.function(ALLOCATE, [requested], ADDRESS, exported=True):
        with builder.when(requested > cast(_state[_LIMIT], FLOAT64)):
            builder.finish(NULL)
        size = builder.let(maximum(cast(requested, INDEX), 1))
        with builder.when(size >= heuristics.SMALLEST_POOLED):
            _lock(builder)
            # Failing a close fit, a huge buffer takes a looser one. Only one does at a time, which bounds the waste.
            tries = builder.let(select((size >= 2 * _HUGE_PAGE) & equal(_state[_LOOSE], 0), 2, 1), "tries")
            with builder.loop(0, tries) as slack, builder.loop(0, _state[_KEPT_COUNT]) as age:
                slot = builder.let(_state[_KEPT_COUNT] - 1 - age)  # the newest is likeliest to be in a cache
                capacity = builder.let(_header(_state[_KEPT + slot])[_CAPACITY])
                with builder.when((size <= capacity) & (capacity <= size + (size >> 1) + slack * size)):
                    reused = _take(builder, slot)
                    builder.store(_state, _LOOSE, select(slack > 0, reused, _state[_LOOSE]))
                    _unlock(builder)
                    builder.finish(cast(reused, ADDRESS))
            with builder.when(size >= 2 * _HUGE_PAGE):
                _make_room(builder, size)
            _unlock(builder)
        huge = builder.let(size >= 2 * _HUGE_PAGE)
        alignment = builder.let(select(huge, _HUGE_PAGE, _ALIGNMENT))
        capacity = builder.let((size + alignment - 1) & -alignment)
        base = builder.let(cast(call("malloc", ADDRESS, capacity + alignment + 16), INDEX))
        with builder.when(equal(base, 0)):
            builder.finish(NULL)
        buffer = builder.let(cast((base + alignment + 15) & -alignment, ADDRESS))
        with builder.when(huge):
            system.ask_for_huge_pages(builder, buffer, capacity)
        builder.store(_header(buffer), _BASE, base)
        builder.store(_header(buffer), _CAPACITY, capacity)
        builder.finish(buffer)


def _define_release(builder: Builder) -> None:
    buffer = Symbol(ADDRESS, "buffer")
    with builder.function(RELEASE, [buffer], exported=True):
        with builder.when(not_equal(buffer, NULL)):
            capacity = builder.let(_header(buffer)[_CAPACITY])
            with builder.when((capacity < heuristics.SMALLEST_POOLED) | (capacity > _state[_BUDGET])):
                _free(builder, buffer)
                builder.finish()
            _lock(builder)
            builder.store(_state, _LOOSE, select(equal(cast(buffer, INDEX), _state[_LOOSE]), 0, _state[_LOOSE]))
            with builder.repeat(
                equal(_state[_KEPT_COUNT], _SLOTS) | (_state[_KEPT_BYTES] + capacity > _state[_BUDGET])
            ):
                _free(builder, _take(builder, typed(0, INDEX)))
            builder.store(_state, _KEPT + _state[_KEPT_COUNT], cast(buffer, INDEX))
            builder.store(_state, _KEPT_COUNT, _state[_KEPT_COUNT] + 1)
            builder.store(_state, _KEPT_BYTES, _state[_KEPT_BYTES] + capacity)
            _unlock(builder)
