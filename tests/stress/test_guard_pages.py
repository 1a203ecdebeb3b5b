import signal
import subprocess
import sys
from pathlib import Path

import pytest
from processes import run
from stress.amounts import PATIENCE, amount

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it has only been tried on Linux")


def test_a_step_outside_an_array_is_caught():
    script = """
        import resource
        from numpy.lib.stride_tricks import as_strided
        from stress.guard_pages import Guards
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        guards = Guards()

        def outcome(work):
            if not (child := os.fork()):
                work()
                os._exit(0)
            return -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        def longer(x):
            return as_strided(x, (len(x) + 1,))

        operand, short, result = np.ones(5), sa.negative(np.ones(5)), sa.negative(np.ones(8))
        print(*(outcome(lambda: sa.negative(x)) for x in (operand, result, longer(operand), longer(result))))
        print(outcome(lambda: longer(sa.negative(operand)).fill(0)))
        guards.place("begin")
        print(*(outcome(longer(x[::-1]).sum) for x in (np.ones(5), sa.negative(operand))))
    """
    faults = [0, 0, signal.SIGSEGV, signal.SIGSEGV, signal.SIGABRT, signal.SIGSEGV, signal.SIGSEGV]
    assert list(map(int, run(script).split())) == faults


@pytest.mark.parametrize(
    ("first", "count", "families"),
    [amount((0, 1, "programs products lookups integers training"), (0, 100, "")), (3000043, 1, "gradients")],
    ids=["drawn", "a masked load that feeds a masked sum"],
)
def test_kernels_stay_inside_their_arrays(first, count, families):
    command = [sys.executable, Path(__file__).with_name("guarded_runs.py"), str(first), str(count), *families.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0 and done.stdout.startswith("0 of"), done.stdout + done.stderr
