"""Options that change between steps give PyTorch's numbers, in `sa.optim` and in `st.optim`."""

import numpy as np
import pytest
import torch
from optim.references import row_sparse

import sparsa as sa
import sparsa.torch as st

SKIP, RELOAD = "skip", "reload"
OFF, ON = {"momentum": 0}, {"momentum": 0.9}


@pytest.mark.parametrize(
    ("name", "options", "changes"),
    [
        ("SGD", ON, [{}, {}, OFF, RELOAD, ON, {}]),
        ("SGD", {"dampening": 0.3}, [{}, ON, SKIP, OFF, {}, ON, SKIP, RELOAD, {}, OFF, {}, ON, {}]),
        ("SGD", ON | {"nesterov": True}, [{}, OFF, {}, ON, {}]),
        ("AdamW", {"amsgrad": True, "betas": (0.5, 0.6)}, [{}, {"amsgrad": False}, RELOAD, {"amsgrad": True}, {}]),
    ],
)
def test_state_outlasts_an_option_that_is_off(tmp_path, name, options, changes):
    """A step follows each change, unless it is to be skipped."""
    rng = np.random.default_rng(0)
    table = sa.Parameter(rng.normal(size=(5, 2)))
    ours, theirs = (torch.nn.Parameter(torch.tensor(table.to_numpy())) for _ in range(2))
    own, drop_in, reference = optimizers = [
        getattr(module, name)([weight], lr=0.1, **options)
        for module, weight in ((sa.optim, table), (st.optim, ours), (torch.optim, theirs))
    ]
    steps = 0
    for change, following in zip(changes, [*changes[1:], None]):
        if change == RELOAD:
            own.save(tmp_path / "run")
            own.load(tmp_path / "run")
            drop_in.load_state_dict(drop_in.state_dict())
        for optimizer in optimizers if isinstance(change, dict) else ():
            optimizer.param_groups[0].update(change)
        if SKIP in (change, following):
            own.step([None])
            continue
        gradient, rows = np.zeros((5, 2)), rng.choice(5, 2, replace=False)
        gradient[rows] = rng.normal(size=(2, 2))
        ours.grad, theirs.grad = torch.tensor(gradient).to_sparse(1), torch.tensor(gradient)
        own.step([row_sparse(gradient, rows)]), drop_in.step(), reference.step()
        steps += 1
    np.testing.assert_allclose([table.to_numpy(), ours.detach().numpy()], [theirs.detach().numpy()] * 2, rtol=1e-10)
    assert own.get_state(table)["step"] == steps


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its own Adagrad gives such a group no state, and raises")
def test_a_group_that_is_added_later_starts_as_pytorchs_does():
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    for module, weight in zip((st.optim, torch.optim), weights):
        optimizer = module.Adagrad([torch.nn.Parameter(torch.ones(1))], initial_accumulator_value=0.5)
        optimizer.add_param_group({"params": [weight], "lr": 0.5, "initial_accumulator_value": 9})
        weight.grad = torch.ones(2)
        optimizer.step()
    torch.testing.assert_close(*weights)
