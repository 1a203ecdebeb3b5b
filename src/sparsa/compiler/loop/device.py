"""Loop on a GPU, where every thread of a grid of blocks runs the same function.

Threads of a warp cooperate in *groups*: aligned runs of `width` of them, a power of two up to the whole warp.
Every thread of a block must reach a `barrier` together, and every thread of a group its shuffles and barriers.
"""

from sparsa.compiler.loop.loop_expressions import (
    Expression,
    Operation,
    Symbol,
    as_index,
    children,
    imaginary,
    make_complex,
    real,
)
from sparsa.compiler.loop.statements import Block, Evaluate, Let, Store, expressions_of, walk
from sparsa.compiler.loop.types import FLOAT32, INDEX, VOID

WARP = 32
MOST_THREADS = 1024  # in a block
MOST_BLOCKS = 2**31 - 1
MOST_SHARED_BYTES = 48 << 10  # that a block may declare
MATRIX_ROWS, MATRIX_COLUMNS, MATRIX_DEPTH = 16, 8, 16

THREAD = Operation(INDEX, "thread_index", ())
BLOCK = Operation(INDEX, "block_index", ())
BLOCKS = Operation(INDEX, "block_count", ())


def barrier() -> Expression:
    """Waits for the block. What its threads wrote before is seen by all of them after."""
    return Operation(VOID, "barrier", ())


def group_barrier(width: int) -> Expression:
    return Operation(VOID, "group_barrier", (as_index(width),))


def exchange(value: Expression, distance: int, width: int) -> Expression:
    """The value of the thread whose index is this one's xor `distance`: a butterfly shuffle."""
    if value.type.kind == "complex":
        return make_complex(exchange(real(value), distance, width), exchange(imaginary(value), distance, width))
    return Operation(value.type, "exchange", (value, as_index(distance), as_index(width)))


def atomic_minimum(pointer: Expression, value: Expression) -> Expression:
    """Of integers, so the outcome does not depend on the threads' order. It orders no other access."""
    return Operation(VOID, "atomic_minimum", (pointer, value))


def aligned(pointer: Expression, size: int) -> Expression:
    """Promises that an address is a multiple of `size`, so that a vector there moves in one instruction."""
    return Operation(pointer.type, "aligned", (pointer, as_index(size)))


def matrix_product(left: Expression, right: Expression, totals: Expression) -> Expression:
    """`left @ right + totals` by a whole warp, each thread of which holds a fragment of each.

    It is PTX's `mma.m16n8k16` for 16-bit floats; and for float32, `mma.m16n8k8` on those rounded to TensorFloat-32.
    """
    return Operation(FLOAT32.vector(4), "matrix_product", (left, right, totals))


def fragment_places(lane: Expression, matrix: str) -> list[tuple[Expression, Expression]]:
    """The row and column of each element that a thread holds of the "left" or "right" matrix, for 16 terms."""
    group, pair = lane >> 2, (lane & 3) * 2
    if matrix == "right":
        return [(pair + (n & 1) + 4 * (n & 2), group) for n in range(4)]
    return [(group + 4 * (n & 2), pair + (n & 1) + 2 * (n & 4)) for n in range(8)]


def total_place(lane: Expression, number: Expression) -> tuple[Expression, Expression]:
    """The row and column of one of a thread's four totals."""
    return (lane >> 2) + 4 * (number & 2), (lane & 3) * 2 + (number & 1)


def written_pointers(body: Block) -> set[Symbol]:
    """The symbols through which a kernel may write."""
    pending: list[Expression] = []
    meanings, found = {}, set()
    for statement in walk(body):
        if isinstance(statement, Let):
            meanings[statement.symbol] = statement.value
        elif isinstance(statement, Store | Evaluate):
            pending.append(expressions_of(statement)[0])
    while pending:
        if isinstance(pointer := pending.pop(), Symbol):
            found.add(pointer)
            pending += [meanings[pointer]] if pointer in meanings else []
        pending += (child for child in children(pointer) if child.type.kind == "pointer")
    return found
