"""Small programs start from light code, and the best takes over. Each runs in a process whose caches are empty."""

import textwrap

from processes import run

_HELPERS = """
import threading, time
from sparsa.backends.cpu.runtime import light_code, linker

def light():
    return [own for own in linker._LOADED.values() if isinstance(own, light_code.LightLibrary) and not own._optimized]

def wait_for_the_best():
    while light():
        time.sleep(0.01)

x = np.random.default_rng(0).normal(size=1000)
f = sa.jit(lambda x: sa.exp(x * 0.3 + 1) * x - 2.0**x)
"""


def run_alone(script, folder, **environment):
    settings = {"SPARSA_CACHE_DIR": folder, "SPARSA_OPTIMIZE": "auto"} | environment
    return run(_HELPERS + textwrap.dedent(script), **settings).split()


def test_the_best_code_follows_in_the_background_with_the_same_bits_and_is_cached(tmp_path):
    script = """
        first = f(x)
        print(len(light()), np.allclose(first, np.exp(x * 0.3 + 1) * x - 2.0**x))
        print(all(f(x).tobytes() == first.tobytes() for _ in range(2000)))
        wait_for_the_best()
        print(f(x).tobytes() == first.tobytes(), sa.stats()["compiles"])
    """
    assert run_alone(script, tmp_path) == ["1", "True", "True", "True", "1"]
    assert run_alone(script, tmp_path) == ["0", "True", "True", "True", "0"]


def test_large_work_gets_the_best_code_at_once_and_a_larger_call_never_waits(tmp_path):
    script = """
        sa.tanh(np.ones(1 << 20)), sa.compute("y[i] = sum(j, abs(x[i] - z[j]))", x=np.ones(9000), z=np.ones(9000))
        print(len(light()))
        f(x)
        with light_code.LLVM_LOCK:  # nothing can compile meanwhile
            (caller := threading.Thread(target=f, args=(np.ones(1 << 21),))).start()
            caller.join()
            print(len(light()))
        wait_for_the_best()
    """
    assert run_alone(script, tmp_path) == ["0", "1"]


def test_time_counts_as_work(tmp_path):
    script = """
        from sparsa import heuristics
        heuristics.NANOSECONDS_OF_WORK, heuristics.WORK_TO_OPTIMIZE = 1, 50_000
        hub = sa.from_csr(np.arange(501), np.zeros(500, int), np.ones(500), shape=(500, 500))
        square = sa.jit(lambda A, B: A @ B)
        square(hub, transposed := hub.T.asformat("csr"))  # a thousand entries, and 250,000 terms
        library = light()[-1]
        product = square(hub, transposed)
        while library in light():
            time.sleep(0.01)
        print(product.nnz)
    """
    assert run_alone(script, tmp_path) == ["250000"]


def test_a_long_loop_asks_for_the_best_code_on_its_way(tmp_path):
    script = """
        step = lambda carry: (carry[0] + 1, carry[1] * 0.5 + 1)
        count, y = sa.while_loop(lambda carry: carry[0] < 50_000, step, (np.int64(0), np.zeros(3)))
        wait_for_the_best()
        print(count, y[0])
    """
    assert run_alone(script, tmp_path) == ["50000", "2.0"]


def test_a_fork_or_the_exit_may_come_while_the_best_code_is_compiled(tmp_path):
    script = """
        first, large = f(x), np.ones(1 << 21)
        f(large)
        if hasattr(os, "fork"):
            if not (child := os.fork()):
                while light():
                    f(large)
                os._exit(f(x).tobytes() != first.tobytes())
            assert os.waitpid(child, 0)[1] == 0
        sa.tanh(x), sa.tanh(large)
        time.sleep(0.005)
        print("done")
    """
    assert run_alone(script, tmp_path) == ["done"]


def test_the_tuner_and_exported_files_get_only_the_best_code(tmp_path):
    script = f"""
        A = sa.random(1000, density=0.01, rng=0)
        sa.matmul(A, x), f(x)
        before = light()
        sa.tune(lambda A, x: A @ x, A, x, seconds=0)
        assert all(own in before for own in light())
        sa.export(f, x, path=(path := {str(tmp_path / "f.sparsa")!r}))
        print(b"sparsa_slots" in open(path, "rb").read(), b"sparsa_slots" in before[0]._code)
    """
    assert run_alone(script, tmp_path) == ["False", "True"]


def test_the_environment_can_ask_for_the_best_code_always(tmp_path):
    script = """
        f(x)
        os.environ["SPARSA_OPTIMIZE"] = "fast"
        try:
            sa.tanh(x)
        except sa.SparsaError as error:
            print(len(light()), isinstance(error, ValueError) and "SPARSA_OPTIMIZE" in str(error))
    """
    assert run_alone(script, tmp_path, SPARSA_OPTIMIZE="always") == ["0", "True"]
