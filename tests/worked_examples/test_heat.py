"""The simulation on a sparse grid conserves heat, recovers the conductivities, and draws them."""

import importlib
from pathlib import Path

import numpy as np


def test_conductivities_are_recovered_and_plotted(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    heat, picture = importlib.import_module("heat"), tmp_path / "heat.png"
    ring, conductivities = heat.ring(25)
    temperatures = heat.simulate(conductivities, ring, 50)
    assert np.allclose(temperatures.sum(axis=1), ring.start.sum()) and (np.diff(temperatures.var(axis=1)) < 0).all()
    assert heat.main(["--radius", "25", "--iterations", "150", "--plot", str(picture)]) < 0.05
    assert picture.read_bytes().startswith(b"\x89PNG")
