import collections
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.stats
from optim.references import reference, row_sparse
from systems import IS_WINDOWS, counts_page_faults, overcommits

import sparsa as sa

OPTIMIZERS = collections.deque(maxlen=4)  # one that is dropped brings its rows up to date


def behind():
    """A parameter whose rows have all halved twice, which its own array does not show yet; and its true values."""
    start = np.arange(1.0, 13).reshape(4, 3)
    table = sa.Parameter(start.copy())
    OPTIMIZERS.append(optimizer := sa.optim.SGD([table], 0.5, weight_decay=1))
    for _ in range(2):
        optimizer.step([row_sparse(np.zeros((4, 3)), [0])])
    return table, start / 4


X = sp.csr_array(np.eye(4)[[3, 1]])
READS = {
    "take": lambda W: sa.take(W, [2, 2]),
    "product": lambda W: X @ W,
    "whole": lambda W: np.ones((1, 4)) @ W + W.sum(),
    "index": lambda W: W[np.array([[1], [3]]), 1:] + W[-1, 0] + W[::-2].sum(),
    "rearranged": lambda W: sa.concatenate([W.T, sa.transpose(W), W.reshape(3, 4)]),
    "itself": lambda W: W,
    "scan": lambda W: sa.scan(lambda total, id: (total + W[id], None), np.zeros(3), np.array([1, 2]))[0],
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_every_read_is_up_to_date(read):
    expected = behind()[1][1:3].sum(axis=0) if read is READS["scan"] else read(behind()[1])
    np.testing.assert_array_equal(read(behind()[0]), expected)
    np.testing.assert_array_equal(sa.jit(read)(behind()[0]), expected)
    held = behind()[0]
    np.testing.assert_array_equal(sa.jit(lambda: read(held))(), expected)


def test_numpy_sees_the_present_values():
    table, values = behind()
    for function in np.floor, np.cbrt, np.add.reduce, np.linalg.norm:
        np.testing.assert_array_equal(function(table), function(values))
    with pytest.raises(TypeError, match="cannot write"):
        np.add.at(table, [0], 1)


def test_a_function_that_holds_a_parameter_follows_its_optimizers():
    table, gradient = sa.Parameter(np.ones((3, 1))), row_sparse(np.zeros((3, 1)), [0])
    last = sa.jit(lambda ids: table[ids][0, 0])
    seen, whole = [last(np.array([2]))], sa.jit(sa.sum)
    optimizers = [sa.optim.SGD([table], 0.5, weight_decay=decay) for decay in (1, 0, 1.5)]
    for optimizer in *optimizers, optimizers[0]:
        optimizer.step([gradient])
        optimizer.step([gradient])
        seen.append(last(np.array([2])))
    assert seen == [1, 2**-2, 2**-2, 2**-6, 2**-8]
    assert table[1, 0] == 2**-8
    optimizer = sa.optim.SGD([table], 0.5, weight_decay=1)
    assert whole(table) == 3 * 2**-8
    optimizer.step([gradient])
    assert whole(table) == 3 * 2**-9


def test_a_parameter_is_one_value_whether_it_is_given_or_held():
    layer, other, picked = sa.nn.Embedding(5, 2), sa.Parameter.zeros((5, 2)), np.array([1, 1])
    gradient = sa.jit(sa.grad(lambda _, ids: sa.sum(layer(ids)), sparse=True))
    for _ in range(2):
        assert gradient(layer.weight, picked).values.tolist() == [2, 2]
        assert gradient(sa.Parameter.normal((5, 2)), picked).nnz == gradient(other, picked).nnz == 0


def test_seeded_rows_are_normal_and_do_not_depend_on_how_they_are_read():
    values = sa.Parameter.normal((4000, 21), 0.5, 7).to_numpy()
    assert scipy.stats.kstest(values.ravel(), "norm", (0, 0.5)).pvalue > 0.01
    assert abs(np.corrcoef(values.T) - np.eye(21)).max() < 0.07
    table, picked = sa.Parameter.normal((10**7 if IS_WINDOWS else 10**9, 21), 0.5, 7), np.array([3999, 5, 5])
    for read in table[picked], sa.take(table, picked), table[picked]:
        np.testing.assert_array_equal(read, values[picked], strict=True)
    assert not np.isin(sa.Parameter.normal((3, 21), 0.5, 8).to_numpy(), values[:3]).any()


@pytest.mark.parametrize(("name", "options"), [("AdamW", {"weight_decay": 0.5}), ("FTRL", {"l1": 5.0})])
def test_seeded_rows_rest_from_the_start_and_may_be_zero(name, options):
    table = sa.Parameter.normal((6, 2), 1, 0, "float64")
    table[4] = 0
    dense, optimizer = (
        reference(name, [table.to_numpy()], lr=0.1, **options),
        getattr(sa.optim, name)([table], 0.1, **options),
    )
    assert dense.weights[0].all(axis=1).tolist() == [True] * 4 + [False, True]
    for row in 0, 1, None, 2, 0:
        if row is None:
            optimizer.flush()
            continue
        optimizer.step([row_sparse(np.ones((6, 2)), [row])])
        dense.step([np.eye(6)[:, [row, row]]], 0.1)
    np.testing.assert_allclose(table.to_numpy(), dense.weights[0], atol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_narrow_floats_keep_their_state_in_float32(dtype):
    pytest.importorskip("ml_dtypes")
    table = sa.Parameter.normal((9, 4), 1, 0, dtype)
    dense, optimizer = reference("Adam", [table.to_numpy().astype(float)]), sa.optim.Adam([table], 0.1)
    step = optimizer.minimize(lambda table, ids: sa.sum(table[ids]))
    for row in 0, 1, 2, 0:
        step(np.array([row]))
        dense.step([np.eye(9)[:, [row] * 4]], 0.1)
    assert (table.dtype.name, optimizer.get_state(table)["exp_avg"].dtype) == (dtype, np.float32)
    np.testing.assert_allclose(
        table.to_numpy().astype(float), dense.weights[0], atol=1e-6 if dtype == "float32" else 0.04
    )


@counts_page_faults
def test_a_huge_table_costs_memory_only_where_it_is_touched(tmp_path):
    def train(rows):
        layer = sa.nn.EmbeddingBag(rows, 16)
        optimizer = sa.optim.AdamW(layer.parameters())
        step = optimizer.minimize(lambda _, ids: sa.sum(layer(ids)))
        for picked in np.random.default_rng(0).integers(rows, size=(4, 10, 10)):
            step(picked)
        optimizer.save(tmp_path / "model")
        optimizer.load(tmp_path / "model")

    train(10_000)
    resource = pytest.importorskip("resource")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    train(200_000_000)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 30_000  # of nine million pages
    assert (tmp_path / "model").stat().st_size < 400_000


def test_a_table_and_its_state_in_files(tmp_path):
    rows = 70_000_000
    raw = np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, 32))
    optimizer = sa.optim.Adagrad([sa.Parameter(raw)], 0.5, state_folder=tmp_path)
    optimizer.minimize(lambda table, ids: sa.sum(table[ids]))(np.array([rows - 1], np.int32))
    optimizer.flush()
    assert np.fromfile(tmp_path / "table", np.float32, offset=(rows - 1) * 128).tolist() == [-0.5] * 32
    with pytest.raises(FileNotFoundError, match="state"):
        sa.optim.Adagrad([sa.Parameter(raw)], state_folder=tmp_path / "missing")


