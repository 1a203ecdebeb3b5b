"""`jit`: traces a function, fuses it and compiles it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import PyTree
from sparsa.compiler.explanation import Explanation
from sparsa.dispatch.dispatcher import call, explain_call
from sparsa.dispatch.programs import Programs
from sparsa.errors import SparsaTypeError
from sparsa.storage.checks import checked_integer
from sparsa.tracing import pytrees
from sparsa.tracing.nesting import nested
from sparsa.tracing.trace import CURRENT, Trace
from sparsa.tracing.tracer import Tracer

_LEAF_TYPES = frozenset({np.ndarray, Tensor, int, float})


def numbers_of(numbers: Any, what: str) -> tuple[int, ...]:
    return tuple(checked_integer(number, what) for number in (numbers if np.iterable(numbers) else (numbers,)))


class Jitted:
    """A compiled function. Call it as the original."""

    def __init__(self, function: Callable[..., Any], static_argnums: Sequence[int]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._static = function, frozenset(static_argnums)
        self._on_leaves = nested("jit")(lambda trace, *arguments: function(*arguments))
        self._programs = Programs(self._on_leaves)
        self._leaf_names: dict[pytrees.Shape, list[str]] = {}  # making them costs more than a small program
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            parameters = {}.values()
        self._names = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        self._static_names = {
            self._names[number] for number in self._static if -len(self._names) <= number < len(self._names)
        }

    def __call__(self, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        if (entry := self._programs.latest) and not keywords and CURRENT.get() is None:
            if (result := entry(*arguments)) is not None:
                return result
        if _LEAF_TYPES.issuperset(map(type, arguments)) and not (keywords or self._static):
            return call(self._on_leaves, (), arguments, self._names, self._programs)
        if keywords or self._static:
            return call(_on_trees, *self._flatten(arguments, keywords), self._programs)
        leaves: list[Any] = []
        shapes = tuple([pytrees.flatten(argument, leaves) for argument in arguments])
        if (names := self._leaf_names.get(shapes)) is None:
            names = self._leaf_names[shapes] = self._flatten(arguments, keywords)[2]
        return call(_on_trees, (self._function, shapes, ()), leaves, names, self._programs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> Any:
        module = inspect.getmodule(self._function)
        is_decorated = getattr(module, getattr(self, "__qualname__", ""), None) is self
        return self.__qualname__ if is_decorated else (jit, (self._function, tuple(self._static)))  # type: ignore[attr-defined]

    def _flatten(
        self, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], list[Any], list[str]]:
        leaves: list[Any] = []
        names: list[str] = []
        labels = [*self._names[: len(arguments)], *(f"operand{n}" for n in range(len(self._names), len(arguments)))]
        shapes = [
            pytrees.static(value)
            if number in self._static or name in self._static_names
            else pytrees.flatten(value, leaves, names, name)
            for number, name, value in [
                *zip(range(len(arguments)), labels, arguments),
                *((None, *item) for item in keywords.items()),
            ]
        ]
        return (self._function, tuple(shapes), tuple(keywords)), leaves, names

    def explain(self, *arguments: PyTree, target: str | None = None, **keywords: PyTree) -> Explanation:
        """The formats, conversions, schedules and loops that these arguments get, and the code.

        Parameters
        ----------
        *arguments, **keywords
            Those of a call. Nothing runs.
        target
            An LLVM CPU name, such as "cascadelake" or "neoverse-n1", which needs no such hardware.

        Returns
        -------
        Explanation
        """
        return explain_call(_on_trees, *self._flatten(arguments, keywords), target)

    def _as_call(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
        """The operator, its static arguments, its operands and their names."""
        return _on_trees, *self._flatten(arguments, keywords)


@nested("jit")
def _on_trees(
    trace: Trace,
    function: Callable[..., Any],
    shapes: Sequence[pytrees.Shape],
    keywords: Sequence[str],
    *leaves: Tracer,
) -> Any:
    remaining = iter(leaves)
    values = [pytrees.unflatten(shape, remaining) for shape in shapes]
    positional = len(values) - len(keywords)
    return function(*values[:positional], **dict(zip(keywords, values[positional:])))


def jit(f: Callable[..., PyTree] | None = None, static_argnums: int | Sequence[int] = ()) -> Any:
    """Traces `f`, fuses its operators and compiles it, once for each combination of types and formats.

    Arguments and results may be nested tuples, lists and dicts. Sizes, patterns and numbers may change from call to
    call without recompiling. Python bools, strings and None are static: `f` is traced again for each of their values.

    Parameters
    ----------
    f
        A function of Sparsa's operators, which is called with tracers. Without it, `jit` gives a decorator.
    static_argnums
        The positions of more arguments that are static. Their values must be hashable.

    Returns
    -------
    callable
        Call it as `f`. Its `explain` shows the kernels that some arguments get.

    Examples
    --------
    >>> A = sa.asarray([[1.0, 0, 2], [0, 3, 0]], "csr")
    >>> layer = sa.jit(lambda A, x, bias: sa.relu(A @ x + bias))
    >>> layer(A, np.array([1.0, 2, 3]), -6.5)
    array([0.5, 0. ])
    """
    if f is None:
        return functools.partial(jit, static_argnums=static_argnums)
    if not callable(f):
        raise SparsaTypeError(f"jit takes a function, not {type(f).__name__}")
    return Jitted(f, numbers_of(static_argnums, "static_argnums"))


def run_traced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function on traced arguments. It is traced anew each time, since what it captures may change."""
    leaves: list[Any] = []
    shapes = tuple(pytrees.flatten(argument, leaves) for argument in arguments)
    return call(_on_trees, (function, shapes, ()), leaves, (), Programs())
