"""The default schedules, in the simulator and through `ptxas`."""

import numpy as np
import pytest
from gpu_programs import NAMES, assembled, cases, check, sample_matrix, skewed_matrix
from gpu_training import OPTIMIZERS, READS, ROWS, Batch, Reference, loss_of, optimizer, train
from mock_cuda import to_gpu, to_numpy

import sparsa as sa
from sparsa import heuristics
from sparsa.compiler.graph.passes import specialization

SAMPLE = cases(sample_matrix())


@pytest.mark.parametrize("name", NAMES)
def test_a_program_matches_numpy(mock, name):
    check(SAMPLE[name](), to_gpu, to_numpy)


@pytest.mark.parametrize("width", [1, 7, 132, 1030])
@pytest.mark.parametrize("name", ["dense", "attention"])
def test_any_width_will_do_and_fewer_blocks_than_asked_for(mock, name, width):
    mock.most_blocks = 2
    check(cases(sample_matrix(12, 9), width)[name]()._replace(tolerance=1e-3), to_gpu, to_numpy)


@pytest.mark.parametrize("name", ["vector", "dense", "layer", "sampled"])
def test_a_long_row_is_balanced_by_entries(mock, name):
    check(cases(skewed_matrix(), 8)[name](), to_gpu, to_numpy)
    assert name == "sampled" or any(kernel.name.startswith("carry") for kernel, _ in mock.launches)


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("graphs/email-Enron.txt.gz", NAMES[0::3]),
        ("matrices/gemat1.mtx.gz", NAMES[1::3]),
        ("pruned/transformer_ffn_90.smtx.gz", NAMES[2::3]),
    ],
)
def test_a_corner_of_a_real_matrix(mock, data, file, names):
    corner = sa.read(data / file, format="csr", dtype="float32")[:150, :300]
    corner = corner.with_values((corner.values / np.abs(corner.values).max()).astype(np.float32))
    assert corner.nnz > 100
    for name in names:
        check(cases(corner)[name](), to_gpu, to_numpy)


def test_real_examples_train_a_table(mock, data):
    X = (
        next(iter(sa.stream_libsvm(data / "libsvm" / "a9a.gz", batch_size=200, n_features=124)))[0]
        .asformat("csr")
        .astype("float32")
    )
    weight = np.random.default_rng(0).standard_normal((X.shape[1], 4)).astype(np.float32)
    opt = optimizer("adamw", [sa.Parameter(weight).to("cuda")])
    train(opt, Reference("adamw", weight), "csr", steps=2, draw=lambda rng: Batch((X,), X.to_numpy()))


@pytest.mark.parametrize("name", ["attention", "attention gradients"])
def test_attention_stores_nothing_for_each_feature_of_each_entry(mock, name):
    A = sa.asarray(np.tri(24, dtype=np.float32), "csr")
    case = cases(A, 32)[name]()
    check(case, to_gpu, to_numpy)
    assert max(mock.sizes) <= max(8 * A.nnz, 4 * 24 * 32) < A.nnz * 32


def test_a_float64_power_is_close(mock):
    base, exponent = np.random.default_rng(0).uniform(-9, 9, (2, 200))
    base[:5], exponent[::2] = [0, -1, np.inf, np.nan, 1], exponent[::2].round()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(to_numpy(to_gpu(base) ** to_gpu(exponent)), base**exponent, rtol=1e-14)


@pytest.mark.parametrize("rows", [5, 1500])
def test_blocks_share_the_terms_when_rows_are_few(mock, rows):
    left, right = np.random.default_rng(0).integers(-3, 4, (2, rows, 8)).astype(np.float32)
    product = sa.jit(lambda left, right: left @ right)
    assert np.array_equal(to_numpy(product(to_gpu(left.T.copy()), to_gpu(right))), left.T @ right)
    assert any(kernel.name.startswith("combine") for kernel, _ in mock.launches) == (rows > 1024)


@pytest.mark.parametrize(("target", "knows_widths"), [("sm_80", True), ("sm_90", True), ("sm_80", False)])
@pytest.mark.parametrize("name", NAMES)
def test_ptxas_accepts_a_program_without_spills(name, target, knows_widths, tmp_path, monkeypatch):
    monkeypatch.setattr(specialization, "_SEEN", {})
    monkeypatch.setattr(heuristics, "MOST_SPECIALIZATIONS", int(knows_widths))
    case = cases(sample_matrix(), 64)[name]()
    assert ("mma.sync" in assembled(sa.jit(case.function), case.arguments, target, tmp_path)) == name.endswith("blocks")


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("name", "read"), list(zip(OPTIMIZERS, READS, strict=True)))
def test_ptxas_accepts_a_step_without_spills(name, read, target, tmp_path):
    opt = optimizer(name, [sa.Parameter(np.ones((ROWS, 64), np.float32))])
    step = opt.minimize(loss_of(read), max_norm=1.0 if name == "sgd" else None)
    assert ".entry update" in assembled(step, READS[read][0](np.random.default_rng(0)).arguments, target, tmp_path)


def test_a_long_row_is_summed_accurately(mock):
    terms = 20_000
    row = to_gpu(sa.from_csr([0, terms], np.arange(terms), np.full(terms, 0.1, np.float32), shape=(1, terms)))
    for total in sa.sum(row), row @ to_gpu(np.ones((terms, 4), np.float32)):
        np.testing.assert_allclose(to_numpy(total), 2000, rtol=2e-6)
