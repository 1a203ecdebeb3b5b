"""The search itself. A fake clock stands in for timing where the outcome matters."""

import numpy as np
import pytest
from recording import try_alone
from samples import array, assert_matches, sparse

import sparsa as sa
from sparsa import heuristics
from sparsa.autotune import search, tuner
from sparsa.autotune.isolation import operand_values
from sparsa.autotune.listing import traced_for_tuning
from sparsa.autotune.trials import Trials
from sparsa.compiler.records.log import read_log


def product(A, x):
    return A @ x


@pytest.fixture
def operands():
    return sa.constant(sparse(40, 48, density=0.6)[0]), array(48)


@pytest.fixture
def speeds(monkeypatch):
    """Gives each run the seconds that `speeds.of(choice)` says, and ends the search after a few candidates."""

    class Speeds:
        whole = 1.0, 0.5
        of = staticmethod(lambda choice: 0.5 if choice.layout else 1.0)
        alter = staticmethod(lambda choice, run: run)
        prepared = 0

    prepare, vary = Trials.prepare, search.Search._vary

    def timed_prepare(self, choice):
        Speeds.prepared += 1
        real = Speeds.alter(choice, prepare(self, choice))
        run = lambda: real()  # noqa: E731
        run.seconds, run.results = Speeds.of(choice), real
        return run

    def vary_briefly(self, *arguments):
        vary(self, *arguments)
        self._pending[:] = [c for c in self._pending if c.choice.layout][: max(0, 3 - self.tried)]

    monkeypatch.setattr(Trials, "prepare", timed_prepare)
    monkeypatch.setattr(search.Search, "_vary", vary_briefly)
    monkeypatch.setattr(search, "seconds_per_call", lambda runs, *_: [run.seconds for run in runs])
    monkeypatch.setattr(tuner, "seconds_per_call", lambda runs, *_: list(Speeds.whole[: len(runs)]))
    return Speeds


def test_a_task_is_timed_without_the_tensor_whose_pattern_it_reads():
    def function(A, x):
        return (A * x).with_values(sa.cos(A.values)) @ x, sa.softmax(A, axis=1).T @ x

    def layouts(candidates):
        return filter(None, [candidates.make(layout, {}) for layout in candidates.layouts_near(())][:2])

    assert any(choice.layout for choice in try_alone(function, (sparse(40, 40)[0], array(40)), layouts))


@pytest.mark.parametrize("length", [200, 3000])
def test_a_trial_gives_the_bits_of_the_real_kernel_on_short_and_long_rows(length):
    """The second is long enough that its sums are flushed, which the code for the first leaves out."""
    A, x = sa.asarray(np.full((3, length), 0.1, "f4"), "csr"), np.full(length, 0.3, "f4")
    with traced_for_tuning(product, (A, x), {}) as (traced, planner, _):
        (task,) = planner.tasks
    values = operand_values(planner.graph, traced.flat, traced.patterns, planner.backend)
    (found,) = Trials(task, values, planner.backend).default()
    assert np.array_equal(found, A @ x)


def test_the_report_and_later_calls(operands, speeds, capsys):
    jitted = sa.jit(product)
    expected, hits = jitted(*operands), sa.stats()["tuned_hits"]
    report = sa.tune(jitted, *operands, seconds=600, progress=True)
    assert report.speedup == 2 and report.conversion_seconds > 0 and report.calls_to_repay == 1
    assert "A" in report.tasks[0].chosen.formats and "default 1.00 s, tuned 500 ms: 2.00x" in capsys.readouterr().err
    compiles = sa.stats()["compiles"]
    assert_matches(jitted(*operands), expected)
    assert sa.stats()["tuned_hits"] == hits + 1 and sa.stats()["compiles"] == compiles
    assert "once for each constant" in str(jitted.explain(*operands))


@pytest.mark.parametrize("x", [array(48), np.zeros(48)])
def test_a_fast_kernel_that_writes_zeros_is_rejected(operands, speeds, x):
    speeds.alter = lambda choice, run: (lambda: [np.zeros(40)]) if choice.layout else run
    report = sa.tune(product, operands[0], x, seconds=600)
    assert report.tasks[0].wrong == report.tasks[0].tried > 0 and report.speedup == 1
    assert not sa.jit(product).explain(*operands).conversions


def test_a_winner_that_loses_in_the_whole_program_is_not_kept(operands, speeds):
    speeds.whole = 1.0, 1.1
    assert sa.tune(product, *operands, seconds=600).speedup == 1
    assert not sa.jit(product).explain(*operands).conversions


def test_a_candidate_that_was_only_lucky_does_not_push_out_the_best(operands, speeds, monkeypatch):
    def alter(choice, run):
        choices.append(choice)
        return run

    def timed(runs, rounds, seconds):
        """While the second candidate is first timed, all that it is set beside runs slowly."""
        is_busy = rounds == 1 and len(choices) == 3
        return [run.seconds * (10 if is_busy and run is not runs[-1] else 1) for run in runs]

    choices = []
    speeds.alter, speeds.of = alter, lambda choice: {1: 1.0, 2: 0.5}.get(len(choices), 0.9)
    monkeypatch.setattr(search, "seconds_per_call", timed)
    monkeypatch.setattr(heuristics, "FINALISTS", 1)
    monkeypatch.setattr(heuristics, "SLOW_TASK_SECONDS", 2)
    assert sa.tune(product, *operands, seconds=600).tasks[0].tuned_seconds == 0.5


