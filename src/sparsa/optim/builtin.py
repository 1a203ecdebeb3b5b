"""The optimizers that come with Sparsa. Each is only its rule, as a user's own would be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from sparsa.errors import SparsaValueError
from sparsa.ops.reductions import mean
from sparsa.ops.ufuncs import abs, maximum, sign, sqrt, where
from sparsa.optim.hyperparameters import require_at_least
from sparsa.optim.optimizer import Optimizer, Path
from sparsa.optim.parameter import Parameter
from sparsa.optim.rule_tracing import PerRow

State = dict[str, Any]


def _penalised(weight: Any, gradient: Any, options: Any) -> Any:
    gradient = -gradient if options.maximize else gradient
    return gradient + options.weight_decay * weight if options.weight_decay else gradient


class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's momentum, dampening, Nesterov's form and weight decay.

    Parameters
    ----------
    params, lazy, state_folder
        As for `Optimizer`.
    lr
        The learning rate.
    momentum
        The factor by which the velocity carries over from step to step.
    weight_decay
        This multiple of the weight is added to the gradient.
    dampening
        After the first step, the velocity takes in `1 - dampening` times the gradient.
    nesterov
        Whether to use Nesterov's form, which needs a momentum and no dampening.
    maximize
        Whether to follow the gradient upward.

    Examples
    --------
    >>> w = sa.Parameter(np.ones(2))
    >>> sa.optim.SGD([w], lr=0.5).step([np.array([1.0, 2])])
    >>> w.to_numpy()
    array([0.5, 0. ])
    """

    _optional_state = ("momentum_buffer",)
    _counts_from_state = True  # the step that first fills the buffer is not dampened

    def __init__(
        self,
        params: Iterable[Parameter | Mapping[str, Any]],
        lr: float = 1e-3,
        momentum: float = 0,
        weight_decay: float = 0,
        lazy: bool = False,
        *,
        dampening: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        state_folder: Path | None = None,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "dampening": dampening}
        # As in PyTorch, only here: a schedule may later take the momentum through zero.
        if nesterov and (not momentum or dampening):
            raise SparsaValueError("nesterov=True needs a momentum, and no dampening")
        super().__init__(params, {**options, "nesterov": nesterov, "maximize": maximize}, lazy, state_folder)

    def check_options(self, options: Any) -> None:
        require_at_least(0, options, "momentum", "weight_decay", "dampening")

    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return {"momentum_buffer": 0} if options.momentum else {}

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        gradient = _penalised(weight, gradient, options)
        if not options.momentum:
            return weight - options.lr * gradient, {}
        added = where(step == 1, 1.0, 1 - options.dampening) * gradient if options.dampening else gradient
        velocity = options.momentum * state["momentum_buffer"] + added
        direction = gradient + options.momentum * velocity if options.nesterov else velocity
        return weight - options.lr * direction, {"momentum_buffer": velocity}


