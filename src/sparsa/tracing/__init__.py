"""Runs a Python function on tracers to record a Graph, and guards what it read from outside."""
