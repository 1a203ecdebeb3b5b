"""Draws programs as `drawing_programs` does, with schedules for a GPU, and runs them in the simulator.

For a long run:  python tests/drawing_gpu_programs.py FIRST_SEED COUNT
With --gpu after those they run on a real GPU, which takes CuPy.
"""

import collections
import importlib
import sys
import traceback

import mock_cuda
import numpy as np
import pytest
from drawing_programs import Program, pick

import sparsa as sa
from sparsa.backends.cuda.device_plan import plan_device
from sparsa.compiler.schedule.schedule import apply_steps


class DeviceProgram(Program):
    def __init__(self, seed):
        super().__init__(seed)
        self.format = "dense" if self.left and self.rng.random() < 0.7 else None  # a GPU builds no new pattern

    def draw_schedule(self):
        """Steps are kept if the planner accepts them, so this tests that what it accepts is free of races."""
        rng, schedule = self.rng, sa.Schedule()
        if rng.random() < 0.35:
            return None
        first = stage = self.main_stage()
        shaping = ["split"] * 5 + ["divide", "fuse", "fuse", "reorder", "reorder", "reorder", "pos", "pos", "pos"]
        marking = ["vectorize", "vectorize", "unroll", "cache", "cache", "cache", "precompute", "bound"]
        kinds = [pick(rng, shaping) for _ in range(rng.integers(8))]
        kinds += [axis for axis in rng.permutation(["block", "warp", "thread"] * 2) if rng.random() < 0.9]
        kinds += [pick(rng, marking) for _ in range(rng.integers(5))]
        for number, kind in enumerate(kinds if stage.loops else ()):
            if kind in ("block", "warp", "thread"):
                longer = schedule.bind(pick(rng, stage.loops).name, str(kind))
            else:
                longer = self.draw_step(schedule, stage, kind, f"v{number}")
            try:
                stage, schedule = apply_steps(longer, first, legal), longer
            except sa.ScheduleError:
                continue
        return schedule


def legal(stage):
    plan_device(stage)
    return stage


def placed(operand):
    """An array keeps its strides."""
    if not isinstance(operand, np.ndarray):
        return mock_cuda.to_gpu(operand)
    base = operand if operand.base is None else operand.base
    start = (operand.ctypes.data - base.ctypes.data) * bool(operand.size)
    cupy = importlib.import_module("cupy")
    rest = cupy.asarray(base.reshape(-1))[start // operand.itemsize :]
    return cupy.lib.stride_tricks.as_strided(rest, operand.shape, operand.strides)


def run_draw(seed, mock=None):
    """Says what became of the draw. Raises if anything else goes wrong."""
    program, schedule = DeviceProgram(seed), None
    if program.dtype.kind == "c":
        return "complex"
    most_blocks = pick(program.rng, [None, None, 1, 2])
    if mock:
        mock.most_blocks = most_blocks
    try:
        schedule = program.draw_schedule()
        operands = {name: placed(operand) for name, operand in program.operands.items()}
        try:
            result = sa.compute(program.text, format=program.format, schedule=schedule, **operands)
        except sa.ScheduleError as error:
            return "needs a CPU" if "new pattern" in str(error) or "Python would" in str(error) else "refused"
        result = result.to("cpu") if isinstance(result, sa.Tensor) else result.get()
        result = result.to_numpy() if isinstance(result, sa.Tensor) and result._pattern.is_array else result
        program.check(result if result.ndim else result[()])
    except Exception as error:
        operands = {
            n: o if not isinstance(o, np.ndarray) else (o.shape, o.strides) for n, o in program.operands.items()
        }
        error.add_note(f"seed {seed}: {program.text}\n{program.dtype} {operands}\nformat {program.format}\n{schedule}")
        raise
    return "default" if schedule is None else "bound" if "bind" in str(schedule) else "serial"


if __name__ == "__main__":
    outcomes, mock = collections.Counter(), None if "--gpu" in sys.argv else mock_cuda.install(pytest.MonkeyPatch())
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        try:
            outcomes[run_draw(seed, mock)] += 1
        except Exception:
            outcomes["failed"] += 1
            if mock:
                mock.queues.clear()
            print(traceback.format_exc(-2), flush=True)
    print(dict(outcomes))
    sys.exit(bool(outcomes["failed"]))
