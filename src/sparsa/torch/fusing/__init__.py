"""Replaces the lookups in a PyTorch graph, and the elementwise work around them, with jitted functions."""
