"""`export`: a function, its constants and its machine code, in one file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from sparsa import heuristics
from sparsa.array.constructors import asarray
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import PyTree
from sparsa.backends.cpu.runtime import linker
from sparsa.backends.llvm.machine import find_target, host_target
from sparsa.backends.llvm.target import Target
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.promotion import is_inexact
from sparsa.errors import SparsaTypeError
from sparsa.exporting import schema
from sparsa.exporting.capture import Captured, capture
from sparsa.exporting.constants import write_constants
from sparsa.exporting.container import ArrayWriter, write_container
from sparsa.exporting.loading import Exported
from sparsa.exporting.machine_code import write_code
from sparsa.exporting.plans import NeedsPythonError, make_plans
from sparsa.exporting.replay import StoredProgram
from sparsa.io.kinds import FilePath, file_name
from sparsa.storage.pattern import Stored
from sparsa.storage.values import are_weights
from sparsa.transforms.jit import Jitted


def _is_routine(key: str) -> bool:
    """Routines check and convert patterns. One that has run before does not ask for its code again."""
    return key.startswith("sparsa.storage.") or key.startswith("sparsa.backends.")


def _code(stored: StoredProgram, example: Sequence[Any], target: Target, arrays: ArrayWriter) -> Any:
    try:
        plans = make_plans(stored, example, target)
    except NeedsPythonError as cause:
        if target != host_target():
            raise schema.cannot_store(f"code for {target.cpu}, since {cause}", "export it on that processor") from None
        plans = []
    takes_patterns = target == host_target() and any(isinstance(value, Tensor) for value in example)
    with linker.recording(lambda key: _is_routine(key) and (takes_patterns or not plans)) as libraries:
        if not plans:  # a call plans it again, and then finds the code for each part
            Exported("the export", stored)._compile_and_run(example)
    return write_code(target, plans, libraries, arrays)


def find_targets(names: Sequence[str | None]) -> list[Target]:
    return [*dict.fromkeys(map(find_target, [names] if isinstance(names, str | None) else names))]


def _packed_once(constant: Array | Stored, target: Target) -> Array | Stored:
    """A layer's dense weights are stored as register tiles read them, or the plans would need a copy in that form."""
    if isinstance(constant, Stored) or not (are_weights(constant) and is_inexact(constant.dtype)):
        return constant
    width = target.vector_registers // 8 * target.lanes(max(constant.dtype.itemsize, 4))
    if len(constant) < heuristics.FEWEST_TILES_PACKED_IN_A_FILE * width:
        return constant
    packed = asarray(constant, f"(n, c) -> (n // {width}: dense, c: dense, n % {width}: dense)")
    return Stored(packed._pattern, packed._stored_values())


def write_file(captured: Captured, file: str, targets: Sequence[Target]) -> None:
    packed = [_packed_once(constant, (*targets, host_target())[0]) for constant in captured.constants]
    records = zip(write_constants(packed, arrays := ArrayWriter()), captured.names)
    constants = [record | {"name": name} for record, name in records]
    description = json.loads(json.dumps(captured.description | {"constants": constants}))
    try:  # the code is made from what a reader will find
        (stored := StoredProgram(description, arrays.reader())).check()
    except schema.MalformedError as cause:
        raise schema.cannot_store(f"this program, in which {cause}") from cause
    code = [_code(stored, captured.example, target, arrays) for target in targets]
    write_container(file, description | {"code": code}, arrays)


def export(f: Callable[..., PyTree], *example: PyTree, path: FilePath, targets: Sequence[str | None] = (None,)) -> None:
    """Writes a function to one file, with its constants and its machine code. `load` reads it, in any later release.

    Whatever the function captures is stored as it is now. The arguments' dtypes, ranks and formats are fixed. Their
    sizes may vary, except those that must match a constant's, or that the function's Python looked at. If the export
    fails, a file that was there stays whole.

    Parameters
    ----------
    f
        A jitted function, or any that `jit` takes.
    *example
        Arguments to trace it on. A size that is to vary should not be 1, which would be taken to broadcast.
    path
        The file.
    targets
        The processors to store code for, by LLVM's names, such as "cascadelake" or "x86-64-v3". None is this machine.
        Loading takes the first that suits, and otherwise compiles the program, which is portable.

    Raises
    ------
    TypeError
        If the program has a step that a file cannot hold. The message names it.

    Examples
    --------
    >>> W = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> sa.export(lambda x: sa.relu(x @ W.T), np.zeros((4, 3)), path="layer.sparsa")
    >>> sa.load("layer.sparsa")(np.array([[1.0, -1, 1]]))
    array([[3., 0.]])
    """
    if not callable(f):
        raise SparsaTypeError(f"export takes a function, not {type(f).__name__}")
    name, processors = file_name(path), find_targets(targets)
    write_file(capture(f if isinstance(f, Jitted) else Jitted(f, ()), example), name, processors)
