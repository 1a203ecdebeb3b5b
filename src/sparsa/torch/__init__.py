"""Sparsa inside PyTorch."""

from importlib.util import find_spec

from sparsa.errors import MissingExtraError

if find_spec("torch") is None:
    raise MissingExtraError("sparsa.torch needs PyTorch; install it with: pip install 'sparsa[torch]'")
