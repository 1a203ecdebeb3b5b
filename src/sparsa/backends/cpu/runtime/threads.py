"""The thread pool, as Loop code.

A job is a function and a number of tasks. Each thread starts on its own run of tasks, so the same
rows meet the same core's cache on every call, and then steals from the others. The caller works too,
and never waits for a worker that has not joined. One job runs at a time: a second caller runs its
tasks by itself. Which thread runs a task never affects a result.

Two pools that spin would fight for the cores, so a host's OpenMP team can stand in for the workers.
"""

from __future__ import annotations

from sparsa import heuristics
from sparsa.backends.cpu.runtime.settings import MAXIMUM_THREADS
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    Call,
    Expression,
    Global,
    Operation,
    Symbol,
    Value,
    call,
    cast,
    equal,
    maximum,
    minimum,
    not_equal,
    offset,
    typed,
)
from sparsa.compiler.loop.outline import RUN_TASKS
from sparsa.compiler.loop.types import ADDRESS, INDEX, INT32, VOID
from sparsa.system.system_calls import SystemCalls

STATE = "sparsa_threads"
COUNT_TASKS = "sparsa_count_tasks"
YIELD, CLOCK = "sparsa_yield", "sparsa_nanoseconds"  # so that a program's code is the same on every system
RESET = "sparsa_reset_threads"  # (threads, grain, the nanoseconds that an idle worker spins)
JOIN_HOST = (
    "sparsa_join_host"  # (GOMP_parallel, omp_get_thread_num, omp_get_max_threads, whether a smaller team will do)
)


# The state is 64-bit words. Those that different threads write lie 128 bytes apart.
_LINE = 16
_THREADS, _GRAIN, _SPIN, _HOST_PARALLEL, _HOST_MEMBER, _HOST_SIZE, _HOST_LIMITS = range(7)
_BUSY, _STARTED = _LINE, _LINE + 1
_EPOCH, _FUNCTION, _CLOSURE, _COUNT, _TEAM = range(2 * _LINE, 2 * _LINE + 5)  # the epoch is odd while a job is open
_ACTIVE, _SLEEPERS, _MUTEX, _CONDITION, _CURSORS = range(3 * _LINE, 8 * _LINE, _LINE)
GRAIN_OFFSET = 8 * _GRAIN
STATE_BYTES = 8 * (_CURSORS + MAXIMUM_THREADS * _LINE)

_state = Global(INDEX.pointer, STATE)
_mutex, _condition = offset(_state, _MUTEX), offset(_state, _CONDITION)


def count_tasks(work: Expression, limit: Expression, per_thread: Value) -> Expression:
    """How many tasks to cut this much work into: one if it is small, and at most `limit`."""
    return call(COUNT_TASKS, INDEX, work, limit, per_thread)


def team_size() -> Expression:
    """How many threads share ample work."""
    return count_tasks(typed(2**61, INDEX), typed(MAXIMUM_THREADS, INDEX), 1)


def even_share(extent: Expression, task: Expression, tasks: Expression) -> Expression:
    """`extent * task // tasks`, without overflow."""
    return extent // tasks * task + extent % tasks * task // tasks


def atomic(name: str, words: Expression, word: Value, *operands: Value) -> Expression:
    return Operation(INDEX, f"atomic_{name}", (offset(words, word), *(typed(value, INDEX) for value in operands)))


def wait_until_zero(builder: Builder, probe: Expression) -> None:
    """Spins at first. Later it yields, since the awaited thread may need this core."""
    spins = builder.variable(0)
    with builder.repeat(not_equal(probe, 0)):
        builder.assign(spins, spins + 1)
        builder.branch(
            spins < 2000,
            lambda: builder.evaluate(Operation(VOID, "spin", ())),
            lambda: builder.evaluate(call(YIELD, VOID)),
        )


def nanoseconds(builder: Builder) -> Expression:
    """The time on a clock that never goes back."""
    return builder.let(call(CLOCK, INDEX), "now")


