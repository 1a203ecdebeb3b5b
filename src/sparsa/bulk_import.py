"""Imports most of the package with the garbage collector paused. It would find nothing, in a seventh of the time."""

import gc

_was_enabled = gc.isenabled()
gc.disable()
try:
    from sparsa.ops import methods  # noqa: F401  (it gives tensors their methods)
finally:
    if not gc.get_freeze_count():  # the new objects go straight to the oldest generation, which spares three scans
        gc.freeze()
        gc.unfreeze()
    if _was_enabled:
        gc.enable()
