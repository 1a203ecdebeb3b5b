"""A stored program as an object file and a header, which need only the system's C library."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from sparsa.backends.cpu.runtime import calling_convention
from sparsa.backends.cpu.runtime.calling_convention import PROGRAM, VALUE_WORDS, array_type
from sparsa.backends.cpu.runtime.settings import require_memory
from sparsa.backends.llvm.llvm_lock import using_llvm
from sparsa.backends.llvm.machine import emitted, find_target, optimize, shared_machine
from sparsa.backends.llvm.target import Target
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.exporting import c_entry
from sparsa.exporting.c_header import header_text
from sparsa.exporting.container import ALIGNMENT, ArrayWriter
from sparsa.exporting.loading import read_program
from sparsa.exporting.plans import NeedsPythonError, Plan, make_plans
from sparsa.io.file_errors import file_error
from sparsa.io.streams import open_atomic
from sparsa.storage import handle
from sparsa.storage.pattern import Pattern, Stored
from sparsa.system.object_formats import linkable_triple
from sparsa.system.system_calls import system_calls

_ESCAPES = np.frombuffer(b"".join(b"\\%02X" % byte for byte in range(256)), "S3")


class _Constants:
    """The plans' constants as LLVM's globals. The linker fills in each address."""

    def __init__(self) -> None:
        self._arrays, self._lines = ArrayWriter(), list[str]()

    def _address(self, array: Any) -> int | str:
        if array is None:
            return 0
        return f"ptrtoint (ptr getelementptr (i8, ptr @bytes, i64 {self._arrays.add(array)['offset']}) to i64)"

    def words(self, words: Sequence[int | str], name: str = "") -> str:
        linkage, name = "" if name else "private ", name or f"words{len(self._lines)}"
        listed = ", ".join(f"i64 {word}" for word in words)
        self._lines.append(f"@{name} = {linkage}constant [{len(words)} x i64] [{listed}], align 8")
        return f"ptrtoint (ptr @{name} to i64)"

    def _array(self, array: Any) -> list[int | str]:
        """A `struct value`."""
        if array is None:
            return [calling_convention.NOTHING, *[0] * (VALUE_WORDS - 1)]
        is_plain = array.flags.c_contiguous
        stored = array.transpose(np.argsort([-stride for stride in array.strides], kind="stable"))
        data, strides = self._address(array if is_plain else stored), 0 if is_plain else self.words(array.strides)
        return [array_type(array.dtype), array.ndim, data, self.words(array.shape), strides, 0]

    def _handle(self, pattern: Pattern) -> list[int | str]:
        """As `write_handle` wrote it, with each address replaced."""
        words: list[int | str] = pattern.handle.tolist()
        place = handle.SHAPE + len(pattern.shape)
        for part in pattern.parts:
            for level in part.levels:
                words[place + 2 : (place := place + len(level))] = map(self._address, level[2:])
            for dimension in sorted(part.orders):
                words[place : (place := place + 2)] = map(self._address, part.orders[dimension])
        return [array_type(np.dtype(np.int64)), 1, self.words(words), self.words([len(words)]), 0, 0]

    def add(self, name: str, plan: Plan) -> int:
        """Defines the plan's further arguments, and counts them."""
        words: list[int | str] = []
        for own in plan.constants:
            words += (
                [*self._handle(own.pattern), *self._array(own.values)] if isinstance(own, Stored) else self._array(own)
            )
        self.words(words, name)
        return len(words) // VALUE_WORDS

    def text(self) -> str:
        pieces = (_ESCAPES[np.frombuffer(piece, np.uint8)].tobytes().decode() for piece in self._arrays.pieces)
        start = f'@bytes = private constant [{self._arrays.length} x i8] c"'
        return "".join([start, *pieces, f'", align {ALIGNMENT}\n', "\n".join(self._lines)])


def _object_code(name: str, plans: Sequence[Plan], inputs: Sequence[Any], target: Target) -> bytes:
    constants, texts = _Constants(), []
    counts = [constants.add(c_entry.constants_name(number), plan) for number, plan in enumerate(plans)]
    for number, plan in enumerate(plans):
        module, new = plan.program.module, c_entry.plan_name(number)
        functions = tuple(replace(own, name=new) if own.name == PROGRAM else own for own in module.functions)
        texts.append(emitted(replace(module, functions=functions), target))
    dtypes = [output.dtype for output in plans[0].program.graph.outputs]
    entry = c_entry.build_entry(system_calls(target.triple), name, inputs, dtypes, counts)
    texts += emitted(entry, target), constants.text()
    with using_llvm():
        context = llvm.create_context()
        linked = None
        for text in texts:  # each is optimized alone, as in Python, so that it computes the same bits
            own = text.replace("@sparsa_writable = global i64 0", "")
            module = llvm.parse_assembly(own if text is texts[-1] else str(optimize(own, target)), context)
            linked = module if linked is None else linked.link_in(module) or linked
        assert linked is not None
        public = c_entry.public_names(name)
        for symbol in *linked.functions, *linked.global_variables:  # so that one C program can link several
            if not symbol.is_declaration and symbol.name not in public and symbol.linkage == llvm.Linkage.external:
                symbol.linkage = "internal"
        linked.verify()
        return bytes(shared_machine(target).emit_object(linked))


def write_c_library(file: str, folder: str, name: str | None = None, target: str | None = None) -> tuple[str, str]:
    """Gives the paths of the object file and the header. No code from the file is used."""
    if name is None:
        name = re.sub(r"\W", "_", os.path.basename(file).partition(".")[0], flags=re.ASCII)
        name = (
            name
            if re.match("[A-Za-z]", name) and name != "sparsa" and not name.startswith("sparsa_")
            else f"model_{name}"
        )
    if not re.fullmatch(r"(?!sparsa(_|$))[A-Za-z]\w*", name, re.ASCII):
        raise SparsaValueError(f"the name {name!r} must be an identifier in C that does not start with sparsa_")
    processor, (stored, _) = find_target(target), read_program(file)
    if sparse := next((own for own in stored.inputs if own.format), None):
        raise SparsaTypeError(
            f"C passes arrays and numbers, and the program takes {sparse}; capture that tensor instead"
        )
    for own in stored.inputs:
        require_memory(f"the example for {own.name}", math.prod(own.example[: len(own.shape)]) * own.dtype.itemsize)
    example = [np.zeros(own.example, own.dtype) if own.shape else own.example_number for own in stored.inputs]
    try:
        plans = make_plans(stored, example, processor)
    except NeedsPythonError as cause:
        raise SparsaTypeError(f"the program in {file} cannot run without Python: {cause}") from None
    code = _object_code(name, plans, stored.inputs, replace(processor, triple=linkable_triple(processor.triple)))
    header = header_text(name, stored.inputs, plans[-1].program.graph.outputs, processor)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise file_error("write", folder, error) from None
    paths = os.path.join(folder, f"{name}.o"), os.path.join(folder, f"{name}.h")
    with open_atomic(paths[0]) as object_file, open_atomic(paths[1]) as header_file:
        object_file.write(code)
        header_file.write(header.encode())
    return paths
