"""A short run of the property test. For a long one, run `drawing_programs.py FIRST_SEED COUNT`."""

import collections

import pytest
from drawing_programs import run_draw
from processes import run


def test_drawn_programs_match_numpy():
    outcomes = collections.Counter(map(run_draw, range(150)))
    assert outcomes["scheduled"] >= outcomes.total() / 2, outcomes


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_schedules_for_other_vector_widths_run_here(vector_bytes, tmp_path):
    """Arm's and AVX-512's tiles, as this processor's instructions. The cache is keyed on the host, so it is private."""
    script = f"""
        from dataclasses import replace
        import sparsa.backends.cpu.backend as driver

        target = replace(driver.host_target(), vector_bytes={vector_bytes}, vector_registers=32)
        driver.host_target = lambda: target
        (tensor, a), x = sparse(40, 40, dtype="f4"), array(40, 150, dtype="f4")
        assert_matches(tensor @ x, a @ x)
        assert_matches(tensor.T @ x, a.T @ x)
        assert_matches(x.T.copy() @ tensor, x.T @ a)
        assert_matches(sa.matmul(a, x), a @ x)
        assert_matches(tensor.asformat("bsr(4,4)") @ x, a @ x)
        assert_matches(sa.einsum("ij,id,jd->ij", tensor, x, x), a * (x @ x.T))
        print(sa.stats()["compiles"])
    """
    assert int(run(script, SPARSA_CACHE_DIR=tmp_path)) >= 6
