"""Chooses what to move, from the heap's layout alone."""

import bisect
import heapq
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from torchdist.memory.heap import MIB, Block, Heap, Pool, Segment, round_up

_SMALL_SEGMENT = 2 * MIB
_LEAST_SLAB = 10 * MIB  # a smaller request would get a segment of 20 MiB
_LARGE_PAGE = 20 * MIB  # of an expandable segment
_TRIED = 6  # of the cheapest runs


class Request(NamedTuple):
    """An allocation to make room for: a free block of the pool, or else a new segment."""

    pool: Pool
    block: int
    segment: int


class Region(NamedTuple):
    """Neighbouring blocks of one segment, to be emptied."""

    pool: Pool
    blocks: list[Block]
    size: int
    live: int
    returns: int  # what the device can then have back


class Plan(NamedTuple):
    """Which regions to empty, and where their blocks go."""

    regions: list[Region]
    homeless: dict[Pool, list[Block]]  # for which no hole outside the regions has room
    slabs: dict[Pool, int]  # new segments for those; where there is none, they return to their region
    through_host: bool  # whether the homeless must wait there

    @property
    def cost(self) -> tuple[int, bool]:
        return sum(region.live for region in self.regions), self.through_host


def _page(pool: Pool) -> int:
    return _SMALL_SEGMENT if pool.is_small else _LARGE_PAGE


