"""Keras's optimizers, but with exact row-sparse steps for the tables of Sparsa's layers.

Keras itself is shown only the other variables, so it neither keeps dense state for a table nor steps it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import keras
import numpy as np
import torch

import sparsa as sa
from sparsa import heuristics
from sparsa.errors import SparsaValueError
from sparsa.keras import keras_rules
from sparsa.keras.layers import is_table
from sparsa.optim.finishing import to_the_end
from sparsa.torch.sparse_gradients import coalesced
from sparsa.torch.stepping import Stepper
from sparsa.torch.tables import link_of

_PREFIX = "sparsa_table"


class _Tables:
    """Out of sight of Keras, which takes any variable in an attribute for the optimizer's own."""

    def __init__(self) -> None:
        self.everything: list[Any] = []
        self.variables: list[Any] = []
        self.steppers: dict[int, Stepper] = {}
        self.excluded: tuple[list[Any], list[str]] = [], []  # from weight decay: variables, and patterns of names


class _RowSparse(keras.optimizers.Optimizer):  # type: ignore[misc]
    _rule: ClassVar[type[sa.optim.Optimizer]]
    _rule_options: ClassVar[tuple[str, ...]]

    def __init__(self, *arguments: Any, lazy: bool = False, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.lazy, self._tables = bool(lazy), _Tables()
        for name in ("use_ema", "gradient_accumulation_steps"):
            if getattr(self, name):
                raise SparsaValueError(f"{name} would touch every row of a table; use Keras's own optimizer for it")

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        self._tables.everything, self._tables.variables = list(variables), [v for v in variables if is_table(v)]
        super().build([variable for variable in variables if not is_table(variable)])
        for variable in self._tables.variables:
            link_of(variable.value).holders.add(self)

    def _options(self, variable: Any) -> dict[str, Any]:
        is_decayed = self.weight_decay and not self._is_excluded(variable)
        own = {name: getattr(self, name) for name in self._rule_options}
        rate = float(keras.ops.convert_to_numpy(self.learning_rate))
        return {**own, "lr": rate, "weight_decay": self.weight_decay if is_decayed else 0, "lazy": self.lazy}

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        super().exclude_from_weight_decay(var_list, var_names)
        self._tables.excluded = list(var_list or ()), list(var_names or ())

    def _is_excluded(self, variable: Any) -> bool:
        variables, patterns = self._tables.excluded
        return any(variable is other for other in variables) or any(re.search(p, variable.name) for p in patterns)

    def _new_stepper(self, variable: Any) -> Stepper:
        options = self._options(variable)
        return Stepper(variable.value, functools.partial(self._rule, defaults=options), options, is_sparse=True)

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> None:
        if trainable_variables is not None:
            self.build(trainable_variables)
        variables = self._tables.everything if trainable_variables is None else trainable_variables
        if len(grads) != len(variables):
            raise SparsaValueError(f"there are {len(variables)} variables, and {len(grads)} gradients were given")
        numbers = {id(variable): number for number, variable in enumerate(self._tables.variables)}
        if stray := [v.path for v in variables if is_table(v) and id(v) not in numbers]:
            raise SparsaValueError(f"the optimizer was built without {stray[0]}; compile the model with a new one")
        with torch.no_grad():
            gradients = self._clipped(grads, variables)
            for gradient, variable in zip(gradients, variables):
                if is_table(variable) and gradient is not None:
                    if (number := numbers[id(variable)]) not in self._tables.steppers:
                        self._tables.steppers[number] = self._new_stepper(variable)
                    self._tables.steppers[number].step(gradient, self._options(variable))
        others = [(gradient, variable) for gradient, variable in zip(gradients, variables) if not is_table(variable)]
        if any(gradient is not None for gradient, _ in others):
            super().apply(*map(list, zip(*others)))
        else:
            self.iterations.assign_add(1)

    def _clipped(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Keras unscales and clips the other gradients again, which then leaves them within the limit."""
        scale = self.loss_scale_factor or 1
        if scale == 1 and not (self.clipnorm or self.global_clipnorm or self.clipvalue):
            return list(gradients)
        own = [g if g is None else (coalesced(g) if g.is_sparse else g) / scale for g in gradients]
        values = [gradient._values() if gradient.is_sparse else gradient for gradient in own if gradient is not None]
        if limit := self.clipnorm or self.global_clipnorm:
            for together in [[one] for one in values] if self.clipnorm else [values]:
                factor = limit / torch.nn.utils.get_total_norm(together).clamp(min=limit)
                for one in together:
                    one.mul_(factor)
        elif self.clipvalue:
            for one in values:
                one.clamp_(-self.clipvalue, self.clipvalue)
        return [g if g is None or is_table(variable) else g * scale for g, variable in zip(own, variables)]

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for number, stepper in self._tables.steppers.items():
            for name, array in _used_state(stepper).items():
                store[f"{_PREFIX}{number}.{name}"] = array

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        others = {key: np.asarray(store[key]) for key in keys if not key.startswith(_PREFIX)}
        steppers = {}
        for number, variable in enumerate(self._tables.variables):
            prefix = f"{_PREFIX}{number}."
            if state := {key.removeprefix(prefix): np.asarray(store[key]) for key in keys if key.startswith(prefix)}:
                rows, steppers[number] = state.pop("rows"), self._new_stepper(variable)
                steppers[number].set_state(state, rows)

        def replace() -> None:
            super(_RowSparse, self).load_own_variables(others)
            self._tables.steppers = steppers

        to_the_end(replace)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "lazy": self.lazy}


def _used_state(stepper: Stepper) -> dict[str, Any]:
    """The step count, the `rows` whose state is not what it started as, and their state."""
    (count, width), blocks = stepper.parameter.shape, []
    initial = stepper.optimizer.initial_state(SimpleNamespace(**stepper.optimizer.param_groups[0]))
    for start in range(0, count, height := max(1, heuristics.TABLE_BLOCK_ELEMENTS // width)):
        state = stepper.get_state(slice(start, start + height))
        is_used = np.zeros(min(height, count - start), bool)
        for name, value in initial.items():
            is_used |= (state[name] != value).any(axis=1)
        blocks.append({"rows": start + np.flatnonzero(is_used), **{name: state[name][is_used] for name in initial}})
    return {"step": np.int64(state["step"]), **{name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}}


_registered = keras.saving.register_keras_serializable(package="sparsa")


@_registered
class SGD(_RowSparse, keras.optimizers.SGD):  # type: ignore[misc]
    """`keras.optimizers.SGD`, which steps the tables of Sparsa's layers by the rows in the batch.

    Parameters
    ----------
    *arguments, **keywords
        Those of Keras's optimizer. `use_ema` and `gradient_accumulation_steps` are refused.
    lazy
        If True, a table's rows outside the batch stand still. Otherwise the weights are those of dense steps.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> import keras
    >>> w = keras.Variable([1.0])
    >>> sk.SGD(0.5).apply([keras.ops.ones(1)], [w])
    >>> round(w.value.item(), 2)
    0.5
    """

    _rule, _rule_options = keras_rules.SGD, ("momentum", "nesterov")


@_registered
class Adagrad(_RowSparse, keras.optimizers.Adagrad):  # type: ignore[misc]
    """`keras.optimizers.Adagrad`, which steps the tables of Sparsa's layers by the rows in the batch.

    Parameters
    ----------
    *arguments, **keywords
        Those of Keras's optimizer. `use_ema` and `gradient_accumulation_steps` are refused.
    lazy
        If True, a table's rows outside the batch stand still. Otherwise the weights are those of dense steps.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> import keras
    >>> w = keras.Variable([1.0])
    >>> sk.Adagrad(0.5).apply([keras.ops.ones(1)], [w])
    >>> round(w.value.item(), 2)
    0.52
    """

    _rule, _rule_options = keras_rules.Adagrad, ("initial_accumulator_value", "epsilon")


@_registered
class RMSprop(_RowSparse, keras.optimizers.RMSprop):  # type: ignore[misc]
    """`keras.optimizers.RMSprop`, which steps the tables of Sparsa's layers by the rows in the batch.

    Parameters
    ----------
    *arguments, **keywords
        Those of Keras's optimizer. `use_ema` and `gradient_accumulation_steps` are refused.
    lazy
        If True, a table's rows outside the batch stand still. Otherwise the weights are those of dense steps.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> import keras
    >>> w = keras.Variable([1.0])
    >>> sk.RMSprop(0.5).apply([keras.ops.ones(1)], [w])
    >>> round(w.value.item(), 2)
    -0.58
    """

    _rule, _rule_options = keras_rules.RMSprop, ("rho", "momentum", "epsilon", "centered")


@_registered
class Adam(_RowSparse, keras.optimizers.Adam):  # type: ignore[misc]
    """`keras.optimizers.Adam`, which steps the tables of Sparsa's layers by the rows in the batch.

    Parameters
    ----------
    *arguments, **keywords
        Those of Keras's optimizer. `use_ema` and `gradient_accumulation_steps` are refused.
    lazy
        If True, a table's rows outside the batch stand still. Otherwise the weights are those of dense steps.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> import keras
    >>> w = keras.Variable([1.0])
    >>> sk.Adam(0.5).apply([keras.ops.ones(1)], [w])
    >>> round(w.value.item(), 2)
    0.5
    """

    _rule, _rule_options = keras_rules.Adam, ("beta_1", "beta_2", "epsilon", "amsgrad")


@_registered
class AdamW(_RowSparse, keras.optimizers.AdamW):  # type: ignore[misc]
    """`keras.optimizers.AdamW`, which steps the tables of Sparsa's layers by the rows in the batch.

    Parameters
    ----------
    *arguments, **keywords
        Those of Keras's optimizer. `use_ema` and `gradient_accumulation_steps` are refused.
    lazy
        If True, a table's rows outside the batch stand still. Otherwise the weights are those of dense steps.

    Examples
    --------
    >>> import sparsa.keras as sk
    >>> import keras
    >>> w = keras.Variable([1.0])
    >>> sk.AdamW(0.5).apply([keras.ops.ones(1)], [w])
    >>> round(w.value.item(), 2)
    0.5
    """

    _rule, _rule_options = Adam._rule, Adam._rule_options
