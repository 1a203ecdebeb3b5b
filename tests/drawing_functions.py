"""Draws whole functions from the operators, as source text, for the property tests of fusion, gradients and tuning.

For a long run: `python drawing_functions.py {fusion,gradients,tuning} FIRST_SEED COUNT`.
"""

import itertools
import sys
import traceback
from typing import NamedTuple

import numpy as np
from drawing_formats import check_invariants, draw_format
from recording import plan_with, try_alone

import sparsa as sa
from sparsa.compiler.formats.format import is_dense

FORMATS = ["csr"] * 8 + [
    "csc",
    "coo",
    "dcsr",
    "ell",
    "bsr(2,2)",
    "dia",
    "hyb",
    "row_sparse",
    "multigraph",
    "multigraph",
]
UNARY = ["sa.tanh({})", "sa.relu({})", "sa.sigmoid({})", "-{}", "{} ** 2", "sa.leaky_relu({}, 0.2)", "{} * 0.5"]
UNARY += ["sa.sin({})", "{} + 1", "abs({})", "sa.maximum({}, 0)", "sa.exp(sa.tanh({}))", "sa.gelu({})"]
BINARY = ["{} + {}", "{} * {}", "{} * {}", "{} - {}", "sa.maximum({}, {})", "{} / (2 + sa.cos({}))"]
BINARY += ["sa.where({0} > 0, {1}, {0})"]


class Value(NamedTuple):
    name: str
    sizes: tuple[str, ...]  # Python expressions in the base sizes
    is_sparse: bool

    def __str__(self):
        return self.name


def draw_sizes(rng):
    """One size in three spans several of the blocks that fused kernels work by."""
    rows = int(rng.integers(65, 150) if rng.random() < 0.3 else rng.integers(3, 12))
    return {
        "n": rows,
        "m": int(rng.integers(3, 12)),
        "k": int(rng.choice([3, 4, 17])),
        "h": 2,
        "b": int(rng.integers(2, 9)),
    }


def make_sparse(rng, shape, format):
    mask = rng.random(shape) < rng.choice([0.1, 0.3, 0.6])
    mask[1:2] = False
    if format == "multigraph":
        rows, columns = np.repeat(np.nonzero(mask), rng.integers(1, 3, mask.sum()), axis=1)
        offsets = np.searchsorted(rows, np.arange(shape[0] + 1))
        tensor = sa.from_csr(offsets, columns, shape=shape, duplicates="keep")
    else:
        tensor = sa.asarray(mask.astype(float), format=format)
    return tensor.with_values(rng.standard_normal(tensor.nnz))


def scan(body, carry, slices, reverse):
    """`sa.scan` under a trace, and a loop of eager operators outside one."""
    if not isinstance(slices[1], np.ndarray):
        return sa.scan(body, carry, slices, reverse=reverse)
    outputs = []
    for step in list(zip(*slices))[:: -1 if reverse else 1]:
        carry, output = body(carry, step)
        outputs.append(dense(output))
    return carry, np.array(outputs[:: -1 if reverse else 1])


