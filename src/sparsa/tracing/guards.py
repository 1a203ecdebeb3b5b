"""Guards: a program serves a call only while what its function read from outside is as it was when traced."""

from __future__ import annotations

import operator
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.tensor import Tensor
from sparsa.storage.checksums import checksum
from sparsa.storage.values import Values, is_constant_array, memory_owner
from sparsa.tracing import pytrees
from sparsa.tracing.consumers import Site, running_site
from sparsa.tracing.references import MISSING, SCALARS, Binding, References
from sparsa.tracing.tracer import Tracer

_SMALL_BYTES = 1024  # an array so small may well be a setting that Python branches on, and is cheap to compare
_MODEST_BYTES = 1 << 20  # one of this size is checked for a change by the function itself, even if no operator gets it
_CONVERSIONS = frozenset({"float", "int", "complex", "round", "item", "tolist", "math"})


def _is_same(new: Any, old: Any) -> bool:
    is_equal = isinstance(old, SCALARS) and type(new) is type(old) and pytrees.static(new) == pytrees.static(old)
    return new is old or is_equal


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _are_same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and (all(map(operator.is_, new, old)) or all(map(_is_same, new, old)))


def arrays_in(value: Any) -> list[Any]:
    """The NumPy arrays that hold the contents of an array, a tensor or a SciPy matrix."""
    if isinstance(value, Tensor):
        values = value._values
        is_changeable = type(values) is Values and not values.is_constant
        return [values.stored if values.entries is None else values.entries] * is_changeable
    if not interop.is_scipy(value):
        return [] if is_constant_array(value) else [value]
    matrix = value.tocoo() if value.format in ("lil", "dok") else value
    indices = [getattr(matrix, name) for name in ("indptr", "indices", "offsets") if hasattr(matrix, name)]
    return [matrix.data, *indices, *getattr(matrix, "coords", ())]


def _bytes_in(value: Any) -> int:
    return sum(getattr(array, "nbytes", 0) for array in arrays_in(value))


def contents_of(value: Any) -> tuple[Any, ...]:
    """It changes whenever the contents do."""
    return value.shape, value.dtype, *map(checksum, arrays_in(value))


class Guard:
    """Called before each run of a program. `dependencies` are the arrays that Python computed with while tracing."""

    __slots__ = ("_arrays", "_bindings", "_containers", "_dependencies", "_empties", "is_broken")

    def __init__(self, bindings: Sequence[Binding], containers: Sequence[Any], dependencies: Sequence[Any]) -> None:
        found = [(read, key, read(key, MISSING)) for read, key, _ in bindings]
        self._bindings = [(read, key, value) for read, key, value in found if not _is_array(value)]
        # A function may name an array that it does not use, so the guard keeps none alive.
        self._arrays = [(read, key, weakref.ref(value)) for read, key, value in found if _is_array(value)]
        self._containers = [(container, _items(container)) for container in containers if container]
        self._empties = [container for container in containers if not container]  # as most tables of hooks are
        self._dependencies = [(weakref.ref(array), contents_of(array)) for array in dependencies]
        self.is_broken = False  # for good

    def holds(self) -> bool:
        for read, key, value in self._bindings:
            if read(key, MISSING) is not value and not _is_same(read(key, MISSING), value):
                return False
        for read, key, reference in self._arrays:
            if (array := reference()) is None or read(key, MISSING) is not array:
                return False
        for container, items in self._containers:
            if not _are_same(_items(container), items):
                return False
        for reference, contents in self._dependencies:
            self.is_broken = self.is_broken or (array := reference()) is None or contents_of(array) != contents
        return not (self.is_broken or any(self._empties))

    def may_hold_again(self) -> bool:
        """A switch, such as a module's mode, comes back. An old array does not, and its program keeps it alive."""
        changed = [value for read, key, value in self._bindings if read(key, MISSING) is not value]
        changed += [reference for read, key, reference in self._arrays if read(key, MISSING) is not reference()]
        for container, items in self._containers:
            present = set(map(id, _items(container)))
            changed += [item for item in items if id(item) not in present]
        return not self.is_broken and all(value is MISSING or isinstance(value, SCALARS) for value in changed)


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor) or interop.is_torch(value) or interop.is_scipy(value)


def _state_of(generator: Any) -> Any:
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