def test_state_moves_between_optimizers_by_name():
    gradients = [row_sparse(np.arange(6.0).reshape(3, 2), [row]) for row in (0, 1, 2)]
    first = sa.optim.Adam([table := sa.Parameter(np.ones((3, 2)))], 0.1)
    for gradient in gradients:
        first.step([gradient])
    second = sa.optim.Adam([twin := pickle.loads(pickle.dumps(table))], 0.1)
    second.step([gradients[1]])
    twin[:] = table.to_numpy()
    second.set_state(twin, first.get_state(table))
    for optimizer in first, second:
        optimizer.step([gradients[0]])
    np.testing.assert_allclose(twin.to_numpy(), table.to_numpy(), rtol=1e-13)
    with pytest.raises(ValueError, match="must have"):
        second.set_state(twin, {"exp_avg": np.ones(3)})


PADDED = np.array([[1, -1, 4, 1], [-1, -1, -1, -1], [0, 2, -1, 3]])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_takes_each_form_of_batch(mode):
    layer = sa.nn.EmbeddingBag(5, 3, mode)
    table, kept = layer.weight.to_numpy(), PADDED[PADDED >= 0]
    expected = [getattr(table[row[row >= 0]], mode)(axis=0) if (row >= 0).any() else np.zeros(3) for row in PADDED]
    batches = [(PADDED,), (kept, [0, 3, 3, 6]), (sa.from_padded(PADDED, shape=(3, 5)),)]
    for batch in (
        *batches,
        (sa.from_csr([0, 3, 3, 6], kept, shape=(3, 5), duplicates="keep" if mode == "max" else "sum"),),
    ):
        np.testing.assert_allclose(layer(*batch), np.float32(expected), atol=1e-6, strict=True)