def define_pool(builder: Builder, system: SystemCalls) -> None:
    with builder.function(YIELD, [], exported=True):
        builder.evaluate(system.yield_core())
    with builder.function(CLOCK, [], INDEX, exported=True):
        builder.finish(system.nanoseconds(builder))
    for define in _define_count_tasks, _define_drain, _define_worker, _define_host:
        define(builder)
    for define_with in _define_reset, _define_await_job, _define_run:
        define_with(builder, system)


def _define_reset(builder: Builder, system: SystemCalls) -> None:
    settings = {word: Symbol(INDEX, "setting") for word in (_THREADS, _GRAIN, _SPIN)}
    with builder.function(RESET, list(settings.values()), exported=True):
        with builder.loop(0, _CURSORS) as word:
            builder.store(_state, word, 0)
        for place, value in settings.items():
            builder.store(_state, place, value)
        system.prepare_lock(builder, _mutex, _condition)


def _define_count_tasks(builder: Builder) -> None:
    work, limit, per_thread = (Symbol(INDEX, name) for name in ("work", "limit", "per_thread"))
    with builder.function(COUNT_TASKS, [work, limit, per_thread], INDEX, exported=True):
        with builder.when((work < 2 * _state[_GRAIN]) | equal(_state[_THREADS], 1)):
            builder.finish(1)
        grains = builder.let(work // _state[_GRAIN])
        team = builder.let(minimum(grains, _state[_THREADS]))
        each = minimum(per_thread, 1 + grains // (team * heuristics.GRAINS_PER_EXTRA_TASK))
        builder.finish(maximum(1, minimum(limit, team * each)))


def _define_drain(builder: Builder) -> None:
    member = Symbol(INDEX, "member")
    with builder.function("drain", [member]):
        team, count = builder.let(_state[_TEAM]), builder.let(_state[_COUNT])
        function, closure = (builder.let(cast(_state[word], ADDRESS)) for word in (_FUNCTION, _CLOSURE))
        with builder.loop(member, member + team) as turn:
            owner = builder.let(turn % team)
            stop = builder.let(count * (owner + 1) // team)
            with builder.repeat():
                task = builder.let(atomic("add", _state, _CURSORS + owner * _LINE, 1))
                builder.leave(task >= stop)
                builder.evaluate(Call(VOID, function, (closure, task)))


def _define_await_job(builder: Builder, system: SystemCalls) -> None:
    """Returns once the epoch has moved on. It spins for a while, since waking a sleeper takes microseconds."""
    seen = Symbol(INDEX, "seen")
    with builder.function("await_job", [seen]):
        deadline = builder.let(nanoseconds(builder) + _state[_SPIN])
        with builder.repeat():
            with builder.loop(0, 128):
                with builder.when(not_equal(atomic("load", _state, _EPOCH), seen)):
                    builder.finish()
                builder.evaluate(Operation(VOID, "spin", ()))
            builder.leave(nanoseconds(builder) > deadline)
        builder.evaluate(system.lock(_mutex))
        builder.evaluate(atomic("add", _state, _SLEEPERS, 1))
        with builder.repeat(equal(atomic("load", _state, _EPOCH), seen)):
            builder.evaluate(system.wait(_condition, _mutex))
        builder.evaluate(atomic("add", _state, _SLEEPERS, -1))
        builder.evaluate(system.unlock(_mutex))


def _define_worker(builder: Builder) -> None:
    argument = Symbol(ADDRESS, "argument")
    with builder.function("worker", [argument], ADDRESS):
        member = builder.let(cast(argument, INDEX))
        with builder.repeat():
            epoch = builder.let(atomic("load", _state, _EPOCH))
            with builder.when(equal(epoch & 1, 1)):
                # Announce first, then look again: either the caller waits for us, or we see the job closed.
                builder.evaluate(atomic("add", _state, _ACTIVE, 1))
                with builder.when(equal(atomic("load", _state, _EPOCH), epoch)):
                    with builder.when(member < _state[_TEAM]):
                        builder.evaluate(call("drain", VOID, member))
                builder.evaluate(atomic("add", _state, _ACTIVE, -1))
            builder.evaluate(call("await_job", VOID, epoch))


def _ask_host(word: int) -> Expression:
    return cast(Call(INT32, cast(_state[word], ADDRESS), ()), INDEX)


def _define_host(builder: Builder) -> None:
    words = {word: Symbol(INDEX, "word") for word in (_HOST_PARALLEL, _HOST_MEMBER, _HOST_SIZE, _HOST_LIMITS)}
    with builder.function(JOIN_HOST, list(words.values()), exported=True):
        for word, value in reversed(words.items()):  # a job that sees the first sees them all
            builder.evaluate(atomic("exchange", _state, word, value))
    with builder.function("host_worker", [Symbol(ADDRESS, "unused")]):
        member = builder.let(_ask_host(_HOST_MEMBER))
        with builder.when(member < _state[_TEAM]):
            builder.evaluate(call("drain", VOID, member))


def _define_run(builder: Builder, system: SystemCalls) -> None:
    function, closure, count = Symbol(ADDRESS, "function"), Symbol(ADDRESS, "closure"), Symbol(INDEX, "count")
    with builder.function(RUN_TASKS, [function, closure, count], exported=True):
        wanted = builder.let(minimum(count, _state[_THREADS]))
        with builder.when(wanted > 1):
            with builder.when(equal(atomic("exchange", _state, _BUSY, 1), 0)):
                hosted = builder.variable(0, "hosted")  # how many of the host's threads would work
                with builder.when(not_equal(atomic("load", _state, _HOST_PARALLEL), 0)):
                    builder.assign(hosted, minimum(wanted, _ask_host(_HOST_SIZE)))
                builder.branch(
                    equal(hosted, wanted) | ((hosted > 0) & not_equal(_state[_HOST_LIMITS], 0)),
                    lambda: _share_with_host(builder, function, closure, count, hosted),
                    lambda: _share(builder, system, function, closure, count, wanted),
                )
                builder.evaluate(atomic("exchange", _state, _BUSY, 0))
                builder.finish()
        with builder.loop(0, count) as task:
            builder.evaluate(Call(VOID, function, (closure, task)))


def _partition(
    builder: Builder, function: Expression, closure: Expression, count: Expression, team: Expression
) -> None:
    with builder.loop(0, team) as owner:
        builder.store(_state, _CURSORS + owner * _LINE, count * owner // team)
    for word, value in (_FUNCTION, function), (_CLOSURE, closure), (_COUNT, count), (_TEAM, team):
        builder.store(_state, word, cast(value, INDEX))


def _share_with_host(
    builder: Builder, function: Expression, closure: Expression, count: Expression, team: Expression
) -> None:
    """Calls on the whole of its team, since GNU OpenMP ends the threads that a smaller region leaves out."""
    _partition(builder, function, closure, count, team)
    arguments = Global(ADDRESS, "host_worker"), NULL, typed(0, INT32), typed(0, INT32)
    builder.evaluate(Call(VOID, cast(_state[_HOST_PARALLEL], ADDRESS), arguments))


def _share(
    builder: Builder,
    system: SystemCalls,
    function: Expression,
    closure: Expression,
    count: Expression,
    wanted: Expression,
) -> None:
    with builder.repeat(_state[_STARTED] + 1 < wanted):
        member = builder.let(_state[_STARTED] + 1)
        builder.leave(system.start_thread(builder, Global(ADDRESS, "worker"), cast(member, ADDRESS)))
        builder.store(_state, _STARTED, member)
    _partition(builder, function, closure, count, builder.let(minimum(wanted, _state[_STARTED] + 1)))
    builder.evaluate(atomic("add", _state, _EPOCH, 1))
    with builder.when(atomic("load", _state, _SLEEPERS) > 0):
        builder.evaluate(system.lock(_mutex))
        builder.evaluate(system.unlock(_mutex))
        builder.evaluate(system.wake_all(_condition))
    builder.evaluate(call("drain", VOID, 0))
    builder.evaluate(atomic("add", _state, _EPOCH, 1))
    wait_until_zero(builder, atomic("load", _state, _ACTIVE))