class Observer:
    """Watches one trace of the function that `root` holds, and then gives its guard.

    `numbers` collects the literals of a function's traces. In a retrace, which a change outside the function caused,
    any other literal is taken to have come from that change.
    """

    def __init__(self, root: Any, numbers: set[Any] | None = None, is_retrace: bool = False) -> None:
        self.references = references = References(root)
        self._numbers, self._is_retrace = set() if numbers is None else numbers, is_retrace
        self._bindings = [(binding, binding.read(binding.key, MISSING)) for binding in references.bindings.values()]
        self._containers = [(container, name, _items(container)) for container, name in references.containers.values()]
        self._arrays = [
            (value, name, contents_of(value))
            for value, name in references.arrays.values()
            if not interop.is_scipy(value) and _bytes_in(value) <= _MODEST_BYTES
        ]
        self._states = self.random_states()
        self._owners = {id(value): self._memories(value) for value, _ in references.arrays.values()}
        self._outside = set().union(*self._owners.values())
        self._given: set[int] = set()  # the memory of each array that an operator was given
        self._read: set[int] = set()  # and of each tensor whose values Python read
        self._sites: set[tuple[Site | None, str | None]] = set()  # where an operator got an array of some name
        self._has_computed = False  # whether Python made an operand, which it may have done from an array

    def random_states(self) -> list[Any]:
        if not self.references.has_users_code:
            return []
        legacy, generators = sys.modules.get("numpy.random"), self.references.generators
        return [random.getstate(), legacy and pickle.dumps(legacy.get_state()), *map(_state_of, generators)]

    @staticmethod
    def _memories(value: Any) -> set[int]:
        arrays = [] if interop.is_scipy(value) else arrays_in(value)
        held = [value._values] if isinstance(value, Tensor) else [value]
        return {*map(id, held), *(id(memory_owner(array)) for array in arrays if array is not None)}

    def is_outside(self, value: Any) -> bool:
        """Whether an array or a tensor lies in memory that the function names, and so did not make itself."""
        return not self._outside.isdisjoint(self._memories(value))

    def note_operand(self, value: Any) -> None:
        self._given |= self._memories(value)
        arrays = self.references.arrays
        if not self.is_outside(value):
            self._has_computed = True
        elif named := arrays.get(id(value)) or arrays.get(id(getattr(value, "base", None))):
            self._sites.add((running_site(self.references.uses.codes), named[1]))

    def note_number(self, number: Any) -> None:
        """NumPy gives its own scalars, so a Python number can come from an array only through a conversion."""
        uses = self.references.uses
        if id(number) not in self.references.floats and number not in uses.numbers:
            if isinstance(number, np.generic) or not _CONVERSIONS.isdisjoint(uses.variables | uses.attributes):
                self._has_computed = True

    def note_read(self, tensor: Tensor) -> None:
        self._read |= self._memories(tensor)

    def may_change(self, number: Any, is_named: bool) -> bool:
        """Whether to pass a number by value, so that another one in its place needs no compiling."""
        if isinstance(number, bool) or not number or not self.references.has_users_code:
            return False
        if not self._is_retrace:
            self._numbers.add(number)
        self._has_computed |= not is_named and number not in self.references.uses.numbers
        return is_named or number not in self._numbers

    def _is_dependency(self, value: Any, name: str | None) -> bool:
        """Whether Python may have computed with an array's contents, as in `w * 2`, before an operator saw them.

        A sparse tensor tells when its values are read. For an array, every expression that takes it and did not hand
        it to an operator may have computed any operand that Python made.
        """
        memories, arrays = self._owners[id(value)], arrays_in(value)
        if not arrays or not self._read.isdisjoint(memories):
            return bool(arrays)
        if isinstance(value, Tensor) and not value._pattern.is_array:
            return False
        consumers = self.references.consumers(value)
        if is_given := not self._given.isdisjoint(memories):
            consumers = [other for other in consumers if not other.site or (other.site, name) not in self._sites]
        is_setting = not is_given and isinstance(value, np.ndarray) and value.nbytes <= _SMALL_BYTES
        return any(self._has_computed or is_setting or consumer.inspects for consumer in consumers)

    def guard(self, is_repeatable: bool, settings: Sequence[Callable[[], Any]]) -> Guard | None:
        """`settings` give further values that must stay as they are.

        What the function itself changed is not watched. If it also reads that, its next run would differ, and so it is
        traced for every call. A count of traces, or a traced value that it leaves in an attribute, is no such change.
        """
        references, loads = self.references, self.references.uses.loads
        bindings = [Binding(lambda setting, _: setting(), setting, "") for setting in settings]
        containers, changes = [], list[tuple[str | None, Sequence[Any]]]()
        for binding, before in self._bindings:
            if _is_same(after := binding.read(binding.key, MISSING), before):
                bindings.append(binding)
            else:
                changes.append((binding.name, [after]))
        for container, name, items in self._containers:
            if _are_same(_items(container), items):
                containers.append(container)
            else:
                changes.append((name, _items(container)))
        changes += [(name, ()) for array, name, contents in self._arrays if contents_of(array) != contents]
        is_broken = (
            not is_repeatable
            or any(name and loads[name] > 1 and not any(isinstance(v, Tracer) for v in new) for name, new in changes)
            or (references.has_iterator and "next" in references.uses.variables)
            or self._states != self.random_states()
        )
        dependencies = [value for value, name in references.arrays.values() if self._is_dependency(value, name)]
        if not (bindings or containers or dependencies or is_broken):
            return None
        guard = Guard(bindings, containers, dependencies)
        guard.is_broken = is_broken
        return guard
