"""Imports Keras on its PyTorch backend, or says why it cannot."""

import importlib
import os
import sys
from importlib.util import find_spec

from sparsa.errors import MissingExtraError

if missing := [name for name in ("Keras", "torch") if find_spec(name.lower()) is None]:
    raise MissingExtraError(
        f'sparsa.keras needs {" and ".join(missing)}; in a clone of Sparsa, run: pip install ".[keras]"'
    )

if "keras" in sys.modules:
    _name = importlib.import_module("keras").backend.backend()
else:
    _name = os.environ["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND") or "torch"
if _name != "torch":
    raise MissingExtraError(
        f"sparsa.keras needs Keras's torch backend, not {_name}; set KERAS_BACKEND=torch before Keras is imported"
    )
