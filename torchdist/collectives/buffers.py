"""Memory for results. The page faults of a new large tensor cost more than its whole transfer."""

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

_LARGE_BYTES = 16 << 20  # below this, malloc reuses memory by itself
_KEPT_BYTES = 256 << 20

# The memory of the last large result that was dropped. A loop usually asks for the same size again.
_spare: deque[mmap.mmap] = deque(maxlen=1)


def fresh(like: Tensor, shape: Sequence[int]) -> Tensor:
    """`like.new_empty(shape)`, except that a large one cannot be resized."""
    size = math.prod(shape) * like.element_size()
    if size < _LARGE_BYTES or not like.is_cpu:
        return like.new_empty(shape)
    memory = None
    with contextlib.suppress(IndexError):
        memory = _spare.pop()
    if memory is None or len(memory) != size:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    lease = memoryview(memory)  # the storage holds it for as long as any view of the result lives
    if size <= _KEPT_BYTES:
        weakref.finalize(lease, _spare.append, memory).atexit = False
    return torch.frombuffer(lease, dtype=like.dtype).view(shape).detach()


def release() -> None:
    _spare.clear()
