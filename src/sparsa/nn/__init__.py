"""Layers."""

from sparsa.nn.linear import Linear
from sparsa.nn.tables import Embedding, EmbeddingBag, SparseInputLinear

__all__ = ["Embedding", "EmbeddingBag", "Linear", "SparseInputLinear"]
