"""Draws programs of nested loops and branches, and compares them with Python's own on NumPy's arrays.

Gradients are compared with finite differences of that. `drawing_loops.py FIRST_SEED COUNT` runs more draws.
Neighbouring seeds share a program and differ in their data.
"""

import collections
import functools
import itertools
import sys
import types

import numpy as np

import sparsa as sa

DRAWS_PER_PROGRAM = 50
MATRIX_FORMATS = ["csr"] * 4 + ["csc", "coo", "dcsr", "ell", "bsr(2,2)"]
# The state is a number s, dense vectors u and v, sparse vectors f and g, and a sparse matrix M. Steps may also read the
# sparse matrix A, the dense vector w, the ids, and the counter i. Nothing grows fast, and no kink is likely to be met.
UPDATES = {
    "s": ["tanh(s + v.sum())", "s * 0.5 + (f * w).sum()", "tanh((M * A).sum() + i)", "s * w[ids].mean()"],
    "u": ["u + f * s", "tanh(A @ u)", "where(g != 0, v, u)", "u - g", "v", "tanh(M @ w) + u[ids[0]]", "u * 0.5 + w"],
    "v": ["v + g", "where(f > 0, s, v)", "u", "tanh(v @ M)", "v * s", "v + f * u", "w"],
    "f": ["tanh(f @ A)", "f * w", "g", "keep(tanh(f @ M), v > 0)", "f + g * s", "tanh(A @ f)", "keep(f, f > 0.1)"],
    "g": ["g * f", "f", "tanh(g @ A + g)", "-g", "keep(g + f, u < 0.3)", "g * s"],
    "M": ["tanh(M @ A)", "M * s", "M.T", "tanh(M + A)", "A", "M * w", "keep(M, M > -0.2)", "M * A"],
}
TESTS = ["s > 0.1", "u.sum() > v.sum() - 0.7", "abs(f).sum() > 0.3", "(M * M).sum() < 2.5", "i % 2 == 0"]
STATE = ", ".join(UPDATES)