class Function:
    """Each step runs eagerly as it is drawn, which tells whether its result is sparse."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.sizes, self.makers, self.lines, self.values = draw_sizes(self.rng), {}, [], []
        self.scope, self.depth, self.count = {"sa": sa, "np": np, "scan": scan}, 0, itertools.count()
        made = [self.operand(("n", self.pick(["n", "m", "k"])))]
        for _ in range(self.rng.integers(2, 8)):
            subject = made[-1] if self.chance(0.75) else self.pick(made)
            made.append(self.step(subject))
        self.outputs = [made[-1], *(self.pick(made) for _ in range(self.pick([0, 0, 1, 2])))]
        returned = "return " + "".join(f"{output}, " for output in self.outputs)
        self.text = "\n    ".join([f"def function({', '.join(self.makers)}):", *self.lines, returned])
        self.arguments = [self.scope[name] for name in self.makers]
        exec(self.text, self.scope)
        self.run = self.scope["function"]

    def __str__(self):
        return "\n".join([self.text, *(f"{name}: {describe(self.scope[name])}" for name in self.makers)])

    def other_arguments(self):
        sizes = {**draw_sizes(self.rng), "k": self.sizes["k"]}
        return [make(sizes) for make in self.makers.values()]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def input(self, prefix, sizes, make):
        name = f"{prefix}{len(self.makers)}"
        self.makers[name] = lambda known: make(*(eval(size, dict(known)) for size in sizes))
        self.scope[name] = self.makers[name](self.sizes)
        return name

    def operand(self, sizes, is_sparse=None):
        """An earlier value, or a new argument."""
        sizes = tuple(sizes)
        known = [value for value in self.values if value.sizes == sizes and is_sparse in (None, value.is_sparse)]
        if known and self.chance(0.6):
            return self.pick(known)
        if is_sparse is None:
            is_sparse = len(sizes) == 2 and self.chance(0.1 if "k" in sizes else 0.7)
        if is_sparse:
            format = draw_format(self.rng, 2) if self.chance(0.4) else self.pick(FORMATS)
            name = self.input("A", sizes, lambda *shape: make_sparse(self.rng, shape, format))
        else:
            order = self.pick("CCCCCF")
            name = self.input("x", sizes, lambda *shape: np.array(self.rng.standard_normal(shape), order=order))
        self.values.append(Value(name, sizes, is_sparse))
        return self.values[-1]

    def ids(self, limit, *sizes):
        return self.input("ids", (limit, *sizes), lambda limit, *shape: self.rng.integers(limit, size=shape))

    def add(self, text, sizes):
        name = f"v{next(self.count)}"
        self.lines.append("    " * self.depth + f"{name} = {text}")
        self.scope[name] = eval(text, self.scope)
        self.values.append(Value(name, tuple(sizes), isinstance(self.scope[name], sa.Tensor)))
        return self.values[-1]

    def step(self, x):
        steps = [self.unary, self.binary, self.binary, self.dropout]
        if x.sizes:
            steps += [self.reduction, self.reduction, self.softmax, self.product, self.product, self.rearrangement]
        if len(x.sizes) == 2:
            steps += [self.sampled_product, self.notation]
        if x.is_sparse:
            steps += [self.on, self.new_values, self.softmax, self.product, self.conversion, self.merge]
        elif x.sizes:
            steps += [self.lookup, self.lookup]
        return self.pick(steps + [self.loop] * (self.depth < 2))(x)

    def loop(self, x):
        """A scan whose body is drawn like the function. It starts from the carry, a slice, or a value from outside."""
        number, known, indent = next(self.count), list(self.values), "    " * self.depth
        first = self.operand(x.sizes[:1], False) if x.is_sparse or len(x.sizes) > 2 else x
        sequence, ids = self.operand(("b", *first.sizes), False), self.ids((x.sizes or ("n",))[0], "b")
        carry, piece = (Value(f"{name}{number}", first.sizes, False) for name in ("carry", "piece"))
        self.lines.append(f"{indent}def body{number}({carry}, slices):")
        self.lines.append(f"{indent}    {piece}, id{number} = slices")
        self.scope |= {carry.name: self.scope[first.name], piece.name: self.scope[sequence.name][0]}
        self.scope[f"id{number}"] = self.scope[ids][0]
        start, self.depth = len(self.lines) - 2, self.depth + 1
        self.values += [carry, piece]
        made = self.pick([carry, piece, x])
        if x.sizes and self.chance(0.2):
            made = self.add(f"{x}[id{number}]", x.sizes[1:])
        elif x.is_sparse and self.chance(0.7):
            made = self.add(f"{x} * sa.tanh({carry})[:{', None' * (len(x.sizes) - 1)}]", x.sizes)
        for _ in range(self.rng.integers(4)):
            made = self.step(made)
        while made.is_sparse or len(made.sizes) > 2:
            made = self.add(f"sa.sum(sa.tanh({made}){'.to_numpy()' * made.is_sparse}, -1)", made.sizes[:-1])
        update = made if made.sizes == first.sizes else f"sa.mean({made})"
        following = self.pick([f"sa.tanh({carry} * 0.5 + {update} * {piece})"] * 4 + [carry, piece, first])
        self.lines.append(f"{indent}    return {following}, {made}")
        self.depth -= 1
        self.values = [value for value in self.values if value in known or value.name in self.makers]
        exec("\n".join(line[len(indent) :] for line in self.lines[start:]), self.scope)
        text = f"scan(body{number}, {first}, ({sequence}, {ids}), {self.chance(0.3)})"
        return self.add(f"{text}[0]", first.sizes) if self.chance(0.5) else self.add(f"{text}[1]", ("b", *made.sizes))

    def conversion(self, x):
        formats = ["csr", "csc", "dcsr", "bsr(2,2)", "dia"] if len(x.sizes) == 2 else []
        return self.add(f"{x}.asformat({self.pick([*formats, 'csf'])!r})", x.sizes)

    def merge(self, x):
        """A pattern that the program builds, for later steps to read."""
        if len(x.sizes) != 2:
            return self.unary(x)
        if self.chance(0.5):
            return self.add(f"{x} {self.pick('+-*')} {self.operand(x.sizes, True)}", x.sizes)
        other = self.pick(["n", "m"])
        return self.add(f"sa.matmul({x}, {self.operand((x.sizes[1], other), True)})", (x.sizes[0], other))

    def unary(self, x):
        return self.add(self.pick(UNARY).format(x), x.sizes)

    def binary(self, x):
        other, sizes = str(self.operand(x.sizes[self.pick([0, 0, 0, 1, 2]) :])), x.sizes
        if len(sizes) == 2 and self.chance(0.25):
            other = f"{self.operand(sizes[:1], False)}[:, None]"
        elif len(sizes) < 2 and self.chance(0.5):
            sizes = ("n", *(sizes or ("m",)))
            other = self.operand(sizes)
        return self.add(self.pick(BINARY).format(*self.pick([(x, other), (other, x)])), sizes)

    def dropout(self, x):
        return self.add(f"sa.dropout({x}, 0.3, {self.rng.integers(99)})", x.sizes)

    def reduction(self, x):
        axis, name = int(self.rng.integers(len(x.sizes))), self.pick(["sum", "sum", "mean", "max", "min", "norm"])
        stored = "" if name == "norm" else f", stored={self.chance(0.5)}"
        if self.chance(0.1):
            return self.add(f"sa.{name}({x}{stored})", ())
        if self.chance(0.3):
            return self.add(f"{x} * sa.{name}({x}, {axis}, keepdims=True{stored})", x.sizes)
        return self.add(f"sa.{name}({x}, {axis}{stored})", x.sizes[:axis] + x.sizes[axis + 1 :])

    def softmax(self, x):
        name = self.pick(["softmax", "softmax", "softmax", "log_softmax", "cumsum"])
        return self.add(f"sa.{name}({x}, {self.pick([0, -1, -1, min(1, len(x.sizes) - 1)])})", x.sizes)

    def product(self, x):
        if len(x.sizes) == 3:
            rows, columns, heads = x.sizes
            values = self.operand((columns, heads, "k"), False)
            aggregate = f"sa.einsum('ijh,jhd->ihd', {x}, {values}).reshape({x}.shape[0], -1)"
            return self.add(aggregate, (rows, f"({heads})*k"))
        other = self.pick([("k",), ("k",), ("m",), ("n",), ()])
        if self.chance(0.4 if x.is_sparse else 0.6) and other:
            return self.add(f"sa.matmul({self.operand((*other, x.sizes[0]))}, {x})", (*other, *x.sizes[1:]))
        return self.add(f"sa.matmul({x}, {self.operand((x.sizes[-1], *other))})", (*x.sizes[:-1], *other))

    def sampled_product(self, x):
        rows, columns = x.sizes
        if x.is_sparse:
            heads = self.pick([(), (), ("h",)])
            left, right = (self.operand((size, *heads, "k"), False) for size in x.sizes)
            spec = "ij,ihd,jhd->ijh" if heads else "ij,id,jd->ij"
            return self.add(f"sa.einsum('{spec}', {x}, {left}, {right}) * 0.25", (rows, columns, *heads))
        other = self.pick(["n", "m"])
        mask, right = self.operand((rows, other), True), self.operand((other, columns), False)
        text = self.pick(["sa.einsum('ij,id,jd->ij', {}, {}, {})", "{} * sa.matmul({}, {}.T)"])
        return self.add(text.format(mask, x, right), (rows, other))

    def notation(self, x):
        rows, columns = x.sizes
        options = [
            ("y[i] = max(j, X[i,j] * u[j])", lambda: (self.operand([columns], False), [rows])),
            ("y[i] = tanh(X[i,j] * u[j]) + 1", lambda: (self.operand([columns], False), [rows])),
            ("y[j] = sum(i, sin(X[i,j] * u[i]))", lambda: (self.operand([rows], False), [columns])),
            ("Y[i,c] = max(j, X[i,j] * u[j,c])", lambda: (self.operand([columns, "k"], False), [rows, "k"])),
            (
                "Y[i,j] = X[i,j] / (1 + sum(c, X[i,c] * X[i,c] * u[c] * u[c]))",
                lambda: (self.operand([columns], False), x.sizes),
            ),
            ("y[i] = X[i,j] * u[2*j+1]", lambda: (self.operand([f"2*({columns})"], False), [rows])),
        ]
        if self.chance(0.7):
            text, draw = self.pick(options)
            other, sizes = draw()
            return self.add(f"sa.compute('{text}', X={x}, u={other})", sizes)
        table, ids = self.operand(("m", "k"), False), self.ids("m", columns)
        if self.chance(0.5):
            return self.add(f"sa.compute('Y[i,c] = X[i,j] * W[ids[j],c]', X={x}, W={table}, ids={ids})", (rows, "k"))
        text = f"'W[ids[j],c] += X[i,j] * u[i,c]', X={x}, W={table}, ids={ids}, u={self.operand((rows, 'k'), False)}"
        return self.add(f"sa.compute({text})", ("m", "k"))

    def on(self, x):
        first, last = self.operand(x.sizes[:1], False), self.operand(x.sizes[-1:], False)
        column = f"{first}[:{', None' * (len(x.sizes) - 1)}]"
        body = self.pick(["sa.leaky_relu(s + t, 0.2)", "sa.sigmoid(s * t) + a", "s", "a * sa.cos(s - t)"])
        return self.add(f"sa.on({x}, lambda a, s, t: {body}, {x}, {column}, {last})", x.sizes)

    def new_values(self, x):
        """Where compiled and eager results may store entries in different orders, nothing depends on the order."""
        first = self.operand(x.sizes[:1], False)
        options = [f"{x}.with_values(sa.cos({x}.values))", f"{x}.pattern * 2.0"]
        options.append(f"{x}.with_values({x}.values * {first}[{x}.coords[0]])")
        return self.add(self.pick(options), x.sizes)

    def lookup(self, x):
        first, *rest = x.sizes
        kind = self.pick(["take", "index", "bag", "offsets", "segment"])
        count, mode = self.pick(["b", "n"]), self.pick(["sum", "mean", "max"])
        if kind == "take":
            axis = int(self.rng.integers(len(x.sizes)))
            sizes = (*x.sizes[:axis], count, *x.sizes[axis + 1 :])
            return self.add(f"sa.take({x}, {self.ids(x.sizes[axis], count)}, {axis})", sizes)
        if kind == "index":
            places = (count, "h") if len(rest) < 2 and self.chance(0.5) else (count,)
            return self.add(f"{x}[{self.ids(first, *places)}]", (*places, *rest))
        if kind == "segment":
            like = self.operand([count], False)
            return self.add(f"sa.segment_{mode}({x}, {self.ids(count, first)}, {like}.shape[0])", (count, *rest))
        places, offsets = (count, "k"), None
        if kind == "offsets":
            places = ("m",)
            offsets = self.input(
                "offsets", (count, "m"), lambda bags, ids: np.sort([0, ids, *self.rng.integers(ids, size=bags - 1)])
            )
        options = f"mode='{mode}', padding_id={self.pick([None, 0])}"
        options += f", weights={self.operand(places, False)}" * self.chance(0.4)
        return self.add(f"sa.embedding_bag({x}, {self.ids(first, *places)}, {offsets}, {options})", (count, *rest))

    def rearrangement(self, x):
        first, *rest = x.sizes
        options = [
            (f"{x}.T", x.sizes[::-1]),
            (f"{x}.T", x.sizes[::-1]),
            (f"{x}[::-1]", x.sizes),
            (f"{x}[::2]", (f"(({first})+1)//2", *rest)),
            (f"{x}[-1]", rest),
            (f"sa.concatenate([{x}, {x} * 2])", (f"2*({first})", *rest)),
            (f"{x}.reshape(-1)", ["*".join(f"({size})" for size in x.sizes)]),
        ]
        options += [(f"sa.tril({x}, 1)", x.sizes), (f"{x}[..., ::-1]", x.sizes)] * bool(rest)
        if np.prod(self.scope[x.name].shape) > 300:
            del options[6]
        return self.add(*self.pick(options))


def describe(value):
    return repr(value) if isinstance(value, sa.Tensor) else f"{value.shape}, strides {value.strides}"


def dense(value):
    return value.to_numpy() if isinstance(value, sa.Tensor) else np.asarray(value)


def stored(tensor):
    return sorted(map(tuple, tensor.coords.T.tolist()))


def check_fusion(function):
    jitted = sa.jit(function.run)
    for arguments in function.arguments, function.other_arguments():
        for fused, eager in zip(jitted(*arguments), function.run(*arguments), strict=True):
            if isinstance(eager, sa.Tensor) and is_dense(eager.format) and any(eager is given for given in arguments):
                eager = eager.to_numpy()  # a dense result is an array, but no operator made this one
            assert isinstance(fused, sa.Tensor) == isinstance(eager, sa.Tensor)
            assert (fused.shape, fused.dtype) == (eager.shape, eager.dtype)
            np.testing.assert_allclose(dense(fused), dense(eager), rtol=1e-8, atol=1e-8)
            if isinstance(eager, sa.Tensor):
                check_invariants(fused)
                assert stored(fused) == stored(eager)


def moved(value, step):
    return value.with_values(value.values + step) if isinstance(value, sa.Tensor) else value + step


def check_gradient(loss, arguments, numbers, rng, gradient=None):
    """Against central differences, along a random direction for each argument."""
    gradients = (gradient or sa.grad(loss, numbers))(*arguments)
    for number, found in zip(numbers, gradients, strict=True):
        argument = arguments[number]
        is_sparse = isinstance(argument, sa.Tensor) and not is_dense(argument.format)
        assert np.shape(found) == np.shape(argument) and isinstance(found, sa.Tensor) == is_sparse
        if isinstance(argument, sa.Tensor) and not is_sparse:  # a dense result is an array
            found = found[tuple(argument.coords)]
        elif is_sparse:
            assert found.format == argument.format and np.array_equal(found.coords, argument.coords)
            found = found.values
        direction = rng.standard_normal(found.shape)
        slopes = []
        for step in 1e-5, 1e-6, 1e-7, 1e-8:  # a long step may cross a kink, and a short one drowns in rounding
            high, low = (
                loss(*arguments[:number], moved(argument, sign * step * direction), *arguments[number + 1 :])
                for sign in (1, -1)
            )
            slopes.append(float(high - low) / (2 * step))
        expected = float(np.sum(found * direction))
        assert np.isclose(slopes, expected, rtol=1e-4, atol=1e-5).any(), (number, expected, slopes)


def check_gradients(function):
    loss = sa.jit(lambda *arguments: sum(sa.sum(sa.arcsinh(output)) for output in function.run(*arguments)))
    numbers = tuple(number for number, value in enumerate(function.arguments) if value.dtype.kind == "f")
    gradient = sa.jit(sa.grad(loss, numbers))
    for arguments in function.arguments, function.other_arguments():
        check_gradient(loss, arguments, numbers, function.rng, gradient)


def check_autograd(function):
    """A recorded call keeps values for its backward pass. Finite differences vouch for `grad`, which is the oracle."""
    import torch

    loss = sa.jit(lambda *arguments: sum(sa.sum(sa.arcsinh(output)) for output in function.run(*arguments)))
    numbers = tuple(number for number, value in enumerate(function.arguments) if value.dtype.kind == "f")
    for arguments in function.arguments, function.other_arguments():
        given, leaves = list(arguments), []
        for number in numbers:
            is_tensor = isinstance(value := arguments[number], sa.Tensor)
            leaves.append(torch.tensor(np.array(value.values if is_tensor else value), requires_grad=True))
            given[number] = value.with_values(leaves[-1]) if is_tensor else leaves[-1]
        total = loss(*given) + 0 * sum(leaf.sum() for leaf in leaves)
        expected = sa.jit(sa.grad(loss, numbers))(*arguments)
        for number, found, wanted in zip(numbers, torch.autograd.grad(total, leaves), expected, strict=True):
            if isinstance(arguments[number], sa.Tensor):
                wanted = wanted.values if isinstance(wanted, sa.Tensor) else wanted[tuple(arguments[number].coords)]
            np.testing.assert_allclose(found.numpy(), wanted, rtol=1e-7, atol=1e-8)


def check_tuning(function):
    """Which candidates a search reaches depends on the clock, so here they are drawn, for every task at once."""

    def loss(*arguments):
        return sum(sa.sum(sa.arcsinh(output)) for output in function.run(*arguments))

    def choose(candidates):
        layout = function.pick(list(candidates.layouts_near(())))
        start = candidates.make(layout, {}) or candidates.default
        return candidates.make(start.choice.layout, function.pick([{}, *start.nearby])) or start

    numbers = tuple(number for number, value in enumerate(function.arguments) if value.dtype.kind == "f")
    jitted = sa.jit(sa.grad(loss, numbers) if function.chance(0.3) else function.run)
    expected = jitted(*function.arguments)
    arguments = [sa.constant(value) if function.chance(0.3) else value for value in function.arguments]
    try_alone(jitted, arguments, lambda candidates: [choose(candidates)] if function.chance(0.25) else [])
    with plan_with(jitted, arguments, choose):
        for tuned, untuned in zip(jitted(*arguments), expected, strict=True):
            assert (type(tuned), tuned.dtype) == (type(untuned), untuned.dtype)
            np.testing.assert_allclose(dense(tuned), dense(untuned), rtol=1e-8, atol=1e-8)
            assert not isinstance(tuned, sa.Tensor) or stored(tuned) == stored(untuned)


CHECKS = {"fusion": check_fusion, "gradients": check_gradients, "autograd": check_autograd, "tuning": check_tuning}


def run_draw(check, seed):
    function = Function(seed)
    try:
        check(function)
    except Exception as error:
        error.add_note(f"seed {seed}\n{function}")
        raise


if __name__ == "__main__":
    import conftest  # noqa: F401  (small inputs take the parallel paths)

    first_seed, count = map(int, sys.argv[2:4])
    for seed in range(first_seed, first_seed + count):
        try:
            run_draw(CHECKS[sys.argv[1]], seed)
        except Exception:
            print(f"--- {seed}", traceback.format_exc(limit=-3), flush=True)
    print(f"drew {count} from seed {first_seed}")
