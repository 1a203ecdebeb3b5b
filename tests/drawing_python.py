"""Draws small Python functions with captures, rebinding and operators in place.

Each runs under `jit` and `grad`, beside eager NumPy and PyTorch's autograd.
`python tests/drawing_python.py FIRST COUNT` runs more draws than the suite does.
"""

import sys

import numpy as np
import torch

import sparsa as sa

TEMPLATE = """
class Settings:
    gain, is_training = 1.5, True

def make(array, tanh):
    weights, scale, table, settings = array(0), 0.5, {{"bias": array(1)}}, Settings()

    def helper(y):
        return y * settings.gain if settings.is_training else y + table["bias"]

    def function(x, k):
{body}

    def change(name, number):
        nonlocal weights, scale
        if name == "weights":
            weights = array(number)
        elif name == "contents":
            (weights.data if hasattr(weights, "requires_grad") else weights)[0] += number
        elif name == "scale":
            scale = number / 4
        elif name == "table":
            table["bias"] = array(number)
        elif name == "gain":
            settings.gain = number / 2
        else:
            settings.is_training = not settings.is_training

    return function, change, lambda: [weights, table["bias"]]
"""
CHANGES = ["weights", "contents", "scale", "table", "gain", "mode"]
NUMBERS = ["scale", "(1 - scale)", "k", "2**-k", "k**3 / 8", "((k > 0) + (k > 1))", "(k % 2 - 0.25)", "(7 // (k + 3))"]
NUMBERS += ["{3: 0.5}.get(x.shape[0], 9)", "x.shape[1] ** -1", "0.75"]
CAPTURES = ["weights", "weights.T", "table['bias']", "(weights * 2)", "own", "own", "weights[1]", "weights.sum()"]
VIEWS = ["{}", "{}.T", "{}[0]", "{}[1:, :2]", "{}[:, None, ::2]", "{}.reshape(-1)"]


def draw_body(rng):
    """All named values are 3 x 3. `own` is made from a capture, so it is not traced."""
    lines, names, views = ["own = weights + 1", "a = x * 1"], ["a"], []

    def pick(options):
        return options[rng.integers(len(options))]

    def expression():
        first, other = pick([*names, "x"]), pick([pick(names), pick(NUMBERS), pick(CAPTURES), f"{pick(names)}.T"])
        forms = [f"{first} {pick('+-*')} {other}"] * 3
        return pick([*forms, f"tanh({first})", f"helper({first})", f"{first} @ {pick(CAPTURES[:6])} / 4"])

    for number in range(rng.integers(3, 9)):
        kind, name = rng.integers(8), f"v{number}"
        if kind < 2:
            lines.append(f"{name} = {expression()}")
            names.append(name)
        elif kind == 2:
            lines.append(f"{name} = {pick(names)}{pick(['', '.T'])}")
            names.append(name)
        elif kind == 3:
            lines.append(f"{name} = {pick(VIEWS).format(pick(names))}")
            views.append(name)
        elif kind == 4:
            lines.append(f"{pick([*names, 'x'])} {pick('+-*')}= {expression()}")
        elif kind == 5:
            target = pick([*views, *views, f"{pick(names)}[1:]", f"{pick(names)}[:, 0]"])
            lines.append(f"{target} {pick('+*')}= {pick(NUMBERS)}")
        elif kind == 6:
            lines += ["a = a + x * own", f"own {pick('+*')}= {pick(['0.5', 'scale'])}"]
        else:
            lines += [f"for each in [{pick(names)}, {pick(names)}]:", f"    each {pick('-*')}= {pick(NUMBERS)}"]
    lines.append(f"return {' + '.join([*names, *(f'({view} * {view}).sum()' for view in views)])}")
    return "\n".join(" " * 8 + line for line in lines)


def numbers(seed):
    return np.random.default_rng(seed).uniform(-1, 1, (3, 3))


def close(ours, theirs):
    theirs = theirs.detach().numpy() if torch.is_tensor(theirs) else theirs
    np.testing.assert_allclose(ours.detach().numpy() if torch.is_tensor(ours) else ours, theirs, rtol=1e-9, atol=1e-9)


def through_autograd(function, x, k, captures):
    """The result, the argument afterwards, and the gradients. With copies, PyTorch allows any change in place."""
    leaf = torch.tensor(x, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        result = function(argument := leaf * 1, k)
    loss = (result * torch.from_numpy(numbers(99))).sum()
    return result, argument, *torch.autograd.grad(loss, [leaf, *captures], materialize_grads=True)


def check(seed):
    """False if the function was refused, since it changes a value that may or may not be a view."""
    rng, namespace = np.random.default_rng(seed), {}
    exec(source := TEMPLATE.format(body=draw_body(rng)), namespace)
    make, parameter = namespace["make"], lambda number: torch.nn.Parameter(torch.from_numpy(numbers(number)))
    versions = [make(numbers, np.tanh), make(numbers, sa.tanh), make(parameter, torch.tanh), make(parameter, sa.tanh)]
    (eager, *_), (ours, *_), (oracle, _, oracles), (bridged, _, captures) = versions
    jitted, on_torch = sa.jit(ours), sa.jit(bridged)
    gradient = sa.jit(sa.grad(lambda x, k: sa.sum(ours(x, k) * numbers(99))))
    try:
        for turn in range(3):
            x, k = numbers(10 + turn), int(rng.integers(-1, 4))
            close(jitted(given := x.copy(), k), eager(changed := x.copy(), k))
            close(given, changed)
            expected = through_autograd(oracle, x, k, oracles())
            close(gradient(x, k), expected[2])
            for found, wanted in zip(through_autograd(on_torch, x, k, captures()), expected, strict=True):
                close(found, wanted)
            for name in rng.choice(CHANGES, 2):
                for _, change, _ in versions:
                    change(name, turn + 3)
    except Exception as error:
        if isinstance(error, sa.SparsaError) and "a view" in str(error):
            return False
        error.add_note(f"seed {seed}:\n{source}")
        raise
    return True


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(sum(map(check, range(first, first + count))), "of", count, "agreed, and the rest were refused")