class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011), as in PyTorch.

    Parameters
    ----------
    params, lazy, state_folder
        As for `Optimizer`.
    lr
        The learning rate.
    lr_decay
        Step `t` uses the rate `lr / (1 + (t - 1) * lr_decay)`.
    weight_decay
        This multiple of the weight is added to the gradient. With row-sparse gradients, it needs `lazy=True`.
    initial_accumulator_value
        What the sum of squared gradients starts as.
    eps
        Added to the root of that sum.
    maximize
        Whether to follow the gradient upward.

    Examples
    --------
    >>> w = sa.Parameter(np.ones(2))
    >>> sa.optim.Adagrad([w], lr=0.5).step([np.array([3.0, -4])])
    >>> w.to_numpy().round(6)
    array([0.5, 1.5])
    """

    def __init__(
        self,
        params: Iterable[Parameter | Mapping[str, Any]],
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        lazy: bool = False,
        *,
        maximize: bool = False,
        state_folder: Path | None = None,
    ) -> None:
        options = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
        super().__init__(
            params, {**options, "initial_accumulator_value": initial_accumulator_value}, lazy, state_folder
        )

    def check_options(self, options: Any) -> None:
        require_at_least(0, options, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return {"sum": options.initial_accumulator_value}

    def _squared(self, gradient: Any) -> Any:
        return gradient * gradient

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        gradient = _penalised(weight, gradient, options)
        total = state["sum"] + self._squared(gradient)
        rate = options.lr / (1 + (step - 1) * options.lr_decay) if options.lr_decay else options.lr
        return weight - rate * gradient / (sqrt(total) + options.eps), {"sum": total}


class RowWiseAdagrad(Adagrad):
    """Adagrad with one sum for each row, of the mean of its squared gradient.

    Parameters
    ----------
    params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, lazy, maximize, state_folder
        As for `Adagrad`.

    Examples
    --------
    >>> w = sa.Parameter(np.ones((1, 2)))
    >>> sa.optim.RowWiseAdagrad([w], lr=0.5).step([np.array([[1.0, 7]])])
    >>> w.to_numpy().round(6)
    array([[0.9, 0.3]])
    """

    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return {"sum": PerRow(options.initial_accumulator_value)}

    def _squared(self, gradient: Any) -> Any:
        return mean(gradient * gradient, axis=1, keepdims=True)


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), as in PyTorch. Its `weight_decay` is added to the gradient.

    Parameters
    ----------
    params, lazy, state_folder
        As for `Optimizer`.
    lr
        The learning rate.
    betas
        The decay rates of the running means of the gradient and of its square.
    eps
        Added to the root of the mean square.
    weight_decay
        This multiple of the weight is added to the gradient. With row-sparse gradients, it needs `lazy=True`.
    amsgrad
        Whether to divide by the greatest mean square so far.
    maximize
        Whether to follow the gradient upward.
    decoupled_weight_decay
        Whether `weight_decay` shrinks the weight instead, as in `AdamW`.

    Examples
    --------
    >>> w = sa.Parameter(np.ones(2))
    >>> sa.optim.Adam([w], lr=0.5).step([np.array([3.0, -4])])
    >>> w.to_numpy().round(6)
    array([0.5, 1.5])
    """

    _optional_state = ("max_exp_avg_sq",)

    def __init__(
        self,
        params: Iterable[Parameter | Mapping[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        lazy: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        state_folder: Path | None = None,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        options |= {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, options, lazy, state_folder)

    def check_options(self, options: Any) -> None:
        require_at_least(0, options, "eps", "weight_decay")
        betas = options.betas
        if not (isinstance(betas, tuple) and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise SparsaValueError(f"betas must be two numbers, each at least 0 and less than 1, not {betas!r}")

    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(options.amsgrad)], 0)

    def _mended(self, options: Mapping[str, Any], piece: Callable[[str], Any]) -> State:
        """`update` leaves the maximum alone without a gradient, so it must cover what the square next shrinks to."""
        if not options["amsgrad"]:
            return {}
        return {"max_exp_avg_sq": np.maximum(piece("max_exp_avg_sq"), options["betas"][1] * piece("exp_avg_sq"))}

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        if not options.decoupled_weight_decay:
            gradient = _penalised(weight, gradient, options)
        else:
            gradient = -gradient if options.maximize else gradient
            weight = weight * (1 - options.lr * options.weight_decay) if options.weight_decay else weight
        first, second = options.betas
        average = state["exp_avg"] = first * state["exp_avg"] + (1 - first) * gradient
        square = state["exp_avg_sq"] = second * state["exp_avg_sq"] + (1 - second) * gradient * gradient
        if options.amsgrad:  # without a gradient the square only shrinks; saying so lets the maximum stand still
            largest = state["max_exp_avg_sq"]
            square = state["max_exp_avg_sq"] = where(gradient != 0, maximum(largest, square), largest)
        rate, correction = options.lr / (1 - first**step), 1 / sqrt(1 - second**step)
        return weight - rate * average / (sqrt(square) * correction + options.eps), state


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as in PyTorch.

    Parameters
    ----------
    params, lr, betas, eps, amsgrad, lazy, maximize, state_folder
        As for `Adam`.
    weight_decay
        Each step multiplies the weight by `1 - lr * weight_decay`.

    Examples
    --------
    >>> w = sa.Parameter(np.ones(2))
    >>> sa.optim.AdamW([w], lr=0.5, weight_decay=0.2).step([np.array([3.0, -4])])
    >>> w.to_numpy().round(6)
    array([0.4, 1.4])
    """

    def __init__(
        self,
        params: Iterable[Parameter | Mapping[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        lazy: bool = False,
        *,
        maximize: bool = False,
        state_folder: Path | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            lazy,
            maximize=maximize,
            decoupled_weight_decay=True,
            state_folder=state_folder,
        )


class FTRL(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013). A weight follows from its `z` and `n`, and `l1` makes it exactly zero.

    The first exact step makes every row without a gradient zero; `lazy=True` keeps their first values.

    Parameters
    ----------
    params, lazy, state_folder
        As for `Optimizer`.
    lr, beta
        An element's learning rate is `lr / (beta + sqrt(n))`, where `n` is the sum of its squared gradients.
    l1, l2
        The strengths of the L1 and L2 penalties.

    Examples
    --------
    >>> w = sa.Parameter(np.zeros(2))
    >>> sa.optim.FTRL([w], lr=1.0, l1=1.0).step([np.array([0.5, -3])])
    >>> w.to_numpy()
    array([0. , 0.5])
    """

    def __init__(
        self,
        params: Iterable[Parameter | Mapping[str, Any]],
        lr: float = 0.1,
        beta: float = 1,
        l1: float = 0,
        l2: float = 0,
        lazy: bool = False,
        *,
        state_folder: Path | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "beta": beta, "l1": l1, "l2": l2}, lazy, state_folder)

    def check_options(self, options: Any) -> None:
        require_at_least(0, options, "beta", "l1", "l2")
        if not options.lr:
            raise SparsaValueError("FTRL divides by lr, so it must be more than 0")

    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return {"z": 0, "n": 0}

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        n = state["n"] + gradient * gradient
        z = state["z"] + gradient - (sqrt(n) - sqrt(state["n"])) / options.lr * weight
        shrunk = (sign(z) * options.l1 - z) / ((options.beta + sqrt(n)) / options.lr + options.l2)
        return where(abs(z) <= options.l1, 0.0, shrunk), {"z": z, "n": n}
