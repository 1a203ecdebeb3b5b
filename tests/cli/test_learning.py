"""`train` and `predict` on tables, with each loss, and while the files are parsed."""

import re
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import scipy.special

from sparsa.cli.learning import examples
from sparsa.cli.learning import run as running
from sparsa.cli.learning.model import Model
from sparsa.cli.learning.model_file import read_description

FIXTURES = Path(__file__).parent / "fixtures"
ROWS = 2000


def save(name, columns, delimiter=",", header=True):
    rows = [columns] * header + list(zip(*columns.values()))
    Path(name).write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))


@pytest.fixture
def out(run):
    def out(*arguments):
        status, out, err = run(*arguments)
        assert status == 0, err
        return out

    return out


@pytest.fixture
def predicted(out):
    def predicted(file, *options, model="model.sparsa"):
        return np.loadtxt(out("predict", model, file, *options).splitlines())

    return predicted


@pytest.fixture
def clicks(run):
    """The columns of `clicks.csv`, and each row's true logit."""
    rng = np.random.default_rng(0)
    year, city, user = rng.integers(2000, 2020, ROWS), rng.integers(4, size=ROWS), rng.integers(6, size=ROWS)
    is_empty = rng.random(ROWS) < 0.1
    logits = np.where(is_empty, 0, (year - 2009.5) / 5) + np.array([1, -1, 0, 2])[city] + user % 2 - 1
    columns = {
        "year": np.where(is_empty, "", year.astype(str)),
        "click": (rng.logistic(size=ROWS) < logits).astype(int),
        "city": np.array(["Oslo", "Rome", "", "Lima"])[city],
        "user": [2**64 - 1 - int(own) for own in user],
    }
    save("clicks.csv", columns)
    return columns, logits


def test_a_table_is_learned_and_a_share_is_held_out(clicks, out, predicted):
    text = out("train", "clicks.csv")
    assert "on 1,800 rows" in text and "label: click; numeric: year; categorical: city, user" in text
    assert np.abs(predicted("clicks.csv") - scipy.special.expit(clicks[1])).mean() < 0.04

    save("noise.csv", {"label": clicks[0]["click"], "row_id": range(ROWS)})
    text = out("train", "noise.csv", "--holdout", 0.25, "--batch-size", 8)
    on_training, on_held = map(float, re.findall(r"(?m)^t\w+: .*AUC (\S+)", text))
    assert re.search("on 1,(499|50[01]) rows", text) and on_training > 0.99 and on_held == pytest.approx(0.5, abs=0.02)


def test_every_way_of_saving_gives_the_same_model(clicks, out, predicted):
    text, options = Path("clicks.csv").read_text(), ("--epochs", 1)
    out("train", "clicks.csv", *options, "-o", "clean")
    Path("odd.csv").write_text(text.replace(",", ";").replace("click", "CLICK").replace("5\n", "5\r\n;;;\r\n\r\n"))
    Path("odd.txt").write_text("Title\n" + text.replace(",", "\t"), "utf-16")
    types = pyarrow.csv.ConvertOptions(column_types={"user": pyarrow.uint64()})
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("clicks.csv", convert_options=types), "clicks.parquet")
    for arguments in "odd.csv", "odd.txt --label 1 --skip-rows 1 --delimiter tab", "clicks.parquet":
        out("train", *arguments.split(), *options)
        assert Path("model.sparsa").read_bytes() == Path("clean").read_bytes(), arguments

    expected, features = predicted("clicks.csv"), {k: v for k, v in clicks[0].items() if k != "click"}
    save("moved.csv", dict(reversed(features.items())) | {"note": "x" * ROWS})
    assert np.array_equal(predicted("moved.csv"), expected)
    save("raw", clicks[0], "\t", header=False)
    save("unlabelled", features, "\t", header=False)
    out("train", "raw", "--label", 1, "--numeric", 0, "--categorical", "2-3", *options)
    assert np.array_equal(predicted("raw"), expected) and np.array_equal(predicted("unlabelled"), expected)


@pytest.mark.parametrize("memory", [256, 0.01])
def test_weights_count_as_repeats(run, out, predicted, memory):
    labels = np.random.default_rng(0).permutation(ROWS) % 2
    save("w.csv", {"y": labels, "w": np.where(labels, 3e4, 1e4), "c": "a" * ROWS})
    text = out("train", "w.csv", "--weight", "W", "--holdout", 0, "--memory", memory, "--lr", 0.3)
    assert predicted("w.csv") == pytest.approx(0.75, abs=0.02)
    loss, accuracy = re.search(r"train: loss (\S+), accuracy (\S+)%", text).groups()
    assert float(loss) == pytest.approx(scipy.special.entr([0.25, 0.75]).sum(), abs=2e-3) and accuracy == "75.00"
    Path("new.csv").write_text("c\nnever seen\n")
    assert 0.5 < predicted("new.csv") < 0.75


