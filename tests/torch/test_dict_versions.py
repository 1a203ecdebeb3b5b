"""A snapshot reads the versions of dicts, and compares the contents only of those that have changed."""

import copy

import pytest
from torch import nn

from sparsa.torch.dict_versions import DictVersions, versioned
from sparsa.torch.snapshots import Snapshot, recorded_code

SETTINGS = {"scale": 1}


class Scaled(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        self.sizes, self.inner = [1, 2], nn.ReLU()

    def forward(self):
        return self.power * self.sizes[0] * SETTINGS["scale"]


def watched():
    with recorded_code() as code:
        (module := Scaled()).forward()
    return module, Snapshot(module, (), code)


@pytest.mark.parametrize(
    "change",
    [
        lambda module, patch: patch.setattr(Scaled, "power", 2),
        lambda module, patch: patch.setitem(SETTINGS, "scale", 2),
        lambda module, patch: patch.setitem(globals(), "SETTINGS", {}),
        lambda module, patch: setattr(module, "power", 2),
        lambda module, patch: module.sizes.append(3),
        lambda module, patch: module.inner.register_forward_hook(print),
        lambda module, patch: module.inner.eval(),
    ],
)
def test_a_change_is_seen(change, monkeypatch):
    module, snapshot = watched()
    assert snapshot.is_current()
    change(module, monkeypatch)
    assert not snapshot.is_current()


def test_a_replacement_that_was_equal_is_still_watched():
    module, snapshot = watched()
    module.sizes = [1, 2]
    assert snapshot.is_current()
    module.sizes[0] = 5
    assert not snapshot.is_current()


def test_a_copy_vouches_for_nothing():
    versions = DictVersions([own for own in map(versioned, ({"a": 1}, {})) if own is not None])
    assert versions.changed() == [] and copy.deepcopy(versions).changed() == [0, 1][: 2 * (versioned({}) is not None)]
