from typing import NamedTuple

import pytest

from sparsa.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in a folder that holds the small matrix `a.mtx`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SPARSA_DEBUG", raising=False)
    (tmp_path / "a.mtx").write_text("%%MatrixMarket matrix coordinate real general\n3 4 3\n1 1 2.5\n1 4 -1\n3 2 4\n")

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        return Outcome(caught.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def failure(run):
    """The one line with which the command fails."""

    def failure(*arguments):
        status, _, err = run(*arguments)
        assert status in (1, 2)
        assert err.startswith("sparsa: error: ")
        assert err.count("\n") == 1
        return err

    return failure
