"""Raises KeyboardInterrupt at chosen points of Python's work."""

import inspect
import itertools
import os
import sys


def is_interrupted(work, point, files):
    """Python runs a signal's handler when a function begins, and when a built-in one returns."""
    points, files = itertools.count(), tuple(map(os.path.normpath, files))

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be closing, which hides errors
            return
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith(files) and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def each_interruption(work, *files, every=1):
    """Runs the work again and again, cut short at a later point in these files each time, and yields after each."""
    for point in itertools.count(0, every):
        if not is_interrupted(work, point, files):
            assert point > 10
            return
        yield point
