"""Checkpoints: their format, saving them in shares, restoring them on any replicas, and preemption."""

from torchdist.checkpoint.checkpointer import Checkpointer
from torchdist.checkpoint.weights import load_weights

__all__ = ["Checkpointer", "load_weights"]
