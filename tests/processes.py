"""Runs scripts in fresh interpreters, for what is decided once for each process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import sparsa

_PATH = os.pathsep.join([str(Path(sparsa.__file__).parents[1]), str(Path(__file__).parent)])
# Scanning the imported objects for cycles, as they come and at the exit, would take a quarter of a short script's time.
_PRELUDE = """import gc, os, sys
gc.disable()
import numpy as np
import sparsa as sa
from samples import *
gc.freeze()
gc.enable()
"""


def start(script, **environment):
    settings = os.environ | {"PYTHONPATH": _PATH} | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script)]
    return subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, patience=120):
    """The output of a process, which must succeed. `patience` only keeps a hang from stopping the suite."""
    try:
        output, errors = process.communicate(timeout=patience)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise AssertionError("the script hangs") from None
    assert process.returncode == 0, errors
    return output.strip()


def run(script, **environment):
    return finish(start(script, **environment))


def run_uncollected(script, **environment):
    """With no garbage collection, which would take two fifths of a script that imports PyTorch."""
    return run(f"gc.disable()\n{textwrap.dedent(script)}\ngc.freeze()", **environment)
