"""`benchmarks/gpu_check.py`, on the simulated device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "gpu_check.py"


def checked(tmp_path, *arguments, python=()):
    """Its exit status and its report. It has to find Sparsa by itself."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST_"))}
    command = [sys.executable, *python, SCRIPT, *arguments]
    status = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True).returncode
    return status, (tmp_path / "gpu-report.txt").read_text()


def test_it_runs_tests_and_times_kernels_apart_from_launches(tmp_path):
    """`STRESS=full` adds the other stages."""
    stages = ["tests", "products", *["attention", "gat"] * (os.environ.get("STRESS") == "full")]
    status, report = checked(tmp_path, "--simulate", "--tests", "autocast", "--stages", *stages)
    assert status == 0 and report.endswith(", ".join(f"{stage} passed" for stage in stages) + "\n"), report
    assert "SIMULATED" in report and "1 passed, 0 failed" in report and "A @ X, width 16: matches" in report
    assert "kernels    sparsa       5 ms" in report and "launching  sparsa" in report  # the mock's time for a kernel


def test_a_stage_that_overruns_is_stopped_and_the_next_still_starts(tmp_path):
    status, report = checked(tmp_path, "--simulate", "--minutes", "0")
    assert status == 1 and report.count("stopped after") == 4 and report.endswith("gat FAILED\n")


def test_it_names_the_packages_that_are_missing(tmp_path):
    status, report = checked(tmp_path, python=["-S"])
    assert status == 1 and "pip install" in report and '"cuda-bindings' in report
