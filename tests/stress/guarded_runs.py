"""Runs drawn programs with every array against a guard page: once ending there, and once beginning there.

Each runs so from its light code, and then from its best.

    python tests/stress/guarded_runs.py FIRST_SEED COUNT [FAMILY ...]

A stray access kills the worker. Its family, seed and side are printed, and another worker goes on from the next draw.
"""

import argparse
import faulthandler
import mmap
import os
import sys
import traceback
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import conftest  # noqa: F401  (small inputs take the threaded, prefetching and streaming paths)
import drawing_candidates
import drawing_functions
import drawing_loops
import drawing_programs
import drawing_selections
import numpy as np
from stress import drawing_workloads
from stress.guard_pages import Guards

from sparsa import heuristics
from sparsa.backends.cpu.runtime import linker

FAMILIES = {
    "programs": drawing_programs.run_draw,
    "fusion": lambda seed: drawing_functions.run_draw(drawing_functions.check_fusion, seed),
    "gradients": lambda seed: drawing_functions.run_draw(drawing_functions.check_gradients, seed),
    "loops": drawing_loops.run_draw,
    "selections": lambda seed: drawing_selections.run_draw(seed * 13),  # a new program at every third seed
    "candidates": drawing_candidates.run_draw,
    "products": drawing_workloads.products,
    "lookups": drawing_workloads.lookups,
    "integers": drawing_workloads.integers,
    "training": drawing_workloads.training,
}


def choose_code(code):
    os.environ["SPARSA_OPTIMIZE"] = {"light": "auto", "best": "always"}[code]
    heuristics.WORK_TO_OPTIMIZE = 2**62
    for library in list(linker._LOADED.values()) if code == "best" else ():
        if isinstance(library, linker.LightLibrary):
            library.optimized()


def work(runs, progress):
    """`progress` is shared with the parent: the run in hand, the failures and the arrays that were guarded."""
    faulthandler.enable()
    guards, before = Guards(), progress[2]
    while progress[0] < len(runs):
        family, seed, side, code = runs[progress[0]]
        choose_code(code)
        guards.place(side)
        try:
            FAMILIES[family](seed)
        except Exception:
            progress[1] += 1
            print(
                f"WRONG: {family} {seed}, arrays {side} at a guard, {code} code\n{traceback.format_exc(-3)}", flush=True
            )
        progress[0], progress[2] = progress[0] + 1, before + guards.count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    given = parser.parse_args()
    if unknown := set(given.families) - set(FAMILIES):
        parser.error(f"there is no family {unknown.pop()}")
    seeds = range(given.first_seed, given.first_seed + given.count)
    ways = [(side, code) for code in ("light", "best") for side in ("end", "begin")]
    runs = [(name, seed, *way) for seed in seeds for name in given.families or FAMILIES for way in ways]
    progress = np.frombuffer(mmap.mmap(-1, 24), np.int64)
    while progress[0] < len(runs):
        if not (worker := os.fork()):
            try:
                work(runs, progress)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])) > 0:
            return status
        if status:
            print("CRASHED: {} {}, arrays {} at a guard, {} code".format(*runs[progress[0]]), flush=True)
            progress[:2] += 1
    print(f"{progress[1]} of {len(runs)} runs failed; {progress[2]:,} arrays were guarded")
    return int(progress[1] > 0)


if __name__ == "__main__":
    sys.exit(main())
