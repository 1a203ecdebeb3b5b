"""Optimizers with the interface and `state_dict`s of `torch.optim`, whose row-sparse steps are exact."""

from __future__ import annotations

import contextlib
import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

import sparsa as sa
from sparsa.array.interop import to_dense_torch, value_array
from sparsa.errors import SparsaTypeError, SparsaValueError
from sparsa.optim.finishing import to_the_end
from sparsa.torch.stepping import Rule, Stepper
from sparsa.torch.tables import link_of, uncompiled

__all__ = ["FTRL", "SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RowWiseAdagrad"]


class _States(MutableMapping[torch.Tensor, dict[str, Any]]):
    """`optimizer.state`, which lends out an up-to-date copy of a parameter's state until the next step."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __getitem__(self, parameter: torch.Tensor) -> dict[str, Any]:
        if (lent := self._optimizer._lent) is None:
            return self._copied(parameter)
        if parameter not in lent:
            lent[parameter] = (state := self._copied(parameter)), _checksums(state)
        return lent[parameter][0]

    def _copied(self, parameter: torch.Tensor) -> dict[str, Any]:
        if parameter not in self:  # as in PyTorch, before its first step
            return {}
        pieces = self._optimizer._steppers[parameter].get_state()
        step = pieces.pop("step")
        state = {name: to_dense_torch(piece).to(parameter.device) for name, piece in pieces.items()}
        counted = torch.tensor(step, dtype=torch.float32 if step <= 2**24 else torch.float64)
        return {"step": counted, **state} if self._optimizer._shows_step else state

    def __setitem__(self, parameter: torch.Tensor, state: Mapping[str, Any]) -> None:
        optimizer = self._optimizer
        loaded = optimizer._loaded(optimizer.param_groups, {parameter: state})

        def replace() -> None:
            del self[parameter]
            optimizer._steppers.update(loaded)

        to_the_end(replace)

    def __delitem__(self, parameter: torch.Tensor) -> None:
        (self._optimizer._lent or {}).pop(parameter, None)
        self._optimizer._steppers.pop(parameter, None)

    def clear(self) -> None:
        self._optimizer.state = {}

    def __contains__(self, parameter: object) -> bool:
        return parameter in self._optimizer._steppers

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([*self._optimizer._steppers])

    def __len__(self) -> int:
        return len(self._optimizer._steppers)


def _checksums(state: Mapping[str, Any]) -> dict[str, int]:
    """They tell whether a copy was changed, as a tensor's version would not after a write to its `data`."""
    arrays = {name: np.ascontiguousarray(value_array(piece, name)) for name, piece in _given(state).items()}
    return {name: zlib.crc32(array.reshape(-1).view(np.uint8).data) for name, array in arrays.items()}


