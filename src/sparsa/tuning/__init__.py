"""Finds the fastest formats and schedules for a program on the user's data, by measuring."""

from sparsa.tuning.listing import tasks
from sparsa.tuning.program import tune

__all__ = ["tasks", "tune"]
