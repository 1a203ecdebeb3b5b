"""Sparsa inside Keras 3, on its PyTorch backend."""

from sparsa.keras import keras_backend  # noqa: F401  # first, since Keras fixes its backend when it is imported
from sparsa.keras.batching import batches
from sparsa.keras.layers import EmbeddingBag, SparseDense
from sparsa.keras.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "EmbeddingBag", "RMSprop", "SparseDense", "batches"]
