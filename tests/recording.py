"""Tries candidates and writes tuning records by hand, so that tests of what follows depend on no timing."""

from contextlib import contextmanager

from sparsa.autotune.isolation import operand_values, without_updates
from sparsa.autotune.listing import traced_for_tuning
from sparsa.autotune.trials import Trials
from sparsa.compiler.formats.format import as_format
from sparsa.compiler.graph.format_candidates import convertible
from sparsa.compiler.records.log import append_records, log_path
from sparsa.compiler.records.record import Choice, Option, Record
from sparsa.dispatch.programs import forget_programs


def try_alone(function, arguments, choose):
    """Does with each of `choose(candidates)` all that a search would do with a winner. Gives their choices."""
    with traced_for_tuning(function, arguments, {}) as (traced, planner, call):
        graph = without_updates(planner.graph)
    values, tried = operand_values(graph, traced.flat, traced.patterns, planner.backend), []
    for task in (task for task in planner.tasks if all(operand in values for operand in task.operands[1:])):
        choices = [candidate.choice for candidate in choose(planner.candidates(task, call))]
        trials = Trials(task, values, planner.backend) if choices else None
        for choice in choices:
            assert trials.is_right(choice, trials.prepare(choice)), (task.key, choice)
            assert all(trials.conversion_seconds(*item) > 0 for item in choice.layout)
            tried.append(choice)
    return tried


def record(function, arguments, options_of):
    """`options_of(candidates)` gives each task's options beside the default, which takes one second."""
    with traced_for_tuning(function, arguments, {}) as (_, planner, call):
        records = []
    for task in planner.tasks:
        options = Option(Choice(), 1.0), *options_of(planner.candidates(task, call))
        records.append(Record(task.key, planner.backend.processor, call.situation(task, 3), options))
    append_records(records)
    forget_programs({task.key for task in planner.tasks})
    return records


def clear_log():
    log_path().unlink(missing_ok=True)


def winning(candidate):
    return Option(candidate.choice, 0.1, (0.0,) * len(candidate.choice.layout))


def with_format(text, number=1):
    """Makes one format win for an operand."""

    def options_of(candidates):
        if not convertible(candidates.task, candidates.task.operands[number]):
            return []
        return [winning(candidates.make(((number, as_format(text, 2)),), {}))]

    return options_of


@contextmanager
def plan_with(function, arguments, choose):
    """Gives the choices, which hold until the block ends."""
    records = record(function, arguments, lambda candidates: [winning(choose(candidates))])
    try:
        yield [found.options[1].choice for found in records]
    finally:
        clear_log()
        forget_programs({found.task for found in records})
