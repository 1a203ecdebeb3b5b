import re
from pathlib import Path

import pytest

import sparsa as sa


@pytest.fixture
def counts(run, tmp_path, monkeypatch):
    """Gives the kernels and the tuning records that `sparsa cache` lists, in a cache of this test's own."""
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path / "cache"))

    def counts():
        status, out, _ = run("cache")
        assert status == 0
        return tuple(int(re.search(rf"{label} +(\d+)", out)[1]) for label in ("Kernels", "Tuning records"))

    return counts


def test_tuning_leaves_a_record_that_can_be_cleared(run, counts):
    sa.write("b.mtx", sa.random((300, 200), density=0.1, rng=0))
    assert counts() == (0, 0)
    status, out, _ = run("tune", "b.mtx", "--width", 11, "--seconds", 1)
    assert status == 0
    assert "300 x 200, 6,000 entries, float32" in out
    assert "width 11" in out
    kernels, records = counts()
    assert kernels > 0
    assert records == 1
    assert "Removed 1 tuning record" in run("cache", "clear", "--records").out
    assert counts() == (kernels, 0)

    Path("cache/kernels/notes.txt").write_text("mine")
    assert run("cache", "clear").status == 0
    assert counts() == (0, 0)
    assert Path("cache/kernels/notes.txt").exists()


def test_mistakes(failure):
    Path("t.tns").write_text("1 1 1 2.5\n")
    assert "rank 3" in failure("tune", "t.tns")
    assert "--width" in failure("tune", "a.mtx", "--width", 0)
    assert "purge" in failure("cache", "purge")
