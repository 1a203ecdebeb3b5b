"""NVIDIA GPUs as a target of the same pipeline: schedules, lowering and launching."""
