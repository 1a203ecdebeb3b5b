"""The threads, locks, clock and memory that generated code asks of each system, as Loop code.

The system is the target's, not the host's, so its constants are spelled out here.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    Expression,
    Value,
    as_index,
    call,
    equal,
    not_equal,
    offset,
    typed,
)
from sparsa.compiler.loop.types import ADDRESS, INDEX, INT32, VOID
from sparsa.system.object_formats import LINUX, MACOS, WINDOWS, system_of
from sparsa.system.virtual_memory import HUGE_PAGES

_BILLION = 1_000_000_000
_STACK_BYTES = 8 << 20  # Linux's default, where macOS gives a thread 512 KiB


def _int(value: int) -> Expression:
    return typed(value, INT32)


class SystemCalls(ABC):
    """A mutex and a condition each have 128 bytes, and a guard for `once` has 8. All start as zeros."""

    @abstractmethod
    def start_thread(self, builder: Builder, function: Expression, argument: Expression) -> Expression:
        """Starts a thread that never ends, and gives whether that failed."""

    @abstractmethod
    def yield_core(self) -> Expression: ...

    @abstractmethod
    def prepare_lock(self, builder: Builder, mutex: Expression, condition: Expression) -> None: ...

    @abstractmethod
    def lock(self, mutex: Expression) -> Expression: ...

    @abstractmethod
    def unlock(self, mutex: Expression) -> Expression: ...

    @abstractmethod
    def wait(self, condition: Expression, mutex: Expression) -> Expression: ...

    @abstractmethod
    def wake_all(self, condition: Expression) -> Expression: ...

    @abstractmethod
    def once(self, guard: Expression, function: Expression) -> Expression:
        """Calls a function, which returns a nonzero int32, unless it has been called with this guard."""

    @abstractmethod
    def in_forked_children(self, builder: Builder, function: Expression) -> None: ...

    @abstractmethod
    def nanoseconds(self, builder: Builder) -> Expression:
        """The time on a clock that never goes back."""

    @abstractmethod
    def usable_cores(self, builder: Builder) -> Expression: ...

    @abstractmethod
    def physical_bytes(self, builder: Builder) -> Expression: ...

    def ask_for_huge_pages(self, builder: Builder, address: Expression, size: Expression) -> None:  # noqa: B027
        """Only Linux has them for the asking."""


class _Posix(SystemCalls):
    CLOCK: int
    CORES: int  # this and the next two are names for `sysconf`
    PAGE_BYTES: int
    PAGES: int

    def _thread_attributes(self, builder: Builder) -> Expression:
        return NULL

    def start_thread(self, builder: Builder, function: Expression, argument: Expression) -> Expression:
        thread, attributes = builder.local(INDEX, 1, "thread"), self._thread_attributes(builder)
        return not_equal(call("pthread_create", INT32, thread, attributes, function, argument), 0)

    def yield_core(self) -> Expression:
        return call("sched_yield", INT32)

    def prepare_lock(self, builder: Builder, mutex: Expression, condition: Expression) -> None:
        builder.evaluate(call("pthread_mutex_init", INT32, mutex, NULL))
        builder.evaluate(call("pthread_cond_init", INT32, condition, NULL))

    def lock(self, mutex: Expression) -> Expression:
        return call("pthread_mutex_lock", INT32, mutex)

    def unlock(self, mutex: Expression) -> Expression:
        return call("pthread_mutex_unlock", INT32, mutex)

    def wait(self, condition: Expression, mutex: Expression) -> Expression:
        return call("pthread_cond_wait", INT32, condition, mutex)

    def wake_all(self, condition: Expression) -> Expression:
        return call("pthread_cond_broadcast", INT32, condition)

    def in_forked_children(self, builder: Builder, function: Expression) -> None:
        builder.evaluate(call("pthread_atfork", INT32, NULL, NULL, function))

    def nanoseconds(self, builder: Builder) -> Expression:
        moment = builder.local(INDEX, 2, "moment")
        builder.evaluate(call("clock_gettime", INT32, _int(self.CLOCK), moment))
        return moment[0] * _BILLION + moment[1]

    def usable_cores(self, builder: Builder) -> Expression:
        return call("sysconf", INDEX, _int(self.CORES))

    def physical_bytes(self, builder: Builder) -> Expression:
        size, count = (builder.let(call("sysconf", INDEX, _int(name))) for name in (self.PAGE_BYTES, self.PAGES))
        return size * count


class _Linux(_Posix):
    CLOCK, CORES, PAGE_BYTES, PAGES = 1, 84, 30, 85
    _MASK_WORDS = 16  # of a cpu_set_t

    def once(self, guard: Expression, function: Expression) -> Expression:
        return call("pthread_once", INT32, guard, function)

    def usable_cores(self, builder: Builder) -> Expression:
        cores, mask = builder.variable(0, "cores"), builder.local(INDEX, self._MASK_WORDS, "mask")
        with builder.when(equal(call("sched_getaffinity", INT32, _int(0), 8 * self._MASK_WORDS, mask), 0)):
            with builder.loop(0, 64 * self._MASK_WORDS) as core:
                builder.assign(cores, cores + (mask[core >> 6] >> (core & 63) & 1))
        with builder.when(equal(cores, 0)):
            builder.assign(cores, super().usable_cores(builder))
        return cores

    def ask_for_huge_pages(self, builder: Builder, address: Expression, size: Expression) -> None:
        builder.evaluate(call("madvise", INT32, address, size, _int(HUGE_PAGES)))


class _MacOS(_Posix):
    CLOCK, CORES, PAGE_BYTES, PAGES = 8, 58, 29, 200  # its CLOCK_MONOTONIC counts only microseconds; this is UPTIME_RAW

    def _thread_attributes(self, builder: Builder) -> Expression:
        attributes = builder.local(INDEX, 8, "attributes")
        builder.evaluate(call("pthread_attr_init", INT32, attributes))
        builder.evaluate(call("pthread_attr_setstacksize", INT32, attributes, _STACK_BYTES))
        return attributes

    def once(self, guard: Expression, function: Expression) -> Expression:
        return call("dispatch_once_f", VOID, guard, NULL, function)  # its `pthread_once_t` does not start as zeros


class _Windows(SystemCalls):
    _ONLY_RESERVE_STACK, _FOR_EVER, _ALL_GROUPS = 0x10000, -1, 0xFFFF

    def start_thread(self, builder: Builder, function: Expression, argument: Expression) -> Expression:
        arguments: tuple[Value, ...] = NULL, _STACK_BYTES, function, argument, _int(self._ONLY_RESERVE_STACK), NULL
        return equal(call("CreateThread", ADDRESS, *arguments), NULL)

    def yield_core(self) -> Expression:
        return call("SwitchToThread", INT32)

    def prepare_lock(self, builder: Builder, mutex: Expression, condition: Expression) -> None:
        """Zeros will do."""

    def lock(self, mutex: Expression) -> Expression:
        return call("AcquireSRWLockExclusive", VOID, mutex)

    def unlock(self, mutex: Expression) -> Expression:
        return call("ReleaseSRWLockExclusive", VOID, mutex)

    def wait(self, condition: Expression, mutex: Expression) -> Expression:
        return call("SleepConditionVariableSRW", INT32, condition, mutex, _int(self._FOR_EVER), _int(0))

    def wake_all(self, condition: Expression) -> Expression:
        return call("WakeAllConditionVariable", VOID, condition)

    def once(self, guard: Expression, function: Expression) -> Expression:
        return call("InitOnceExecuteOnce", INT32, guard, function, NULL, NULL)

    def in_forked_children(self, builder: Builder, function: Expression) -> None:
        """There are none."""

    def nanoseconds(self, builder: Builder) -> Expression:
        words = builder.local(INDEX, 2, "words")
        builder.evaluate(call("QueryPerformanceCounter", INT32, words))
        builder.evaluate(call("QueryPerformanceFrequency", INT32, offset(words, 1)))
        ticks, rate = words[0], words[1]
        return ticks // rate * _BILLION + ticks % rate * _BILLION // rate

    def usable_cores(self, builder: Builder) -> Expression:
        return as_index(call("GetActiveProcessorCount", INT32, _int(self._ALL_GROUPS)))

    def physical_bytes(self, builder: Builder) -> Expression:
        status = builder.local(INDEX, 8, "status")  # a MEMORYSTATUSEX, which starts with its own size
        builder.store(status, 0, 64)
        builder.evaluate(call("GlobalMemoryStatusEx", INT32, status))
        return status[1]


def system_calls(triple: str) -> SystemCalls:
    return {LINUX: _Linux(), MACOS: _MacOS(), WINDOWS: _Windows()}[system_of(triple)]
