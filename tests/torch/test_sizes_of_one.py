"""`torch.export` assumes that no size is 1. A captured model must still give PyTorch's result there."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.testing import assert_close

from sparsa import heuristics
from sparsa.torch.capturing.captured_graph import Captured
from sparsa.torch.capturing.compiled_forward import CompiledCall, Shared


class Model(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.layer, self.after = nn.Linear(8, 8), after

    def forward(self, x):
        return self.after(self.layer(x), x)


CASES = {
    "squeeze": (lambda y, x: y.mean(-1, keepdim=True).squeeze(), torch.randn, (3, 5), (2, 5)),
    "squeeze of the batch": (lambda y, x: y.squeeze(0).softmax(0).reshape(-1), torch.randn, (3, 5), (3, 1)),
    "equal sizes": (lambda y, x: y if len(x) > 1 else y.cumsum(1), torch.randn, (4, 4), (3, 1)),
    "an example of zeros": (lambda y, x: y if len(x) > 1 else y + x, torch.zeros, (3, 5), (3, 1)),
    "few tokens": (
        lambda y, x: y if x.numel() > 56 or x.shape[1] > 3 else -y,
        torch.randn,
        (3, 5),
        (1, 5),
    ),
    "behind a batch of 1": (lambda y, x: -y if len(x) == 1 and x.shape[1] > 6 else y, torch.randn, (3, 5), (1, 5)),
    "behind one token": (lambda y, x: -y if x.shape[1] < 2 and len(x) == 2 else y, torch.randn, (3, 5), (3, 1)),
    "a test that 2 x 2 passes": (lambda y, x: y if x.numel() >= 32 else -y, torch.randn, (5, 6), (2, 2)),
    "a slice behind a batch of 1": (lambda y, x: y[:, :6] if len(x) == 1 else y, torch.randn, (3, 5), (2, 1)),
    "a loop behind a batch of 1": (
        lambda y, x: y * len(range(x.shape[1])) / 5 if len(x) == 1 else y,
        torch.randn,
        (3, 5),
        (2, 1),
    ),
    "relu6": (lambda y, x: nn.functional.relu6(9 * y), torch.randn, (3, 5), (1, 1)),
    "a prefix": (
        lambda y, x: attend(x, y[:, :3], y[:, :3]),
        torch.randn,
        (3, 5),
        (1, 5),
    ),
}


@pytest.mark.parametrize(("after", "fill", "example", "served"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_a_program_declines_the_sizes_at_which_the_model_differs(monkeypatch, after, fill, example, served):
    monkeypatch.setattr(heuristics, "ESTIMATED_BATCHES", (1, 8))
    torch.manual_seed(0)
    model = Model(after).eval()
    compiled = CompiledCall(Captured(model, ((fill(*example, 8),), {})), None, Shared())
    for program in compiled.programs:
        program.compile_all(packs=False)
    assert compiled.run({"x": torch.randn(*served, 8)})
    for shape in itertools.product([1, 2, 3], [1, 2, 3, 5, 8]):
        if outcome := compiled.run({"x": (x := torch.randn(*shape, 8))}):
            assert_close(outcome[0], model(x), rtol=1e-4, atol=1e-4)
