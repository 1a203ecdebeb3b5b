"""`sparsa export --c`, with the system's C compiler."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from programs_to_export import PROGRAMS, attention, dense_attention, graph, heads, ids, rows, w

import sparsa as sa
from sparsa.cli import main

COMPILER = shutil.which("cc")
needs_compiler = pytest.mark.skipif(COMPILER is None, reason="there is no C compiler")

PRELUDE = """
#include <stdio.h>
#include <stdlib.h>
#define EXPECT(holds) if (!(holds)) { printf("line %d", __LINE__); return 1; }

static void *contents(const char *name) {
    void *data = calloc(1, 1 << 20);
    FILE *file = fopen(name, "rb");
    return fread(data, 1, 1 << 20, file) ? data : NULL;
}

static void save(const char *name, sparsa_array *array, size_t bytes) {
    FILE *file = fopen(name, "wb");
    for (int axis = 0; axis < array->rank; axis++) bytes *= array->shape[axis];
    fwrite(array->data, 1, bytes, file);
    fclose(file);
}
"""


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["export", *arguments])
    return ending.value.code


def run_c(body, **functions):
    """Each keyword is a library's name, with its function and example."""
    for name, (f, *example) in functions.items():
        sa.export(f, *example, path=f"{name}.sparsa")
        assert command(f"{name}.sparsa", "--c", "out") == 0
    includes = "".join(f'#include "out/{name}.h"\n' for name in functions)
    with open("main.c", "w") as source:
        source.write(f"{includes}{PRELUDE}\nint main(void) {{ {body} return 0; }}")
    objects = [f"out/{name}.o" for name in functions]
    subprocess.run([COMPILER, "-std=c99", "-Wall", "-Werror", "main.c", *objects, "-lm", "-pthread"], check=True)
    threads = {"SPARSA_NUM_THREADS": os.environ.get("SPARSA_NUM_THREADS", "")}
    ran = subprocess.run(["./a.out"], env=threads, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stdout) == (0, "")


@needs_compiler
def test_attention_gives_the_same_bits_and_bad_inputs_give_codes():
    Q, K, V = heads(np.random.default_rng(0), 0)
    np.stack([Q, K, V]).tofile("in")
    run_c(
        """
        float *data = contents("in");
        sparsa_array in[3], out;
        for (int n = 0; n < 3; n++) in[n] = (sparsa_array){SPARSA_FLOAT32, 2, data + n * 24 * 16, {24, 16}};
        EXPECT(attention_run(in, ATTENTION_INPUTS, &out, ATTENTION_OUTPUTS) == SPARSA_OK);
        EXPECT(out.dtype == SPARSA_FLOAT32 && out.rank == 2 && out.shape[0] == 24 && out.shape[1] == 16);
        save("result", &out, 4);
        attention_free(&out);
        EXPECT(out.data == NULL);
        EXPECT(attention_run(in, 2, &out, 1) == SPARSA_WRONG_COUNT);
        EXPECT(attention_run(NULL, 3, &out, 1) == SPARSA_WRONG_COUNT);
        EXPECT(attention_run(in, 3, NULL, 1) == SPARSA_WRONG_COUNT);
        #define WITH(change, code) { sparsa_array old = in[1]; in[1].change; \\
            EXPECT(attention_run(in, 3, &out, 1) == code && out.data == NULL); in[1] = old; }
        WITH(dtype = SPARSA_FLOAT64, SPARSA_WRONG_DTYPE) WITH(rank = 3, SPARSA_WRONG_RANK)
        WITH(shape[0] = 23, SPARSA_WRONG_SIZE) WITH(shape[1] = -16, SPARSA_WRONG_SIZE)
        WITH(data = NULL, SPARSA_BAD_DATA) WITH(data = (char *)data + 1, SPARSA_BAD_DATA)
        """,
        attention=(attention, Q, K, V),
    )
    result = np.fromfile("result", np.float32).reshape(24, 16)
    np.testing.assert_allclose(result, dense_attention(Q, K, V), atol=1e-5)
    for f in sa.jit(attention), sa.load("attention.sparsa"), sa.load("attention.sparsa", trusted=True):
        assert f(Q, K, V).tobytes() == result.tobytes()


