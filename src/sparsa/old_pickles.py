"""Opens the pickles of release 0.1, which name the private modules that then defined each class and function."""

import importlib
import sys
from types import ModuleType
from typing import Any

from sparsa.array.tensor import Tensor
from sparsa.compiler.schedule.recording import Step
from sparsa.storage import pattern
from sparsa.transforms.jit import Jitted

_TUNING = {"Candidate": "listing", "Report": "report", "TaskReport": "report"}
_OLD_MODULES = {
    "formats": "format",
    "frontend": "compute constructors creation generators gradients jit lookups loops parameters products rearranging "
    "reductions sampling solving tensor",
    "runtime": "counters",
    "schedule": "recording schedule",
    "tuning": "listing program report",
}


def _restore_tensor(entries: pattern.Pattern, values: Any, is_constant: bool) -> Tensor:
    tensor = object.__new__(Tensor)
    tensor.__setstate__({"entries": Tensor._of(entries, None), "values": values, "is_constant": is_constant})
    return tensor


def _find(name: str) -> Any:
    if name in _TUNING:
        return getattr(importlib.import_module(f"sparsa.autotune.{_TUNING[name]}"), name)
    if name not in sys.modules["sparsa"].__all__:
        raise AttributeError(name)
    return getattr(sys.modules["sparsa"], name)


def register() -> None:
    """Makes one module with all that a pickle can name stand for each of the old ones."""
    module = ModuleType("sparsa.old_pickles.names")
    vars(module).update(_restore=_restore_tensor, Jitted=Jitted, Step=Step, __getattr__=_find)
    vars(pattern)["_restore"] = pattern.restored
    for package, names in _OLD_MODULES.items():
        sys.modules.update({f"sparsa.{package}{name}": module for name in ("", *(f".{n}" for n in names.split()))})
