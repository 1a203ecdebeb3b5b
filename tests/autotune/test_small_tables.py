import numpy as np
import pytest

import sparsa as sa
from sparsa.nn.small_tables import look_up, pack_table

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((50, 24), np.float32) * np.float32(10) ** RNG.integers(-2, 3, (50, 1)).astype("f4")
TABLE[7] = 0


@pytest.mark.parametrize(("quantize", "itemsize", "error"), [(None, 4, 0), ("float16", 2, 2**-11), ("int8", 1, 0.004)])
def test_rows_are_widened_as_they_are_looked_up(quantize, itemsize, error):
    constants, ids, program = pack_table(TABLE, quantize), np.array([[7, 49, 0], [3, 3, 20]]), sa.jit(look_up)
    rows = program(ids, *constants)
    assert constants[0].dtype.itemsize == itemsize and rows.dtype == np.float32
    assert (abs(rows - TABLE[ids]) <= error * abs(TABLE[ids]).max(axis=-1, keepdims=True)).all()
    assert "once for each constant" not in str(program.explain(ids, *constants))
    with pytest.raises(IndexError):
        program(ids + 1, *constants)


@pytest.mark.parametrize(
    ("table", "quantize", "error", "message"),
    [
        (TABLE, "int4", ValueError, '"int8" or "float16"'),
        (TABLE[0], "int8", ValueError, "dense matrix"),
        (np.ones((2, 2), int), "int8", TypeError, "floats"),
        ([[1.0], [np.nan]], "int8", ValueError, "row 1 are not finite"),
        ([[np.inf], [1e5]], "float16", ValueError, "row 1 is beyond"),
    ],
)
def test_bad_input(table, quantize, error, message):
    with pytest.raises(error, match=message):
        pack_table(table, quantize)


def test_weights_that_a_float32_scale_cannot_hold_are_refused():
    with pytest.raises(sa.SparsaError, match="output 1 are beyond the range of float32"):
        sa.nn.Linear(np.array([[1.0, 2], [1e60, 1]]), quantize="int8")
