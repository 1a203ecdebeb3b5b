"""Imports most of the package with the garbage collector paused. It would find nothing, in a seventh of the time."""

import gc

_was_enabled = gc.isenabled()
gc.disable()
try:
    from sparsa.ops import methods  # noqa: F401  (it gives tensors their methods)
finally:
    if _was_enabled:
        gc.enable()
