"""Code for each kind of processor is vectorized, and calls nothing that a Python process may lack."""

import re
from dataclasses import replace

import numpy as np
import pytest
from compiler.loop.harness import build, casting
from compiler.notation.calls import calling

import sparsa as sa
from sparsa.backends.llvm.machine import find_target, to_assembly
from sparsa.backends.llvm.operations import LIBRARY_FUNCTIONS
from sparsa.errors import SparsaValueError
from sparsa.system.object_formats import LINUX, architecture_of, triple_for

PROCESSORS = "cascadelake", "haswell", "x86-64-v2", "neoverse-n1"
C_LIBRARY = {"memcpy", "memset", *(form.format(name) for name in LIBRARY_FUNCTIONS for form in ("{}", "{}f", "c{}"))}
INLINE = "exp", "log", "tanh", "gelu"


def assembly_for(cpu, programs):
    """As for Linux, on any host. The other systems' code calls through registers."""
    target = find_target(cpu)
    return to_assembly(build(programs), replace(target, triple=triple_for(architecture_of(target.triple), LINUX)))


def called(assembly):
    return set(re.findall(r"^\s*(?:callq?\s+\*?|jmpq?\s+\*?|bl?\s+)([A-Za-z_]\w*)", assembly, re.MULTILINE))


@pytest.mark.parametrize("cpu", PROCESSORS)
def test_no_compiler_runtime_routine_is_called(cpu):
    pairs = [(half, other) for half in ("float16", "bfloat16") for other in ("float64", "uint64", "complex64", "bool")]
    pairs += [("float16", "bfloat16"), ("float32", "float16"), ("float64", "uint64")]
    calls = [(name, "float16") for name in ("add", "divide", "maximum", "remainder", "less")]
    calls += [("multiply", "complex128"), ("divide", "complex64"), ("floor_divide", "int64"), ("hypot", "bfloat16")]
    programs = [casting(*order, width) for pair in pairs for order in (pair, pair[::-1]) for width in (1, 4)]
    programs += [calling(name, [np.dtype(dtype)] * 2, width) for name, dtype in calls for width in (1, 4)]
    programs += [calling("exp", ["complex64"], 2), calling("rint", ["float16"], 4)]
    routines = called(assembly_for(cpu, programs))
    assert {"hypotf", "cexp"} <= routines <= C_LIBRARY


@pytest.mark.parametrize(
    ("cpu", "vector_product"),
    [("cascadelake", r"vfmadd\d+p[sd].*%zmm"), ("haswell", r"vfmadd\d+p[sd].*%ymm"), ("neoverse-n1", r"fmla\s+v")],
)
def test_inline_functions_are_vector_code_without_calls(cpu, vector_product):
    target = find_target(cpu)
    for dtype in np.dtype(np.float32), np.dtype(np.float64):
        assembly = assembly_for(cpu, [calling(name, [dtype], target.lanes(dtype.itemsize)) for name in INLINE])
        assert not called(assembly)
        assert len(re.findall(vector_product, assembly)) >= 4 * len(INLINE)


def test_the_loads_of_a_masked_sum_keep_their_masks():
    format = "(i, j) -> (i: fixed(slice=4), (j - i) // 4: dense, (j - i) % 4: dense)"
    squares = sa.jit(lambda A, x: sa.compute("y[i] = sum(j, A[i,j] * A[i,j] * x[j])", A=A, x=x))
    assembly = squares.explain(sa.asarray(np.ones((5, 7)), format=format), np.ones(7), target="cascadelake").assembly
    tails = [block for block in re.split(r"\n\.LBB|\n\tj", assembly) if re.search(r"vfmadd\d+pd.*\{%k", block)]
    loads = [line for tail in tails for line in re.findall(r"v\w+pd\s+\d*\(%r(?!sp).*%ymm.*", tail)]
    assert len(loads) >= 2 and all("{%k" in line for line in loads), loads


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(SparsaValueError, match=r"unknown target 'z80'.*haswell.*neoverse-n1"):
        find_target("z80")
