"""NVIDIA GPUs as a target of the same pipeline: schedules, lowering, launching, and a simulator for tests."""
