"""`sparsa.torch.export`, against the model in PyTorch."""

import collections
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import sparsa as sa
import sparsa.torch as st


def pruned(model):
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight *= torch.rand_like(layer.weight) < 0.1
    return model


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(40, 32)
        self.mixed, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.norm, self.dropout = nn.LayerNorm(32), nn.Dropout()

    def forward(self, ids, unused=None, mask=None, scale=1.0):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        q, k, v = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in self.mixed(x).chunk(3, dim=-1))
        heads = nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None, :] != 0)
        hidden = self.norm(x + self.dropout(self.out(heads.transpose(1, 2).flatten(2))))
        return collections.OrderedDict(hidden=hidden, first=hidden[:, 0] * scale)


def batch(rows, length):
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[1:, (length + 1) // 2 :] = 0
    return {"mask": mask, "ids": torch.randint(50, (rows, length))}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The model, which was exported while it was in training mode, and its file."""
    torch.manual_seed(0)
    model, path = pruned(Encoder()), tmp_path_factory.mktemp("encoder") / "encoder.sparsa"
    st.export(model, batch(1, 6) | {"scale": 2.0}, path)
    assert model.training
    return model.eval().requires_grad_(False), path


@pytest.mark.parametrize("trusted", [False, True])
def test_any_batch_and_length_by_keyword_or_in_the_models_order(encoder, trusted):
    model, loaded = encoder[0], sa.load(encoder[1], trusted=trusted)
    for given in batch(1, 6), batch(3, 40), batch(1, 1), batch(2, 2):
        expected, got = model(**given, scale=2.0), loaded(**given)
        torch.testing.assert_close(dict(got), dict(expected), atol=1e-4, rtol=1e-4)
        assert got.hidden is got["hidden"] is got[0] and got[1:] == (got.first,)
        arrays = loaded(given["ids"].numpy(), given["mask"].numpy(), 2.0)
        assert type(arrays.hidden) is np.ndarray and np.array_equal(arrays.hidden, got.hidden)


def test_inputs_that_do_not_fit(encoder):
    loaded, given = sa.load(encoder[1], trusted=True), batch(2, 5)
    for change, kind, message in [
        ({"ids": given["ids"].int()}, TypeError, "ids is int32"),
        ({"ids": given["ids"][0]}, ValueError, "ids has 1 dimensions"),
        ({"ids": given["ids"] + 50}, IndexError, "out of range"),
        ({"mask": given["mask"][:, :4]}, ValueError, "must equal"),
        (batch(1, 41), IndexError, "out of range"),
        ({"scale": 3.0}, ValueError, r"fixed value 2\.0"),
        ({"unused": None}, TypeError, "no keyword 'unused'"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            loaded(**given | change)
        assert isinstance(caught.value, sa.SparsaError)


def test_a_process_without_pytorch_compiles_nothing(encoder, tmp_path):
    given = batch(2, 9)
    np.savez(tmp_path / "batch.npz", hidden=encoder[0](**given)["hidden"], **given)
    script = """if True:
        import sys, numpy as np, sparsa as sa
        model, saved = sa.load(sys.argv[1], trusted=True), np.load("batch.npz")
        assert np.allclose(model(saved["ids"], saved["mask"]).hidden, saved["hidden"], atol=1e-4)
        for length in range(1, 41):
            model(*np.ones((2, 1, length), np.int64))
        assert sa.stats()["compiles"] == 0 and "torch" not in sys.modules
    """
    environment = os.environ | {"SPARSA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script, encoder[1]], cwd=tmp_path, env=environment, check=True)


def test_int8_with_nested_inputs_and_a_tuple_of_results(tmp_path):
    class Towers(nn.Sequential):
        def forward(self, x, more):
            return self[0](x), self[0](more["y"]).relu()

    model, (x, y) = pruned(Towers(nn.Linear(64, 48))).requires_grad_(False), torch.randn(2, 7, 64)
    st.export(model, (x[:3], {"y": y[:4]}), path := tmp_path / "towers", quantize="int8")
    got, expected = sa.load(path, trusted=True)(x, more={"y": y}), model(x, {"y": y})
    assert type(got) is tuple and not torch.equal(got[0], expected[0])
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "example", "quantize", "kind"),
    [
        (Branching(), torch.ones(3), None, TypeError),
        (torch.relu, torch.ones(3), None, TypeError),
        (nn.Linear(3, 2), "text", None, TypeError),
        (nn.Linear(3, 2), torch.ones(2, 3), "int4", ValueError),
    ],
)
def test_a_failed_export_leaves_the_old_file(model, example, quantize, kind, tmp_path):
    (path := tmp_path / "model").write_bytes(b"old")
    with pytest.raises(kind) as caught:
        st.export(model, example, path, quantize)
    assert isinstance(caught.value, sa.SparsaError) and path.read_bytes() == b"old"


@pytest.mark.parametrize("share", [1.0, 0.2])
def test_a_convolution_on_patches_is_a_product(share, tmp_path):
    class Patches(nn.Conv2d):
        def forward(self, x):
            assert x.shape[2:] == (8, 6)
            return super().forward(x)

    layer, x = Patches(3, 20, (4, 2), (4, 2)).requires_grad_(False), torch.randn(5, 3, 8, 6)
    layer.weight *= torch.rand_like(layer.weight) < share
    st.export(layer, x[:2], tmp_path / "patches.sparsa")
    torch.testing.assert_close(sa.load(tmp_path / "patches.sparsa", trusted=True)(x), layer(x))
