"""Members of one host, through slots of shared memory that stay in the cache.

Tensors pass in rounds: each member fills its slot, all meet, and each reads the others'. Rounds
alternate between two sets of slots, so nobody overwrites what a slower member is still reading.
"""

from ctypes import memmove
from itertools import accumulate

import torch
from torch import Tensor

from torchdist.collectives.transports.base import Watch, combine
from torchdist.collectives.transports.segment import Segment, fence


class SharedMemory:
    def __init__(self, segment: Segment, rank: int, watch: Watch) -> None:
        self._segment, self._rank, self._watch = segment, rank, watch
        self._size, self._slot_bytes = segment.members, segment.slot_bytes
        self._offsets = [
            [segment.slots_offset + (2 * member + side) * segment.slot_bytes for member in range(self._size)]
            for side in (0, 1)
        ]
        self._addresses = [[segment.address + offset for offset in side] for side in self._offsets]
        self._typed: dict[torch.dtype, list[list[Tensor]]] = {}
        self._round = 0

    def _slots(self, dtype: torch.dtype) -> list[Tensor]:
        if dtype not in self._typed:
            count = self._slot_bytes // dtype.itemsize
            with torch.inference_mode(False):
                self._typed[dtype] = [
                    [
                        torch.frombuffer(self._segment.memory, dtype=dtype, count=count, offset=at)
                        for at in side
                    ]
                    for side in self._offsets
                ]
        return self._typed[dtype][self._round & 1]

    def _all_arrived(self) -> bool:
        return min(self._segment.arrivals) >= self._round

    def _meet(self) -> None:
        self._round += 1
        fence()
        self._segment.arrivals[self._rank] = self._round
        if not self._all_arrived():
            self._watch.wait_until(self._all_arrived)
        fence()

    def all_reduce(self, source: Tensor, result: Tensor, op: str) -> None:
        step = self._slot_bytes // source.element_size()
        for part, out in zip(source.split(step), result.split(step), strict=True):
            slots, count = self._slots(source.dtype), len(part)
            memmove(self._addresses[self._round & 1][self._rank], part.data_ptr(), part.nbytes)
            self._meet()
            if self._size <= 2:
                combine(slots if count == step else [slot[:count] for slot in slots], op, out)
                continue
            # Each member reduces one share, so that its work does not grow with the group.
            bounds = [count * member // self._size for member in range(self._size + 1)]
            start, end = bounds[self._rank : self._rank + 2]
            mine = self._slots(source.dtype)[self._rank][: end - start]
            combine([slot[start:end] for slot in slots], op, mine)
            addresses, width = self._addresses[self._round & 1], source.element_size()
            self._meet()
            for address, start, end in zip(addresses, bounds, bounds[1:], strict=False):
                memmove(out.data_ptr() + start * width, address, (end - start) * width)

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
            high, addresses = low + self._slot_bytes, self._addresses[self._round & 1]
            if low < len(source):
                memmove(addresses[self._rank], source.data_ptr() + low, min(high, len(source)) - low)
            self._meet()
            for member, start, end, target in wanted:
                first, last = max(start, low), min(end, high)
                if first < last:
                    memmove(target + first - start, addresses[member] + first - low, last - first)
