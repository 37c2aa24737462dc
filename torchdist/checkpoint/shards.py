"""Whether the survivors hold every shard of the weights, and moving their rows to the new owners."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchdist.checkpoint import items
from torchdist.collectives.communicator import Communicator
from torchdist.parameters import parameters_of
from torchdist.raw import is_dtensor
from torchdist.regions import Region, Stored
from torchdist.sharding import sharding_of

_CALL = "moving the shards"


def dtensors_of(item: items.Item) -> list[Tensor]:
    if isinstance(item, items.OptimizerItem):
        return list(filter(is_dtensor, parameters_of(item.held)))
    return list(filter(is_dtensor, item.held.parameters())) if isinstance(item, items.ModelItem) else []


def held_here(held: list[items.Item]) -> list[list[int]]:
    """For each way in which a model is sharded: the number of shards, and which this rank has."""
    owners = filter(None, {sharding_of(each).across for item in held for each in dtensors_of(item)})
    return [[each.size, each.rank] for each in owners]


def cover_every_shard(holdings: Iterable[list[list[int]]]) -> bool:
    """Of some ranks, from what `held_here` gave them."""
    found = {(count, index) for each in holdings for count, index in each}
    return all((count, index) in found for count in {count for count, _ in found} for index in range(count))


def _senders(held: list[range], taker: int) -> dict[range, int]:
    """For each shard, the taker itself if it has it. Otherwise its copies take turns."""
    holders: dict[range, list[int]] = {}
    for rank, rows in enumerate(held):
        holders.setdefault(rows, []).append(rank)
    return {rows: taker if taker in each else each[taker % len(each)] for rows, each in holders.items()}


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


@dataclass(eq=False)
class Scattered(Stored):
    """Stands for a tensor of a checkpoint, but its rows are in the ranks' memory. All must read it."""

    comm: Communicator
    own: Tensor
    rows: range  # of `own`. It is empty on a rank whose values are out of date
    is_moved: bool = False

    def read(self, region: Region | None = None, into: Tensor | None = None) -> Tensor:
        assert region is not None
        if not self.is_moved:  # a tied weight is read twice
            self.own, self.is_moved = self._move(region.span), True
        return self.own

    def _move(self, rows: range) -> Tensor:
        comm, mine = self.comm, [[each.start, each.stop] for each in (self.rows, rows)]
        held, wanted = (
            [range(*each) for each in side] for side in zip(*comm.gather_values(mine, _CALL), strict=True)
        )
        outgoing = []
        for taker, theirs in enumerate(wanted):
            is_ours = _senders(held, taker)[self.rows] == comm.rank
            span = _overlap(self.rows, theirs) if is_ours else range(0)
            start = span.start - self.rows.start if span else 0
            outgoing.append(self.own[start : start + len(span)].contiguous())
        incoming = comm.all_to_all(outgoing, _CALL)
        assert sum(map(len, incoming)) == len(rows)
        return torch.cat(
            [incoming[rank] for rank in sorted(range(comm.size), key=lambda each: held[each].start)]
        )
