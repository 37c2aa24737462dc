"""The calls to torch's CUDA caching allocator, the private ones among them."""

import contextlib
import gc
import inspect
import re
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from torchdist.memory import patches
from torchdist.memory.patches import Change

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


class Failure(NamedTuple):
    """A request that the allocator could not meet."""

    device: int
    size: int  # of the segment that the allocator wanted, or 0 if that is not known
    stream: int
    allocated: int  # at that moment


_failures: deque[Failure] = deque(maxlen=1)
_plain_pools: "weakref.WeakSet[Any]" = weakref.WeakSet()  # those known to have no allocator of their own


def is_present() -> bool:
    return torch.cuda.is_available()


def is_in_use() -> bool:
    return bool(torch.cuda.is_initialized()) and torch.cuda.get_allocator_backend() == "native"


def is_capturing() -> bool:
    """Whether the current stream is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def index_of(device: Any) -> int | None:
    """None where there is nothing to look at."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    if device.type != "cuda" or not is_in_use():
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def _observe(device: int, size: int, *_: int) -> None:
    """The allocation fails whatever this does."""
    stream = torch.cuda.current_stream(device).cuda_stream
    _failures.append(Failure(device, size, stream, torch.cuda.memory_allocated(device)))


def watch() -> None:
    """Without starting CUDA, which would cost a context and forbid forking."""

    def attach() -> None:
        if torch.cuda.get_allocator_backend() == "native":  # the others take no observer
            torch._C._cuda_attach_out_of_memory_observer(_observe)  # type: ignore[attr-defined]

    if not patches.is_made(Change.FAILURES):
        patches.note(Change.FAILURES)
        torch.cuda._lazy_call(attach)


def forget_failures() -> None:
    _failures.clear()


def remember(failure: Failure | None) -> None:
    """For whoever catches the error next."""
    _failures.extend(filter(None, [failure]))


def failure_behind(error: BaseException) -> Failure | None:
    if not is_in_use():
        return None
    if _failures:
        return _failures.pop()
    found = re.search(r"Tried to allocate ([0-9.]+) (bytes|[KMG]iB)", str(error))
    size = int(float(found[1]) * _UNITS[found[2]]) if found else 0
    stream = torch.cuda.current_stream().cuda_stream
    return Failure(torch.cuda.current_device(), size, stream, torch.cuda.memory_allocated())


def segments(device: int) -> list[dict[str, Any]]:
    lean = (
        {"include_traces": False}
        if "include_traces" in inspect.signature(torch.cuda.memory_snapshot).parameters
        else {}
    )
    return [segment for segment in torch.cuda.memory_snapshot(**lean) if segment["device"] == device]


def unreserved(device: int) -> int:
    """What the allocator may still take from the device."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return max(0, min(free, allowed - torch.cuda.memory_reserved(device)))


@contextlib.contextmanager
def on_stream(device: int, stream: int) -> Iterator[None]:
    """A block belongs to the stream that it was allocated on."""
    own = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
    with torch.cuda.device(device), torch.cuda.stream(own):
        yield


def try_allocating(device: int, size: int) -> UntypedStorage | None:
    try:
        return UntypedStorage(size, device=torch.device("cuda", device))
    except torch.OutOfMemoryError:
        return None


def is_plainly_owned(storage: UntypedStorage) -> bool:
    """False of memory that NumPy has seen, that other processes share, or that is borrowed."""
    return storage.resizable() and torch._C._has_Standard_Deleter(storage._cdata)


def holders(storage: UntypedStorage) -> int:
    """The tensors on it, in Python or not."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def references(tensor: Any) -> int:
    """Its Python object's, and those from C++."""
    return int(tensor._use_count())


def _note_pool(
    init: Callable[..., None], pool: Any, allocator: Any = None, *args: Any, **kwargs: Any
) -> None:
    init(pool, allocator, *args, **kwargs)
    if allocator is None:
        _plain_pools.add(pool)


def release_cached(device: int) -> None:
    """Also that of idle pools, which the allocator empties only while nothing owns them."""
    gc.collect()
    by_pool: dict[tuple[int, ...], int] = {}
    for segment in segments(device) if _plain_pools else ():
        key = tuple(segment["segment_pool_id"])
        by_pool[key] = by_pool.get(key, 0) + segment["active_size"]
    idle = [pool.id for pool in _plain_pools if by_pool.get(pool.id) == 0 and pool.use_count() == 1]
    try:
        for pool in idle:
            torch._C._cuda_releasePool(device, pool)
        torch.cuda.empty_cache()
    finally:
        for pool in idle:
            torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
            torch._C._cuda_endAllocateToPool(device, pool)


if torch.backends.cuda.is_built():
    patches.wrap(Change.POOLS, torch.cuda.MemPool, "__init__", _note_pool)
