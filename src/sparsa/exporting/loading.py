"""`load`: a file's function, as a callable."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsa.array import interop
from sparsa.array.operands import NUMBER_TYPES, add_value
from sparsa.array.tensor import Tensor
from sparsa.array.type_aliases import PyTree
from sparsa.dispatch.dispatcher import call
from sparsa.dispatch.programs import Programs
from sparsa.errors import CompilerError, SparsaError, SparsaTypeError, SparsaValueError
from sparsa.exporting import schema
from sparsa.exporting.container import read_container
from sparsa.exporting.machine_code import LoadedPlan, load_code, run_plans
from sparsa.exporting.replay import StoredProgram, replay
from sparsa.exporting.signature import as_input
from sparsa.exporting.stored_sizes import MISFIT
from sparsa.io.kinds import FilePath, file_name
from sparsa.storage.values import Values
from sparsa.tracing import pytrees
from sparsa.tracing.trace import CURRENT


class Exported:
    """A function from a file. Call it with arguments like those of the example; printing it shows their types."""

    def __init__(self, name: str, stored: StoredProgram, plans: Sequence[LoadedPlan] = ()) -> None:
        self._name, self._stored, self._plans = name, stored, plans
        self._programs, self._names = Programs(), [own.name for own in stored.inputs]

    def __repr__(self) -> str:
        return f"Exported({', '.join(map(str, self._stored.inputs))})"

    def __reduce__(self) -> Any:
        raise SparsaTypeError("a loaded function cannot be pickled or copied; load its file again")

    def __call__(self, /, *arguments: PyTree, **keywords: PyTree) -> PyTree:
        stored, sizes = self._stored, dict[str, tuple[int, str]]()
        leaves = [*stored.parameters.leaves(arguments, keywords)]
        inputs = [own.accept(leaf, sizes) for own, leaf in zip(stored.inputs, leaves)]
        outputs = self._run_plans(inputs) if self._plans and CURRENT.get() is None else None
        return pytrees.unflatten(stored.results, iter(self._compile_and_run(inputs) if outputs is None else outputs))

    def _run_plans(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """None for what the file's code does not take, such as a call that needs a gradient."""
        flat, patterns, is_torch = list[Any](), list[Any](), False
        for own, value in zip(self._stored.inputs, inputs):
            if interop.is_torch(value):
                if interop.wants_gradient(value) or interop.recorder() or value.device.type != "cpu":
                    return None
                is_torch = True
            elif type(value) is Tensor and type(value._values) is Values:
                if own.format and value._pattern.format != own.format:
                    return None
            elif type(value) is not np.ndarray and type(value) not in NUMBER_TYPES:
                return None
            add_value(as_input(value, own.name, patterns), flat, patterns)
        outputs = run_plans(self._plans, flat)
        return [interop.to_dense_torch(np.asarray(own)) for own in outputs] if is_torch and outputs else outputs

    def _compile_and_run(self, inputs: Sequence[Any]) -> Any:
        try:
            return call(replay, (self._stored,), inputs, self._names, self._programs)
        except schema.MALFORMED as error:
            if isinstance(error, CompilerError) and "refused" in str(error):  # even the code made for this call
                raise SparsaValueError(f"{MISFIT}, by a count that only running it showed") from None
            if isinstance(error, SparsaError):
                raise
            raise CompilerError(f"the program in {self._name} cannot be compiled: {error!r:.200}") from error


def read_program(name: str, is_trusted: bool = False) -> tuple[StoredProgram, list[LoadedPlan]]:
    text, arrays = read_container(name)
    with schema.reading(name):
        description = json.loads(text)
        stored = StoredProgram(description, arrays, is_trusted)
        if is_trusted and (plans := load_code(description["code"], arrays)):
            return stored, plans
        stored.check()
    return stored, []


def load(path: FilePath, trusted: bool = False) -> Exported:
    """Gives back a function that `export` wrote. Its constants are mapped from the file, and not copied.

    Parameters
    ----------
    path
        The file. While the function lives, it may be deleted or exported over, but not changed in place.
    trusted
        By default no code from the file runs: its program is checked, and compiled at the first call or found in the
        cache. With True, the file's machine code runs if it is for this release and this processor, so that nothing
        compiles. Say so only of a file that you would run as a program.

    Returns
    -------
    Exported
        Call it as the original.

    Raises
    ------
    ValueError
        If the file is cut off, damaged, or from a later release.

    Examples
    --------
    >>> sa.export(lambda x: 2 * x, np.zeros(5), path="double.sparsa")
    >>> double = sa.load("double.sparsa", trusted=True)
    >>> double
    Exported(x: float64[n0])
    >>> double(np.array([1.0, 2]))
    array([2., 4.])
    """
    if not isinstance(trusted, bool | np.bool_):
        raise SparsaTypeError(f"trusted must be True or False, not {trusted!r}")
    name = file_name(path)
    return Exported(name, *read_program(name, bool(trusted)))
