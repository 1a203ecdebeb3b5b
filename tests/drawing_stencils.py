"""The property test of stencils: `python tests/drawing_stencils.py FIRST COUNT`.

It draws an expression with affine subscripts on sparse operands, and their formats. NumPy evaluates the same text on
dense arrays, and finite differences check the gradients. Consecutive seeds share a program, and draw new data for it.
"""

import functools
import sys
from typing import NamedTuple

import numpy as np

import sparsa as sa

DRAWS_FOR_A_PROGRAM = 50
GRID, WINDOW = "xyz", "abd"


class Program(NamedTuple):
    result: str  # its indices
    value: str
    formats: dict[str, str]  # of the sparse operands
    rank: int
    shares: bool  # whether the sparse operands without channels have one pattern
    widths: dict[str, int]


def _format(rng, rank: int, has_channels: bool) -> str:
    names = [*GRID[:rank], *"c" * has_channels]
    cells = [f"{name}: compressed" for name in rng.permutation(names[:rank])]
    in_order = [f"{name}: compressed" for name in names[:rank]]
    options = ["csf", "coo", "row_sparse"]
    for levels in in_order, in_order, cells, ["x: dense", *in_order[1:]] if rank > 1 else cells:
        options.append(f"({', '.join(names)}) -> ({', '.join([*levels, *['c: dense'] * has_channels])})")
    if len(names) == 2:
        options += "csr", "csc", "ell", "dia", "bsr(2,2)", "hyb"
    return str(rng.choice(options))


def _subscripts(rng, rank: int, windowed: bool) -> str:
    def one(x: str, a: str) -> str:
        shift = int(rng.integers(-2, 3))
        if windowed:
            kinds = [f"{x}+{a}-1"] * 5 + [f"2*{x}+{a}+{shift}", f"{x}+2*{a}-2", f"{x}-{a}+s", f"({x}+{a}-1)%4"]
            kinds += [f"({x}-{a}+1)//2", f"{x}+offsets[{a}]"]
        else:
            alone = x if GRID.index(x) == WINDOW.index(a) else f"{x}+0"  # which must span its dimension
            kinds = [f"{x}+{shift}"] * 5 + [alone, alone, f"2*{x}+{shift}", f"4-{x}", f"{x}+s", f"s*{x}"]
            kinds.append(f"({x}+{shift})%5")
            kinds += [f"{x}//2", f"{x}+{GRID[rank - 1]}-2"]
        return str(rng.choice(kinds))

    grid = rng.permutation([*GRID[:rank]]) if rng.random() < 0.1 else GRID[:rank]
    return ",".join(map(one, grid, WINDOW))


@functools.cache
def draw_program(number: int) -> Program:
    rng = np.random.default_rng(number)
    rank = int(rng.choice([1, 2, 2, 3]))
    grid, window = ",".join(GRID[:rank]), ",".join(WINDOW[:rank])
    at, around = (functools.partial(_subscripts, rng, rank, windowed) for windowed in (False, True))

    def elementwise(depth: int) -> str:
        if not depth:
            return str(rng.choice([f"U[{at()}]", f"U[{at()}]", f"P[{at()}]", f"U[{grid}]", f"P[{grid}]"]))
        forms = ["({} + {})"] * 3 + ["({} - 2*{})", "({} * {})", "({} + {})**2", "(tanh({}) + {})"]
        forms += [f"({{}} * D[{grid}] + {{}})", "({} * x - {})", "({} / (2 + {}**2))", "(exp({}) * {})"]
        return str(rng.choice(forms)).format(elementwise(depth - 1), elementwise(int(rng.integers(depth))))

    convolution = f"sum({window},c, V[{around()},c] * W[{window},c,k])"
    channels, value = [
        ("", elementwise(2)),
        ("", elementwise(2)),
        ("", elementwise(1)),
        ("", f"sum({window}, U[{around()}] * K[{window}])"),
        ("", f"sum({window}, K[{window}] * (U[{around()}] - P[{grid}]))"),
        ("", f"sum({window}, U[{around()}] * S[{window}]) + {elementwise(1)}"),
        ("", f"{rng.choice(['max', 'min', 'mean'])}({window}, K[{window}] * U[{around()}])"),
        ("k", convolution),
        ("k", convolution),
        ("k", f"tanh({convolution}) + U[{at()}] * B[k]"),
        ("k", f"sum({window},c, P[{grid}] * tanh(V[{around()},c]) * W[{window},c,k] * U[{around()}])"),
        ("k", f"sum({window},c, V[{around()},c]**2 * W[{window},c,k]) + B[k]"),
        ("k", f"sum(c, V[{at()},c] * E[c,k])"),
        ("c", f"sum({window}, V[{around()},c] * K[{window}])"),
        ("c", f"V[{at()},c] - V[{at()},c+1]"),
        ("c", f"max({window}, V[{around()},c] * K[{window}])"),
        (window, f"U[{around()}]"),
    ][int(rng.integers(17))]
    masks = [*["{}"] * 3, *[f"M[{grid}] * ({{}})"] * 3, f"({{}}) * U[{grid}]", f"U[{grid}] + M[{grid}] * ({{}})"]
    value = str(rng.choice(masks + [f"N[{grid},k] * ({{}})"] * (channels == "k"))).format(value)
    result = ",".join(filter(None, [channels, grid] if rng.random() < 0.1 else [grid, channels]))
    if rng.random() < 0.15:  # a sum along the grid
        summed = GRID[int(rng.integers(rank)) : rank]
        result = ",".join(name for name in result.split(",") if name not in summed)
        value = f"sum({','.join(summed)}, D[{grid}] * ({value}))"
    formats = {name: _format(rng, rank, name in "VN") for name in "UPMVNS"}
    shares = rng.random() < 0.3
    formats.update(dict.fromkeys("PM" * shares, formats["U"]))
    widths = {name: int(rng.integers(1, 4)) for name in WINDOW} | {
        name: int(rng.choice([2, 3, 17, 32])) for name in "ck"
    }
    return Program(result, value, formats, rank, shares, widths)


