"""Checksums, which tell whether an array has been changed in place. NumPy keeps no count of writes."""

import numpy as np

from sparsa.backends.cpu.runtime import routine
from sparsa.backends.cpu.runtime.routine import Routine
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.loop.builder import Builder

_LANES, _VECTOR = 64, 8  # independent running hashes, which hide the latency of a multiplication
_MOST_BYTES_KEPT = 4096  # a smaller array is its own checksum
_ODD = 0x9E3779B1  # so that a step is one-to-one, and no change to a single word goes unseen


@Routine
def _hash_words(builder: Builder, words: routine.Array, hashes: routine.Array) -> None:
    with builder.loop(0, words.length, _LANES) as start:
        for first in range(0, _LANES, _VECTOR):
            with builder.lanes(_VECTOR) as lane:
                mixed = builder.let((hashes.data[first + lane] ^ words.data[start + first + lane]) * _ODD)
                builder.store(hashes.data, first + lane, mixed ^ (mixed >> 15))


def checksum(array: Array | None) -> bytes:
    """It is taken at the speed of reading memory, and is not proof against a collision that someone designs."""
    if array is None:
        return b""
    array = np.asarray(array)
    if array.nbytes <= _MOST_BYTES_KEPT or array.dtype.hasobject:
        return array.tobytes()
    if 0 in array.strides:
        array = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    octets = array.ravel("K").view(np.uint8)
    start = -octets.ctypes.data % 4
    stop = start + max(len(octets) - start, 0) // (4 * _LANES) * (4 * _LANES)
    _hash_words(octets[start:stop].view(np.uint32), hashes := np.zeros(_LANES, np.uint32))
    return octets[:start].tobytes() + hashes.tobytes() + octets[stop:].tobytes()
