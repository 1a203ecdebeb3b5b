"""Draws PyTorch programs on small integers, where ties and kinks abound, and compares the backend with eager PyTorch.

Run it as a script for more draws: `python tests/drawing_torch_programs.py FIRST_SEED COUNT`.
"""

import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sparsa.torch
from sparsa.torch.dynamo_backend import compile_graph

ROWS, WIDTH = 6, 4

# Each part takes arrays of one shape, and gives another. All are exact on small integers, so no rounding breaks a tie.
ELEMENTWISE = [
    "a.relu()",
    "a.abs()",
    "F.leaky_relu(a, 0.5)",
    "a.square() - b",
    "a * b",
    "a.add(b, alpha=2)",
    "a.sub(b.detach())",
    "a.pow(3) / 4",
    "torch.maximum(a, b)",
    "torch.minimum(a, b)",
    "a.clamp(-1, 1)",
    "a.clamp(0, 0)",
    "a.clamp(1, -1)",
    "a.clamp(min=0)",
    "a.clamp(max=b)",
    "a.clamp_min(0)",
    "a.clamp_max(1)",
    "a.clamp_min(b)",
    "a.clamp_max(b)",
    "a.clamp(b, c)",
    "torch.where(a > b, a, c)",
    "a.where(b != 0, 1.0)",
    "a.masked_fill(a == b, 0)",
    "a.masked_fill(b < 0, c.sum())",
    "a * (b >= c)",
    "a.float().double() + b.long()",
    "a.float() * b",
    "a - b.sum(1, keepdim=True)",
    "a * b.mean(1)[:, None]",
]
LOOKUPS = [
    "a[i]",
    "a.index_select(0, i)",
    "a.gather(0, k)",
    "F.embedding(i, a, padding_idx=1)",
    *(
        f"F.embedding_bag({ids}, a, {offsets}, mode={mode!r}, padding_idx={padding})"
        for ids, offsets in [("k", None), ("i", "offsets")]
        for mode in ("sum", "max")
        for padding in (None, 1)
    ),
    "F.embedding_bag(k, a, mode='sum', per_sample_weights=b, padding_idx=2)",
    "a.index_add(0, j, b[i], alpha=2)",
    "a.scatter_add(0, k, b)",
    "a.index_put((j,), b, accumulate=True)",
    *(
        f"{own}.{scatter}, b[i], {reduce!r}, include_self={include_self})"
        for own in ("a", "torch.zeros_like(a)")
        for scatter in ("scatter_reduce(0, j[:, None].expand(-1, 4)", "index_reduce(0, j")
        for reduce in ("amax", "amin")
        for include_self in (False, True)
    ),
]
# These round, or have poles, so they come last.
ENDINGS = [
    *(f"a.{name}()" for name in ("exp", "expm1", "sqrt", "rsqrt", "reciprocal", "log", "log1p", "log2", "log10")),
    *(f"a.{name}()" for name in ("sin", "cos", "tan", "tanh", "sigmoid", "erf")),
    *(f"a.pow({exponent})" for exponent in (1, 2, 4, 0.5, 1.5, 2.5, -0.5, -1, -2)),
    *(f"F.{name}(a)" for name in ("elu", "gelu", "silu", "softplus")),
    "F.elu(a, 2.0)",
    "F.softplus(a, 2, 2)",
    "F.gelu(a, approximate='tanh')",
    "a / b",
    "2 / a",
    "F.embedding_bag(i, a, offsets, mode='mean', padding_idx=1)",
    "F.embedding_bag(k, a, mode='mean')",
    *(f"a.scatter_reduce(0, k, b, 'mean', include_self={flag})" for flag in (False, True)),
    *(f"a.index_reduce(0, j, b, 'mean', include_self={flag})" for flag in (False, True)),
    *(f"a.scatter_reduce(0, k, b, 'sum', include_self={flag})" for flag in (False, True)),
]


def drawn_arguments(seed):
    generator = torch.Generator().manual_seed(seed)
    floats = [torch.randint(-2, 3, (ROWS, WIDTH), generator=generator).double().requires_grad_() for _ in range(3)]
    ids = [torch.randint(ROWS - 1, shape, generator=generator) for shape in [(ROWS,), (ROWS,), (ROWS, WIDTH)]]
    offsets = torch.randint(ROWS + 1, (ROWS,), generator=generator).sort().values
    offsets[0] = 0
    return *floats, *ids, offsets


def derivatives(function, arguments, order):
    """An absent gradient counts as zeros."""
    inputs, found = arguments[:3], [function(*arguments)]
    last = found.copy()
    for _ in range(order):
        scales = torch.arange(1.0, ROWS * WIDTH + 1).reshape(ROWS, WIDTH)
        loss = sum((value * (scales + n)).sum() for n, value in enumerate(last)) + sum(x.sum() for x in inputs) * 0
        found += torch.autograd.grad(loss, inputs, retain_graph=True)  # from what the forward pass kept
        last = torch.autograd.grad(loss, inputs, create_graph=True)
        found += last
    return found


def check(parts, seeds, order=2):
    """Each part assigns to `a`, and the earlier values become `b` and `c`."""
    lines = [f"    a, b, c = {part}, a, b" for part in parts]
    source = "\n".join(["def program(a, b, c, i, j, k, offsets):", *lines, "    return a"])
    exec(source, scope := {"torch": torch, "F": F})
    torch.compiler.reset()
    start, compiled = len(sparsa.torch.report()), torch.compile(scope["program"], backend=compile_graph, fullgraph=True)
    order = 1 if "embedding_bag" in source else order  # PyTorch has no second derivative of a bag
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "index_reduce")
        for seed in seeds:
            ours, theirs = (derivatives(f, drawn_arguments(seed), order) for f in (compiled, scope["program"]))
            assert_close(ours, theirs, equal_nan=True, msg=lambda text, seed=seed: f"{source}\nseed {seed}: {text}")
    decisions = sparsa.torch.report()[start:]
    assert decisions and all(d.action == "fused" and "PyTorch ran" not in d.reason for d in decisions), decisions


def check_draw(seed):
    draw = random.Random(seed)
    kinds = [ELEMENTWISE, LOOKUPS, draw.choice([ELEMENTWISE, LOOKUPS]), draw.choice([ELEMENTWISE, ENDINGS])]
    check([draw.choice(kind) for kind in kinds], range(seed, seed + 10))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for number in range(first, first + count):
        check_draw(number)
