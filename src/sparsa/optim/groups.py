"""A group of parameters that share their options."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.optim.parameter import Parameter
from sparsa.optim.sharing import shares_memory
from sparsa.optim.state import State

# An option of another type, such as an array, may change in place. The only list is that of the parameters.
_FIXED = frozenset({float, int, bool, str, tuple, list, type(None), np.float32, np.float64})


class Group:
    """`public` is the dict that the user may change; `options` are its checked options as of the last look."""

    def __init__(self, public: dict[str, Any]) -> None:
        self.public, self.parameters = public, list(public["params"])
        self.options: dict[str, Any] = {}
        self.structure: object = None
        self.seen: list[Any] = []
        self.states: list[State] = []

    def may_have_changed(self) -> bool:
        values = self.public.values()
        return len(values) != len(self.seen) or any(
            new is not old or type(new) not in _FIXED for new, old in zip(values, self.seen)
        )


def check_parameters(added: Sequence[Any], others: Sequence[Parameter]) -> None:
    for number, parameter in enumerate(added):
        if not isinstance(parameter, Parameter):
            raise SparsaTypeError(f"an optimizer trains Parameters, not a {type(parameter).__name__}; wrap it in one")
        if parameter.device == "cpu" and not parameter._weights.flags.writeable:
            raise SparsaValueError(f"{parameter!r} cannot be trained, since its array is read-only")
        if any(
            other is parameter or shares_memory(other._weights, parameter._weights)
            for other in (*others, *added[:number])
        ):
            raise SparsaValueError(f"{parameter!r} is given twice, or shares its memory with another parameter")
