"""Random formats for property tests, and a check of everything that kernels assume of a tensor."""

import numpy as np

from sparsa.compiler.formats.format import may_repeat, parts_of
from sparsa.compiler.formats.levels import Compressed, Dense, Fixed, Grouped

NAMES = {
    None: ["dense", "csf", "coo", "row_sparse"],
    2: [
        "csr",
        "csc",
        "dcsr",
        "ell",
        "dia",
        "bsr(2,2)",
        "bsr(3,2)",
        "nc2n3c",
        "hyb",
        "hyb(1)",
        "bucketed(1,3)",
        "panels(2)",
        "panels(3)",
        "(i, j) -> (i: dense, j: fixed(slice=4))",
    ],
}


def _pick(rng, options):
    return options[rng.integers(len(options))]


def _draw_digits(rng, variables):
    bases = list(variables)
    if len(bases) > 1 and rng.random() < 0.2:
        first, second = rng.choice(len(bases), 2, replace=False)
        bases[_pick(rng, [first, second])] = f"({variables[first]} {_pick(rng, '+-')} {variables[second]})"
        free = [number for number in range(len(bases)) if number not in (first, second)]
    else:
        free = range(len(bases))
    for number in free:
        if rng.random() < 0.1:
            bases[number] = f"permuted({bases[number]})"
    digits = []
    for base in bases:
        low, middle, chance = rng.integers(2, 5), rng.integers(2, 4), rng.random()
        if chance < 0.04:
            digits += f"{base} // {low * middle}", f"{base} // {low} % {middle}", f"{base} % {low}"
        elif chance < 0.22:
            digits += f"{base} // {low}", f"{base} % {low}"
        else:
            digits.append(base)
    return list(rng.permutation(digits)) if rng.random() < 0.6 else digits


def _draw_map(rng, ndim, as_part=False):
    variables = "ijklmn"[:ndim]
    digits, levels, kind, sliced = _draw_digits(rng, variables), [], "dense", False
    for depth, digit in enumerate(digits):
        is_last = depth == len(digits) - 1
        kinds = ["compressed"] * 4 + ["nonunique", "fixed"]
        kinds += ["singleton"] * 6 * (kind in ("nonunique", "fixed", "singleton"))
        kinds += ["sliced"] * (is_last or not as_part)
        kinds += ["dense"] * 5 * (not as_part or (kind == "dense" and not is_last))
        kind = "dense" if sliced else _pick(rng, kinds)
        sliced |= kind == "sliced"
        options = {"nonunique": ["nonunique"], "sliced": [f"slice={rng.integers(1, 5)}"]}.get(kind, [])
        if kind != "dense" and rng.random() < 0.2:
            options.append(f"index={_pick(rng, [8, 16, 32, 64])}")
        keyword = {"nonunique": "compressed", "sliced": "fixed"}.get(kind, kind)
        levels.append(f"{digit}: {keyword}" + (f"({', '.join(options)})" if options else ""))
    if len(levels) > 1 and "%" in digits[-1][-4:] and not (sliced or as_part) and rng.random() < 0.3:
        levels[-2:] = f"{digits[-2]}: grouped", f"{digits[-1]}: compressed"
    return f"({', '.join(variables)}) -> ({', '.join(levels)})"


def draw_format(rng: np.random.Generator, ndim: int) -> str:
    """The text or name of a format that holds any pattern whose dimensions are at most 128 long."""
    chance = rng.random()
    if chance < 0.25 or not ndim:
        return _pick(rng, NAMES[None] + NAMES.get(ndim, []))
    if chance < 0.88:
        return _draw_map(rng, ndim)
    rule, count = _pick(rng, [("leading(", 2), ("leading(1, ", 2), ("row_length(2, ", 2), ("row_length(1, 3, ", 3)])
    parts = " + ".join(_draw_map(rng, ndim, as_part=True) for _ in range(count))
    return f"{parts} by {rule}axis={rng.integers(ndim)})"


def _check_array(array, dtype, length):
    assert type(array) is np.ndarray and array.dtype == dtype and array.shape == (length,)
    assert array.flags.c_contiguous and array.flags.aligned and not array.flags.writeable


