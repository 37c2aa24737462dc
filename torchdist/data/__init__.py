"""A loader's batches, cut into one slice for each replica."""

from torchdist.data.loader import DistributedLoader
from torchdist.data.slices import Slice, SliceTracker

__all__ = ["DistributedLoader", "Slice", "SliceTracker"]
