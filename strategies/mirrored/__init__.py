"""Data parallelism: every replica holds the whole model, and they add up their gradients."""

from torchdist.strategies.mirrored.strategy import MirroredStrategy, MultiWorkerMirroredStrategy

__all__ = ["MirroredStrategy", "MultiWorkerMirroredStrategy"]
