"""Cuts a program's LLVM text into its glue and its kernels, each of which compiles by itself."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from sparsa.backends.llvm.module import Definitions, signature


class Units(NamedTuple):
    """A kernel is named for its text, so equal ones are one, in whichever programs they stand."""

    glue: str
    kernels: dict[str, str]
    tasks: dict[str, list[str]]  # the functions that each kernel hands to the thread pool, which it exports too


def name_for_contents(_: str, text: str) -> str:
    return f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def _tasks(definitions: Definitions, kernel: str) -> list[str]:
    return [name for name in definitions.reached(kernel) if name in definitions.glue and name != kernel]


def kernel_unit(definitions: Definitions, kernel: str) -> str:
    own = {name: definitions.functions[name] for name in definitions.reached(kernel)}
    for name in kernel, *_tasks(definitions, kernel):
        own[name] = own[name].replace("define internal ", "define ", 1)
    return definitions.text(own)


def split(definitions: Definitions, entry: str) -> Units:
    """The kernels are the functions that the entry mentions."""
    texts, kernels = definitions.functions, definitions.callees(entry)
    declared = {name: "declare {} @{}({})".format(*signature(texts[name])) for name in kernels}
    return Units(
        definitions.text(declared | {entry: texts[entry]}),
        {name: kernel_unit(definitions, name) for name in kernels},
        {name: _tasks(definitions, name) for name in kernels},
    )
