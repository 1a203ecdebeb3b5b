import gzip
import os
import re
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from systems import only_linux

import sparsa as sa
from sparsa.cli import progress
from sparsa.cli.learning import examples, metrics, scaling
from sparsa.cli.learning.model import Model

FIXTURES = Path(__file__).parent / "fixtures"


def write(name, X, y, first_id=1):
    lines = (
        f"{label:g}" + "".join(f" {first_id + int(id)}:{row[id]:.7g}" for id in np.flatnonzero(row)) + "\n"
        for row, label in zip(X, y)
    )
    Path(name).write_text("".join(lines))


@pytest.fixture
def task(run):
    """`train.svm`, which is sorted by its noisy labels, and `test.svm`."""
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(2500, 20)) * (rng.random((2500, 20)) < 0.3)).round(3)
    y = np.where(rng.logistic(size=2500) < X @ rng.normal(0, 2, 20) + 0.5, 1, -1)
    order = np.r_[np.argsort(y[:2000]), 2000:2500]
    X, y = X[order], y[order]
    write("train.svm", X[:2000], y[:2000])
    write("test.svm", X[2000:], y[2000:])
    return X, y


@pytest.fixture
def train(run):
    def train(*arguments):
        status, out, err = run("train", *arguments)
        assert (status, err) == (0, "")
        return out

    return train


@pytest.fixture
def scores(run):
    def scores(model="model.sparsa", file="test.svm"):
        status, out, _ = run("predict", model, file, "--write", "score")
        assert status == 0
        return np.array(out.split(), float)

    return scores


def figures(text):
    loss, accuracy, auc = map(float, re.findall(r"loss (\S+), accuracy (\S+)%, AUC ([\d.]+)", text)[-1])
    return loss, accuracy / 100, auc


def true_figures(logits, is_positive):
    auc = scipy.stats.mannwhitneyu(logits[is_positive], logits[~is_positive]).statistic
    loss = np.logaddexp(0, np.where(is_positive, -logits, logits)).mean()
    return loss, ((logits > 0) == is_positive).mean(), auc / is_positive.sum() / (~is_positive).sum()


def best_logits(X, y, l2=0.0):
    """Of the test rows, by the weights that minimize the training loss."""
    X = np.c_[X, np.ones(len(X))]

    def loss(w):
        return np.logaddexp(0, -y[:2000] * (X[:2000] @ w)).mean() + l2 / 2 * w[:-1] @ w[:-1]

    return X[2000:] @ scipy.optimize.minimize(loss, np.zeros(X.shape[1])).x


@pytest.mark.parametrize("options", ["", "--memory 0.02", "--optimizer sgd", "--optimizer adamw", "--optimizer ftrl"])
def test_a_sorted_file_is_learned(task, train, scores, options, monkeypatch):
    monkeypatch.setattr(examples, "_CHUNK_ROWS", 20)
    out = train("train.svm", "--test", "test.svm", *options.split())
    is_positive = task[1][2000:] > 0
    assert len(re.findall(r"^epoch \d+/10: loss .*; test loss", out, re.MULTILINE)) == 10
    assert figures(out) == pytest.approx(true_figures(scores(), is_positive), abs=1e-4)
    assert figures(out)[1:] == pytest.approx(true_figures(best_logits(*task), is_positive)[1:], abs=0.025)
    assert sorted(os.listdir()) == ["a.mtx", "model.sparsa", "test.svm", "train.svm"]


def test_the_penalty_is_on_the_mean_loss(task, train, scores):
    train("train.svm", "--optimizer", "sgd", "--no-scale", "--l2", 0.05, "--batch-size", 2000, "--epochs", 120)
    assert scores() == pytest.approx(best_logits(*task, l2=0.05), abs=5e-3)


def test_l1_can_silence_every_feature(task, train, scores):
    train("train.svm", "--optimizer", "ftrl", "--l1", 1, "--epochs", 1)
    assert len(set(scores())) == 1


