"""Embedding tables whose rows are spread over the ranks."""

from torchdist.embedding.collection import EmbeddingCollection
from torchdist.embedding.hashing import hash_ids
from torchdist.embedding.tables import ShardedEmbedding, ShardedEmbeddingBag

__all__ = ["EmbeddingCollection", "ShardedEmbedding", "ShardedEmbeddingBag", "hash_ids"]
