"""A model file is an optimizer's checkpoint, whose metadata describes the model and how far its run has come."""

import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

import sparsa as sa
from sparsa.cli.learning.classes import Classes
from sparsa.cli.learning.model import Model
from sparsa.cli.learning.model_settings import Kind, Rule, Settings
from sparsa.cli.learning.scaling import Scaling
from sparsa.errors import SparsaValueError

VERSION = 1
_KEY = "sparsa_model"


@dataclass
class Position:
    """How far a run has come, on which data."""

    checksum: int
    epochs: int  # that are wanted
    epoch: int = 0  # that are done
    batch: int = 0  # that are done, in the next epoch
    loss: float = 0.0  # summed over those

    @property
    def is_finished(self) -> bool:
        return self.epoch >= self.epochs


@dataclass(frozen=True)
class Description:
    """All that a model file holds beside the parameters and the optimizer's state."""

    settings: Settings
    classes: Classes
    scaling: Scaling
    rows: int
    position: Position


def save_model(name: str, model: Model, position: Position) -> None:
    if name == os.devnull:
        return
    scaling = model.scaling
    facts = {"version": VERSION, "columns": scaling.columns, "gain": scaling.gain, "rows": model.rows}
    parts = {"settings": asdict(model.settings), "classes": asdict(model.classes), "position": asdict(position)}
    model.optimizer.save(name, metadata={_KEY: facts | parts, "scaled_ids": scaling.ids, "divisors": scaling.divisors})


def read_description(name: str) -> Description:
    metadata: dict[str, Any] = sa.optim.read_metadata(name)
    if not isinstance(facts := metadata.get(_KEY), dict):
        raise SparsaValueError(f"{name}: this checkpoint was not written by sparsa train")
    if facts.get("version") != VERSION:
        found = f"this model file has version {facts.get('version')}"
        raise SparsaValueError(f"{name}: {found}, and this release reads up to {VERSION}; upgrade Sparsa")
    try:
        settings = Settings(**facts["settings"])
        settings = replace(settings, model=Kind(settings.model), optimizer=Rule(settings.optimizer))
        ids, divisors = np.asarray(metadata["scaled_ids"]), np.asarray(metadata["divisors"])
        scaling = Scaling(int(facts["columns"]), ids, divisors, float(facts["gain"]))
        return Description(settings, Classes(**facts["classes"]), scaling, facts["rows"], Position(**facts["position"]))
    except (KeyError, TypeError, ValueError) as error:
        raise SparsaValueError(f"{name}: this model file is damaged ({type(error).__name__}: {error})") from None


def load_model(name: str, description: Description) -> Model:
    model = Model(description.settings, description.classes, description.scaling, description.rows)
    model.optimizer.load(name)
    return model
