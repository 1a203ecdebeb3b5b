"""Keras's update rules, which differ from PyTorch's in where epsilon and the rate go. All decay weights directly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sparsa as sa

State = dict[str, Any]


def _decayed(weight: Any, options: Any) -> Any:
    return weight * (1 - options.lr * options.weight_decay) if options.weight_decay else weight


class SGD(sa.optim.Optimizer):
    _optional_state = ("momentum",)

    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return {"momentum": 0} if options.momentum else {}

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        change = -options.lr * gradient
        if options.momentum:
            velocity = state["momentum"] = options.momentum * state["momentum"] + change
            change = options.momentum * velocity + change if options.nesterov else velocity
        return _decayed(weight, options) + change, state


class Adagrad(sa.optim.Optimizer):
    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return {"accumulator": options.initial_accumulator_value}

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        total = state["accumulator"] = state["accumulator"] + gradient * gradient
        return _decayed(weight, options) - options.lr * gradient / sa.sqrt(total + options.epsilon), state


class RMSprop(sa.optim.Optimizer):
    _optional_state = ("momentum",)

    def initial_state(self, options: Any) -> Mapping[str, Any]:
        names = ["velocity", *["momentum"] * bool(options.momentum), *["average_gradient"] * options.centered]
        return dict.fromkeys(names, 0)

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        rho = options.rho
        variance = state["velocity"] = rho * state["velocity"] + (1 - rho) * gradient * gradient
        if options.centered:
            average = state["average_gradient"] = rho * state["average_gradient"] + (1 - rho) * gradient
            variance = variance - average * average
        change = options.lr * gradient / sa.sqrt(variance + options.epsilon)
        if options.momentum:
            change = state["momentum"] = options.momentum * state["momentum"] + change
        return _decayed(weight, options) - change, state


class Adam(sa.optim.Optimizer):
    def initial_state(self, options: Any) -> Mapping[str, Any]:
        return dict.fromkeys(["momentum", "velocity", *["velocity_hat"] * options.amsgrad], 0)

    def update(self, weight: Any, gradient: Any, state: State, options: Any, step: Any) -> tuple[Any, State]:
        first, second = options.beta_1, options.beta_2
        average = state["momentum"] = first * state["momentum"] + (1 - first) * gradient
        square = state["velocity"] = second * state["velocity"] + (1 - second) * gradient * gradient
        if options.amsgrad:  # without a gradient the square only shrinks; saying so lets the maximum rest
            largest = state["velocity_hat"]
            square = state["velocity_hat"] = sa.where(gradient != 0, sa.maximum(largest, square), largest)
        rate = options.lr * sa.sqrt(1 - second**step) / (1 - first**step)
        return _decayed(weight, options) - rate * average / (sa.sqrt(square) + options.epsilon), state
