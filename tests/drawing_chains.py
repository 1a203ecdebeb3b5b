"""The property test of renumbering: chains of products on clustered matrices give what they give in `csr`.

For a long run: python tests/drawing_chains.py FIRST_SEED COUNT
"""

import sys
import traceback

import conftest  # noqa: F401
import numpy as np
from recording import plan_with

import sparsa as sa

# `h` and `g` have a row for each node, `w` is a small square, and `d` has a number for each node.
STEPS = [
    *["A @ h"] * 5,
    "A.T @ h",
    "B @ h",
    "0.5 * (A @ h) + g",
    "A @ (h * d[:, None])",
    "sa.softmax(A, axis=1) @ h",
    "sa.tanh(h @ w)",
    "h - h.mean(axis=0)",
    "h / (1 + abs(h).sum(axis=1, keepdims=True))",
    "g @ sa.tanh(g.T @ h)",
    "h + g[::-1]",
    "h[ids]",
    "sa.segment_sum(h, ids, h.shape[0])",
    "np.cumsum(h, axis=0) / 9",
    "h * A.sum(axis=1)[:, None]",
    "sa.einsum('ij,id,jd->ij', A, h, g) @ h",
    "(h @ g.T) @ h / 9",
]
FORMATS = [
    *["clustered"] * 3,
    "(i, j) -> (clustered(j): compressed, clustered(i): compressed)",
    "(i, j) -> (clustered(i): dense, clustered(j): fixed)",
    "(i, j) -> (clustered(i) // 3: dense, clustered(j): grouped, clustered(i) % 3: compressed)",
]


def draw_block(rng, depth):
    for _ in range(rng.integers(2, 5 - depth)):
        if depth < 2 and rng.random() < 0.2:
            yield "def body(carry, _):"
            yield from (f"    {line}" for line in ("h, g = carry", *draw_block(rng, depth + 1)))
            yield f"    return (h, g), {rng.choice(['h', 'g[0]', 'h.sum()'])}"
            yield f"(h, g), stack = sa.scan(body, (h, g), length={rng.integers(1, 4)})"
            yield rng.choice(["pass", "g = g + stack.sum() / 99"])
        else:
            yield f"{rng.choice(['h', 'h', 'g, h'])} = {rng.choice(STEPS)}".replace("g, h = ", "g, h = h, ")


def run_draw(seed):
    rng, scope = np.random.default_rng(seed), {"sa": sa, "np": np}
    lines = ["def chain(h, g, w, d, ids, A, B):", *draw_block(rng, 0), f"return {rng.choice(['h,', 'h, g'])}"]
    exec(text := "\n    ".join(lines), scope)
    run, nodes, width = scope["chain"], int(rng.integers(20, 40)), int(rng.choice([1, 5, 16]))
    if rng.random() < 0.25:
        run = sa.grad(lambda *given: sum(sa.sum(sa.tanh(own)) for own in scope["chain"](*given)), (0, 2))
    shapes = (nodes, width), (nodes, width), (width, width), nodes
    arrays = *(rng.uniform(-0.5, 0.5, shape) for shape in shapes), rng.integers(nodes, size=nodes)
    matrices = [sa.random(nodes, density=0.1, rng=seed + number) for number in range(2)]
    expected, format = sa.jit(run)(*arrays, *matrices), sa.Format(rng.choice(FORMATS))

    def choose(candidates):
        layouts = (tuple((number, format) for number, _ in own) for own in candidates.layouts_near(()))
        sparse = (own for own in layouts if own and all(candidates.task.operands[n].is_sparse for n, _ in own))
        return candidates.make(next(sparse, ()), {}) or candidates.default

    try:
        if rng.random() < 0.5:
            found = sa.jit(run)(*arrays, *(matrix.asformat(format) for matrix in matrices))
        else:
            given = *arrays, sa.constant(matrices[0]), matrices[1]
            with plan_with(jitted := sa.jit(run), given, choose):
                found = jitted(*given)
        for own, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(own, wanted, rtol=1e-7, atol=1e-9 * (1 + abs(wanted).max()))
    except Exception as error:
        error.add_note(f"seed {seed}, in {format}:\n{text}")
        raise


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        try:
            run_draw(seed)
        except Exception:
            print(f"--- {seed}", traceback.format_exc(limit=-3), flush=True)
    print(f"drew {sys.argv[2]} from seed {sys.argv[1]}")
