"""The least time that this machine could take for some work, from its arithmetic and its memory."""

import functools
import math
import time
from collections.abc import Callable

import numpy as np
import torch

import sparsa as sa

_total = sa.jit(sa.sum)


def _least_seconds(call: Callable[[], object]) -> float:
    least, deadline = math.inf, time.perf_counter() + 0.2
    while time.perf_counter() < deadline or least == math.inf:
        call()
        start = time.perf_counter()
        call()
        least = min(least, time.perf_counter() - start)
    return least


@functools.cache
def multiplications_per_second() -> float:
    """In float32, each with its addition: the best of three libraries' dense products."""
    matrix = np.ones((768, 768), np.float32)
    tensor = torch.from_numpy(matrix)
    ways = (lambda: sa.matmul(matrix, matrix)), (lambda: tensor @ tensor), (lambda: matrix @ matrix)
    return len(matrix) ** 3 / min(map(_least_seconds, ways))


@functools.cache
def bytes_per_second(power: int) -> float:
    """Of reading an array of `2**power` bytes again and again, on all threads, from whichever cache holds it."""
    array = np.ones(2**power // 4, np.float32)
    return array.nbytes / _least_seconds(lambda: _total(array))


def limit_seconds(multiplications: float, size: float) -> float:
    """If each byte moved once and in order, and that overlapped fully with the arithmetic."""
    power = min(max(int(math.log2(size)), 19), 29)
    return max(multiplications / multiplications_per_second(), size / bytes_per_second(power))
