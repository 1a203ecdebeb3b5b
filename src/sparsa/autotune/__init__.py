"""Finds the fastest formats and schedules for a program on the user's data, by measuring."""

from sparsa.autotune.listing import tasks
from sparsa.autotune.tuner import tune

__all__ = ["tasks", "tune"]

tasks.__module__ = tune.__module__ = "sparsa"  # so that a pickle names them there in every release