@needs_compiler
def test_several_libraries_link_together_and_take_any_size():
    rng = np.random.default_rng(0)
    layer = sa.nn.Linear(np.tile(w, (8, 4)), activation="relu")
    (x,), (found,) = rows(rng, 12000), ids(rng, 7)
    (x := x.reshape(3000, 32)).tofile("x")
    found.tofile("ids")
    run_c(
        """
        sparsa_array out, x = {SPARSA_FLOAT32, 2, contents("x"), {3000, 32}};
        for (int64_t batch = 0; batch < 40; batch++) {
            x.shape[0] = batch;
            EXPECT(layer_run(&x, 1, &out, 1) == SPARSA_OK && out.shape[0] == batch);
            layer_free(&out);
        }
        x.shape[0] = 3000;
        EXPECT(layer_run(&x, 1, &out, 1) == SPARSA_OK);
        save("layer", &out, 4);

        sparsa_array ids = {SPARSA_INT64, 1, contents("ids"), {7}};
        EXPECT(lookup_run(&ids, 1, &out, 1) == SPARSA_OK);
        save("lookup", &out, 4);
        ((int64_t *)ids.data)[3] = 20;
        EXPECT(lookup_run(&ids, 1, &out, 1) == SPARSA_BAD_ID);

        double scale = 2.5;
        int64_t n = 3;
        sparsa_array in[] = {{SPARSA_FLOAT32, 2, x.data, {4, 5}}, {SPARSA_FLOAT64, 0, &scale}, {SPARSA_INT64, 0, &n}};
        EXPECT(numbers_run(in, 3, &out, 1) == SPARSA_OK);
        save("numbers", &out, 4);
        n = (int64_t)1 << 50;
        EXPECT(numbers_run(in, 3, &out, 1) == SPARSA_OUT_OF_MEMORY);
        """,
        layer=(layer, x[:5]),
        lookup=(PROGRAMS["lookup"][0], found[:4]),
        numbers=(PROGRAMS["numbers"][0], x[:6], 1.0, 2),
    )
    numbers = PROGRAMS["numbers"][1](x.reshape(-1)[:20].reshape(4, 5), 2.5, 3)
    for name, expected in (
        ("layer", np.maximum(x @ np.tile(w, (8, 4)).T, 0)),
        ("lookup", PROGRAMS["lookup"][1](found)),
        ("numbers", numbers),
    ):
        np.testing.assert_allclose(np.fromfile(name, np.float32), expected.reshape(-1), atol=1e-5)


def test_what_c_cannot_run_is_refused(capsys):
    A, X = graph(np.random.default_rng(0), 5)
    sa.export(lambda A, X: A @ X, A, X, path="given.sparsa")
    sa.export(lambda x: sa.keep(x, x > 0), X, path="gives.sparsa")
    sa.export(lambda x: -x, X, path="plain.sparsa")
    for arguments, cause in [
        (["given.sparsa"], "capture that tensor"),
        (["gives.sparsa"], "gives a sparse tensor"),
        (["missing.sparsa"], "no such file"),
        (["plain.sparsa", "--name", "a-b"], "identifier"),
        (["plain.sparsa", "--target", "z80"], "unknown target"),
    ]:
        assert command(*arguments, "--c", "out") == 1 and cause in capsys.readouterr().err
    assert not os.path.exists("out")


def test_another_processor_needs_no_such_hardware():
    sa.export(PROGRAMS["layer"][0], np.zeros((3, 8), np.float32), path="2-layer.sparsa")
    assert command("2-layer.sparsa", "--c", "out", "--target", "neoverse-n1") == 0
    with open("out/model_2_layer.o", "rb") as file:
        assert (start := file.read(20))[:4] == b"\x7fELF" and start[18] == 183  # ELF's number for 64-bit Arm