class Optimizer(torch.optim.Optimizer):
    """A PyTorch optimizer that follows `rule`, a subclass of `sa.optim.Optimizer`, and takes its options.

    Parameters
    ----------
    params
        Tensors of real floats on the CPU or on a GPU, or groups of them, as in PyTorch.
    *arguments, **options
        What `rule` takes after its parameters.
    foreach, fused
        Accepted and ignored, since every step is fused.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> class MyAdagrad(st.optim.Optimizer):
    ...     rule = sa.optim.Adagrad
    >>> w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> w.sum().backward()
    >>> MyAdagrad([w], lr=0.5).step()
    >>> w.detach().numpy().round(6)
    array([0.5, 0.5])
    """

    rule: ClassVar[type[sa.optim.Optimizer]]
    _shows_step: ClassVar[bool] = True
    _needs: ClassVar[tuple[str, ...]] = ()  # options by which a `state_dict` is known to be for this rule
    _steppers: dict[torch.Tensor, Stepper]
    _lent: dict[torch.Tensor, tuple[dict[str, Any], dict[str, int]]] | None  # copies of state, and their checksums

    def __init__(
        self, params: ParamsT, *arguments: Any, foreach: bool | None = None, fused: bool | None = None, **options: Any
    ) -> None:
        if not hasattr(self, "rule"):
            raise SparsaTypeError(f"{type(self).__name__} has no rule: subclass it, and set rule to a Sparsa optimizer")
        for name in ("capturable", "differentiable"):
            if options.pop(name, False):
                raise SparsaValueError(f"{name}=True is not supported; use an optimizer from torch.optim")
        try:
            inspect.signature(self.rule).bind(params, *arguments, **options)
        except TypeError as error:
            raise SparsaTypeError(f"{type(self).__name__}: {error}") from None
        self._checker = self.rule([sa.Parameter(np.zeros(1))], *arguments, **options)
        self._arguments = arguments, options
        super().__init__(params, dict(self._checker.defaults))

    @property
    def state(self) -> Any:
        """Each parameter's state, up to date. What is changed in it before the next step takes effect."""
        return _States(self)

    @state.setter
    def state(self, states: Mapping[torch.Tensor, Mapping[str, Any]]) -> None:
        self._steppers, self._lent = self._loaded(self.param_groups, states) if states else {}, {}

    def _apply_edits(self) -> None:
        """Takes in what was changed in the copies that `state` has lent out."""
        lent = self._lent or {}
        for parameter, (state, checksums) in list(lent.items()):
            if (now := _checksums(state)) != checksums:
                self.state[parameter] = state
                lent[parameter] = state, now

    @contextlib.contextmanager
    def _giving_copies(self) -> Iterator[None]:
        """What `state` gives in the block is the caller's own: another optimizer may load it and step on it."""
        self._apply_edits()
        lent = self._lent
        try:
            self._lent = None
            yield
        finally:
            self._lent = lent

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's, with up-to-date copies of the state."""
        with self._giving_copies():
            return super().state_dict()

    def _loaded(self, groups: Sequence[Mapping[str, Any]], states: Mapping[Any, Any]) -> dict[torch.Tensor, Stepper]:
        steppers = {}
        for group in groups:
            self._check(options := self._options(group))
            for parameter in group["params"]:
                link_of(parameter).holders.add(self)
                if pieces := _given(states.get(parameter, {})):
                    steppers[parameter] = Stepper(parameter, self._make_rule, options)
                    steppers[parameter].set_state({"step": 1, **pieces})
        return steppers

    @property
    def _make_rule(self) -> Rule:
        """It does not hold this optimizer, whose tables go back to dense gradients as soon as it is dropped."""
        rule, (arguments, options) = self.rule, self._arguments
        return lambda groups: rule(groups, *arguments, **options)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Schedulers keep their own keys in a group, and change a rate that is a tensor in place."""
        return {name: _plain(group[name]) for name in self._checker.defaults}

    def _check(self, options: Mapping[str, Any]) -> None:
        self._checker._checked(options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check(self._options({**self.defaults, **param_group}))
        super().add_param_group(param_group)
        for parameter in self.param_groups[-1]["params"]:
            link_of(parameter).holders.add(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step from each parameter's `grad`, which is dense or sparse. One that has none is skipped."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        uncompiled(Optimizer._step)(self)
        return loss

    def _step(self) -> None:
        self._apply_edits()
        self._lent, steps = {}, []
        for group in self.param_groups:
            self._check(options := self._options(group))
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    is_sparse = gradient.layout != torch.strided
                    steps.append((is_sparse, self._stepper(parameter, options, is_sparse), gradient, options))
        # Only a sparse step can be refused, so those go first.
        for _, stepper, gradient, options in sorted(steps, key=lambda step: not step[0]):
            stepper.step(gradient, options)

    def _stepper(self, parameter: torch.Tensor, options: Mapping[str, Any], is_sparse: bool) -> Stepper:
        if parameter not in self._steppers:
            self._steppers[parameter] = Stepper(parameter, self._make_rule, options, is_sparse)
        return self._steppers[parameter]

    def _group_of(self, table: torch.Tensor) -> dict[str, Any]:
        for group in self.param_groups:
            if any(parameter is table for parameter in group["params"]):
                return group
        raise SparsaValueError("the fused optimizer does not have the collection's parameters; give it all of them")

    def _descend(self, table: torch.Tensor, loss: Callable[..., Any], batch: Any) -> None:
        """The step of one table alone, as `Stepper.descend`."""
        self._apply_edits()
        self._lent = {}
        self._check(options := self._options(self._group_of(table)))
        self._stepper(table, options, is_sparse=True).descend(loss, batch, options)

    def flush(self) -> None:
        """Brings every row up to date, for a reader that goes past PyTorch, as `to_dlpack` does."""
        for stepper in self._steppers.values():
            stepper.optimizer.flush()

    def __getstate__(self) -> dict[str, Any]:
        own = {"defaults": self.defaults, "param_groups": self.param_groups, "_arguments": self._arguments}
        with self._giving_copies():
            return {**own, "state": dict(self.state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too. Nothing changes unless all of the state fits."""
        if "_arguments" in state:
            self._arguments, self.defaults, self.param_groups = state["_arguments"], state["defaults"], []
            self._checker = self._make_rule([{"params": [sa.Parameter(np.zeros(1))]}])
        own = self.param_groups or state["param_groups"]
        groups = [{**self.defaults, "lazy": old["lazy"], **new} for old, new in zip(own, state["param_groups"])]
        unrounded = getattr(self, "_unrounded", {})
        steppers = self._loaded(groups, {p: unrounded.get(p, pieces) for p, pieces in state["state"].items()})
        super().__setstate__({"param_groups": groups, "_steppers": steppers, "_lent": {}})  # all in one update

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own `state_dict`, or that of the PyTorch optimizer of the same name."""
        groups = state_dict["param_groups"]
        if missing := next((n for n in self._needs for group in groups if n not in group), None):
            raise SparsaValueError(f"the state_dict is not for {type(self).__name__}: it has no option {missing!r}")
        try:
            self._unrounded = {  # PyTorch rounds the state to its parameter's dtype
                parameter: state_dict["state"][key]
                for saved, group in zip(groups, self.param_groups)
                for key, parameter in zip(saved["params"], group["params"])
                if parameter.element_size() < 4 and key in state_dict["state"]
            }
            super().load_state_dict(state_dict)
        finally:
            self._unrounded = {}


def _plain(option: Any) -> Any:
    """A tuple of floats stays the same object, by which a step knows that it has not changed."""
    if type(option) in (float, bool, int):
        return option
    if isinstance(option, tuple | list) and any(type(item) is not float for item in option):
        return tuple(map(_plain, option))
    return option.item() if isinstance(option, torch.Tensor) else option


def _given(state: Mapping[str, Any]) -> dict[str, Any]:
    """The pieces that are there, on the CPU."""
    return {name: p.cpu() if isinstance(p, torch.Tensor) else p for name, p in state.items() if p is not None}


class SGD(Optimizer):
    """`torch.optim.SGD`, whose step on a table costs what the batch costs.

    Parameters
    ----------
    params
        Tensors of real floats on the CPU or on a GPU, or groups of them.
    lr, momentum, dampening, weight_decay, nesterov
        As in PyTorch.
    **options
        `maximize` and `lazy`, as for `sa.optim.SGD`. `foreach` and `fused` are ignored.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> w.sum().backward()
    >>> st.optim.SGD([w], lr=0.5).step()
    >>> w.detach().numpy()
    array([0.5, 0.5])
    """

    rule, _shows_step, _needs = sa.optim.SGD, False, ("momentum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, dampening=dampening, nesterov=nesterov, **options)


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, whose step on a table costs what the batch costs.

    Parameters
    ----------
    params, foreach, fused
        As for `Optimizer`.
    *arguments, **options
        What `sa.optim.Adagrad` takes after its parameters, such as `lr` and `lazy`.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> w.sum().backward()
    >>> st.optim.Adagrad([w], lr=0.5).step()
    >>> w.detach().numpy().round(6)
    array([0.5, 0.5])
    """

    rule, _needs = sa.optim.Adagrad, ("lr_decay",)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """PyTorch starts every sum from the constructor's value, whatever a group says."""
        name = "initial_accumulator_value"
        return super()._options({**group, name: self._checker.defaults[name]})


