"""The `sparsa` command."""

from sparsa.cli.application import main

__all__ = ["main"]
