import json
import os
import signal
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from optim.references import reference
from systems import only_posix

import sparsa as sa

FIXTURE = Path(__file__).with_name("version1.checkpoint")


def model(seed=5, **options):
    parameters = [sa.Parameter.normal((50, 2), 0.5, seed), sa.Parameter(np.full(2, seed, np.float32))]
    optimizer = sa.optim.AdamW([{"params": parameters[:1], "weight_decay": 0.5}, {"params": parameters[1:]}], **options)
    return optimizer, optimizer.minimize(lambda table, bias, ids: sa.sum(table[ids] + bias))


def batch(number):
    return np.array([number % 3, number % 7, number // 30])


def train(optimizer, step, numbers):
    for number in numbers:
        optimizer.lr = 0.01 + number % 5 / 500
        step(batch(number))


def bits(optimizer):
    states = (array for parameter in optimizer.params for array in optimizer.get_state(parameter).values())
    return [np.asarray(array).tobytes() for array in (*optimizer.params, *states)]


def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path):
    plain, saving, resumed = model(), model(), model(6, betas=(0.5, 0.5), lazy=True)
    train(*plain, range(600))
    train(*saving, range(300))
    train(*resumed, range(40, 45))
    saving[0].save(tmp_path / "model", {"step": np.int64(300), "names": ["a"], "scales": np.arange(3.0)})
    for metadata in resumed[0].load(tmp_path / "model"), sa.optim.read_metadata(tmp_path / "model"):
        assert (metadata["step"], metadata["names"], metadata["scales"].tolist()) == (300, ["a"], [0, 1, 2])
    assert resumed[0].lr == saving[0].lr and bits(resumed[0]) == bits(saving[0])
    for run in saving, resumed:
        train(*run, range(300, 600))
        assert bits(run[0]) == bits(plain[0])


def test_version_1_opens():
    """The file is `model()` after `train(..., range(300))`, with the metadata below."""
    optimizer, step = model(0)
    assert optimizer.load(FIXTURE) == {"note": "version 1"}
    train(optimizer, step, range(300, 330))
    dense = reference("AdamW", [sa.Parameter.normal((50, 2), 0.5, 5).to_numpy()], weight_decay=0.5)
    for number in range(330):
        dense.step(
            [np.bincount(batch(number), minlength=50)[:, None] * np.ones(2, np.float32)], 0.01 + number % 5 / 500
        )
    np.testing.assert_allclose(optimizer.params[0].to_numpy(), dense.weights[0], rtol=1e-4)
    np.testing.assert_allclose(sa.Parameter.normal((50, 2), 0.5, 5)[49], [-0.34372705, 0.16582142], rtol=1e-6)


def rewritten(path, change):
    with zipfile.ZipFile(FIXTURE) as source, zipfile.ZipFile(path, "w") as target:
        members = {name: source.read(name) for name in source.namelist()}
        manifest = json.loads(members["manifest.json"])
        change(manifest, members)
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            target.writestr(name, content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(version=2), "version 2.*upgrade"),
        (lambda manifest, _: manifest.update(optimizer="SGD"), "the optimizer is SGD in the checkpoint"),
        (lambda manifest, _: manifest["parameters"][1].update(shape=[3]), r"shape of parameter 1 is \(3,\)"),
        (lambda manifest, _: manifest["parameters"][0].update(ticks=200), "damaged"),
        (lambda manifest, _: manifest["groups"][1]["options"].update(lr=-1), "damaged"),
        (lambda _, members: members.pop("1/0/weight"), "damaged"),
        (lambda _, members: members.update({"0/0/stamps": b"\x7f" * len(members["0/0/stamps"])}), "out of range"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(tmp_path, change, message):
    optimizer, step = model()
    train(optimizer, step, range(3))
    before = bits(optimizer)
    rewritten(tmp_path / "model", change)
    with pytest.raises(ValueError, match=message):
        optimizer.load(tmp_path / "model")
    assert bits(optimizer) == before


def test_damage_is_found_or_harmless(tmp_path):
    (optimizer, _), whole, rng = model(), FIXTURE.read_bytes(), np.random.default_rng(0)
    optimizer.load(FIXTURE)
    expected, refused = bits(optimizer), 0
    for trial in range(120):
        content = bytearray(whole[: rng.integers(len(whole))] if trial < 20 else whole)
        if trial >= 20:  # half of them in the directory at the end
            content[-rng.integers(1, 1500 if trial % 2 else len(whole))] ^= 1 << int(rng.integers(8))
        (tmp_path / "model").write_bytes(content)
        try:
            optimizer.load(tmp_path / "model")
        except sa.SparsaError:
            refused += 1
        assert bits(optimizer) == expected
    assert refused > 60
    with pytest.raises(FileNotFoundError):
        optimizer.load(tmp_path / "missing")
    with pytest.raises(ValueError, match="not a Sparsa checkpoint"):
        optimizer.load(__file__)


@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "kill"])
@only_posix
def test_a_save_that_fails_leaves_the_last_checkpoint(tmp_path, handler):
    """A limit on the size of files refuses a write, or ends the process with a signal, half way through."""
    optimizer = sa.optim.SGD([sa.Parameter(np.ones(100_000))])
    optimizer.save(path := tmp_path / "model")
    before = path.read_bytes()
    script = f"""
import resource, signal, numpy as np, sparsa as sa
optimizer = sa.optim.SGD([sa.Parameter(np.full(100_000, 2.0))])
signal.signal(signal.SIGXFSZ, signal.{handler})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
try:
    optimizer.save({str(path)!r})
except sa.SparsaError as error:
    print(isinstance(error, OSError))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == ((0, "True\n") if handler == "SIG_IGN" else (-signal.SIGXFSZ, ""))
    assert path.read_bytes() == before


def test_a_checkpoint_can_go_to_a_device():
    assert model()[0].save(os.devnull) is None
    assert stat.S_ISCHR(os.stat(os.devnull).st_mode)


def test_metadata_that_would_need_pickle_is_refused(tmp_path):
    for value in object(), np.array([None]):
        with pytest.raises(TypeError, match="metadata"):
            model()[0].save(tmp_path / "model", {"value": value})
    assert not list(tmp_path.iterdir())


def test_paths_mean_what_they_do_for_other_files(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    optimizer, _ = model(state_folder="~")
    optimizer.save("~/model", {"steps": 7})
    assert optimizer.load("~/model") == sa.optim.read_metadata(tmp_path / "model") == {"steps": 7}
    for path, kind in ("", ValueError), ("a\0", ValueError), (3, TypeError), ("~/new/", IsADirectoryError):
        with pytest.raises(kind) as caught:
            optimizer.save(path)
        assert isinstance(caught.value, sa.SparsaError)
    assert os.listdir(tmp_path) == ["model"]
