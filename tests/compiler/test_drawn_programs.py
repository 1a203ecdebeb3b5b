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


def test_walks_for_fast_gathers_run_here(tmp_path):
    """Rows of every length around a vector's; and so few entries that the walk is scalar. Idle lanes meet infinity."""
    script = """
        from dataclasses import replace
        import sparsa.backends.cpu.backend as driver

        target = replace(driver.host_target(), gather_lanes=8)
        driver.host_target = lambda: target
        for dtype in "f4", "f8", "i8":
            for stored in np.tri(27, 26, -1, bool), np.eye(27, 26, dtype=bool):
                a, x = stored * np.arange(1, 27, dtype=dtype), -np.arange(27, dtype=dtype)[1:]
                tensor = sa.asarray(a).asformat("csr")
                assert_matches(tensor @ x, a @ x)
                assert_matches((tensor * x).to_numpy(), a * x)
                assert_matches(tensor.asformat("(i, j) -> (i: dense, j: compressed(index=8))") @ x, a @ x)
        x = np.array([np.inf, *range(25)], "f4")
        a = np.tri(27, 26, -1, "f4") * (x < np.inf)
        assert_matches(sa.asarray(a).asformat("csr") @ x, a[:, 1:] @ x[1:])
        print(sa.stats()["compiles"])
    """
    assert int(run(script, SPARSA_CACHE_DIR=tmp_path)) >= 9
