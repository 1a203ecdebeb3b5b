import sys

import numpy as np
import pytest
from processes import run
from samples import array, assert_matches, sparse
from stress.amounts import amount
from systems import only_linux

import sparsa as sa


@pytest.mark.parametrize("size", [1, 100, 10_000, 1_000_000])
def test_results_are_aligned_and_writeable(size):
    result = sa.negative(np.ones(size))
    assert result.ctypes.data % 64 == 0 and result.flags.writeable and (result == -1).all()


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    x = array(50_000)
    result = sa.negative(x)
    address, view = result.ctypes.data, result[10:][::2]
    del result
    others = [sa.abs(x) for _ in range(3)]
    assert address not in [other.ctypes.data for other in others]
    assert_matches(view, -x[10::2])
    del view
    assert sa.abs(x).ctypes.data == address


def test_a_sparse_result_outlives_its_operands():
    (first, a), (second, b) = sparse(300, 300), sparse(300, 300, seed=1)
    rows = (first + second)[5:9]
    for _ in range(3):
        first, second = second - first, first
    assert_matches(rows, (a + b)[5:9])


def test_calls_leave_reference_counts_alone():
    tensor, x, out = sparse(6, 6)[0], array(6), np.empty(6)

    def counts_after_calls():
        for _ in range(100):
            tensor @ x, tensor * x, sa.matmul(tensor, x, out=out)
        return [sys.getrefcount(value) for value in (tensor, tensor.values, x, out)]

    assert counts_after_calls() == counts_after_calls()


@only_linux
def test_memory_stays_flat_over_many_calls():
    calls_for_a_trace = amount(10, 1)
    script = f"""
        import contextlib
        a, x, huge = sparse(40, 40)[1], array(40, 16), hypersparse()
        sa.from_coo([[5], [7]], [1.0], shape=(10**5, HUGE), format=huge._pattern.sized_format).max(1)

        def resident_after(calls):
            for call in range(calls):
                tensor = sa.asarray(a, format="csr")
                tensor @ x, tensor.T @ x, tensor @ tensor, tensor + tensor.T, sa.softmax(tensor)
                with contextlib.suppress(MemoryError):
                    huge.max(1)
                if call % {calls_for_a_trace} == 0:
                    with contextlib.suppress(MemoryError):
                        huge.min(1)  # which is traced every time, since no call of it has ever succeeded
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        before = resident_after(200)
        print(resident_after(1000) - before)
    """
    assert int(run(script, SPARSA_OPTIMIZE="always")) < 2**19  # so that all compiling is done before it measures