def _in_strides(blocks: list[Block], stride: int) -> list[list[Block]]:
    return [list(part) for _, part in itertools.groupby(blocks, lambda block: block.address // stride)]


def _region(segment: Segment, blocks: list[Block]) -> Region:
    size = sum(block.size for block in blocks)
    returns = size if size == segment.size else 0
    if segment.is_expandable and not returns:
        page, start = (
            _page(segment.pool),
            blocks[0].address - segment.address,
        )
        returns = max(0, (start + size) // page * page - round_up(start, page))
    return Region(segment.pool, blocks, size, sum(block.needs for block in blocks), returns)


def _small_segments(sizes: list[int]) -> int:
    """How many the allocator fills, largest first. Each may end in a gap nearly as large as a block."""
    count, gaps = 0, list[int]()
    for size in sorted(sizes, reverse=True):
        if (place := bisect.bisect_left(gaps, size)) == len(gaps):
            count += 1
            gaps.append(_SMALL_SEGMENT)
        if rest := gaps.pop(place) - size:
            bisect.insort(gaps, rest)
    return count


class Planner:
    """Makes plans for one heap."""

    def __init__(self, heap: Heap, movable: Container[int]) -> None:
        """`movable` has addresses."""
        self._unreserved = heap.unreserved
        self._is_expandable = any(segment.is_expandable for segment in heap.segments)
        self._runs: list[tuple[Segment, list[Block]]] = []  # with nothing in them that must stay
        self._holes: dict[Pool, list[tuple[int, int]]] = {}
        for segment in heap.segments:
            if not segment.pool.is_private:
                runs = itertools.groupby(
                    segment.blocks, lambda block: not block.needs or block.address in movable
                )
                self._runs += [(segment, list(run)) for is_clear, run in runs if is_clear]
                self._holes.setdefault(segment.pool, []).extend(
                    (block.size, block.address) for block in segment.blocks if not block.needs
                )
        for holes in self._holes.values():
            holes.sort()

    def _slab(self, pool: Pool, blocks: list[Block]) -> int:
        if pool.is_small:
            return _small_segments([block.needs for block in blocks]) * _SMALL_SEGMENT
        total = sum(block.needs for block in blocks)
        return (
            round_up(total, _LARGE_PAGE)
            if self._is_expandable
            else max(_LEAST_SLAB, round_up(total, _SMALL_SEGMENT))
        )

    def _homeless(self, regions: list[Region]) -> dict[Pool, list[Block]]:
        """As the allocator would place the blocks, largest first, each in the smallest hole that fits."""
        homeless: dict[Pool, list[Block]] = {}
        for pool in {region.pool for region in regions}:
            blocks = [block for region in regions if region.pool == pool for block in region.blocks]
            inside = {block.address for block in blocks if not block.needs}
            holes = [size for size, address in self._holes[pool] if address not in inside]
            for block in sorted((block for block in blocks if block.needs), key=lambda block: -block.needs):
                if (place := bisect.bisect_left(holes, block.needs)) == len(holes):
                    homeless.setdefault(pool, []).append(block)
                elif (rest := holes.pop(place) - block.needs) > (0 if pool.is_small else MIB):
                    bisect.insort(holes, rest)
        return homeless

    def _giving_back(self, regions: list[Region]) -> Plan:
        homeless = self._homeless(regions)
        slabs = {pool: self._slab(pool, blocks) for pool, blocks in homeless.items()}
        return Plan(regions, homeless, slabs, sum(slabs.values()) > self._unreserved)

    def _gain(self, plan: Plan) -> int:
        return sum(region.returns for region in plan.regions) - sum(plan.slabs.values())

    # Making one large hole

    def _windows(self, request: Request, counts_live: bool) -> Iterator[tuple[int, int, int, int]]:
        """The live bytes, run and bounds of each window that has room, emptied or only packed."""
        for number, (segment, run) in enumerate(self._runs):
            start = size = live = 0
            for stop, block in enumerate(run if segment.pool == request.pool else (), start=1):
                size, live = size + block.size, live + block.needs
                while start < stop and size - live * (not counts_live) >= request.block:
                    yield live, number, start, stop
                    size, live, start = size - run[start].size, live - run[start].needs, start + 1

    def _holes_for(self, request: Request) -> Iterator[Plan]:
        for counts_live, count in ((True, _TRIED), (False, 1)):
            for _, number, start, stop in heapq.nsmallest(count, self._windows(request, counts_live)):
                segment, run = self._runs[number]
                plan = self._giving_back([region := _region(segment, run[start:stop])])
                if not plan.through_host:
                    yield plan
                elif region.size - sum(block.needs for block in plan.homeless[region.pool]) >= request.block:
                    yield plan._replace(slabs={})

    # Giving segments back

    def _returnable(self) -> list[Region]:
        """Those that waste anything, emptiest first. An expandable segment counts as many."""
        regions = []
        for segment, run in self._runs:
            parts = _in_strides(run, 8 * _page(segment.pool)) if segment.is_expandable else [run]
            regions += [_region(segment, part) for part in parts]
        return sorted(
            (each for each in regions if each.returns > each.live), key=lambda each: each.live / each.returns
        )

    def _segments_for(self, request: Request) -> Iterator[Plan]:
        lacking, regions = request.segment - self._unreserved, self._returnable()
        if self._is_expandable:
            lacking = round_up(request.segment, _page(request.pool)) - self._unreserved
        for region in heapq.nsmallest(
            2, (each for each in regions if each.returns >= lacking), key=lambda each: each.live
        ):
            if self._gain(plan := self._giving_back([region])) >= lacking:
                yield plan
        count = bisect.bisect_left(list(itertools.accumulate(each.returns for each in regions)), lacking) + 1
        while count <= len(regions):
            if self._gain(plan := self._giving_back(regions[:count])) >= lacking:
                yield plan
                return
            count = min(count + 1 + count // 2, max(len(regions), count + 1))

    def cheapest(self, request: Request) -> Plan | None:
        plans: Iterable[Plan] = itertools.chain(self._holes_for(request), self._segments_for(request))
        return min(plans, key=lambda plan: plan.cost, default=None)

    def thorough(self) -> Plan:
        """Repack whatever wastes memory, in each pool where that gains any."""
        regions = [_region(segment, run) for segment, run in self._runs]
        wasteful = [region for region in regions if region.returns > region.live]
        pools = {region.pool for region in wasteful}
        gainful = {
            pool
            for pool in pools
            if self._gain(self._giving_back([each for each in wasteful if each.pool == pool])) > 0
        }
        return self._giving_back([region for region in wasteful if region.pool in gainful])
