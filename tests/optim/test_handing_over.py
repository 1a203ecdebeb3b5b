"""A run goes on rightly when its optimizer, its options or its state are replaced."""

import numpy as np
import pytest
from optim.references import reference, row_sparse

import sparsa as sa

SHAPE = 9, 2


def seeded(shape=SHAPE):
    return sa.Parameter.normal(shape, 1, 0, "float64")


def train(optimizer, dense, rows):
    for row in rows:
        gradient = np.eye(SHAPE[0])[:, [row, row]]
        optimizer.step([row_sparse(gradient, [row])])
        dense.step([gradient], optimizer.lr)


def assert_same(table, weights):
    np.testing.assert_allclose(table.to_numpy(), weights, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"weight_decay": 1.0}), ("SGD", {"momentum": 0.9, "weight_decay": 1.0}), ("FTRL", {})],
    ids=["scaled", "with momentum", "zeroed"],
)
def test_undrawn_rows_keep_what_each_optimizer_did(tmp_path, name, options):
    table = seeded()
    dense, first = (
        reference(name, [table.to_numpy()], lr=0.1, **options),
        getattr(sa.optim, name)([table], 0.1, **options),
    )
    train(first, dense, [0, 0, 1])
    first.flush()
    train(first, dense, [0])
    second = sa.optim.SGD([table], 0.5, weight_decay=1)
    assert_same(table, dense.weights[0])
    if name == "FTRL":  # its next step would set every weight from its own state
        return
    second.step([row_sparse(np.zeros(SHAPE), [2])])
    dense.weights[0] *= 0.5
    train(first, dense, [3, 0])
    assert_same(table, dense.weights[0])
    first.save(tmp_path / "model")
    resumed = getattr(sa.optim, name)([twin := sa.Parameter.zeros(SHAPE, "float64")])
    resumed.load(tmp_path / "model")
    assert twin.to_numpy().tobytes() == table.to_numpy().tobytes()
    train(resumed, dense, [2, 4])
    assert_same(twin, dense.weights[0])


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_undrawn_rows_keep_their_decay_when_options_change(name, options):
    table = seeded()
    dense = reference(name, [table.to_numpy()], weight_decay=1.0, **options)
    optimizer = getattr(sa.optim, name)([table], 0.1, weight_decay=1.0, **options)
    for row, decay in enumerate([1.0, 0, 1.0]):
        for own in optimizer, dense.optimizer:
            own.param_groups[0]["weight_decay"] = decay
        train(optimizer, dense, [0, row])
        assert_same(table, dense.weights[0])
    optimizer.param_groups[0]["lazy"] = True
    assert optimizer.get_state(table, [0])["step"] == 6
    assert_same(table, dense.weights[0])


def test_handing_over_draws_no_row_that_a_scale_can_stand_for(tmp_path):
    table = seeded((100_000, 2))
    expected = table[77] / 2
    sa.optim.SGD([table], 0.5, weight_decay=1).step([sa.from_coo([[0], [0]], [0.0], shape=table.shape)])
    sa.optim.Adagrad([table]).save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 2000 and (table[77] == expected).all()


def test_loading_cancels_what_another_optimizer_owed(tmp_path):
    table, gradient = seeded(), row_sparse(np.zeros(SHAPE), [0])
    start, saving = table.to_numpy(), sa.optim.SGD([table])
    saving.save(tmp_path / "model")
    other = sa.optim.SGD([table], 0.5, weight_decay=1)
    other.step([gradient])
    saving.load(tmp_path / "model")
    other.step([gradient])
    assert_same(table, start / 2)


@pytest.mark.parametrize("way", ["option", "set_state"])
def test_amsgrad_may_start_without_its_maximum(way):
    table, dense = sa.Parameter(np.ones(SHAPE)), reference("Adam", [np.ones(SHAPE)])
    train(optimizer := sa.optim.Adam([table], 0.1), dense, [0, 1, 2])
    dense.optimizer.param_groups[0]["amsgrad"] = True
    dense.optimizer.state[dense.tensors[0]]["max_exp_avg_sq"] = dense.torch.zeros_like(dense.tensors[0])
    if way == "option":
        optimizer.param_groups[0]["amsgrad"] = True
    else:
        state, optimizer = optimizer.get_state(table), sa.optim.Adam([table], 0.1, amsgrad=True)
        optimizer.set_state(table, state)
    train(optimizer, dense, [0, 0, 1, 3])
    assert_same(table, dense.weights[0])


def test_a_flushed_array_may_be_written_after_seeded_rows_were_loaded(tmp_path):
    sa.optim.SGD([seeded()], 0.5, weight_decay=1).save(tmp_path / "model")
    optimizer = sa.optim.SGD([table := sa.Parameter(raw := np.ones(SHAPE))])
    optimizer.load(tmp_path / "model")
    optimizer.flush()
    np.testing.assert_array_equal(raw, expected := seeded().to_numpy())
    raw[1] = expected[1] = 0
    assert_same(table, expected)
    optimizer.step([row_sparse(np.zeros(SHAPE), [1])])
    assert_same(table, expected / 2)


@pytest.mark.parametrize(("name", "later"), [("Adagrad", 0.2), ("Adagrad", 0), ("RowWiseAdagrad", 0)])
def test_state_keeps_the_number_that_it_began_as(tmp_path, name, later):
    table, dense = (
        sa.Parameter(np.ones(SHAPE)),
        reference(name, [np.ones(SHAPE)], lr=0.1, initial_accumulator_value=0.1),
    )
    train(optimizer := getattr(sa.optim, name)([table], 0.1, initial_accumulator_value=0.1), dense, [0])
    optimizer.param_groups[0]["initial_accumulator_value"] = later
    train(optimizer, dense, [1])
    optimizer.save(tmp_path / "model")
    (resumed := getattr(sa.optim, name)([table])).load(tmp_path / "model")
    train(resumed, dense, [0, 2])
    assert_same(table, dense.weights[0])
