"""Four processes over gloo on loopback, against PyTorch's own bags and optimizer in one process."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import four_ranks
import pytest
import torch
from torch.testing import assert_close

import sparsa as sa
from sparsa.torch import distributed as sd


def plain(steps):
    model = four_ranks.Model()
    four_ranks.train(model, torch.optim.AdamW(model.parameters(), lr=0.05), range(steps))
    return model.weights()


def test_four_ranks_end_with_the_weights_of_one(tmp_path, monkeypatch, subtests):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    auc = importlib.import_module("dlrm").main(four_ranks.DLRM)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(Path(sa.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    settings["SPARSA_NUM_THREADS"] = "1"
    subprocess.run([sys.executable, four_ranks.__file__, tmp_path], env=os.environ | settings, check=True, timeout=600)
    ranks = [torch.load(tmp_path / f"found{rank}.pt") for rank in range(4)]
    first = ranks[0]

    with subtests.test("with the optimizer fused or not"):
        assert_close([found[is_fused] for found in ranks for is_fused in (False, True)], [plain(4)] * 8)
    with subtests.test("counts, ids and rows go forward once for all tables, and gradients back"):
        assert first["exchanges"] == (3, 1)
    with subtests.test("whole tables load, and drawn ones are the same at any world size"):
        assert_close(first["loaded"], first[True] | four_ranks.Model().bags.state_dict())
        assert_close(first["drawn"], sd.ShardedEmbeddingBagCollection(four_ranks.SIZES, seed=3).full_state_dict())
    with subtests.test("their checkpoint goes on in one process"):
        model, optimizer = four_ranks.build(is_fused=True)
        sd.load(tmp_path / "four", model, optimizer)
        four_ranks.train(model, optimizer, range(4, 6))
        assert_close(model.weights(), plain(6))
    with subtests.test("a bad id on one rank fails on all, and fused replicas are refused"):
        assert "table 'b'" in ranks[2]["bad id"] and first["bad id"].startswith("RankError: rank 2")
        assert "drift apart" in first["DataParallel"] == first["DistributedDataParallel"]
    with subtests.test("the example learns, and reaches the same AUC on four ranks"):
        assert auc > 0.7 and first["auc"] == pytest.approx(auc, abs=2e-3)


def test_a_checkpoint_of_other_tables_with_as_many_rows_is_refused(tmp_path):
    sd.save(tmp_path, sd.ShardedEmbeddingBagCollection([(3, 2), (5, 2)], std=0))
    with pytest.raises(sa.SparsaError, match="sharded tables"):
        sd.load(tmp_path, sd.ShardedEmbeddingBagCollection([(5, 2), (3, 2)], std=0))
