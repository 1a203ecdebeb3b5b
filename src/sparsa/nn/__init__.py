"""Layers."""

from sparsa.nn.tables import Embedding, EmbeddingBag, SparseInputLinear

__all__ = ["Embedding", "EmbeddingBag", "SparseInputLinear"]
