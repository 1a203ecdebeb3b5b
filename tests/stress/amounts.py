"""The suite runs a quick form of each long test. `STRESS=full`, which `make stress` sets, runs the full size."""

import os

IS_FULL = os.environ.get("STRESS") == "full"
PATIENCE = 3000 if IS_FULL else 120  # seconds; it only keeps a hang from stopping the suite


def amount(quick, full):
    return full if IS_FULL else quick
