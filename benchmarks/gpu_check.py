"""Checks Sparsa on an NVIDIA GPU, and times it beside cuSPARSE and PyTorch. It writes one report as it goes.

It runs from a clone, and installs nothing. Each stage has a process of its own, so a crash or a hang ends only that.
"""

import argparse
import importlib.metadata
import os
import platform
import random
import re
import subprocess
import sys
import threading
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIMED = "products", "attention", "gat"
SHARE_FOR_TESTS, MOST_TEST_PROCESSES = 0.45, 4
SPARE_SECONDS = 15  # for the last test to end, and for a stage that is killed to die


class Report:
    def __init__(self, path: Path) -> None:
        self._file, self._lock = path.open("w", encoding="utf-8"), threading.Lock()

    def write(self, line: str = "") -> None:
        with self._lock:
            print(line, file=self._file, flush=True)
            print(line, flush=True)


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5).stdout.strip() or "unknown"
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"


def describe_machine(report: Report) -> list[str]:
    """Gives the requirements that are missing."""
    report.write(f"Sparsa at {output_of('git', 'describe', '--always', '--dirty')}, {time.strftime('%Y-%m-%d')}")
    report.write(f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores")
    query = "--query-gpu=name,compute_cap,driver_version,memory.total,memory.used"
    report.write(f"GPU, capability, driver, memory, in use: {output_of('nvidia-smi', query, '--format=csv,noheader')}")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, missing = project["optional-dependencies"], []
    for requirement in *project["dependencies"], *extras["cuda"], *extras["torch"], "pytest":
        name = re.split("[<>=;]", requirement)[0]
        try:
            report.write(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            missing.append(requirement)
    return missing


def run_stage(report: Report, stages: list[list[str]], seconds: float, is_simulated: bool) -> bool:
    """Runs this file with each list of arguments, all at once. Whether all of them succeeded."""
    paths = ROOT / "src", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONIOENCODING": "utf-8"}
    environment["SPARSA_SIMULATED_GPU"] = "1" * is_simulated
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8", "errors": "replace"}
    command, end = [sys.executable, "-u", "-X", "faulthandler", __file__, *sys.argv[1:]], time.monotonic() + seconds
    children = [subprocess.Popen([*command, *stage], env=environment, **options) for stage in stages]

    def relay(child: subprocess.Popen) -> None:
        for line in child.stdout:
            report.write(line.rstrip())

    readers = [threading.Thread(target=relay, args=(child,), daemon=True) for child in children]
    try:
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join(max(end - time.monotonic(), 0))
        return [child.wait(max(end - time.monotonic(), 0.1)) for child in children] == [0] * len(children)
    except subprocess.TimeoutExpired:
        report.write(f"stopped after {seconds:.0f} s")
        return False
    finally:
        for child in children:
            child.kill()


class TestShare:
    """A plugin by which pytest runs one share of the tests, shows each failure at once, and stops in time."""

    def __init__(self, number: int, count: int, end: float) -> None:
        self.number, self.count, self.end = number, count, end
        self.outcomes = dict.fromkeys(("passed", "failed", "skipped", "not reached"), 0)

    def pytest_collection_finish(self, session) -> None:
        random.Random(0).shuffle(session.items)  # so that a run that is cut short has tried some of each kind
        session.items[:] = session.items[self.number :: self.count]
        self.session, self.outcomes["not reached"] = session, len(session.items)

    def pytest_collectreport(self, report) -> None:
        if report.failed:
            print(f"FAILED to load {report.nodeid}\n{report.longreprtext}", file=sys.__stdout__)

    def pytest_runtest_logreport(self, report) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.outcome] += 1
            self.outcomes["not reached"] -= report.when != "teardown"
        if not report.passed:
            cause = report.longrepr[2] if report.skipped else "\n".join(report.longreprtext.splitlines()[-25:])
            print(f"{report.outcome.upper()} {report.nodeid}\n{cause}", file=sys.__stdout__)
        if time.time() > self.end:
            self.session.shouldstop = "out of time"


def run_tests(share: TestShare, keywords: str, is_simulated: bool) -> bool:
    """After a bad address, a GPU fails all further work, so ten failures are enough."""
    import pytest

    quiet = "-p", "no:terminal", "-p", "no:cacheprovider", "--capture=sys"
    tests = ROOT / "tests/backends/cuda" / ("test_inside_pytorch.py" if is_simulated else "")
    pytest.main([str(tests), "-m", "gpu", "-k", keywords, "--maxfail=10", *quiet], [share])
    print(", ".join(f"{count} {outcome}" for outcome, count in share.outcomes.items()))
    return share.outcomes["passed"] > 0 and not share.outcomes["failed"] and not share.session.testsfailed


def check(options: argparse.Namespace) -> bool:
    end, report, results = time.monotonic() + options.minutes * 60 - SPARE_SECONDS, Report(options.report), {}
    if missing := describe_machine(report):
        report.write("Packages are missing. Run: pip install " + " ".join(f'"{own}"' for own in missing))
        return False
    if options.simulate:
        report.write("SIMULATED: no GPU is used, and the times mean nothing.")
    for number, stage in enumerate(stages := options.stages):
        report.write(f"\n== {stage} ==")
        left = max(end - time.monotonic(), 0)
        if stage == "tests":
            seconds = left * (SHARE_FOR_TESTS if len(stages) > 1 else 1)
            count = 1 if options.simulate else min(MOST_TEST_PROCESSES, os.cpu_count() or 1)
            stop = time.time() + seconds - SPARE_SECONDS
            calls = [["--run", stage, str(share), str(count), str(stop)] for share in range(count)]
        else:
            seconds = left / (len(stages) - number)
            calls = [["--run", stage, str(time.time() + seconds - SPARE_SECONDS)]]
        results[stage] = run_stage(report, calls, seconds, options.simulate)
    report.write("\n" + ", ".join(f"{stage} {'passed' if own else 'FAILED'}" for stage, own in results.items()))
    print(f"The report is in {options.report}")
    return all(results.values())


def run_in_child(options: argparse.Namespace) -> bool:
    stage, *numbers = options.run
    if stage == "tests":
        return run_tests(
            TestShare(int(numbers[0]), int(numbers[1]), float(numbers[2])), options.tests, options.simulate
        )
    import gpu_cases

    return gpu_cases.run(stage, options.graphs, float(numbers[0]), options.simulate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", help="files of square matrices; by default, two random graphs")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--minutes", type=float, default=8, help="it ends within this time")
    parser.add_argument("--stages", nargs="+", choices=("tests", *TIMED), default=["tests", *TIMED])
    parser.add_argument("--tests", default="", help="chooses among the tests, as pytest's -k does")
    parser.add_argument("--simulate", action="store_true", help="tries this script without a GPU, at tiny sizes")
    parser.add_argument("--run", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    sys.exit(not (run_in_child(given) if given.run else check(given)))
