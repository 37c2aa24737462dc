"""Members of one host, through slots of shared memory that stay in the cache.

Tensors pass in rounds: each member fills a slot, all wait for each other, and each reads the others'. Rounds
alternate between two sets of slots, so nobody overwrites what a slower member is still reading.
"""

from ctypes import memmove
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from torchdist.collectives.transports.base import Watchdog, combine
from torchdist.collectives.transports.segment import Segment, fence

_ONE_ROUND_BYTES = 64 << 10  # up to here, a second barrier costs more than reducing everything
_KEPT_VIEWS = 1024


class SharedMemory:
    """The transport for CPU tensors on one host."""

    def __init__(self, segment: Segment, rank: int, watchdog: Watchdog) -> None:
        self._segment, self._rank, self._watchdog = segment, rank, watchdog
        self._size, self._slot_bytes = segment.members, segment.slot_bytes
        self._addresses = [
            [
                segment.address + segment.slots_offset + (2 * member + side) * self._slot_bytes
                for member in range(self._size)
            ]
            for side in (0, 1)
        ]
        self._views: dict[tuple[int, torch.dtype, int, int], Tensor] = {}
        self._round = self._barriers = 0

    def _next_slots(self) -> list[int]:
        """By member. They rotate, since a core writes faster to lines that it has just read."""
        self._round += 1
        addresses, turn = self._addresses[self._round & 1], (self._round >> 1) % self._size
        return addresses[turn:] + addresses[:turn]

    def _view(self, address: int, dtype: torch.dtype, start: int, end: int) -> Tensor:
        """Elements of a slot. A training loop asks for the same ones at every step, so they are kept."""
        view = self._views.get((address, dtype, start, end))
        if view is None:
            if len(self._views) >= _KEPT_VIEWS:
                self._views.clear()
            offset = address - self._segment.address + start * dtype.itemsize
            with torch.inference_mode(False):
                view = torch.frombuffer(self._segment.memory, dtype=dtype, count=end - start, offset=offset)
            self._views[address, dtype, start, end] = view
        return view

    def _all_arrived(self) -> bool:
        return min(self._segment.arrivals) >= self._barriers

    def _barrier(self) -> None:
        self._barriers += 1
        fence()
        self._segment.arrivals[self._rank] = self._barriers
        if not self._all_arrived():
            self._watchdog.wait_until(self._all_arrived)
        fence()

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        total = source.numel()
        if source.nbytes <= _ONE_ROUND_BYTES:
            slots = self._next_slots()
            memmove(slots[self._rank], source.data_ptr(), source.nbytes)
            self._barrier()
            combine([self._view(slot, source.dtype, 0, total) for slot in slots], op, result)
            return
        step = self._slot_bytes // source.element_size()
        for low in range(0, total, step):
            self._reduce_by_shares(source, result, op, low, min(step, total - low))

    def _reduce_by_shares(self, source: Tensor, result: Tensor, op: str, low: int, count: int) -> None:
        """Each member reduces one share, so that its work does not grow with the group."""
        rank, size, width = self._rank, self._size, source.element_size()
        bounds = [count * member // size for member in range(size + 1)]
        start, end = bounds[rank : rank + 2]
        origin, target = source.data_ptr() + low * width, result.data_ptr() + low * width
        slots = self._next_slots()
        memmove(slots[rank], origin, start * width)
        memmove(slots[rank] + end * width, origin + end * width, (count - end) * width)
        self._barrier()
        if start < end:
            own = source[low + start : low + end]
            theirs = [self._view(slot, source.dtype, start, end) for slot in slots if slot != slots[rank]]
            combine([own, *theirs], op, own if result is source else result[low + start : low + end])
            # It goes back where a part of it came from: those lines are in this core's cache already.
            memmove(slots[rank - 1] + start * width, target + start * width, (end - start) * width)
        self._barrier()
        for member, (start, end) in enumerate(pairwise(bounds)):
            if member != rank:
                memmove(target + start * width, slots[member - 1] + start * width, (end - start) * width)

    def reduce_scatter(self, source: Tensor, result: Tensor, op: str) -> None:
        """`source` has a part as long as `result` for each member."""
        rank, size, width, total = self._rank, self._size, source.element_size(), len(result)
        step = self._slot_bytes // width // (size - 1)
        for low in range(0, total, step):
            count, slots = min(step, total - low), self._next_slots()
            for place in range(size - 1):  # the next member's part comes first
                part = (rank + 1 + place) % size * total + low
                memmove(slots[rank] + place * count * width, source.data_ptr() + part * width, count * width)
            self._barrier()
            starts = {member: (rank - member - 1) % size * count for member in range(size) if member != rank}
            theirs = [
                self._view(slots[member], source.dtype, at, at + count) for member, at in starts.items()
            ]
            own = source[rank * total + low : rank * total + low + count]
            combine([own, *theirs], op, result[low : low + count])

    def all_gather(self, pieces: list[Tensor]) -> None:
        wanted = [(member, 0, len(piece), piece.data_ptr()) for member, piece in enumerate(pieces)]
        del wanted[self._rank]
        self._stream(pieces[self._rank], max(map(len, pieces)), wanted)

    def all_to_all(self, source: Tensor, result: Tensor, sizes: list[list[int]]) -> None:
        targets = accumulate((row[self._rank] for row in sizes), initial=result.data_ptr())
        wanted = [
            (member, sum(row[: self._rank]), sum(row[: self._rank + 1]), target)
            for (member, row), target in zip(enumerate(sizes), targets, strict=False)
        ]
        self._stream(source, max(map(sum, sizes)), wanted)

    def _stream(self, source: Tensor, longest: int, wanted: list[tuple[int, int, int, int]]) -> None:
        """Show `source` to all, and copy bytes `start` to `end` of each `member`'s to `target`."""
        for low in range(0, longest, self._slot_bytes):
            high, addresses = low + self._slot_bytes, self._next_slots()
            if low < len(source):
                memmove(addresses[self._rank], source.data_ptr() + low, min(high, len(source)) - low)
            self._barrier()
            for member, start, end, target in wanted:
                first, last = max(start, low), min(end, high)
                if first < last:
                    memmove(target + first - start, addresses[member] + first - low, last - first)
