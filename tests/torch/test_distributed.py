"""Two processes over gloo on loopback, started once, against PyTorch's own layers and optimizer in one process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
from optim.interrupting import each_interruption
from torch.testing import assert_close

import sparsa as sa
from sparsa.torch import distributed as sd


def trained(kind, steps, **options):
    model, optimizer = ranks.build(kind, **options)
    ranks.train(model, optimizer, range(steps))
    return model, optimizer


def assert_trained(weights, steps):
    assert_close(weights, trained("plain", steps, optim=torch.optim)[0].weights(), rtol=1e-8, atol=1e-10)


def test_two_ranks(tmp_path, subtests):
    sd.save(tmp_path / "one", *trained("sharded", 3), {"steps": 3})
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(Path(sa.__file__).parents[1])}
    commands = [[sys.executable, ranks.__file__, tmp_path, str(rank)] for rank in range(2)]
    processes = [subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        last_words = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 3]
    first, second = (torch.load(tmp_path / f"found{rank}.pt") for rank in range(2))

    for kind in "plain", "replicated", "sharded":
        with subtests.test(f"{kind} tables end as in one process, and only rows in use travel"):
            assert_trained(first[kind], 6)
            assert_close(first[kind], second[kind], rtol=0, atol=0)
            assert first[kind, "traffic"] <= 2 * 12 * 3 * 8
    with subtests.test("PyTorch's clipping counts a sharded table whole"):
        assert_trained(first["clipped by PyTorch"], 6)
        whole = torch.cat([first["gradient"], second["gradient"]]).abs()
        assert_close([first["norms"], second["norms"]], [[whole.sum()] * 2 + [whole.max()] * 2] * 2)
    with subtests.test("lookups that differ between the ranks fail on both"):
        for found in first, second:
            assert "different sharded tables" in found["other order"]
            assert all("use each one in its loss" in found[case] for case in ("other loss", "other lookup"))
    with subtests.test("buffers go as in DistributedDataParallel, and rows lag under both"):
        for found in first, second:
            ours, (expected, _) = found["buffers"]
            assert_close([ours, found["under DDP"]], [(expected, True)] * 2)
        assert_close(first["buffers"][0][0][-1], second["buffers"][0][0][-1], rtol=0, atol=0)
    with subtests.test("each rank holds half of a table that starts the same at any world size"):
        assert (first["rows"], second["rows"]) == (501, 500)
        assert_close(first["drawn"], sd.ShardedEmbedding(7, 2, seed=5).weight.detach(), rtol=0, atol=0)
    with subtests.test("one rank's checkpoint loads on two"):
        assert_trained(first["resumed"], 6)
    with subtests.test("bad input on one rank fails on both"):
        assert "id 1001 at position 1" in second["bad id"] and "offsets[1] = 9" in second["bad offsets"]
        assert "metadata" in second["bad save"]
        assert all(first[case].startswith("RankError: rank 1") for case in ("bad id", "bad offsets", "bad save"))
        assert "(2, 2)" in first["other model"] == second["other model"]
    with subtests.test("a silent or dead rank makes the other fail"):
        assert first["silence"].startswith("RankError") and last_words[0].startswith("RankError")
    with subtests.test("two ranks' last checkpoint is whole after a death in the next save, and loads on one"):
        model, optimizer = ranks.build("sharded")
        assert sd.load(tmp_path / "two", model, optimizer) == {"steps": 6}
        ranks.train(model, optimizer, range(6, 9))
        assert_trained(model.weights(), 9)


def test_a_checkpoint_replaces_the_last_and_keeps_other_files(tmp_path):
    (tmp_path / "notes").mkdir()
    for steps in 1, 2:
        sd.save(tmp_path, *trained("sharded", steps, optim=torch.optim))
    assert len(list(tmp_path.iterdir())) == 3
    model, optimizer = ranks.build("sharded", optim=torch.optim)
    sd.load(tmp_path, model, optimizer)
    shutil.rmtree(tmp_path)
    ranks.train(model, optimizer, range(2, 4))
    assert_trained(model.weights(), 4)


def test_a_rank_that_fails_late_leaves_what_the_first_may_have_committed(tmp_path, monkeypatch):
    class Second(sd.sharded_checkpoints.World):
        def __init__(self, group):
            self.rank, self.size = 1, 1

        def gather_json(self, value):
            if isinstance(value, int):  # the checksum, whose exchange rank 0 may yet complete
                raise sd.RankError("a third rank has died")
            return [value]

    monkeypatch.setattr(sd.sharded_checkpoints, "World", Second)
    with pytest.raises(sd.RankError):
        sd.save(tmp_path, torch.nn.Linear(2, 2))
    assert len(list(tmp_path.glob("*/1.pt"))) == 1


def test_an_interrupted_load_leaves_the_old_state_or_the_new_or_a_refusal(tmp_path):
    def contents():
        return [*model.weight.tolist(), *model.bias.tolist(), optimizer.param_groups[0]["lr"]]

    model = torch.nn.Linear(1, 1)
    optimizer, wholes, refusals = torch.optim.SGD(model.parameters()), [], 0
    for rate, name in enumerate(["new", "old"]):
        model.reset_parameters()
        optimizer.param_groups[0]["lr"] = rate
        sd.save(tmp_path / name, model, optimizer)
        wholes.append(contents())
    files = "distributed/sharded_checkpoints.py", "modules/module.py"
    for _ in each_interruption(lambda: sd.load(tmp_path / "new", model, optimizer), *files, every=3):
        assert contents() in wholes
        if refusal := ranks.error_of(optimizer.step):
            assert "load again" in refusal == ranks.error_of(lambda: sd.save(tmp_path / "old", model))
            refusals += 1
        sd.load(tmp_path / "old", model, optimizer)
    assert refusals
    with pytest.raises(ValueError, match="size of optimizer's group"):
        sd.load(tmp_path / "old", model, torch.optim.SGD([model.bias]))
    sd.save(tmp_path / "old", model, optimizer)


def test_a_bad_checkpoint_changes_nothing(tmp_path):
    sd.save(tmp_path, trained("sharded", 1)[0])
    (model, optimizer), (other, _) = ranks.build("sharded"), ranks.build("sharded")
    other.head = torch.nn.Linear(3, 2)
    with pytest.raises(sa.SparsaError, match=r"head.weight is \(1, 3\) in the checkpoint"):
        sd.load(tmp_path, other)
    with pytest.raises(sa.SparsaError, match="sharded tables"):
        sd.load(tmp_path, ranks.Model("plain"))
    with pytest.raises(sa.SparsaError, match="without an optimizer"):
        sd.load(tmp_path, model, optimizer)
    (file,) = tmp_path.glob("*/0.pt")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(sa.SparsaError, match="damaged"):
        sd.load(tmp_path, model)
    for text, message in ("[", "damaged"), ('{"kind": "sparsa sharded checkpoint", "version": 2}', "version 2"):
        (tmp_path / "checkpoint.json").write_text(text)
        with pytest.raises(sa.SparsaError, match=message):
            sd.load(tmp_path, model)
    with pytest.raises(FileNotFoundError):
        sd.load(tmp_path / "missing", model)
    assert_trained(model.weights(), 0)
