"""The machine code in a file. It is private to the release that wrote it, and only a trusting caller ever reads it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array.operands import add_value
from sparsa.backends.cpu.runtime import interpreter, linker, python_entry, support
from sparsa.backends.cpu.runtime.calling_convention import PROGRAM
from sparsa.backends.cpu.runtime.disk_cache import release_digest
from sparsa.backends.cpu.runtime.failures import PaddingError
from sparsa.backends.llvm import arm, x86
from sparsa.backends.llvm.machine import host_target, to_object
from sparsa.backends.llvm.target import Target
from sparsa.exporting.constants import read_constants, write_constants
from sparsa.exporting.container import ArrayReader, ArrayWriter
from sparsa.exporting.plans import Plan
from sparsa.system.object_formats import architecture_of, system_of

# The levels of x86-64, which many processors share, with the features that each adds.
_LEVELS = {
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


def _enabled(target: Target) -> set[str]:
    return {feature[1:] for feature in target.features.split(",") if feature.startswith("+")}


def _needs(target: Target) -> dict[str, Any]:
    """What a processor must be and have, to run code for this target."""
    needs = {"architecture": architecture_of(target.triple), "system": system_of(target.triple), "cpu": target.cpu}
    if target.cpu in _LEVELS and not target.features:
        levels = (features for level, features in _LEVELS.items() if level <= target.cpu)
        return needs | {"cpu": None, "features": " ".join(levels).split()}
    return needs | {"features": sorted(_enabled(target) or (x86.PROCESSORS | arm.PROCESSORS).get(target.cpu, set()))}


def _suits_host(needs: Any) -> bool:
    own = _needs(host_target())
    is_alike = all(needs[key] == own[key] for key in ("architecture", "system")) and needs["cpu"] in (None, own["cpu"])
    return is_alike and set(needs["features"]) <= set(own["features"])


def write_code(target: Target, plans: Sequence[Plan], libraries: dict[str, bytes], arrays: ArrayWriter) -> Any:
    """`libraries` are what the compiler would otherwise be asked for, by their keys in its cache."""

    def compiled(key: str, build: Callable[[], Any]) -> bytes:
        return linker.load_library(key, build).code if target == host_target() else to_object(build(), target)

    def stored(code: bytes) -> Any:
        return arrays.add(np.frombuffer(code, np.uint8))

    support.ensure_support()  # whose symbols a plan needs in order to be loaded
    libraries = libraries | {support.KEY: compiled(support.KEY, lambda: support.build_support(target))}
    return {
        "release": release_digest().hex(),
        "needs": _needs(target),
        "libraries": {key: stored(code) for key, code in libraries.items()},
        "plans": [
            {
                "code": stored(compiled(plan.program.key, functools.partial(getattr, plan.program, "module"))),
                "constants": write_constants(plan.constants, arrays),
            }
            for plan in plans
        ],
    }


@functools.cache
def _library(code: bytes) -> linker.Library:
    """Code is never unloaded, so loading a file again must not load it again."""
    return linker.Library(code, compiled=False)


class LoadedPlan:
    def __init__(self, record: Any, arrays: ArrayReader) -> None:
        # Handles hold addresses, which are valid while these tensors live.
        self._constants, self.flat = read_constants(record["constants"], arrays, is_trusted=True), list[Any]()
        for constant, own in zip(self._constants, record["constants"]):
            add_value(constant._as_array() if "order" in own else constant, self.flat, [])
        entry = support.ensure_support().address(python_entry.ENTRY)
        self.entry = interpreter.as_builtin(entry, _library(arrays(record["code"]).tobytes()).address(PROGRAM))


def load_code(records: Sequence[Any], arrays: ArrayReader) -> list[LoadedPlan]:
    """The first that suits this release and this processor, if any does."""
    for record in records:
        if record["release"] == release_digest().hex() and _suits_host(record["needs"]):
            linker.offer({key: arrays(code).tobytes() for key, code in record["libraries"].items()})
            return [LoadedPlan(plan, arrays) for plan in record["plans"]]
    return []


def run_plans(plans: Sequence[LoadedPlan], flat: Sequence[Any]) -> Sequence[Any] | None:
    """None if they all decline."""
    for plan in plans:
        try:
            results = plan.entry(*flat, *plan.flat)
        except PaddingError:
            continue
        if results is not None:
            return [own if own.ndim else own[()] for own in (results if type(results) is tuple else (results,))]
    return None
