"""Keys that come in stretches of rising ranges are grouped as NumPy's stable sort groups them."""

import numpy as np

from sparsa.compiler.graph.grouping import group_by
from sparsa.dispatch.dispatcher import call
from sparsa.tracing.tracer import TensorTracer


def grouped(trace, keys, extent):
    groups = group_by(trace.graph, [keys.operand], [extent.as_size("extent")])
    return TensorTracer(trace, groups.order), TensorTracer(trace, groups.sorted_keys[0])


def test_stretches_are_sorted_like_the_whole():
    rng = np.random.default_rng(0)
    for draw in range(200):
        count = rng.integers(2, 12)
        spans = rng.choice([1, 20, 3000, 10**6, 2**58 if draw % 4 == 0 else 2], count)
        starts = np.cumsum(spans) - spans - np.arange(count) * (draw % 3 == 0) * (spans.min() > 1)  # ranges may touch
        lengths = rng.choice([0, 5, 1024, 1281, 2500, 6000], count)
        keys = np.concatenate([start + rng.integers(span, size=n) for start, span, n in zip(starts, spans, lengths)])
        extent = int(spans.sum())
        if draw % 5 == 0 and len(keys):  # one key is out of its stretch, or is padding
            keys[rng.integers(len(keys))] = rng.choice([-1, 0, extent - 1, extent])
        order, found = call(grouped, (), (keys, extent))
        keys[keys < 0] = extent
        assert np.array_equal(order, np.argsort(keys, kind="stable")) and np.array_equal(found, np.sort(keys))


def test_keys_with_few_values_are_grouped_like_any_others():
    """The extents lie on both sides of the largest that is sorted by counting."""
    rng = np.random.default_rng(0)
    for count in 1, 4, 5, 8, 9, 100, 5003:
        for extent in {0, 1, 15, 16, count, *range(max(4 * count - 18, 0), 4 * count + 2)}:
            keys = rng.integers(-1, extent + 1, count)
            order, found = call(grouped, (), (keys, extent))
            keys[keys < 0] = extent
            assert np.array_equal(order, np.argsort(keys, kind="stable")) and np.array_equal(found, np.sort(keys))
