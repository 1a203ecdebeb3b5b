"""`sa.export` and `sa.load`, as users call them."""

import collections
import os
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from programs_to_export import PROGRAMS, W, assert_same, dense, graph, rows, w

import sparsa as sa
from sparsa.exporting import machine_code
from sparsa.ops.lookups import pool_bags

FIXTURES = Path(__file__).parent / "version1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "f.sparsa"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[False, True], ids=["checked", "trusted"])
def through(request, path):
    def export_and_load(f, *example):
        sa.export(f, *example, path=path)
        return sa.load(path, trusted=request.param)

    return export_and_load


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loaded_function_gives_numpys_results_at_any_size(name, path, rng):
    f, expected, make = PROGRAMS[name]
    sa.export(sa.jit(f), *make(rng, 5), path=path)
    for loaded in sa.load(path), sa.load(path, trusted=True):
        for size in 5, 2, 33:
            assert_same(loaded(*(arguments := make(rng, size))), expected(*arguments))


@pytest.mark.parametrize("name", PROGRAMS)
def test_files_of_version_1_keep_working(name, rng):
    """They must never be written again. Their code is another release's, so even a trusting caller compiles."""
    _, expected, make = PROGRAMS[name]
    loaded = sa.load(FIXTURES / f"{name.replace(' ', '_')}.sparsa", trusted=True)
    assert_same(loaded(*(arguments := make(rng, 7))), expected(*arguments))


def test_a_file_of_version_2_keeps_working():
    """It must never be written again. It has weights in panels, an axis to join along, keywords and named results."""
    places, x = np.arange(40 * 64).reshape(40, 64), np.ones((3, 64))
    weights = places % 7 * (places % 5 == 0)
    result = sa.load(FIXTURES.parent / "version2" / "named.sparsa")(x=np.float32(x))
    assert_same((result.y, result.pair.low), (np.tile(x @ weights.T, 5), 1))


