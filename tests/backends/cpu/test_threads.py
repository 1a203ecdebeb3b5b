import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import run
from samples import array, assert_matches, sparse
from systems import only_linux

from sparsa.backends.cpu.runtime import settings
from sparsa.system import control_groups

PRODUCT = """
        (tensor, a), x = sparse(500, 500), array(500, 64)
        expected = a @ x

        def is_right():
            return np.array_equal(tensor @ x, expected)

        def threads():
            return len(os.listdir("/proc/self/task"))
"""
FORK = """
        import signal

        def child_is_right():
            if not (child := os.fork()):
                signal.alarm(60)
                before = threads()  # an emulator has some of its own
                os._exit(not (is_right() and threads() == before + 2 and (tensor * 2).sum() == 2 * a.sum()))
            return os.waitpid(child, 0)[1] == 0
"""


def run_product(script, threads=3):
    return run(PRODUCT + script, SPARSA_NUM_THREADS=threads, OPENBLAS_NUM_THREADS=1)


@only_linux
def test_a_child_forked_after_parallel_work_has_its_own_threads():
    assert run_product(FORK + "        print(is_right(), child_is_right(), is_right())") == "True True True"


@only_linux
def test_fork_during_parallel_work_and_compilation():
    script = """
        import threading

        done, outcomes = threading.Event(), []

        def work():
            while not done.is_set():
                outcomes.append(is_right())

        worker = threading.Thread(target=work)
        worker.start()
        children = [child_is_right() for _ in range(8)]
        done.set()
        worker.join()
        print(all(children), all(outcomes))
    """
    assert run_product(FORK + script) == "True True"


def test_concurrent_callers():
    def work(seed):
        (tensor, a), x = sparse(200, 200, dtype="f4", seed=seed), array(200, 23, dtype="f4", seed=seed)
        for _ in range(20):
            assert_matches(tensor @ x, a @ x)
            assert_matches((tensor + tensor.T).to_numpy(), a + a.T)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("count", [1, 4])
@only_linux
def test_workers_start_only_for_large_work_and_as_many_as_asked(count):
    script = """
        before = threads()
        sparse(10, 10)[0] @ array(10, 64)
        print(threads() - before, is_right(), threads() - before)
    """
    assert run_product(script, count) == f"0 True {count - 1}"


@only_linux
def test_affinity_limits_the_threads():
    script = """
        before = threads()
        print(is_right(), threads() - before)
    """
    pinned = "        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    assert run(pinned + PRODUCT + script, SPARSA_NUM_THREADS="") == "True 0"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("4:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "200000", "cpu/a/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100000"}, 16),
    ],
)
@only_linux
def test_a_cpu_quota_limits_the_threads(membership, files, expected, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(control_groups, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(control_groups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.delenv("SPARSA_NUM_THREADS")
    assert settings.thread_count() == expected


@pytest.mark.parametrize("text", ["0", "-2", "many", "1.5"])
def test_a_bad_thread_count_is_refused(text, monkeypatch):
    monkeypatch.setenv("SPARSA_NUM_THREADS", text)
    with pytest.raises(ValueError, match="SPARSA_NUM_THREADS must be a positive integer"):
        settings.thread_count()


def test_pytorch_keeps_its_thread_setting():
    torch = pytest.importorskip("torch")
    (tensor, a), x, before = sparse(500, 500), array(500, 64), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert_matches((tensor @ torch.from_numpy(x)).numpy(), a @ x)
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)