@pytest.mark.parametrize(("units", "table"), [(1e-6, 99), *((10.0 ** (np.arange(20) % 7), n) for n in (0, 99))])
def test_units_do_not_matter(task, train, units, table, monkeypatch):
    monkeypatch.setattr(scaling, "_LARGEST_TABLE", table)
    X, y = task
    usual = figures(train("train.svm"))
    write("units.svm", X[:2000] * units, y[:2000])
    assert figures(train("units.svm")) == pytest.approx(usual, abs=0.02)


def test_only_a_factorization_machine_learns_pairs(run, train, scores):
    rng = np.random.default_rng(0)
    users, items = rng.integers(10, size=(2, 1500))
    Path("pairs").write_text("".join(f"{(u + i) % 2} 0:{u}:1 1:{10 + i}:1\n" for u, i in zip(users, items)))
    assert figures(train("pairs"))[1] < 0.65
    assert figures(train("pairs", "--model", "fm", "--factors", 4))[1] == 1

    def score(*features):
        Path("row").write_text(" ".join(["1", *features]))
        return scores(file="row")[0]

    # It is linear in each feature, and has no term in three.
    a, b, c = "1:1", "12:2", "15:-1"
    assert score("1:2") - score(a) == pytest.approx(score(a) - score(), abs=1e-4)
    pairs = score(a, b) + score(a, c) + score(b, c) - score(a) - score(b) - score(c) + score()
    assert score(a, b, c) == pytest.approx(pairs, abs=1e-3)


