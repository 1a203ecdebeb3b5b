"""Training on several machines, with `torch.distributed`."""

from sparsa.torch.distributed.collectives import RankError, init
from sparsa.torch.distributed.replicas import DataParallel
from sparsa.torch.distributed.sharded_checkpoints import load, save
from sparsa.torch.distributed.sharded_collection import ShardedEmbeddingBagCollection
from sparsa.torch.distributed.shards import ShardedEmbedding, ShardedEmbeddingBag

__all__ = [
    "DataParallel",
    "RankError",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingBagCollection",
    "init",
    "load",
    "save",
]
