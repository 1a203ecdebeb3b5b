"""`sparsa explain`: compiles an expression for example operands, and says what it assumed about them."""

import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from sparsa.array.constructors import from_coo
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.cli.flags import View, bad_option, parse_assignments
from sparsa.cli.terminal import describe_shape, printable
from sparsa.compiler.notation.notation_parser import (
    Assignment,
    Element,
    nodes,
    operands_of,
    parse_assignment,
    subscript_names,
)
from sparsa.compiler.schedule.schedule import Schedule
from sparsa.errors import SparsaError
from sparsa.io.streams import open_unpacked
from sparsa.io.text import Text
from sparsa.ops.index_notation import explain
from sparsa.storage.checks import LARGEST_SIZE
from sparsa.storage.values import checked_dtype

_SPARSE_SIZE = 1000
_FEATURE_SIZE = 64
_EXAMPLE_ENTRIES = 8000
_EVERY = ""  # the name under which a value that names no operand is kept


def _lookups(assignment: Assignment) -> set[str]:
    """The operands that hold ids, as `ids` does in `W[ids[b],k]`."""
    elements = [n for root in (assignment.target, assignment.value) for n in nodes(root) if isinstance(n, Element)]
    return {n.name for e in elements for s in e.subscripts for n in nodes(s) if isinstance(n, Element)}


def _choose_formats(
    texts: list[str], operands: Mapping[str, tuple[str, ...]], result: str, lookups: set[str]
) -> dict[str, str]:
    """Formats by name. The first matrix is sparse, unless the user made another operand so."""
    walkable = (name for name, indices in operands.items() if len(indices) >= 2 and all(indices))
    first = next((name for name in walkable if name not in lookups), None)
    formats = parse_assignments("--format", texts, [*operands, result], bare=first)
    for name in formats:
        if operands.get(name) == ():
            raise bad_option("--format", f"{name} is a scalar, and has no format")
    if first is not None and all(formats.get(name, "dense") == "dense" for name in operands):
        formats.setdefault(first, "csr" if len(operands[first]) == 2 else "csf")
    return formats


def _choose_sizes(texts: list[str], indices: list[str], sparse: list[tuple[str, ...]]) -> dict[str, int]:
    sizes = dict.fromkeys(indices, _FEATURE_SIZE)
    sizes |= {index: _SPARSE_SIZE for each in sparse if len(each) <= 2 for index in each}
    for index, text in parse_assignments("--size", texts, indices, bare=None).items():
        if not (text.isdecimal() and len(text) < 20 and int(text) <= LARGEST_SIZE):
            raise bad_option("--size", f"the size of {index} must be a whole number that fits in 64 bits, not {text!r}")
        sizes[index] = int(text)
    # A dimension with a computed subscript must reach past any likely stride or offset.
    sizes[""] = 4 * max(sizes.values(), default=0) + _SPARSE_SIZE
    return sizes


def _example(name: str, shape: tuple[int, ...], format: str, dtype: np.dtype[Any]) -> Any:
    if format == "dense":
        need = math.prod(max(size, 1) for size in shape) * dtype.itemsize
        require_memory(f"an example of {name}, {describe_shape(shape)},", need, "give a smaller --size")
        return np.zeros(shape, dtype) if shape else dtype.type(1)
    random, count = np.random.default_rng(0), min(_EXAMPLE_ENTRIES, math.prod(shape))
    coordinates = np.unique([random.integers(max(size, 1), size=count) for size in shape], axis=1)
    try:
        return from_coo(coordinates, np.ones(coordinates.shape[1], dtype), shape=shape, format=format)
    except SparsaError as error:
        raise type(error)(f"the format of {name}: {error}") from None


def _read_schedule(argument: str) -> Schedule:
    if argument.lstrip().startswith(("[", "{")) and not os.path.exists(argument):
        return Schedule.from_json(argument)
    with open_unpacked(argument) as stream:
        text = Text(argument, stream)
        text.read_rest()
    return Schedule.from_json(text.data.decode())


def show_explanation(
    expression: str,
    format_texts: list[str],
    dtype_texts: list[str],
    size_texts: list[str],
    view: View,
    target: str | None,
    schedule: str | None,
) -> None:
    """Prints the plan or its code. Beside code, the assumptions go to standard error, so that it can be piped."""
    assignment, operands = parse_assignment(expression), operands_of(expression)
    result, lookups = assignment.target, _lookups(assignment)
    for node in nodes(result):
        if isinstance(node, Element) and node is not result:
            operands.setdefault(node.name, tuple(getattr(s, "name", "") for s in node.subscripts))
    if reserved := {"format", "schedule", "shape", "target"} & set(operands):
        raise bad_option("EXPRESSION", f"an operand cannot be called {min(reserved)!r}")
    formats = _choose_formats(format_texts, operands, result.name, lookups)
    dtypes = parse_assignments("--dtype", dtype_texts, list(operands), bare=_EVERY)
    indices = subscript_names(result, assignment.value)
    sparse = [each for name, each in operands.items() if formats.get(name, "dense") != "dense"]
    sizes = _choose_sizes(size_texts, indices, sparse)

    examples, lines = {}, []
    for name, each in operands.items():
        shape, format = tuple(sizes.get(index, sizes[""]) for index in each), formats.get(name, "dense")
        dtype = checked_dtype(dtypes.get(name, "int64" if name in lookups else dtypes.get(_EVERY, "float32")))
        examples[name] = _example(name, shape, format, dtype)
        lines.append(f"  {name}: {dtype}, " + (f"{describe_shape(shape)}, {format}" if each else "scalar"))
    left = [getattr(subscript, "name", "") for subscript in result.subscripts]
    is_inferred = set(left) <= {index for each in operands.values() for index in each if index}
    explanation = explain(
        expression,
        format=formats.get(result.name) if result.name not in operands else None,
        schedule=None if schedule is None else _read_schedule(schedule),
        shape=None if is_inferred else tuple(sizes.get(index, sizes[""]) for index in left),
        target=target,
        **examples,
    )
    text = str(explanation) if view is View.LOOPS else explanation.llvm if view is View.LLVM else explanation.assembly
    notes = ["Assumed operands (change them with --format, --dtype and --size):", *map(printable, lines)]
    print(*notes, "", sep="\n", file=sys.stdout if view is View.LOOPS else sys.stderr)
    print(text.rstrip())
