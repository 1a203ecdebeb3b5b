"""Draws message passing in PyTorch, and compares the backend with eager PyTorch on graphs of several sizes.

Run it as a script for more draws: `python tests/drawing_graph_programs.py FIRST_SEED COUNT`.
"""

import random
import sys

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import sparsa.torch
from sparsa.torch.dynamo_backend import compile_graph

WIDTH = 8
SIZES = (9, 31), (17, 17), (40, 300), (6, 2), (5, 0)

# `x` and `y` have a row for each node, `e` and `f` one for each edge, and `w` a number for each edge.
FOR_EDGES = [
    "x[source]",
    "x[source] - y[target]",
    "x.index_select(0, target) * e",
    "e * w[:, None] + y[source]",
    "e.tanh() * f",
    "e / (1 + total(e.square(), target, x))[target]",
    "(e.view(-1, 2, 4) * (x[source] * y[target]).view(-1, 2, 4).sum(-1, keepdim=True).sigmoid()).view(-1, 8)",
    "x[source].view(-1, 4, 2).mean(1).repeat(1, 1)[:, :1] * e",
    "F.linear(torch.cat([x[source], e], 1), torch.cat([matrix, matrix.t()], 1))",
    "e * degree(target, x)[source].rsqrt()[:, None]",
    "e - e.sum(0) * 0.01",
    "e[torch.arange(len(e)) * 7 % 2] + x[source]",
    "torch.where((source < target)[:, None], e, x[target])",
    "e.cumsum(0).sin() + x[source]",
    "F.dropout(x[source] + e, 0.25)",
    "x[(source + target) % 5]",
]
FOR_NODES = [
    "total(e, target, x)",
    "total(e * x[source], target, x) / degree(target, x)[:, None]",
    "total(y[target] * w[:, None], source, x)",
    "x.index_add(0, source, e * y[target])",
    "x.new_zeros(x.shape).scatter_reduce(0, target[:, None].expand_as(e), e + x[source], 'amax', include_self=False)",
    "total(torch.cat([e, x]) * x[with_loops(source, x)], with_loops(target, x), x)",
    "F.linear(x, matrix).tanh() + y",
    "x * total(e * x[source], target % 3, x[:3]).sum(0).cos()",
]


def total(rows, ids, like):
    index = ids.view(-1, 1).expand_as(rows)
    return rows.new_zeros(like.size()[:1] + rows.size()[1:]).scatter_add_(0, index, rows)


def degree(ids, like):
    return like.new_ones(len(like)).scatter_add_(0, ids, like.new_ones(len(ids)))


def with_loops(ids, like):
    return torch.cat([ids, torch.arange(len(like))])


def outcome(function, nodes, edges, results):
    torch.manual_seed(nodes)
    shapes = (nodes, WIDTH), (edges, WIDTH), (edges,), (WIDTH, WIDTH)
    floats = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    outputs = function(*floats, torch.randint(nodes - 1, (2, edges)))[:results]
    loss = sum((output * torch.randn_like(output)).sum() for output in outputs) + 0 * floats[0].sum()
    return outputs, torch.autograd.grad(loss, floats, materialize_grads=True)


def check_draw(seed):
    draw, lines = random.Random(seed), ["source, target, y, f = edges[0], edges[1], x.sin(), e.cos()"]
    for _ in range(draw.randint(1, 3)):
        lines += (f"e, f = {draw.choice(FOR_EDGES)}, e" for _ in range(draw.randint(1, 2)))
        lines.append(f"x, y = ({draw.choice(FOR_NODES)}).tanh(), x")
    lines.append("return " + draw.choice(["x,", "x,", "x, e", "x, f, y"]))
    source = "\n    ".join(["def program(x, e, w, matrix, edges):", *lines])
    exec(source, scope := {"torch": torch, "F": F, "total": total, "degree": degree, "with_loops": with_loops})
    torch.compiler.reset()
    start, dynamic, results = len(sparsa.torch.report()), draw.choice([True, None]), draw.choice([1, 3, 3])
    compiled = torch.compile(scope["program"], backend=compile_graph, dynamic=dynamic)
    for size in SIZES[: 4 if "view(-1, 2" in source or "view(-1, 4" in source or "* 7" in source else 5]:
        ours, theirs = (outcome(function, *size, results) for function in (compiled, scope["program"]))
        assert_close(ours, theirs, rtol=1e-6, atol=1e-7, msg=lambda text, size=size: f"{source}\nat {size}: {text}")
    decisions = str(sparsa.torch.Report(sparsa.torch.report()[start:]))
    assert "fused" in decisions and "because of" not in decisions, f"{source}\n{decisions}"


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for number in range(first, first + count):
        check_draw(number)