@pytest.mark.parametrize("name", ["many.csv", "many.svm"])
def test_many_classes(run, out, predicted, name):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (ROWS, 2)).round(3)
    logits = x @ [[3, -3, 0], [0, 1, -3]]
    labels = np.array([2, 5, 9])[(logits + rng.gumbel(size=logits.shape)).argmax(axis=1)]
    save("many.csv", {"label": labels, "a": x[:, 0], "b": x[:, 1]})
    Path("many.svm").write_text("".join(f"{label} 1:{a} 2:{b}\n" for label, (a, b) in zip(labels, x)))
    text = out("train", name, "--loss", "softmax", "--holdout", 0)
    chances = predicted(name)
    assert np.abs(chances - scipy.special.softmax(logits, axis=1)).mean() < 0.03
    assert chances == pytest.approx(scipy.special.softmax(predicted(name, "--write", "score"), axis=1), abs=1e-6)
    chosen = predicted(name, "--write", "label")
    assert np.array_equal(chosen, np.array([2, 5, 9])[chances.argmax(axis=1)])
    loss = -np.log(chances[labels[:, None] == [2, 5, 9]]).mean()
    assert f"train: loss {loss:.4f}, accuracy {(chosen == labels).mean():.2%}" in text

    Path(name).write_text(re.sub(r"(?m)^9", "7", Path(name).read_text()))
    status, written, err = run("predict", "model.sparsa", name)
    assert status == 0 and np.array_equal(np.loadtxt(written.splitlines()), chances)
    assert "the label 7 is of no class that training met" in err


@pytest.mark.parametrize("model", ["logistic", "fm"])
def test_a_quantity(clicks, out, predicted, failure, model):
    prices = 3e5 + 1e4 * clicks[1]
    save("prices.csv", clicks[0] | {"click": prices})
    text = out("train", "prices.csv", "--loss", "squared", "--holdout", 0, "--model", model)
    errors = predicted("prices.csv") - prices
    figures = re.search(r"train: loss (\S+), RMSE (\S+), MAE (\S+)", text).groups()
    assert [*map(float, figures)] == pytest.approx(
        [(errors**2).mean(), (errors**2).mean() ** 0.5, abs(errors).mean()], 1e-3
    )
    assert abs(errors).mean() < 0.03 * prices.std()
    assert "not a probability" in failure("predict", "model.sparsa", "prices.csv", "--write", "probability")


@pytest.fixture
def short_lead(monkeypatch):
    monkeypatch.setattr(examples, "_CHUNK_ROWS", 50)
    monkeypatch.setattr(running, "_LEAD_CHUNKS", 4)


@pytest.mark.usefixtures("short_lead")
def test_a_run_that_overlaps_parsing_keeps_no_rows_and_resumes(clicks, run, out, predicted, monkeypatch):
    options, learn, steps = (
        ("clicks.csv", "--batch-size", 30, "--memory", 0.02, "--lr", 1, "--prior", 4),
        Model.learn,
        [],
    )
    assert "as they are parsed" in out("train", *options, "--epochs", 3, "-o", "whole")
    assert np.abs(predicted("clicks.csv", model="whole") - scipy.special.expit(clicks[1])).mean() < 0.07

    def interrupted(model, batch):
        steps.append(len(batch))
        if len(steps) == 20:
            signal.raise_signal(signal.SIGTERM)
        return learn(model, batch)

    monkeypatch.setattr(Model, "learn", interrupted)
    assert run("train", *options, "--epochs", 1).status == 143
    assert read_description("model.sparsa").position.is_streaming
    lines = Path("clicks.csv").read_text().splitlines(keepends=True)
    Path("changed.csv").write_text("".join([*lines[:550], lines[551], lines[550], *lines[552:]]))
    assert run("train", "changed.csv", "--resume").status and len(steps) == 20
    assert "\ntrain:" not in out("train", "clicks.csv", "--resume")
    out("train", "clicks.csv", "--resume", "--epochs", 3)
    assert sum(steps) == 3 * 1800
    assert np.array_equal(predicted("clicks.csv"), predicted("clicks.csv", model="whole"))


@pytest.mark.usefixtures("short_lead")
@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("0 1:1\n1 999:1\n", "greater ids"),
        ("0 1:1\n1 2:999\n", "greater values"),
        ("1 2:1\n", "sorted"),
        ("2 1:1\n", "class"),
    ],
)
@pytest.mark.parametrize("test", [[], ["--test", "rest"]])
def test_a_lead_that_misleads_gives_the_model_of_no_overlap(out, rest, cause, test, monkeypatch):
    Path("lead").write_text("0 1:1\n1 2:1\n" * 200)
    Path("rest").write_text(rest * 500)
    options = "lead", "rest", "--loss", "softmax", "--epochs", 1, *test
    assert re.search(f"unlike the rest .*{cause}", out("train", *options))
    assert "parsed" not in out("train", *options, "--no-overlap", "-o", "whole")
    assert out("predict", "model.sparsa", "rest") == out("predict", "whole", "rest")


