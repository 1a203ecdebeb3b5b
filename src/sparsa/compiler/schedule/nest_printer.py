"""Nest as text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable

from sparsa.compiler.notation.expressions import Access, Reduce, array_operand, substitute
from sparsa.compiler.notation.notation_printer import format_operand, show
from sparsa.compiler.schedule.lowered_loops import LoweredLoop
from sparsa.compiler.schedule.nest import WHOLLY, Stage
from sparsa.compiler.schedule.plan import Plan
from sparsa.compiler.schedule.sequence import Nest
from sparsa.compiler.schedule.several_entries import diagonal_rows, grouped_dots, grouped_terms


def format_assignment(stage: Stage) -> str:
    return f"{show(stage.target)} = {show(stage.value, casts=False)}"


def format_nest(nest: Nest, heading: Callable[[Nest], str]) -> str:
    lines = [
        f"# {own.operand.name} is first copied to whole cache lines, if its rows are gathered often"
        for own in nest.realigned
    ]
    for stage in nest.stages:
        kept = ", one block of rows at a time" if stage.result in nest.private else ""
        details = [f"result {format_operand(stage.result)}{kept}"]
        for schedule, plan in zip(stage.schedules, stage.plans):
            details += f"schedule {schedule}", format_plan(plan)
        lines += format_assignment(stage.initial), textwrap.indent("\n".join(details), "    ")
    if nest.alternative:
        lines.append("or, if one row is too much work:")
        lines += (textwrap.indent(format_nest(other, heading), "    ") for other in nest.alternative)
    if title := heading(nest):
        return f"kernel, {title}\n" + textwrap.indent("\n".join(lines), "    ")
    notes = [f"    {note}" for note in lines[: len(nest.realigned)]]
    return "\n".join([f"kernel {lines[len(notes)]}", *lines[len(notes) + 1 :], *notes])


def format_plan(plan: Plan) -> str:
    stage, lines, depth = plan.stage, [], 0
    target, reduction = show(stage.target), stage.reduction

    def line(text: str) -> None:
        lines.append("    " * depth + text)

    if plan.assembly:
        through = ", through a workspace" if plan.assembly.has_workspace else ""
        line(f"# {stage.target.operand.name}: a new pattern{through}")
    elif plan.panels:
        line(f"# the first {plan.panels.origin.name} overwrites {stage.target.operand.name}")
    elif plan.needs_fill:
        line(f"{stage.target.operand.name}[...] = {reduction.identity.value if reduction else 0}")
    if plan.privatised:
        unit = "block" if stage.is_bound else "task"
        line(f"# each {unit} has its own {stage.target.operand.name}; they are combined in order")
    if plan.ranged:
        line(f"# each task runs all the loops, for its own range of {plan.ranged.origin.name}")
    write_depth = None
    for number, loop in enumerate(plan.loops):
        if reduction and number == plan.inner:
            line(f"total[{','.join(m.origin.name for m in plan.tile)}] = {reduction.identity.value}".replace("[]", ""))
            write_depth = depth
        line(_header(plan, loop))
        depth += 1
        for prefetch in loop.origin.prefetches if loop.is_last else ():
            rule = next((f", {own}" for own in plan.memory.prefetches if own.prefetch == prefetch), "")
            line(f"prefetch {show(prefetch.access)}, {prefetch.distance} ahead{rule}")
        for temporary in plan.temporaries.get(loop, ()):
            over = ", ".join(dict.fromkeys(inner.origin.name for inner in temporary.loops))
            line(f"temporary[{over}] = {show(temporary.expression, casts=False)}")
    if reduction is None:
        line(f"{target} = {show(stage.value, casts=False)}")
    elif write_depth is None:
        line(
            _fold(target, reduction, show(reduction.body, casts=False))
            if plan.scatters
            else f"{target} = {show(stage.value, casts=False)}"
        )
    else:
        line(_fold("total", reduction, show(reduction.body, casts=False)))
        depth = write_depth
        finished = substitute(stage.value, {reduction: Access(array_operand("total", reduction.dtype, ()), ())})
        line(
            _fold(target, reduction, "total")
            if plan.scatters or plan.rounds
            else f"{target} = {show(finished, casts=False)}"
        )
    if rotated := plan.memory.rotated:
        lines.append(f"# {rotated.operand.name} is read by whole cache lines, if it is not aligned")
    if streaming := plan.memory.streaming:
        lines.append(f"# {stage.target.operand.name} is {streaming}")
    return "\n".join(lines)


def _fold(place: str, reduction: Reduce, value: str) -> str:
    return f"{place} += {value}" if reduction.is_sum else f"{place} = {reduction.monoid.combine.name}({place}, {value})"


def _header(plan: Plan, loop: LoweredLoop) -> str:
    stage = plan.stage
    found = plan.iterators_of(loop)
    limit = stage.provenance.limit(loop.span) if loop.span else None
    if loop.is_flat:
        source = "values"
    elif loop.positions:
        source = f"positions({loop.positions.access.operand.name})"
    elif found:
        source = f"stored({', '.join(iterator.operand.name for iterator in found)})"
    else:
        source = "one" if loop.single else f"range({'...' if limit is None else limit})"
    marks = ["parallel"] * loop.opens_tasks + ["vectorized"] * loop.vectorized
    if loop.is_marked and loop.origin.binding:
        marks = [loop.origin.binding]
    if loop.origin.intrinsic:
        marks = [mark for mark in marks if mark != "vectorized"] + [f"with the next loop, {loop.origin.intrinsic.name}"]
    if loop in plan.runs:
        marks.append("repeats together")
    if loop.unroll != 1:
        marks.append("unrolled" if loop.unroll == WHOLLY else f"unrolled by {loop.unroll}")
    if loop in (grouped_dots(plan), grouped_terms(plan)):
        marks.append("an entry in each lane")
    elif loop is diagonal_rows(plan):
        marks.append("a row in each lane along diagonals")
    alone = loop.is_first and loop.is_last
    name = loop.origin.name if alone else f"{loop.variable.name} of {loop.origin.name}"
    return f"for {name} in {source}:" + (f"  # {', '.join(marks)}" if marks else "")
