"""Equal kernels are lowered, compiled and cached once."""

import sys
import threading
import time

import numpy as np
import pytest
from processes import run

import sparsa as sa
from sparsa import heuristics
from sparsa.backends.llvm.machine import host_target, lowered
from sparsa.backends.llvm.module import Definitions
from sparsa.backends.llvm.side_by_side import side_by_side
from sparsa.backends.llvm.units import name_for_contents

RNG = np.random.default_rng(0)
A, B = (sa.random(12, density=0.3, rng=seed) for seed in range(2))
X, Y = RNG.normal(size=(2, 12, 5))


def propagation(layers):
    def f(A, B, x, y):
        for _ in range(layers):
            x = sa.tanh(A @ x) + y
        return x

    return f


def sparse_sums(layers):
    def f(A, B, x, y):
        for _ in range(layers):
            A = A @ B
        return A @ x

    return f


def softmaxes(layers):
    """Each is a kernel of several stages, with results that never leave it."""

    def f(A, B, x, y):
        for _ in range(layers):
            x = sa.softmax(sa.einsum("ij,id,jd->ij", A, y, x), axis=1) @ x
        return x

    return f


def almost_equal_layers(layers):
    """They differ in a number, in the sign of a zero, in a dtype, in a format, and in which operands are the same."""

    def f(A, B, x, y):
        for _ in range(layers):
            for scale in 2.0, 3.0, 0.0, -0.0:
                x = A @ (x * scale + y)
            x = A @ (x * x) + A @ (x * y) + B @ (x * y)
            x = (A.asformat("csc") @ sa.tanh(x).astype("float32")) + (A * A) @ y + (A * B) @ y
        return x

    return f


@pytest.mark.parametrize("model", [propagation, sparse_sums, softmaxes, almost_equal_layers])
def test_equal_layers_are_lowered_once_to_the_same_code(model, monkeypatch):
    def code(layers, nests_before_comparing):
        monkeypatch.setattr(heuristics, "NESTS_BEFORE_COMPARING", nests_before_comparing)
        module = sa.jit(model(layers)).explain(A, B, X, Y)._program.module
        return Definitions(lowered(module), host_target(), name_for_contents).functions, len(module.functions)

    (plain, plain_count), (reused, _), (longer, longer_count) = code(4, 10**6), code(4, 0), code(6, 0)
    assert reused == plain and set(longer) == set(plain) and longer_count < plain_count


def test_a_program_with_repeats_is_right():
    a, b = A.to_numpy(), B.to_numpy()
    for model in propagation(8), sparse_sums(6):
        np.testing.assert_allclose(sa.jit(model)(A, B, X, Y), model(a, b, X, Y), rtol=1e-9)
    np.testing.assert_allclose(sa.jit(model := almost_equal_layers(2))(A, B, X, Y), model(A, B, X, Y), rtol=1e-5)


def test_another_program_finds_a_kernel_in_the_cache(tmp_path):
    script = """
        from sparsa.backends.cpu.runtime import optimized_code
        compiled, compile_text = [], optimized_code.compile_text
        optimized_code.compile_text = lambda *arguments: compiled.append(1) or compile_text(*arguments)
        pairs = [(*sparse(9, 7), array(7)) for _ in range({})]
        results = sa.jit(lambda pairs: [A @ x for A, x in pairs])([(tensor, x) for tensor, _, x in pairs])
        for result, (_, a, x) in zip(results, pairs):
            assert_matches(result, a @ x)
        print(sa.stats()["compiles"], bool(compiled))
    """
    settings = {"SPARSA_CACHE_DIR": tmp_path, "SPARSA_OPTIMIZE": "always"}
    assert run(script.format(1), **settings) == "1 True"
    assert run(script.format(2), **settings) == "1 False"


def test_compilations_run_side_by_side_and_pass_on_their_errors():
    both, interval = threading.Barrier(2, timeout=60), sys.getswitchinterval()

    def compile(text):
        both.wait()
        return text.encode()

    with side_by_side(2) as compilations:
        for text in "aba":
            compilations.submit(text, compile)
    assert compilations.codes == {"a": b"a", "b": b"b"}
    with pytest.raises(ValueError, match="invalid literal"), side_by_side(2) as compilations:
        for text in "1x2":
            compilations.submit(text, lambda text: bytes(int(text)))
    assert sys.getswitchinterval() == interval


def test_a_text_compiles_while_more_are_written_and_an_interruption_waits_for_it():
    began = threading.Event()

    def compile(text):
        began.set()
        time.sleep(0.05)
        return text.encode()

    with pytest.raises(KeyboardInterrupt), side_by_side(2) as compilations:
        compilations.submit("a", compile)
        assert began.wait(60)
        raise KeyboardInterrupt
    assert compilations.codes == {"a": b"a"}
