"""Ctrl-C, forks and kills at drawn moments. Each scenario runs in a process of its own, and asserts what must hold."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
from samples import array, assert_matches, sparse

import sparsa as sa
from sparsa.backends.cpu.runtime import disk_cache
from sparsa.compiler.records.log import append_records, read_log
from sparsa.compiler.records.record import Choice, Option, Record, Situation

_RANDOM = random.Random(0)


def _interrupt(work, within):
    """Repeats the work until Python's own handler for Ctrl-C stops it, at a drawn moment."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        # It comes again, since Python drops one that lands in a destructor.
        signal.setitimer(signal.ITIMER_REAL, _RANDOM.uniform(within / 100, within), 2)
        try:
            while True:
                work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _in_thread(work):
    """A lock that was left held would stop another thread, and not this one."""
    done = []
    (thread := threading.Thread(target=lambda: done.append(work()), daemon=True)).start()
    thread.join(60)
    assert done


def _fork(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return child


def _kill(work):
    """Kills a child that repeats the work, once it has got going."""
    reader, writer = os.pipe()

    def repeat():
        for number in itertools.count():
            work(number)
            if not number:
                os.write(writer, b".")

    child = _fork(repeat)
    os.close(writer)
    assert os.read(reader, 1)
    os.close(reader)
    time.sleep(_RANDOM.uniform(0, 0.01))
    os.kill(child, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


class _Training:
    """Momentum makes resting rows move, so the table shows whether each step was taken exactly once."""

    def __init__(self, rows=2000):
        self.table = sa.Parameter(np.zeros((rows, 16)))
        self.optimizer = sa.optim.SGD([self.table], 1.0, momentum=0.5)
        self._step = self.optimizer.minimize(lambda table, ids: sa.sum(table[ids]))
        self._batches = np.random.default_rng(0).integers(rows, size=(7, 300))
        self.step()

    @property
    def steps(self):
        return self.optimizer.get_state(self.table, [0])["step"]

    def step(self):
        self._step(self._batches[self.steps % 7])

    def expected(self):
        weights, momentum = np.zeros((2, len(self.table)))
        gradients = [np.bincount(ids, minlength=len(weights)) for ids in self._batches]
        for number in range(self.steps):
            momentum = 0.5 * momentum + gradients[number % 7]
            weights -= momentum
        return np.repeat(weights[:, None], 16, axis=1)

    def check(self):
        np.testing.assert_allclose(self.table.to_numpy(), self.expected(), rtol=1e-9)


def interrupted_compiling(rounds):
    (A, a), x, numbers = sparse(20, 20), array(20), itertools.count()

    def compile_another(number=None):
        number = next(numbers) if number is None else number
        assert_matches(sa.compute(f"y[i] = A[i,j] * x[j] + {number}", A=A, x=x), a @ x + number)

    for _ in range(rounds):
        _interrupt(compile_another, 0.15)
        _in_thread(lambda: compile_another(next(numbers) - 1))


def interrupted_kernels(rounds):
    (A, a), x = sparse(1500, 1500), array(1500, 8)
    expected, results = a @ x, []
    A @ x
    for _ in range(rounds):
        _interrupt(lambda: results.append(A @ x), 0.01)
        assert all(np.array_equal(result, expected) for result in [*results, A @ x])
        results.clear()


def interrupted_streams(rounds):
    Path("rows.svm").write_text("".join(f"{row % 2} {row}:1\n" for row in range(100_000)))

    def read():
        batches = sa.stream_libsvm("rows.svm", 1000, n_features=100_000, zero_based=True, shuffle_buffer=5000)
        assert sum(X.nnz for X, _ in batches) == 100_000

    read()
    files = len(os.listdir("/dev/fd"))
    for _ in range(rounds):
        _interrupt(read, 0.03)
        # A thread whose start was interrupted cannot be joined, and `threading` may list one that never ran.
        deadline = time.monotonic() + 20
        while len(sys._current_frames()) > 1 or len(os.listdir("/dev/fd")) != files:
            assert time.monotonic() < deadline, "a thread or a file outlived its stream"
            time.sleep(0.001)
    read()


def interrupted_training(rounds):
    training = _Training()

    def step():
        training.optimizer.lr = 1.0
        training.step()

    for _ in range(10 * rounds):
        _interrupt(step, 0.002)
    _in_thread(training.step)
    training.check()


def _forks_beside(work, check, rounds):
    def repeat(stop):
        while not stop.is_set():
            work()

    for _ in range(rounds):
        (thread := threading.Thread(target=repeat, args=[stop := threading.Event()], daemon=True)).start()
        time.sleep(_RANDOM.uniform(0, 0.005))
        child = _fork(check)
        assert thread.is_alive()
        stop.set()
        thread.join()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0, "a forked child hung or was wrong"
    check()


def forked_training(rounds):
    training = _Training()
    training.check()
    _forks_beside(training.step, lambda: (training.step(), training.check()), rounds)


def forked_reading(rounds):
    """A read brings rows up to date in place, under a lock of the table's."""
    training, ids = _Training(30_000), np.arange(30_000)

    def check():
        np.testing.assert_allclose(sa.take(training.table, ids), training.expected(), rtol=1e-9)

    check()
    _forks_beside(lambda: (training.step(), sa.take(training.table, ids)), check, rounds)


def killed_caching(rounds):
    codes = [bytes([number]) * 300_000 for number in range(3)]
    for _ in range(rounds):
        _kill(lambda number: disk_cache.store("key", codes[number % 3]))
        assert disk_cache.load("key") in codes


def killed_logging(rounds):
    def append(task):
        append_records([Record(task, "any", Situation((), (), (), 1), (Option(Choice(), 1.0),) * 20)])

    for round in range(rounds):
        _kill(lambda number: append("killed"))
        append(f"after {round}")
    assert set(read_log(warns=False).by_task) == {"killed", *(f"after {round}" for round in range(rounds))}


def killed_saving(rounds):
    training = _Training()

    def advance(number):
        training.step()
        training.optimizer.save("checkpoint", {"steps": training.steps})

    advance(0)
    for _ in range(rounds):
        before = training.steps
        _kill(advance)
        assert training.optimizer.load("checkpoint")["steps"] == training.steps > before
        training.check()
