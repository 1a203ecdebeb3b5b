"""Sparsa inside PyTorch."""

from importlib.util import find_spec

from sparsa.errors import MissingExtraError

if find_spec("torch") is None:
    raise MissingExtraError('sparsa.torch needs PyTorch; in a clone of Sparsa, run: pip install ".[torch]"')

from sparsa.torch import collating, distributed, optim  # noqa: F401
from sparsa.torch.bag_collection import EmbeddingBagCollection
from sparsa.torch.clipping import clip_grad_norm_, clip_grad_value_
from sparsa.torch.embeddings import Embedding, EmbeddingBag
from sparsa.torch.model_export import export
from sparsa.torch.optimizing import optimize
from sparsa.torch.reporting import Decision, Report, report

__all__ = [
    "Decision",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Report",
    "clip_grad_norm_",
    "clip_grad_value_",
    "distributed",
    "export",
    "optim",
    "optimize",
    "report",
]
