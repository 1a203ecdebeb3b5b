"""How generated code fails: it notes the cause in a status, skips the rest, and the entry raises."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from sparsa.backends.cpu.runtime import allocator
from sparsa.backends.cpu.runtime.settings import memory_error
from sparsa.backends.cpu.runtime.threads import atomic
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.loop_expressions import (
    NULL,
    Constant,
    Expression,
    Value,
    as_index,
    call,
    cast,
    equal,
    not_equal,
    reinterpret,
)
from sparsa.compiler.loop.types import ADDRESS, FLOAT64, INDEX, VOID, Type
from sparsa.errors import (
    ConvergenceError,
    ScheduleError,
    SingularMatrixError,
    SparsaError,
    SparsaIndexError,
    SparsaValueError,
)

MOST_POSITIONS = 16
STATUS_WORDS = 6 + MOST_POSITIONS  # a lock, the cause, and its details
OUT_OF_MEMORY, BROKEN_BOUND, BAD_ID, UNEVEN_STACK, BAD_OFFSETS, PADDING_SHOWED, PATTERN_TOO_LARGE = range(1, 8)
NOT_CONVERGED, SINGULAR = 32, 33
_DIVERGED = 1e4  # a relative residual that no rounding explains


class PaddingError(SparsaError):
    """Planned padding met an infinity or NaN. The caller runs the program without padding."""


def _out_of_memory(bits: int, *_: int) -> SparsaError:
    (size,) = struct.unpack("d", struct.pack("q", bits))
    return memory_error("a result or temporary", size, "to stay sparse, use sa.on or ask for a sparse format")


def _pattern_too_large(bits: int, *_: int) -> SparsaError:
    (size,) = struct.unpack("d", struct.pack("q", bits))
    return memory_error("the entries found so far in a sparse result", size, "use sa.on to compute only those wanted")


def _broken_bound(extent: int, bound: int, *_: int) -> SparsaError:
    return ScheduleError(f"the schedule bounds a loop by {bound}, but it has {extent} iterations; raise the bound")


def _bad_id(id: int, is_unsigned: int, size: int, rank: int, *position: int) -> SparsaError:
    id = id % 2**64 if is_unsigned else id
    where = "" if not rank else f" at position {position[0] if rank == 1 else position[:rank]}"
    return SparsaIndexError(f"id {id}{where} is out of range for a dimension of size {size}")


def _uneven_stack(first: int, later: int, *_: int) -> SparsaError:
    return SparsaValueError(f"scan cannot stack its outputs: one has a size of {first}, and a later one of {later}")


def _bad_offsets(place: int, offset: int, before: int, count: int, is_unsigned: int, *_: int) -> SparsaError:
    is_falling = place and offset < before and not (is_unsigned and offset < 0)
    entry = f"offsets[{place}] = {offset % 2**64 if is_unsigned else offset}"
    if is_falling:
        return SparsaValueError(f"offsets decreases: offsets[{place - 1}] = {before} and {entry}")
    return SparsaValueError(f"{entry}, but there are {count} ids" if place or not offset else f"{entry}, and must be 0")


def _not_converged(iterations: int, limit: int, residual_bits: int, goal_bits: int, *_: int) -> SparsaError:
    residual, goal = struct.unpack("2d", struct.pack("2q", residual_bits, goal_bits))
    if not residual < float("inf"):
        return ConvergenceError(
            "solve did not converge: an argument holds an infinity or NaN, or the iterates overflow"
        )
    if residual > _DIVERGED:
        cause, advice = "diverged", 'Try method="gmres"'
    elif iterations >= limit:
        cause, advice = "reached maxiter", "Raise maxiter"
    else:
        cause, advice = "stalled", "Loosen rtol, use float64, raise restart for GMRES"
    return ConvergenceError(
        f"solve did not converge: it {cause} after {iterations} iterations, with a relative residual of "
        f'{residual:.3g} where {goal:.3g} is needed. {advice} or give a preconditioner, such as M="jacobi". '
        'A must be linear and not singular, and for method="cg" it must be symmetric and positive definite.'
    )


def _singular(row: int, *_: int) -> SparsaError:
    return SingularMatrixError(f"A is singular: its diagonal is zero or absent in row {row}")


_ERRORS: dict[int, Callable[..., SparsaError]] = {
    NOT_CONVERGED: _not_converged,
    SINGULAR: _singular,
    OUT_OF_MEMORY: _out_of_memory,
    PATTERN_TOO_LARGE: _pattern_too_large,
    BROKEN_BOUND: _broken_bound,
    BAD_ID: _bad_id,
    UNEVEN_STACK: _uneven_stack,
    BAD_OFFSETS: _bad_offsets,
    PADDING_SHOWED: lambda *_: PaddingError("planned padding met an infinity or NaN"),
}


def raise_failure(status: bytes) -> None:
    _, cause, *details = struct.unpack(f"{STATUS_WORDS}q", status)
    raise _ERRORS[cause](*details)


class Status:
    """The outcome of one call, shared by its kernels and threads. The first failure is kept."""

    def __init__(self, builder: Builder, words: Expression) -> None:
        self.builder, self.words = builder, words
        builder.store(self.words, 0, 0)

    @property
    def ok(self) -> Expression:
        return equal(self.words[0], 0)

    def fail(self, cause: int, *details: Value) -> None:
        with self.builder.when(equal(atomic("exchange", self.words, 0, 1), 0)):
            for word, value in enumerate((cause, *details), 1):
                self.builder.store(self.words, word, value)

    def adopt(self, words: Expression) -> None:
        """Takes over the failure in another status's words, unless it has its own. No task may be running."""
        with self.builder.when(not_equal(words[0], 0)), self.builder.when(self.ok):
            with self.builder.loop(0, STATUS_WORDS) as word:
                self.builder.store(self.words, word, words[word])

    def allocate(self, element: Type, shape: Sequence[Value], name: str, slack: int = 0) -> Expression:
        """An uninitialised buffer, with `slack` more elements than its shape; or null and a failure."""
        size: Expression = Constant(FLOAT64, element.size)
        for extent in shape:
            size *= cast(as_index(extent), FLOAT64)
        size = self.builder.let(size + slack * element.size if slack else size, "bytes")
        buffer = self.builder.let(cast(call(allocator.ALLOCATE, ADDRESS, size), element.pointer), name)
        with self.builder.when(is_null(buffer)):
            self.fail(OUT_OF_MEMORY, reinterpret(size, INDEX))
        return buffer

    def release(self, buffer: Expression) -> None:
        self.builder.evaluate(call(allocator.RELEASE, VOID, buffer))

    @contextmanager
    def temporary(self, element: Type, shape: Sequence[Value], name: str, slack: int = 0) -> Iterator[Expression]:
        """A buffer for the length of a block, which is skipped if there is no room."""
        buffer = self.allocate(element, shape, name, slack)
        with self.builder.when(~is_null(buffer)):
            yield buffer
            self.release(buffer)


def is_null(pointer: Expression) -> Expression:
    return equal(cast(pointer, ADDRESS), NULL)
