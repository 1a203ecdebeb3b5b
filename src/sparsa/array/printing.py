"""What `print` shows of a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from sparsa.compiler.formats.format import is_dense

_MOST_ENTRIES = 50  # as in SciPy


def described(tensor: Any) -> str:
    """Its `repr`, and under that the entries of a small one."""
    if tensor._pattern.value_count > 1 << 20 or not 0 < tensor.nnz <= _MOST_ENTRIES:  # counting can take a pass
        return repr(tensor)
    plain = tensor.detach().to("cpu")
    if is_dense(tensor.format):
        return f"{tensor!r}\n{plain.to_numpy()}"
    places = [str(tuple(place)) for place in plain.coords.T.tolist()]
    width = max(map(len, places))
    lines = (f"  {place:<{width}}  {value!s}" for place, value in zip(places, np.asarray(plain.values)))
    return "\n".join([repr(tensor), *lines])
