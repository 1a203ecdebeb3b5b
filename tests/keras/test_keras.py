"""The Keras layers and optimizers, against Keras's own on dense inputs."""

import keras
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sparsa as sa
import sparsa.keras as sk

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # between Keras and PyTorch
rng = np.random.default_rng(0)
X = sp.random_array((30, 50), density=0.04, rng=0, format="csr", dtype=np.float32)
y = rng.normal(size=(30, 1)).astype(np.float32)


def network(first, optimizer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((50,)), first(4, "tanh"), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def assert_same(model, other, tolerance=2e-5):
    for found, expected in zip(model.get_weights(), other.get_weights(), strict=True):
        assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "global_clipnorm": 0.5}),
        ("Adagrad", {"clipvalue": 0.05, "loss_scale_factor": 8.0}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "clipnorm": 0.2}),
        ("AdamW", {"amsgrad": True}),
    ],
)
def test_steps_are_those_of_keras_and_survive_saving(name, options, tmp_path):
    rate = keras.optimizers.schedules.ExponentialDecay(0.02, 5, 0.8)
    model = network(sk.SparseDense, getattr(sk, name)(rate, **options))
    plain = network(keras.layers.Dense, getattr(keras.optimizers, name)(rate, **options))
    model.fit(sk.batches(X, y, 8), epochs=2, shuffle=False, verbose=0)
    assert model.layers[0].kernel.value.grad.is_sparse
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same(loaded, model, 0)
    plain.fit(X.toarray(), y, batch_size=8, epochs=3, shuffle=False, verbose=0)
    for resumed in model, loaded:
        resumed.fit(sk.batches(sa.asarray(X), y, 8), shuffle=False, verbose=0)
        assert_same(resumed, plain)
    assert_allclose(loaded.predict(sk.batches(X), verbose=0), plain.predict(X.toarray(), verbose=0), atol=1e-4)


def test_an_optimizer_of_keras_takes_dense_steps(monkeypatch):
    monkeypatch.setattr("sparsa.keras.layers._LARGE_TABLE", 100)
    model, plain = network(sk.SparseDense, "adam"), network(keras.layers.Dense, "adam")
    with pytest.warns(UserWarning, match=r"sparsa\.keras\.Adam"):
        model.fit(sk.batches(X, y, 8), shuffle=False, verbose=0)
    plain.fit(X.toarray(), y, batch_size=8, shuffle=False, verbose=0)
    assert_same(model, plain)
    assert_allclose(model.layers[0](X).detach(), plain.layers[0](X.toarray()).detach(), atol=1e-5)
    assert_allclose(model(X.toarray()).detach(), plain(X.toarray()).detach(), atol=1e-5)


def test_compiling_again_with_the_other_kind_of_optimizer():
    model, plain = network(sk.SparseDense, "adam"), network(keras.layers.Dense, "adam")
    for module in sk, keras.optimizers, sk:
        model.compile(module.AdamW(amsgrad=True), "mse")
        plain.compile(keras.optimizers.AdamW(amsgrad=True), "mse")
        model.fit(sk.batches(X, y, 8), shuffle=False, verbose=0)
        plain.fit(X.toarray(), y, batch_size=8, shuffle=False, verbose=0)
    assert_same(model, plain)


def test_thirty_million_features(monkeypatch, tmp_path):
    features = 30_000_000
    ids = features - 1 - rng.integers(16, size=(256, 2)) * [1, 1_000_001]  # odd ones too, which float32 would round
    batch, labels = sa.from_padded(ids, shape=(256, features)), ids[:, 0] % 2
    model = keras.Sequential([sk.SparseDense(1, "sigmoid", kernel_initializer="zeros")])
    model.compile(sk.Adam(0.1), "binary_crossentropy", metrics=["accuracy"])
    with monkeypatch.context() as patch:
        patch.setattr(sa.optim.Optimizer, "flush", lambda self: pytest.fail("a step read the whole table"))
        model.fit(sk.batches(batch, labels, 32, shuffle=True, seed=0), epochs=4, verbose=0)
        assert model.evaluate(sk.batches(batch, labels, 100), verbose=0)[1] == 1
    assert_array_equal(np.flatnonzero(model.get_weights()[0]), np.unique(ids))
    model.save(path := tmp_path / "model.keras")
    assert path.stat().st_size < 4.1 * features  # the weights, but only the state of the rows in use
    assert keras.models.load_model(path).evaluate(sk.batches(batch, labels, 256), verbose=0)[1] == 1


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    ids, layer = np.array([[3, -1, 7], [-1, -1, -1], [0, 9, 9]]), sk.EmbeddingBag(10, 4, mode)
    found, (table,) = layer(ids).detach(), layer.get_weights()
    expected = [getattr(np, mode)(table[row[row >= 0]], axis=0) if row.max() >= 0 else np.zeros(4) for row in ids]
    assert_allclose(found, expected, atol=1e-7)
    assert_allclose(layer(sa.from_padded(ids, shape=(3, 10))).detach(), expected, atol=1e-7)