def _children(level, arrays, parent, extent):
    """The (position, coordinate) pairs under a parent, read as the level's documentation says."""
    if isinstance(level, Dense):
        return [(parent * extent + digit, digit) for digit in range(extent)]
    if isinstance(level, Compressed):
        positions = range(arrays.offsets[parent], arrays.offsets[parent + 1])
    elif isinstance(level, Grouped):
        positions = range(arrays.offsets[parent * arrays.width], arrays.offsets[(parent + 1) * arrays.width])
    elif not isinstance(level, Fixed):
        positions = [parent]
    elif level.slice is None:
        assert 0 <= arrays.lengths[parent] <= arrays.width
        positions = range(parent * arrays.width, parent * arrays.width + arrays.lengths[parent])
    else:
        first, end = arrays.offsets[parent // level.slice : parent // level.slice + 2]
        assert 0 <= arrays.lengths[parent] <= end - first
        positions = [(first + slot) * level.slice + parent % level.slice for slot in range(arrays.lengths[parent])]
    return [(int(position), int(arrays.coordinates[position])) for position in positions]


def _check_level(level, arrays, parent_size, extent):
    if isinstance(level, Dense):
        assert arrays.size == parent_size * extent
        return
    _check_array(arrays.coordinates, level.sized_for(extent).index_dtype, arrays.size)
    if isinstance(level, Compressed | Grouped):
        _check_array(arrays.offsets, np.int64, parent_size * max(arrays.width, 1) + 1)
        assert arrays.offsets[0] == 0 and arrays.offsets[-1] == arrays.size and (np.diff(arrays.offsets) >= 0).all()
    elif isinstance(level, Fixed):
        _check_array(arrays.lengths, np.int64, parent_size)
        if level.slice is not None:
            _check_array(arrays.offsets, np.int64, -(-parent_size // level.slice) + 1)
        assert arrays.size == (parent_size * arrays.width if level.slice is None else arrays.offsets[-1] * level.slice)
    else:
        assert arrays.size == parent_size


def _walk(format, part, shape):
    """Each used slot of a part, with its levels' coordinates."""
    paths, size = [(0, ())], 1
    assert len(part.levels) == len(format.levels)
    for coordinate, level, arrays in zip(format.coordinates, format.levels, part.levels):
        extent, below = coordinate.extent(shape), []
        _check_level(level, arrays, size, extent)
        for parent, digits in paths:
            children = _children(level, arrays, parent, extent)
            own = [digit for _, digit in children]
            assert own == sorted(set(own) if level.is_unique else own) or not level.is_sorted
            assert all(0 <= digit < extent for digit in own)
            below += [(position, (*digits, digit)) for position, digit in children]
        paths, size = below, arrays.size
        if level.keyword == "singleton" and all(level.stores_coordinates for level in format.levels):
            assert [digits for _, digits in paths] == sorted(digits for _, digits in paths)
    return dict(paths)


def check_invariants(tensor) -> None:
    """Walks the index arrays in plain Python, and compares what it finds with `coords` and `values`."""
    pattern, shape, slot_values = tensor._pattern, tensor.shape, tensor._stored_values()
    assert all(type(size) is int for size in shape) and tensor.format.ndim == len(shape)
    coords = [tuple(index) for index in tensor.coords.T.tolist()]
    slots = range(pattern.value_count) if pattern.entry_positions is None else pattern.entry_positions.tolist()
    assert len(coords) == len(slots) == len(set(slots)) == tensor.nnz == len(tensor.values)
    assert all(0 <= number < size for index in coords for number, size in zip(index, shape))
    assert may_repeat(tensor.format) or len(set(coords)) == len(coords)
    if slot_values is not None:
        assert type(slot_values) is np.ndarray and slot_values.shape == (pattern.value_count,)
        assert slot_values.flags.c_contiguous and slot_values.flags.aligned and slot_values.dtype.isnative
        assert slot_values[list(slots)].tobytes() == tensor.values.astype(slot_values.dtype).tobytes()
    base, seen = 0, set()
    for format, part in zip(parts_of(tensor.format), pattern.parts, strict=True):
        for dimension, (order, places) in part.orders.items():
            _check_array(order, np.int64, shape[dimension])
            _check_array(places, np.int64, shape[dimension])
            assert (places[order] == np.arange(shape[dimension])).all()
        walked = _walk(format, part, shape)
        own = {slot - base: index for slot, index in zip(slots, coords) if base <= slot < base + part.value_count}
        for slot, index in own.items():
            values = (c.base.value(index, shape, lambda d, i, o=part.orders: o[d][1][i]) for c in format.coordinates)
            assert walked[slot] == tuple(c.digit(value) for c, value in zip(format.coordinates, values))
        if format.levels and format.levels[-1].stores_coordinates:
            assert len(own) == len(walked)
        assert seen.isdisjoint(own.values())
        seen.update(own.values())
        base += part.value_count
