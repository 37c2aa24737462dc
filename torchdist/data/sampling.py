"""Which rows each replica loads. The chief runs the user's batch sampler, and tells the others."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from torchdist.collectives import operations
from torchdist.collectives.communicator import Communicator
from torchdist.collectives.operations import share_sizes

_BATCHES_AHEAD = 64
_WORTH_PACKING = 256  # indices


def bounds(sizes: list[int], rank: int) -> tuple[int, int]:
    """A replica with no rows gets the first as a stand-in."""
    start = sum(sizes[:rank])
    return (start, start + sizes[rank]) if sizes[rank] else (0, 1)


def index_list(indices: Any) -> list[Any]:
    listed: list[Any] = indices.tolist() if hasattr(indices, "tolist") else list(indices)
    return listed


def divide(indices: Sized, replicas: int) -> list[int]:
    if not len(indices):
        raise ValueError("The batch sampler gave a batch with no rows. Make it skip such batches.")
    return share_sizes(len(indices), replicas)


def all_bounds(sizes: list[int]) -> list[tuple[int, int]]:
    ends = itertools.accumulate(sizes)
    return [(end - size, end) if size else (0, 1) for size, end in zip(sizes, ends, strict=True)]


def _can_run_ahead(batch_sampler: Any) -> bool:
    """Whether running it early changes nothing: after its first batch it uses no shared generator."""
    sampler = batch_sampler.sampler if type(batch_sampler) is BatchSampler else None
    return type(sampler) is SequentialSampler or (
        type(sampler) is RandomSampler and sampler.generator is None
    )


def _drain(first: deque[int], rest: Iterator[int]) -> Iterator[int]:
    while first:
        yield first.popleft()
    yield from rest


class SliceSampler:
    """Yields this replica's indices. Each batch is one call, so ranks that skip a batch are found at once."""

    def __init__(
        self, sampler: Iterable[Any], users: Any, comm: Communicator, name_of_call: Callable[[], str]
    ) -> None:
        """`sampler` wraps `users`, the loader's own batch sampler."""
        self._sampler, self._users, self._comm, self._name_of_call = sampler, users, comm, name_of_call
        self.sizes: deque[list[int]] = deque()  # of the latest pass's batches that are on their way

    def __iter__(self) -> Iterator[list[Any]]:
        self.sizes = deque()
        deals = self._comm.size > operations.FEW_MEMBERS and _can_run_ahead(self._users)
        index_lists = iter(self._sampler if self._comm.rank == 0 else ())
        return (self._dealt_ahead if deals else self._broadcast)(index_lists, self.sizes)

    def _broadcast(self, index_lists: Iterator[Any], queued: deque[list[int]]) -> Iterator[list[Any]]:
        """The sampler runs at the moments when the plain loader would run it."""
        comm = self._comm
        while True:
            indices: Any = next(index_lists, None)
            if indices is not None:
                indices = index_list(indices)
                if (
                    len(indices) > _WORTH_PACKING
                    and set(map(type, indices)) == {int}
                    and max(indices) < 2**63
                ):
                    indices = torch.tensor(indices, device="cpu")
            if (indices := comm.broadcast_value(indices, self._name_of_call())) is None:
                return
            queued.append(divide(indices, comm.size))
            yield index_list(indices[slice(*bounds(queued[-1], comm.rank))])

    def _dealt_ahead(self, index_lists: Iterator[Any], queued: deque[list[int]]) -> Iterator[list[Any]]:
        """Each rank is sent only its own indices, for many batches at once."""
        own: deque[list[int]] = deque()
        unused: deque[list[int]] = deque()  # the chief's whole batches, dealt or not
        taken_back, undrawn = deque[int](), itertools.chain.from_iterable(index_lists)
        batch_size, rows = self._users.batch_size, 0
        while True:
            # torch's batch sampler follows a change of its size in the middle of a pass, unless drop_last.
            if batch_size != self._users.batch_size and not self._users.drop_last:
                taken_back.extendleft(reversed([index for batch in unused for index in batch]))
                batch_size, own, unused = self._users.batch_size, deque(), deque()
                index_lists = iter(BatchSampler(_drain(taken_back, undrawn), batch_size, drop_last=False))
            if own:
                self._comm.barrier(self._name_of_call())
            else:
                unused.extend(itertools.islice(index_lists, _BATCHES_AHEAD - len(unused)))
                rows, own = self._deal(unused)
                if not own:
                    return
            if unused:
                unused.popleft()
            queued.append(share_sizes(rows, self._comm.size))
            yield own.popleft()

    def _deal(self, batches: deque[list[int]]) -> tuple[int, deque[list[int]]]:
        """The chief's first batches that are of one size. Returns that size, and this rank's part of each."""
        comm, parts = self._comm, [torch.empty(0, dtype=torch.int64, device="cpu")] * self._comm.size
        if batches:
            rows = len(batches[0])
            alike = torch.tensor(
                list(itertools.takewhile(lambda each: len(each) == rows, batches)), device="cpu"
            )
            header = alike.new_tensor([rows, len(alike)])
            spans = all_bounds(share_sizes(rows, comm.size))
            parts = [torch.cat([header, alike[:, start:stop].flatten()]) for start, stop in spans]
        if not len(dealt := comm.scatter(parts, self._name_of_call())):
            return 0, deque()
        return int(dealt[0]), deque(dealt[2:].view(int(dealt[1]), -1).tolist())
