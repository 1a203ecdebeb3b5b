"""The simulator gives a GPU's answers, and catches the faults that are planted here."""

import numpy as np
import pytest
from simulated_memory import DeviceFault
from simulator import simulate

from sparsa.compiler.loop import device
from sparsa.compiler.loop.builder import Builder
from sparsa.compiler.loop.device import BLOCK, THREAD
from sparsa.compiler.loop.loop_expressions import ZERO, Constant, Load, Symbol, equal, offset
from sparsa.compiler.loop.statements import Function
from sparsa.compiler.loop.types import BOOL, INDEX, VOID


def run(write, size=64, blocks=1, threads=64):
    """Runs the kernel that `write` builds on an array that counts up, and gives that."""
    builder, data, bodies = Builder(), Symbol(INDEX.pointer, "data"), []
    with builder.capture(bodies.append):
        write(builder, data)
    array = np.arange(size)
    simulate(Function("kernel", (data,), VOID, bodies[0], threads=threads), blocks, [array])
    return array


def reversal(barrier):
    def write(builder, data):
        shared = builder.local(INDEX, 64, "tile", shared=True)
        builder.store(shared, THREAD, data[BLOCK * 64 + THREAD])
        if barrier is not None:
            builder.evaluate(barrier)
        builder.store(data, BLOCK * 64 + THREAD, shared[63 - THREAD])

    return write


def test_each_block_has_its_own_shared_memory():
    result = run(reversal(device.barrier()), 128, blocks=2)
    assert np.array_equal(result, np.arange(128).reshape(2, 64)[:, ::-1].ravel())


@pytest.mark.parametrize("barrier", [None, device.group_barrier(32)], ids=["none", "too narrow"])
def test_a_missing_barrier_is_a_race(barrier):
    with pytest.raises(DeviceFault, match=r"race on element 63 of shared tile.*read by thread 0.*write by thread 63"):
        run(reversal(barrier))


def test_two_writers_race():
    with pytest.raises(DeviceFault, match="race on element 0 of data"):
        run(lambda builder, data: builder.store(data, THREAD // 2, THREAD))


def test_a_write_races_with_an_earlier_read():
    with pytest.raises(DeviceFault, match=r"write by thread 0 .* read by thread 1"):
        run(lambda builder, data: builder.store(data, THREAD, data[THREAD ^ 1]))


def test_a_barrier_does_not_order_blocks():
    def write(builder, data):
        with builder.when(equal(BLOCK, 0)):
            builder.store(data, THREAD, 1)
        builder.evaluate(device.barrier())
        builder.let(data[THREAD])

    run(write)
    with pytest.raises(DeviceFault, match=r"read by thread 0 of block 1 .* write by thread 0 of block 0"):
        run(write, blocks=2)


@pytest.mark.parametrize(("shift", "culprit"), [(1, "thread 63 of block 0 reads element 64"), (-1, "element -1")])
def test_an_overrun_is_caught(shift, culprit):
    with pytest.raises(DeviceFault, match=f"out of bounds: .*{culprit} of data, which has 64"):
        run(lambda builder, data: builder.let(data[THREAD + shift]))


@pytest.mark.parametrize("shared", [False, True])
def test_an_overrun_into_a_neighbours_array_is_caught(shared):
    with pytest.raises(DeviceFault, match="writes element 4"):
        run(lambda builder, _: builder.store(builder.local(INDEX, 4, shared=shared), 4 - BLOCK, 0), blocks=2, threads=1)


def test_unwritten_shared_memory_cannot_be_read():
    with pytest.raises(DeviceFault, match="nothing has written"):
        run(lambda builder, data: builder.store(data, THREAD, builder.local(INDEX, 64, shared=True)[THREAD]))


@pytest.mark.parametrize(
    ("operation", "reaching", "fault"),
    [
        (device.barrier(), 32, "divergent barrier: thread 0 of block 0 is one of only 32 of 64"),
        (device.group_barrier(8), 12, "divergent barrier: thread 8 of block 0 is one of only 4 of 8"),
        (device.exchange(THREAD, 1, 32), 33, "divergent shuffle: thread 32"),
        (device.exchange(THREAD, 8, 8), 64, "outside its group"),
        (device.matrix_product(ZERO, ZERO, ZERO), 16, "divergent mma"),
    ],
)
def test_divergence_is_caught(operation, reaching, fault):
    def write(builder, data):
        with builder.when(reaching > THREAD):
            builder.evaluate(operation)

    with pytest.raises(DeviceFault, match=fault):
        run(write)


def test_a_loop_that_threads_leave_at_different_times_cannot_hold_a_barrier():
    def write(builder, data):
        with builder.loop(THREAD, 100, 64):
            builder.evaluate(device.barrier())

    with pytest.raises(DeviceFault, match="only 36 of 64"):
        run(write)


def test_shuffles_sum_within_groups():
    def write(builder, data):
        total = builder.let(data[THREAD])
        for distance in 4, 2, 1:
            total = builder.let(total + device.exchange(total, distance, 8))
        builder.store(data, THREAD, total)

    assert np.array_equal(run(write), np.arange(64).reshape(8, 8).sum(1).repeat(8))


def test_threads_break_out_of_loops_by_themselves():
    def write(builder, data):
        root = builder.variable(0)
        with builder.repeat():
            builder.leave((root + 1) * (root + 1) > THREAD)
            builder.assign(root, root + 1)
        builder.store(data, THREAD, root)

    assert np.array_equal(run(write), np.sqrt(np.arange(64)).astype(int))


def test_atomics_race_only_with_plain_accesses():
    def write(builder, data):
        builder.evaluate(device.atomic_minimum(offset(data, 63), 70 - THREAD - BLOCK))

    assert run(write, blocks=3)[63] == 5
    with pytest.raises(DeviceFault, match=r"read by .* atomic by"):
        run(lambda builder, data: (write(builder, data), builder.let(data[THREAD])))


def test_a_false_promise_of_alignment_is_caught():
    def reading(start):
        place = lambda data: device.aligned(offset(data, start), 16)  # noqa: E731
        return lambda builder, data: builder.let(
            Load(INDEX.vector(2), place(data), ZERO, Constant(BOOL.vector(2), True))
        )

    run(reading(2))
    with pytest.raises(DeviceFault, match="misaligned"):
        run(reading(3))
