"""The default schedules, in the simulator and through `ptxas`."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from gpu_programs import NAMES, cases, check, sample_matrix, skewed_matrix
from mock_cuda import to_gpu, to_numpy

import sparsa as sa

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
        ("graphs/email-Enron.txt.gz", ["vector", "attention", "product gradients"]),
        ("matrices/gemat1.mtx.gz", ["dense", "sampled"]),
        ("pruned/transformer_ffn_90.smtx.gz", ["transposed", "float16 blocks"]),
    ],
)
def test_a_corner_of_a_real_matrix(mock, data, file, names):
    corner = sa.read(data / file, format="csr", dtype="float32")[:150, :300]
    corner = corner.with_values((corner.values / np.abs(corner.values).max()).astype(np.float32))
    assert corner.nnz > 100
    for name in names:
        check(cases(corner)[name](), to_gpu, to_numpy)


@pytest.mark.parametrize("rows", [5, 1500])
def test_blocks_share_the_terms_when_rows_are_few(mock, rows):
    left, right = np.random.default_rng(0).integers(-3, 4, (2, rows, 8)).astype(np.float32)
    product = sa.jit(lambda left, right: left @ right)
    assert np.array_equal(to_numpy(product(to_gpu(left.T.copy()), to_gpu(right))), left.T @ right)
    assert any(kernel.name.startswith("combine") for kernel, _ in mock.launches) == (rows > 1024)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", NAMES)
def test_ptxas_accepts_a_program_without_spills(name, target, tmp_path):
    case = cases(sample_matrix(), 64)[name]()
    ptx = sa.jit(case.function).explain(*case.arguments, target=target).assembly
    (tmp_path / "program.ptx").write_text(ptx)
    command = ["ptxas", "--verbose", f"--gpu-name={target}", "program.ptx"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)) == {"0"}
    assert ("mma.sync" in ptx) == name.endswith("blocks")
    assert not re.search(r"\b(atom|red)\.\S*f\d\d", ptx)
