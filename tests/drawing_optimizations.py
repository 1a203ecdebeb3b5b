"""Runs each drawn program from its light code and from its best, and compares their bits.

python tests/drawing_optimizations.py FIRST_SEED COUNT
"""

import sys
from unittest import mock

import conftest  # noqa: F401  (small inputs take the threaded and prefetching paths)
import drawing_functions
import drawing_loops
import drawing_programs
import drawing_reductions
import drawing_selections
import numpy as np

from sparsa import heuristics
from sparsa.autotune.measuring import stored_values
from sparsa.backends.cpu.backend import CpuBackend
from sparsa.backends.cpu.executable import Executable
from sparsa.backends.cpu.runtime.light_code import LightLibrary
from sparsa.backends.cpu.runtime.support import load_program
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.compiler.scheduled_program import Program
from sparsa.storage.pattern import Stored

FAMILIES = (
    drawing_programs.run_draw,
    lambda seed: drawing_functions.run_draw(drawing_functions.check_fusion, seed),
    lambda seed: drawing_functions.run_draw(drawing_functions.check_gradients, seed),
    lambda seed: drawing_loops.run_draw(seed * drawing_loops.DRAWS_PER_PROGRAM),
    lambda seed: drawing_reductions.run_draw(seed * drawing_reductions.DRAWS_PER_PROGRAM),
    lambda seed: drawing_selections.run_draw(seed * drawing_selections.DRAWS_PER_PROGRAM),
)


def bits(result):
    """Which NaN an operation passes on is the processor's choice, by the order of its operands."""
    values = np.asarray(stored_values(result))
    if is_inexact(values.dtype):
        values = np.array([values.real, values.imag]) if values.dtype.kind == "c" else values
        values = np.where(np.isnan(values), values.dtype.type("nan"), values)
    return values.tobytes(), isinstance(result, Stored) and np.array(result.pattern.entries().indices).tobytes()


def compare(run):
    """Gives the number of calls that were compared while `run()` ran."""
    calls = []

    def load(self, program, is_light):
        entry, library = load_program(f"{program.key} {is_light}", lambda: program.module, is_light)
        assert isinstance(library, LightLibrary) == is_light
        return Executable(program.graph, program.boundary, entry, lambda body: self.load(Program(body, self)))

    def load_both(self, program):
        light, best = load(self, program, True), load(self, program, False)

        def run_both(*arguments):
            first, second = light.run(*arguments), Executable.run(best, *arguments)
            assert [*map(bits, first or ())] == [*map(bits, second or ())], (first, second)
            calls.append(program)
            return second

        best.entry, best.run = None, run_both
        return best

    with (
        mock.patch.object(CpuBackend, "load", load_both),
        mock.patch.object(heuristics, "WORK_TO_OPTIMIZE", 2**62),
        mock.patch.dict("os.environ", SPARSA_OPTIMIZE="auto"),
    ):
        run()
    return len(calls)


def run_draw(seed):
    return compare(lambda: FAMILIES[seed % len(FAMILIES)](seed))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(run_draw, range(first, first + count))), "calls gave the same bits")
