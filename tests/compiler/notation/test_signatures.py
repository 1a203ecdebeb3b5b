"""Result dtypes, refusals, and what functions do to absent entries."""

import itertools

import numpy as np
import pytest
from compiler.notation.references import OUTSIDE_NUMPY, REFERENCES
from value_types import BFLOAT16_DTYPE, DTYPES

from sparsa.compiler.notation.functions import FUNCTIONS, vanishes
from sparsa.compiler.notation.promotion import accumulator_dtype, is_inexact, mean_dtype, promote, sum_dtype
from sparsa.errors import SparsaTypeError

NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype != BFLOAT16_DTYPE]
KINDS = [*NUMPY_DTYPES, bool, int, float, complex]
# NumPy orders complex numbers by their real parts first. Sparsa refuses to.
ORDERING = "clip", "less", "less_equal", "greater", "greater_equal"


def sample(kind):
    return np.ones(1, kind) if isinstance(kind, np.dtype) else kind(1)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in OUTSIDE_NUMPY])
def test_result_dtypes_are_numpys(name):
    function = FUNCTIONS[name]
    for kinds in itertools.product(KINDS, repeat=min(function.arity, 2)):
        kinds = kinds + kinds[-1:] * (function.arity - len(kinds))
        # np.clip alone makes an array of a Python number in first place.
        if not any(isinstance(kind, np.dtype) for kind in (kinds[:1] if name == "clip" else kinds)):
            continue
        try:
            with np.errstate(all="ignore"):
                expected = REFERENCES[name](*map(sample, kinds)).dtype
        except TypeError:
            expected = None
        if name in ORDERING and promote(*kinds).kind == "c":
            expected = None
        if name == "multiply" and all(str(kind) in ("int8", "uint8") for kind in kinds):
            expected = np.dtype(np.int32)
        if expected is None:
            with pytest.raises(SparsaTypeError, match=name):
                function.signature(*kinds)
        else:
            assert function.signature(*kinds)[1] == expected, kinds


def test_a_refusal_says_what_is_taken():
    message = "bitwise_and is not defined for float32 and a Python int; it takes bool or integer operands"
    with pytest.raises(SparsaTypeError, match=message):
        FUNCTIONS["bitwise_and"].signature(np.dtype("float32"), int)


@pytest.mark.parametrize(
    ("dtype", "wanted"), [("uint8", "int64"), ("int8", "int64"), ("bool", "int64"), ("uint64", "uint64")]
)
def test_a_python_int_is_not_narrowed_for_a_comparison(dtype, wanted):
    assert FUNCTIONS["less"].signature(np.dtype(dtype), int) == ((wanted, "int64"), "bool")


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (float, "bfloat16"),
        (int, "bfloat16"),
        (complex, "complex64"),
        *((np.dtype(name), "bfloat16") for name in ("bool", "int8", "uint8", "bfloat16")),
        *((np.dtype(name), "float32") for name in ("int16", "float16", "float32")),
        *((np.dtype(name), "float64") for name in ("int32", "uint64", "float64")),
    ],
)
def test_bfloat16_promotes(other, expected):
    assert promote(BFLOAT16_DTYPE, other) == promote(other, BFLOAT16_DTYPE) == expected


def test_python_numbers_alone_take_the_default_dtypes():
    promoted = [promote(bool), promote(bool, int), promote(int, float), promote(float, complex)]
    assert promoted == ["bool", "int64", "float64", "complex128"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_reduction_dtypes(dtype):
    assert sum_dtype(dtype) == np.ones(2, dtype).sum().dtype
    assert mean_dtype(dtype) == np.ones(2, dtype).mean().dtype
    assert is_inexact(dtype) == ("float" in dtype.name or "complex" in dtype.name)
    assert accumulator_dtype(dtype) == ("float32" if dtype.name.endswith("float16") else dtype)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "where"])
def test_absence_is_true_of_the_function(name):
    function = FUNCTIONS[name]

    def is_zero(*operands):
        with np.errstate(all="ignore"):
            return REFERENCES[name](*map(np.array, operands)) == 0

    if function.absence in ("all", "never"):
        # An integer's reciprocal at zero is arbitrary.
        zero = 0.0 if name == "reciprocal" else 0
        assert is_zero(*[zero] * function.arity) == (function.absence == "all")
    else:
        assert is_zero(0, 3)
        assert is_zero(3, 0) or function.absence == "first"


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("greater", (0, 0.5), True),
        ("greater", (0, -0.5), False),
        ("maximum", (0, -1), True),
        ("maximum", (0, float("nan")), False),
        ("clip", (0, -1, 1), True),
        ("clip", (0, 1, 2), False),
        ("power", (0, 2), True),
        ("power", (0, 0), False),
        ("power", (0, -1), False),
        ("power", (0.0, -0.5), False),
        ("bitwise_or", (0, 0.0), False),
        ("equal", (0, 2**70), True),
    ],
)
@pytest.mark.filterwarnings("error")
def test_vanishes(name, operands, expected):
    assert vanishes(FUNCTIONS[name], *operands) is expected