@pytest.fixture
def foreground():
    """A shell starts background jobs with Ctrl-C ignored, and training leaves it so."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("foreground")
@pytest.mark.parametrize(
    "options", ["--l2 1e-4", "--model fm --factors 4 --memory 0.02", "--optimizer sgd --l2 1e-3", "--optimizer adamw"]
)
def test_a_resumed_run_is_the_uninterrupted_one(task, run, train, failure, scores, monkeypatch, options):
    files, learn, steps = ("train.svm", "--test", "test.svm"), Model.learn, []
    whole = train(*files, "--batch-size", 3, "--epochs", 3, "-o", "whole", *options.split())

    def interrupted(model, batch):
        steps.append(len(batch))
        if number := {100: signal.SIGINT, 667: signal.SIGTERM}.get(len(steps)):
            signal.raise_signal(number)
        return learn(model, batch)

    monkeypatch.setattr(Model, "learn", interrupted)
    status, _, err = run("train", *files, "--batch-size", 3, "--epochs", 2, *options.split())
    assert status == 130
    assert "step 100 of epoch 1" in err
    assert "unfinished run" in failure("train", *files)
    status, out, _ = run("train", *files, "--resume")
    assert status == 143
    out += train(*files, "--resume") + train(*files, "--resume", "--epochs", 3, *options.split())
    assert sum(steps) == 3 * 2000
    assert np.array_equal(scores(), scores("whole"))
    assert re.findall(r"epoch \d/\d: (.*);", out) == re.findall(r"epoch \d/\d: (.*);", whole)
    assert "has finished epoch 3" in train(*files, "--resume")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_crash_loses_only_the_steps_since_the_last_save(task, run, train, scores, monkeypatch):
    options, learn, steps = ("train.svm", "--epochs", 1, "--batch-size", 200), Model.learn, []
    train(*options, "-o", "whole")

    def crashing(model, batch):
        steps.append(learn(model, batch))
        return steps[-1] / (len(steps) != 4)

    monkeypatch.setattr(Model, "learn", crashing)
    status, _, err = run("train", *options, "--save-every", 0, "--resume")
    assert status == 1
    assert "starts from the beginning" in err
    assert "Resuming after step 3 of epoch 1" in train("train.svm", "--resume")
    assert np.array_equal(scores(), scores("whole"))


def test_what_predict_writes(task, run, train, scores):
    train("train.svm", "--epochs", 1)
    logits = scores()
    _, out, err = run("predict", "model.sparsa", "test.svm")
    assert np.array(out.split(), float) == pytest.approx(scipy.special.expit(logits))
    assert figures(err) == pytest.approx(true_figures(logits, task[1][2000:] > 0), abs=1e-4)
    assert run("predict", "model.sparsa", "test.svm", "-o", "out.gz", "--write", "label") == (0, err, "")
    assert gzip.decompress(Path("out.gz").read_bytes()).split() == [b"1" if z > 0 else b"-1" for z in logits]

    text = Path("test.svm").read_text()
    Path("zeros").write_text(re.sub(r"(?m)^-1", "0", text).replace("\n", f" 21:5 {2**62}:1\n"))
    assert run("predict", "model.sparsa", "zeros") == (0, out, err)
    Path("bare").write_text(re.sub(r"(?m)^-?1", "qid:1", text))
    assert run("predict", "model.sparsa", "bare") == (0, out, "500 rows\n")
    Path("odd").write_text(re.sub(r"(?m)^-1", "7", text))
    _, written, err = run("predict", "model.sparsa", "odd")
    assert written == out
    assert "the label 7 is neither -1 nor 1" in err
    Path("empty").write_text("")
    assert run("predict", "model.sparsa", "empty") == (0, "", "0 rows\n")


def test_one_label_against_the_rest_and_hashed_ids(run, train, failure):
    Path("three").write_text("".join(f"{row % 3} {2**62 + row % 3}:1\n" for row in range(300)))
    assert re.search("line 3 .*0, 1, 2.*--positive", failure("train", "three"))
    assert "--hash-bits" in failure("train", "three", "--positive", 1)
    assert figures(train("three", "--positive", 1, "--hash-bits", 10))[1] == 1
    assert run("predict", "model.sparsa", "three", "--write", "label").out.split() == ["other", "1", "other"] * 100


def test_bare_ids_and_headers_are_asked_for(run, train, failure, scores):
    rows = [(row % 2, 1 + row % 2) for row in range(40)]
    Path("full").write_text("".join(f"{label} {id}:1\n" for label, id in rows))
    Path("bare").write_text("40 3\n" + "".join(f"{label} {id}\n" for label, id in rows))
    train("full", "--epochs", 1, "-o", "whole")
    for command in ["train", "bare"], ["predict", "whole", "bare"]:
        assert "pass --bare-ids" in failure(*command)
        assert re.search("--header .*--no-header", failure(*command, "--bare-ids"))
    train("bare", "--test", "bare", "--epochs", 1, "--bare-ids", "--header")
    out = run("predict", "model.sparsa", "bare", "--bare-ids", "--header", "--write", "score").out
    assert np.array_equal(np.array(out.split(), float), scores("whole", "full"))


def test_a_model_costs_only_the_features_that_occur(run, train):
    Path("wide").write_text("1 299999999:30\n0 5:1\n" * 50)
    assert figures(train("wide", "--model", "fm", "--factors", 4))[1] == 1
    assert Path("model.sparsa").stat().st_size < 1e6


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ("", "bad", "no examples"),
        ("", "train.svm --test bad", "no examples"),
        ("1 1:1\n1 2:1", "bad", "two classes"),
        ("1 1:1\n0 2:x", "bad", "bad, line 2 ('0 2:x')"),
        ("1 1:1\n0 2:nan", "bad", "line 2 ('0 2:nan'): the value of id 2 is nan"),
        ("1 1:1\n2:1", "bad", "line 2 ('2:1'): the label is missing"),
        ("1,2 1:1", "bad", "2 labels"),
        ("2 1:1", "train.svm --test bad", "neither -1 nor 1"),
        ("1 1:1e38\n0 1:2e38\n" * 9, "bad --no-scale --optimizer sgd", "diverged"),
        ("notes", "train.svm -o bad", "choose another --output"),
        ("notes", "train.svm -o bad --resume", "bad"),
        ("", "train.svm -o ./train.svm", "also an input"),
        ("", "train.svm -o absent/model", "no such file"),
        ("", "train.svm -o models/", "names a folder"),
        ("", "absent.svm", "no such file"),
        ("", "train.svm --positive 5", "no example has the label 5"),
        ("", "train.svm --lr 0", "--lr"),
        ("", "train.svm --l2 nan", "--l2"),
        ("", "train.svm --l1 1", "--optimizer ftrl"),
        ("", "train.svm --factors 4", "--model fm"),
    ],
    ids=lambda _: "",
)
def test_refusals(task, failure, content, arguments, cause):
    Path("bad").write_text(content)
    assert cause in failure("train", *arguments.split())
    assert Path("bad").read_text() == content


def test_a_model_file_is_checked_and_kept(task, train, failure):
    train("train.svm", "--epochs", 1)
    saved = Path("model.sparsa").read_bytes()
    assert "the saved run has 64" in failure("train", "train.svm", "--resume", "--batch-size", 8)
    Path("reversed").write_text("".join(Path("train.svm").read_text().splitlines(True)[::-1]))
    assert "other data" in failure("train", "reversed", "--resume")
    assert "also an input" in failure("predict", "model.sparsa", "test.svm", "-o", "model.sparsa")
    assert "a.mtx, line 1" in failure("predict", "model.sparsa", "test.svm", "a.mtx", "-o", "out")
    assert not Path("out").exists()
    assert Path("model.sparsa").read_bytes() == saved

    Path("cut").write_bytes(saved[: len(saved) // 2])
    assert "cut" in failure("predict", "cut", "test.svm")
    optimizer = sa.optim.SGD([sa.Parameter(np.zeros(1))], 0.1)
    for facts, cause in (None, "not written by sparsa train"), ({"version": 3}, "upgrade"), ({"version": 1}, "damaged"):
        optimizer.save("other", metadata={"sparsa_model": facts})
        assert cause in failure("predict", "other", "test.svm")


@only_linux
def test_an_input_that_cannot_be_read_is_not_blamed_on_the_output(task, train, failure):
    train("train.svm", "--epochs", 1)
    os.mknod("unreadable", stat.S_IFSOCK | 0o600)  # which not even root can open
    assert "unreadable: cannot read it" in failure("predict", "model.sparsa", "unreadable", "-o", "out")
    assert not Path("out").exists()


def test_a_version_1_model_still_predicts_and_resumes(run, train, scores):
    """It is the first of two epochs of `train examples.svm --model fm --factors 2 --batch-size 4`."""
    Path("model.sparsa").write_bytes((FIXTURES / "model-1.sparsa").read_bytes())
    file, wanted = FIXTURES / "examples.svm", np.loadtxt(FIXTURES / "scores.txt")
    assert scores(file=file) == pytest.approx(wanted[:, 0], abs=1e-5)
    train(file, "--resume", "--epochs", 2)
    assert scores(file=file) == pytest.approx(wanted[:, 1], abs=1e-4)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress(task, run, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_DRAWINGS", 0)
    if is_terminal:
        for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
            monkeypatch.setenv(name, value)
    err = run("train", "train.svm", "--epochs", 1, "--batch-size", 500).err
    assert "1,500 of 2,000 rows, loss 0." in err
    assert ("\x1b[" in err) == is_terminal


@pytest.mark.parametrize(("distinct", "tolerance"), [(1 << 20, 1e-12), (500, 2e-3)])
def test_metrics_with_ties_and_in_bounded_memory(monkeypatch, distinct, tolerance):
    monkeypatch.setattr(metrics, "_MOST_DISTINCT", distinct)
    monkeypatch.setattr(metrics, "_MOST_PENDING", 700)
    rng, tally = np.random.default_rng(0), metrics.Tally()
    logits = np.r_[rng.normal(0, 3, 9000), rng.integers(-2, 3, 1000), 0.0, -0.0, 200, -200].astype(np.float32)
    is_positive = rng.logistic(size=len(logits)) < logits
    for part in np.array_split(rng.permutation(len(logits)), 30):
        tally.add(logits[part], is_positive[part].astype(np.float32))
    assert tally.quality() == pytest.approx(true_figures(logits.astype(float), is_positive), abs=tolerance)
    assert len(tally._keys) <= distinct


@pytest.mark.parametrize(
    ("training", "test", "least"),
    [("a9a.gz", "a9a.t.gz", 0.847), ("reuters_small_train.dat.gz", "reuters_small_test.dat.gz", 0.96)],
)
def test_real_files_with_default_flags(data, run, train, training, test, least):
    train(data / "libsvm" / training)
    assert figures(run("predict", "model.sparsa", data / "libsvm" / test).err)[1] >= least