def python_while(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def python_scan(f, carry, xs, reverse):
    outputs = []
    for x in xs[:: -1 if reverse else 1]:
        carry, y = f(carry, x)
        outputs.append(y)
    return carry, np.array(outputs[:: -1 if reverse else 1])


PYTHON = types.SimpleNamespace(
    while_loop=python_while,
    scan=python_scan,
    cond=lambda p, f, g, *operands: (f if p else g)(*operands),
    keep=lambda x, condition: x * condition,
    where=np.where,
    tanh=np.tanh,
)


class Program:
    def __init__(self, number):
        self.rng, self.names = np.random.default_rng([number, 2]), itertools.count()
        self.kind = ("while_loop", "scan", "while_loop", "cond")[number % 4]
        self.formats = self.pick(MATRIX_FORMATS), self.pick(MATRIX_FORMATS), self.pick(["csf", "csf", "coo"])
        self.has_gradient = number % 3 != 2  # without one, carries are more often updated in place
        body = [*getattr(self, self.kind)(0), *self.block(2, 1), f"return {STATE}"]
        self.text = "\n".join([f"def run({STATE}, A, w, ids, i):", *indented(body)])
        self.oracle, self.run = (self.function(library) for library in (PYTHON, sa))
        self.compiled = sa.jit(self.run)
        self.gradient = sa.jit(sa.grad(lambda *arguments: loss(self.run(*arguments)), tuple(range(8))))

    def function(self, library):
        exec(self.text, scope := {name: getattr(library, name) for name in vars(PYTHON)})
        return scope["run"]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def block(self, depth, length):
        lines = []
        for _ in range(length):
            if depth < 2 and self.rng.random() < 0.15:
                lines += self.pick([self.while_loop, self.scan, self.cond, self.cond])(depth)
            else:
                targets = self.rng.choice(list(UPDATES), self.rng.integers(1, 3), replace=False)
                lines.append(f"{', '.join(targets)} = {', '.join(self.pick(UPDATES[name]) for name in targets)}")
        return lines

    def define(self, parameters, first, depth, returned):
        name = f"body{next(self.names)}"
        body = [*first, *self.block(depth + 1, self.rng.integers(1, 4)), f"return {returned}"]
        return name, [f"def {name}({parameters}):", *indented(body)]

    def while_loop(self, depth):
        name, lines = self.define("carry", [f"{STATE}, i = carry"], depth, f"{STATE}, i + 1")
        test = f"(lambda {STATE}, i: (i < 4) & (({self.pick(TESTS)}) | ({self.pick(TESTS[:-1])})))"
        return [*lines, f"{STATE}, _ = while_loop(lambda carry: {test}(*carry), {name}, ({STATE}, 0))"]

    def scan(self, depth):
        xs, use = self.pick([("w", "s = s * x"), ("A", "f = tanh(f + x)"), ("M", "v = v + x"), ("ids", "s = w[x]")])
        stacked = self.pick(["u", "f", "g"])
        name, lines = self.define("carry, x", [f"{STATE} = carry", use], depth, f"({STATE}), {stacked}")
        call = f"({STATE}), ys = scan({name}, ({STATE}), {xs}, reverse={self.pick([False, True])})"
        return [*lines, call, f"u = u + tanh({'ys.sum(axis=0)' if xs == 'ids' else 'ys @ w'})"]

    def cond(self, depth):
        (first, one), (second, other) = (self.define(STATE, [], depth, STATE) for _ in range(2))
        return [*one, *other, f"{STATE} = cond({self.pick(TESTS)}, {first}, {second}, {STATE})"]


def indented(lines):
    return ["    " + line for line in lines]


def loss(state):
    return state[0] + sum((value * value + value).sum() for value in state[1:])


def dense(value):
    return value.to_numpy() if isinstance(value, sa.Tensor) else value


@functools.lru_cache(maxsize=1)
def draw_program(number):
    return Program(number)


def check(program, rng):
    n = 2 * int(rng.integers(10, 13))  # a length that programs are not specialized on

    def values(*shape, density=1.0):
        return rng.uniform(-1, 1, shape) * (rng.random(shape) < density)

    few = functools.partial(values, density=rng.choice([0, 0.03, 0.08, 0.15], p=[0.05, 0.35, 0.4, 0.2]))
    plain = [values(), values(n), values(n), few(n), few(n), few(n, n), few(n, n), values(n)]
    formats = [None, None, None, program.formats[2], "csf", *program.formats[:2], None]
    given = [sa.asarray(value, format) if format else value for value, format in zip(plain, formats)]
    others = rng.integers(n, size=3), int(rng.integers(2))
    for found, expected in zip(program.compiled(*given, *others), program.oracle(*plain, *others), strict=True):
        np.testing.assert_allclose(dense(found), expected, rtol=1e-8, atol=1e-9)
    if not program.has_gradient:
        return
    directions = [rng.standard_normal(np.shape(value)) * (value != 0) for value in plain]
    found = sum((dense(own) * way).sum() for own, way in zip(program.gradient(*given, *others), directions))

    def slope(step):
        moved = ([value + sign * step * way for value, way in zip(plain, directions)] for sign in (1, -1))
        high, low = (loss(program.oracle(*arguments, *others)) for arguments in moved)
        return (high - low) / (2 * step)

    # A long step may cross a kink, and a short one drowns in rounding.
    assert any(np.isclose(found, slope(step), rtol=1e-4, atol=1e-5) for step in (1e-6, 1e-7, 1e-8, 1e-9)), found


def run_draw(seed):
    program = draw_program(seed // DRAWS_PER_PROGRAM)
    try:
        check(program, np.random.default_rng(seed))
    except Exception as error:
        error.add_note(f"seed {seed}, with M, A and f in {program.formats}:\n{program.text}")
        raise
    return program.kind


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(dict(collections.Counter(map(run_draw, range(first, first + count)))))
