"""Steps one PyTorch parameter with a Sparsa optimizer of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

import sparsa as sa
from sparsa.array.interop import for_kernels
from sparsa.torch.sparse_gradients import to_row_sparse
from sparsa.torch.tables import let_rows_lag, link_of

Rule = Callable[[list[dict[str, Any]]], sa.optim.Optimizer]  # makes an optimizer from its groups


class Stepper:
    """Until a gradient is sparse, lazy steps are exact too, and they need no history."""

    def __init__(self, tensor: torch.Tensor, rule: Rule, options: Mapping[str, Any], is_sparse: bool = False) -> None:
        self._tensor, self._rule, self._is_sparse = tensor, rule, is_sparse
        self._link = link_of(tensor)
        self._start(options)

    def _own(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {**options, "lazy": options["lazy"] or not self._is_sparse}

    def _start(self, options: Mapping[str, Any]) -> None:
        self.parameter = self._link.bind(self._tensor)
        self.optimizer = self._rule([{"params": [self.parameter], **self._own(options)}])
        self._steps: dict[Callable[..., Any], Callable[..., Any]] = {}

    def _prepare(self, options: Mapping[str, Any], is_sparse: bool) -> None:
        self._is_sparse |= is_sparse
        if self._link.bind(self._tensor) is not self.parameter:
            state = self.get_state()
            self._start(options)
            self.set_state(state)
        options = self._own(options)
        if not options["lazy"]:
            let_rows_lag(self._tensor)
        self.optimizer.param_groups[0].update(options)

    def step(self, gradient: torch.Tensor, options: Mapping[str, Any]) -> None:
        self._prepare(options, is_sparse := gradient.layout != torch.strided)
        self.optimizer.step([to_row_sparse(gradient) if is_sparse else for_kernels(gradient)])

    def descend(self, loss: Callable[..., Any], batch: Any, options: Mapping[str, Any]) -> None:
        """One compiled step on `loss(table, batch)`, which reads the table by rows."""
        self._prepare(options, is_sparse=True)
        if loss not in self._steps:
            self._steps[loss] = self.optimizer.minimize(loss)
        self._steps[loss](batch)

    def get_state(self, rows: Any = None) -> dict[str, Any]:
        self._link.bind(self._tensor)
        return self.optimizer.get_state(self.parameter, rows)

    def set_state(self, state: Mapping[str, Any], rows: Any = None) -> None:
        self._link.bind(self._tensor)
        self.optimizer.set_state(self.parameter, state, rows)