def test_a_trusting_process_with_no_cache_compiles_nothing(tmp_path, rng):
    layer = sa.nn.Linear(np.tile(w, (8, 4)), activation="relu")
    A, X = graph(rng, 6)
    sa.export(layer, np.zeros((5, 32), np.float32), path=tmp_path / "layer")
    sa.export(lambda A, X: A @ X, A, X, path=tmp_path / "product")
    sa.export(lambda A: A @ A + A.T, A, path=tmp_path / "sparse")
    np.save(tmp_path / "w.npy", np.tile(w, (8, 4)))
    script = """if True:
        import sys, numpy as np, scipy.sparse, sparsa as sa
        from sparsa.backends.llvm import machine
        layer, product, sparse = (sa.load(name, trusted=True) for name in ("layer", "product", "sparse"))
        w, rng = np.load("w.npy"), np.random.default_rng(0)
        for n in range(1, 100):
            x = rng.normal(size=(n, 32)).astype(np.float32)
            assert np.allclose(layer(x), np.maximum(x @ w.T, 0), atol=1e-4)
        S = scipy.sparse.random_array((9, 9), density=0.3, rng=rng, format="csr")
        for width in 3, 11:
            assert np.allclose(product(S, X := rng.normal(size=(9, width))), S @ X)
        assert np.allclose(sparse(S).to_scipy().toarray(), (S @ S + S.T).toarray())
        assert sa.stats()["compiles"] == 0 and "torch" not in sys.modules
    """
    environment = os.environ | {"SPARSA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert not list((tmp_path / "cache").rglob("*.bin"))


def test_the_files_code_runs_only_if_it_is_trusted_and_suits(path, rng, monkeypatch):
    f, expected, make = PROGRAMS["layer"]
    x, loads, real = make(rng, 4), [], machine_code.LoadedPlan
    monkeypatch.setattr(machine_code, "LoadedPlan", lambda *given: loads.append(given) or real(*given))
    is_x86 = platform.machine() in ("x86_64", "AMD64")

    def runs_its_code(targets, trusted=True):
        sa.export(f, *x, path=path, targets=targets)
        loads.clear()
        assert_same(sa.load(path, trusted=trusted)(*x), expected(*x))
        return bool(loads)

    assert runs_its_code([None]) and not runs_its_code([None], trusted=False) and not runs_its_code([])
    assert not runs_its_code(["neoverse-n1" if is_x86 else "haswell"])
    assert runs_its_code(["x86-64-v2"]) == is_x86
    sa.export(f, *x, path=path)
    loads.clear()
    monkeypatch.setattr(machine_code, "release_digest", lambda: b"another")
    assert_same(sa.load(path, trusted=True)(*x), expected(*x))
    assert not loads


@pytest.mark.parametrize("format", ["csc", "coo", "bsr(2,2)", "dia", "ell", "dcsr", "row_sparse", "dense"])
def test_constants_and_arguments_in_any_format(format, through, rng):
    A, x = W.asformat(format), rng.normal(size=8)
    loaded = through(lambda B, x: (A @ x, B @ x), A, x)
    for given in [A, W, W.to_scipy()] if format != "dense" else [A, w]:
        assert_same(loaded(given, x), (x @ w.T,) * 2)


def test_constants_are_stored_as_they_were_and_once(through, path, rng):
    large = rng.normal(size=(300, 200))
    first, twin, rate = large.copy(), large.copy(), np.array(2.0)
    loaded = through(lambda x: (x @ first + x @ twin) @ first.T * rate, x := rng.normal(size=(2, 300)))
    first[:], rate[...] = 0, 0
    assert_same(loaded(x), 4 * x @ large @ large.T)
    sa.export(lambda x: x @ large + x @ twin, x, path=path, targets=[])
    assert large.nbytes < path.stat().st_size < 1.05 * large.nbytes
    assert_same(loaded(x), 4 * x @ large @ large.T)  # it outlives the file that was replaced


def test_pruned_weights_are_stored_once_for_all_batches(path, rng):
    weights = np.float32(rng.normal(size=(1024, 768)) * (rng.random((1024, 768)) < 0.1))
    sa.export(sa.nn.Linear(weights), weights[:5], path=path)
    assert path.stat().st_size < 0.18 * weights.nbytes
    for x in weights[:1], weights[:9], weights[:70]:
        np.testing.assert_allclose(sa.load(path, trusted=True)(x), x @ weights.T, atol=1e-4)


def test_dense_weights_are_packed_in_one_form(path, rng):
    weights = np.float32(rng.normal(size=(512, 256)))
    sa.export(sa.nn.Linear(weights), weights[:5], path=path)
    assert path.stat().st_size < 1.3 * weights.nbytes
    for x in weights[:1], weights[:9], weights[:70]:
        np.testing.assert_allclose(sa.load(path, trusted=True)(x), x @ weights.T, atol=1e-3)


def test_keywords_and_named_results(through):
    Pair, x = collections.namedtuple("Pair", "low high"), np.arange(4.0)
    loaded = through(lambda x, y, mode: Pair(x.min() - y["k"], x.max()), x, {"k": 1.0}, "fast")
    result = loaded(y=collections.UserDict(k=2.0), x=x)
    assert (result.low, result.high) == pickle.loads(pickle.dumps(result)) == (-2, 3)
    for arguments, keywords, message in [
        ((x,), {"x": x}, "given x twice"),
        ((x,), {"z": x}, r"\(x, y, mode\), and has no keyword 'z'"),
        ((x,), {}, "not given y"),
        ((x, x, x, x), {}, "was given 4"),
    ]:
        with pytest.raises(TypeError, match=message):
            loaded(*arguments, **keywords)


def test_int8_layers_and_parameters(through, rng):
    weights, x = np.float32(rng.normal(size=(32, 64))), np.float32(rng.normal(size=64))
    layer, offset = sa.nn.Linear(weights, quantize="int8"), sa.Parameter(np.ones(32, np.float32))
    np.testing.assert_allclose(through(lambda x: layer(x) + offset, x)(x), weights @ x + 1, atol=0.4)


def test_a_users_schedule_is_kept(through, rng):
    schedule, X = sa.Schedule().prefetch("X", "j", 4).parallel("i"), rng.normal(size=(8, 5))
    loaded = through(lambda X: sa.compute("Y[i,k] = A[i,j] * X[j,k]", schedule=schedule, A=W, X=X), X)
    assert_same(loaded(X), w @ X)
    assert '.prefetch("Z", "j", 4)' in str(sa.jit(lambda Z: loaded(Z)).explain(X))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_many_arrays_are_joined_along_any_axis(axis, through, rng):
    def joined(library, x):
        return library.concatenate([x * k for k in range(6)], axis=axis)

    loaded = through(lambda x: joined(sa, x), rng.normal(size=(3, 4, 5)))
    assert_same(loaded(x := rng.normal(size=(2, 7, 3))), joined(np, x))


def test_many_tables_and_blocks_of_bags(through, rng):
    tables = [rng.normal(size=(10 + k, 4)) for k in range(9)]

    def pooled(ids, offsets):
        each = [sa.embedding_bag(table, ids, offsets=offsets) for table in tables]
        return sa.concatenate(each, axis=1), pool_bags(tables[0], ids, "sum", offsets=offsets, blocks=2)

    loaded, ids = through(pooled, np.arange(8), np.arange(0, 9, 2)), rng.integers(0, 10, 18)
    each = [table[ids].reshape(6, 3, 4).sum(axis=1) for table in tables]
    assert_same(loaded(ids, np.arange(0, 19, 3)), (np.hstack(each), each[0].reshape(2, 3, 4).swapaxes(0, 1)))


def test_empty_arguments(through):
    x = np.arange(24.0).reshape(6, 4)
    assert_same(through(lambda x: x[1:].sum(axis=0), x)(x[:0]), np.zeros(4))
    loaded = through(lambda past, new: sa.concatenate([past, new]), x[:5], x[:3])
    assert_same(loaded(x[:1], x[1:]), x)
    with pytest.raises(ValueError, match="is 0, and must be at least 1"):  # tracing would have left that piece out
        loaded(x[:0], x)


def test_a_planned_format_keeps_absent_entries_from_infinities(through):
    weights = np.float32(np.random.default_rng(0).random((64, 64)) < 0.9)
    x = np.ones((64, 64), np.float32)
    loaded = through(sa.nn.Linear(weights), x)
    x[:, 3] = np.inf
    assert_same(loaded(x), np.tile(np.where(weights[:, 3], np.inf, weights.sum(axis=1)), (64, 1)))


def test_any_layout_and_shared_patterns(through, rng):
    A, X = graph(rng, 6)
    loaded = through(lambda A, B, X: (A * B) @ X, A, A, np.asfortranarray(X))
    B, _ = graph(rng, 6)
    assert_same(loaded(A, B, X[:, ::2]), (dense(A) * dense(B)) @ X[:, ::2])
    assert_same(loaded(B, B, X), dense(B) ** 2 @ X)


def test_under_jit_grad_and_vmap(through, rng):
    (x,), loaded = rows(rng, 4), through(lambda x: sa.tanh(x @ W.T) * sa.stop_gradient(x.sum()), *rows(rng, 3))
    assert_same(sa.jit(lambda x: loaded(x) + 1)(x), np.tanh(x @ w.T) * x.sum() + 1)
    assert_same(sa.grad(lambda x: loaded(x).sum())(x), (1 - np.tanh(x @ w.T) ** 2) @ w * x.sum())
    assert_same(sa.vmap(loaded)(np.stack([x, -x])), np.stack([np.tanh(x @ w.T) * x.sum()] * 2))
    with pytest.raises(sa.SparsaError, match="float64"):
        sa.jit(lambda x: loaded(x.astype(np.float64)))(x)


def test_on_pytorchs_tensors(through):
    torch = pytest.importorskip("torch")
    weight, x = torch.randn(8, 3, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    loaded = through(lambda x: x @ weight, x)
    torch.testing.assert_close(loaded(x.detach()), (x @ weight).detach())
    assert_same(loaded(x.detach().numpy()), (x @ weight).detach().numpy())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (loaded(x), x @ weight)))


