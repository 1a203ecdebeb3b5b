"""Threads, clocks, stacks, memory, locks and files, on whichever system runs the tests."""

import cmath
import ctypes
import os
import platform
import threading
import time

import numpy as np
import pytest
from compiler.loop.harness import Program, compile_all
from processes import run
from samples import array

import sparsa as sa
from sparsa.backends.cpu.runtime import support, threads
from sparsa.backends.llvm.machine import host_target
from sparsa.compiler.loop.loop_expressions import as_index
from sparsa.compiler.loop.types import INT64
from sparsa.storage.pages import Pages
from sparsa.system import file_system, object_formats, processors, virtual_memory

# What Arm's manuals give for the processors that QEMU can be.
EMULATED = {"cortex-a72": (), "neoverse-n1": ("dotprod",), "max": ("dotprod", "i8mm")}


def test_the_machine_is_described():
    caches = processors.cache_bytes()
    assert 1 <= processors.usable_cores() <= os.cpu_count()
    assert 1 << 28 < virtual_memory.physical_bytes() < 1 << 48
    assert all(1 << 12 < size < 1 << 32 for size in caches.values())
    assert [caches[level] for level in sorted(caches)] == sorted(caches.values())


def test_the_clock_counts_nanoseconds():
    now = ctypes.CFUNCTYPE(ctypes.c_int64)(support.ensure_support().address(threads.CLOCK))
    outer_start, start, inner_start = time.perf_counter_ns(), now(), time.perf_counter_ns()
    time.sleep(0.05)
    inner_stop, stop, outer_stop = time.perf_counter_ns(), now(), time.perf_counter_ns()
    assert 0.9 * (inner_stop - inner_start) < stop - start < 1.1 * (outer_stop - outer_start)


def test_workers_start_and_wake_from_sleep():
    """Each task waits for the others, so the job ends only if three threads take part."""
    script = """
        import ctypes, threading, time
        from sparsa.backends.cpu.runtime.support import ensure_support
        from sparsa.compiler.loop.outline import RUN_TASKS

        Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        run_tasks = ctypes.CFUNCTYPE(None, Task, ctypes.c_void_p, ctypes.c_int64)(ensure_support().address(RUN_TASKS))
        meeting, arrivals = threading.Barrier(3, timeout=30), []
        for _ in range(3):
            run_tasks(Task(lambda *_: arrivals.append((meeting.wait(), threading.get_native_id())[1])), None, 3)
            time.sleep(0.05)
        print(len(arrivals), len(set(arrivals)))
    """
    assert run(script, SPARSA_NUM_THREADS=3) == "9 3"


def test_a_frame_may_span_many_pages():
    """Windows grows a stack only if its pages are touched in order, and a new thread's stack has few."""

    def body(builder, count, places):
        local = builder.local(INT64, 1 << 14)
        with builder.loop(0, count) as step:
            builder.store(local, places[step], places[step] + 4)
        builder.store(places, 0, local[as_index(places[count - 1])])

    (program,), places = compile_all([Program(body, (np.int64,))]), np.array([0, 9000, 5])
    (thread := threading.Thread(target=program, args=(3, places))).start()
    thread.join()
    assert places[0] == 9


def test_complex_functions_on_their_branch_cuts():
    pairs = [(along, zero) for along in (2.0, -5.0, 0.5, 1e200, -1e200) for zero in (0.0, -0.0)]
    z = np.array([complex(*parts) for pair in pairs for parts in (pair, pair[::-1])])
    names = "sqrt", "asin", "acos", "atan", "asinh", "acosh", "atanh"
    results = sa.jit(lambda z: [getattr(sa, name.replace("a", "arc", 1))(z) for name in names])(z)
    for name, result in zip(names, results):
        np.testing.assert_allclose(result, [getattr(cmath, name)(own) for own in z], 1e-12, err_msg=name)


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="it needs an Arm processor")
def test_the_host_chooses_its_dot_product():
    features = host_target().dot_features
    assert features == EMULATED.get(os.environ.get("QEMU_CPU"), features)
    rng = np.random.default_rng(0)
    a, w = rng.integers(0, 256, (8, 259), np.uint8), rng.integers(-128, 128, (259, 35), np.int8)
    product = sa.jit(lambda a, w: a @ w)
    assert np.array_equal(product(a, w), a.astype(int) @ w.astype(int))
    expected = {(): set(), ("dotprod",): {"sdot"}, ("dotprod", "i8mm"): {"usdot"}}[features]
    assert {"sdot", "usdot"} & set(product.explain(a, w).assembly.split()) == expected


@pytest.mark.parametrize("is_in_file", [False, True])
def test_mapped_zeros_are_written_and_cleared(is_in_file, tmp_path):
    pages = Pages((1 << 17, 32), np.dtype(np.float32), str(tmp_path) if is_in_file else None)
    pages.array[[0, -1]] = 1
    assert pages.array.sum() == 64
    pages.clear()
    assert not pages.array.any()


def test_a_lock_keeps_out_other_lockers_and_no_reader(tmp_path):
    path, events = tmp_path / "log", []

    def read():
        with open(path, "rb") as file:
            file_system.lock_file(file, is_exclusive=False)
            events.append(file.read())

    with open(path, "ab", buffering=0) as file:
        file_system.lock_file(file, is_exclusive=True)
        file.write(b"half")
        (reader := threading.Thread(target=read)).start()
        reader.join(0.1)
        events.append(path.read_bytes())
        file.write(b" and half")
    reader.join()
    assert events == [b"half", b"half and half"]


def test_a_file_is_replaced_while_its_program_is_loaded(tmp_path):
    path, x, w = tmp_path / "é 模型.sparsa", array(3), array(3, seed=1)
    sa.export(sa.jit(lambda x: x * w), x, path=path)
    old = sa.load(path)
    sa.export(sa.jit(lambda x: x + w), x, path=path)
    assert np.array_equal(old(x), x * w) and np.array_equal(sa.load(path)(x), x + w)


def test_a_file_is_replaced_though_a_reader_has_it_open_for_a_moment(tmp_path):
    sa.write(path := tmp_path / "a.mtx", np.eye(2))
    with open(path, "rb") as reader:
        (closer := threading.Timer(0.05, reader.close)).start()
        sa.write(path, 3 * np.eye(2))
        closer.join()
    assert sa.read(path).sum() == 6 and b"\r" not in path.read_bytes()


@pytest.mark.parametrize(
    ("host", "architecture", "cpu", "expected"),
    [
        ("x86_64-unknown-linux-gnu", "aarch64", "apple-m1", "linux"),
        ("arm64-apple-macosx11.0.0", "aarch64", "apple-m1", "macos"),
        ("arm64-apple-macosx11.0.0", "aarch64", "neoverse-v1", "linux"),
        ("x86_64-pc-windows-msvc-elf", "x86_64", "haswell", "windows"),
        ("x86_64-pc-windows-msvc-elf", "aarch64", "neoverse-v1", "linux"),
    ],
)
def test_a_named_processor_runs_the_hosts_system_if_it_can(host, architecture, cpu, expected):
    assert object_formats.system_of(object_formats.likely_triple(architecture, cpu, host)) == expected


def test_another_platform_is_refused():
    with pytest.raises(sa.SparsaError, match="not on freebsd14 with x86_64"):
        object_formats.triple_for("x86_64", object_formats.system_of("x86_64-unknown-freebsd14"))
