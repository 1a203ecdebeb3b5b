"""Gives a costly epilogue a vector pass of its own, where a sparse kernel would apply it to one total at a time.

A scalar `tanh` takes longer than a short row's sum. Kernels that differ only in their epilogues then also share the
code for their sums.
"""

from __future__ import annotations

from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.graph.nodes import Compute
from sparsa.compiler.graph.passes.fusion import are_cheap
from sparsa.compiler.notation.expressions import Apply, Number, accesses, evaluated, substitute
from sparsa.compiler.schedule.sequence import Nest, Scheduled
from sparsa.compiler.scheduling import schedule_computation, separate_epilogue


def with_epilogue_apart(node: Compute, scheduled: Scheduled, backend: Backend) -> tuple[Nest, ...]:
    """The nests for the totals and for their epilogue, or none if it is better left where it is."""
    stage, plan, result = scheduled.initial, scheduled.plans[0], node.result
    is_vector = len(result.shape) == 1 and result.structure is None and result.strides == "packed"
    if not (is_vector and stage.reduction and scheduled.structures) or node.target.is_scatter or node.carries:
        return ()
    if plan.tile or any(loop.vectorized for loop in plan.loops[: plan.inner]):  # its totals come as vectors already
        return ()
    epilogue = substitute(node.value, {stage.reduction: Number(stage.reduction.dtype, 0)})
    if are_cheap([part for part in evaluated(epilogue) if isinstance(part, Apply)]):
        return ()
    if any(access.operand.structure or access.is_scatter for access in accesses(epilogue)):
        return ()
    stages = (own for piece in separate_epilogue(node, stage) for own in schedule_computation(piece, backend))
    return tuple(nest for own in stages for nest in own.alone or [Nest((own,))])
