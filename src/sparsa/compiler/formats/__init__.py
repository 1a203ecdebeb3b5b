"""The format language: coordinate maps and level kinds."""
