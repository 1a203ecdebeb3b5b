"""Nest: the IR of loops over tensor accesses, the steps that transform it, and default schedules."""
