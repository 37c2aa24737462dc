"""The ways to get this replica's slices. Each yields a batch and its `Slice`, except for a lone replica."""

import contextlib
import itertools
import json
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import default_collate

from torchdist.collectives import codec
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.operations import share_sizes
from torchdist.data import batches, ragged
from torchdist.data.agreement import check_same_data, check_same_length, length_of
from torchdist.data.reader import Reader, is_indexed
from torchdist.data.sampling import SliceSampler, all_bounds
from torchdist.data.slices import Slice

Slices = Iterator[tuple[Any, Slice]]

_END = object()


class Source:
    """Whole batches, for a lone replica."""

    call = "next(loader)"  # the feed adds which loader, so that ranks in different ones are not paired

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._was_full = False  # whether a batch has shown that collate_fn puts its rows along dimension 0
        self.bags = ragged.Bags()
        self.collated = getattr(reader.loader, "collate_fn", None) is default_collate

    @property
    def reads(self) -> bool:
        """Whether this rank iterates over the loader itself."""
        return True

    def generators(self) -> list[Any]:
        return self.reader.generators()

    def start(self) -> Iterator[Any]:
        return self.reader.start()

    def all_agree(self, can: bool) -> bool:
        """Whether every rank that reads can go on from a stream's own state."""
        return can

    def with_slices(self, loaded: Iterator[Any], sizes: deque[list[int]], rank: int) -> Slices:
        """For batches that each rank has collated itself."""

        def describe(batch: Any) -> tuple[Any, Slice]:
            part = Slice(sizes.popleft(), rank)
            if not self.collated:
                part.padding = batches.padding_of(batch)
                with contextlib.suppress(ValueError):
                    rows = batches.count_rows(batch, collated=True)
                    self._was_full |= rows == part.rows > 1
                    part.has_dropped = self._was_full and rows < part.rows
            return batch, part

        return map(describe, loaded)  # a generator would hold the batch

    def sizes_of(self, batch: Any, replicas: int) -> list[int]:
        sizes = share_sizes(batches.count_rows(batch, self.collated), replicas)
        if not sizes[0]:
            raise ValueError("it has no rows")
        return sizes


def open_source(loader: Any, sharded: bool, comm: Communicator) -> Source:
    """For replicas that fetch each batch together."""
    if not comm.is_plural:
        return Source(Reader(loader))
    if sharded:
        return Sharded(loader, comm)
    check_same_data(loader, is_indexed(loader), comm)
    return Indexed(loader, comm) if is_indexed(loader) else Cut(loader, comm)


def cannot_cut(why: object) -> str:
    return (
        f"This batch cannot be cut into slices: {why}. Make dimension 0 the rows of every tensor, give "
        "ragged bags as (values, offsets) or (values, lengths), or use a DataLoader over an indexable "
        "dataset, whose batches may have any form."
    )


class Indexed(Source):
    """Each replica loads and collates its own rows."""

    def __init__(self, loader: Any, comm: Communicator) -> None:
        # No cycle: the garbage collector takes 5 s to end each persistent worker of a loader that is in one.
        source = weakref.ref(self)

        def wrap(sampler: Iterable[Any]) -> SliceSampler:
            return SliceSampler(sampler, loader.batch_sampler, comm, lambda: (source() or Source).call)

        super().__init__(Reader(loader, wrap))
        self._comm = comm

    def start(self) -> Slices:
        comm = self._comm
        self.reader.seed_workers_apart(comm.rank == 0)
        check_same_length(self.reader.loader.dataset, comm)
        # With workers, batches are requested ahead; the sampler queues their sizes in the same order.
        loaded, sizes = self.reader.start(), self.reader.sampler.sizes
        return self.with_slices(loaded, sizes, comm.rank)


class Cut(Source):
    """The chief reads each batch and deals it out, since no other rank can be trusted to read the same."""

    def __init__(self, loader: Iterable[Any], comm: Communicator) -> None:
        super().__init__(Reader(loader))
        self._comm = comm
        self.reader.mark_rows()

    @property
    def reads(self) -> bool:
        return self._comm.rank == 0

    def all_agree(self, can: bool) -> bool:
        return bool(self._comm.broadcast_value(can, "resuming a stream"))

    def start(self) -> Slices:
        stream = iter(self.reader if self._comm.rank == 0 else ())
        return iter(lambda: self._next(stream), None)

    def _deal(self, batch: Any) -> list[bytes]:
        size = self._comm.size
        if batch is _END:
            return [codec.encode(None)] * size
        try:
            sizes = self.sizes_of(batch := self.bags.marked(batch), size)
            rows = sum(sizes)
            return [
                codec.encode((batches.cut(batch, *span, self.collated), rows)) for span in all_bounds(sizes)
            ]
        except (ValueError, TypeError) as error:
            return [codec.encode(cannot_cut(str(error).rstrip(".")))] * size

    def _next(self, stream: Iterator[Any]) -> Any:
        messages = self._deal(next(stream, _END)) if self._comm.rank == 0 else []
        dealt = codec.decode(self._comm.scatter_bytes(messages, self.call))
        if isinstance(dealt, str):
            raise ValueError(dealt)
        return dealt and (dealt[0], Slice(share_sizes(dealt[1], self._comm.size), self._comm.rank))


class Sharded(Source):
    """Each replica reads its own stream. One that has ended borrows a stand-in until all have."""

    def __init__(self, loader: Iterable[Any], comm: Communicator) -> None:
        super().__init__(Reader(loader))
        self._comm = comm
        self.lengths: list[int | None] = comm.gather_values(length_of(loader), "distribute(sharded=True)")
        self.reader.mark_rows()

    def all_agree(self, can: bool) -> bool:
        return all(self._comm.gather_values(can, "resuming a stream"))

    def start(self) -> Slices:
        stream = itertools.chain(self.reader.start(), itertools.repeat(_END))
        return iter(lambda: self._next(stream), None)

    def _read(self, stream: Iterator[Any]) -> tuple[Any, int | str]:
        """The next batch that has rows, and their number or why they cannot be counted."""
        while (batch := next(stream)) is not _END:
            try:
                if rows := batches.count_rows(self.bags.marked(batch), self.collated):
                    return batches.unmarked(batch), rows
            except ValueError as error:
                return batch, str(error)
        return None, 0

    def _next(self, stream: Iterator[Any]) -> Any:
        comm = self._comm
        batch, rows = self._read(stream)
        call, report = f"{self.call} with sharded=True", json.dumps(rows).encode()
        differing = comm.transfer(call, lambda _, reports: reports, report)
        sizes: list[Any] = (
            [rows] * comm.size if differing is None else json.loads(b"[%b]" % b",".join(differing))
        )
        for rank, size in enumerate(sizes):
            if isinstance(size, str):
                raise ValueError(cannot_cut(f"on rank {rank}, {size}"))
        if not any(sizes):
            return None
        if not all(sizes):
            lender = next(rank for rank, size in enumerate(sizes) if size)
            row = batches.cut(self.bags.marked(batch), 0, 1, self.collated) if comm.rank == lender else None
            stand_in = comm.broadcast_value(row, f"{self.call}'s stand-in", lender)
            batch = batch if rows else stand_in
        return batch, Slice(sizes, comm.rank)
