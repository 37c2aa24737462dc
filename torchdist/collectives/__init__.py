"""Collectives that never hang. docs/architecture.md explains how the parts fit."""

from torchdist.collectives.calls import CancelScope, Handle, OrderingToken
from torchdist.collectives.control.job import abort, reset
from torchdist.collectives.group import Group

__all__ = ["CancelScope", "Group", "Handle", "OrderingToken", "abort", "reset"]
