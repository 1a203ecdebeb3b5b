"""`explain` and `bench`."""

import re
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from sparsa.cli import bench, product_timing
from sparsa.compiler.schedule.schedule import Schedule

PRODUCT = "Y[i,k] = A[i,j] * X[j,k]"


@pytest.mark.parametrize(
    ("arguments", "assumed"),
    [
        ([PRODUCT], ["A: float32, 1,000 x 1,000, csr", "X: float32, 1,000 x 64, dense"]),
        ([PRODUCT, "--format", "A=csc", "--dtype", "float64", "--size", "k=16,i=5"], ["A: float64, 5 x 1,000, csc"]),
        ([PRODUCT, "--format", "X=csr"], ["A: float32, 64 x 1,000, dense", "X: float32, 1,000 x 1,000, csr"]),
        ([PRODUCT, "--format", "(i, j) -> (i: compressed, j: compressed)"], ["1,000, (i, j) -> (i: compressed"]),
        (["y[i] = s * A[i,j] * x[j]", "--dtype", "x=float64"], ["s: float32, scalar", "x: float64, 1,000, dense"]),
        (["Y[i,r] = T[i,j,k] * B[j,r] * C[k,r]"], ["T: float32, 64 x 64 x 64, csf"]),
    ],
)
def test_explain_says_what_it_assumed(run, arguments, assumed):
    status, out, err = run("explain", *arguments)
    assert (status, err) == (0, "")
    assert all(line in out for line in assumed), out
    assert "for " in out.partition("\n\n")[2]


def test_explain_prints_only_code_for_other_targets(run):
    status, out, err = run("explain", PRODUCT, "--show", "llvm")
    assert status == 0
    assert "A: float32" in err
    llvm.parse_assembly(out, llvm.create_context()).verify()
    assert "zmm" in run("explain", PRODUCT, "--show", "assembly", "--target", "cascadelake").out
    assert "fmla" in run("explain", PRODUCT, "--show", "assembly", "--target", "neoverse-n1").out


def test_explain_takes_a_schedule_as_text_or_file(run):
    text = Schedule().split("i", "block", "row", 37).to_json()
    Path("plan.json").write_text(text, encoding="utf-16")
    for argument in text, "plan.json":
        status, out, _ = run("explain", PRODUCT, "--schedule", argument)
        assert status == 0
        assert "block" in out
        assert "37" in out


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        (["Y[i,k] = A[i,j] *"], "syntax"),
        (["Y[i] = A[i,j] * * 2"], "(at '* 2', after 'Y[i] = A[i,j] *')"),
        (["A[i,j] * X[j,k]"], "assignment"),
        ([PRODUCT, "--format", "B=csr"], "no 'B'"),
        ([PRODUCT, "--format", "A=crs"], "crs"),
        ([PRODUCT, "--size", "64"], "--size"),
        ([PRODUCT, "--size", "k=-1"], "'-1'"),
        ([PRODUCT, "--size", f"k={10**15}"], "would take"),
        ([PRODUCT, "--dtype", "real"], "'real'"),
        ([PRODUCT, "--show", "c"], "assembly"),
        ([PRODUCT, "--target", "z80"], "z80"),
        ([PRODUCT, "--schedule", "none.json"], "cannot read"),
        ([PRODUCT, "--schedule", "[{"], "JSON"),
    ],
)
def test_explain_errors(failure, arguments, part):
    assert part in failure("explain", *arguments)


def test_bench_on_a_generated_graph(run, monkeypatch):
    graph = product_timing.power_law_graph(2000, 20_000)
    monkeypatch.setattr(product_timing, "power_law_graph", lambda: graph)
    status, out, err = run("bench", "--seconds", "0.05")
    assert (status, err) == (0, "")
    assert len(re.findall(r"s +(?:SciPy|NumPy) .*s +[\d.]+x +(?:yes|no) +(?:yes|no)\n", out)) == product_timing.COUNT
    assert re.search(r"A @ X, width 64 .*x +yes", out)
    assert "All 5 answers are right" in out


@pytest.mark.parametrize(
    "text",
    [
        "coordinate complex general\n2 3 1\n1 2 1 1\n",
        "array integer general\n1 2\n0\n3\n",
        "coordinate real general\n0 2 0",
    ],
)
def test_bench_takes_any_matrix(run, text):
    Path("a.mtx").write_text(f"%%MatrixMarket matrix {text}")
    status, out, _ = run("bench", "a.mtx", "--seconds", "0")
    assert status == 0
    assert "All 5 answers are right" in out


def test_bench_refuses_what_it_cannot_time(failure):
    Path("a.tns").write_text("1 1 1 1\n")
    Path("a.txt").write_text(f"1 {10**15}\n")
    assert "rank 3" in failure("bench", "a.tns")
    assert "would take" in failure("bench", "a.txt")


def test_bench_fails_on_a_wrong_answer(failure, monkeypatch):
    einsum = product_timing.sparsa.einsum

    def slightly_wrong(*arguments):
        result = einsum(*arguments)
        return result.with_values(result.values + 0.1)

    monkeypatch.setattr(product_timing.sparsa, "einsum", slightly_wrong)
    assert "wrong answer for sampled" in failure("bench", "a.mtx", "--seconds", "0")


def test_timed_calls_take_turns():
    order = []
    times = bench.median_times([lambda: order.append("ours"), lambda: order.append("peer")], 0)
    assert order[:6] == ["ours", "peer"] * 3
    assert min(times) > 0
