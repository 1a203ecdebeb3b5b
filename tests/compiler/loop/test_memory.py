"""Masked, gathered and scattered loads and stores, for every dtype."""

import ctypes
import functools
import mmap

import numpy as np
import pytest
from compiler.loop.harness import Program, assert_identical, compile_all, each_element
from systems import IS_WINDOWS
from value_types import DTYPES

from sparsa.compiler.loop.loop_expressions import Load, as_index
from sparsa.compiler.loop.statements import Store

COUNT = 13
FAR_AWAY = 1 << 40  # an index that would fault if it were followed


def copy(builder, place, out, values, indices):
    builder.store(out, place, values[place])


def gather(builder, place, out, values, indices):
    index = builder.let(as_index(indices[place]))
    builder.store(out, place, Load(values.type.element, values, index, index < FAR_AWAY))


def scatter(builder, place, out, values, indices):
    with builder.when(indices[place] < FAR_AWAY):
        builder.store(out, indices[place], values[place])


def masked_scalar_store(builder, count, out, values, indices):
    with builder.loop(0, count) as place:
        builder.emit(Store(out, as_index(indices[place]), values[place], indices[place] < FAR_AWAY))


@functools.cache
def compiled(dtype):
    bodies = {(step, width): each_element(step, width) for step in (copy, gather, scatter) for width in (1, 8)}
    bodies[masked_scalar_store, 1] = masked_scalar_store
    return dict(zip(bodies, compile_all([Program(body, (dtype, dtype, np.int64)) for body in bodies.values()])))


def before_a_guard_page(values):
    """A copy, past whose end nothing can be read or written."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    second = ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
    if IS_WINDOWS:
        assert ctypes.WinDLL("kernel32").VirtualProtect(*second, 1, ctypes.byref(ctypes.c_uint32()))  # PAGE_NOACCESS
    else:
        assert ctypes.CDLL(None).mprotect(*second, 0) == 0
    guarded = pages[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype)
    guarded[:] = values
    return guarded


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_absent_lanes_are_not_touched(dtype):
    values = (np.arange(COUNT) % 7 * (1 - 2j if dtype.kind == "c" else 1)).astype(dtype)
    indices = np.array([12, 3, FAR_AWAY, 0, 3, 3, 9, 1, FAR_AWAY, 7, 2, 9, 5])
    present = indices < FAR_AWAY
    gathered, scattered = np.zeros(COUNT, dtype), np.ones(COUNT, dtype)
    gathered[present] = values[indices[present]]
    scattered[indices[present]] = values[present]  # the last of a repeated index wins
    expected = {copy: values, gather: gathered, scatter: scattered, masked_scalar_store: scattered}
    for (step, width), run in compiled(dtype).items():
        out, *operands = map(before_a_guard_page, (np.ones(COUNT, dtype), values, indices))
        run(COUNT, out, *operands)
        assert_identical(out, expected[step], f"{step.__name__}, {width} lanes")


def test_any_non_zero_byte_is_true():
    out = np.zeros(4, bool)
    compiled(np.dtype(bool))[copy, 8](4, out, np.array([0, 1, 2, 255], np.uint8).view(bool), np.zeros(4, np.int64))
    assert out.view(np.uint8).tolist() == [0, 1, 1, 1]
