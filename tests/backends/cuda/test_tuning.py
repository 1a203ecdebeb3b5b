"""The mock's clock is made up, so these test what the tuner does with times, and nothing about speed."""

import mock_cuda
import numpy as np
import pytest
from gpu_programs import attention, sample_matrix
from gpu_training import assert_same, loss_of, start, train
from mock_cuda import to_gpu, to_numpy

import sparsa as sa
from sparsa.autotune import search, tuner
from sparsa.compiler.schedule.stage_analysis import StageAnalysis

A = sample_matrix(12, 9)
X = np.random.default_rng(0).standard_normal((9, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def empty_log(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path))

    def one_round(runs, rounds, seconds):
        return [run.batch() for run in runs]

    for module in search, tuner:
        monkeypatch.setattr(module, "seconds_per_call", one_round)


@pytest.mark.filterwarnings("error")
def test_the_fastest_schedule_is_recorded_for_that_model_of_gpu(mock):
    mock.milliseconds = lambda kernel: 5 if kernel.threads == 64 else 10

    def threads_for_the_product():
        np.testing.assert_allclose(to_numpy(to_gpu(A) @ to_gpu(X)), A.to_numpy() @ X, atol=1e-5)
        return mock.launches[-1][0].threads

    assert threads_for_the_product() == 128
    report, hits = sa.tune(sa.matmul, to_gpu(A), to_gpu(X), seconds=100), sa.stats()["tuned_hits"]
    assert report.speedup == 2 and report.tasks[0].tried >= 3 and not report.tasks[0].wrong
    assert threads_for_the_product() == 64 and sa.stats()["tuned_hits"] == hits + 1
    assert "32 x 2 threads" in str(sa.jit(sa.matmul).explain(to_gpu(A), to_gpu(X)))
    np.testing.assert_allclose(A @ X, A.to_numpy() @ X, atol=1e-5)
    mock.model = b"Another"
    mock_cuda.forget_devices()
    assert threads_for_the_product() == 128


def test_a_fused_kernel_stays_if_its_parts_are_slower(mock, monkeypatch):
    def with_one_variation(*given, vary=StageAnalysis.vary):
        schedule, nearby = vary(*given)
        return schedule, [] if given[-1] else [knobs for knobs in nearby if "threads" in knobs][:1]

    monkeypatch.setattr(StageAnalysis, "vary", with_one_variation)
    operands = [*map(to_gpu, (A, A.to_numpy() @ X, X, X))]
    report = sa.tune(attention, *operands, seconds=100)
    assert report.speedup == 1 and [task.tried for task in report.tasks] == [1] * 5
    assert len(sa.jit(attention).explain(*operands).kernels) == 1


def test_tuning_a_step_takes_none(mock):
    table, opt, reference = start("momentum")
    mock.milliseconds = lambda kernel: 5 if kernel.threads == 64 else 10
    batch = to_gpu(np.arange(6).reshape(3, 2)), to_gpu(np.arange(6).reshape(3, 2))
    report = sa.tune(opt.minimize(loss_of("two lookups")), *batch, seconds=100)
    assert sum(task.tried for task in report.tasks) and opt.get_state(table)["step"] == 0
    assert_same(table, reference.weight, 0)
    train(opt, reference, "two lookups", steps=1)


def test_every_variation_of_a_sampled_product_is_right(mock):
    report = sa.tune(
        lambda A, Q, K: sa.einsum("ij,id,jd->ij", A, Q, K), *map(to_gpu, (A, A.to_numpy() @ X, X)), seconds=100
    )
    assert report.tasks[0].tried >= 8 and not report.tasks[0].wrong
