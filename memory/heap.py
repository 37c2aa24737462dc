"""The allocator's segments and blocks, as plain values, and the report on them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchdist.memory import allocator

MIB = 1 << 20
_GRAIN = 512


class Pool(NamedTuple):
    """The kind of request that a segment's free blocks can serve."""

    stream: int
    is_small: bool  # for requests of up to 1 MiB
    is_private: bool = False  # a CUDA graph's, or a MemPool's


class Block(NamedTuple):
    """One allocation, or a hole."""

    address: int
    size: int
    needs: int  # what it would take elsewhere, or 0 if it is free


class Segment(NamedTuple):
    """One allocation from the device, which the allocator cuts into blocks."""

    address: int
    size: int
    pool: Pool
    is_expandable: bool
    blocks: list[Block]


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def parse(segments: Iterable[dict[str, Any]]) -> list[Segment]:
    parsed = []
    for segment in segments:
        blocks, address = [], segment["address"]
        for block in segment["blocks"]:
            size = block["size"]
            needs = (
                0
                if block["state"] == "inactive"
                else min(size, round_up(block.get("requested_size") or size, _GRAIN))
            )
            blocks.append(Block(address, size, needs))
            address += size
        pool = Pool(
            segment["stream"], segment["segment_type"] == "small", any(segment.get("segment_pool_id", ()))
        )
        parsed.append(
            Segment(
                segment["address"], segment["total_size"], pool, bool(segment.get("is_expandable")), blocks
            )
        )
    return parsed


def describe(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if abs(size) < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} bytes" if unit == "bytes" else f"{size:.2f} {unit}"


@dataclass(frozen=True)
class Report:
    """A device's memory, in bytes. `fragmentation` is the share of the free ones outside the largest hole."""

    allocated: int = 0
    reserved: int = 0
    free: int = 0
    largest_free: int = 0
    fragmentation: float = 0.0

    def __str__(self) -> str:
        sizes = {
            "allocated": self.allocated,
            "reserved": self.reserved,
            "free": self.free,
            "largest free": self.largest_free,
        }
        rows = {name: describe(size) for name, size in sizes.items()} | {
            "fragmentation": f"{self.fragmentation:.0%}"
        }
        return "\n".join(f"{name:<14}{text:>12}" for name, text in rows.items())


class Heap(NamedTuple):
    """All of one device's segments."""

    segments: list[Segment]
    unreserved: int

    @classmethod
    def of(cls, device: int) -> "Heap":
        return cls(parse(allocator.segments(device)), allocator.unreserved(device))

    def blocks(self) -> Iterator[Block]:
        return (block for segment in self.segments for block in segment.blocks)

    def report(self) -> Report:
        reserved = sum(segment.size for segment in self.segments)
        allocated = sum(block.size for block in self.blocks() if block.needs)
        # The allocator gives these back by itself before it fails.
        idle = sum(
            segment.size
            for segment in self.segments
            if not segment.pool.is_private and not any(block.needs for block in segment.blocks)
        )
        largest = max([self.unreserved + idle, *(block.size for block in self.blocks() if not block.needs)])
        free = reserved - allocated + self.unreserved
        return Report(allocated, reserved, free, largest, 1 - largest / free if free else 0.0)


def report(device: Any = None) -> Report:
    """The state of a GPU's memory. All zeros on any other device."""
    index = allocator.index_of(device)
    return Report() if index is None else Heap.of(index).report()
