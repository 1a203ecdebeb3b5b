"""`Optimizer`: everything about a step but its rule."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from sparsa.array import interop
from sparsa.array.type_aliases import ArrayResult, PyTree, TensorLike
from sparsa.backends.cpu.runtime.forking import lock_held_across_forks
from sparsa.compiler.formats.levels import Array
from sparsa.compiler.notation.promotion import accumulator_dtype
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.io.file_errors import file_error
from sparsa.io.kinds import file_name
from sparsa.optim import checkpoints
from sparsa.optim.finishing import Debts, to_the_end
from sparsa.optim.gradients import checked_limit
from sparsa.optim.groups import Group, check_parameters
from sparsa.optim.hyperparameters import is_variable, numbers_of, plain_option, require_at_least
from sparsa.optim.lagging_table import half_loaded
from sparsa.optim.parameter import Parameter
from sparsa.optim.rule_tracing import Derivation, PerRow, derive
from sparsa.optim.state import State
from sparsa.optim.step import Step, step_arguments, take_step
from sparsa.optim.step_programs import from_gradients
from sparsa.optim.table_layout import STEPS
from sparsa.storage.checks import checked_integer
from sparsa.tracing.trace import CURRENT

Path = str | os.PathLike[str]


class Optimizer:
    """The base of the optimizers. A subclass gives its rule as array code, in `initial_state` and `update`.

    The compiler derives the dense kernel, the row-sparse kernel and the catch-up of skipped rows from that rule.

    Parameters
    ----------
    params
        Parameters, or groups of them: dicts with `"params"`, and any options that differ from `defaults`.
    defaults
        The rule's options by name, which must include `"lr"`.
    lazy
        If True, a row that has no gradient stands still. Otherwise a row-sparse step gives the dense step's numbers.
    state_folder
        If given, the state lives in memory-mapped files there, which vanish with the optimizer.

    Examples
    --------
    >>> class SignSGD(sa.optim.Optimizer):
    ...     def update(self, weight, gradient, state, options, step):
    ...         return weight - options.lr * sa.sign(gradient), {}
    >>> w = sa.Parameter(np.ones(2))
    >>> SignSGD([w], {"lr": 0.5}).step([np.array([3.0, -4])])
    >>> w.to_numpy()
    array([0.5, 1.5])
    """

    _optional_state: ClassVar[tuple[str, ...]] = ()  # pieces that start as zero, and are kept while their option is off
    _counts_from_state: ClassVar[bool] = False  # whether `update` gets step 1 at the first step that has state

    def __init__(
        self,
        params: Iterable[Parameter | Mapping[str, Any]],
        defaults: Mapping[str, Any],
        lazy: bool = False,
        state_folder: Path | None = None,
    ) -> None:
        if isinstance(params, Parameter | np.ndarray | Mapping) or not np.iterable(params):
            raise SparsaTypeError(f"params must be a list of parameters or of groups, not a {type(params).__name__}")
        if "lr" not in defaults or {"step", "params", "name"} & set(defaults):
            raise SparsaValueError("an optimizer's options must include lr, and cannot be called step, params or name")
        self.defaults = {**defaults, "lazy": lazy}
        self._folder = None if state_folder is None else _checked_folder(state_folder)
        self._groups: list[Group] = []
        self._lock = lock_held_across_forks()
        self._is_half_loaded = False
        Debts(self, self._groups, self._lock)
        listed: list[Any] = list(params)
        if not listed:
            raise SparsaValueError("an optimizer needs at least one parameter")
        for group in listed if all(isinstance(item, Mapping) for item in listed) else [{"params": listed}]:
            self.add_param_group(group)

    def initial_state(self, options: Any) -> Mapping[str, float | PerRow]:
        """The pieces of state that the rule keeps. A subclass overrides it; by default there are none.

        Parameters
        ----------
        options
            It has an attribute for each of a group's options.

        Returns
        -------
        mapping
            For each name, the number that every element starts as, or a `PerRow`.
        """
        return {}

    def update(
        self, weight: ArrayResult, gradient: ArrayResult, state: dict[str, ArrayResult], options: Any, step: ArrayResult
    ) -> tuple[ArrayResult, Mapping[str, ArrayResult]]:
        """One step for some rows, as array code. A subclass must define it.

        It may use elementwise operators, and reductions with `axis=1, keepdims=True`.

        Parameters
        ----------
        weight, gradient
            Tracers of shape rows x width.
        state
            The pieces that `initial_state` names, in that shape; a `PerRow` piece is rows x 1.
        options
            It has an attribute for each option. `if options.name:` tells whether one is zero.
        step
            The number of this step, counting from one.

        Returns
        -------
        tuple
            The new weights, and a dict of the state that changed.
        """
        raise SparsaTypeError(f"{type(self).__name__} has no rule: a subclass of Optimizer must define update")

    def check_options(self, options: Any) -> None:
        """Raises if a group's options are not allowed. It is called again whenever they change.

        Parameters
        ----------
        options
            It has an attribute for each of the group's options.
        """

    def _mended(self, options: Mapping[str, Any], piece: Callable[[str], Array]) -> Mapping[str, Array]:
        """For state that no step of this rule made: the pieces to replace, to keep what `update` takes for granted."""
        return {}

    @property
    def _members(self) -> Sequence[Optimizer]:
        """The optimizers whose rules the groups follow: this one, unless it combines others."""
        return (self,)

    def _name(self) -> str:
        return " + ".join(type(member).__name__ for member in self._members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's parameters and options. An option that is assigned takes effect at the next step."""
        return [group.public for group in self._groups]

    @property
    def params(self) -> list[Parameter]:
        """The parameters of all the groups, in the order that `step` takes their gradients."""
        return [parameter for group in self._groups for parameter in group.parameters]

    @property
    def lr(self) -> float:
        """The first group's learning rate. Assigning to it sets that of every group."""
        return float(self._groups[0].public["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        value = plain_option("lr", value)
        require_at_least(0, SimpleNamespace(lr=value), "lr")
        for group in self._groups:
            group.public["lr"] = value

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Adds a group of parameters with options of their own.

        Parameters
        ----------
        group
            A dict with `"params"`, and any options that differ from the defaults.
        """
        if not isinstance(group, Mapping) or "params" not in group:
            raise SparsaTypeError('a group of parameters is a dict with the key "params"')
        if not (isinstance(given := group["params"], Parameter | np.ndarray) or np.iterable(given)):
            raise SparsaTypeError(f'a group\'s "params" is a parameter or a list of them, not {type(given).__name__}')
        parameters = [given] if isinstance(given, Parameter | np.ndarray) else list(given)
        check_parameters(parameters, self.params)
        added = Group({"params": parameters, **self.defaults, **{k: v for k, v in group.items() if k != "params"}})
        with self._lock:
            self._refresh(added)
            self._groups.append(added)
            for parameter in added.parameters:
                parameter._optimizers.add(self)

    def _checked(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if stray := next(
            (name for name in given if name not in self.defaults and name not in ("params", "name")), None
        ):
            raise SparsaValueError(f"{type(self).__name__} has no option {stray!r}; it has {', '.join(self.defaults)}")
        options = {name: plain_option(name, given.get(name, default)) for name, default in self.defaults.items()}
        options["lazy"] = bool(options["lazy"])
        require_at_least(0, namespace := SimpleNamespace(**options), "lr")
        self.check_options(namespace)
        return options

    def _new_states(
        self, parameters: Sequence[Parameter], options: Mapping[str, Any], existing: Sequence[Mapping[str, Any]]
    ) -> list[State]:
        """Each parameter's `existing` pieces keep the number that they began as, which untouched rows stand for."""
        needed, states = self.initial_state(SimpleNamespace(**options)), []
        rules: dict[Any, Derivation] = {}
        for parameter, began in zip(parameters, existing):
            initial, dtype = dict(needed), accumulator_dtype(parameter.dtype)
            for name, value in began.items():
                is_alike = name in needed and isinstance(needed[name], PerRow) == isinstance(value, PerRow)
                if is_alike or (name in self._optional_state and name not in needed):
                    initial[name] = value
            if (key := (dtype, repr(initial))) not in rules:
                rules[key] = derive(type(self).__name__, self.update, initial, options, dtype)
            states.append(State(parameter, rules[key], options["lazy"], self._folder))
        return states

    def _carried_over(self, old: Sequence[State], options: Mapping[str, Any], added: Sequence[str] = ()) -> list[State]:
        """The same state under the rule for these options. An optional piece that no step has filled is dropped."""
        existing = [
            {name: value for name, value in s.initial.items() if s.clock[STEPS] or name not in self._optional_state}
            | dict.fromkeys(added, 0.0)
            for s in old
        ]
        states = self._new_states([state.parameter for state in old], options, existing)
        for new, state in zip(states, old):
            new.take_over(state, functools.partial(self._mended, options), self._counts_from_state)
        return states

    def _refresh(self, group: Group, states: list[State] | None = None) -> None:
        """Takes in the group's options. If they call for another rule, the state moves over to it."""
        held = group.public.get("params", ())
        if len(held) != len(group.parameters) or any(a is not b for a, b in zip(held, group.parameters)):
            raise SparsaValueError("a group's parameters cannot be changed; use add_param_group")
        options = self._checked(group.public)
        numbers = numbers_of(options)
        structure = [... if is_variable(name, value) else value for name, value in numbers.items()]
        if states is None and group.structure is None:
            states = self._new_states(group.parameters, options, [{}] * len(group.parameters))
        elif states is None and structure != group.structure:
            states = self._carried_over(group.states, options)
        # Until the end, the group counts as changed, so that a refresh that is cut short is done again.
        group.states, group.structure, group.seen = group.states if states is None else states, structure, []
        for state in group.states:
            state.set_options(numbers)
            state.make_current()
        group.public.update(
            (name, options[name]) for name, value in group.public.items() if type(value) is list and name in options
        )
        group.options, group.seen = options, [*group.public.values()]

    def _states(self) -> list[State]:
        if CURRENT.get():
            raise SparsaTypeError("an optimizer cannot be used in a traced function; minimize compiles a whole step")
        if self._is_half_loaded:
            raise half_loaded()
        for group in self._groups:
            for parameter in group.parameters:
                if parameter._is_half_loaded:
                    raise half_loaded()
            if group.may_have_changed():
                self._refresh(group)
        return [state for group in self._groups for state in group.states]

    def step(self, grads: Sequence[TensorLike | None]) -> None:
        """Updates the parameters in place, from their gradients.

        Parameters
        ----------
        grads
            A list with one gradient for each of `params`: dense, `row_sparse`, or None to skip it.
        """
        with self._lock:
            states = self._states()
            if not isinstance(grads, list | tuple):
                raise SparsaTypeError(f"step takes a list of gradients, one a parameter, not a {type(grads).__name__}")
            if len(grads) != len(states):
                raise SparsaValueError(f"there are {len(states)} parameters, and {len(grads)} gradients were given")
            numbers = tuple([number for number, gradient in enumerate(grads) if gradient is not None])
            members, arguments = step_arguments(stepped := [states[number] for number in numbers])
            arguments += [g._whole() if isinstance(g, Parameter) else g for g in grads if g is not None]
            if numbers:
                take_step(stepped, from_gradients, (members, numbers), arguments)

    def minimize(self, loss: Callable[..., PyTree], has_aux: bool = False, max_norm: float | None = None) -> Step:
        """Compiles a loss, its gradient and the update into one training step.

        Parameters
        ----------
        loss
            `loss(*params, *batch)` returns a real scalar.
        has_aux
            Whether `loss` returns a pair, whose second item is passed through.
        max_norm
            If given, the gradients are first scaled as by `clip_by_norm`.

        Returns
        -------
        Step
            `step(*batch)` updates the parameters, and returns what `loss` did before the update.

        Examples
        --------
        >>> w = sa.Parameter(np.ones(2))
        >>> step = sa.optim.SGD([w], lr=0.25).minimize(lambda w, y: sa.sum((w - y) ** 2))
        >>> [float(step(np.array([3.0, 1]))) for _ in range(3)]
        [4.0, 1.0, 0.25]
        """
        if not callable(loss):
            raise SparsaTypeError(f"minimize takes a function, not {type(loss).__name__}")
        return Step(self, loss, bool(has_aux), None if max_norm is None else checked_limit("max_norm", max_norm))

    def flush(self) -> None:
        """Brings every row up to date, so that the arrays that the parameters share can be read and written."""
        with self._lock:
            for parameter in self.params:
                parameter._require_loaded()
                parameter._settle()
                parameter._shared.write_back()

    def _state_of(self, parameter: Parameter) -> State:
        state = next((state for state in self._states() if state.parameter is parameter), None)
        if state is None:
            raise SparsaValueError(f"{parameter!r} is not one of this optimizer's parameters")
        state.make_current()
        return state

    def get_state(self, parameter: Parameter, rows: TensorLike | slice | None = None) -> dict[str, Any]:
        """Up-to-date copies of a parameter's state.

        Parameters
        ----------
        parameter
            One of `params`.
        rows
            The rows to read; by default all.

        Returns
        -------
        dict
            Each piece of state by name, and the `"step"` count.
        """
        with self._lock:
            state = self._state_of(parameter)
            ids = np.ascontiguousarray(parameter._rows(slice(None) if rows is None else rows).reshape(-1))
            numbers = tuple(range(1, len(state.rule.variables)))
            arrays = parameter._read(ids, state.layout, state.arrays, numbers) if numbers else []
            pieces = {
                piece.name: a.reshape(()) if parameter._is_scalar else a for piece, a in zip(state.pieces, arrays)
            }
            return {"step": state.steps, **pieces}

    def set_state(self, parameter: Parameter, state: Mapping[str, Any], rows: TensorLike | slice | None = None) -> None:
        """Replaces some or all of a parameter's state.

        Parameters
        ----------
        parameter
            One of `params`.
        state
            The pieces to replace, in the form that `get_state` gives.
        rows
            The rows to write; by default all.
        """
        if not isinstance(state, Mapping):
            raise SparsaTypeError(f"state must be a dict such as get_state gives, not {type(state).__name__}")
        with self._lock:
            own = self._state_of(parameter)
            ids = parameter._rows(slice(None) if rows is None else rows).reshape(-1)
            group = next(group for group in self._groups if own in group.states)
            added = [name for name in self._optional_state if name in state and name not in own.initial]
            are_per_row = {piece.name: piece.per_row for piece in own.pieces} | dict.fromkeys(added, False)
            names, arrays = list(are_per_row), {}
            for name in (name for name in state if name != "step"):
                if name not in names:
                    raise SparsaValueError(f"there is no state called {name!r}; there is {', '.join(['step', *names])}")
                array, per_row = interop.value_array(state[name], name, own.rule.dtype), are_per_row[name]
                shape = () if parameter._is_scalar else (len(ids), *(() if per_row else parameter.shape[1:]))
                if array.shape != shape:
                    raise SparsaValueError(f"{name} has shape {array.shape}, and must have {shape}")
                arrays[name] = array.reshape(len(ids), 1 if per_row else own.width)
            steps = interop.from_dense_torch(state.get("step", own.steps))
            steps = (
                int(steps) if np.ndim(steps) == 0 and np.asarray(steps).dtype.kind == "f" and steps % 1 == 0 else steps
            )
            if not 0 <= (steps := checked_integer(steps, "step")) < 2**62:
                raise SparsaValueError(f"step must be a count, not {steps}")
            parameter._catch_up(ids)
            new = self._carried_over([own], group.options, added)[0] if added else own
            states = [new if other is own else other for other in group.states]

            def replace() -> None:
                if added:
                    self._refresh(group, states)
                if arrays or "step" in state:
                    new.clock[STEPS], new.earlier_steps = steps, 0
                for name, array in arrays.items():
                    new.store([*new.initial].index(name), ids, array)
                if arrays:
                    new.mend(ids, functools.partial(self._mended, group.options))

            to_the_end(replace)

    def save(self, path: Path, metadata: Mapping[str, Any] | None = None) -> None:
        """Writes the parameters, the options and all state to one file, which appears whole or not at all.

        Saving changes nothing in the run.

        Parameters
        ----------
        path
            The file.
        metadata
            Kept with the checkpoint. Its values are NumPy arrays, or anything that JSON holds.
        """
        with self._lock:
            for state in self._states():
                state.make_current()
            groups = [(group.options, group.states) for group in self._groups]
            checkpoints.write(path, self._name(), groups, {} if metadata is None else metadata)

    def load(self, path: Path) -> dict[str, Any]:
        """Restores in place what `save` wrote. A file that does not fit changes nothing.

        If it is cut short once it has begun to change them, the optimizer and its parameters refuse all use until a
        `load` completes.

        Parameters
        ----------
        path
            A checkpoint of the same class of optimizer, with the same groups, shapes and dtypes.

        Returns
        -------
        dict
            The checkpoint's metadata.
        """
        if CURRENT.get():
            raise SparsaTypeError("an optimizer cannot load in a traced function")
        with self._lock, checkpoints.Checkpoint.open(path) as checkpoint:
            parameters = [group.parameters for group in self._groups]
            saved = checkpoint.options_for(self._name(), parameters)
            owners = [member for member in self._members for _ in member._groups]
            with checkpoint.blamed():
                options = [owner._checked(own) for owner, own in zip(owners, saved)]
            states = list(map(Optimizer._new_states, owners, parameters, options, checkpoint.initial_states()))
            metadata, flat = checkpoint.metadata(), list(itertools.chain(*states))
            checkpoint.verify(flat)
            own_states = {id(state) for group in self._groups for state in group.states}
            for parameter in self.params:  # or another optimizer would later apply what it owes to the loaded rows
                trainer = parameter._trainer
                if not (trainer is None or id(trainer) in own_states or parameter._is_half_loaded):
                    trainer.release()
            for owner in owners:
                owner._is_half_loaded = True
            for parameter in self.params:
                parameter._set_half_loaded(True)
            for group, own in zip(self._groups, options):
                group.public.update(own)
                group.states = []  # so that the old state and the new are never in memory together
            checkpoint.restore(flat)
            for owner, group, restored in zip(owners, self._groups, states):
                owner._refresh(group, restored)
            for parameter in self.params:
                parameter._set_half_loaded(False)
                if parameter._lazy_init is not None and parameter.device != "cpu":
                    parameter._settle()
                parameter._protect_shared_memory()
            for owner in owners:
                owner._is_half_loaded = False
            return metadata

    def __reduce__(self) -> Any:
        raise SparsaTypeError("an optimizer cannot be pickled or copied; use its save and load")

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={self._groups[0].public.get(name)!r}" for name in self.defaults)
        return f"{type(self).__name__}({len(self.params)} parameters in {len(self._groups)} groups, {options})"


def _checked_folder(folder: Any) -> str:
    """Small state stays in memory, so a bad folder would otherwise go unnoticed until a table is large."""
    if not isinstance(folder, str | bytes | os.PathLike):
        raise SparsaTypeError(f"state_folder is a string or a Path, not {type(folder).__name__}")
    try:
        os.scandir(name := file_name(folder)).close()
    except OSError as error:
        raise file_error("keep the optimizer's state in", name, error) from None
    return name
