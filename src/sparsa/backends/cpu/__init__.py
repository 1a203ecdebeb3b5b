"""Runs compiled programs on the CPU."""