def test_an_embedding_gives_zeros_for_padding_and_learns_nothing_from_it():
    layer = sa.nn.Embedding(6, 2)
    table = layer.weight.to_numpy()
    np.testing.assert_array_equal(layer(PADDED), np.where(PADDED[..., None] < 0, 0, table[PADDED]))
    np.testing.assert_array_equal(layer(sa.from_padded(PADDED, shape=(3, 6))).to_numpy()[2, 3], table[3])
    sa.optim.SGD(layer.parameters(), 1, weight_decay=1, lazy=True).minimize(lambda _, ids: sa.sum(layer(ids)))(
        PADDED[:2]
    )
    table[[1, 4]] = [[-2], [-1]]
    np.testing.assert_allclose(layer.weight.to_numpy(), table, atol=1e-6)
    assert not np.array_equal(sa.nn.Embedding(6, 2).weight[0], table[0])


def test_a_sparse_input_layer_is_a_product_and_a_bias():
    layer, values = sa.nn.SparseInputLinear(5, 2, dtype="float64"), np.arange(12.0).reshape(3, 4)
    layer.bias[:] = [1, -1]
    batch = sa.from_padded(PADDED, values, shape=(3, 5))
    expected = batch.to_numpy() @ layer.weight.to_numpy() + [1, -1]
    for given in (batch,), (PADDED, values), (batch.to_scipy(),), (batch.to_numpy(),):
        np.testing.assert_allclose(layer(*given), expected, atol=1e-14)
    assert not sa.grad(lambda batch: sa.sum(layer(batch)))(batch).values.any()
    assert sa.nn.SparseInputLinear(5, 1, bias=False).parameters()[0].to_numpy().tolist() == [[0]] * 5


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: sa.Parameter(np.arange(3)), TypeError, "real floats"),
        (lambda: sa.Parameter(X), TypeError, "dense array"),
        (lambda: sa.Parameter(np.broadcast_to(1.0, (3, 2))), ValueError, "not broadcast"),
        (lambda: sa.Parameter.zeros((-1, 2)), ValueError, "negative"),
        (lambda: sa.Parameter.zeros((2**40, 2**20)), MemoryError, "address space"),
        pytest.param(lambda: sa.Parameter.zeros((2**33, 64)).to_numpy(), MemoryError, "by rows", marks=overcommits),
        (lambda: sa.Parameter.normal(3, -1, 0), ValueError, "std"),
        (lambda: behind()[0][np.array([4])], IndexError, "id 4"),
        (lambda: behind()[0][np.array([1.0])], TypeError, "integers"),
        (lambda: sa.jit(lambda: np.asarray(behind()[0]))(), TypeError, "traced"),
        (lambda: sa.nn.Embedding(3, 2)([3]), IndexError, "id 3"),
        (lambda: sa.nn.Embedding(3, 2)([-2]), IndexError, "id -2"),
        (lambda: sa.nn.Embedding(3, 2)(np.array([2**64 - 1], "u8")), IndexError, "out of range"),
        (lambda: sa.nn.EmbeddingBag(3, 2)(np.array([[2**64 - 1]], "u8")), IndexError, "out of range"),
        (lambda: sa.nn.Embedding(3, 2)([0.5]), TypeError, "integers"),
        (lambda: sa.nn.Embedding(3, 2, weight=np.ones((2, 3))), ValueError, "needs"),
        (lambda: sa.nn.EmbeddingBag(3, 2, "median"), ValueError, "mode"),
        (lambda: sa.nn.SparseInputLinear(5, 2)(X), ValueError, "5 rows"),
    ],
)
def test_bad_input(action, error, message):
    with pytest.raises(error, match=message) as caught:
        action()
    assert isinstance(caught.value, sa.SparsaError)


def test_keys_with_masks_of_several_dimensions_or_an_empty_ellipsis():
    expected, ids = np.arange(24.0).reshape(2, 3, 4), np.array([2, 0, 1])
    table, mask = sa.Parameter(expected.copy()), expected[0] % 3 == 0
    for key in np.s_[0, mask], np.s_[:, mask], np.s_[..., mask], np.s_[:, ids, ..., ids]:
        np.testing.assert_array_equal(table[key], expected[key], strict=True)
        table[key] = expected[key] = -expected[key]
        np.testing.assert_array_equal(table.to_numpy(), expected)
