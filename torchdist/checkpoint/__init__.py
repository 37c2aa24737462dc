"""Checkpoints: their format, saving them in shares, restoring them on any replicas, and preemption."""

from torchdist.checkpoint.checkpointer import Checkpointer

__all__ = ["Checkpointer"]
