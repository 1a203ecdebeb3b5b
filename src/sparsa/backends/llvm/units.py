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


def kernel_tasks(definitions: Definitions, entry: str) -> dict[str, list[str]]:
    """The functions that the entry mentions, each with the tasks that it reaches."""
    return {
        kernel: [name for name in definitions.reached(kernel) if name in definitions.glue and name != kernel]
        for kernel in definitions.callees(entry)
    }


def split(definitions: Definitions, entry: str) -> Units:
    texts, tasks = definitions.functions, kernel_tasks(definitions, entry)

    def unit(kernel: str) -> str:
        own = {name: texts[name] for name in definitions.reached(kernel)}
        exported = {name: own[name].replace("define internal ", "define ", 1) for name in (kernel, *tasks[kernel])}
        return definitions.text(own | exported)

    declared = {name: "declare {} @{}({})".format(*signature(texts[name])) for name in tasks}
    return Units(definitions.text(declared | {entry: texts[entry]}), {name: unit(name) for name in tasks}, tasks)
