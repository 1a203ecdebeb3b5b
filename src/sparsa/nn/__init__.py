"""Layers."""

import sys

from sparsa.nn import lookup_layers, pruned_linear
from sparsa.nn.lookup_layers import Embedding, EmbeddingBag, SparseInputLinear
from sparsa.nn.pruned_linear import Linear

__all__ = ["Embedding", "EmbeddingBag", "Linear", "SparseInputLinear"]

for _layer in Embedding, EmbeddingBag, Linear, SparseInputLinear:
    _layer.__module__ = __name__  # so that a pickle names it here, wherever a later release defines it
sys.modules.update({f"{__name__}.tables": lookup_layers, f"{__name__}.linear": pruned_linear})  # for 0.1's pickles