def test_several_inputs_and_a_model_of_tables_alone(tmp_path):
    data = {"ids": rng.integers(-1, 20, size=(30, 3)), "scales": rng.random((30, 3)), "features": X}
    inputs = {name: keras.Input(a.shape[1:], dtype=a.dtype.name, name=name) for name, a in data.items()}
    bags = sk.EmbeddingBag(20, 1)(inputs["ids"], weights=inputs["scales"])
    model = keras.Model(inputs, bags + sk.SparseDense(1, use_bias=False)(inputs["features"]))
    model.compile(optimizer := sk.SGD(0.2, weight_decay=0.5, lazy=True), "mse")
    optimizer.exclude_from_weight_decay(var_names=["kernel", "embeddings"])
    weights = rng.random(30)
    dataset = sk.batches(data, y, 30, sample_weight=weights)
    table, kernel = model.get_weights()
    design = np.hstack([sa.from_padded(data["ids"], data["scales"], shape=(30, 20)).to_numpy(), X.toarray()])
    start = np.vstack([table, kernel])
    model.fit(dataset, verbose=0)
    expected = start - 0.2 * 2 / 30 * design.T @ (weights[:, None] * (design @ start - y))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_allclose(np.vstack(loaded.get_weights()), expected, atol=1e-6)
    assert loaded.optimizer.lazy and int(loaded.optimizer.iterations) == 1


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_keeps_the_table_in_single(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model, plain = network(sk.SparseDense, sk.SGD()), network(keras.layers.Dense, "sgd")
        model.compile(sk.SGD(), "mse", auto_scale_loss=False)
    finally:
        keras.config.set_dtype_policy("float32")
    model.fit(sk.batches(X, y, 8), shuffle=False, verbose=0)
    plain.compile("sgd", "mse", auto_scale_loss=False)
    plain.fit(X.toarray(), y, batch_size=8, shuffle=False, verbose=0)
    assert model.get_weights()[0].dtype == np.float32
    assert_same(model, plain, 1e-3)


def test_shuffling_keeps_examples_with_their_labels():
    dataset, orders = sk.batches(sp.eye_array(10), np.arange(10), 4, shuffle=True, seed=0), []
    for _ in range(2):
        pairs = [dataset[number] for number in range(len(dataset))]
        orders.append(np.concatenate([labels for _, labels in pairs]).tolist())
        assert torch.cat([batch.col_indices() for batch, _ in pairs]).tolist() == orders[-1]
        dataset.on_epoch_end()
    assert orders[0] != orders[1] and sorted(orders[0]) == list(range(10))


def test_bad_input():
    with pytest.raises(sa.SparsaError, match="different lengths"):
        sk.batches([[1, 2], [3]], [0, 1])
    with pytest.raises(sa.SparsaError, match="seed"):
        sk.batches(X, y, shuffle=True, seed="a")
    if int(keras.ops.convert_to_tensor(large := np.array([[2**32 + 1]]))) != 2**32 + 1:  # as newer releases wrap it
        with pytest.raises(sa.SparsaError, match="32 bits"):
            sk.batches(large)
    rounding = keras.Sequential([keras.Input((2,)), sk.EmbeddingBag(10, 2)])
    for call, message in [
        (lambda: rounding(np.array([[1, 2]])), 'dtype="int64"'),
        (lambda: sk.EmbeddingBag(10, 2)(np.array([[1, 10]])), "id 10"),
        (lambda: sk.EmbeddingBag(10, 2)(X), "a column for each"),
        (lambda: sk.EmbeddingBag(10, 2, "median"), "mode"),
        (lambda: sk.SparseDense(0), "units"),
        (lambda: sk.batches(X, y[:5]), "y has 5 rows, and X has 30"),
        (lambda: sk.batches(X, y, 0), "batch_size"),
        (lambda: sk.Adam(use_ema=True), "use_ema"),
    ]:
        with pytest.raises(sa.SparsaError, match=message):
            call()
