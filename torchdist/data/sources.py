"""The three ways to get this replica's slices. Each yields a batch and every replica's number of rows."""

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from torchdist.collectives import codec
from torchdist.collectives.operations import share_sizes
from torchdist.collectives.team import Team
from torchdist.data import batches
from torchdist.data.agreement import check_lengths, length_of

Slices = Iterator[tuple[Any, list[int]]]

_NEXT = "next(loader)"
_END = object()


def is_indexed(loader: Any) -> bool:
    """Whether its batches are just what its batch sampler picks from its dataset."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, IterableDataset)
    )


def _bounds(sizes: list[int], rank: int) -> tuple[int, int]:
    """A replica with no rows gets the first as a stand-in."""
    start = sum(sizes[:rank])
    return (start, start + sizes[rank]) if sizes[rank] else (0, 1)


def _cannot_cut(why: object) -> str:
    return (
        f"This batch cannot be cut into slices: {why}. Make dimension 0 the rows of every tensor, or use a "
        "DataLoader over an indexable dataset, whose batches may have any form."
    )


class _SliceSampler:
    """Runs the user's batch sampler on the chief, at the moments when the plain loader would."""

    def __init__(self, sampler: Iterable[Any], team: Team) -> None:
        self._sampler, self._team = sampler, team
        self.sizes: deque[list[int]] = deque()  # of the latest pass's batches that are on their way

    def __iter__(self) -> Iterator[list[Any]]:
        self.sizes = deque()
        return self._slices(iter(self._sampler if self._team.rank == 0 else ()), self.sizes)

    def _slices(self, index_lists: Iterator[Any], queued: deque[list[int]]) -> Iterator[list[Any]]:
        team = self._team
        while True:
            indices = next(index_lists, None)
            if indices is not None:
                indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            if (indices := team.broadcast_value(indices, _NEXT)) is None:
                return
            if not indices:
                raise ValueError("The batch sampler gave a batch with no rows. Make it skip such batches.")
            queued.append(share_sizes(len(indices), team.size))
            yield indices[slice(*_bounds(queued[-1], team.rank))]


class Indexed:
    """Each replica loads and collates its own rows."""

    def __init__(self, loader: DataLoader[Any], team: Team) -> None:
        assert loader.batch_sampler is not None
        self._team, self._sampler = team, _SliceSampler(loader.batch_sampler, team)
        # A copy keeps a subclass and its settings. DataLoader forbids assigning a sampler, hence `vars`.
        self._loader = copy.copy(loader)
        vars(self._loader).update(batch_sampler=self._sampler, in_order=True, _iterator=None)
        if team.rank != 0:
            self._loader.generator = (
                None  # seeded like the chief's, it would repeat its workers' augmentations
            )

    def start(self) -> Slices:
        check_lengths(self._team.gather_values(length_of(self._loader.dataset), "iter(loader)"), "dataset")
        # With workers, batches are requested ahead; the sampler queues their sizes in the same order.
        return self._pair(iter(self._loader), self._sampler.sizes)

    @staticmethod
    def _pair(loaded: Iterator[Any], sizes: deque[list[int]]) -> Slices:
        return map(lambda batch: (batch, sizes.popleft()), loaded)  # noqa: C417 - a generator would hold the batch


class Cut:
    """The chief reads each batch and deals it out, since no other rank can be trusted to read the same."""

    def __init__(self, loader: Iterable[Any], team: Team) -> None:
        self._loader, self._team = loader, team
        self._collated = getattr(loader, "collate_fn", None) is default_collate

    def start(self) -> Slices:
        stream = iter(self._loader if self._team.rank == 0 else ())
        return iter(lambda: self._next(stream), None)

    def _deal(self, batch: Any) -> list[bytes]:
        size = self._team.size
        if batch is _END:
            return [codec.encode(None)] * size
        try:
            sizes = share_sizes(batches.count_rows(batch, self._collated), size)
            if not sizes[0]:
                raise ValueError("it has no rows")
            return [
                codec.encode((batches.cut(batch, *_bounds(sizes, rank), self._collated), sizes))
                for rank in range(size)
            ]
        except (ValueError, TypeError) as error:
            return [codec.encode(_cannot_cut(str(error).rstrip(".")))] * size

    def _next(self, stream: Iterator[Any]) -> Any:
        messages = self._deal(next(stream, _END)) if self._team.rank == 0 else []
        dealt = codec.decode(self._team.scatter_bytes(messages, _NEXT))
        if isinstance(dealt, str):
            raise ValueError(dealt)
        return dealt


class Sharded:
    """Each replica reads its own stream. One that has ended borrows a stand-in until all have."""

    def __init__(self, loader: Iterable[Any], team: Team) -> None:
        self._loader, self._team = loader, team
        self._collated = getattr(loader, "collate_fn", None) is default_collate

    def start(self) -> Slices:
        stream = itertools.chain(self._loader, itertools.repeat(_END))
        return iter(lambda: self._next(stream), None)

    def _read(self, stream: Iterator[Any]) -> tuple[Any, int | str]:
        """The next batch that has rows, and their number or why they cannot be counted."""
        while (batch := next(stream)) is not _END:
            try:
                if rows := batches.count_rows(batch, self._collated):
                    return batch, rows
            except ValueError as error:
                return batch, str(error)
        return None, 0

    def _next(self, stream: Iterator[Any]) -> Any:
        team = self._team
        batch, rows = self._read(stream)
        sizes = team.gather_values(rows, f"{_NEXT} with sharded=True")
        for rank, size in enumerate(sizes):
            if isinstance(size, str):
                raise ValueError(_cannot_cut(f"on rank {rank}, {size}"))
        if not any(sizes):
            return None
        if not all(sizes):
            lender = next(rank for rank, size in enumerate(sizes) if size)
            row = batches.cut(batch, 0, 1, self._collated) if team.rank == lender else None
            stand_in = team.broadcast_value(row, f"{_NEXT}'s stand-in", lender)
            batch = batch if rows else stand_in
        return batch, sizes
