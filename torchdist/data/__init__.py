"""A loader's batches, cut into one slice for each replica."""

from torchdist.data.loader import DistributedLoader
from torchdist.data.passes import Passes, Slice

__all__ = ["DistributedLoader", "Passes", "Slice"]
