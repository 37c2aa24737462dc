"""Carries a plan out. A storage keeps its identity, so views, parameters and saved tensors follow it."""

import bisect
import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import UntypedStorage

from torchdist.errors import ResourceExhaustedError
from torchdist.memory import allocator
from torchdist.memory.heap import MIB, Block, Pool, describe
from torchdist.memory.planning import Plan, Region, Request

# The least size that a storage gets at each attempt to put it back. At the last, a small one that has found
# no segment of its own grows until the large pool's free blocks can take it.
_ATTEMPTS = (0, 0, 0, MIB + 1)


class Greed(NamedTuple):
    """The request's pool takes all that is free into its slab, whose rest then serves the request."""

    request: Request
    headroom: int  # left to the device, for other pools and libraries, unless the request needs it

    def slab(self, least: int, available: int) -> int:
        return min(available, max(available - self.headroom, least + self.request.segment)) >> 21 << 21


class _Staged(NamedTuple):
    """A storage whose values wait in host memory."""

    storage: UntypedStorage
    copy: UntypedStorage  # on the host
    device: int
    stream: int


_staged: list[_Staged] = []  # outlives a move that fails, so that the next can finish it


def host_bytes(size: int) -> torch.Tensor:
    """NumPy's, so that it is on the host whatever torch's default device and allocators are."""
    return torch.from_numpy(np.empty(size, np.uint8))


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """A handler may raise, or save a checkpoint, while tensors are away."""
    is_main = threading.current_thread() is threading.main_thread()
    handled = [number for number in signal.valid_signals() if is_main and callable(signal.getsignal(number))]
    arrived: list[int] = []
    before = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def _put_back(staged: _Staged, least_bytes: int) -> None:
    size = staged.copy.nbytes()
    with allocator.on_stream(staged.device, staged.stream):
        if staged.storage.nbytes() < size:
            staged.storage.resize_(max(size, least_bytes))
        whole = staged.storage.nbytes() == size
        (staged.storage if whole else staged.storage[:size]).copy_(staged.copy)


def put_back_staged() -> None:
    """Largest first. One that fails keeps no other away."""
    trouble: BaseException | None = None
    for least_bytes in _ATTEMPTS:
        for staged in sorted(_staged, key=lambda each: -each.copy.nbytes()):
            try:
                _put_back(staged, least_bytes)
            except BaseException as error:
                trouble = trouble or error
            else:
                _staged.remove(staged)
    if _staged:
        raise ResourceExhaustedError(
            f"{len(_staged)} tensors ({describe(sum(each.copy.nbytes() for each in _staged))}) are waiting "
            "in host memory, because something else took their room on the GPU while they were being moved. "
            "Use no tensor until you have freed that much and called memory.defragment(), which puts them "
            "back."
        ) from trouble
    if trouble is not None and not isinstance(trouble, torch.OutOfMemoryError):
        raise trouble


def _edges(regions: Iterable[Region]) -> list[int]:
    return sorted(region.blocks[0].address + offset for region in regions for offset in (0, region.size))


class Mover:
    """Moves one plan's blocks: on the device where there is room, and else through the host."""

    def __init__(self, device: int, plan: Plan, storages: dict[int, UntypedStorage]) -> None:
        self._device, self._plan, self._storages = device, plan, storages
        self._edges = _edges(plan.regions)
        self._plugs: list[UntypedStorage] = []
        self.moved = 0

    def _find_room(self, size: int) -> bool:
        """Have the next request of that size land outside the regions, by plugging what is offered inside."""
        while (offer := allocator.try_allocating(self._device, size)) is not None:
            if not bisect.bisect_right(self._edges, offer.data_ptr()) % 2:
                return True
            self._plugs.append(offer)
        return False

    def _move_on_device(self, pool: Pool, block: Block) -> bool:
        storage = self._storages[block.address]
        with allocator.on_stream(self._device, pool.stream):
            if has_room := self._find_room(storage.nbytes()):
                storage.resize_(storage.nbytes())  # allocates, copies, and only then frees
                self.moved += storage.nbytes()
        return has_room

    def _reserve(self, pool: Pool, size: int) -> bool:
        """One segment, which stays cached, so that blocks are cut from it without each being rounded up."""
        with allocator.on_stream(self._device, pool.stream):
            return pool.is_small or self._find_room(size)

    def _stage(self, pool: Pool, block: Block) -> None:
        storage = self._storages[block.address]
        copy = host_bytes(storage.nbytes()).untyped_storage()
        copy.copy_(storage)
        _staged.append(_Staged(storage, copy, self._device, pool.stream))
        storage.resize_(0)
        self.moved += copy.nbytes()

    def _move_all(self, blocks: list[tuple[Pool, Block]]) -> list[tuple[Pool, Block]]:
        """Returns those that found no room."""
        return [
            pair
            for pair in sorted(blocks, key=lambda pair: -pair[1].needs)
            if not self._move_on_device(*pair)
        ]

    def run(self, greed: Greed | None = None) -> None:
        plan = self._plan
        homeless = [(pool, block) for pool, blocks in plan.homeless.items() for block in blocks]
        addresses = {block.address for _, block in homeless}
        housed = [
            (region.pool, block)
            for region in plan.regions
            for block in region.blocks
            if block.needs and block.address not in addresses
        ]
        torch.cuda.synchronize(self._device)
        try:
            left = self._move_all(housed)
            has_room = not plan.through_host
            if not has_room and housed and plan.slabs and not greed:  # what has left may have made some
                self._plugs.clear()
                torch.cuda.synchronize(self._device)
                torch.cuda.empty_cache()
                self._edges = _edges(
                    each for each in plan.regions if any(block.address in addresses for block in each.blocks)
                )
                has_room = allocator.unreserved(self._device) >= sum(plan.slabs.values())
            if has_room:
                for pool, size in plan.slabs.items():
                    self._reserve(pool, size)
                homeless = self._move_all(homeless)
        finally:
            self._plugs.clear()
            torch.cuda.synchronize(self._device)
        if homeless or left:
            self._go_through_host([*homeless, *left], greed)

    def _go_through_host(self, blocks: list[tuple[Pool, Block]], greed: Greed | None) -> None:
        with _signals_deferred():
            try:
                for pool, block in blocks:
                    self._stage(pool, block)
                if self._plan.slabs:
                    torch.cuda.empty_cache()
                    self._edges = []  # their addresses may now be given out again
                    for pool, size in self._plan.slabs.items():
                        available = allocator.unreserved(self._device) - sum(self._plan.slabs.values()) + size
                        wanted = greed.slab(size, available) if greed and pool == greed.request.pool else size
                        if not (wanted > size and self._reserve(pool, wanted)):
                            self._reserve(pool, size)
            finally:
                put_back_staged()
                torch.cuda.synchronize(self._device)
