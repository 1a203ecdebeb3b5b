"""Tells that none of many dicts has changed, from one word of each.

Comparing their contents takes several misses in the cache for each item, once a model's weights have passed through it.
Up to Python 3.12, each change gives a dict a new version (PEP 509).
"""

from __future__ import annotations

import gc
import sys
from collections import OrderedDict
from collections.abc import Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np

_HAS_VERSIONS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
_VERSION_OFFSET = object.__basicsize__ + 8  # it follows the object's header and the count of items


def versioned(table: Any) -> dict[Any, Any] | None:
    """The dict whose version covers the table, if there is one. A class shows its own through a proxy."""
    if type(table) is MappingProxyType:
        (table,) = gc.get_referents(table)
    return table if _HAS_VERSIONS and type(table) in (dict, OrderedDict) else None


class DictVersions:
    """Those of some dicts that `versioned` gave, at one moment. It keeps the dicts alive."""

    def __init__(self, dicts: Sequence[dict[Any, Any]], is_copy: bool = False) -> None:
        self._dicts, first = dicts, min(map(id, dicts), default=0)
        self._places = np.array([(id(own) - first) // 8 for own in dicts], np.intp)
        memory = {"data": (first + _VERSION_OFFSET, True), "shape": (int(self._places.max(initial=0)) + 1,)}
        self._words = np.asarray(SimpleNamespace(__array_interface__=memory | {"typestr": "=u8", "version": 3}))
        self._versions = 0 if is_copy else self._words[self._places]

    def changed(self) -> list[int]:
        """The numbers of the dicts that may have changed since. In a copy, that is all of them."""
        numbers: list[int] = (self._words[self._places] != self._versions).nonzero()[0].tolist()
        return numbers

    def __reduce__(self) -> Any:
        return DictVersions, (self._dicts, True)
