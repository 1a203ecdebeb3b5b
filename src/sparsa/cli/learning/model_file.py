"""A model file is an optimizer's checkpoint, whose metadata describes the model and how far its run has come."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

import sparsa as sa
from sparsa.cli.learning.model import Model
from sparsa.cli.learning.model_settings import Kind, Loss, Rule, Settings
from sparsa.cli.learning.objectives import OBJECTIVES, Objective
from sparsa.cli.learning.scaling import Scaling
from sparsa.cli.learning.table_features import Layout
from sparsa.errors import SparsaValueError
from sparsa.io.columns.column_roles import Roles

VERSION = 2
_KEY = "sparsa_model"


@dataclass
class Position:
    """How far a run has come, on which data."""

    checksum: int
    epochs: int  # that are wanted
    epoch: int = 0  # that are done
    batch: int = 0  # that are done, in the next epoch
    loss: float = 0.0  # summed over those
    is_streaming: bool = False  # whether the first epoch is under way, so that `checksum` is only the lead's
    parsed: Sequence[int] = ()  # meanwhile, a number of rows that covers those that are done, and their checksum

    @property
    def is_finished(self) -> bool:
        return self.epoch >= self.epochs


@dataclass(frozen=True)
class Description:
    """All that a model file holds beside the parameters and the optimizer's state."""

    settings: Settings
    objective: Objective
    scaling: Scaling
    layout: Layout | None
    rows: int
    position: Position


def save_model(name: str, model: Model, position: Position) -> None:
    if name == os.devnull:
        return
    scaling = model.scaling
    facts = {"version": VERSION, "columns": scaling.columns, "gain": scaling.gain, "rows": model.rows}
    facts |= {"mean_weight": scaling.mean_weight}
    parts = {"settings": model.settings, "classes": model.objective, "position": position, "layout": model.layout}
    described = facts | {name: None if part is None else asdict(part) for name, part in parts.items()}
    arrays = {"scaled_ids": scaling.ids, "divisors": scaling.divisors, "centres": scaling.centres}
    model.optimizer.save(name, metadata={_KEY: described, **arrays})


def _layout(saved: dict[str, Any] | None) -> Layout | None:
    if saved is None:
        return None
    roles: dict[str, Any] = {role: tuple(own) if isinstance(own, list) else own for role, own in saved["roles"].items()}
    return Layout(Roles(**roles), saved["width"])


def read_description(name: str) -> Description:
    metadata: dict[str, Any] = sa.optim.read_metadata(name)
    if not isinstance(facts := metadata.get(_KEY), dict):
        raise SparsaValueError(f"{name}: this checkpoint was not written by sparsa train")
    if facts.get("version") not in range(1, VERSION + 1):
        found = f"this model file has version {facts.get('version')}"
        raise SparsaValueError(f"{name}: {found}, and this release reads up to {VERSION}; upgrade Sparsa")
    try:
        settings = Settings(**facts["settings"])
        settings = replace(
            settings, model=Kind(settings.model), optimizer=Rule(settings.optimizer), loss=Loss(settings.loss)
        )
        ids, divisors = np.asarray(metadata["scaled_ids"]), np.asarray(metadata["divisors"])
        gain, mean_weight = float(facts["gain"]), float(facts.get("mean_weight", 1))
        scaling = Scaling(int(facts["columns"]), ids, divisors, gain, metadata.get("centres"), mean_weight)
        objective, layout = OBJECTIVES[settings.loss](**facts["classes"]), _layout(facts.get("layout"))
        return Description(settings, objective, scaling, layout, facts["rows"], Position(**facts["position"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SparsaValueError(f"{name}: this model file is damaged ({type(error).__name__}: {error})") from None


def load_model(name: str, description: Description) -> Model:
    model = Model(
        description.settings, description.objective, description.scaling, description.layout, description.rows
    )
    model.optimizer.load(name)
    return model
