"""Runs the passes, from a traced Graph to something that can be called."""
