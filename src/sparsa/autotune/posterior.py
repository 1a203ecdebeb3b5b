"""Corrects the cost model with what has been timed so far, by Bayesian linear regression on the logarithm of time."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from sparsa.compiler.candidates import Candidate
from sparsa.compiler.schedule.stage_analysis import FINE_CHOICES

# The standard deviations of what the model does not know.
_OF_LAYOUT, _OF_KNOB, _OF_FINE_KNOB, _OF_SCALE, _OF_NOISE = 0.25, 0.2, 0.08, 0.25, 0.06
_TRUST = 0.7  # the power to which the model's ratio between two candidates is believed at first


class Posterior:
    """Each format and each knob has an unknown effect, so one that has proved useless is not tried again elsewhere."""

    def __init__(self, default: Candidate, seconds: float) -> None:
        self._estimate, self._seconds = default.option.seconds + 1e-7, seconds
        self._timed: list[Candidate] = [default]
        self._surprises = [0.0]

    def _ratio(self, candidate: Candidate) -> float:
        return math.log((candidate.option.seconds + 1e-7) / self._estimate)

    def _features(self, candidate: Candidate) -> dict[Hashable, float]:
        formats = dict.fromkeys(candidate.choice.layout, _OF_LAYOUT)
        knobs = {knob: _OF_FINE_KNOB if knob[0] in FINE_CHOICES else _OF_KNOB for knob in candidate.knobs.items()}
        return {"scale": _OF_SCALE * self._ratio(candidate), "offset": _OF_NOISE, **formats, **knobs}  # type: ignore[dict-item]

    def observe(self, candidate: Candidate, seconds: float) -> None:
        self._timed.append(candidate)
        # How much slower a very slow candidate is says little about its neighbours.
        self._surprises.append(min(math.log(seconds / self._seconds) - _TRUST * self._ratio(candidate), 1.0))

    def hopes(self, candidates: Sequence[Candidate]) -> list[float]:
        """For each, the seconds that it would take if it were one standard deviation better than expected."""
        features = [self._features(candidate) for candidate in (*self._timed, *candidates)]
        columns = {name: number for number, name in enumerate({name: None for own in features for name in own})}
        matrix = np.zeros((len(features), len(columns)))
        for row, own in zip(matrix, features):
            row[[columns[name] for name in own]] = list(own.values())
        timed, others = matrix[: len(self._timed)], matrix[len(self._timed) :]
        # With einsum, since a BLAS would leave its threads spinning while the next candidate is timed.
        covariance = np.einsum("af,bf->ab", timed, timed) + _OF_NOISE**2 * np.eye(len(timed))
        cross = np.einsum("cf,af->ca", others, timed)
        weights = np.einsum("ca,ab->cb", cross, np.linalg.inv(covariance))
        means = np.einsum("ca,a->c", weights, self._surprises) + [_TRUST * self._ratio(c) for c in candidates]
        variances = (others * others).sum(axis=1) - (weights * cross).sum(axis=1)
        return list(self._seconds * np.exp(means - np.sqrt(np.maximum(variances, 0) + _OF_NOISE**2)))