class _Dense:
    """An array that is zero outside its shape."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __getitem__(self, subscripts):
        subscripts = np.broadcast_arrays(*(subscripts if isinstance(subscripts, tuple) else (subscripts,)))
        inside = np.logical_and.reduce([(own >= 0) & (own < size) for own, size in zip(subscripts, self.array.shape)])
        return np.where(inside, self.array[tuple(np.where(inside, own, 0) for own in subscripts)], 0)


def expected(program: Program, operands: dict, sizes: dict[str, int]) -> np.ndarray:
    """Each index runs along an axis of its own, so that the text is NumPy's."""
    axes = dict(zip(sizes, np.ix_(*map(np.arange, sizes.values()))))

    def reduction(function):
        def reduce(*arguments):
            *indices, terms = arguments
            along = tuple(axis for axis, own in enumerate(axes.values()) if any(own is index for index in indices))
            return function(np.broadcast_arrays(terms, *indices)[0], along, keepdims=True)

        return reduce

    names = {name: _Dense(value) if np.ndim(value) else value for name, value in operands.items()}
    names |= {name: reduction(getattr(np, name)) for name in ("sum", "max", "min", "mean")}
    value = eval(program.value, {"tanh": np.tanh, "exp": np.exp, **names, **axes})
    result = [*filter(None, program.result.split(","))]
    value = np.broadcast_arrays(value, *(axes[name] for name in result))[0]
    moved = np.moveaxis(value, [list(axes).index(name) for name in result], range(len(result)))
    return moved.reshape([sizes[name] for name in result])


def _dense(value) -> np.ndarray:
    return value.to_numpy() if isinstance(value, sa.Tensor) else np.asarray(value)


@functools.cache
def _compiled(number: int):
    program = draw_program(number)

    def result(learned, others, like):
        text = f"Y[{program.result}] = {program.value}"
        return sa.compute(text, shape=like.shape, **learned, **others)

    def loss(learned, others, weights):
        return (result(learned, others, weights) * weights).sum()

    return result, sa.jit(sa.grad(loss))


def check(seed: int) -> None:
    number, rng = seed // DRAWS_FOR_A_PROGRAM, np.random.default_rng(seed)
    program, (result, gradient) = draw_program(number), _compiled(number)
    grid, window = GRID[: program.rank], WINDOW[: program.rank]
    # A kernel is specific to the later sizes of dense operands, so only the first size changes with the data.
    lengths = (own.integers(4, 30 // program.rank**2 + 5, 3) for own in (rng, np.random.default_rng(number)))
    sizes = dict(zip(grid, map(int, [next(lengths)[0], *next(lengths)[1:]])))
    sizes |= {name: program.widths[name] for name in window + "ck"}
    if "offsets" in program.value:
        sizes |= dict.fromkeys(window, sizes["a"])
    indices = {"U": grid, "P": grid, "M": grid, "V": grid + "c", "N": grid + "k", "S": window, "D": grid}
    indices |= {"K": window, "W": window + "ck", "B": "k", "E": "ck"}
    density, learned = rng.choice([0, 0.1, 0.3, 0.3, 0.6, 1]), {}
    for name, own in indices.items():
        shape = [sizes[index] for index in own]
        learned[name] = values = rng.uniform(0.2, 1, shape) * rng.choice([-1, 1], shape)
        if program.shares and name in "PM":
            learned[name] = learned["U"].with_values(rng.uniform(0.2, 1, learned["U"].nnz))
        elif name in program.formats:
            cells = rng.random(shape[: program.rank] + [1] * (name in "VN")) < (density or rng.random() // 0.5 / 2)
            learned[name] = sa.asarray(values * cells * (rng.random(shape) < 0.9), program.formats[name])
    learned = {name: value for name, value in learned.items() if f"{name}[" in program.value}
    others = {"s": int(rng.integers(-1, 3)), "offsets": rng.integers(-2, 3, sizes["a"])}
    others = {name: value for name, value in others.items() if name in compile(program.value, "", "eval").co_names}

    arrays = {name: _dense(value) for name, value in learned.items()}
    wanted = expected(program, arrays | others, sizes)
    np.testing.assert_allclose(_dense(result(learned, others, wanted)), wanted, atol=1e-9)

    weights = rng.normal(size=wanted.shape)
    found = gradient(learned, others, weights)
    steps = {}
    for name, value in learned.items():
        if isinstance(value, sa.Tensor):
            assert np.array_equal(found[name].coords, value.coords)
        steps[name] = rng.normal(size=value.shape) * (arrays[name] != 0)  # a stored zero may be tied for a maximum
    ends = [{name: arrays[name] + sign * steps[name] for name in arrays} for sign in (1e-7, -1e-7)]
    above, below = ((expected(program, end | others, sizes) * weights).sum() for end in ends)
    slope = sum((_dense(found[name]) * steps[name]).sum() for name in steps)
    np.testing.assert_allclose(slope, (above - below) / 2e-7, rtol=1e-4, atol=1e-4 * (1 + abs(above)))


def run_draw(seed: int) -> None:
    try:
        check(seed)
    except Exception as error:
        error.add_note(f"seed {seed}: {draw_program(seed // DRAWS_FOR_A_PROGRAM)}")
        raise


if __name__ == "__main__":
    import conftest  # noqa: F401  (small inputs take the parallel paths)

    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        run_draw(seed)
    print(f"{count} draws agree")
