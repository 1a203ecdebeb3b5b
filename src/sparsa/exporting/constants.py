"""Arrays and tensors in a file."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.array.tensor import Tensor
from sparsa.compiler.formats.format import as_format, dense_format, require_shape
from sparsa.compiler.formats.levels import Array, LevelArrays
from sparsa.errors import SparsaValueError
from sparsa.exporting.container import ArrayReader, ArrayWriter
from sparsa.exporting.schema import LARGEST_SIZE, MalformedError, count, item, require, typed
from sparsa.storage.conversion import dense_pattern
from sparsa.storage.pattern import Pattern, Stored, frozen_part, restored
from sparsa.storage.values import Values, are_weights, mark_as_weights
from sparsa.tracing.trace import MAXIMUM_RANK

_INDEX_ARRAYS = "offsets", "lengths", "coordinates"
_MOST_PERMUTED = 4


def _shared(pattern: Pattern, earlier: Sequence[Array | Stored]) -> dict[str, Any] | None:
    """Kernels iterate over a pattern once for all the tensors that have it, so a file keeps that."""
    for number, other in enumerate(earlier):
        if isinstance(other, Stored) and (own := other.pattern).identity == pattern.identity:
            for axes in itertools.permutations(range(len(own.shape))) if len(own.shape) <= _MOST_PERMUTED else ():
                if (own.transposed(axes).format, own.transposed(axes).shape) == (pattern.format, pattern.shape):
                    return {"pattern_of": number, "axes": axes}
    return None


def _pattern_record(pattern: Pattern, arrays: ArrayWriter) -> dict[str, Any]:
    def level_record(level: LevelArrays) -> dict[str, Any]:
        stored = {name: arrays.add(array) for name, array in zip(_INDEX_ARRAYS, level[2:]) if array is not None}
        return {"size": int(level.size), "width": int(level.width), **stored}

    parts = [
        {
            "levels": [*map(level_record, part.levels)],
            "orders": [[dimension, *map(arrays.add, pair)] for dimension, pair in part.orders.items()],
        }
        for part in pattern.parts
    ]
    return {"format": str(pattern.format), "shape": pattern.shape, "parts": parts}


def write_constants(constants: Sequence[Array | Stored], arrays: ArrayWriter) -> list[dict[str, Any]]:
    records = []
    for number, constant in enumerate(constants):
        if isinstance(constant, Stored):
            values, record = constant.values, _shared(constant.pattern, constants[:number])
            record = record or _pattern_record(constant.pattern, arrays)
            record["values"] = None if values is None else arrays.add(values)
        else:
            values, order = constant, list(range(constant.ndim))
            if not constant.flags.c_contiguous:
                order.sort(key=lambda axis: -abs(constant.strides[axis]))
            record = {"shape": constant.shape, "order": order, "values": arrays.add(constant.transpose(order))}
        records.append(record | {"weights": True} if are_weights(values) else record)
    return records


def _shape(record: Any) -> tuple[int, ...]:
    shape = tuple(count(size, LARGEST_SIZE) for size in typed(record["shape"], list))
    require(len(shape) <= MAXIMUM_RANK, "a constant has too many dimensions")
    return shape


def _permutation(axes: Any, rank: int) -> list[int]:
    require(sorted(map(count, typed(axes, list))) == list(range(rank)), "an order of axes is no permutation")
    return list(axes)


def _pattern(record: Any, arrays: ArrayReader, is_trusted: bool) -> Pattern:
    def level(own: Any) -> LevelArrays:
        stored = (arrays(own[name]) if name in own else None for name in _INDEX_ARRAYS)
        return LevelArrays(count(own["size"]), count(own["width"]), *stored)

    shape = _shape(record)
    require_shape(format := as_format(typed(record["format"], str), len(shape)), shape)
    parts = [
        (
            [*map(level, part["levels"])],
            {count(d): (arrays(order), arrays(places)) for d, order, places in part["orders"]},
        )
        for part in record["parts"]
    ]
    if is_trusted:
        return Pattern(format, shape, tuple(frozen_part(*part) for part in parts))
    try:
        return restored(format, shape, parts)  # a copy, which stays as it was checked whatever befalls the file
    except SparsaValueError as error:
        raise MalformedError(f"in a constant, {str(error).rpartition('damaged: ')[2]}") from None


def read_constants(records: Any, arrays: ArrayReader, is_trusted: bool) -> list[Tensor]:
    """Their values stay in the file's mapping."""
    constants: list[Tensor] = []
    for record in typed(records, list):
        values = None if record["values"] is None else arrays(record["values"])
        if "order" in record:
            shape = _shape(record)
            require(values is not None and math.prod(filter(None, shape)) <= LARGEST_SIZE, "an array has no values")
            pattern = dense_pattern(shape, dense_format(_permutation(record["order"], len(shape))))
        elif "pattern_of" in record:
            pattern = item(constants, record["pattern_of"])._pattern
            pattern = pattern.transposed(_permutation(record["axes"], len(pattern.shape)))
        else:
            pattern = _pattern(record, arrays, is_trusted)
        if values is not None:
            require(len(values) == pattern.value_count, "a constant has the wrong number of values")
            require(values.dtype != bool or values.view(np.uint8).max(initial=0) <= 1, "a boolean is neither 0 nor 1")
        constants.append(constant := Tensor._sharing(pattern, Values(values, is_constant=True)))
        if record.get("weights") and values is not None:
            mark_as_weights(constant._as_array() if pattern.is_array else values)
    return constants