def test_a_candidate_that_needs_too_much_memory_is_skipped(operands, speeds):
    def alter(choice, run):
        if speeds.prepared == 2:
            raise MemoryError
        return run

    speeds.alter = alter
    report = sa.tune(product, *operands, seconds=600)
    assert report.tasks[0].too_large == 1 and report.speedup == 2 and "1 too large" in str(report)


def test_an_interruption_keeps_the_best_so_far(operands, speeds):
    def alter(choice, run):
        if speeds.prepared == 3:
            raise KeyboardInterrupt
        return run

    speeds.alter = alter
    with pytest.raises(KeyboardInterrupt):
        sa.tune(product, *operands, seconds=600)
    assert sa.jit(product).explain(*operands).conversions


def test_an_unfinished_search_keeps_an_earlier_gain(operands, speeds):
    def interrupt(choice, run):
        if choice.layout:
            raise KeyboardInterrupt
        return run

    sa.tune(product, *operands, seconds=600)
    speeds.alter = interrupt
    with pytest.raises(KeyboardInterrupt):
        sa.tune(product, *operands, seconds=600)
    sa.tune(product, *operands, seconds=0)
    assert sa.jit(product).explain(*operands).conversions


def test_tuning_on_an_infinity(operands, speeds):
    A, x = operands
    x[3] = np.inf
    expected = A @ x
    sa.tune(product, A, x, seconds=600)
    np.testing.assert_allclose(sa.jit(product)(A, x), expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda A, x: sa.scan(lambda y, step: (A.T @ (A @ y) * step, sa.sum(y)), x, x[:3] / 99),
        lambda A, x: (A * A + A.T.T) @ x + sa.cumsum(x)[:40],
        lambda A, x: sa.segment_sum(x[sa.arange(9) * 2], sa.arange(9) % 2, 2),
    ],
)
def test_any_program_can_be_tuned(operands, speeds, function):
    speeds.of = lambda choice: 1.0 if choice.schedule is None and not choice.layout else 0.5
    jitted = sa.jit(function)
    expected, report, before = jitted(*operands), sa.tune(jitted, *operands, seconds=600), sa.stats()
    assert len(report.tasks) == len(sa.tasks(jitted, *operands)) > 0
    np.testing.assert_allclose(np.hstack(jitted(*operands)), np.hstack(expected), rtol=1e-9)
    assert sa.stats()["tuned_misses"] == before["tuned_misses"]


def test_tuning_a_training_step_changes_no_parameter(speeds):
    weights, (X, _) = sa.Parameter(array(48, 4)), sparse(10, 48)
    step = sa.optim.SGD([weights], lr=0.1, momentum=0.9).minimize(lambda W, X: sa.sum(sa.tanh(X @ W)))
    step(X)
    before = weights.to_numpy().copy()
    assert sa.tune(step, X, seconds=600).tasks
    assert np.array_equal(weights.to_numpy(), before)
    step(X)
    assert not np.array_equal(weights.to_numpy(), before)


def test_with_no_time_the_default_is_recorded(operands):
    assert sa.tune(product, *operands, seconds=0).speedup == 1
    ((found,),) = read_log().by_task.values()
    assert len(found.options) == 1


def test_the_candidates_cover_every_family():
    rng = np.random.default_rng(0)
    blocks = sa.asarray(np.kron(rng.random((60, 600)) < 0.2, np.ones((4, 4), "f4")), "csr")
    found = "\n".join(
        str(c)
        for x in (array(2400, dtype="f4"), array(2400, 32, dtype="f4"))
        for c in sa.tasks(product, blocks, x)[0].candidates()
    )
    for family in (
        "i // 4: dense, j // 4",
        "slice=",
        "bucketed",
        "(j // 256",
        "index=16",
        "permuted",
        "grouped",
        "A: dense",
    ):
        assert family in found


@pytest.mark.parametrize(("seconds", "error"), [(-1, ValueError), (float("nan"), ValueError), ("5", TypeError)])
def test_bad_arguments(operands, seconds, error):
    with pytest.raises(error, match="seconds"):
        sa.tune(product, *operands, seconds=seconds)
    with pytest.raises(TypeError, match="function to tune"):
        sa.tune(*operands)
    with pytest.raises(IndexError, match="id 48"):
        sa.tune(sa.take, operands[1], np.array([48]))


@pytest.mark.parametrize("shape", [(0, 12), (12, 0)])
def test_empty_operands_have_candidates(shape):
    for x in array(shape[1]), array(shape[1], 0), array(shape[1], 4):
        assert sa.tasks(product, sparse(*shape)[0], x)[0].candidates()


def test_a_constant_batch_of_another_size_does_not_recompile():
    sa.matmul(sa.constant(array(3, 21)), weights := array(21, 23))
    before = sa.stats()["compiles"]
    assert_matches(sa.matmul(sa.constant(array(5, 21)), weights), array(5, 21) @ weights)
    assert sa.stats()["compiles"] == before


def test_the_seconds_may_be_an_array_of_rank_zero():
    assert sa.tune(lambda x: x, np.ones(3), seconds=np.array(0.0)).speedup == 1
