"""Writes tuning records by hand, so that tests of what follows from them depend on no timing."""

from contextlib import contextmanager

from sparsa.formats.parser import as_format
from sparsa.frontend.dispatch import forget_programs
from sparsa.graph.layouts import convertible
from sparsa.records.log import append_records, log_path
from sparsa.records.record import Choice, Option, Record, processor_name
from sparsa.tuning.listing import trace_for_tuning


def record(function, arguments, options_of):
    """`options_of(candidates)` gives each task's options beside the default, which takes one second."""
    _, planner, call = trace_for_tuning(function, arguments, {})
    records = []
    for task in planner.tasks:
        options = Option(Choice(), 1.0), *options_of(planner.candidates(task, call))
        records.append(Record(task.key, processor_name(planner.target), call.situation(task, 3), options))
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
