"""Compaction from start to end: look, plan, move."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchdist.memory import allocator, census, moving
from torchdist.memory.heap import Heap
from torchdist.memory.planning import Planner, Request

_lock = threading.RLock()
_inside = threading.local()


@dataclass(frozen=True)
class Compaction:
    """What `defragment` did. `unmoved` has the live bytes that could not have been moved, by the reason."""

    moved_bytes: int = 0
    released_bytes: int = 0
    unmoved: dict[str, int] = field(default_factory=dict)


def is_under_way() -> bool:
    """On this thread, whose own failed allocations must start no further recovery."""
    return getattr(_inside, "depth", 0) > 0


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    with _lock:
        _inside.depth = getattr(_inside, "depth", 0) + 1
        try:
            moving.put_back_staged()
            yield
        finally:
            _inside.depth -= 1
            allocator.forget_failures()


def compact(device: int, request: Request | None, headroom: int | None = None) -> Compaction:
    """Move the least that makes room for the request, or without one all that gains anything.

    With `headroom`, do the latter, and give the request's pool all the free memory but that many bytes.
    """
    heap = Heap.of(device)
    found = census.take(heap)
    planner = Planner(heap, found.movable)
    plan = planner.thorough() if headroom is not None or request is None else planner.cheapest(request)
    if plan is None or not plan.regions or torch.cuda.is_current_stream_capturing():
        return Compaction(unmoved=dict(found.fixed))
    greed = None
    if request is not None and headroom is not None and request.pool in plan.slabs:
        greed, plan = moving.Greed(request, headroom), plan._replace(through_host=True)
    mover = moving.Mover(device, plan, found.movable)
    mover.run(greed)
    return Compaction(mover.moved, 0, dict(found.fixed))


def defragment(device: Any = None) -> Compaction:
    """Pack a GPU's live tensors, and give the gaps back to the device. Elsewhere it does nothing."""
    if (index := allocator.index_of(device)) is None:
        return Compaction()
    with exclusively():
        reserved = torch.cuda.memory_reserved(index)
        allocator.release_cached(index)
        done = compact(index, None)
        torch.cuda.empty_cache()
        return Compaction(
            done.moved_bytes, max(0, reserved - torch.cuda.memory_reserved(index)), done.unmoved
        )
