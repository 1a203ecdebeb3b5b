"""Captures a module with `torch.export`, and compiles all of its `forward`."""
