"""What is tried after one failure, cheapest first, and what is said about it."""

import logging
import time
from collections.abc import Iterator

import torch

from torchdist.errors import ResourceExhaustedError
from torchdist.memory import allocator, census, compaction, evictables
from torchdist.memory.allocator import Failure
from torchdist.memory.heap import MIB, Heap, Pool, describe
from torchdist.memory.planning import Request

_log = logging.getLogger("torchdist.memory")
# torch_xla does not always keep the status code in its message.
_XLAS_WORDS = (
    "RESOURCE_EXHAUSTED",
    "Out of memory allocating",
    "Ran out of memory in memory space",
    "Error allocating device buffer",
)
_HEADROOM_SHARES = (128, 32, 8)  # the device is left one part in so many
_SMALL_SEGMENT = 2 * MIB
_SHARED_SEGMENT = 20 * MIB  # what the allocator wants for any request from 1 to 10 MiB


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        type(error) in (RuntimeError, ValueError) and any(words in str(error) for words in _XLAS_WORDS)
    )


def _requests(failure: Failure) -> list[Request]:
    """What the request may have been, the easiest first. The allocator tells only the segment's size."""
    pool = Pool(failure.stream, failure.size <= _SMALL_SEGMENT)
    blocks = {_SMALL_SEGMENT: [MIB], _SHARED_SEGMENT: [10 * MIB, _SHARED_SEGMENT]}.get(
        failure.size, [failure.size]
    )
    return [Request(pool, block, failure.size) for block in blocks if failure.size]


class Recovery:
    """Frees memory for one piece of work. Call `advance` after each of its failures."""

    def __init__(self) -> None:
        self._failure: Failure | None = None
        self._done: list[str] = []
        self._seconds, self._wanted = 0.0, 0
        self._steps = self._ladder()

    def advance(self, failure: Failure | None, until_it_fits: bool = False) -> bool:
        """Take the next step that changes anything, and with `until_it_fits` more. False if none is left."""
        self._failure, start = failure, time.perf_counter()
        count = len(self._done)
        if failure is not None:  # the request, and what the work that failed has since let go of
            self._wanted = failure.size + max(
                0, failure.allocated - torch.cuda.memory_allocated(failure.device)
            )
        with compaction.exclusively():
            for done in self._steps:
                self._done.append(done)
                if not until_it_fits or self._fits():
                    break
        self._seconds += time.perf_counter() - start
        return len(self._done) > count

    def _free(self) -> int:
        assert self._failure is not None
        device = self._failure.device
        return (
            torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
            + allocator.unreserved(device)
        )

    def has_room_in_all(self) -> bool:
        return self._failure is not None and self._free() >= self._wanted

    def _fits(self) -> bool:
        if (failure := self._failure) is None:
            return False
        if failure.size > torch.cuda.mem_get_info(failure.device)[1]:
            return True  # nothing that is done here could matter
        if not self.has_room_in_all():
            return False
        with allocator.on_stream(failure.device, failure.stream):
            return all(
                allocator.try_allocating(failure.device, each.block) is not None
                for each in _requests(failure)[:1]
            )

    def _ladder(self) -> Iterator[str]:
        if self._failure is not None:
            allocator.release_cached(self._failure.device)
            yield "collected garbage and released cached blocks"
        for done in evictables.evict_idle():
            if self._failure is not None:
                allocator.release_cached(self._failure.device)
            yield done
        if self._failure is None:
            if not self._done:
                yield "found nothing to unload"
            return
        device = self._failure.device
        for request in _requests(self._failure):
            yield from self._compact(device, request, None)
        # Last, one segment for nearly all that is free, made again and smaller if another pool starves.
        served: Request | None = None
        for share in _HEADROOM_SHARES:
            for request in _requests(self._failure)[:1] if self._failure else ():
                if served is not None and request.pool == served.pool:
                    return
                served = request if served is None or served.pool.is_small else served
                yield from self._compact(device, served, torch.cuda.mem_get_info(device)[1] // share)

    def _compact(self, device: int, request: Request, headroom: int | None) -> Iterator[str]:
        least = request.block // (1 if request.segment > _SHARED_SEGMENT else 10)
        is_possible = self._failure is not None and self._free() >= least
        if is_possible and (moved := compaction.compact(device, request, headroom).moved_bytes):
            yield f"moved {describe(moved)} of live tensors"

    def _asked(self) -> str:
        if self._failure is None or not self._failure.size:
            return "an allocation"
        return f"{describe(self._failure.size)} on cuda:{self._failure.device}"

    def log(self, then: str) -> None:
        if self._done:
            _log.warning(
                "torchdist: no room for %s, so %s, in %.2f s, and %s.",
                self._asked(),
                ", ".join(self._done),
                self._seconds,
                then,
            )

    def give_up(self, error: BaseException, failure: Failure | None, why: str = "") -> ResourceExhaustedError:
        if isinstance(error, ResourceExhaustedError):  # from an operation inside the step, which knew more
            return ResourceExhaustedError(
                f"{error}\n{why}" + "".join(f" Before that: {each}." for each in self._done)
            )
        self._failure = failure
        lines = [f"Out of memory: no room for {self._asked()}.{why and ' '}{why}"]
        if failure is None:
            lines.append(str(error).strip().partition("\n")[0][:500])
        else:
            with compaction.exclusively():
                heap = Heap.of(failure.device)
                state, fixed = heap.report(), census.take(heap).fixed
            lines.append(
                f"Live: {describe(max(state.allocated, failure.allocated))} when it failed. Free now: "
                f"{describe(state.free)}, of which the largest piece is {describe(state.largest_free)}."
            )
            lines += [f"Could not move: {describe(size)} {reason}." for reason, size in fixed.items()]
        lines.append(f"Tried: {'; '.join(self._done) or 'nothing'}.")
        if busy := evictables.in_use():
            lines.append(f"In use, and so not unloaded: {', '.join(busy)}.")
        lines.append(
            "Use a smaller batch, activation checkpointing or shard_update, or let go of what is not needed."
        )
        return ResourceExhaustedError("\n".join(lines))
