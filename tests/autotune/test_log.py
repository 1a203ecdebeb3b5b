"""What follows from the tuning log: hits and misses, damage, other processors and other processes."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from processes import finish, run, start
from recording import record, with_format
from samples import array, assert_matches, sparse

import sparsa as sa
from sparsa.backends.llvm.machine import host_target
from sparsa.compiler.records.log import log_path, read_log
from sparsa.compiler.records.record import processor_name

FIXTURE = Path(__file__).parent / "logs" / "version1.jsonl"


def product(A, x):
    return A @ x


def banded(size):
    return sa.asarray(sum(np.eye(size, k=k) * (k + 3) for k in (-1, 0, 2)), "csr")


def counted(call):
    before = sa.stats()
    call()
    return tuple(sa.stats()[name] - before[name] for name in ("tuned_hits", "tuned_misses"))


def is_tuned(*arguments):
    return bool(sa.jit(product).explain(*arguments).conversions)


def test_a_record_is_found_under_other_names_and_by_a_plain_operator():
    A, x = sa.constant(banded(60)), array(60)
    record(product, (A, x), with_format("dia"))
    assert counted(lambda: sa.jit(lambda matrix, vector: sa.einsum("pq,q->p", matrix, vector))(A, x)) == (1, 0)
    assert counted(lambda: assert_matches(A @ x, A.to_numpy() @ x)) == (1, 0)
    assert counted(lambda: sa.jit(product)(A, x.astype("f4"))) == (0, 1)


def test_a_similar_pattern_takes_the_nearest_record_and_a_different_one_none():
    record(product, (sa.constant(banded(200)), array(200)), with_format("dia"))
    record(product, (sa.constant(banded(400)), array(400)), with_format("bsr(2,2)"))
    jitted = sa.jit(product)
    for size, format in (210, "dia"), (380, "bsr(2,2)"):
        A, x = sa.constant(banded(size)), array(size)
        assert format in jitted.explain(A, x).conversions[0]
        assert counted(lambda: assert_matches(jitted(A, x), A.to_numpy() @ x)) == (1, 0)  # noqa: B023
    scattered, a = sparse(200, 200, density=0.015)
    assert counted(lambda: assert_matches(jitted(sa.constant(scattered), array(200)), a @ array(200))) == (0, 1)


def test_the_next_minibatch_reuses_the_schedule_and_is_not_converted():
    def options_of(candidates):
        return [*with_format("ell")(candidates), candidates.make((), {"unroll": 2}).option._replace(seconds=0.5)]

    jitted, x = sa.jit(product), array(300)
    record(jitted, (first := sparse(100, 300, density=0.1)[0], x), options_of)
    assert is_tuned(first, x)
    for seed in range(1, 5):
        batch, a = sparse(100 + seed, 300, density=0.1, seed=seed)
        explanation, before = jitted.explain(batch, x), sa.stats()["compiles"]
        assert not explanation.conversions and 'unroll("j", 2)' in str(explanation)
        assert counted(lambda: assert_matches(jitted(batch, x), a @ x)) == (1, 0)  # noqa: B023
        assert seed == 1 or sa.stats()["compiles"] == before


def test_a_format_is_not_taken_for_a_pattern_that_would_drown_in_it():
    record(product, (sa.constant(banded(300)), array(300)), with_format("dia"))
    a = banded(300).to_numpy()
    a[np.arange(0, 300, 9), np.arange(34) * 3] = 1
    A = sa.constant(sa.asarray(a, "csr"))
    assert counted(lambda: sa.jit(product)(A, array(300))) == (1, 0) and not is_tuned(A, array(300))


def test_a_faster_record_from_another_processor_is_a_miss():
    A, x = sa.constant(banded(60)), array(60)
    record(product, (A, x), with_format("dia"))
    log_path().write_text(log_path().read_text().replace(host_target().cpu, "another"))
    with pytest.warns(UserWarning, match="1 from another processor"):
        assert counted(lambda: sa.jit(product)(A, x)) == (0, 1)
    assert not is_tuned(A, x)


def test_a_damaged_log_warns_once_and_is_kept():
    A, x = sa.constant(banded(60)), array(60)
    (good,) = record(product, (A, x), with_format("dia"))
    line = good.to_line()
    log_path().write_text(text := "\n".join([line, line.replace('"version": 1', '"version": 2'), line[:80]]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert is_tuned(A, x) and counted(lambda: sa.jit(product)(A, x)) == (1, 0)
        assert log_path().read_text() == text
        record(product, (A, x.astype("f4")), with_format("dia"))  # which the line that was cut must not swallow
        assert is_tuned(A, x.astype("f4"))
    (warning,) = caught
    assert "1 from a later release, 1 damaged" in str(warning.message) and log_path().read_text().startswith(text)


@pytest.mark.filterwarnings("ignore:.*tuning records are skipped")
def test_no_edit_of_a_record_gives_a_wrong_answer():
    A, x = sa.constant(banded(60)), array(60)
    function = lambda A, x: sa.on(A, sa.cos, A) @ x + sa.max(A, axis=1, stored=True)  # noqa: E731
    expected, records = function(A, x), record(function, (A, x), lambda c: [c.default.option._replace(seconds=0.1)])
    steps = [[["split", "nowhere", "a", "b", 2]], [["__import__", "os"]], [["bound", "i", 1]], [["cache", "Z", "i"]]]
    edits = [
        {"formats": {n: f}, "conversion_seconds": [0]} for n in ("0", "1", "2", "9") for f in ("dia", "nc2n2c", "?")
    ]
    edits += [{"schedule": {"version": 1, "steps": own}} for own in steps] + [{"seconds": s} for s in (None, -1, "1")]
    for edit in edits:
        lines = [json.loads(found.to_line()) for found in records]
        for line in lines:
            line["options"][1] |= {"schedule": None} | edit
        log_path().write_text("".join(json.dumps(line) + "\n" for line in lines) + "[]\n\xff\n" + "[" * 9999)
        assert_matches(sa.jit(function)(A, x), expected)


def test_an_unwritable_log_only_costs_later_processes(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    A, x = sa.constant(banded(60)), array(60)
    with pytest.warns(UserWarning, match="cannot be written"):
        record(product, (A, x), with_format("dia"))
    assert is_tuned(A, x)


def test_writers_at_once_lose_nothing(tmp_path, monkeypatch):
    script = """
        from sparsa.compiler.records.log import append_records
        from sparsa.compiler.records.record import *
        for number in range(100):
            options = (Option(Choice(), 1.0),) * 200
            append_records([Record(f"{os.getpid()} {number}", "any", Situation((), (), (), 1), options)])
    """
    for process in [start(script, SPARSA_CACHE_DIR=tmp_path) for _ in range(3)]:
        finish(process)
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path))
    contents = read_log(warns=False)
    assert len(contents.by_task) == 300 and "damaged" not in contents.skipped


def fixture_programs():
    """What the version 1 log was recorded for, and the format that it gives each."""
    a = np.arange(20 * 64).reshape(20, 64).astype(np.uint8)
    w, pruned = (np.arange(64 * 48).reshape(64, 48) % 251).astype(np.int8), sparse(48, 64, dtype="f4")[0]
    layer = lambda x, W, b: sa.relu(x @ W.T + b)  # noqa: E731
    return [
        (product, (sa.constant(banded(60)), array(60)), "dia", 1),
        (product, (a, sa.constant(w)), "(i, j) -> (j // 16: dense, i // 4: dense, j % 16: dense, i % 4: dense)", 2),
        (layer, (array(20, 64, dtype="f4"), sa.constant(pruned), array(48, dtype="f4")), "panels(3)", 2),
    ]


def test_a_version_1_log_is_still_used():
    programs = fixture_programs()
    expected = [sa.jit(function)(*arguments) for function, arguments, *_ in programs]
    log_path().write_text(FIXTURE.read_text().replace("THIS PROCESSOR", processor_name(host_target())))
    for (function, arguments, format, _), result in zip(programs, expected):
        jitted = sa.jit(function)
        assert format in jitted.explain(*arguments).conversions[0]
        assert counted(lambda: assert_matches(jitted(*arguments), result)) == (1, 0)  # noqa: B023


def test_every_tuned_task_is_found_again_in_another_process(tmp_path):
    data = """
        A, X = sa.constant(sparse(90, 90, dtype="f4")[0]), array(90, 16, dtype="f4")
        a, w = array(9, 64, dtype="u1"), array(64, 32, dtype="i1")
    """
    tuned = """
        f = sa.jit(lambda A, X, a, w: (sa.softmax(sa.einsum("ij,id,jd->ij", A, X, X), axis=1) @ X, a @ w))
        sa.tune(f, A, X, a, w, seconds=1.5)
        print(len(sa.tasks(f, A, X, a, w)))
    """
    again = """
        sa.jit(lambda g, h, p, q: (sa.softmax(sa.einsum("uv,uc,vc->uv", g, h, h), axis=1) @ h, p @ q))(A, X, a, w)
        print(sa.stats()["tuned_hits"], sa.stats()["tuned_misses"])
    """
    count = run(data + tuned, SPARSA_CACHE_DIR=tmp_path)
    assert int(count) > 2 and run(data + again, SPARSA_CACHE_DIR=tmp_path) == f"{count} 0"


def test_a_batch_with_the_very_same_statistics_is_still_another_pattern():
    ids, x = np.arange(60).reshape(20, 3), array(99)
    first, shifted = (sa.from_csr(np.arange(21) * 3, (ids + shift).ravel(), shape=(20, 99)) for shift in (0, 5))
    record(product, (first, x), with_format("dcsr"))
    assert is_tuned(first, x) and not is_tuned(shifted, x)