def test_a_number_from_pytorch_keeps_its_gradient(through):
    torch = pytest.importorskip("torch")
    loaded, scale = through(lambda x, scale: x * scale, np.ones(3), 2.0), torch.tensor(3.0, requires_grad=True)
    loaded(torch.arange(3.0).double(), scale).sum().backward()
    assert scale.grad == 3
    assert_same(loaded(np.ones(2), scale.detach()).numpy(), [3.0, 3.0] * np.ones(2))


def test_arguments_that_do_not_fit(through, rng):
    (x,) = rows(rng, 4)
    loaded = through(lambda x, more, mode: (x + more["y"]) @ W.T * more["k"], x, {"y": x, "k": 2}, "fast")
    assert repr(loaded) == "Exported(x: float32[n0, 8], more.y: float32[n0, 8], more.k: int64)"
    for arguments, kind, message in [
        ((x.astype(float), {"y": x, "k": 2}, "fast"), TypeError, "x is float64"),
        ((x[0], {"y": x, "k": 2}, "fast"), ValueError, "x has 1 dimensions"),
        ((1.0, {"y": x, "k": 2}, "fast"), ValueError, "x has 0 dimensions"),
        ((x[:, :7], {"y": x, "k": 2}, "fast"), ValueError, r"x.shape\[1\] is 7, and is fixed at 8"),
        ((x, {"y": x[:3], "k": 2}, "fast"), ValueError, r"must equal x.shape\[0\], which is 4"),
        ((sa.asarray(x, "csr"), {"y": x, "k": 2}, "fast"), TypeError, "x is sparse"),
        ((x, {"y": x, "k": 2.5}, "fast"), TypeError, "more.k is a float64 number"),
        ((x, {"y": x, "k": 2**70}, "fast"), ValueError, "out of range"),
        ((x, {"y": x, "k": x}, "fast"), ValueError, "more.k has 2 dimensions"),
        ((x, {"y": x}, "fast"), TypeError, "keys"),
        ((x, {"y": x, "k": 2}, "slow"), ValueError, "fixed value 'fast'"),
        ((x,), TypeError, "takes 3 arguments"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            loaded(*arguments)
        assert isinstance(caught.value, sa.SparsaError)
    assert_same(loaded(x, {"k": np.int32(3), "y": x}, "fast"), 6 * x @ w.T)


def test_bad_ids_raise(through):
    with pytest.raises(IndexError, match="id 20"):
        through(PROGRAMS["lookup"][0], np.arange(3))(np.array([1, 20]))


def test_what_python_decided_stays_decided(through):
    x = np.ones((6, 3))
    loaded = through(lambda x: x * x.shape[1] ** 0.5 if x.shape[0] > 4 else x, x)
    assert_same(loaded(x[:5]), x[:5] * 3**0.5)
    with pytest.raises(ValueError, match="do not suit"):
        loaded(x[:4])
    with pytest.raises(ValueError, match="fixed at 3"):
        loaded(x[:, :2])
    loaded = through(lambda x, t: (t < W) @ x, v := np.ones(8, np.float32), 0.5)
    assert_same(loaded(v, 0.5), (w > 0.5) @ v)
    with pytest.raises(ValueError, match=r"fixed at 0\.5"):
        loaded(v, -1.0)


def in_place(x):
    x *= 2
    return x


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (
            lambda x: sa.from_coo([sa.arange(8), sa.arange(8)], x, shape=(8, 8)),
            "Compress node: a pattern built from ids",
        ),
        (lambda x: (W * x).coords, "ListEntries node: coords"),
        (lambda x: sa.scan(lambda A, _: (A @ A, None), W.T @ (W * x), None, 2)[0], "Scan node"),
        (in_place, "changes its argument x in place"),
        (lambda x: (x, np.dtype(int)), "static value"),
    ],
)
def test_a_failed_export_names_the_cause_and_leaves_the_old_file(f, message, path):
    path.write_bytes(b"old")
    with pytest.raises(sa.SparsaError, match=message):
        sa.export(f, np.ones(8, np.float32), path=path)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError):
        sa.export(lambda x: x, np.ones(2), path=tmp_path / "no" / "f")
    for path, kind in (tmp_path / "no", FileNotFoundError), (tmp_path, IsADirectoryError), (3, TypeError):
        with pytest.raises(kind) as caught:
            sa.load(path)
        assert isinstance(caught.value, sa.SparsaError)
