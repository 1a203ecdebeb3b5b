"""Lowers `Substitute`. The rows take turns, and the columns of the right-hand side share vectors and threads."""

from __future__ import annotations

import functools

from sparsa.backends.cpu.runtime.failures import SINGULAR
from sparsa.backends.cpu.runtime.threads import count_tasks, even_share
from sparsa.compiler.graph.substitution import Substitute
from sparsa.compiler.loop.loop_expressions import (
    ONE,
    ZERO,
    ceiling_divide,
    minimum,
)
from sparsa.compiler.lower.frame import Frame
from sparsa.compiler.lower.sweeps import Sweep

_LINE = 64  # bytes, which two threads should not both write


def substitute(frame: Frame, node: Substitute) -> None:
    builder, x = frame.builder, frame.allocate_array(node.result)
    fail = functools.partial(frame.status.fail, SINGULAR)
    frame.copy(x, frame.buffers[node.b].data, frame.value_count(node.b))
    if len(node.b.shape) == 1:
        with frame.kernel():
            Sweep(frame, node, ZERO, ONE, fail).run()
        return
    width, unit = frame.size(node.b.shape[1]), _LINE // node.b.dtype.itemsize
    with frame.kernel():
        lines = builder.let(ceiling_divide(width, unit), "lines")
        tasks = builder.let(count_tasks(frame.value_count(node.matrix) * width, lines, 1), "tasks")
        with builder.parallel(tasks) as task:
            first, last = (minimum(even_share(lines, number, tasks) * unit, width) for number in (task, task + 1))
            Sweep(frame, node, builder.let(first, "first"), builder.let(last, "last"), fail).run()