class RowWiseAdagrad(Optimizer):
    """Adagrad with one sum for each row, of the mean of its squared gradient.

    Parameters
    ----------
    params, foreach, fused
        As for `Optimizer`.
    *arguments, **options
        What `sa.optim.RowWiseAdagrad` takes after its parameters, such as `lr` and `lazy`.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> w.sum().backward()
    >>> st.optim.RowWiseAdagrad([w], lr=0.5).step()
    >>> w.detach().numpy().round(6)
    array([0.5, 0.5])
    """

    rule, _needs = sa.optim.RowWiseAdagrad, ("lr_decay",)


class Adam(Optimizer):
    """`torch.optim.Adam`, whose step on a table costs what the batch costs.

    Parameters
    ----------
    params, foreach, fused
        As for `Optimizer`.
    *arguments, **options
        What `sa.optim.Adam` takes after its parameters, such as `lr` and `lazy`.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> w.sum().backward()
    >>> st.optim.Adam([w], lr=0.5).step()
    >>> w.detach().numpy().round(6)
    array([0.5, 0.5])
    """

    rule, _needs = sa.optim.Adam, ("betas",)


class AdamW(Optimizer):
    """`torch.optim.AdamW`, whose step on a table costs what the batch costs.

    Parameters
    ----------
    params, foreach, fused
        As for `Optimizer`.
    *arguments, **options
        What `sa.optim.AdamW` takes after its parameters, such as `lr` and `lazy`.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> w.sum().backward()
    >>> st.optim.AdamW([w], lr=0.5).step()
    >>> w.detach().numpy().round(6)
    array([0.495, 0.495])
    """

    rule, _needs = sa.optim.AdamW, ("betas",)


class FTRL(Optimizer):
    """FTRL-Proximal, as `sa.optim.FTRL`.

    Parameters
    ----------
    params, foreach, fused
        As for `Optimizer`.
    *arguments, **options
        What `sa.optim.FTRL` takes after its parameters, such as `lr` and `lazy`.

    Examples
    --------
    >>> import torch
    >>> import sparsa.torch as st
    >>> w = torch.ones(2, dtype=torch.float64, requires_grad=True)
    >>> w.sum().backward()
    >>> st.optim.FTRL([w], lr=0.5).step()
    >>> w.detach().numpy().round(6)
    array([0.25, 0.25])
    """

    rule, _needs = sa.optim.FTRL, ("l1",)
