"""Parameters, row-sparse gradients and optimizers' steps, in the simulator."""

import functools
import pickle
import sys
import threading

import numpy as np
import pytest
from gpu_training import (
    OPTIMIZERS,
    READS,
    ROWS,
    Reference,
    assert_same,
    gradient_of,
    lookup,
    loss_of,
    optimizer,
    start,
    train,
)
from mock_cuda import to_gpu, to_numpy

import sparsa as sa
from sparsa.optim import state

pytestmark = pytest.mark.usefixtures("mock")
WEIGHT = np.random.default_rng(0).standard_normal((ROWS, 5)).astype(np.float32)
BATCH = lookup(np.random.default_rng(1))
ROW_GRADIENT = sa.grad(loss_of("lookup"), sparse=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_match_the_dense_optimizer(name, monkeypatch):
    monkeypatch.setattr(state, "_LEAST_CAPACITY", 4)  # so that the history has to grow
    train(*start(name)[1:], steps=6)


@pytest.mark.parametrize("read", [read for read in READS if read != "lookup"])
def test_each_way_of_reading_rows_trains(read):
    train(*start("momentum")[1:], read, steps=3)


@pytest.mark.parametrize(("shape", "dtype"), [((), np.float64), ((3, 15), np.float32), ((1030,), np.float32)])
def test_any_shape_of_row_and_a_popular_one(mock, shape, dtype):
    mock.most_blocks = 3
    count = 4 if shape == (1030,) else 300
    train(*start("row-wise adagrad", shape, dtype)[1:], steps=2, draw=functools.partial(lookup, count=count))


def test_a_gradient_may_read_other_columns_of_its_row():
    table, opt, _ = start("sgd")
    ids, rows = BATCH.arguments[0].reshape(-1), BATCH.selection.sum(0)[:, None]
    opt.minimize(lambda table, ids: sa.sum(table[ids] * table[ids][:, ::-1]))(to_gpu(ids))
    assert_same(table, WEIGHT - 0.05 * 2 * rows * WEIGHT[:, ::-1])


@pytest.mark.parametrize("read", ["lookup", "padded bags", "csr"])
def test_a_row_sparse_gradient_is_returned_and_then_stepped(read):
    table, opt, reference = start("adamw")
    rng, find = np.random.default_rng(0), sa.jit(sa.grad(loss_of(read), sparse=True))
    for _ in range(3):
        batch = READS[read][0](rng)
        expected, _, rows = gradient_of(batch, reference.weight)
        gradient = find(table, *map(to_gpu, batch.arguments))
        assert (gradient.device, gradient.format.name) == ("cuda:0", "row_sparse")
        assert np.array_equal(np.unique(gradient.coords[0]), rows)
        np.testing.assert_allclose(to_numpy(gradient), expected, atol=1e-4)
        opt.step([gradient])
        reference.step(expected, rows, 0.05)
    opt.step([to_gpu(WEIGHT)])
    reference.step(WEIGHT, None, 0.05)
    assert_same(table, reference.weight)


def test_a_layer_with_a_bias_trains_with_clipping():
    layer = sa.nn.SparseInputLinear(ROWS, 5, weight=sa.Parameter(WEIGHT).to("cuda"))
    step = optimizer("sgd", layer.parameters()).minimize(lambda W, b, X: sa.sum((layer(X) - 1) ** 2) / 2, max_norm=1.0)
    X = BATCH.selection.astype(np.float32)
    step(sa.asarray(X, "csr").to("cuda"))
    error = X @ WEIGHT - 1
    scale = 0.05 / np.sqrt(((X.T @ error) ** 2).sum() + (error.sum(0) ** 2).sum())
    assert_same(layer.weight, WEIGHT - scale * X.T @ error, 1e-5)
    assert_same(layer.bias, -scale * error.sum(0), 1e-5)


def test_a_step_waits_only_to_check_ids_and_its_cost_follows_the_batch(mock):
    table = sa.Parameter.zeros((20_000, 2)).to("cuda")
    step, ids = optimizer("adamw", [table]).minimize(loss_of("lookup")), to_gpu(BATCH.arguments[0])
    step(ids)
    mock.waits, mock.sizes, mock.grids, loaded = 0, [], [], len(mock.kernels)
    step(ids)
    assert (mock.waits, len(mock.kernels)) == (1, loaded) and max(mock.sizes) < 1000 and max(mock.grids) == 1


def test_an_empty_batch_is_a_step_and_a_failed_one_is_not(mock):
    table, opt, reference = start("momentum")
    step = opt.minimize(loss_of("lookup"))
    step(to_gpu(np.zeros((0, 2), np.int32)))
    reference.step(0 * WEIGHT, [], 0.05)
    with pytest.raises(IndexError, match="id 23 at position"):
        step(to_gpu(np.array([[1, ROWS]], np.int32)))
    assert opt.get_state(table)["step"] == 1
    assert_same(table, reference.weight)


def test_running_out_of_memory_changes_no_table(mock):
    tables = [sa.Parameter(WEIGHT).to("cuda") for _ in range(2)]
    step = optimizer("sgd", tables).minimize(lambda A, B, a, b: sa.sum(A[a]) + sa.sum(B[b]))
    batch = to_gpu(np.arange(2)), to_gpu(np.arange(200) % ROWS)
    mock.room = 3000
    with pytest.raises(MemoryError):
        step(*batch)
    mock.room = 1 << 30
    assert_same(tables[0], WEIGHT, 0)


def test_a_gradient_in_a_parameters_memory_is_read_first():
    arrays = to_gpu(WEIGHT), to_gpu(2 * WEIGHT)
    tables = [*map(sa.Parameter, arrays)]
    opt = optimizer("sgd", tables)
    opt.step([to_gpu(0 * WEIGHT)] * 2)
    opt.step(arrays[::-1])
    assert_same(tables[0], 0.9 * WEIGHT)
    assert_same(tables[1], 1.95 * WEIGHT)


def test_a_shared_array_is_trained_in_place_on_its_librarys_streams():
    cupy = sys.modules["cupy"]
    array, reference = cupy.asarray(WEIGHT), Reference("momentum", WEIGHT)
    opt = optimizer("momentum", [sa.Parameter(array)])
    step = opt.minimize(loss_of("lookup"))
    for cupy.stream in 7, 8:
        assert type(step(cupy.asarray(BATCH.arguments[0]))) is cupy.ndarray
        reference.step(gradient_of(BATCH, reference.weight)[0], None, 0.05)
    opt.flush()
    np.testing.assert_allclose(array.get(), reference.weight, atol=1e-5)


def test_rows_and_state_are_read_and_assigned():
    table, opt, reference = start("momentum")
    train(opt, reference, steps=2)
    np.testing.assert_allclose(to_numpy(table[to_gpu(np.array([22, 0]))]), reference.weight[[22, 0]], atol=1e-5)
    np.testing.assert_allclose(opt.get_state(table)["momentum_buffer"], reference.state["velocity"], atol=1e-5)
    for key, value in ([9, 3, 9], 1.5), ((slice(20, 10, -3), 2), np.arange(4)), ((..., 0), -1), (-1, np.arange(5)):
        table[key] = reference.weight[key] = value
    opt.set_state(table, {"momentum_buffer": np.ones((2, 5))}, rows=[21, 4])
    reference.state["velocity"][[21, 4]] = 1
    opt.param_groups[0]["weight_decay"] = reference.options["weight_decay"] = 0  # which calls for another rule
    train(opt, reference, steps=2)


@pytest.mark.parametrize("library", ["sparsa", "cupy"])
def test_ids_and_values_on_the_gpu_are_assigned(library):
    move = to_gpu if library == "sparsa" else sys.modules["cupy"].asarray
    table, expected, ids = sa.Parameter(WEIGHT).to("cuda"), WEIGHT.copy(), np.array([7, 2])
    for array, place in (table, move), (expected, np.asarray):
        array[3] += 1
        array[place(ids)] *= 2
        array[place(WEIGHT[:, 0] > 0), 1] = 0
        array[place(ids + 1), 1:] = place(WEIGHT[:2, 1:])
    assert_same(table, expected, 0)
    table[:] = sa.Parameter(WEIGHT).to("cuda")
    assert_same(table, WEIGHT, 0)


def test_assigning_rows_does_not_undo_another_threads_catching_up(mock, monkeypatch):
    table, opt, reference = start("momentum")
    train(opt, reference, steps=2)
    reader = threading.Thread(target=sa.take, args=(table, to_gpu(np.array([ROWS - 2, ROWS - 3]))))
    sa.take(table, to_gpu(np.array([0, 1])))  # so that the reader has nothing to compile
    upload = mock.cuMemcpyHtoDAsync

    def interrupted(address, *others):
        if address == table._weights.address:
            reader.start()
            reader.join(0.3)
        return upload(address, *others)

    monkeypatch.setattr(mock, "cuMemcpyHtoDAsync", interrupted)
    table[[0, ROWS - 1]] = reference.weight[[0, ROWS - 1]] = 1
    reader.join()
    assert_same(table, reference.weight)


def test_one_element_has_a_truth_value():
    assert [bool(sa.Parameter(np.array([value])).to("cuda")) for value in (0.0, 2.0)] == [False, True]
    with pytest.raises(ValueError, match="ambiguous"):
        bool(sa.Parameter(WEIGHT).to("cuda"))


def test_a_checkpoint_passes_between_the_cpu_and_a_gpu(tmp_path):
    seeded, path = sa.Parameter.normal((ROWS, 5), seed=3), tmp_path / "checkpoint"
    first, reference = optimizer("adamw", [seeded]), Reference("adamw", seeded.to_numpy())
    first.minimize(loss_of("lookup"))(*BATCH.arguments)
    reference.step(gradient_of(BATCH, reference.weight)[0], None, 0.05)
    first.save(path)
    second, third = start("adamw")[1], start("adamw", seed=1)[1]
    second.load(path)
    train(second, reference, steps=2)
    second.save(path)
    for opt in first, third:
        opt.load(path)
        assert_same(opt.params[0], reference.weight)
    for opt in second, third:
        opt.minimize(loss_of("lookup"))(to_gpu(BATCH.arguments[0]))
    assert_same(third.params[0], second.params[0].to("cpu").to_numpy(), 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.to_numpy(), TypeError, r'is on cuda:0.*to\("cpu"\)'),
        (lambda p: np.asarray(p), TypeError, r'to\("cpu"\)'),
        (lambda p: pickle.dumps(p), TypeError, r'to\("cpu"\)'),
        (lambda p: sa.take(p, np.arange(2)), ValueError, "ids is on cpu"),
        (lambda p: sa.jit(lambda ids: p[ids])(np.arange(2)), TypeError, "is on cuda:0"),
        (lambda p: optimizer("sgd", [p]).step([WEIGHT]), ValueError, "is on cpu"),
        (lambda p: optimizer("sgd", [p, p.to("cpu")]).step([to_gpu(WEIGHT)] * 2), ValueError, "is on cpu"),
        (lambda p: optimizer("sgd", [*map(sa.Parameter, [to_gpu(WEIGHT)] * 2)]), ValueError, "shares its memory"),
        (lambda p: sa.optim.SGD([p], state_folder="."), ValueError, "state_folder"),
        (lambda p: sa.jit(lambda ids: ROW_GRADIENT(p, ids).values[-99])(to_gpu(np.arange(2))), IndexError, "-99"),
        (lambda p: sa.Parameter(p), TypeError, "dense array"),
        (lambda p: sa.Parameter(to_gpu(WEIGHT).T), ValueError, "contiguous"),
        (lambda p: sa.Parameter(to_gpu(np.arange(3))), TypeError, "real floats"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message) as raised:
        call(sa.Parameter(WEIGHT).to("cuda"))
    assert isinstance(raised.value, sa.SparsaError)


def test_operators_in_place_and_an_array_that_is_whole_once_its_optimizer_is_gone():
    table = sa.Parameter(shared := to_gpu(WEIGHT))
    step = sa.optim.SGD([table], 0.5, weight_decay=1).minimize(lambda table, ids: 0 * sa.sum(table[ids]))
    step(to_gpu(np.array([0])))
    table *= 3
    table -= to_gpu(WEIGHT)
    step(to_gpu(np.array([0])))
    del step
    np.testing.assert_allclose(to_numpy(shared), WEIGHT / 4, rtol=1e-5)
