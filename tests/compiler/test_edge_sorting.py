"""Gathers and scatters run as products over sorted edges, and ids that come again are not sorted again."""

import numpy as np
import pytest
import torch

import sparsa as sa
from sparsa import heuristics
from sparsa.backends.cpu import prelude_cache

NODES, HEADS, WIDTH = 40, 4, 8


def graph(count, seed=0, nodes=NODES):
    rng = np.random.default_rng(seed)
    x, scores, weights = rng.normal(size=(nodes, HEADS, WIDTH)), rng.normal(size=(nodes, HEADS)), rng.normal(size=count)
    return x, scores, weights, rng.integers(nodes - 3, size=(2, count))


def attend(x, scores, weights, edges, exp=sa.exp, scatter=sa.segment_sum):
    """It also gives values for each edge, which must come back in the edges' own order."""
    sources, targets = edges[0], edges[1]
    raised = exp((scores[sources] - scores[targets]) * weights[:, None])
    shares = raised / scatter(raised, targets, x.shape[0])[targets]
    return scatter(shares[:, :, None] * x[sources], targets, x.shape[0]), shares


def in_torch(*arguments):
    def scatter(rows, ids, count):
        return rows.new_zeros(count, *rows.shape[1:]).index_add(0, ids, rows)

    return attend(*arguments, torch.exp, scatter)


def leaves(arguments):
    return [torch.tensor(own, requires_grad=own.dtype.kind == "f") for own in arguments]


def loss(results):
    return sum((result**2).sum() for result in results)


@pytest.fixture
def sorts(monkeypatch):
    """Grows by one whenever a prelude runs."""
    prelude_cache.CACHE.clear()
    added, add = [], prelude_cache._Cache.add
    monkeypatch.setattr(prelude_cache._Cache, "add", lambda *arguments: (added.append(None), add(*arguments)))
    return added


def test_results_and_gradients_at_several_sizes():
    jitted, gradient = sa.jit(attend), sa.jit(sa.grad(lambda *arguments: loss(attend(*arguments)), (0, 1, 2)))
    for count, nodes in (300, NODES), (NODES, NODES), (0, 5), (1, 9), (5000, 700):
        arguments = graph(count, nodes=nodes)
        expected = in_torch(*(own := leaves(arguments)))
        expected = *expected, *torch.autograd.grad(loss(expected), own[:3])
        recorded = jitted(*own)
        found = *jitted(*arguments), *gradient(*arguments), *recorded, *torch.autograd.grad(loss(recorded), own[:3])
        torch.testing.assert_close([torch.as_tensor(own) for own in found], [*expected, *expected])


def test_no_row_is_stored_for_each_edge():
    text = str(sa.jit(sa.grad(lambda *arguments: loss(attend(*arguments)[:1]), (0, 1))).explain(*graph(300)))
    wide = [line for line in text.splitlines() if "result" in line and f"x {HEADS} x {WIDTH}" in line]
    assert text.count("= group by") == 2 and len(wide) <= 3  # the result, its cotangent and the gradient


def test_ids_are_known_by_their_contents(sorts):
    *values, edges = graph(9000)
    first, second = sa.jit(attend), sa.jit(lambda *arguments: attend(*arguments))
    first(*values, edges), first(*values, edges.copy()), second(*values, edges.copy())
    assert len(sorts) == 1
    edges[1, 4321] = (edges[1, 4321] + 1) % NODES
    found, expected = first(*values, edges), in_torch(*map(torch.tensor, (*values, edges)))
    torch.testing.assert_close([*map(torch.tensor, found)], [*expected])
    assert len(sorts) == 2
    edges[0, 77] = NODES
    with pytest.raises(IndexError, match=str(NODES)):
        first(*values, edges)


def test_minibatches_leave_little_behind_and_graphs_in_turn_stay(sorts):
    jitted, batches = sa.jit(attend), [graph(200, seed) for seed in range(10)]
    for batch in batches:
        jitted(*batch)
    assert len(prelude_cache.CACHE._new) + len(prelude_cache.CACHE._recurring) == heuristics.MOST_NEW_PRELUDES
    for batch in batches * 3:
        jitted(*batch)
    assert len(sorts) <= 20


def test_a_result_of_the_ids_alone_is_the_callers_to_change():
    x, _, _, edges = graph(300)
    jitted = sa.jit(
        lambda x, edges: (sa.segment_sum(x[edges[0]], edges[1], NODES), sa.segment_sum(edges[0], edges[1], NODES))
    )
    jitted(x, edges)[1][:] = -1
    assert np.array_equal(jitted(x, edges)[1], np.bincount(edges[1], edges[0], NODES))


def test_a_recorded_call_survives_changes_to_its_results_and_has_second_derivatives():
    def twice(function, own):
        y = function(*own)[0]
        z = function(*own)[0].detach() * y
        first = torch.autograd.grad(z.sum(), own[:3], create_graph=True)
        return first, torch.autograd.grad(loss(first), own[:3], allow_unused=True, materialize_grads=True)

    def overwritten(function, own):
        results = function(*own)
        total = sum(result.sum() for result in results)
        for result in results:
            result.data.zero_()
        return torch.autograd.grad(total, own[0])

    jitted, own = sa.jit(attend), leaves(graph(300))
    torch.testing.assert_close(twice(jitted, own), twice(in_torch, own))
    torch.testing.assert_close(overwritten(jitted, own), overwritten(lambda *o: [r.clone() for r in in_torch(*o)], own))


def test_the_backward_pass_runs_again_and_under_checkpointing():
    jitted, own = sa.jit(attend), leaves(graph(300))
    expected, total = torch.autograd.grad(loss(in_torch(*own)), own[:3]), loss(jitted(*own))
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, own[:3], retain_graph=True), expected)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        total = loss(jitted(*own))
    torch.testing.assert_close(torch.autograd.grad(total, own[:3]), expected)


def test_constant_ids_are_sorted_once_and_a_graph_can_be_tuned(sorts, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path))
    *values, edges = graph(300)
    jitted, constant, expected = sa.jit(attend), sa.constant(edges), in_torch(*map(torch.tensor, (*values, edges)))
    for _ in range(2):
        torch.testing.assert_close([*map(torch.tensor, jitted(*values, constant))], [*expected])
    assert len(sorts) == 1
    assert not any(task.wrong for task in sa.tune(jitted, *values, edges, seconds=0.5).tasks)
    torch.testing.assert_close([*map(torch.tensor, jitted(*values, edges))], [*expected])