@pytest.mark.parametrize(("drifts", "lone"), [(False, 1200), (True, 0)])
def test_a_column_that_drifts_restarts_the_run_and_a_lone_outlier_does_not(run, out, monkeypatch, drifts, lone):
    monkeypatch.setattr(running, "_LEAD_CHUNKS", 1)
    rng, rows = np.random.default_rng(0), 20_480
    x = np.arange(rows) if drifts else rng.normal(size=rows).round(2)
    x[-1] += lone
    save("long.csv", {"y": rng.integers(2, size=rows), "x": x})
    assert ("much greater values" in out("train", "long.csv", "--epochs", 1, "--holdout", 0)) == drifts


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ("a,b\n1,2\n", "", "name it with --label"),
        ("y,b\n1,2\n", "--numeric c", "bad.csv, row 1: there is no column 'c'"),
        ("y,b\n1,2\n0\n", "", "bad.csv, row 3: it has 1 cell"),
        ("y,b\n1,2\nno,3\n", "", "bad.csv, row 3: the label 'no'"),
        ("no,1\n1,2\n0,3\n", "--label 0", "bad.csv, row 1: the label 'no' is not a number"),
        ("y;b\n1;2,5\n0;3\n", "", "pass --decimal ,"),
        ("y,b\n1,2\n0,3\n1,4\n0,n.a.\n", "", "mostly numbers, but also 'n.a.'"),
        ("y,b\n1,2\n", "--ignore b", "no column to learn from"),
        ("y,b\n", "", "no examples"),
        ("y,b,w\n1,2,0\n0,3,0\n", "--weight w", "the weight 0"),
        ("y,b\n1,a\n0,b\n2,c\n", "", "--loss softmax"),
        ("y,b,c\n1,a,a\n0,b,b\n", "--hash-bits 1", "too few"),
        ("y,b\n1,a\n0,b\n", "--holdout 10", "--holdout"),
        ("y,b\n1,a\n0,b\n", "--holdout 0.1 --test bad.csv", "--holdout"),
        ("y,b\n1,a\n0,b\n", "--loss softmax --model fm", "one score"),
        ("y,b\n1,a\n0,b\n", "--loss squared --positive 1", "--loss logistic"),
        ("y,b\n1,a\n0,b\n", "--numeric 3-1", "is empty"),
    ],
    ids=lambda _: "",
)
def test_refusals(failure, content, arguments, cause):
    Path("bad.csv").write_text(content)
    assert cause in failure("train", "bad.csv", *arguments.split())


def test_dates_and_addresses_are_categories_and_grouped_digits_are_refused(out, failure):
    save("t.csv", {"y": [0, 1], "day": ["02.01.2024", "13.01.2024"], "ip": ["10.0.0.1", "192.168.7.20"], "x": [1, 0.5]})
    assert "numeric: x; categorical: day, ip" in out("train", "t.csv", "--epochs", 1)
    Path("t.csv").write_text('y,x\n0,"1,234.5"\n1,"2,000,000"\n')
    assert failure("train", "t.csv").endswith("the value '1,234.5' in column 'x' is not a number\n")


def test_pyarrow_is_asked_for_before_any_row_needs_it(clicks, failure, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "[tables]" in failure("train", "clicks.csv")


def test_libsvm_text_is_read_under_a_tables_name(out, failure):
    Path("rows.tsv").write_text("1\t1:1\n0\t2:1\n")
    assert "ids up to 2" in out("train", "rows.tsv")
    Path("table.csv").write_text("y,x\n1,2\n")
    assert "trained on LIBSVM files" in failure("predict", "model.sparsa", "table.csv")


def test_a_version_2_model_still_predicts_and_resumes(out, predicted):
    """It is the first of two epochs of `train table.csv --weight weight --loss softmax --batch-size 4`."""
    Path("model.sparsa").write_bytes((FIXTURES / "model-2.sparsa").read_bytes())
    file, wanted = FIXTURES / "table.csv", np.loadtxt(FIXTURES / "table-scores.txt")
    assert predicted(file, "--write", "score") == pytest.approx(wanted[:, :3], abs=1e-5)
    out("train", file, "--resume", "--epochs", 2)
    assert predicted(file, "--write", "score") == pytest.approx(wanted[:, 3:], abs=1e-4)
